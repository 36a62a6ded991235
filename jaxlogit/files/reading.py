"""Open a table file of any supported format, and split it into cells."""

import csv
import datetime
import io
import itertools
import os
import re
import sys
import zipfile
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd

from jaxlogit.errors import DataError
from jaxlogit.files.cells import Grid, make_grid, table_from_grid
from jaxlogit.files.gaps import gaps_from
from jaxlogit.files.typed import read_typed

_SIGNATURES = {
    "Excel": rb"PK\x03\x04",
    "Parquet": rb"PAR1",
    "Stata": rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01",
}
_UNSUPPORTED = {
    rb"\xd0\xcf\x11\xe0": "an old .xls workbook, or one with a password. Save it as plain .xlsx",
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ": "compressed. Unpack it first",
    rb"%PDF": "a PDF document, not a table. Export the data as CSV",
    rb"\$FL[23]": "an SPSS file. Export it as CSV or Stata",
    rb'\s*(\[\s*)?\{\s*"|\s*\[\s*\[': "JSON, not a table. Export the data as CSV",
    rb"(?i)\s*<(\?xml|!doctype|html|table)": "HTML or XML, not a table. Export the data as CSV",
}
_OPTIONS = {
    "text": {"decimal", "separator", "encoding", "missing"},
    "Excel": {"decimal", "sheet", "missing"},
    "Parquet": {"missing"},
    "Stata": {"missing"},
}
# A table holds too few words to tell code pages apart, so only the commonest one competes.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_SEPARATORS = ["\t", ";", ",", "|"]
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
_SNIFFED_LINES = 60


def read_table(
    source: str | os.PathLike[str] | BinaryIO,
    *,
    decimal: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    missing: str | float | Sequence[str | float] | None = None,
) -> pd.DataFrame:
    r"""Read a CSV, TSV, Excel, Parquet or Stata table, as people really save them.

    The index is each row's line in the file, or its row in the sheet. Whatever could be read in
    two ways is a `DataError` that names the option to settle it.

    Args:
        source: A local path, "-" for standard input, or a file opened in binary mode.
        decimal: The decimal mark, "." or ",".
        separator: The character between cells, or "tab" or "space".
        encoding: The text's encoding, such as "cp1250".
        sheet: An Excel sheet's name, or its position counting from 1.
        missing: The marks for a missing value, in place of the usual ones. Numbers match by
            value, and a labelled Stata value by its code or its label.

    >>> read_table(io.BytesIO(b"Trial 7\n\ndose;cured\n0,5;no\n1,5;yes\n"))
       dose cured
    4   0.5    no
    5   1.5   yes
    """
    if decimal not in (None, ".", ","):
        raise DataError(f'The decimal option must be "." or ",", not {decimal!r}.')
    content, name = _read_bytes(source)
    kind = _format_of(content, name)
    options = dict(
        decimal=decimal, separator=separator, encoding=encoding, sheet=sheet, missing=missing
    )
    for option, value in options.items():
        if value is not None and option not in _OPTIONS.get(kind, ()):
            raise DataError(
                f"The {option} option does not apply to {kind} files such as {name}. Leave it out."
            )
    gaps = None if missing is None else gaps_from(missing)
    if kind == "text":
        grid = _split_text(_decode(content, name, encoding), name, separator)
    elif kind == "Excel":
        grid = _read_sheet(content, name, sheet)
    else:
        return read_typed(content, name, kind, gaps)
    return table_from_grid(grid, name, decimal, gaps)


def _read_bytes(source: str | os.PathLike[str] | BinaryIO) -> tuple[bytes, str]:
    """The content, and what messages call it."""
    if source == "-":
        return sys.stdin.buffer.read(), "standard input"
    if not isinstance(source, str | os.PathLike):
        if not hasattr(source, "read") or isinstance(source, io.TextIOBase):
            raise DataError('Give a path, "-" or a file opened in binary mode ("rb").')
        return source.read(), str(getattr(source, "name", "the input"))
    name = os.fspath(source)
    if re.match(r"\w{2,}://", name):
        raise DataError(f"Only local files are read. Download {name} first.")
    try:
        return Path(os.path.expanduser(name)).read_bytes(), name
    except FileNotFoundError:
        raise DataError(f"There is no file {name}. Check its name and folder.") from None
    except OSError as error:
        raise DataError(f"Cannot open {name}: {error.strerror}.") from None


def _format_of(content: bytes, name: str) -> str:
    """Judged by content, since standard input has no extension and exports often a wrong one."""
    for signature, advice in _UNSUPPORTED.items():
        if re.match(signature, content):
            raise DataError(f"Cannot read {name}: it is {advice}.")
    for kind, signature in _SIGNATURES.items():
        # The zero byte tells these formats from text whose first column is called PAR1.
        if re.match(signature, content) and b"\0" in content:
            return kind
    return "text"


def _decode(content: bytes, name: str, encoding: str | None) -> str:
    if encoding is None:
        from charset_normalizer import from_bytes

        # Scoring how much a table reads like prose would reject valid UTF-8 such as "≥65".
        unscored: dict[str, Any] = {"steps": 1, "chunk_size": 1, "threshold": 10.0}
        match = from_bytes(
            content, cp_isolation=_ENCODINGS, preemptive_behaviour=False, **unscored
        ).best()
        text = None if match is None else str(match)
    else:
        try:
            text = content.decode(encoding)
        except LookupError:
            raise DataError(f'Unknown encoding {encoding!r}. Try "utf-8" or "cp1252".') from None
        except UnicodeError:
            raise DataError(f"Cannot read {name} as {encoding}. Give another encoding.") from None
    if text is None or "\0" in text:
        raise DataError(
            f"Cannot read {name}: it is not a CSV, TSV, Excel, Parquet or Stata table. "
            "If it is text, name its encoding (encoding= or --encoding)."
        )
    return re.sub(r"\r\r\n|\r\n?", "\n", text.lstrip("\ufeff").rstrip("\x1a"))


