"""Crude and adjusted odds ratios side by side, as a paper prints them."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.data.chunks import is_sparse, trials_of, weights_of
from jaxlogit.data.formulas.factors import CategoryFactor, NumericFactor
from jaxlogit.data.further import main_design
from jaxlogit.errors import DataError
from jaxlogit.inference.bias import REDUCED
from jaxlogit.inference.crude import crude_fit, crude_terms
from jaxlogit.inference.effects.counterfactuals import FittedRows
from jaxlogit.inference.effects.subgroups import entangled, levels_of
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.own_intervals import OwnIntervals, coefficient_p_values
from jaxlogit.inference.pooling import PooledIntervals, pooled
from jaxlogit.names import nearest
from jaxlogit.reports.labels import Labels, Names, has_reference
from jaxlogit.reports.lines import Line, as_chart, model_lines, test_lines
from jaxlogit.reports.report import Report, count, p_value, with_interval
from jaxlogit.reports.summary import describe_errors, describe_outcome, describe_rows

_MODELS = ("crude", "adjusted")
_INITIALS = {"odds_ratio": "OR", "risk_ratio": "RR", "mean_ratio": "ratio"}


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
    named, flags = Labels(model, labels), _flags(copies, per)
    _require_quantities(per, named)
    chosen = [j for j in named.chosen(list(model.index), terms) if model.is_effect[j]]
    if not chosen:
        raise DataError("Only the formula's terms have ratios. Name one of those in terms.")
    adjusted = _lines(source, labels, flags, chosen, method, level, per)

    @functools.cache
    def crude_source(terms: tuple[str, ...]) -> OwnIntervals:
        return _source([crude_fit(each, terms) for each in copies])

    found = {}
    for term in dict.fromkeys(line.term for line in adjusted):
        if needed := crude_terms(design, named.members(term)[0]):
            alone = crude_source(needed)
            own = Labels(alone.fitted.model).chosen(list(alone.fitted.model.index), term)
            lines = _lines(alone, labels, flags, own, method, level, per)
            found |= {(line.name, line.kind): line for line in lines if line.term == term}
    pairs = [(found.get((line.name, line.kind)), line) for line in adjusted]

    records = [_record(copies, named, per, *pair) for pair in pairs]
    table = _numbers(
        fitted, [r for r, line in zip(records, adjusted, strict=True) if not line.is_test]
    )
    tests = pd.DataFrame(
        [
            (line.df, np.nan if crude is None else crude.p, line.p)
            for crude, line in pairs
            if line.is_test
        ],
        pd.Index([line.term for line in adjusted if line.is_test], name="term"),
        pd.Index(["df", "crude_p", "adjusted_p"]),
    )
    ratio = str(model.family.ratio)
    title = f"{ratio.replace('_', ' ').capitalize()}s for {named.outcome}"
    heading = (title, describe_outcome(fitted), describe_rows(fitted))
    cells = tuple(_cells(fitted, table, pairs, records, named, per, level))
    drawn = {"Crude": [crude for crude, _ in pairs if crude], "Adjusted": adjusted}
    drawn = {k: [line for line in v if not (line.at and line.remark)] for k, v in drawn.items()}
    notes = _notes(source, table, adjusted, named, method)
    n_labels = table.index.nlevels
    return Report(
        table, heading, cells, notes, n_labels, tests, chart=as_chart(drawn, ratio, level)
    )


def _source(copies: Sequence[Fitted]) -> OwnIntervals:
    if len(copies) == 1:
        return OwnIntervals(copies[0])
    return PooledIntervals(pooled(list(copies)), tuple(copies))


def _column(fitted: Fitted, term: str) -> np.ndarray:
    """Of a term that has only one."""
    X = fitted.rows("The table").X[:, [fitted.model.design.terms[term][0] - fitted.model.intercept]]
    return (X.toarray() if is_sparse(X) else X)[:, 0]


def _flags(copies: Sequence[Fitted], per: Mapping[str, float]) -> dict[str, tuple[str, str]]:
    """The terms that are only ever 0 or 1, with the names of those two levels."""
    design: Any = main_design(copies[0].model.design)
    frame: Any = copies[0].dataset("The table").frame
    flags = {}
    for term in (name for name in design.terms if name in design.names and name not in per):
        if len(design.parts[term]) == 1 and all(
            {*np.unique(_column(each, term))} == {0, 1} for each in copies
        ):
            is_truth = term in frame and frame[term].dtype.kind == "b"
            flags[term] = ("False", "True") if is_truth else ("0", "1")
    return flags


def _require_quantities(per: Mapping[str, float], named: Labels) -> None:
    design: Any = main_design(named.design)
    alone = named.factors.keys() - entangled(design)
    quantities = [
        name
        for name in design.names
        if name in design.terms and design.parts[name] <= alone and not named.is_basis(name)
    ]
    for name in (name for name in per if name not in quantities):
        raise DataError(
            f"Units (per) are for the table's quantities, and {name!r} is not one."
            + (nearest(name, quantities) if name not in design.terms else "")
        )


def _lines(
    source: OwnIntervals,
    labels: Any,
    flags: Mapping[str, tuple[str, str]],
    chosen: list[int],
    method: str | None,
    level: float,
    per: Mapping[str, float],
) -> list[Line]:
    """`model_lines`, with a reference in each subgroup, and a test for whatever has no level."""
    fitted, model = source.fitted, source.fitted.model
    named = Labels(model, labels, shared=True)
    named.flags = dict(flags)
    units = {name: size for name, size in per.items() if name in model.design.names}
    p = coefficient_p_values(fitted, method)
    # The column that is kept in place of a redundant one has absorbed that one's effect.
    is_known = model.by_reported(fitted.estimate.is_estimable(np.eye(model.width)))
    unknown = {name for name, known in zip(model.labels, is_known, strict=True) if not known}
    tied, lines = entangled(main_design(model.design)), {}  # pyright: ignore[reportArgumentType]
    for line in model_lines(source, named, chosen, method, level, units, p):
        factor, own = named.factors.get(line.term), [line]
        if line.name in unknown and not line.is_test:
            own = [line._replace(estimate=np.nan, lower=np.nan, upper=np.nan, p=np.nan)]
        if line.at and line.level and factor is not None:
            reference = str(flags.get(line.term, levels_of(factor))[0])
            name = f"{line.outcome}:{line.term}[{reference}] at {line.at}"
            own.insert(
                0, Line("reference", line.term, name, "", line.outcome, reference, line.at, 1.0)
            )
        elif factor is not None and not (line.is_test or line.at):
            is_plain = has_reference(factor) or line.term in model.design.names
            if line.term in tied or named.crossings(line.term) or not is_plain:
                is_tested = not named.crossings(line.term)  # or else its interaction is
                own = test_lines(source, named, [line.term] * is_tested, method and "wald")
        for each in own:
            lines.setdefault((each.name, each.kind), each)
    return list(lines.values())


def _record(
    copies: Sequence[Fitted],
    named: Labels,
    per: Mapping[str, float],
    crude: Line | None,
    line: Line,
) -> dict[str, Any]:
    if line.is_test:
        return {}
    is_quantity = not line.level and line.term in named.factors
    level = " at ".join(filter(None, [line.level, Names().setting(line.at)]))
    if line.term not in named.factors:  # a product
        level = line.name.removeprefix(f"{line.outcome}:")
    record = {
        "class": line.outcome,
        "term": line.term,
        "level": f"at {level}" if is_quantity and line.at else level,
        "reference": line.kind == "reference",
        "per": per.get(line.term, 1) if is_quantity or line.term in per else np.nan,
    }
    counts = np.mean([_counts(each, named, line) for each in copies], axis=0)
    record |= dict(zip(("events", "total", "weighted_percent"), counts, strict=True))
    ratio = copies[0].model.family.ratio
    for model, own in zip(_MODELS, (crude, line), strict=True):
        for name, field in (
            (ratio, "estimate"),
            ("lower", "lower"),
            ("upper", "upper"),
            ("p", "p"),
        ):
            record[f"{model}_{name}"] = np.nan if own is None else getattr(own, field)
    return record


def _counts(fitted: Fitted, named: Labels, line: Line) -> tuple[float, float, float]:
    """The events, total and weighted percentage among a line's rows."""
    block, family = fitted.rows("The table"), fitted.model.family
    among = _rows_of(fitted, named, line)
    if among is None:
        return np.nan, np.nan, np.nan
    weights, trials = weights_of(block) * among, trials_of(block) * np.ones(len(among))
    events = block.y if family.n_outcomes == 2 else np.full(len(among), np.nan)
    if line.outcome is not None:
        events = block.y == family.outcome.labels.index(line.outcome)
    counted = weights > 0 if fitted.estimate.sample.weight_kind == "sampling" else weights
    percent = 100 * (weights @ events) / (weights @ trials) if weights.any() else np.nan
    return np.sum(counted * events), np.sum(counted * trials), percent


