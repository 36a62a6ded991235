"""What a separated or rank-deficient fit tends to, coefficient by coefficient."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxlogit.core.status import Status
from jaxlogit.data.chunks import weights_of
from jaxlogit.fitting import rank
from jaxlogit.fitting.problem import Setup
from jaxlogit.fitting.separation import CLEAR, Cone, find_cone, project
from jaxlogit.fitting.solve import Estimate, estimate


@dataclass(frozen=True)
class Limit:
    """The fit as `finite + t·direction`, for t → ∞. Every vector is over flattened coefficients."""

    finite: np.ndarray
    direction: np.ndarray  # it gives each separated row a margin of at least 1
    flat: np.ndarray  # columns: directions that no row depends on
    rounding: np.ndarray  # a bound on the rounding error of each entry of `flat`
    cone: Cone
    to_user: np.ndarray  # from the cone's coordinates
    edges: np.ndarray  # the separated rows, within the cone's null space
    heading: np.ndarray  # `direction`, within that space

    def drift(self, functionals: np.ndarray) -> np.ndarray:
        """For linear functions (rows): 0 if one has a limit, ±inf, or NaN if it is undetermined."""
        drift, inside = np.zeros(len(functionals)), functionals @ self.to_user
        for i in np.flatnonzero(self.cone.moves(inside)):
            along = inside[i] @ self.cone.null
            along /= np.linalg.norm(along)
            rises, falls = (self._can_increase(sign * along) for sign in (1, -1))
            drift[i] = np.nan if rises == falls else np.inf if rises else -np.inf
        unseen = np.abs(functionals @ self.flat) > np.abs(functionals) @ self.rounding
        return np.where(unseen.any(axis=1), np.nan, drift)

    def _can_increase(self, along: np.ndarray) -> bool:
        if len(along) == 1:
            return bool(along[0] * self.edges[:, 0].sum() > 0)
        return bool(np.linalg.norm(project(along, self.edges, self.cone.tolerance)[0]) > 1e-7)

    def other_directions(self) -> Iterator[np.ndarray]:
        """Directions near the sides of the cone, which the likelihood favours just as much."""
        if len(self.heading) < 2:
            return
        margins, axes = self.edges @ self.heading, np.eye(len(self.heading))
        for axis in np.vstack([axes, -axes]) * np.linalg.norm(self.heading):
            # Go 99% of the way to the nearest side, and scale up to keep every margin.
            closing = np.max(-(self.edges @ axis) / margins, initial=0.01)
            yield self.to_user @ self.cone.null @ (100 * self.heading + 99 * axis / closing)

    @property
    def far(self) -> np.ndarray:
        """A point at which the separated rows' probabilities are 0 and 1 to rounding."""
        return self.finite + 100 * self.direction


def embedding(setup: Setup, cone: Cone) -> np.ndarray:
    """The positions, among the flattened coefficients, of those that the cone describes."""
    positions = np.arange(setup.free.size).reshape(setup.free.shape)[cone.span.leveller.columns]
    return positions if positions.ndim == 1 else positions[:, 1:].ravel()


def diverging(setup: Setup, cone: Cone) -> np.ndarray:
    """Which coefficients have no finite estimate."""
    moves = np.zeros(setup.free.size, bool)
    moves[embedding(setup, cone)] = cone.moves(cone.to_user())
    return moves.reshape(setup.free.shape)


class Settled(NamedTuple):
    status: Status
    finite: np.ndarray  # NaN if the solver failed
    limit: Limit | None  # None if `finite` is the whole estimate
    found: Estimate | None  # the fit that gave `finite`


def solve_to_the_limit(setup: Setup, candidates: np.ndarray) -> Settled:
    """Fit rows that are likely to be in trouble, with only the `candidates` among the columns."""
    spec, block = setup.spec, setup.block
    K = spec.n_classes or 2
    cone = find_cone(
        setup.blocks, spec.intercept, spec.unpenalised & candidates, K, spec.can_separate
    )
    if not cone.directions and cone.span.kept.all():
        found = estimate(setup, known_finite=True)
        return Settled(found.status, found.coef * (np.nan if found.status else 1), None, found)

    constraints = cone.constraints(block)
    separated = cone.is_separated(constraints)
    places, size = embedding(setup, cone), setup.free.size
    to_user = np.zeros((size, len(cone.null)))
    to_user[places] = cone.to_user()

    # The other coefficients take their limits from the rows that are left, with one coefficient
    # held for each direction that those rows cannot see.
    free = setup.free.copy()
    seen = places.reshape(-1, K - 1)[cone.span.kept].ravel()
    last_first = rank.independent(cone.null.T[:, ::-1], np.full(len(seen), 1e-8))[0][::-1]
    free.ravel()[seen[last_first]] = False
    if spec.n_classes is None:
        rest = block._replace(weights=weights_of(block) * ~separated.any(axis=1))
    else:
        rest = block._replace(offset=-1e4 * separated)
    finite, status, found = np.zeros(size), Status.CONVERGED, None
    if free.any():
        found = estimate(replace(setup, blocks=(rest,), free=free), known_finite=True)
        finite, status = found.coef.ravel(), found.status
    if status != Status.CONVERGED:
        return Settled(status, np.full(free.shape, np.nan), None, None)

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
    flat[places] = np.kron(span.leveller.to_user() @ span.null, classes)
    error = 1e3 * cone.tolerance * np.abs(span.null).max(axis=0, initial=0)
    rounding[places] = np.kron(np.outer(np.abs(span.leveller.to_user()).sum(1), error), classes)
    in_null = edges @ cone.null, direction @ cone.null
    limit = Limit(finite, to_user @ direction, flat, rounding, cone, to_user, *in_null)
    status = Status.SEPARATED if cone.directions else Status.RANK_DEFICIENT
    return Settled(status, finite.reshape(free.shape), limit, found)
