"""Each row's influence on a fit."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from jaxlogit.errors import DataError
from jaxlogit.storage import Stored


@dataclass(frozen=True, eq=False, repr=False)
class Influence(Stored, tag="influence"):
    """A row for each fitted row or, with `freq_weights`, for one copy of it."""

    effects: pd.DataFrame  # the coefficients with the row minus those without, to first order
    leave_one_out: pd.DataFrame | None  # the coefficients of an exact refit without the row
    _table: pd.DataFrame | None

    @property
    def table(self) -> pd.DataFrame:
        """leverage, pearson_residual, deviance_residual and cooks_distance, as R gives them."""
        if self._table is None:
            raise DataError(
                "Leverage and residuals need a binary likelihood or a Poisson model, with no L1, "
                "L2 or custom penalty. Use .effects, or .leave_one_out."
            )
        return self._table

    leverage = property(lambda self: self.table["leverage"])
    pearson_residual = property(lambda self: self.table["pearson_residual"])
    deviance_residual = property(lambda self: self.table["deviance_residual"])
    cooks_distance = property(lambda self: self.table["cooks_distance"])

    def __repr__(self) -> str:
        return repr(self.effects if self._table is None else self._table)

    def _repr_html_(self) -> Any:
        return (self.effects if self._table is None else self._table).to_html(max_rows=20)
