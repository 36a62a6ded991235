"""Find the table in a grid of text cells, and read its numbers."""

import itertools
import re
import string
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxlogit.errors import DataError
from jaxlogit.files.gaps import Gaps, marked_text
from jaxlogit.files.totals import refuse_totals

_MISSING = {"NA", "na", "#NA", "<NA>", "NaN", "nan"}
_MISSING |= {"NULL", "null", "\\N", ".", "..", "?", "-", "--", "–", "—"}
_MISSING |= {
    form.format(n, a) for form in ("{}/{}", "{}.{}.", "#{}/{}") for n in "Nn" for a in "Aa"
}
# Among labels these are answers; among numbers they can only stand for a gap.
_MISSING_AMONG_NUMBERS = {"None", "missing", "Missing", "MISSING", "unknown", "Unknown", "Null"}
_GROUP_MARKS = " \u00a0\u202f\u2009'’"
_LOOKALIKES = {0xA0: " ", 0x200B: "", 0xFEFF: ""} | {
    ord(letter) + 0xFEE0: letter for letter in string.ascii_letters + string.digits + "."
}
_UNIT = "[%$€£¥]"
_OTHER_MARK = {".": ",", ",": "."}
_NUMBER = {
    mark: rf"([+−-]?((([0-9]+|[1-9][0-9]{{0,2}}([{group}{_GROUP_MARKS}][0-9]{{3}})+)"
    rf"([{mark}][0-9]*)?|[{mark}][0-9]+)([eE][+-]?[0-9]+)?|[Ii]nf|Infinity))"
    for mark, group in _OTHER_MARK.items()
}
_is_number = re.compile("|".join(_NUMBER.values())).fullmatch


class Grid(NamedTuple):
    """A file's cells, by row number and column position."""

    cells: Any
    lengths: Any = None  # Text only: how many cells each line has.
    separator: str | None = None
    stored_numbers: Any = None  # Sheets only: which cells are stored as floats, and not as text.


class _Column(NamedTuple):
    text: Any  # The cells that are not missing.
    numbers: Any  # Those written as numbers, without a shared unit. Empty in a column of labels.
    fits: dict[str, Any]  # For each decimal mark, which of the numbers it can read.
    marks: set[str]  # The decimal marks that some cell leaves no doubt about.


def make_grid(rows: Iterable[list[str]]) -> tuple[pd.DataFrame, np.ndarray]:
    """Trimmed cells padded to a rectangle, and each row's own length."""
    import pyarrow as pa

    # Arrow takes the rows in batches: a Python string for every cell of a big file costs gigabytes.
    remaining, row_type = iter(rows), pa.list_(pa.large_string())
    batches = iter(lambda: list(itertools.islice(remaining, 500)), [])
    packed = pa.chunked_array([pa.array(b, row_type) for b in batches], row_type).combine_chunks()
    flat: Any = pd.Series(pd.arrays.ArrowStringArray(packed.flatten())).str.strip().array
    lengths = packed.value_lengths().to_numpy()
    starts = np.cumsum(lengths) - lengths
    columns = {
        j: flat.take(np.where(j < lengths, starts + j, -1), allow_fill=True, fill_value="")
        for j in range(lengths.max(initial=0))
    }
    return pd.DataFrame(columns, index=pd.RangeIndex(len(lengths))), lengths


def table_from_grid(
    grid: Grid, source: str, decimal: str | None, missing: Gaps | None
) -> pd.DataFrame:
    """The table under the header, with columns of numbers as numbers."""
    names, body = _header_and_body(grid, source)
    stored = {} if grid.stored_numbers is None else grid.stored_numbers
    columns = {name: _examine(body[j], stored.get(j), missing) for j, name in names.items()}
    marks = {mark for column in columns.values() for mark in column.marks}
    if grid.separator == ",":  # Where commas part the cells, a point is the presumed mark.
        dotted = any(
            column.numbers.str.contains(".", regex=False).any() for column in columns.values()
        )
        marks |= {"."} if dotted else set()
    plain = {name: _plain_numbers(column, name, decimal, marks) for name, column in columns.items()}
    texts = {name: column.text for name, column in columns.items()}
    values = {name: _parse(cells, "float64") for name, cells in plain.items() if len(cells)}
    if missing is not None:  # A cell such as 9.999 has a value only once its mark is settled.
        for name, column in values.items():
            rows = column.index[column.isin(missing.values)]
            for cells in (texts, plain, values):
                cells[name] = cells[name].drop(rows)
    refuse_totals(texts, values, body.index, source)
    typed = {name: _typed(texts[name], plain[name]) for name in columns}
    return pd.DataFrame(typed, index=body.index)


