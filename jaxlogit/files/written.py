"""What a file said where its table holds numbers and gaps, carried in the frame's `attrs`.

250.1 and 250.10 are one number but two codes, and only the model knows which is meant.
"""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.errors import DataError


class Written(dict[str, Any]):
    """To pandas an empty dict, so that a frame is copied, joined and saved without the cells."""

    def __init__(self, rows: pd.Index, values: dict[str, Any], cells: Callable[[str], Any]) -> None:
        self.rows, self.arrays, self.cells = rows, values, cells  # Arrow arrays, by column

    def __deepcopy__(self, memo: Any) -> "Written":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


def _source(column: pd.Series) -> pd.DataFrame | None:
    """The `cell` and `value` in each row of the file that `column` came from."""
    written = column.attrs.get("written")
    if not isinstance(written, Written):
        return None
    name = str(column.name) if column.name in written.arrays else _first_name(column, written)
    if name is None:
        return None
    cells, values = (a.to_pandas().array for a in (written.cells(name), written.arrays[name]))
    return pd.DataFrame({"cell": cells, "value": values}, written.rows)


def _first_name(column: pd.Series, written: Written) -> str | None:
    """A column of numbers that was renamed is known by its first values."""
    top = column.iloc[:200].dropna()
    if top.empty or top.dtype.kind not in "iuf":
        return None
    places, own = written.rows.get_indexer(top.index).clip(0), top.tolist()
    for name, values in written.arrays.items():
        if values[: len(own)].to_pylist() == own or values.take(places).to_pylist() == own:
            return name
    return None


def _own_cells(column: Any, source: Any) -> Any:
    """The cells of the column's rows, unless its values or its order have been changed."""
    by_label = source.reindex(column.index) if column.index.dtype.kind == "i" else source[:0]
    for rows in (by_label, source):  # by position, after reset_index
        if len(rows) == len(column):
            values = rows["value"].set_axis(column.index)
            if ((values == column).fillna(False) | (values.isna() & column.isna())).all():
                return rows["cell"].set_axis(column.index).rename(column.name)
    return None


def as_codes(column: pd.Series) -> pd.Series:
    """A complete column for use as levels: its cells as text, if as numbers any would merge."""
    if column.dtype.kind not in "iuf" or (source := _source(column)) is None:
        return column
    spellings = source.dropna().drop_duplicates()
    clashes: Any = spellings[spellings.duplicated("value", keep=False)]
    clashes = clashes[clashes["value"].isin(column)].sort_values("value")
    if clashes.empty:
        return column
    if (cells := _own_cells(column, source)) is None:
        first, second = clashes["cell"].iloc[:2]
        raise DataError(
            f"The file has both {first!r} and {second!r} in column {column.name!r}, but the table "
            "has changed since, so these codes can no longer be told apart. Keep its index and "
            "this column as they were read. If they are one value, call table.attrs.clear()."
        )
    return cells


def as_levels(column: pd.Series, levels: Collection[Any]) -> pd.Series:
    """New rows of a category with these text levels, even if read as numbers or as gaps."""
    is_text = column.dtype.kind not in "iuf"
    source = None if is_text and not column.hasnans else _source(column)
    if source is None or (cells := _own_cells(column, source)) is None:
        return column
    cells = cells.where(column.notna() | cells.isin(list(levels)))
    return cells.where(column.isna(), column.astype(cells.dtype)) if is_text else cells


def holds_numerals(column: pd.Series) -> bool:
    """Whether text is whole numbers, which the reader kept as text so that none would merge."""
    if column.name not in column.attrs.get("numerals", ()):
        return False
    return all(str(cell).lstrip("-").isdecimal() for cell in column.dropna().unique())


def missing_marks(column: pd.Series) -> list[str]:
    """How the file wrote the column's gaps, other than by an empty cell."""
    if (source := _source(column)) is None:
        return []
    marks = np.asarray(source["cell"])[np.asarray(source["value"].isna())]
    return [mark for mark in dict.fromkeys(marks) if mark]
