"""CR2 and CR3: each cluster's score, enlarged by as much as the fit was drawn towards it.

In coordinates where the whole information is the identity, a cluster with information M and score u
adds (I − M)^(−power)·u to the sandwich. Bell and McCaffrey (2002) take ½, and the jackknife 1.
A survey's linearisation takes 0, and needs M only to find what single clusters determine.
Leverages sum to the number of coefficients, so few are large. Only those need a decomposition, and
the others a few terms of the binomial series.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.data.blocks import Strata
from jaxlogit.data.chunks import sum_by
from jaxlogit.inference.covariance.strata import Meat
from jaxlogit.inference.covariance.units import Units
from jaxlogit.runtime.memory import require_memory

POWERS = {"CR2": 0.5, "CR3": 1.0, "survey": 0.0}
EXACT_UP_TO = 1000  # clusters. Of more, the degrees of freedom come from a sample of this size
WHOLE = 1 - 1e-7  # a leverage, past which a cluster determines that direction alone
_LARGE = 0.02  # a leverage
_ACCURACY = 1e-10


class Spectra(NamedTuple):
    """The information of some clusters, each as its eigenvectors times their values' roots."""

    axes: np.ndarray  # clusters × rank × coordinates
    copies: np.ndarray  # how many clusters each stands for
    weights: np.ndarray | float = 1.0  # by which each one's variance exceeds its information

    @classmethod
    def of(cls, factors: np.ndarray, copies: np.ndarray, weights: Any = 1.0) -> "Spectra":
        return cls(np.linalg.eigh(factors @ factors.mT)[1].mT @ factors, copies, weights)

    @property
    def values(self) -> np.ndarray:
        return np.vecdot(self.axes, self.axes)

    @property
    def is_whole(self) -> np.ndarray:
        """Which directions their cluster determines alone, and so leaves no residual in."""
        return self.values > WHOLE

    def gains(self, power: float) -> np.ndarray:
        """The eigenvalues of (I − M)^(−power), as a pseudo-inverse."""
        whole = self.is_whole
        return ~whole * np.where(whole, 1, 1 - self.values) ** -power

    def adjust(self, scores: np.ndarray, power: float) -> np.ndarray:
        excess = (self.gains(power) - 1) / np.maximum(self.values, 1e-14)
        return scores + np.einsum(
            "grk,gr->gk", self.axes, excess * np.vecdot(self.axes, scores[:, None])
        )


class Adjusted(NamedTuple):
    meat: Meat
    plain_meat: Meat  # of the scores as they were
    spectra: Spectra  # of every cluster with a large leverage, and of a sample of the others
    variance: np.ndarray  # of the summed scores: each information, times its weight


def adjust_clusters(
    units: Iterable[Units], n_clusters: int, k: int, power: float, strata: Strata | None
) -> Adjusted:
    """A few passes, since a cluster's rows may lie in any chunk. Most keep k numbers, not k²."""
    scores, leverage = np.zeros((n_clusters, k)), np.zeros(n_clusters)
    stratum, weights = np.zeros(n_clusters, int), np.zeros(n_clusters)
    for chunk in units:
        assert chunk.cluster is not None
        scores += sum_by(chunk.cluster, (chunk.scores * chunk.copies).T, n_clusters)
        own = chunk.leverage * chunk.copies
        leverage += np.bincount(chunk.cluster, own, n_clusters)
        weights += np.bincount(chunk.cluster, own * chunk.weights, n_clusters)
        if chunk.stratum is not None:
            stratum[chunk.cluster] = chunk.stratum
    meat, plain, has_weight = Meat(strata), Meat(strata), (leverage > 0) | scores.any(axis=1)
    weights, variance = (
        np.divide(weights, leverage, out=np.ones(n_clusters), where=leverage > 0),
        np.eye(k),
    )
    if np.any(weights != 1):
        variance = np.asarray(sum(chunk.information(weights[chunk.cluster]) for chunk in units))
    chosen, threshold = _sample(_priorities(leverage, weights, 1, 0))
    copies = _stands_for(leverage[chosen], weights[chosen], 1, threshold)
    spectra = Spectra.of(_cluster_factors(units, chosen, n_clusters, k), copies, weights[chosen])

    def times(vectors: np.ndarray) -> np.ndarray:
        sums, by_column = np.zeros_like(vectors), vectors.T.copy()
        for chunk in units:
            assert chunk.cluster is not None
            products = _times(chunk.factors, by_column.take(chunk.cluster, axis=1))
            sums += sum_by(chunk.cluster, (products * chunk.copies).T, n_clusters)
        return sums

    leverage[chosen] = 0
    adjusted = _series(times, scores, leverage.max(), power)
    adjusted[chosen] = spectra.adjust(scores[chosen], power)
    meat.add(adjusted, has_weight, stratum)
    plain.add(scores, has_weight, stratum)
    return Adjusted(meat, plain, spectra, variance)


