"""The stored forms of Python's, NumPy's, SciPy's and pandas' values."""

import datetime as dt
import inspect
from collections import Counter
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from scipy.sparse import csc_array, csr_array

from jaxlogit.errors import DataError
from jaxlogit.files.numerals import Numeral


class Form(NamedTuple):
    kind: type
    parts: Callable[[Any], dict[str, Any]]  # by name; each is stored in its own form
    build: Callable[..., Any]  # takes the parts as keywords
    names: frozenset[str]  # of the parts that this version knows
    retired: frozenset[str] = frozenset()  # parts of older files that are passed over


def form(kind: type, parts: Callable[[Any], tuple], build: Callable[..., Any]) -> Form:
    """`parts` gives the arguments of `build`, whose parameters name them in the file."""
    names = list(inspect.signature(build).parameters)
    return Form(kind, lambda v: dict(zip(names, parts(v), strict=True)), build, frozenset(names))


def newer(what: str) -> DataError:
    return DataError(
        f"This was stored by a newer jaxlogit: this version does not know its {what}. "
        "Upgrade jaxlogit to open it."
    )


def _as_text(kind: type, write: Callable[[Any], str], read: Callable[[str], Any]) -> Form:
    return form(kind, lambda value: (write(value),), lambda text: read(text))


def _as_items(kind: type) -> Form:
    return form(kind, lambda value: (tuple(value),), lambda items: kind(items))


def _as_pairs(kind: type) -> Form:
    return form(kind, lambda value: (tuple(value.items()),), lambda items: kind(dict(items)))


def _dtype(name: str) -> Any:
    dtype = pd.api.types.pandas_dtype(name)
    if name == "str" and isinstance(
        dtype, np.dtype
    ):  # before version 3, pandas held text as objects
        return np.dtype(object)
    if isinstance(dtype, np.dtype) and dtype.kind in "SUV":  # its name could ask for any size
        raise ValueError(f"an array has the type {name}")
    return dtype


def _array_parts(array: np.ndarray) -> tuple:
    array = array.astype(object) if array.dtype.kind in "SU" else array
    cells = array.astype(np.int64) if array.dtype.kind in "mM" else array
    return str(array.dtype), array.shape, tuple(cells.ravel().tolist())


def _array(dtype: str, shape: tuple, values: tuple) -> np.ndarray:
    return np.fromiter(values, _dtype(dtype)).reshape(shape)


def _cells(column: Any) -> tuple:
    """The values of a Series or an Index, and the name of any dtype that NumPy does not have."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.array.remove_unused_categories(), None
    if isinstance(column.dtype, np.dtype):
        return column.to_numpy(), str(column.dtype)
    name = str(column.dtype)  # pandas cannot read back the names of Arrow's compound types
    is_compound = isinstance(column.dtype, pd.ArrowDtype) and ("(" in name or "<" in name)
    return column.to_numpy(object, na_value=None), "object" if is_compound else name


def _index(values: Any, dtype: str | None, name: Any) -> pd.Index:
    return pd.Index(values, dtype=dtype and _dtype(dtype), name=name, tupleize_cols=False)


def _frame_parts(frame: pd.DataFrame) -> tuple:
    if set(map(str, set(frame.dtypes))) == {"float64"}:  # it may have 100,000 columns
        return frame.to_numpy(), frame.index, frame.columns, frame.attrs
    return tuple(_cells(c) for _, c in frame.items()), frame.index, frame.columns, frame.attrs


def _frame(values: Any, index: pd.Index, columns: pd.Index, attrs: dict) -> pd.DataFrame:
    if isinstance(values, tuple):
        values = {j: _series(cells, dtype, None, index) for j, (cells, dtype) in enumerate(values)}
    frame = pd.DataFrame(values, index).set_axis(columns, axis=1)
    frame.attrs = attrs
    return frame


def _series(values: Any, dtype: str | None, name: Any, index: pd.Index) -> pd.Series:
    return pd.Series(values, index, dtype and _dtype(dtype), name)


def _sparse(kind: Any) -> Form:
    return form(
        kind,
        lambda X: (X.data, X.indices, X.indptr, X.shape),
        lambda data, indices, indptr, shape: kind((data, indices, indptr), shape),
    )


VALUES: dict[str, Form] = {
    "float": _as_text(float, repr, float),  # JSON has no infinity or NaN
    "list": _as_items(list),
    "set": form(frozenset, lambda s: (tuple(sorted(s, key=repr)),), lambda items: frozenset(items)),
    "dict": _as_pairs(dict),
    "counter": _as_pairs(Counter),
    "bytes": _as_text(bytes, bytes.hex, bytes.fromhex),
    "numeral": _as_text(Numeral, str, Numeral),
    "decimal": _as_text(Decimal, str, Decimal),
    "uuid": _as_text(UUID, str, UUID),
    "date": _as_text(dt.date, dt.date.isoformat, dt.date.fromisoformat),
    "time": _as_text(dt.time, dt.time.isoformat, dt.time.fromisoformat),
    "datetime": _as_text(dt.datetime, dt.datetime.isoformat, dt.datetime.fromisoformat),
    "timestamp": form(
        pd.Timestamp,
        lambda time: (time.isoformat(), getattr(time.tz, "key", getattr(time.tz, "zone", None))),
        lambda text, zone: (
            pd.Timestamp(text).tz_convert(ZoneInfo(zone).key) if zone else pd.Timestamp(text)
        ),
    ),
    "timedelta": form(
        dt.timedelta,
        lambda span: (span.days, span.seconds, span.microseconds),
        lambda days, seconds, microseconds: dt.timedelta(days, seconds, microseconds),
    ),
    "duration": form(pd.Timedelta, lambda t: (t.to_numpy(),), lambda span: pd.Timedelta(span)),
    "period": form(
        pd.Period,
        lambda period: (period.ordinal, period.freqstr),
        lambda ordinal, freq: pd.Period(ordinal=ordinal, freq=freq),
    ),
    "interval": form(
        pd.Interval,
        lambda span: (span.left, span.right, span.closed),
        lambda left, right, closed: pd.Interval(left, right, closed),
    ),
    "array": form(np.ndarray, _array_parts, _array),
    "scalar": form(np.generic, lambda value: (np.asarray(value),), lambda array: array[()]),
    "csr": _sparse(csr_array),
    "csc": _sparse(csc_array),
    "categories": form(
        pd.CategoricalDtype,
        lambda dtype: (dtype.categories, dtype.ordered),
        lambda labels, ordered: pd.CategoricalDtype(labels, ordered),
    ),
    "categorical": form(
        pd.Categorical,
        lambda values: (values.codes, values.dtype),
        lambda codes, dtype: pd.Categorical.from_codes(codes, dtype=dtype),
    ),
    "index": form(pd.Index, lambda index: (*_cells(index), index.name), _index),
    "range index": form(
        pd.RangeIndex,
        lambda index: (index.start, index.stop, index.step, index.name),
        lambda start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
    ),
    "multi-index": form(
        pd.MultiIndex,
        lambda index: (tuple(index.levels), tuple(index.codes), tuple(index.names)),
        lambda levels, codes, names: pd.MultiIndex(levels, codes, names=names),
    ),
    "series": form(pd.Series, lambda s: (*_cells(s), s.name, s.index), _series),
    "frame": form(pd.DataFrame, _frame_parts, _frame),
}
