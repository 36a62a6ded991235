"""A quicker likelihood for the profiles of a large mixed model.

The fit's own rule has the nodes that place the estimate to a thousandth of an error. Fewer give the
likelihood's shape, once it is tilted to have its maximum there too. And a profile ends with many
small steps, which a Taylor series about the first of them can answer. With several factors
a Hessian is dear, so each series has that of the nearest one, updated as in BFGS.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxlogit.core.autodiff import Quadratic
from jaxlogit.core.control import Array, select
from jaxlogit.core.objective import expand_at
from jaxlogit.core.solvers import newton
from jaxlogit.core.solvers.hessians import secant_update
from jaxlogit.core.status import Status
from jaxlogit.core.units.quadrature import MOST_HERMITE
from jaxlogit.fitting import method, wide_effects
from jaxlogit.fitting.problem import Problem
from jaxlogit.fitting.solved import Solved
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.likelihood.profile import profile_limits


def quick_limits(fitted: Fitted, functionals: np.ndarray, cutoffs: np.ndarray) -> np.ndarray:
    """Each function's profile limits. A stand-in's are within a few thousandths of an error."""

    def limits_of(solved: Solved) -> np.ndarray:
        return functionals @ solved.coef[:, None] + profile_limits(solved, functionals, cutoffs)

    problem = fitted.problem
    if not method.profiles_a_stand_in(problem.model, problem.n_rows, problem.nodes):
        return limits_of(fitted.optimum)
    quick = stand_in(fitted)
    limits = limits_of(quick)
    if quick.problem.nodes == problem.nodes or _holds_far_out(quick, fitted, cutoffs):
        return limits
    return limits_of(stand_in(fitted, keeps_nodes=True))


def _holds_far_out(quick: Solved, fitted: Fitted, cutoffs: np.ndarray) -> bool:
    """Whether its deviance is the fit's own at the widest effects that came near a limit.

    Any rule is exact at a deviation of zero, so agreement at the estimate may show little.
    """
    problem, (series,) = fitted.problem, quick.problem.objective.blocks
    points = np.array([point for point, _ in series.known])
    rises = np.array([there.value for _, there in series.known]) - quick.end.here.value
    is_near = 2 * problem.total * rises < (cutoffs.max(initial=0) + 1) ** 2
    widest = np.argmax(np.where(is_near, wide_effects.width(problem, points), -1))
    own = expand_at(problem.objective, points[widest], 0).value - fitted.estimate.mean_loss
    return bool(2 * problem.total * abs(own - rises[widest]) < method.STAND_IN_ERROR)


def stand_in(fitted: Fitted, keeps_nodes: bool = False) -> Solved:
    problem = fitted.problem
    theta = problem.start_at(fitted.estimate.coef, exactly=True)
    by_secants = problem.model.family.structure.has_several_factors
    coarse = None if keeps_nodes or by_secants else _with_few_nodes(problem, theta)
    here = _with_last_hessian(fitted, theta) if by_secants else None
    problem, here = coarse or (problem, here or problem.expand(theta))
    (units,), level = problem.objective.blocks, here._replace(gradient=0 * theta)
    reaches = method.series_reach(problem.total, by_secants)
    series = _Series(units, theta, here.gradient, *reaches, by_secants)
    own, objective = level, problem.objective
    if objective.penalty is not None:  # a prior is no part of the kernel
        own = Quadratic(*map(np.subtract, level, objective.penalty.expand(objective, theta, 2)))
    series.known.append((theta, own))
    end = newton.start(theta)._replace(here=level, status=np.int32(Status.CONVERGED))
    return Solved(problem.with_kernel(series), end)


def _with_last_hessian(fitted: Fitted, theta: np.ndarray) -> Quadratic | None:
    """The objective at θ with the solver's own Hessian, unless that ended at a mirror image."""
    solved = fitted.solved
    if solved is None or not np.allclose(solved.theta, theta, rtol=0, atol=1e-4):
        return None
    return expand_at(solved.problem.objective, theta, 1)._replace(hessian=solved.end.here.hessian)


def _with_few_nodes(problem: Problem, theta: np.ndarray) -> tuple[Problem, Quadratic] | None:
    """The first coarser rule whose own maximum is near θ, and its objective there."""
    own = problem.nodes or 0
    for nodes in problem.model.family.node_counts():
        if nodes and method.LEAST_STAND_IN <= nodes < own <= MOST_HERMITE:
            coarse = replace(problem, nodes=nodes)
            here = coarse.expand(theta)
            step, _ = newton.direction(theta, here, coarse.objective)
            if np.abs(step).max() < method.MOST_TILTED:
                return coarse, here
    return None


@dataclass(frozen=True, eq=False)
class _Series:
    """A kernel less its `tilt`, which is expanded anew only away from every known point."""

    units: Any
    estimate: np.ndarray
    tilt: np.ndarray
    errors: float  # how far a series reaches, in the standard errors of its own Hessian
    reach: float  # the same, in any one coordinate
    by_secants: bool
    known: list[tuple[np.ndarray, Quadratic]] = field(default_factory=list)

    @property
    def numbers_held(self) -> int:
        return self.units.numbers_held

    def select(self, members: Array) -> "_Series":
        return self

    def expand(self, loss: Any, coef: np.ndarray, total: Array, order: int) -> Quadratic:
        if coef.ndim == 1:
            return select(self.expand(loss, coef[None], total, order), 0)
        found = [self._around(loss, point, total, order)[: order + 1] for point in coef]
        return Quadratic(*map(np.stack, zip(*found, strict=True)))

    def _reaches(self, point: np.ndarray, total: Array) -> np.ndarray:
        """Along each coordinate. The last ones are the triangular root of the covariance."""
        reaches = np.full(len(point), self.reach)
        if self.by_secants:  # whose reach is short already
            return reaches
        rows, columns = np.tril_indices(self.units.parts[0].Z.shape[1])
        least = np.abs(point[-len(rows) :][rows == columns]).min()
        near_zero = method.deviation_reach(least, len(self.units.weights), total)
        reaches[-len(rows) :] = min(self.reach, near_zero)
        return reaches

    def _around(self, loss: Any, point: np.ndarray, total: Array, order: int) -> Quadratic:
        reaches = self._reaches(point, total)

        def distance(centre: np.ndarray, there: Quadratic) -> float:
            move = point - centre
            errors = np.sqrt(total * abs(move @ there.hessian @ move))
            shares = errors / self.errors, np.max(abs(move) / reaches)
            return np.nan_to_num(max(shares), nan=np.inf)

        centre, there = min(self.known, key=lambda known: distance(*known))
        # A profile asks for values alone only to choose between starts, so any series will do.
        if order == 0 or distance(centre, there) <= 1:
            (value, gradient, hessian), move = there, point - centre
            change = hessian @ move
            return Quadratic(value + move @ (gradient + change / 2), gradient + change, hessian)
        value, gradient, hessian = self.units.expand(loss, point, total, 2 - self.by_secants)
        value, gradient = value - self.tilt @ (point - self.estimate), gradient - self.tilt
        if self.by_secants:
            hessian = secant_update(there.hessian, point - centre, gradient - there.gradient)
        here = Quadratic(value, gradient, hessian)
        self.known.append((point.copy(), here))
        return here
