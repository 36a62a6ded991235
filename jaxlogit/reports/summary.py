"""The printed account of a fit."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxlogit.errors import DataError
from jaxlogit.inference.effects.scales import exponentiate
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.likelihood.ratio_tests import has_null_model, profiled
from jaxlogit.inference.wald_tests import joint_tests_of
from jaxlogit.names import listing
from jaxlogit.reports.labels import Labels
from jaxlogit.reports.report import Report, interval, number, p_value

if TYPE_CHECKING:
    from jaxlogit.api.bootstrap import Bootstrap
    from jaxlogit.api.result import Fit

_METHODS = {"wald": "Wald", "bca": "BCa"}
_MOST_ROWS = 200
_DEBIASED = "Debiased intervals are for the true values, so they are not centred on shrunken ones."


def summarise(
    fit: "Fit",
    method: str | None = None,
    level: float = 0.95,
    per: Mapping[str, float] | None = None,
    resamples: "Bootstrap | None" = None,
    resampled_method: str | None = None,
    labels: Mapping[str, str] | None = None,
    terms: str | Sequence[str] | None = None,
) -> Report:
    fitted, named = fit._fitted, Labels(fit._fitted.model, labels)
    ratio, has_errors = fitted.model.family.ratio, fitted.estimate.root is not None
    if per and not ratio:
        raise DataError("per scales odds ratios, which this loss does not have.")
    table = pd.DataFrame({"coef": fitted.coef}, fitted.model.index)
    if has_errors:
        table["se"] = fitted.se
        if fitted.estimate.satterthwaite is not None:
            table["df"] = fitted.df + 0 * fitted.se
        table["p"] = np.ravel(fit.p_values.to_numpy().T)
    if fitted.estimate.n_imputations:
        table["missing_information"] = fitted.missing_information
    if ratio:
        table[ratio] = exponentiate(fitted, table.loc[:, ["coef"]], per)["coef"]
        table.loc[[named.is_basis(key) for key in table.index], ratio] = np.nan

    sources: list[tuple[str, Any, str | None]] = []
    if has_errors or method is not None:
        sources.append(("", fit, method))
    remarks = []
    if resamples is not None:
        if fitted.model.has_l1:
            table["selected"] = np.ravel(resamples.selection_frequency.to_numpy().T)
        if resampled_method is None and resamples._refusal:
            remarks.append(resamples._refusal)
        else:
            sources.append(("bootstrap_", resamples, resampled_method))
            remarks += [_DEBIASED] * ((resampled_method or resamples._default) == "debiased")
        remarks = _bootstrap_notes(resamples) + remarks
    table = table.iloc[named.chosen(list(table.index), terms)].copy()
    shown = {name: name.replace("_", " ") for name in table}
    columns = [[title, *_cells(table, name)] for name, title in shown.items() if name in table]
    for prefix, source, name in sources:
        limits = source._ratios(name, level, per, None) if ratio else source.conf_int(name, level)
        limits = limits.loc[[not (ratio and named.is_basis(key)) for key in limits.index]]
        default = source._default if prefix else "profile" if fitted.model.is_firth else "wald"
        asked, name = name, name or default
        remarks = _parameter_notes(source, asked, name, level) + remarks
        table[[f"{prefix}lower", f"{prefix}upper"]] = limits[["lower", "upper"]].reindex(
            table.index
        )
        pairs = table[[f"{prefix}lower", f"{prefix}upper"]].to_numpy()[:_MOST_ROWS]
        columns.append(
            [f"{100 * level:g}% {_METHODS.get(name, name)}", *(interval(*pair) for pair in pairs)]
        )

    texts = [named.of(key, per) for key in table.index[:_MOST_ROWS]]
    cells = tuple(zip(["term", *texts], *columns, strict=True))
    present = {named.term_of(key) for key in table.index}
    tests = joint_tests_of(fitted, [term for term in named.bases if term in present])
    notes = [describe_test(named.of(term), test) for term, test in tests.iterrows()]
    notes += _notes(fit, len(table)) + list(dict.fromkeys(remarks))
    table = table if table.index.nlevels > 1 else table.rename_axis("term")
    return Report(table, tuple(_heading(fitted)), cells, tuple(notes), joint_tests=tests)


def describe_test(name: str, test: Any) -> str:
    if np.isnan(test["p"]):
        return f"Joint test of {name}: none, since too few clusters inform its columns"
    figures = f"chi-squared {test['statistic']:.2f} on {test['df']:g} df, p {p_value(test['p'])}"
    return f"Joint test of {name}: Wald {figures}"


def _cells(table: pd.DataFrame, name: str) -> list[str]:
    values = table[name].to_numpy()[:_MOST_ROWS]
    if name == "p":
        return [p_value(p) for p in values]
    if name in ("df", "selected", "missing_information"):
        return ["" if np.isnan(v) else format(v, ".1f" if name == "df" else ".0%") for v in values]
    digits = 3 if name.endswith("_ratio") else 4
    return ["" if np.isnan(v) and name != "coef" else number(v, digits) for v in values]


def describe_outcome(fitted: Fitted) -> str:
    totals, sample = fitted.estimate.outcomes, fitted.estimate.sample
    return fitted.model.family.describe(totals, sample.has_trials, sample.weight_kind == "sampling")


def describe_rows(fitted: Fitted) -> str:
    sample = fitted.estimate.sample
    text = f"Rows used: {sample.n_rows:,}"
    text += f" ({sample.n_dropped:,} dropped for missing values)" if sample.n_dropped else ""
    text += f", leaving {sample.n_outside:,} outside the subset" if sample.n_outside else ""
    text += f", with {sample.weight_kind} weights" if sample.weight_kind else ""
    text += ", with an offset" if fitted.model.has_offset else ""
    text += f", in {sample.n_clusters:,} clusters" if sample.n_clusters else ""
    return text + (f", from {sample.n_strata:,} strata" if (sample.n_strata or 0) > 1 else "")


def describe_errors(fitted: Fitted) -> str:
    kind, source = fitted.estimate.cov_kind, fitted.estimate.satterthwaite
    return f"{kind}" if source is None else f"{kind}, with {source.description}"


def _describe_loss(fitted: Fitted) -> str:
    family = fitted.model.family
    if family.is_likelihood:
        kind = "a likelihood"
    elif fitted.is_likelihood:
        kind = "taken for a likelihood"
    else:  # a density is never recognised
        kind = "not known to be a likelihood" if family.outcome.is_number else "not a likelihood"
    source = "its probabilities" if family.is_likelihood else "its slopes"
    source = "mean=" if family.mean else source
    return f"The loss is {kind}" + (
        f", and predictions come from {source}" if family.has_mean else "; predictions need mean="
    )


def _parameter_notes(source: Any, method: str | None, name: str, level: float) -> list[str]:
    """Intervals that the table lacks, since it is of ratios, or that have another method."""
    fitted, model = source._fitted, source._fitted.model
    if model.family.layout is None:
        return []
    is_profile = profiled(fitted) & (method is None) & (name != "bca" or fitted.is_held)
    is_other = ~model.is_effect & (model.family.layout.columns >= model.intercept)
    shown = (is_other & bool(model.family.ratio) | is_profile) & np.isnan(model.fixed)
    labels = np.array(model.labels, object)[shown].tolist()
    limits = source.conf_int(method, level, terms=labels).to_numpy() if labels else []
    kinds = np.where(is_profile[shown], "profile", _METHODS.get(name, name))
    rows = zip(labels, kinds, limits, strict=True)
    return [
        f"{label}: {100 * level:g}% {kind} interval {interval(*pair)}"
        for label, kind, pair in rows
        if not np.isnan(pair).all()
    ]


def _heading(fitted: Fitted) -> list[str]:
    name = fitted.model.family.name
    title = (
        f"{name.capitalize()} regression"
        if isinstance(fitted.model.family.given, str)
        else f"Regression with the {name} loss"
    )
    lines = [title + (f": {fitted.model.formula}" if fitted.model.formula else "")]
    lines += [describe_outcome(fitted), describe_rows(fitted)]
    if not isinstance(fitted.model.family.given, str):
        lines.append(_describe_loss(fitted))
    if count := fitted.estimate.n_imputations:
        lines.append(f"Pooled over {count:,} imputations, by Rubin's rules")
    if fitted.model.penalty_note is not None:
        lines.append(f"Penalty: {fitted.model.penalty_note}")
    if fitted.estimate.cov_kind not in (None, "model"):
        clustered = "cluster-" if fitted.estimate.sample.n_clusters else ""
        lines.append(f"Standard errors: {clustered}robust ({describe_errors(fitted)})")
    return lines


def _notes(fit: "Fit", n_coefficients: int) -> list[str]:
    fitted, notes = fit._fitted, []
    if n_coefficients > _MOST_ROWS:
        notes.append(
            f"The first {_MOST_ROWS} of {n_coefficients:,} coefficients. All are in .coef."
        )
    if fitted.figures and not fitted.estimate.n_imputations:
        notes += fitted.model.family.notes(fitted.coef, fitted.figures)
    labels = np.array(fitted.model.labels)
    is_fixed = ~np.isnan(fitted.model.fixed[: len(labels)])
    for text, marks in (
        ("Fixed", is_fixed),
        ("On a bound, and so with no error", fitted.is_held & ~is_fixed),
    ):
        notes += [f"{text}: {listing(labels[marks].tolist(), str)}"] * bool(marks.any())
    has_likelihood = fitted.is_likelihood and not fitted.estimate.n_imputations
    if has_likelihood and fitted.estimate.sample.weight_kind != "sampling":
        figures = f"Log-likelihood {fit.loglik:.2f}, deviance {fit.deviance:.2f}"
        figures += f" (null {fit.null_deviance:.2f})" if has_null_model(fitted) else ""
        notes.append(
            figures + ("" if fitted.model.is_shrunk else f", AIC {fit.aic:.2f}, BIC {fit.bic:.2f}")
        )
    if fitted.model.is_shrunk:
        notes.append("A penalised fit has no valid Wald errors: intervals come from the bootstrap.")
    if (determined := np.isnan(fitted.df) & ~np.isnan(fitted.nan_if_aliased)).any():
        names = np.array(fitted.model.labels)[determined].tolist()
        notes.append(f"Determined by single clusters, and so with no error: {listing(names, str)}")
    if fitted.estimate.aliased.any():
        names = np.array(fitted.model.design.names)[fitted.estimate.aliased].tolist()
        notes.append(f"Redundant, and so NaN: {listing(names, str)}")
    return notes


def _bootstrap_notes(resamples: "Bootstrap") -> list[str]:
    counts, fitted = resamples.counts, resamples._fitted
    endings = [f"{counts['separated']:,} separated"]
    endings += [
        f"{counts[k]:,} {k.replace('_', '-')}" for k in ("rank_deficient", "failed") if counts[k]
    ]
    drawn = f"{resamples.n_resamples:,} resamples ({resamples.scheme})"
    notes = [f"Bootstrap: {drawn}, {', '.join(endings)}"]
    draws = resamples._draws
    unknown = np.isnan(draws) & ~np.isnan(fitted.nan_if_aliased)
    for text, marks in (
        ("Infinite, and counted in the tails", np.isinf(draws)),
        ("Undetermined, and left out", unknown),
    ):
        found = [
            f"{label} ({n:,})"
            for label, n in zip(fitted.model.labels, marks.sum(axis=0), strict=True)
            if n
        ]
        notes += [f"{text}: {listing(found, str)}"] if found else []
    return notes
