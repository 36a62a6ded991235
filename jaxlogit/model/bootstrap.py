"""The bootstrap of a fit."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jax.tree_util import Partial

from jaxlogit.core.status import Status
from jaxlogit.data.limits import require_memory
from jaxlogit.data.rows import column_values
from jaxlogit.errors import DataError, warn
from jaxlogit.inference import by_row, effects, intervals, resampling
from jaxlogit.inference.estimate import Estimate
from jaxlogit.inference.influence import weight_derivatives
from jaxlogit.inference.refit import Refits, Weighting, refit
from jaxlogit.inference.resampling import Population
from jaxlogit.model import options
from jaxlogit.model.effects import Effects
from jaxlogit.model.fitted import Fitted
from jaxlogit.model.precision import in_float64
from jaxlogit.model.report import Report
from jaxlogit.model.summary import summarise

if TYPE_CHECKING:
    from jaxlogit.model.result import Fit

KINDS = ("cases", "parametric", "bayesian")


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
    def _fitted(self) -> Fitted:
        return self.fit._fitted

    @property
    def coef(self) -> pd.DataFrame:
        """A row for each resample."""
        return pd.DataFrame(self._draws, columns=self._fitted.index.view(), copy=True)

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
        fitted = self._fitted
        return self._refits.linear(lambda coef: fitted.reported(coef) + 0.0) + fitted.blank

    def _table(self, values: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(values, self._fitted.index.view(), pd.Index(["lower", "upper"]))

    def _coefficient_interval(self, method: str | None, level: float) -> intervals.Interval:
        fitted = self._fitted
        estimates = fitted.reported(fitted.coef)
        return self._interval(self._draws, estimates, lambda: fitted.functionals, method, level)

    def _infer(self, function: Partial, method: str | None, level: float) -> pd.DataFrame:
        value, slopes = map(np.asarray, effects.value_and_jacobian(function, self._fitted.coef))
        require_memory(
            24.0 * value.size * self.n_resamples, "these intervals", "Ask for fewer at a time."
        )
        draws = effects.resampled_values(function, self._refits)
        limits, errors = self._interval(draws, value, lambda: slopes, method, level)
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
        slopes: Callable[[], np.ndarray],
        method: str | None,
        level: float,
    ) -> intervals.Interval:
        method = "percentile" if method is None else method
        options.require_choice(method, "method", intervals.METHODS)
        options.require_level(level)
        accelerations = np.zeros(len(estimates))
        if method == "bca":
            if self.scheme.startswith("bayesian"):
                raise DataError("BCa does not apply to the Bayesian bootstrap. Use 'percentile'.")
            options.require_dense(self._fitted.dataset, "BCa")
            self._fitted.require_unchanged()
            influence = weight_derivatives(on_population(self._fitted, self._group), slopes())
            accelerations = intervals.acceleration(influence, self._group)
        return intervals.interval(draws, estimates, level, method, accelerations)


def bootstrap(
    fit: "Fit",
    n_resamples: int | None,
    seed: int,
    indices: Any,
    kind: str,
    strata: Any,
    cluster: Any,
    batch_size: int | None,
    devices: Sequence[Any] | None,
) -> Bootstrap:
    fitted = fit._fitted
    options.require_choice(kind, "kind", KINDS)
    if batch_size is not None:
        options.require_count(batch_size, "batch_size")
    if devices is not None:
        options.require_dense(fitted.dataset, "Sharing resamples between devices")
    if indices is None:
        n_resamples = 2000 if n_resamples is None else n_resamples
        options.require_count(n_resamples, "n_resamples")
        group, weighting, scheme = plan(fitted, seed, kind, strata, cluster)
    else:
        if (n_resamples, seed, kind) != (None, 0, "cases") or not (
            strata is None and cluster is None
        ):
            raise DataError("indices fixes the resamples: leave out the options that draw them.")
        indices = _checked_indices(indices, fitted.dataset.n_rows)
        n_resamples, scheme = len(indices), "given indices"
        group, weighting = resampling.by_index(fitted.rows("The bootstrap"), indices)
    refits = run(fitted, group, weighting, n_resamples, batch_size, devices)
    return Bootstrap(fit, group, refits, scheme)


def plan(
    fitted: Fitted, seed: int, kind: str, strata: Any, cluster: Any
) -> tuple[Population, Weighting, str]:
    """What is resampled, how, and a description of that."""
    options.require_count(seed, "seed", least=0)
    block, dataset = fitted.rows("The bootstrap"), fitted.dataset
    strata, cluster = (
        None
        if values is None
        else column_values(values, dataset.frame, dataset.n_rows, role, kept=dataset.kept)
        for role, values in (("strata", strata), ("cluster", cluster))
    )
    cluster = block.cluster if cluster is None else cluster
    scheme = (
        kind
        + ("" if cluster is None else ", by cluster")
        + ("" if strata is None else ", within strata")
    )
    if kind != "parametric":
        group = resampling.population(block, dataset.weight_kind == "frequency", strata, cluster)
        draw = resampling.bayesian if kind == "bayesian" else resampling.with_replacement
        return group, draw(group, seed), scheme
    if scheme != kind or dataset.weight_kind == "sampling" or not fitted.spec.loss.is_likelihood:
        raise DataError(
            "The parametric bootstrap draws independent outcomes from a likelihood, so it would "
            "ignore clusters, strata and sampling_weights. Use kind='cases'."
        )
    z = by_row.linear_predictor(block.X, fitted.coef, block.offset)
    return *resampling.parametric(block, by_row.chances(fitted.spec.loss, z), seed), scheme


def run(
    fitted: Fitted,
    group: Population,
    weighting: Weighting,
    n_refits: int,
    batch_size: int | None = None,
    devices: Sequence[Any] | None = None,
    variation: float = 1.0,
) -> Refits:
    """`variation` is the variance of each unit's count, which sets how exactly to solve."""
    counts = group.counts if group.unit is None else group.counts[group.unit]
    variances = variation * counts * group.copy_weights**2
    found = on_population(fitted, group)
    refits = refit(
        found, weighting, n_refits, variances=variances, batch_size=batch_size, devices=devices
    )
    if failed := count_endings(refits.status)["failed"]:
        warn(f"{failed:,} of {n_refits:,} refits did not converge. They are NaN, and left out.")
    return refits


def on_population(fitted: Fitted, group: Population) -> Estimate:
    found = fitted.found
    return found._replace(setup=replace(found.setup.on(group.rows), devices=None))


def count_endings(status: np.ndarray) -> dict[str, int]:
    named = (Status.CONVERGED, Status.SEPARATED, Status.RANK_DEFICIENT)
    counts = {ending.name.lower(): int(np.sum(status == ending)) for ending in named}
    return counts | {"failed": len(status) - sum(counts.values())}


def _checked_indices(indices: Any, n_rows: int) -> np.ndarray:
    wanted = f"indices must be resamples × rows, of whole numbers from 0 to {n_rows - 1:,}"
    try:
        indices = np.asarray(indices)
    except ValueError as error:
        raise DataError(f"{wanted}, but its rows differ in length.") from error
    if indices.ndim != 2 or indices.dtype.kind not in "iu" or not indices.size:
        raise DataError(f"{wanted}, not {indices.dtype} of shape {indices.shape}.")
    if indices.shape[1] != n_rows:
        raise DataError(
            f"{wanted}. The fit used {n_rows:,} rows, but a resample has {indices.shape[1]:,}."
        )
    if indices.min() < 0 or indices.max() >= n_rows:
        raise DataError(f"{wanted}, but they run from {indices.min()} to {indices.max()}.")
    return indices.astype(np.intp, copy=False)
