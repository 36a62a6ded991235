"""Scores of predicted probabilities, for one set of predictions or thousands at once.

y is 0 or 1, with shape (rows,). `p` and `weights` have shape (..., rows), their leading axes
broadcast, and the result has shape (...). A row of zero weight counts for nothing, whatever its p.
A score that does not exist is NaN. Nothing is validated here.
"""

import numpy as np
from numpy.typing import ArrayLike


def log_loss(y: ArrayLike, p: ArrayLike, weights: ArrayLike | None = None) -> np.ndarray:
    """The mean of −log(probability of what happened): infinite if that was called impossible.

    >>> log_loss([0, 1], [[0.5, 0.5], [0.0, 1.0], [1.0, 1.0]]).round(4)
    array([0.6931, 0.    ,    inf])
    """
    return _mean(log_losses(y, p), weights)


def log_losses(y: ArrayLike, p: ArrayLike) -> np.ndarray:
    p = np.asarray(p, float)
    with np.errstate(divide="ignore"):
        return 0.0 - np.where(np.asarray(y) == 1, np.log(p), np.log1p(-p))


def brier(y: ArrayLike, p: ArrayLike, weights: ArrayLike | None = None) -> np.ndarray:
    """The mean squared error of the probabilities."""
    return _mean(squared_errors(y, p), weights)


def squared_errors(y: ArrayLike, p: ArrayLike) -> np.ndarray:
    return (np.asarray(p, float) - np.asarray(y)) ** 2


def accuracy(y: ArrayLike, p: ArrayLike, weights: ArrayLike | None = None) -> np.ndarray:
    """The share of rows that are right when p ≥ 0.5 predicts the event."""
    p = np.asarray(p, float)
    return _mean(np.where(np.isnan(p), np.nan, (p >= 0.5) == np.asarray(y)), weights)


def auc(y: ArrayLike, p: ArrayLike, weights: ArrayLike | None = None) -> np.ndarray:
    """The chance that an event outranks a non-event, a tie counting half. Any score serves as p.

    >>> auc([0, 0, 1, 1], [0.1, 0.4, 0.4, 0.8], weights=[[1, 1, 1, 1], [1, 0, 1, 1], [0, 0, 1, 1]])
    array([0.875, 1.   ,   nan])
    """
    p = np.asarray(p, float)
    weights = np.ones(p.shape[-1]) if weights is None else np.asarray(weights, float)
    order = np.argsort(p, axis=-1)  # before broadcasting: predictions that are shared sort once
    ranked_weights = _take(weights, order)
    events = ranked_weights * np.asarray(y)[order]
    others = ranked_weights - events

    others_up_to = np.cumsum(others, axis=-1)
    first, last = _ends_of_ties(_take(p, order))
    outranked = (_take(others_up_to - others, first) + _take(others_up_to, last)) / 2
    with np.errstate(invalid="ignore"):
        area = (events * outranked).sum(axis=-1) / (events.sum(axis=-1) * others_up_to[..., -1])
    return np.where((np.isnan(p) & (weights > 0)).any(axis=-1), np.nan, area)[()]


def _mean(values: np.ndarray, weights: ArrayLike | None) -> np.ndarray:
    if weights is None:
        return values.mean(axis=-1)
    weights = np.asarray(weights, float)
    if not np.isfinite(values).all():
        values = np.where(weights > 0, values, 0.0)  # 0·inf would be NaN
    with np.errstate(invalid="ignore"):
        return np.vecdot(values, weights) / weights.sum(axis=-1)


def _ends_of_ties(ranked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each sorted value, the first and last positions that hold it."""
    n_rows = ranked.shape[-1]
    position = np.arange(n_rows)
    starts = np.ones(ranked.shape, bool)
    starts[..., 1:] = ranked[..., 1:] != ranked[..., :-1]
    ends = np.roll(starts, -1, axis=-1)
    first = np.maximum.accumulate(np.where(starts, position, 0), axis=-1)
    last = np.minimum.accumulate(np.where(ends, position, n_rows)[..., ::-1], axis=-1)[..., ::-1]
    return first, last


def _take(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Index the last axis, while the leading axes broadcast."""
    if values.ndim == 1 or positions.ndim == 1:
        return np.take(values, positions, axis=-1)
    return np.take_along_axis(*np.broadcast_arrays(values, positions), axis=-1)
