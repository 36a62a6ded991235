"""A user's loss of one predictor, for an outcome of 0 or 1."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxlogit.core.losses import on_vectors
from jaxlogit.families import traits
from jaxlogit.families.binary import Binary

_NONE = np.zeros(0)


def custom_family(loss: Callable, mean: Callable | None = None) -> Binary:
    function = traits.traced(loss, "loss", "(z, y)", np.zeros(()), np.zeros(()))
    values, _, curvatures = parts = traits.on_grid(_prepared(function), _NONE, [0, 1], 2)
    traits.require_smooth(parts, [0, 1])
    with np.errstate(invalid="ignore"):
        is_monotone = not np.any(np.diff(values, axis=0) * [-1, 1] > 1e-12)
    vanishes = is_monotone and np.all(np.abs(np.nanmin(values, axis=0)) < 1e-12)
    if vanishes and np.isnan(values).any():
        function = Partial(_zero_when_certain, function)
    function = _prepared(function)
    found = binary_traits(function, _NONE, traits.sums_to_one(values[traits.NEAR]), mean)
    found["has_odds"] = found.get("has_odds", False) and found["is_likelihood"]
    is_convex = bool(np.all(curvatures[np.abs(traits.GRID) < 12] > -1e-9))
    return Binary(
        loss, name_of(loss), function, is_monotone=is_monotone, is_convex=is_convex, **found
    )


def binary_traits(
    loss: Partial, others: np.ndarray, is_likelihood: bool, mean: Any, names: tuple = ()
) -> dict[str, Any]:
    """`mean` is the user's function, if there is one, and `names` those of the parameters."""
    found: dict[str, Any]
    if mean is not None:
        found = traits.link_traits(traced_mean(mean, names), others, is_share=True)
    elif is_likelihood:
        found = {"link": traits.likelihood_link(loss)}
    else:
        found = traits.link_traits(Partial(traits.implied_mean, loss), others, is_share=True)
    found |= traits.odds_traits(found["link"], found.get("scale", "odds"), others)
    return found | {"is_likelihood": is_likelihood, "mean": mean}


def traced_mean(mean: Callable, names: tuple[str, ...]) -> Partial:
    def of_vector(z: jax.Array) -> jax.Array:
        return mean(z[0], **dict(zip(names, z[1:], strict=True)))

    signature = f"({', '.join(['z', *names])})"
    return Partial(
        traits.given_mean, traits.traced(of_vector, "mean", signature, np.zeros(1 + len(names)))
    )


def name_of(loss: Callable) -> str:
    return getattr(getattr(loss, "func", loss), "__name__", "custom").strip("_<>")


def off_zero(loss: Partial, z: jax.Array, y: jax.Array) -> jax.Array:
    """A smooth loss spelled with `abs` or `maximum` has wrong derivatives at exactly z = 0."""
    return loss(z + jnp.where(z == 0, 1e-30, 0), y)


def _prepared(function: Partial) -> Partial:
    return on_vectors(Partial(off_zero, function), ())


def _zero_when_certain(loss: Partial, z: jax.Array, y: jax.Array) -> jax.Array:
    """Once p rounds to the outcome, a plainly written loss meets 0 × log(0). Its limit is 0."""
    certain = ((z > 0) == (y > 0.5)) & (jnp.abs(z) > 3) & ~(loss(jax.lax.stop_gradient(z), y) > 0)
    return jnp.where(certain, 0, loss(jnp.where(certain, 1, z), y))
