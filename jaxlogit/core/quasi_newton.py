"""Many refits of one X under different row weights, each for the price of a few gradients.

Every refit starts at the full-data estimate, where its Hessian over u is near the identity. So
BFGS needs a handful of steps, and a step of the whole batch is two matrix products. Those steps
run in float32. A last step in full precision corrects them, and proves the result or disowns it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Shaped

from jaxlogit.core.curvature import restrict
from jaxlogit.core.linear import cho_solve, cholesky
from jaxlogit.core.matrix import EXACT, entries
from jaxlogit.core.objective import Problem, penalty_value
from jaxlogit.core.origin import Origin, hessian_of

TOLERANCE = 1e-4  # in standard errors, on a cautious estimate of the error
ROUGH_STEPS = 14  # a batch waits for its slowest member, and a separated one never arrives
CHUNK_CELLS = 1 << 18


class _Rough(NamedTuple):
    u: Array
    gradient: Array
    inverse: Array
    step: Array
    doubt: Array  # the share by which borrowed curvature may be wrong
    pending: Array
    count: Any


@jax.jit
def refit(
    problem: Problem, rough_X: Array, origin: Origin, weights: Shaped[Array, "batch rows"]
) -> tuple[Float[Array, "batch *coef"], Bool[Array, " batch"]]:
    """The coefficients for each row of weights, and whether they are proven to be the minimum."""
    ((X, y, _, _),) = problem.blocks
    batch, size = len(weights), origin.coef.size
    totals = jnp.sum(weights, axis=1, dtype=jnp.promote_types(weights.dtype, jnp.int32))
    residual = jax.vmap(jax.vmap(jax.grad(problem.loss)), (0, None))

    def shifts(u: Array) -> Array:
        return (u @ origin.axes.T).reshape(batch, *origin.coef.shape)

    def over_u(sums: Array, u: Array) -> Array:
        gradients = sums.reshape(batch, size) / totals[:, None]
        if problem.penalty is not None:
            slope = jax.vmap(jax.grad(penalty_value, argnums=1), (None, 0))
            gradients += slope(problem, origin.coef + shifts(u)).reshape(batch, size)
        return origin.precision * gradients @ origin.axes

    def gradient_at(u: Array, X: Array) -> Array:
        moves = shifts(u).astype(X.dtype)

        def residuals(X: Array, z: Array, y: Array) -> Array:
            return residual(z + jnp.einsum("bp...,np->bn...", moves, X, precision=EXACT), y)

        return over_u(_gradient_sums(residuals, weights, X, origin.z, y), u)

    zero = jnp.zeros((batch, size), origin.coef.dtype)
    first = over_u(_gradient_sums(lambda _, r: r[None], weights, rough_X, origin.residuals), zero)
    rough = _bfgs(lambda u: gradient_at(u, rough_X), first, origin)
    seen = weights if origin.witnesses is None else weights[:, origin.witnesses]
    shares = seen.astype(zero.dtype) / totals[:, None]

    def exact_step(state: tuple) -> tuple:
        u, proven, _, count = state
        final_step = jax.vmap(_final_step, (None, None, 0, 0, 0))
        step, sound = final_step(problem, origin, shares, shifts(u), gradient_at(u, entries(X)))
        done = proven | (sound & (_error_after(_length(step), origin, rough.doubt) <= TOLERANCE))
        # Another round is worth its cost if it saves a few refits from being solved alone.
        again = jnp.mean(~done & (origin.reach * _length(step) < 0.3)) > 0.01
        return jnp.where(proven[:, None], u, u + step), done, again & (count < 3), count + 1

    start = (rough.u + rough.step, jnp.zeros(batch, bool), jnp.bool_(True), 0)
    u, proven, _, _ = jax.lax.while_loop(lambda state: state[2], exact_step, start)
    return origin.coef + shifts(u), proven


def _bfgs(gradient_at: Callable[[Array], Array], first: Array, origin: Origin) -> _Rough:
    batch, size = first.shape

    def advance(state: _Rough) -> _Rough:
        u = state.u + state.step
        gradient = gradient_at(u)
        inverse = _update_inverse(state.inverse, state.step, gradient - state.gradient)
        step = -jnp.sum(inverse * gradient[:, None, :], axis=2)
        # With no line search to catch it, a step may not be long.
        step *= jnp.minimum(1, 3 * size**0.5 / _length(step))[:, None]
        rate, doubt = jnp.nan_to_num(_length(step) / _length(state.step)), state.doubt
        if origin.witnesses is not None:
            # The first step took every Hessian for the identity, and shows how wrong that can be.
            worst = jnp.clip(jnp.max(rate), 0.5 / batch, 0.9)
            doubt = jnp.where(state.count == 0, 3 * worst / (1 - worst), doubt)
        near = _error_after(1.5 * rate * _length(step), origin, doubt) <= TOLERANCE
        hopeless = (rate > 0.9) & (state.count >= 3)
        return _Rough(
            u, gradient, inverse, step, doubt, jnp.any(~near & ~hopeless), state.count + 1
        )

    identity = jnp.broadcast_to(jnp.eye(size, dtype=first.dtype), (batch, size, size))
    start = _Rough(0 * first, first, identity, -first, 0 * origin.reach, jnp.bool_(True), 0)
    return jax.lax.while_loop(lambda s: s.pending & (s.count < ROUGH_STEPS), advance, start)


def _update_inverse(inverse: Array, step: Array, change: Array) -> Array:
    """`curvature.secant_update` for a batch of inverses, which saves a factorisation a step."""
    mapped = jnp.sum(inverse * change[:, None, :], axis=2)
    seen = jnp.sum(step * change, axis=1, keepdims=True)
    rate = jnp.where(seen > 1e-12, 1 / seen, 0)
    half = rate * ((1 + rate * jnp.sum(change * mapped, axis=1, keepdims=True)) * step / 2 - mapped)
    return inverse + half[:, :, None] * step[:, None, :] + step[:, :, None] * half[:, None, :]


def _gradient_sums(residuals: Callable, weights: Array, X: Array, *by_row: Array) -> Array:
    """Xᵀ(w·r) for each refit, in the dtype of X, over chunks of rows that stay in the cache."""
    length = len(X)
    while length * len(weights) > CHUNK_CELLS and length % 2 == 0 and length > 1024:
        length //= 2

    def of_chunk(start: Any) -> Array:
        parts = [
            jax.lax.dynamic_slice_in_dim(a, start, length).astype(X.dtype) for a in (X, *by_row)
        ]
        w = jax.lax.dynamic_slice_in_dim(weights, start, length, axis=1).astype(X.dtype)
        r = residuals(*parts)
        r *= w.reshape(w.shape + (1,) * (r.ndim - 2))
        return jnp.einsum("bn...,np->bp...", r, parts[0], precision=EXACT).astype(by_row[0].dtype)

    if length == len(X):
        return of_chunk(0)
    zero = jnp.zeros((len(weights), X.shape[1], *by_row[0].shape[1:]), by_row[0].dtype)
    return jax.lax.fori_loop(0, len(X) // length, lambda i, sums: sums + of_chunk(i * length), zero)


def _final_step(
    problem: Problem, origin: Origin, shares: Array, shift: Array, gradient: Array
) -> tuple[Array, Array]:
    """A Newton step with the witnesses' own curvature, and whether a minimum is sure to be near.

    A zero gradient is not enough: a refit may have lost every row that bears on a coefficient. But
    if the true Newton step moves no z by more than ¼, the minimum is finite and unique.
    """
    free = problem.free.ravel()
    seen = hessian_of(problem, origin.witness_rows, shares, origin.coef, shift)
    factor = cholesky(restrict(seen + origin.other_hessian, free))
    slope = gradient @ origin.inverse_axes / origin.precision
    step = -origin.inverse_axes @ cho_solve(factor, slope)
    if origin.witnesses is None:  # then this is the true step, unless the Hessian is singular
        least = 1e-9 * jnp.max(jnp.diag(origin.hessian))
        return step, jnp.all(jnp.diag(factor) ** 2 > least * free) & (
            origin.reach * _length(step) < 0.25
        )
    # The true Hessian is at least the witnesses', so it is enough that theirs is large enough.
    needed = 4 * origin.reach * _length(gradient) + 1e-9
    return step, jnp.all(jnp.isfinite(cholesky(restrict(seen - needed * origin.hessian, free))))


def _error_after(length: Array, origin: Origin, doubt: Array) -> Array:
    """What a last step leaves: its length, times the share by which its Hessian is wrong."""
    return length * (origin.reach * length + doubt)


def _length(vectors: Array) -> Array:
    return jnp.linalg.norm(vectors, axis=-1)
