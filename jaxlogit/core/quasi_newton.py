"""Many refits of one X under different row weights, each for the price of a few gradients.

Every refit starts at the full-data estimate, in coordinates where the full-data Hessian is the
identity and a unit is one standard error. Its own Hessian is then near the identity too, so BFGS
needs a handful of steps, and a step of the whole batch is two matrix products. Those steps run in
float32. A last step in full precision corrects them, and proves the result or disowns it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Bool, Float

from jaxlogit.core.curvature import restrict
from jaxlogit.core.matrix import EXACT, Tabulated, entries
from jaxlogit.core.problem import Problem, Rows, approximate, penalty_value, row_derivatives

TOLERANCE = 1e-4  # on the last step, in standard errors. What is left after it is far smaller
ROUGH_TOLERANCE = 4e-4
ROUGH_STEPS = 14  # a batch waits for its slowest member, and a separated one never arrives
CHUNK_CELLS = 1 << 18


class Origin(NamedTuple):
    """What all refits share. Their unknown is u, and their coefficients are coef + axes·u."""

    coef: Array
    axes: Array
    precision: Array  # precision × objective has the identity as its Hessian over u
    rows: Rows  # with the fitted z as offset, and a weight of one
    rough_rows: Rows  # the same in float32
    residuals: Array  # at `coef`, so that the first gradient needs no sigmoid
    witnesses: Array  # the few rows whose Hessian each refit computes
    witness_rows: Rows
    other_hessian: Array  # of the remaining rows, as in the full data
    reach: Array  # the most that a unit of u moves any z


@jax.jit
def find_origin(problem: Problem, coef: Array, hessian: Array, variances: Array) -> Origin:
    """`variances` says how much each row's weight varies from one refit to the next."""
    ((X, y, weights, offset),) = problem.blocks
    free, n, size = problem.free.ravel(), len(y), coef.size
    z = X.times(coef) + (0 if offset is None else offset)
    rows = Rows(X, y, jnp.ones_like(weights), z)
    unit = row_derivatives(problem.loss, z, y, rows.weights, None, 2)

    factor = jnp.linalg.cholesky(restrict(hessian, free))
    axes = solve_triangular(factor, jnp.diag(free * 1.0), lower=True).T
    by_column = axes.reshape(len(coef), -1)
    lengths = jnp.sum(X.times(by_column @ by_column.T) * entries(X), axis=1)
    squares = jnp.mean(unit.gradient.reshape(n, -1) ** 2, axis=1)
    precision = jnp.sum(free) * problem.total**2 / jnp.sum(variances * squares * lengths)

    # Rows are picked in proportion to leverage, so that about 12 stand for every direction.
    count = max(256, 12 * size)
    witnesses, counted = jnp.arange(n), jnp.ones(n)
    if count < n:
        leverage = weights * lengths * jnp.abs(unit.hessian).reshape(n, -1).sum(axis=1)
        running = jnp.cumsum(jnp.minimum(1, count * leverage / jnp.sum(leverage)))
        marks = jnp.arange(count) + 0.5
        witnesses, counted = jnp.searchsorted(running, marks), marks < running[-1]
    picked = jax.tree.map(lambda a: a[witnesses], rows)
    table = Tabulated.of(picked.X.values) if coef.ndim == 1 and size <= 64 else picked.X
    picked = picked._replace(X=table, weights=counted * 1.0)
    seen = _witness_hessian(problem, picked, weights[witnesses] / problem.total, coef, 0 * coef)

    axes, reach = axes / jnp.sqrt(precision), jnp.sqrt(jnp.max(lengths) / precision)
    rough = jax.tree.map(lambda a: a.astype(jnp.float32), rows)
    rest = hessian - seen
    return Origin(coef, axes, precision, rows, rough, unit.gradient, witnesses, picked, rest, reach)


