"""A survey's strata, and the subset of its rows that a model is for.

Rows that are outside the subset, or incomplete, are not fitted. But they might have been inside it,
so they still count among the units that were drawn from their stratum.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.data import frames
from jaxlogit.data.blocks import Dataset, Strata
from jaxlogit.data.crossed import crossed, listed_ways, several_columns
from jaxlogit.data.formulas.long_integers import refuse_rounded_columns
from jaxlogit.data.formulas.parsing import parse
from jaxlogit.data.formulas.subsets import evaluate_condition
from jaxlogit.data.matrices import as_matrix
from jaxlogit.data.per_row import as_series, column_values
from jaxlogit.data.prepare import prepare
from jaxlogit.errors import DataError
from jaxlogit.files.parquet import ParquetFiles
from jaxlogit.names import listing

_PER_ROW = ("trials", "offset", "freq_weights", "sampling_weights", "cluster", "within")


def prepare_survey(
    model: Any, data: Any, strata: Any, fpc: Any, subset: Any, is_survey: bool, **options: Any
) -> Dataset:
    """As `prepare`. With strata or an fpc, it `is_survey` in any case."""
    is_survey = is_survey or strata is not None or fpc is not None
    if not is_survey and subset is None:
        return prepare(model, data, **options)
    is_formula = isinstance(model, str)
    rows = _AllRows(data if is_formula else model)
    inside = np.ones(rows.n, bool) if subset is None else rows.chosen(subset)
    design = (strata, fpc, options.get("cluster")) if is_survey else ()
    options["also_required"] = [name for value in design for name in rows.names(value)]
    if isinstance(subset, str) and subset in rows.table:
        options["also_required"].append(subset)
    stratum = found = None
    if is_survey:
        if stages := listed_ways(options.get("cluster"), rows.frame):  # the first holds the others
            options["cluster"] = stages[0]
        counted = {}
        if is_formula and rows.frame is not None:  # cbind() gives the trials
            trials = parse(model, rows.frame.columns.tolist()).per_row.get("trials")
            counted = {} if trials is None else {"trials": trials.numbers(rows.frame)}
        stratum, options["cluster"], found = _design(rows, strata, fpc, options | counted)
        if fpc is not None and options.get("sampling_weights") is None:
            options["sampling_weights"] = 1 / np.append(found.fractions, np.nan)[stratum]

    def cut(value: Any, role: str) -> Any:
        if value is None or isinstance(value, str) or inside.all():
            return value
        if ways := listed_ways(value, rows.frame):
            return [cut(way, role) for way in ways]
        return as_series(value, rows.frame, rows.n, role, rows.index).loc[inside]

    options |= {role: cut(options.get(role), role) for role in _PER_ROW}
    table = rows.table if inside.all() else rows.table[inside]
    model, data = (model, table) if is_formula else (table, cut(data, "y"))
    dataset = prepare(model, data, **options)
    kept = inside.copy()
    kept[inside] = True if dataset.kept is None else dataset.kept
    dataset = replace(dataset, kept=None if kept.all() else kept, n_outside=int(np.sum(~inside)))
    if stratum is None:
        return dataset
    if np.any(stratum[kept] < 0):
        raise DataError("strata has missing values. Give every row its stratum.")
    block = next(iter(dataset.blocks))._replace(stratum=stratum[kept])
    return replace(dataset, blocks=(block,), strata=found)


class _AllRows:
    """All of the caller's rows, before any is left out."""

    def __init__(self, table: Any) -> None:
        if isinstance(table, ParquetFiles | str | os.PathLike):
            raise DataError(
                "strata, fpc and subset need the rows in memory. Load them with jl.read_table."
            )
        self.index = table.index if isinstance(table, pd.DataFrame | pd.Series) else None
        self.frame = frames.as_pandas(table) if frames.is_frame(table) else None
        self.table: Any = self.frame
        if self.frame is None:
            refuse_rounded_columns(table)
            self.table = table if isinstance(table, pd.Series) else as_matrix(table)
        self.n = self.table.shape[0]

    def names(self, value: Any) -> Sequence[str]:
        """The columns that a per-row argument names."""
        return several_columns(value, self.frame) or ([value] if isinstance(value, str) else [])

    def labels(self, value: Any, role: str) -> np.ndarray:
        if several_columns(value, self.frame):
            return crossed(value, self.frame, role)
        return column_values(value, self.frame, self.n, role, allow_missing=True)

    def numbers(self, value: Any, role: str) -> np.ndarray:
        return column_values(value, self.frame, self.n, role, numeric=True, allow_missing=True)

    def chosen(self, subset: Any) -> np.ndarray:
        """As in R, a row whose condition is unknown is outside."""
        if isinstance(subset, str) and self.frame is not None:
            subset = evaluate_condition(subset, self.frame)
        marks = as_series(subset, self.frame, self.n, "subset", self.index)
        known = ~frames.is_missing(marks)
        if not set(marks.loc[known].unique()) <= {0, 1}:
            raise DataError('subset must be true or false in each row, as "age >= 18" is.')
        known[known] = marks.loc[known].to_numpy(bool)
        if not known.any():
            raise DataError("No row is in the subset. Check its condition against the data.")
        return known


