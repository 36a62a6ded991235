"""Estimates with their intervals: a data frame that is a report too."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.errors import DataError
from jaxlogit.fitting.model import Model
from jaxlogit.inference.effects.subgroups import Setting
from jaxlogit.names import listing
from jaxlogit.reports.labels import Labels, Names, require_known
from jaxlogit.reports.report import (
    Chart,
    Report,
    count,
    for_spreadsheet,
    number,
    p_equals,
    p_value,
    paragraph,
    printable,
    with_interval,
)
from jaxlogit.storage import Stored


@dataclass(frozen=True, eq=False)
class Caption(Stored, tag="caption"):
    """What a table's numbers do not say."""

    title: str = "Estimates"
    level: float | None = None
    method: str = ""  # as it is printed
    against: Setting = ()  # what each line is compared with
    tests: pd.DataFrame | None = None  # of interaction, with each column of `by`
    per: dict[str, float] | None = None  # given if the lines are coefficients
    # For a line that is a change of level: the column, that level and the reference.
    changes: dict[str, tuple[str, Any, Any]] = field(default_factory=dict)
    centres: Any = None  # the estimates, for a table that holds only their limits
    measure: str | None = None  # what the estimates are, if their column's name does not say
    keys: tuple[str, ...] = ()  # columns that say which line is which, in place of the index
    texts: dict[str, str] = field(default_factory=dict)  # each line in words, by its name
    notes: tuple[str, ...] = ()

    def __call__(self, table: pd.DataFrame, model: Model | None = None) -> "Estimates":
        estimates = Estimates(table)
        vars(estimates).update(_caption=self, _model=model, _made_with=tuple(table.columns))
        return estimates

    @property
    def percent(self) -> str:
        return "" if self.level is None else f"{100 * self.level:g}% "


class Estimates(pd.DataFrame):
    """A data frame whose `report()` is the table for a paper, and which `plots.forest` draws.

    With no arguments, `to_markdown`, `to_latex`, `to_html` and `to_csv` are that report's. With
    any, they are pandas' own. Whatever pandas derives from it is a plain data frame.
    """

    _caption: Caption = Caption()
    _model: Model | None = None  # to put its terms in words
    _made_with: tuple[Any, ...] = ()  # its columns at first

    def report(self, labels: Mapping[str, str] | None = None) -> Report:
        """`labels` renames columns, terms and levels."""
        rows = Rows(self, labels)
        header = [*rows.headers(), rows.title]
        cells = [
            [*words, figures] for words, figures in zip(rows.words(), rows.cells(), strict=True)
        ]
        if "p" in rows.table:
            header.append("p")
            cells = [[*own, p_value(p)] for own, p in zip(cells, rows.table["p"], strict=True)]
        shown, notes = tuple(map(tuple, [header, *cells])), rows.notes()
        heading, chart = (rows.heading(),), rows.chart()
        check_labels([rows])
        n_labels, tests = len(rows.headers()), self._caption.tests
        return Report(rows.table, heading, shown, notes, n_labels, tests, chart=chart)

    def to_markdown(self, *args: Any, **options: Any) -> Any:  # pyright: ignore
        return self._exported("to_markdown", args, options)

    def to_latex(self, *args: Any, **options: Any) -> Any:  # pyright: ignore
        return self._exported("to_latex", args, options)

    def to_html(self, *args: Any, **options: Any) -> Any:  # pyright: ignore
        return self._exported("to_html", args, options)

    def to_csv(self, *args: Any, **options: Any) -> Any:  # pyright: ignore
        table: Any = pd.DataFrame(self)
        if not (args or options):
            safe = {"index": for_spreadsheet, "columns": for_spreadsheet}
            table = table.rename(**safe).rename_axis(**safe).map(for_spreadsheet)
        return table.to_csv(*args, **options)

    def _exported(self, name: str, args: tuple, options: dict) -> Any:
        is_report = not (args or options) and self._is_as_made()
        return getattr(self.report() if is_report else pd.DataFrame(self), name)(*args, **options)

    def _is_as_made(self) -> bool:
        """A report would leave out any column that a user has added or renamed in place."""
        return tuple(self.columns) == self._made_with

    def _remarks(self) -> list[str]:
        """What would mislead if the data frame were printed without it."""
        if not self._is_as_made() or (self._caption.tests is None and self._caption.per is None):
            return []
        rows = Rows(self, None)
        return [*rows.qualifiers(), *rows.interactions()]

    def __repr__(self) -> str:
        return "\n".join([super().__repr__(), *map(printable, self._remarks())])

    def _repr_html_(self) -> str | None:
        table, remarks = super()._repr_html_(), self._remarks()
        return table and table + (paragraph(remarks) if remarks else "")

    def __reduce_ex__(self, protocol: Any) -> tuple:
        # The model stays behind, since pickle may be unable to find a user's loss.
        return operator.call, (self._caption, pd.DataFrame(self))


