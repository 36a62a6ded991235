"""Ways to resample, each as weights on one shared set of rows."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from jax.tree_util import Partial

from jaxlogit.data.blocks import Block, Strata
from jaxlogit.data.chunks import chunks, is_sparse, split_trials, take, weights_of, whole_numbers
from jaxlogit.errors import DataError
from jaxlogit.fitting.refit import Weighting
from jaxlogit.inference.covariance.strata import of_clusters
from jaxlogit.inference.covariance.units import copies_of
from jaxlogit.inference.resamples.sampler import Sampler, UnitRows

MERGE_GAIN = (
    4  # a multinomial draw costs about this many single ones, and then saves the refit rows
)


@dataclass(frozen=True)
class Population:
    """The units that are resampled: observations, or whole clusters."""

    rows: Block  # single trials, with their full weights
    counts: np.ndarray  # how many identical copies of each unit there are
    unit: np.ndarray | None = None  # of each row, if the rows are not themselves the units
    strata: np.ndarray | None = None  # of each unit
    merged_into: np.ndarray | None = None  # the row that stands for each, if some were merged
    survey: Strata | None = None  # then `strata` are positions in it

    @functools.cached_property
    def copy_weights(self) -> np.ndarray:
        """What one copy of its unit adds to the weight of each row."""
        counts = self.counts if self.unit is None else self.counts[self.unit]
        return weights_of(self.rows) / np.where(counts > 0, counts, 1)

    @functools.cached_property
    def unit_rows(self) -> UnitRows:
        return UnitRows(self.unit, None if np.all(self.copy_weights == 1) else self.copy_weights)


def population(
    block: Block,
    is_frequency: bool,
    strata: np.ndarray | None,
    cluster: np.ndarray | None,
    by_row: bool = False,
) -> Population:
    """With `by_row`, and no clusters, a row's trials are drawn together."""
    rows, source, trials = _observed(block)
    strata = None if strata is None else pd.factorize(strata[source])[0]
    if cluster is None and by_row:
        _, first, unit = np.unique(source, return_index=True, return_inverse=True)
        counts = copies_of(block, not is_frequency)[source[first]]
        return _varied(Population(rows, counts, unit, None if strata is None else strata[first]))
    if cluster is None:
        counts = weights_of(rows) if is_frequency else trials
        return _varied(merge_identical(Population(rows, counts, None, strata)))
    unit, labels = pd.factorize(cluster[source])
    if len(labels) < 2:
        raise DataError("There is only one cluster, so every resample would be the same.")
    if strata is not None:
        of_cluster = of_clusters(unit, strata)
        if np.any(of_cluster[unit] != strata):
            raise DataError(
                "A cluster spans several strata. Give strata that hold whole clusters or, if they "
                "are numbered within strata, both columns: cluster='stratum:cluster'."
            )
        strata = of_cluster
    return _varied(Population(rows, np.ones(len(labels)), unit, strata))


def surveyed(block: Block, is_frequency: bool, survey: Strata) -> Population:
    rows, _, trials = _observed(block)
    assert rows.stratum is not None
    if rows.cluster is None:
        counts = weights_of(rows) if is_frequency else trials
        return replace(merge_identical(Population(rows, counts, None, rows.stratum)), survey=survey)
    unit = pd.factorize(rows.cluster)[0]
    strata = of_clusters(unit, rows.stratum)
    return Population(rows, np.ones(len(strata)), unit, strata, survey=survey)


def composition(block: Block, group: Population) -> Any:
    """The part of each row of a `population` that each row of `block` makes up, as a matrix."""
    from scipy.sparse import csr_array

    rows, source, _ = _observed(block)
    place = np.arange(len(source)) if group.merged_into is None else group.merged_into
    parts = weights_of(rows) / weights_of(group.rows)[place]
    return csr_array((parts, (place, source)), (len(group.rows.y), len(block.y)))


def _observed(block: Block) -> tuple[Block, np.ndarray, np.ndarray]:
    rows, source, trials = split_trials(block)
    if rows.weights is None or rows.weights.all():
        return rows, source, trials
    used = rows.weights > 0
    return take(rows, used), source[used], trials[used]


def _varied(group: Population) -> Population:
    if group.strata is not None and np.bincount(group.strata).max() == 1:
        raise DataError(
            "Every stratum holds only one cluster or one distinct row, so every resample would be "
            "the same. Give wider strata."
        )
    return group


def merge_identical(group: Population) -> Population:
    """One row for each distinct observation, if that leaves far fewer than there are."""
    X, most = group.rows.X, group.counts.sum() / MERGE_GAIN
    if is_sparse(X):
        return group
    each = None if group.rows.weights is None else group.copy_weights
    beside = [
        v
        for v in (group.rows.y, each, group.rows.offset, group.rows.size, group.strata)
        if v is not None
    ]
    mixers = np.random.default_rng(0).uniform(1, 2, X.shape[1] + len(beside))
    sizes = np.abs(X[:1000]).max(axis=0)
    mixers[: X.shape[1]] /= np.where(sizes > 0, sizes, 1)
    keys = X @ mixers[: X.shape[1]]
    for values, mixer in zip(beside, mixers[X.shape[1] :], strict=True):
        keys += mixer * values
    codes, distinct = pd.factorize(keys.view(np.int64))
    if len(distinct) > 2 * most:
        return group

    # Equal keys only suggest equal rows, so each row is compared with the one that replaces it.
    chosen = np.empty(len(distinct), np.intp)
    chosen[codes] = np.arange(len(codes))
    few, start = X[chosen], 0
    for chunk in chunks([group.rows]):
        if not np.array_equal(few.take(codes[start : start + len(chunk.y)], axis=0), chunk.X):
            return group
        start += len(chunk.y)
    if not all(np.array_equal(values[chosen][codes], values) for values in beside):
        return group

    # Sorted, the same observations get the same resamples however they were laid out.
    table = np.column_stack([few, *(values[chosen] for values in beside if values is not each)])
    table = table if each is None else np.column_stack([table, each[chosen]])
    _, first, place = np.unique(table, axis=0, return_index=True, return_inverse=True)
    if len(first) > most:
        return group
    counts = np.bincount(place.ravel(), np.bincount(codes, group.counts))
    chosen = chosen[first]
    rows = take(group.rows, chosen)._replace(weights=counts * (1 if each is None else each[chosen]))
    strata = None if group.strata is None else group.strata[chosen]
    return Population(rows, counts, None, strata, place.ravel()[codes])


