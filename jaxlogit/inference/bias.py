"""The bias of maximum likelihood, which pushes coefficients away from zero when they are many.

To first order the bias is Σ·a, for the covariance Σ and a vector a of third derivatives (Cox and
Snell, 1968). Taking a from the score before solving removes that bias (Firth, 1993).
"""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxlogit.core.autodiff import row_derivatives
from jaxlogit.core.losses import Loss
from jaxlogit.core.objective import Objective, expand_at, sum_over
from jaxlogit.core.solvers import newton
from jaxlogit.core.units.rows import Rows
from jaxlogit.data.blocks import Dataset
from jaxlogit.errors import ConvergenceError
from jaxlogit.fitting import method
from jaxlogit.fitting.factored import Factored
from jaxlogit.fitting.problem import Problem
from jaxlogit.fitting.solve import standing_at
from jaxlogit.inference.covariance.sandwich import model_root
from jaxlogit.inference.estimates import LARGE_BIAS, Estimate, weight_inflation
from jaxlogit.inference.fitted import Fitted
from jaxlogit.runtime.precision import in_float64
from jaxlogit.runtime.threads import batches, serial_blas

REDUCED = "bias-reduced"
_MOST_STEPS = 200
_ARRIVED = 1e-7  # a step, in standard errors
_PROBE = 0.01  # the most that a second difference moves any coordinate


def for_inference(fitted: Fitted) -> Fitted:
    """What default intervals and tests are about: the fit, unless its bias is large."""
    if fitted.estimate.may_be_biased:
        fitted.cached(REDUCED, lambda: _reduced(fitted))
    reduced = fitted.cache.get(REDUCED)
    return fitted if reduced is None else Fitted(fitted.model, reduced, fitted.data)


@in_float64
def _reduced(fitted: Fitted) -> Estimate | None:
    what = "The check for bias in the default intervals, unlike method='wald',"
    solved, data = fitted.solution(what), fitted.dataset(what)
    problem, inflation = solved.problem, weight_inflation(data)
    with serial_blas():
        step, length = _scoring_step(problem, solved.theta, inflation)
        bias = fitted.model.reported(solved.changes(step[None])[0])
        if not np.any(np.abs(bias) > LARGE_BIAS * fitted.se):
            return None
        theta = _solve_adjusted(problem, solved.theta, step, length, inflation)
    return _estimate_at(problem, theta, data, fitted.estimate)


def _estimate_at(problem: Problem, theta: np.ndarray, data: Dataset, like: Estimate) -> Estimate:
    there = standing_at(problem, problem.basis.to_user(theta))
    return replace(Estimate.of(there, data, like.cov_kind), may_be_biased=False)


def _solve_adjusted(
    problem: Problem, theta: np.ndarray, step: np.ndarray, length: float, inflation: float
) -> np.ndarray:
    """Near separation the first-order bias is far too large, so steps are kept short."""
    share = 1.0
    for _ in range(_MOST_STEPS):
        if length < _ARRIVED:
            return theta + step
        room = (1 + np.abs(theta).max() / 2) / np.abs(step).max()
        trial = theta + share * min(room, 1) * step
        next_step, next_length = _scoring_step(problem, trial, inflation)
        has_overshot = next_step @ step < 0 and next_length > length / 2
        if has_overshot or not np.isfinite(next_length):
            share /= 2
        if np.isfinite(next_length):
            theta, step, length = trial, next_step, next_length
    raise ConvergenceError(
        "The estimate is biased by more than half a standard error, and no bias-reduced one was "
        "found. Use fewer terms, or method='profile'."
    )


def _scoring_step(problem: Problem, theta: np.ndarray, inflation: float) -> tuple[np.ndarray, Any]:
    """Towards a zero of the adjusted score, and its length in standard errors."""
    here, family = problem.expand(theta), problem.model.family
    with np.errstate(all="ignore"):
        root = model_root(family, problem.objective, newton.start(theta)._replace(here=here))
        pull = (_by_leverages if family.has_residuals else _by_differences)(problem, theta, root)
        whitened = root @ (inflation * pull - problem.total * here.gradient)
    return whitened @ root, np.linalg.norm(whitened) / np.sqrt(inflation)


def _by_leverages(problem: Problem, theta: np.ndarray, root: np.ndarray) -> np.ndarray:
    """What is added to the score of a binary model. For the logistic loss it is Xᵀ(h·(½ − p))."""
    objective = problem.objective

    def of_block(rows: Any) -> np.ndarray:
        if isinstance(rows.X, Factored):
            variances = rows.X.variances(root, problem.free)
        else:
            variances = np.sum(rows.X.times(root) ** 2, axis=0)
        return _pull(objective.loss, rows, theta, variances)

    return sum_over(objective.blocks, of_block)


def in_batch(objective: Objective, theta: np.ndarray, root: np.ndarray) -> np.ndarray:
    """The bias of some binary fits, each in the whitened coordinates of its `root`."""
    (rows,) = objective.blocks
    whitened = root @ rows.X.columns
    variances = np.einsum("mkn,mkn->mn", whitened, whitened)
    return -np.vecdot(root, _pull(objective.loss, rows, theta, variances)[:, None])


def _pull(loss: Loss, rows: Rows, theta: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """From the variance of each row's z."""
    bends = _bends(loss, rows.predictors(theta))
    return rows.summed((rows.weights * variances * bends / 2)[..., None, :])


def _bends(loss: Loss, z: np.ndarray) -> np.ndarray:
    """p′·p″/p for each row, summed over its two outcomes, whose chances are p = exp(−loss)."""
    total = np.zeros(z[..., 0, :].shape)
    for y in (0.0, 1.0):
        value, slopes, curvatures = row_derivatives(loss, z, np.full(z.shape, y))
        chance, slope, curvature = np.exp(-value), slopes[..., 0, :], curvatures[..., 0, 0, :]
        total += np.where(chance > 0, chance * slope * (curvature - slope**2), 0)
    return total


def _by_differences(problem: Problem, theta: np.ndarray, root: np.ndarray) -> np.ndarray:
    """For any other model. Its main part is the gradient of ½·log det(Hessian).

    That is half the gradient's second derivative, summed along the rows of the root.
    """
    axes, count = root, method.bias_probes(problem.n_rows, len(root))
    if count < len(root):  # random signs give the same sum on average (Hutchinson, 1989)
        axes = np.random.default_rng(0).choice([-1, 1], (count, len(root))) @ root / np.sqrt(count)
    sizes = _PROBE / np.abs(axes).max(axis=1, keepdims=True)
    points = np.vstack([theta + sizes * axes, theta - sizes * axes])
    parts = batches(len(points), problem.bytes_each)
    gradients = np.vstack([expand_at(problem.objective, points[k], 1).gradient for k in parts])
    above, below = np.split(gradients - expand_at(problem.objective, theta, 1).gradient, 2)
    pull = problem.total * np.sum((above + below) / sizes**2, axis=0) / 2
    return pull if problem.model.family.is_canonical else pull - _covariation(problem, theta, root)


def _covariation(problem: Problem, theta: np.ndarray, root: np.ndarray) -> np.ndarray:
    """The sum of each unit's Hessian·Σ·score, which is not zero if the outcome moves both."""
    objective, axes = problem.objective, np.eye(len(theta))

    def of_block(units: Any) -> np.ndarray:
        scores, factors = units.by_unit(objective.loss, theta, axes, "observed")
        moves = np.einsum("rkn,kn->rn", factors, root.T @ root @ scores)
        return np.einsum("rkn,rn->k", factors, moves * units.weights)

    return sum_over(objective.blocks, of_block)
