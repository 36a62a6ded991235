"""Columns that reach a loss as data.

They are the last columns of the design, and have no coefficient. So they are resampled with their
rows, read from new rows and changed by `risks` just as the formula's own columns are.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.data import frames
from jaxlogit.data.levels import LabelCounter, Levels
from jaxlogit.errors import DataError
from jaxlogit.names import listing


@dataclass(frozen=True)
class LossColumn:
    """The design of one such column. A label is held as its position among the `codes`."""

    name: str
    codes: Levels | None
    typical: float  # a value at which to try the loss
    is_predictor: bool = True  # whether predictions read it, as they need not a second outcome
    intercept = False
    offset = None

    @classmethod
    def of(cls, name: str, frame: pd.DataFrame, is_predictor: bool) -> "LossColumn":
        column = frames.column_of(frame, name)
        if frames.kind_of(column) != "label":
            distinct = np.unique(frames.as_numbers(column, f"Column {name!r}"))
            return cls(name, None, float(distinct[len(distinct) // 2]), is_predictor)
        counter = LabelCounter(name)
        counter.add(column)
        counter.refuse_non_labels()
        counter.refuse_numbers_as_text()
        counter.refuse_near_duplicates()
        codes = Levels(name, tuple(counter.declared)) if counter.declared else counter.levels()
        return cls(name, codes, 0.0, is_predictor)

    @property
    def examples(self) -> np.ndarray:
        """Other such values, by which a saved model knows its loss again."""
        if self.codes is not None:
            return np.arange(len(self.codes.labels))
        return np.array([1, 0, 0.5, 0.25]) * (self.typical or 1)  # larger ones might overflow

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.name,)

    @property
    def names(self) -> tuple[str, ...]:
        return (f"data({self.name})",)

    @property
    def terms(self) -> Mapping[str, tuple[int, ...]]:
        return dict.fromkeys(self.names, (0,)) if self.is_predictor else {}

    @property
    def variables(self) -> Mapping[str, tuple[str, ...]]:
        return dict.fromkeys(self.terms, self.columns)

    @property
    def parts(self) -> Mapping[str, frozenset[str]]:
        return {}

    @property
    def levels(self) -> Mapping[str, tuple[Any, ...]]:
        return {} if self.codes is None else {self.name: self.codes.labels}

    def matrix(self, new: Any) -> np.ndarray:
        if not frames.is_frame(new):
            raise DataError(f"The loss reads the column {self.name!r}, so pass a data frame.")
        frame = frames.as_pandas(new)
        values = np.full((len(frame), 1), np.nan if self.is_predictor else self.typical)
        if self.is_predictor or self.name in frame.columns:
            frames.require_columns(self.columns, frame.columns, "the model")
            column = frames.column_of(frame, self.name)
            if (known := ~frames.is_missing(column)).any():
                values[known, 0] = self._numbers(column.loc[known])
        return values

    def _numbers(self, column: pd.Series) -> np.ndarray:
        if self.codes is None:
            return frames.as_numbers(column, f"Column {self.name!r}")
        return self.codes.codes(column)


def loss_columns(
    frame: pd.DataFrame | None, wanted: Sequence[tuple[str, bool]]
) -> list[LossColumn]:
    """`wanted` has each one's name, and whether predictions read it."""
    if not wanted:
        return []
    if frame is None:
        raise DataError("columns= needs the rows in memory. Load them with jl.read_table.")
    columns = [LossColumn.of(name, frame, is_predictor) for name, is_predictor in wanted]
    labelled = [column.codes for column in columns if column.codes is not None]
    for one, other in itertools.combinations(labelled, 2):
        shared = [label for label in one.labels if label in other.labels]
        moved = [label for label in shared if one.position(label) != other.position(label)]
        if moved and 2 * len(shared) > min(len(one.labels), len(other.labels)):
            raise DataError(
                f"{one.name!r} and {other.name!r} would reach the loss with different codes for "
                f"{listing(moved)}. Make both pandas Categoricals with the same categories."
            )
    return columns