class Rows:
    """The lines of a table of estimates, in words. It may be a plain data frame."""

    def __init__(self, table: pd.DataFrame, labels: Mapping[str, str] | None) -> None:
        if not ("lower" in table and "upper" in table):
            raise DataError("This table has no intervals: it needs the columns lower and upper.")
        self.caption = table._caption if isinstance(table, Estimates) else Caption()
        model = table._model if isinstance(table, Estimates) else None
        self.named = Names(labels) if model is None else Labels(model, labels, shared=True)
        if self.caption.keys:
            table = table.set_index(list(self.caption.keys))
        self.table = _with_estimates(table, self.caption.centres)
        self.measure = self.caption.measure or str(self.table.columns[0])
        self.is_ratio = self.measure.endswith("_ratio")
        self.title = f"{self.measure.replace('_', ' ')} [{self.caption.percent}CI]"
        self.keys = list(self.table.index.to_frame().itertuples(index=False, name=None))
        # The data column of each level of the index, if it has one.
        self.names = [
            None if name == "term" or self.caption.texts else name
            for name in self.table.index.names
        ]
        self.table = self.table.rename_axis(_level_names(self.table.index))
        self.are_coefficients = self.caption.per is not None and model is not None

    def headers(self) -> list[str]:
        names = ["term"] if self.are_coefficients else self.table.index.names
        return [self.named.variable(str(name)) for name in names]

    def words(self) -> list[list[str]]:
        """For each line, under the `headers`."""
        if self.are_coefficients and isinstance(self.named, Labels):
            per, is_log = self.caption.per, not self.is_ratio
            return [[self.named.of_ratio(key, per, is_log)] for key in self.table.index]
        return [list(map(self._word, self.names, key)) for key in self.keys]

    def _word(self, name: Any, value: Any) -> str:
        if name in self.caption.keys:  # a probability or a count
            return number(value) if value < 1 else count(value)
        if name is not None:
            return self.named.level(str(name), value)
        if value in self.caption.texts:
            return self.named.given.get(value, self.caption.texts[value])
        if value not in self.caption.changes:
            return self.named.variable(str(value))
        column, *levels = self.caption.changes[value]
        compared = " against ".join(self.named.level(column, level) for level in levels)
        return f"{self.named.variable(column)}: {compared}"

    def points(self) -> list[tuple[float, float, float, str]]:
        figures = self.table[[self.table.columns[0], "lower", "upper"]].to_numpy(float).tolist()
        remarks = [""] * len(figures)
        if "joint_p" in self.table:
            tests = self.table["joint_p"]
            remarks = ["" if np.isnan(p) else f"joint test: {p_equals(p)}" for p in tests]
        for j in np.flatnonzero(self._is_reference()):
            remarks[j] = "reference"
        return [(a, b, c, remark) for (a, b, c), remark in zip(figures, remarks, strict=True)]

    def _is_reference(self) -> list[bool]:
        against = dict(self.caption.against)
        lines = (dict(zip(self.names, key, strict=True)) for key in self.keys)
        return [
            bool(against) and all(line.get(k) == v for k, v in against.items()) for line in lines
        ]

    def cells(self) -> list[str]:
        return [
            remark or with_interval(a, b, c, self.is_ratio) for a, b, c, remark in self.points()
        ]

    def heading(self) -> str:
        caption = self.caption
        against = f" against {self.named.setting(caption.against)}" if caption.against else ""
        kind = f"{caption.percent}{caption.method} intervals".replace("  ", " ").lstrip()
        return f"{caption.title}{against}, with {kind}"

    def notes(self) -> tuple[str, ...]:
        notes = [*self.interactions(), *self.caption.notes]
        if self.caption.changes:
            notes.append("A level is compared with its reference. Any other effect is per unit.")
        return tuple(notes)

    def qualifiers(self) -> list[str]:
        if not (self.are_coefficients and isinstance(self.named, Labels)):
            return []
        names = dict.fromkeys(key[-1] for key in self.keys)
        found: dict[str, list[str]] = {}
        for name in names:
            if text := self.named.qualifier(name, not self.is_ratio):
                found.setdefault(text, []).append(name)
        return [f"{listing(names, str)}: {text}" for text, names in list(found.items())[:20]]

    def _tests(self) -> list[tuple[str, Any]]:
        tests = () if self.caption.tests is None else self.caption.tests.iterrows()
        return [(f"Interaction with {self.named.variable(str(by))}", test) for by, test in tests]

    def interactions(self) -> list[str]:
        return [
            f"{title}: Wald chi-squared {test['statistic']:.2f} on {test['df']:g} df, "
            + p_equals(test["p"])
            if test["p"] >= 0
            else f"{title}: {_test_in_brief(test)}"
            for title, test in self._tests()
        ]

    def chart(self) -> Chart:
        headers, words, points = self.headers(), self.words(), self.points()
        against, subject = dict(self.caption.against), ""
        kept = list(range(len(headers)))
        if against:
            subject = f"against {self.named.setting(self.caption.against)}"
            compared = [j for j in kept if self.names[j] in against]
            if (
                len(compared) < len(kept)
                and len({tuple(w[j] for j in compared) for w in words}) == 1
            ):
                # One comparison in several subgroups: the axis says which.
                value = ", ".join(f"{headers[j]} = {words[0][j]}" for j in compared)
                reference = ", ".join(self.named.level(k, v) for k, v in against.items())
                subject = f"for {value} against {reference}"
                kept = [j for j in kept if j not in compared]

        def text(line: Sequence[str]) -> str:
            is_bare = [self.are_coefficients or self.names[j] is None for j in range(len(line))]
            return ", ".join(line[j] if is_bare[j] else f"{headers[j]} = {line[j]}" for j in kept)

        texts = list(map(text, words))
        if against and self.names == list(against) and not any(self._is_reference()):
            texts.insert(0, self.named.setting(self.caption.against))
            points.insert(0, (float(self.is_ratio), np.nan, np.nan, "reference"))
        for title, test in self._tests():
            texts.append(title)
            points.append((np.nan, np.nan, np.nan, _test_in_brief(test)))
        series = {self.caption.method: dict(enumerate(points))}
        return Chart(tuple(texts), series, self.measure, self.caption.level, subject)


