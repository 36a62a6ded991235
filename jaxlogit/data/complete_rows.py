"""The complete rows of a table, in chunks. A frame in memory is a table of one chunk."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pandas as pd

from jaxlogit.data.frames import column_of, is_missing
from jaxlogit.errors import DataError
from jaxlogit.names import listing


class Table(Protocol):
    @property
    def columns(self) -> Sequence[str]: ...

    @property
    def n_rows(self) -> int: ...

    def chunks(self, columns: Sequence[str]) -> Iterator[pd.DataFrame]:
        """The rows in order, with at least `columns`, divided in the same way each time."""
        ...


@dataclass(frozen=True)
class MemoryTable:
    frame: pd.DataFrame

    @property
    def columns(self) -> Sequence[str]:
        return self.frame.columns.tolist()

    @property
    def n_rows(self) -> int:
        return len(self.frame)

    def chunks(self, columns: Sequence[str]) -> Iterator[pd.DataFrame]:
        yield self.frame


class CompleteRows:
    """The rows of `table` that have a value in each of `required`."""

    def __init__(self, table: Table, required: Sequence[str]) -> None:
        require_rows(table.n_rows)
        self.table = table
        self.missing: Counter[str] = Counter()
        self.chunk_sizes: list[int] = []
        kept = np.ones(table.n_rows, bool)
        start = 0
        for chunk in table.chunks(required):
            complete = kept[start : start + len(chunk)]
            start += len(chunk)
            for name in required:
                if (missing := is_missing(column_of(chunk, name))).any():
                    self.missing[name] += int(missing.sum())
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
        """The columns with missing values, and how many each has."""
        return listing(self.missing.most_common(), lambda gap: f"{gap[0]!r} ({gap[1]:,})")

    def sample(self, name: str) -> pd.Series:
        return column_of(self.first_chunk, name)

    def chunks(self, columns: Sequence[str]) -> Iterator[pd.DataFrame]:
        if len(self.chunk_sizes) == 1:
            yield self.first_chunk
            return
        start = 0
        for chunk in self.table.chunks(list(dict.fromkeys(columns))):
            complete = None if self.kept is None else self.kept[start : start + len(chunk)]
            start += len(chunk)
            if complete is None or complete.any():
                yield _subset(chunk, complete)

    def dropped(self, name: str) -> Iterator[pd.Series]:
        """A column's cells in the incomplete rows. Nothing is read until they are asked for."""
        if self.kept is None:
            return
        start = 0
        for chunk in self.table.chunks([name]):
            yield column_of(chunk, name).loc[~self.kept[start : start + len(chunk)]]
            start += len(chunk)

    def whole(self, columns: Sequence[str]) -> pd.DataFrame:
        parts = list(self.chunks(columns))
        return parts[0] if len(parts) == 1 else pd.concat(parts)


def require_rows(n_rows: int) -> None:
    if not n_rows:
        raise DataError("The data has no rows.")


def _subset(chunk: pd.DataFrame, rows: np.ndarray | None) -> pd.DataFrame:
    return chunk if rows is None or rows.all() else chunk.loc[rows]
