"""Recognise rows of totals and subtotals, which would be fitted as further observations."""

import re
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.errors import DataError
from jaxlogit.files.numerals import is_number

_TOTAL = (
    r"(?i)\b(?:(?:grand|sub|sous)[ -]?)?(?:totals?|totale|totaal|sum|(?:zwischen|gesamt)?summe"
    r"|gesamt|mean|average)\b"
)
# These also name real groups, such as a combined treatment, so the sums must bear them out.
_EVERYONE = (
    r"^\(?(?:all|overall|combined|pooled|both|everyone|everybody|entire|whole|altogether"
    r"|alle|insgesamt|tous|ensemble|todos)\b"
)
_LABEL_COLUMNS = 5  # a row's label stands on the left


def refuse_totals(table: pd.DataFrame, source: str) -> None:
    is_numeric = np.array([dtype.kind in "if" for dtype in table.dtypes])
    if len(table) < 3 or not is_numeric.any():
        return
    numbers = table.iloc[:, is_numeric]
    texts = [table.iloc[:, j] for j in np.flatnonzero(~is_numeric)[:_LABEL_COLUMNS]]
    with np.errstate(all="ignore"):
        rows = [_labelled_total(table, labels, numbers) for labels in texts]
        rows.append(len(table) - 1 if _last_adds_up(table, texts, numbers) else None)
    if found := [row for row in rows if row is not None]:
        cells = [cell for cell in table.iloc[found[0]] if isinstance(cell, str)]
        label = f" ({', '.join(map(repr, cells[:3]))})" if cells else ""
        raise DataError(
            f"Row {table.index[found[0]]} of {source}{label} looks like a row of totals or "
            "averages, which would be fitted as one more observation. Remove all such rows from "
            "the file. If it is a real observation, change its label, and do not put it last."
        )


def _labelled_total(table: pd.DataFrame, labels: Any, numbers: pd.DataFrame) -> int | None:
    """The first row of a label such as Total, or of none, if all its rows sum up other rows."""
    distinct = pd.Series(labels.dropna().unique())
    suspects = distinct[distinct.str.contains(f"{_TOTAL}|{_EVERYONE}")].tolist()
    groups = {label: labels.isin([label]).to_numpy() for label in suspects[:50]}
    is_suspect, is_blank = labels.isin(suspects).to_numpy(), labels.isna().to_numpy()
    if is_blank.any() and (_summed(numbers, is_blank, is_blank | is_suspect)).sum() > 1:
        return int(is_blank.argmax())
    for label, rows in groups.items():
        is_total = _summed(numbers, rows, is_suspect).any()
        if not is_total and re.search(_TOTAL, label) and not is_suspect.all():
            is_gap = table.isna().to_numpy()
            own_gaps = is_gap[rows].all(axis=0) & ~is_gap[~is_suspect].any(axis=0)
            is_total = own_gaps.any() or all(map(is_number, labels[~is_suspect].dropna().unique()))
            is_total = is_total and len(label) < 30
        if is_total:
            return int(rows.argmax())
    return None


def _summed(numbers: pd.DataFrame, rows: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """The columns in which each of `rows` is the sum of the run of rows above or below it, or
    of all rows. `totals` marks the rows that end a run."""
    values = np.nan_to_num(numbers.to_numpy(float))
    parts = np.where(totals[:, None], 0, values)
    starts = np.r_[0, np.flatnonzero(totals)]  # run k + 1 starts at total k, which counts as zero
    sums, counts = np.add.reduceat(parts, starts), np.add.reduceat(parts != 0, starts, dtype=int)
    k = np.flatnonzero(rows[totals])
    found = np.zeros(values.shape[1], bool)
    for runs in (k, k + 1):
        is_sum = np.isclose(values[rows], sums[runs], 1e-4, 0)
        is_grand = np.isclose(values[rows], parts.sum(axis=0), 1e-4, 0)
        terms = np.where(is_sum, counts[runs], counts.sum(axis=0))
        found |= (is_sum | is_grand).all(axis=0) & ((terms > 1) & (values[rows] != 0)).any(axis=0)
    return found


def _last_adds_up(table: pd.DataFrame, texts: list[Any], numbers: pd.DataFrame) -> bool:
    """Small counts can add up by chance, so without a telling label it takes several columns."""
    values = numbers.to_numpy(float)
    last, above = values[-1], values[:-1]
    has_number = ~np.isnan(last)
    sums = above.sum(axis=0)
    sums = np.nansum(above, axis=0) if np.isnan(sums).any() else sums
    columns = np.flatnonzero(np.isclose(last, sums, 1e-4, 0) & (last != 0) & np.isfinite(last))
    parts = {j: [part for part in np.nan_to_num(above[:, j]) if part] for j in columns}
    if sum(len(each) > 2 for each in parts.values()) == has_number.sum():
        has_gaps = bool(np.any(table.iloc[-1].isna()))
        if has_number.sum() >= 3 - has_gaps:
            return True
    # A set, since a copy of a column is no further evidence.
    telling = {tuple(each) for j, each in parts.items() if _is_telling(each, last[j])}
    return len(telling) > 1 and any((labels == labels.iloc[-1]).sum() == 1 for labels in texts)


def _is_telling(parts: list[float], total: float) -> bool:
    """Whether the total is exact, in a way that chance seldom gives."""
    if len(parts) < 2 or set(parts) == {1} or not np.isclose(sum(parts), total, 1e-9, 0):
        return False
    # Any three even steps from zero add up, as doses of 10, 20 and 30 do.
    return len(parts) > 2 or (abs(total) >= 10 and max(parts) != 2 * min(parts))
