"""The errors of a softmax's predictions, without a slope for every row, class and coefficient.

In z, the log-odds of class k have the slopes (eₖ − p)/(1 − pₖ), so all of a row's classes share
the work on p. With 150 classes, that is over ten times as fast.
"""

import numpy as np
from scipy.special import logsumexp

from jaxlogit.core.curvature import MOST_HELD_WHOLE
from jaxlogit.inference.fitted import Fitted


def applies(fitted: Fitted) -> bool:
    family = fitted.model.family
    is_many = family.shares_columns and family.n_predictors > MOST_HELD_WHOLE
    # Degrees of freedom would need the slopes themselves.
    return is_many and fitted.estimate.satterthwaite is None and not fitted.model.has_offset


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
