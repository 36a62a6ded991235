"""Crude and adjusted odds ratios side by side, as a paper prints them."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxlogit.data.further import main_design
from jaxlogit.errors import DataError
from jaxlogit.inference.bias import REDUCED
from jaxlogit.inference.crude import crude_fit, crude_terms
from jaxlogit.inference.effects.subgroups import levels_of
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.own_intervals import OwnIntervals, coefficient_p_values
from jaxlogit.inference.pooling import PooledIntervals, pooled
from jaxlogit.names import nearest
from jaxlogit.reports.counts import Counts
from jaxlogit.reports.curves import describe_knots, nonlinear_p_values, with_nonlinearity
from jaxlogit.reports.labels import Labels, Names
from jaxlogit.reports.lines import Line, as_chart, joint_lines, model_lines
from jaxlogit.reports.report import Report, count, p_value, with_interval
from jaxlogit.reports.summary import (
    describe_errors,
    describe_outcome,
    describe_rows,
    method_name,
)

_MODELS = ("crude", "adjusted")
_INITIALS = {"odds_ratio": "OR", "risk_ratio": "RR", "mean_ratio": "ratio"}


class _Row(NamedTuple):
    crude: Line | None
    adjusted: Line
    events: float
    total: float
    weighted_percent: float


def odds_table(
    copies: Sequence[Fitted],
    per: Mapping[str, float],
    labels: Any,
    terms: Any,
    method: str | None,
    level: float,
) -> Report:
    """`copies` holds the whole model's fit, or one for each imputation."""
    source = _source(copies)
    fitted, model = source.fitted, source.fitted.model
    design: Any = main_design(model.design)
    if not design.terms or not (design.intercept or model.family.given == "conditional"):
        raise DataError("The table needs an intercept and a predictor, as in 'y ~ age + sex'.")
    named, counts = Labels(model, labels), list(map(Counts, copies))
    _require_quantities(per, named)
    chosen = [j for j in named.chosen(list(model.index), terms) if model.is_effect[j]]
    if not chosen:
        raise DataError("Only the formula's terms have ratios. Name one of those in terms.")
    in_every_copy = set.intersection(*({*each.flags().items()} for each in counts))
    flags = {term: levels for term, levels in in_every_copy if term not in per}
    lines_of = functools.partial(_lines, labels, flags, method, level, per)

    adjusted = lines_of(source, chosen)
    crude = _crude_lines(copies, named, [line.term for line in adjusted], lines_of)
    rows = [
        _Row(crude.get(line.key), line, *np.mean([each.of(line) for each in counts], axis=0))
        for line in adjusted
    ]
    table, ratio = _numbers(fitted, rows, named, per), str(model.family.ratio)
    title = f"{ratio.replace('_', ' ').capitalize()}s for {named.outcome}"
    # A subgroup's line says what it is compared with, so the plot needs no row for that.
    drawn = [row for row in rows if not (row.adjusted.at and row.adjusted.kind == "reference")]
    series = {
        "Crude": [row.crude for row in drawn if row.crude is not None],
        "Adjusted": [row.adjusted for row in drawn],
    }
    tests = with_nonlinearity(fitted, _tests(rows), method)
    notes = list(_notes(source, table, adjusted, named, method))
    if "nonlinear_p" in tests:
        kind = "the penalised likelihood-ratio" if fitted.model.is_firth else "Wald's"
        notes.append(f"Non-linearity: {kind} test that the adjusted curve is a straight line.")
    notes += describe_knots(fitted, named, list(tests.index))
    return Report(
        table,
        (title, describe_outcome(fitted), describe_rows(fitted)),
        tuple(_cells(fitted, table, rows, nonlinear_p_values(tests), named, per, level)),
        tuple(notes),
        n_labels=table.index.nlevels,
        joint_tests=tests,
        chart=as_chart(series, ratio, level),
    )


def _source(copies: Sequence[Fitted]) -> OwnIntervals:
    if len(copies) == 1:
        return OwnIntervals(copies[0])
    return PooledIntervals(pooled(list(copies)), tuple(copies))


def _require_quantities(per: Mapping[str, float], named: Labels) -> None:
    design = main_design(named.design)
    quantities = [
        name
        for name in design.names
        if name in design.terms and not (design.parts[name] & named.entangled)
    ]
    for name in (name for name in per if name not in quantities or named.is_basis(name)):
        raise DataError(
            f"Units (per) are for the table's quantities, and {name!r} is not one."
            + (nearest(name, quantities) if name not in design.terms else "")
        )


