"""Predictions for the rows of a file. A row that cannot be computed is left blank, and counted."""

from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.api.bootstrap import Bootstrap
from jaxlogit.api.result import Fit
from jaxlogit.cli.invocation import Invocation, UsageError
from jaxlogit.data.frames import column_of, kind_of
from jaxlogit.errors import DataError, warn
from jaxlogit.files.numerals import readings
from jaxlogit.inference.prediction import Fault, computable_rows, number_columns
from jaxlogit.names import listing


def predictions(
    asked: Invocation, result: Fit | Bootstrap, new: pd.DataFrame, kept: pd.DataFrame
) -> pd.DataFrame:
    """A line for each row of `new`, after its `kept` columns. `result` gives the intervals."""
    fit = result if isinstance(result, Fit) else result.fit
    model = fit._fitted.model
    rows, strays = _without_stray_text(new, number_columns(model), asked.reading.decimal)
    try:
        rows, faults = computable_rows(fit._fitted, rows, strays)
        table = _estimates(asked, fit, rows)
    except DataError as error:
        file = asked.source.file if asked.source.model else "the --predict file"
        raise DataError(f"In {file}: {error}") from None
    if asked.output.intervals:
        table = table.join(_limits(asked, result, rows))
    if not model.family.outcome.is_number or "threshold" in asked.output.given:
        labels = fit.predict(rows, asked.output.threshold, population=asked.output.population)
        table["prediction"] = pd.Series(labels, rows.index, object)
    table = table.reindex(new.index)
    _count_blanks(int(table.iloc[:, 0].isna().sum()), len(new), faults)
    if taken := [name for name in kept.columns if name in ("row", *table.columns)]:
        raise UsageError(
            f"--keep cannot take {listing(taken)}, since the predictions have a column of that "
            "name. Rename it in the file."
        )
    return kept.join(table).rename_axis("row")


def _estimates(asked: Invocation, fit: Fit, rows: pd.DataFrame) -> pd.DataFrame:
    means = fit.predict_proba(rows, population=asked.output.population)
    if isinstance(means, pd.DataFrame):
        return means.add_prefix("probability_")
    name = "mean" if fit._fitted.model.family.outcome.is_number else "probability"
    return pd.DataFrame({name: means}, rows.index)


def _limits(asked: Invocation, result: Fit | Bootstrap, rows: pd.DataFrame) -> pd.DataFrame:
    intervals, population = asked.intervals, asked.output.population
    method = intervals.fit_method if isinstance(result, Fit) else intervals.bootstrap_method
    table = result.predict_interval(
        rows, method=method, level=intervals.level, population=population
    )
    limits = table[["lower", "upper"]].to_numpy().reshape(len(rows), -1)
    suffixes = [""]
    if table.index.nlevels > 1:
        suffixes = [f"_{label}" for label in table.index.unique("class")]
    names = [side + suffix for suffix in suffixes for side in ("lower", "upper")]
    return pd.DataFrame(limits, rows.index, pd.Index(names))


def _without_stray_text(
    new: pd.DataFrame, names: list[str], decimal: str | None
) -> tuple[pd.DataFrame, list[Fault]]:
    """One cell such as "<5" makes text of a column of numbers. The others become numbers again."""
    faults = []
    for name in (name for name in names if name in new.columns):
        if kind_of(column := column_of(new, name)) != "label":
            continue
        found = {cell: readings(str(cell)) for cell in column.dropna().unique()}
        # As in the reader, a cell such as 1,234 takes its meaning from the others.
        marks = {decimal} if decimal else {m for r in found.values() if len(r) == 1 for m in r}
        numbers: dict[Any, float] = {}
        for cell, each in found.items():
            values = {float(each[mark]) for mark in each if mark in marks or not marks}
            if len(values) == 1:
                numbers[cell] = values.pop()
        strays = column.loc[column.notna() & ~column.isin(list(numbers))]
        if numbers and len(strays):
            example = f"Column {name!r} has {strays.iloc[0]!r} in row {strays.index[0]}"
            faults.append(Fault(strays.index, f"{example}, which cannot be read as one number."))
            new = new.assign(**{name: column.astype(object).map(numbers).astype(np.float64)})
    return new, faults


def _count_blanks(n_blank: int, n_rows: int, faults: list[Fault]) -> None:
    total = f"No prediction for {n_blank:,} of {n_rows:,} new rows"
    if not faults:
        if n_blank:
            warn(f"{total}, for missing values.")
        return
    n_faulty = sum(len(fault.rows) for fault in faults)
    missing = f", and {n_blank - n_faulty:,} for missing values" * (n_blank > n_faulty)
    warn(f"{total}: {n_faulty:,} for values that the model cannot take{missing}.")
    for rows, example in faults:
        lines = listing(rows.tolist(), str)
        which = f"row {lines}" if len(rows) == 1 else f"{len(rows):,} rows ({lines})"
        warn(f"Left {which} blank. {example}")
