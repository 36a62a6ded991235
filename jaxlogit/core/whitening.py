"""Coordinates in which nearly collinear columns, such as timestamps beside ones, are orthogonal.

Newton's steps are the same in any coordinates, but rounding is not: forming XᵀWX squares the
condition of X, and so loses twice the digits that the data do.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxlogit.core.arguments import column_scale
from jaxlogit.core.linear import cholesky
from jaxlogit.core.matrix import Dense, product
from jaxlogit.core.objective import Objective


def whiten(objective: Objective, coef: Array) -> tuple[Objective, Array, Array]:
    """An unpenalised objective and `coef` in new coordinates θ, and the axes with b = axes·θ."""
    (rows,) = objective.blocks
    assert isinstance(rows.X, Dense)
    # Any fixed axes give the same b, so derivatives need not pass through their choice.
    factor, axes = _factor(*jax.lax.stop_gradient((rows.X, rows.weights / objective.total)))
    turned = rows.X.times(axes.T)
    blocks, scale = (rows._replace(X=Dense(turned)),), column_scale(turned, coef.size)
    return objective._replace(blocks=blocks, scale=scale), for_each_predictor(factor, coef), axes


def for_each_predictor(matrix: Array, coef: Array) -> Array:
    return product(coef.reshape(-1, len(matrix)), matrix.T).ravel()


def _factor(X: Dense, shares: Array) -> tuple[Array, Array]:
    """R of X = QR and its inverse, or two identities where that is needless or unsafe."""
    p, n = X.columns.shape
    identity, eps = jnp.eye(p, dtype=shares.dtype), jnp.finfo(shares.dtype).eps
    if n < p:
        return identity, identity
    gram = X.gram(shares)
    sizes = jnp.sqrt(jnp.diag(gram))

    def by_qr() -> tuple[Array, Array]:
        factor = jnp.linalg.qr(jnp.sqrt(shares)[:, None] * X.columns.T, mode="r")
        axes = solve_triangular(factor, identity)
        # Of a redundant column only rounding error is left, which must not pass for data.
        safe = jnp.all(jnp.sum(sizes[:, None] * jnp.abs(axes), axis=0) < eps ** (-2 / 3))
        return jnp.where(safe, factor, identity), jnp.where(safe, axes, identity)

    # QR costs as much as several of Newton's steps, so ordinary data go without.
    ordinary = jnp.all(jnp.diag(cholesky(gram)) > eps ** (1 / 6) * sizes)
    return jax.lax.cond(ordinary, lambda: (identity, identity), by_qr)
