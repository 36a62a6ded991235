"""What the commands do, with everything that can be refused done before the bootstrap."""

import functools
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.api.fit import fit
from jaxlogit.api.fit_many import fit_many
from jaxlogit.api.pool import pool
from jaxlogit.api.result import Fit
from jaxlogit.api.table import odds_ratio_table
from jaxlogit.cli import further_tables, inputs, output
from jaxlogit.cli.declarations import PenaltyOptions
from jaxlogit.cli.drawing import draw, draw_evaluation, draw_residuals
from jaxlogit.cli.imputations import copies
from jaxlogit.cli.invocation import Invocation, UsageError
from jaxlogit.cli.streams import write
from jaxlogit.core.penalties import L1, L2, ElasticNet, Firth
from jaxlogit.data.crossed import crossed
from jaxlogit.data.frames import column_of
from jaxlogit.errors import DataError, warn
from jaxlogit.evaluation.evaluate import evaluate
from jaxlogit.inference.prediction import offset_columns, predictors
from jaxlogit.names import listing, match_name, nearest
from jaxlogit.reports.labels import Labels


def run_fit(asked: Invocation) -> None:
    data = inputs.read_data(asked)
    formula = inputs.formula_for(asked, data)
    strata = inputs.column(asked.sampling.strata, "strata", data)
    fit_to = functools.partial(
        fit, formula, penalty=_penalty(asked.penalty), **inputs.fit_keywords(asked, data)
    )
    numbering = inputs.column(asked.source.imputation, "imputation", data)
    model = fit_to(data) if numbering is None else pool(map(fit_to, copies(data, numbering)))
    slopes = [name for name in model.coef.index if name != "Intercept"]
    if not slopes and (asked.terms.per or asked.output.plot):
        raise DataError("The model has no predictor, so no odds ratio for --per or --plot.")
    per = inputs.units(asked, data, slopes)
    for name in (name for name in per if name not in slopes):
        hint = nearest(name, slopes) or f" It has {listing(slopes)}."
        raise DataError(f"The model has no odds ratio named {name!r}, which --per needs.{hint}")
    predictions = None
    if asked.output.predict is not None:
        new = inputs.read_new(asked, data.columns, model._fitted)
        predictions = _predictions(asked, model, new)

    intervals, wording = asked.intervals, inputs.wording(asked, data)
    level, fit_method = intervals.level, intervals.fit_method
    resamples = None
    if intervals.bootstrap:
        named = Labels(model._fitted.model, wording["labels"])
        named.chosen(list(model._fitted.model.index), wording["terms"])
        strata = None if asked.sampling.is_survey else strata
        resamples = model.bootstrap(intervals.bootstrap, seed=intervals.seed, strata=strata)
        method = intervals.bootstrap_method
        report = resamples.summary(method, level, per, fit_method=fit_method, **wording)
    else:
        report = model.summary(fit_method, level, per, **wording)

    further = further_tables.tables(asked, model if resamples is None else resamples, data)

    if asked.output.format == "json":
        document = output.fit_document(asked, formula, model, resamples, report, per)
        document |= {key: further_tables.document(each) for key, each in further.items()}
        if predictions is not None:
            document["predictions"] = output.records(predictions)
        text = output.as_json(document)
    else:
        if predictions is not None:
            further["predictions"] = output.prediction_report(predictions, asked)
        text = output.render_all(report, further, asked.output.format)
    if asked.output.save is not None:
        if asked.reading.missing:  # so that a mark such as -99 is never predicted from
            model._fitted.cache["missing marks"] = tuple(asked.reading.missing)
        model.save(asked.output.save, groups=asked.output.save_groups)
    write(text, as_file=asked.output.format != "text")
    if asked.output.plot is not None:
        draw(asked, model if resamples is None else resamples, per, wording)
    if asked.output.residual_plot is not None:
        draw_residuals(asked, model, wording)


def run_many(asked: Invocation) -> None:
    data = inputs.read_data(asked)
    keywords = inputs.fit_keywords(asked, data)
    by = inputs.column(asked.source.groups, "groups", data)
    fits = fit_many(inputs.formula_for(asked, data), data, by=by, **keywords)
    report = further_tables.of_many(fits, asked.intervals.level)
    if asked.output.format == "json":
        text = output.as_json({**fits.counts, "rows": output.records(report.table)})
    else:
        text = output.render(report, asked.output.format)
    write(text, as_file=asked.output.format != "text")


def _saved_model_and_rows(asked: Invocation) -> tuple[Fit, pd.DataFrame]:
    from jaxlogit.api.result import load

    fit = load(str(asked.source.model))
    model, marks = fit._fitted.model, fit._fitted.cache.get("missing marks", ())
    new = inputs.read_data(asked, marks, fit._fitted)
    read = [*predictors(model), *offset_columns(model), model.family.outcome.name]
    read += filter(None, [model.family.structure.within])
    # The file may spell a name in another case, as the formula may.
    found = {name: match_name(name, new.columns) for name in read}
    return fit, new.assign(**{name: new[own] for name, own in found.items() if own in new.columns})


