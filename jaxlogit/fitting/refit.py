"""The one batched refit over row weights: the bootstrap, leave-one-out and validation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import Partial

from jaxlogit.fitting import method
from jaxlogit.fitting.divergence import LimitingEstimate
from jaxlogit.fitting.limits import Recession
from jaxlogit.fitting.method import FIRST_STEPS
from jaxlogit.fitting.proof import is_proven
from jaxlogit.fitting.pure_levels import PureLevels
from jaxlogit.fitting.rescue import Rescue, newton_refits
from jaxlogit.fitting.solved import Solved
from jaxlogit.fitting.tiled_refits import TiledRefits
from jaxlogit.runtime.memory import require_memory
from jaxlogit.runtime.progress import progress
from jaxlogit.runtime.threads import in_threads, serial_blas

# The weights of the numbered refits, as refits × rows. A `Partial` can also be traced on a device.
Weighting = Callable[[Any], np.ndarray]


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
        values = np.array(apply(self.finite))
        if not self.limits:
            return values
        functionals, tendencies = apply(np.eye(self.finite.shape[1])).T, {}
        cones = {id(limit.edges): limit for limit in self.limits.values()}  # a pattern has one
        with serial_blas(), progress(len(cones), "Finding limits") as advance:
            found = in_threads(lambda limit: limit.limits_of(functionals), cones.values())
            for key, tendency in zip(cones, found, strict=True):
                tendencies[key] = tendency
                advance(1)
        for i, limit in self.limits.items():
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
    devices = devices or method.accelerator(problem.n_rows, problem.model.size, n_refits)
    with serial_blas(), progress(n_refits, "Refitting") as advance:
        refitter = _Refitter(start, weighting, n_refits, variances, batch_size, devices)
        runs = np.split(np.arange(n_refits), range(0, n_refits, refitter.batch_length)[1:])
        # Processes must enter collective operations in the same order, which rules out threads.
        ends, waiting = (map if devices and refitter.tiles else in_threads)(refitter.run, runs), []
        for numbers, (few, unproven) in zip(runs, ends, strict=True):
            refitter.rescue(unproven)
            waiting.append(few)
            advance(len(numbers))
        refitter.rescue(refitter.by_newton(_Members.joined(waiting)))
    return refitter.refits


class _Members(NamedTuple):
    """Some of the refits."""

    numbers: np.ndarray
    weights: np.ndarray
    starts: np.ndarray

    @classmethod
    def joined(cls, parts: list["_Members"]) -> "_Members":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def only(self, which: Any) -> "_Members":
        return _Members(*(values[which] for values in self))


class _Refitter:
    """Each refit goes to the cheapest method first, and to the next if that cannot prove it:

    1. If it has lost some levels of a large factor, the fit without them.
    2. Quasi-Newton steps, in tiles.
    3. Newton's method, or BFGS from the full data's Hessian.
    4. The rescue, which finds out why there is no finite estimate.
    """

    def __init__(
        self,
        start: Solved,
        weighting: Weighting,
        n_refits: int,
        variances: np.ndarray,
        batch_size: int | None,
        devices: Sequence[Any] | None,
    ) -> None:
        self.problem = problem = start.problem
        self.weighting, self.theta = weighting, problem.off_the_boundary(start.theta)
        self.refits = Refits.of(np.empty((n_refits, len(self.theta))))
        self.standard_error = variances.sum() ** 0.5 / problem.total
        self.pure_levels, self.rescuer = PureLevels.of(start), Rescue(problem, self.theta)
        self.shared_hessian, self.tiles = _hessian_to_share(start), None
        if problem.method.refits_in_tiles:
            self.tiles = TiledRefits(start, variances, n_refits, batch_size, devices)
            self.batch_length = self.tiles.batch_length
        else:
            self.batch_length = batch_size or method.batch_length(n_refits, problem.bytes_each)

    def run(self, numbers: np.ndarray) -> tuple[_Members, _Members]:
        """The first three methods. Threads can share this, since each writes its own refits.

        It leaves those that wait for Newton's method, and those that it could not prove.
        """
        left = self._by_fast_methods(numbers)
        nobody = left.only([])  # a slice would keep the batch's weights in memory
        if self.tiles is not None and method.waits_for_others(left.weights.size):
            return left, nobody
        return nobody, self.by_newton(left)

    def _by_fast_methods(self, numbers: np.ndarray) -> _Members:
        tiles, weighting, levels = self.tiles, self.weighting, self.pure_levels
        if tiles and tiles.devices and isinstance(weighting, Partial) and levels is None:
            ends = tiles.drawn(weighting, numbers)
            left = self._drawn(numbers[~ends.is_proven])  # only these are drawn on the host
        else:
            left = self._drawn(numbers)
            left = left if levels is None else self._without_pure_levels(levels, left)
            if tiles is None or not len(left.numbers):
                return left
            numbers, ends = left.numbers, tiles.under(left.weights)
            left = left.only(~ends.is_proven)
        self.refits.finite[numbers] = self.problem.basis.to_user(ends.theta)
        starts = np.where(ends.is_near[:, None], ends.theta, self.theta)
        return left._replace(starts=starts[~ends.is_proven])

    def _drawn(self, numbers: np.ndarray) -> _Members:
        weights = self.weighting(numbers) if len(numbers) else np.zeros((0, self.problem.n_rows))
        return _Members(numbers, weights, np.tile(self.theta, (len(numbers), 1)))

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
        end = newton_refits(problem, weights, members.starts, steps, tolerance, hessian)
        self.refits.finite[members.numbers] = problem.basis.to_user(end.coef)
        return members._replace(starts=end.point).only(~is_proven(problem.model, problem.free, end))

    def rescue(self, members: _Members) -> None:
        for i, limiting in self.rescuer.settle(members.weights.astype(float), members.starts):
            self.refits.record(int(members.numbers[i]), limiting)


def _hessian_to_share(start: Solved) -> np.ndarray | None:
    """That of a lasso or a standardised ridge, whose refits cannot go in tiles.

    The penalty must hold every slope, since BFGS could not show that a refit is separated.
    """
    model, chosen = start.problem.model, start.problem.method
    if model.family.structure.has_several_factors:
        return start.end.here.hessian
    is_held = (model.has_l1 or model.is_standardised) and model.penalises_every_slope
    is_shared = is_held and model.is_convex and chosen.uses_secants and not chosen.levels
    return start.end.here.hessian if is_shared else None
