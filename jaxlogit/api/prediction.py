"""New rows as a fit sees them."""

from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.api.fitted import Fitted
from jaxlogit.data import frames
from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import chunks, with_intercept
from jaxlogit.data.per_row import column_values
from jaxlogit.errors import DataError, warn


def new_rows(fitted: Fitted, new: Any, offset: Any) -> tuple[Any, np.ndarray | None, pd.Index]:
    """X, the offset and the index of `new`, or of the fitted rows if it is None."""
    dataset = fitted.dataset
    if offset is not None and (new is None or not dataset.has_offset):
        raise DataError("offset belongs with new rows, for a model that was fitted with one.")
    if new is None:
        block = fitted.rows("Predicting the fitted rows")
        return block.X, block.offset, row_index(fitted)

    X = dataset.design.matrix(new)
    n, frame = X.shape[0], frames.as_pandas(new) if frames.is_frame(new) else None
    if dataset.has_offset:
        offset = dataset.offset_column if offset is None else offset
        if offset is None:
            raise DataError("The model has an offset, so new rows need one too: pass offset=.")
        if isinstance(offset, int | float | np.number):
            offset = np.full(n, offset)
        gaps = dataset.formula is not None
        offset = column_values(offset, frame, n, "offset", numeric=True, allow_missing=gaps)
    if fitted.found.setup.aliased.any():
        parts = chunks([Block(X, np.zeros(n))])
        count = sum(
            np.sum(~fitted.is_estimable(with_intercept(p.X, fitted.spec.intercept))) for p in parts
        )
        if count:
            warn(
                f"{count:,} of the new rows break a relation between columns that held in every "
                "fitted row. The data say nothing about them: redundant columns count as zero."
            )
    return X, offset, pd.RangeIndex(n) if frame is None else frame.index


def row_index(fitted: Fitted) -> pd.Index:
    frame = fitted.dataset.frame
    return pd.RangeIndex(fitted.dataset.n_rows) if frame is None else frame.index


def predictors(fitted: Fitted) -> list[str]:
    variables = fitted.dataset.design.variables
    return list(dict.fromkeys(name for names in variables.values() for name in names))


def column_of(fitted: Fitted, name: str) -> pd.Series:
    """A predictor as the caller gave it, for the fitted rows."""
    frame, names = fitted.dataset.frame, predictors(fitted)
    frames.require_columns([name], names, "this effect")
    if frame is not None:
        return frames.column_of(frame, name)
    return pd.Series(next(iter(fitted.dataset.blocks)).X[:, names.index(name)])
