"""Labels that put rows into groups: clusters, strata and the like. There may be millions."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.data.frames import first_row
from jaxlogit.data.levels import (
    LabelCounter,
    is_non_label,
    near_duplicates,
    non_labels,
    refuse_mixed_types,
    truth_of,
)
from jaxlogit.errors import DataError


def holds_text(values: pd.Series) -> bool:
    """Whether the type allows text, which spares numbers a look at each label."""
    dtype = values.dtype
    held = dtype.categories.dtype if isinstance(dtype, pd.CategoricalDtype) else dtype
    return held.kind not in "biufcmM"


def refuse_non_labels(values: pd.Series, labels: Iterable[Any], what: str) -> None:
    """Rows whose label was lost do not belong together."""
    if wrong := [label for label in labels if is_non_label(label)]:
        rows = {label: first_row(values, values.isin([label]).to_numpy()) for label in wrong}
        raise non_labels(what, rows)


def refuse_near_duplicates(labels: Any, what: str) -> None:
    refuse_mixed_types(labels, what)
    if shown := near_duplicates(labels):
        raise DataError(
            f"{what} has labels that differ only in letter case or surrounding spaces: {shown}. "
            "To merge them, clean the column, as with .str.strip().str.lower(). "
            "To keep them apart, pass it as a pandas Categorical."
        )


def group_labels(values: pd.Series, what: str) -> np.ndarray:
    """The checked labels as a new array, with yes and no spelled once, as in a predictor."""
    if not holds_text(values):
        return values.to_numpy(copy=True)
    try:
        labels = values.dropna().unique().tolist()
    except (TypeError, NotImplementedError) as error:
        raise DataError(f"{what} must hold one number or label in each row: {error}") from error
    refuse_non_labels(values, labels, what)
    result = values.to_numpy(copy=True)
    if isinstance(values.dtype, pd.CategoricalDtype):
        return result
    if sum(isinstance(label, str) and truth_of(label) is not None for label in labels) > 1:
        present, tally = values.notna().to_numpy(), LabelCounter(what)
        tally.add(values.loc[present])
        levels = tally.levels()
        labels = levels.labels
        result[present] = np.array(labels, object)[levels.codes(values.loc[present])]
    refuse_near_duplicates(labels, what)
    return result
