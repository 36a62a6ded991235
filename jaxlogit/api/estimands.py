"""What a fit and its bootstrap both offer: any function of the coefficients, with its interval."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jax.tree_util import Partial

from jaxlogit.api import counterfactuals, options, prediction, scales
from jaxlogit.api.contrasts import as_function
from jaxlogit.api.fitted import Fitted
from jaxlogit.data.chunks import weights_of, with_intercept
from jaxlogit.errors import DataError
from jaxlogit.fitting.by_row import log_chance_function
from jaxlogit.inference import effects
from jaxlogit.runtime.memory import require_memory
from jaxlogit.runtime.precision import in_float64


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
class Effects(abc.ABC):
    """`method` is "wald" on a fit, and "percentile", "basic" or "bca" on a bootstrap."""

    _fitted: Fitted

    @abc.abstractmethod
    def conf_int(self, method: str | None = None, level: float = 0.95) -> pd.DataFrame: ...

    @abc.abstractmethod
    def _infer(self, function: Partial, method: str | None, level: float) -> pd.DataFrame:
        """The columns estimate, se, lower and upper, and any that the method adds."""

    def odds_ratios(
        self, method: str | None = None, level: float = 0.95, per: Mapping[str, float] | None = None
    ) -> pd.DataFrame:
        """exp(coefficient) with its interval. `per={"lwt": 10}` gives it for ten units of lwt."""
        fitted = self._fitted
        scales.require_odds(fitted)
        table = self.conf_int(method, level)
        table.insert(0, "odds_ratio", fitted.reported(fitted.coef) + fitted.blank)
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
        function, index = as_function(self._fitted, what)
        table = self._infer(function, method, level).set_axis(index)
        return scales.from_log_scale(table, "odds_ratio") if odds_ratio else table

    @in_float64
    def risks(
        self,
        exposure: str,
        values: Sequence[Any] | None = None,
        *,
        method: str | None = None,
        level: float = 0.95,
    ) -> Risks:
        """Standardised risks: the mean prediction with `exposure` set to each of its `values`.

        The other predictors keep the values that they have in the fitted rows.
        """
        fitted = self._fitted
        link, events, offset, shares = _population(fitted, "risks()")
        values = counterfactuals.exposure_values(fitted, exposure, values)
        require_memory(
            32.0 * len(values) * len(shares) * fitted.coef.size, "these risks", "Give fewer values."
        )
        scenarios = np.stack([counterfactuals.rows_with(fitted, exposure, v) for v in values])
        function = Partial(effects.standardised_risks, link, events, scenarios, offset, shares)
        table = self._infer(function, method, level)
        levels = self._by_class(pd.Index(values, name=exposure))
        others = self._by_class(pd.Index(values[1:], name=exposure))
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
    ) -> pd.DataFrame:
        """The mean change in probability per unit of each continuous column, through every term
        that uses it. By default, all numeric columns with more than two values."""
        fitted = self._fitted
        link, events, offset, shares = _population(fitted, "marginal_effects()")
        if columns is None:
            names = prediction.predictors(fitted)
            columns = [name for name in names if counterfactuals.is_continuous(fitted, name)]
        columns = [columns] if isinstance(columns, str) else list(columns)
        if not columns or not all(counterfactuals.is_continuous(fitted, name) for name in columns):
            raise DataError(
                "Marginal effects need continuous columns. For categories, use risks()."
            )
        X, tables = with_intercept(fitted.rows("marginal_effects()").X, fitted.spec.intercept), []
        for name in columns:
            rates = counterfactuals.rates(fitted, name)
            function = Partial(effects.mean_slope, link, events, X, rates, offset, shares)
            tables.append(
                self._infer(function, method, level).set_axis(self._by_class(pd.Index([name])))
            )
        return pd.concat(tables).rename(columns={"estimate": "effect"})

    @in_float64
    def predict_interval(
        self, new: Any = None, *, offset: Any = None, method: str | None = None, level: float = 0.95
    ) -> pd.DataFrame:
        """Predicted probabilities with intervals, which are computed on the log-odds scale."""
        fitted = self._fitted
        X, offset, index = prediction.new_rows(fitted, new, offset)
        need = 32.0 * X.shape[0] * fitted.coef.size * (fitted.spec.n_classes or 2)
        require_memory(need, "these intervals", "Ask for fewer rows at a time.")
        X, link = with_intercept(X, fitted.spec.intercept), log_chance_function(fitted.spec.loss)
        offset = np.zeros(len(X)) if offset is None else offset
        # One NaN would spread through the derivatives to every other row.
        known, events = ~np.isnan(X.sum(axis=1) + offset), _events(fitted)
        if not known.any():
            raise DataError("There is no complete row to give an interval for.")
        offset = offset[known] if fitted.spec.n_classes is None else 0.0
        function = Partial(effects.predicted_log_odds, link, events, X[known], offset)
        places = np.repeat(known, len(events))
        table = self._infer(function, method, level).set_axis(np.flatnonzero(places))
        if fitted.spec.n_classes is not None:
            names = [index.name, "class"]
            index = pd.MultiIndex.from_product([index, _classes(fitted)], names=names)
        table = table.reindex(range(len(places))).set_axis(index)
        return scales.from_log_odds(table, "probability")

    def _by_class(self, index: pd.Index) -> pd.Index:
        if self._fitted.spec.n_classes is None:
            return index
        return pd.MultiIndex.from_product(
            [_classes(self._fitted), index], names=["class", index.name]
        )


def _events(fitted: Fitted) -> np.ndarray:
    return np.array([1] if fitted.spec.n_classes is None else fitted.class_order)


def _classes(fitted: Fitted) -> list[Any]:
    return [fitted.dataset.outcome.labels[k] for k in fitted.class_order]


def _population(fitted: Fitted, what: str) -> tuple:
    options.require_dense(fitted.dataset, what)
    block = fitted.rows(what)
    weights = weights_of(block) * (1 if block.trials is None else block.trials)
    offset = 0.0 if block.offset is None else block.offset
    return log_chance_function(fitted.spec.loss), _events(fitted), offset, weights / weights.sum()
