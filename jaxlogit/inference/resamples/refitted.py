"""Intervals from the refits of a bootstrap."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import numpy as np
import pandas as pd

from jaxlogit.checks import require_choice, require_level
from jaxlogit.errors import DataError, without_data_warnings
from jaxlogit.fitting.refit import Refits
from jaxlogit.inference import wald
from jaxlogit.inference.covariance import between_groups, sandwich
from jaxlogit.inference.effects import estimands
from jaxlogit.inference.effects.source import Source
from jaxlogit.inference.own_intervals import OwnIntervals
from jaxlogit.inference.resamples import expansion, intervals, plans
from jaxlogit.inference.resamples.debiased import Debiased, debiased
from jaxlogit.inference.resamples.jackknife import weight_derivative
from jaxlogit.inference.resamples.plans import Recipe, on_population
from jaxlogit.inference.resamples.schemes import Population
from jaxlogit.inference.smooths import widened
from jaxlogit.runtime.memory import require_memory
from jaxlogit.runtime.threads import batches

_SHARED_PRIOR = "Resamples all share the prior, and so miss what it leaves uncertain."
_WIDENED = "Each BCa limit is therefore at least as far out as the fit's own."
_NOT_WIDENED = "These limits may therefore be far too narrow. Those of BCa allow for that."


@dataclass(frozen=True, eq=False)
class Refitted(Source):
    group: Population
    refits: Refits
    scheme: str
    recipe: Recipe | None  # without it, means are over the fitted rows

    def limits(self, method: str | None, level: float, chosen: np.ndarray) -> np.ndarray:
        fitted, bounds = self.fitted, self.fitted.model.bounds
        limits = self.coefficient_interval(method, level, chosen).limits
        limits = np.clip(limits, bounds[:, :1], bounds[:, 1:])
        if method is None and np.any(held := fitted.is_held & chosen):
            # Resamples pile up on a bound, and say nothing of how far from it the truth may be.
            own = OwnIntervals(fitted)
            limits[held] = np.nan if fitted.model.is_shrunk else own.limits(None, level, held)
        return limits[chosen]

    @property
    def selection_frequency(self) -> np.ndarray:
        kept = np.ma.array(self.draws != 0, mask=np.isnan(self.draws)).mean(axis=0)
        return np.ma.filled(kept, np.nan)

    @functools.cached_property
    def draws(self) -> np.ndarray:
        return self.refits.linear(self.fitted.model.reported) + self.fitted.nan_if_aliased

    @property
    def numbers_for_each_value(self) -> int:
        return 3 * (self.fitted.model.size + len(self.refits.status))

    @property
    def default(self) -> str:
        return "debiased" if self._needs_debiasing else "bca"

    @functools.cached_property
    def _needs_debiasing(self) -> bool:
        model = self.fitted.model
        if not model.is_loss_alone:
            return model.is_shrunk
        # With many terms, maximum likelihood is biased away from zero, and its refits more so.
        slopes = model.is_effect & ~self.fitted.is_held
        is_biased = intervals.is_too_biased(self.draws[:, slopes], self.fitted.coef[slopes])
        return is_biased and isinstance(self._debiased, Debiased)

    def named(self, table: pd.DataFrame, method: str | None) -> pd.DataFrame:
        method = method or self.default
        if method == "debiased":
            return table.rename_axis(columns=cast(Debiased, self._debiased).name)
        return intervals.named(table, method)

    def notes(self, method: str | None, level: float) -> list[str]:
        """What a summary says of these limits."""
        if method is None and self.refusal:
            return [self.refusal]
        model = self.fitted.model
        if self._method(method, level) == "debiased":
            reason = "These resamples are too biased for BCa, as happens with many terms."
            return [reason] * (not model.is_shrunk) + [cast(Debiased, self._debiased).note]
        with without_data_warnings():  # the summary's own limits give them
            found = self.coefficient_interval(method, level, ~self.fitted.is_held)
        notes = intervals.notes(found, model.labels)
        if model.prior is not None:
            is_widened = self._method(method, level) == "bca"
            notes.append(f"{_SHARED_PRIOR} {_WIDENED if is_widened else _NOT_WIDENED}")
        return notes

    @functools.cached_property
    def refusal(self) -> str | None:
        """Why no method can be trusted to cover, if that is so."""
        model, group = self.fitted.model, self.group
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
    def _debiased(self) -> Debiased | str:
        fitted, cluster = self.fitted, None if self.recipe is None else self.recipe.cluster
        found = debiased(fitted, fitted.rows("Debiasing").cluster if cluster is None else cluster)
        if not isinstance(found, str):
            return found
        remedy = "method='percentile' for the spread of the shrunken estimate"
        if fitted.model.has_l1:
            remedy = f"selection_frequency for how often each term is kept, or {remedy}"
        return f"This penalised fit has no confidence intervals: {found}. Use {remedy}."

    @property
    def _strata(self) -> np.ndarray | None:
        return None if self.scheme.startswith("parametric") else self.group.strata

    @functools.cached_property
    def _influence(self) -> Callable[[np.ndarray], np.ndarray]:
        return weight_derivative(on_population(self.fitted.optimum, self.group))

    @functools.cached_property
    def _sandwiches(self) -> sandwich.Corrected | None:
        """None where BCa covers as it is: for counts of observations that weigh the same."""
        fitted, group = self.fitted, self.group
        is_sampled = fitted.estimate.sample.weight_kind == "sampling"
        is_uneven = group.unit is not None or is_sampled
        is_needed = is_uneven or self._strata is not None or self.scheme.startswith("bayesian")
        if not is_needed or not fitted.model.is_loss_alone or self.scheme.startswith("given"):
            return None
        return expansion.sandwiches(on_population(fitted.optimum, group), group, is_sampled)

    @functools.cached_property
    def _few_groups(self) -> between_groups.FewGroups | None:
        """Effects are drawn with the fitted variances, which are too small, and as if known."""
        source = self.fitted.estimate.satterthwaite
        if isinstance(source, between_groups.BetweenGroups) and source.n_left is None:
            return None  # an older release's bootstrap keeps its limits
        is_drawn = self.scheme.startswith("parametric")
        return source if is_drawn and isinstance(source, between_groups.FewGroups) else None

    def _method(self, method: str | None, level: float) -> str:
        require_level(level)
        choices = intervals.METHODS + ("debiased",) * self._needs_debiasing
        require_choice(self.default if method is None else method, "method", choices)
        if method in (None, "debiased") and self.refusal:
            raise DataError(self.refusal)
        return method or self.default

    def coefficient_interval(
        self, method: str | None, level: float, chosen: np.ndarray
    ) -> intervals.Interval:
        """A row for every coefficient, though only the `chosen` ones need be filled."""
        model, method = self.fitted.model, self._method(method, level)
        if method == "debiased":
            limits = np.full((len(chosen), 2), np.nan)
            limits[chosen] = cast(Debiased, self._debiased).limits(level, chosen)
            return intervals.Interval(limits, np.where(np.isnan(limits), np.nan, 0))
        estimates = model.reported(self.fitted.estimate.coef)
        draws = np.where(chosen, self.draws, np.nan)
        if method == "bca":
            return self._bca(draws, estimates, model.functionals, level)[0]
        return intervals.interval(draws, estimates, level, method, 0 * estimates)

    def infer(
        self,
        estimand: estimands.Estimand,
        method: str | None,
        level: float,
        rows_vary: bool = False,
    ) -> pd.DataFrame:
        fitted, method = self.fitted, self._method(method, level)
        if method == "debiased":
            return cast(Debiased, self._debiased).infer(estimand, level, rows_vary)
        value, slopes, by_row = estimands.linearised(estimand, fitted.estimate.coef, rows_vary)
        require_memory(
            24.0 * value.size * len(self.refits.status),
            "these intervals",
            "Ask for fewer at a time.",
        )
        shares = direct = None
        if by_row is not None and self.recipe is not None:
            shares = plans.row_shares(fitted, self.group, self.recipe)
            if method == "bca" and self.recipe.kind != "parametric":
                direct = plans.effects_on_population(fitted, self.group, by_row)
        draws = estimands.resampled_values(estimand, self.refits, shares)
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
        group, parts = self.group, []
        for some in batches(len(slopes), 32.0 * len(group.rows.y), 2**26):
            influence = self._influence(slopes[some]) + (0 if direct is None else direct[:, some])
            parts.append(expansion.moments(influence, group))
        accelerations, rescaling = np.hstack(parts)
        accelerations = np.nan_to_num(accelerations)  # a parameter on its bound has no derivative
        is_bayesian = self.scheme.startswith("bayesian")
        found = intervals.interval(draws, estimates, level, "bca", accelerations, is_bayesian)
        if self.fitted.model.prior is not None:
            found = self._as_wide_as_posterior(found, estimates, slopes, level)
        if self._few_groups is not None:
            inflation, df = between_groups.inflation(self._few_groups, self.fitted.optimum, slopes)
        elif self._sandwiches is not None:
            sandwiches = self._sandwiches
            inflation, df = expansion.inflation(sandwiches, slopes, rescaling, group, is_bayesian)
        else:
            return found, np.ones(len(estimates))
        return intervals.expanded(found, estimates, inflation, df, level), inflation

    def _as_wide_as_posterior(
        self, found: intervals.Interval, estimates: np.ndarray, slopes: np.ndarray, level: float
    ) -> intervals.Interval:
        """The more that a prior decides, the less the mode varies, and not because it is known."""
        se = widened(self.fitted.model, slopes, np.linalg.norm(slopes @ self.fitted.root.T, axis=1))
        own = wald.limits(estimates, se, self.fitted.estimate.df(slopes), level)
        is_kept = ~np.isnan(found.limits) & ~((own - found.limits) * [-1, 1] > 0)
        return intervals.Interval(
            np.where(is_kept, found.limits, own), np.where(is_kept, found.errors, 0)
        )
