"""New rows as a fit sees them."""

from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.api.fitted import Fitted
from jaxlogit.data import frames
from jaxlogit.data.blocks import Block, Dataset
from jaxlogit.data.chunks import chunks, with_intercept
from jaxlogit.data.per_row import column_values
from jaxlogit.errors import DataError, warn
from jaxlogit.fitting.model import Model


def new_rows(fitted: Fitted, new: Any, offset: Any) -> tuple[Any, np.ndarray | None, pd.Index]:
    """X, the offset and the index of `new`, or of the fitted rows if it is None."""
    model, estimate = fitted.model, fitted.estimate
    if offset is not None and (new is None or not model.has_offset):
        raise DataError("offset belongs with new rows, for a model that was fitted with one.")
    if new is None:
        block = fitted.rows("Predicting the fitted rows")
        assert fitted.data is not None
        return block.X, block.offset, row_index(fitted.data)

    new = frames.as_rows(new, [*predictors(model), *offset_columns(model)])
    X = model.design.matrix(new)
    n, frame = X.shape[0], frames.as_pandas(new) if frames.is_frame(new) else None
    if model.has_offset:
        offset = model.offset_column if offset is None else offset
        if offset is None and model.design.offset is not None:
            offset = model.design.offset.numbers(new)
        if offset is None:
            raise DataError("The model has an offset, so new rows need one too: pass offset=.")
        if isinstance(offset, int | float | np.number):
            offset = np.full(n, offset)
        gaps = model.formula is not None
        offset = column_values(offset, frame, n, "offset", numeric=True, allow_missing=gaps)
    if estimate.aliased.any():
        parts = (
            with_intercept(part.X, model.intercept) for part in chunks([Block(X, np.zeros(n))])
        )
        if count := sum(np.sum(~estimate.is_estimable(part)) for part in parts):
            warn(
                f"{count:,} of the new rows break a relation between columns that held in every "
                "fitted row. The data say nothing about them: redundant columns count as zero."
            )
    return X, offset, pd.RangeIndex(n) if frame is None else frame.index


def row_index(data: Dataset) -> pd.Index:
    return pd.RangeIndex(data.n_rows) if data.frame is None else data.frame.index


def predictors(model: Model) -> list[str]:
    """The data columns that the terms read."""
    return list(dict.fromkeys(name for names in model.design.variables.values() for name in names))


def offset_columns(model: Model) -> list[str]:
    """The data columns that the offset reads."""
    computed = model.design.offset
    return [*filter(None, [model.offset_column])] if computed is None else [*computed.columns]
