"""The profile limits of a large model whose likelihood is close to Wald's parabola.

In coordinates where the estimate's information is the identity, a limit is the point at the target
deviance whose gradient lies along the function that is profiled (Venzon and Moolgavkar, 1988). The
chord method seeks it with that one Hessian, so a step costs only a gradient. The first step is
usually the last.
"""

from collections.abc import Callable

import numpy as np

from jaxlogit.core.objective import expand_at
from jaxlogit.core.solvers.hessians import as_operator
from jaxlogit.fitting import method
from jaxlogit.fitting.solved import Solved
from jaxlogit.inference.likelihood.constrained import over_theta
from jaxlogit.runtime.threads import batches, in_threads, serial_blas

NEAR_PARABOLA = 0.15  # the share by which a profile may differ, and raise no doubt of other optima
_LAST_STEP = 5e-3  # of the target. It leaves its own square, times the error of the Hessian


def limits_by_chords(
    solved: Solved, functionals: np.ndarray, cutoffs: np.ndarray, advance: Callable[[int], None]
) -> np.ndarray:
    """As `profile_limits`, but NaN for each function that needs the general search."""
    problem, theta = solved.problem, solved.theta
    limits = np.full((len(functionals), 2), np.nan)
    is_inside = np.array_equal(problem.off_the_boundary(theta), theta)
    if not (is_inside and method.profiles_by_chords(problem.n_rows, len(theta), problem.nodes)):
        return limits

    information = as_operator(solved.end.here.hessian).restrict(problem.free)
    root = information.inverse_root()[problem.free] / np.sqrt(problem.total)
    axes = over_theta(solved, functionals) @ root.T
    errors = np.linalg.norm(axes, axis=1, keepdims=True)
    own = np.flatnonzero((errors[:, 0] > 0) & ~functionals[:, problem.basis.bounded].any(axis=1))

    def both_limits(chosen: np.ndarray) -> np.ndarray:
        normals = axes[chosen] / errors[chosen]
        distances = _distances(solved, root, np.vstack([-normals, normals]), cutoffs[chosen].T)
        return distances.T * [-1, 1] * errors[chosen]

    held = next(iter(problem.objective.blocks)).numbers_held
    bytes_each = problem.bytes_each if problem.model.is_firth else 8.0 * held
    parts = [own[some] for some in batches(len(own), 2 * bytes_each)]
    with serial_blas(), np.errstate(all="ignore"):
        found = (in_threads if problem.is_in_memory else map)(both_limits, parts)
        for chosen, pairs in zip(parts, found, strict=True):
            is_settled = ~np.isnan(pairs).any(axis=1)
            limits[chosen[is_settled]] = pairs[is_settled]
            advance(2 * int(is_settled.sum()))
    return limits


def _distances(
    solved: Solved, root: np.ndarray, normals: np.ndarray, cutoffs: np.ndarray
) -> np.ndarray:
    """To the limit along each unit vector, in errors. NaN unless every step halves the last."""
    problem, targets = solved.problem, cutoffs.ravel()
    points, sizes = targets[:, None] * normals, targets.copy()
    distances, i = np.full(len(targets), np.nan), np.arange(len(targets))
    while len(i):
        value, gradient, _ = expand_at(problem.objective, solved.theta + points[i] @ root, 1)
        gradient = problem.total * gradient @ root.T
        slope = np.vecdot(gradient, normals[i])
        across = gradient - slope[:, None] * normals[i]
        # The root of the rise in deviance, once the other coefficients have taken their step.
        rise = 2 * problem.total * (value - solved.end.here.value)
        height = np.sqrt(rise - np.vecdot(across, across))
        step = ((targets[i] - height) * height / slope)[:, None] * normals[i] - across
        points[i] += step

        size = np.linalg.norm(step, axis=1)
        has_arrived, is_closing = size < _LAST_STEP * targets[i], size < sizes[i] / 2
        distances[i[has_arrived]] = np.vecdot(points[i], normals[i])[has_arrived]
        sizes[i] = size
        i = i[is_closing & ~has_arrived]
    is_trusted = problem.model.is_convex | (np.abs(distances / targets - 1) < NEAR_PARABOLA)
    return np.where(is_trusted, distances, np.nan).reshape(cutoffs.shape)
