"""Recognise rows of totals and subtotals, which would be fitted as further observations."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxlogit.errors import DataError
from jaxlogit.files.layout import pc
from jaxlogit.files.numerals import is_number

_TOTAL = (
    r"\b(?:(?:grand|sub|sous)[ -]?)?(?:totals?|totale|totaal|sum|(?:zwischen|gesamt)?summe"
    r"|gesamt|mean|average)\b"
)
# These also name real groups, such as a combined treatment, so the sums must bear them out.
_EVERYONE = r"^\(?(?:all|overall|combined|pooled|both|every\w+|entire|whole|alle|insgesamt|tous)\b"
_LABEL_COLUMNS = 5  # a row's label stands on the left
_CHECKED_TOTALS = 500  # with one label. If so many add up, the others need not
_SUMMED_ROWS = 10_000  # a longer table of numbers is no report with subtotals


def refuse_totals(columns: list[Any], index: pd.Index, source: str) -> None:
    numbers = [column for column in columns if pa.types.is_primitive(column.type)]
    texts = [column for column in columns if not pa.types.is_primitive(column.type)]
    if len(index) < 3 or not numbers:
        return
    is_long = len(index) > _SUMMED_ROWS
    with np.errstate(all="ignore"):
        row = next(_totals(texts[: _LABEL_COLUMNS * (1 if is_long else 4)], numbers), None)
    if row is not None:
        cells = [repr(text[row].as_py()) for text in texts[:3] if text[row].is_valid]
        label = f" ({', '.join(cells)})" if cells else ""
        raise DataError(
            f"Row {index[row]} of {source}{label} looks like a row of totals or "
            "averages, which would be fitted as one more observation. Remove all such rows from "
            "the file. If it is a real observation, change its label, and do not put it first "
            "or last."
        )


def _totals(texts: list[Any], numbers: list[Any]) -> Iterator[int]:
    """The positions of rows that seem to be totals, by each kind of evidence in turn."""
    values = np.array([column.to_numpy(zero_copy_only=False) for column in numbers[:50]], float).T
    for labels in texts:
        yield from _labelled_totals(values, texts, labels)
    # A subtotal's label can be a gap among numbers too. One such row alone may add up by chance.
    if len(values) <= _SUMMED_ROWS:
        for is_blank in np.isnan(values[:, :_LABEL_COLUMNS]).T:
            if is_blank.sum() > 1 and _summed(values, is_blank, is_blank).sum() > 1:
                yield int(is_blank.argmax())
    # With no label to go by, a row that sums all those above it, or all those below.
    for step in (1, -1):
        rows, top = range(len(values))[::step], values[::step][:_SUMMED_ROWS]
        adds_up = np.isclose(np.nancumsum(top, axis=0), 2 * top, 1e-6).sum(axis=1)
        # Within a table, a few rows add up by chance in some columns, but not in half of them.
        inner = np.flatnonzero(adds_up >= max(2, values.shape[1] / 2)) if texts else []
        for k in [*(k for k in inner[:50] if k > 1 and top[k].any()), len(rows) - 1]:
            if _ends_in_sum(values[::step][: k + 1]):
                yield rows[k]


def _ends_in_sum(values: np.ndarray) -> bool:
    """Small counts add up by chance, and so do doses of 10, 20 and 30."""
    third, second, end = values[-3:]
    could_be = (np.abs(end) >= 10) & (end != 2 * second - third) & (end != second)
    columns = itertools.compress(values.T, could_be)
    sums = {
        tuple(c[-99:]) for c in columns if np.isclose(c.sum(where=~np.isnan(c)), 2 * c[-1], 1e-6)
    }
    return len(sums) > 1  # a set, since a copy of a column is no further evidence


def _labelled_totals(values: np.ndarray, texts: list[Any], labels: Any) -> Iterator[int]:
    """Those whose cell in `labels`, which is one of the `texts`, is blank or suggests a total."""
    distinct = labels.unique()
    suspects = distinct.filter(pc.match_substring_regex(distinct, f"(?i){_TOTAL}|{_EVERYONE}"))
    if not (len(suspects) or labels.null_count):
        return
    is_blank, is_suspect = np.array(labels.is_null()), np.array(pc.is_in(labels, suspects))
    if is_blank.any() and _summed(values, is_blank, is_blank | is_suspect).sum() > 1:
        yield int(is_blank.argmax())
    if not len(suspects):
        return
    is_gap = np.c_[np.isnan(values), np.transpose([np.array(text.is_null()) for text in texts])]
    for label in suspects[:50].to_pylist():
        rows = np.array(pc.equal(labels, label).fill_null(False))
        if _summed(values, rows, is_suspect).any() or _by_group(values, texts, labels, rows):
            yield int(rows.argmax())
        # With no sum to go by, the label must say no more, and a well-filled level is a level.
        if re.fullmatch(rf"(?i)\W*{_TOTAL}\W*", label) and not is_suspect.all():
            is_rare, is_mean = rows.sum() < 5, re.search("(?i)mean|average", label)
            has_own_gaps = np.any(is_gap[rows].all(axis=0) & ~is_gap[~is_suspect].any(axis=0))
            others = set(distinct.drop_null().to_pylist()) - set(suspects.to_pylist())
            among_numbers = all(map(is_number, others))
            if (is_rare and has_own_gaps) or (among_numbers and (is_rare or not is_mean)):
                yield int(rows.argmax())


def _by_group(values: np.ndarray, texts: list[Any], labels: Any, rows: np.ndarray) -> bool:
    """Whether, in some column, each of `rows` sums the others that share another of its labels."""
    if not 1 < rows.sum() < len(rows) / 2.5 <= _SUMMED_ROWS:
        return False
    for other in (text for text in texts if text is not labels):
        groups = np.array(other.fill_null("").dictionary_encode().indices)
        parts: Any = pd.DataFrame(values[~rows]).groupby(groups[~rows])
        sums, counts = (each.reindex(groups[rows]) for each in (parts.sum(), parts.count()))
        is_sum = np.isclose(values[rows], sums, 1e-4, 0) & (counts > 1).to_numpy()
        if np.any(is_sum.all(axis=0) & (np.abs(values[rows]).sum(axis=0) >= 10)):
            return True
    return False


def _summed(values: np.ndarray, rows: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """The columns in which each of `rows` is the sum of the run of rows above or below it, or
    of all rows. `totals` marks the rows that end a run."""
    grand = values.sum(axis=0, where=~np.isnan(values) & ~totals[:, None])
    if len(unchecked := np.flatnonzero(rows)[_CHECKED_TOTALS:]):
        values, rows, totals = (each[: unchecked[0]] for each in (values, rows, totals))
    values = np.nan_to_num(values)
    parts = np.where(totals[:, None], 0, values)
    starts = np.r_[0, np.flatnonzero(totals)]  # run k + 1 starts at total k, which counts as zero
    sums, counts = np.add.reduceat(parts, starts), np.add.reduceat(parts != 0, starts, dtype=int)
    k = np.flatnonzero(rows[totals])
    found = np.zeros(values.shape[1], bool)
    for runs in (k, k + 1):
        is_sum = np.isclose(values[rows], sums[runs], 1e-4, 0)
        is_grand = np.isclose(values[rows], grand, 1e-4, 0)
        terms = np.where(is_sum, counts[runs], counts.sum(axis=0))
        found |= (is_sum | is_grand).all(axis=0) & ((terms > 1) & (values[rows] != 0)).any(axis=0)
    return found
