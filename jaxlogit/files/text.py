"""Split delimited or aligned text into a grid of cells."""

import codecs
import contextlib
import itertools
import re
import statistics
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

from jaxlogit.errors import DataError
from jaxlogit.files.layout import TEXT, Grid, empty, pc
from jaxlogit.files.numerals import is_number

_BYTE_ORDER_MARKS = [
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf_32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf_16"),
    (codecs.BOM_UTF8, "utf_8"),
]
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
_SNIFFED_LINES, _SNIFFED_BYTES = 60, 2**18
_BLOCK_BYTES, _BLOCK_BYTES_A_COLUMN = 2**20, 2**13  # what Arrow parses at a time
_QUOTED = r'"(?:[^"]++|"")*+"'
_QUOTED_BY_R = r'"(?:[^"\\]++|\\.)*+"'  # write.table puts a backslash before an inner quote
_UNIT_SEPARATOR = "\x1f"  # stands in where Arrow needs a single byte


def split_text(content: bytes, name: str, separator: str | None, encoding: str | None) -> Grid:
    data = _as_utf8(content, name, encoding)
    if not re.search(rb'[^\s,;|"]', data):
        raise empty(name)
    if declared := re.match(rb'"?sep=(.)"?[,;\t ]*(?=\n)', data, re.IGNORECASE):
        data = data[declared.end() :]  # The line end stays, so that lines keep their numbers.
        separator = declared[1].decode() if separator is None else separator
    separator = _sniff(_first_lines(data)) if separator is None else separator
    separator = _SEPARATOR_NAMES.get(separator, separator)
    if len(separator) != 1 or separator in '"\r\n':
        raise DataError(
            f'The separator must be one character such as ";", "tab" or "space", not {separator!r}.'
        )
    delimiter = separator
    if separator == " ":
        data, delimiter = _without_padding(data)
    elif not separator.isascii():
        data, delimiter = data.replace(separator.encode(), b"\x1f"), _UNIT_SEPARATOR
    cells, lines, lengths = _parse(_with_plain_quotes(data, delimiter, name), delimiter)
    if not separator.isascii():
        cells = pc.replace_substring(cells, delimiter, separator)
    if any(blank in data for blank in {b" ", b"\t", b'"'} - {delimiter.encode()}):
        cells = pc.ascii_trim_whitespace(cells)
    last = data[data.rfind(b"\n", 0, -1) + 1 :]
    # Beside a decimal point, a comma in a cell could only group digits or come before a space.
    has_point = re.search(rb",-?\d+\.\d+[,\n]", last) and not re.search(rb", |\d,\d{3}\b", last)
    return Grid(cells, lines, lengths, separator, bool(has_point), last.startswith(b'"'))


def _as_utf8(content: bytes, name: str, encoding: str | None) -> bytes:
    marked = next((code for mark, code in _BYTE_ORDER_MARKS if content.startswith(mark)), None)
    data = content if encoding is None and content.isascii() else None
    # A table holds too few words to tell code pages apart, so only the commonest one is tried.
    for code in [encoding or marked] if encoding or marked else ["utf_8", "cp1252"]:
        try:
            data = data or content.decode(str(code)).encode()
        except LookupError:
            raise DataError(f'Unknown encoding {encoding!r}. Try "utf-8" or "cp1252".') from None
        except UnicodeError:
            if encoding:
                raise DataError(f"Cannot read {name} as {code}. Give another encoding.") from None
    if data is None or b"\0" in data:
        raise DataError(
            f"Cannot read {name}: it is not a CSV, TSV, Excel, Parquet, Stata, SPSS or SAS table. "
            "If it is text, name its encoding (encoding= or --encoding)."
        )
    if b"\r" in data:
        data = data.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    data = data.removeprefix("\ufeff".encode()).rstrip(b"\x1a")
    return data if data.endswith(b"\n") else data + b"\n"


