"""Random effects under a user's binary likelihood."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxlogit.errors import DataError
from jaxlogit.families import traits
from jaxlogit.families.family import Family, Structure
from jaxlogit.families.mixed import Mixed
from jaxlogit.families.population import population_link

_MOST_LOSS = 23  # a chance of 1e-10, beyond which a plainly written loss loses its digits


class OwnMixed(Mixed):
    @property
    def latent_variance(self) -> float:
        """Its link need not be any distribution function."""
        return np.nan


def with_random_effects(binary: Family, structure: Structure) -> OwnMixed:
    if binary.outcome.is_number or not binary.is_taken_for_likelihood or binary.scale != "odds":
        raise DataError(
            "Random effects average a likelihood of 0 and 1 over each group, and this loss is not "
            "one: exp(−loss) does not sum to 1 over those. Use cluster= in place of the term."
        )
    if (structure.effects > 1 or structure.has_several_factors) and not binary.is_convex:
        raise DataError(
            "Random slopes and further grouping factors need a loss that is convex in z, and this "
            "one is not. Leave them out, and keep one term such as (1 | group)."
        )
    loss = _without_overflow(binary.loss)
    return OwnMixed(
        binary.given,
        binary.name,
        loss,
        population_link(
            binary.link if binary.mean else traits.likelihood_link(loss), structure.effects
        ),
        is_likelihood=binary.is_likelihood,
        has_odds=binary.has_odds,
        is_monotone=False,
        outcome=binary.outcome,
        is_convex=binary.is_convex,
        mean_range=binary.mean_range,
        mean=binary.mean,
        structure=structure,
    )


def _without_overflow(loss: Partial) -> Partial:
    """The outer nodes reach values of z that no row has, and one NaN would spoil its group."""
    parts = np.array(traits.on_grid(loss, np.zeros(0), [0, 1], 2))
    if np.isfinite(parts).all():
        return loss
    lost = traits.GRID[~(np.isfinite(parts).all(axis=(0, 2)) & (parts[0] < _MOST_LOSS).all(axis=1))]
    below, above = max(lost[lost < 0], default=-np.inf), min(lost[lost > 0], default=np.inf)
    sound = traits.GRID[(below < traits.GRID) & (above > traits.GRID)]
    return Partial(_straight_beyond, loss, sound[[0, -1]])


def _straight_beyond(loss: Partial, limits: jax.Array, z: jax.Array, y: jax.Array) -> jax.Array:
    inside = jnp.clip(z, limits[0], limits[1])
    value, slope = jax.value_and_grad(loss)(inside, y)
    return value + jax.lax.stop_gradient(slope) @ (z - inside)
