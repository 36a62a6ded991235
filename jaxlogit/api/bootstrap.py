"""The bootstrap of a fit."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxlogit.api import options
from jaxlogit.api.estimands import Effects
from jaxlogit.api.report import Report
from jaxlogit.api.resamples import count_endings, on_population
from jaxlogit.api.summary import summarise
from jaxlogit.errors import DataError
from jaxlogit.fitting.refit import Refits
from jaxlogit.inference import effects, intervals
from jaxlogit.inference.influence import weight_derivatives
from jaxlogit.inference.schemes import Population
from jaxlogit.runtime.memory import require_memory
from jaxlogit.runtime.precision import in_float64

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

    @in_float64
    def conf_int(self, method: str | None = None, level: float = 0.95) -> pd.DataFrame:
        """Intervals for the coefficients: "percentile" (the default), "basic" or "bca"."""
        return self._table(self._coefficient_interval(method, level).limits)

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
    ) -> Report:
        """The fit's summary, with these intervals beside its own, which `fit_method` chooses."""
        return summarise(self.fit, fit_method, level, per, self, method)

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    @functools.cached_property
    def _draws(self) -> np.ndarray:
        return self._refits.linear(self._fitted.model.reported) + self._fitted.blank

    @property
    def _cells_for_each_value(self) -> int:
        return 3 * (self._fitted.model.size + self.n_resamples)

    def _table(self, values: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(values, self._fitted.model.index, pd.Index(["lower", "upper"]))

    def _coefficient_interval(self, method: str | None, level: float) -> intervals.Interval:
        fitted = self._fitted
        estimates = fitted.model.reported(fitted.estimate.coef)
        slopes = (
            fitted.model.functionals if method == "bca" else None
        )  # a wide model has no room for them
        return self._interval(self._draws, estimates, slopes, method, level)

    def _infer(self, estimand: effects.Estimand, method: str | None, level: float) -> pd.DataFrame:
        value, slopes = estimand.linearised(self._fitted.estimate.coef)
        require_memory(
            24.0 * value.size * self.n_resamples, "these intervals", "Ask for fewer at a time."
        )
        draws = effects.resampled_values(estimand, self._refits)
        limits, errors = self._interval(draws, value, slopes, method, level)
        unbounded, known = np.isinf(draws).any(axis=0), np.ma.masked_invalid(draws)
        se = np.where(unbounded, np.inf, np.ma.filled(known.std(axis=0, ddof=1), np.nan))
        columns = ["estimate", "se", "lower", "upper", "lower_error", "upper_error"]
        table = pd.DataFrame(
            np.column_stack([value, se, limits, errors]), columns=pd.Index(columns)
        )
        return table.assign(n_resamples=np.sum(~np.isnan(draws), axis=0))

    def _interval(
        self,
        draws: np.ndarray,
        estimates: np.ndarray,
        slopes: np.ndarray | None,
        method: str | None,
        level: float,
    ) -> intervals.Interval:
        method = "percentile" if method is None else method
        options.require_choice(method, "method", intervals.METHODS)
        options.require_level(level)
        accelerations = np.zeros(len(estimates))
        if method == "bca":
            assert slopes is not None
            if self.scheme.startswith("bayesian"):
                raise DataError("BCa does not apply to the Bayesian bootstrap. Use 'percentile'.")
            self._fitted.rows("BCa", dense=True)
            influence = weight_derivatives(on_population(self._fitted, self._group), slopes)
            accelerations = intervals.acceleration(influence, self._group)
        return intervals.interval(draws, estimates, level, method, accelerations)
