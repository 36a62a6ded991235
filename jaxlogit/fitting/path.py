"""Following the estimate as a penalty weakens."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxlogit.core.control import replaced
from jaxlogit.core.status import Status
from jaxlogit.data.chunks import chosen_columns
from jaxlogit.errors import ConvergenceError, SeparationError
from jaxlogit.fitting.conditioning import standard_deviations
from jaxlogit.fitting.problem import Problem, penalties_in, set_up
from jaxlogit.fitting.refit import Rescue, newton_batch
from jaxlogit.fitting.solve import FIRST_STEPS, Solved, expand_at, is_proven, solve
from jaxlogit.runtime.progress import progress

_DEAR_HESSIAN = 3e7  # rows × coefficients²: from here on, BFGS carries one Hessian along the path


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
    problem: Problem, penalties: list[Any], weights: np.ndarray, start: np.ndarray
) -> np.ndarray:
    """The coefficients for each penalty and each weighting, along the first two axes."""
    objective, spread = problem.under(weights), problem.spread
    if spread is not None:
        spread = standard_deviations(problem.blocks, problem.model.intercept, weights)
    thetas = before = np.tile(problem.start_at(start), (len(weights), 1))
    strengths, coefs, hessians = [float(np.max(penalty.alpha)) for penalty in penalties], [], None
    with progress(len(penalties), "Following the path") as advance:
        for k, penalty in enumerate(penalties):
            current = problem.with_penalty(penalty)
            smooth, l1 = penalties_in(current.model, problem.basis, spread)
            objective = objective._replace(penalty=smooth, l1=l1)
            guess, before = _extrapolate(thetas, before, strengths[: k + 1]), thetas
            end = None
            if hessians is not None:
                end = newton_batch(current, objective, guess, FIRST_STEPS // 2, 1e-6, hessians)
            if end is None or end.status.any():
                end = newton_batch(
                    current, objective, guess if end is None else end.coef, FIRST_STEPS
                )
            if problem.n_rows * problem.model.size**2 > _DEAR_HESSIAN:
                hessians = end.here.hessian

            thetas, left = end.coef, np.flatnonzero(~is_proven(current.model, current.free, end))
            for i, settled in Rescue(current, thetas[0]).settle(weights[left]):
                _require_finite(settled.status, left[i])
                thetas, hessians = replaced(thetas, left[i], problem.start_at(settled.finite)), None
            coefs.append(problem.basis.to_user(thetas))
            advance(1)
    return np.stack(coefs)


def _extrapolate(last: np.ndarray, before: np.ndarray, strengths: list[float]) -> np.ndarray:
    """Carry on in a straight line to the last strength, but stop at zero."""
    if len(strengths) < 3:
        return last
    earlier, later = np.diff(strengths[-3:])
    guess = last + (last - before) * min(later / earlier, 1.5)
    return np.where(guess * last > 0, guess, 0)


def _require_finite(status: Status, member: int) -> None:
    where = f"without fold {member}" if member else "of all the rows"
    if status == Status.SEPARATED:
        raise SeparationError(
            f"The unpenalised columns separate the fit {where}. Penalise them too."
        )
    if status not in (Status.CONVERGED, Status.RANK_DEFICIENT):
        raise ConvergenceError(f"The fit {where} failed on the path. {status.advice}")
