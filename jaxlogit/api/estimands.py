"""What a fit and its bootstrap both offer: any function of the coefficients, with its interval."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.api import prediction, scales
from jaxlogit.api.contrasts import as_estimand
from jaxlogit.api.counterfactuals import FittedRows
from jaxlogit.api.fitted import Fitted
from jaxlogit.data.chunks import with_intercept
from jaxlogit.errors import DataError
from jaxlogit.inference import effects
from jaxlogit.runtime.memory import require_memory
from jaxlogit.runtime.precision import in_float64
from jaxlogit.runtime.threads import batches
from jaxlogit.storage import Stored


@dataclass(frozen=True, eq=False, repr=False)
class Risks:
    """Risks if everyone had each level of the exposure, and comparisons with the first level."""

    risks: pd.DataFrame
    ratios: pd.DataFrame
    differences: pd.DataFrame

    def __repr__(self) -> str:
        return "\n\n".join(map(str, vars(self).values()))

    def _repr_html_(self) -> str:
        return "".join(table.to_html() for table in vars(self).values())


@dataclass(frozen=True, eq=False, repr=False)
class Effects(Stored, abc.ABC):
    """`method` is "wald" on a fit; on a bootstrap, "bca", "percentile", "basic" or "debiased"."""

    _fitted: Fitted

    @abc.abstractmethod
    def conf_int(self, method: str | None = None, level: float = 0.95) -> pd.DataFrame: ...

    @abc.abstractmethod
    def _infer(
        self, estimand: effects.Estimand, method: str | None, level: float, rows_vary: bool = False
    ) -> pd.DataFrame:
        """The columns estimate, se, lower and upper, and any that the method adds.

        With `rows_vary` the estimand is a mean over the fitted rows, which are a sample too.
        """

    def odds_ratios(
        self, method: str | None = None, level: float = 0.95, per: Mapping[str, float] | None = None
    ) -> pd.DataFrame:
        """exp(coefficient) with its interval. `per={"lwt": 10}` gives it for ten units of lwt."""
        fitted = self._fitted
        scales.require_odds(fitted)
        table = self.conf_int(method, level)
        table.insert(0, "odds_ratio", fitted.coef)
        table = scales.exponentiate(fitted, table, per)
        table[["lower", "upper"]] = np.sort(table[["lower", "upper"]], axis=1)  # for negative units
        return table

    @in_float64
    def contrast(
        self,
        what: Mapping[str, Any] | Callable,
        *,
        odds_ratio: bool = False,
        method: str | None = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """A combination such as {"smoke": 1, "smoke:age": 30}, a dict of such by name, or a JAX
        function of the coefficients, which it may index by name or use as an array.

        With `odds_ratio`, the result is computed on the log scale and then exponentiated.
        """
        if odds_ratio:
            scales.require_odds(self._fitted)
        estimand, index = as_estimand(self._fitted, what)
        table = self._infer(estimand, method, level).set_axis(index)
        return scales.from_log_scale(table, "odds_ratio") if odds_ratio else table

    @in_float64
    def risks(
        self,
        exposure: str,
        values: Sequence[Any] | None = None,
        *,
        method: str | None = None,
        level: float = 0.95,
        fixed_covariates: bool = False,
    ) -> Risks:
        """Standardised risks: the mean prediction with `exposure` set to each of its `values`.

        The other predictors keep the values that they have in the fitted rows. Intervals are
        for the population that those rows were drawn from or, with `fixed_covariates`, for them.
        """
        rows, family = FittedRows(self._fitted, "risks()"), self._fitted.model.family
        values = rows.exposure_values(exposure, values)
        first = _compact(rows.had(exposure, values[0]))
        require_memory(16.0 * len(values) * first.size, "these risks", "Give fewer values.")
        scenarios = [first, *(_compact(rows.had(exposure, value)) for value in values[1:])]
        estimand = effects.StandardisedRisks(rows.model, scenarios, rows.offset, rows.shares)
        table = self._infer(estimand, method, level, not fixed_covariates)
        levels, others = (
            family.by_event(pd.Index(some, name=exposure), True) for some in (values, values[1:])
        )
        start, middle = len(levels), len(levels) + len(others)
        return Risks(
            scales.from_log_odds(table.iloc[:start].set_axis(levels), "risk"),
            scales.from_log_scale(table.iloc[start:middle].set_axis(others), "risk_ratio"),
            table.iloc[middle:].set_axis(others).rename(columns={"estimate": "risk_difference"}),
        )

    @in_float64
    def marginal_effects(
        self,
        columns: str | Sequence[str] | None = None,
        *,
        method: str | None = None,
        level: float = 0.95,
        fixed_covariates: bool = False,
    ) -> pd.DataFrame:
        """The mean change in probability per unit of each continuous column, through every term
        that uses it. By default, all numeric columns with more than two values.

        `fixed_covariates` is as for `risks`.
        """
        rows = FittedRows(self._fitted, "marginal_effects()")
        if columns is None:
            columns = list(filter(rows.is_continuous, rows.names))
        columns = [columns] if isinstance(columns, str) else list(columns)
        if not columns or not all(map(rows.is_continuous, columns)):
            raise DataError(
                "Marginal effects need continuous columns. For categories, use risks()."
            )
        X = with_intercept(rows.block.X, rows.model.intercept)
        rates = [_compact(rows.rates(name)) for name in columns]
        estimand = effects.MeanSlopes(rows.model, X, rates, rows.offset, rows.shares)
        table = self._infer(estimand, method, level, not fixed_covariates)
        index = rows.model.family.by_event(pd.Index(columns), first=False)
        index = index.swaplevel() if isinstance(index, pd.MultiIndex) else index
        return table.set_axis(index).rename(columns={"estimate": "effect"})

    @in_float64
    def predict_interval(
        self, new: Any = None, *, offset: Any = None, method: str | None = None, level: float = 0.95
    ) -> pd.DataFrame:
        """Predicted probabilities with intervals, which are computed on the log-odds scale."""
        model, n_events = self._fitted.model, len(self._fitted.model.family.events)
        X, offset, index = prediction.new_rows(self._fitted, new, offset)
        offset = np.zeros(X.shape[0]) if offset is None else offset
        is_known = ~np.isnan(X.sum(axis=1) + offset)
        if not len(known := np.flatnonzero(is_known)):
            raise DataError("There is no complete row to give an interval for.")
        tables = []
        for some in batches(len(known), 8.0 * n_events * self._cells_for_each_value, 2**26):
            rows = with_intercept(X[known[some]], model.intercept), offset[known[some]]
            tables.append(self._infer(effects.PredictedLogOdds(model, *rows), method, level))
        places = np.repeat(is_known, n_events)
        table = pd.concat(tables).set_axis(np.flatnonzero(places)).reindex(range(len(places)))
        table = table.set_axis(model.family.by_event(index, first=False))
        return scales.from_log_odds(table, "probability")

    @property
    def _cells_for_each_value(self) -> int:
        return 3 * self._fitted.model.size


def _compact(X: np.ndarray) -> Any:
    """Sparse if that saves much, as it does with a factor of many levels."""
    if X.size < 2**17 or np.count_nonzero(X) > X.size / 8:
        return X
    from scipy.sparse import csr_array

    return csr_array(X)
