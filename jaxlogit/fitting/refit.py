"""The one batched refit over row weights: the bootstrap, leave-one-out and validation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.core.objective import expand_at
from jaxlogit.data.chunks import weights_of
from jaxlogit.fitting import method
from jaxlogit.fitting.divergence import LimitingEstimate
from jaxlogit.fitting.limits import Recession
from jaxlogit.fitting.method import FIRST_STEPS
from jaxlogit.fitting.proof import is_proven
from jaxlogit.fitting.pure_levels import PureLevels
from jaxlogit.fitting.quasi_newton import QuasiNewton
from jaxlogit.fitting.rescue import Rescue, newton_refits
from jaxlogit.fitting.reweighting import tile_shape
from jaxlogit.fitting.solve import Solved
from jaxlogit.runtime.memory import require_memory
from jaxlogit.runtime.progress import progress
from jaxlogit.runtime.threads import in_threads, serial_blas

Weighting = Callable[[range], np.ndarray]  # the weights of the numbered refits: refits × rows


@dataclass(frozen=True)
class Refits:
    finite: np.ndarray  # refits × coefficients; NaN where the solver failed
    status: np.ndarray
    limits: dict[int, Recession]  # for the refits that are separated or rank-deficient

    @classmethod
    def of(cls, coef: np.ndarray) -> "Refits":
        return cls(coef, np.zeros(len(coef), np.int8), {})

    def record(self, member: int, limiting: LimitingEstimate) -> None:
        self.status[member], self.finite[member] = limiting.status, limiting.finite
        if limiting.limit is not None:
            self.limits[member] = limiting.limit

    def linear(self, apply: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Linear functions of each refit, with ±inf or NaN where one has no finite limit."""
        values, tendencies = np.array(apply(self.finite)), {}
        functionals = apply(np.eye(self.finite.shape[1])).T if self.limits else np.zeros(0)
        for i, limit in self.limits.items():
            if id(limit.edges) not in tendencies:  # refits with one pattern share their cone
                tendencies[id(limit.edges)] = limit.limits_of(functionals)
            values[i] += tendencies[id(limit.edges)]
        return values

    def far(self) -> np.ndarray:
        """Finite coefficients that predict as the limits do."""
        points = self.finite.copy()
        for i, limit in self.limits.items():
            points[i] = limit.far
        return points


def refit(
    start: Solved,
    weighting: Weighting,
    n_refits: int,
    variances: np.ndarray,
    batch_size: int | None = None,
    devices: Sequence[Any] | None = None,
) -> Refits:
    """Refit under each weighting, a batch at a time, from the estimate `start`.

    `variances` says how much each row's weight varies, and so what a standard error is.
    """
    problem = start.problem
    require_memory(
        40.0 * n_refits * (problem.model.size + 1), f"{n_refits:,} refits", "Ask for fewer."
    )
    devices = devices or method.accelerator(problem.n_rows * n_refits)
    with serial_blas(), progress(n_refits, "Refitting") as advance:
        refitter = _Refitter(start, weighting, n_refits, variances, devices)
        length = batch_size * len(devices or [0]) if batch_size else refitter.batch_length
        runs = (range(i, min(i + length, n_refits)) for i in range(0, n_refits, length))
        waiting = []
        # Processes must enter collective operations in the same order, which rules out threads.
        for batch in (map if devices else in_threads)(refitter.run, runs):
            refitter.rescue(batch.unproven)
            waiting.append(batch.waiting)
            advance(batch.length)
        refitter.rescue(refitter.by_newton(_Members.joined(waiting)))
    return refitter.refits


class _Members(NamedTuple):
    """Some of the refits."""

    numbers: np.ndarray
    weights: np.ndarray

    @classmethod
    def joined(cls, parts: list["_Members"]) -> "_Members":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def only(self, which: Any) -> "_Members":
        return _Members(self.numbers[which], self.weights[which])


class _Batch(NamedTuple):
    """What a batch leaves to be done."""

    length: int
    waiting: _Members  # for Newton's method
    unproven: _Members  # by it


