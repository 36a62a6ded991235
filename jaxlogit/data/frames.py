"""Any data frame as a pandas one, and what its columns hold."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd

from jaxlogit.errors import DataError
from jaxlogit.files.numerals import Numeral
from jaxlogit.files.parquet import from_arrow
from jaxlogit.names import repeated_name, unknown_column

# Smaller inputs are copied, so that changing them later cannot change a fit.
COPY_BELOW_ENTRIES = 2_000_000

Kind = Literal["number", "label", "time", "complex"]
_NUMBER_OBJECTS = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}
_TIME_OBJECTS = {"datetime64", "datetime", "date", "timedelta64", "timedelta", "time", "period"}


def is_frame(data: Any) -> bool:
    if isinstance(data, (pd.DataFrame, Mapping)):
        return True
    if isinstance(data, np.ndarray):
        return data.dtype.names is not None
    if not (hasattr(data, "collect_schema") or hasattr(data, "columns")):
        return False
    import narwhals as nw

    return isinstance(nw.from_native(data, pass_through=True), (nw.DataFrame, nw.LazyFrame))


def as_pandas(frame: Any) -> pd.DataFrame:
    """A data frame of any library, or a dict of columns, as pandas with text names."""
    if not is_frame(frame):
        raise DataError(
            f"The data must be a data frame or a dict of columns, not {type(frame).__name__}."
        )
    if isinstance(frame, (Mapping, np.ndarray)):
        frame = _from_columns(frame)
    elif not isinstance(frame, pd.DataFrame):
        frame = _from_other_library(frame)
    names = frame.columns.tolist()
    if not all(isinstance(name, str) for name in names):
        frame = frame.copy(deep=False)
        frame.columns = [str(name) for name in names]
    return frame


def _from_columns(columns: Any) -> pd.DataFrame:
    if isinstance(columns, np.ndarray):
        return pd.DataFrame(columns)
    lengths = {
        name: len(values) for name, values in columns.items() if pd.api.types.is_list_like(values)
    }
    if len(set(lengths.values())) > 1:
        short, long = min(lengths, key=lengths.__getitem__), max(lengths, key=lengths.__getitem__)
        raise DataError(
            f"The columns differ in length: {short!r} has {lengths[short]:,} values "
            f"and {long!r} has {lengths[long]:,}."
        )
    columns = {name: _keeping_digits(values) for name, values in columns.items()}
    try:
        return pd.DataFrame(columns, index=None if lengths or not columns else pd.Index([0]))
    except (TypeError, ValueError) as error:
        raise DataError(f"The dict does not hold columns of a table: {error}") from error


def _keeping_digits(values: Any) -> Any:
    """Beside a gap pandas makes integers floats, in which long ones merge."""
    is_long = isinstance(values, list) and any(type(v) is int and abs(v) > 2**53 for v in values)
    return np.array(values, object) if is_long else values


def as_rows(new: Any, columns: Iterable[str]) -> Any:
    """A Series that is labelled by the model's columns is one row. Anything else stays."""
    if isinstance(new, pd.Series) and set(columns).intersection(map(str, new.index[:10_000])):
        label = 0 if new.name is None else new.name
        row = pd.DataFrame([new.tolist()], pd.Index([label]), new.index)
        numerals = [name for name, cell in new.items() if isinstance(cell, Numeral)]
        for name in numerals:  # which pandas would turn into plain text
            row[name] = pd.Series([new[name]], row.index, object)
        return row
    return new


def _from_other_library(native: Any) -> pd.DataFrame:
    import narwhals as nw
    import pyarrow as pa

    if isinstance(native, pa.Table) and not native.schema.pandas_metadata:
        return from_arrow(native)
    table = nw.from_native(native)
    if isinstance(table, nw.LazyFrame):
        table = table.collect()
    frame = table.to_pandas()
    for name, dtype in table.schema.items():
        if dtype in (nw.Int64, nw.UInt64) and name in frame and frame[name].dtype.kind == "f":
            frame[name] = from_arrow(table.select(name).to_arrow())[name].array
    if table.implementation.is_polars():
        # Unlike an Enum, a polars Categorical lists its levels in the order it happened on them.
        for name, dtype in table.schema.items():
            if dtype == nw.Categorical:
                levels = sorted(frame[name].cat.categories)
                frame[name] = frame[name].cat.reorder_categories(levels)
    return frame