def _first_lines(data: bytes) -> list[str]:
    """Those with any content, and with each quoted cell cut down to a pair of quotes."""
    text = data[: data.find(b"\n", _SNIFFED_BYTES) + 1 or None].decode()
    if '"' in text:
        text = re.sub(rf'"(?<![^\s,;|\x1f]")(?:{_QUOTED[1:]}|[^"]*\Z)', '""', text)
    lines = (line for line in text.split("\n") if line.strip(" \t,;|\x1f"))
    return list(itertools.islice(lines, _SNIFFED_LINES)) or [""]


def _longest_run(counts: list[int]) -> range:
    """The most lines in a row with one number of separators, which is not zero."""
    runs = (list(run) for n, run in itertools.groupby(range(len(counts)), counts.__getitem__) if n)
    return max((range(run[0], run[-1] + 1) for run in runs), key=len, default=range(0))


def _sniff(lines: list[str]) -> str:
    """The separator that splits the most lines in a row alike. A tab serves a single column."""
    if not re.search(r"[\t;,|]", lines[0]) and all(is_number(line.strip()) for line in lines[1:]):
        return " " if len(lines[0].split()) == len(lines[-1].split()) > 1 else "\t"
    runs = {mark: _longest_run([line.count(mark) for line in lines]) for mark in "\t;,|"}
    best = max(runs, key=lambda mark: len(runs[mark]))
    gaps = [
        len(re.findall(r"[^\s,;|] +(?=[^\s,;|])", line)) if " " in line else 0 for line in lines
    ]
    has_columns = gaps[0] or lines[-1].startswith('"" ') or "  " in lines[-1].strip()
    if 2 * np.count_nonzero(gaps) < len(lines) or not has_columns:
        return best
    run = _longest_run(gaps)
    top = run.start - (run.start > 0 and gaps[run.start - 1] == gaps[run.start] - 1)  # row names
    return " " if run.stop - top > len(runs[best]) and best not in lines[top] else best


def _without_padding(data: bytes) -> tuple[bytes, str]:
    """Text with one character between cells, and that character."""
    if b"'" in data and b'"' not in data:  # between spaces, single quotes hold a cell together too
        data = re.sub(rb"(?<!\S)'([^'\n]*)'(?!\S)", rb'"\1"', data)
    if not any(padding in b"\n" + data for padding in (b"  ", b"\t", b" \n", b"\n ")):
        return data, " "
    lines = data.decode().split("\n")
    if b'"' in data:
        rows = [re.findall(rf"(?:{_QUOTED}|{_QUOTED_BY_R})(?!\S)|\S+", line) for line in lines]
    else:
        rows = [line.split() for line in lines]
        if len({len(row) for row in rows if row}) > 1 and b"  " in data and b"\t" not in data:
            rows = _cut_at_gutters(lines) or rows
    return "\n".join(map(_UNIT_SEPARATOR.join, rows)).encode(), _UNIT_SEPARATOR


def _cut_at_gutters(lines: list[str]) -> list[list[str]] | None:
    """Cells that may be blank or hold spaces, if the lines under any title are aligned."""
    top = next((i for i, line in enumerate(lines) if "  " in line.rstrip()), 0)
    table = list(itertools.takewhile(str.strip, lines[top:])) or [" "]
    letters = np.array(table).view(np.uint32).reshape(len(table), -1) > ord(" ")
    starts = np.flatnonzero(np.diff(letters.any(axis=0), prepend=False))[::2].tolist()
    spans = list(itertools.pairwise([0, *starts[1:], None]))
    rows = {line: [line[a:b].strip() for a, b in spans] for line in table}
    for cell in itertools.chain(*rows.values()):
        if "  " in cell or (" " in cell and all(map(is_number, cell.split()))):
            return None
    return [rows.get(line) or [line] for line in lines] if len(spans) > 1 else None


