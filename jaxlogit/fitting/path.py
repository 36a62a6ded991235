"""Following the estimate as a penalty weakens."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from jaxlogit.core.penalties import Shrinkage
from jaxlogit.core.solvers import newton
from jaxlogit.core.status import Status
from jaxlogit.data.chunks import chosen_columns, take
from jaxlogit.errors import ConvergenceError, SeparationError
from jaxlogit.fitting.conditioning import standard_deviations
from jaxlogit.fitting.problem import Problem, penalties_in, set_up
from jaxlogit.fitting.refit import Rescue, newton_bytes
from jaxlogit.fitting.solve import FIRST_STEPS, Solved, expand_at, is_proven, run_newton, solve
from jaxlogit.runtime.progress import progress
from jaxlogit.runtime.resources import n_workers
from jaxlogit.runtime.threads import batches, in_threads, serial_blas

_DEAR_HESSIAN = 3e7  # rows × coefficients²: from here on, BFGS starts from a knot's Hessian
_SCORED = 1e-3  # a last step this small leaves an error near 1e-6, which serves for a fold's score
_REPORTED = 1e-5  # and this one an error near 1e-10


def null_fit(problem: Problem) -> np.ndarray | Solved:
    """The coefficients with every penalised slope at zero, or else the solve that failed."""
    model, coef = problem.model, np.zeros(problem.model.size)
    if model.unpenalised.any():
        X = chosen_columns(problem.block.X, False, model.unpenalised[int(model.intercept) :])
        free_only = replace(model, penalty=None, unpenalised=np.ones(model.unpenalised.sum(), bool))
        small = solve(set_up(free_only, (problem.block._replace(X=X),)))
        if small.status != Status.CONVERGED:
            return solve(problem)  # the same failure, in terms of all the columns
        coef[model.by_coefficient(model.unpenalised)] = small.coef
    return coef


def largest_alpha(problem: Problem, null: np.ndarray) -> float:
    """The least multiple of the problem's L1 penalty that holds every slope at zero."""
    objective = problem.objective
    gradient, l1 = expand_at(objective, problem.start_at(null), order=1).gradient, objective.l1
    return float(np.max(np.abs(gradient[l1 > 0]) / l1[l1 > 0])) * (1 + 1e-7)


def follow(
    problem: Problem, strengths: np.ndarray, weights: np.ndarray, start: np.ndarray
) -> np.ndarray:
    """The coefficients for each multiple of the problem's penalty and each weighting of its rows.

    A few strengths, the knots, are solved in turn. The gaps between them are then halved again and
    again: all of those solves run as one batch, each from a start between its neighbours.
    """
    path, known = (
        _Path(problem, strengths, weights),
        _knots(strengths, 2 if problem.is_matrix_free else 4),
    )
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
            share = (strengths[stages] - strengths[before]) / (strengths[after] - strengths[before])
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
        self.weighted, self.spread = problem.under(weights), problem.spread
        if self.spread is not None:
            self.spread = standard_deviations(problem.blocks, problem.model.intercept, weights)
        self.thetas = np.empty((len(strengths), len(weights), problem.model.size))
        self.is_large = problem.n_rows * problem.model.size > 1e5
        self.hessians: dict[int, np.ndarray] = {}  # of the loss alone, for each fold, at some knots

    def keep_hessians(self, stage: int) -> None:
        """A fold's is that of all the rows, less that of the few that it holds out."""
        problem, theta = self.problem, self.thetas[stage, 0]
        if problem.n_rows * problem.model.size**2 < _DEAR_HESSIAN or problem.is_matrix_free:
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
        size, thetas = newton_bytes(problem), np.empty_like(guesses)
        budget = np.clip(size * (len(stages) + 1) / n_workers(), 2**23, 2**26)
        is_apart = (folds == 0) & (self.is_large and np.ptp(stages) > 0)
        groups = np.flatnonzero(~is_apart), np.flatnonzero(is_apart)
        parts = (group[some] for group in groups for some in batches(len(group), size, budget))
        for i in np.concatenate(list(in_threads(run, parts))):
            own = problem.with_penalty(self._penalty(stages[i]))
            ((_, settled),) = Rescue(own, thetas[i]).settle(self.weights[folds[i], None])
            _require_finite(settled.status, int(folds[i]))
            thetas[i] = problem.start_at(settled.finite)
        self.thetas[stages, folds] = thetas
        return thetas

    def _penalty(self, stages: Any) -> Shrinkage:
        penalty = cast(Shrinkage, self.problem.model.penalty)
        return replace(penalty, alpha=np.multiply.outer(self.strengths[stages], penalty.alpha))

    def _newton(self, stages: np.ndarray, folds: np.ndarray, guesses: np.ndarray) -> newton.State:
        problem, spread = self.problem, None if self.spread is None else self.spread[folds]
        model = replace(problem.model, penalty=self._penalty(stages))
        smooth, l1 = penalties_in(model, problem.basis, spread)
        objective = self.weighted.select(folds)._replace(penalty=smooth, l1=l1)
        is_rough = self.is_large and folds.all()
        if self.hessians:
            knots = np.array(list(self.hessians))
            nearest = knots[np.abs(stages[:, None] - knots).argmin(axis=1)]
            hessians = np.stack([self.hessians[k][f] for k, f in zip(nearest, folds, strict=True)])
            hessians += 0 if smooth is None else smooth.expand(objective, guesses, 2).hessian
            tolerance = _SCORED / 50 if is_rough else 1e-7  # BFGS converges less sharply
            end = run_newton(problem, guesses, FIRST_STEPS, tolerance, hessians, objective)
            if not end.status.any():
                return end
            guesses = end.coef
        is_quadratic = stages[0] and not problem.is_matrix_free  # and the first is the proof
        tolerance = _SCORED if is_rough else _REPORTED if is_quadratic else None
        return run_newton(problem, guesses, 2 * FIRST_STEPS, tolerance, None, objective)


def _require_finite(status: Status, member: int) -> None:
    where = f"without fold {member}" if member else "of all the rows"
    if status == Status.SEPARATED:
        raise SeparationError(
            f"The unpenalised columns separate the fit {where}. Penalise them too."
        )
    if status not in (Status.CONVERGED, Status.RANK_DEFICIENT):
        raise ConvergenceError(f"The fit {where} failed on the path. {status.advice}")
