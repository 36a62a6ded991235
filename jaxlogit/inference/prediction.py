"""New rows as a fit sees them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxlogit.data import frames
from jaxlogit.data.blocks import Block, Dataset, GroupingFactor
from jaxlogit.data.chunks import chunks, trials_of, weights_of, with_intercept
from jaxlogit.data.crossed import crossed, several_columns
from jaxlogit.data.further import further_of, main_design
from jaxlogit.data.grouping import fitted_groups
from jaxlogit.data.per_row import column_values
from jaxlogit.errors import DataError, warn, without_data_warnings
from jaxlogit.families.group_means import GroupMeans
from jaxlogit.families.mixed import group_effects
from jaxlogit.fitting.model import Model
from jaxlogit.inference.fitted import Fitted
from jaxlogit.names import match_name


def new_rows(fitted: Fitted, new: Any, offset: Any) -> tuple[Any, np.ndarray | None, pd.Index]:
    """X, the offset and the index of `new`, or of the fitted rows if it is None."""
    model, estimate = fitted.model, fitted.estimate
    if offset is not None and (new is None or not model.has_offset):
        raise DataError("offset belongs with new rows, for a model that was fitted with one.")
    if new is None:
        block = fitted.rows("Predicting the fitted rows")
        assert fitted.data is not None
        return block.X, block.offset, row_index(fitted.data)

    new = frames.as_rows(new, [*predictors(model), *offset_columns(model)])
    X = model.design.matrix(new)
    n, frame = X.shape[0], frames.as_pandas(new) if frames.is_frame(new) else None
    if model.has_offset:
        offset = model.offset_column if offset is None else offset
        if offset is None and model.design.offset is not None:
            offset = model.design.offset.numbers(new)
        if offset is None:
            raise DataError("The model has an offset, so new rows need one too: pass offset=.")
        if isinstance(offset, int | float | np.number):
            offset = np.full(n, offset)
        gaps = model.formula is not None
        offset = column_values(offset, frame, n, "offset", numeric=True, allow_missing=gaps)
    if estimate.aliased.any():
        parts = (
            with_intercept(part.X, model.intercept) for part in chunks([Block(X, np.zeros(n))])
        )
        if count := sum(np.sum(~estimate.is_estimable(part)) for part in parts):
            warn(
                f"{count:,} of the new rows break a relation between columns that held in every "
                "fitted row. The data say nothing about them: redundant columns count as zero."
            )
    return X, offset, pd.RangeIndex(n) if frame is None else frame.index


class Fault(NamedTuple):
    rows: pd.Index
    example: str  # what is wrong with one of them


def computable_rows(
    fitted: Fitted, new: pd.DataFrame, known: Sequence[Fault]
) -> tuple[pd.DataFrame, list[Fault]]:
    """The rows whose terms exist, and why the others' do not, as for an unknown level or log(−1).

    The labels of `new` must be distinct. If no row would be left, the last fault is raised.
    """
    rows, faults, family = new, [], fitted.model.family

    def leave_out(labels: Any, example: str) -> pd.DataFrame:
        is_out = rows.index.isin(labels)
        if family.predicts_by_group:  # The others' shares would be those of a smaller group.
            groups = row_groups(fitted, rows, np.ones(len(rows), bool))
            is_out |= np.isin(groups, groups[is_out & (groups >= 0)])
        if is_out.all():
            raise DataError(example)
        if is_out.any():
            faults.append(Fault(rows.index[is_out], example))
        return rows.loc[~is_out]

    for fault in known:
        rows = leave_out(*fault)
    while True:  # Each pass finds every row that has one kind of fault.
        try:
            with without_data_warnings():
                new_rows(fitted, rows, None)
            return rows, faults
        except DataError as error:
            if not rows.index.isin(error.rows).any():
                raise
            rows = leave_out(error.rows, str(error))


def row_groups(fitted: Fitted, new: Any, is_complete: np.ndarray) -> np.ndarray:
    """For a model that predicts by group: each row's, or −1 if any row of it has a gap."""
    name = str(fitted.model.family.structure.within)
    if new is None:
        block = fitted.rows("Predicting the fitted rows")
        if np.any(weights_of(block) * trials_of(block) != 1):
            raise DataError(
                f"A prediction depends on the other rows of its {name}, and the fitted rows have "
                "weights or trials. Pass new rows, one for each member of a group."
            )
        return np.asarray(block.group)
    known = frames.as_pandas(new).columns if frames.is_frame(new) else ()
    if not all(part in known for part in several_columns(name, new) or [name]):
        raise DataError(
            "A row's prediction depends on the other rows of its group. Use a table of whole "
            f"groups, with the column {name!r}."
        )
    codes = crossed(name, new, "within")
    codes = np.where(np.isnan(codes), -1, codes).astype(int)
    return np.where(np.isin(codes, codes[~is_complete]), -1, codes)


def logs_by_group(fitted: Fitted, new: Any, X: np.ndarray, offset: Any) -> np.ndarray:
    z = fitted.model.predictors(X, fitted.estimate.coef, offset)
    groups = row_groups(fitted, new, ~np.isnan(z.sum(axis=0)))
    logs, known = np.full((fitted.model.family.n_outcomes, len(X)), np.nan), groups >= 0
    if known.any():
        logs[:, known] = GroupMeans(fitted.model.family, groups[known]).log_chances(z[:, known])
    return logs