@jax.jit
def refit(
    problem: Problem, origin: Origin, weights: Float[Array, "batch rows"]
) -> tuple[Float[Array, "batch *coef"], Bool[Array, " batch"]]:
    """The coefficients for each row of weights, and whether they are proven to be the minimum."""
    batch, size = len(weights), origin.coef.size
    totals = jnp.sum(weights, axis=1, dtype=origin.coef.dtype)
    rough_weights = weights.astype(jnp.float32)

    def shifts(u: Array) -> Array:
        return (u @ origin.axes.T).reshape(batch, *origin.coef.shape)

    def over_u(sums: Array, u: Array) -> Array:
        gradients = sums.reshape(batch, size) / totals[:, None]
        if problem.penalty is not None:
            slope = jax.grad(penalty_value, argnums=1)
            pull = jax.vmap(slope, (None, 0))(problem, origin.coef + shifts(u))
            gradients += pull.reshape(batch, size)
        return origin.precision * gradients @ origin.axes

    def rough_step(state: tuple) -> tuple:
        u, gradient, inverse, step, count = state
        u += step
        new = over_u(_gradient_sums(problem, origin.rough_rows, rough_weights, shifts(u)), u)
        inverse = _bfgs_update(inverse, step, new - gradient)
        step = -jnp.sum(inverse * new[:, None, :], axis=2)
        # With no line search to catch it, a step may not be long.
        step *= jnp.minimum(1, 3 * size**0.5 / jnp.linalg.norm(step, axis=1, keepdims=True))
        return u, new, inverse, step, count + 1

    def rough_running(state: tuple) -> Array:
        pending = jnp.linalg.norm(state[3], axis=1) > ROUGH_TOLERANCE
        return (jnp.mean(pending) > 0.02) & (state[4] < ROUGH_STEPS)

    def exact_step(state: tuple) -> tuple:
        u, proven, count = state
        gradient = over_u(_gradient_sums(problem, origin.rows, weights, shifts(u)), u)
        shares = weights[:, origin.witnesses] / totals[:, None]
        step, sound = jax.vmap(_final_step, (None, None, 0, 0, 0))(
            problem, origin, shares, shifts(u), gradient
        )
        return jnp.where(proven[:, None], u, u + step), proven | sound, count + 1

    def exact_running(state: tuple) -> Array:
        return (jnp.mean(~state[1]) > 0.04) & (state[2] < 4)

    u = jnp.zeros((batch, size), origin.coef.dtype)
    residuals = origin.residuals.astype(jnp.float32).reshape(len(origin.residuals), -1)
    scores = entries(origin.rough_rows.X)[:, :, None] * residuals[:, None, :]
    gradient = over_u(jnp.matmul(rough_weights, scores.reshape(-1, size), precision=EXACT), u)
    identity = jnp.broadcast_to(jnp.eye(size, dtype=u.dtype), (batch, size, size))
    state = jax.lax.while_loop(rough_running, rough_step, (u, gradient, identity, -gradient, 0))
    unproven = jnp.zeros(batch, bool)
    u, proven, _ = jax.lax.while_loop(exact_running, exact_step, (state[0] + state[3], unproven, 0))
    return origin.coef + shifts(u), proven


def _gradient_sums(problem: Problem, rows: Rows, weights: Array, shifts: Array) -> Array:
    """Xᵀ(w·r) for each refit, over chunks of rows that stay in the cache."""
    n, dtype = len(rows.y), rows.y.dtype
    residual = jax.vmap(jax.grad(problem.loss))
    length = n
    while length * len(weights) > CHUNK_CELLS and length % 2 == 0 and length > 1024:
        length //= 2

    def add_chunk(i: Array, sums: Array) -> Array:
        part = jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, i * length, length), rows)
        w = jax.lax.dynamic_slice_in_dim(weights, i * length, length, axis=1).astype(dtype)
        z = jnp.einsum("bp...,np->bn...", shifts.astype(dtype), part.X.values, precision=EXACT)
        r = jax.vmap(lambda z: residual(z + part.offset, part.y))(z)
        r *= w.reshape(w.shape + (1,) * (r.ndim - 2))
        return sums + jnp.einsum("bn...,np->bp...", r, part.X.values, precision=EXACT)

    zero = jnp.zeros_like(shifts)
    return (
        add_chunk(jnp.int32(0), zero)
        if length == n
        else jax.lax.fori_loop(0, n // length, add_chunk, zero)
    )


def _bfgs_update(inverse: Array, step: Array, change: Array) -> Array:
    """`curvature.secant_update` for a batch of inverses, which saves a factorisation a step."""
    mapped = jnp.sum(inverse * change[:, None, :], axis=2)
    seen = jnp.sum(step * change, axis=1, keepdims=True)
    rate = jnp.where(seen > 1e-12, 1 / seen, 0)
    half = rate * ((1 + rate * jnp.sum(change * mapped, axis=1, keepdims=True)) * step / 2 - mapped)
    return inverse + half[:, :, None] * step[:, None, :] + step[:, :, None] * half[:, None, :]


def _witness_hessian(problem: Problem, rows: Rows, shares: Array, coef: Array, shift: Array) -> Any:
    data = problem._replace(blocks=(rows._replace(weights=rows.weights * shares),), total=1)
    hessian = approximate(data._replace(penalty=None), shift).hessian
    if problem.penalty is None:
        return hessian
    bend = jax.hessian(penalty_value, argnums=1)(problem, coef + shift)
    return hessian + bend.reshape(hessian.shape)


def _final_step(
    problem: Problem, origin: Origin, shares: Array, shift: Array, gradient: Array
) -> tuple[Array, Array]:
    """A Newton step with the witnesses' own curvature, and whether it ends the refit.

    A zero gradient is not enough: a refit may have lost every row that bears on a coefficient. But
    the true Hessian is at least the witnesses'. If that exceeds 10·reach·|gradient|, the true
    Newton step moves no z by more than 0.1, so the minimum is finite and unique.
    """
    seen = _witness_hessian(problem, origin.witness_rows, shares, origin.coef, shift)
    held = jnp.diag(~problem.free.ravel())

    def over_u(hessian: Array) -> Array:
        return origin.precision * origin.axes.T @ hessian @ origin.axes

    least = over_u(seen) + held
    factor = jnp.linalg.cholesky(least + over_u(origin.other_hessian))
    step = -cho_solve((factor, True), gradient)
    needed = 10 * origin.reach * jnp.linalg.norm(gradient) + 1e-9
    margin = jnp.linalg.cholesky(least - needed * jnp.eye(len(step)))
    return step, jnp.all(jnp.isfinite(margin)) & (jnp.linalg.norm(step) <= TOLERANCE)
