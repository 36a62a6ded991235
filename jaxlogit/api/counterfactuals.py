"""The fitted rows, and what they would be had one predictor been different."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.api.fitted import Fitted
from jaxlogit.api.prediction import offset_columns, predictors
from jaxlogit.data import frames
from jaxlogit.data.chunks import weights_of, with_intercept
from jaxlogit.errors import DataError


class FittedRows:
    def __init__(self, fitted: Fitted, what: str) -> None:
        self.block = block = fitted.rows(what, dense=True)
        assert fitted.data is not None
        self.model, self.estimate, self.frame = fitted.model, fitted.estimate, fitted.data.frame
        self.names = predictors(fitted.model)
        self.weights = weights_of(block) * (1 if block.trials is None else block.trials)
        self.shares = self.weights / self.weights.sum()
        self.offset = 0.0 if block.offset is None else block.offset

    def column(self, name: str) -> pd.Series:
        """A predictor as the caller gave it."""
        frames.require_columns([name], self.names, "this effect")
        if self.frame is not None:
            return frames.column_of(self.frame, name)
        return pd.Series(self.block.X[:, self.names.index(name)])

    def is_continuous(self, name: str) -> bool:
        column = self.column(name)
        is_category = name in self.model.design.levels or frames.kind_of(column) == "label"
        return not is_category and len(column.unique()) > 2

    def exposure_values(self, name: str, values: Sequence[Any] | None) -> list[Any]:
        """The values to compare: those given, or else the levels with the reference first."""
        column = self.column(name)
        if values is None:
            values = self.model.design.levels.get(name)
        if values is None and len(column.unique()) == 2:
            values = sorted(column.unique().tolist())
        if values is None or np.ndim(np.asarray(values, object)) != 1 or len(values) < 2:
            raise DataError(
                f"Say which values of {name!r} to compare, as in values=[20, 30], "
                "or use marginal_effects()."
            )
        return list(values)

    def had(self, name: str, values: Any) -> np.ndarray:
        """Every row, with a column for each coefficient, had `name` taken these values."""
        if name in offset_columns(self.model):
            raise DataError(
                f"{name!r} is also the offset, which is held fixed. Fit without the offset."
            )
        if self.frame is not None:
            X = self.model.design.matrix(self.frame.assign(**{name: values}))
        else:
            X = np.array(self.block.X)
            X[:, self.names.index(name)] = frames.as_numbers(pd.Series(values), name)
        X = with_intercept(X, self.model.intercept)
        if not (np.isfinite(X).all() and self.estimate.is_estimable(X).all()):
            raise DataError(
                f"The model cannot say what happens when {name!r} changes alone: the value is "
                "missing, or needs a redundant column, as with an empty cell of an interaction."
            )
        return X

    def rates(self, name: str) -> np.ndarray:
        """∂X/∂column, by central differences: a formula's transforms are not JAX functions."""
        design, aliased = self.model.design, self.estimate.aliased
        uses = {
            term: list(design.terms[term])
            for term, read in design.variables.items()
            if name in read
        }
        if list(uses) == [name] and name not in offset_columns(self.model) and not aliased.any():
            return np.tile(np.eye(1, len(aliased), uses[name][0]), (len(self.shares), 1))
        values = frames.as_numbers(self.column(name), name)
        step = np.full(len(values), 1e-5 * values.std())
        if values.min() >= 0 or values.max() <= 0:  # a logarithm or a root bends fast near zero
            step = np.where(values == 0, step, np.minimum(step, 1e-5 * np.abs(values)))

        def differences(step: np.ndarray) -> np.ndarray:
            # A transform need not exist beyond the data, so the extreme rows look one way only.
            above, below = np.clip([values + step, values - step], values.min(), values.max())
            return (self.had(name, above) - self.had(name, below)) / (above - below)[:, None]

        # At a jump or an infinite slope the difference depends on the step. Between jumps it is 0.
        fine, coarse = differences(step), differences(2 * step)
        unsteady = np.abs(fine - coarse).sum(axis=0) > 1e-2 * np.abs(fine).sum(axis=0)
        if unsteady.any() or any(not (fine[:, j].any() or aliased[j].all()) for j in uses.values()):
            raise DataError(f"The model has a step or an infinite slope in {name!r}. Use risks().")
        return fine
