"""Whether a solver failed because it met a kink in a penalty that was given as a function."""

from typing import NamedTuple

import numpy as np

from jaxlogit.core.control import Array, choose, namespace, repeat
from jaxlogit.core.objective import Objective
from jaxlogit.core.penalties import Smooth
from jaxlogit.core.solvers import newton
from jaxlogit.core.status import Status

_HALVINGS = 26  # these leave 1e-8 of a smooth change in slope, and all of a jump
_FAIR_TRIAL = 30  # steps. A solver that was allowed fewer may only have been passing the kink


class _Bracket(NamedTuple):
    ends: tuple[Array, Array]
    slopes: tuple[Array, Array]
    halvings: Array


def with_kink_named(objective: Objective, end: newton.State) -> Array:
    """The status of one solve, with KINK in place of a failure that a kink explains.

    A solver jams where each step crosses a kink, so bisect its next step for a jump in the
    penalty's slope. On the very tip of a norm the derivatives are 0/0 instead.
    """
    penalty, point, xp = objective.penalty, end.point, namespace(end.point)
    if not isinstance(penalty, Smooth):
        return end.status
    was_cut_short = (end.status == Status.MAX_STEPS.value) & (end.n_steps < _FAIR_TRIAL)
    failed = (end.status != Status.CONVERGED.value) & ~was_cut_short

    def slope(at: Array) -> Array:
        gradient = penalty.expand(objective, at, 1).gradient
        return xp.where(objective.free, gradient / objective.scale, 0)

    def gap(one: Array, other: Array) -> Array:
        return abs(one - other).max()

    def halve(bracket: _Bracket) -> _Bracket:
        (start, stop), (first, last), count = bracket
        middle = (start + stop) / 2
        there = slope(middle)
        near = _Bracket((start, middle), (first, there), count + 1)
        far = _Bracket((middle, stop), (there, last), count + 1)
        return choose(gap(first, there) >= gap(there, last), near, far)

    # Over an astronomical step, even a smooth slope would seem to jump.
    ahead = point + end.step * newton.measure(end.step, point, objective.scale)[1]
    whole = _Bracket((point, ahead), (slope(point), slope(ahead)), np.int32(0))
    last = repeat(lambda bracket: failed & (bracket.halvings < _HALVINGS), halve, whole)
    rounding = 1e3 * np.finfo(point.dtype).eps * abs(last.slopes[0]).max()
    jumps = gap(*last.slopes) > 0.01 * gap(*whole.slopes) + rounding

    value, gradient, hessian = penalty.expand(objective, point, 2)
    is_on_a_tip = xp.isfinite(value) & ~xp.isfinite(gradient.sum() + hessian.sum())
    return choose(failed & (jumps | is_on_a_tip), np.int32(Status.KINK), end.status)
