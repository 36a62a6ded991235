"""Bootstrap intervals from resampled values, some of which may be infinite or missing.

See Davison and Hinkley (1997), Bootstrap Methods and their Application, chapter 5.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from jaxlogit.data.chunks import sum_by
from jaxlogit.inference.schemes import Population

METHODS = ("percentile", "basic", "bca")


class Interval(NamedTuple):
    limits: np.ndarray  # values × (lower, upper)
    errors: np.ndarray  # the Monte Carlo standard error of each limit


def interval(
    draws: np.ndarray, estimates: np.ndarray, level: float, method: str, accelerations: np.ndarray
) -> Interval:
    """`draws` is resamples × values. Infinite draws count in the tails, and NaN is left out."""
    limits, errors = np.full((2, len(estimates), 2), np.nan)
    tails = np.array([1 - level, 1 + level]) / 2
    for j, column in enumerate(np.sort(draws.T)):
        values = column[~np.isnan(column)]
        if not len(values):
            continue
        shares, variances = tails, tails * (1 - tails)
        if method == "bca":
            shares, variances = _bca(values, estimates[j], tails, accelerations[j])
        limits[j] = quantiles(values, shares)
        # The share of draws below a limit is binomial: one standard error of it, either way.
        noise = np.sqrt(variances / len(values))
        above, below = quantiles(values, shares + noise), quantiles(values, shares - noise)
        errors[j] = np.subtract(above, below, out=np.zeros(2), where=above != below) / 2
        errors[j, np.minimum(shares, 1 - shares) * len(values) < 1] = np.inf
    if method == "basic":
        return Interval(2 * estimates[:, None] - limits[:, ::-1], errors[:, ::-1])
    return Interval(limits, errors)


def quantiles(ordered: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """As `np.quantile`, which would turn infinite values into NaN."""
    position = np.clip(shares, 0, 1) * (len(ordered) - 1)
    low, high = ordered[np.floor(position).astype(int)], ordered[np.ceil(position).astype(int)]
    with np.errstate(invalid="ignore"):
        between = low + (position % 1) * (high - low)
    outward = np.where(np.isinf(low) & (np.isfinite(high) | (shares < 0.5)), low, high)
    return np.where(np.isfinite(low) & np.isfinite(high), between, outward)


def acceleration(influence: np.ndarray, group: Population) -> np.ndarray:
    """A sixth of the skewness of the units' influence, from that of each row's weight."""
    effects = influence * group.copy_weights[:, None]
    if group.unit is not None:
        effects = sum_by(group.unit, effects, len(group.counts))
    strata = np.zeros(len(effects), int) if group.strata is None else group.strata
    sizes = np.bincount(strata, group.counts)
    sums = sum_by(strata, group.counts[:, None] * effects, len(sizes))
    effects = effects - (sums / np.where(sizes > 0, sizes, 1)[:, None])[strata]
    spread = np.sqrt(group.counts @ effects**2)
    return group.counts @ (effects / np.where(spread > 0, spread, 1)) ** 3 / 6


def _bca(
    values: np.ndarray, estimate: float, tails: np.ndarray, acceleration: float
) -> tuple[np.ndarray, np.ndarray]:
    """The adjusted tail shares, and their variances for one draw."""
    # With discrete data many resamples repeat the estimate, but only to the solver's accuracy.
    distances = np.abs(values - estimate)
    typical = np.median(distances[np.isfinite(distances)]) if np.isfinite(distances).any() else 0
    tied = distances <= 1e-5 * typical + 1e-12 * abs(estimate)
    below = np.mean((values < estimate) & ~tied) + np.mean(tied) / 2
    below = np.clip(below, 0.5 / len(values), 1 - 0.5 / len(values))
    bias = ndtri(below)
    shifted = bias + ndtri(tails)
    stretch = 1 / np.maximum(1 - acceleration * shifted, 1e-3)
    adjusted = bias + shifted * stretch
    shares = ndtr(adjusted)
    # The bias correction is estimated from the same draws, so its noise moves the limits too.
    gain = (1 + stretch**2) * np.exp((bias**2 - adjusted**2) / 2)
    together = np.minimum(shares, below) - shares * below
    variances = shares * (1 - shares) + gain**2 * below * (1 - below) - 2 * gain * together
    return shares, np.maximum(variances, 0)
