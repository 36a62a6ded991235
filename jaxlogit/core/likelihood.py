"""What a loss says about every outcome, when it is a negative log-likelihood."""

import jax
import jax.numpy as jnp

from jaxlogit.core.control import Array
from jaxlogit.core.losses import LOGISTIC, Loss, is_canonical
from jaxlogit.core.matrix import block_gram
from jaxlogit.core.objective import Objective, Rows, sum_over
from jaxlogit.runtime.tiles import by_row


def outcomes(z: Array) -> Array:
    """Each y that a row can have: 0 or 1 beside one predictor, and one-hot beside several."""
    return jnp.arange(2, dtype=z.dtype)[:, None] if z.size == 1 else jnp.eye(z.size, dtype=z.dtype)


def log_probabilities(loss: Loss, z: Array) -> Array:
    """−loss of each outcome, for one row."""
    values = -jax.vmap(loss, (None, 0))(z, outcomes(z))
    # A plainly written loss meets 0 × log(0) far out, where the outcome that z favours is certain.
    favoured = outcomes(z)[:, 0] == (z > 0) if z.size == 1 else z == jnp.max(z)
    return jnp.where(jnp.isnan(values) & ~jnp.isnan(z) & favoured, 0, values)


def information(loss: Loss, z: Array) -> Array:
    """The curvature of one row's loss, averaged over the outcomes that the model expects."""
    if is_canonical(loss):
        return jax.hessian(loss)(z, jnp.zeros_like(z))
    curvatures = jax.vmap(jax.hessian(loss), (None, 0))(z, outcomes(z))
    chance = jnp.exp(log_probabilities(loss, z))[:, None, None]
    return jnp.sum(jnp.where(chance > 0, chance * curvatures, 0), axis=0)


def row_information(loss: Loss, z: Array) -> Array:
    return by_row(_information, loss, z, is_cheap=loss is LOGISTIC)[0]


def expected_information(objective: Objective, coef: Array) -> Array:
    """XᵀWX, with the curvature that the model expects in place of the observed one."""

    def of_block(rows: Rows) -> Array:
        weights = row_information(objective.loss, rows.predictors(coef))
        return block_gram(rows.X, weights * rows.weights[..., None, None, :])

    return sum_over(objective.blocks, of_block)


def _information(loss: Loss, z: Array) -> tuple[Array]:
    return (information(loss, z),)
