"""Newton's method for a wide lasso, or for a batch of them.

The gradient is taken over all the coefficients, but each step only among the few that are in the
model or near to entering it. The last step must be too small to bring any other in.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.core.autodiff import Quadratic
from jaxlogit.core.control import choose, dot, each, repeat, select
from jaxlogit.core.objective import Objective
from jaxlogit.core.solvers import newton, pivoting, proximal
from jaxlogit.core.solvers.gathered import Gathered
from jaxlogit.core.solvers.matrix_free import (
    TooManyProducts,
    expand_by_rows,
    lasso_hessian,
    mean_curvature,
)
from jaxlogit.core.status import RUNNING, Status, first_that_holds
from jaxlogit.runtime.threads import batches

_NEAR = 0.98  # of the gradient at which a coefficient leaves zero
_SOON_NEAR = 0.9  # these columns are gathered too, so that one copy serves several steps
_LEAST_ROOM = 64  # coefficients that may be added at once, however small the model
_HESSIAN_BYTES = 2**27  # for a batch's Hessians and their factors
_EPS = np.finfo(float).eps
_NOISE = _EPS**0.6  # a step this small may be no more than rounding
_FLAT_NOISE = 1e-4  # the same, in a direction that has no curvature of its own


class Narrowing(NamedTuple):
    """One step among some columns, as far as the choice of its method depends on it."""

    size: int  # the coefficients of each member
    shared: int  # those of all the members together
    n_members: int
    n_rows: int
    work: float  # the cost of X·b for one column
    is_rough: bool
    is_stiff: bool  # whether conjugate gradients have run out before


class Plan(NamedTuple):
    products: float  # that conjugate gradients may take. With none, Hessians are formed
    densely: bool = False  # whether the columns of a sparse X are made dense for that


class _Trial(NamedTuple):
    """A point along the last step, and the objective there."""

    point: np.ndarray
    length: np.ndarray
    is_better: np.ndarray
    here: Quadratic
    curvatures: tuple  # of each block's rows
    ridge: np.ndarray


class _Choice(NamedTuple):
    """The coefficients that a step may move."""

    chosen: np.ndarray
    is_rough: np.ndarray  # whether so many want in that precision would be wasted
    hessians: np.ndarray  # of objects: each member's among its chosen, or None
    travelled: np.ndarray  # the size of all the steps since that was formed


def minimize(
    objective: Objective,
    coef: np.ndarray,
    max_steps: int,
    tolerance: float,
    planner: Callable[[Narrowing], Plan],
) -> newton.State:
    """The result has no Hessian."""
    points = np.atleast_2d(coef)
    state = newton.start(points)
    state = state._replace(here=state.here._replace(hessian=None))
    nothing = _fresh(np.zeros(points.shape, bool), np.zeros(len(points), bool))

    def running(progress: tuple, _: Objective) -> np.ndarray:
        return progress[0].status == RUNNING

    with np.errstate(all="ignore"):
        advance = _Solver(max_steps, tolerance, planner).advance
        end, _ = repeat(running, advance, (state, nothing), objective)
    return end if coef.ndim > 1 else select(end, 0)


@dataclass
class _Solver:
    max_steps: int
    tolerance: float
    planner: Callable[[Narrowing], Plan]
    is_stiff: bool = False
    gathered: Gathered | None = None

    def advance(self, progress: tuple, objective: Objective) -> tuple[newton.State, _Choice]:
        """Take the last step, and find the next.

        A step leaves an error of about its size times the distance from where its Hessian was
        formed. For Newton's own step that is its square, which is what the tolerance allows for.
        """
        state, choice = progress
        trial, allowed = _line_search(state, objective), self.tolerance**2
        slack = objective.l1 - abs(trial.here.gradient)  # below 0, a coefficient leaves zero
        np.copyto(slack, np.inf, where=~objective.free)

        # An old Hessian is kept if two more steps by it will do, and nothing else wants in.
        is_kept = choice.hessians.astype(bool) & (state.size * choice.travelled**3 <= allowed)
        if is_kept.any():
            is_kept &= ((slack >= 0) | choice.chosen).all(axis=-1)
        if not is_kept.all():
            choice = choose(is_kept, choice, _candidates(objective, trial.point, slack))
        lasso = proximal.Lasso(
            trial.point, trial.here.gradient, objective.l1, choice.chosen, objective.scale
        )
        step, is_true = self._direction(objective, lasso, trial, choice, slack)

        places = np.flatnonzero(choice.chosen.any(axis=0) | (np.arange(step.shape[-1]) == 0))
        moves, narrow = step.take(places, -1), _among(lasso, places)
        size, length = newton.measure(moves, narrow.coef, narrow.scale)
        travelled = np.where(choice.is_rough, np.inf, choice.travelled + size)
        curvature = mean_curvature(trial.curvatures)  # and about the mean squared residual
        if (arrived := size * travelled <= allowed).any():
            reach = each(_reach(narrow, moves, curvature)) * objective.scale
            arrived &= ((slack >= reach) | choice.chosen).all(axis=-1)
        if (is_small := ~arrived & ~choice.is_rough & (size <= _FLAT_NOISE)).any():
            has_stalled = (size <= _NOISE) & (size > state.size / 2)
            arrived |= is_small & (has_stalled | _is_stationary(narrow, curvature**0.5))

        n_steps = state.n_steps + 1
        status = first_that_holds(
            (~(abs(trial.here.value + size) < np.inf), Status.NOT_FINITE),
            (arrived & is_true, Status.CONVERGED),
            (arrived, Status.SINGULAR),
            (~trial.is_better, Status.STALLED),
            (n_steps >= self.max_steps, Status.MAX_STEPS),
        )
        state = newton.State(trial.point, trial.here, step, size, length, n_steps, status)
        return state, choice._replace(travelled=travelled)

    def _direction(
        self,
        objective: Objective,
        lasso: proximal.Lasso,
        trial: _Trial,
        choice: _Choice,
        slack: np.ndarray,
    ) -> tuple[np.ndarray, Any]:
        """By conjugate gradients, while they beat forming Hessians."""
        lasso = proximal.Lasso(*np.broadcast_arrays(*lasso))
        while not choice.hessians.all() and (most := self._plan(objective, choice, slack)):
            # They leave a share of any step, so their last must be a tenth of Newton's.
            choice.hessians[:], choice.travelled[:] = None, 10 * self.tolerance
            try:
                return self._by_products(lasso, trial, most)
            except TooManyProducts:
                self.is_stiff = True

        step, is_true = np.zeros(slack.shape), np.empty(len(slack), bool)
        bytes_each = 16 * np.mean(np.count_nonzero(choice.chosen, axis=-1) ** 2)
        for some in (parts := batches(len(step), bytes_each, _HESSIAN_BYTES)):
            own = (lasso, trial, choice)
            own = select(own, some) if len(parts) > 1 else own
            step[some][choice.chosen[some]], is_true[some] = self._by_hessians(*own)
            if len(parts) > 1:  # there is no room to keep them
                choice.hessians[some] = None
        return step, is_true

    def _plan(self, objective: Objective, choice: _Choice, slack: np.ndarray) -> float:
        """Gather the chosen columns, and say how many products the step may take."""
        blocks, (n_members, size) = objective.blocks, slack.shape
        width = next(iter(blocks)).X.width
        wanted: Any = choice.chosen.reshape(-1, width).any(axis=0)
        wanted[0] = True  # it may be the intercept, which centres the others
        count = int(np.count_nonzero(wanted))
        job = Narrowing(
            size=int(np.count_nonzero(choice.chosen)) // n_members,
            shared=count * size // width,
            n_members=n_members,
            n_rows=_n_rows(objective),
            work=sum(rows.X.work for rows in blocks),
            is_rough=n_members == 1 and bool(choice.is_rough[0]),
            is_stiff=self.is_stiff,
        )
        products, densely = self.planner(job)
        if self.gathered is None or not self.gathered.serves(wanted, densely):
            soon = wanted | (slack < (1 - _SOON_NEAR) * objective.l1).reshape(-1, width).any(axis=0)
            wanted = soon if np.count_nonzero(soon) < 2 * count else wanted
            self.gathered = Gathered.of(blocks, wanted, densely)
        return products

    def _by_products(self, lasso: proximal.Lasso, trial: _Trial, most: float) -> tuple:
        assert self.gathered is not None
        step = np.zeros_like(lasso.coef)
        places = self.gathered.places(step.shape[-1])
        members = slice(None) if len(step) > 1 else 0  # one is quicker without the batch axis
        *narrow, ridge = (v[members].take(places, -1) for v in (*lasso, trial.ridge))
        curvatures = select(trial.curvatures, members)
        hessian = lasso_hessian(self.gathered.blocks, curvatures, ridge, most)
        step[:, places], is_true = proximal.direction(proximal.Lasso(*narrow), hessian)
        return step, is_true

    def _by_hessians(self, lasso: proximal.Lasso, trial: _Trial, choice: _Choice) -> tuple:
        """The steps of the chosen coefficients alone. Missing Hessians are formed, and kept."""
        assert self.gathered is not None
        chosen, is_missing = choice.chosen, ~choice.hessians.astype(bool)
        if is_missing.any():
            grams = self.gathered.grams(trial.curvatures, chosen, np.flatnonzero(is_missing))
            new = np.divmod(np.flatnonzero(chosen & each(is_missing)), chosen.shape[-1])
            choice.hessians[is_missing] = pivoting.lifted(
                list(grams), trial.ridge[new], lasso.l1[new], choice.is_rough[is_missing]
            )
        entries = np.divmod(np.flatnonzero(chosen), chosen.shape[-1])
        return pivoting.directions(select(lasso, entries), choice.hessians.tolist())


def _line_search(state: newton.State, objective: Objective) -> _Trial:
    """Halve each member's step until the objective falls."""

    def attempt(length: np.ndarray, state: newton.State, objective: Objective) -> _Trial:
        moved = each(length) * state.step
        point, is_better = state.point + moved, (state.n_steps < 0) | (state.size <= _NOISE)
        value, gradient, curvatures, ridge = expand_by_rows(objective, point)
        here = Quadratic(value, gradient)
        if not is_better.all():
            is_better |= newton.is_better(state, moved, here, objective)
        return _Trial(point, length, is_better, here, curvatures, ridge)

    def again(last: _Trial, state: newton.State, _: Objective) -> np.ndarray:
        return ~last.is_better & (last.length * state.size >= _EPS)

    def shorter(last: _Trial, state: newton.State, objective: Objective) -> _Trial:
        return attempt(last.length / 2, state, objective)

    return repeat(again, shorter, attempt(state.length, state, objective), state, objective)


