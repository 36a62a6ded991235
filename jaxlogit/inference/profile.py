"""Profile-likelihood intervals and likelihood-ratio tests, from batches of constrained fits."""

import numpy as np
from scipy.special import ndtri

from jaxlogit.core import newton
from jaxlogit.core.status import Status
from jaxlogit.errors import ConvergenceError
from jaxlogit.fitting.refit import newton_batch
from jaxlogit.fitting.solve import Solved
from jaxlogit.inference.covariance import model_root


def profile_limits(solved: Solved, functionals: np.ndarray, level: float) -> np.ndarray:
    """How far below and above its estimate each linear function of the coefficients can go, as rows × 2.

    At a limit the deviance has risen by the χ² quantile. Its square root is close to a straight
    line in the distance, so Newton's method on that takes a few steps, for all limits at once.
    """
    target, total, least = ndtri((1 + level) / 2), solved.problem.total, solved.end.here.value
    root, functionals = (
        _root(solved),
        _over_theta(solved, np.concatenate([-functionals, functionals])),
    )
    errors = np.linalg.norm(functionals @ root, axis=1)
    paths = functionals @ root @ root.T / errors[:, None]  # one standard error along each profile
    normals = functionals / np.linalg.norm(functionals, axis=1, keepdims=True)
    held = normals[:, :, None] * normals[:, None, :]

    count = len(functionals)
    inside, outside, distance = np.zeros(count), np.full(count, np.inf), np.full(count, target)
    points, reached = np.tile(solved.theta, (count, 1)), np.zeros(count)
    for _ in range(100):
        end = _constrained(solved, points + (distance - reached)[:, None] * paths, held)
        good = end.status == Status.CONVERGED
        height = np.sqrt(np.maximum(2 * total * (end.here.value - least), 1e-300))
        slope = total * np.sum(end.here.gradient * paths, axis=1) / height
        inside = np.where(good & (height < target), distance, inside)
        outside = np.where(good & (height >= target), distance, outside)
        points[good], reached[good] = end.coef[good], distance[good]

        with np.errstate(divide="ignore", invalid="ignore"):
            proposal = np.minimum(distance + (target - height) / slope, 3 * distance)
        # Rounding in the objective limits how finely the deviance can be told apart.
        noise = 1e-14 * total * abs(least)
        close = good & (np.abs(height - target) < 1e-6 + noise)
        if close.all():
            below, above = np.split(proposal * errors, 2)
            return np.column_stack([-below, above])
        fallback = np.where(np.isfinite(outside), (inside + outside) / 2, 2 * distance)
        sensible = close | ((inside < proposal) & (proposal < outside))
        distance = np.where(good, np.where(sensible, proposal, fallback), (reached + distance) / 2)
    raise ConvergenceError("The profile likelihood is too flat to follow. Use the bootstrap.")


def likelihood_ratios(solved: Solved, hypotheses: list[np.ndarray]) -> np.ndarray:
    """The rise in deviance when each set of linear functions (rows) is held at zero."""
    theta, root, starts, held = solved.theta, _root(solved), [], []
    for functionals in hypotheses:
        rows = np.linalg.qr(_over_theta(solved, functionals).T)[0].T
        # The nearest point that obeys the hypothesis, by the quadratic approximation.
        start = theta - root @ np.linalg.lstsq(rows @ root, rows @ theta)[0]
        held.append(rows.T @ rows)
        starts.append(start - held[-1] @ start)
    end = _constrained(solved, np.stack(starts), np.stack(held))
    if end.status.any():
        advice = Status(int(end.status.max())).advice
        raise ConvergenceError(f"A fit without one of the terms failed. {advice}")
    return np.maximum(2 * solved.problem.total * (end.here.value - solved.end.here.value), 0)


def _root(solved: Solved) -> np.ndarray:
    return model_root(solved.problem.model.family, solved.problem.objective, solved.end).T


def _over_theta(solved: Solved, functionals: np.ndarray) -> np.ndarray:
    problem = solved.problem
    return functionals @ problem.basis.matrix(problem.model.family.n_predictors) * problem.free


def _constrained(solved: Solved, starts: np.ndarray, held: np.ndarray) -> newton.State:
    """The gradient at the end is the rate at which the minimum rises as the constraint moves."""
    problem = solved.problem
    return newton_batch(problem, problem.objective._replace(held=held), starts, newton.MAX_STEPS)
