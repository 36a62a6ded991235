"""Events and non-events at each distinct probability: all that an evaluation needs of the rows.

Working from here, tied rows always stay together, and a count is the same as a repeated row.
Sampling weights give the same estimates as counts, but variances rest on their squares.
"""

from typing import NamedTuple

import numpy as np


class Tally(NamedTuple):
    probability: np.ndarray  # distinct and ascending
    events: np.ndarray  # total weight at each probability
    non_events: np.ndarray
    sampled_squares: tuple[np.ndarray, np.ndarray] | None = None  # None if the weights are counts

    @property
    def is_sampled(self) -> bool:
        return self.sampled_squares is not None

    @property
    def squares(self) -> tuple[np.ndarray, np.ndarray]:
        """The sums of the observations' squared weights, for events and for non-events."""
        return self.sampled_squares or (self.events, self.non_events)

    @property
    def sizes(self) -> tuple[float, float]:
        """The number of events and of non-events: with sampling weights, Kish's effective one."""
        m, n = self.events.sum(), self.non_events.sum()
        return m * (m / self.squares[0].sum()), n * (n / self.squares[1].sum())

    @property
    def df(self) -> float:
        """Of an error: infinite for counts, which keep R's normal limits."""
        return max(min(self.sizes) - 1, 1) if self.is_sampled else np.inf

    def squared_residuals(self, expected: np.ndarray) -> np.ndarray:
        """At each probability, the sum of (weight · (y − expected))²."""
        of_events, of_others = self.squares
        return of_events * (1 - expected) ** 2 + of_others * expected**2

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