def _candidates(objective: Objective, coef: np.ndarray, slack: np.ndarray) -> _Choice:
    """The model, and as many of the coefficients that are nearest to entering it as have room."""
    l1, inside = np.broadcast_to(objective.l1, coef.shape), objective.moving(coef)
    near = (slack <= (1 - _NEAR) * objective.l1) & ~inside
    n_inside, is_rough = np.count_nonzero(inside, axis=-1), np.zeros(len(coef), bool)
    few = 0.02 * n_inside + 16
    for member in np.flatnonzero(np.count_nonzero(near, axis=-1) > few):
        places = np.flatnonzero(near[member])
        shares = slack[member, places] / l1[member, places]
        room, spare = _room(objective, coef.shape, n_inside[member])
        if len(places) > room:
            near[member, places[np.argpartition(shares, room)[room:]]] = False
        # A rough step lets everything in. Past the rank of X, they could only leave one by one.
        n_wanting = min(np.count_nonzero(shares < -1e-3), room)
        is_rough[member] = min(few[member], room - 1) < n_wanting <= spare
    return _fresh(inside | near, is_rough)


def _room(objective: Objective, shape: tuple, n_inside: int) -> tuple[int, int]:
    """How many coefficients may enter at once, and how many more the rows can tell apart."""
    (n_members, size), n_rows = shape, _n_rows(objective)
    n_predictors = size // next(iter(objective.blocks)).X.width
    spare = (n_rows * n_predictors if objective.penalty is None else size) - n_inside
    growth = 3 * n_inside if n_members == 1 else n_inside // 2  # a batch starts near its solutions
    room = max(growth, min(size, 4 * n_rows) // 64, _LEAST_ROOM)
    return min(room, max(spare, _LEAST_ROOM // 4)), spare


def _fresh(chosen: np.ndarray, is_rough: np.ndarray) -> _Choice:
    return _Choice(chosen, is_rough, np.full(len(chosen), None), np.zeros(len(chosen)))


def _among(lasso: proximal.Lasso, places: np.ndarray) -> proximal.Lasso:
    return proximal.Lasso(*(values.take(places, -1) for values in lasso))


def _reach(lasso: proximal.Lasso, step: np.ndarray, curvature: np.ndarray) -> np.ndarray:
    """How far a step can move the gradient of a column of size 1.

    By Cauchy and Schwarz it is √(stepᵀ·H·step) times the root of that column's own curvature, and
    the square of the first is at most what the step's slope promises.
    """
    coef, gradient, l1, _, _ = lasso
    promised = dot(gradient, step) + dot(abs(coef + step) - abs(coef), l1)
    return np.sqrt(abs(promised) * curvature)


def _is_stationary(lasso: proximal.Lasso, residual: np.ndarray) -> np.ndarray:
    """Whether the penalty cancels the gradient to within the rounding of a typical residual.

    A lasso's minimum can be a whole segment, as in a softmax. Steps along that never shrink.
    """
    coef, gradient, l1, chosen, scale = lasso
    violation = abs(proximal.steepest(coef, gradient, l1)) / scale
    return (violation * chosen).max(axis=-1) <= 32 * _EPS * residual


def _n_rows(objective: Objective) -> int:
    return sum(rows.y.shape[-1] for rows in objective.blocks)
