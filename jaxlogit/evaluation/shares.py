"""The share of events in each of several groups of cases, and its intervals."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import betaincinv, ndtri, stdtrit

from jaxlogit.evaluation.tally import Tally


class Shares(NamedTuple):
    observed: np.ndarray
    size: np.ndarray  # how many plain rows would give a share its variance: for counts, their sum
    n_units: np.ndarray  # Kish's effective number of the group's rows, or of its clusters
    are_counts: bool  # of independent cases

    @property
    def method(self) -> str:
        return "Wilson" if self.are_counts else "Korn-Graubard"

    def limits(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        # With uneven weights or few clusters, Wilson's 95% limits covered as little as 90%.
        return self.wilson(level) if self.are_counts else self.korn_graubard(level)

    def wilson(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        """Unlike share ± z·se, Wilson's interval keeps a width when a group has no events."""
        share, n, z = self.observed, self.size, ndtri((1 + level) / 2)
        centre = (n * share + z**2 / 2) / (n + z**2)
        margin = z * np.sqrt(n * share * (1 - share) + z**2 / 4) / (n + z**2)
        return self._to_the_ends(centre - margin, centre + margin)

    def korn_graubard(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        """Clopper and Pearson's limits, at a size that is cut for being an estimate itself."""
        tail = (1 - level) / 2
        n = self.size * (ndtri(tail) / stdtrit(np.maximum(self.n_units - 1, 1), tail)) ** 2
        events, others = n * self.observed, n * (1 - self.observed)
        lower = betaincinv(events, others + 1, tail)
        return self._to_the_ends(lower, betaincinv(events + 1, others, 1 - tail))

    def _to_the_ends(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.where(self.observed == 0, 0.0, lower), np.where(self.observed == 1, 1.0, upper)


@np.errstate(divide="ignore", invalid="ignore")
def shares_of(tally: Tally, group: np.ndarray) -> Shares:
    """`group` numbers the tally's columns from zero. A group without cases has NaN throughout."""
    n = np.bincount(group, tally.cases)
    observed = np.bincount(group, tally.events) / n
    binomial, share = observed * (1 - observed), observed[group]
    of_events, of_others = tally.squares
    n_rows = n**2 / np.bincount(group, of_events + of_others)
    residuals = np.bincount(group, of_events * (1 - share) ** 2 + of_others * share**2)
    # A group with one outcome shows no variance, and takes Kish's size.
    size = np.where(binomial > 0, n**2 * binomial / residuals, n_rows)
    if tally.by_cluster is None:
        return Shares(observed, size, n_rows, tally.are_counts)
    in_group = csr_array((np.ones(len(group)), (np.arange(len(group)), group)))
    events, others = (each @ in_group for each in tally.by_cluster)
    n_clusters = n**2 / ((events + others) ** 2).sum(axis=0)
    residuals = ((events * (1 - observed) - others * observed) ** 2).sum(axis=0)
    clustered = n**2 * binomial / residuals * (1 - 1 / n_clusters)
    # However few the clusters, a group is worth at least one row of each, and at most its rows.
    return Shares(observed, np.fmin(np.fmax(clustered, n_clusters), size), n_clusters, False)
