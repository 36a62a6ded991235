"""Rows to predict at: some columns vary, and the others are held at typical values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.data import frames
from jaxlogit.data.per_row import column_values
from jaxlogit.errors import DataError
from jaxlogit.inference.effects.counterfactuals import FittedRows
from jaxlogit.inference.fitted import Fitted


class Scenarios(FittedRows):
    def __init__(self, fitted: Fitted) -> None:
        super().__init__(fitted, "This plot")
        self.outcome = self.model.family.outcome

    def column(self, name: str) -> pd.Series:
        if name not in self.names:
            raise DataError(f"The model has no predictor {name!r}. It has {self.names[:12]}.")
        return super().column(name)

    def numbers(self, name: str) -> np.ndarray:
        """NaN at a gap, which a formula may have filled."""
        column = self.column(name)
        return column_values(column, None, len(column), name, numeric=True, allow_missing=True)

    def levels(self, name: str) -> list[Any] | None:
        """The values of a category or a two-valued column, and None for a continuous one."""
        column, known = self.column(name), self.model.design.levels
        if name in known:
            return list(known[name])
        if frames.kind_of(column) != "number" or column.nunique() <= 2:
            return sorted(column.unique().tolist())
        return None

    def span(self, name: str) -> tuple[float, float]:
        values = self.numbers(name)[self.weights > 0]
        return np.nanmin(values), np.nanmax(values)

    def held(self, varying: list[str], at: Mapping[str, Any] | None) -> dict[str, Any]:
        """The value of every other predictor: from `at`, or else its median or commonest level."""
        others, at = [name for name in self.names if name not in varying], dict(at or {})
        if unknown := [name for name in at if name not in others]:
            raise DataError(f"at can hold only the other predictors {others[:12]}, not {unknown}.")
        return {name: at[name] if name in at else self._typical(name) for name in others}

    def rows(self, varying: Mapping[str, Any], held: Mapping[str, Any]) -> Any:
        table = pd.DataFrame({**varying, **held})[self.names]
        return table.to_numpy(float) if self.frame is None else table

    def held_offset(self, given: float | None) -> float | None:
        """Zero by default, for a model that has an offset."""
        if given is None:
            return 0.0 if self.model.has_offset else None
        return float(given)

    def _typical(self, name: str) -> Any:
        if self.levels(name) is None:
            return float(self.quantiles(name, [0.5])[0])
        codes, values = pd.factorize(self.column(name), sort=True)
        return values[np.bincount(codes, self.weights).argmax()]
