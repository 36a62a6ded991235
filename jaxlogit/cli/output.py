"""Results in each format."""

import contextlib
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.api.bootstrap import Bootstrap
from jaxlogit.api.result import Fit
from jaxlogit.cli.invocation import Invocation
from jaxlogit.errors import DataError
from jaxlogit.evaluation.evaluation import Evaluation
from jaxlogit.inference.likelihood.deviance import has_criteria, has_null_deviance
from jaxlogit.reports.report import Report, as_csv, number, stacked


def render(report: Report, format: str) -> str:
    text = str(report) if format == "text" else getattr(report, f"to_{format}")()
    return text.removesuffix("\n") + "\n"


def render_all(report: Report, further: Mapping[str, Report], format: str) -> str:
    if format != "csv" or not further:
        return "\n".join(render(each, format) for each in (report, *further.values()))
    if len(further) == 1:  # A CSV file holds one table.
        return render(next(iter(further.values())), format)
    return as_csv(stacked({key: each.table for key, each in further.items()}).reset_index())


def prediction_report(predictions: pd.DataFrame, asked: Invocation) -> Report:
    cells = [("row", *predictions.columns)]
    if asked.output.format != "csv":  # which takes the unrounded table
        columns = [_shown(column) for _, column in predictions.items()]
        cells += zip(map(str, predictions.index), *columns, strict=True)
    name = asked.output.predict or asked.source.file
    source = "standard input" if name == "-" else name
    heading = f"Predictions for {source}"
    if asked.output.intervals:
        heading += f", with {100 * asked.intervals.level:g}% confidence intervals"
    return Report(predictions, (heading,), tuple(cells))


def _shown(column: pd.Series) -> list[str]:
    show = (lambda value: number(value, 4)) if column.dtype.kind == "f" else str
    return ["" if pd.isna(value) else show(value) for value in column]


def fit_document(
    asked: Invocation,
    formula: str,
    fit: Fit,
    resamples: Bootstrap | None,
    report: Report,
    per: Mapping[str, float],
) -> dict[str, Any]:
    table, fitted, family = report.table, fit._fitted, fit._fitted.model.family
    intervals, is_shrunk = asked.intervals, asked.penalty.is_shrunk
    ratio = family.ratio or "odds_ratio"
    document = {
        "formula": formula,
        "loss": asked.likelihood.loss,
        **({"classes": fit.classes} if not family.has_event else {}),
        **({"event": fit.classes[1]} if family.has_event and not family.outcome.is_number else {}),
        "n_rows": fit.n_rows,
        "n_dropped": fit.n_dropped,
        **{name: _by_term(table, name) for name in ("coef", "se", "p")},
        **(
            {
                name: _by_term(table, name)
                for name in ("df", "missing_information", "reduced_coef", "reduced_se")
                if name in table
            }
        ),
        "per": per,
        "level": intervals.level,
        "interval": None if is_shrunk else fit._source.name_of(intervals.fit_method).lower(),
        "interval_of": ratio if ratio in table else "coef",
        **{name: _by_term(table, name) for name in (ratio, "lower", "upper")},
    }
    if fitted.model.smooths:
        document["edf"] = fit.edf.to_dict()
    if "icc" in fitted.cache:
        document |= {"icc": fit.icc, "random_effects": records(fit.random_effects)}
        if not is_shrunk:
            names = fit.coef.index[np.isfinite(fitted.model.bounds[:, 0])]
            limits = fit.conf_int(intervals.fit_method, intervals.level, terms=names)
            document["variance_limits"] = records(limits.rename_axis("term"))
    is_plain = fitted.estimate.sample.weight_kind != "sampling" and asked.source.imputation is None
    if is_plain and fitted.is_likelihood:
        names = ["loglik", "deviance"]
        names += ["null_deviance"] if has_null_deviance(fitted) else []
        names += ["aic", "bic"] if has_criteria(fitted) else []
        document |= {name: getattr(fit, name) for name in names}
    if resamples is not None:
        document["bootstrap"] = {
            "n_resamples": resamples.n_resamples,
            "seed": intervals.seed,
            "interval": (intervals.bootstrap_method or resamples._source.default)
            if "bootstrap_lower" in table
            else None,
            **resamples.counts,
            **{name: _by_term(table, f"bootstrap_{name}") for name in ("lower", "upper")},
            **({"selected": _by_term(table, "selected")} if "selected" in table else {}),
        }
    if report.joint_tests is not None and len(report.joint_tests):
        document["joint_tests"] = records(report.joint_tests)
    if report.subgroups is not None:
        document["subgroups"] = records(report.subgroups)
    return document | {"heading": report.heading, "notes": report.notes}


def table_document(asked: Invocation, report: Report) -> dict[str, Any]:
    return {
        "heading": report.heading,
        "level": asked.intervals.level,
        "rows": records(report.table),
        "joint_tests": [] if report.joint_tests is None else records(report.joint_tests),
        "notes": report.notes,
    }


def evaluation_document(result: Evaluation) -> dict[str, Any]:
    document = {name: getattr(result, name) for name in ("event", "n_rows", "n_dropped", "level")}
    document |= result.table.to_dict("index")
    document["decision_curve"] = result.decision_curve().to_dict("records")
    with contextlib.suppress(DataError):
        document["calibration_curve"] = result.calibration_curve().to_dict("records")
    return document | {"notes": result.notes}


def records(table: pd.DataFrame) -> list[Any]:
    return table.reset_index().to_dict("records")


def _by_term(table: pd.DataFrame, name: str) -> dict[str, Any]:
    """For softmax, by term and then by class. Every term is there, with or without a value."""
    values = table[name].tolist() if name in table else [None] * len(table)
    if table.index.nlevels == 1:
        return dict(zip(table.index, values, strict=True))
    nested: dict[str, Any] = {}
    for (label, term), value in zip(table.index, values, strict=True):
        nested.setdefault(term, {})[label] = value
    return nested


def as_json(document: Mapping[str, Any]) -> str:
    return json.dumps(_strict(document), indent=2, allow_nan=False, default=str) + "\n"


def _strict(value: Any) -> Any:
    """JSON has no infinity or NaN. Python's float() and JavaScript's Number() read these words."""
    if isinstance(value, Mapping):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value
