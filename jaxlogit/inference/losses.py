"""What kind of loss a user's function is, found by trying it."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from jaxlogit.core import losses
from jaxlogit.core.tracing import as_pytree
from jaxlogit.data.names import nearest
from jaxlogit.errors import DataError
from jaxlogit.inference.specification import LossTraits

_NEAR = np.linspace(-4, 4, 17) + 0.0123  # where even a plainly written loss does not overflow
_GRID = np.concatenate([[-30, -15, -7], _NEAR, [7, 15, 30]])
_BUILT_IN = {
    name: LossTraits(Partial(function), name, has_odds=name in ("logistic", "softmax"))
    for name, function in losses.BY_NAME.items()
}


def traits_of(loss: Any) -> LossTraits:
    for name, function in losses.BY_NAME.items():
        if loss is function or (isinstance(loss, str) and loss == name):
            return _BUILT_IN[name]
    if not callable(loss):
        raise DataError(
            f"loss must be a function (z, y) -> scalar or one of {', '.join(_BUILT_IN)}, "
            f"not {loss!r}.{nearest(loss, _BUILT_IN)}"
        )
    function = traced(loss, "loss", "(z, y)", np.zeros(()), np.zeros(()))
    values, slopes, curvatures = (np.asarray(part) for part in _probe(function))
    near = slice(3, -3)
    for what, part in (("", values), ("derivative of the ", slopes + curvatures)):
        if not np.isfinite(part[near]).all():
            i, y = np.argwhere(~np.isfinite(part[near]))[0]
            raise DataError(
                f"The {what}loss is NaN or infinite at z = {_NEAR[i]:.3g}, y = {y}. It must be finite "
                "for y of 0 and 1 and any z, which is the linear predictor and not a probability."
            )
    if not slopes[near].any():
        raise DataError("The loss has no slope in z, so there is nothing to minimise.")
    is_likelihood = np.allclose(np.exp(-values[near]).sum(axis=1), 1, rtol=0, atol=1e-9)
    has_odds = is_likelihood and np.allclose(values[near] @ [1, -1], _NEAR, rtol=0, atol=1e-9)
    rises = np.diff(values, axis=0) * [-1, 1] > 1e-12
    name = getattr(getattr(loss, "func", loss), "__name__", "custom").strip("_<>")
    return LossTraits(function, name, is_likelihood, has_odds, is_monotone=not rises.any())


def traced(function: Callable, role: str, signature: str, *examples: np.ndarray) -> Partial:
    try:
        return as_pytree(function, role, *examples)
    except Exception as error:
        cause = str(error).strip().splitlines()[0] if str(error) else type(error).__name__
        raise DataError(
            f"JAX cannot trace the {role} as a function {signature} -> scalar: {cause} "
            "Write it with jax.numpy, and with jnp.where in place of `if`."
        ) from error


@jax.jit
def _probe(loss: Partial) -> tuple:
    def on_grid(function: Callable) -> jax.Array:
        both = jax.vmap(function, (None, 0))
        return jax.vmap(both, (0, None))(_GRID, np.array([0.0, 1.0]))

    return on_grid(loss), on_grid(jax.grad(loss)), on_grid(jax.hessian(loss))
