"""The variance of a sum over sampled units, by linearisation, as in R's survey package."""

import numpy as np

from jaxlogit.data.blocks import Block, Strata
from jaxlogit.data.chunks import sum_by, trials_of
from jaxlogit.inference.covariance.units import copies_of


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


def of_whole_rows(strata: Strata, block: Block, is_sampled: bool) -> Strata | None:
    """From strata that count trials to strata that count rows, if the design allows that.

    An fpc says that trials were drawn, and a stratum's only row has no variance.
    """
    assert block.stratum is not None
    copies, count = copies_of(block, is_sampled), len(strata.sizes)
    rows, trials = (np.bincount(block.stratum, copies * n, count) for n in (1, trials_of(block)))
    # Rows that were not fitted are taken to have as many trials as the others.
    sizes = np.round(strata.sizes * np.divide(rows, trials, out=np.ones(count), where=trials > 0))
    if strata.fractions.any() or np.any(sizes[rows > 0] < 2):
        return None
    return strata._replace(sizes=sizes)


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
