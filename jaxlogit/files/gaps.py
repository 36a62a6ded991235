"""The marks for a missing value: the usual ones, and those that a user names."""

import json
import numbers
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxlogit.errors import DataError

STANDARD_MARKS = {"", ".", "..", "?", "\\N", "NA", "na", "#NA", "<NA>"}
STANDARD_MARKS |= {"NaN", "nan", "NULL", "null"}
STANDARD_MARKS |= {
    f.format(n, a) for f in ("{}/{}", "{}.{}.", "#{}/{}") for n in "Nn" for a in "Aa"
}
# Among levels these are answers, such as a negative test. Among measurements they are gaps.
DOUBTFUL_MARKS = {"-", "--", "–", "—", "none", "null", "missing", "unknown"}
# Read like a spreadsheet's own error values, so that it stops only a model that uses the column.
UNSAVED_FORMULA = "#NO VALUE saved with this formula: open the workbook in Excel and save it"

# Numbers with one reading in every locale. 1,000 has two, and 00 or a long run of digits is a code.
_UNAMBIGUOUS = r"[+−-]?(0([.,][0-9]*)?|[1-9][0-9]{0,14}([.,]([0-9]{0,2}|[0-9]{4,}))?)"


class Gaps(NamedTuple):
    """The marks as written, and the values of those that are numbers."""

    texts: list[str]
    values: list[float]

    def has(self, cell: str) -> bool:
        """Whether the cell is one of the marks, or another way to write its number."""
        is_plain = self.values and re.fullmatch(_UNAMBIGUOUS, cell)
        return cell in self.texts or bool(is_plain and _value(cell) in self.values)


def gaps_from(missing: object) -> Gaps:
    """The `missing` option, which is one mark or several, each text or a number."""
    several = isinstance(missing, Iterable) and not isinstance(missing, str | bytes)
    marks: Any = missing if several else [missing]
    gaps = Gaps([], [])
    for mark in marks:
        if isinstance(mark, str):
            gaps.texts.append(mark.strip())
            if re.fullmatch(_UNAMBIGUOUS, mark.strip()):
                gaps.values.append(_value(mark))
        elif isinstance(mark, numbers.Real) and not isinstance(mark, bool):
            gaps.texts.append(str(mark))
            gaps.values.append(float(mark))
        else:
            raise DataError(
                f'The missing option takes text or numbers, such as ["NA", -99], not {mark!r}.'
            )
    return gaps


def note_marks(table: pd.DataFrame, marks: dict[str, list[str]]) -> None:
    """Only for the wording of a warning, since pandas often drops `attrs`."""
    if marks := {name: [*filter(str.strip, own)] for name, own in marks.items() if any(own)}:
        table.attrs["missing marks"] = json.dumps(marks)  # as text, which pandas copies for free


def noted_marks(table: pd.DataFrame, name: str) -> list[str]:
    """How the file wrote a column's gaps, other than by an empty cell."""
    return json.loads(table.attrs.get("missing marks", "{}")).get(name, [])


def _value(cell: str) -> float:
    return float(cell.replace(",", ".").replace("−", "-"))


def marked(column: Any, gaps: Gaps) -> Any:
    """Which cells of a column that has a type are one of the marks."""
    holds = pd.api.types.infer_dtype(column)
    if holds in ("integer", "floating"):
        # Stata's usual float is single precision, where 99.9 is another number.
        precision = np.float32 if str(column.dtype).lower() == "float32" else np.float64
        return column.isin(np.array(gaps.values, precision))
    if holds in ("string", "categorical", "decimal", "date", "datetime", "datetime64"):
        cells = column.astype("string").str.strip()
        return cells.isin([cell for cell in cells.dropna().unique() if gaps.has(cell)])
    return pd.Series(False, column.index)
