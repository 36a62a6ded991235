"""The Newton step under an L1 penalty: the minimum of a quadratic plus Σ l1·|b|.

While every coefficient keeps its sign, the penalty is linear and the minimum is one linear solve.
So: guess the support, solve on it, drop what reaches zero, admit what wants to leave zero, and
repeat. Every round lowers the model, and the zeros are exact.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxlogit.core import curvature
from jaxlogit.core.control import choose, either, repeat

WORKING_SET = 256  # coefficients: a matrix of this size is factorised in well under a millisecond
FEW = 384  # up to this many, a round of the search is cheap with all of them


class Lasso(NamedTuple):
    """What a step depends on, apart from the Hessian. Each has an entry for every coefficient."""

    coef: Array
    gradient: Array
    l1: Array
    free: Array
    scale: Array


class _Search(NamedTuple):
    point: Array
    slope: Array  # of the quadratic, at `point`
    support: Array
    rounds: Array


def in_model(coef: Array, l1: Array, free: Array) -> Array:
    """The free coefficients that the penalty does not hold at zero."""
    return free & ((coef != 0) | (l1 == 0))


def steepest(coef: Array, gradient: Array, l1: Array) -> Array:
    """The smallest subgradient of the penalised objective. It is zero exactly at the optimum."""
    at_zero = jnp.sign(gradient) * jnp.maximum(jnp.abs(gradient) - l1, 0)
    return jnp.where(coef == 0, at_zero, gradient + l1 * jnp.sign(coef))


def direction(lasso: Lasso, hessian: Any) -> tuple[Array, Array]:
    """The step, and whether it is the true one: not damped, and not cut short.

    While few of many coefficients are in the model, only they and the keenest zeros may move.
    """
    if lasso.coef.size <= FEW:
        return _direction(lasso, hessian)
    chosen, has_room = _working_set(lasso)

    def among_few(lasso: Lasso, hessian: Any) -> tuple[Array, Array]:
        return _direction_among(chosen, lasso, curvature.block(hessian, chosen))

    return either(has_room, among_few, _direction, lasso, hessian)


@jax.jit
def _working_set(lasso: Lasso) -> tuple[Array, Array]:
    coef, gradient, l1, free, scale = lasso
    inside = in_model(coef, l1, free)
    keenness = jnp.where(
        inside, jnp.inf, jnp.where(free, (jnp.abs(gradient) - l1) / scale, -jnp.inf)
    )
    return jax.lax.top_k(keenness, WORKING_SET)[1], jnp.sum(inside) <= WORKING_SET * 7 // 8


@jax.jit
def _direction_among(chosen: Array, lasso: Lasso, block: Array) -> tuple[Array, Array]:
    step, trusted = _direction(Lasso._make(part[chosen] for part in lasso), block)
    return jnp.zeros_like(lasso.coef).at[chosen].set(step), trusted


def _direction(lasso: Lasso, hessian: Any) -> tuple[Array, Array]:
    if isinstance(hessian, curvature.Products):
        lasso = lasso._replace(free=hessian.covered)
    matrix, _, damping = curvature.make_definite(_lift(hessian, lasso), lasso.free, lasso.scale)
    step, finished = _search(matrix, lasso)
    return step, finished & (damping == 0)


def _lift(hessian: Any, lasso: Lasso) -> Any:
    """More curvature for penalised coefficients, which leaves the optimum where it is.

    L1 has an optimum even with a singular Hessian, as with more columns than rows. On the way to it
    the support can outgrow the rank, and a solve on it would then run off to the nearest zero and
    drop one coefficient a round. Where rounds are costly, the lift is therefore large far away. It
    fades with the subgradient, which keeps convergence quadratic.

    Unpenalised coefficients get nothing, so that redundancy or separation among them still shows.
    Nor do those whose penalty is lost in the rounding of their gradient.
    """
    coef, gradient, l1, free, scale = lasso
    diagonal = hessian.diagonal()
    limits = jnp.finfo(diagonal.dtype)
    flat = jnp.abs(diagonal) / scale**2 <= 4 * limits.tiny**0.5
    share = limits.eps ** (2 / 3)
    if coef.size > FEW:
        pull = steepest(coef, gradient, l1)
        lone_steps = jnp.where(free & ~flat, jnp.abs(scale * pull / diagonal), 0)
        distance = jnp.max(lone_steps) / (1 + jnp.max(jnp.abs(scale * coef)))
        share = jnp.clip(distance, share, 0.1)
    extra = jnp.where(flat, scale**2, share * diagonal)
    penalised = l1 > 16 * limits.eps * jnp.abs(diagonal) / scale
    return curvature.add_diagonal(hessian, jnp.where(penalised, extra, 0))


def _search(hessian: Any, lasso: Lasso) -> tuple[Array, Array]:
    """The step, and whether the search for it finished."""
    coef, gradient, l1, free, _ = lasso
    unit = jnp.sqrt(hessian.diagonal())

    def excess(point: Array, slope: Array) -> Array:
        return jnp.where(free, jnp.abs(steepest(point, slope, l1)) / unit, 0)

    def admit(support: Array, violation: Array) -> Array:
        # The support at most doubles, so that it seldom outgrows the rank of a wide X.
        outside = jnp.where(support, 0, violation)
        room = jnp.minimum(jnp.maximum(jnp.sum(support), 16), coef.size)
        return support | ((outside > 0) & (outside >= jnp.sort(outside)[coef.size - room]))

    def improve(search: _Search) -> _Search:
        point, slope, support, rounds = search
        pull = steepest(point, slope, l1)
        signs = jnp.where(point == 0, -jnp.sign(pull), jnp.sign(point))
        direction = -curvature.solve(hessian, pull, support)
        reaches_zero = jnp.where(
            (l1 > 0) & (signs * direction <= 0) & (direction != 0), -point / direction, jnp.inf
        )

        def go(length: Any) -> tuple[Array, Array, Array]:
            move = jnp.where(reaches_zero <= length, -point, length * direction)
            product = hessian @ move
            return jnp.sum(move * (pull + product / 2)), point + move, slope + product

        # Stopping at the first zero is always downhill. Going past it can drop many at once.
        first = jnp.minimum(jnp.min(reaches_zero), 1)
        best = go(first)
        for length in (0.25, 1.0):
            other = go(length)
            best = choose(other[0] < best[0], other, best)
        gain, point, slope = best

        support &= (point != 0) | (reaches_zero > first)
        violation = excess(point, slope)
        inside = jnp.sum(jnp.where(support, violation, 0) ** 2)
        more_to_gain_outside = (gain < 0) & (jnp.sum(violation**2) > 2 * inside)
        support = choose((first == 1) | more_to_gain_outside, admit(support, violation), support)
        return _Search(point, slope, support, rounds + 1)

    violation = excess(coef, gradient)
    rounding = (
        4 * jnp.finfo(coef.dtype).eps * jnp.linalg.norm(jnp.minimum(l1, jnp.abs(gradient)) / unit)
    )
    enough = 2 * curvature.accuracy(hessian) * jnp.linalg.norm(violation) + rounding

    def unfinished(search: _Search) -> Array:
        return jnp.linalg.norm(excess(search.point, search.slope)) > enough

    start = _Search(coef, gradient, admit(in_model(coef, l1, free), violation), jnp.int32(0))
    end = repeat(lambda s: unfinished(s) & (s.rounds < 200), improve, start)
    return end.point - coef, ~unfinished(end)
