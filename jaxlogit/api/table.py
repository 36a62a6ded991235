"""Crude and adjusted odds ratios side by side, as a paper prints them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxlogit.api import options
from jaxlogit.api.fit import finish, fit
from jaxlogit.api.fitted import Fitted
from jaxlogit.api.report import Report, interval, number, p_value
from jaxlogit.api.result import Fit
from jaxlogit.api.scales import checked_units
from jaxlogit.api.summary import describe_errors, describe_outcome, describe_rows
from jaxlogit.core.penalties import Firth
from jaxlogit.data.chunks import single_trials
from jaxlogit.data.matrices import ArrayDesign
from jaxlogit.errors import DataError, SeparationError
from jaxlogit.fitting.problem import set_up
from jaxlogit.fitting.solve import solve
from jaxlogit.names import listing, nearest
from jaxlogit.runtime.precision import in_float64

_FIGURES = ("odds_ratio", "lower", "upper", "p")
_MODELS = ("crude", "adjusted")


class _Line(NamedTuple):
    level: str  # empty for a quantity
    rows: np.ndarray  # which of the fitted rows it counts
    column: int | None  # among its term's columns; None for the reference level


def odds_ratio_table(
    formula: str,
    data: Any,
    *,
    per: Mapping[str, float] | None = None,
    method: str | None = None,
    level: float = 0.95,
    penalty: Firth | None = None,
    event: Any = None,
    trials: Any = None,
    offset: Any = None,
    freq_weights: Any = None,
    sampling_weights: Any = None,
    cov: str | None = None,
    cluster: Any = None,
    strata: Any = None,
    fpc: Any = None,
    subset: Any = None,
) -> Report:
    """Each term's odds ratio alone (crude) and in the whole model (adjusted), on the same rows.

    per: units for quantities, as in {"lwt": 10}.
    method: "wald", or "profile", which is the default with `penalty=Firth()`.
    The other keywords are those of `fit`, and apply to every model.

    A variable in an interaction, a spline or a polynomial has no single odds ratio. It is adjusted
    for, and named in a note.

    >>> import jaxlogit as jl
    >>> report = jl.odds_ratio_table("low ~ lwt + smoke", jl.datasets.birthwt())
    >>> report.table.loc["smoke", ["events", "total", "crude_odds_ratio"]].round(2)
           events  total  crude_odds_ratio
    level
    0        29.0  115.0              1.00
    1        30.0   74.0              2.02
    """
    if not isinstance(formula, str):
        raise DataError("The table needs a formula first, as in ('y ~ age + sex', data).")
    if penalty is not None and not isinstance(penalty, Firth):
        raise DataError("The table takes no penalty but jl.Firth(): others have no valid errors.")
    method = ("wald" if penalty is None else "profile") if method is None else method
    options.require_choice(method, "method", ("wald", "profile"))
    options.require_level(level)
    try:
        whole = fit(
            formula,
            data,
            penalty=penalty,
            event=event,
            trials=trials,
            offset=offset,
            freq_weights=freq_weights,
            sampling_weights=sampling_weights,
            cov=cov,
            cluster=cluster,
            strata=strata,
            fpc=fpc,
            subset=subset,
        )
    except SeparationError as error:  # A crude model is separated only if the whole one is.
        raise SeparationError(
            f"The data are separated, so there is no finite odds ratio for {listing(error.terms)}. "
            "Use penalty=jl.Firth(), or merge rare categories.",
            error.terms,
        ) from None
    fitted, per = whole._fitted, checked_units(per)
    shown, left_out = _lines_by_term(fitted, per)
    table = pd.DataFrame(_records(whole, shown, per, method, level)).set_index(["term", "level"])
    heading = (f"Odds ratios: {formula}", describe_outcome(fitted), describe_rows(fitted))
    notes = _notes(fitted, table, left_out, method)
    return Report(table, heading, _cells(table, level), notes, n_labels=2)


def _lines_by_term(
    fitted: Fitted, per: Mapping[str, float]
) -> tuple[dict[str, list[_Line]], list[str]]:
    """The terms that have odds ratios of their own, and the names of the others."""
    design, X = fitted.model.design, fitted.rows("The table").X
    if not design.intercept or not design.terms:
        raise DataError("The table needs an intercept and a predictor, as in 'y ~ age + sex'.")
    found = {term: _lines(fitted, X, term, term in per) for term in design.terms}
    shown = {term: lines for term, lines in found.items() if lines}
    if not shown:
        raise DataError(
            f"None of {listing(list(found))} has a single odds ratio: each is in an interaction, "
            "a spline or a polynomial, or has no reference level. Make a table for each subgroup, "
            "or combine or group the values into one column of categories."
        )
    quantities = [term for term, lines in shown.items() if len(lines) == 1]
    for name in per:
        if name not in quantities:
            raise DataError(
                f"Units (per) are for the table's quantities, and {name!r} is not one."
                + (nearest(name, quantities) if name not in found else "")
            )
    return shown, [term for term in found if term not in shown]


def _lines(fitted: Fitted, X: np.ndarray, term: str, has_unit: bool) -> list[_Line]:
    design: Any = fitted.model.design
    others = {name for other, names in design.variables.items() if other != term for name in names}
    if len(design.parts[term]) > 1 or others.intersection(design.variables[term]):
        return []  # The term cannot change while all the others stay as they are.
    frame: Any = fitted.dataset("The table").frame
    columns = X[:, np.array(design.terms[term]) - 1]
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
    whole: Fit, shown: dict[str, list[_Line]], per: Mapping[str, float], method: str, level: float
) -> Iterator[dict[str, Any]]:
    fitted = whole._fitted
    block = fitted.rows("The table")
    weights = np.ones(len(block.y)) if block.weights is None else block.weights
    counts = np.column_stack(
        [block.y, np.ones(len(block.y)) if block.trials is None else block.trials]
    )
    is_sampled = fitted.estimate.sample.weight_kind == "sampling"
    events, totals = counts.T * (weights > 0 if is_sampled else weights)
    adjusted = _log_figures(whole, method, level)
    for term, lines in shown.items():
        positions, unit = list(fitted.model.design.terms[term]), per.get(term, 1)
        crude = _log_figures(_crude_fit(fitted, positions), method, level)[1:]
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
            for model, logs in zip(_MODELS, (crude, adjusted[positions]), strict=True):
                figures = [1.0, np.nan, np.nan, np.nan]
                if line.column is not None:
                    with np.errstate(over="ignore"):
                        ratio, *limits = np.exp(unit * logs[line.column, :3])
                    figures = [ratio, *sorted(limits), logs[line.column, 3]]
                record |= {f"{model}_{k}": v for k, v in zip(_FIGURES, figures, strict=True)}
            yield record


@in_float64
def _crude_fit(fitted: Fitted, positions: list[int]) -> Fit:
    """From the whole model's own columns, so that rows, levels and the design stay the same."""
    block, whole = fitted.rows("The table"), fitted.model
    design = ArrayDesign(len(positions), True, tuple(whole.design.names[j] for j in positions))
    blocks = (block._replace(X=block.X[:, np.array(positions) - 1]),)
    data = replace(fitted.dataset("The table"), design=design, blocks=blocks, formula=None)
    model = options.specify(data, whole.family, whole.penalty)
    return finish(data, solve(set_up(model, single_trials(blocks))), fitted.estimate.cov_kind)


