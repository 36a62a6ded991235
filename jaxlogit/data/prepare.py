"""From what the caller passes to a checked `Dataset`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.data import frames
from jaxlogit.data import matrices as arrays
from jaxlogit.data.blocks import Block, Dataset, Design, Outcome
from jaxlogit.data.complete_rows import CompleteRows, MemoryTable, require_rows
from jaxlogit.data.crossed import cluster_ways, crossed, listed_ways, several_columns
from jaxlogit.data.formulas.design import learn_design
from jaxlogit.data.formulas.expressions import Expression
from jaxlogit.data.formulas.learning import learn_formula
from jaxlogit.data.formulas.long_integers import refuse_rounded_columns
from jaxlogit.data.further import Further, with_further
from jaxlogit.data.grouping import with_random_terms
from jaxlogit.data.loss_columns import loss_columns
from jaxlogit.data.per_row import as_series
from jaxlogit.data.responses import Request, Response, learn_response
from jaxlogit.data.snapshots import snapshot, snapshot_beside
from jaxlogit.data.suspects import with_likely_cause
from jaxlogit.errors import DataError, warn
from jaxlogit.files.parquet import ParquetFiles
from jaxlogit.names import require_distinct

_ZERO_ONE, _FALSE_TRUE = Outcome("y", (0, 1)), Outcome("y", (False, True))


def prepare(
    model: Any,
    data: Any,
    *,
    intercept: bool = True,
    multiclass: bool = False,
    event: Any = None,
    reference: Any = None,
    trials: Any = None,
    offset: Any = None,
    freq_weights: Any = None,
    sampling_weights: Any = None,
    cluster: Any = None,
    within: Any = None,
    also_required: Sequence[str] = (),
    needs: Mapping[str, Any] | None = None,
) -> Dataset:
    """Check a formula and its table, or X and y, and turn them into numbers.

    Per-row values are arrays or column names. `also_required` names further columns that must not
    be missing and are not predictors. `needs` holds the loss's own fields of a `Request`.

    >>> table = {"ill": ["no", "yes", "yes"], "dose": [1, 2, 4], "sex": ["f", "m", "f"]}
    >>> dataset = prepare("ill ~ dose + sex", table)
    >>> dataset.design.names, dataset.outcome.labels
    (('Intercept', 'dose', 'sex[T.m]'), ('no', 'yes'))
    """
    table = data if isinstance(model, str) else model
    also_required = [also_required] if isinstance(also_required, str) else also_required
    ways = listed_ways(cluster, table)
    if (names := several_columns(cluster, table)) or ways:
        also_required, cluster = [*also_required, *names], crossed(cluster, table, "cluster")
    if pasted := several_columns(within, table):
        also_required, within = [*also_required, *pasted], crossed(within, table, "within")
    per_row = {
        "within": within,
        "trials": trials,
        "offset": offset,
        "freq_weights": freq_weights,
        "sampling_weights": sampling_weights,
        "cluster": cluster,
    }
    given = {role: value for role, value in per_row.items() if value is not None}
    request = Request(given, multiclass, event, reference, **needs or {})
    also_required = [*also_required, *dict(request.loss_columns)]
    dataset, further = _from_anything(model, data, bool(intercept), request, also_required)
    if not (dataset.design.names or request.further):
        raise DataError("The model has no predictors and no intercept, so there is nothing to fit.")
    of_data = (Further(c.names, c) for c in loss_columns(dataset.frame, request.loss_columns))
    dataset = with_further(dataset, (*further, *of_data))
    dataset = replace(dataset, within=":".join(pasted)) if pasted else dataset
    return _with_cluster_ways(dataset, ways, table) if ways else dataset


def _with_cluster_ways(dataset: Dataset, ways: Sequence[Any], table: Any) -> Dataset:
    first, *others = cluster_ways(
        ways, table, slice(None) if dataset.kept is None else dataset.kept
    )
    if not first.any():
        raise DataError("One of the columns in cluster= has a single cluster. Leave it out.")
    blocks = tuple(block._replace(cluster=first) for block in dataset.blocks)
    n_clusters = int(first.max()) + 1
    return replace(dataset, blocks=blocks, n_clusters=n_clusters, other_clusters=tuple(others))


def _from_anything(
    model: Any, data: Any, intercept: bool, request: Request, also_required: Sequence[str]
) -> tuple[Dataset, tuple[Further, ...]]:
    if isinstance(model, str):
        return _from_formula(model, data, intercept, request, also_required)
    if formulas := [name for name, formula in request.further if formula is not None]:
        raise DataError(f"{formulas[0]} has a formula, so give the model as a formula too.")
    if isinstance(data, ParquetFiles) or isinstance(model, ParquetFiles):
        raise DataError("Parquet files need a formula first, as in fit('y ~ .', files).")
    elif isinstance(model, pd.Series):
        frame = model.to_frame("x0" if model.name is None else model.name)
        dataset = _from_frame(frame, data, intercept, request, also_required)
    elif frames.is_frame(model):
        dataset = _from_frame(model, data, intercept, request, also_required)
    else:
        if request.loss_columns:
            raise DataError("columns= names columns, so pass a formula and a table, or X as one.")
        frames.require_columns(also_required, (), "this fit")
        refuse_rounded_columns(model)
        dataset = _from_array(arrays.as_matrix(model), data, intercept, request)
    return dataset, tuple(Further((name,)) for name, _ in request.further)


def _from_array(X: Any, y: Any, intercept: bool, request: Request) -> Dataset:
    n_rows, width = X.shape
    require_rows(n_rows)
    design = arrays.ArrayDesign(width, intercept)
    plain = not (request.per_row or request.multiclass or request.takes_trials)
    plain = plain and request.event is None
    if plain and _has_zeros_and_ones(y, n_rows):
        # The commonest call skips pandas, which would take longer than a small fit.
        outcome = _FALSE_TRUE if y.dtype.kind == "b" else _ZERO_ONE
        return Dataset(design, outcome, (Block(X, y.astype(np.float64)),), n_rows)
    arguments = {"y": y, **request.per_row}
    index = next((v.index for v in arguments.values() if isinstance(v, pd.Series)), None)
    values = {role: as_series(v, None, n_rows, role, index) for role, v in arguments.items()}
    response = learn_response([values], _name_of(values["y"]), request)
    return _dataset(design, response, (response.block(X, values),), n_rows)


def _has_zeros_and_ones(y: Any, n_rows: int) -> bool:
    if type(y) is not np.ndarray or y.shape != (n_rows,) or y.dtype.kind not in "biuf":
        return False
    return bool(0 < np.count_nonzero(y) == np.count_nonzero(y == 1) < n_rows)


def _from_frame(
    X: Any, y: Any, intercept: bool, request: Request, also_required: Sequence[str]
) -> Dataset:
    if isinstance(y, str) and "~" in y:
        raise DataError(f"The formula comes first, as in fit({y!r}, data).")
    frame = frames.as_pandas(X)
    require_rows(len(frame))
    frames.require_columns(also_required, frame.columns, "this fit")
    index = frame.index if isinstance(X, pd.DataFrame) else None
    arguments = {"y": y, **request.per_row}
    values = {role: as_series(v, frame, len(frame), role, index) for role, v in arguments.items()}
    response = learn_response([values], _name_of(values["y"]), request)

    taken = {*also_required, *(v for v in arguments.values() if isinstance(v, str))}
    for name in also_required:
        frames.require_present(frames.column_of(frame, name), f"Column {name!r}")
    predictors = frame.drop(columns=list(taken)) if taken else frame
    columns = tuple(predictors.columns.tolist())
    require_distinct(columns, intercept)
    _refuse_outcome_among(predictors, values["y"])
    if arrays.has_plain_numbers(predictors) or all(
        frames.kind_of(column) != "label" for _, column in predictors.items()
    ):
        refuse_rounded_columns(predictors)
        design = arrays.ArrayDesign(len(columns), intercept, columns)
    else:
        terms = [[Expression.of_column(name)] for name in columns]
        rows = CompleteRows(MemoryTable(predictors))
        design = learn_design(
            terms, intercept, rows, response.n_observations, False, request.may_be_sparse
        )
    block = response.block(design.matrix(predictors), values)
    is_X = isinstance(design, arrays.ArrayDesign)
    frame = snapshot_beside(frame, block.X, columns) if is_X else snapshot(frame, frame.columns)
    return _dataset(design, response, (block,), len(frame), frame=frame)


def _refuse_outcome_among(predictors: pd.DataFrame, y: pd.Series) -> None:
    name = str(y.name)
    if name in predictors.columns and frames.column_of(predictors, name).equals(y):
        raise DataError(
            f"The outcome {name!r} is also a column of X, so it would predict itself. "
            f"Pass X.drop(columns={name!r}), or the name {name!r} in place of y."
        )


def _from_formula(
    formula: str, data: Any, intercept: bool, request: Request, also_required: Sequence[str]
) -> tuple[Dataset, tuple[Further, ...]]:
    arguments = {role: v for role, v in request.per_row.items() if not isinstance(v, str)}
    if isinstance(data, (str, os.PathLike)):
        data = ParquetFiles.from_path(data)
    if isinstance(data, ParquetFiles):
        if arguments:
            raise DataError(f"With Parquet files, {next(iter(arguments))} must name one column.")
        table, given = data, {}
    else:
        frame = frames.as_pandas(data)
        index = frame.index if isinstance(data, pd.DataFrame) else None
        table = MemoryTable(frame)
        given = {
            role: as_series(v, frame, len(frame), role, index) for role, v in arguments.items()
        }
    try:
        blocks, random = learn_formula(formula, table, intercept, request, given, also_required)
    except DataError as error:
        if isinstance(table, MemoryTable):
            raise with_likely_cause(error, table.frame) from error.__cause__
        raise
    rows, in_memory = blocks.rows, isinstance(table, MemoryTable)
    read = [*blocks.design.columns, *blocks.per_row.columns, *also_required]
    read += [name for each in blocks.further if each.design for name in each.design.columns]  # pyright: ignore
    read += [name for term in random for name in (*term.factor.columns, *term.design.columns)]
    dataset = _dataset(
        blocks.design,
        blocks.response,
        tuple(blocks) if in_memory else blocks,
        rows.n_rows,
        n_dropped=rows.n_dropped,
        formula=formula,
        frame=snapshot(rows.first_chunk, read) if in_memory else None,
        kept=rows.kept,
    )
    if rows.n_dropped:
        message = (
            f"Dropped {rows.n_dropped:,} of {table.n_rows:,} rows "
            f"for missing values in {rows.gaps}."
        )
        warn(message)
    return with_random_terms(dataset, random) if random else dataset, blocks.further


def _dataset(
    design: Design, response: Response, blocks: Iterable[Block], n_rows: int, **source: Any
) -> Dataset:
    request = response.request
    offset, within = request.per_row.get("offset"), request.per_row.get("within")
    return Dataset(
        design,
        response.outcome,
        blocks,
        n_rows,
        weight_kind=request.weight_kind,
        n_clusters=None if response.clusters is None else len(response.clusters),
        has_trials="trials" in request.per_row and not request.takes_trials,
        within=within if isinstance(within, str | None) else "within",
        has_offset=offset is not None,
        offset_column=offset if isinstance(offset, str) else None,
        **source,
    )


def _name_of(y: pd.Series) -> str:
    return y.name if isinstance(y.name, str) and y.name else "y"