def _rows_of(fitted: Fitted, named: Labels, line: Line) -> np.ndarray | None:
    """None for a product, or for a line at one value of a continuous column."""
    if line.term not in named.factors:
        return None
    frame, rows = fitted.dataset("The table").frame, FittedRows(fitted, "The table")
    among, factor = np.ones(len(rows.weights), bool), named.factors[line.term]
    values = list(line.at)
    if isinstance(factor, CategoryFactor):
        values += [(line.term, next(v for v in levels_of(factor) if str(v) == line.level))]
    elif line.level:
        among &= _column(fitted, line.term) == (line.kind != "reference")
    for name, value in values:
        other: Any = named.factors.get(name)
        if isinstance(other, CategoryFactor):
            among &= other.values(frame) == other.levels.labels.index(value)
        elif other is not None and type(other) is not NumericFactor:
            among &= other.values(frame)[0] == value
        elif rows.is_continuous(name):
            return None
        else:
            among &= (rows.column(name) == value).to_numpy(bool, na_value=False)
    return among


def _numbers(fitted: Fitted, records: list[dict[str, Any]]) -> pd.DataFrame:
    family, is_sampled = fitted.model.family, fitted.estimate.sample.weight_kind == "sampling"
    has_classes = fitted.model.index.nlevels > 1
    has_share = (family.n_outcomes == 2 or has_classes) and not family.outcome.is_number
    keys = [*["class"] * has_classes, "term", "level"]
    counts = ["events", "total", *["weighted_percent"] * (is_sampled and has_share)]
    figures = [f"{model}_{k}" for model in _MODELS for k in (family.ratio, "lower", "upper", "p")]
    columns = pd.Index([*keys, "reference", "per", *counts, *figures])
    return pd.DataFrame(records, columns=columns).set_index(keys)


