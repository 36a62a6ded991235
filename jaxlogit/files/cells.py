"""From a grid of text to columns of numbers and labels.

Arrow converts a column of plain numbers. Any other is examined by its distinct values.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxlogit.errors import DataError
from jaxlogit.files.gaps import DOUBTFUL_MARKS, STANDARD_MARKS, Gaps, note_marks
from jaxlogit.files.layout import TEXT, Grid, as_seen, buffers, find_table, pc
from jaxlogit.files.numerals import Numeral, are_well_filled, is_number, readings
from jaxlogit.files.totals import refuse_totals
from jaxlogit.runtime.resources import n_workers

_BATCH = 2**16  # cells
_FLOAT_DIGITS = 15
_SIZE, _LEADING_ZERO, _FINAL_ZERO = map(np.uint8, (63, 64, 128))  # the bits of a cell's shape
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)  # Knuth's multiplicative hash
_TO_INT, _TO_FLOAT = pc.CastOptions(pa.int64()), pc.CastOptions(pa.float64())


class _TextColumn(NamedTuple):
    position: int
    cells: Any  # with the marks of gaps as nulls
    kind: Any  # how Arrow may cast it, or None if it needs a closer look
    mark: str  # its decimal mark, if it has one
    shapes: np.ndarray  # see `_shapes`
    is_ascii: bool
    stored: Any  # which cells a sheet stores as numbers: True for all of them, None in text


class _Numbers(NamedTuple):
    """A column of numbers whose decimal mark may depend on the other columns."""

    cells: list[str]  # distinct
    readings: list[dict[str, str]]  # of each of those; none for a gap
    codes: Any
    marks: set[str]  # the decimal marks that some cell leaves no doubt about


def table_from_grid(
    grid: Grid,
    source: str,
    decimal: str | None,
    gaps: Gaps | None,
    is_text: Callable[[str], bool],
    is_used: Callable[[str], bool],
) -> pd.DataFrame:
    """The table under the header, with columns of numbers as numbers."""
    names, rows = find_table(grid, source)
    lines = grid.lines[rows]
    is_range = lines[-1] - lines[0] == len(lines) - 1
    index = pd.RangeIndex(lines[0], lines[-1] + 1) if is_range else pd.Index(lines)
    usual = "." if grid.separator in (",", " ") else None  # as programs write such files
    columns: dict[int, _TextColumn] = {}
    values: dict[int, Any] = {}
    positions, step = list(names), max(1, _BATCH // len(rows))  # Short columns share Arrow's calls.

    def convert(start: int) -> tuple[list[_TextColumn], dict[int, Any]]:
        batch = list(_columns(grid, positions[start : start + step], rows, gaps, decimal, usual))
        wholes, decimals = ([c for c in batch if c.kind is kind] for kind in (_TO_INT, _TO_FLOAT))
        return batch, _converted(wholes) | _converted(decimals)

    with ThreadPoolExecutor(n_workers()) as pool:  # Arrow and NumPy let other threads run.
        for batch, converted in pool.map(convert, range(0, len(positions), step)):
            columns |= {column.position: column for column in batch}
            values |= converted
    marks = {columns[j].mark for j in values if columns[j].stored is not True} - {""}
    values = {j: values[j] if j in values else _examine(c, gaps) for j, c in columns.items()}
    pending = {j: column for j, column in values.items() if isinstance(column, _Numbers)}
    marks = marks.union(*(column.marks for column in pending.values()))
    if usual and any("." in "".join(column.cells) for column in pending.values()):
        marks.add(usual)
    numerals = set()
    for j, column in pending.items():
        try:
            values[j] = _settle(column, names[j], index, decimal, marks, gaps)
            numerals |= {j} if values[j].type == TEXT else set()
        except DataError:
            if is_used(names[j]) and not is_text(names[j]):
                raise
            values[j] = pa.array(column.cells, TEXT).take(column.codes)
    if gaps is not None and gaps.values:
        values = {j: _without(column, gaps.values) for j, column in values.items()}
    numbers = [v.cast(pa.float64()) if j in numerals else v for j, v in values.items()]
    refuse_totals(numbers, index, source)
    for j in (j for j in names if is_text(names[j]) and values[j].type != TEXT):
        is_gap = np.array(values[j].is_null())
        values[j] = columns[j].cells.take(pa.array(np.arange(len(rows)), mask=is_gap))
    table = pa.table(list(values.values()), list(map(str, names))).to_pandas(use_threads=False)
    for j in (j for j in numerals if not is_text(names[j])):
        cells = [np.nan if cell is None else Numeral(cell) for cell in values[j].to_pylist()]
        table[str(j)] = pd.Series(cells, dtype=object)
    table.columns, table.index = list(names.values()), index
    lost = ((j, rows[np.array(v.is_null())]) for j, v in values.items() if v.null_count)
    note_marks(table, {names[j]: grid.column(j, own).unique().to_pylist() for j, own in lost})
    return table


def _columns(
    grid: Grid,
    batch: list[int],
    rows: np.ndarray,
    gaps: Gaps | None,
    decimal: str | None,
    usual: str | None,
) -> Iterator[_TextColumn]:
    """The columns in a batch, each described from its bytes, without a look at each cell."""
    marks = STANDARD_MARKS if gaps is None else {"", *gaps.texts}
    n, span = len(rows), rows[-1] - rows[0] + 1
    parts = [grid.cells.slice(j * len(grid.lines) + rows[0], span) for j in batch]
    cells = pa.concat_arrays(parts).cast(TEXT) if parts[1:] else parts[0]
    if span > n:
        cells = cells.filter(np.tile(np.bincount(rows - rows[0]) > 0, len(batch)))
    # In runs, whose temporary arrays stay in the cache.
    runs = (_shapes(cells.slice(start, _BATCH), marks) for start in range(0, len(cells), _BATCH))
    shapes = np.concatenate(list(runs))
    if (is_gap := shapes == 0).any():
        cells = cells.take(pa.array(np.arange(len(cells)), mask=is_gap))
    offsets, data = buffers(cells)
    ends = offsets[::n].tolist()
    for k, j in enumerate(batch):
        own, text = cells.slice(k * n, n), bytes(data[ends[k] : ends[k + 1]])
        stored = None if grid.stored is None else grid.stored[j, rows]
        stored = True if stored is not None and stored.sum() == n - own.null_count else stored
        kind, mark = _plain_kind(own, text, "." if stored is True else decimal, usual)
        yield _TextColumn(j, own, kind, mark, shapes[k * n :][:n], text.isascii(), stored)


def _shapes(cells: Any, marks: set[str]) -> np.ndarray:
    """A byte for each cell, with its size and any zero at either end. That of a gap is 0."""
    offsets, data = buffers(cells)
    sizes, codes = np.diff(offsets), np.frombuffer(data or b" ", np.uint8)
    places = offsets[:-1], offsets[:-1] + 1, offsets[1:] - 1
    firsts, seconds, lasts = (codes.take(each, mode="clip") for each in places)
    has_leading_zero = (firsts == ord("0")) & (sizes > 1) & (seconds >= ord("0"))
    shapes = sizes.clip(0, _SIZE).astype(np.uint8)
    shapes |= has_leading_zero * _LEADING_ZERO | (lasts == ord("0")) * _FINAL_ZERO
    initials = bytes({mark.encode()[0] for mark in marks if mark})
    if len(firsts.tobytes().translate(None, initials)) < len(firsts):
        short = np.flatnonzero(sizes <= max(len(mark.encode()) for mark in marks))
        shapes[short[np.array(pc.is_in(cells.take(short), pa.array(marks, cells.type)))]] = 0
    return shapes * (sizes > 0)


def _plain_kind(cells: Any, text: bytes, decimal: str | None, usual: str | None) -> tuple[Any, str]:
    """The cast that can read these cells, if any, and their decimal mark. `text` is their bytes."""
    mark = "." if ord(".") in text else "," if ord(",") in text else ""
    # Arrow reads any float strictly, but would take 0x1F for a whole number.
    signs = (text[:200] if mark else text).translate(None, b"0123456789-")
    if signs.strip(b"+eE.,"):
        return None, ""
    if mark and mark != (decimal or usual):
        found = map(readings, cells[:30].drop_null().to_pylist())
        if decimal or all(len(each) != 1 for each in found):
            return None, ""
    return _TO_FLOAT if mark or signs or not text else _TO_INT, mark


def _converted(columns: list[_TextColumn]) -> dict[int, Any]:
    """Those of these columns, all of one kind, that Arrow can read with no identifiers merging."""
    if not columns:
        return {}
    n, kind = len(columns[0].cells), columns[0].kind
    parts = [_with_points(c.cells) if c.mark == "," else c.cells for c in columns]
    cells = pa.concat_arrays(parts) if parts[1:] else parts[0]
    with contextlib.suppress(pa.ArrowInvalid):
        cells[:100].cast(options=kind)  # Arrow is slow to fail on a long column, as of dates.
        numbers = cells.cast(options=kind)
        found = ((column, numbers.slice(k * n, n)) for k, column in enumerate(columns))
        return {c.position: own for c, own in found if not _would_merge(c, own)}
    half = len(columns) // 2
    return _converted(columns[:half]) | _converted(columns[half:]) if half else {}


def _with_points(cells: Any) -> Any:
    """Arrow's own replacement is slow. The copy leaves other columns' bytes out."""
    valid, offsets, data = pa.concat_arrays([cells]).buffers()
    data = pa.py_buffer(data.to_pybytes().translate(bytes.maketrans(b",", b".")))
    return pa.Array.from_buffers(cells.type, len(cells), [valid, offsets, data])


def _would_merge(column: _TextColumn, numbers: Any) -> bool:
    """Whether a value has two spellings, of which one has a spare zero, or may be rounded."""
    shapes, is_whole = column.shapes, column.kind is _TO_INT
    is_long = is_whole and (shapes & _SIZE).max() > _FLOAT_DIGITS
    if is_long and (pc.max(pc.abs(numbers)).as_py() or 0) >= 2**53:
        return True
    spare = _LEADING_ZERO if is_whole else _LEADING_ZERO | _FINAL_ZERO
    if not len(padded := np.flatnonzero(shapes & spare > 0)):
        return False
    # Comparing text is slow, so a small hash table finds the few cells that may share a value.
    values, bits = numbers.to_numpy(zero_copy_only=False).view(np.uint64), len(shapes).bit_length()
    slots = ((values * _SCRAMBLE) >> (64 - bits)).view(np.int64)
    is_padded = np.zeros(2**bits, bool)
    is_padded[slots[padded]] = True
    suspects = np.flatnonzero(is_padded.take(slots))
    # With its shape as the last byte of its hash, a sort puts a value's spellings side by side.
    keys = np.sort(((values[suspects] * _SCRAMBLE) >> 8 << 8) | shapes[suspects])
    changes = keys[1:] ^ keys[:-1]
    return bool(np.any((changes > 0) & (changes < 256) & ((keys[1:] | keys[:-1]) & spare > 0)))


def _examine(column: _TextColumn, gaps: Gaps | None) -> Any:
    """`_Numbers` if every cell is a number or a gap, and otherwise the column as text."""
    cells, stored = column.cells, column.stored
    if gaps is None and column.is_ascii:
        first = cells[0].as_py() or "-"
        if not (first.lower() in DOUBTFUL_MARKS or all(map(is_number, _bare([first])))):
            return cells
    encoded = cells.dictionary_encode()
    seen, codes = list(map(as_seen, encoded.dictionary.to_pylist())), encoded.indices
    is_gap = STANDARD_MARKS.__contains__ if gaps is None else gaps.has
    kept = [cell if cell and not is_gap(cell) else None for cell in seen]
    doubtful = {c for c in kept if c and gaps is None and c.lower() in DOUBTFUL_MARKS}
    others = [cell for cell in kept if cell and cell not in doubtful]
    bare = _bare(others)
    all_numbers = all(map(is_number, bare))
    if doubtful and all_numbers:
        counts = dict(zip(kept, np.bincount(codes.drop_null()).tolist(), strict=True))
        numbers, words = ({cell: counts[cell] for cell in part} for part in (others, doubtful))
        all_numbers = bool(others) and not are_well_filled(numbers, words)
    if not all_numbers:
        return pa.array(kept, TEXT).take(codes)
    # A number that a sheet stores as one needs no mark, and is no evidence about typed text.
    exact = cells[:0] if stored is None else cells if stored is True else cells.filter(stored)
    exact = set(exact.unique().to_pylist())
    found = {
        cell: dict.fromkeys(".,", number) if cell in exact else readings(number)
        for cell, number in zip(others, bare, strict=True)
    }
    marks = {mark for each in found.values() if len(each) == 1 for mark in each}
    return _Numbers(seen, [found.get(cell, {}) for cell in seen], codes, marks)


def _bare(cells: list[str]) -> list[str]:
    """The cells without a sign such as % that they all have."""
    if cells and (unit := re.search("[%$€£¥]", cells[0])) and all(unit[0] in c for c in cells):
        cells = [cell.replace(unit[0], "", 1).strip() for cell in cells]
    return cells


def _settle(
    column: _Numbers,
    name: str,
    index: pd.Index,
    decimal: str | None,
    file_marks: set[str],
    gaps: Gaps | None,
) -> Any:
    """The column's numbers, or its digits as text if they are codes that would merge."""
    marks = {decimal} if decimal else column.marks or file_marks
    plain: list[str | None] = []
    for code, (cell, found) in enumerate(zip(column.cells, column.readings, strict=True)):
        is_settled = len(marks) == 1 and (decimal or len(found) > 1)
        choices = {number for mark, number in found.items() if mark in marks or not is_settled}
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
        number = choices.pop() if found else None  # A cell such as 9.999 has a value only now.
        plain.append(None if number and gaps and float(number) in gaps.values else number)
    present, texts = set(filter(None, plain)), pa.array(plain, TEXT).take(column.codes)
    # Rounding leaves -0.0 beside 0.0. Decimals with all of a float's digits are no codes.
    is_whole = bool(present) and all(number.lstrip("-").isdecimal() for number in present)
    codes = {number for number in present if is_whole or len(number) <= _FLOAT_DIGITS}
    codes = {code if float(code) else code.lstrip("-") for code in codes}
    sizes = set(map(float, codes))
    is_long = is_whole and max(map(abs, sizes)) >= (2**53 if texts.null_count else 2**63)
    if is_long or len(sizes) < len(codes):
        return texts
    return texts.cast(pa.int64() if is_whole else pa.float64())


def _without(column: Any, values: list[float]) -> Any:
    if not pa.types.is_primitive(column.type):
        return column
    is_gap = np.isin(column.to_numpy(zero_copy_only=False), values)
    return pc.if_else(is_gap, None, column) if is_gap.any() else column