def _log_figures(model: Fit, method: str, level: float) -> np.ndarray:
    figures = np.column_stack([model.coef, model.conf_int(method, level), model.p_values])
    # The column that is kept in place of a redundant one has absorbed that one's effect.
    figures[~model._fitted.estimate.is_estimable(np.eye(len(figures)))] = np.nan
    return figures


def _cells(table: pd.DataFrame, level: float) -> tuple[tuple[str, ...], ...]:
    header = ["term", "level", "events/total", *["weighted %"] * ("weighted_percent" in table)]
    for model in _MODELS:
        header += [f"{model} OR [{100 * level:g}% CI]", "p"]
    rows, previous = [tuple(header)], None
    for line in table.reset_index().to_dict("records"):
        cells = [
            "" if line["term"] == previous else line["term"],
            line["level"] if np.isnan(line["per"]) else f"per {line['per']:g}",
            "/".join(f"{line[k]:,.1f}".removesuffix(".0") for k in ("events", "total")),
            *(f"{line[k]:.1f}" for k in line.keys() & {"weighted_percent"}),
        ]
        for model in _MODELS:
            ratio, lower, upper, p = (line[f"{model}_{name}"] for name in _FIGURES)
            # An odds ratio for one gram or one dollar would otherwise print as 1.00 [1.00, 1.00].
            digits = next((d for d in range(2, 7) if not upper - lower < 3 * 10.0**-d), 7)
            text = f"{number(ratio, digits)} {interval(lower, upper, digits)}"
            text = "not estimable" if np.isnan(ratio) else text
            cells += ["reference" if line["reference"] else text, p_value(p)]
        rows.append(tuple(cells))
        previous = line["term"]
    return tuple(rows)


def _notes(
    fitted: Fitted, table: pd.DataFrame, left_out: list[str], method: str
) -> tuple[str, ...]:
    sample = fitted.estimate.sample
    how = "Wald intervals" if method == "wald" else "Profile-likelihood intervals"
    if fitted.model.is_firth:
        how += " with Firth's penalty; penalised likelihood-ratio p-values."
    elif fitted.estimate.cov_kind != "model":
        robust = "cluster-robust" if sample.n_clusters else "robust"
        how += f" and p-values, from {robust} errors ({describe_errors(fitted)})."
    else:
        how += " and p-values." if method == "wald" else "; Wald p-values."
    notes = ["Crude: the term alone. Adjusted: the whole model. Both use the same rows.", how]
    if fitted.model.has_offset:
        notes.append("The crude models include the offset too.")
    if sample.weight_kind == "sampling":
        notes.append("Events and totals are unweighted. The percentage with the event is weighted.")
    elif sample.weight_kind:
        notes.append("Events and totals are sums of weights.")
    if left_out:
        notes.append(f"Also adjusted for, but with no single odds ratio: {', '.join(left_out)}")
    if np.isnan(table["adjusted_odds_ratio"].to_numpy()).any():
        notes.append("Not estimable: the data cannot tell this effect from that of other columns.")
    if np.any(
        table["adjusted_odds_ratio"].notna() & table["adjusted_p"].isna() & ~table["reference"]
    ):
        notes.append("No interval: single clusters determine this effect, so it has no error.")
    return tuple(notes)
