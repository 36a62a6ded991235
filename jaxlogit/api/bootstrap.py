"""The bootstrap of a fit."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxlogit.api.effects import Effects
from jaxlogit.checks import require_choice, require_level
from jaxlogit.errors import DataError
from jaxlogit.fitting.refit import Refits
from jaxlogit.inference.covariance import sandwich
from jaxlogit.inference.effects import estimands
from jaxlogit.inference.influence import weight_derivative
from jaxlogit.inference.resamples import expansion, intervals, plans
from jaxlogit.inference.resamples.debiased import debiased
from jaxlogit.inference.resamples.plans import Recipe, count_endings, on_population
from jaxlogit.inference.resamples.schemes import Population
from jaxlogit.reports.report import Report
from jaxlogit.reports.summary import summarise
from jaxlogit.runtime.memory import require_memory
from jaxlogit.runtime.precision import in_float64
from jaxlogit.runtime.threads import batches

if TYPE_CHECKING:
    from jaxlogit.api.result import Fit


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Effects):
    """Refits of resampled data. Made by `Fit.bootstrap`.

    In a separated resample, diverging terms are ±inf and count in the tails, and the others take
    their limits. A term without data, or whose sign is not determined, is NaN and left out.
    """

    fit: "Fit"
    _group: Population
    _refits: Refits
    scheme: str
    _recipe: Recipe | None = None  # without it, means are over the fitted rows

    @property
    def coef(self) -> pd.DataFrame:
        """A row for each resample."""
        return pd.DataFrame(self._draws, columns=self._fitted.model.index, copy=True)

    @property
    def status(self) -> np.ndarray:
        """A `Status` code for each resample."""
        return self._refits.status.copy()

    @property
    def n_resamples(self) -> int:
        return len(self._refits.status)

    @property
    def counts(self) -> dict[str, int]:
        """How many resamples converged, were separated, were rank-deficient, or failed."""
        return count_endings(self._refits.status)

    @property
    def selection_frequency(self) -> Any:
        """Under L1 or an elastic net, the share of resamples that keep each coefficient."""
        fitted = self._fitted
        if not fitted.model.has_l1:
            raise DataError("Only jl.L1 and jl.ElasticNet select terms. Use conf_int().")
        kept = np.ma.array(self._draws != 0, mask=np.isnan(self._draws)).mean(axis=0)
        return fitted.labelled(np.ma.filled(kept, np.nan), "selected")

    @in_float64
    def conf_int(
        self, method: str | None = None, level: float = 0.95, *, terms: Any = None
    ) -> pd.DataFrame:
        """Intervals for the coefficients: "bca" (the default), "percentile" or "basic".

        The default for a penalised fit is "debiased". A Firth fit has none: use its own profile.
        A parameter that was estimated on its bound gets the fit's own interval by default.
        """
        fitted = self._fitted
        limits = self._coefficient_interval(method, level).limits
        table = self._table(np.clip(limits, *fitted.model.bounds.T[..., None]))
        if method is None and np.any(held := fitted.is_held & fitted.chosen(terms)):
            # Resamples pile up on a bound, and say nothing of how far from it the truth may be.
            names = table.index[held].tolist()
            own = None if fitted.model.is_shrunk else self.fit.conf_int(level=level, terms=names)
            table.loc[names] = np.nan if own is None else own
        return table if terms is None else table.loc[self._fitted.chosen(terms)]

    @in_float64
    def monte_carlo_error(self, method: str | None = None, level: float = 0.95) -> pd.DataFrame:
        """How much each limit of `conf_int` would vary between seeds, as a standard error.

        Four times the resamples halve it.
        """
        return self._table(self._coefficient_interval(method, level).errors)

    def summary(
        self,
        method: str | None = None,
        level: float = 0.95,
        per: Mapping[str, float] | None = None,
        *,
        fit_method: str | None = None,
        labels: Mapping[str, str] | None = None,
        terms: str | Sequence[str] | None = None,
    ) -> Report:
        """The fit's summary, with these intervals beside its own, which `fit_method` chooses."""
        return summarise(self.fit, fit_method, level, per, self, method, labels=labels, terms=terms)

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    @functools.cached_property
    def _draws(self) -> np.ndarray:
        return self._refits.linear(self._fitted.model.reported) + self._fitted.nan_if_aliased

    @property
    def _cells_for_each_value(self) -> int:
        return 3 * (self._fitted.model.size + self.n_resamples)

    def _table(self, values: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(values, self._fitted.model.index, pd.Index(["lower", "upper"]))

    @property
    def _default(self) -> str:
        return "debiased" if self._fitted.model.is_shrunk else "bca"

    @functools.cached_property
    def _refusal(self) -> str | None:
        """Why no method can be trusted to cover, if that is so."""
        model, group = self._fitted.model, self._group
        if model.is_firth:
            return (
                "The bootstrap of a Firth fit does not cover: an empty cell is empty in every "
                "resample. Use the fit's own profile intervals, fit.conf_int()."
            )
        if model.is_shrunk:
            return self._debiased if isinstance(self._debiased, str) else None
        sizes = [2] if self._strata is None else np.bincount(self._strata, group.counts)
        if group.survey is None and min(sizes) <= 1:
            return (
                "A stratum with one cluster or row is the same in every resample, so intervals "
                "would be too narrow. Merge it with another, or use the fit's own fit.conf_int()."
            )
        return None

    @functools.cached_property
    @in_float64
    def _debiased(self) -> "Fit | str":
        fitted, cluster = self._fitted, None if self._recipe is None else self._recipe.cluster
        found = debiased(fitted, fitted.rows("Debiasing").cluster if cluster is None else cluster)
        if not isinstance(found, str):
            return type(self.fit)(found)
        return (
            f"This penalised fit has no confidence intervals: {found}. Use "
            + "selection_frequency for how often each term is kept, or " * fitted.model.has_l1
            + "method='percentile' for the spread of the shrunken estimate."
        )

    @property
    def _strata(self) -> np.ndarray | None:
        return None if self.scheme.startswith("parametric") else self._group.strata

    @functools.cached_property
    def _influence(self) -> Callable[[np.ndarray], np.ndarray]:
        return weight_derivative(on_population(self._fitted, self._group))

    @functools.cached_property
    def _sandwiches(self) -> sandwich.Corrected | None:
        """None where BCa covers as it is: for counts of observations that weigh the same."""
        fitted, group = self._fitted, self._group
        is_sampled = fitted.estimate.sample.weight_kind == "sampling"
        is_uneven = group.unit is not None or is_sampled
        is_needed = is_uneven or self._strata is not None or self.scheme.startswith("bayesian")
        if not is_needed or fitted.model.penalty is not None or self.scheme.startswith("given"):
            return None
        return expansion.sandwiches(on_population(fitted, group), group, is_sampled)

    def _method(self, method: str | None, level: float) -> str:
        require_level(level)
        choices = intervals.METHODS + ("debiased",) * self._fitted.model.is_shrunk
        require_choice(self._default if method is None else method, "method", choices)
        if method in (None, "debiased") and self._refusal:
            raise DataError(self._refusal)
        return method or self._default

    def _coefficient_interval(self, method: str | None, level: float) -> intervals.Interval:
        model, method = self._fitted.model, self._method(method, level)
        if method == "debiased":
            assert not isinstance(self._debiased, str)
            limits = self._debiased.conf_int("wald", level).to_numpy()
            return intervals.Interval(limits, 0 * limits)
        estimates = model.reported(self._fitted.estimate.coef)
        if method == "bca":
            return self._bca(self._draws, estimates, model.functionals, level)[0]
        return intervals.interval(self._draws, estimates, level, method, 0 * estimates)

    def _infer(
        self,
        estimand: estimands.Estimand,
        method: str | None,
        level: float,
        rows_vary: bool = False,
    ) -> pd.DataFrame:
        fitted, method = self._fitted, self._method(method, level)
        if method == "debiased":
            assert not isinstance(self._debiased, str)
            return self._debiased._infer(estimand, "wald", level, rows_vary)
        value, slopes, by_row = estimands.linearised(estimand, fitted.estimate.coef, rows_vary)
        require_memory(
            24.0 * value.size * self.n_resamples, "these intervals", "Ask for fewer at a time."
        )
        shares = direct = None
        if by_row is not None and self._recipe is not None:
            shares = plans.row_shares(fitted, self._group, self._recipe)
            if method == "bca" and self._recipe.kind != "parametric":
                direct = plans.effects_on_population(fitted, self._group, by_row)
        draws = estimands.resampled_values(estimand, self._refits, shares)
        unbounded, known = np.isinf(draws).any(axis=0), np.ma.masked_invalid(draws)
        se = np.where(unbounded, np.inf, np.ma.filled(known.std(axis=0, ddof=1), np.nan))
        if method == "bca":
            (limits, errors), inflation = self._bca(draws, value, slopes, level, direct)
            se = se * inflation
        else:
            limits, errors = intervals.interval(draws, value, level, method, 0 * value)
        columns = ["estimate", "se", "lower", "upper", "lower_error", "upper_error"]
        table = pd.DataFrame(
            np.column_stack([value, se, limits, errors]), columns=pd.Index(columns)
        )
        return table.assign(n_resamples=np.sum(~np.isnan(draws), axis=0))

    def _bca(
        self,
        draws: np.ndarray,
        estimates: np.ndarray,
        slopes: np.ndarray,
        level: float,
        direct: np.ndarray | None = None,
    ) -> tuple[intervals.Interval, np.ndarray]:
        """The limits, and the factor by which the spread of the draws falls short.

        `direct` is each row's influence other than through the coefficients.
        """
        group, parts = self._group, []
        for some in batches(len(slopes), 32.0 * len(group.rows.y), 2**26):
            influence = self._influence(slopes[some]) + (0 if direct is None else direct[:, some])
            parts.append(expansion.moments(influence, group))
        accelerations, rescaling = np.hstack(parts)
        accelerations = np.nan_to_num(accelerations)  # a parameter on its bound has no derivative
        is_bayesian = self.scheme.startswith("bayesian")
        found = intervals.interval(draws, estimates, level, "bca", accelerations, is_bayesian)
        if self._sandwiches is None:
            return found, np.ones(len(estimates))
        inflation, df = expansion.inflation(self._sandwiches, slopes, rescaling, group, is_bayesian)
        return intervals.expanded(found, estimates, inflation, df, level), inflation
