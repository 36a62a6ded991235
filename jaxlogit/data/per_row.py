"""Arguments with one value for each row, given as an array or as a column's name."""

from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.data import frames
from jaxlogit.data.groups import group_labels
from jaxlogit.data.matrices import as_array
from jaxlogit.data.snapshots import refuse_left_out
from jaxlogit.errors import DataError


def as_series(
    value: Any, frame: pd.DataFrame | None, n_rows: int, role: str, index: pd.Index | None = None
) -> pd.Series:
    """One value a row, unchecked. A Series must carry `index`, if the caller's data had one."""
    if isinstance(value, str):
        if frame is None:
            raise DataError(
                f"{role}={value!r} names a column, but the data is not a data frame. "
                "Pass the values themselves."
            )
        refuse_left_out(value, frame, role)
        frames.require_columns([value], frame.columns.tolist(), role)
        return frames.column_of(frame, value)
    series = _one_column(value, role)
    if len(series) != n_rows:
        raise DataError(
            f"The lengths differ: {role} has {len(series):,} values, "
            f"but the data has {n_rows:,} rows."
        )
    if index is not None and isinstance(value, (pd.Series, pd.DataFrame)):
        _require_same_index(series.index, index, role)
    return series if frame is None else series.set_axis(frame.index)


def column_values(
    value: Any,
    frame: pd.DataFrame | None,
    n_rows: int,
    role: str,
    *,
    numeric: bool = False,
    kept: np.ndarray | None = None,
    allow_missing: bool = False,
) -> np.ndarray:
    """A per-row argument as a new array of `n_rows` values, float64 if `numeric`.

    For the rows of a `Dataset`, pass its `frame`, `n_rows` and `kept`: an array may then also be as
    long as the caller's table. With `allow_missing`, gaps stay as NaN.
    """
    index = None if frame is None else frame.index
    if kept is not None and not isinstance(value, str):
        series = _one_column(value, role)
        if len(series) == len(kept):
            value = series.loc[kept] if isinstance(value, pd.Series) else series.array[kept]
    series = as_series(value, frame, n_rows, role, index)
    if not allow_missing:
        frames.require_present(series, role)
    if not numeric:
        what = f"{role} (column {value!r})" if isinstance(value, str) else role
        return group_labels(series, what)
    values, missing = np.full(n_rows, np.nan), frames.is_missing(series)
    if not missing.all():
        values[~missing] = frames.as_numbers(series.loc[~missing], role)
    return values


def _one_column(value: Any, role: str) -> pd.Series:
    if isinstance(value, pd.Series):
        return value
    if isinstance(value, (pd.Index, pd.api.extensions.ExtensionArray)):
        return pd.Series(value)
    if hasattr(value, "to_frame"):  # another library's Series, which may have levels of its own
        value = value.to_frame()
    if frames.is_frame(value):
        table = frames.as_pandas(value)
        if table.shape[1] == 1:
            return frames.column_of(table, table.columns.tolist()[0])
        shape = table.shape
    else:
        array = as_array(value, role)
        shape = array.shape
        if shape[1:] in ((), (1,)) and array.ndim > 0:
            return pd.Series(array.ravel(), copy=False)
    found = f"its shape is {shape}" if shape else f"it is {value!r}"
    raise DataError(f"{role} must have one value for each row, but {found}.")


def _require_same_index(found: pd.Index, expected: pd.Index, role: str) -> None:
    if not found.equals(expected):
        raise DataError(
            f"The index of {role} differs from the index of the data, so their rows may not match. "
            "Align it with .reindex(data.index), or pass .to_numpy() to match rows by position."
        )
