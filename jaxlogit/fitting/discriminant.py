"""A start for logistic regression that is usually two of Newton's steps nearer than the null."""

import numpy as np

from jaxlogit.core import linear
from jaxlogit.core.control import choose, dot, each
from jaxlogit.core.losses import LOGISTIC
from jaxlogit.core.matrix import Dense
from jaxlogit.core.objective import Objective, Rows
from jaxlogit.core.penalties import Ridge
from jaxlogit.core.solvers.curvature import add_diagonal


def discriminant_start(objective: Objective, null: np.ndarray) -> np.ndarray:
    """Fisher's discriminant, which is the estimate for normal columns. The first must be ones."""
    rows = objective.blocks[0] if isinstance(objective.blocks, tuple) else None
    if not (isinstance(rows, Rows) and isinstance(rows.X, Dense)) or rows.offset is not None:
        return null
    penalty = objective.penalty or Ridge(0 * null)
    if objective.loss is not LOGISTIC or not isinstance(penalty, Ridge) or objective.l1 is not None:
        return null
    with np.errstate(all="ignore"):
        shares, y = rows.weights / each(objective.total), rows.y[..., 0, :]
        rate = dot(shares, y)
        covariances = rows.summed((shares * (y - each(rate)))[..., None, :])
        gram, variance = rows.X.gram(shares[..., None, :])[..., 0, :, :], rate * (1 - rate)
        gram = add_diagonal(gram, penalty.strength / each(variance))
        slopes = linear.cho_solve(linear.cholesky(gram), covariances)
        explained = dot(slopes, covariances) / variance
        start = null + slopes / each(variance * (1 - explained))
        start[..., 0] -= explained / (1 - explained) * (0.5 - rate) / variance
        return choose((explained < 0.5) & (variance > 0.05) & objective.free.all(), start, null)
