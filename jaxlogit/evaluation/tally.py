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
    if weights.min() == weights.max():
        # Floats that are not negative sort as their bits do. y rides along: argsort is far slower.
        keys = np.sort(np.ascontiguousarray(probability).view(np.uint64) << 1 | (y == 1))
        probability, y = (keys >> 1).view(np.float64), keys & 1
    else:
        used = np.flatnonzero(weights > 0)
        order = used[np.argsort(probability[used])]
        probability, y, weights = probability[order], y[order], weights[order]
    events = weights * y
    sums, is_new = (events, weights - events), probability[1:] != probability[:-1]
    if is_new.all():
        return Tally(probability, *sums)
    starts = np.flatnonzero(np.append(True, is_new))
    return Tally(probability[starts], *(np.add.reduceat(each, starts) for each in sums))
