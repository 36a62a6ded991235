"""Bootstrap intervals from resampled values, some of which may be infinite or missing.

See Davison and Hinkley (1997), Bootstrap Methods and their Application, chapter 5.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import bdtr, ndtr, ndtri

from jaxlogit.errors import warn
from jaxlogit.inference.wald import critical_value
from jaxlogit.names import listing

METHODS = ("percentile", "basic", "bca")
NAMES = {"percentile": "percentile", "basic": "basic", "bca": "BCa"}
# With a bias of this many deviations, a 95% BCa limit is about the most extreme of 2000 resamples.
LARGEST_BIAS = 0.75
AMPLE_TAIL = 10  # resamples beyond a percentile limit. With fewer, all limits are plainly rough


class Interval(NamedTuple):
    limits: np.ndarray  # values × (lower, upper)
    errors: np.ndarray  # the Monte Carlo standard error of each limit


def interval(
    draws: np.ndarray,
    estimates: np.ndarray,
    level: float,
    method: str,
    accelerations: np.ndarray,
    is_bayesian: bool = False,
) -> Interval:
    """`draws` is resamples × values. Infinite draws count in the tails, and NaN is left out."""
    limits, errors = np.full((2, len(estimates), 2), np.nan)
    tails = np.array([1 - level, 1 + level]) / 2
    n_out_of_reach = 0
    for j, column in enumerate(np.sort(draws.T)):
        values = column[~np.isnan(column)]
        if not len(values):
            continue
        shares, variances = tails, tails * (1 - tails)
        if method == "bca":
            shares, variances = _bca(values, estimates[j], tails, accelerations[j], is_bayesian)
        limits[j] = quantiles(values, shares)
        # The share of draws below a limit is binomial: one standard error of it, either way.
        noise = np.sqrt(variances / len(values))
        above, below = quantiles(values, shares + noise), quantiles(values, shares - noise)
        errors[j] = np.subtract(above, below, out=np.zeros(2), where=above != below) / 2
        is_beyond = np.minimum(shares, 1 - shares) * len(values) < 1
        errors[j, is_beyond] = np.inf
        if tails[0] * len(values) >= AMPLE_TAIL:
            # An extreme that resamples repeat is an edge, which no limit could pass.
            is_open = np.where(shares < 0.5, values[0] < values[1], values[-2] < values[-1])
            n_out_of_reach += np.sum(is_beyond & is_open & np.isfinite(limits[j]))
    if n_out_of_reach:
        warn(
            f"{n_out_of_reach:,} of the BCa limits lie beyond every resample, and stop at the most "
            "extreme one, so their intervals are too short. Draw more resamples or, for a fit with "
            "many terms, use its own intervals. monte_carlo_error() is infinite for those limits."
        )
    if method == "basic":
        return Interval(2 * estimates[:, None] - limits[:, ::-1], errors[:, ::-1])
    return Interval(limits, errors)


def is_too_biased(draws: np.ndarray, estimates: np.ndarray) -> bool:
    """Whether some value's resamples clearly fall too much to one side of it for BCa to correct."""
    for column, estimate in zip(draws.T, estimates, strict=True):
        if n := len(values := column[~np.isnan(column)]):
            below = _share_below(values, estimate)
            if bdtr(int(n * min(below, 1 - below)), n, ndtr(-LARGEST_BIAS)) < 1e-3:
                return True
    return False


def expanded(
    found: Interval, estimates: np.ndarray, inflation: np.ndarray, df: np.ndarray, level: float
) -> Interval:
    """For draws whose spread is too small by `inflation`, and has only `df` degrees of freedom."""
    factor = (inflation * critical_value(df, level) / ndtri((1 + level) / 2))[:, None]
    centre = estimates[:, None]
    return Interval(centre + factor * (found.limits - centre), factor * found.errors)


def quantiles(ordered: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """As `np.quantile`, which would turn infinite values into NaN."""
    position = np.clip(shares, 0, 1) * (len(ordered) - 1)
    low, high = ordered[np.floor(position).astype(int)], ordered[np.ceil(position).astype(int)]
    with np.errstate(invalid="ignore"):
        between = low + (position % 1) * (high - low)
    outward = np.where(np.isinf(low) & (np.isfinite(high) | (shares < 0.5)), low, high)
    return np.where(np.isfinite(low) & np.isfinite(high), between, outward)


def _share_below(values: np.ndarray, estimate: float) -> float:
    # With discrete data many resamples repeat the estimate, but only to the solver's accuracy.
    distances = np.abs(values - estimate)
    typical = np.median(distances[np.isfinite(distances)]) if np.isfinite(distances).any() else 0
    tied = distances <= 1e-5 * typical + 1e-12 * abs(estimate)
    return float(np.mean((values < estimate) & ~tied) + np.mean(tied) / 2)


def _bca(
    values: np.ndarray, estimate: float, tails: np.ndarray, acceleration: float, is_bayesian: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The adjusted tail shares, and their variances for one draw."""
    below = np.clip(_share_below(values, estimate), 0.5 / len(values), 1 - 0.5 / len(values))
    bias = ndtri(below)
    shifted = bias + ndtri(tails)
    if is_bayesian:
        # Dirichlet weights are twice as skewed as counts, which does the acceleration's work. By
        # the Cornish-Fisher expansion, BCa's limits are then reached by a shift alone.
        shifted, acceleration = shifted - acceleration, 0
    stretch = 1 / np.maximum(1 - acceleration * shifted, 1e-3)
    adjusted = bias + shifted * stretch
    shares = ndtr(adjusted)
    # The bias correction is estimated from the same draws, so its noise moves the limits too.
    gain = (1 + stretch**2) * np.exp((bias**2 - adjusted**2) / 2)
    together = np.minimum(shares, below) - shares * below
    variances = shares * (1 - shares) + gain**2 * below * (1 - below) - 2 * gain * together
    return shares, np.maximum(variances, 0)


def notes(found: Interval, labels: Sequence[str]) -> list[str]:
    """For a summary: the values that have a limit for which the resamples are too few."""
    is_beyond = np.any(np.isinf(found.errors) & np.isfinite(found.limits), axis=1)
    if not is_beyond.any():
        return []
    names = listing(np.array(labels)[is_beyond].tolist(), str)
    return [f"A limit is at or beyond the most extreme resamples, so draw more: {names}"]


def named(table: pd.DataFrame, method: str) -> pd.DataFrame:
    return table.rename_axis(columns=f"{NAMES[method]} bootstrap")


def limits_table(limits: np.ndarray, index: pd.Index) -> pd.DataFrame:
    return pd.DataFrame(limits, index, pd.Index(["lower", "upper"]))