def _lines(
    labels: Any,
    flags: dict[str, tuple[str, str]],
    method: str | None,
    level: float,
    per: Mapping[str, float],
    source: OwnIntervals,
    chosen: list[int],
) -> list[Line]:
    """`model_lines`, with a reference in each subgroup, and a test for whatever has no levels."""
    fitted, model = source.fitted, source.fitted.model
    named = Labels(model, labels, shared=True)
    named.flags = flags
    units = {name: size for name, size in per.items() if name in model.design.names}
    p = coefficient_p_values(fitted, method)
    # The column that is kept in place of a redundant one has absorbed that one's effect.
    is_known = model.by_reported(fitted.estimate.is_estimable(np.eye(model.width)))
    unknown = {name for name, known in zip(model.labels, is_known, strict=True) if not known}

    lines = []
    for line in model_lines(source, named, chosen, method, level, units, p):
        if line.name in unknown and not line.is_test:
            line = line._replace(estimate=np.nan, lower=np.nan, upper=np.nan, p=np.nan)
        if line.is_test or line.term not in named.factors:
            lines.append(line)
        elif line.at:
            lines += [_reference_of(line, named), line] if line.level else [line]
        elif named.crossings(line.term):
            continue  # It has too many subgroups to list, and its interaction has a test.
        elif line.term in named.entangled or not (line.level or line.term in model.design.names):
            lines += joint_lines(source, named, [line.term], method and "wald")
        else:
            lines.append(line)
    return list({line.key: line for line in lines}.values())


def _reference_of(line: Line, named: Labels) -> Line:
    """Of a level in a subgroup."""
    level = str(named.flags.get(line.term, levels_of(named.factors[line.term]))[0])
    name = f"{line.outcome}:{line.term}[{level}] at {line.at}"
    return Line("reference", line.term, name, "", line.outcome, level, line.at, estimate=1.0)


def _crude_lines(
    copies: Sequence[Fitted], named: Labels, terms: list[str], lines_of: Callable[..., list[Line]]
) -> dict[tuple[str, str], Line]:
    design: Any = main_design(named.design)
    served: dict[tuple[str, ...], list[str]] = {}  # by the terms of each crude model
    for term in dict.fromkeys(terms):
        if needed := crude_terms(design, named.members(term)[0]):
            served.setdefault(needed, []).append(term)
    found = {}
    for needed, own in served.items():
        source = _source([crude_fit(each, needed) for each in copies])
        model = source.fitted.model
        places = Labels(model).places(list(model.index))
        chosen = sorted({j for term in own for j in places.get(term, ()) if model.is_effect[j]})
        found |= {line.key: line for line in lines_of(source, chosen) if line.term in own}
    return found


def _tests(rows: list[_Row]) -> pd.DataFrame:
    tests = {
        line.term: (line.df, np.nan if crude is None else crude.p, line.p)
        for crude, line, *_ in rows
        if line.is_test
    }
    columns = pd.Index(["df", "crude_p", "adjusted_p"])
    return pd.DataFrame(list(tests.values()), pd.Index(list(tests), name="term"), columns)


def _numbers(
    fitted: Fitted, rows: list[_Row], named: Labels, per: Mapping[str, float]
) -> pd.DataFrame:
    family, has_classes = fitted.model.family, fitted.model.index.nlevels > 1
    fields = {str(family.ratio): "estimate", "lower": "lower", "upper": "upper", "p": "p"}

    def record(row: _Row) -> dict[str, Any]:
        line, is_product = row.adjusted, row.adjusted.term not in named.factors
        level = f"{line.level} at {Names().setting(line.at)}".lstrip() if line.at else line.level
        has_unit = line.term in per or not (line.level or is_product)
        found = {
            "class": line.outcome,
            "term": line.term,
            "level": line.column if is_product else level,
            "reference": line.kind == "reference",
            "per": per.get(line.term, 1) if has_unit else np.nan,
            **row._asdict(),
        }
        for model, (name, field) in itertools.product(_MODELS, fields.items()):
            found[f"{model}_{name}"] = getattr(found[model], field, np.nan)
        return found

    has_share = fitted.estimate.sample.weight_kind == "sampling" and _has_events(fitted)
    keys = [*["class"] * has_classes, "term", "level"]
    counts = [
        "events",
        "total",
        *["weighted_percent"] * (has_share and not family.outcome.is_number),
    ]
    figures = [f"{model}_{name}" for model in _MODELS for name in fields]
    records = [record(row) for row in rows if not row.adjusted.is_test]
    columns = pd.Index([*keys, "reference", "per", *counts, *figures])
    return pd.DataFrame(records, columns=columns).set_index(keys)


def _has_events(fitted: Fitted) -> bool:
    """An ordinal outcome has none to count."""
    return fitted.model.family.n_outcomes == 2 or fitted.model.index.nlevels > 1


