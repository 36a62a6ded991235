"""Events and non-events at each distinct probability: all that an evaluation needs of the rows.

Working from here, tied rows always stay together, and a count is the same as a repeated row.
Sampling weights give the same estimates as counts, but variances rest on their squares. With
clusters, they rest on each cluster's sum.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from jaxlogit.errors import DataError


class Tally(NamedTuple):
    probability: np.ndarray  # distinct and ascending
    events: np.ndarray  # total weight at each probability
    non_events: np.ndarray
    sampled_squares: tuple[np.ndarray, np.ndarray] | None = None  # None if the weights are counts
    by_cluster: tuple[Any, Any] | None = None  # `events` and `non_events`, clusters × probabilities

    @property
    def n_clusters(self) -> int | None:
        return None if self.by_cluster is None else self.by_cluster[0].shape[0]

    @property
    def is_sampled(self) -> bool:
        return self.sampled_squares is not None

    @property
    def squares(self) -> tuple[np.ndarray, np.ndarray]:
        """The sums of the observations' squared weights, for events and for non-events."""
        return self.sampled_squares or (self.events, self.non_events)

    @property
    def are_counts(self) -> bool:
        """Whether these are plain counts of independent observations."""
        return not self.is_sampled and self.by_cluster is None

    @property
    def sizes(self) -> tuple[float, float]:
        """The number of events and of non-events, or Kish's effective number of the rows or the
        clusters that hold them."""
        squares = self.squares
        if self.by_cluster is not None:
            squares = [each.sum(axis=1) ** 2 for each in self.by_cluster]
        m, n = self.events.sum(), self.non_events.sum()
        return m * (m / squares[0].sum()), n * (n / squares[1].sum())

    @property
    def df(self) -> float:
        """Of an error: infinite for counts, which keep R's normal limits."""
        return np.inf if self.are_counts else max(min(self.sizes) - 1, 1)

    def meat(self, of_events: np.ndarray, of_others: np.ndarray) -> np.ndarray:
        """The sum of the outer products of the scores of independent rows or clusters.

        A column of each argument is the score of one case of that outcome, at one probability.
        """
        if self.by_cluster is None:
            first, second = self.squares
            return (of_events * first) @ of_events.T + (of_others * second) @ of_others.T
        scores = self.by_cluster[0] @ of_events.T + self.by_cluster[1] @ of_others.T
        return scores.T @ scores

    def residual_meat(self, X: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """For the scores X · (y − expected), with R's factor of G/(G − 1) for G clusters."""
        factor = 1 if self.n_clusters is None else self.n_clusters / (self.n_clusters - 1)
        return factor * self.meat(X * (1 - expected), -X * expected)

    @property
    def cases(self) -> np.ndarray:
        return self.events + self.non_events

    @property
    def whole(self) -> bool:
        """Whether the weights are whole counts."""
        if self.is_sampled:
            return False
        return bool((self.events % 1 == 0).all() and (self.non_events % 1 == 0).all())

    def as_counts(self, weights: np.ndarray) -> np.ndarray:
        """Sums of weights, as integers unless the weights are fractional."""
        return weights.astype(np.int64) if self.whole and weights.max() < 2**53 else weights


def tally(y: np.ndarray, probability: np.ndarray, weights: np.ndarray, is_sampled: bool) -> Tally:
    if weights.min() == weights.max():
        # Floats that are not negative sort as their bits do. y rides along: argsort is far slower.
        keys = np.sort(np.ascontiguousarray(probability).view(np.uint64) << 1 | (y == 1))
        probability, y = (keys >> 1).view(np.float64), keys & 1
    else:
        used = np.flatnonzero(weights > 0)
        order = used[np.argsort(probability[used])]
        probability, y, weights = probability[order], y[order], weights[order]
    events = weights * y
    sums, is_new = [events, weights - events], probability[1:] != probability[:-1]
    if is_sampled:
        sums += [each**2 for each in sums]
    if not is_new.all():
        starts = np.flatnonzero(np.append(True, is_new))
        probability, sums = probability[starts], [np.add.reduceat(each, starts) for each in sums]
    return Tally(probability, sums[0], sums[1], (sums[2], sums[3]) if is_sampled else None)


def with_clusters(
    counts: Tally, y: np.ndarray, probability: np.ndarray, weights: np.ndarray, clusters: np.ndarray
) -> Tally:
    """`counts` is the tally of these same rows."""
    used = weights > 0
    labels, rows = np.unique(clusters[used], return_inverse=True)
    if len(labels) < 2:
        raise DataError("cluster puts every row that counts in one cluster. It needs two or more.")
    places = rows, np.searchsorted(counts.probability, probability[used])
    shape = len(labels), len(counts.probability)
    events, others = (csr_array(((weights * own)[used], places), shape) for own in (y, 1 - y))
    return counts._replace(by_cluster=(events, others))
