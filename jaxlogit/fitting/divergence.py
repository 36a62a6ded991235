"""What a separated or rank-deficient fit tends to, coefficient by coefficient."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxlogit.core.status import Status
from jaxlogit.data.blocks import Block
from jaxlogit.fitting import rank
from jaxlogit.fitting.model import Model
from jaxlogit.fitting.problem import set_up
from jaxlogit.fitting.separation import CLEAR, Cone, find_cone, is_unbounded, project
from jaxlogit.fitting.solve import Solved, solve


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
    def far(self) -> np.ndarray:
        """A point at which the separated rows' probabilities are 0 and 1 to rounding."""
        return self.finite + 100 * self.direction


def diverging(model: Model, cone: Cone) -> np.ndarray:
    """Which coefficients have no finite estimate."""
    moves = np.zeros(model.size, bool)
    moves[_places(model, cone).ravel()] = is_unbounded(cone.to_user(), cone.null, cone.tolerance)
    return moves


def _places(model: Model, cone: Cone) -> np.ndarray:
    """The positions of the coefficients that the cone describes, as predictors × columns."""
    positions = model.by_predictor(np.arange(model.size))
    return positions[~model.family.anchored][:, cone.span.leveller.columns]


class Settled(NamedTuple):
    status: Status
    finite: np.ndarray  # NaN if the solver failed
    limit: Limit | None = None  # None if `finite` is the whole estimate
    solved: Solved | None = None  # the fit that gave `finite`
    cone: Cone | None = None


def settle(model: Model, block: Block, leave_out: np.ndarray | None = None) -> Settled:
    """The one rescue: the exact test, and then the fit of whatever these rows leave finite."""
    nothing, K = np.full(model.size, np.nan), model.family.n_outcomes
    if not len(block.y):
        return Settled(Status.RANK_DEFICIENT, nothing)
    problem = set_up(model, (block,), leave_out)
    columns = model.unpenalised if leave_out is None else model.unpenalised & ~leave_out
    cone = find_cone((block,), model.intercept, columns, K, model.can_separate)
    if not cone.directions and cone.span.kept.all():
        solved = solve(problem, known_finite=True)
        if solved.status:
            return Settled(solved.status, nothing)
        return Settled(solved.status, solved.coef, None, solved)

    constraints = cone.constraints(block)
    separated = cone.is_separated(constraints)
    places, size = _places(model, cone), model.size
    to_user = np.zeros((size, len(cone.null)))
    to_user[places.ravel()] = cone.to_user()

    # The other coefficients take their limits from the rows that are left, with one coefficient
    # held for each direction that those rows cannot see.
    free, seen = problem.free.copy(), places[:, cone.span.kept].ravel()
    last_first = rank.independent(cone.null.T[:, ::-1], np.full(len(seen), 1e-8))[0][::-1]
    free[seen[last_first]] = False
    finite, solved = np.zeros(size), None
    if free.any():
        rest = (model.family.without(block, separated),)
        solved = solve(replace(problem, blocks=rest, free=free), known_finite=True)
        if solved.status:
            return Settled(solved.status, nothing)
        finite = solved.coef

    edges = constraints[separated]
    direction = np.zeros(len(cone.null))
    for later in reversed(cone.directions):
        margins = edges @ later
        clear = margins > CLEAR * cone.tolerance
        direction += later * np.max((1 - edges[clear] @ direction) / margins[clear], initial=0)
    # A unit row is a whitened one divided by its length, which is at least 1/√n.
    direction *= np.sqrt(len(block.y))

    span, classes = cone.span, np.eye(K - 1)
    flat, rounding = np.zeros((2, size, span.null.shape[1] * (K - 1)))
    flat[places.ravel()] = np.kron(classes, span.leveller.to_user() @ span.null)
    error = 1e3 * cone.tolerance * np.abs(span.null).max(axis=0, initial=0)
    sizes = np.abs(span.leveller.to_user()).sum(axis=1)
    rounding[places.ravel()] = np.kron(classes, np.outer(sizes, error))
    in_cone = (to_user, cone.null, cone.tolerance, edges @ cone.null, direction @ cone.null)
    limit = Limit(finite, to_user @ direction, flat, rounding, *in_cone)
    status = Status.SEPARATED if cone.directions else Status.RANK_DEFICIENT
    return Settled(status, finite, limit, solved, cone)
