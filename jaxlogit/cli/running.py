"""What the commands do, with everything that can be refused done before the bootstrap."""

import functools
from dataclasses import replace
from typing import Any

import pandas as pd
from jax.scipy import stats

from jaxlogit.api.fit import fit
from jaxlogit.api.fit_many import fit_many
from jaxlogit.api.pool import pool
from jaxlogit.api.result import Fit, load
from jaxlogit.api.table import model_table, odds_ratio_table
from jaxlogit.cli import further_tables, inputs, output, predicting, scoring
from jaxlogit.cli.declarations import PenaltyOptions
from jaxlogit.cli.drawing import draw, draw_evaluation, draw_reports, draw_residuals
from jaxlogit.cli.imputations import copies
from jaxlogit.cli.invocation import Invocation, UsageError
from jaxlogit.cli.streams import decoded, write
from jaxlogit.core.penalties import L1, L2, ElasticNet, Firth
from jaxlogit.errors import DataError
from jaxlogit.files.reading import File
from jaxlogit.names import listing, match_case, nearest
from jaxlogit.reports.labels import Labels
from jaxlogit.reports.report import Report


def run_fit(asked: Invocation) -> None:
    data = inputs.read_data(asked)
    formula = inputs.formula_for(asked, data)
    strata = inputs.column(asked.sampling.strata, "strata", data)
    model = _fitted(asked, formula, data, _imputed(asked, data))
    slopes = [name for name in model.coef.index if name != "Intercept"]
    if not slopes and (asked.terms.per or asked.output.plot):
        raise DataError("The model has no predictor, so no odds ratio for --per or --plot.")
    per = inputs.units(asked, data, slopes)
    for name in (name for name in per if name not in slopes):
        hint = nearest(name, slopes) or f" It has {listing(slopes)}."
        raise DataError(f"The model has no odds ratio named {name!r}, which --per needs.{hint}")
    new = predictions = None
    if asked.output.predict is not None:
        new = inputs.read_new(asked, data.columns, model._fitted)
    if new is not None and not (asked.output.intervals and asked.intervals.bootstrap):
        predictions = predicting.predictions(asked, model, *new)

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
        if new is not None and asked.output.intervals:
            predictions = predicting.predictions(asked, resamples, *new)
    else:
        report = model.summary(fit_method, level, per, **wording)

    further = further_tables.tables(asked, model if resamples is None else resamples, data)

    if asked.output.format == "json":
        document = output.fit_document(asked, formula, model, resamples, report, per)
        document |= {key: further_tables.document(each) for key, each in further.items()}
        if (
            "odds_ratios_of" in further
            and (tests := further["odds_ratios_of"].joint_tests) is not None
        ):
            document["interaction_tests"] = output.records(tests)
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
    if asked.output.plot is not None and asked.effects.has_intervals:
        draw_reports(asked, further.values())
    elif asked.output.plot is not None:
        draw(asked, model if resamples is None else resamples, per, wording)
    if asked.output.residual_plot is not None:
        draw_residuals(asked, model, wording)


def _imputed(asked: Invocation, data: pd.DataFrame) -> list[pd.DataFrame] | None:
    numbering = inputs.column(asked.source.imputation, "imputation", data)
    return None if numbering is None else copies(data, numbering)


def _fitted(
    asked: Invocation, formula: str, data: pd.DataFrame, imputed: list[pd.DataFrame] | None
) -> Fit:
    fit_to = functools.partial(
        fit,
        formula,
        penalty=_penalty(asked.penalty),
        prior=_prior(asked.penalty),
        **inputs.fit_keywords(asked, data),
    )
    return fit_to(data) if imputed is None else pool(map(fit_to, imputed))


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


