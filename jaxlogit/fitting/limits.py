"""A fit that has no finite estimate, and the test for one where no exact test applies."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jaxlogit.core.objective import Objective, expand
from jaxlogit.core.solvers import newton
from jaxlogit.core.solvers.hessians import restrict
from jaxlogit.core.status import Status
from jaxlogit.fitting.cone_signs import signs_on_cone
from jaxlogit.fitting.method import PATIENCE
from jaxlogit.fitting.problem import Problem
from jaxlogit.fitting.separation import is_unbounded

_FLAT = 1e-9  # a curvature of the mean loss, along columns of size 1
FAR = 8  # a distance along such columns
_MOST_RETRACED = 40
_FOLLOWED = 1e-5  # the error of a direction that Newton's method was heading in, at best


@dataclass(frozen=True)
class Recession:
    """The fit as `finite + t·direction`, for t → ∞. Every vector is over the flat coefficients."""

    finite: np.ndarray
    direction: np.ndarray  # it gives each separated row a margin of at least 1
    flat: np.ndarray  # columns: directions that no row depends on
    rounding: np.ndarray  # a bound on the rounding error of each entry of `flat`
    to_user: np.ndarray | None  # from the coordinates of the cone of separating directions
    null: np.ndarray  # columns: the span of that cone
    tolerance: float  # margins below it are ties
    edges: np.ndarray  # the separated rows, within that span
    direction_in_span: np.ndarray  # `direction`, within that span

    @classmethod
    def along(cls, finite: np.ndarray, direction: np.ndarray) -> "Recession":
        """From one direction that is known to separate, with no word on any others."""
        none = np.zeros((len(direction), 0))
        return cls(finite, direction, none, none, none, none[:0], 0, none[:0], np.zeros(0))

    def limits_of(self, functionals: np.ndarray) -> np.ndarray:
        """For linear functions (rows): 0 if one has a limit, ±inf, or NaN if it is undetermined."""
        tendency = np.zeros(len(functionals))
        inside = functionals if self.to_user is None else functionals @ self.to_user
        if (moving := is_unbounded(inside, self.null, self.tolerance)).any():
            along = inside[moving] @ self.null
            along /= np.linalg.norm(along, axis=1, keepdims=True)
            signs = signs_on_cone(along, self.edges, self.direction_in_span, self.tolerance)
            tendency[moving] = signs * np.inf
        unseen = np.abs(functionals @ self.flat) > np.abs(functionals) @ self.rounding
        return np.where(unseen.any(axis=1), np.nan, tendency)

    def other_directions(self) -> Iterator[np.ndarray]:
        """Directions near the sides of the cone, which the likelihood favours just as much."""
        if len(self.direction_in_span) < 2:
            return
        margins, axes = self.edges @ self.direction_in_span, np.eye(len(self.direction_in_span))
        for axis in np.vstack([axes, -axes]) * np.linalg.norm(self.direction_in_span):
            # Go 99% of the way to the nearest side, and scale up to keep every margin.
            closing = np.max(-(self.edges @ axis) / margins, initial=0.01)
            direction = self.null @ (100 * self.direction_in_span + 99 * axis / closing)
            yield direction if self.to_user is None else self.to_user @ direction

    @property
    def is_exact(self) -> bool:
        """If not, `finite` is far out already, and a long way further would move tied rows too."""
        return self.tolerance < _FOLLOWED

    @property
    def status(self) -> Status:
        return Status.SEPARATED if self.direction.any() else Status.RANK_DEFICIENT

    @property
    def far(self) -> np.ndarray:
        """A point at which the separated rows' probabilities are 0 and 1 to rounding."""
        return self.finite + 100 * self.direction


def find_limit(
    problem: Problem, objective: Objective, start: np.ndarray, end: newton.State
) -> Recession | None:
    """What Newton's method was heading for, if the loss has gone flat where it stopped.

    A direction that was flat from the start is one that the rows cannot see. Along another the
    estimate has run off to infinity, provided that going much further still costs nothing.
    """
    theta, free, value = end.point, objective.moving(end.point), end.here.value
    if not np.isfinite(end.here.hessian).all() or not np.isfinite(value):
        return None
    loose = (
        np.eye(len(theta))
        if objective.constraint_projection is None
        else np.eye(len(theta)) - objective.constraint_projection
    )
    # What is known between groups does not grow with their trials, and so fades from a mean loss.
    least = min(_FLAT, 1e-3 / objective.total) if problem.nodes else _FLAT

    def flat_axes(hessian: np.ndarray, among: np.ndarray) -> np.ndarray:
        sizes, axes = np.linalg.eigh(among.T @ restrict(np.asarray(hessian), free) @ among)
        return among @ axes[:, np.abs(sizes) < least + 1e-14 * np.abs(sizes).max()]

    def is_level(direction: np.ndarray) -> bool:
        values = [expand(objective, theta + t * direction, 0).value for t in (0.1, 1, 10)]
        rises = np.array(values) - value > 1e-7 * (1 + abs(value))  # a plain loss may overflow
        return bool(np.isfinite(values[0]) and not rises.any())

    sizes, axes = np.linalg.eigh(loose)
    with np.errstate(all="ignore"):
        flat = flat_axes(end.here.hessian, axes[:, sizes > 0.5])
        if not flat.size or np.abs(flat.T @ _slope(objective, end)).max() > 1e-6:
            return None
        unseen = flat_axes(np.nan_to_num(expand(objective, start).hessian), flat)
        reach = 1 + np.abs(theta).max()
        unseen = unseen[:, [is_level(reach * v) and is_level(-reach * v) for v in unseen.T]]
        outwards = flat @ flat.T - unseen @ unseen.T
        candidates = (outwards @ theta, outwards @ (theta - start))
        runaway = next((d for d in candidates if np.abs(d).max() > 1 and is_level(d)), None)
    if runaway is None and not unseen.size:
        return None
    return _limit(problem, theta, 0 * theta if runaway is None else runaway, unseen, _FOLLOWED)