def run_evaluate(asked: Invocation) -> None:
    fit, new = _saved_model_and_rows(asked)
    family = fit._fitted.model.family
    outcome, has_trials = asked.source.outcome, fit._fitted.estimate.sample.has_trials
    if not family.has_event or (has_trials and not outcome):
        raise DataError("evaluate needs a model and an outcome with two values, one in each row.")
    name = inputs.column(outcome, "outcome", new) or family.outcome.name
    if name not in new.columns:
        file = asked.source.file
        raise DataError(f"{file} has no column {name!r}. Name the outcome with --outcome.")
    y = column_of(new, name)
    counts = inputs.column(asked.sampling.freq_weights, "freq_weights", new)
    weights = inputs.column(asked.sampling.sampling_weights, "sampling_weights", new)
    if not (known := y.notna().to_numpy()).all():
        warn(f"Dropped {np.sum(~known):,} of {len(new):,} rows, which have no outcome.")
    new, y = new.loc[known], y.loc[known]
    ways = inputs.fit_keywords(asked, new).get("cluster", [])
    clusters = [crossed(way, new, "cluster") for way in ([ways] if isinstance(ways, str) else ways)]
    if not clusters and (fit._fitted.estimate.sample.n_clusters or family.structure.within):
        warn(
            "The model was fitted to clusters of rows, but these intervals take each row as "
            "independent. If these rows have clusters too, name their column with --cluster."
        )
    result = evaluate(
        y,
        fit.predict_proba(new, population=asked.output.population),
        event=fit.classes[1],
        freq_weights=None if counts is None else column_of(new, counts),
        sampling_weights=None if weights is None else column_of(new, weights),
        cluster=clusters or None,
        level=asked.intervals.level,
    )
    if asked.output.format == "json":
        text = output.as_json(output.evaluation_document(result))
    else:
        text = output.render(output.evaluation_report(result), asked.output.format)
    write(text, as_file=asked.output.format != "text")
    if asked.output.plot is not None:
        draw_evaluation(asked, result)


def run_predict(asked: Invocation) -> None:
    fit, new = _saved_model_and_rows(asked)
    if "threshold" in asked.output.given and not fit._fitted.model.family.has_event:
        raise UsageError("--threshold is for an outcome with two values.")
    predictions = _predictions(asked, fit, new)
    if asked.output.format == "json":
        text = output.as_json({"predictions": output.records(predictions)})
    else:
        text = output.render(output.prediction_report(predictions, asked), asked.output.format)
    write(text, as_file=asked.output.format != "text")


def run_table(asked: Invocation) -> None:
    data = inputs.read_data(asked)
    report = odds_ratio_table(
        inputs.formula_for(asked, data),
        data,
        per=inputs.units(asked, data, data.columns),
        method=asked.intervals.fit_method,
        level=asked.intervals.level,
        penalty=_penalty(asked.penalty),
        **inputs.wording(asked, data),
        **inputs.fit_keywords(asked, data),
    )
    if asked.output.format == "json":
        text = output.as_json(output.table_document(asked, report))
    else:
        text = output.render(report, asked.output.format)
    write(text, as_file=asked.output.format != "text")


def _penalty(options: PenaltyOptions) -> Any:
    match options.penalty:
        case "firth":
            return Firth()
        case "l1":
            return L1(options.alpha, standardize=options.standardize)
        case "l2":
            return L2(options.alpha, standardize=options.standardize)
        case "elasticnet":
            return ElasticNet(options.alpha, options.l1_ratio, standardize=options.standardize)
    return None


def _predictions(asked: Invocation, model: Fit, new: pd.DataFrame) -> pd.DataFrame:
    try:
        chances = model.predict_proba(new, population=asked.output.population)
        if model._fitted.model.family.outcome.is_number and "threshold" not in asked.output.given:
            return pd.DataFrame({"mean": chances}, new.index).rename_axis("row")
        labels = model.predict(new, asked.output.threshold, population=asked.output.population)
    except DataError as error:
        file = asked.source.file if asked.source.model else "the --predict file"
        raise DataError(f"In {file}: {error}") from None
    if isinstance(chances, pd.DataFrame):
        table = chances.add_prefix("probability_")
    else:
        table = pd.DataFrame({"probability": chances}, new.index)
    if incomplete := int(np.isnan(table.to_numpy()).any(axis=1).sum()):
        warn(f"No prediction for {incomplete:,} of {len(new):,} new rows, for missing values.")
    return table.assign(prediction=pd.Series(labels, new.index, object)).rename_axis("row")
