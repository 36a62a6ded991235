"""What a formula learns from its rows, when each may stand for several."""

from typing import Any

import numpy as np


class Repeated:
    """NumPy's summaries of `np.repeat(values, counts)`, for counts of any size."""

    def __init__(self, values: Any, counts: np.ndarray | None = None) -> None:
        values = np.asarray(values, np.float64)
        present = ~np.isnan(values)
        self.values = values[present]
        self.counts = np.ones(len(self.values)) if counts is None else counts[present]
        # Fractions of a row would leave no room for a quantile, or for a variance's n − 1.
        self.counts = self.counts / min(1, self.counts.mean())

    def count(self) -> float:
        return self.counts.sum()

    def sum(self) -> float:
        return self.counts @ self.values

    def mean(self) -> float:
        return self.sum() / self.count()

    def var(self, ddof: float = 0) -> float:
        return self.counts @ (self.values - self.mean()) ** 2 / (self.count() - ddof)

    def std(self, ddof: float = 0) -> float:
        return np.sqrt(self.var(ddof))

    def quantile(self, q: Any = 0.5) -> Any:
        if np.all(self.counts == 1):  # sorting is several times as fast as finding the order
            values, counts = np.sort(self.values), self.counts
        else:
            order = np.argsort(self.values)
            values, counts = self.values[order], self.counts[order]
        starts, place = np.cumsum(counts)[:-1], np.asarray(q) * (self.count() - 1)
        below, above = (values[starts.searchsorted(np.floor(place) + k, "right")] for k in (0, 1))
        return below + (above - below) * (place % 1)

    def percentile(self, q: Any) -> Any:
        return self.quantile(np.divide(q, 100))

    def median(self) -> float:
        return self.quantile()


def scale(
    x: Any,
    center: Any = True,
    scale: Any = True,
    ddof: float = 1,
    *,
    _state: Any,
    _counts: Any = None,
) -> np.ndarray:
    """As in R, `center` and `scale` are each true, false or the number to use."""
    x = np.asarray(x, np.float64)
    if not _state:
        rows = Repeated(np.zeros(len(x)), _counts)
        center = rows.counts @ x / rows.count() if center is True else np.array(center, float)
        if scale is True:
            scale = np.sqrt(rows.counts @ (x - center) ** 2 / (rows.count() - ddof))
        _state.update(center=center, scale=None if scale is False else np.array(scale, float))
    x = x if _state["center"] is None else x - _state["center"]
    return x if _state["scale"] is None else x / _state["scale"]


def standardize(x: Any, center: Any = True, rescale: Any = True, ddof: int = 0, **more: Any) -> Any:
    return scale(x, center, rescale, ddof, **more)
