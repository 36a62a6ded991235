"""From the options of a bootstrap to its resamples and their refits."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxlogit.checks import require_choice, require_count
from jaxlogit.core.status import Status
from jaxlogit.data.blocks import Block, Dataset
from jaxlogit.data.chunks import single_trials, weights_of
from jaxlogit.data.crossed import crossed_clusters_error, resampled_labels
from jaxlogit.data.per_row import column_values
from jaxlogit.data.sets import require_nested
from jaxlogit.errors import DataError, warn
from jaxlogit.fitting.method import is_too_wide
from jaxlogit.fitting.problem import set_up
from jaxlogit.fitting.refit import Refits, Weighting, refit
from jaxlogit.fitting.solve import solve
from jaxlogit.fitting.solved import Solved
from jaxlogit.fitting.specification import require_shared, specify
from jaxlogit.inference.covariance.kinds import (
    counts_single_trials,
    in_whole_rows,
    with_rows_as_units,
)
from jaxlogit.inference.covariance.strata import of_clusters
from jaxlogit.inference.effects.estimands import Shares
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.resamples import schemes
from jaxlogit.inference.resamples.schemes import Population

KINDS = ("cases", "parametric", "bayesian")


class Recipe(NamedTuple):
    """Enough to draw the resamples again, since their weights are too many to keep."""

    kind: str
    seed: int = 0
    cluster: np.ndarray | None = None  # of each fitted row, as codes
    indices: np.ndarray | None = None
    picks_all: bool = True  # with no Poisson counts, which is how version 0.2 drew and stored them


class Plan(NamedTuple):
    group: Population
    weighting: Weighting
    n_resamples: int
    scheme: str  # as the summary names it
    recipe: Recipe | None = None


def drawn(
    fitted: Fitted,
    n_resamples: int,
    seed: int,
    kind: str | None = None,
    strata: Any = None,
    cluster: Any = None,
) -> Plan:
    require_count(n_resamples, "n_resamples")
    require_count(seed, "seed", least=0)
    block, dataset, model = fitted.rows("The bootstrap"), fitted.data, fitted.model
    has_several_factors = model.family.structure.has_several_factors
    kind = ("parametric" if has_several_factors else "cases") if kind is None else kind
    require_choice(kind, "kind", KINDS)
    if has_several_factors and (kind != "parametric" or strata is not None or cluster is not None):
        raise DataError(
            "With several grouping factors, the bootstrap draws new effects and outcomes, since "
            "no one kind of group is independent. Leave out kind, strata and cluster."
        )
    assert dataset is not None
    if model.is_shrunk and cluster is None:
        dataset = _tested_without_penalty(fitted, dataset)

    if dataset.strata is not None:
        if kind != "cases" or strata is not None or cluster is not None:
            raise DataError(
                "A survey is resampled as it was drawn: leave out kind, strata and cluster."
            )
        group = _surveyed(block, dataset)
        weighting = schemes.with_replacement(group, seed)
        recipe = Recipe(kind, seed, block.cluster, picks_all=False)
        return Plan(group, weighting, n_resamples, "rescaled, as the survey was drawn", recipe)

    def labels(values: Any, role: str) -> np.ndarray:
        values = resampled_labels(values, dataset.frame, role)
        return column_values(values, dataset.frame, dataset.n_rows, role, kept=dataset.kept)

    if cluster is None and dataset.other_clusters:
        raise crossed_clusters_error()
    strata = None if strata is None else labels(strata, "strata")
    cluster = block.cluster if cluster is None else pd.factorize(labels(cluster, "cluster"))[0]
    if block.group is not None and kind != "parametric":
        cluster = block.group if cluster is None else cluster
        require_nested(block, cluster, "cluster")
    recipe = Recipe(kind, seed, cluster, picks_all=False)
    scheme = scheme_name(kind, strata, cluster)
    if kind != "parametric":
        is_frequency = dataset.weight_kind == "frequency"
        group = schemes.population(block, is_frequency, strata, cluster, dataset.by_row)
        scheme += ", of whole rows" * (dataset.by_row and cluster is None)
        draw = schemes.bayesian if kind == "bayesian" else schemes.with_replacement
        return Plan(group, draw(group, seed), n_resamples, scheme, recipe)
    if model.family.outcome.is_number or model.family.mean is not None:
        raise DataError(
            "Outcomes are drawn only for events and classes, with no mean=. Use kind='cases'."
        )
    if not model.family.is_likelihood:
        raise DataError("Outcomes can be drawn only from a likelihood. Use kind='cases'.")
    if fitted.estimate.dispersion is not None or (model.is_shrunk and dataset.by_row):
        raise DataError("Drawn outcomes would lack the overdispersion. Use kind='cases'.")
    if scheme != kind or dataset.weight_kind == "sampling":
        raise DataError(
            "The parametric bootstrap draws independent outcomes from a likelihood, so it would "
            "ignore clusters, strata and sampling_weights. Use kind='cases'."
        )
    coef, simulate = fitted.estimate.coef, None
    if block.group is not None:
        simulate = functools.partial(model.family.simulate, coef=coef, block=block)
        simulate(np.random.default_rng(0))  # refuses now, if it cannot
    chances = np.exp(model.family.log_chances(model.predictors(block.X, coef, block.offset))).T
    if np.isnan(chances).any():
        raise DataError(
            "The nonparallel curves cross, so some chances are negative. Use kind='cases'."
        )
    group, weighting = schemes.parametric(block, chances, seed, simulate)
    return Plan(group, weighting, n_resamples, scheme, recipe)


def _tested_without_penalty(fitted: Fitted, data: Dataset) -> Dataset:
    """By whole rows if they are overdispersed. Shrinkage would look like that, so it is removed."""
    family = fitted.model.family
    if not (counts_single_trials(data) and family.has_residuals):
        return data
    if is_too_wide(fitted.model) or fitted.estimate.n_free > data.n_rows:
        return in_whole_rows(data)  # nothing can be tested, and they are right either way
    solved = solve(set_up(specify(data, family, None), single_trials(data.blocks)))
    found = with_rows_as_units(solved, data)
    return data if found is None else found.data


def _surveyed(block: Block, data: Dataset) -> Population:
    assert data.strata is not None
    is_frequency = data.weight_kind == "frequency"
    if not data.by_row:
        return schemes.surveyed(block, is_frequency, data.strata)
    group = schemes.population(block, is_frequency, None, None, by_row=True)
    assert group.unit is not None
    assert group.rows.stratum is not None
    return replace(group, strata=of_clusters(group.unit, group.rows.stratum), survey=data.strata)


def scheme_name(kind: str, strata: Any, cluster: Any) -> str:
    return kind + ", by cluster" * (cluster is not None) + ", within strata" * (strata is not None)


def require_only_indices(n_resamples: Any, seed: int, kind: Any, strata: Any, cluster: Any) -> None:
    is_drawn = (n_resamples, seed) != (None, 0) or kind not in (None, "cases")
    if is_drawn or strata is not None or cluster is not None:
        raise DataError("indices fixes the resamples: leave out the options that draw them.")


def given(block: Block, indices: Any) -> Plan:
    if block.group is not None:
        raise DataError("indices would split the groups of this likelihood. Draw them with seed=.")
    indices = _checked_indices(indices, len(block.y))
    group, weighting = schemes.by_index(block, indices)
    return Plan(group, weighting, len(indices), "given indices", Recipe("given", indices=indices))


def row_shares(fitted: Fitted, group: Population, recipe: Recipe) -> Shares:
    """The weight that each fitted row has in each resample."""
    block, seed = fitted.rows("This effect"), recipe.seed
    if recipe.kind == "parametric":  # it draws only outcomes, so the covariates are drawn apart
        group = schemes.population(block, True, None, block.group)
    if recipe.indices is not None:
        weighting = schemes.by_index(block, recipe.indices)[1]
    elif recipe.kind == "bayesian":
        weighting = schemes.bayesian(group, seed)
    else:
        weighting = schemes.with_replacement(group, seed, recipe.picks_all)
    parts = schemes.composition(block, group)
    parts = parts if block.size is None else (parts * block.size).tocsr()
    return lambda numbers: np.ascontiguousarray(weighting(numbers) @ parts)


def effects_on_population(fitted: Fitted, group: Population, effects: np.ndarray) -> np.ndarray:
    """From the effects of the fitted rows' log weights to those of the weights that are drawn."""
    block = fitted.rows("This effect")
    weights = weights_of(block) * (1 if block.trials is None else block.trials)
    return schemes.composition(block, group) @ (
        effects / np.where(weights > 0, weights, 1)[:, None]
    )


