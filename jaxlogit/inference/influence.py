"""How much each row moves the fit."""

import functools
from typing import Any, cast

import numpy as np
import pandas as pd

from jaxlogit.core.likelihood import row_information
from jaxlogit.data.blocks import Block, Dataset
from jaxlogit.data.chunks import split_trials, sum_by, trials_of, weights_of
from jaxlogit.errors import DataError
from jaxlogit.fitting.solved import Solved
from jaxlogit.inference.covariance.sandwich import model_root
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.prediction import row_index
from jaxlogit.inference.resamples import plans
from jaxlogit.inference.resamples.jackknife import weight_derivative
from jaxlogit.inference.resamples.schemes import Population
from jaxlogit.runtime.memory import require_memory


def row_influence(fitted: Fitted, leave_one_out: bool) -> tuple[Any, Any, Any]:
    """Tables by row: the first-order effects, any exact refits, and any of R's diagnostics."""
    model, sample = fitted.model, fitted.estimate.sample
    block = fitted.rows("influence()", dense=True)
    if block.group is not None:
        raise DataError("This likelihood is of groups, so no row has an influence of its own.")
    solved = fitted.solved or fitted.optimum
    if solved.problem.method.levels:  # a large factor is solved from its sparse columns
        block = fitted.rows("influence()")
    weights, index, n = weights_of(block), row_index(cast(Dataset, fitted.data)), sample.n_rows
    each = np.minimum(weights, 1) if sample.weight_kind == "frequency" else weights
    rows, source, _ = split_trials(block)
    group = Population(rows, weights / np.where(each > 0, each, 1), source)
    labelled = functools.partial(pd.DataFrame, index=index, columns=model.index)

    need = 24.0 * len(rows.y) * len(model.functionals)
    require_memory(need, "the influence of every row", "Use fewer rows or terms.")
    rates = weight_derivative(plans.on_population(solved, group))(model.functionals)
    effects = sum_by(source, rates * group.copy_weights[:, None], n) + fitted.nan_if_aliased

    def without(numbers: range) -> np.ndarray:
        left_out = np.arange(n) == np.array(numbers)[:, None]
        return group.unit_rows.weights(np.maximum(group.counts - left_out, 0))

    refitted = table = None
    if leave_one_out:
        plan = plans.Plan(group, without, n, "leave one out")
        refits = plans.run(fitted, plan, variation=1 / group.counts.sum())
        refitted = labelled(refits.linear(model.reported) + fitted.nan_if_aliased)
    if model.family.has_leverages and not model.is_shrunk:
        unit = float(weights[weights > 0].mean()) if sample.weight_kind == "sampling" else 1.0
        table = pd.DataFrame(_diagnostics(solved, block, each, unit), index)
    return labelled(effects), refitted, table


def _diagnostics(solved: Solved, block: Block, each: np.ndarray, unit: float) -> dict[str, Any]:
    """R's hatvalues, residuals and cooks.distance, for a copy of each row with weight `each`.

    A weight of `unit` counts as one observation.
    """
    problem, family = solved.problem, solved.problem.model.family
    root = model_root(family.with_information(None), problem.objective, solved.end)
    rows = problem.units(block)
    z, whitened = rows.predictors(solved.theta), rows.X.times(root)
    excess, variance, deviance = family.residuals(z, block)
    information = variance  # as it is under a canonical link
    if not family.is_canonical:
        information = trials_of(block) * row_information(family.loss, z)[0, 0]
    leverage = each * information * np.einsum("kn,kn->n", whitened, whitened)
    deviance = np.maximum(each / unit * deviance, 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        pearson = np.where(excess == 0, 0, excess * np.sqrt(each / unit / variance))
        cook = np.where(leverage < 1 - 1e-12, (pearson / (1 - leverage)) ** 2, np.nan)
    return {
        "leverage": leverage,
        "pearson_residual": pearson,
        "deviance_residual": np.sign(excess) * np.sqrt(deviance),
        "cooks_distance": cook * leverage / max(len(root), 1),
    }
