"""What a bootstrap's limits need beside its resamples: the units' skewness, and their fewness.

Resamples vary as much as the plain sandwich says, and treat that as known. With few clusters,
uneven weights or small strata it is too small, and uncertain. So BCa's limits move out from the
estimate, by the ratio of the corrected t interval to the plain normal one.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxlogit.data.chunks import chunks, sum_by
from jaxlogit.fitting.solved import Solved
from jaxlogit.inference.covariance import sandwich
from jaxlogit.inference.covariance.units import copies_of
from jaxlogit.inference.resamples.schemes import Population


class Moments(NamedTuple):
    """Of the units' influence on each value, about the mean of their stratum."""

    acceleration: np.ndarray  # a sixth of its skewness
    rescaling: np.ndarray  # of its spread, by n/(n − 1) in each stratum. Rao and Wu (1988)


def moments(influence: np.ndarray, group: Population) -> Moments:
    """From the influence of each row's weight, as rows × values."""
    effects, counts = influence * group.copy_weights[:, None], group.counts
    if group.unit is not None:
        effects = sum_by(group.unit, effects, len(counts))
    if group.strata is None:
        sizes, effects = counts.sum(), effects - counts @ effects / counts.sum()
    else:
        sizes = np.bincount(group.strata, counts)
        sums = sum_by(group.strata, counts[:, None] * effects, len(sizes))
        sizes = sizes[group.strata]
        effects = effects - sums[group.strata] / np.where(sizes > 0, sizes, 1)[:, None]
    squares = effects * effects
    variance = counts @ squares
    variance = np.where(variance > 0, variance, np.inf)
    unbiased = counts * sizes / np.maximum(sizes - 1, 1) @ squares
    return Moments(counts @ (squares * effects) / variance**1.5 / 6, np.sqrt(unbiased / variance))


def sandwiches(solved: Solved, group: Population, is_sampled: bool) -> sandwich.Corrected:
    """With the resampled units as the clusters. `solved` is on the rows of `group`."""
    rows, is_clustered = group.rows._replace(cluster=group.unit), group.unit is not None
    copies = copies_of(rows, is_sampled) if is_clustered else group.counts
    parts = list(chunks([rows], n_predictors=solved.problem.model.family.n_predictors**2))
    ends = np.cumsum([len(part.y) for part in parts])
    observations = list(zip(parts, np.split(copies, ends[:-1]), strict=True))
    n_clusters = len(group.counts) if is_clustered else None
    return sandwich.corrected(solved, observations, n_clusters, "CR2", group.survey)


def inflation(
    found: sandwich.Corrected,
    slopes: np.ndarray,
    rescaling: np.ndarray,
    group: Population,
    is_bayesian: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """By what factor the resamples' spread falls short for each value, and its df."""
    corrected, plain = (
        np.linalg.norm(slopes @ root.T, axis=1) for root in (found.root, found.plain_root)
    )
    ratio = np.divide(corrected, plain, out=np.ones(len(plain)), where=plain > 0)
    df = found.satterthwaite.df(slopes)
    if group.survey is not None:  # its resamples are rescaled, and its df count the strata
        return np.where(np.isnan(df), np.nan, np.maximum(ratio, 1)), df
    n, n_strata = group.counts.sum(), 1 if group.strata is None else group.strata.max() + 1
    if n_strata > 1:
        df = np.maximum(df * (n - n_strata) / (n - 1), 1)
    # With a term for each stratum, both factors correct the same loss. So they do not multiply.
    ratio = np.maximum(ratio, rescaling)
    if is_bayesian:  # in a stratum of m, Dirichlet weights have m/(m + 1) of the counts' variance
        ratio *= np.sqrt(2 - 1 / np.maximum(rescaling, 1) ** 2)
    return np.where(np.isnan(df), np.nan, ratio), df


def from_jackknife(
    draws: np.ndarray,
    left_out: np.ndarray,
    part: np.ndarray,
    group: Population,
    is_clustered: bool,
    kind: str,
) -> np.ndarray:
    """For a statistic with no derivative: its acceleration and, if it needs them, inflation and df.

    `left_out` has its values without each part of the units. With clusters, the jackknife's
    variance takes the place of CR2's, and the kurtosis of its terms gives the df.
    """
    n, n_parts = len(part), len(left_out)
    strata = np.zeros(n, int) if group.strata is None else group.strata
    sizes, within = np.bincount(strata), np.zeros(n_parts, int)
    if n_parts == n:
        within[part] = strata
    known = np.isfinite(left_out)
    counts, values = sum_by(within, known, len(sizes)), np.where(known, left_out, 0)
    effects = known * (
        (sum_by(within, values, len(sizes)) / np.maximum(counts, 1))[within] - values
    )
    second, third, fourth = (np.sum(effects**power, axis=0) for power in (2, 3, 4))
    acceleration = third / np.maximum(second, 1e-200) ** 1.5 / 6
    if not is_clustered and group.strata is None and kind == "cases":
        return acceleration[None]
    unbiased = np.sum(sizes**2 / (sizes - 1)) / n  # Rao and Wu's n/(n − 1), over the strata
    ratio = np.full(len(second), np.sqrt(2 * unbiased - 1 if kind == "bayesian" else unbiased))
    df = np.full(len(second), float(n - len(sizes)))
    if is_clustered:
        spread = np.ma.filled(np.ma.masked_invalid(draws).std(axis=0), 0)
        jackknife = np.sqrt(second * (unbiased if n_parts == n else 1)) * (1 - 1 / n_parts)
        # The jackknife is no guide to a statistic that moves in jumps, as a median or a maximum.
        few = min(n, 20)  # units, which can be drawn in only so many ways
        is_smooth = [
            len(set(own)) > min(len(own), math.comb(2 * few - 1, few)) / 5 for own in draws.T
        ]
        ratio = np.maximum(ratio, is_smooth * jackknife / np.where(spread > 0, spread, np.inf))
        df = np.where(is_smooth, np.clip(3 * second**2 / np.maximum(fourth, 1e-300) - 2, 1, df), df)
    return np.stack([acceleration, ratio, df])
