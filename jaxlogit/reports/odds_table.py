"""Crude and adjusted odds ratios side by side, as a paper prints them."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxlogit.data.chunks import single_trials
from jaxlogit.data.further import MultiPredictorDesign, further_of, main_design
from jaxlogit.data.matrices import ArrayDesign
from jaxlogit.errors import DataError
from jaxlogit.fitting.problem import set_up
from jaxlogit.fitting.solve import solve
from jaxlogit.fitting.specification import specify
from jaxlogit.inference import wald_tests
from jaxlogit.inference.bias import REDUCED
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.own_intervals import OwnIntervals, coefficient_p_values
from jaxlogit.inference.wald_tests import joint_tests_of
from jaxlogit.names import listing, nearest
from jaxlogit.reports.curves import describe_knots, with_nonlinearity
from jaxlogit.reports.labels import Labels
from jaxlogit.reports.report import Report, interval, number, p_value
from jaxlogit.reports.summary import describe_errors, describe_outcome, describe_rows

_FIGURES = ("odds_ratio", "lower", "upper", "p")


_MODELS = ("crude", "adjusted")


class _Line(NamedTuple):
    level: str  # empty for a quantity
    rows: np.ndarray  # which of the fitted rows it counts
    column: int | None  # among its term's columns; None for the reference level


def odds_table(
    fitted: Fitted,
    per: Mapping[str, float],
    labels: Any,
    terms: Any,
    method: str | None,
    level: float,
) -> Report:
    named, design = Labels(fitted.model, labels), main_design(fitted.model.design)
    if not design.terms or not (design.intercept or fitted.model.family.given == "conditional"):
        raise DataError("The table needs an intercept and a predictor, as in 'y ~ age + sex'.")
    order = [list(design.terms)[j] for j in named.chosen(list(design.terms), terms)]
    shown = _lines_by_term(fitted, order, per, named)
    table = pd.DataFrame(_records(fitted, shown, per, method, level), columns=_columns(fitted))
    table = table.set_index(["term", "level"])
    tests = _joint_tests(fitted, [term for term in order if term not in shown], method)
    heading = (f"Odds ratios for {named.outcome}", describe_outcome(fitted), describe_rows(fitted))
    left_out = {term: named.of(term) for term in design.terms if term not in shown}
    notes = _notes(fitted, table, left_out, tests, method)
    tests = with_nonlinearity(fitted, tests, method)
    notes += tuple(describe_knots(fitted, named, order))
    cells = _cells(table, tests, order, named, level)
    return Report(table, heading, cells, notes, n_labels=2, joint_tests=tests)


def _lines_by_term(
    fitted: Fitted, terms: list[str], per: Mapping[str, float], named: Labels
) -> dict[str, list[_Line]]:
    """Those of `terms` that have odds ratios of their own."""
    X = fitted.rows("The table").X
    found = {
        term: [] if named.is_basis(term) else _lines(fitted, X, term, term in per) for term in terms
    }
    shown = {term: lines for term, lines in found.items() if lines}
    if not shown and not any(map(named.is_basis, terms)):
        raise DataError(
            f"None of {listing(list(found))} has a single odds ratio: each is in an interaction "
            "or a polynomial, or has no reference level. Use fit.odds_ratios(of=…), make a table "
            "for each subgroup, or combine the values into one column of categories."
        )
    quantities = [term for term, lines in shown.items() if len(lines) == 1]
    for name in per:
        if name not in quantities:
            raise DataError(
                f"Units (per) are for the table's quantities, and {name!r} is not one."
                + (nearest(name, quantities) if name not in found else "")
            )
    return shown


def _joint_tests(fitted: Fitted, terms: list[str], method: str | None) -> pd.DataFrame:
    """Wald's tests of those of `terms` that no interaction contains."""
    design = main_design(fitted.model.design)
    parts = design.parts
    tests = joint_tests_of(
        fitted, [t for t in terms if not any(parts[t] < p for p in parts.values())], method
    )

    def crude(term: str) -> Any:
        # x**2 without x, or an interaction without its main effects, is another model altogether.
        read = set(design.variables[term])
        if len(parts[term]) > 1 or any(
            read & {*v} for t, v in design.variables.items() if t != term
        ):
            return np.nan
        alone = _crude_fit(fitted, list(design.terms[term]))
        names = [design.names[j] for j in design.terms[term]]
        return wald_tests.joint_test(alone, names, method and "wald")["p"]

    return pd.DataFrame(
        {"df": tests["df"], "crude_p": list(map(crude, tests.index)), "adjusted_p": tests["p"]}
    )


