"""Several columns as one label, such as a class within its school."""

from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.data import frames
from jaxlogit.data.per_row import column_values


def names_columns(value: Any, table: Any) -> bool:
    """Whether `value` lists column names. With a name for each row, it is their labels."""
    is_listed = isinstance(value, list | tuple) and len(value) > 0
    if not (is_listed and frames.is_frame(table) and all(isinstance(v, str) for v in value)):
        return False
    return len(value) != len(frames.as_pandas(table))


def crossed(names: Any, table: Any, role: str) -> np.ndarray:
    """A code for each combination of values, and NaN where one is missing."""
    frame = frames.as_pandas(table)
    codes, missing = np.zeros(len(frame), np.int64), np.zeros(len(frame), bool)
    for name in names:
        own, labels = pd.factorize(column_values(name, frame, len(frame), role, allow_missing=True))
        codes, missing = pd.factorize(codes * (len(labels) + 1) + own)[0], missing | (own < 0)
    return np.where(missing, np.nan, codes)
