"""Likely causes of an error that lie elsewhere in the table: a header among the rows, or a typo."""

import difflib
from collections.abc import Mapping
from typing import Any

import pandas as pd

from jaxlogit.data.blocks import Dataset
from jaxlogit.data.frames import column_of, kind_of
from jaxlogit.errors import DataError
from jaxlogit.files.numerals import is_number
from jaxlogit.names import listing

_RARE = 2  # rows
_ROWS_SEARCHED = 1000


def header_among_rows(frame: pd.DataFrame) -> str:
    """A sentence if the first row is all text of its own, over numbers or repeated labels."""
    if len(frame) < 4:
        return ""
    top = frame.head(_ROWS_SEARCHED)
    cells = {j: cell for j, cell in enumerate(top.iloc[0]) if pd.notna(cell) is True}
    if len(cells) < 2 or not all(isinstance(c, str) and not is_number(c) for c in cells.values()):
        return ""
    stands_out = 0
    for j, cell in cells.items():
        below = top.iloc[1:, j].dropna().astype(str)
        if (below == cell).any():
            return ""
        numbers = sum(bool(is_number(each)) for each in below)
        stands_out += 2 * numbers > len(below) or 4 * below.nunique() <= len(below)
    if 2 * stands_out < len(cells):
        return ""
    return (
        f"Row {frame.index[0]} ({listing(list(cells.values()), limit=3)}) looks like a header and "
        "not like data. Delete it if it is a second header row. If it holds the column names, "
        "delete the title above it."
    )


def with_likely_cause(error: DataError, frame: pd.DataFrame) -> DataError:
    """The error, but with a stray header row in place of its remedy, if the table has one."""
    cause = header_among_rows(frame)
    return DataError(f"{str(error).partition('. ')[0].rstrip('.')}. {cause}") if cause else error


def mistyped_label(name: str, counts: Mapping[Any, int]) -> str:
    """A sentence if a rare label is spelled almost as a common one is.

    >>> mistyped_label("site", {"North": 20, "West": 19, "Wset": 1})
    "In 'site', 'Wset' (1 row) may be a mistyped 'West' (19 rows). If so, correct it."
    """
    texts = {label: n for label, n in counts.items() if isinstance(label, str)}
    common = {label.casefold(): label for label, n in texts.items() if n > 2 * _RARE}
    for label in [label for label, n in texts.items() if 0 < n <= _RARE][:100]:
        for close in difflib.get_close_matches(label.casefold(), common, n=1, cutoff=0.75):
            if [*filter(str.isdigit, close)] == [*filter(str.isdigit, label)]:  # not site 1 and 2
                n, meant = texts[label], common[close]
                return (
                    f"In {name!r}, {label!r} ({n} row{'s' * (n > 1)}) may be a mistyped "
                    f"{meant!r} ({texts[meant]:,} rows). If so, correct it."
                )
    return ""


def cause_of_separation(dataset: Dataset, terms: list[str]) -> str:
    """A fault in the table that would explain these diverging terms, as a sentence, or ""."""
    frame = dataset.frame
    if frame is None:
        return ""
    if cause := header_among_rows(frame):
        return cause
    for name in (*dataset.design.levels, dataset.outcome.name):
        if name in frame.columns and kind_of(column := column_of(frame, name)) == "label":
            counts = column.value_counts().to_dict()
            # A rare reference level makes every other level diverge.
            suspects = {
                label: n
                for label, n in counts.items()
                if n > _RARE or "Intercept" in terms or any(str(label) in term for term in terms)
            }
            if cause := mistyped_label(name, suspects):
                return cause
    return ""
