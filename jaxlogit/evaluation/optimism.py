"""How much better a model looks on the rows it was fitted to, by the .632+ bootstrap.

Each refit is scored only on the rows that its resample left out, since a flexible model can learn
the others by heart. But it has seen only 63.2% of the rows, and does worse than the fit itself
would. So that score is mixed with the apparent one, which counts for less the more the model
overfits. See Efron and Tibshirani (1997), Improvements on cross-validation.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from jaxlogit.core.status import Status
from jaxlogit.data.chunks import weights_of
from jaxlogit.errors import DataError
from jaxlogit.evaluation.recalibration import MEASURES, performance
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.resamples import plans
from jaxlogit.inference.resamples.schemes import Population
from jaxlogit.runtime.threads import batches, in_threads

AUC, SLOPE = MEASURES.index("auc"), MEASURES.index("calibration_slope")
SEEN = 1 - np.exp(-1)  # the share of the rows that a resample holds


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

    def score_unseen(some: slice) -> np.ndarray:
        unseen = _left_out(plan.group, plan.weighting(range(n_resamples)[some]))
        with np.errstate(all="ignore"):
            return performance(rows.y, log_odds(coefs[some]), unseen)

    runs = batches(n_resamples, 200.0 * len(rows.y), 2**24)
    scores = np.concatenate(list(in_threads(score_unseen, runs)))
    # Among a few rows the slope can be as large as it likes, so it takes the median.
    scores[scores[:, AUC] == 1, SLOPE], scores[scores[:, AUC] == 0, SLOPE] = np.inf, -np.inf
    # A separated resample predicts 0 or 1, whose log-odds are infinite and have no slope.
    scores[refits.status == Status.SEPARATED, SLOPE] = np.nan
    known = pd.DataFrame(scores)
    with np.errstate(invalid="ignore"):  # slopes of both infinities have no mean
        unseen = np.array(known.mean().where(known.columns != SLOPE, known.median()))
    unseen[np.isinf(unseen)] = np.nan  # the unseen rows are mostly too few to overlap

    z, weights = log_odds(fitted.estimate.coef[None]), weights_of(rows)
    apparent = performance(rows.y, z, weights)[0]
    corrected = _mixed(apparent, unseen, _without_skill(rows.y, expit(z[0]), weights))
    if not model.is_shrunk and apparent[SLOPE] > 0 and unseen[SLOPE] > 0:
        # The slope's reciprocal grows with the coefficients' noise, of which a refit has twice as
        # much as the fit. So the fit's lies halfway between the apparent and the unseen.
        corrected[SLOPE] = 2 / (1 / apparent[SLOPE] + 1 / unseen[SLOPE])
    columns = {"apparent": apparent, "optimism": apparent - corrected, "corrected": corrected}
    return pd.DataFrame(columns | {"n_resamples": known.count().to_numpy()}, pd.Index(MEASURES))


def _left_out(group: Population, weights: np.ndarray) -> np.ndarray:
    """The weight of each row that is not in each resample."""
    copies = group.counts if group.unit is None else group.counts[group.unit]
    # Each draw of a row that stands for c copies misses any one of them with a chance of 1 − 1/c.
    return weights_of(group.rows) * (1 - 1 / copies) ** (weights / group.copy_weights)


def _without_skill(y: np.ndarray, p: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The `MEASURES` that these predictions would have if they were unrelated to the outcomes."""
    share = np.average(y, weights=weights)
    brier = np.average(share * (1 - p) ** 2 + (1 - share) * p**2, weights=weights)
    return np.array([0.5, brier, 0])


def _mixed(apparent: np.ndarray, unseen: np.ndarray, without_skill: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        overfitting = np.clip((apparent - unseen) / (apparent - without_skill), 0, 1)
        mixed = apparent + (unseen - apparent) * SEEN / (1 - (1 - SEEN) * overfitting)
    # A fit that ranks its own rows perfectly has no apparent slope.
    return np.where(np.isfinite(mixed), mixed, unseen)
