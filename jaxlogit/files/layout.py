"""Find the table in a grid of text cells: its header, and the rows under it."""

import re
import string
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute

from jaxlogit.errors import DataError, warn
from jaxlogit.files.gaps import STANDARD_MARKS
from jaxlogit.files.numerals import is_number

pc: Any = pyarrow.compute  # its functions are made on import, out of a type checker's sight

TEXT = pa.large_string()
_TOP_ROWS = 200
_RULE = re.compile(r"[-=+: ]*(---|===)[-=+: ]*")  # drawn under the header of a printed table
_LOOKALIKES = {0xA0: " ", 0x200B: "", 0xFEFF: ""} | {
    ord(letter) + 0xFEE0: letter for letter in string.ascii_letters + string.digits + "."
}
_NAME_THE_SEPARATOR = "name the separator (separator= or --separator)"


class Grid(NamedTuple):
    """A file's cells, trimmed and padded to a rectangle."""

    cells: Any  # One Arrow array, column after column, so that a wide file takes few calls.
    lines: np.ndarray  # The number of each row in the file.
    lengths: np.ndarray | None = None  # Text only: how many cells each row has.
    separator: str | None = None
    is_split_well: bool = False  # Text only: whether a comma within a cell can be ruled out.
    is_quoted: bool = False  # Text only: whether rows start with a quote, as R's row names do.
    stored: np.ndarray | None = None  # Sheets only, columns × rows: which cells are not text.

    def column(self, j: int, rows: Any = None) -> Any:
        cells = self.cells.slice(j * len(self.lines), len(self.lines))
        return cells if rows is None else cells.take(rows)

    def rows(self, rows: Any) -> np.ndarray:
        places = np.add.outer(rows, np.arange(0, len(self.cells), len(self.lines)))
        return np.array(self.cells.take(places.ravel()).to_pylist(), object).reshape(places.shape)


class TablePlace(NamedTuple):
    names: dict[int, str]  # by position in the grid
    rows: np.ndarray


def buffers(cells: Any) -> tuple[np.ndarray, memoryview]:
    """Where each cell of an Arrow array starts, and the bytes of them all."""
    _, offsets, data = cells.buffers()
    offsets = np.frombuffer(offsets, np.int64 if cells.type == TEXT else np.int32)
    return offsets[cells.offset :][: len(cells) + 1], memoryview(data).cast("B")


def as_seen(cell: str) -> str:
    """One spelling for text that looks the same: accents, odd spaces and full-width letters."""
    if cell.isascii():
        return cell
    return unicodedata.normalize("NFC", cell).translate(_LOOKALIKES).strip()


def tidy_names(header: Iterable[str]) -> list[str]:
    return [" ".join(as_seen(cell).split()) or f"column_{j}" for j, cell in enumerate(header, 1)]


def find_table(grid: Grid, source: str) -> TablePlace:
    if not len(grid.cells):
        raise empty(source)
    offsets, _ = buffers(grid.cells)
    filled = (offsets[1:] > offsets[:-1]).reshape(-1, len(grid.lines))
    counts = filled.sum(axis=0, dtype=np.int32)
    rows = np.flatnonzero(counts > 0)
    if not len(rows):
        raise empty(source)
    top = _header_row(grid, rows[:_TOP_ROWS], counts)
    header, rows = grid.rows(top), rows[np.searchsorted(rows, top, "right") :]
    if (
        top
        and counts[top - 1] > 1
        and np.ptp(np.flatnonzero(filled[:, top - 1])) >= counts[top - 1]
    ):
        warn(  # Headings are spread over their columns, as in a survey tool's export.
            f"Row {grid.lines[top - 1]} of {source} is left out as a title, and the next row names "
            "the columns. If it is the first of two header rows, join them into one."
        )
    if len(rows) and _RULE.fullmatch("".join(grid.rows(rows[0]))):
        rows = rows[1:]
    if counts.max() > 1:
        rows = _without_repeats(grid, _without_notes(grid, rows, counts), header)
    if not len(rows):
        raise DataError(f"There is no table in {source}: it has a header but no rows under it.")
    _refuse_numbers_as_names(grid, top, rows[:20], source)
    filled = filled.take(rows, axis=1)
    if grid.lengths is not None:
        header = _aligned(grid, top, rows, filled, source)
    used = np.flatnonzero((header != "") | filled.any(axis=1)).tolist()
    names, first_named = tidy_names(header), np.argmax(header != "")
    # Nameless columns on the left hold row names, and get names that say so to a formula's dot.
    if (left := [j for j in used if j < first_named]) != [0]:
        names = [
            f"__index_level_{left.index(j)}__" if j in left else n for j, n in enumerate(names)
        ]
    return TablePlace({j: names[j] for j in used}, rows)


def empty(source: str) -> DataError:
    return DataError(f"There is no table in {source}: it is empty.")


