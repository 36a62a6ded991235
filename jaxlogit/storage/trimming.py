"""What a pickle leaves out: whatever in the caller's table the model does not read."""

import copy
import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.data import snapshots
from jaxlogit.data.complete_rows import CompleteRows
from jaxlogit.data.formulas.expressions import Expression
from jaxlogit.data.formulas.learning import FormulaBlocks
from jaxlogit.data.loss_columns import LossColumn
from jaxlogit.data.matrices import ArrayDesign
from jaxlogit.inference.fitted import CHANGED, Fitted


def within(value: Any, kind: Any) -> Iterator[Any]:
    """Every record of a kind that `value` holds, however deep."""
    if isinstance(value, kind):
        yield value
    if dataclasses.is_dataclass(value) and not callable(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from within(part, kind)


def _columns_read(value: Any) -> set[str]:
    readers = within(value, Expression | ArrayDesign | LossColumn)
    return {name for reader in readers for name in reader.columns or ()}


def only_what_is_read(fitted: Fitted) -> Fitted:
    if fitted.data_have_changed():  # a copy of them could not tell
        fitted = replace(fitted, cache=fitted.cache | {CHANGED: True})
    data, model = fitted.data, fitted.model
    if data is None or data.frame is None:
        return fitted
    read = _columns_read(model) | {
        data.outcome.name,
        model.offset_column,
        *model.family.structure.grouping_columns,
    }
    frame = data.frame.loc[:, data.frame.columns.isin(read)]
    # An index often identifies people, so rows go by their positions in the caller's table.
    index = pd.RangeIndex(len(frame)) if data.kept is None else np.flatnonzero(data.kept)
    frame = frame.set_axis(index).rename_axis(columns=None)
    frame.attrs = {snapshots.PARTIAL: "a pickle holds only those that the model reads"}
    return replace(fitted, data=replace(data, frame=frame))


def bare_stream(stream: FormulaBlocks) -> FormulaBlocks:
    """Without other columns' names, or the clusters' labels, which the covariance is done with."""
    read = _columns_read(stream) | set(stream.per_row.columns)
    rows = copy.copy(stream.rows)
    files: Any = copy.copy(rows.table)
    files.columns = [name for name in files.columns if name in read]
    files._files = [
        f._replace(columns=tuple(c for c in f.columns if c in read)) for f in files._files
    ]
    rows.table = files
    return replace(stream, rows=rows, response=replace(stream.response, clusters=None))


class RereadRows(CompleteRows):
    """A stream's first chunk is not stored, but read again if it is needed."""

    @functools.cached_property
    def first_chunk(self) -> pd.DataFrame:  # pyright: ignore[reportIncompatibleVariableOverride]
        chunks, kept = self.table.chunks(self.table.columns), self.kept
        complete = (chunk if kept is None else chunk.loc[kept[chunk.index]] for chunk in chunks)
        return next(chunk for chunk in complete if len(chunk))