def with_replacement(group: Population, seed: int, picks_all: bool = False) -> Weighting:
    """The ordinary bootstrap: as many units as there are, from each stratum."""
    counts = whole_numbers(group.counts)
    if group.survey is not None:
        return _rescaled(group, counts, seed)
    strata = np.zeros(len(counts), int) if group.strata is None else group.strata
    order = np.arange(len(counts)) if group.strata is None else np.argsort(strata, kind="stable")
    totals = np.bincount(strata, counts).astype(np.int64)
    n = int(totals.sum())
    if n >= MERGE_GAIN * len(counts):
        members = np.split(order, np.cumsum(np.bincount(strata))[:-1])

        def multinomial(generator: np.random.Generator) -> np.ndarray:
            drawn = np.zeros(len(counts))
            for units, total in zip(members, totals, strict=True):
                drawn[units] = generator.multinomial(total, counts[units] / total)
            return drawn

        return _from_generators(group, seed, multinomial)

    sampler = Sampler.of(counts, group.strata, group.unit_rows, seed, picks_all)
    return Partial(Sampler.weights, sampler)


def _rescaled(group: Population, counts: np.ndarray, seed: int) -> Weighting:
    """Rao, Wu and Yue (1992): one unit fewer from each stratum, so that the variance is unbiased.

    Units that were not fitted are drawn too. The finite-population correction shrinks the counts.
    """
    assert group.survey is not None
    assert group.strata is not None
    sizes, n_units = whole_numbers(group.survey.sizes), len(counts)
    others = sizes - np.bincount(group.strata, counts, len(sizes)).astype(np.int64)
    order = np.argsort(np.concatenate([group.strata, np.arange(len(sizes))]), kind="stable")
    unit = np.repeat(order, np.concatenate([counts, others])[order])
    draws = np.maximum(sizes - 1, 0)
    first, width = np.repeat(np.cumsum(sizes) - sizes, draws), np.repeat(sizes, draws)
    shrinkage = np.sqrt(1 - group.survey.fractions)[group.strata]
    base, gain = (1 - shrinkage) * counts, shrinkage * (sizes / np.maximum(draws, 1))[group.strata]

    def draw(generator: np.random.Generator) -> np.ndarray:
        picked = unit[first + (generator.random(len(first)) * width).astype(np.intp)]
        return base + gain * np.bincount(picked, minlength=n_units)[:n_units]

    return _from_generators(group, seed, draw)


def bayesian(group: Population, seed: int) -> Weighting:
    """Dirichlet weights, which never leave a row out. Rubin (1981)."""
    strata = np.zeros(len(group.counts), int) if group.strata is None else group.strata
    totals = np.bincount(strata, group.counts)

    def dirichlet(generator: np.random.Generator) -> np.ndarray:
        drawn = generator.standard_gamma(group.counts)
        return drawn * (totals / np.bincount(strata, drawn))[strata]

    return _from_generators(group, seed, dirichlet)


def parametric(
    block: Block, chances: np.ndarray, seed: int, simulate: Callable | None = None
) -> tuple[Population, Weighting]:
    """New outcomes from the fitted `chances` (rows × outcomes), for the same predictors.

    Each row is laid out once for every outcome, so a new outcome is again only a new weight.
    `simulate(generator)` gives each resample its own chances, as random effects do.
    """
    trials = whole_numbers(weights_of(block) * (1 if block.trials is None else block.trials))
    (n, K), chances = chances.shape, chances / chances.sum(axis=1, keepdims=True)
    source, expected = np.repeat(np.arange(n), K), (trials[:, None] * chances).ravel()
    rows = take(block, source)._replace(
        y=np.tile(np.arange(K) * 1.0, n), trials=None, weights=expected
    )

    def draw(generator: np.random.Generator) -> np.ndarray:
        return generator.multinomial(trials, simulate(generator) if simulate else chances).ravel()

    group = Population(rows, expected, None, source)
    return group, _from_generators(group, seed, draw)


def by_index(block: Block, indices: np.ndarray) -> tuple[Population, Weighting]:
    """The caller's own resamples. A row that is drawn brings its weight and its trials along."""
    rows, source, _ = _observed(block)
    n = len(block.y)
    group = Population(rows, np.ones(n), source)

    def weighting(numbers: Iterable[int]) -> np.ndarray:
        drawn = [np.bincount(indices[i], minlength=n) for i in numbers]
        return group.unit_rows.weights(np.stack(drawn))

    return group, weighting


def _from_generators(
    group: Population, seed: int, draw: Callable[[np.random.Generator], np.ndarray]
) -> Weighting:
    def weighting(numbers: Iterable[int]) -> np.ndarray:
        drawn = [draw(np.random.default_rng([seed, i])) for i in numbers]
        return group.unit_rows.weights(np.stack(drawn))

    return weighting
