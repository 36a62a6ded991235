"""A table with a heading and notes, in every format. Users' text stays text in each."""

import csv
import html
import io
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from jaxlogit.storage import Stored

_LATEX = {
    **{mark: "\\" + mark for mark in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"},
    **{"*": "{*}", "`": r"\textasciigrave{}", '"': "{''}", "−": "$-$"},
}
# Also after a semicolon, where spreadsheets in much of Europe start a new cell.
_FORMULA_START = re.compile(r'(?:^|(?<=;))(?=[\s"]*[-=+@＝＋－＠])')
_SIGNED_NUMBER = re.compile(r"[-+][0-9]+(?:[.,][0-9]+)?")  # such as an ID, which is no formula


@dataclass(frozen=True, eq=False)
class Chart(Stored, tag="chart"):
    """What a forest plot draws: named rows, and one or more series of intervals."""

    texts: tuple[str, ...]
    # By row: the estimate, its two limits, and any words to print in place of those.
    series: dict[str, dict[int, tuple[float, float, float, str]]]
    measure: str  # as a column is named, such as "odds_ratio"
    level: float | None
    subject: str = ""  # what is compared, if the rows do not say


@dataclass(frozen=True, eq=False, repr=False)
class Report(Stored, tag="report"):
    """Prints as a table, in a terminal or a notebook. Each `to_…` method returns a string."""

    table: pd.DataFrame  # the numbers, unrounded
    heading: tuple[str, ...]
    cells: tuple[tuple[str, ...], ...]  # as shown, the header first
    notes: tuple[str, ...] = ()
    n_labels: int = 1  # leading columns of text, which are aligned left
    joint_tests: pd.DataFrame | None = None  # of the terms that have no single odds ratio
    subgroups: pd.DataFrame | None = None  # a summary's ratios at each level of an interacting term
    chart: Chart | None = None

    def __repr__(self) -> str:
        rows = [[printable(cell) for cell in row] for row in self.cells]
        widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]

        def line(row: list[str]) -> str:
            gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
            parts = (
                c + g if j < self.n_labels else g + c
                for j, (c, g) in enumerate(zip(row, gaps, strict=True))
            )
            return "  ".join(parts).rstrip()

        body = [line(rows[0]), "-" * (sum(widths) + 2 * len(widths) - 2), *map(line, rows[1:])]
        sections = (list(map(printable, self.heading)), body, list(map(printable, self.notes)))
        return "\n\n".join("\n".join(lines) for lines in sections if lines)

    def to_html(self) -> str:
        def row(cells: tuple[str, ...], tag: str) -> str:
            sides = ("left" if j < self.n_labels else "right" for j in range(len(cells)))
            parts = (
                f'<{tag} style="text-align:{s}">{_as_html(c)}</{tag}>'
                for c, s in zip(cells, sides, strict=True)
            )
            return f"<tr>{''.join(parts)}</tr>"

        body = "\n".join(row(cells, "td") for cells in self.cells[1:])
        table = (
            f"<table>\n<thead>{row(self.cells[0], 'th')}</thead>\n<tbody>\n{body}\n</tbody></table>"
        )
        return f"<div>{paragraph(self.heading)}\n{table}\n{paragraph(self.notes)}</div>"

    _repr_html_ = to_html

    def to_markdown(self) -> str:
        def text(value: str) -> str:
            return re.sub(r"([\\`*_\[\]<>|&$~#!@]|:(?=//)|(?<=www)\.)", r"\\\1", printable(value))

        rule = [":--" if j < self.n_labels else "--:" for j in range(len(self.cells[0]))]
        header, *body = ([text(cell) for cell in row] for row in self.cells)
        table = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *body))
        heading, notes = ("  \n".join(map(text, lines)) for lines in (self.heading, self.notes))
        return "\n\n".join(part for part in (heading, table, notes) if part) + "\n"

    def to_latex(self) -> str:
        """A `table` that needs no package."""

        def text(value: str) -> str:
            escaped = "".join(_LATEX.get(letter, letter) for letter in printable(value))
            return re.sub(r"([-,])(?=\1)", r"\1{}", escaped)  # pairs would join into one sign

        width = len(self.cells[0])
        header, *body = (" & ".join(map(text, row)) + r" \\" for row in self.cells)
        layout = "l" * self.n_labels + "r" * (width - self.n_labels)
        # A caption is one paragraph, so the heading's other lines go under the table.
        title, notes = self.heading[:1], (*self.heading[1:], *self.notes)
        lines = [r"\begin{table}", *(rf"\caption{{{text(line)}}}" for line in title)]
        lines += [rf"\begin{{tabular}}{{{layout}}}", r"\hline", header, r"\hline", *body, r"\hline"]
        lines += [r"\end{tabular}", *(rf"\par {text(note)}" for note in notes), r"\end{table}"]
        return "\n".join(lines) + "\n"

    def to_csv(self) -> str:
        """The unrounded numbers."""
        return as_csv(self.table.reset_index())


