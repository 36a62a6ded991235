"""The bootstrap of a fit."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import pandas as pd

from jaxlogit.api.effects import Effects
from jaxlogit.errors import DataError
from jaxlogit.fitting.refit import Refits
from jaxlogit.inference.resamples.intervals import limits_table
from jaxlogit.inference.resamples.plans import Recipe, count_endings
from jaxlogit.inference.resamples.refitted import Refitted
from jaxlogit.inference.resamples.schemes import Population
from jaxlogit.reports.estimates import Estimates
from jaxlogit.reports.report import Report
from jaxlogit.reports.summary import summarise
from jaxlogit.runtime.precision import in_float64

F = TypeVar("F", bound=Effects)  # a `Fit`


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Effects, Generic[F], tag="bootstrap"):
    """Refits of resampled data. Made by `Fit.bootstrap`.

    In a separated resample, diverging terms are ±inf and count in the tails, and the others take
    their limits. A term without data, or whose sign is not determined, is NaN and left out.
    """

    fit: F
    _group: Population
    _refits: Refits
    scheme: str
    _recipe: Recipe | None = None  # without it, means are over the fitted rows

    @property
    def coef(self) -> pd.DataFrame:
        """A row for each resample."""
        return pd.DataFrame(self._source.draws, columns=self._fitted.model.index, copy=True)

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
        return fitted.labelled(self._source.selection_frequency, "selected")

    @functools.cached_property
    def _refitted(self) -> Refitted:
        return Refitted(self._fitted, self._group, self._refits, self.scheme, self._recipe)

    @property
    def _source(self) -> Refitted:
        return self._refitted  # which keeps what it has worked out

    def conf_int(
        self, method: str | None = None, level: float = 0.95, *, terms: Any = None
    ) -> Estimates:
        """Intervals for the coefficients: "bca" (the default), "percentile" or "basic".

        The default for a penalised fit is "debiased", as it is where many terms bias the resamples
        too much for BCa. A Firth fit has none: use its own profile. A parameter that was estimated
        on its bound gets the fit's own interval by default. `columns.name` names the method.
        """
        return self._limits(method, level, terms)

    @in_float64
    def monte_carlo_error(self, method: str | None = None, level: float = 0.95) -> pd.DataFrame:
        """How much each limit of `conf_int` would vary between seeds, as a standard error.

        Four times the resamples halve it.
        """
        everything = np.ones(len(self._fitted.coef), bool)
        errors = self._source.coefficient_interval(method, level, everything).errors
        return limits_table(errors, self._fitted.model.index)

    @in_float64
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
        return summarise(self._fitted, fit_method, level, per, labels, terms, self._source, method)

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()