def check_labels(tables: Sequence[Rows]) -> None:
    """Refuses a name that none of their models has. Without a model, any name may be right."""
    if tables and all(isinstance(rows.named, Labels) for rows in tables):
        known = {name: None for rows in tables for name in rows.named.known}
        require_known(tables[0].named.given, known, "labels")


def _level_names(index: pd.Index) -> list[Any]:
    """CSV and JSON need a name for each level, and pandas' own would be such as level_1."""
    names = list(index.names)
    for j in (j for j, name in enumerate(names) if name is None):
        name = "term" if index.get_level_values(j).inferred_type == "string" else "row"
        while name in names:
            name += "_"
        names[j] = name
    return names


def _test_in_brief(test: Any) -> str:
    return p_equals(test["p"]) if test["df"] else "none in the model"


def _with_estimates(table: pd.DataFrame, centres: Any) -> pd.DataFrame:
    """A line for each estimate, which comes first. `fit_many` gives a column for each."""
    table = pd.DataFrame(table)
    if table.columns.nlevels > 1:
        parts = {name: table[name] for name in table.columns.unique(0)}
        if centres is not None:
            parts = {"coef": centres.reindex_like(parts["lower"]), **parts}
        levels = list(range(table.columns.nlevels - 1))
        return pd.DataFrame({k: v.stack(levels, future_stack=True) for k, v in parts.items()})
    table = table.select_dtypes("number")
    if not ("lower" in table and "upper" in table):
        raise DataError("This table's lower and upper limits are not numbers.")
    if table.columns[0] in ("lower", "upper"):
        name = "estimate" if centres is None else centres.name
        table = table.assign(**{name: np.nan if centres is None else centres}).loc[
            :, [name, *table]
        ]
    return table
