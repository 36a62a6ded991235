"""Where a loss is differentiated: `jax.grad` gives the residual and `jax.hessian` the IRLS weight.

Both are taken of one row's loss in its linear predictor z. `vmap` repeats them over the rows and,
in a bootstrap, over the resamples. The chain rule through z = X·b is then two matrix products,
which takes less time and memory than differentiating with respect to b directly.

>>> from jaxlogit.core.losses import logistic
>>> float(residual(logistic, 0.0, 1.0)), float(irls_weight(logistic, 0.0, 1.0))
(-0.5, 0.25)
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlogit.core.control import Array
from jaxlogit.core.losses import LOGISTIC, Loss
from jaxlogit.core.matrix import product
from jaxlogit.runtime.tiles import by_row


class Quadratic(NamedTuple):
    """A function around one point."""

    value: Array
    gradient: Array = None
    hessian: Any = None


def residual(loss: Loss, z: Array, y: Array) -> Array:
    """∂ℓ/∂z of one row. For the logistic loss it is p − y."""
    return jax.grad(loss)(z, y)


def irls_weight(loss: Loss, z: Array, y: Array) -> Array:
    """∂²ℓ/∂z² of one row. For the logistic loss it is p·(1 − p)."""
    return jax.hessian(loss)(z, y)


def row_derivatives(loss: Loss, z: Array, y: Array, order: int = 2) -> Quadratic:
    """Each row's loss and, up to `order`, its residual and IRLS weight. Rows are the last axis."""
    if isinstance(z, np.ndarray):  # one compilation serves lower orders too, where that is cheap
        order = 2 if z.shape[-2] == 1 else max(order, 1)
    of_one_row = (_loss_alone, _with_residual, _with_irls_weight)[order]
    return Quadratic(*by_row(of_one_row, loss, z, y, is_cheap=loss is LOGISTIC))


def _loss_alone(loss: Loss, z: Array, y: Array) -> tuple:
    return (loss(z, y),)


def _with_residual(loss: Loss, z: Array, y: Array) -> tuple:
    return jax.value_and_grad(loss)(z, y)


def _with_irls_weight(loss: Loss, z: Array, y: Array) -> tuple:
    return *_with_residual(loss, z, y), irls_weight(loss, z, y)


def residuals(loss: Loss, z: Array, y: Array) -> Array:
    """Of every row. Rows are the last axis."""
    return jax.vmap(jax.jit(residual), in_axes=(None, -1, -1), out_axes=-1)(loss, z, y)


def resample_gradients(
    loss: Loss, shifts: Array, counts: Array, X: Array, z: Array, y: Array, of_the_fit: Array
) -> Array:
    """Xᵀ(counts·residuals) for each resample, whose coefficients are the estimate's plus a shift.

    The fit's own weighted residuals are taken off row by row. Most of the rounding goes with
    them, so that float32 is enough.
    """

    def of_one_resample(shift: Array, count: Array) -> Array:
        weighted = count.astype(X.dtype) * residuals(loss, z + product(shift, X.T), y)
        return product(weighted - of_the_fit, X)

    return jax.vmap(of_one_resample)(shifts, counts)


def resample_scores(counts: Array, X: Array, residuals: Array, weights: Array) -> Array:
    """`resample_gradients` at the estimate, where every resample has the fit's own residuals."""
    changes = (counts[:, None].astype(X.dtype) - weights) * residuals
    return product(changes.reshape(-1, len(X)), X)


def resample_irls_weights(loss: Loss, moves: Array, z: Array, y: Array) -> Array:
    """Each row's IRLS weight, for resamples that each move z."""
    weights = jax.vmap(functools.partial(irls_weight, loss), in_axes=-1, out_axes=-1)
    return jax.vmap(lambda move: weights(z + move, y))(moves)