class Reported:
    """A result that exports its own `report()`."""

    # Not an ABC, whose layout would stop an old pickle's object from taking on its class.
    def report(self) -> Report:
        raise NotImplementedError

    def to_markdown(self) -> str:
        return self.report().to_markdown()

    def to_latex(self) -> str:
        return self.report().to_latex()

    def to_html(self) -> str:
        return self.report().to_html()

    def to_csv(self) -> str:
        return self.report().to_csv()


def paragraph(lines: Sequence[str]) -> str:
    """In HTML."""
    return f"<p>{'<br>'.join(map(_as_html, lines))}</p>"


def _as_html(text: str) -> str:
    # A notebook would set anything between dollars as mathematics.
    return html.escape(printable(text)).replace("$", "<span>$</span>")


def stacked(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Tables that each have their estimate first, as one. A CSV file holds no more."""
    alike = {
        key: each.rename(columns={each.columns[0]: "estimate"}) for key, each in tables.items()
    }
    return pd.concat(alike, names=["measure"])


def for_spreadsheet(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    if not isinstance(value, str) or _SIGNED_NUMBER.fullmatch(value):
        return value
    return _FORMULA_START.sub("'", printable(value))


def as_csv(table: pd.DataFrame) -> str:
    def cell(value: Any) -> Any:
        return "" if pd.isna(value) else for_spreadsheet(value)

    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(cell, row) for row in [table.columns, *table.itertuples(index=False)])
    return file.getvalue()


def printable(text: str) -> str:
    """Control characters spelled out, so that a label cannot break a line or drive a terminal."""
    return "".join(c if _is_shown(c) else c.encode("unicode_escape").decode() for c in text)


def _is_shown(character: str) -> bool:
    """Python counts no space but the plain one as printable, not even a non-breaking one."""
    return character.isprintable() or unicodedata.category(character) == "Zs"


def number(value: float, digits: int = 3) -> str:
    """Fixed decimals, but never so few that a value looks like zero.

    >>> [number(x) for x in (1.23456, 0.00001234, 0.0, 1e9, float("inf"))]
    ['1.235', '1.23e-05', '0.000', '1.00e+09', 'inf']
    """
    if math.isnan(value):
        return "NaN"
    if value == 0 or 10.0 ** (1 - digits) <= abs(value) < 1e5:
        return f"{value:.{digits}f}"
    return f"{value:.2g}" if 1e-3 <= abs(value) < 1 else f"{value:.2e}"


def interval(lower: float, upper: float, digits: int = 3) -> str:
    return (
        ""
        if math.isnan(lower) and math.isnan(upper)
        else f"[{number(lower, digits)}, {number(upper, digits)}]"
    )


def decimals(estimate: float, lower: float, upper: float, least: int = 2) -> int:
    """Enough to tell the limits apart. A ratio for one gram would otherwise be 1.00 [1.00, 1.00].

    >>> [decimals(*each) for each in [(2, 1, 4), (1.0104, 1.0102, 1.0106), (1e-9, 1e-12, 1e-6)]]
    [2, 4, 2]
    """
    width = abs(estimate - 1) if math.isnan(lower) and math.isnan(upper) else upper - lower
    if not 0 < width < abs(estimate):  # `number` keeps two significant digits in any case
        return least
    return next((digits for digits in range(least, 12) if width >= 3 * 10.0**-digits), 12)


def figures(estimate: float, lower: float, upper: float, is_ratio: bool) -> list[str]:
    """An estimate and its limits, with the digits that the interval's width calls for.

    >>> figures(-0.003102, -0.005467, -0.000737, is_ratio=False)
    ['-0.0031', '-0.0055', '-0.0007']
    """
    values, width = (estimate, lower, upper), upper - lower
    if is_ratio:
        return [number(value, decimals(*values)) for value in values]
    if not 1e-8 < width < 1e5:
        return [number(value, decimals(*values, 3) if width > 0 else 3) for value in values]
    digits = max(3, 1 - math.floor(math.log10(width)))
    return [f"{value:z.{digits}f}" for value in values]


def with_interval(estimate: float, lower: float, upper: float, is_ratio: bool = True) -> str:
    centre, *limits = figures(estimate, lower, upper, is_ratio)
    if math.isnan(lower) and math.isnan(upper):
        return "not estimable" if math.isnan(estimate) else centre
    return ("" if math.isnan(estimate) else f"{centre} ") + f"[{', '.join(limits)}]"


def count(value: float) -> str:
    """A sum of weights, or a mean over imputations, need not be whole."""
    return f"{value:,.1f}".removesuffix(".0")


def p_equals(p: float) -> str:
    return "no test" if math.isnan(p) else "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def p_value(p: float) -> str:
    return "" if math.isnan(p) else "<0.001" if p < 0.001 else f"{p:.3f}"


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(letter) in "WF" for letter in text)
    return len(text) + wide - sum(map(bool, map(unicodedata.combining, text)))
