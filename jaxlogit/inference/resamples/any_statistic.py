"""Resampling any function of a table, by calling it for each resample."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.checks import require_choice, require_count
from jaxlogit.core.status import Status
from jaxlogit.data.blocks import Block
from jaxlogit.data.crossed import names_columns, resampled_labels, several_columns
from jaxlogit.data.per_row import column_values
from jaxlogit.errors import DataError, SeparationError, warn, without_data_warnings
from jaxlogit.inference.resamples import expansion, plans, schemes, separated
from jaxlogit.runtime.precision import in_float64
from jaxlogit.runtime.progress import progress
from jaxlogit.runtime.threads import batches

JACKKNIFE_GROUPS = 200  # more units than this are left out a group at a time


def resample_statistic(
    statistic: Callable[..., tuple[np.ndarray, pd.Index]],
    data: Any,
    plan: plans.Plan,
    kind: str,
    cluster: Any,
) -> tuple[pd.Series, pd.DataFrame, np.ndarray, np.ndarray]:
    """The estimate, each resample's values and status, and what BCa needs from the jackknife."""
    group, columns = plan.group, _naming_clusters(cluster, data)
    # A resample gets a new index, and pandas takes rows fastest from one of plain integers.
    # A copy also joins the columns of each type, which a file's reader leaves apart.
    numbered = data if isinstance(data, np.ndarray) else data.copy().set_axis(np.arange(len(data)))

    def under(weights: np.ndarray) -> tuple[np.ndarray, pd.Index]:
        if kind == "bayesian":
            return statistic(data.copy(), weights * 1.0)
        return statistic(_repeated(numbered, weights.astype(np.intp), columns))

    whole, names = under(np.ones(len(data)))
    count, n_parts = plan.n_resamples, _n_parts(plan, cluster is not None)
    part = np.random.default_rng(0).permutation(len(group.counts)) % n_parts
    of_row = part if group.unit is None else part[group.unit]
    runs = (range(count)[some] for some in batches(count, 8.0 * len(data), 2**22))
    drawn = itertools.chain.from_iterable(map(in_float64(plan.weighting), runs))
    left_out = (of_row != i for i in range(n_parts))

    values, status = np.empty((count + n_parts, len(names))), np.empty(count + n_parts, np.int8)
    first_cause = None
    with without_data_warnings(), progress(len(values), "Resampling") as advance:
        for i, weights in enumerate(itertools.chain(drawn, left_out)):
            values[i], status[i], cause = _attempt(under, weights, whole, names)
            first_cause = first_cause or cause
            advance(1)
    if lost := np.count_nonzero(_is_lost(values[:count], whole)):
        warn(
            f"{np.count_nonzero(status[:count]):,} of {count:,} resamples have no finite estimate. "
            f"In {lost:,} a value is undetermined, and is left out. The first: {first_cause}"
        )
    shape = expansion.from_jackknife(
        values[:count], values[count:], part, group, cluster is not None, kind
    )
    draws = pd.DataFrame(values[:count], columns=names)
    return pd.Series(whole, names, name="estimate"), draws, status[:count], shape


def _n_parts(plan: plans.Plan, is_clustered: bool) -> int:
    """How many calls the jackknife makes.

    Where it gives only the acceleration of many rows, a call for every ten resamples adds under a
    tenth to the limits' Monte Carlo error.
    """
    n_units = len(plan.group.counts)
    if n_units <= JACKKNIFE_GROUPS or is_clustered:
        return min(n_units, JACKKNIFE_GROUPS)
    return min(max(plan.n_resamples // 10, 20), JACKKNIFE_GROUPS)


def _attempt(
    under: Callable, weights: np.ndarray, whole: np.ndarray, names: pd.Index
) -> tuple[Any, Status, str | None]:
    """One resample's values, how it ended and, if it lacks some, why."""

    def in_order() -> np.ndarray:
        found, own = under(weights)
        if own.equals(names):
            return found
        # A lost level may have been the reference, which changes what the others mean.
        if len(own) != len(names) or not names.isin(own).all():
            raise _OtherNamesError("other names than those of the estimate")
        return found[own.get_indexer(names)]

    status, cause = Status.CONVERGED, "NaN"
    try:
        try:
            found = in_order()
        except SeparationError as error:
            status, cause = Status.SEPARATED, repr(error)
            found = separated.limit_of(in_order)
    except _OtherNamesError as error:
        return np.nan, status or Status.RANK_DEFICIENT, str(error)
    except Exception as error:  # it ran on the whole data, so the fault is the resample's
        return np.nan, status or Status.NOT_FINITE, repr(error)
    if np.isnan(found).any() and _is_lost(found, whole):
        return found, status or Status.NOT_FINITE, cause
    return found, status, None


class _OtherNamesError(Exception):
    """A resample's values are not those of the estimate."""


def _is_lost(values: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.asarray(np.any(np.isnan(values) & ~np.isnan(whole), axis=-1))


def plan_of_rows(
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
        values = resampled_labels(values, frame, role)
        return None if values is None else column_values(values, frame, n, role)

    group = schemes.population(block, False, labels(strata, "strata"), labels(cluster, "cluster"))
    if group.strata is not None and np.bincount(group.strata).min() < 2:
        raise DataError("A stratum with one cluster or row never varies. Merge it with another.")
    draw = schemes.bayesian if kind == "bayesian" else schemes.with_replacement
    return plans.Plan(group, draw(group, seed), count, plans.scheme_name(kind, strata, cluster))


def _naming_clusters(cluster: Any, data: Any) -> list[str]:
    """The columns in which a cluster's copies need labels of their own. Of "a:b", b will do."""
    listed = cluster if names_columns(cluster, data) else [cluster]
    names = [(several_columns(each, data) or [each])[-1] for each in listed]
    return list(dict.fromkeys(name for name in names if isinstance(name, str)))


def _repeated(data: Any, counts: np.ndarray, columns: list[str]) -> Any:
    # Each row as often as its count. `np.repeat` takes twice as long over such short runs.
    ends = counts.cumsum()
    rows = np.bincount(ends)[: ends[-1]].cumsum()
    if isinstance(data, np.ndarray):
        return data.take(rows, axis=0)
    drawn = data.take(rows)
    drawn.index = pd.RangeIndex(len(rows))
    for name in columns if columns and counts.max() > 1 else ():
        copy = np.arange(len(rows)) - (ends - counts)[rows]
        labels = drawn[name]
        if labels.dtype.kind in "iuf":
            drawn[name] = labels + copy * (np.ptp(labels.to_numpy(float)).astype(int) + 1)
        else:
            drawn[name] = labels.astype(str) + np.where(copy, np.char.mod(" (copy %d)", copy), "")
    return drawn
