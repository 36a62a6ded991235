"""Odds ratios between values of a column, as contrasts of the rows that the formula builds."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxlogit.data.chunks import with_intercept
from jaxlogit.errors import DataError
from jaxlogit.inference.effects.counterfactuals import FittedRows, grid
from jaxlogit.inference.effects.scales import checked_units, is_number


class Comparisons(NamedTuple):
    differences: np.ndarray  # of the model's columns, between each value and the reference
    labels: pd.Index
    reference: Any


def comparisons(
    rows: FittedRows, of: str, per: Any, by: Any, at: Any, reference: Any
) -> Comparisons:
    is_continuous, units = rows.is_continuous(of), checked_units(per)
    if units and (list(units) != [of] or at is not None or not is_continuous):
        raise DataError("With of=, per is only for that column, if continuous, in place of at=.")
    if reference is None:
        reference = rows.quantiles(of, [0.5])[0] if is_continuous else rows.levels_of(of)[0]
    if np.ndim(reference) or (is_continuous and not is_number(reference)):
        raise DataError(f"reference must be one value of {of!r}, not {reference!r}.")
    if at is None and is_continuous:
        at = reference + units.get(of, 1)
    elif at is None:
        at = [value for value in rows.levels_of(of) if value != reference]

    given = (
        dict(by) if isinstance(by, Mapping) else dict.fromkeys([] if by is None else _listed(by))
    )
    for name in given.keys() - set(rows.names):
        raise DataError(
            f"The model has no predictor {name!r}, so the odds ratio cannot depend on it. "
            f"Add the interaction {of} * {name} to the formula."
        )
    if of in given:
        raise DataError(f"{of!r} cannot be both of= and by=. Give its values with at=.")
    # The odds ratio depends on whatever shares a term with the column, so no table may hide that.
    terms = [names for names in rows.model.design.variables.values() if of in names]
    given |= {name: None for names in terms for name in names if name not in (of, *given)}
    values = {k: usual_values(rows, k) if v is None else _listed(v) for k, v in given.items()}
    index = grid(values | {of: _listed(at)})
    changes = {name: index.get_level_values(name) for name in index.names}
    alike = rows.take(np.full(len(index), rows.weights.argmax()))
    differences = alike.changed(changes) - alike.changed(changes | {of: reference})
    return Comparisons(with_intercept(differences, False), index, reference)


def usual_values(rows: FittedRows, name: str) -> list[Any]:
    """Where to give another column's effect: at each level, or at the quartiles."""
    if rows.is_continuous(name):
        return rows.quantiles(name, [0.25, 0.5, 0.75])
    return rows.levels_of(name)


def _listed(values: Any) -> list[Any]:
    return [values] if pd.api.types.is_scalar(values) else list(values)
