"""The scores that the bootstrap corrects for optimism, for many sets of predictions at once."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit

from jaxlogit import core
from jaxlogit.evaluation import scores

MEASURES = ("auc", "brier", "calibration_slope")


def performance(y: np.ndarray, log_odds: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`MEASURES` for each row of `log_odds` and `weights`. NaN where one does not exist."""
    weights = np.broadcast_to(weights, log_odds.shape).astype(float)
    slopes = np.asarray(_slopes(y, log_odds, weights))
    brier = scores.brier(y, expit(log_odds), weights)
    return np.column_stack([scores.auc(y, log_odds, weights), brier, slopes])


@jax.jit
def _slopes(y: jax.Array, log_odds: jax.Array, weights: jax.Array) -> jax.Array:
    def one(z: jax.Array, weights: jax.Array) -> jax.Array:
        X = jnp.stack([jnp.ones_like(z), z], axis=1)
        coef, status, _ = core.solve(X, y, weights=weights, max_steps=40)
        return jnp.where(status == core.Status.CONVERGED, coef[1], jnp.nan)

    return jax.vmap(one)(log_odds, weights)
