"""Events and non-events at each distinct probability: all that an evaluation needs of the rows.

Working from here, tied rows always stay together, and a weight is the same as a repeated row.
"""

from typing import NamedTuple

import numpy as np


class Tally(NamedTuple):
    probability: np.ndarray  # distinct and ascending
    events: np.ndarray  # total weight at each probability
    non_events: np.ndarray

    @property
    def cases(self) -> np.ndarray:
        return self.events + self.non_events

    @property
    def whole(self) -> bool:
        return bool((self.events % 1 == 0).all() and (self.non_events % 1 == 0).all())

    def as_counts(self, weights: np.ndarray) -> np.ndarray:
        """Sums of weights, as integers unless the weights are fractional."""
        return weights.astype(np.int64) if self.whole and weights.max() < 2**53 else weights


def tally(y: np.ndarray, probability: np.ndarray, weights: np.ndarray) -> Tally:
    used = weights > 0
    distinct, group = np.unique(probability[used], return_inverse=True)
    y, weights = y[used], weights[used]
    return Tally(distinct, np.bincount(group, weights * y), np.bincount(group, weights * (1 - y)))
