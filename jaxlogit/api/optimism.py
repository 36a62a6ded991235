"""Harrell's optimism correction: how much better a model looks on the rows it was fitted to."""

from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.api import resamples
from jaxlogit.api.fitted import Fitted
from jaxlogit.core.status import Status
from jaxlogit.data.chunks import weights_of
from jaxlogit.errors import DataError
from jaxlogit.evaluation.validation import MEASURES, performance
from jaxlogit.fitting import by_row
from jaxlogit.runtime import threads as batches


def validate(fitted: Fitted, n_resamples: int, seed: int, strata: Any) -> pd.DataFrame:
    if fitted.spec.n_classes is not None:
        raise DataError(
            "validate() is for a binary outcome. For softmax, cross-validate with jl.fit_path."
        )
    plan = resamples.drawn(fitted, n_resamples, seed, strata=strata)
    refits = resamples.run(fitted, plan)
    rows, coefs = plan.group.rows, refits.far()
    offset = None if rows.offset is None else rows.offset[:, None]

    def log_odds(coefs: np.ndarray) -> np.ndarray:
        # Rounding inside a matrix product can part equal rows, which the AUC must see as ties.
        z = by_row.linear_predictor(rows.X, coefs.T, offset).T.round(10)
        return (by_row.log_chances(fitted.spec.loss, z.ravel()) @ [-1, 1]).reshape(z.shape)

    length = batches.batch_size(n_resamples, 200.0 * len(rows.y))
    gaps = []
    for start in range(0, n_resamples, length):
        numbers = np.minimum(np.arange(start, start + length), n_resamples - 1)
        predicted = log_odds(coefs[numbers])
        weights = np.asarray(plan.weighting(numbers))[:, : len(rows.y)]
        own, original = (performance(rows.y, predicted, w) for w in (weights, weights_of(rows)))
        gaps.append(own - original)
    gaps = np.concatenate(gaps)[:n_resamples]
    # A separated resample predicts 0 or 1, whose log-odds are infinite and have no slope.
    gaps[refits.status == Status.SEPARATED, MEASURES.index("calibration_slope")] = np.nan

    known = np.ma.masked_invalid(gaps)
    apparent = performance(rows.y, log_odds(fitted.coef[None]), weights_of(rows))[0]
    optimism = np.ma.filled(known.mean(axis=0), np.nan)
    columns = {"apparent": apparent, "optimism": optimism, "corrected": apparent - optimism}
    return pd.DataFrame(columns | {"n_resamples": known.count(axis=0)}, pd.Index(MEASURES))
