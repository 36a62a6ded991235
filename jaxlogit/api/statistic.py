"""`bootstrap`: resampling a whole analysis, which is any function of a table."""

import itertools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.api.result import Fit
from jaxlogit.checks import require_choice, require_count, require_level
from jaxlogit.core.status import Status
from jaxlogit.data import frames
from jaxlogit.data.blocks import Block
from jaxlogit.data.crossed import crossed, names_columns
from jaxlogit.data.per_row import column_values
from jaxlogit.errors import DataError, DataWarning, SeparationError, warn
from jaxlogit.inference.resamples import expansion, intervals, plans, schemes
from jaxlogit.reports.report import Report, interval, number
from jaxlogit.runtime.precision import in_float64
from jaxlogit.runtime.progress import progress
from jaxlogit.runtime.threads import batches
from jaxlogit.storage import Stored

JACKKNIFE_GROUPS = 200  # more units than this are left out a group at a time


@dataclass(frozen=True, eq=False, repr=False)
class Resampled(Stored):
    """The result of `jl.bootstrap`. A resample with no value is NaN, counted, and left out."""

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

    def conf_int(self, method: str | None = None, level: float = 0.95) -> pd.DataFrame:
        """By "bca" (the default), "percentile" or "basic"."""
        return self._table(self._interval(method, level).limits)

    def monte_carlo_error(self, method: str | None = None, level: float = 0.95) -> pd.DataFrame:
        """How much each limit of `conf_int` would vary between seeds, as a standard error."""
        return self._table(self._interval(method, level).errors)

    def summary(self, method: str | None = None, level: float = 0.95) -> Report:
        table = self.conf_int(method, level)
        table.insert(0, "estimate", self.estimate)
        cells = [("", "estimate", f"{100 * level:g}% {(method or 'bca').replace('bca', 'BCa')}")]
        cells += [(str(k), number(v, 4), interval(a, b, 4)) for k, v, a, b in table.itertuples()]
        endings = (f", {n:,} {k.replace('_', '-')}" for k, n in self.counts.items() if n)
        heading = f"Bootstrap: {self.n_resamples:,} resamples ({self.scheme}){''.join(endings)}"
        return Report(table, (heading,), tuple(cells))

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def _table(self, values: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(values, self.estimate.index, pd.Index(["lower", "upper"]))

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
    plan = _plan(data, n_resamples, seed, indices, kind, strata, cluster)
    group, name = plan.group, cluster[-1] if names_columns(cluster, data) else cluster

    def under(weights: np.ndarray) -> tuple[np.ndarray, pd.Index]:
        if kind == "bayesian":
            return _numbers(statistic(data.copy(), weights))
        return _numbers(statistic(_repeated(data, weights.astype(int), name)))

    (whole, names), causes = under(np.ones(len(data))), []

    def attempt(weights: np.ndarray) -> tuple[Any, Status]:
        try:
            found, own = under(weights)
        except Exception as error:  # it ran on the whole data, so the fault is the resample's
            causes.append(repr(error))
            return np.nan, Status.SEPARATED if isinstance(
                error, SeparationError
            ) else Status.NOT_FINITE
        if not own.equals(names):
            # A lost level may have been the reference, which changes what the others mean.
            if len(own) != len(names) or not names.isin(own).all():
                causes.append("other names than those of the estimate")
                return np.nan, Status.RANK_DEFICIENT
            found = found[own.get_indexer(names)]
        causes.extend(["NaN"] * (is_lost := bool(np.any(np.isnan(found) & ~np.isnan(whole)))))
        return found, Status.NOT_FINITE if is_lost else Status.CONVERGED

    unit = np.arange(len(data)) if group.unit is None else group.unit
    part = np.random.default_rng(0).permutation(len(group.counts)) % JACKKNIFE_GROUPS
    count, n_parts = plan.n_resamples, part.max() + 1
    values, status = np.empty((count + n_parts, len(names))), np.empty(count + n_parts, np.int8)
    runs = (range(count)[some] for some in batches(count, 8.0 * len(data), 2**22))
    drawn = itertools.chain.from_iterable(map(in_float64(plan.weighting), runs))
    left_out = (part[unit] != i for i in range(n_parts))
    with warnings.catch_warnings(), progress(len(values), "Resampling") as advance:
        warnings.simplefilter("ignore", DataWarning)
        for i, weights in enumerate(itertools.chain(drawn, left_out)):
            values[i], status[i] = attempt(weights * 1.0)
            advance(1)
    if lost := np.count_nonzero(status[:count]):
        warn(
            f"{lost:,} of {count:,} resamples have no value, and are left out. "
            f"The first: {causes[0]}"
        )
    is_clustered = cluster is not None
    shape = expansion.from_jackknife(
        values[:count], values[count:], part, group, is_clustered, kind
    )
    estimate = pd.Series(whole, names, name="estimate")
    draws = pd.DataFrame(values[:count], columns=names)
    return Resampled(estimate, draws, status[:count], plan.scheme, shape)


def _plan(
    data: Any,
    n_resamples: int | None,
    seed: int,
    indices: Any,
    kind: str,
    strata: Any,
    cluster: Any,
) -> plans.Plan:
    n, frame = len(data), data if isinstance(data, pd.DataFrame) else None
    if n < 2:
        raise DataError("The bootstrap needs two rows or more.")
    block = Block(np.arange(n)[:, None] * 1.0, np.zeros(n))
    if indices is not None:
        plans.require_only_indices(n_resamples, seed, kind, strata, cluster)
        return plans.given(block, indices)
    count = 2000 if n_resamples is None else n_resamples
    require_count(count, "n_resamples")
    require_count(seed, "seed", least=0)
    require_choice(kind, "kind", ("cases", "bayesian"))

    def labels(values: Any, role: str) -> np.ndarray | None:
        values = crossed(values, frame, role) if names_columns(values, frame) else values
        return None if values is None else column_values(values, frame, n, role)

    group = schemes.population(block, False, labels(strata, "strata"), labels(cluster, "cluster"))
    if group.strata is not None and np.bincount(group.strata).min() < 2:
        raise DataError("A stratum with one cluster or row never varies. Merge it with another.")
    draw = schemes.bayesian if kind == "bayesian" else schemes.with_replacement
    return plans.Plan(group, draw(group, seed), count, plans.scheme_name(kind, strata, cluster))


def _repeated(data: Any, counts: np.ndarray, cluster: Any) -> Any:
    rows = np.repeat(np.arange(len(data)), counts)
    if isinstance(data, np.ndarray):
        return data[rows]
    drawn = data.take(rows)
    drawn.index = pd.RangeIndex(len(rows))
    if isinstance(cluster, str) and counts.max() > 1:
        copy = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
        labels = drawn[cluster]
        if labels.dtype.kind in "iuf":
            drawn[cluster] = labels + copy * (np.ptp(labels.to_numpy(float)).astype(int) + 1)
        else:
            drawn[cluster] = labels.astype(str) + np.where(
                copy, np.char.mod(" (copy %d)", copy), ""
            )
    return drawn


def _numbers(value: Any) -> tuple[np.ndarray, pd.Index]:
    """What a statistic gave, and its names."""
    if isinstance(value, Fit):
        return value._fitted.coef, value._fitted.model.index
    try:
        value = value.stack() if isinstance(value, pd.DataFrame) else value
        value = pd.Series(value) if isinstance(value, Mapping) else value
        found = np.array([float(number) for number in np.ravel(value)])
    except (TypeError, ValueError) as error:
        raise DataError(
            f"The statistic must give numbers, alone or in a dict, Series or array: {error}"
        ) from error
    if not len(found):
        raise DataError("The statistic gave no number.")
    return found, value.index if isinstance(value, pd.Series) else pd.RangeIndex(len(found))