def _header_row(grid: Grid, rows: np.ndarray, counts: np.ndarray) -> int:
    """The first row about as wide as the table, unless it is a title over a row of names."""
    widest = counts[rows].max()
    header, *later = rows[2 * counts[rows] >= widest]
    for i, row in enumerate(later):
        over_names = counts[header] > 1 and not grid.rows(header)[0]  # Row names have no name.
        is_narrow = counts[header] + over_names < counts[row] or counts[header] == 1 < widest
        set_off = not counts[row - 1] or grid.lines[row] > grid.lines[row - 1] + 1
        if not (is_narrow or set_off or grid.rows(header)[0].startswith("# ")):
            break
        cells, below = grid.rows(row), grid.rows(np.array(later[i + 1 : i + 50], int))
        below = below[(below != cells).any(axis=1)]
        is_data = any(is_number(cell) or cell in STANDARD_MARKS for cell in cells if cell)
        recurs = ((below == cells) & (cells != "")).any()
        if is_data or recurs or not (is_narrow or any(map(is_number, below[:1].flat))):
            break
        header = row
    return header


def _without_notes(grid: Grid, rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Notes are lone cells of text, set off from the table by an empty row, "#" or a fence."""
    tail = rows[np.searchsorted(rows, len(counts) - np.argmax(counts[::-1] > 1)) :]
    notes = ["".join(row) for row in grid.rows(tail)]
    if not notes or any(map(is_number, notes)):
        return rows
    set_off = not counts[tail[0] - 1] or notes[0].startswith(("#", "```"))
    return rows[: -len(tail)] if set_off else rows


def _without_repeats(grid: Grid, rows: np.ndarray, header: np.ndarray) -> np.ndarray:
    """Files that were joined repeat their header."""
    j = int(np.argmax(header != ""))
    alike = np.flatnonzero(pc.equal(grid.column(j), header[j]))
    alike = alike[alike >= rows[0]] if len(rows) else rows
    repeats = alike[(grid.rows(alike) == header).all(axis=1)]
    return rows[~np.isin(rows, repeats)] if len(repeats) else rows


def _refuse_numbers_as_names(grid: Grid, top: int, rows: np.ndarray, source: str) -> None:
    header = grid.rows(top)
    if not any(map(is_number, header)):
        return
    names = [
        name
        for name, cells in zip(header, grid.rows(rows).T, strict=True)
        if name not in STANDARD_MARKS and 2 * sum(map(bool, map(is_number, cells))) > len(cells)
    ]
    # Years or question numbers in sequence are names.
    in_sequence = all(map(str.isdecimal, names)) and set(np.diff(list(map(int, names)))) == {1}
    if names and all(map(is_number, names)) and not in_sequence:
        raise DataError(
            f"Row {grid.lines[top]} of {source} holds numbers ({', '.join(names[:3])}) where the "
            "column names should be. Add a header row above it, or, if the cells were split "
            f"wrongly, {_NAME_THE_SEPARATOR}."
        )


def _aligned(grid: Grid, top: int, rows: np.ndarray, filled: np.ndarray, source: str) -> np.ndarray:
    """The header with each name over its cells, once every row is known to have them all."""
    assert grid.lengths is not None
    header, expected, lengths = grid.rows(top), grid.lengths[top], grid.lengths[rows]
    # R writes no header cell over its row names. A decimal comma in every row would look the same.
    one_more = (lengths == expected + 1).all() and filled[expected].any()
    may_be_names = one_more and (grid.separator != "," or grid.is_split_well or grid.is_quoted)
    if may_be_names and len((firsts := grid.column(0, rows)).unique()) == len(rows):
        counts_rows = set(firsts.to_pylist()) <= set(map(str, range(len(rows) + 1)))
        if not (grid.is_quoted or (counts_rows and grid.separator in (",", " ", "\t"))):
            warn(
                f"The header of {source} is one name short, so the first cell of each row is taken "
                "for its name, as R writes them. If a column's name is missing, add it."
            )
        return np.roll(header, 1)
    ragged = (lengths <= np.flatnonzero(header != "")[-1]) | filled[expected:].any(axis=0)
    if ragged.any():
        row = rows[ragged.argmax()]
        raise DataError(
            f"Row {grid.lines[row]} of {source} has {grid.lengths[row]} cells, but the header in "
            f"row {grid.lines[top]} has {expected}. Fix or remove the row, and put quotes around "
            f"any cell that holds a {grid.separator!r}. If the cells were split wrongly, "
            f"{_NAME_THE_SEPARATOR}."
        )
    if expected == 1:
        names, cells = (re.split(r"[\s,;|:]+", grid.rows(row)[0]) for row in (top, rows[0]))
        if len(names) == len(cells) > 1 and any(map(is_number, cells)):
            raise DataError(
                f"All of {source} came out as one column, {header[0]!r}: {_NAME_THE_SEPARATOR}."
            )
    return header
