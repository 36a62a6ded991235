"""A model's effects as a paper lists them, for the tables and the forest plot alike.

They are not its coefficients. A category has a line for its reference, a curve has only a test,
and a term in an interaction has a line at each level of the other.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxlogit.data.formulas.factors import CategoryFactor
from jaxlogit.data.further import main_design
from jaxlogit.errors import DataError
from jaxlogit.inference.effects.counterfactuals import FittedRows
from jaxlogit.inference.effects.estimands import Linear
from jaxlogit.inference.effects.odds_by_value import usual_values
from jaxlogit.inference.effects.scales import checked_units
from jaxlogit.inference.effects.source import Source
from jaxlogit.inference.effects.subgroups import (
    MOST_LINES,
    Setting,
    levels_of,
    subgroups,
)
from jaxlogit.inference.effects.tables import on_outcomes
from jaxlogit.inference.own_intervals import OwnIntervals
from jaxlogit.inference.wald_tests import joint_tests_of
from jaxlogit.names import position
from jaxlogit.reports.labels import Labels, Names, has_reference
from jaxlogit.reports.report import Chart, p_equals


class Line(NamedTuple):
    # An effect is a ratio, if the model has any. A parameter, such as a deviation, never is.
    kind: Literal["effect", "reference", "parameter", "joint test", "interaction"]
    term: str
    name: str  # from the model's own names
    text: str  # in words
    outcome: Any = None  # the class or the threshold, where each has its own effects
    level: str = ""
    at: Setting = ()
    estimate: float = math.nan
    lower: float = math.nan
    upper: float = math.nan
    p: float = math.nan
    df: float = math.nan  # of a test

    @property
    def key(self) -> tuple[str, str]:
        """A product's coefficient and its test may have one name."""
        return self.name, self.kind

    @property
    def column(self) -> str:
        """Its name, without the outcome's."""
        return self.name if self.outcome is None else self.name.removeprefix(f"{self.outcome}:")

    @property
    def is_test(self) -> bool:
        return self.kind in ("joint test", "interaction")

    @property
    def remark(self) -> str:
        """What is printed in place of its figures, if anything."""
        if self.is_test:
            return f"{self.kind}: {p_equals(self.p)}" if self.df > 0 else "no single ratio"
        return "reference" if self.kind == "reference" else ""


def model_lines(
    source: Source,
    named: Labels,
    chosen: Sequence[int],
    method: str | None,
    level: float,
    per: Mapping[str, float] | None,
    p: np.ndarray | None = None,
) -> list[Line]:
    """For the `chosen` ones of the reported coefficients, whose p-values may be given."""
    fitted, model = source.fitted, source.fitted.model
    keys, figures = list(model.index), _figures(source, chosen, method, level, per)
    is_effect, names = model.is_effect, model.labels
    columns = model.by_reported(np.arange(model.width))
    tested = "wald" if method is not None and isinstance(source, OwnIntervals) else None

    def outcome_of(j: int) -> Any:
        if isinstance(keys[j], tuple):
            return keys[j][0]
        threshold = keys[j].removesuffix(f":{model.design.names[columns[j]]}")
        return threshold if threshold != keys[j] else None

    def coefficient(j: int) -> Line:
        kind, text = "effect" if is_effect[j] else "parameter", named.of_ratio(keys[j], per)
        line = Line(kind, named.term_of(keys[j]), names[j], text, outcome_of(j))
        estimate, lower, upper = figures[j].tolist()
        line = line._replace(estimate=estimate, lower=lower, upper=upper)
        return line if p is None else line._replace(p=float(p[j]))

    groups: dict[tuple[Any, str], list[int]] = {}
    for j in chosen:
        groups.setdefault((outcome_of(j), named.term_of(keys[j])), []).append(j)
    lines: list[Line] = []
    by_subgroup: dict[str, list[Line]] = {}
    for (outcome, term), own in groups.items():
        if term not in by_subgroup:
            by_subgroup[term] = subgroup_lines(source, named, term, method, level, per)
        if term in named.bases:
            lines += joint_lines(source, named, [term], tested)
        elif apart := by_subgroup[term]:
            lines += [
                each for each in apart if None in (outcome, each.outcome) or outcome == each.outcome
            ]
        else:
            places = [columns[j] for j in own]
            lines += _by_level(named, list(map(coefficient, own)), places, per, model.family.ratio)
        if fitted.estimate.root is not None:
            lines += joint_lines(source, named, interaction_terms(named, [term]), tested)
    if model.index.nlevels > 1:  # Each test is of all the classes, so it follows them all.
        lines.sort(key=lambda line: line.is_test)
    # A test that several terms call for is shown once, after the last of them.
    return list({line.key: line for line in reversed(lines)}.values())[::-1]


