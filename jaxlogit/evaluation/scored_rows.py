"""Outcomes, predicted probabilities and weights from any classifier, as checked arrays."""

import zlib
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from jaxlogit.data import frames
from jaxlogit.data.crossed import cluster_ways, listed_ways
from jaxlogit.data.levels import LabelCounter, Levels
from jaxlogit.data.matrices import as_array
from jaxlogit.data.outcome import outcome_levels
from jaxlogit.data.per_row import as_series
from jaxlogit.errors import DataError
from jaxlogit.names import listing


class Predictions(NamedTuple):
    y: np.ndarray  # 1 for the event, else 0
    probability: np.ndarray
    weights: np.ndarray
    labels: tuple[Any, ...]  # (non-event, event)
    n_dropped: int  # for want of a prediction
    clusters: np.ndarray | None  # numbered in order of appearance
    checksum: int | None  # of the rows' labels or, if some were dropped, of their positions


def read_predictions(
    y: Any, probability: Any, event: Any, weights: Any, role: str, cluster: Any
) -> Predictions:
    """`role` is the keyword that gave the weights."""
    n_rows = _length(y, "y")
    if n_rows == 0:
        raise DataError("y has no rows, so there is nothing to evaluate.")
    pandas = (pd.Series, pd.DataFrame)
    index = next((v.index for v in (y, probability, weights) if isinstance(v, pandas)), None)

    outcome = as_series(y, None, n_rows, "y", index)
    _length(probability, "probability")
    columns = {
        name: as_series(column, None, n_rows, "probability", index)
        for name, column in _columns(probability).items()
    }
    kept = ~np.logical_or.reduce([frames.is_missing(column) for column in columns.values()])
    if not kept.any():
        raise DataError("Every probability is missing, so there is nothing to evaluate.")

    def numbers(column: pd.Series, role: str) -> np.ndarray:
        return frames.as_numbers(column.loc[kept], role).astype(np.float64)

    levels = _two_levels(outcome.loc[kept], event)
    y = levels.codes(outcome.loc[kept]).astype(np.float64)
    values = [_probabilities(numbers(column, "probability")) for column in columns.values()]
    if len(values) == 2 and np.abs(np.add(*values) - 1).max() > 1e-5:
        raise DataError(
            "probability has two columns that do not sum to 1. Pass the event's column alone."
        )
    chosen = values[_event_column(list(columns), levels)]

    weights = np.ones(n_rows) if weights is None else weights
    weights = numbers(as_series(weights, None, n_rows, role, index), role)
    if (weights < 0).any():
        raise DataError(f"{role} cannot be negative, but the least is {weights.min():g}.")
    for code, label in enumerate(levels.labels):
        if not weights[y == code].any():
            raise DataError(f"y has one class only: every row with {label!r} has zero weight.")
    clusters = None if cluster is None else _clusters(cluster, index, kept)
    if not kept.all():
        index = (pd.RangeIndex(n_rows) if index is None else index)[kept]
    checksum = None if index is None else _checksum(index)
    return Predictions(y, chosen, weights, levels.labels, n_rows - len(y), clusters, checksum)


def _checksum(index: Any) -> int:
    """The labels themselves often identify people, and would end up in a pickle."""
    hashes = cast(Any, pd).util.hash_pandas_object(index)
    return zlib.crc32(hashes.to_numpy().data)


def _clusters(cluster: Any, index: pd.Index | None, kept: np.ndarray) -> np.ndarray:
    ways = listed_ways(cluster, None) or [cluster]
    ways = [as_series(way, None, len(kept), "cluster", index) for way in ways]
    first, *others = cluster_ways(ways, None, kept)
    if others:
        raise DataError(
            "An evaluation allows for one kind of cluster, and these cross each other. "
            "Give one at a time, and report the wider intervals, which may still be too narrow."
        )
    return pd.factorize(first)[0]


def _length(values: Any, role: str) -> int:
    if not isinstance(values, (str, dict, set)):
        try:
            return len(values)
        except TypeError:
            pass
    raise DataError(f"{role} must have one value for each row, but it is {values!r}.")


def _two_levels(outcome: pd.Series, event: Any) -> Levels:
    counter = LabelCounter("y")
    counter.add(outcome)
    labels = counter.levels().labels
    if len(labels) > 2:
        swapped = all(isinstance(label, (int, float)) and 0 <= label <= 1 for label in labels)
        hint = (
            "The outcomes come first, as in evaluate(y, probability)."
            if swapped
            else "Evaluate one class against the rest, by passing y == label. For counts out of "
            "trials, give each row twice, with y = 1 and y = 0, and its events and non-events as "
            "freq_weights."
        )
        raise DataError(f"y must have two different values, not {listing(labels)}. {hint}")
    return outcome_levels(counter, multiclass=False, event=event, reference=None)


def _columns(probability: Any) -> dict[Any, Any]:
    """One or two columns by name. Those of an array are "column 0" and "column 1"."""
    if frames.is_frame(probability):
        frame = frames.as_pandas(probability)
        # Only pandas has an index of its own, which must then match that of y.
        keep_index = isinstance(probability, pd.DataFrame)
        columns = {name: c if keep_index else c.to_numpy() for name, c in frame.items()}
    else:
        array = as_array(probability, "probability")
        if array.ndim != 2:
            return {"column 0": probability}
        columns = {f"column {j}": column for j, column in enumerate(array.T)}
    if len(columns) not in (1, 2):
        raise DataError(
            f"probability has {len(columns)} columns. Pass the event's probability alone, "
            "with one value for each row."
        )
    return columns


def _probabilities(values: np.ndarray) -> np.ndarray:
    low, high = values.min(), values.max()
    if low < 0 or high > 1:
        raise DataError(
            f"probability must lie between 0 and 1, but runs from {low} to {high}. "
            "Put logits through scipy.special.expit, and divide percentages by 100."
        )
    return values


def _event_column(names: list[str], levels: Levels) -> int:
    if len(names) == 1:
        return 0
    other, event = levels.labels
    if set(names) == {str(other), str(event)}:
        return names.index(str(event))
    # scikit-learn sorts the labels, while [1 − p, p] puts the event last. They must agree.
    unnamed = names in (["column 0", "column 1"], ["0", "1"])
    if unnamed and isinstance(other, str) == isinstance(event, str) and other < event:
        return 1
    raise DataError(
        f"probability has two columns, and either could belong to the event {event!r}. Pass that "
        f"column alone. In scikit-learn its position is list(model.classes_).index({event!r})."
    )
