"""Following the estimate as a penalty weakens."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from jaxlogit.core.objective import expand_at
from jaxlogit.core.penalties import Shrinkage
from jaxlogit.core.solvers import newton
from jaxlogit.core.status import Status
from jaxlogit.data.chunks import chosen_columns, take
from jaxlogit.errors import ConvergenceError, SeparationError
from jaxlogit.fitting import method
from jaxlogit.fitting.method import FIRST_STEPS
from jaxlogit.fitting.problem import Problem, penalties_in, set_up
from jaxlogit.fitting.proof import is_proven
from jaxlogit.fitting.rescue import Rescue
from jaxlogit.fitting.solve import solve
from jaxlogit.fitting.solved import Solved
from jaxlogit.runtime.progress import progress
from jaxlogit.runtime.resources import n_workers
from jaxlogit.runtime.threads import batches, in_threads, serial_blas


def null_fit(problem: Problem) -> np.ndarray | Solved:
    """The coefficients with every penalised slope at zero, or else the solve that failed."""
    model, coef = problem.model, np.zeros(problem.model.size)
    if (kept := model.unpenalised | model.fixed_columns).any():
        X = chosen_columns(problem.block.X, False, kept[int(model.intercept) :])
        small = solve(set_up(model.only(kept), (problem.block._replace(X=X),)))
        if small.status != Status.CONVERGED:
            return solve(problem)  # the same failure, in terms of all the columns
        coef[model.by_coefficient(kept)] = small.coef
    return coef


def largest_alpha(problem: Problem, null: np.ndarray) -> float:
    """The least multiple of the problem's L1 penalty that holds every slope at zero."""
    objective = problem.objective
    gradient, l1 = expand_at(objective, problem.start_at(null), order=1).gradient, objective.l1
    penalised = (l1 > 0) & problem.free
    return float(np.max(np.abs(gradient[penalised]) / l1[penalised], initial=0)) * (1 + 1e-7)


def follow(
    problem: Problem, strengths: np.ndarray, weights: np.ndarray, start: np.ndarray
) -> np.ndarray:
    """The coefficients for each multiple of the problem's penalty and each weighting of its rows.

    A few strengths, the knots, are solved in turn. The gaps between them are then halved again and
    again: all of those solves run as one batch, each from a start between its neighbours.
    """
    path, logs = _Path(problem, strengths, weights), np.log(strengths)
    known = _knots(strengths, method.knot_spacing(problem.method))
    everyone, theta = np.arange(len(weights)), problem.start_at(start)
    with serial_blas(), progress(len(strengths), "Following the path") as advance:
        for stage in known:
            theta = np.broadcast_to(theta, path.thetas.shape[1:])
            theta = path.solve(np.full(len(weights), stage), everyone, theta)
            path.keep_hessians(stage)
            advance(1)
        while (is_open := np.diff(known) > 1).any():
            before, after = known[:-1][is_open], known[1:][is_open]
            stages = (before + after) // 2
            # Coefficients are nearer to linear in the logarithm of the strength than in itself.
            share = (logs[stages] - logs[before]) / (logs[after] - logs[before])
            first, last = path.thetas[before], path.thetas[after]
            guesses = np.concatenate(first + share[:, None, None] * (last - first))
            path.solve(stages.repeat(len(weights)), np.tile(everyone, len(stages)), guesses)
            known = np.union1d(known, stages)
            advance(len(stages))
    return problem.basis.to_user(path.thetas)


def _knots(strengths: np.ndarray, fall: float) -> np.ndarray:
    """The first and last, and one each time that the strength has fallen by that factor."""
    falls = np.floor(np.log(strengths[0] / strengths) / np.log(fall))
    return np.union1d(np.unique(falls, return_index=True)[1], [len(strengths) - 1])