def _columns(fitted: Fitted) -> pd.Index:
    is_sampled = fitted.estimate.sample.weight_kind == "sampling"
    share = ["weighted_percent"] * (is_sampled and fitted.model.family.n_outcomes == 2)
    figures = [f"{model}_{name}" for model in _MODELS for name in _FIGURES]
    return pd.Index(["term", "level", "reference", "per", "events", "total", *share, *figures])


def _lines(fitted: Fitted, X: np.ndarray, term: str, has_unit: bool) -> list[_Line]:
    design: Any = main_design(fitted.model.design)
    others = {name for other, names in design.variables.items() if other != term for name in names}
    if len(design.parts[term]) > 1 or others.intersection(design.variables[term]):
        return []  # The term cannot change while all the others stay as they are.
    frame: Any = fitted.dataset("The table").frame
    columns = X[:, np.array(design.terms[term]) - design.intercept]
    factor = next(each for each in design.factors if each.expression.name == term)
    if hasattr(factor, "levels"):
        labels, codes = factor.levels.labels, factor.values(frame)
        reference = labels.index(factor.reference)
        compared = [k for k in range(len(labels)) if k != reference]
        if not np.array_equal(columns, codes[:, None] == np.array(compared)):
            return []  # Only treatment coding compares each level with a reference.
        places = [(reference, None), *((k, j) for j, k in enumerate(compared))]
        return [_Line(str(labels[k]), codes == k, j) for k, j in places]
    if columns.shape[1] != 1:
        return []
    x = columns[:, 0]
    if has_unit or set(np.unique(x)) != {0, 1}:
        return [_Line("", np.ones(len(x), bool), 0)]
    no, yes = ("False", "True") if term in frame and frame[term].dtype.kind == "b" else "01"
    return [_Line(no, x == 0, None), _Line(yes, x == 1, 0)]


def _records(
    fitted: Fitted,
    shown: dict[str, list[_Line]],
    per: Mapping[str, float],
    method: str | None,
    level: float,
) -> Iterator[dict[str, Any]]:
    block = fitted.rows("The table")
    weights = np.ones(len(block.y)) if block.weights is None else block.weights
    counts = np.column_stack(
        [block.y, np.ones(len(block.y)) if block.trials is None else block.trials]
    )
    is_sampled = fitted.estimate.sample.weight_kind == "sampling"
    events, totals = counts.T * (weights > 0 if is_sampled else weights)
    events = events if fitted.model.family.n_outcomes == 2 else events * np.nan
    for term, lines in shown.items():
        positions, unit = list(fitted.model.design.terms[term]), per.get(term, 1)
        names = [fitted.model.design.names[j] for j in positions]
        crude = _log_figures(_crude_fit(fitted, positions), names, method, level)
        adjusted = _log_figures(fitted, names, method, level)
        for line in lines:
            record = {
                "term": term,
                "level": line.level,
                "reference": line.column is None,
                "per": unit if len(lines) == 1 else np.nan,
                "events": events[line.rows].sum(),
                "total": totals[line.rows].sum(),
            }
            if is_sampled:
                cases, everyone = weights[line.rows] @ counts[line.rows]
                record["weighted_percent"] = 100 * cases / everyone if everyone else np.nan
            for model, logs in zip(_MODELS, (crude, adjusted), strict=True):
                figures = [1.0, np.nan, np.nan, np.nan]
                if line.column is not None:
                    with np.errstate(over="ignore"):
                        ratio, *limits = np.exp(unit * logs[line.column, :3])
                    figures = [ratio, *sorted(limits), logs[line.column, 3]]
                record |= {f"{model}_{k}": v for k, v in zip(_FIGURES, figures, strict=True)}
            yield record


def _crude_fit(fitted: Fitted, positions: list[int]) -> Fitted:
    """From the whole model's own columns, so that rows, levels and the design stay the same."""
    block, whole = fitted.rows("The table"), fitted.model
    names, first = tuple(whole.design.names[j] for j in positions), int(whole.intercept)
    design: Any = ArrayDesign(len(positions), whole.intercept, names)
    if further := further_of(whole.design):
        design = MultiPredictorDesign(design, further)
        positions = [*positions, *range(whole.family.n_main, whole.width)]
    blocks = (block._replace(X=block.X[:, np.array(positions) - first]),)
    data = replace(fitted.dataset("The table"), design=design, blocks=blocks, formula=None)
    problem = set_up(specify(data, whole.family, whole.penalty), single_trials(blocks))
    return Fitted.checked(solve(problem), data, fitted.estimate.kind_for_refits)