def _cells(
    fitted: Fitted,
    table: pd.DataFrame,
    rows: list[_Row],
    nonlinear_p: Mapping[str, float],
    named: Labels,
    per: Mapping[str, float],
    level: float,
) -> Iterator[tuple[str, ...]]:
    family, has_share = fitted.model.family, "weighted_percent" in table
    counts = ["events", "total"] if _has_events(fitted) else ["total"]
    header = [*map(str, table.index.names), "/".join(counts), *["weighted %"] * has_share]
    for model in _MODELS:
        header += [f"{model} {_INITIALS[str(family.ratio)]} [{100 * level:g}% CI]", "p"]
    yield tuple(header)

    above = ("", "")  # A class or a term is named only on its first line.
    for row in rows:
        line, cells, is_counted = row.adjusted, [], not np.isnan(row.total)
        outcome = "all" if line.is_test else named.level(family.outcome.name, line.outcome)
        if "class" in table.index.names:
            cells.append(outcome if outcome != above[0] else "")
        else:
            outcome = ""
        cells.append(named.terms[line.term] if (outcome, line.term) != above else "")
        cells.append(_level_in_words(line, named, per))
        cells.append("/".join(count(getattr(row, k)) for k in counts) if is_counted else "")
        cells += [f"{row.weighted_percent:.1f}" if is_counted else ""] * has_share
        above = (outcome, line.term)
        yield (*cells, *_figures(row.crude), *_figures(line))
        if line.is_test and line.term in nonlinear_p:
            cells = [""] * len(header)
            cells[table.index.nlevels - 1] = "non-linearity"
            cells[-1] = p_value(nonlinear_p[line.term])
            yield tuple(cells)


def _figures(line: Line | None) -> tuple[str, str]:
    if line is None:
        return "", ""
    ratio = line.remark or with_interval(line.estimate, line.lower, line.upper)
    return "" if line.is_test else ratio, p_value(line.p)


def _level_in_words(line: Line, named: Labels, per: Mapping[str, float]) -> str:
    if line.is_test:
        parts = [line.kind, f"{line.df:g} df", named.where(line.term)]
    elif line.term not in named.factors:  # a product
        qualifier = named.qualifier(line.column) + named.unit(line.column, per)
        parts = [named.columns[line.column].which, qualifier.lstrip()]
    else:
        unit = f"per {per.get(line.term, 1):g}"
        parts = [named.level(line.term, line.level) if line.level else unit]
        parts += [f"at {named.setting(line.at)}"] if line.at else []
    return ", ".join(filter(None, parts))


def _notes(
    source: OwnIntervals, table: pd.DataFrame, lines: list[Line], named: Labels, method: str | None
) -> tuple[str, ...]:
    fitted, family = source.fitted, source.fitted.model.family
    sample, method = fitted.estimate.sample, method or source.default
    name = "Profile-likelihood" if method == "profile" else method_name(source.name_of("wald"))
    how = f"{name} intervals"
    if fitted.model.is_firth:
        how += " with Firth's penalty; penalised likelihood-ratio p-values."
        how += " Both allow for overdispersion." * (fitted.estimate.dispersion is not None)
    elif fitted.estimate.cov_kind != "model":
        how += " and p-values, from {} errors ({}).".format(*describe_errors(fitted))
    elif method == "profile":
        in_subgroups = ", but likelihood-ratio ones in subgroups" * any(line.at for line in lines)
        how += f"; Wald p-values{in_subgroups}."
    else:
        how += " and p-values."
    notes = ["Crude: the term alone. Adjusted: the whole model. Both use the same rows.", how]
    if any(line.at for line in lines):
        notes.append("The crude model of a term in an interaction holds that interaction too.")
    if copies := fitted.estimate.n_imputations:
        firth = " of Firth's fits" * (fitted.model.penalty_note is not None)
        notes.append(
            f"Pooled over {copies:,} imputations{firth}, by Rubin's rules. Counts are means."
        )
    if method == REDUCED:
        notes.append("With so many terms for these rows, adjusted estimates are bias-reduced.")
    if (name := "mixed" if family.structure.effects else family.name) != "logistic":
        within = family.structure.groups_in_words
        name = {"softmax": "multinomial", "poisson": "Poisson"}.get(name, name)
        notes.append(f"Every model is {name}{f', with groups by {within}' if within else ''}.")
    if table.index.nlevels > 2:
        notes.append("Events are the rows in that class, and totals are those in any class.")
    elif family.outcome.is_number:
        notes.append("Events are the sum of the counts, and totals are the number of rows.")
    if fitted.model.has_offset:
        notes.append("The crude models include the offset too.")
    if sample.weight_kind == "sampling":
        weighted = " The percentage with the event is weighted." * ("weighted_percent" in table)
        notes.append(f"Events and totals are unweighted.{weighted}")
    elif sample.weight_kind:
        notes.append("Events and totals are sums of weights.")
    if any(line.is_test for line in lines):
        notes.append("The tests are Wald's, that all of a term's coefficients are zero.")
    shown = {line.term for line in lines if not line.is_test}
    terms = dict.fromkeys(map(named.term_of, fitted.model.index[fitted.model.is_effect]))
    if others := [named.terms[term] for term in terms if term not in shown]:
        ratio = str(family.ratio).replace("_", " ")
        notes.append(f"Also adjusted for, with no {ratio} here: {', '.join(others)}")
    is_known = table[f"adjusted_{family.ratio}"].notna()
    if not is_known.to_numpy().all():
        notes.append("Not estimable: the data cannot tell this effect from that of other columns.")
    if np.any(is_known & table["adjusted_p"].isna() & ~table["reference"]):
        notes.append("No interval: single clusters determine this effect, so it has no error.")
    return tuple(notes)
