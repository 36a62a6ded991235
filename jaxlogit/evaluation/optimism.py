"""Harrell's optimism correction: how much better a model looks on the rows it was fitted to."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logit

from jaxlogit.core.status import Status
from jaxlogit.data.chunks import weights_of
from jaxlogit.errors import DataError
from jaxlogit.evaluation.recalibration import MEASURES, performance
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.resamples import plans
from jaxlogit.runtime.threads import batches, in_threads


def validate(fitted: Fitted, n_resamples: int, seed: int, strata: Any) -> pd.DataFrame:
    model = fitted.model
    if model.family.outcome.is_number or fitted.rows("The bootstrap").group is not None:
        raise DataError("validate() is for independent rows with a binary outcome.")
    if not model.family.has_event:
        raise DataError(
            "validate() is for a binary outcome. For softmax, cross-validate with jl.fit_path."
        )
    if fitted.data is not None and (survey := fitted.data.strata) is not None:
        # Overfitting does not shrink with the population, so units are drawn as if replaced.
        survey = survey._replace(fractions=0 * survey.fractions)
        fitted = replace(fitted, data=replace(fitted.data, strata=survey))
    plan = plans.drawn(fitted, n_resamples, seed, strata=strata)
    refits = plans.run(fitted, plan)
    rows, coefs = plan.group.rows, refits.far()

    def log_odds(coefs: np.ndarray) -> np.ndarray:
        # Rounding inside a matrix product can part equal rows, which the AUC must see as ties.
        z = model.predictors(rows.X, coefs, rows.offset).round(10)
        if (family := model.family).scale == "odds":
            return z[:, 0] if family.has_odds else [-1, 1] @ family.log_chances(z)
        return logit(np.clip(family.means(family.log_chances(z))[:, 1], 1e-12, 1 - 1e-12))

    apparent = performance(rows.y, log_odds(fitted.estimate.coef[None]), weights_of(rows))[0]
    is_clustered, slope = plan.group.unit is not None, MEASURES.index("calibration_slope")

    def gap(some: slice) -> np.ndarray:
        predicted, weights = log_odds(coefs[some]), plan.weighting(range(n_resamples)[some])
        if is_clustered:
            # A model can learn whole clusters by heart, and 63% of the original ones are in each
            # resample. So it is scored only on the others.
            unseen = (weights == 0) * weights_of(rows)
            with np.errstate(all="ignore"):
                return apparent - performance(rows.y, predicted, unseen)
        own, original = (performance(rows.y, predicted, w) for w in (weights, weights_of(rows)))
        return own - original

    gaps = np.concatenate(list(in_threads(gap, batches(n_resamples, 200.0 * len(rows.y), 2**24))))
    # A separated resample predicts 0 or 1, whose log-odds are infinite and have no slope.
    gaps[refits.status == Status.SEPARATED, slope] = np.nan

    known = np.ma.masked_invalid(gaps)
    optimism = np.ma.filled(known.mean(axis=0), np.nan)
    if is_clustered:  # the slope in a few clusters can be as large as it likes
        optimism[slope] = np.ma.filled(np.ma.median(known[:, slope]), np.nan)
    columns = {"apparent": apparent, "optimism": optimism, "corrected": apparent - optimism}
    return pd.DataFrame(columns | {"n_resamples": known.count(axis=0)}, pd.Index(MEASURES))
