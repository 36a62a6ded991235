"""The Newton step under an L1 penalty: the minimum of a quadratic plus Σ l1·|b|.

While every coefficient keeps its sign, the penalty is linear and the minimum is one linear solve.
So: guess the support, solve on it, stop what crosses zero there, admit what wants to leave zero,
and repeat. The model never rises, and the zeros are exact.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxlogit.core.control import Array, choose, dot, each, namespace, repeat
from jaxlogit.core.solvers.hessians import Hessian, for_each_member, more_damping

_MAX_ROUNDS = 200
_LEAST_ADMITTED = 16  # the coefficients that may enter at once, however small the support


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


class _Line(NamedTuple):
    point: Array
    direction: Array
    subgradient: Array
    reaches_zero: Array  # the length of move at which each coefficient does
    first: Array  # the least of those


class _Move(NamedTuple):
    length: Array
    move: Array
    mapped: Array  # by the Hessian
    change: Array  # in the quadratic


class _Attempt(NamedTuple):
    step: Array
    is_true: Array
    failed: Array
    damping: Array  # for the next attempt


def steepest(coef: Array, gradient: Array, l1: Array) -> Array:
    """The smallest subgradient of the penalised objective. It is zero exactly at the optimum."""
    xp = namespace(coef)
    return gradient + xp.where(
        coef == 0, -xp.minimum(xp.maximum(gradient, -l1), l1), l1 * xp.sign(coef)
    )


def direction(lasso: Lasso, hessian: Hessian) -> tuple[Array, Array]:
    """The step, and whether it is the true one: not damped, and not cut short.

    A minimum needs positive curvature only on its support: outside, the penalty has its kink. So
    the Hessian is damped only if the search meets a support without it.
    """
    lasso = Lasso(*for_each_member(hessian, *lasso))

    def again(last: _Attempt, *_: Any) -> Array:
        return last.failed & (last.damping < np.inf)

    def attempt(last: _Attempt, hessian: Hessian, lasso: Lasso) -> _Attempt:
        coef, gradient, l1, free, scale = lasso
        distance = _distance(hessian.diagonal(), lasso)
        extra = _extra_curvature(hessian, lasso, distance) + each(last.damping) * scale**2
        step, finished = _search(hessian.plus_diagonal(extra), lasso, distance)
        promised = dot(gradient, step) + dot(abs(coef + step) - abs(coef), l1)
        failed = ~(promised < np.finfo(coef.dtype).eps)
        more = more_damping(last.damping, hessian, free, scale)
        return _Attempt(step, finished & ~failed & (last.damping == 0), failed, more)

    zero = 0 * dot(lasso.gradient, lasso.coef)  # one for each member
    no_step = namespace(lasso.coef).full_like(lasso.coef, np.nan)
    untried = _Attempt(no_step, is_true=zero != 0, failed=zero == 0, damping=zero)
    last = repeat(again, attempt, untried, hessian, lasso)
    return last.step, last.is_true


def _distance(diagonal: Array, lasso: Lasso) -> Array:
    """Roughly how far the optimum is, from the steps that each coefficient would take alone."""
    coef, gradient, l1, free, scale = lasso
    xp = namespace(lasso.coef)
    steps = abs(scale * steepest(coef, gradient, l1) / diagonal)
    steps = xp.where(free & ~_is_flat(diagonal, scale), steps, 0)
    return xp.minimum(steps.max(axis=-1) / (1 + abs(scale * coef).max(axis=-1)), 0.1)


def _is_flat(diagonal: Array, scale: Array) -> Array:
    return abs(diagonal) / scale**2 <= 4 * np.finfo(diagonal.dtype).tiny ** 0.5


def _extra_curvature(hessian: Hessian, lasso: Lasso, distance: Array) -> Array:
    """More curvature for penalised coefficients, which leaves the optimum where it is.

    L1 has an optimum even with a singular Hessian, as with more columns than rows. On the way to it
    the support can outgrow the rank, and conjugate gradients would then crawl. For them it is
    therefore large far away. It fades with the subgradient, which keeps convergence quadratic.

    Unpenalised coefficients get nothing, so that redundancy or separation among them still shows.
    Nor do those whose penalty is lost in the rounding of their gradient.
    """
    coef, _, l1, _, scale = lasso
    xp = namespace(lasso.coef)
    diagonal, limits = hessian.diagonal(), np.finfo(coef.dtype)
    share = each(xp.maximum(distance * hessian.far_lift, limits.eps ** (2 / 3)))
    # A column that no row uses gets so little that one step takes it to zero.
    least = xp.where(abs(coef) * scale**2 > l1 / 2, l1 / abs(2 * coef), scale**2)
    extra = xp.where(_is_flat(diagonal, scale), least, share * diagonal)
    penalised = l1 > 16 * limits.eps * abs(diagonal) / scale
    return xp.where(penalised, extra, 0)


def _search(hessian: Hessian, lasso: Lasso, distance: Array) -> tuple[Array, Array]:
    """The step, and whether the search for it finished. It is NaN where curvature fails."""
    coef, gradient, l1, free, _ = lasso
    xp = namespace(lasso.coef)
    units = xp.where(free, abs(hessian.diagonal()) ** -0.5, 0)
    violation = abs(steepest(coef, gradient, l1)) * units
    rounding = 4 * np.finfo(coef.dtype).eps * _length(xp.minimum(l1, abs(gradient)) * units)
    # Far from the optimum, the quadratic itself is only so accurate.
    share = xp.maximum(2 * hessian.accuracy, xp.minimum(30 * distance, 0.3))
    enough = share * _length(violation) + rounding

    def unfinished(search: _Search, enough: Array, *_: Any) -> Array:
        return ((search.residual > enough) & (search.rounds < _MAX_ROUNDS)) | (search.rounds == 0)

    support = _admit(free & ((coef != 0) | (l1 == 0)), violation)
    rounds = xp.zeros(coef.shape[:-1], np.int32)[()]
    start = _Search(coef, gradient, support, _length(violation), rounds)
    end = repeat(unfinished, _improve, start, enough, hessian, lasso, units)
    return end.point - coef, end.residual <= enough


def _improve(search: _Search, _: Array, hessian: Hessian, lasso: Lasso, units: Array) -> _Search:
    """One round: solve on the support, drop what crosses zero, and admit what wants to enter."""
    point, slope, support, _, rounds = search
    xp = namespace(search.point)
    l1 = lasso.l1
    subgradient = steepest(point, slope, l1)
    signs = xp.sign(xp.where(point == 0, -subgradient, point))
    solution, is_definite = hessian.solve(subgradient, support, lasso.scale)
    direction = -xp.where(each(is_definite), solution, np.nan)

    closing = support & (l1 > 0) & (signs * direction <= 0) & (direction != 0)
    reaches_zero = xp.where(closing, -point / direction, np.inf)
    line = _Line(point, direction, subgradient, reaches_zero, reaches_zero.min(axis=-1))
    length, move, mapped, change = _downhill_along(line, hessian)
    point, slope, support = point + move, slope + mapped, support & (reaches_zero > each(length))

    is_minimum = line.first > 1  # no sign changed, so this is the minimum on the support
    violation = abs(steepest(point, slope, l1)) * units
    residual, inside = _length(violation), _length(xp.where(support, violation, 0))
    # Clipping cost little, and there is more to gain outside the support than within it.
    is_near = (change < 0.45 * dot(direction, subgradient)) & (residual**2 > 2 * inside**2)
    support = choose(is_minimum | is_near, _admit(support, violation), support)
    return _Search(point, slope, support, residual, rounds + 1)


def _downhill_along(line: _Line, hessian: Hessian) -> _Move:
    """Shorten the move until the quadratic falls, with each coefficient stopping at zero.

    As far as the first zero it always falls, but that would drop only one coefficient a round.
    """
    xp = namespace(line.point)

    def of_length(length: Array, line: _Line, hessian: Hessian) -> _Move:
        is_dropped = line.reaches_zero <= each(length)
        move = xp.where(is_dropped, -line.point, each(length) * line.direction)
        mapped = hessian.times(move)
        return _Move(length, move, mapped, dot(move, line.subgradient + mapped / 2))

    def is_uphill(last: _Move, line: _Line, _: Hessian) -> Array:
        return (last.change > 0) & (last.length > line.first)

    def shorter(last: _Move, line: _Line, hessian: Hessian) -> _Move:
        length = last.length / 4 * (last.length > 1e-3)
        return of_length(xp.maximum(length, line.first), line, hessian)

    whole = of_length(xp.ones_like(line.first), line, hessian)
    return repeat(is_uphill, shorter, whole, line, hessian)


def _admit(support: Array, violation: Array) -> Array:
    """The support at most doubles, so that it seldom outgrows the rank of a wide X."""
    xp, size = namespace(violation), support.shape[-1]
    outside = xp.where(support, 0, violation)
    if xp is np and np.count_nonzero(outside, axis=-1).max() <= _LEAST_ADMITTED:
        return support | (outside > 0)
    room = xp.minimum(xp.maximum(support.sum(axis=-1, keepdims=True), _LEAST_ADMITTED), size)
    least = xp.take_along_axis(xp.sort(outside, axis=-1), size - room, axis=-1)
    return support | ((outside > 0) & (outside >= least))


def _length(vectors: Array) -> Array:
    return dot(vectors, vectors) ** 0.5
