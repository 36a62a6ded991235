"""The complete rows of a table, in chunks. A frame in memory is a table of one chunk."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxlogit.data.frames import column_of, is_missing
from jaxlogit.errors import DataError, warn
from jaxlogit.files.gaps import noted_marks
from jaxlogit.files.parquet import ParquetFiles
from jaxlogit.names import listing, quoted

# Groups of columns. A complete row has a value in at least one column of each.
Needs = tuple[tuple[str, ...], ...]

# What pandas, R, readr, mice and Stata's mi call the columns with which they keep track of rows.
_ROW_NAMES = re.compile(
    r"Unnamed: 0(\.\d+)?|__index_level_\d+__|row[._]?names?|\.\.\.1|\.id|_mi_id|_mi_miss"
)
# From reset_index, to_stata and read.csv. A measurement may have such a name too.
_ROW_NUMBERS = re.compile(r"index|level_0|X(\.\d+)?")
_FEW_ROWS = 12  # so few values of X may well be doses


@dataclass(frozen=True)
class MemoryTable:
    frame: pd.DataFrame

    @property
    def columns(self) -> Sequence[str]:
        return self.frame.columns.tolist()

    @property
    def n_rows(self) -> int:
        return len(self.frame)

    @property
    def row_names(self) -> Sequence[str]:
        """The columns that only label the rows, and so are no predictors of `y ~ .`."""
        columns = self.columns
        names = [*filter(_ROW_NAMES.fullmatch, columns), *self.frame.attrs.get("row_names", ())]
        names += [name for name in columns[:1] if not name.strip()]
        if "column_1" in columns and "column_2" not in columns:  # read_table's, for no name
            names += ["column_1"]
        for j, name in enumerate(columns):
            if name not in names:
                if not (_ROW_NUMBERS.fullmatch(name) and self._numbers_rows(j)):
                    break
                names.append(name)
        return names

    def warn_of_row_numbers(self, formula: str, predictors: Sequence[str]) -> None:
        """Nothing in a named column shows that it was an index, once pandas has dropped `attrs`."""
        name = str(self.frame.columns[0])
        if name in formula or name not in predictors or len(predictors) == 1:
            return
        column = column_of(self.frame, name).dropna()
        if column.dtype.kind not in "iu" or len(column) <= _FEW_ROWS:
            return
        if int(column.max()) - int(column.min()) < 2 * len(column) and column.is_unique:
            warn(
                f"The formula's dot includes {name!r}, which seems only to number the rows. "
                f"Add '- {quoted(name)}' to leave it out, or '+ {quoted(name)}' to keep it."
            )

    def _numbers_rows(self, j: int) -> bool:
        column = self.frame.iloc[:, j]
        if not (column.dtype.kind in "iu" and column.is_unique):
            return False
        if not str(column.name).startswith("X"):
            return True
        # R's row numbers survive a filter or a sort. With one other column, X is the predictor.
        is_run = column.is_monotonic_increasing or column.max() == len(column)
        return bool(
            is_run and column.min() > 0 and len(column) > _FEW_ROWS and len(self.columns) > 2
        )

    def chunks(self, columns: Sequence[str]) -> Iterator[pd.DataFrame]:
        yield self.frame


# Its `chunks` are the rows in order, with at least the columns asked for, divided alike each time.
Table = MemoryTable | ParquetFiles


class CompleteRows:
    """The rows of `table` that have the values they need. `columns` are all that are read."""

    # Their frequency weights, which are read only if a transform has something to learn.
    frequencies: Callable[[], np.ndarray | None] = staticmethod(lambda: None)

    def __init__(self, table: Table, columns: Sequence[str] = (), needs: Needs = ()) -> None:
        require_rows(table.n_rows)
        self.table = table
        self.missing: Counter[str] = Counter()
        self.chunk_sizes: list[int] = []
        kept = np.ones(table.n_rows, bool)
        for chunk, complete in _marked_chunks(table, columns, kept):
            for names, missing in gaps_in(chunk, needs):
                self.missing.update(dict.fromkeys(names, int(missing.sum())))
                complete &= ~missing
            if complete.any():
                if not self.chunk_sizes:
                    self.first_chunk = _subset(chunk, complete)
                self.chunk_sizes.append(int(complete.sum()))
        self.n_rows = sum(self.chunk_sizes)
        self.n_dropped = table.n_rows - self.n_rows
        self.kept = kept if self.n_dropped else None
        if not self.n_rows:
            raise DataError(
                f"No rows are left: each has a missing value, in {self.gaps}. "
                "Leave out or fill the emptiest columns."
            )

    @property
    def gaps(self) -> str:
        """The columns with missing values, how many each has, and how its file marked them."""

        def describe(name: str) -> str:
            frame, count = getattr(self.table, "frame", None), self.missing[name]
            marks = [] if frame is None else noted_marks(frame, name)
            return f"{name!r} ({count:,}{', marked ' * bool(marks)}{listing(marks, limit=3)})"

        return listing([name for name, _ in self.missing.most_common()], describe)

    def sample(self, name: str) -> pd.Series:
        return column_of(self.first_chunk, name)

    def chunks(self, columns: Sequence[str]) -> Iterator[pd.DataFrame]:
        columns = list(dict.fromkeys(columns))
        if len(self.chunk_sizes) == 1:
            yield self.first_chunk
        elif self.kept is None:
            yield from self.table.chunks(columns)
        else:
            for chunk, complete in _marked_chunks(self.table, columns, self.kept):
                if complete.any():
                    yield _subset(chunk, complete)

    def dropped(self, name: str) -> Iterator[pd.Series]:
        """A column's cells in the incomplete rows. Nothing is read until they are asked for."""
        if self.kept is not None:
            for chunk, complete in _marked_chunks(self.table, [name], self.kept):
                yield column_of(chunk, name).loc[~complete]

    def whole(self, columns: Sequence[str]) -> pd.DataFrame:
        parts = list(self.chunks(columns))
        return parts[0] if len(parts) == 1 else pd.concat(parts)


def gaps_in(
    frame: pd.DataFrame, needs: Iterable[tuple[str, ...]]
) -> Iterator[tuple[tuple[str, ...], np.ndarray]]:
    """Each need that some rows do not meet, and those rows."""
    for names in dict.fromkeys(needs):
        missing = np.logical_and.reduce([is_missing(column_of(frame, name)) for name in names])
        if missing.any():
            yield names, missing


def is_complete(frame: pd.DataFrame, needs: Iterable[tuple[str, ...]]) -> np.ndarray:
    gaps = [missing for _, missing in gaps_in(frame, needs)]
    return ~np.logical_or.reduce(gaps) if gaps else np.ones(len(frame), bool)


def require_rows(n_rows: int) -> None:
    if not n_rows:
        raise DataError("The data has no rows.")


def _marked_chunks(
    table: Table, columns: Sequence[str], marks: np.ndarray
) -> Iterator[tuple[pd.DataFrame, np.ndarray]]:
    """Each chunk, with a view of its own rows' `marks`."""
    start = 0
    for chunk in table.chunks(columns):
        yield chunk, marks[start : start + len(chunk)]
        start += len(chunk)


def _subset(chunk: pd.DataFrame, rows: np.ndarray) -> pd.DataFrame:
    return chunk if rows.all() else chunk.loc[rows]
