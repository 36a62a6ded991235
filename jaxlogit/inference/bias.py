"""The bias of maximum likelihood, which pushes coefficients away from zero when they are many.

To first order the bias is Σ·a, for the covariance Σ and a vector a of third derivatives (Cox and
Snell, 1968). Taking a from the score before solving removes that bias (Firth, 1993).

A spline or a polynomial needs care. Where its risks are near 0 or 1, the adjustment bends it back,
and its errors there collapse: a 5% test of a true straight line can then reject 70%. So with few
terms a curve's own bias does not count, and a model with a curve always keeps its own errors.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxlogit.core.autodiff import row_derivatives
from jaxlogit.core.losses import Loss, is_canonical
from jaxlogit.core.objective import Objective, sum_over
from jaxlogit.core.solvers import newton
from jaxlogit.core.units.rows import Rows
from jaxlogit.errors import ConvergenceError
from jaxlogit.fitting import method
from jaxlogit.fitting.factored import Factored
from jaxlogit.fitting.model import Model
from jaxlogit.fitting.problem import Problem
from jaxlogit.fitting.solve import standing_at
from jaxlogit.fitting.solved import Solved
from jaxlogit.inference import splines
from jaxlogit.inference.covariance.sandwich import model_root
from jaxlogit.inference.estimates import LARGE_BIAS, Estimate, weight_inflation
from jaxlogit.inference.fitted import Fitted
from jaxlogit.runtime.precision import in_float64
from jaxlogit.runtime.threads import batches, serial_blas

REDUCED = "bias-reduced"
_CHECK = "The check for bias in the default intervals, unlike method='wald',"
_MOST_STEPS = 200
_ARRIVED = 1e-7  # a step, in standard errors
_ROUGHLY_ARRIVED = 1e-2  # where random directions give the bias, and their own error is larger
_GLANCE = 4  # random directions. They are enough to show that a bias is under half of large
_PROBE = 0.01  # the most that a second difference moves any coordinate


def for_inference(fitted: Fitted) -> Fitted:
    """What default intervals and tests are about: the fit, unless its bias is large."""
    if fitted.estimate.may_be_biased:
        fitted.cached(REDUCED, lambda: _reduced(fitted))
    reduced = fitted.cache.get(REDUCED)
    return fitted if reduced is None else Fitted(fitted.model, reduced, fitted.data)


def large_bias(model: Model) -> np.ndarray:
    """For each reported coefficient, in errors. An intercept or threshold has more room, since one
    sparse reference level biases it, and that should not change every slope's interval."""
    return np.where(model.is_effect, LARGE_BIAS, 1.5 * LARGE_BIAS)


@in_float64
def is_biased(fitted: Fitted) -> bool:
    """Whether the first-order bias of some coefficient is large, without finding a better one."""
    if REDUCED in fitted.cache or not fitted.estimate.may_be_biased:
        return fitted.cache.get(REDUCED) is not None
    inflation = weight_inflation(fitted.dataset(_CHECK))
    solved = fitted.solved or fitted.optimum  # the solver's last Hessian saves a pass
    judged = _judged(fitted)

    def largest(n_probes: int) -> float:
        """As a share of what counts as large."""
        step, _ = _scoring_step(solved, inflation, n_probes, with_score=False)
        bias = fitted.model.reported(solved.changes(step[None])[0])
        shares = np.abs(bias) / (large_bias(fitted.model) * fitted.se)
        return np.fmax.reduce(shares[judged], initial=0)

    with serial_blas():
        if _is_sampled(solved.problem) and largest(_GLANCE) < 1 / 2:
            return False
        return bool(largest(_n_probes(solved.problem)) > 1)


def _judged(fitted: Fitted) -> np.ndarray:
    """The reported coefficients whose bias counts. Beside a curve, an intercept is part of it."""
    model = fitted.model
    curves = splines.in_curves(model.design)
    if fitted.estimate.is_crowded or not curves.any():
        return np.ones(len(model.is_effect), bool)
    return model.is_effect & ~model.by_reported(curves | splines.beneath_curves(model.design))


@in_float64
def _reduced(fitted: Fitted) -> Estimate | None:
    if not is_biased(fitted):
        return None
    solved, data = fitted.optimum, fitted.dataset(_CHECK)
    with serial_blas():
        theta = _solve_adjusted(solved, weight_inflation(data))
    there = standing_at(solved.problem, solved.problem.basis.to_user(theta))
    estimate = Fitted.of(there, data, fitted.estimate.kind_for_refits).estimate
    if splines.in_curves(fitted.model.design).any():
        own = fitted.estimate
        estimate = replace(estimate, root=own.root, satterthwaite=own.satterthwaite)
    return replace(estimate, may_be_biased=False)