def known_groups(fitted: Fitted, new: Any, population: bool) -> np.ndarray | None:
    """As factors × rows, each row's position among the fitted groups, or −1. None if all are."""
    structure = fitted.model.family.structure
    if not structure.effects:
        if population:
            raise DataError("population= is for a model with random effects.")
        return None
    if population:
        return None
    if fitted.estimate.n_imputations:
        raise DataError("A pooled fit has no random effects of its own. Pass population=True.")
    rows = fitted.dataset("Predicting the fitted rows").frame if new is None else new
    columns = [*predictors(fitted.model), *structure.grouping_columns]
    rows = frames.as_pandas(frames.as_rows(rows, columns))
    found = np.full((len(structure.grouping), len(rows)), -1)
    for k, factor in enumerate(structure.grouping):
        if not _has_groups(rows, factor):
            continue
        if "random effects" not in fitted.cache:
            raise DataError(
                "The model was saved without its groups, so it cannot tell which values of "
                f"{factor.name!r} were fitted. Pass population=True for the mean over the "
                "population, or fit it again and save it with groups=True (--save-groups)."
            )
        found[k] = fitted_groups(rows, factor, group_effects(fitted.cache)[k][0])
    return found if found.max(initial=-1) >= 0 else None


def _has_groups(rows: pd.DataFrame, factor: GroupingFactor) -> bool:
    absent = [name for name in factor.columns if name not in rows.columns]
    for name in absent:
        if (other := match_name(name, map(str, rows.columns))) != name:
            raise DataError(
                f"The model's groups are in {name!r}, but the new rows have {other!r}. Rename "
                "that column, or pass population=True for the mean over the population."
            )
    if absent and factor.name in rows.columns:
        raise DataError(
            f"The groups of {factor.name} lie within those of {absent[0]}, so new rows need both "
            "columns. Add that one, or pass population=True for the mean over the population."
        )
    return not absent


def predicted_logs(fitted: Fitted, X: Any, offset: Any, groups: np.ndarray | None) -> np.ndarray:
    """What the link gives. A known group has its own effects, and any other the population's."""
    model, coef, family = fitted.model, fitted.estimate.coef, fitted.model.family
    if groups is None:
        return family.log_chances(model.predictors(X, coef, offset))
    effects = [
        np.where(own[:, None] < 0, np.nan, modes[own])
        for own, (_, modes, _) in zip(groups, group_effects(fitted.cache), strict=True)
    ]
    return family.given_effects(coef, X, offset, effects)


def random_effects(fitted: Fitted) -> pd.DataFrame:
    """With several factors, each one's table stands under its name."""
    _of_mixed(fitted, "random effects")
    family, tables = fitted.model.family, {}
    deviations = iter(name for name in family.layout.names[family.n_main :] if name[:3] == "sd(")
    for factor, (labels, modes, errors) in zip(
        family.structure.grouping, group_effects(fitted.cache), strict=True
    ):
        names = [next(deviations)[3:].removesuffix(f"|{factor.name})") for _ in modes.T]
        columns = pd.Index([*names, *(f"se({name})" for name in names)])
        index = _group_index(labels, factor)
        tables[factor.name] = _sorted(pd.DataFrame(np.hstack([modes, errors]), index, columns))
    if len(tables) > 1:
        return pd.concat(tables, names=["factor", "group"])
    return tables[family.structure.within]


def _group_index(labels: tuple, factor: GroupingFactor) -> pd.Index:
    is_pasted = len(factor.columns) > 1
    shown = [":".join(map(str, parts)) for parts in labels] if is_pasted else labels
    return pd.Index(shown, name=factor.name)


def _sorted(table: pd.DataFrame) -> pd.DataFrame:
    try:
        return table.sort_index()
    except TypeError:  # numbers among text
        return table


def intraclass_correlation(fitted: Fitted) -> float:
    if np.isnan(icc := _of_mixed(fitted, "icc")):
        raise DataError("A loss of your own has no known latent variance. Use the sd in .coef.")
    return icc


def _of_mixed(fitted: Fitted, figure: str) -> Any:
    if figure not in fitted.cache and "n groups" in fitted.cache:
        raise DataError(
            "The model was saved without its groups. Fit it again, and save it with groups=True."
        )
    if figure not in fitted.cache:
        raise DataError("This needs one fit with a random term, as in 'y ~ x + (1 | group)'.")
    return fitted.cache[figure]


def row_index(data: Dataset) -> pd.Index:
    return pd.RangeIndex(data.n_rows) if data.frame is None else data.frame.index


def predictors(model: Model) -> list[str]:
    """The data columns that the terms read."""
    return list(dict.fromkeys(name for names in model.design.variables.values() for name in names))


def number_columns(model: Model) -> list[str]:
    """The data columns that the terms or the offset read as numbers."""
    designs = [main_design(model.design), *(each.design for each in further_of(model.design))]
    labels = {name for each in designs for name in getattr(each, "text_columns", ())}
    labels |= model.design.levels.keys()
    return [name for name in (*predictors(model), *offset_columns(model)) if name not in labels]


def offset_columns(model: Model) -> list[str]:
    """The data columns that the offset reads."""
    computed = model.design.offset
    return [*filter(None, [model.offset_column])] if computed is None else [*computed.columns]
