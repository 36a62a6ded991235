"""The tables that follow a fit's own on request: checks, tests, odds ratios by value, risks."""

from dataclasses import replace
from typing import Any

import pandas as pd

from jaxlogit.api.bootstrap import Bootstrap
from jaxlogit.api.fit_many import Fits
from jaxlogit.api.result import Fit
from jaxlogit.cli import inputs
from jaxlogit.cli.invocation import Invocation, UsageError
from jaxlogit.cli.output import records
from jaxlogit.cli.streams import decoded
from jaxlogit.cli.wording import as_typed
from jaxlogit.errors import DataError
from jaxlogit.inference.effects.counterfactuals import FittedRows
from jaxlogit.names import listing, match_case
from jaxlogit.reports.checks import Checks
from jaxlogit.reports.labels import Labels
from jaxlogit.reports.report import Report, number, p_value


def tables(asked: Invocation, source: Fit | Bootstrap, data: pd.DataFrame) -> dict[str, Report]:
    """The tables that were asked for, by their keys in JSON."""
    effects, intervals = asked.effects, asked.intervals
    fit = source if isinstance(source, Fit) else source.fit
    found, tested = {}, "wald" if intervals.fit_method else None
    if effects.checks:
        found["checks"] = fit.checks(**inputs.wording(asked, data)).reworded(as_typed)
    if effects.tests:
        table = fit.wald_tests(tested).rename_axis("term")
        named = Labels(fit._fitted.model, inputs.wording(asked, data)["labels"])
        found["tests"] = replace(_report(table.rename(index=named.of), "Wald tests"), table=table)
    if asked.likelihood.parallel_tests:
        table = fit.parallel_tests().rename_axis("term")
        found["parallel_tests"] = _report(table, "Likelihood-ratio tests of parallel slopes")
    if names := [match_case(decoded(name), data.columns) for name in effects.joint_test]:
        table = fit.joint_test(names, tested).to_frame(", ".join(names)).T.rename_axis("terms")
        found["joint_test"] = _report(table, "Joint Wald test")
    if not effects.has_intervals:
        return found

    rows = FittedRows(fit._source.with_rows, "This table")
    of = inputs.column(effects.of, "of", data)
    by = [inputs.named(typed, "by", data) for typed in effects.by]
    exposures = [inputs.named(typed, "risks", data) for typed in effects.risks]
    at = _values(asked, rows, data, [*exposures, *([of, *by] if of else [])])
    method = intervals.bootstrap_method if intervals.bootstrap else intervals.fit_method
    interval: dict[str, Any] = {"method": method, "level": intervals.level}
    results = {}
    if of is not None:
        reference = None if effects.against is None else _value(rows, of, decoded(effects.against))
        groups = {name: at.get(name) for name in by}
        is_log_linear = fit._fitted.model.family.is_log_linear
        ratios = source.risk_ratios if is_log_linear else source.odds_ratios
        results["odds_ratios_of"] = ratios(
            of=of, by=groups, at=at.get(of), reference=reference, **interval
        )
    if exposures:
        values = {name: at[name] for name in exposures if name in at}
        results |= source.risks(exposures, values, by=by or None, **interval)._tables
    if effects.marginal_effects:
        results["marginal_effects"] = source.marginal_effects(by=by or None, **interval)
    labels = inputs.wording(asked, data)["labels"]
    return found | {key: table.report(labels) for key, table in results.items()}


def document(report: Report) -> Any:
    """One of `tables`, as JSON holds it."""
    if not isinstance(report, Checks):
        return records(report.table)
    return {
        "overall": report.overall.to_dict("index"),
        "terms": report.terms.to_dict("index"),
        "influential": records(report.influential),
        "findings": report.findings,
        "left_out": report.left_out,
    }


def of_many(fits: Fits, level: float) -> Report:
    """A line for each group and coefficient."""
    limits = fits.conf_int(level=level)
    parts = {"coef": fits.coef, "se": fits.se, "lower": limits["lower"], "upper": limits["upper"]}
    terms, groups = fits.coef.columns.tolist(), fits.coef.index
    names = [":".join(map(str, term)) if isinstance(term, tuple) else term for term in terms]
    index = pd.MultiIndex.from_product([groups, names], names=[groups.name, "term"])
    table = pd.DataFrame(
        {k: v.to_numpy().ravel() for k, v in (parts | {"p": fits.p_values}).items()}, index
    )
    endings = repr(fits).partition("\n")[0]
    return _report(table, f"{endings}. Coefficients, with {100 * level:g}% intervals")


def _values(
    asked: Invocation, rows: FittedRows, data: pd.DataFrame, used: list[str]
) -> dict[str, list[Any]]:
    at: dict[str, list[Any]] = {}
    for text in asked.effects.at:
        typed, _, written = decoded(text).partition("=")
        if (name := inputs.named(typed.strip(), "at", data)) not in used:
            raise UsageError(
                f"--at names {name!r}, which needs --of, --risks, or --by beside --of."
            )
        is_one = not rows.is_continuous(name) and written in map(str, rows.levels_of(name))
        parts = [written] if is_one else written.split(",")
        at.setdefault(name, []).extend(_value(rows, name, part.strip()) for part in parts)
    return at


def _value(rows: FittedRows, name: str, written: str) -> Any:
    levels = {} if rows.is_continuous(name) else {str(k): k for k in rows.levels_of(name)}
    try:
        return levels[written] if written in levels else float(written)
    except ValueError:
        wanted = f"one of {listing(list(levels))}" if levels else "a number"
        raise DataError(f"A value of {name!r} must be {wanted}, not {written!r}.") from None


def _report(table: pd.DataFrame, heading: str) -> Report:
    def cell(name: str, value: Any) -> str:
        if name == "p" or pd.isna(value):
            return p_value(value)
        return f"{round(value, 1):g}" if name.endswith("df") else number(value)

    def label(value: Any) -> str:
        return f"{value:g}" if isinstance(value, float) else str(value)

    shown = [name for name in table if name != "se"]
    cells = [(*map(str, table.index.names), *(name.replace("_", " ") for name in shown))]
    keys = table.index.to_frame().itertuples(index=False)
    for key, line in zip(keys, table.to_dict("records"), strict=True):
        cells.append((*map(label, key), *(cell(name, line[name]) for name in shown)))
    return Report(table, (heading,), tuple(cells), n_labels=table.index.nlevels)
