"""The one batched refit over row weights: bootstrap, cross-validation and leave-one-out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxlogit.core.control import select
from jaxlogit.core.objective import Objective
from jaxlogit.core.solvers import curvature, newton
from jaxlogit.core.status import Status
from jaxlogit.data.chunks import take, weights_of
from jaxlogit.fitting.divergence import LimitingEstimate, settle
from jaxlogit.fitting.joint import JointProblem
from jaxlogit.fitting.limits import PATIENCE, Recession, find_limit, find_valley
from jaxlogit.fitting.problem import Problem
from jaxlogit.fitting.pure_levels import PureLevels
from jaxlogit.fitting.quasi_newton import QuasiNewton
from jaxlogit.fitting.reweighting import tile_shape
from jaxlogit.fitting.separation import CLEAR
from jaxlogit.fitting.solve import (
    FIRST_STEPS,
    Solved,
    expand_at,
    is_proven,
    run_newton,
    unless_singular,
)
from jaxlogit.runtime.devices import accelerator
from jaxlogit.runtime.memory import require_memory
from jaxlogit.runtime.progress import progress
from jaxlogit.runtime.resources import n_workers
from jaxlogit.runtime.threads import batches, in_threads, serial_blas

Weighting = Callable[[range], np.ndarray]  # the weights of the numbered refits: refits × rows

_MOST_PATTERNS = 16
_MOST_MADE_DENSE = 2**24  # cells of a sparse X


@dataclass(frozen=True)
class Refits:
    finite: np.ndarray  # refits × coefficients; NaN where the solver failed
    status: np.ndarray
    limits: dict[int, Recession]  # for the refits that are separated or rank-deficient

    @classmethod
    def of(cls, coef: np.ndarray) -> "Refits":
        return cls(coef, np.zeros(len(coef), np.int8), {})

    def record(self, member: int, settled: LimitingEstimate) -> None:
        self.status[member], self.finite[member] = settled.status, settled.finite
        if settled.limit is not None:
            self.limits[member] = settled.limit

    def linear(self, apply: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Linear functions of each refit, with ±inf or NaN where one has no finite limit."""
        values, drifts = np.array(apply(self.finite)), {}
        functionals = apply(np.eye(self.finite.shape[1])).T if self.limits else np.zeros(0)
        for i, limit in self.limits.items():
            if id(limit.edges) not in drifts:  # refits with one pattern share their cone
                drifts[id(limit.edges)] = limit.limits_of(functionals)
            values[i] += drifts[id(limit.edges)]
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
    problem, n = start.problem, start.problem.n_rows
    theta = problem.off_the_boundary(start.theta)
    require_memory(40.0 * n_refits * (len(theta) + 1), f"{n_refits:,} refits", "Ask for fewer.")
    devices = devices or accelerator(n * n_refits)
    refits, rescue = Refits.of(np.empty((n_refits, len(theta)))), Rescue(problem, theta)

    # The last step squares the error, to less than 1e-4 of a standard error.
    tolerance = rough = min(4e-3 * (variances.sum() / problem.total**2) ** 0.25, 1e-3)
    if problem.is_matrix_free:  # or else it leaves a fiftieth of it
        tolerance = min(tolerance, 1e-5)
    elif problem.shares_columns and problem.is_dense and not problem.model.has_l1:
        tolerance = None
    if (hessian := _hessian_to_share(start)) is not None:
        tolerance = rough**2  # BFGS can leave ten times its last step, in a rare column

    def by_newton(members: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Refit some members, and hand back those that are still unproven."""
        if not len(members):
            return members, weights
        steps = FIRST_STEPS if quasi_newton is None else FIRST_STEPS // 4
        end = newton_refits(problem, weights, theta, steps, tolerance, hessian)
        refits.finite[members] = problem.basis.to_user(end.coef)
        unproven = ~is_proven(problem.model, problem.free, end)
        return members[unproven], weights[unproven]

    def run(numbers: range) -> tuple[int, dict[int, Recession], tuple, tuple]:
        members, weights, left = (
            np.asarray(numbers),
            weighting(numbers),
            np.ones(len(numbers), bool),
        )
        limits = {} if cells is None else _without_cells(cells, weights, rough)
        left[list(limits)] = False
        if quasi_newton is not None and left.any():
            some = left.copy() if limits else slice(None)
            thetas, proven = quasi_newton(weights[some])
            refits.finite[members[some]], left[some] = problem.basis.to_user(thetas), ~proven
        rest = members[left], weights[left].astype(float)
        # A step costs the same for a few small refits as for one, so those wait for each other.
        waits = quasi_newton is not None and rest[1].size < 8000
        none = rest[0][:0], rest[1][:0]
        found = {int(members[i]): limit for i, limit in limits.items()}
        return len(members), found, rest if waits else none, none if waits else by_newton(*rest)

    def settle_all(members: np.ndarray, weights: np.ndarray) -> None:
        for i, settled in rescue.settle(weights):
            refits.record(int(members[i]), settled)

    with serial_blas(), progress(n_refits, "Refitting") as advance:
        quasi_newton, cells = _quasi_newton(start, variances, devices), PureLevels.of(start)
        usual, waiting = _batch_length(problem, n_refits, quasi_newton is not None), []
        length = batch_size * len(devices or [0]) if batch_size else usual
        runs = (range(i, min(i + length, n_refits)) for i in range(0, n_refits, length))
        # Processes must enter collective operations in the same order, which rules out threads.
        for count, limits, later, unproven in (map if devices else in_threads)(run, runs):
            for member, limit in limits.items():
                refits.record(member, LimitingEstimate.at(limit))
            settle_all(*unproven)
            waiting.append(later)
            advance(count)
        settle_all(*by_newton(*map(np.concatenate, zip(*waiting, strict=True))))
    return refits


def _without_cells(
    cells: PureLevels, weights: np.ndarray, tolerance: float
) -> dict[int, Recession]:
    """The limits of the refits that lose some cells, and have a finite estimate without them."""
    problem, theta, signs, found = cells.problem, cells.theta, cells.signs(weights), {}
    members = np.flatnonzero(signs.any(axis=1) & (signs == 0).any(axis=1))
    for some in (members[part] for part in batches(len(members), newton_bytes(problem))):
        free, rest = cells.free(signs[some]), weights[some] * (signs[some] == 0)[:, cells.of_row]
        objective = problem.under(rest.astype(float))._replace(free=free)
        end = run_newton(
            problem, np.tile(theta, (len(some), 1)), FIRST_STEPS, tolerance, None, objective
        )
        here = end.here._replace(hessian=curvature.restrict(end.here.hessian, free))
        proven = is_proven(problem.model, problem.free, end._replace(here=here))
        limits = cells.limits(signs[some][proven], problem.basis.to_user(end.coef)[proven])
        found |= dict(zip(some[proven].tolist(), limits, strict=True))
    return found


def newton_refits(
    problem: Problem,
    weights: np.ndarray,
    theta: np.ndarray,
    max_steps: int,
    tolerance: Any = None,
    hessian: np.ndarray | None = None,
) -> newton.State:
    """For each row of weights, from one start or from its own. Given a `hessian`, it is BFGS."""
    thetas = np.broadcast_to(theta, (len(weights), theta.shape[-1])).copy()
    hessians = None if hessian is None else np.broadcast_to(hessian, (len(thetas), *hessian.shape))
    with np.errstate(all="ignore"):
        objective = problem.under(weights)
        if objective.constraint_projection is None:
            return newton_batch(problem, objective, thetas, max_steps, tolerance, hessians)
        thetas -= curvature.times(objective.constraint_projection, thetas)
        end = newton_batch(problem, objective, thetas, max_steps, tolerance)
        # Held directions may have no curvature, which is no fault in the minimum.
        gradient, hessian = newton.holding(objective.constraint_projection, *end.here[1:])
        return end._replace(here=end.here._replace(gradient=gradient, hessian=hessian))


def newton_batch(
    problem: Problem,
    objective: Objective,
    thetas: np.ndarray,
    max_steps: int,
    tolerance: float | None = None,
    hessians: np.ndarray | None = None,
) -> newton.State:
    """A batch of variants of the problem's objective, as many at a time as memory allows."""

    def run(some: Any) -> newton.State:
        hessian = None if hessians is None else hessians[some]
        own = select(objective, some)
        return run_newton(problem, thetas[some], max_steps, tolerance, hessian, own)

    if len(thetas) == 1:
        return jax.tree.map(lambda *parts: np.stack(parts), *map(run, range(len(thetas))))
    parts = map(run, batches(len(thetas), newton_bytes(problem)))
    return jax.tree.map(lambda *parts: np.concatenate(parts), *parts)


def newton_bytes(problem: Problem) -> float:
    if isinstance(problem, JointProblem):
        return 8.0 * (8 * problem.cells + 3 * problem.n_rows + 8 * problem.model.size**2)
    size, cells = (
        problem.model.size,
        min(problem.n_rows, 2**15) * problem.model.family.n_predictors**2,
    )
    if problem.levels:
        return 8.0 * (12 * cells + (problem.n_rows + 8 * size) * len(problem.levels.others))
    if problem.is_matrix_free:
        return 8.0 * (12 * cells + 24 * size)
    if problem.model.is_firth:
        return 8.0 * (
            3 * problem.n_rows * size * problem.model.family.n_predictors**2 + 3 * size**3
        )
    return 8.0 * (12 * cells + 8 * size**2)


def _suits_quasi_newton(problem: Problem, devices: Sequence[Any] | None) -> bool:
    """Its steps need one fixed, smooth penalty for every refit, and a dense copy of X."""
    model, n, size = problem.model, problem.n_rows, problem.model.size
    is_fixed = problem.shares_columns and problem.spread is None
    if not is_fixed or model.has_l1 or model.is_firth or model.is_too_wide:
        return False
    if not problem.is_dense:
        return n * model.width <= _MOST_MADE_DENSE and not (
            problem.levels or problem.is_matrix_free
        )
    # The Hessian of its last step against a few dozen products.
    is_cheaper = size * (min(n, 12 * size) + size) < 300 * n
    return is_cheaper or bool(devices) or not problem.is_matrix_free


def _hessian_to_share(start: Solved) -> np.ndarray | None:
    """A tall lasso's or standardised ridge's: every refit's is near it, and dearer than ten passes.

    The penalty must hold every slope, since BFGS could not show that a refit is separated.
    """
    problem, model, hessian = start.problem, start.problem.model, start.end.here.hessian
    is_held = (model.has_l1 or problem.spread is not None) and model.penalises_every_slope
    is_tall = model.size >= 30 and problem.n_rows >= max(12 * model.size, 2000)
    is_plain = problem.shares_columns and model.is_convex and isinstance(hessian, np.ndarray)
    return hessian if is_held and is_tall and is_plain else None


def _batch_length(problem: Problem, n_refits: int, is_tiled: bool) -> int:
    share, size = -(-n_refits // n_workers()), problem.model.size
    if not is_tiled:
        return min(share, max(int(2**25 // newton_bytes(problem)), 1))
    tile = tile_shape(problem.n_rows, problem.model.family.n_predictors)[0]
    fits = int(2**25 // (4 * problem.n_rows + 40 * size**2 + 20_000))
    if fits < tile:
        return min(share, max(fits * 4, 1), tile)
    rounds = -(-share // (fits // tile * tile))  # the same number for every worker
    return max(share, tile // 4) if rounds == 1 else -(-share // (rounds * tile)) * tile


def _quasi_newton(
    start: Solved, variances: np.ndarray, devices: Sequence[Any] | None
) -> QuasiNewton | None:
    problem, hessian = start.problem, start.end.here.hessian
    if not _suits_quasi_newton(problem, devices):
        return None
    # Some coefficient may rest on the lightest rows alone, so theirs set the standard error.
    weights = weights_of(problem.block)
    least = np.min(variances[weights > 0] / weights[weights > 0])
    # Without odds, it depends on outcomes that may not be the fit's.
    if hessian is None or not problem.model.family.has_odds:
        hessian = expand_at(problem.objective, start.theta, 2).hessian
    with np.errstate(all="ignore"):
        return QuasiNewton(problem, start.theta, hessian, least * weights, devices)


@dataclass(frozen=True)
class _Pattern:
    """The one direction that separated an earlier refit."""

    limit: Recession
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

    def settle(self, weights: np.ndarray) -> Iterator[tuple[int, LimitingEstimate]]:
        problem, left, tried = self.problem, list(range(len(weights))), 0
        family, limits = problem.model.family, {}
        if left and not ((family.is_convex and family.is_monotone) or problem.is_matrix_free):
            ends = dict(enumerate(self._run_on(weights)))
            limits = {i: end.limit for i, end in ends.items()}
            if not problem.shares_columns:  # then there is no exact test to try
                yield from ends.items()
                return
        while left:
            if tried < len(self.patterns):
                found = dict(self._along(self.patterns[tried], weights[left]))
                yield from ((left[i], settled) for i, settled in found.items())
                left, tried = [m for i, m in enumerate(left) if i not in found], tried + 1
                continue
            member = left.pop()
            rows = take(problem.block._replace(weights=weights[member]), weights[member] > 0)
            settled = settle(problem.model, rows, problem.aliased, limits.get(member))
            self._remember(settled)
            yield member, settled

    def _run_on(self, weights: np.ndarray) -> Iterator[LimitingEstimate]:
        """Follow Newton's method until it arrives, or the loss has levelled off."""
        problem = self.problem
        ends, objective = (
            newton_refits(problem, weights, self.theta, PATIENCE),
            problem.under(weights),
        )
        for i in range(len(weights)):
            end, own = select(ends, i), select(objective, i)
            start = (
                self.theta
                if own.constraint_projection is None
                else self.theta - own.constraint_projection @ self.theta
            )
            status = Status(int(unless_singular(end, problem.free)))
            at = (problem, own, start, end._replace(status=status))
            if limit := find_limit(*at) or find_valley(*at):
                yield LimitingEstimate.at(limit)
                continue
            yield LimitingEstimate(
                status, problem.basis.to_user(end.coef) + (np.nan if status else 0)
            )

    def _remember(self, settled: LimitingEstimate) -> None:
        (_, _, limit, solved, cone), problem = settled, self.problem
        if limit is None or solved is None or cone is None or len(self.patterns) >= _MOST_PATTERNS:
            return
        simple = problem.model.family.has_event and problem.model.penalty is None
        if not (simple and problem.is_dense) or len(limit.heading) != 1 or limit.flat.size:
            return
        block = problem.block._replace(weights=None)
        angles = cone.constraints(block).sum(axis=1) @ cone.null[:, 0] * np.sign(limit.heading)
        moves = problem.basis.from_user(limit.direction) @ problem.basis.columns(block.X)
        tied, separated = np.abs(angles) <= cone.tolerance, angles > CLEAR * cone.tolerance
        margins = (2 * block.y - 1) * moves
        self.patterns.append(_Pattern(limit, solved.problem.free, tied, separated, margins))

    def _along(
        self, pattern: _Pattern, weights: np.ndarray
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
        rest, start = replace(self.problem, free=pattern.free), self.theta * pattern.free
        end = newton_refits(rest, weights[members] * pattern.tied, start, FIRST_STEPS // 2, 1e-4)
        proven = is_proven(rest.model, rest.free, end)
        for i, coef in zip(members[proven], rest.basis.to_user(end.coef)[proven], strict=True):
            stretch = max(1, 1 / pattern.margins[present[i] & pattern.separated].min())
            limit = replace(pattern.limit, finite=coef, direction=stretch * pattern.limit.direction)
            yield i, LimitingEstimate(Status.SEPARATED, coef, limit)
