"""Several columns of labels: pasted into one, nested in each other, or crossed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.data import frames
from jaxlogit.data.per_row import column_values
from jaxlogit.errors import DataError


def names_columns(value: Any, table: Any) -> bool:
    """Whether `value` lists column names. With a name for each row, it is their labels."""
    is_listed = isinstance(value, list | tuple) and len(value) > 0
    if not (is_listed and frames.is_frame(table) and all(isinstance(v, str) for v in value)):
        return False
    return len(value) != len(frames.as_pandas(table))


def several_columns(value: Any, table: Any) -> list[str]:
    """All those that a list or "a:b" names. For any other value, none."""
    is_pasted = isinstance(value, str) and ":" in value and frames.is_frame(table)
    if not (is_pasted or names_columns(value, table)):
        return []
    known, listed = frames.as_pandas(table).columns, [value] if is_pasted else value
    parts = [[name] if name in known else name.split(":") for name in listed]
    return [name if name in known else name.strip() for names in parts for name in names]


def crossed(value: Any, table: Any, role: str) -> np.ndarray:
    """A code for each combination of the columns' values, and NaN where one is missing."""
    frame = frames.as_pandas(table)
    columns = [
        pd.factorize(column_values(name, frame, len(frame), role, allow_missing=True))[0]
        for name in several_columns(value, table) or [value]
    ]
    return np.where(np.min(columns, axis=0) < 0, np.nan, pasted(columns))


def pasted(columns: Sequence[Any]) -> np.ndarray:
    """Codes from zero, for each combination of some integer codes."""
    codes = np.zeros(len(columns[0]), np.int64)
    for own in columns:
        codes = pd.factorize(codes * (own.max() + 2) + own)[0]
    return codes


def cluster_ways(value: Any, table: Any, kept: Any = slice(None)) -> list[np.ndarray]:
    """The codes of each kind of cluster that a list names, from the fewest clusters to the most.

    One that is nested in another, as classes are in schools, adds nothing and is left out.
    """
    ways: list[np.ndarray] = []
    listed = [crossed(name, table, "cluster")[kept] for name in value]
    if np.isnan(listed).any():
        raise DataError("cluster has missing values. Give every row its cluster.")
    for codes in sorted((pd.factorize(each)[0] for each in listed), key=np.max):
        if not any(pasted([codes, wider]).max() == codes.max() for wider in ways):
            ways.append(codes)
    return ways


def resampled_labels(value: Any, table: Any, role: str) -> Any:
    """For a bootstrap, `value` with any several columns turned into one label."""
    if role != "cluster" or not names_columns(value, table):
        return crossed(value, table, role) if several_columns(value, table) else value
    first, *others = cluster_ways(value, table)
    if others:
        raise crossed_clusters_error()
    return first


def crossed_clusters_error() -> DataError:
    return DataError(
        "A resample draws one kind of cluster, and these cross each other. Use the fit's own "
        "intervals, which allow for all, or name one in cluster= when you fit. To paste two, "
        "write 'a:b'."
    )
