"""Refits that their batch could not prove, settled one at a time."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.core.status import Status
from jaxlogit.data.chunks import take
from jaxlogit.fitting.divergence import Limit, Settled, solve_to_the_limit
from jaxlogit.fitting.problem import Setup, set_up
from jaxlogit.fitting.separation import CLEAR
from jaxlogit.fitting.solve import FIRST_STEPS, is_certified, run_newton

MOST_PATTERNS = 16


class _Pattern(NamedTuple):
    """The one direction that separated an earlier refit."""

    limit: Limit
    free: np.ndarray  # the coefficients that its other rows determine
    tied: np.ndarray  # for every row of the data
    separated: np.ndarray
    margins: np.ndarray


@dataclass
class Stragglers:
    setup: Setup
    theta: np.ndarray
    patterns: list[_Pattern] = field(default_factory=list)

    def settle(self, weights: np.ndarray) -> tuple[Status, Any, Limit | None]:
        """Damped Newton and, if that proves nothing, the separation test."""
        if not weights.any():
            return Status.RANK_DEFICIENT, np.nan, None
        for pattern in self.patterns:
            if limit := self._limit_along(pattern, weights):
                return Status.SEPARATED, limit.finite, limit
        found = run_newton(self.setup.reweighted(weights), self.theta, FIRST_STEPS // 2)
        if is_certified(found):
            return found.status, found.coef, None
        rows = take(self.setup.block._replace(weights=weights), weights > 0)
        own = set_up(self.setup.spec, (rows,), leave_out=self.setup.aliased)
        settled = solve_to_the_limit(own, ~self.setup.aliased)
        self._remember(settled)
        return settled[:3]

    def _remember(self, settled: Settled) -> None:
        """Most separated resamples of one data set lose the same few rows, and end the same way."""
        limit, spec = settled.limit, self.setup.spec
        if limit is None or settled.found is None or len(self.patterns) >= MOST_PATTERNS:
            return
        simple = spec.n_classes is None and spec.penalty is None and self.setup.is_compiled
        if not simple or len(limit.heading) != 1 or limit.flat.size:
            return
        block, cone = self.setup.block._replace(weights=None), limit.cone
        angles = cone.constraints(block).sum(axis=1) @ cone.null[:, 0] * np.sign(limit.heading)
        rows = self.setup.basis.columns(block.X)
        margins = (2 * block.y - 1) * (rows @ self.setup.basis.from_user(limit.direction))
        tied, separated = np.abs(angles) <= cone.tolerance, angles > CLEAR * cone.tolerance
        self.patterns.append(_Pattern(limit, settled.found.setup.free, tied, separated, margins))

    def _limit_along(self, pattern: _Pattern, weights: np.ndarray) -> Limit | None:
        """If the direction separates some of these rows, and the tied ones have a finite estimate
        of everything else, then it is the only direction, and that estimate is the limit."""
        present = weights > 0
        separated = present & pattern.separated
        if not separated.any() or np.any(present & ~pattern.tied & ~separated):
            return None
        if np.array_equal(present, separated):
            return None
        rest = replace(self.setup.reweighted(weights * pattern.tied), free=pattern.free)
        found = run_newton(rest, self.theta * pattern.free, FIRST_STEPS // 2)
        if not is_certified(found):
            return None
        stretch = max(1, 1 / pattern.margins[separated].min())
        return replace(
            pattern.limit, finite=found.coef, direction=stretch * pattern.limit.direction
        )