class _Path:
    """A solve is named by its stage, which is a position in `strengths`, and its fold."""

    def __init__(self, problem: Problem, strengths: np.ndarray, weights: np.ndarray) -> None:
        self.problem, self.strengths, self.weights = problem, strengths, weights
        self.weighted, self.column_sds = problem.under(weights), problem.sds_under(weights)
        self.thetas = np.empty((len(strengths), len(weights), problem.model.size))
        self.is_large = method.is_large_path(problem.n_rows, problem.model.size)
        self.hessians: dict[int, np.ndarray] = {}  # of the loss alone, for each fold, at some knots

    def keep_hessians(self, stage: int) -> None:
        """A fold's is that of all the rows, less that of the few that it holds out."""
        problem, theta = self.problem, self.thetas[stage, 0]
        if not problem.method.uses_secants:
            return
        if self.hessians and np.abs(theta - self.thetas[max(self.hessians), 0]).max() < 0.02:
            return

        def summed(weights: np.ndarray) -> np.ndarray:
            rows = problem.block._replace(weights=weights)
            part = problem.on(rows if weights.all() else take(rows, weights > 0))
            plain = part.objective._replace(penalty=None)
            return expand_at(plain, theta, 2).hessian * part.total

        whole, *parts = in_threads(summed, [self.weights[0], *self.weights[0] - self.weights[1:]])
        sums = np.stack([whole, *(whole - part for part in parts)])
        self.hessians[stage] = sums / self.weights.sum(axis=1)[:, None, None]

    def solve(self, stages: np.ndarray, folds: np.ndarray, guesses: np.ndarray) -> np.ndarray:
        problem = self.problem

        def run(some: np.ndarray) -> np.ndarray:
            end = self._newton(stages[some], folds[some], guesses[some])
            thetas[some] = end.coef
            if stages[0]:  # separation does not depend on the strength, so one proof serves
                return some[end.status != Status.CONVERGED]
            return some[~is_proven(problem.model, problem.free, end)]

        # A large path is solved more exactly than its folds, and so in batches of its own.
        size, thetas = problem.bytes_each, np.empty_like(guesses)
        budget = np.clip(size * (len(stages) + 1) / n_workers(), 2**23, 2**26)
        is_apart = (folds == 0) & (self.is_large and np.ptp(stages) > 0)
        groups = np.flatnonzero(~is_apart), np.flatnonzero(is_apart)
        parts = (group[some] for group in groups for some in batches(len(group), size, budget))
        for i in np.concatenate(list(in_threads(run, parts))):
            own = problem.with_penalty(self._penalty(stages[i]))
            rescue = Rescue(own, thetas[i])
            ((_, limiting),) = rescue.settle(self.weights[folds[i], None], thetas[i, None])
            _require_finite(limiting.status, int(folds[i]))
            thetas[i] = problem.start_at(limiting.finite)
        self.thetas[stages, folds] = thetas
        return thetas

    def _penalty(self, stages: Any) -> Shrinkage:
        penalty = cast(Shrinkage, self.problem.model.penalty)
        return replace(penalty, alpha=np.multiply.outer(self.strengths[stages], penalty.alpha))

    def _newton(self, stages: np.ndarray, folds: np.ndarray, guesses: np.ndarray) -> newton.State:
        problem, sds = self.problem, None if self.column_sds is None else self.column_sds[folds]
        model = replace(problem.model, penalty=self._penalty(stages))
        smooth, l1 = penalties_in(model, problem.basis, problem.method, sds)
        objective = self.weighted.select(folds)._replace(penalty=smooth, l1=l1)
        is_fold = self.is_large and bool(folds.all())
        if self.hessians:
            knots = np.array(list(self.hessians))
            nearest = knots[np.abs(stages[:, None] - knots).argmin(axis=1)]
            hessians = np.stack([self.hessians[k][f] for k, f in zip(nearest, folds, strict=True)])
            hessians += 0 if smooth is None else smooth.expand(objective, guesses, 2).hessian
            tolerance = method.path_tolerance(problem.method, is_fold, by_secants=True)
            end = problem.minimize(guesses, FIRST_STEPS, tolerance, objective, hessians)
            if not end.status.any():
                return end
            guesses = end.coef
        tolerance = method.path_tolerance(problem.method, is_fold, by_secants=False)
        is_proof = not (stages[0] or is_fold)  # that there is no separation, for every strength
        return problem.minimize(
            guesses, 2 * FIRST_STEPS, None if is_proof else tolerance, objective
        )


def _require_finite(status: Status, member: int) -> None:
    where = f"without fold {member}" if member else "of all the rows"
    if status == Status.SEPARATED:
        raise SeparationError(
            f"The unpenalised columns separate the fit {where}. Penalise them too."
        )
    if status not in (Status.CONVERGED, Status.RANK_DEFICIENT):
        raise ConvergenceError(f"The fit {where} failed on the path. {status.advice}")