def require_columns(names: Iterable[str], columns: Iterable[str], wanted_by: str) -> None:
    present = dict.fromkeys(columns)
    for name in names:
        if name not in present:
            raise unknown_column(name, present, wanted_by)


def column_of(frame: pd.DataFrame, name: str) -> pd.Series:
    column = frame[name]
    if not isinstance(column, pd.Series):  # A repeated name does no harm until it is used.
        raise repeated_name(name)
    return column


def is_missing(column: pd.Series) -> np.ndarray:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biu":
        return np.zeros(len(column), bool)
    if column.dtype.kind == "f":
        # Nullable and Arrow floats can hold NaN beside their own mark, and `isna` overlooks it.
        return np.isnan(column.to_numpy(np.float64, na_value=np.nan))
    return np.asarray(column.array.isna())


def first_row(data: pd.Series | pd.DataFrame, where: np.ndarray) -> Any:
    """How a message names the first row that `where` marks: by its label in the index."""
    return data.index[int(where.argmax())]


def require_present(column: pd.Series, what: str) -> None:
    if (missing := is_missing(column)).any():
        raise not_finite(what, np.nan, column.index[missing])


def holds_numerals(column: pd.Series) -> bool:
    """Whether these are numbers that keep their spelling, perhaps among plain numbers."""
    if column.dtype != object:
        return False
    cells = column.to_numpy()
    if type(next((cell for cell in cells[:100] if isinstance(cell, str)), None)) is str:
        return False  # spares ordinary text a look at each cell
    kinds = set(map(type, cells))
    return Numeral in kinds and str not in kinds


def kind_of(column: pd.Series) -> Kind:
    if holds_numerals(column):
        return "number"
    if isinstance(column.dtype, (pd.CategoricalDtype, pd.StringDtype)):
        return "label"
    if column.dtype.kind in "biuf":
        return "number"
    if column.dtype.kind in "mM":
        return "time"
    held = pd.api.types.infer_dtype(column.to_numpy(object), skipna=True)
    if held.startswith("mixed") and all(map(pd.api.types.is_number, column)):
        held = "complex" if any(map(pd.api.types.is_complex, column)) else "floating"
    if held == "complex":
        return "complex"
    if held in _NUMBER_OBJECTS:
        return "number"
    return "time" if held in _TIME_OBJECTS else "label"


def as_numbers(column: pd.Series, what: str) -> np.ndarray:
    """A column's finite numbers, as a NumPy array that keeps booleans and integers."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    kind = kind_of(column)
    if kind == "label" and len(column):  # Booleans, as a text file holds them.
        words = column.astype(str).str.lower()
        if words.isin(["true", "false"]).all():
            return np.asarray(words == "true", bool)
    if kind != "number":
        raise _not_numbers(column, kind, what)
    values = column.to_numpy()
    if values.dtype.kind not in "biuf":
        values = column.astype(object).infer_objects().to_numpy()
    if values.dtype.kind not in "biuf":
        values = np.where(column.isna(), np.nan, values).astype(np.float64)
    if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        raise not_finite(what, values[finite.argmin()], column.index[~finite])
    return values


def not_finite(what: str, value: float, rows: Any) -> DataError:
    """`value` is that of the first of the `rows`, which are labels."""
    row = rows[0]
    if np.isnan(value):
        return DataError(
            f"{what} has a missing value (NaN) in row {row}. Drop or fill such rows, "
            "or use a formula and column names, which drop them.",
            rows,
        )
    message = f"{what} is infinite ({value}) in row {row}. Correct or drop such rows."
    return DataError(message, rows)


def _not_numbers(column: pd.Series, kind: Kind, what: str) -> DataError:
    if kind == "complex":
        return DataError(f"{what} holds complex numbers. Use their real part or their modulus.")
    if kind == "time":
        return DataError(
            f"{what} holds dates or durations. Convert them to numbers in a unit of your choice, "
            "as with (dates - dates.min()).dt.days, or to a category such as dates.dt.year."
        )
    present = column.dropna()
    if present.empty:
        return not_finite(what, np.nan, column.index)
    unreadable = pd.isna(pd.to_numeric(present.map(str), errors="coerce"))
    first = int(np.argmax(unreadable))
    return DataError(
        f"{what} must hold numbers, but has the text {present.iloc[first]!r} in row "
        f"{present.index[first]}. Correct it, or convert the column with pandas.to_numeric."
    )
