"""The Newton step under an L1 penalty: the minimum of a quadratic plus Σ l1·|b|.

While every coefficient keeps its sign, the penalty is linear and the minimum is one linear solve.
So: guess the support, solve on it, drop what reaches zero, admit what wants to leave zero, and
repeat. Every round lowers the model, and the zeros are exact.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxlogit.core import curvature
from jaxlogit.core.control import choose, repeat


class _Search(NamedTuple):
    point: Array
    slope: Array  # of the quadratic, at `point`
    support: Array
    rounds: Array


def steepest(coef: Array, gradient: Array, l1: Array) -> Array:
    """The smallest subgradient of the penalised objective. It is zero exactly at the optimum."""
    at_zero = jnp.sign(gradient) * jnp.maximum(jnp.abs(gradient) - l1, 0)
    return jnp.where(coef == 0, at_zero, gradient + l1 * jnp.sign(coef))


def lift(hessian: Any, coef: Array, pull: Array, l1: Array, scale: Array) -> Any:
    """More curvature for penalised coefficients, which leaves the optimum where it is.

    L1 has an optimum even with a singular Hessian, as with more columns than rows. On the way to it
    the support can outgrow the rank, and a solve on it would then run off to the nearest zero and
    drop one coefficient a round. So the lift is large far away, and fades with the subgradient
    `pull`, which keeps convergence quadratic.

    Unpenalised coefficients get nothing, so that redundancy or separation among them still shows.
    """
    diagonal = hessian.diagonal()
    limits = jnp.finfo(diagonal.dtype)
    flat = jnp.abs(diagonal) / scale**2 <= 4 * limits.tiny**0.5
    lone_steps = jnp.where(flat, 0, jnp.abs(scale * pull / diagonal))
    distance = jnp.max(lone_steps) / (1 + jnp.max(jnp.abs(scale * coef)))
    extra = jnp.where(flat, scale**2, jnp.clip(distance, limits.eps ** (2 / 3), 0.1) * diagonal)
    return curvature.add_diagonal(hessian, jnp.where(l1 > 0, extra, 0))


def proximal_step(
    coef: Array, gradient: Array, hessian: Any, l1: Array, free: Array
) -> tuple[Array, Array]:
    """The step from `coef`, and whether the search for it finished."""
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

    start = _Search(
        coef, gradient, admit(free & ((coef != 0) | (l1 == 0)), violation), jnp.int32(0)
    )
    end = repeat(lambda s: unfinished(s) & (s.rounds < 200), improve, start)
    return end.point - coef, ~unfinished(end)
