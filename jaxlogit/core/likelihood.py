"""What a loss says about every outcome, when it is a negative log-likelihood."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogit.core.autodiff import irls_weight, row_derivatives
from jaxlogit.core.control import Array, namespace
from jaxlogit.core.curvature import Matrices, row_expansions
from jaxlogit.core.losses import Loss, is_canonical
from jaxlogit.core.objective import Objective, sum_over


def outcomes(n_predictors: int, dtype: Any) -> Array:
    """Each y that a row can have: 0 or 1 beside one predictor, and one-hot beside several."""
    return np.eye(2, 1, -1, dtype) if n_predictors == 1 else np.eye(n_predictors, dtype=dtype)


def log_probabilities(loss: Loss, z: Array) -> Array:
    """−loss of each outcome, for one row."""
    y = outcomes(z.size, z.dtype)
    values = -jax.vmap(loss, (None, 0))(z, y)
    # A plainly written loss meets 0 × log(0) far out, where the outcome that z favours is certain.
    favoured = (y[:, 0] == 1) == (z > 0) if z.size == 1 else z == jnp.max(z)
    return jnp.where(jnp.isnan(values) & ~jnp.isnan(z) & favoured, 0, values)


def row_information(loss: Loss, z: Array) -> Array:
    """The curvature of each row's loss, averaged over the outcomes that the model expects."""
    xp, (K, n) = namespace(z), z.shape[-2:]
    if is_canonical(loss):
        return row_derivatives(loss, z, xp.zeros((K, n), z.dtype)).hessian
    y = outcomes(K, z.dtype).T
    losses, _, curvatures = row_derivatives(loss, xp.tile(z, y.shape[1]), xp.repeat(y, n, axis=1))
    with np.errstate(all="ignore"):
        chances = xp.exp(-losses)[..., None, None, :]
        parts = xp.where(chances > 0, chances * curvatures, 0)
    return parts.reshape(*parts.shape[:-1], y.shape[1], n).sum(axis=-2)


def information(loss: Loss, z: Array) -> Array:
    """Of one row."""
    if is_canonical(loss):  # which is traced in half the time
        return irls_weight(loss, z, jnp.zeros_like(z))
    return row_information(loss, z[:, None])[..., 0]


def with_expected_curvature(loss: Loss, levels: Array, z: Array, y: Array) -> Array:
    """The loss's own value and gradient, with the variance of its score as the Hessian."""
    here = jax.lax.stop_gradient(z)
    step, with_score = z - here, jax.value_and_grad(loss)
    value, score = with_score(here, y)
    losses, scores = jax.vmap(with_score, (None, 0))(here, levels[:, None])
    chances = jnp.exp(-losses)[:, None]
    roots = jnp.where(chances > 0, jnp.sqrt(chances) * scores, 0)
    return value + score @ step + jnp.sum((roots @ step) ** 2) / 2


def expected_information(objective: Objective, coef: Array) -> Array:
    """XᵀWX, with the curvature that the model expects in place of the observed one."""

    def of_block(rows: Any) -> Array:
        loss, z = objective.loss, rows.predictors(coef)
        if is_canonical(loss):
            curvatures = row_expansions(loss, z, namespace(z).zeros(z.shape[-2:], z.dtype)).hessian
        else:
            curvatures = Matrices(row_information(loss, z))
        return curvatures.weighted(rows.weights).gram(rows.X)

    return sum_over(objective.blocks, of_block)