def checked_names(header: Mapping[int, str], source: str) -> list[str]:
    """Tidy, distinct names from the header's cells, which are keyed by position."""
    positions: dict[str, int] = {}
    for position, cell in header.items():
        name = " ".join(_as_seen(cell).split()) or f"column_{position + 1}"
        if name in positions:
            raise DataError(
                f"Columns {positions[name] + 1} and {position + 1} of {source} are both named "
                f"{name!r}. Rename or remove one."
            )
        positions[name] = position
    return list(positions)


def _as_seen(cell: str) -> str:
    """One spelling for text that looks the same: accents, odd spaces and full-width letters."""
    return unicodedata.normalize("NFC", cell).translate(_LOOKALIKES).strip()


def _header_and_body(grid: Grid, source: str) -> tuple[dict[int, str], Any]:
    filled = grid.cells.ne("").astype(bool)
    counts = filled.sum(axis=1)
    cells, counts = grid.cells.loc[counts > 0], counts[counts > 0]
    if cells.empty:
        raise DataError(f"There is no table in {source}: it is empty.")
    header_row = _header_row(cells.head(200), source)
    header = cells.loc[header_row]
    body = cells.loc[header_row + 1 :]
    if (counts.loc[header_row] > 1) and len(body):
        # Notes are lone cells of text, set off from the table by an empty row, "#" or a fence.
        last_wide = counts[counts > 1].index[-1]
        tail = body.loc[last_wide + 1 :]
        notes = ["".join(row) for row in tail.to_numpy()]
        if notes and (tail.index[0] > last_wide + 1 or notes[0].startswith(("#", "```"))):
            body = body if any(map(_is_number, notes)) else body.loc[:last_wide]
        if any(map(_is_number, body.head(20).to_numpy().flat)):  # Joined files repeat the header.
            body = body.loc[~body.eq(header).all(axis=1)]
    if body.empty:
        raise DataError(f"There is no table in {source}: it has a header but no rows under it.")
    used = filled.loc[body.index]
    if grid.lengths is not None:
        lengths, expected = grid.lengths.loc[body.index], grid.lengths.loc[header_row]
        ragged = (lengths <= header[header != ""].index[-1]) | used.iloc[:, expected:].any(axis=1)
        if ragged.any():
            raise DataError(
                f"Row {ragged.idxmax()} of {source} has {lengths[ragged].iloc[0]} cells, but the "
                f"header in row {header_row} has {expected}. Fix or remove the row, and put quotes "
                f"around any cell that holds a {grid.separator!r}. If that is not the separator, "
                "name the right one (separator= or --separator)."
            )
    header = header[(header != "") | used.any()]
    if len(header) == 1 and grid.separator:
        name, cell = header.iloc[0], body[header.index[0]].iloc[0]
        pieces = re.split(r"[\s,;|:]+", cell)
        if len(re.split(r"[\s,;|:]+", name)) == len(pieces) > 1 and any(map(_is_number, pieces)):
            raise DataError(
                f"All of {source} came out as one column, {name!r}. Name the separator "
                '(separator= or --separator), such as ";" or "space".'
            )
    return dict(zip(header.index, checked_names(header.to_dict(), source), strict=True)), body


def _header_row(top: Any, source: str) -> int:
    """The first row about as wide as the table, unless a better row of names follows it."""
    labels, cells = top.index, top.to_numpy(dtype=object)
    counts = (cells != "").sum(axis=1)
    numeric = np.array([[bool(_is_number(cell)) for cell in row] for row in cells])
    usual = np.median(counts[numeric.any(axis=1)] if numeric.any() else counts)
    header, *later = np.flatnonzero(counts > usual / 2)
    for row in later:
        recurs = ((cells[row + 1 :] == cells[row]) & (cells[row] != "")).any()
        set_off = labels[row] > labels[row - 1] + 1 and numeric[row + 1 : row + 2].any()
        is_title = counts[row] > counts[header] or set_off or cells[header, 0].startswith("# ")
        if numeric[row].any() or recurs or _MISSING.intersection(cells[row]) or not is_title:
            break
        header = row
    below = slice(header + 1, None)
    of_numbers = numeric[below].sum(axis=0) > (cells[below] != "").sum(axis=0) / 2
    names = [name for name in cells[header, of_numbers] if name and name not in _MISSING]
    # Years or question numbers in sequence are names.
    in_sequence = all(map(str.isdecimal, names)) and set(np.diff(list(map(int, names)))) == {1}
    if names and all(map(_is_number, names)) and not in_sequence:
        raise DataError(
            f"Row {labels[header]} of {source} holds numbers ({', '.join(names[:3])}) where the "
            "column names should be. Add a row of names above it, or, if the cells were split "
            "wrongly, name the separator (separator= or --separator)."
        )
    return int(labels[header])


