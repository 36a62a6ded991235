"""What a fit and its bootstrap both offer: any function of the coefficients, with its interval."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from jaxlogit.errors import DataError
from jaxlogit.inference import prediction
from jaxlogit.inference.effects import scales, tables
from jaxlogit.inference.effects.contrasts import as_estimand
from jaxlogit.inference.effects.counterfactuals import FittedRows
from jaxlogit.inference.effects.estimands import Linear
from jaxlogit.inference.effects.odds_by_value import comparisons
from jaxlogit.inference.effects.source import Source
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.own_intervals import OwnIntervals
from jaxlogit.inference.resamples.intervals import limits_table
from jaxlogit.reports.estimates import Caption, Estimates
from jaxlogit.reports.labels import chosen_coefficients
from jaxlogit.reports.risks import Risks
from jaxlogit.reports.summary import method_name, with_bases_joined
from jaxlogit.runtime.precision import in_float64
from jaxlogit.storage import Stored

_OWN_METHODS = ("wald", "profile")


@dataclass(frozen=True, eq=False, repr=False)
class Effects(Stored, abc.ABC):
    """`method` is "wald" on a fit; on a bootstrap, "bca", "percentile", "basic" or "debiased"."""

    _fitted: Fitted

    @property
    @abc.abstractmethod
    def _source(self) -> Source:
        """Of its intervals."""

    def _finished(
        self, table: pd.DataFrame, title: str, method: str | None, level: float, **about: Any
    ) -> Estimates:
        source = self._source
        name = method_name(source.name_of(method))
        name += "" if isinstance(source, OwnIntervals) else " bootstrap"
        caption = Caption(title, level, name, **about)
        return caption(source.named(table, method), self._fitted.model)

    def _wald_unless_resampled(self, method: str | None) -> str | None:
        """For what a fit has no other interval of, though its coefficients may have."""
        return method or ("wald" if isinstance(self._source, OwnIntervals) else None)

    def _not_profiled(self, method: str | None) -> str | None:
        """Only a linear contrast has a profile, so Firth's default is Wald's for the rest."""
        return "wald" if method is None and self._source.default == "profile" else method

    @in_float64
    def _limits(self, method: str | None, level: float, terms: Any) -> Estimates:
        model = self._fitted.model
        chosen = chosen_coefficients(model, terms)
        index = model.index if terms is None else model.index[chosen]
        table = limits_table(self._source.limits(method, level, chosen), index)
        centres = pd.Series(self._source.centre(method).coef[chosen], index, name="coef")
        return self._finished(table, "Coefficients", method, level, per={}, centres=centres)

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
    ) -> Estimates:
        """exp(coefficient) with its interval. `per={"lwt": 10}` gives it for ten units of lwt.

        A spline has none, and nor has x + I(x**2). One row holds the `joint_p` of its columns.

        of: a column. Its odds ratios then come from its values, through interactions and splines.
        at, reference: the values to compare. By default each level against the first, or one unit
            above the median against the median.
        by: other columns to give the odds ratio at, or a dict of their values: by default their
            levels or quartiles. Any column that interacts with `of` is among them unasked.
            The result then prints a test of the interaction with each.
        terms: only these terms or coefficients.
        """
        scales.require_odds(self._fitted)
        return self._ratio_table(method, level, per, terms, of, by, at, reference)

    @in_float64
    def _ratio_table(
        self, method: str | None, level: float, per: Any, terms: Any, of: Any, *values: Any
    ) -> Estimates:
        """`values` are `by`, `at` and `reference`."""
        source, model = self._source, self._fitted.model
        title = f"{model.family.ratio}s".replace("_", " ").capitalize()
        if of is not None:
            if not isinstance(of, str):
                raise DataError(f"of= takes one column's name, not {of!r}. Put others in by=.")
            if terms is not None:
                raise DataError("of= chooses the column already, so leave out terms=.")
            found = comparisons(FittedRows(source.with_rows, "odds_ratios(of=)"), of, per, *values)
            table = tables.ratios_by_value(source, found, method, level)
            tested = OwnIntervals(self._fitted).centre(method if method in _OWN_METHODS else None)
            tests, against = tables.interaction_tests(tested, found), ((of, found.reference),)
            return self._finished(table, title, method, level, against=against, tests=tests)
        if any(option is not None for option in values):
            raise DataError("by, at and reference need the column to compare, as in of='age'.")
        chosen = chosen_coefficients(model, terms)
        if terms is not None and not (chosen & model.is_effect).any():
            raise DataError("Only the formula's slopes have ratios. Use conf_int() for the others.")
        ratios = tables.coefficient_ratios(source, method, level, per, chosen)
        ratios = with_bases_joined(self._fitted, ratios)
        return self._finished(ratios, title, method, level, per=scales.checked_units(per))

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
    ) -> Estimates:
        """As `odds_ratios`, where z is the log of the mean, as with loss="poisson"."""
        if not self._fitted.model.family.is_log_linear:
            raise DataError('These are not log risk ratios. Use risks(), or loss="poisson".')
        return self._ratio_table(method, level, per, terms, of, by, at, reference)

    @in_float64
    def contrast(
        self,
        what: Mapping[str, Any] | Callable,
        *,
        odds_ratio: bool = False,
        method: str | None = None,
        level: float = 0.95,
    ) -> Estimates:
        """A combination such as {"smoke": 1, "smoke:age": 30}, a dict of such by name, or a JAX
        function of the coefficients, which it may index by name or use as an array.

        With `odds_ratio`, the result is computed on the log scale and then exponentiated.
        """
        if odds_ratio:
            scales.require_odds(self._fitted)
        estimand, index = as_estimand(self._fitted, what)
        table = self._source.infer(estimand, method, level).set_axis(index)
        table = scales.from_log_scale(table, "odds_ratio") if odds_ratio else table
        method = method if isinstance(estimand, Linear) else self._not_profiled(method)
        return self._finished(table, "Contrasts", method, level)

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
        rows_vary = not fixed_covariates
        found, reference = tables.risks(
            self._source, exposure, values, by, method, level, rows_vary
        )
        method, about = self._wald_unless_resampled(method), {"against": reference}
        risks = self._finished(found[0], "Standardised risks", method, level)
        ratios = self._finished(found[1], "Risk ratios", method, level, **about)
        differences = self._finished(found[2], "Risk differences", method, level, **about)
        captions = risks._caption, ratios._caption, differences._caption
        return Risks(risks, ratios, differences, captions)

    @in_float64
    def marginal_effects(
        self,
        columns: str | Sequence[str] | None = None,
        *,
        by: Any = None,
        method: str | None = None,
        level: float = 0.95,
        fixed_covariates: bool = False,
    ) -> Estimates:
        """The mean change in probability with each column, through every term that uses it.

        For a continuous column that is the slope. For a category or a column of two values, it is
        the difference between each level and the reference, as in `risks`.

        `by` and `fixed_covariates` are as for `risks`.
        """
        rows_vary = not fixed_covariates
        table, changes = tables.marginal_effects(
            self._source, columns, by, method, level, rows_vary
        )
        method = self._wald_unless_resampled(method)
        return self._finished(table, "Average marginal effects", method, level, changes=changes)

    @in_float64
    def predict_interval(
        self,
        new: Any = None,
        *,
        offset: Any = None,
        method: str | None = None,
        level: float = 0.95,
        population: bool = False,
    ) -> Estimates:
        """Predicted probabilities with intervals, which are computed on the log-odds scale.

        With random effects they are population-averaged, so known groups need `population`.
        """
        if prediction.known_groups(self._fitted, new, population) is not None:
            raise DataError(
                "These rows are in fitted groups, whose predictions have no interval. Pass "
                "population=True for population-averaged risks, or see .random_effects."
            )
        table = tables.predictions(self._source, new, offset, method, level)
        return self._finished(table, "Predictions", self._not_profiled(method), level)
