"""The Newton step under an L1 penalty: the minimum of a quadratic plus Σ l1·|b|.

While every coefficient keeps its sign, the penalty is linear and the minimum is one linear solve.
So: guess the support, solve on it, drop what reaches zero, admit what wants to leave zero, and
repeat. Every round lowers the model, and the zeros are exact.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxlogit.core import curvature
from jaxlogit.core.control import Array, choose, dot, each, namespace, repeat

FEW = 384  # up to this many coefficients, a round of the search is cheap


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
    residual: Array  # how far `point` is from the minimum, as the length of its subgradient
    rounds: Array


def in_model(coef: Array, l1: Array, free: Array) -> Array:
    """The free coefficients that the penalty does not hold at zero."""
    return free & ((coef != 0) | (l1 == 0))


def steepest(coef: Array, gradient: Array, l1: Array) -> Array:
    """The smallest subgradient of the penalised objective. It is zero exactly at the optimum."""
    xp = namespace(coef)
    return gradient + xp.where(
        coef == 0, -xp.minimum(xp.maximum(gradient, -l1), l1), l1 * xp.sign(coef)
    )


def working_set(lasso: Lasso) -> np.ndarray:
    """The coefficients in the model, and the zeros that are nearest to entering it.

    A step needs no other columns of X. The next gradient checks those.
    """
    coef, gradient, l1, free, scale = lasso
    inside = in_model(coef, l1, free)
    near = np.flatnonzero(free & ~inside & (abs(gradient) >= 0.9 * l1))
    room = max(int(inside.sum()), 64)
    if len(near) > room:
        near = near[np.argpartition(((l1 - abs(gradient)) / scale)[near], room)[:room]]
    inside[near] = inside[0] = True  # the first column may be the intercept that centres the others
    return np.flatnonzero(inside)


def direction(lasso: Lasso, hessian: Any) -> tuple[Array, Array]:
    """The step, and whether it is the true one: not damped, and not cut short."""
    if isinstance(hessian, curvature.Partly):
        step, few = np.zeros_like(lasso.coef), Lasso._make(a[hessian.chosen] for a in lasso)
        step[hessian.chosen], trusted = direction(few, hessian.hessian)
        return step, trusted
    lasso = Lasso(*curvature.for_each_member(hessian, *lasso))
    lifted, inside = _lift(hessian, lasso), in_model(lasso.coef, lasso.l1, lasso.free)
    # A minimum needs positive curvature only within the model: outside, the penalty has its kink.
    within = curvature.make_definite(lifted, inside, lasso.scale).damping
    lifted = curvature.add_diagonal(lifted, each(within) * lasso.scale**2)
    matrix, _, outside = curvature.make_definite(lifted, lasso.free, lasso.scale, ~inside)
    step, finished = _search(matrix, lasso)
    enters = ((step != 0) & ~inside).any(axis=-1)
    return step, finished & (within == 0) & ((outside == 0) | ~enters)


def _lift(hessian: Any, lasso: Lasso) -> Any:
    """More curvature for penalised coefficients, which leaves the optimum where it is.

    L1 has an optimum even with a singular Hessian, as with more columns than rows. On the way to it
    the support can outgrow the rank, and a solve on it would then run off to the nearest zero and
    drop one coefficient a round. Where rounds are costly, the lift is therefore large far away. It
    fades with the subgradient, which keeps convergence quadratic.

    Unpenalised coefficients get nothing, so that redundancy or separation among them still shows.
    Nor do those whose penalty is lost in the rounding of their gradient.
    """
    (coef, gradient, l1, free, scale), xp = lasso, namespace(lasso.coef)
    diagonal, limits = curvature.diagonal(hessian), np.finfo(coef.dtype)
    flat = abs(diagonal) / scale**2 <= 4 * limits.tiny**0.5
    share = limits.eps ** (2 / 3)
    if coef.shape[-1] > FEW:
        pull = steepest(coef, gradient, l1)
        lone_steps = xp.where(free & ~flat, abs(scale * pull / diagonal), 0)
        distance = lone_steps.max(axis=-1) / (1 + abs(scale * coef).max(axis=-1))
        share = each(xp.clip(distance, share, 0.1))
    extra = xp.where(flat, scale**2, share * diagonal)
    penalised = l1 > 16 * limits.eps * abs(diagonal) / scale
    return curvature.add_diagonal(hessian, xp.where(penalised, extra, 0))


def _search(hessian: Any, lasso: Lasso) -> tuple[Array, Array]:
    """The step, and whether the search for it finished."""
    (coef, gradient, l1, free, _), xp = lasso, namespace(lasso.coef)
    units = xp.where(free, curvature.diagonal(hessian) ** -0.5, 0)
    violation = abs(steepest(coef, gradient, l1)) * units
    rounding = 4 * np.finfo(coef.dtype).eps * _length(xp.minimum(l1, abs(gradient)) * units)
    enough = 2 * curvature.accuracy(hessian) * _length(violation) + rounding

    def unfinished(search: _Search, _: Any, l1: Array, units: Array, enough: Array) -> Array:
        return (search.residual > enough) & (search.rounds < 200)

    support = _admit(in_model(coef, l1, free), violation)
    rounds = xp.zeros(coef.shape[:-1], np.int32)[()]
    start = _Search(coef, gradient, support, _length(violation), rounds)
    end = repeat(unfinished, _improve, start, hessian, l1, units, enough)
    return end.point - coef, end.residual <= enough


def _improve(search: _Search, hessian: Any, l1: Array, units: Array, _: Array) -> _Search:
    (point, slope, support, _, rounds), xp = search, namespace(search.point)
    pull = steepest(point, slope, l1)
    signs = xp.sign(xp.where(point == 0, -pull, point))
    direction = -curvature.solve(hessian, pull, support)
    closing = (l1 > 0) & (signs * direction <= 0) & (direction != 0)
    reaches_zero = xp.where(closing, -point / direction, np.inf)

    def go(length: Any) -> tuple[Array, Array, Array]:
        move = xp.where(reaches_zero <= length, -point, length * direction)
        mapped = curvature.times(hessian, move)
        return dot(move, pull + mapped / 2), point + move, slope + mapped

    # Stopping at the first zero is always downhill. Going past it can drop many at once.
    first = xp.minimum(reaches_zero.min(axis=-1), 1)
    best = go(each(first))
    for length in () if xp is np and (first == 1).all() else (0.25, 1.0):
        other = go(length)
        best = choose(other[0] < best[0], other, best)
    gain, point, slope = best

    support = support & ((point != 0) | (reaches_zero > each(first)))
    violation = abs(steepest(point, slope, l1)) * units
    residual, inside = _length(violation), _length(xp.where(support, violation, 0))
    more_to_gain_outside = (gain < 0) & (residual**2 > 2 * inside**2)
    support = choose((first == 1) | more_to_gain_outside, _admit(support, violation), support)
    return _Search(point, slope, support, residual, rounds + 1)


def _admit(support: Array, violation: Array) -> Array:
    """The support at most doubles, so that it seldom outgrows the rank of a wide X."""
    xp, size = namespace(violation), support.shape[-1]
    outside = xp.where(support, 0, violation)
    room = xp.minimum(xp.maximum(support.sum(axis=-1, keepdims=True), 16), size)
    least = xp.take_along_axis(xp.sort(outside, axis=-1), size - room, axis=-1)
    return support | ((outside > 0) & (outside >= least))


def _length(vectors: Array) -> Array:
    return dot(vectors, vectors) ** 0.5
