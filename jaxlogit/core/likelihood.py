"""What a loss says about both outcomes, when it is a negative log-likelihood."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxlogit.core.losses import Loss


def _outcomes(z: Array) -> Array:
    return jnp.arange(2, dtype=z.dtype) if z.ndim == 0 else jnp.eye(z.size, dtype=z.dtype)


def probabilities(loss: Loss, z: Array) -> Array:
    """exp(−loss) of each outcome, for one row."""
    return jnp.exp(-jax.vmap(loss, (None, 0))(z, _outcomes(z)))


def information(loss: Loss, z: Array) -> Array:
    """The curvature of one row's loss, averaged over the outcomes that the model expects."""
    curvatures = jax.vmap(jax.hessian(loss), (None, 0))(z, _outcomes(z))
    chance = probabilities(loss, z).reshape((-1,) + (1,) * (2 * z.ndim))
    return jnp.sum(chance * curvatures, axis=0)
