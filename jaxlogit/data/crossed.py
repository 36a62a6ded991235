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


def listed_ways(value: Any, table: Any) -> list[Any]:
    """Each kind of cluster, if `value` lists names or arrays, or has a column for each."""
    if isinstance(value, list | tuple):
        first = next((each for each in value if not isinstance(each, str)), ())
        lists_arrays = pd.api.types.is_list_like(first) and len(first) > len(value)
        return list(value) if lists_arrays or names_columns(value, table) else []
    if frames.is_frame(value):
        has_index = isinstance(value, pd.DataFrame)
        columns = [each if has_index else each.array for _, each in frames.as_pandas(value).items()]
        return columns if len(columns) > 1 else []
    is_matrix = getattr(value, "ndim", 1) == 2 and 1 < value.shape[1] < value.shape[0]
    return list(np.asarray(value).T) if is_matrix else []


def several_columns(value: Any, table: Any) -> list[str]:
    """All those that a list or "a:b" names. For any other value, none."""
    if not frames.is_frame(table):
        return []
    is_pasted = isinstance(value, str) and ":" in value
    listed = [value] if is_pasted else [v for v in listed_ways(value, table) if isinstance(v, str)]
    known = frames.as_pandas(table).columns if listed else ()
    parts = [[name] if name in known else name.split(":") for name in listed]
    return [name if name in known else name.strip() for names in parts for name in names]


def crossed(value: Any, table: Any, role: str) -> np.ndarray:
    """A code for each combination of the columns' values, and NaN where one is missing."""
    ways = listed_ways(value, table) or [value]
    parts = [part for way in ways for part in several_columns(way, table) or [way]]
    frame = frames.as_pandas(table) if frames.is_frame(table) else None
    n_rows = len(parts[0])
    if frame is not None and (any(isinstance(part, str) for part in parts) or len(frame) == n_rows):
        n_rows = len(frame)
    else:  # Arrays may also hold the rows that a fit dropped, so the caller checks their length.
        frame = None
    columns = [
        pd.factorize(column_values(part, frame, n_rows, role, allow_missing=True))[0]
        for part in parts
    ]
    return np.where(np.min(columns, axis=0) < 0, np.nan, pasted(columns))


def pasted(columns: Sequence[Any]) -> np.ndarray:
    """Codes from zero, for each combination of some integer codes."""
    codes = np.zeros(len(columns[0]), np.int64)
    for own in columns:
        codes = pd.factorize(codes * (own.max() + 2) + own)[0]
    return codes


def cluster_ways(value: Any, table: Any, kept: Any = slice(None)) -> list[np.ndarray]:
    """The codes of each kind of cluster in a list, from the fewest clusters to the most.

    One that is nested in another, as classes are in schools, adds nothing and is left out.
    """
    ways: list[np.ndarray] = []
    listed = [crossed(way, table, "cluster")[kept] for way in value]
    if np.isnan(listed).any():
        raise DataError("cluster has missing values. Give every row its cluster.")
    for codes in sorted((pd.factorize(each)[0] for each in listed), key=np.max):
        if not any(pasted([codes, wider]).max() == codes.max() for wider in ways):
            ways.append(codes)
    return ways


def resampled_labels(value: Any, table: Any, role: str) -> Any:
    """For a bootstrap, `value` with any several columns turned into one label."""
    if role != "cluster" or not (ways := listed_ways(value, table)):
        return crossed(value, table, role) if several_columns(value, table) else value
    crossed(ways, table, role)  # to check that their lengths agree
    first, *others = cluster_ways(ways, table)
    if others:
        raise crossed_clusters_error()
    return first


def crossed_clusters_error() -> DataError:
    return DataError(
        "A resample draws one kind of cluster, and these cross each other. Use the fit's own "
        "intervals, which allow for all, or name one in cluster= when you fit. To paste two, "
        "write 'a:b'."
    )
