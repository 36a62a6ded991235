"""What a loss says about both outcomes, when it is a negative log-likelihood."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxlogit.core.losses import Loss


def outcomes(z: Array) -> Array:
    return jnp.arange(2, dtype=z.dtype) if z.ndim == 0 else jnp.eye(z.size, dtype=z.dtype)


def log_probabilities(loss: Loss, z: Array) -> Array:
    """−loss of each outcome, for one row."""
    values = -jax.vmap(loss, (None, 0))(z, outcomes(z))
    # A plainly written loss meets 0 × log(0) far out, where the outcome that z favours is certain.
    favoured = outcomes(z) == (z > 0) if z.ndim == 0 else z == jnp.max(z)
    return jnp.where(jnp.isnan(values) & ~jnp.isnan(z) & favoured, 0, values)


def information(loss: Loss, z: Array) -> Array:
    """The curvature of one row's loss, averaged over the outcomes that the model expects."""
    curvatures = jax.vmap(jax.hessian(loss), (None, 0))(z, outcomes(z))
    chance = jnp.exp(log_probabilities(loss, z)).reshape((-1,) + (1,) * (2 * z.ndim))
    return jnp.sum(jnp.where(chance > 0, chance * curvatures, 0), axis=0)
