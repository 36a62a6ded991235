"""Several models side by side, with a column for each."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.errors import DataError
from jaxlogit.fitting.model import Model
from jaxlogit.inference.effects.source import Source
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.likelihood import deviance
from jaxlogit.inference.own_intervals import OwnIntervals
from jaxlogit.names import listing
from jaxlogit.reports.labels import Labels, listed_terms, require_known
from jaxlogit.reports.lines import Line, as_chart, merged, model_lines
from jaxlogit.reports.report import Report, count, with_interval
from jaxlogit.reports.summary import describe_errors, method_name


def side_by_side(
    sources: Mapping[str, Source],
    per: Mapping[str, float],
    labels: Any,
    terms: str | Sequence[str] | None,
    method: str | None,
    level: float,
) -> Report:
    fits = {name: source.fitted for name, source in sources.items()}
    named = {name: Labels(fitted.model, labels, shared=True) for name, fitted in fits.items()}
    require_known(labels or (), {k: None for each in named.values() for k in each.known}, "labels")
    require_known(per, {k: None for f in fits.values() for k in f.model.design.names}, "per")
    places = {name: named[name].places(list(fitted.model.index)) for name, fitted in fits.items()}
    if terms is not None:
        require_known(
            listed_terms(terms), {k: None for own in places.values() for k in own}, "terms"
        )
    series = {}
    for name, source in sources.items():
        units = {k: size for k, size in per.items() if k in fits[name].model.design.names}
        chosen = _chosen(source.fitted.model, places[name], terms)
        series[name] = model_lines(source, named[name], chosen, method, level, units)
    rows = sorted(merged(series), key=lambda row: _first(row).kind == "parameter")
    if terms is not None:  # The first model may lack some, so their order is set again.
        ranks: dict[str, int] = {}
        for rank, term in enumerate(listed_terms(terms)):
            for name, fitted in fits.items():
                for j in places[name].get(term, ()):
                    ranks.setdefault(named[name].term_of(fitted.model.index[j]), rank)
        rows.sort(key=lambda row: ranks.get(_first(row).term, len(ranks)))
    facts = {name: _facts(fitted) for name, fitted in fits.items()}
    totals = pd.DataFrame(facts, pd.Index(["N", "events", "AIC"]), dtype=float)

    cells = [("term", *fits)]
    for row in rows:
        cells.append((_first(row).text, *(_cell(row.get(name), fits[name]) for name in fits)))
    for fact, values in totals.iterrows():
        cells.append((str(fact), *(_fact(str(fact), value) for value in values)))
    measures = {name: fitted.model.family.ratio or "coefficient" for name, fitted in fits.items()}
    kinds = list(dict.fromkeys(measures.values()))
    title = " and ".join(f"{kind.replace('_', ' ')}s" for kind in kinds).capitalize()
    outcomes = listing(list(dict.fromkeys(each.outcome for each in named.values())), str)
    return Report(
        _numbers(rows, totals),
        (f"{title} for {outcomes}, with {100 * level:g}% intervals",),
        tuple(cells),
        _notes(sources, method, measures, totals, rows),
        chart=as_chart(series, kinds[0], level) if len(kinds) == 1 else None,
    )


def _chosen(model: Model, places: Mapping[str, list[int]], terms: Any) -> list[int]:
    """The coefficients to show: by default, all but intercepts and thresholds."""
    if terms is None:
        return np.flatnonzero(model.by_reported(np.arange(model.width) >= model.intercept)).tolist()
    return list(dict.fromkeys(j for term in listed_terms(terms) for j in places.get(term, ())))


def _facts(fitted: Fitted) -> dict[str, float]:
    """N counts trials and frequency weights. Sampling weights are left out of it."""
    estimate, family = fitted.estimate, fitted.model.family
    is_sampled = estimate.sample.weight_kind == "sampling"
    facts = {"N": estimate.sample.n_rows if is_sampled else estimate.total}
    if family.has_event and (family.is_log_linear or not family.outcome.is_number):
        facts["events"] = np.nan if is_sampled else estimate.outcomes[1]
        if is_sampled and fitted.data is not None and isinstance(fitted.data.blocks, tuple):
            (block,) = fitted.data.blocks
            used = np.asarray(block.weights) > 0
            facts["events"] = block.y[used].sum()
            facts["N"] = used.sum() if block.trials is None else block.trials[used].sum()
    try:
        facts["AIC"] = deviance.criterion(fitted, "AIC")
    except DataError:  # It has none, and a note says so.
        facts["AIC"] = np.nan
    return facts


def _first(row: Mapping[str, Line]) -> Line:
    return next(iter(row.values()))


def _cell(line: Line | None, fitted: Fitted) -> str:
    if line is None:
        return ""
    is_ratio = line.kind == "effect" and fitted.model.family.ratio is not None
    return line.remark or with_interval(line.estimate, line.lower, line.upper, is_ratio)


def _fact(name: str, value: float) -> str:
    return "" if np.isnan(value) else f"{value:.1f}" if name == "AIC" else count(value)


def _numbers(rows: list[dict[str, Line]], totals: pd.DataFrame) -> pd.DataFrame:
    keys, values = [], []
    for row in rows:
        for figure in ("df", "p") if _first(row).is_test else ("estimate", "lower", "upper"):
            keys.append((_first(row).name, figure))
            values.append([getattr(row[k], figure) if k in row else np.nan for k in totals])
    index = pd.MultiIndex.from_tuples([*keys, *((fact, "") for fact in totals.index)])
    table = pd.DataFrame([*values, *totals.to_numpy()], index, totals.columns, float)
    return table.rename_axis(["term", "figure"])


def _notes(
    sources: Mapping[str, Source],
    method: str | None,
    measures: Mapping[str, str],
    totals: pd.DataFrame,
    rows: list[dict[str, Line]],
) -> tuple[str, ...]:
    accounts: dict[str, list[str]] = {}
    for name, source in sources.items():
        measure = measures[name] if len(set(measures.values())) > 1 else None
        accounts.setdefault(_account(source, method, measure), []).append(name)
    notes = [
        f"{', '.join(names) if len(accounts) > 1 else 'Every model'}: {account}."
        for account, names in accounts.items()
    ]
    if any(_first(row).is_test for row in rows):
        notes.append("The tests are Wald's, that all of a term's coefficients are zero.")
    if any(_first(row).kind == "parameter" for row in rows):
        notes.append("Parameters other than the formula's slopes are on their own scales.")
    has_aic = totals.loc["AIC"].notna()
    if not has_aic.all():
        notes.append("An AIC needs a likelihood with no penalty, prior, pooling or survey weights.")
    samples = {
        (totals.loc["N", name], source.fitted.model.family.outcome.name)
        for name, source in sources.items()
        if has_aic[name]
    }
    if len(samples) > 1:
        notes.append("These models differ in their rows or outcomes, so do not compare their AICs.")
    return tuple(notes)


def _account(source: Source, method: str | None, measure: str | None) -> str:
    """How one model was fitted, and where its intervals come from."""
    fitted, model = source.fitted, source.fitted.model
    parts = [model.family.name + (f" ({measure.replace('_', ' ')}s)" if measure else "")]
    if within := model.family.structure.groups_in_words:
        parts.append(f"with groups by {within}")
    if model.penalty_note is not None:
        parts.append(f"penalty {model.penalty_note}")
    if model.prior is not None and model.has_prior_function:
        parts.append(f"posterior mode (prior: {model.prior.name})")
    if fitted.estimate.n_imputations:
        parts.append(f"pooled over {fitted.estimate.n_imputations:,} imputations")
    if fitted.estimate.sample.weight_kind == "sampling":
        parts.append("with sampling weights, which N and events leave out")
    if not isinstance(source, OwnIntervals):
        parts.append(f"{method_name(method or source.default)} bootstrap intervals")
        if model.prior is not None and (method or source.default) == "bca":
            parts.append("no narrower than Laplace's")
    elif fitted.estimate.root is None:
        parts.append("no intervals without a bootstrap")
    else:
        errors = f" from {describe_errors(fitted)[0]} errors" * (
            fitted.estimate.cov_kind != "model"
        )
        parts.append(f"{method_name(source.name_of(method))} intervals{errors}")
    return ", ".join(parts)