def _split_text(text: str, name: str, separator: str | None) -> Grid:
    if not re.search(r'[^\s,;|"]', text):
        raise DataError(f"There is no table in {name}: it is empty.")
    if declared := re.match(r'"?sep=(.)"?[,;\t ]*(?=\n)', text, re.IGNORECASE):
        text = text[declared.end() :]  # The line end stays, so that lines keep their numbers.
        separator = declared[1] if separator is None else separator
    if separator is None:
        separator = _sniff_separator(text, name)
    separator = _SEPARATOR_NAMES.get(separator, separator)
    if len(separator) != 1 or separator in '"\r\n':
        raise DataError(
            f'The separator must be one character such as ";", "tab" or "space", not {separator!r}.'
        )
    if separator == " ":
        text = re.sub(r"(?m) +$", "", text)
    else:  # Strict parsing would object to spaces after a closing quote.
        text = re.sub(rf'" +(?={re.escape(separator)}|\n|$)', '"', text)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    first_lines = [1]  # A quoted cell can span lines.

    def rows() -> Iterator[list[str]]:
        for row in reader:
            first_lines.append(reader.line_num + 1)
            yield row

    try:
        cells, lengths = make_grid(rows())
    except csv.Error:
        raise DataError(
            f'Row {first_lines[-1]} of {name} has a quote (") that does not close at the end of '
            "its cell. Close it or remove it."
        ) from None
    cells.index = pd.Index(np.array(first_lines[:-1]))
    return Grid(cells, lengths=pd.Series(lengths, cells.index), separator=separator)


def _sniff_separator(text: str, name: str) -> str:
    from clevercsv import Sniffer

    lines = itertools.islice(re.finditer(r"(?m)^.*\w.*", text), _SNIFFED_LINES)
    dialect = Sniffer().sniff("\n".join(line[0] for line in lines), delimiters=_SEPARATORS)
    if dialect is None:
        raise DataError(
            f"Cannot tell what separates the cells of {name}. If it is a table, name the "
            "separator (separator= or --separator)."
        )
    return dialect.delimiter or "\t"  # A single column has no separator.


def _read_sheet(content: bytes, name: str, sheet: str | int | None) -> Grid:
    import openpyxl

    try:
        book: Any = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        for page in book.worksheets:
            page.reset_dimensions()  # Some programs record a wrong size, which would cut rows off.
        chosen = _choose_sheet(book.worksheets, name, sheet)
        if _may_show_percentages(content):
            rows = [tuple(map(_as_shown, row)) for row in chosen.iter_rows()]
        else:
            rows = list(chosen.values)
    except DataError:
        raise
    except Exception as error:  # A damaged workbook fails in zip, XML or openpyxl code alike.
        raise DataError(
            f"Cannot read {name}: it is a damaged workbook or another kind of zip archive. "
            "Unpack it, or save it as .xlsx or CSV."
        ) from error
    cells, _ = make_grid([_as_text(value) for value in row] for row in rows)
    cells.index += 1
    stored = np.zeros(cells.shape, dtype=bool)
    for flags, row in zip(stored, rows, strict=True):
        flags[: len(row)] = [isinstance(value, float | Decimal) for value in row]
    return Grid(cells, stored_numbers=pd.DataFrame(stored, cells.index))


def _choose_sheet(pages: list[Any], name: str, sheet: str | int | None) -> Any:
    if sheet is None:
        filled = [
            page
            for page in pages
            if page.sheet_state == "visible"
            and any(value is not None for row in page.values for value in row)
        ]
        used = [page for page in filled if any(map(_is_more_than_a_note, page.values))] or filled
        if len(used) > 1:
            raise DataError(
                f"Several sheets of {name} hold data: {', '.join(repr(p.title) for p in used)}. "
                "Choose one (sheet= or --sheet)."
            )
        return (used or pages)[0]
    by_position = {str(position): page for position, page in enumerate(pages, 1)}
    by_title = {page.title.strip().casefold(): page for page in pages}
    choices = by_position | by_title if isinstance(sheet, str) else by_position
    if (key := str(sheet).strip().casefold()) not in choices:
        listed = ", ".join(f"{position} {page.title!r}" for position, page in by_position.items())
        raise DataError(f"There is no sheet {sheet!r} in {name}. Its sheets are: {listed}.")
    return choices[key]


def _is_more_than_a_note(row: tuple[object, ...]) -> bool:
    values = [value for value in row if value is not None]
    return len(values) > 1 or any(isinstance(value, int | float) for value in values)


def _may_show_percentages(content: bytes) -> bool:
    """Asked of the whole workbook first, since looking up every cell's format is slow."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        styles = archive.read("xl/styles.xml") if "xl/styles.xml" in archive.namelist() else b""
    return bool(re.search(rb"""%|numFmtId=["'](9|10)["']""", styles))  # 9 and 10 are built in.


def _as_shown(cell: Any) -> object:
    """The cell's value, or the percentage as a `Decimal` where the sheet shows one."""
    if type(cell.value) not in (int, float) or "%" not in cell.number_format:
        return cell.value
    # A quoted or escaped sign is only decoration, and does not scale the number.
    scales = "%" in re.sub(r'"[^"]*"|[\\_*].|\[[^]]*]', "", cell.number_format)
    return Decimal(str(cell.value)).scaleb(2) if scales else cell.value


def _as_text(value: object) -> str:
    """A sheet's cell as a CSV export would hold it, but with every digit."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, Decimal):
        return f"{value:f}%"
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)
