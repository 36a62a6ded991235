"""Open a table file of any supported format."""

import io
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import pandas as pd

from jaxlogit.errors import DataError
from jaxlogit.files.cells import table_from_grid
from jaxlogit.files.gaps import gaps_from
from jaxlogit.files.layout import Grid, find_table
from jaxlogit.files.sheets import read_sheet
from jaxlogit.files.text import split_text
from jaxlogit.files.typed import read_typed
from jaxlogit.names import unknown_column

Source = str | os.PathLike[str] | BinaryIO

_SIGNATURES = {
    "Excel": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
    "Parquet": rb"PAR1",
    "Stata": rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01",
    "SPSS": rb"\$FL[23]",
    "SAS": rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}LIB",
}
_UNSUPPORTED = {
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ": "compressed. Unpack it first",
    rb"%PDF": "a PDF document, not a table. Export the data as CSV",
    rb'\s*(\[\s*)?\{\s*"|\s*\[\s*\[': "JSON, not a table. Export the data as CSV",
    rb"(?i)\s*<(\?xml|!doctype|html|table)": "HTML or XML, not a table. Export the data as CSV",
}
_OPTIONS = {
    "text": {"decimal", "separator", "encoding", "missing", "text"},
    "Excel": {"decimal", "sheet", "missing", "text"},
    "SPSS": {"encoding", "missing"},
    "SAS": {"encoding", "missing"},
}


def read_table(
    source: Source,
    *,
    decimal: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    missing: str | float | Sequence[str | float] | None = None,
    text: str | Sequence[str] | None = None,
) -> pd.DataFrame:
    r"""Read a CSV, TSV, Excel, Parquet, Stata, SPSS or SAS table, as people really save them.

    The index is each row's line in the file, or its row in the sheet. Whatever could be read in
    two ways is a `DataError` that names the option to settle it.

    Args:
        source: A local path, "-" for standard input, or a file opened in binary mode.
        decimal: The decimal mark, "." or ",".
        separator: The character between cells, or "tab" or "space".
        encoding: The text's encoding, such as "cp1250".
        sheet: An Excel sheet's name, or its position counting from 1.
        missing: The marks for a missing value, in place of the usual ones. Numbers match by
            value, and a labelled value by its code or its label.
        text: The columns to keep as text, such as codes that look like numbers.

    >>> read_table(io.BytesIO(b"Trial 7\n\ndose;cured\n0,5;no\n1,5;yes\n"))
       dose cured
    4   0.5    no
    5   1.5   yes
    """
    names = [text] if isinstance(text, str) else list(text or ())
    options = {"decimal": decimal, "separator": separator, "encoding": encoding, "sheet": sheet}
    is_text = names.__contains__ if names else None
    table = File.open(source).table(missing=missing, text=is_text, **options)
    if unknown := [name for name in names if name not in table.columns]:
        raise unknown_column(unknown[0], list(table.columns), "the text option")
    return table


class File(NamedTuple):
    content: bytes
    name: str  # as messages call it
    kind: str

    @classmethod
    def open(cls, source: Source) -> "File":
        content, name = _read_bytes(source)
        return cls(content, name, _format_of(content, name))

    def takes(self, option: str) -> bool:
        return option in _OPTIONS.get(self.kind, {"missing"})

    def table(
        self, is_used: Callable[[str], bool] = lambda _: True, **options: Any
    ) -> pd.DataFrame:
        """`read_table`, but a column that is not used stays text if its numbers are ambiguous."""
        content, name, kind = self
        for option, value in options.items():
            if value is not None and not self.takes(option):
                raise DataError(
                    f"The {option} option does not apply to {kind} files such as {name}. "
                    "Leave it out."
                )
        decimal, encoding, missing = map(options.get, ("decimal", "encoding", "missing"))
        if decimal not in (None, ".", ","):
            raise DataError(f'The decimal option must be "." or ",", not {decimal!r}.')
        gaps = None if missing is None else gaps_from(missing)
        if (grid := self._grid(options)) is None:
            return read_typed(content, name, kind, gaps, encoding)
        is_text = options.get("text") or (lambda _: False)  # says so of a column's name
        return table_from_grid(grid, name, decimal, gaps, is_text, is_used)

    def as_written(self, wanted: Sequence[str], **options: Any) -> dict[str, Any] | None:
        """The text of these columns' cells, such as 007 or NA. None if the format has types."""
        if (grid := self._grid(options)) is None:
            return None
        names, rows = find_table(grid, self.name)
        return {
            name: grid.column(j, rows).to_pylist() for j, name in names.items() if name in wanted
        }

    def _grid(self, options: Mapping[str, Any]) -> Grid | None:
        content, name, kind = self
        if kind == "text":
            return split_text(content, name, options.get("separator"), options.get("encoding"))
        return read_sheet(content, name, options.get("sheet")) if kind == "Excel" else None


def _read_bytes(source: Source) -> tuple[bytes, str]:
    if source == "-":
        if sys.stdin is None:
            raise DataError("Cannot read standard input: it is closed.")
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
        if re.match(signature, content, re.DOTALL) and b"\0" in content:
            return kind
    return "text"