class _Refitter:
    """Each refit goes to the cheapest method first, and to the next if that cannot prove it:

    1. If it has lost some levels of a large factor, the fit without them.
    2. Float32 steps in tiles, with a last one in float64.
    3. Newton's method, or BFGS from the full data's Hessian.
    4. The rescue, which finds out why there is no finite estimate.
    """

    def __init__(
        self,
        start: Solved,
        weighting: Weighting,
        n_refits: int,
        variances: np.ndarray,
        devices: Sequence[Any] | None,
    ) -> None:
        self.problem = problem = start.problem
        self.weighting, self.theta = weighting, problem.off_the_boundary(start.theta)
        self.refits = Refits.of(np.empty((n_refits, len(self.theta))))
        self.standard_error = variances.sum() ** 0.5 / problem.total
        self.pure_levels, self.rescuer = PureLevels.of(start), Rescue(problem, self.theta)
        self.tiles = _tiles(start, variances, devices) if problem.method.refits_in_tiles else None
        self.shared_hessian = _hessian_to_share(start)

    @property
    def batch_length(self) -> int:
        problem, n_refits = self.problem, len(self.refits.status)
        if self.tiles is None:
            return method.batch_length(n_refits, problem.bytes_each)
        tile = tile_shape(problem.n_rows, problem.model.family.n_predictors)[0]
        return method.tiled_batch_length(n_refits, problem.n_rows, problem.model.size, tile)

    def run(self, numbers: range) -> _Batch:
        """The first three methods. Threads can share this, since each writes its own refits."""
        left = _Members(np.asarray(numbers), self.weighting(numbers))
        if self.pure_levels is not None:
            left = self._without_pure_levels(self.pure_levels, left)
        if self.tiles is not None and len(left.numbers):
            thetas, proven = self.tiles(left.weights)
            self.refits.finite[left.numbers] = self.problem.basis.to_user(thetas)
            left = left.only(~proven)
        nobody = left.only(slice(0))
        if self.tiles is not None and method.waits_for_others(left.weights.size):
            return _Batch(len(numbers), waiting=left, unproven=nobody)
        return _Batch(len(numbers), waiting=nobody, unproven=self.by_newton(left))

    def _without_pure_levels(self, levels: PureLevels, members: _Members) -> _Members:
        limits = levels.refit(members.weights, method.rough_tolerance(self.standard_error))
        for i, limit in limits.items():
            self.refits.record(int(members.numbers[i]), LimitingEstimate.at(limit))
        return members.only(np.delete(np.arange(len(members.numbers)), list(limits)))

    def by_newton(self, members: _Members) -> _Members:
        """Refit them, and hand back those that are still unproven."""
        if not len(members.numbers):
            return members
        problem, hessian = self.problem, self.shared_hessian
        # What the tiles leave over is mostly separated, and would never arrive.
        steps = FIRST_STEPS if self.tiles is None else FIRST_STEPS // 4
        tolerance = method.refit_tolerance(problem.method, self.standard_error, hessian is not None)
        weights = members.weights.astype(float)
        end = newton_refits(problem, weights, self.theta, steps, tolerance, hessian)
        self.refits.finite[members.numbers] = problem.basis.to_user(end.coef)
        return members.only(~is_proven(problem.model, problem.free, end))

    def rescue(self, members: _Members) -> None:
        for i, limiting in self.rescuer.settle(members.weights.astype(float)):
            self.refits.record(int(members.numbers[i]), limiting)


def _hessian_to_share(start: Solved) -> np.ndarray | None:
    """That of a lasso or a standardised ridge, whose refits cannot go in tiles.

    The penalty must hold every slope, since BFGS could not show that a refit is separated.
    """
    model, chosen = start.problem.model, start.problem.method
    is_held = (model.has_l1 or model.is_standardised) and model.penalises_every_slope
    is_shared = is_held and model.is_convex and chosen.uses_secants and not chosen.levels
    return start.end.here.hessian if is_shared else None


def _tiles(start: Solved, variances: np.ndarray, devices: Sequence[Any] | None) -> QuasiNewton:
    problem, hessian = start.problem, start.end.here.hessian
    # Some coefficient may rest on the lightest rows alone, so theirs set the standard error.
    weights = weights_of(problem.block)
    least = np.min(variances[weights > 0] / weights[weights > 0])
    # Without odds, the Hessian depends on outcomes that may not be the fit's.
    if hessian is None or not problem.model.family.has_odds:
        hessian = expand_at(problem.objective, start.theta, 2).hessian
    with np.errstate(all="ignore"):
        return QuasiNewton(problem, start.theta, hessian, least * weights, devices)