def adjust_units(units: Iterable[Units], power: float, strata: Strata | None) -> Adjusted:
    """Each copy of each unit as a cluster of its own, in one pass."""
    meat, plain, start, threshold = Meat(strata), Meat(strata), 0, 0.0
    kept: list[np.ndarray] = []
    variance = np.zeros(())
    for chunk in units:
        (scores, factors, copies, _, stratum, weights), leverage = chunk, chunk.leverage
        weights, variance = (
            np.broadcast_to(weights, len(copies)),
            variance + chunk.information(weights),
        )
        large, by_unit = leverage > _LARGE, np.moveaxis(factors, -1, 0)
        largest = leverage[~large].max(initial=0)
        if len(factors) == 1:  # the score lies along the only eigenvector
            adjusted = scores * np.where(large, 1, 1 - leverage) ** -power
        else:
            adjusted = _series(lambda v, F=factors: _times(F, v), scores, largest, power)
        exact = Spectra.of(by_unit[large], copies[large])
        adjusted[:, large] = exact.adjust(scores.T[large], power).T
        meat.add(adjusted.T, copies, stratum)
        plain.add(scores.T, copies, stratum)

        priorities = _priorities(leverage, weights, copies, start)
        parts = (priorities, leverage, weights, copies, by_unit)
        new = [part[priorities > threshold] for part in parts]
        kept = [np.concatenate(pair) for pair in zip(kept, new, strict=True)] if kept else new
        chosen, passed = _sample(kept[0])
        kept, threshold = [part[chosen] for part in kept], max(threshold, passed)
        start += len(copies)
    _, leverage, weights, copies, by_unit = kept
    spectra = Spectra.of(by_unit, _stands_for(leverage, weights, copies, threshold), weights)
    return Adjusted(meat, plain, spectra, variance)


def _times(factors: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.einsum("rkn,rn->kn", factors, np.einsum("rkn,kn->rn", factors, vectors))


def _series(times: Callable, scores: np.ndarray, largest: float, power: float) -> np.ndarray:
    """(I − M)^(−power)·u, wherever no eigenvalue of M is above `largest`."""
    total, term, order = scores.copy(), scores, 1
    while power and largest**order > _ACCURACY:
        term = times(term) * ((power + order - 1) / order)
        total, order = total + term, order + 1
    return total


def _priorities(
    leverage: np.ndarray, weights: np.ndarray, copies: np.ndarray | int, start: int
) -> np.ndarray:
    """Priority sampling (Duffield, Lund and Thorup, 2007), by the most that each can add to 1/df.

    The golden ratio's multiples serve as uniform numbers, which no chunking changes.
    """
    uniform = (np.arange(len(leverage)) + start + 1) * 0.6180339887498949 % 1
    return np.where(
        (leverage > _LARGE) & (copies > 0), np.inf, copies * (weights * leverage) ** 2 / uniform
    )


def _sample(priorities: np.ndarray) -> tuple[np.ndarray, float]:
    """The chosen positions, and the highest priority that was passed over."""
    place = np.isfinite(priorities).sum() - EXACT_UP_TO - 1
    threshold = float(np.partition(priorities, place)[place]) if place >= 0 else 0.0
    return np.flatnonzero(priorities > threshold), threshold


def _stands_for(
    leverage: np.ndarray, weights: np.ndarray, copies: np.ndarray | int, threshold: float
) -> np.ndarray:
    return np.maximum(copies, (leverage <= _LARGE) * threshold / (weights * leverage) ** 2)


def _cluster_factors(
    units: Iterable[Units], chosen: np.ndarray, n_clusters: int, k: int
) -> np.ndarray:
    place, held = np.full(n_clusters, -1), [np.zeros((0, k))] * len(chosen)
    place[chosen] = np.arange(len(chosen))
    for chunk in units:
        places = place[chunk.cluster]
        rows = np.flatnonzero(places >= 0)
        rows = rows[np.argsort(places[rows], kind="stable")]
        factors = np.moveaxis(chunk.factors[..., rows] * np.sqrt(chunk.copies[rows]), -1, 0)
        present, starts = np.unique(places[rows], return_index=True)
        for g, part in zip(present, np.split(factors, starts)[1:], strict=True):
            stacked = np.concatenate([held[g], part.reshape(-1, k)])
            held[g] = np.linalg.qr(stacked, "r") if len(stacked) > k else stacked
    rank = max(map(len, held))
    require_memory(32.0 * len(held) * rank * k, "the clusters' leverages", "Use cov='HC0'.")
    padded = np.zeros((len(held), rank, k))
    for room, factors in zip(padded, held, strict=True):
        room[: len(factors)] = factors
    return padded
