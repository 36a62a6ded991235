"""Read an Excel sheet into a grid of cells, as it is shown but with every digit."""

import io
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from jaxlogit.errors import DataError
from jaxlogit.files.gaps import UNSAVED_FORMULA
from jaxlogit.files.layout import Grid, pc

SheetRows = list[list[Any]]


def read_sheet(content: bytes, name: str, sheet: str | int | None) -> Grid:
    from python_calamine import CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        page = _choose_sheet(book, name, sheet)
        rows: SheetRows = page.to_python(skip_empty_area=False, preserve_errors=True)
        if content.startswith(b"PK"):
            _add_formats_and_formulas(rows, content, page.name)
        _fill_merged(rows, page.merged_cell_ranges)
    except DataError:
        raise
    except Exception as error:  # A damaged workbook fails in zip, XML or calamine's code alike.
        raise DataError(
            f"Cannot read {name}: it is a damaged workbook, one with a password, or another kind "
            "of file. Unpack it if it is a zip archive, or save it as plain .xlsx or CSV."
        ) from error
    values = [value for column in zip(*rows, strict=True) for value in column]
    stored = np.array([type(value) in (float, int, Decimal) for value in values], bool)
    cells = pc.ascii_trim_whitespace(pa.array(list(map(_as_text, values)), pa.large_string()))
    return Grid(cells, np.arange(1, len(rows) + 1), stored=stored.reshape(-1, len(rows) or 1))


def _choose_sheet(book: Any, name: str, sheet: str | int | None) -> Any:
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    sheets = [each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
    if sheet is None:
        shown = [each for each in sheets if each.visible == SheetVisibleEnum.Visible] or sheets
        pages = [book.get_sheet_by_name(each.name, load_merged_cells=True) for each in shown]
        filled = [page for page in pages if page.height]
        used = [page for page in filled if any(map(_is_more_than_a_note, page.iter_rows()))]
        if len(used := used or filled) > 1:
            raise DataError(
                f"Several sheets of {name} hold data: {', '.join(repr(p.name) for p in used)}. "
                "Choose one (sheet= or --sheet)."
            )
        return (used or pages)[0]
    by_position = {str(position): each.name for position, each in enumerate(sheets, 1)}
    by_title = {each.name.strip().casefold(): each.name for each in sheets}
    choices = by_position | by_title if isinstance(sheet, str) else by_position
    if (key := str(sheet).strip().casefold()) not in choices:
        listed = ", ".join(f"{position} {title!r}" for position, title in by_position.items())
        raise DataError(f"There is no sheet {sheet!r} in {name}. Its sheets are: {listed}.")
    return book.get_sheet_by_name(choices[key], load_merged_cells=True)


def _is_more_than_a_note(row: list[Any]) -> bool:
    return len(row) - row.count("") > 1 or any(type(value) in (int, float) for value in row)


def _fill_merged(rows: SheetRows, ranges: Any) -> None:
    """Each cell of a merged range gets its value. A title or a heading is not spread sideways."""
    for (top, left), (bottom, right) in ranges:
        if top < len(rows) and left < len(rows[top]):
            is_data = any(type(value) in (int, float) for value in rows[top])
            for row in rows[top : bottom + 1]:
                for j in range(left, min(right + 1, len(row)) if is_data else left + 1):
                    row[j] = rows[top][left]


def _add_formats_and_formulas(rows: SheetRows, content: bytes, title: str) -> None:
    """What calamine does not report: percentages, and formulas that were never calculated."""
    from xml.etree.ElementTree import fromstring
    from zipfile import ZipFile

    with ZipFile(io.BytesIO(content)) as archive:
        book = archive.read("xl/workbook.xml")
        entry = next(s for s in fromstring(book).iterfind(".//{*}sheet") if s.get("name") == title)
        key = next(value for name, value in entry.items() if name.endswith("}id"))
        links = fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        target = next(link.attrib["Target"] for link in links if link.get("Id") == key)
        xml = archive.read(target[1:] if target.startswith("/") else f"xl/{target}")
        has_styles = "xl/styles.xml" in archive.namelist()
        styles = _percent_styles(fromstring(archive.read("xl/styles.xml"))) if has_styles else []
    if styles:
        for i, j in _cells_like(xml, rf'(?=[^>]*\bs="(?:{"|".join(styles)})")'):
            if i < len(rows) and j < len(rows[i]) and type(rows[i][j]) in (int, float):
                rows[i][j] = Decimal(str(rows[i][j])).scaleb(2)
    if re.search(rb"</(?:\w+:)?f>", xml):
        # Some libraries save a zero with every formula, and ask Excel to calculate on opening.
        value = r"(?!0<)[^<]" if re.search(rb'fullCalcOnLoad="(1|true)"', book) else "[^<]"
        formula = r"[^>]*(?<!/)>\s*<(?:\w+:)?f\b(?:[^>]*/>|[^>]*>[^<]*<[^>]*>)\s*+"
        unsaved = rf'(?![^>]*\bt="(?:str|inlineStr)")(?={formula}(?!<(?:\w+:)?v>{value}))'
        for i, j in _cells_like(xml, unsaved):
            width = max(j + 1, len(rows[0]) if rows else 0)
            rows += [[] for _ in range(i + 1 - len(rows))]
            if len(rows[0]) < width or len(rows[-1]) < width:
                for row in rows:
                    row += [""] * (width - len(row))
            rows[i][j] = UNSAVED_FORMULA


def _percent_styles(styles: Any) -> list[str]:
    formats = {"9": "0%", "10": "0.00%"}  # built in
    formats |= {f.get("numFmtId"): f.get("formatCode") for f in styles.iterfind("{*}numFmts/*")}
    codes = [formats.get(style.get("numFmtId"), "") for style in styles.iterfind("{*}cellXfs/*")]
    # A quoted or escaped sign is only decoration, and does not scale the number.
    bare = [re.sub(r'"[^"]*"|[\\_*].|\[[^]]*]', "", code) for code in codes]
    return [str(i) for i, code in enumerate(bare) if "%" in code]


def _cells_like(xml: bytes, lookahead: str) -> Iterator[tuple[int, int]]:
    """The row and column of each cell whose element goes on as `lookahead` asks."""
    pattern = rf'<(?:\w+:)?c {lookahead}[^>]*?\br="([A-Z]+)(\d+)"'
    for letters, row in re.findall(pattern.encode(), xml):
        yield int(row) - 1, sum(26**k * (c - 64) for k, c in enumerate(letters[::-1])) - 1


def _as_text(value: Any) -> str:
    """A cell as a CSV export would hold it."""
    kind = type(value)
    if kind is float:
        return repr(value).removesuffix(".0")
    if kind is Decimal:
        return f"{value.normalize():f}%"
    if kind is bool:
        return str(value).upper()
    return value if kind is str else str(getattr(value, "value", value))  # an error has a value
