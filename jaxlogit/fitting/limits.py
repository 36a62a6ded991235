"""A fit that has no finite estimate, and the test for one where no exact test applies."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jaxlogit.core import curvature, newton
from jaxlogit.core.objective import Objective, expand
from jaxlogit.core.status import Status
from jaxlogit.fitting.problem import Problem
from jaxlogit.fitting.separation import is_unbounded, project

_FLAT = 1e-9  # a curvature of the mean loss, along columns of size 1


@dataclass(frozen=True)
class Limit:
    """The fit as `finite + t·direction`, for t → ∞. Every vector is over the flat coefficients."""

    finite: np.ndarray
    direction: np.ndarray  # it gives each separated row a margin of at least 1
    flat: np.ndarray  # columns: directions that no row depends on
    rounding: np.ndarray  # a bound on the rounding error of each entry of `flat`
    to_user: np.ndarray  # from the coordinates of the cone of separating directions
    null: np.ndarray  # columns: the span of that cone
    tolerance: float  # margins below it are ties
    edges: np.ndarray  # the separated rows, within that span
    heading: np.ndarray  # `direction`, likewise

    def drift(self, functionals: np.ndarray) -> np.ndarray:
        """For linear functions (rows): 0 if one has a limit, ±inf, or NaN if it is undetermined."""
        drift, inside = np.zeros(len(functionals)), functionals @ self.to_user
        for i in np.flatnonzero(is_unbounded(inside, self.null, self.tolerance)):
            along = inside[i] @ self.null
            along /= np.linalg.norm(along)
            rises, falls = (self._can_increase(sign * along) for sign in (1, -1))
            drift[i] = np.nan if rises == falls else np.inf if rises else -np.inf
        unseen = np.abs(functionals @ self.flat) > np.abs(functionals) @ self.rounding
        return np.where(unseen.any(axis=1), np.nan, drift)

    def _can_increase(self, along: np.ndarray) -> bool:
        if len(along) == 1:
            return bool(along[0] * self.edges[:, 0].sum() > 0)
        return bool(np.linalg.norm(project(along, self.edges, self.tolerance)[0]) > 1e-7)

    def other_directions(self) -> Iterator[np.ndarray]:
        """Directions near the sides of the cone, which the likelihood favours just as much."""
        if len(self.heading) < 2:
            return
        margins, axes = self.edges @ self.heading, np.eye(len(self.heading))
        for axis in np.vstack([axes, -axes]) * np.linalg.norm(self.heading):
            # Go 99% of the way to the nearest side, and scale up to keep every margin.
            closing = np.max(-(self.edges @ axis) / margins, initial=0.01)
            yield self.to_user @ self.null @ (100 * self.heading + 99 * axis / closing)

    @property
    def status(self) -> Status:
        return Status.SEPARATED if self.direction.any() else Status.RANK_DEFICIENT

    @property
    def far(self) -> np.ndarray:
        """A point at which the separated rows' probabilities are 0 and 1 to rounding."""
        return self.finite + 100 * self.direction


def find_limit(
    problem: Problem, objective: Objective, start: np.ndarray, end: newton.State
) -> Limit | None:
    """What Newton's method was heading for, if the loss has gone flat where it stopped.

    A direction that was flat from the start is one that the rows cannot see. Along another the
    estimate has run off to infinity, provided that going much further still costs nothing.
    """
    theta, free, value = end.point, objective.free, end.here.value
    if not np.isfinite(end.here.hessian).all() or not np.isfinite(value):
        return None
    loose = np.eye(len(theta)) if objective.held is None else np.eye(len(theta)) - objective.held

    def flat_axes(hessian: np.ndarray, among: np.ndarray) -> np.ndarray:
        sizes, axes = np.linalg.eigh(among.T @ curvature.restrict(hessian, free) @ among)
        return among @ axes[:, np.abs(sizes) < _FLAT + 1e-14 * np.abs(sizes).max()]

    def is_level(direction: np.ndarray) -> bool:
        values = [expand(objective, theta + t * direction, 0).value for t in (0.1, 1, 10)]
        rises = np.array(values) - value > 1e-7 * (1 + abs(value))  # a plain loss may overflow
        return bool(np.isfinite(values[0]) and not rises.any())

    sizes, axes = np.linalg.eigh(loose)
    with np.errstate(all="ignore"):
        flat = flat_axes(end.here.hessian, axes[:, sizes > 0.5])
        if not flat.size or np.abs(flat.T @ end.here.gradient).max() > 1e-6:
            return None
        unseen = flat_axes(np.nan_to_num(expand(objective, start).hessian), flat)
        reach = 1 + np.abs(theta).max()
        unseen = unseen[:, [is_level(reach * v) and is_level(-reach * v) for v in unseen.T]]
        outwards = flat @ flat.T - unseen @ unseen.T
        candidates = (outwards @ theta, outwards @ (theta - start))
        heading = next((d for d in candidates if np.abs(d).max() > 1 and is_level(d)), None)
    if heading is None and not unseen.size:
        return None
    heading = 0 * theta if heading is None else heading * (abs(heading) > 1e-5 * abs(heading).max())
    T, size = (
        problem.basis.tangent(theta).matrix(problem.model.family.n_predictors),
        np.linalg.norm(heading),
    )
    cone, rounding = (
        heading[:, None] / size if size else np.zeros((len(T), 0)),
        np.abs(T).sum(axis=1),
    )
    direction = T @ heading * is_unbounded(T, cone, 1e-5)
    ray = np.ones((cone.shape[1],) * 2)
    along = (T, cone, 1e-5, ray, ray.sum(axis=0))
    errors = 1e-5 * np.outer(rounding, np.ones(unseen.shape[1]))
    return Limit(problem.basis.to_user(theta), direction, T @ unseen, errors, *along)
