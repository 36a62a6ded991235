"""Profile-likelihood intervals and likelihood-ratio tests, from batches of constrained fits."""

import functools

import jax
import numpy as np
from scipy.special import ndtri

from jaxlogit.core.constraints import Constrained, minimize_holding
from jaxlogit.core.status import Status
from jaxlogit.errors import ConvergenceError
from jaxlogit.fitting.solve import Estimate
from jaxlogit.runtime import threads as batches
from jaxlogit.runtime.devices import fetch

_minimize_batch = jax.jit(jax.vmap(minimize_holding, (None, 0, 0)))


def profile_limits(
    found: Estimate, root: np.ndarray, functionals: np.ndarray, level: float
) -> np.ndarray:
    """How far below and above its estimate each linear function of θ can go, as rows × 2.

    At a limit the deviance has risen by the χ² quantile. Its square root is close to a straight
    line in the distance, so Newton's method on that takes a few steps, for all limits at once.
    """
    target, total = ndtri((1 + level) / 2), found.setup.total
    functionals = np.concatenate([-functionals, functionals]) * found.setup.free.ravel()
    errors = np.linalg.norm(functionals @ root, axis=1)
    paths = functionals @ root @ root.T / errors[:, None]  # one standard error along each profile
    held = (functionals / np.linalg.norm(functionals, axis=1, keepdims=True))[:, None, :]

    count = len(functionals)
    inside, outside, distance = np.zeros(count), np.full(count, np.inf), np.full(count, target)
    solved, reached = np.tile(found.theta.ravel(), (count, 1)), np.zeros(count)
    for _ in range(100):
        end = _constrained(found, solved + (distance - reached)[:, None] * paths, held)
        good = end.status == Status.CONVERGED
        height = np.sqrt(np.maximum(2 * total * (end.value - found.value), 1e-300))
        slope = total * np.sum(end.gradient.reshape(count, -1) * paths, axis=1) / height
        inside = np.where(good & (height < target), distance, inside)
        outside = np.where(good & (height >= target), distance, outside)
        solved[good], reached[good] = end.coef.reshape(count, -1)[good], distance[good]

        with np.errstate(divide="ignore", invalid="ignore"):
            proposal = np.minimum(distance + (target - height) / slope, 3 * distance)
        # Rounding in the objective limits how finely the deviance can be told apart.
        noise = 1e-14 * total * abs(found.value)
        close = good & (np.abs(height - target) < 1e-6 + noise)
        if close.all():
            below, above = np.split(proposal * errors, 2)
            return np.column_stack([-below, above])
        fallback = np.where(np.isfinite(outside), (inside + outside) / 2, 2 * distance)
        sensible = close | ((inside < proposal) & (proposal < outside))
        distance = np.where(good, np.where(sensible, proposal, fallback), (reached + distance) / 2)
    raise ConvergenceError("The profile likelihood is too flat to follow. Use the bootstrap.")


def likelihood_ratios(
    found: Estimate, root: np.ndarray, hypotheses: list[np.ndarray]
) -> np.ndarray:
    """The rise in deviance when each set of linear functions of θ (rows) is held at zero."""
    theta, size = found.theta.ravel(), found.theta.size
    held = np.zeros((len(hypotheses), max(1, *map(len, hypotheses)), size))
    starts = np.empty((len(hypotheses), size))
    for i, functionals in enumerate(hypotheses):
        rows = held[i, : len(functionals)] = np.linalg.qr(
            (functionals * found.setup.free.ravel()).T
        )[0].T
        # The nearest point that obeys the hypothesis, by the quadratic approximation.
        start = theta - root @ np.linalg.lstsq(rows @ root, rows @ theta)[0]
        starts[i] = start - rows.T @ (rows @ start)
    end = _constrained(found, starts, held)
    if end.status.any():
        advice = Status(int(end.status.max())).advice
        raise ConvergenceError(f"A fit without one of the terms failed. {advice}")
    return np.maximum(2 * found.setup.total * (end.value - found.value), 0)


def _constrained(found: Estimate, starts: np.ndarray, held: np.ndarray) -> Constrained:
    setup, count, size = found.setup, len(starts), found.theta.size
    starts = starts.reshape(count, *found.theta.shape)
    if not setup.is_compiled:
        solve = functools.partial(minimize_holding, setup.problem)
        return jax.tree.map(lambda *parts: np.stack(parts), *fetch(list(map(solve, starts, held))))
    # Limits and p-values then share one compilation, which is slow with Firth's penalty.
    most = size if held.shape[1] == 1 else count
    length = min(most, batches.batch_size(most, 32.0 * size * (setup.n_rows + 2 * size)))
    groups = np.minimum(np.arange(-(-count // length) * length), count - 1).reshape(-1, length)
    ends = [fetch(_minimize_batch(setup.problem, starts[i], held[i])) for i in groups]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *ends)
