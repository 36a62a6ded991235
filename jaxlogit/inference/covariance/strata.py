"""The variance of a sum over sampled units, by linearisation, as in R's survey package."""

import numpy as np

from jaxlogit.data.blocks import Strata
from jaxlogit.data.chunks import sum_by


def deviations(
    values: np.ndarray, copies: np.ndarray, stratum: np.ndarray, strata: Strata
) -> np.ndarray:
    """Rows R, with RᵀR the covariance of the sum of `values` (units × values).

    A stratum's units that are not among these have the value zero.
    """
    sizes, count = strata.sizes, len(strata.sizes)
    means = sum_by(stratum, values * copies[:, None], count) / np.maximum(sizes, 1)[:, None]
    factors = (1 - strata.fractions) * sizes / np.where(sizes > 1, sizes - 1, 1)
    others = np.maximum(sizes - np.bincount(stratum, copies, count), 0)
    scales = np.sqrt(np.concatenate([factors[stratum] * copies, factors * others]))
    return np.vstack([values - means[stratum], means]) * scales[:, None]


def of_clusters(cluster: np.ndarray, stratum: np.ndarray) -> np.ndarray:
    """From the stratum of each row to that of each cluster."""
    found = np.zeros(cluster.max() + 1, int)
    found[cluster] = stratum
    return found


class Meat:
    """The sum of the scores' outer products: as they come or, with strata, about their means."""

    def __init__(self, strata: Strata | None) -> None:
        self.strata, self.total, self.parts = strata, 0.0, []

    def add(self, scores: np.ndarray, copies: np.ndarray, stratum: np.ndarray | None) -> None:
        if self.strata is None:
            self.total = self.total + (scores.T * copies) @ scores
        else:
            self.parts.append((scores, copies, stratum))

    def matrix(self) -> np.ndarray:
        if self.strata is None:
            return np.asarray(self.total)
        scores, copies, stratum = map(np.concatenate, zip(*self.parts, strict=True))
        rows = deviations(scores, copies, stratum, self.strata)
        return rows.T @ rows

    def counts(self) -> tuple[float, int]:
        """The units that have any weight, and the strata that hold them."""
        used = [stratum[copies > 0] for _, copies, stratum in self.parts]
        return sum(part[1].sum() for part in self.parts), len(np.unique(np.concatenate(used)))
