"""Each row's influence on a fit."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.data.chunks import split_trials, sum_by, weights_of
from jaxlogit.errors import DataError
from jaxlogit.inference import influence
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.prediction import row_index
from jaxlogit.inference.resamples import plans
from jaxlogit.inference.resamples.schemes import Population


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
    block, model, n = (
        fitted.rows("influence()", dense=True),
        fitted.model,
        fitted.estimate.sample.n_rows,
    )
    if block.group is not None:
        raise DataError("This likelihood is of groups, so no row has an influence of its own.")
    assert fitted.data is not None
    assert fitted.solved is not None
    weights, index = weights_of(block), row_index(fitted.data)
    each = np.minimum(weights, 1) if fitted.estimate.sample.weight_kind == "frequency" else weights
    rows, source, _ = split_trials(block)
    group = Population(rows, weights / np.where(each > 0, each, 1), source)
    labelled = functools.partial(pd.DataFrame, index=index, columns=fitted.model.index)

    rates = influence.weight_derivatives(
        plans.on_population(fitted, group), fitted.model.functionals
    )
    effects = labelled(
        sum_by(source, rates * group.copy_weights[:, None], n) + fitted.nan_if_aliased
    )

    refitted = table = None
    if leave_one_out:

        def without(numbers: range) -> np.ndarray:
            return group.weights(
                np.maximum(group.counts - (np.arange(n) == np.array(numbers)[:, None]), 0)
            )

        plan = plans.Plan(group, without, n, "leave one out")
        refits = plans.run(fitted, plan, variation=1 / group.counts.sum())
        refitted = labelled(refits.linear(fitted.model.reported) + fitted.nan_if_aliased)
    if model.family.has_expected_information and model.family.has_event and not model.is_shrunk:
        is_sampled = fitted.estimate.sample.weight_kind == "sampling"
        unit = float(weights[weights > 0].mean()) if is_sampled else 1.0
        table = pd.DataFrame(influence.diagnostics(fitted.solved, block, each, unit), index)
    return Influence(effects, refitted, table)
