"""Newton's method. For the logistic loss it is iteratively reweighted least squares (IRLS).

At each point, solve H·d = −g and try b + d. If the objective has not fallen, halve the step:
the full one can overshoot and diverge even where a finite minimum exists.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.core.autodiff import Quadratic
from jaxlogit.core.control import Array, choose, dot, each, namespace, repeat
from jaxlogit.core.matrix import product
from jaxlogit.core.objective import Objective, expand, l1_value
from jaxlogit.core.solvers import proximal
from jaxlogit.core.solvers.hessians import Formed, as_operator, secant_update, solve_damped
from jaxlogit.core.solvers.saddles import off_a_saddle
from jaxlogit.core.status import RUNNING, Status, first_that_holds

MAX_STEPS = 200


class State(NamedTuple):
    """Where a solve stands, and in the end its result. It may have a batch axis."""

    point: Array  # the best so far
    here: Quadratic  # the objective around it
    step: Array  # Newton's step from it
    size: Array  # of that step, in units of z
    length: Array  # the fraction of that step to try next
    n_steps: Array
    status: Array

    @property
    def trial(self) -> Array:
        return self.point + each(self.length) * self.step

    @property
    def coef(self) -> Array:
        """The last step is free, and doubles the number of correct digits."""
        return choose(self.status == Status.CONVERGED.value, self.point + self.step, self.point)


def minimize(
    objective: Objective,
    coef: Array,
    max_steps: Any = MAX_STEPS,
    tolerance: Any = None,
    hessian: Array = None,
    evaluate: Callable[[Objective, Array, int], Quadratic] = expand,
) -> State:
    """Run to the end. Given a `hessian`, BFGS keeps it current, and no other is computed."""

    def step(state: State, objective: Objective) -> State:
        trial = state.trial
        there = evaluate(objective, trial, 2 if hessian is None else 1)
        return advance(state, trial, there, objective, max_steps, tolerance)

    with np.errstate(all="ignore"):  # what is not finite ends in a status
        return repeat(lambda s, _: s.status == RUNNING, step, start(coef, hessian), objective)


def start(coef: Array, hessian: Array = None) -> State:
    xp, batch = namespace(coef), coef.shape[:-1]
    zeros, one = xp.zeros_like(coef), xp.ones(batch, coef.dtype)[()]
    if hessian is None:
        hessian = xp.broadcast_to(zeros[..., None], (*coef.shape, coef.shape[-1]))
    before, infinity = xp.full(batch, -1, np.int32)[()], one * np.inf
    nowhere = Quadratic(infinity, zeros, hessian)
    return State(coef, nowhere, zeros, infinity, one, before, xp.full_like(before, RUNNING)[()])


def advance(
    state: State,
    trial: Array,
    there: Quadratic,
    objective: Objective,
    max_steps: Any,
    tolerance: Any,
) -> State:
    """Move to the trial point or shorten the step, given the objective `there`."""
    moved, eps = trial - state.point, np.finfo(trial.dtype).eps
    noise = eps ** (0.6 if there.hessian is None else 0.37)  # BFGS's steps may shrink slowly
    if there.hessian is None:
        change = there.gradient - state.here.gradient
        there = there._replace(hessian=secant_update(state.here.hessian, moved, change))

    accepted = (state.n_steps < 0) | is_better(state, moved, there, objective)
    point, here = choose(accepted, (trial, there), (state.point, state.here))
    step, trusted = direction(point, here, objective)
    n_steps = choose(accepted, state.n_steps + 1, state.n_steps)
    size, length = measure(step, point, objective.scale)
    length = choose(accepted, length, state.length / 2)

    # Steps shrink quadratically near a minimum. Small ones that have stopped shrinking are noise.
    only_noise_left = (size <= noise) & (size > state.size / 2)
    arrived = (size <= (eps**0.5 if tolerance is None else tolerance)) | only_noise_left
    status = first_that_holds(
        (~(abs(here.value + size) < np.inf), Status.NOT_FINITE),
        (arrived & trusted, Status.CONVERGED),
        (arrived, Status.SINGULAR),
        (length * size < eps, Status.STALLED),
        (n_steps >= max_steps, Status.MAX_STEPS),
    )
    return State(point, here, step, size, length, n_steps, status)


def direction(coef: Array, here: Quadratic, objective: Objective) -> tuple[Array, Array]:
    """Newton's step, and whether it is the true one: not damped, and not cut short."""
    _, gradient, hessian = constrained(here, objective.constraint_projection)
    free, scale = objective.free, objective.scale
    if objective.l1 is not None:
        lasso = proximal.Lasso(coef, gradient, objective.l1, free, scale)
        step, trusted = proximal.direction(lasso, as_operator(hessian))
    else:
        step, trusted = solve_damped(as_operator(hessian), -gradient, free, scale)
    return off_a_saddle(coef, step, trusted, hessian, objective), trusted


def measure(step: Array, coef: Array, scale: Array) -> tuple[Array, Array]:
    """How far a step moves z, and the fraction of it to try first.

    Convergence is judged by the first alone. A small gradient or a small change in the loss proves
    nothing: both also occur with rare events, with uneven weights, and under separation, where
    Newton's step stays near 1 for ever.

    The fraction is 1, unless curvature has all but vanished: then the step is astronomical.
    """
    moves, effects = abs(scale * step), 1 + abs(scale * coef)
    fraction = (8 + 2 * effects.max(axis=-1)) / moves.max(axis=-1)
    return (moves / effects).max(axis=-1), namespace(coef).minimum(fraction, 1)


def constrained(here: Quadratic, projection: Array) -> Quadratic:
    """No slope in the directions of `projection`, and a curvature there that touches no others."""
    if projection is None:
        return here
    value, gradient, hessian = here
    loose = namespace(projection).eye(projection.shape[-1], dtype=projection.dtype) - projection
    stiff = each(each(abs(Formed(hessian).diagonal()).max(axis=-1))) * projection
    hessian = product(loose, product(hessian, loose)) + stiff
    return Quadratic(value, Formed(loose).times(gradient), hessian)


def is_better(state: State, moved: Array, there: Quadratic, objective: Objective) -> Array:
    """Armijo's rule: the objective must fall by some share of what its slope promised."""
    l1 = objective.l1
    l1_change = 0 if l1 is None else dot(abs(state.point + moved) - abs(state.point), l1)
    promised = dot(state.here.gradient, moved) + l1_change
    change = there.value - state.here.value + l1_change
    # Rounding hides a small change in the value, but the mean of the two slopes still measures it.
    size = abs(state.here.value) + l1_value(l1, state.point)
    hidden = abs(change) <= np.finfo(moved.dtype).eps ** 0.5 * size
    if objective.value_error is not None:
        hidden |= abs(change) <= objective.value_error
    by_slopes = (promised + dot(there.gradient, moved) + l1_change) / 2
    trace = 0 if there.hessian is None else as_operator(there.hessian).diagonal().sum(axis=-1)
    finite = abs(there.value + by_slopes + trace) < np.inf
    return finite & (choose(hidden, by_slopes, change) <= 1e-4 * promised)
