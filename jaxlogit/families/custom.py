"""What kind of loss a user's function is, found by trying it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxlogit.core.likelihood import log_probabilities
from jaxlogit.core.losses import on_vectors
from jaxlogit.core.objective import row_derivatives
from jaxlogit.core.tracing import as_pytree
from jaxlogit.errors import DataError
from jaxlogit.families.binary import Binary

_GRID = np.concatenate([np.arange(-40, -4), np.arange(-4, 4, 0.125), np.arange(4, 41)]) + 0.0123
_NEAR = np.abs(_GRID) < 3  # where even a plainly written loss does not overflow


def custom_family(loss: Callable) -> Binary:
    function = traced(loss, "loss", "(z, y)", np.zeros(()), np.zeros(()))
    values, slopes, curvatures = _on_grid(_prepared(function))
    for what, part in (("", values), ("derivative of the ", abs(slopes) + abs(curvatures))):
        if not np.isfinite(part[_NEAR]).all():
            i, y = np.argwhere(~np.isfinite(part[_NEAR]))[0]
            raise DataError(
                f"The {what}loss is NaN or infinite at z = {_GRID[_NEAR][i]:.3g}, y = {y}. It must "
                "be finite for y of 0 and 1 and any z, which is the linear predictor and not a "
                "probability."
            )
    if not slopes[_NEAR].any():
        raise DataError("The loss has no slope in z, so there is nothing to minimise.")
    near, z = values[_NEAR], _GRID[_NEAR]
    is_likelihood = np.allclose(np.exp(-near).sum(axis=1), 1, rtol=0, atol=1e-9)
    has_odds = is_likelihood and np.allclose(near @ [1, -1], z, rtol=0, atol=1e-9)
    with np.errstate(invalid="ignore"):
        is_monotone = not np.any(np.diff(values, axis=0) * [-1, 1] > 1e-12)
    vanishes = is_monotone and np.all(np.abs(np.nanmin(values, axis=0)) < 1e-12)
    if vanishes and np.isnan(values).any():
        function = Partial(_zero_when_certain, function)
    name = getattr(getattr(loss, "func", loss), "__name__", "custom").strip("_<>")
    function = _prepared(function)
    link = Partial(log_probabilities, function) if is_likelihood else Partial(_through_sigmoid)
    return Binary(loss, name, function, link, bool(is_likelihood), bool(has_odds), is_monotone)


def _prepared(function: Partial) -> Partial:
    return on_vectors(Partial(_off_zero, function), ())


def _on_grid(loss: Partial) -> list[np.ndarray]:
    """The loss and its two derivatives, each as grid × outcomes."""
    z, y = np.repeat(_GRID, 2)[None], np.tile([0.0, 1.0], len(_GRID))[None]
    return [part.reshape(-1, 2) for part in row_derivatives(loss, z, y)]


def _through_sigmoid(z: jax.Array) -> jax.Array:
    return jax.nn.log_sigmoid(jnp.concatenate([-z, z]))


def _off_zero(loss: Partial, z: jax.Array, y: jax.Array) -> jax.Array:
    """A smooth loss spelled with `abs` or `maximum` has wrong derivatives at exactly z = 0."""
    return loss(z + jnp.where(z == 0, 1e-30, 0), y)


def _zero_when_certain(loss: Partial, z: jax.Array, y: jax.Array) -> jax.Array:
    """Once p rounds to the outcome, a plainly written loss meets 0 × log(0). Its limit is 0."""
    certain = ((z > 0) == (y > 0.5)) & (jnp.abs(z) > 3) & ~(loss(jax.lax.stop_gradient(z), y) > 0)
    return jnp.where(certain, 0, loss(jnp.where(certain, 1, z), y))


def traced(function: Callable, role: str, signature: str, *examples: np.ndarray) -> Partial:
    try:
        return as_pytree(function, role, *examples)
    except Exception as error:
        cause = str(error).strip().splitlines()[0] if str(error) else type(error).__name__
        raise DataError(
            f"JAX cannot trace the {role} as a function {signature} -> scalar: {cause} "
            "Write it with jax.numpy, and with jnp.where in place of `if`."
        ) from error
