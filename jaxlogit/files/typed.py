"""Read Parquet, Stata, SPSS and SAS files, which record each column's type."""

import io
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxlogit.errors import DataError
from jaxlogit.files.gaps import Gaps, marked, note_marks
from jaxlogit.files.layout import tidy_names
from jaxlogit.files.numerals import MOST_NUMBERED_LEVELS, are_well_filled
from jaxlogit.files.parquet import from_arrow, saved_index

ValueLabels = Mapping[Any, str]  # by code


def read_typed(
    content: bytes, name: str, kind: str, gaps: Gaps | None, encoding: str | None
) -> pd.DataFrame:
    """The file's table, with its value labels, and the cells that hold a mark made missing."""
    try:
        if kind == "Parquet":
            table, labels = _read_parquet(content), {}
        elif kind == "Stata":
            table, labels = _read_stata(content)
        else:
            table, labels = _read_with_readstat(content, kind, encoding)
    except ImportError:
        raise DataError(
            f"{name} is an {kind} file, which needs the spss-sas extra: pip install pyreadstat."
        ) from None
    except Exception as error:  # No reader has one kind of error for a damaged file.
        raise DataError(f"Cannot read {name} as a {kind} file: {error}") from error
    if table.empty:
        raise DataError(f"There is no table in {name}: it has no rows.")
    attrs, names = table.attrs, tidy_names(map(str, table.columns))
    table.attrs, table.index = {}, pd.RangeIndex(1, len(table) + 1)
    columns = [_column(column, labels.get(label, {}), gaps) for label, column in table.items()]
    marks = {}
    if gaps is not None:
        for own, (_, stored), read in zip(names, table.items(), columns, strict=True):
            lost = stored.loc[read.isna()].dropna().unique()
            marks[own] = [str(mark).removesuffix(".0") for mark in lost]
    table = pd.DataFrame(dict(enumerate(columns))).set_axis(names, axis=1)
    table.attrs = attrs
    note_marks(table, marks)
    return table


def _read_parquet(content: bytes) -> pd.DataFrame:
    import pyarrow.parquet as pq

    stored = pq.ParquetFile(pa.BufferReader(content)).read()
    index = saved_index(stored.schema)
    # The index comes first, as in a CSV file. One without a name is only the rows' old numbers.
    named = [name for name in index if not name.startswith("__index_level_")]
    others = [j for j, name in enumerate(stored.column_names) if name not in index]
    table = from_arrow(stored.select([*map(stored.column_names.index, named), *others]))
    table.attrs = {"row_names": named} if named else {}
    return table


class _WholeReads(io.BytesIO):
    """Ends early at stray bytes, such as the line end that a download can add."""

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        return b"" if size == 4 and len(data) < size else data


def _read_stata(content: bytes) -> tuple[pd.DataFrame, dict[Any, ValueLabels]]:
    # pandas would apply the labels itself, but refuses a file in which two codes share one.
    reader: Any = pd.read_stata(_WholeReads(content), iterator=True, convert_categoricals=False)
    with reader:
        table, sets = reader.read(), reader.value_labels()
        return table, {c: sets.get(s, {}) for c, s in zip(table, reader._lbllist, strict=True)}


def _read_with_readstat(
    content: bytes, kind: str, encoding: str | None
) -> tuple[pd.DataFrame, dict[Any, ValueLabels]]:
    import pyreadstat

    read: Any = pyreadstat.read_sav
    if kind == "SAS":
        read = pyreadstat.read_xport if content.startswith(b"HEADER") else pyreadstat.read_sas7bdat
    table, about = read(io.BytesIO(content), encoding=encoding)
    return table, about.variable_value_labels


def _column(column: Any, labels: ValueLabels, gaps: Gaps | None) -> Any:
    holds = pd.api.types.infer_dtype(column)
    if holds == "decimal" and column.astype(float).nunique() == column.nunique():
        column = column.astype(float)
    elif holds == "string":  # These programs' missing text is the empty string.
        column = column.str.strip()
        column = column.mask(column == "")
    if gaps is not None:
        by_label = [code for code, label in labels.items() if gaps.has(label.strip())]
        if (is_gap := marked(column, gaps) | column.isin(by_label)).any():
            gone = column[is_gap].unique()
            is_long = column.dtype.kind in "iu" and np.abs(column).max() > 2**53
            column = (column.convert_dtypes() if is_long else column).mask(is_gap)
            if holds == "categorical":
                column = column.cat.remove_categories(list(gone))
    return _labelled(column, labels) if labels else column


def _labelled(column: Any, labels: ValueLabels) -> Any:
    """A category in the order of the codes. An age with a label on 99 is none: it becomes text."""
    codes = sorted(column.dropna().unique())
    if not any(code in labels for code in codes):
        return column
    shown = {code: str(code).removesuffix(".0") for code in codes}
    texts = {code: labels.get(code, "").strip() or shown[code] for code in codes}
    uses = Counter(texts.values())
    texts = {code: f"{t} ({shown[code]})" if uses[t] > 1 else t for code, t in texts.items()}
    counts = column.value_counts().to_dict()
    words = {texts[code]: counts.pop(code) for code in codes if code in labels}
    is_ordered = not counts or _is_scale(codes)
    if is_ordered or are_well_filled(counts, words):
        return column.map(texts).astype(pd.CategoricalDtype(list(texts.values()), is_ordered))
    return column.astype(object).map(texts).astype(object)


def _is_scale(codes: list[Any]) -> bool:
    """Whether the codes are few, and neither end stands apart, as 9 for "don't know" does."""
    if not 2 < len(codes) <= MOST_NUMBERED_LEVELS or isinstance(codes[0], str):
        return False
    steps = np.diff(np.array(codes, float))
    return steps[0] == steps[-1] == steps.min() and steps.max() <= 3 * steps.min()
