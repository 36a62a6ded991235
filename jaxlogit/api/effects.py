"""What a fit and its bootstrap both offer: any function of the coefficients, with its interval."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.data.chunks import as_stored, is_sparse, with_intercept
from jaxlogit.errors import DataError
from jaxlogit.families.family import Family
from jaxlogit.fitting.model import Model
from jaxlogit.inference import prediction
from jaxlogit.inference.effects import estimands, scales
from jaxlogit.inference.effects.contrasts import as_estimand
from jaxlogit.inference.effects.counterfactuals import FittedRows
from jaxlogit.inference.effects.odds_by_value import Comparisons, comparisons
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.wald_tests import with_bases_joined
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
    def conf_int(
        self, method: str | None = None, level: float = 0.95, *, terms: Any = None
    ) -> pd.DataFrame: ...

    @abc.abstractmethod
    def _infer(
        self,
        estimand: estimands.Estimand,
        method: str | None,
        level: float,
        rows_vary: bool = False,
    ) -> pd.DataFrame:
        """The columns estimate, se, lower and upper, and any that the method adds.

        With `rows_vary` the estimand is a mean over the fitted rows, which are a sample too.
        """

    def _infer_mean(
        self,
        build: Callable[[Fitted], estimands.Estimand],
        method: str | None,
        level: float,
        rows_vary: bool,
    ) -> pd.DataFrame:
        """`_infer`, for an estimand that is built from the fitted rows."""
        return self._infer(build(self._fitted), method, level, rows_vary)

    @property
    def _with_rows(self) -> Fitted:
        return self._fitted

    def odds_ratios(
        self,
        method: str | None = None,
        level: float = 0.95,
        per: Mapping[str, float] | None = None,
        *,
        of: str | None = None,
        by: Any = None,
        at: Any = None,
        reference: Any = None,
        terms: Any = None,
    ) -> pd.DataFrame:
        """exp(coefficient) with its interval. `per={"lwt": 10}` gives it for ten units of lwt.

        A spline has none. Its one row holds the `joint_p` of its columns.

        of: a column. Its odds ratios then come from its values, through interactions and splines.
        at, reference: the values to compare. By default each level against the first, or one unit
            above the median against the median.
        by: other columns to give the odds ratio at, or a dict of their values: by default their
            levels or quartiles. Any column that interacts with `of` is among them unasked.
        terms: only these terms or coefficients.
        """
        scales.require_odds(self._fitted)
        return self._ratio_table(method, level, per, terms, of, by, at, reference)

    def _ratio_table(
        self, method: str | None, level: float, per: Any, terms: Any, of: Any, *values: Any
    ) -> pd.DataFrame:
        """`values` are `by`, `at` and `reference`."""
        if of is not None:
            if not isinstance(of, str):
                raise DataError(f"of= takes one column's name, not {of!r}. Put others in by=.")
            if terms is not None:
                raise DataError("of= chooses the column already, so leave out terms=.")
            rows = FittedRows(self._with_rows, "odds_ratios(of=)")
            return self._compared(comparisons(rows, of, per, *values), method, level)
        if any(option is not None for option in values):
            raise DataError("by, at and reference need the column to compare, as in of='age'.")
        return with_bases_joined(self._fitted, self._ratios(method, level, per, terms))

    def risk_ratios(
        self,
        method: str | None = None,
        level: float = 0.95,
        per: Mapping[str, float] | None = None,
        *,
        of: str | None = None,
        by: Any = None,
        at: Any = None,
        reference: Any = None,
        terms: Any = None,
    ) -> pd.DataFrame:
        """As `odds_ratios`, where z is the log of the mean, as with loss="poisson"."""
        if not self._fitted.model.family.is_log_linear:
            raise DataError('These are not log risk ratios. Use risks(), or loss="poisson".')
        return self._ratio_table(method, level, per, terms, of, by, at, reference)

    def _ratios(self, method: str | None, level: float, per: Any, terms: Any) -> pd.DataFrame:
        fitted, model = self._fitted, self._fitted.model
        chosen = fitted.chosen(terms) & model.is_effect
        if terms is not None and not chosen.any():
            raise DataError("Only the formula's slopes have ratios. Use conf_int() for the others.")
        has_bounds = terms is None and np.isfinite(model.bounds).any() and chosen.any()
        labels = (
            model.index[chosen] if has_bounds else terms
        )  # which spares a bounded one's profile
        limits = np.full((len(chosen), 2), np.nan)
        limits[fitted.chosen(labels)] = self.conf_int(method, level, terms=labels)
        table = pd.DataFrame(np.column_stack([fitted.coef, limits]), model.index)
        table = scales.exponentiate(fitted, table, per).loc[chosen[model.is_effect]]
        table.iloc[:, 1:] = np.sort(table.iloc[:, 1:], axis=1)  # for negative units
        return table.set_axis([model.family.ratio, "lower", "upper"], axis=1)

    @in_float64
    def _compared(self, found: Comparisons, method: str | None, level: float) -> pd.DataFrame:
        model, (differences, index, reference) = self._fitted.model, found
        rows, outcomes = _on_outcomes(model, differences)
        count = len(rows) // len(differences)
        is_same = np.tile(~differences.any(axis=1), count)
        is_known = np.tile(self._fitted.estimate.is_estimable(differences), count)
        if not len(asked := np.flatnonzero(is_known & ~is_same)):
            raise DataError("No value differs from the reference in a way that the data can tell.")
        table = self._infer(estimands.Linear(rows[asked]), method, level)
        table = table.set_axis(asked).reindex(range(len(is_same)))
        table.loc[is_same, ["estimate", "se", "lower", "upper"]] = 0.0
        if outcomes is not None:
            index = _expanded(
                pd.MultiIndex.from_product(
                    [outcomes, range(len(index))], names=[outcomes.name, None]
                ),
                index,
            )
        return scales.from_log_scale(table.set_axis(index), str(model.family.ratio)).assign(
            reference=reference
        )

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
        exposure: str | Sequence[str],
        values: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None,
        *,
        by: Any = None,
        method: str | None = None,
        level: float = 0.95,
        fixed_covariates: bool = False,
    ) -> Risks:
        """Standardised risks: the mean prediction with `exposure` set to each of its `values`.

        The other predictors keep the values that they have in the fitted rows. Intervals are
        for the population that those rows were drawn from or, with `fixed_covariates`, for them.

        exposure: a column, or several, whose values are then crossed. `values` is then by name.
        by: one or several columns, or an array, whose subgroups are each averaged apart.
        """
        rows, family = FittedRows(self._with_rows, "risks()"), self._fitted.model.family
        _require_positive_mean(family)
        settings, n_events = rows.exposures(exposure, values), len(family.events)
        changes = settings.to_frame().to_dict("records")

        def of_subgroup(label: Any) -> list[pd.DataFrame]:
            # Each batch is compared with the first setting, so memory does not grow with them.
            cells = rows.block.X.size + 12 * family.n_outcomes * len(rows.weights)
            tables, places, start = [], [], 0
            for some in batches(len(changes) - 1, 8.0 * cells, 2**26):
                chosen = [changes[0], *changes[1:][some]]
                build = functools.partial(_risks, by, label, chosen)
                tables.append(self._infer_mean(build, method, level, not fixed_covariates))
                own, others = np.split(start + np.arange(len(tables[-1])), [n_events * len(chosen)])
                own = own.reshape(n_events, -1)[:, bool(start) :]
                places.append([own, *others.reshape(2, n_events, -1)])
                start += len(tables[-1])
            table = pd.concat(tables)
            indexes = (family.by_event(pd.RangeIndex(len(s)), True) for s in shown)
            return [
                table.iloc[np.hstack(parts).ravel()].set_axis(_expanded(index, names))
                for parts, index, names in zip(
                    zip(*places, strict=True), indexes, shown, strict=True
                )
            ]

        shown = (settings, settings[1:], settings[1:])
        risks, ratios, differences = _by_subgroup(rows, by, of_subgroup)
        return Risks(
            scales.to_mean(risks, "risk", family),
            scales.from_log_scale(ratios, "risk_ratio"),
            differences.rename(columns={"estimate": "risk_difference"}),
        )

    @in_float64
    def marginal_effects(
        self,
        columns: str | Sequence[str] | None = None,
        *,
        by: Any = None,
        method: str | None = None,
        level: float = 0.95,
        fixed_covariates: bool = False,
    ) -> pd.DataFrame:
        """The mean change in probability per unit of each continuous column, through every term
        that uses it. By default, all numeric columns with more than two values.

        `by` and `fixed_covariates` are as for `risks`.
        """
        rows = FittedRows(self._with_rows, "marginal_effects()")
        _require_positive_mean(rows.model.family)
        asked = (
            [columns] if isinstance(columns, str) else rows.names if columns is None else columns
        )
        chosen = list(filter(rows.is_continuous, asked))
        if not chosen or (columns is not None and len(chosen) < len(asked)):
            raise DataError(
                "Marginal effects need continuous columns. For categories, use risks()."
            )
        index = rows.model.family.by_event(scales.labels(*chosen), first=False)
        index = index.swaplevel() if isinstance(index, pd.MultiIndex) else index

        def of_subgroup(label: Any) -> list[pd.DataFrame]:
            build = functools.partial(_slopes, by, label, chosen)
            table = self._infer_mean(build, method, level, not fixed_covariates)
            table.index, table.columns = index, scales.labels("effect", *table.columns.tolist()[1:])
            return [table]

        return _by_subgroup(rows, by, of_subgroup)[0]

    @in_float64
    def predict_interval(
        self,
        new: Any = None,
        *,
        offset: Any = None,
        method: str | None = None,
        level: float = 0.95,
        population: bool = False,
    ) -> pd.DataFrame:
        """Predicted probabilities with intervals, which are computed on the log-odds scale.

        With random effects they are population-averaged, so known groups need `population`.
        """
        if prediction.known_groups(self._fitted, new, population) is not None:
            raise DataError(
                "These rows are in fitted groups, whose predictions have no interval. Pass "
                "population=True for population-averaged risks, or see .random_effects."
            )
        model, n_events = self._fitted.model, len(self._fitted.model.family.events)
        X, offset, index = prediction.new_rows(self._fitted, new, offset)
        offset = np.zeros(X.shape[0]) if offset is None else offset
        is_known = ~np.isnan(X.sum(axis=1) + offset)
        if not len(known := np.flatnonzero(is_known)):
            raise DataError("There is no complete row to give an interval for.")
        tables, family = [], model.family
        # A mean that stops short of 0 or 1 is far from linear in its own log-odds.
        by_z = family.n_predictors == 1 and family.scale == "odds" and not family.has_odds
        by_z &= family.mean_range not in (None, (0, 1)) or not family.is_likelihood
        for some in batches(len(known), 8.0 * n_events * self._cells_for_each_value, 2**26):
            rows = with_intercept(X[known[some]], model.intercept), offset[known[some]]
            tables.append(self._infer(estimands.PredictedLogOdds(model, *rows), method, level))
            if by_z:
                z = self._infer(estimands.Predictors(model, *rows), method, level)[
                    ["lower", "upper"]
                ]
                logs = family.log_chances(np.clip(z.to_numpy().T[:, None], -1e6, 1e6))
                tables[-1][["lower", "upper"]] = np.sort(logs[:, 1] - logs[:, 0], axis=0).T
        places = np.repeat(is_known, n_events)
        table = pd.concat(tables).set_axis(np.flatnonzero(places)).reindex(range(len(places)))
        table = table.set_axis(model.family.by_event(index, first=False))
        return scales.to_mean(table, "probability", family)

    @property
    def _cells_for_each_value(self) -> int:
        return 3 * self._fitted.model.size


def _require_positive_mean(family: Family) -> None:
    if family.scale == "identity":
        raise DataError("This mean can be negative, so it is no risk. Use contrast() on the terms.")


def _on_outcomes(model: Model, differences: np.ndarray) -> tuple[np.ndarray, pd.Index | None]:
    """The change in each log-odds from some changes of the columns, and whose log-odds they are."""
    predictors, outcomes = model.family.log_odds_of(np.asarray(differences.any(axis=0)))
    rows = model.from_predictors(predictors[:, None, :, None] * differences[:, None, :])
    return rows.reshape(-1, model.size), outcomes


def _risks(by: Any, label: Any, settings: list[dict], fitted: Fitted) -> estimands.Estimand:
    rows = FittedRows(fitted, "risks()").within(by, label)
    scenarios = [_compact(rows.had(changes)) for changes in settings]
    return estimands.StandardisedRisks(rows.model, scenarios, rows.offset, rows.shares, rows.among)


def _slopes(by: Any, label: Any, columns: Sequence[str], fitted: Fitted) -> estimands.Estimand:
    everyone = FittedRows(fitted, "marginal_effects()")
    rows = everyone.within(by, label)
    X, rates = as_stored(rows.block.X, rows.model.intercept), []
    for own in map(everyone.rates, columns):
        rates.append(_compact(own if by is None or own.shape[0] == 1 else own[rows.among]))
    return estimands.MeanSlopes(rows.model, X, rates, rows.offset, rows.shares, rows.among)


def _by_subgroup(
    rows: FittedRows, by: Any, find: Callable[[Any], list[pd.DataFrame]]
) -> list[pd.DataFrame]:
    """Each of the tables that `find` gives, with the subgroups' labels as its first levels."""
    if by is None:
        return find(None)
    labels = rows.subgroups(by)[1]
    found = zip(*map(find, labels), strict=True)
    return [pd.concat(tables, keys=list(labels), names=labels.names) for tables in found]


def _expanded(positions: pd.Index, index: pd.Index) -> pd.Index:
    """`positions`, whose last level counts along `index`, with that level's own labels."""
    chosen = index[np.array(positions.get_level_values(-1), int)]
    if positions.nlevels == 1:
        return chosen
    parts = [positions.to_frame(index=False).iloc[:, :-1], chosen.to_frame(index=False)]
    return pd.MultiIndex.from_frame(pd.concat(parts, axis=1))


def _compact(X: Any) -> Any:
    """Sparse if that saves much, as it does with a factor of many levels."""
    if is_sparse(X) or X.size < 2**17 or np.count_nonzero(X) > X.size / 8:
        return X
    from scipy.sparse import csr_array

    return csr_array(X)