def _log_figures(fitted: Fitted, names: list[str], method: str | None, level: float) -> np.ndarray:
    chosen = fitted.model.index.isin(names)
    source, p = OwnIntervals(fitted), coefficient_p_values(fitted, method)
    limits = source.limits(method, level, chosen)
    figures = np.column_stack([source.centre(method).coef[chosen], limits, p[chosen]])
    # The column that is kept in place of a redundant one has absorbed that one's effect.
    columns = np.array([np.equal(fitted.model.design.names, name) for name in names], float)
    figures[~fitted.estimate.is_estimable(columns)] = np.nan
    return figures


def _cells(
    table: pd.DataFrame, tests: pd.DataFrame, order: list[str], named: Labels, level: float
) -> tuple[tuple[str, ...], ...]:
    counts = ["total"] if table["events"].isna().to_numpy().any() else ["events", "total"]
    header = ["term", "level", "/".join(counts), *["weighted %"] * ("weighted_percent" in table)]
    blank = [""] * (len(header) - 1)
    for model in _MODELS:
        header += [f"{model} OR [{100 * level:g}% CI]", "p"]
    rows: dict[str, list[tuple[str, ...]]] = {term: [] for term in order}
    for term, df, crude, adjusted, *curved in tests.itertuples():
        test = f"joint test, {df:g} df"
        rows[term].append((named.of(term), test, *blank, p_value(crude), "", p_value(adjusted)))
        if curved and not np.isnan(curved[0]):
            rows[term].append(("", "non-linearity", *blank, "", "", p_value(curved[0])))
    for line in table.reset_index().to_dict("records"):
        term, is_level = line["term"], np.isnan(line["per"])
        cells = [
            "" if rows[term] else named.of(term),
            named.level(term, line["level"]) if is_level else f"per {line['per']:g}",
            "/".join(f"{line[k]:,.1f}".removesuffix(".0") for k in counts),
            *(f"{line[k]:.1f}" for k in line.keys() & {"weighted_percent"}),
        ]
        for model in _MODELS:
            ratio, lower, upper, p = (line[f"{model}_{name}"] for name in _FIGURES)
            # An odds ratio for one gram or one dollar would otherwise print as 1.00 [1.00, 1.00].
            digits = next((d for d in range(2, 7) if not upper - lower < 3 * 10.0**-d), 7)
            text = f"{number(ratio, digits)} {interval(lower, upper, digits)}"
            text = "not estimable" if np.isnan(ratio) else text
            cells += ["reference" if line["reference"] else text, p_value(p)]
        rows[term].append(tuple(cells))
    return (tuple(header), *itertools.chain(*rows.values()))


def _notes(
    fitted: Fitted,
    table: pd.DataFrame,
    left_out: dict[str, str],
    tests: pd.DataFrame,
    method: str | None,
) -> tuple[str, ...]:
    sample = fitted.estimate.sample
    method = method or OwnIntervals(fitted).default
    how = "Wald intervals" if method != "profile" else "Profile-likelihood intervals"
    if fitted.model.is_firth:
        how += " with Firth's penalty; penalised likelihood-ratio p-values."
        how += " Both allow for overdispersion." * (fitted.estimate.dispersion is not None)
    elif fitted.estimate.cov_kind != "model":
        how += " and p-values, from {} errors ({}).".format(*describe_errors(fitted))
    else:
        how += " and p-values." if method != "profile" else "; Wald p-values."
    notes = ["Crude: the term alone. Adjusted: the whole model. Both use the same rows.", how]
    if method == REDUCED:
        notes.append("With so many terms for these rows, adjusted estimates are bias-reduced.")
    family = fitted.model.family
    if (name := "mixed" if family.structure.effects else family.name) != "logistic":
        within = family.structure.within
        notes.append(f"Every model is {name}{f', with groups by {within}' if within else ''}.")
    if fitted.model.has_offset:
        notes.append("The crude models include the offset too.")
    if sample.weight_kind == "sampling":
        weighted = " The percentage with the event is weighted." * fitted.model.family.has_event
        notes.append(f"Events and totals are unweighted.{weighted}")
    elif sample.weight_kind:
        notes.append("Events and totals are sums of weights.")
    if len(tests):
        notes.append("Joint test: Wald's, that all of a term's coefficients are zero.")
    if left_out:
        notes.append(f"Also adjusted for, with no odds ratio here: {', '.join(left_out.values())}")
    if table["adjusted_odds_ratio"].isna().to_numpy().any():
        notes.append("Not estimable: the data cannot tell this effect from that of other columns.")
    if np.any(
        table["adjusted_odds_ratio"].notna() & table["adjusted_p"].isna() & ~table["reference"]
    ):
        notes.append("No interval: single clusters determine this effect, so it has no error.")
    return tuple(notes)
