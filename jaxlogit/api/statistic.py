"""`bootstrap`: resampling a whole analysis, which is any function of a table."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.api.result import Fit
from jaxlogit.checks import require_choice, require_level
from jaxlogit.data import frames
from jaxlogit.errors import DataError
from jaxlogit.inference.resamples import intervals, plans
from jaxlogit.inference.resamples.any_statistic import plan_of_rows, resample_statistic
from jaxlogit.inference.resamples.intervals import limits_table
from jaxlogit.reports.estimates import Caption, Estimates
from jaxlogit.reports.report import Report, interval, number
from jaxlogit.storage import Stored


@dataclass(frozen=True, eq=False, repr=False)
class Resampled(Stored, tag="resampled"):
    """The result of `jl.bootstrap`.

    Where a fit is separated, each value is its limit, and ±inf counts in the tails. A resample
    with no value is NaN, counted, and left out.
    """

    estimate: pd.Series
    values: pd.DataFrame  # a row for each resample
    status: np.ndarray
    scheme: str
    _shape: np.ndarray  # of each value: BCa's acceleration, then its inflation and df, if any

    @property
    def n_resamples(self) -> int:
        return len(self.status)

    @property
    def counts(self) -> dict[str, int]:
        return plans.count_endings(self.status)

    def conf_int(self, method: str | None = None, level: float = 0.95) -> Estimates:
        """By "bca" (the default), "percentile" or "basic"."""
        table = limits_table(self._interval(method, level).limits, self.estimate.index)
        name, centres = f"{intervals.NAMES[method or 'bca']} bootstrap", self.estimate
        caption = Caption("Estimates", level, name, centres=centres.rename("estimate"))
        return caption(intervals.named(table, method or "bca"))

    def monte_carlo_error(self, method: str | None = None, level: float = 0.95) -> pd.DataFrame:
        """How much each limit of `conf_int` would vary between seeds, as a standard error."""
        return limits_table(self._interval(method, level).errors, self.estimate.index)

    def summary(self, method: str | None = None, level: float = 0.95) -> Report:
        found = self._interval(method, level)
        table = limits_table(found.limits, self.estimate.index)
        table.insert(0, "estimate", self.estimate)
        cells = [("", "estimate", f"{100 * level:g}% {intervals.NAMES[method or 'bca']}")]
        cells += [(str(k), number(v, 4), interval(a, b, 4)) for k, v, a, b in table.itertuples()]
        endings = (f", {n:,} {k.replace('_', '-')}" for k, n in self.counts.items() if n)
        heading = f"Bootstrap: {self.n_resamples:,} resamples ({self.scheme}){''.join(endings)}"
        notes = intervals.notes(found, list(map(str, table.index)))
        return Report(table, (heading,), tuple(cells), tuple(notes))

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def _interval(self, method: str | None, level: float) -> intervals.Interval:
        require_level(level)
        require_choice(method := method or "bca", "method", intervals.METHODS)
        draws, estimates = self.values.to_numpy(), self.estimate.to_numpy()
        is_bayesian = self.scheme.startswith("bayesian")
        found = intervals.interval(draws, estimates, level, method, self._shape[0], is_bayesian)
        if method != "bca" or len(self._shape) == 1:
            return found
        found = intervals.expanded(found, estimates, self._shape[1], self._shape[2], level)
        # Resamples that reach exactly 0 or 1, and go no further, show the edge of a proportion.
        least, most = self.values.min().to_numpy(), self.values.max().to_numpy()
        edges = np.where(least == 0, 0, -np.inf), np.where(most == 1, 1, np.inf)
        return found._replace(limits=np.clip(found.limits.T, *edges).T)


def bootstrap(
    statistic: Callable,
    data: Any,
    n_resamples: int | None = None,
    *,
    seed: int = 0,
    indices: Any = None,
    kind: str = "cases",
    strata: Any = None,
    cluster: Any = None,
) -> Resampled:
    """Intervals for `statistic(data)`: a number, a dict, a Series, an array or a fit.

    It is called with each resample of the rows or, for "bayesian", as statistic(data, weights).
    The other options are those of `Fit.bootstrap`. A cluster that is drawn twice is two clusters,
    so in a column that `cluster` names its copies get labels of their own.

    >>> import jaxlogit as jl
    >>> bootstrap(lambda rows: {"risk": rows["low"].mean()}, jl.datasets.birthwt(), 200).estimate
    risk    0.312169
    Name: estimate, dtype: float64
    """
    if not callable(statistic):
        raise DataError(
            "The function comes first: jl.bootstrap(statistic, data). A fit has its own."
        )
    if isinstance(data, tuple) or not (frames.is_frame(data) or np.ndim(data)):
        raise DataError("data must be one table, or one array with a row for each observation.")
    data = frames.as_pandas(data) if frames.is_frame(data) else data
    data = data if isinstance(data, pd.DataFrame | pd.Series) else np.asarray(data)
    plan = plan_of_rows(data, n_resamples, seed, indices, kind, strata, cluster)
    function = functools.partial(_numbers_of, statistic, functools.cache(_index_of))
    estimate, values, status, shape = resample_statistic(function, data, plan, kind, cluster)
    return Resampled(estimate, values, status, plan.scheme, shape)


def _index_of(keys: tuple | range) -> pd.Index:
    """It takes longer to make than many a statistic takes, so a bootstrap makes it once."""
    return pd.RangeIndex(keys) if isinstance(keys, range) else pd.Series(dict.fromkeys(keys)).index


def _numbers_of(
    statistic: Callable, index_of: Callable, *arguments: Any
) -> tuple[np.ndarray, pd.Index]:
    """What a statistic gives, and its names."""
    value = statistic(*arguments)
    if isinstance(value, Fit):
        return value._fitted.coef, value._fitted.model.index
    try:
        value = value.stack() if isinstance(value, pd.DataFrame) else value
        numbers = value.values() if isinstance(value, Mapping) else np.ravel(value)
        found = np.array([np.nan if number is None else float(number) for number in numbers])
    except (TypeError, ValueError) as error:
        raise DataError(
            f"The statistic must give numbers, alone or in a dict, Series or array: {error}"
        ) from error
    if not len(found):
        raise DataError("The statistic gave no number.")
    if isinstance(value, pd.Series):
        return found, value.index
    return found, index_of(tuple(value) if isinstance(value, Mapping) else range(len(found)))