def run_evaluate(asked: Invocation) -> None:
    source = asked.source
    fits = [load(path) for path in (source.model, source.compare) if path is not None]
    result, *others = scoring.evaluations(asked, fits, File.open(source.file))
    further = {}
    if "threshold" in asked.output.given:
        further["at_threshold"] = result.at_threshold(asked.output.threshold).report()
    for other in others:
        report, which = result.compare(other).report(), f"{source.model} minus {source.compare}"
        further["comparison"] = replace(report, heading=(*report.heading, which))
    if asked.output.format == "json":
        document = output.evaluation_document(result)
        document |= {key: each.table.to_dict("index") for key, each in further.items()}
        text = output.as_json(document)
    else:
        scores = result.report()
        if further and asked.output.format == "csv":  # which would hold the further tables alone
            further = {"scores": scores, **further}
        text = output.render_all(scores, further, asked.output.format)
    write(text, as_file=asked.output.format != "text")
    if asked.output.plot is not None:
        draw_evaluation(asked, [result, *others])


def run_predict(asked: Invocation) -> None:
    if "level" in asked.intervals.given and not asked.output.intervals:
        raise UsageError("--level needs --intervals.")
    fit, file = load(str(asked.source.model)), File.open(asked.source.file)
    if "threshold" in asked.output.given and not fit._fitted.model.family.has_event:
        raise UsageError("--threshold is for an outcome with two values.")
    if asked.output.intervals and fit._fitted.estimate.cov_kind is None:
        raise DataError(
            "A penalised model has intervals only from its bootstrap, which is not saved. "
            "Use jaxlogit fit with --predict NEW --intervals --bootstrap 2000."
        )
    new = inputs.rows_for(fit._fitted, asked, file)
    predictions = predicting.predictions(asked, fit, new, inputs.kept_columns(asked, file, new))
    if asked.output.format == "json":
        text = output.as_json({"predictions": output.records(predictions)})
    else:
        text = output.render(output.prediction_report(predictions, asked), asked.output.format)
    write(text, as_file=asked.output.format != "text")


def run_table(asked: Invocation) -> None:
    data = inputs.read_data(asked)
    report = odds_ratio_table(
        inputs.formula_for(asked, data),
        _imputed(asked, data) or data,
        per=inputs.units(asked, data, data.columns),
        method=asked.intervals.fit_method,
        level=asked.intervals.level,
        penalty=_penalty(asked.penalty),
        **inputs.wording(asked, data),
        **inputs.fit_keywords(asked, data),
    )
    _publish(asked, report)


def run_models(asked: Invocation) -> None:
    data, intervals = inputs.read_data(asked), asked.intervals
    imputed, wording = _imputed(asked, data), inputs.wording(asked, data)
    formulas = [match_case(decoded(formula), data.columns) for formula in asked.source.formulas]
    fits: list[Any] = [_fitted(asked, formula, data, imputed) for formula in formulas]
    per = inputs.units(asked, data, [name for each in fits for name in each.coef.index])
    if intervals.bootstrap:
        strata = inputs.column(asked.sampling.strata, "strata", data)
        strata = None if asked.sampling.is_survey else strata
        fits = [f.bootstrap(intervals.bootstrap, seed=intervals.seed, strata=strata) for f in fits]
    names = [decoded(name) for name in asked.source.name]
    report = model_table(
        dict(zip(names, fits, strict=True)) if names else fits,
        per=per,
        method=intervals.bootstrap_method or intervals.fit_method,
        level=intervals.level,
        **wording,
    )
    _publish(asked, report)


def _publish(asked: Invocation, report: Report) -> None:
    if asked.output.format == "json":
        text = output.as_json(output.table_document(asked, report))
    else:
        text = output.render(report, asked.output.format)
    write(text, as_file=asked.output.format != "text")
    if asked.output.plot is not None:
        draw_reports(asked, [report])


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


def _prior(options: PenaltyOptions) -> Any:
    if options.prior is None:
        return None
    distribution = stats.cauchy if options.prior == "cauchy" else stats.norm

    def prior(b: Any) -> Any:
        return distribution.logpdf(b.slopes, scale=options.prior_scale).sum()

    prior.__name__ = f"{options.prior} with scale {options.prior_scale:g}"
    return prior