def _cells(
    fitted: Fitted,
    table: pd.DataFrame,
    pairs: list[tuple[Line | None, Line]],
    records: list[dict[str, Any]],
    named: Labels,
    per: Mapping[str, float],
    level: float,
) -> Iterator[tuple[str, ...]]:
    has_classes, has_share = table.index.nlevels > 2, "weighted_percent" in table
    counts = (
        ["events", "total"] if has_classes or fitted.model.family.n_outcomes == 2 else ["total"]
    )
    header = [*map(str, table.index.names), "/".join(counts), *["weighted %"] * has_share]
    for model in _MODELS:
        header += [
            f"{model} {_INITIALS[str(fitted.model.family.ratio)]} [{100 * level:g}% CI]",
            "p",
        ]
    yield tuple(header)

    above = None
    for (crude, line), record in zip(pairs, records, strict=True):
        is_new_class = above is None or above.outcome != line.outcome
        is_new_term = is_new_class or above is None or above.term != line.term
        outcome = named.level(fitted.model.family.outcome.name, line.outcome)
        outcome = "all" if line.outcome is None else outcome
        cells = [outcome if is_new_class else ""] * has_classes
        cells += [
            named.terms[line.term] if is_new_term else "",
            _level_in_words(line, record, named, per),
        ]
        is_counted = record.get("total", np.nan) >= 0
        cells.append("/".join(count(record[k]) for k in counts) if is_counted else "")
        cells += [f"{record['weighted_percent']:.1f}" if is_counted else ""] * has_share
        for own in (crude, line):
            if own is None or own.is_test:
                cells.append("")
            else:
                cells.append(own.remark or with_interval(own.estimate, own.lower, own.upper))
            cells.append("" if own is None else p_value(own.p))
        above = line
        yield tuple(cells)


def _level_in_words(line: Line, record: dict[str, Any], named: Labels, per: Any) -> str:
    if line.is_test:
        return f"{line.kind}, {line.df:g} df"
    if line.term not in named.factors:
        name = record["level"]
        words = ", ".join(filter(None, [named.columns[name].which, named.qualifier(name)]))
        return words + named.unit(name, per)
    text = named.level(line.term, line.level) if line.level else f"per {record['per']:g}"
    return f"{text}, at {named.setting(line.at)}" if line.at else text


def _notes(
    source: OwnIntervals, table: pd.DataFrame, lines: list[Line], named: Labels, method: str | None
) -> tuple[str, ...]:
    fitted, family = source.fitted, source.fitted.model.family
    sample, method = fitted.estimate.sample, method or source.default
    how = "Wald intervals" if method != "profile" else "Profile-likelihood intervals"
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
        within = family.structure.within
        name = {"softmax": "multinomial", "poisson": "Poisson"}.get(name, name)
        notes.append(f"Every model is {name}{f', with groups by {within}' if within else ''}.")
    if table.index.nlevels > 2:
        notes.append("Events are the rows in that class, and totals are those in any class.")
    elif family.outcome.is_number:
        notes.append("Events are the sum of the counts.")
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
