"""Each row's influence on a fit."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.api import options, resamples
from jaxlogit.api.fitted import Fitted
from jaxlogit.api.prediction import row_index
from jaxlogit.data.chunks import split_trials, weights_of
from jaxlogit.errors import DataError
from jaxlogit.inference import covariance, influence
from jaxlogit.inference.intervals import sum_by
from jaxlogit.inference.schemes import Population


@dataclass(frozen=True, eq=False, repr=False)
class Influence:
    """A row for each fitted row or, with `freq_weights`, for one copy of it."""

    effects: pd.DataFrame  # the coefficients with the row minus those without, to first order
    leave_one_out: pd.DataFrame | None  # the coefficients of an exact refit without the row
    _table: pd.DataFrame | None

    @property
    def table(self) -> pd.DataFrame:
        """leverage, pearson_residual, deviance_residual and cooks_distance, as R gives them."""
        if self._table is None:
            raise DataError(
                "Leverage and residuals need a binary likelihood with no L1, L2 or custom penalty. "
                "Use .effects, or .leave_one_out."
            )
        return self._table

    leverage = property(lambda self: self.table["leverage"])
    pearson_residual = property(lambda self: self.table["pearson_residual"])
    deviance_residual = property(lambda self: self.table["deviance_residual"])
    cooks_distance = property(lambda self: self.table["cooks_distance"])

    def __repr__(self) -> str:
        return repr(self.effects if self._table is None else self._table)

    def _repr_html_(self) -> Any:
        return (self.effects if self._table is None else self._table).to_html(max_rows=20)


def row_influence(fitted: Fitted, leave_one_out: bool) -> Influence:
    options.require_dense(fitted.dataset, "influence()")
    block, spec, n = fitted.rows("influence()"), fitted.spec, fitted.dataset.n_rows
    weights = weights_of(block)
    each = np.minimum(weights, 1) if fitted.dataset.weight_kind == "frequency" else weights
    rows, source, _ = split_trials(block)
    group = Population(rows, weights / np.where(each > 0, each, 1), source)
    labelled = functools.partial(pd.DataFrame, index=row_index(fitted), columns=fitted.index.view())

    rates = influence.weight_derivatives(resamples.on_population(fitted, group), fitted.functionals)
    effects = labelled(sum_by(source, rates * group.copy_weights[:, None], n) + fitted.blank)

    refitted = table = None
    if leave_one_out:

        def without(numbers: np.ndarray) -> np.ndarray:
            return group.weights(np.maximum(group.counts - (np.arange(n) == numbers[:, None]), 0))

        plan = resamples.Plan(group, without, n, "leave one out")
        refits = resamples.run(fitted, plan, variation=1 / group.counts.sum())
        refitted = labelled(refits.linear(fitted.reported) + fitted.blank)
    if spec.loss.is_likelihood and spec.n_classes is None and not spec.is_shrunk:
        root = covariance.model_root(fitted.found)
        table = pd.DataFrame(
            influence.diagnostics(fitted.found, root, block, each), row_index(fitted)
        )
    return Influence(effects, refitted, table)