def _examine(cells: Any, stored: Any, missing: Gaps | None) -> _Column:
    if cells.str.contains("[^\t\n -~]").any():
        cells = cells.map({cell: _as_seen(cell) for cell in cells.unique()}).astype(cells.dtype)
    if missing is None:
        has_results = cells.isin(["+", "++", "+++", "+/-", "±"]).any()
        gaps = _MISSING - {"-", "--", "–"} if has_results else _MISSING  # A negative test result.
        text = cells[~cells.isin([*gaps, ""])]
        answers = text[~text.isin(_MISSING_AMONG_NUMBERS)]
    else:
        text = answers = cells[~marked_text(cells, missing) & (cells != "")]
    bare = answers
    if len(answers) and (unit := re.search(_UNIT, answers.iloc[0])):
        shared = answers.str.contains(unit[0], regex=False).all()
        bare = answers.str.replace(unit[0], "", n=1).str.strip() if shared else answers
    fits = {mark: bare.str.fullmatch(pattern).astype(bool) for mark, pattern in _NUMBER.items()}
    is_number = fits["."] | fits[","]
    if not is_number.any() or is_number.mean() < 0.5:
        return _Column(text, text.iloc[:0], {}, set())
    written = is_number if stored is None else is_number & ~stored.loc[bare.index]
    marks = {mark for mark, other in _OTHER_MARK.items() if (written & ~fits[other]).any()}
    # A stored number is no evidence about the text around it, and needs no mark to be read.
    return _Column(answers, bare[is_number], {m: f[written] for m, f in fits.items()}, marks)


def _plain_numbers(column: _Column, name: str, decimal: str | None, file_marks: set[str]) -> Any:
    """The column's numbers, with a decimal point and no grouping."""
    if not column.numbers.str.contains(f"[.,+−{_GROUP_MARKS}]").any():
        return column.numbers
    # Stray text must not stop the reading, since the column may never be used.
    all_numbers = len(column.numbers) == len(column.text)
    point, comma = column.fits["."], column.fits[","]
    written = column.numbers.loc[point.index]
    if decimal and all_numbers and not column.fits[decimal].all():
        row = column.fits[decimal].idxmin()
        raise DataError(
            f"Column {name!r}, row {row}: {column.text.loc[row]!r} is not a number with "
            f"{decimal!r} as the decimal mark. Fix the cell, or change decimal= or --decimal."
        )
    marks = {decimal} if decimal else column.marks or file_marks
    two_ways = point & comma & written.str.contains("[.,]").astype(bool)
    if len(marks) != 1 and two_ways.any():
        if not all_numbers:
            return column.numbers.iloc[:0]
        row = two_ways.idxmax()
        cell = written.loc[row]
        raise DataError(
            f"Column {name!r}, row {row}: {cell!r} could be {re.sub('[.,]', '', cell)} or have "
            "three decimals, and nothing in the file settles which. Give the decimal mark, "
            '"." or "," (decimal= or --decimal).'
        )
    has_comma = (~point | (two_ways & (marks == {","}))).reindex(
        column.numbers.index, fill_value=False
    )
    plain = column.numbers
    if has_comma.any():
        plain = plain.mask(has_comma, plain.str.replace(".", "").str.replace(",", "."))
    if plain.str.contains(f"[,+−{_GROUP_MARKS}]").any():
        plain = plain.str.replace(f"[,+{_GROUP_MARKS}]", "", regex=True).str.replace("−", "-")
    return plain


def _parse(plain: Any, dtype: str) -> Any:
    import pyarrow as pa

    return pd.Series(np.array(pa.array(plain).cast(dtype)), plain.index)


def _typed(text: Any, plain: Any) -> Any:
    if text.empty:
        return pd.Series(dtype=float)
    if len(plain) == len(text):
        whole = plain.str.fullmatch("-?[0-9]{1,18}").all()
        values = _parse(plain, "int64" if whole else "float64")
        like_codes = plain.str.fullmatch("0[0-9]+|[0-9]{16,}").any()
        # Identifiers such as 007 and 7 must stay apart.
        if not like_codes or values.astype(float).nunique() == plain.nunique():
            return values
    if len(plain):
        text = plain.reindex(text.index).fillna(text)
    return pd.Series(text.to_numpy(dtype=object), text.index)
