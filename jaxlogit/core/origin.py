"""What every refit of one data set shares: the full-data estimate, and coordinates around it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array

from jaxlogit.core.curvature import restrict
from jaxlogit.core.linear import cholesky
from jaxlogit.core.matrix import Dense, Tabulated, entries
from jaxlogit.core.objective import Problem, Rows, approximate, penalty_value, row_derivatives


class Origin(NamedTuple):
    """A refit's unknown is u, and its coefficients are coef + axes·u. Over u the full-data Hessian
    is the identity, and a unit is one standard error."""

    coef: Array
    hessian: Array
    axes: Array
    inverse_axes: Array
    precision: Array  # the factor that puts the objective in those units
    reach: Array  # the most that a unit of u moves any z
    z: Array
    residuals: Array  # at `coef`, so that the first gradient needs no sigmoid
    witnesses: Array | None  # the few rows whose Hessian each refit computes; None for all
    witness_rows: Rows
    other_hessian: Array  # of the remaining rows, borrowed from the full data


@jax.jit
def find_origin(
    problem: Problem, rough_X: Array, coef: Array, hessian: Array, variances: Array
) -> Origin:
    """`rough_X` is X in float32. `variances` says how much each row's weight varies."""
    ((X, y, weights, offset),) = problem.blocks
    free, n = problem.free.ravel(), len(y)
    z = X.times(coef) + (0 if offset is None else offset)
    unit = row_derivatives(problem.loss, z, y, jnp.ones_like(weights), None, 2)

    factor = cholesky(restrict(hessian, free))
    axes = solve_triangular(factor, jnp.diag(free * 1.0), lower=True).T
    by_column = axes.reshape(len(coef), -1)
    by_column = jnp.linalg.qr(by_column.T, mode="r").T if coef.ndim == 2 else by_column
    lengths = jnp.sum(Dense(rough_X).times(by_column.astype(rough_X.dtype)) ** 2, axis=1)
    squares = jnp.mean(unit.gradient.reshape(n, -1) ** 2, axis=1)
    precision = jnp.sum(free) * problem.total**2 / jnp.sum(variances * squares * lengths)

    # Rows are picked in proportion to leverage, so that about 12 stand for every direction.
    count = max(256, 12 * coef.size)
    witnesses, picked = None, Rows(X, y, jnp.ones_like(weights), z)
    if count < n:
        leverage = weights * lengths * jnp.abs(unit.hessian).reshape(n, -1).sum(axis=1)
        running = jnp.cumsum(jnp.minimum(1, count * leverage / jnp.sum(leverage)))
        marks = jnp.arange(count) + 0.5
        witnesses = jnp.searchsorted(running, marks)
        picked = jax.tree.map(lambda a: a[witnesses], picked)
        picked, weights = picked._replace(weights=(marks < running[-1]) * 1.0), weights[witnesses]
    if coef.ndim == 1 and coef.size <= 64:
        picked = picked._replace(X=Tabulated.of(entries(picked.X)))

    # Exactly zero when no row is left out: a residue would pass for curvature in a singular refit.
    other = jnp.zeros_like(hessian)
    if witnesses is not None:
        other = hessian - hessian_of(problem, picked, weights / problem.total, coef, 0 * coef)

    root = jnp.sqrt(precision)
    return Origin(
        coef=coef,
        hessian=hessian,
        axes=axes / root,
        inverse_axes=root * free[:, None] * factor.T,
        precision=precision,
        reach=jnp.sqrt(jnp.max(lengths)) / root,
        z=z,
        residuals=unit.gradient,
        witnesses=witnesses,
        witness_rows=picked,
        other_hessian=other,
    )


def hessian_of(problem: Problem, rows: Rows, shares: Array, coef: Array, shift: Array) -> Array:
    """Of the penalty and some rows, at coef + shift. The rows' offset is their z at `coef`."""
    blocks = (rows._replace(weights=rows.weights * shares),)
    hessian = approximate(problem._replace(blocks=blocks, total=1, penalty=None), shift).hessian
    if problem.penalty is None:
        return hessian
    bend = jax.hessian(penalty_value, argnums=1)(problem, coef + shift)
    return hessian + bend.reshape(hessian.shape)
