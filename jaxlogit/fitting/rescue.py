"""Newton's refits under other weights, and what becomes of those that it cannot prove."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from jaxlogit.core.control import select
from jaxlogit.core.objective import Objective
from jaxlogit.core.solvers import newton
from jaxlogit.core.solvers.hessians import Formed
from jaxlogit.core.status import Status
from jaxlogit.data.chunks import take
from jaxlogit.fitting.divergence import LimitingEstimate, settle
from jaxlogit.fitting.limits import Recession, find_limit, find_valley
from jaxlogit.fitting.method import FIRST_STEPS, PATIENCE
from jaxlogit.fitting.problem import Problem
from jaxlogit.fitting.proof import is_proven, unless_singular
from jaxlogit.fitting.separation import CLEAR

_MOST_PATTERNS = 16
_NO_GAIN = 1e-10  # in the summed loss


def newton_refits(
    problem: Problem,
    weights: np.ndarray,
    theta: np.ndarray,
    max_steps: int,
    tolerance: float | None = None,
    hessian: np.ndarray | None = None,
) -> newton.State:
    """For each row of weights, from one start or its own. Given a `hessian`, it is BFGS."""
    thetas = np.broadcast_to(theta, (len(weights), theta.shape[-1])).copy()
    with np.errstate(all="ignore"):
        objective = problem.under(weights)
        if (projection := objective.constraint_projection) is not None:
            thetas -= Formed(projection).times(thetas)
        end = problem.minimize_batch(objective, thetas, max_steps, tolerance, hessian)
        # Constrained directions may have no curvature, which is no fault in the minimum.
        return end._replace(here=newton.constrained(end.here, projection))


@dataclass(frozen=True)
class _Pattern:
    """The one direction that separated an earlier refit."""

    limit: Recession
    direction: np.ndarray  # over θ
    free: np.ndarray  # the coefficients that its other rows determine
    tied: np.ndarray  # for every row of the data
    separated: np.ndarray
    margins: np.ndarray


class Rescue:
    """Settles the refits that Newton's method could not prove.

    Most separated resamples of one data set lose the same few rows, and end the same way. So the
    exact test of one of them serves all the others that share its pattern.
    """

    def __init__(self, problem: Problem, theta: np.ndarray) -> None:
        self.problem, self.theta = problem, theta
        self.patterns: list[_Pattern] = []

    def settle(
        self, weights: np.ndarray, reached: np.ndarray
    ) -> Iterator[tuple[int, LimitingEstimate]]:
        """For each row of weights, in any order: its position, and what its fit tends to.

        `reached` is where Newton's method left each one.
        """
        problem, left, limits = self.problem, list(range(len(weights))), {}
        if left and problem.can_level_off:
            ends = dict(self._already_level(weights, reached))
            if rest := [member for member in left if member not in ends]:
                ends |= dict(zip(rest, self._run_on(weights[rest]), strict=True))
            if not problem.model.family.is_monotone:  # then there is no exact test to try
                yield from ends.items()
                return
            limits = {member: end.limit for member, end in ends.items()}
        n_tried = 0
        while left:
            if n_tried < len(self.patterns):
                found = dict(self._along(self.patterns[n_tried], weights[left], reached[left]))
                yield from ((left[i], limiting) for i, limiting in found.items())
                left, n_tried = [m for i, m in enumerate(left) if i not in found], n_tried + 1
                continue
            member = left.pop()
            rows = take(problem.block._replace(weights=weights[member]), weights[member] > 0)
            limiting = settle(problem.model, rows, problem.aliased, limits.get(member))
            self._remember(limiting)
            yield member, limiting

    def _already_level(
        self, weights: np.ndarray, reached: np.ndarray
    ) -> Iterator[tuple[int, LimitingEstimate]]:
        """The refits whose limit shows without more steps, since those could gain nothing."""
        objectives = self.problem.under(weights)
        ends = newton_refits(self.problem, weights, reached, 0)
        with np.errstate(all="ignore"):
            gains = objectives.total * np.abs(np.vecdot(ends.here.gradient, ends.step))
        for member in np.flatnonzero(gains < _NO_GAIN).tolist():
            objective, end = objectives.select(member), select(ends, member)
            if limit := find_limit(self.problem, objective, self._start(objective), end):
                yield member, LimitingEstimate.at(limit)

    def _start(self, objective: Objective) -> np.ndarray:
        held = objective.constraint_projection
        return self.theta if held is None else self.theta - held @ self.theta

    def _run_on(self, weights: np.ndarray) -> Iterator[LimitingEstimate]:
        """Follow Newton's method until it arrives, or the loss has levelled off."""
        problem, objectives = self.problem, self.problem.under(weights)
        ends = newton_refits(problem, weights, self.theta, PATIENCE)
        for member in range(len(weights)):
            objective = objectives.select(member)
            end = unless_singular(objective, select(ends, member))
            at = (problem, objective, self._start(objective), end)
            if limit := find_limit(*at) or find_valley(*at):
                yield LimitingEstimate.at(limit)
            else:
                coef = problem.basis.to_user(end.coef) + (np.nan if end.status else 0)
                yield LimitingEstimate(Status(int(end.status)), coef)

    def _remember(self, limiting: LimitingEstimate) -> None:
        limit, solved, cone, problem = limiting.limit, limiting.solved, limiting.cone, self.problem
        if limit is None or solved is None or cone is None or len(self.patterns) >= _MOST_PATTERNS:
            return
        simple = problem.model.family.has_event and problem.model.is_loss_alone
        if (
            not (simple and problem.is_dense)
            or len(limit.direction_in_span) != 1
            or limit.flat.size
        ):
            return
        block = problem.block._replace(weights=None)
        angles = (
            cone.constraints(block).sum(axis=1) @ cone.null[:, 0] * np.sign(limit.direction_in_span)
        )
        direction = problem.basis.from_user(limit.direction)
        tied, separated = np.abs(angles) <= cone.tolerance, angles > CLEAR * cone.tolerance
        margins = (2 * block.y - 1) * (direction @ problem.scaling.columns(block.X))
        self.patterns.append(
            _Pattern(limit, direction, solved.problem.free, tied, separated, margins)
        )

    def _along(
        self, pattern: _Pattern, weights: np.ndarray, reached: np.ndarray
    ) -> Iterator[tuple[int, LimitingEstimate]]:
        """If the direction separates some of a refit's rows, and the tied ones have a finite
        estimate of everything else, then it is the only direction, and that is the limit."""
        present = weights > 0
        crossed = present @ ~(pattern.tied | pattern.separated)
        members = np.flatnonzero(
            (present @ pattern.separated) & (present @ pattern.tied) & ~crossed
        )
        if not len(members):
            return
        rest = replace(self.problem, free=pattern.free)
        # Newton's method has nearly found the rest. No tied row moves as it is brought back.
        is_held = ~(pattern.free | rest.model.is_fixed)
        distances = reached[members] @ np.linalg.pinv([pattern.direction * is_held])
        start = (reached[members] - distances * pattern.direction) * ~is_held
        end = newton_refits(rest, weights[members] * pattern.tied, start, FIRST_STEPS // 2, 1e-4)
        proven = is_proven(rest.model, rest.free, end)
        for i, coef in zip(members[proven], rest.basis.to_user(end.coef)[proven], strict=True):
            stretch = max(1, 1 / pattern.margins[present[i] & pattern.separated].min())
            limit = replace(pattern.limit, finite=coef, direction=stretch * pattern.limit.direction)
            yield i, LimitingEstimate(Status.SEPARATED, coef, limit)