def _design(
    rows: _AllRows, strata: Any, fpc: Any, options: dict[str, Any]
) -> tuple[np.ndarray, np.ndarray | None, Strata]:
    """Each row's stratum, or −1 if it has no place in the design, and its cluster within that.

    With them come each stratum's number of sampling units, and its sampling fraction.
    """
    stratum, labels = pd.factorize(
        np.zeros(rows.n) if strata is None else rows.labels(strata, "strata")
    )
    units, cluster = np.ones(rows.n), None
    if options.get("cluster") is None:
        for role in ("trials", "freq_weights"):
            if options.get(role) is not None:
                units *= np.nan_to_num(rows.numbers(options[role], role), nan=1)
    else:
        own = pd.factorize(rows.labels(options["cluster"], "cluster"))[0]
        stratum = np.where(own < 0, -1, stratum)
        cluster = np.where(stratum < 0, np.nan, own * len(labels) + stratum)
        units = ~pd.Series(cluster).duplicated().to_numpy()
    placed = stratum >= 0
    sizes = np.bincount(stratum[placed], units[placed], len(labels))

    def named(wrong: np.ndarray) -> str:
        if strata is None:
            return "the sample"
        shown = labels
        if len(rows.names(strata)) > 1:
            shown = rows.table[list(strata)].groupby(stratum).first().drop(-1, errors="ignore")
            shown = np.array([", ".join(map(str, row)) for row in shown.itertuples(index=False)])
        return f"stratum {listing(shown[wrong].tolist())}"

    fractions = np.zeros(len(sizes))
    if fpc is not None:
        if options.get("freq_weights") is not None:
            raise DataError("fpc goes with sampling_weights, and not with freq_weights.")
        given = pd.Series(rows.numbers(fpc, "fpc")).groupby(stratum).agg(["min", "max"])
        least, most = given.reindex(range(len(sizes))).to_numpy().T
        fractions = most if np.nanmax(most) <= 1 else sizes / np.where(most > 0, most, np.nan)
        if (wrong := ~((least == most) & (fractions > 0) & (fractions <= 1)) & (sizes > 0)).any():
            raise DataError(
                "fpc must be one number for each stratum: how many units its population has, or "
                f"the share of them that was drawn. It is not so for {named(wrong)}."
            )
    if (lonely := (sizes > 0) & (sizes <= 1) & (fractions < 1)).any():
        raise DataError(
            f"There is only one {'row' if cluster is None else 'cluster'} in {named(lonely)}, so "
            "its variance is unknown. Merge it with a similar stratum or, if it was certain to be "
            "drawn, give it an fpc of 1."
        )
    return stratum, cluster, Strata(sizes, np.nan_to_num(fractions))
