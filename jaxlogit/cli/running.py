"""What the commands do, with everything that can be refused done before the bootstrap."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.api.fit import fit
from jaxlogit.api.fit_many import fit_many
from jaxlogit.api.pool import pool
from jaxlogit.api.result import Fit
from jaxlogit.api.table import odds_ratio_table
from jaxlogit.cli import effects, inputs, output
from jaxlogit.cli.drawing import draw, draw_evaluation
from jaxlogit.cli.request import Request, UsageError
from jaxlogit.cli.streams import decoded, write
from jaxlogit.core.penalties import L1, L2, ElasticNet, Firth
from jaxlogit.data.frames import column_of
from jaxlogit.data.per_row import column_values
from jaxlogit.errors import DataError, warn
from jaxlogit.evaluation.evaluate import evaluate
from jaxlogit.inference.prediction import offset_columns, predictors
from jaxlogit.names import listing, match_name, nearest
from jaxlogit.reports.labels import Labels


def run_fit(request: Request) -> None:
    data = inputs.read_data(request)
    new = None if request.predict is None else inputs.read_new(request, data.columns)
    formula, strata = inputs.formula_for(request, data), inputs.column(request, "strata", data)
    fit_to = functools.partial(
        fit,
        formula,
        penalty=_penalty(request),
        reference=None if request.reference is None else decoded(request.reference),
        max_steps=request.max_steps,
        **inputs.family_keywords(request, data),
        **inputs.model_keywords(request, data),
    )
    numbering = inputs.column(request, "imputation", data)
    model = fit_to(data) if numbering is None else pool(map(fit_to, _copies(data, numbering)))
    slopes = [name for name in model.coef.index if name != "Intercept"]
    if not slopes and (request.per or request.plot):
        raise DataError("The model has no predictor, so no odds ratio for --per or --plot.")
    per = inputs.units(request, data, slopes)
    for name in (name for name in per if name not in slopes):
        hint = nearest(name, slopes) or f" It has {listing(slopes)}."
        raise DataError(f"The model has no odds ratio named {name!r}, which --per needs.{hint}")
    predictions = None if new is None else _predictions(request, model, new)

    resamples, level, wording = None, request.confidence, inputs.wording(request, data)
    if request.bootstrap:
        named = Labels(model._fitted.model, wording["labels"])
        named.chosen(list(model._fitted.model.index), wording["terms"])
        strata = None if request.is_survey else strata
        resamples = model.bootstrap(request.bootstrap, seed=request.seed or 0, strata=strata)
        method = request.bootstrap_method
        report = resamples.summary(method, level, per, fit_method=request.fit_method, **wording)
    else:
        report = model.summary(request.fit_method, level, per, **wording)

    further = effects.tables(request, model if resamples is None else resamples, data)

    if request.format == "json":
        document = output.fit_document(request, formula, model, resamples, report, per)
        document |= {key: output.records(each.table) for key, each in further.items()}
        if predictions is not None:
            document["predictions"] = output.records(predictions)
        text = output.as_json(document)
    else:
        if predictions is not None:
            further["predictions"] = output.prediction_report(predictions, request)
        text = output.render_all(report, further, request.format)
    if request.save is not None:
        if request.missing:  # so that a mark such as -99 is never predicted from
            model._fitted.figures["missing marks"] = tuple(request.missing)
        model.save(request.save)
    write(text, as_file=request.format != "text")
    if request.plot is not None:
        draw(request, model if resamples is None else resamples, per, wording)


def _copies(data: pd.DataFrame, numbering: str) -> list[pd.DataFrame]:
    labels = column_values(numbering, data, len(data), "--imputation")
    copies = {label: rows.drop(columns=numbering) for label, rows in data.groupby(labels)}
    gaps = {label: rows.isna().to_numpy().sum() for label, rows in copies.items()}
    if gaps.get(0, 0) > min(gaps.values()):  # as mice and Stata stack them
        warn("Imputation 0 is the incomplete original, and is left out.")
        del copies[0]
    return list(copies.values())


def run_many(request: Request) -> None:
    data = inputs.read_data(request)
    given = {k: v for k, v in inputs.model_keywords(request, data).items() if v is not None}
    fits = fit_many(
        inputs.formula_for(request, data),
        data,
        by=inputs.column(request, "groups", data),
        reference=None if request.reference is None else decoded(request.reference),
        **given,
    )
    report = effects.of_many(fits, request.confidence)
    if request.format == "json":
        text = output.as_json({**fits.counts, "rows": output.records(report.table)})
    else:
        text = output.render(report, request.format)
    write(text, as_file=request.format != "text")


def _saved_model_and_rows(request: Request) -> tuple[Fit, pd.DataFrame]:
    from jaxlogit.storage.saving import load

    fit = load(str(request.model))
    model, marks = fit._fitted.model, fit._fitted.figures.get("missing marks", ())
    new = inputs.read_data(replace(request, missing=request.missing or marks))
    read = [*predictors(model), *offset_columns(model), model.family.outcome.name]
    # The file may spell a name in another case, as the formula may.
    found = {name: match_name(name, new.columns) for name in read}
    return fit, new.assign(**{name: new[own] for name, own in found.items() if own in new.columns})


def run_evaluate(request: Request) -> None:
    fit, new = _saved_model_and_rows(request)
    family = fit._fitted.model.family
    if not family.has_event or (fit._fitted.estimate.sample.has_trials and not request.outcome):
        raise DataError("evaluate needs a model and an outcome with two values, one in each row.")
    name = inputs.column(request, "outcome", new) or family.outcome.name
    if name not in new.columns:
        raise DataError(f"{request.file} has no column {name!r}. Name the outcome with --outcome.")
    y, weights = column_of(new, name), inputs.column(request, "freq_weights", new)
    if not (known := y.notna().to_numpy()).all():
        warn(f"Dropped {np.sum(~known):,} of {len(new):,} rows, which have no outcome.")
    new, y = new.loc[known], y.loc[known]
    result = evaluate(
        y,
        fit.predict_proba(new),
        event=fit.classes[1],
        weights=None if weights is None else column_of(new, weights),
        level=request.confidence,
    )
    if request.format == "json":
        text = output.as_json(output.evaluation_document(result))
    else:
        text = output.render(output.evaluation_report(result), request.format)
    write(text, as_file=request.format != "text")
    if request.plot is not None:
        draw_evaluation(request, result)


def run_predict(request: Request) -> None:
    fit, new = _saved_model_and_rows(request)
    if request.threshold is not None and not fit._fitted.model.family.has_event:
        raise UsageError("--threshold is for an outcome with two values.")
    predictions = _predictions(request, fit, new)
    if request.format == "json":
        text = output.as_json({"predictions": output.records(predictions)})
    else:
        text = output.render(output.prediction_report(predictions, request), request.format)
    write(text, as_file=request.format != "text")


def run_table(request: Request) -> None:
    data = inputs.read_data(request)
    report = odds_ratio_table(
        inputs.formula_for(request, data),
        data,
        per=inputs.units(request, data, data.columns),
        method=request.fit_method,
        level=request.confidence,
        penalty=_penalty(request),
        **inputs.wording(request, data),
        **inputs.model_keywords(request, data),
    )
    if request.format == "json":
        text = output.as_json(output.table_document(request, report))
    else:
        text = output.render(report, request.format)
    write(text, as_file=request.format != "text")


def _penalty(request: Request) -> Any:
    match request.penalty:
        case "firth":
            return Firth()
        case "l1":
            return L1(request.alpha, standardize=request.standardize)
        case "l2":
            return L2(request.alpha, standardize=request.standardize)
        case "elasticnet":
            ratio = 0.5 if request.l1_ratio is None else request.l1_ratio
            return ElasticNet(request.alpha, ratio, standardize=request.standardize)
    return None


def _predictions(request: Request, model: Fit, new: pd.DataFrame) -> pd.DataFrame:
    try:
        chances = model.predict_proba(new, population=request.population)
        if model._fitted.model.family.outcome.is_number and request.threshold is None:
            return pd.DataFrame({"mean": chances}, new.index).rename_axis("row")
        threshold = 0.5 if request.threshold is None else request.threshold
        labels = model.predict(new, threshold, population=request.population)
    except DataError as error:
        raise DataError(
            f"In {request.file if request.model else 'the --predict file'}: {error}"
        ) from None
    if isinstance(chances, pd.DataFrame):
        table = chances.add_prefix("probability_")
    else:
        table = pd.DataFrame({"probability": chances}, new.index)
    if incomplete := int(np.isnan(table.to_numpy()).any(axis=1).sum()):
        warn(f"No prediction for {incomplete:,} of {len(new):,} new rows, for missing values.")
    return table.assign(prediction=pd.Series(labels, new.index, object)).rename_axis("row")