def _figures(
    source: Source, chosen: Sequence[int], method: str | None, level: float, per: Any
) -> np.ndarray:
    """Every reported coefficient, as a ratio if it has one, with the limits of those chosen."""
    model = source.fitted.model
    figures = np.full((len(model.index), 3), np.nan)
    figures[:, 0] = source.centre(method).coef
    asked = np.isin(np.arange(len(figures)), chosen)
    if asked.any() and _has_intervals(source, method):
        figures[asked, 1:] = source.limits(method, level, asked)
    units = np.ones(model.width)
    for name, size in checked_units(per).items():
        units[position(name, model.design.names)] = size
    effects = model.is_effect
    figures[effects] = _scaled(figures, model.by_reported(units), model.family.ratio)[effects]
    return figures


def _has_intervals(source: Source, method: str | None) -> bool:
    """A penalised fit has none of its own, and says so if a method is asked for."""
    is_own = isinstance(source, OwnIntervals)
    return not is_own or method is not None or source.fitted.estimate.root is not None


def _scaled(logs: np.ndarray, units: Any, ratio: str | None) -> np.ndarray:
    """From rows of an estimate and its limits, for one unit."""
    units = np.reshape(units, (-1, 1))
    scaled = np.where(units < 0, logs[:, [0, 2, 1]], logs[:, :3]) * units
    with np.errstate(over="ignore"):
        return np.exp(scaled) if ratio else scaled


def _by_level(
    named: Labels, lines: list[Line], columns: list[int], per: Any, ratio: str | None
) -> list[Line]:
    """One term's lines, after one for its reference level if it has that."""
    first, term = lines[0], lines[0].term
    places, factor = named.design.terms.get(term, ()), named.factors.get(term)
    levels: list[Any] = []
    if factor is not None and has_reference(factor):
        levels = list(levels_of(factor))
    elif term in named.flags and term not in (per or {}):
        levels = list(named.flags[term])
    if first.kind != "effect" or len(levels) != len(places) + 1:
        return lines
    if named.qualifier(named.design.names[places[0]]):
        return lines  # Each must go on saying where it holds.

    def at_level(line: Line, level: Any) -> Line:
        text = f"{named.terms[term]}: {named.level(term, level)}"
        if (
            line.kind == "effect" and term not in named.flags
        ):  # the coefficient may have a label of its own
            text = named.given.get(line.column, text)
        return line._replace(text=_under(line.outcome, text, ": "), level=str(level))

    name = _under(first.outcome, f"{term}[{levels[0]}]", ":")
    reference = Line("reference", term, name, "", first.outcome, estimate=float(bool(ratio)))
    compared = [levels[1 + places.index(j)] for j in columns]
    return list(map(at_level, [reference, *lines], [levels[0], *compared]))


def _under(outcome: Any, text: str, separator: str) -> str:
    return text if outcome is None else f"{outcome}{separator}{text}"


def subgroup_lines(
    source: Source, named: Labels, term: str, method: str | None, level: float, per: Any
) -> list[Line]:
    """A term's effects at each level of those that it interacts with, if they can be given."""
    model = source.fitted.model
    design: Any = main_design(model.design)
    factor = named.factors.get(term)
    if factor is None or not named.crossings(term) or term in named.bases:
        return []
    is_category = isinstance(factor, CategoryFactor)
    if term in named.entangled or not (is_category or len(design.terms[term]) == 1):
        return []
    try:
        if (found := subgroups(design, term, lambda name: _values_of(source, name))) is None:
            return []
        differences = np.pad(found.differences, [(0, 0), (0, model.width - len(design.names))])
        logs = _contrasts(source, term, differences, method, level)
    except DataError:  # Saved and streamed fits may lack the rows. Their coefficients still serve.
        return []

    column = design.names[design.terms[term][0]]
    unit = 1 if is_category else (per or {}).get(column, 1)
    outcomes = on_outcomes(model, differences)[1]
    cases = itertools.product([None] if outcomes is None else outcomes, *found[:2])
    figures = np.column_stack([_scaled(logs, unit, model.family.ratio), logs[:, 3]]).tolist()
    lines = []
    for (outcome, at, value), own in zip(cases, figures, strict=True):
        name, text, shown = column, named.of(column, per), ""
        if is_category:
            pair = (named.level(term, each) for each in (value, factor.reference))
            name, shown = f"{term}[T.{value}]", str(value)
            text = f"{named.terms[term]}: {' against '.join(pair)}"
        elif term in named.flags and column not in (per or {}):
            shown = named.flags[term][1]
        name = _under(outcome, f"{name} at {Names().setting(at)}", ":")
        text = _under(outcome, f"{text}, at {named.setting(at)}", ": ")
        lines.append(Line("effect", term, name, text, outcome, shown, at, *own))
    return lines