def _solve_adjusted(solved: Solved, inflation: float) -> np.ndarray:
    """Near separation the first-order bias is far too large, so steps are kept short."""
    problem, theta, share = solved.problem, solved.theta, 1.0
    n_probes, tolerance = _n_probes(problem), _ROUGHLY_ARRIVED if _is_sampled(problem) else _ARRIVED
    step, length = _scoring_step(solved, inflation, n_probes)
    for _ in range(_MOST_STEPS):
        if length < tolerance:
            return theta + step
        room = (1 + np.abs(theta).max() / 2) / np.abs(step).max()
        trial = theta + share * min(room, 1) * step
        there = Solved(problem, newton.start(trial)._replace(here=problem.expand(trial)))
        next_step, next_length = _scoring_step(there, inflation, n_probes)
        has_overshot = next_step @ step < 0 and next_length > length / 2
        if has_overshot or not np.isfinite(next_length):
            share /= 2
        if np.isfinite(next_length):
            theta, step, length = trial, next_step, next_length
    raise ConvergenceError(
        "The estimate is biased by more than half a standard error, and no bias-reduced one was "
        "found. Use fewer terms, or method='profile'."
    )


def _n_probes(problem: Problem) -> int:
    return method.bias_probes(problem.n_rows, int(problem.free.sum()))


def _is_sampled(problem: Problem) -> bool:
    """Whether a few random directions stand for all."""
    return not problem.model.family.has_leverages and _n_probes(problem) < problem.free.sum()


def _scoring_step(
    at: Solved, inflation: float, n_probes: int, with_score: bool = True
) -> tuple[np.ndarray, Any]:
    """Towards a zero of the adjusted score, and its length in standard errors.

    Differences serve any model. But a binary one's leverages are exact in a single pass.
    """
    problem, family = at.problem, at.problem.model.family
    with np.errstate(all="ignore"):
        root = model_root(family, problem.objective, at.end)
        if family.has_leverages:
            pull = _by_leverages(problem, at.theta, root)
        else:
            pull = _by_differences(problem, at.theta, root, n_probes)
        whitened = root @ (inflation * pull - with_score * problem.total * at.end.here.gradient)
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
    if is_canonical(loss):  # then that is p(1 − p)(1 − 2p), and the slope for no event is p
        _, slopes, curvatures = row_derivatives(loss, z, np.zeros(z.shape))
        return curvatures[..., 0, 0, :] * (1 - 2 * slopes[..., 0, :])
    total = np.zeros(z[..., 0, :].shape)
    for y in (0.0, 1.0):
        value, slopes, curvatures = row_derivatives(loss, z, np.full(z.shape, y))
        chance, slope, curvature = np.exp(-value), slopes[..., 0, :], curvatures[..., 0, 0, :]
        total += np.where(chance > 0, chance * slope * (curvature - slope**2), 0)
    return total


def _by_differences(
    problem: Problem, theta: np.ndarray, root: np.ndarray, n_probes: int
) -> np.ndarray:
    """Half the second derivative of the expected gradient, summed along the rows of the root."""
    axes, loss = root, problem.objective.loss
    if n_probes < len(root):  # random signs give the same sum on average (Hutchinson, 1989)
        signs = np.random.default_rng(0).choice([-1, 1], (n_probes, len(root)))
        axes = signs @ root / np.sqrt(n_probes)
    sizes = _PROBE / np.abs(axes).max(axis=1, keepdims=True)
    moves = np.vstack([0 * theta, sizes * axes, -sizes * axes])

    def gradients(moves: np.ndarray, units: Any) -> np.ndarray:
        if not problem.model.family.is_canonical:
            # The curvature depends on the outcome, whose chance changes by its score in a move.
            scores, _ = units.by_unit(loss, theta, moves, None)
            units = units._replace(weights=units.weights * (1 - scores))
        return units.expand(loss, theta + moves, np.ones(()), 1).gradient

    parts = (moves[some] for some in batches(len(moves), problem.bytes_each))
    found = np.vstack([sum_over(problem.objective.blocks, partial(gradients, m)) for m in parts])
    above, below = np.split(found[1:] - found[0], 2)
    return np.sum((above + below) / sizes**2, axis=0) / 2
