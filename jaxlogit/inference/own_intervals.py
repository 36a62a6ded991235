"""Intervals and p-values from a fit's own covariance and likelihood."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from jaxlogit.checks import require_level
from jaxlogit.errors import DataError, warn
from jaxlogit.families.family import text_index
from jaxlogit.inference import splines, wald
from jaxlogit.inference.bias import REDUCED, for_inference
from jaxlogit.inference.effects import estimands, many_classes
from jaxlogit.inference.effects.estimands import (
    Estimand,
    Linear,
    PredictedLogOdds,
    Prediction,
    linearised,
)
from jaxlogit.inference.effects.row_means import with_sampled_rows
from jaxlogit.inference.effects.source import Source
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.likelihood.deviance import require_plain_likelihood
from jaxlogit.inference.likelihood.profile_intervals import (
    is_profiled,
    profile_contrasts,
    profiled,
    profiled_limits,
)
from jaxlogit.inference.likelihood.ratio_tests import coefficient_tests
from jaxlogit.inference.smooths import widened


class OwnIntervals(Source):
    """Wald's or the profile's. Where the estimate is biased, the default is about a better one."""

    @property
    def default(self) -> str:
        if self.fitted.model.is_firth:
            return "profile"
        return "wald" if self.centre(None) is self.fitted else REDUCED

    def centre(self, method: str | None) -> Fitted:
        return for_inference(self.fitted) if method is None else self.fitted

    def limits(self, method: str | None, level: float, chosen: np.ndarray) -> np.ndarray:
        fitted, bounds = self.centre(method), self.fitted.model.bounds
        if method not in (None, "wald", "profile"):
            raise DataError(
                f"method must be 'wald' or 'profile', not {method!r}. "
                "Percentile, basic and BCa intervals come from fit.bootstrap()."
            )
        require_level(level)
        limits = np.full(bounds.shape, np.nan)
        by_profile = chosen & (profiled(fitted) if method is None else method == "profile")
        if (chosen & ~by_profile).any():
            limits = wald.limits(fitted.coef, fitted.se, fitted.df, level)
            limits = np.clip(limits, bounds[:, :1], bounds[:, 1:])
        if by_profile.any():
            limits[by_profile] = profiled_limits(fitted, level, by_profile, method is None)
        return limits[chosen]

    def infer(
        self, estimand: Estimand, method: str | None, level: float, rows_vary: bool = False
    ) -> pd.DataFrame:
        fitted = self.centre(method)
        if method is None and _has_firths_curve(fitted) and isinstance(estimand, Prediction):
            if is_linear_prediction(estimand) and _has_profile(fitted):
                return self.profile_linear(estimand, level)
            warn(
                "Firth's penalty bends a curve where its risks are near 0 or 1, and these Wald "
                "limits can miss there. A logistic fit that has its rows and model-based errors "
                "gets profile limits. If the data are not separated, leave out the penalty."
            )
        estimate = fitted.estimate
        rows = estimand.functionals if isinstance(estimand, Linear) else None
        if method not in (None, "wald") and (method != "profile" or rows is None):
            raise DataError(
                f"A fit gives 'wald' intervals here, not {method!r}. A linear contrast has a "
                "'profile' too, and the others need fit.bootstrap()."
            )
        require_level(level)
        value, se, df = _by_delta_method(fitted, estimand, rows_vary)
        table = wald.figures(value, se, df, level)
        table["p"] = np.where(se == 0, np.nan, table["p"])  # what was fixed is not tested
        if fitted is not self.fitted and isinstance(estimand, Prediction):
            table["estimate"] = own = _by_delta_method(self.fitted, estimand, False)[0]
            table["lower"] = np.minimum(table["lower"], own)
            table["upper"] = np.maximum(table["upper"], own)
        if rows is not None and is_profiled(fitted, rows, method):
            table |= profile_contrasts(fitted, rows, level, method is None)
        elif estimate.satterthwaite is not None:
            table["df"] = df
        values = np.column_stack([*table.values()])
        return pd.DataFrame(values, columns=text_index(tuple(table)), copy=False)

    def profile_linear(self, estimand: Estimand, level: float) -> pd.DataFrame:
        """For a Firth fit: of values that are linear in the coefficients, apart from a shift."""
        model, coef = self.fitted.model, self.fitted.estimate.coef
        values, slopes = estimand.linearised(coef)
        free = slopes * ~model.is_fixed
        table = self.infer(Linear(free), None, level)
        shift = values - free @ coef  # from an offset, or from fixed coefficients
        table[["estimate", "lower", "upper"]] += shift[:, None]
        return table.assign(p=table["p"].where(np.abs(shift) < 1e-9))

    def infer_mean(
        self, build: Callable[[Fitted], Estimand], method: str | None, level: float, rows_vary: bool
    ) -> pd.DataFrame:
        """A mean over the fitted rows has almost no bias, whatever the coefficients have."""
        return super().infer_mean(build, method or "wald", level, rows_vary)


def is_linear_prediction(estimand: Estimand) -> bool:
    if not isinstance(estimand, PredictedLogOdds):
        return False
    return estimand.model.family.has_odds and estimand.model.family.n_predictors == 1


def _has_firths_curve(fitted: Fitted) -> bool:
    """The penalty bends one back where its risks are near 0 or 1, and Wald's band misses there."""
    return fitted.model.is_firth and bool(splines.in_curves(fitted.model.design).any())


def _has_profile(fitted: Fitted) -> bool:
    try:
        require_plain_likelihood(fitted, "profile interval")
    except DataError:
        return False
    return fitted.data is not None


def _by_delta_method(fitted: Fitted, estimand: Estimand, rows_vary: bool) -> tuple[np.ndarray, ...]:
    """The values, their standard errors and their degrees of freedom."""
    if isinstance(estimand, PredictedLogOdds) and many_classes.applies(fitted):
        value, se = many_classes.log_odds_and_errors(fitted, estimand.X)
        return value, se, np.full(len(se), np.inf)
    value, slopes, by_row = linearised(estimand, fitted.estimate.coef, rows_vary)
    se = widened(fitted.model, slopes, np.linalg.norm(slopes @ fitted.root.T, axis=1))
    df = fitted.estimate.df(slopes)
    if by_row is not None:
        shares, data = estimands.row_shares(estimand), fitted.dataset("This mean")
        se, df = with_sampled_rows(se, df, by_row, shares, data)
    # What rests only on parameters at their bounds is not known exactly: it has no Wald error.
    has_none = np.isnan(df) | (se == 0) & slopes[:, fitted.on_bound].any(axis=1)
    return value, np.where(has_none, np.nan, se), df


def coefficient_p_values(fitted: Fitted, method: str | None = None) -> np.ndarray:
    """By Wald's test or, with Firth's penalty, by the penalised likelihood ratio."""
    if fitted.model.is_firth:
        return coefficient_tests(fitted)
    fitted = OwnIntervals(fitted).centre(method)
    lower, upper = fitted.model.bounds.T
    p = wald.p_values(fitted.coef, fitted.se, fitted.df)
    return np.where((lower < 0) & (upper > 0), p, np.nan)  # compare() tests a bound