def _values_of(source: Source, column: str) -> tuple[Any, ...]:
    """They are kept with the fit, so that a saved model has them too."""

    def find() -> tuple[Any, ...]:
        return tuple(usual_values(FittedRows(source.with_rows, "A subgroup"), column))

    return source.fitted.cached(f"values of {column}", find)


def _contrasts(
    source: Source, term: str, differences: np.ndarray, method: str | None, level: float
) -> np.ndarray:
    """The estimate, limits and p-value of each, for each outcome."""
    fitted = source.fitted

    def find() -> np.ndarray:
        rows = on_outcomes(fitted.model, differences)[0]
        known = np.resize(fitted.estimate.is_estimable(differences), len(rows))
        logs = np.full((len(rows), 4), np.nan)
        logs[known, 0] = rows[known] @ fitted.estimate.coef
        if known.any() and _has_intervals(source, method):
            table = source.infer(Linear(rows[known]), method, level)
            logs[known] = table.reindex(columns=["estimate", "lower", "upper", "p"])
        return logs

    if not isinstance(source, OwnIntervals):
        return find()
    # A saved model could not find a profile again, or all degrees of freedom.
    return fitted.cached(f"subgroups of {term}, {method or 'default'} {float(level)!r}", find)


def interaction_terms(named: Labels, terms: Sequence[str]) -> list[str]:
    """The interactions that are or hold these terms, and that no other interaction contains."""
    design, found = main_design(named.design), {}
    for member in itertools.chain(*map(named.members, terms)):
        for product in named.crossings(member):
            if len(named.crossings(product)) == 1 and len(design.terms[product]) <= MOST_LINES:
                found |= {named.term_of(design.names[j]): None for j in design.terms[product][:1]}
    return list(found)


def joint_lines(
    source: Source, named: Labels, terms: list[str], method: str | None
) -> Iterator[Line]:
    if not terms:
        return
    tests = joint_tests_of(source.fitted, terms, method, named.joined).reindex(terms)
    for term, df, p in zip(terms, tests["df"], tests["p"], strict=True):
        # In race + race:smoke the product holds smoke's own effect, so its test is of more.
        columns = [j for each in named.members(term) for j in named.design.terms[each]]
        compared = (named.columns[named.design.names[j]].factors for j in columns)
        is_product = all(len({f.expression.columns for f in each}) > 1 for each in compared)
        kind = "interaction" if is_product else "joint test"
        yield Line(kind, term, term, named.of_test(term), p=float(p), df=float(df))


def merged(series: Mapping[str, list[Line]]) -> list[dict[str, Line]]:
    """Rows that each hold the lines with the same words, with those of a term kept together."""
    rows: dict[tuple, dict[str, Line]] = {}
    order: list[tuple] = []
    for name, lines in series.items():
        previous = None
        for line in lines:
            key = (line.text, line.is_test)
            while name in rows.get(key, ()):  # two of one model's lines may have one label
                key = (*key, line.name)
            if key not in rows:
                order.insert(_place(order, rows, line, previous) if rows else 0, key)
            rows.setdefault(key, {})[name], previous = line, key
    return [rows[key] for key in order]


def _place(order: list[tuple], rows: dict, line: Line, previous: tuple | None) -> int:
    """For a new row: after the last of its term, or else at the end."""
    if previous == order[-1]:
        return len(order)
    firsts = (next(iter(rows[key].values())) for key in order)
    kin = line.term, line.outcome
    alike = [i for i, first in enumerate(firsts) if (first.term, first.outcome) == kin]
    return alike[-1] + 1 if alike else len(order)


def as_chart(series: Mapping[str, list[Line]], measure: str, level: float) -> Chart:
    effects = {k: [line for line in v if line.kind != "parameter"] for k, v in series.items()}
    rows = merged(effects)
    points = {
        name: {
            j: (line.estimate, line.lower, line.upper, line.remark)
            for j, row in enumerate(rows)
            if (line := row.get(name)) is not None
        }
        for name in series
    }
    return Chart(tuple(next(iter(row.values())).text for row in rows), points, measure, level)
