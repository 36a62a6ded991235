"""A softmax's predictions and effects, without a slope for every row and every pair of classes.

In z, log pₖ has the slopes eₖ − p, so all of a row's classes share the work on p. With 150
classes, that is over ten times as fast.
"""

from typing import Any

import numpy as np
from scipy.special import logsumexp

from jaxlogit.core.curvature import MOST_HELD_WHOLE
from jaxlogit.families.softmax import Softmax
from jaxlogit.fitting.model import Model
from jaxlogit.inference.fitted import Fitted


def is_large_softmax(model: Model) -> bool:
    return isinstance(model.family, Softmax) and model.family.n_predictors > MOST_HELD_WHOLE


def applies(fitted: Fitted) -> bool:
    is_many = is_large_softmax(fitted.model)
    # Degrees of freedom would need the slopes themselves.
    return is_many and fitted.estimate.satterthwaite is None and not fitted.model.has_offset


def summed_log_slopes(weights: np.ndarray, chances: np.ndarray, X: Any) -> np.ndarray:
    """Σ weightsₖ·∂log pₖ over the rows, as classes × predictors × columns."""
    summed = -_summed_products(weights, chances, X)
    summed[np.diag_indices(len(chances))] += weights @ X
    return summed


def slopes_and_jacobian(
    chances: np.ndarray, move: np.ndarray, X: Any, rates: Any, shares: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's slopes pₖ·(moveₖ − p·move), as X changes at `rates` and so z by `move`.

    Also the derivatives of their means, as classes × predictors × columns.
    """
    slopes = chances * (move - np.sum(chances * move, axis=0))
    weighted = chances * shares
    through_z = summed_log_slopes(slopes * shares, chances, X)
    through_z -= _summed_products(weighted, slopes, X)
    if rates.shape[0] > 1:
        return slopes, through_z + summed_log_slopes(weighted, chances, rates)
    total = summed_log_slopes(weighted, chances, np.ones((len(shares), 1)))
    return slopes, through_z + (total.reshape(-1, 1) @ rates).reshape(through_z.shape)


def _summed_products(first: np.ndarray, second: np.ndarray, X: Any) -> np.ndarray:
    """Σ firstₖ·secondₘ·x over the rows, by whichever loop is the shorter."""
    if isinstance(X, np.ndarray) and X.shape[1] < len(first):
        return np.stack([(first * column) @ second.T for column in X.T], axis=-1)
    return np.stack([(own * second) @ X for own in first])


def log_odds_and_errors(fitted: Fitted, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """In the order of `PredictedLogOdds`."""
    layout, root, rows = fitted.model.layout, fitted.root, np.arange(len(X))
    z = X @ layout.by_predictor(fitted.estimate.coef).T
    logs = z - logsumexp(z, axis=1, keepdims=True)
    chances = np.exp(logs)

    def along_root(slopes: np.ndarray) -> np.ndarray:
        return layout.from_predictors(slopes[:, :, None] * X[:, None]) @ root.T

    # The variance of zₖ − p·z, from those of its two parts and their covariance.
    triangles = np.linalg.qr(layout.by_predictor(root).swapaxes(0, 1), mode="r")
    of_mean = along_root(chances)
    own = np.sum((np.asarray(triangles) @ X.T) ** 2, axis=1).T
    shared = np.vecdot(layout.by_predictor(of_mean @ root), X[:, None])
    variances = own - 2 * shared + np.vecdot(of_mean, of_mean)[:, None]
    with np.errstate(divide="ignore", invalid="ignore"):
        values, errors = logs - np.log1p(-chances), np.sqrt(variances) / (1 - chances)

    # That cancels where a chance is near 1, so the likeliest class is compared with the others.
    is_first = np.arange(z.shape[1]) == (first := z.argmax(axis=1))[:, None]
    rivals = np.where(is_first, -np.inf, z)
    against = np.asarray(logsumexp(rivals, axis=1))
    values[rows, first] = z[rows, first] - against
    slopes = is_first - np.exp(rivals - against[:, None])
    errors[rows, first] = np.linalg.norm(along_root(slopes), axis=1)
    events = fitted.model.family.events
    return values[:, events].ravel(), errors[:, events].ravel()
