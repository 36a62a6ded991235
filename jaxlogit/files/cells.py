"""From a grid of text to columns of numbers and labels.

Arrow converts a column of plain numbers. Any other is examined by its distinct values.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxlogit.errors import DataError
from jaxlogit.files.gaps import DOUBTFUL_MARKS, STANDARD_MARKS, Gaps
from jaxlogit.files.layout import Grid, as_seen, find_table, numbered, pc
from jaxlogit.files.numerals import are_well_filled, is_number, readings
from jaxlogit.files.totals import refuse_totals
from jaxlogit.files.written import Written

_EXACT = 2**53  # up to here, float64 holds every whole number
_FIRST_CELLS = 30
_TO_INT, _TO_FLOAT = pc.CastOptions(pa.int64()), pc.CastOptions(pa.float64())
_TWO_WAYS = re.compile(rb"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}|[^.,]*")


class _Numbers(NamedTuple):
    """A column of numbers whose decimal mark may depend on the other columns."""

    cells: list[str]  # distinct
    readings: list[dict[str, str]]  # of each of those; none for a gap
    codes: Any
    marks: set[str]  # the decimal marks that some cell leaves no doubt about


def table_from_grid(
    grid: Grid, source: str, decimal: str | None, gaps: Gaps | None, is_used: Callable[[str], bool]
) -> pd.DataFrame:
    """The table under the header, with columns of numbers as numbers."""
    names, rows, row_names = find_table(grid, source)
    index = numbered(grid, rows)
    values: dict[int, Any] = {}
    pending: dict[int, _Numbers] = {}
    marks, numerals = set(), []
    for j, cells, data, offsets in _columns(grid, list(names), rows, gaps):
        stored = None if grid.stored is None else grid.stored[j, rows]
        all_stored = stored is not None and stored.sum() == len(cells) - cells.null_count
        mark = "." if all_stored else _plain_mark(data, offsets, decimal)
        if mark is not None and (numbers := _cast(cells, data, mark)) is not None:
            values[j] = numbers
            marks |= {mark} if mark and not all_stored else set()
        elif isinstance(found := _examine(cells, stored, gaps), _Numbers):
            pending[j] = found
            marks |= found.marks
        else:
            values[j] = found
    if grid.separator in (",", " ") and any("." in "".join(p.cells) for p in pending.values()):
        marks.add(".")  # Programs that write such files write decimal points.
    for j, column in pending.items():
        try:
            values[j] = _settle(column, names[j], index, decimal, marks)
        except DataError:
            if is_used(names[j]):
                raise
            values[j] = _spread(column.cells, column.codes)
        else:
            numerals += [names[j]] if values[j].type == pa.large_string() else []
    columns = [values[j] for j in names]
    if gaps is not None and gaps.values:  # A cell such as 9.999 has a value only now.
        columns = [_without(column, gaps.values) for column in columns]
    table = pa.table(columns, names=list(map(str, names))).to_pandas(use_threads=False)
    table.columns, table.index = list(names.values()), index
    refuse_totals(table, source)
    sources = zip(names.items(), columns, strict=True)
    written = {name: partial(_source, grid, j, rows, column) for (j, name), column in sources}
    table.attrs = {"written": Written(index, written)}
    table.attrs |= {k: v for k, v in [("row_names", row_names), ("numerals", numerals)] if v}
    return table


def _source(grid: Grid, j: int, rows: np.ndarray, values: Any) -> tuple[Any, Any]:
    return grid.column(j).take(rows), values


def _columns(
    grid: Grid, positions: list[int], rows: np.ndarray, gaps: Gaps | None
) -> Iterator[tuple[int, Any, bytes, np.ndarray]]:
    """Each column's position, its cells with the marks as nulls, their bytes and their offsets."""
    marks = pa.array(STANDARD_MARKS if gaps is None else ["", *gaps.texts], pa.large_string())
    n, step = len(rows), max(1, 2**16 // len(rows))  # Short columns share Arrow's calls.
    for start in range(0, len(positions), step):
        batch = positions[start : start + step]
        if len(batch) == 1 and rows[-1] - rows[0] == n - 1:
            cells = grid.column(batch[0]).slice(rows[0], n)
        else:
            cells = grid.cells.take(np.add.outer(np.array(batch) * len(grid.lines), rows).ravel())
        if (is_gap := pc.is_in(cells, marks)).true_count:
            cells = cells.take(pa.array(np.arange(len(cells)), mask=np.array(is_gap)))
        _, offsets, data = cells.buffers()
        offsets, data = np.frombuffer(offsets, np.int64)[cells.offset :], memoryview(data)
        for k, j in enumerate(batch):
            own = offsets[k * n : k * n + n + 1]
            yield (
                j,
                cells.slice(k * n, n),
                bytes(data[own[0] : own[-1]]),
                own[:_FIRST_CELLS] - own[0],
            )


def _plain_mark(data: bytes, offsets: np.ndarray, decimal: str | None) -> str | None:
    """The decimal mark of plain numbers: "" if they have none, None if they need a closer look."""
    mark = "." if b"." in data else "," if b"," in data else ""
    if not mark or decimal:
        return mark if mark in ("", decimal) else None
    ends = offsets.tolist()
    settled = not all(map(partial(_TWO_WAYS.fullmatch, data), ends, ends[1:]))
    return mark if settled else None


def _cast(cells: Any, data: bytes, mark: str) -> Any:
    """Arrow's own conversion, or None if the column is more than plain numbers."""
    if not data:
        return pa.nulls(len(cells), pa.float64())
    signs = data.translate(None, b"0123456789-")
    if signs.translate(None, b"eE+" + mark.encode()):
        return None
    cells = pc.replace_substring(cells, ",", ".") if mark == "," else cells
    try:
        if len(cells) > 1000:  # Arrow is slow to fail on a long column, as of dates.
            pc.call_function("cast", [cells[:100]], _TO_FLOAT)
        numbers = pc.call_function("cast", [cells], _TO_FLOAT if signs else _TO_INT)
    except pa.ArrowInvalid:
        return None
    if signs or len(data) == len(cells) - cells.null_count:
        return numbers
    # Whole numbers that take more digits than they need, or than a float has, may be identifiers.
    size = np.abs(np.asarray(numbers.drop_null() if cells.null_count else numbers))
    digits = len(size) + _POWERS_OF_TEN.searchsorted(size, "right").sum()
    return numbers if digits == len(data) - data.count(b"-") and size.max() <= _EXACT else None


_POWERS_OF_TEN = 10 ** np.arange(1, 19)


def _examine(cells: Any, stored: np.ndarray | None, gaps: Gaps | None) -> Any:
    """`_Numbers` if every cell is a number or a gap, and otherwise the column as text."""
    encoded = cells.dictionary_encode()
    distinct, codes = encoded.dictionary, encoded.indices
    first = distinct[:_FIRST_CELLS].to_pylist()
    is_tidy = gaps is None and len(distinct) > len(first) and _is_ascii(distinct)
    if is_tidy and not any(re.search("[0-9]", cell) and _bare([cell])[1] for cell in first):
        return cells
    written = distinct.to_pylist()
    seen = list(map(as_seen, written))
    is_gap = STANDARD_MARKS.__contains__ if gaps is None else gaps.has
    kept = [cell if cell and not is_gap(cell) else None for cell in seen]
    doubtful = {c for c in kept if c and gaps is None and c.lower() in DOUBTFUL_MARKS}
    others = [cell for cell in kept if cell and cell not in doubtful]
    bare, all_numbers = _bare(others)
    if doubtful and all_numbers:
        counts = dict(zip(kept, np.bincount(codes.drop_null()).tolist(), strict=True))
        numbers, words = ({cell: counts[cell] for cell in part} for part in (others, doubtful))
        all_numbers = bool(others) and not are_well_filled(numbers, words)
    if not all_numbers:
        return cells if kept == written else _spread(kept, codes)
    # A number that a sheet stores as one needs no mark, and is no evidence about typed text.
    exact = set() if stored is None else set(cells.filter(stored).unique().to_pylist())
    found = {
        cell: dict.fromkeys(".,", number) if cell in exact else readings(number)
        for cell, number in zip(others, bare, strict=True)
    }
    marks = {mark for each in found.values() if len(each) == 1 for mark in each}
    return _Numbers(seen, [found.get(cell, {}) for cell in seen], codes, marks)


def _is_ascii(cells: Any) -> bool:
    return pc.string_is_ascii(cells).false_count == 0


def _bare(cells: list[str]) -> tuple[list[str], bool]:
    """The cells without a sign such as % that they all have, and whether they are then numbers."""
    if cells and (unit := re.search("[%$€£¥]", cells[0])) and all(unit[0] in c for c in cells):
        cells = [cell.replace(unit[0], "", 1).strip() for cell in cells]
    return cells, all(map(is_number, cells))


def _spread(distinct: list[Any], codes: Any) -> Any:
    return pa.array(distinct, pa.large_string()).take(codes)


def _settle(
    column: _Numbers, name: str, index: pd.Index, decimal: str | None, file_marks: set[str]
) -> Any:
    """The column's numbers, or its digits as text if they are identifiers that would merge."""
    marks = {decimal} if decimal else column.marks or file_marks
    plain: list[str | None] = []
    for code, (cell, found) in enumerate(zip(column.cells, column.readings, strict=True)):
        if len(marks) == 1 and (decimal or len(found) > 1):
            choices = {found[mark] for mark in marks & found.keys()}
        else:
            choices = set(found.values())
        if found and len(choices) != 1:
            where = f"Column {name!r}, row {index[column.codes.index(code).as_py()]}: {cell!r}"
            raise DataError(
                f"{where} is not a number with {decimal!r} as the decimal mark. "
                "Fix the cell, or change decimal= or --decimal."
                if decimal
                else f"{where} could be {re.sub('[.,]', '', cell)} or have three decimals, and "
                'nothing in the file settles which. Give the decimal mark, "." or "," '
                "(decimal= or --decimal)."
            )
        plain.append(choices.pop() if found else None)
    present = {number for number in plain if number}
    is_whole = bool(present) and all(number.lstrip("-").isdecimal() for number in present)
    if is_whole:
        sizes = {float(number) for number in present}
        largest, has_gaps = max(map(abs, sizes)), None in plain or column.codes.null_count
        if len(sizes - {0}) < len(present - {"0", "-0"}) or largest >= (
            _EXACT if has_gaps else 2**63
        ):
            return _spread(plain, column.codes)
    return _spread(plain, column.codes).cast(pa.int64() if is_whole else pa.float64())


def _without(column: Any, values: list[float]) -> Any:
    if column.type == pa.large_string():
        return column
    is_gap = np.isin(column.to_numpy(zero_copy_only=False), values)
    return pc.if_else(is_gap, None, column) if is_gap.any() else column
