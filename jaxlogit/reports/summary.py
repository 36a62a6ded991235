"""The printed account of a fit."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.errors import DataError
from jaxlogit.inference.bias import is_biased
from jaxlogit.inference.covariance.dispersion import SIGNIFICANT
from jaxlogit.inference.covariance.kinds import OVERDISPERSED
from jaxlogit.inference.effects.scales import exponentiate
from jaxlogit.inference.effects.source import Source
from jaxlogit.inference.effects.tables import coefficient_ratios
from jaxlogit.inference.fitted import LONG_TAILED, WHOLE_ROWS, Fitted
from jaxlogit.inference.likelihood import deviance
from jaxlogit.inference.likelihood.profile_intervals import profiled
from jaxlogit.inference.own_intervals import OwnIntervals, coefficient_p_values
from jaxlogit.inference.resamples.intervals import limits_table
from jaxlogit.inference.resamples.plans import count_endings
from jaxlogit.inference.resamples.refitted import Refitted
from jaxlogit.inference.wald_tests import joint_tests_of
from jaxlogit.names import listing
from jaxlogit.reports.curves import describe_curves, with_nonlinearity
from jaxlogit.reports.labels import Labels, chosen_coefficients
from jaxlogit.reports.lines import interaction_terms, subgroup_lines
from jaxlogit.reports.report import Report, decimals, interval, number, p_value

_METHODS = {"wald": "Wald", "bca": "BCa"}
_MOST_ROWS = 200
_REDUCED = (
    "With so many terms for these rows, maximum likelihood (coef) is biased by over half an error. "
    "Ratios, intervals and p-values come from the bias-reduced estimate (reduced coef)."
)
_BIASED_PROFILE = (
    "With so many terms for these rows, maximum likelihood is biased by over half an error, and "
    "its profile intervals may cover too seldom. The default intervals allow for that."
)
_LONG_TAILED = (
    "The posterior of {} has a longer tail than a normal one, so Laplace's interval and p-value "
    "are rough. A profile interval follows its shape."
)


def summarise(
    fitted: Fitted,
    method: str | None,
    level: float,
    per: Mapping[str, float] | None,
    labels: Mapping[str, str] | None,
    terms: str | Sequence[str] | None,
    resamples: Refitted | None = None,
    resampled_method: str | None = None,
) -> Report:
    named = Labels(fitted.model, labels)
    table = _figures(fitted, method, named, per, resamples)
    table = table.iloc[named.chosen(list(table.index), terms)].copy()
    figures, present = list(table), list(dict.fromkeys(map(named.term_of, table.index)))

    sources: dict[str, tuple[Source, str | None]] = {}  # by the prefix of their columns
    if fitted.estimate.root is not None or method is not None:
        sources[""] = OwnIntervals(fitted), method
    remarks = [] if resamples is None else _bootstrap_notes(resamples, resampled_method, level)
    if resamples is not None and (resampled_method is not None or not resamples.refusal):
        sources["bootstrap_"] = resamples, resampled_method
    titles = {}
    for prefix, (source, asked) in sources.items():
        limits = _shown_limits(source, asked, level, per, named).reindex(table.index).to_numpy()
        table[[f"{prefix}lower", f"{prefix}upper"]] = limits
        titles[prefix] = f"{100 * level:g}% {method_name(source.name_of(asked))}"
        remarks = _parameter_notes(source, asked, level) + remarks

    header = ("term", *(name.replace("_", " ") for name in figures), *titles.values())
    texts = [named.of_ratio(key, per) for key in table.index[:_MOST_ROWS]]
    cells = (header, *_rows(texts, table, figures, list(titles)))
    subgroups, texts = _subgroups(fitted, sources, named, present, level, per)
    if subgroups is not None:
        blanks = ("",) * (len(header) - 1)
        cells += (("", *blanks), ("By subgroup", *blanks))
        cells += tuple(_rows(texts, subgroups, figures, list(titles)))
    products = interaction_terms(named, present)
    tested = list(dict.fromkeys([*(term for term in named.bases if term in present), *products]))
    tests = joint_tests_of(fitted, tested, method, named.joined)
    notes = [describe_test(named.of_test(str(term)), test) for term, test in tests.iterrows()]
    tests = with_nonlinearity(fitted, tests, method)
    notes += describe_curves(fitted, named, tests)
    notes += [_REDUCED] * ("reduced_coef" in table)
    notes += [_BIASED_PROFILE] * (method == "profile" and is_biased(fitted))
    if LONG_TAILED in fitted.cache and method != "profile":
        notes.append(_LONG_TAILED.format(listing(fitted.cache[LONG_TAILED], str)))
    notes += _notes(fitted, len(table)) + list(dict.fromkeys(remarks))
    table = table if table.index.nlevels > 1 else table.rename_axis("term")
    heading = tuple(_heading(fitted))
    return Report(table, heading, cells, tuple(notes), joint_tests=tests, subgroups=subgroups)


def _subgroups(
    fitted: Fitted,
    sources: Mapping[str, tuple[Source, str | None]],
    named: Labels,
    terms: list[str],
    level: float,
    per: Any,
) -> tuple[pd.DataFrame | None, list[str]]:
    """The ratios of the terms that interact, at each level of the others, and their texts."""
    ratio, parts, texts = fitted.model.family.ratio, [], []
    for prefix, (source, method) in (sources or {"": (OwnIntervals(fitted), None)}).items():
        lines = [
            line
            for term in (terms if ratio else ())
            for line in subgroup_lines(source, named, term, method, level, per)
        ]
        if not lines:
            return None, []
        columns = {ratio: "estimate", "p": "p"} if not parts else {}
        columns |= {f"{prefix}{side}": side for side in ("lower", "upper")}
        values = {k: [getattr(line, field) for line in lines] for k, field in columns.items()}
        parts.append(pd.DataFrame(values, pd.Index([line.name for line in lines], name="term")))
        texts = [line.text for line in lines]
    return pd.concat(parts, axis=1), texts


def _rows(
    texts: list[str], table: pd.DataFrame, figures: list[str], prefixes: list[str]
) -> list[tuple[str, ...]]:
    """As they are printed. `prefixes` are those of the intervals."""
    rows = []
    for text, row in zip(texts, table.iloc[: len(texts)].to_dict("records"), strict=True):
        limits = [(row[f"{prefix}lower"], row[f"{prefix}upper"]) for prefix in prefixes]
        centre = row[next((name for name in figures if name.endswith("_ratio")), "coef")]
        digits = max([3, *(decimals(centre, a, b, 3) for a, b in limits if b > a)])
        cells = [_cell(name, row[name], digits) if name in row else "" for name in figures]
        rows.append((text, *cells, *(interval(*pair, digits) for pair in limits)))
    return rows


def _figures(
    fitted: Fitted, method: str | None, named: Labels, per: Any, resamples: Refitted | None
) -> pd.DataFrame:
    """The columns before the intervals."""
    ratio = fitted.model.family.ratio
    if per and not ratio:
        raise DataError("per scales odds ratios, which this loss does not have.")
    table = pd.DataFrame({"coef": fitted.coef}, fitted.model.index)
    centre = OwnIntervals(fitted).centre(method)
    if fitted.estimate.root is not None:
        table["se"] = fitted.se
        if centre is not fitted:
            table["reduced_coef"], table["reduced_se"] = centre.coef, centre.se
        if fitted.estimate.satterthwaite is not None:
            table["df"] = centre.df + 0 * centre.se
        table["p"] = coefficient_p_values(fitted, method)
    if fitted.estimate.n_imputations:
        table["missing_information"] = fitted.missing_information
    if ratio:
        table[ratio] = exponentiate(fitted, pd.DataFrame(centre.coef, table.index), per)[0]
        table.loc[[named.is_basis(key) for key in table.index], ratio] = np.nan
    if resamples is not None and fitted.model.has_l1:
        table["selected"] = resamples.selection_frequency
    return table.loc[~fitted.model.by_reported(fitted.model.wiggly_columns)]


def _shown_limits(
    source: Source, method: str | None, level: float, per: Any, named: Labels
) -> pd.DataFrame:
    """Of the ratios if the model has any, and else of the coefficients."""
    model = source.fitted.model
    everything = chosen_coefficients(model, None)
    if not model.family.ratio:
        return limits_table(source.limits(method, level, everything), model.index)
    ratios = coefficient_ratios(source, method, level, per, everything)
    return ratios.loc[[not named.is_basis(key) for key in ratios.index], ["lower", "upper"]]


def method_name(method: str) -> str:
    return _METHODS.get(method, method)


def describe_test(name: str, test: Any) -> str:
    if np.isnan(test["p"]):
        return f"Joint test of {name}: none, since too few clusters inform its columns"
    figures = f"chi-squared {test['statistic']:.2f} on {test['df']:g} df, p {p_value(test['p'])}"
    return f"Joint test of {name}: Wald {figures}"


def _cell(name: str, value: float, ratio_digits: int) -> str:
    if np.isnan(value) and name != "coef":
        return ""
    if name == "p":
        return p_value(value)
    if name == "df" and value >= 1e4:  # as good as infinite
        return ">9999"
    if name in ("df", "selected", "missing_information"):
        return format(value, ".1f" if name == "df" else ".0%")
    return number(value, ratio_digits if name.endswith("_ratio") else 4)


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
    text += "".join(f" crossed with {count:,}" for count in sample.n_other_clusters)
    return text + (f", from {sample.n_strata:,} strata" if (sample.n_strata or 0) > 1 else "")


def describe_errors(fitted: Fitted) -> tuple[str, str]:
    """What kind they are, and the details."""
    estimate = fitted.estimate
    kind, source = estimate.cov_kind, estimate.satterthwaite
    if kind in ("quasi", OVERDISPERSED):
        name = "quasi-likelihood" if kind == "quasi" else "overdispersed"
        return name, "" if source is None else source.description
    name = "cluster-robust" if estimate.sample.n_clusters else "robust"
    return name, f"{kind}" if source is None else f"{kind}, with {source.description}"


def _describe_loss(fitted: Fitted) -> str:
    family = fitted.model.family
    if family.is_likelihood:
        kind = "a likelihood"
    elif fitted.is_likelihood:
        kind = "taken for a likelihood"
    else:  # a density is never recognised
        kind = "not known to be a likelihood" if family.outcome.is_number else "not a likelihood"
    has_chances = family.is_taken_for_likelihood and not family.outcome.is_number
    source = "its probabilities" if family.is_likelihood or has_chances else "its slopes"
    source = "mean=" if family.mean else source
    return f"The loss is {kind}" + (
        f", and predictions come from {source}" if family.has_mean else "; predictions need mean="
    )


def _parameter_notes(source: Source, method: str | None, level: float) -> list[str]:
    """Intervals that the table lacks, since it is of ratios, or that have another method."""
    fitted, model, name = source.fitted, source.fitted.model, source.name_of(method)
    is_parameter = model.by_reported(np.arange(model.width) >= model.family.n_main)
    is_parameter |= np.isfinite(model.bounds).any(axis=1)
    is_profile = (
        is_parameter & profiled(fitted) & (method is None) & (name != "bca" or fitted.is_held)
    )
    shown = (is_parameter & bool(model.family.ratio) | is_profile) & ~fitted.is_fixed
    if not shown.any():
        return []
    kinds = np.where(is_profile[shown], "profile", method_name(name))
    rows = zip(
        np.array(model.labels)[shown], kinds, source.limits(method, level, shown), strict=True
    )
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
    structure = fitted.model.family.structure
    for codes in (column.codes for column in structure.data if column.codes):
        lines.append(f"Codes of {codes.name}, from 0: {listing(codes.labels, str)}")
    if structure.information:
        lines.append(f"Information: {structure.information}")
    if count := fitted.estimate.n_imputations:
        lines.append(f"Pooled over {count:,} imputations, by Rubin's rules")
    if fitted.model.penalty_note is not None:
        lines.append(f"Penalty: {fitted.model.penalty_note}")
    if (prior := fitted.model.prior) is not None and prior.curvatures is not None:
        held = np.array(fitted.model.labels)[fitted.model.by_reported(prior.curvatures > 0)]
        lines.append(f"Prior: {prior.name}, on {listing(held.tolist(), str) or 'nothing'}")
        lines.append("Estimates are the posterior mode, with errors by Laplace's approximation")
    if fitted.estimate.cov_kind not in (None, "model"):
        lines.append("Standard errors: {} ({})".format(*describe_errors(fitted)))
    return lines


def _notes(fitted: Fitted, n_coefficients: int) -> list[str]:
    model, estimate, notes = fitted.model, fitted.estimate, []

    def name_any(text: str, names: Any, marks: np.ndarray) -> None:
        if marks.any():
            notes.append(f"{text}: {listing(np.array(names)[marks].tolist(), str)}")

    if n_coefficients > _MOST_ROWS:
        notes.append(
            f"The first {_MOST_ROWS} of {n_coefficients:,} coefficients. All are in .coef."
        )
    if fitted.cache and not estimate.n_imputations:
        notes += model.family.notes(fitted.coef, fitted.cache)
    labels = model.labels
    for smooth in model.smooths:
        shape = ", a straight line" * (smooth.edf == 1)
        notes.append(f"Smooth {smooth.term}: {smooth.edf:.2f} effective degrees of freedom{shape}")
    name_any("Fixed", labels, fitted.is_fixed & ~model.by_reported(model.wiggly_columns))
    name_any("On a bound, and so with no error", labels, fitted.is_held & ~fitted.is_fixed)
    has_likelihood = fitted.is_likelihood and not estimate.n_imputations
    if has_likelihood and estimate.sample.weight_kind != "sampling":
        notes.append(_describe_likelihood(fitted))
    if estimate.cov_kind == OVERDISPERSED and (found := estimate.dispersion):
        verb = "vary" if found.test.p < SIGNIFICANT else "seem to vary"
        notes.append(
            f"The counts {verb} more than binomial ones would (Pearson's test, p "
            f"{p_value(found.test.p)}), so errors and tests allow for overdispersion. A missing "
            "term can cause that too."
        )
    elif WHOLE_ROWS in fitted.cache:
        notes.append(
            "The counts vary more than binomial ones would, so errors allow for overdispersion: "
            "their units are whole rows, and not single trials."
        )
    elif estimate.cov_kind == OVERDISPERSED and not estimate.n_imputations:
        notes.append(
            "Within groups, the counts vary more than binomial ones would (Pearson's test), so "
            "errors allow for overdispersion: they are CR2, of whole groups."
        )
    if model.is_shrunk:
        notes.append("A penalised fit has no valid Wald errors: intervals come from the bootstrap.")
    is_determined = np.isnan(fitted.df) & ~np.isnan(fitted.nan_if_aliased)
    units = "clusters" if estimate.sample.n_clusters else "rows or groups"
    name_any(f"Determined by single {units}, and so with no error", labels, is_determined)
    name_any("Redundant, and so NaN", model.design.names, estimate.aliased)
    return notes


def _describe_likelihood(fitted: Fitted) -> str:
    text = f"Log-likelihood {deviance.loglik(fitted):.2f}, deviance {deviance.deviance(fitted):.2f}"
    if deviance.has_null_deviance(fitted):
        text += f" (null {deviance.null_deviance(fitted):.2f})"
    if deviance.has_criteria(fitted):
        text += "".join(
            f", {name} {deviance.criterion(fitted, name):.2f}" for name in ("AIC", "BIC")
        )
    return text


def _bootstrap_notes(resamples: Refitted, method: str | None, level: float) -> list[str]:
    counts, fitted = count_endings(resamples.refits.status), resamples.fitted
    endings = [f"{counts['separated']:,} separated"]
    endings += [
        f"{counts[k]:,} {k.replace('_', '-')}" for k in ("rank_deficient", "failed") if counts[k]
    ]
    drawn = f"{len(resamples.draws):,} resamples ({resamples.scheme})"
    notes = [f"Bootstrap: {drawn}, {', '.join(endings)}"]
    draws = resamples.draws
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
    return notes + resamples.notes(method, level)


def with_bases_joined(fitted: Fitted, ratios: pd.DataFrame) -> pd.DataFrame:
    """Odds ratios in which a spline's columns, which have none, become a row for its joint test."""
    labels = Labels(fitted.model)
    is_basis = np.array([labels.is_basis(key) for key in ratios.index], bool)
    if not is_basis.any():
        return ratios
    terms = {name: each.term for name, each in labels.columns.items() if each.is_basis}
    ratios = ratios.mask(np.broadcast_to(is_basis[:, None], ratios.shape))
    ratios = ratios.rename(index=terms, level=ratios.index.nlevels - 1)
    tests = joint_tests_of(fitted, labels.bases, joined=labels.joined)
    tests = with_nonlinearity(fitted, tests, None)
    tests = tests.filter(["p", "nonlinear_p"]).rename(columns={"p": "joint_p"})
    tests = tests.reindex(ratios.index.get_level_values(-1))
    ratios = ratios.assign(**{name: tests[name].to_numpy(float) for name in tests})
    return ratios.loc[~ratios.index.duplicated()]
