"""The fitted rows, had one predictor been different."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.api.fitted import Fitted
from jaxlogit.api.prediction import column_of, predictors
from jaxlogit.data import frames
from jaxlogit.data.chunks import with_intercept
from jaxlogit.errors import DataError


def is_continuous(fitted: Fitted, name: str) -> bool:
    column = column_of(fitted, name)
    is_category = name in fitted.dataset.design.levels or frames.kind_of(column) == "label"
    return not is_category and len(column.unique()) > 2


def exposure_values(fitted: Fitted, name: str, values: Sequence[Any] | None) -> list[Any]:
    """The values to compare: those given, or else the levels with the reference first."""
    column = column_of(fitted, name)
    if values is None:
        values = fitted.dataset.design.levels.get(name)
    if values is None and len(column.unique()) == 2:
        values = sorted(column.unique().tolist())
    if values is None or np.ndim(np.asarray(values, object)) != 1 or len(values) < 2:
        raise DataError(
            f"Say which values of {name!r} to compare, as in values=[20, 30], "
            "or use marginal_effects()."
        )
    return list(values)


def rows_with(fitted: Fitted, name: str, values: Any) -> np.ndarray:
    """Every fitted row, with a column for each coefficient, had `name` taken these values."""
    dataset = fitted.dataset
    if name == dataset.offset_column:
        raise DataError(
            f"{name!r} is also the offset, which is held fixed. Fit without the offset."
        )
    if dataset.frame is not None:
        X = dataset.design.matrix(dataset.frame.assign(**{name: values}))
    else:
        X = np.array(next(iter(dataset.blocks)).X)
        X[:, predictors(fitted).index(name)] = frames.as_numbers(pd.Series(values), name)
    X = with_intercept(X, fitted.spec.intercept)
    if not (np.isfinite(X).all() and fitted.is_estimable(X).all()):
        raise DataError(
            f"The model cannot say what happens when {name!r} changes alone: the value is missing, "
            "or needs a redundant column, as with an empty cell of an interaction."
        )
    return X


def rates(fitted: Fitted, name: str) -> np.ndarray:
    """∂X/∂column, by central differences, since a formula's transforms are not JAX functions."""
    values = frames.as_numbers(column_of(fitted, name), name)
    step = np.full(len(values), 1e-5 * values.std())
    if values.min() >= 0 or values.max() <= 0:  # a logarithm or a root bends ever faster near zero
        step = np.where(values == 0, step, np.minimum(step, 1e-5 * np.abs(values)))

    def differences(step: np.ndarray) -> np.ndarray:
        # A transform need not exist beyond the data, so the extreme rows look one way only.
        above, below = np.clip([values + step, values - step], values.min(), values.max())
        change = rows_with(fitted, name, above) - rows_with(fitted, name, below)
        return change / (above - below)[:, None]

    # At a jump or an infinite slope the difference depends on the step. Between jumps it is zero.
    fine, coarse = differences(step), differences(2 * step)
    unsteady = np.abs(fine - coarse).sum(axis=0) > 1e-2 * np.abs(fine).sum(axis=0)
    design, aliased = fitted.dataset.design, fitted.found.setup.aliased
    uses = [list(design.terms[term]) for term, read in design.variables.items() if name in read]
    if unsteady.any() or any(not (fine[:, j].any() or aliased[j].all()) for j in uses):
        raise DataError(f"The model has a step or an infinite slope in {name!r}. Use risks().")
    return fine
