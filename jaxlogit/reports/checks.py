"""The checks of a fit as one report, with what looks wrong in words."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from jaxlogit.data.further import main_design
from jaxlogit.errors import ConvergenceError, DataError
from jaxlogit.inference.checks import null_model, residuals
from jaxlogit.inference.checks.collinearity import variance_inflation
from jaxlogit.inference.checks.influential_rows import most_influential
from jaxlogit.inference.checks.linearity import Linearity, linearity
from jaxlogit.inference.checks.null_model import Figure
from jaxlogit.inference.fitted import Fitted
from jaxlogit.names import listing
from jaxlogit.reports.curves import describe_knots, nonlinear_p_values, with_nonlinearity
from jaxlogit.reports.findings import Evidence
from jaxlogit.reports.labels import Labels
from jaxlogit.reports.report import Report, number, p_value
from jaxlogit.reports.summary import describe_outcome, describe_rows

T = TypeVar("T")

_TITLES = {
    "lr_chi2": "Likelihood-ratio test of all slopes",
    "wald_chi2": "Wald test of all slopes",
    "mcfadden": "McFadden's R-squared",
    "nagelkerke": "Nagelkerke's R-squared",
    "hosmer_lemeshow": "Hosmer-Lemeshow test",
    "dispersion": "Dispersion",
    "gvif": "GVIF",
    "linearity_p": "Linearity",
    "influential": "Influential rows",
}
_MOST_SHOWN = 200  # terms


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Checks(Report, tag="checks"):
    """The result of `fit.checks()`. A figure that was left out is NaN, and `left_out` says why."""

    overall: pd.DataFrame  # value, df and p
    terms: pd.DataFrame  # df, gvif, se_inflation, linearity_p and, for splines, nonlinear_p
    influential: pd.DataFrame
    findings: tuple[str, ...]  # what looks wrong, and what to try
    left_out: dict[str, str]
    sections: tuple[Report, ...]  # as they are shown

    def reworded(self, change: Callable[[str], str]) -> "Checks":
        """With each of its sentences changed, as for a command line."""
        notes = tuple(map(change, self.notes))
        return replace(
            self,
            notes=notes,
            findings=tuple(map(change, self.findings)),
            left_out={name: change(reason) for name, reason in self.left_out.items()},
            sections=(*self.sections[:-1], replace(self.sections[-1], notes=notes)),
        )

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self.sections))

    def to_html(self) -> str:
        return "\n".join(each.to_html() for each in self.sections)

    _repr_html_ = to_html

    def to_markdown(self) -> str:
        return "\n".join(each.to_markdown() for each in self.sections)

    def to_latex(self) -> str:
        return "\n".join(each.to_latex() for each in self.sections)


def check(
    fitted: Fitted,
    members: Sequence[Fitted],
    labels: Mapping[str, str] | None,
    terms: str | Sequence[str] | None,
) -> Checks:
    """`members` are the fits that hold the rows: this one, or one for each imputed copy."""
    named, left_out = Labels(fitted.model, labels), {}
    names = list(main_design(fitted.model.design).terms)
    names = [names[j] for j in named.chosen(names, terms)]
    if fitted.data is not None:
        fitted.dataset("checks()")  # Changed data are an error, and no reason to leave a check out.

    def attempt(name: str, find: Callable[..., T], *arguments: Any) -> T | None:
        try:
            return find(*arguments)
        except (DataError, ConvergenceError) as error:
            left_out[name] = str(error)
            return None

    def averaged(find: Callable[[Fitted], Figure]) -> Figure:
        return Figure(float(np.mean([find(each).value for each in members])))

    is_by_wald = fitted.estimate.root is not None and not null_model.has_ratio_tests(fitted)
    test = "wald_chi2" if is_by_wald else "lr_chi2"
    if is_by_wald:
        left_out["lr_chi2"] = "It is not valid for this fit, so Wald's test takes its place."
    figures = {
        test: attempt(test, null_model.overall_test, fitted),
        "mcfadden": attempt("mcfadden", averaged, null_model.mcfadden),
        "nagelkerke": attempt("nagelkerke", averaged, null_model.nagelkerke),
    }
    grouped = attempt("hosmer_lemeshow", residuals.hosmer_lemeshow, fitted)
    figures["hosmer_lemeshow"] = grouped and grouped.test
    figures["dispersion"] = attempt("dispersion", residuals.pearson_dispersion, fitted)
    overall = pd.DataFrame(
        [each or Figure(np.nan) for each in ({"lr_chi2": None} | figures).values()],
        pd.Index(dict.fromkeys(["lr_chi2", *figures]), name="check"),
        dtype=float,
    )

    inflation = attempt("gvif", variance_inflation, members)
    lines = attempt("linearity_p", linearity, members, names) or Linearity({}, {}, {})
    left_out |= {f"linearity_p of {term}": why for term, why in lines.left_out.items()}
    by_term = _by_term(fitted, names, inflation, lines)
    rows = attempt("influential", most_influential, fitted)

    evidence = Evidence(
        fitted, named, names, grouped, figures["dispersion"], inflation, lines, rows
    )
    findings = evidence.findings()
    notes = (
        *(findings or [evidence.all_clear()]),
        *evidence.remarks(),
        *describe_knots(fitted, named, names),
        *_reasons(left_out, lines, named),
    )
    if rows is None:
        rows = pd.DataFrame(columns=pd.Index(["cooks_distance", "coefficient", "shift"]))
    sections = _sections(fitted, overall, by_term, rows, notes, named)
    return Checks(
        _in_one_table(overall, by_term, lines, rows),
        sections[0].heading,
        sections[0].cells,
        notes,
        overall=overall,
        terms=by_term,
        influential=rows,
        findings=findings,
        left_out=left_out,
        sections=sections,
    )


def _by_term(
    fitted: Fitted, names: list[str], inflation: pd.DataFrame | None, lines: Linearity
) -> pd.DataFrame:
    table = pd.DataFrame() if inflation is None else inflation
    table = table.reindex(pd.Index(names, name="term"), columns=["df", "gvif", "se_inflation"])
    table["linearity_p"] = pd.Series({term: test.p for term, test in lines.tests.items()})
    return with_nonlinearity(fitted, table, None).astype(float)


def _in_one_table(
    overall: pd.DataFrame, by_term: pd.DataFrame, lines: Linearity, rows: pd.DataFrame
) -> pd.DataFrame:
    """Every figure that was found, for a CSV file."""
    found = {(name, ""): Figure(*line) for name, *line in overall.dropna(how="all").itertuples()}
    for term, df, gvif in by_term[["df", "gvif"]].dropna().itertuples():
        found["gvif", term] = Figure(gvif, df)
    found |= {("linearity", term): test for term, test in lines.tests.items()}
    for term, p in nonlinear_p_values(by_term).items():
        found["nonlinear", term] = Figure(np.nan, p=p)
    records = [(*key, *figure) for key, figure in found.items()]
    for row, distance in rows[["cooks_distance"]].itertuples():  # whose labels may repeat
        records.append(("cooks_distance", str(row), *Figure(distance)))
    table = pd.DataFrame(records, columns=pd.Index(["check", "of", *Figure._fields]))
    return table.set_index(["check", "of"])


def _sections(
    fitted: Fitted,
    overall: pd.DataFrame,
    by_term: pd.DataFrame,
    rows: pd.DataFrame,
    notes: tuple[str, ...],
    named: Labels,
) -> tuple[Report, ...]:
    """A table each, unless it is empty. The notes follow the last."""
    title = f"Checks of {fitted.model.formula}" if fitted.model.formula else "Checks of the fit"
    heading = (title, describe_outcome(fitted), describe_rows(fitted))
    found = overall.dropna(how="all")
    parts: list[tuple] = [(overall, heading, _cells(found, "check", _TITLES.__getitem__))]
    if len(found := by_term.dropna(how="all").dropna(how="all", axis=1)):
        parts.append((by_term, ("Terms",), _cells(found.head(_MOST_SHOWN), "term", named.of)))
    if len(rows):
        found = rows[["cooks_distance", "coefficient", "shift"]]
        found = found.assign(coefficient=list(map(named.of, found["coefficient"])))
        parts.append((rows, ("The most influential rows",), _cells(found, "row", str)))
    *earlier, last = (Report(table, heading, cells, ()) for table, heading, cells in parts)
    return (*earlier, replace(last, notes=notes))


_HEADERS = {
    "gvif": "GVIF",
    "se_inflation": "errors wider by",
    "linearity_p": "linearity p",
    "nonlinear_p": "non-linear p",
    "cooks_distance": "Cook's distance",
    "coefficient": "moves most",
    "shift": "by (errors)",
}


def _cells(table: pd.DataFrame, title: str, label: Callable[[Any], str]) -> tuple:
    def cell(column: str, value: Any) -> str:
        if isinstance(value, str):
            return value
        if column == "p" or column.endswith("_p") or np.isnan(value):
            return p_value(value)
        return f"{round(value, 1):,.10g}" if column == "df" else number(value)

    body = ((label(key), *map(cell, table.columns, line)) for key, *line in table.itertuples())
    return ((title, *(_HEADERS.get(name, name) for name in table)), *body)


def _reasons(left_out: dict[str, str], lines: Linearity, named: Labels) -> Iterator[str]:
    """Checks that are left out for the same reason share a line."""
    titles = _TITLES | {
        f"linearity_p of {t}": f"Linearity of {named.of(t)}" for t in lines.left_out
    }
    by_reason: dict[str, list[str]] = {}
    for name, reason in left_out.items():
        by_reason.setdefault(reason, []).append(titles[name])
    for reason, checks in by_reason.items():
        yield f"Left out: {listing(checks, str)}. {reason}"
