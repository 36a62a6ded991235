"""The fits under the hypotheses of likelihood-ratio tests."""

from itertools import cycle

import numpy as np

from jaxlogit.fitting import method
from jaxlogit.fitting.solved import Solved
from jaxlogit.inference.likelihood.constrained import (
    arrival,
    constrained_minima,
    covariance_root,
    last_value,
    other_starts,
    over_theta,
    rests_on_rounding,
)

_DECISIVE = 50  # a χ² whose p-value is below 1e-11


def restricted_fits(solved: Solved, hypotheses: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The rise in deviance, and θ, when each set of linear functions (rows) is held at zero.

    The rise is NaN where that fit fails.
    """
    problem, theta, root = solved.problem, solved.theta, covariance_root(solved)
    starts, held, wald = [], [], []
    for functionals in hypotheses:
        rows = np.linalg.qr(over_theta(solved, functionals).T)[0].T
        # The nearest point that obeys the hypothesis, by the quadratic approximation.
        shift = np.linalg.lstsq(rows @ root, rows @ theta)[0]
        held.append(rows.T @ rows)
        starts.append((theta - root @ shift) - held[-1] @ (theta - root @ shift))
        wald.append(shift @ shift)

    tolerance = method.deviance_tolerance(problem.model, problem.total)

    def rises(starts: np.ndarray, held: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        end = constrained_minima(solved, starts, tolerance, constraint_projection=held)
        rise = 2 * problem.total * (last_value(end) - solved.end.here.value)
        is_sound = arrival(solved, end)[0] & ~rests_on_rounding(solved, end.coef, end.here.value)
        return np.where(is_sound, np.maximum(rise, 0), np.inf), np.array(end.coef)

    starts, held = np.stack(starts), np.stack(held)
    found, points = rises(starts, held)
    odd = (not solved.problem.model.is_convex) & (np.abs(found - wald) > 0.3 * np.add(wald, 1))
    if (doubts := np.isinf(found) | odd).any():
        others = other_starts(solved, starts[doubts], held[doubts])
        is_decided = np.all(np.minimum(found, wald)[doubts] > _DECISIVE) and found.max() < np.inf
        if is_decided and not method.is_cheap_to_search(problem.n_rows, len(theta)):
            others = others[:1]  # A strong term is never a parabola, so that is no sign of a rival.
        again, ends = rises(np.concatenate(others), np.tile(held[doubts], (len(others), 1, 1)))
        for i, rise, point in zip(cycle(np.flatnonzero(doubts)), again, ends):
            if rise < found[i]:
                found[i], points[i] = rise, point
    return np.where(np.isinf(found), np.nan, found), points
