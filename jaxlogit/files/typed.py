"""Read Parquet and Stata files, which record each column's type, so that nothing is inferred."""

import io
from typing import Any

import pandas as pd

from jaxlogit.errors import DataError
from jaxlogit.files.cells import checked_names
from jaxlogit.files.gaps import Gaps, marked_values


def read_typed(content: bytes, name: str, kind: str, gaps: Gaps | None) -> pd.DataFrame:
    """The file's table, with the cells that hold one of the marks made missing."""
    try:
        table: Any = (pd.read_parquet if kind == "Parquet" else pd.read_stata)(io.BytesIO(content))
    except Exception as error:  # Neither reader has one kind of error for a damaged file.
        raise DataError(f"Cannot read {name} as a {kind} file: {error}") from error
    if table.empty:
        raise DataError(f"There is no table in {name}: it has no rows.")
    if kept := [level for level in table.index.names if level and level not in table.columns]:
        table = table.reset_index(kept)
    table.columns = checked_names(dict(enumerate(map(str, table.columns))), name)
    table.index = pd.RangeIndex(1, len(table) + 1)
    codes: Any = None
    if kind == "Stata" and gaps is not None and gaps.values:  # Labels hide the codes under them.
        codes = pd.read_stata(io.BytesIO(content), convert_categoricals=False)
        codes.index, codes.columns = table.index, table.columns
    for label, column in table.items():
        holds = pd.api.types.infer_dtype(column)
        if holds == "decimal":
            table[label] = column.astype(float)
        elif holds == "string":  # Stata's missing text is the empty string.
            table[label] = column.str.strip().replace("", None)
        if gaps is not None:
            marked = marked_values(table[label], gaps)
            if codes is not None and holds == "categorical":
                marked = marked | marked_values(codes[label], gaps)
            if marked.any():
                table[label] = _without(table[label], marked)
        if kind == "Stata" and holds == "categorical":
            table[label] = _unless_partly_labelled(table[label])
    return table


def _without(column: Any, marked: Any) -> Any:
    if isinstance(column.dtype, pd.CategoricalDtype):
        gone = set(column[marked].unique())
        return column.cat.set_categories([c for c in column.cat.categories if c not in gone])
    return column.mask(marked)


def _unless_partly_labelled(column: Any) -> Any:
    """An age with a label on 99 is no factor. As text, it is refused if a model uses it."""
    levels = list(column.cat.categories)
    labelled = [isinstance(level, str) for level in levels]
    if all(labelled):
        return column
    if not any(labelled):
        return pd.to_numeric(column.astype(object))
    texts = {v: v if isinstance(v, str) else str(v).removesuffix(".0") for v in levels}
    return column.astype(object).map(texts).astype(object)
