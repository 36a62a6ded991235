"""What a separated or rank-deficient fit tends to, coefficient by coefficient."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxlogit.core.status import Status
from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import weights_of
from jaxlogit.fitting import rank
from jaxlogit.fitting.limits import Recession
from jaxlogit.fitting.model import Model
from jaxlogit.fitting.problem import set_up
from jaxlogit.fitting.separation import CLEAR, Cone, find_cone
from jaxlogit.fitting.solve import solve
from jaxlogit.fitting.solved import Solved


def diverging(model: Model, cone: Cone | Recession) -> np.ndarray:
    """Which coefficients have no finite estimate."""
    if isinstance(cone, Recession):
        return cone.direction != 0
    moves = np.zeros(model.size, bool)
    moves[_places(model, cone).ravel()] = cone.unbounded
    return moves


def _places(model: Model, cone: Cone) -> np.ndarray:
    """The positions of the coefficients that the cone describes, as predictors × columns."""
    positions = model.layout.by_predictor(np.arange(model.size))
    return positions[~model.family.anchored][:, cone.span.leveller.columns]


class LimitingEstimate(NamedTuple):
    status: Status
    finite: np.ndarray  # NaN if the solver failed
    limit: Recession | None = None  # None if `finite` is the whole estimate
    solved: Solved | None = None  # the fit that gave `finite`
    cone: Cone | None = None

    @classmethod
    def at(cls, limit: Recession) -> "LimitingEstimate":
        return cls(limit.status, limit.finite, limit)


def settle(
    model: Model, block: Block, leave_out: np.ndarray | None = None, found: Recession | None = None
) -> LimitingEstimate:
    """The one rescue: the exact test, and then the fit of whatever these rows leave finite.

    `found` is where Newton's method is known to end if the rows are not separated.
    """
    nothing, K = np.full(model.size, np.nan), model.family.n_outcomes
    if not len(block.y):
        return LimitingEstimate(Status.RANK_DEFICIENT, nothing)
    problem = set_up(model, (block,), leave_out)
    columns = model.loose_columns if leave_out is None else model.loose_columns & ~leave_out
    cone = find_cone((block,), model.intercept, columns, K, model.can_separate)
    if not cone.directions and cone.span.kept.all():
        if found is not None:
            return LimitingEstimate.at(found)
        solved = solve(problem, known_finite=True)
        if isinstance(solved.evidence, Recession):
            return LimitingEstimate.at(solved.evidence)
        if solved.status:
            return LimitingEstimate(solved.status, nothing)
        return LimitingEstimate(solved.status, solved.coef, None, solved)

    # Where no direction separates, y makes no difference, and may be any number.
    constraints = cone.constraints(block if cone.directions else block._replace(y=0 * block.y))
    separated = cone.is_separated(constraints)
    places, size = _places(model, cone), model.size
    to_user = np.zeros((size, len(cone.null)))
    to_user[places.ravel()] = cone.to_user()

    # The other coefficients take their limits from the rows that are left, with one coefficient
    # held for each direction that those rows cannot see.
    free, seen = problem.free.copy(), places[:, cone.span.kept].ravel()
    last_first = rank.independent(cone.null.T[:, ::-1], np.full(len(seen), 1e-8))[0][::-1]
    free[seen[last_first]] = False
    finite, solved = np.nan_to_num(model.fixed), None
    if free.any():
        rest = (model.family.without(block, separated),)
        init = None if weights_of(rest[0]).any() else finite  # a first guess needs some rows
        solved = solve(replace(problem, blocks=rest, free=free), init=init, known_finite=True)
        if solved.status:
            return LimitingEstimate(solved.status, nothing)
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
    limit = Recession(finite, to_user @ direction, flat, rounding, *in_cone)
    status = Status.SEPARATED if cone.directions else Status.RANK_DEFICIENT
    return LimitingEstimate(status, finite, limit, solved, cone)