def _with_plain_quotes(data: bytes, delimiter: str, name: str) -> bytes:
    """Quotes as Arrow expects them. It would let an unclosed one swallow the rows after it."""
    if b'"' not in data:
        return data
    d = rf"\x{ord(delimiter):02x}"
    pad = "" if delimiter == " " else " *"
    cell = rf'(?:"(?:[^"]|"")*"|{pad}(?:[^" \n{d}][^\n{d}]*)?)'
    whole = pa.scalar(data, pa.large_binary())
    if pc.match_substring_regex(whole, rf"^(?:{cell}[\n{d}])*$").as_py():
        return data

    def plain(match: re.Match[str]) -> str:
        if match[1] or match[2]:
            return match[1] or match[2].replace('\\"', '""')
        row = match.string.count("\n", 0, match.start()) + 1
        raise DataError(
            f'Row {row} of {name} has a quote (") that does not close at the end of its cell. '
            "Close it or remove it."
        )

    pattern = rf'(?<![^\n{d}]){pad}(?:(?:({_QUOTED})|({_QUOTED_BY_R})){pad}(?=[\n{d}])|")'
    return re.sub(pattern, plain, data.decode()).encode()


def _parse(data: bytes, delimiter: str) -> tuple[Any, np.ndarray, np.ndarray]:
    """The cells column after column, each row's line, and each row's own length."""
    width = statistics.mode(line.count(delimiter) for line in _first_lines(data)) + 1
    names, text = list(map(str, range(width))), pa.string() if len(data) < 2**31 else TEXT
    odd: dict[int, list[str]] = {}  # titles, notes and mistakes, which Arrow hands back whole
    cell = re.compile(rf"{re.escape(delimiter)}(?:({_QUOTED})|([^{re.escape(delimiter)}]*))")

    def keep(row: Any) -> str:
        cells = cell.findall(delimiter + row.text)
        odd[row.number - 1] = [quoted[1:-1].replace('""', '"') or bare for quoted, bare in cells]
        return "skip"

    def read(block: int, in_threads: bool = False) -> Any:
        return csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(
                use_threads=in_threads, block_size=min(block, 2**30), column_names=names
            ),
            csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=b'"' in data,
                ignore_empty_lines=False,
                invalid_row_handler=None if in_threads else keep,
            ),
            csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, text)),
        )

    def read_quickly() -> Any:
        """Threads cannot number odd rows. Small blocks are faster, but a row must fit in one."""
        block = _BLOCK_BYTES + _BLOCK_BYTES_A_COLUMN * width
        for in_threads in (True, False) if len(data) > 4 * block else (False,):
            with contextlib.suppress(pa.ArrowInvalid):
                return read(block, in_threads)
        return read(len(data))

    table = read_quickly()
    n_rows = len(table) + len(odd)
    lengths, lines = np.full(n_rows, width, np.int32), np.arange(1, n_rows + 1)
    if odd:
        lengths[list(odd)] = [len(row) for row in odd.values()]
        widest = max(width, len(data) // n_rows)  # One endless row must not widen all the others.
        rows = (r[:widest] + ["".join(r[widest:])] * (len(r) > widest) for r in odd.values())
        columns = itertools.zip_longest(*rows, fillvalue="")
        others = pa.table({str(j): pa.array(column, text) for j, column in enumerate(columns)})
        order = np.argsort(np.r_[np.delete(lines - 1, list(odd)), list(odd)], kind="stable")
        table = pa.concat_tables([table, others], promote_options="default").take(order)
    cells = pa.concat_arrays([chunk for column in table.columns for chunk in column.chunks])
    cells = cells.fill_null("") if odd else cells
    if b'"' in data and data.count(b"\n") > n_rows:  # A quoted cell can span lines.
        breaks = pc.count_substring(cells, "\n").to_numpy().reshape(-1, n_rows).sum(axis=0)
        lines += np.cumsum(breaks) - breaks
    return cells, lines, lengths