def run(
    fitted: Fitted,
    plan: Plan,
    batch_size: int | None = None,
    devices: Sequence[Any] | None = None,
    variation: float = 1.0,
) -> Refits:
    """`variation` is the variance of each unit's count, which sets how exactly to solve."""
    group, weighting, n_refits = plan.group, plan.weighting, plan.n_resamples
    if batch_size is not None:
        require_count(batch_size, "batch_size")
        batch_size = min(batch_size, n_refits)
    if devices is not None:
        require_shared(fitted.model.family, "Sharing resamples between devices")
        fitted.rows("Sharing resamples between devices", dense=True)
        if not len(devices):
            raise DataError("devices needs at least one device.")
    counts = group.counts if group.unit is None else group.counts[group.unit]
    variances = variation * counts * group.copy_weights**2
    refits = refit(
        on_population(fitted.optimum, group), weighting, n_refits, variances, batch_size, devices
    )
    if failed := count_endings(refits.status)["failed"]:
        warn(f"{failed:,} of {n_refits:,} refits did not converge. They are NaN, and left out.")
    return refits


def on_population(solved: Solved, group: Population) -> Solved:
    problem = solved.problem
    same = group.rows is problem.block
    problem = problem if same else problem.on(group.rows)
    if group.unit is None and group.rows.group is not None:
        problem = replace(problem, simulates=True)
    return solved._replace(problem=problem)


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
    return indices.astype(np.min_scalar_type(n_rows))  # a copy, since the bootstrap keeps it
