"""What a fit and its bootstrap both offer: any function of the coefficients, with its interval."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jax.tree_util import Partial
from scipy.special import expit

from jaxlogit.data import frames
from jaxlogit.data.limits import require_memory
from jaxlogit.errors import DataError
from jaxlogit.inference import effects
from jaxlogit.inference.by_row import log_chance_function
from jaxlogit.inference.rows import weights_of, with_intercept
from jaxlogit.model import options, prediction
from jaxlogit.model.contrasts import as_function
from jaxlogit.model.fitted import Fitted
from jaxlogit.model.precision import in_float64


@dataclass(frozen=True)
class Risks:
    """Risks if everyone had each level of the exposure, and comparisons with the first level."""

    risks: pd.DataFrame
    ratios: pd.DataFrame
    differences: pd.DataFrame

    def __repr__(self) -> str:
        return "\n\n".join(map(str, vars(self).values()))

    def _repr_html_(self) -> str:
        return "".join(table.to_html() for table in vars(self).values())


class Effects(abc.ABC):
    """`method` is "wald" on a fit, and "percentile", "basic" or "bca" on a bootstrap."""

    _fitted: Fitted

    @abc.abstractmethod
    def conf_int(self, method: str | None = None, level: float = 0.95) -> pd.DataFrame: ...

    @abc.abstractmethod
    def _infer(self, function: Partial, method: str | None, level: float) -> pd.DataFrame:
        """The columns estimate, se, lower and upper for each value, and any that the method adds."""

    def odds_ratios(
        self, method: str | None = None, level: float = 0.95, per: Mapping[str, float] | None = None
    ) -> pd.DataFrame:
        """exp(coefficient) with its interval. `per={"lwt": 10}` gives it for ten units of lwt."""
        fitted = self._fitted
        _require_odds(fitted)
        table = self.conf_int(method, level)
        table.insert(0, "odds_ratio", fitted.reported(fitted.coef) + fitted.blank)
        table = exponentiate(fitted, table, per)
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
        function, index = as_function(self._fitted, what)
        table = self._infer(function, method, level).set_axis(index)
        if odds_ratio:
            _require_odds(self._fitted)
        return _from_log_scale(table, "odds_ratio") if odds_ratio else table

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
        column = prediction.column_of(fitted, exposure)
        if values is None:
            values = fitted.dataset.design.levels.get(exposure)
            if values is None and column.nunique() == 2:
                values = sorted(column.unique().tolist())
        if values is None or len(values) < 2:
            raise DataError(
                f"Say which values of {exposure!r} to compare, as in values=[20, 30], "
                "or use marginal_effects()."
            )
        require_memory(
            32.0 * len(values) * len(shares) * fitted.coef.size, "these risks", "Give fewer values."
        )
        scenarios = np.stack([prediction.counterfactual(fitted, exposure, v) for v in values])
        function = Partial(effects.standardised_risks, link, events, scenarios, offset, shares)
        table = self._infer(function, method, level)
        levels, others = (
            self._by_class(pd.Index(list(v), name=exposure)) for v in (values, values[1:])
        )
        start, middle = len(levels), len(levels) + len(others)
        return Risks(
            _from_log_odds(table.iloc[:start].set_axis(levels), "risk"),
            _from_log_scale(table.iloc[start:middle].set_axis(others), "risk_ratio"),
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
        fitted, design = self._fitted, self._fitted.dataset.design
        link, events, offset, shares = _population(fitted, "marginal_effects()")
        if columns is None:
            used = dict.fromkeys(name for names in design.variables.values() for name in names)
            columns = [name for name in used if _is_continuous(fitted, name)]
        columns = [columns] if isinstance(columns, str) else list(columns)
        if not columns or not all(_is_continuous(fitted, name) for name in columns):
            raise DataError(
                "Marginal effects need continuous columns. For categories, use risks()."
            )
        X, tables = with_intercept(fitted.rows("").X, fitted.spec.intercept), []
        for name in columns:
            rates = _rates(fitted, name)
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
        function = Partial(
            effects.predicted_log_odds, link, _events(fitted), X, 0.0 if offset is None else offset
        )
        if fitted.spec.n_classes is not None:
            index = pd.MultiIndex.from_product(
                [index, _classes(fitted)], names=[index.name, "class"]
            )
        return _from_log_odds(self._infer(function, method, level).set_axis(index), "probability")

    def _by_class(self, index: pd.Index) -> pd.Index:
        if self._fitted.spec.n_classes is None:
            return index
        return pd.MultiIndex.from_product(
            [_classes(self._fitted), index], names=["class", index.name]
        )


def exponentiate(
    fitted: Fitted, logs: pd.DataFrame, per: Mapping[str, float] | None
) -> pd.DataFrame:
    """From rows of coefficients to odds ratios, without the intercept."""
    names = fitted.dataset.design.names
    units = np.ones(len(names))
    for name, size in (per or {}).items():
        if isinstance(size, str) or not (np.isfinite(size) and size != 0):
            raise DataError(f"per[{name!r}] must be a number other than zero, not {size!r}.")
        units[options.position(name, names)] = size
    with np.errstate(over="ignore"):
        ratios = pd.DataFrame(
            np.exp(logs.to_numpy().T * fitted.by_reported(units)).T, logs.index, logs.columns
        )
    return ratios.loc[fitted.by_reported(np.arange(len(names)) >= fitted.spec.intercept)]


def _require_odds(fitted: Fitted) -> None:
    if not fitted.spec.loss.has_odds:
        raise DataError(
            f"The coefficients of the {fitted.spec.loss.name} loss are not log-odds, so there are "
            "no odds ratios. Use conf_int() or risks()."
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


def _is_continuous(fitted: Fitted, name: str) -> bool:
    column = prediction.column_of(fitted, name)
    is_category = name in fitted.dataset.design.levels or frames.kind_of(column) == "label"
    return not is_category and column.nunique() > 2


def _rates(fitted: Fitted, name: str) -> np.ndarray:
    """∂X/∂column, by central differences, since a formula's transforms are not JAX functions."""
    values = frames.as_numbers(prediction.column_of(fitted, name), name)
    # A step never crosses zero, where a logarithm or a root would end.
    step = 1e-5 * np.where(values == 0, values.std(), np.minimum(values.std(), np.abs(values)))
    above, below = values + step, np.where((values == 0) & (values.min() >= 0), 0, values - step)
    high, low = (prediction.counterfactual(fitted, name, side) for side in (above, below))
    if np.any(np.abs(high - low) > 0.05 * np.ptp(high, axis=0) + 1e-9 * np.abs(high)):
        raise DataError(f"The model has a step in {name!r}, so it has no slope. Use risks().")
    return (high - low) / (above - below)[:, None]


def _from_log_scale(table: pd.DataFrame, name: str) -> pd.DataFrame:
    with np.errstate(over="ignore"):
        table = _transformed(table, np.exp, np.exp)
    return table.rename(columns={"estimate": name, "se": "log_se"})


def _from_log_odds(table: pd.DataFrame, name: str) -> pd.DataFrame:
    def slope(x: Any) -> Any:
        return expit(x) * expit(-x)

    table = _transformed(table.drop(columns="p", errors="ignore"), expit, slope)
    return table.rename(columns={"estimate": name, "se": "log_odds_se"})


def _transformed(table: pd.DataFrame, function: Callable, slope: Callable) -> pd.DataFrame:
    errors = [side for side in ("lower", "upper") if f"{side}_error" in table]
    changes = {f"{side}_error": table[f"{side}_error"] * slope(table[side]) for side in errors}
    return table.assign(
        **changes, **{name: function(table[name]) for name in ("estimate", "lower", "upper")}
    )
