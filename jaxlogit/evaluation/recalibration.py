"""Logistic fits of the outcome to predictions, for one set of predictions or many."""

import numpy as np
from scipy.special import expit

from jaxlogit.core.likelihood import row_information
from jaxlogit.core.losses import LOGISTIC
from jaxlogit.core.matrix import Dense
from jaxlogit.core.objective import Objective
from jaxlogit.core.solvers import newton
from jaxlogit.core.units.rows import Rows
from jaxlogit.evaluation import scores
from jaxlogit.runtime.precision import in_float64

MEASURES = ("auc", "brier", "calibration_slope")


@in_float64
def recalibrate(
    columns: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    offset: np.ndarray | None = None,
    start: np.ndarray | None = None,
    max_steps: int = newton.MAX_STEPS,
    tolerance: float | None = None,
) -> newton.State:
    """The rows are the last axis. `columns` and `weights` may have a batch axis first."""
    rows = Rows(Dense(columns), y[None], weights, None if offset is None else offset[None])
    scale, loss = np.abs(columns).max(axis=-1), LOGISTIC
    objective = Objective(
        (rows,), weights.sum(axis=-1), loss, np.ones(scale.shape[-1], bool), scale
    )
    return newton.minimize(
        objective, np.zeros_like(scale) if start is None else start, max_steps, tolerance
    )


@in_float64
def total_information(
    columns: np.ndarray, coef: np.ndarray, weights: np.ndarray, offset: np.ndarray | None
) -> np.ndarray:
    """XᵀWX at `coef`, where autodiff gives the IRLS weights."""
    z = coef @ columns + (0 if offset is None else offset)
    irls_weights = row_information(LOGISTIC, z[None])[0, 0]
    return (columns * (weights * irls_weights)) @ columns.T


def performance(y: np.ndarray, log_odds: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`MEASURES` for each row of `log_odds` and `weights`. NaN where one does not exist."""
    weights = np.broadcast_to(weights, log_odds.shape).astype(float)
    center = np.median(log_odds[:, :: 1 + len(y) // 64], axis=1, keepdims=True)
    with np.errstate(invalid="ignore"):
        columns = np.stack([np.ones_like(log_odds), log_odds - center], axis=1)
    calibrated = np.hstack([center, np.ones_like(center)])
    end = recalibrate(columns, y, weights, start=calibrated, max_steps=40)
    slopes = np.where(end.status == 0, end.coef[:, 1], np.nan)
    brier = scores.brier(y, expit(log_odds), weights)
    return np.column_stack([scores.auc(y, log_odds, weights), brier, slopes])