def find_valley(
    problem: Problem, objective: Objective, start: np.ndarray, end: newton.State
) -> Recession | None:
    """Why Newton's method gave up, if it was in a valley that `find_limit` cannot follow.

    The valley may be curved, or the loss or its quadrature may lose its digits further out.
    """
    was_cut_short = end.status == Status.MAX_STEPS and end.n_steps < PATIENCE
    if end.status == Status.CONVERGED or was_cut_short:
        return None
    theta, hessian, none = end.point, end.here.hessian, np.zeros((len(start), 0))
    family, n_steps = problem.model.family, min(int(end.n_steps), _MOST_RETRACED)
    is_built_in = isinstance(family.given, str)
    # A likelihood above a half has every outcome on the right side.
    is_perfect = family.is_likelihood and objective.total * end.here.value < np.log(2)
    if (is_built_in or is_perfect) and np.abs(theta - start).max() > 2 * FAR:
        return _limit(problem, theta, theta - start, none, 1e-2)
    if not is_built_in and (idle := _first_idle_step(problem, objective, start, n_steps)):
        return _limit(problem, idle.point, idle.step, none, 1e-2)

    if not (np.isfinite(hessian).all() and np.all(np.abs(_slope(objective, end)) < 1e-6)):
        return None
    sizes, axes = np.linalg.eigh(restrict(np.asarray(hessian), objective.moving(theta)))
    flat = axes[:, np.abs(sizes) < 1e-6 * np.abs(sizes).max()]
    if np.abs(runaway := flat @ flat.T @ (theta - start)).max() > FAR:
        return _limit(problem, theta, runaway, none, 1e-3)
    return _limit(problem, theta, 0 * theta, flat, 1e-3) if flat.size else None


def along_ray(problem: Problem, theta: np.ndarray) -> Recession:
    """Where every free coefficient is known to be growing in proportion."""
    return _limit(problem, theta, theta * problem.free, np.zeros((len(theta), 0)), 1e-2)


def _slope(objective: Objective, end: newton.State) -> np.ndarray:
    """The gradient with any L1 penalty's, among the coefficients that can move."""
    pull = 0 if objective.l1 is None else objective.l1 * np.sign(end.point)
    return (end.here.gradient + pull) * objective.moving(end.point)


def _first_idle_step(
    problem: Problem, objective: Objective, start: np.ndarray, n_steps: int
) -> newton.State | None:
    """Retrace Newton's steps, to one far from the start that is still long and gains nothing."""
    theta = start
    for _ in range(n_steps):
        state = problem.minimize(theta, 1, objective=objective)
        if state.status != Status.MAX_STEPS:
            break
        theta, step, length = state.point, state.step, np.linalg.norm(state.step)
        gain = objective.total * abs(state.here.gradient @ step)
        if gain < 1e-3 and length > 0.3 and (theta - start) @ step > FAR * length:
            return state
    return None


def _limit(
    problem: Problem, theta: np.ndarray, runaway: np.ndarray, unseen: np.ndarray, tolerance: float
) -> Recession:
    """From directions in θ: the one that runs off, or zero, and columns that change nothing."""
    runaway = runaway * (abs(runaway) > tolerance * abs(runaway).max())
    T = problem.basis.jacobian(theta)
    cone = runaway[:, None] / np.linalg.norm(runaway) if runaway.any() else unseen[:, :0]
    ray = np.ones((cone.shape[1],) * 2)
    return Recession(
        finite=problem.basis.to_user(theta),
        direction=T @ runaway * is_unbounded(T, cone, tolerance),
        flat=T @ unseen,
        rounding=tolerance * np.outer(np.abs(T).sum(axis=1), np.ones(unseen.shape[1])),
        to_user=T,
        null=cone,
        tolerance=tolerance,
        edges=ray,
        direction_in_span=ray.sum(axis=0),
    )
