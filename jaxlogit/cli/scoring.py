"""Saved models' predictions for the rows of a file, scored against its outcomes."""

import numpy as np
import pandas as pd

from jaxlogit.api.result import Fit
from jaxlogit.cli import inputs
from jaxlogit.cli.invocation import Invocation
from jaxlogit.data.crossed import crossed
from jaxlogit.data.frames import column_of
from jaxlogit.errors import DataError, warn
from jaxlogit.evaluation.evaluate import evaluate
from jaxlogit.evaluation.evaluation import Evaluation
from jaxlogit.files.reading import File


def evaluations(asked: Invocation, fits: list[Fit], file: File) -> list[Evaluation]:
    """Each model's, on the rows that have an outcome and a prediction from every model."""
    tables = [inputs.rows_for(fit._fitted, asked, file) for fit in fits]
    outcomes = [_outcome(asked, fit, new) for fit, new in zip(fits, tables, strict=True)]
    known = np.logical_and.reduce([y.notna().to_numpy() for y in outcomes])
    if not known.all():
        warn(f"Dropped {np.sum(~known):,} of {len(known):,} rows, which have no outcome.")
    new = tables[0].loc[known]
    counts = inputs.column(asked.sampling.freq_weights, "freq_weights", new)
    weights = inputs.column(asked.sampling.sampling_weights, "sampling_weights", new)
    ways = inputs.fit_keywords(asked, new).get("cluster", [])
    clusters = [crossed(way, new, "cluster") for way in ([ways] if isinstance(ways, str) else ways)]

    structures = [fit._fitted.model.family.structure for fit in fits]
    has_clusters = any(fit._fitted.estimate.sample.n_clusters for fit in fits)
    if not clusters and (has_clusters or any(each.within for each in structures)):
        warn(
            "The model was fitted to clusters of rows, but these intervals take each row as "
            "independent. If these rows have clusters too, name their column with --cluster."
        )
    # A model without random effects predicts for the population already, and may be compared.
    any_mixed = any(each.effects for each in structures)
    risks = np.array(
        [
            fit.predict_proba(
                rows.loc[known],
                population=asked.output.population and bool(structure.effects or not any_mixed),
            )
            for fit, rows, structure in zip(fits, tables, structures, strict=True)
        ]
    )
    risks[:, np.isnan(risks).any(axis=0)] = np.nan
    return [
        evaluate(
            y.loc[known],
            probability,
            event=fit.classes[1],
            freq_weights=None if counts is None else column_of(new, counts),
            sampling_weights=None if weights is None else column_of(new, weights),
            cluster=clusters or None,
            level=asked.intervals.level,
        )
        for fit, y, probability in zip(fits, outcomes, risks, strict=True)
    ]


def _outcome(asked: Invocation, fit: Fit, new: pd.DataFrame) -> pd.Series:
    family, outcome = fit._fitted.model.family, asked.source.outcome
    if not family.has_event:
        raise DataError("evaluate needs a model and an outcome with two values, one in each row.")
    if fit._fitted.estimate.sample.has_trials and not outcome:
        raise DataError(
            "evaluate needs an outcome with two values, one in each row, but this model's counts "
            "events out of trials. Name such a column with --outcome, and give any counts of "
            "those rows with --freq-weights."
        )
    name = inputs.column(outcome, "outcome", new) or family.outcome.name
    if name not in new.columns:
        file = asked.source.file
        raise DataError(f"{file} has no column {name!r}. Name the outcome with --outcome.")
    return column_of(new, name)
