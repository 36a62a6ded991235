"""A fit's own copy of the caller's table, which no later edit can reach, even through NumPy."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.data.frames import COPY_BELOW_ENTRIES
from jaxlogit.errors import DataError
from jaxlogit.names import listing

PARTIAL = "jaxlogit: why columns are left out"  # a key of `DataFrame.attrs`

_SPARE_BYTES_A_ROW = 32


def snapshot(frame: pd.DataFrame, read: Iterable[str]) -> pd.DataFrame:
    """Of a large table, the columns that are `read`, and some that could be strata or clusters."""
    if frame.size < COPY_BELOW_ENTRIES:
        return frame.copy()
    wanted = frame.columns.isin(list(read))
    costs = np.full(len(wanted), np.inf)
    costs[~wanted] = _bytes_a_row(frame.iloc[:64].loc[:, ~wanted])
    cheapest = np.argsort(costs, kind="stable")
    budget = max(_SPARE_BYTES_A_ROW, 8 * COPY_BELOW_ENTRIES / len(frame))
    wanted[cheapest[np.cumsum(costs[cheapest]) <= budget]] = True
    own = frame.loc[:, wanted].copy()
    if not wanted.all():
        own.attrs = {PARTIAL: "it copies only a few others from so large a table"}
    return own


def snapshot_beside(frame: pd.DataFrame, X: np.ndarray, columns: Sequence[str]) -> pd.DataFrame:
    """Where `columns` are X itself, which is the fit's own or is checked before each use."""
    if frame.size < COPY_BELOW_ENTRIES:
        return frame.copy()
    is_other = ~frame.columns.isin(list(columns))
    whole = {k: dtype for k, dtype in frame.dtypes.loc[~is_other].items() if dtype.kind in "biu"}
    own = pd.DataFrame(X, frame.index, pd.Index(columns), copy=False)
    own = own.astype(whole) if whole else own
    return pd.concat([own, frame.loc[:, is_other].copy()], axis=1) if is_other.any() else own


def _bytes_a_row(head: pd.DataFrame) -> np.ndarray:
    """Infinite for a column with fractions, which is a measurement and not a grouping."""
    costs = np.array([_width(dtype) for dtype in head.dtypes], float)
    is_float = np.array([dtype.kind == "f" for dtype in head.dtypes], bool)
    numbers = head.loc[:, is_float].to_numpy(float, na_value=np.nan)
    costs[np.flatnonzero(is_float)[(np.floor(numbers) < numbers).any(axis=0)]] = np.inf
    return costs


def _width(dtype: Any) -> int:
    if isinstance(dtype, pd.CategoricalDtype):
        return 1
    is_immutable = getattr(dtype, "storage", None) == "pyarrow"  # a copy shares Arrow's memory
    return 0 if is_immutable else getattr(dtype, "itemsize", 8)


def refuse_left_out(name: str, frame: pd.DataFrame, role: str) -> None:
    if name not in frame.columns and PARTIAL in frame.attrs:
        raise DataError(
            f"This fit has no column {name!r}. It kept {listing(frame.columns.tolist())}, since "
            f"{frame.attrs[PARTIAL]}. Pass the values, as in {role}=data[{name!r}].to_numpy()."
        )
