"""From the arguments of `jl.core`'s functions to an `Objective`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxlogit.core import losses, penalties
from jaxlogit.core.firth import Jeffreys
from jaxlogit.core.matrix import Dense
from jaxlogit.core.objective import Objective
from jaxlogit.core.tracing import as_pytree
from jaxlogit.core.units.rows import Rows
from jaxlogit.runtime.tiles import run_whole

BINARY = (losses.logistic, losses.probit, losses.cloglog)


def build(
    coef: Any, X: Any, y: Any, loss: Any, weights: Any, offset: Any, penalty: Any
) -> tuple[Objective, Array, tuple[int, ...]]:
    """The objective, the flat coefficients (zeros if None) and the caller's shape for them."""
    X, coef = as_array(X, "X"), None if coef is None else jnp.asarray(coef)
    dtypes = [X.dtype] if coef is None else [X.dtype, coef.dtype]
    floats = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
    dtype = max(floats, key=lambda t: t.itemsize, default=jnp.result_type(float))
    loss = loss_function(loss)
    X, y = X.astype(dtype), _outcomes(y, loss, coef, dtype)
    if X.ndim != 2 or y.ndim == 0 or len(y) != len(X) or X.size == 0:
        raise ValueError(f"X must be rows × columns and y as long: got {X.shape} and {y.shape}.")

    shape = X.shape[1:] + y.shape[1:]
    coef = jnp.zeros(shape, dtype) if coef is None else coef.astype(dtype)
    if coef.shape != shape:
        raise ValueError(f"The coefficients must have shape {shape}, not {coef.shape}.")
    weights = row_weights(weights, len(y), dtype)
    offset = None if offset is None else repeated(offset, y.shape, dtype, "offset")

    row = jax.ShapeDtypeStruct(y.shape[1:], dtype)
    is_built_in = loss in losses.BY_NAME.values()
    traced = Partial(loss) if is_built_in else as_pytree(loss, "loss", row, row)
    if y.ndim == 1 and not is_built_in:
        y = _unless_misread(traced, y)
    smooth, l1, unpenalised = _penalty(penalty, X, weights, coef)
    free = jnp.ones(shape, bool)
    if loss is losses.softmax:
        # Adding a number to every class changes nothing, so the first class is held where no
        # penalty settles the choice.
        free = free.at[:, 0].set(~jnp.all(unpenalised, axis=1))
    y, offset = (a if a is None else a.reshape(len(X), -1).T for a in (y, offset))
    objective = Objective(
        blocks=(Rows(Dense(X.T), y, weights, offset),),
        total=jnp.sum(weights),
        loss=losses.on_vectors(traced, shape[1:]),
        free=flatten(free),
        scale=column_scale(X.T, coef.size),
        penalty=smooth,
        l1=l1,
    )
    return objective, flatten(coef), shape


def as_array(value: Any, name: str, remedy: str = "Stack its values in their order.") -> Array:
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        if jax.tree_util.all_leaves([value]):
            raise
        raise TypeError(
            f"{name} must be one array of numbers: jl.core cannot take a pytree there, and this "
            f"{type(value).__name__} is one. {remedy}"
        ) from error


def flatten(coef: Any) -> Any:
    """From columns × predictors, as callers hold them, to one predictor after another."""
    return coef.reshape(len(coef), -1).T.ravel()


def unflatten(flat: Any, shape: tuple[int, ...]) -> Any:
    """From flat coefficients along the last axis to the caller's `shape`."""
    lead = flat.shape[:-1]
    return flat.reshape(*lead, -1, shape[0]).mT.reshape(*lead, *shape)


def on_flat(penalty: Partial, shape: tuple[int, ...]) -> Partial:
    return Partial(_unflattening(shape), penalty)


@functools.lru_cache(64)
def _unflattening(shape: tuple[int, ...]) -> Callable[[Partial, Array], Array]:
    return lambda penalty, flat: penalty(unflatten(flat, shape))


def column_scale(columns: Array, size: int) -> Array:
    """The largest |x| for each coefficient. A mean would hide a step that moves only a few rows."""
    largest = jnp.max(jnp.abs(jax.lax.stop_gradient(columns)), axis=1)
    return jnp.tile(jnp.where(largest > 0, largest, 1), size // len(columns))


def loss_function(loss: Any) -> Callable[..., Any]:
    if isinstance(loss, str) and loss in losses.BY_NAME:
        return losses.BY_NAME[loss]
    if not callable(loss):
        raise ValueError(f"Unknown loss {loss!r}. Give a function or {list(losses.BY_NAME)}.")
    return loss.func if isinstance(loss, Partial) and not (loss.args or loss.keywords) else loss


def _outcomes(given: Any, loss: losses.Loss, coef: Array | None, dtype: Any) -> Array:
    """A number or a one-hot vector for each row, with NaN for what a built-in loss cannot mean."""
    y = as_array(given, "y").astype(dtype)
    n_classes = coef.shape[1] if coef is not None and coef.ndim == 2 else None
    if loss in BINARY:
        if y.ndim > 1:
            raise ValueError(f"y has shape {y.shape}. Flatten it, or pass loss='softmax'.")
        if n_classes is not None:
            raise ValueError("A matrix of coefficients needs loss='softmax'.")
        return nan_unless((y >= 0) & (y <= 1), y)
    if y.ndim == 1 and loss is losses.softmax and n_classes is None:
        if isinstance(given, jax.core.Tracer):
            raise ValueError("The number of classes is unknown here: pass y one-hot, or pass init.")
        n_classes = int(np.nanmax(np.asarray(given))) + 1
    if y.ndim == 1 and n_classes is not None:
        if loss is not losses.softmax:
            raise ValueError(
                "With a matrix of coefficients the loss gets a vector z, so y must be rows × "
                "predictors too: one-hot, for classes. For one y, pass the others as parameters=."
            )
        y = (y[:, None] == jnp.arange(n_classes, dtype=dtype)[None, :]).astype(dtype)
    elif loss is not losses.softmax or y.ndim == 0:
        return y
    return nan_unless((y >= 0) & (jnp.abs(jnp.sum(y, axis=1, keepdims=True) - 1) < 1e-4), y)


def _unless_misread(loss: Partial, y: Array) -> Array:
    """A proportion stands for that share of ones only if the loss's slope is linear in y."""
    z, outcomes = jnp.array([-0.7, 0.4], y.dtype), jnp.array([0, 1, 0.3], y.dtype)
    slopes = run_whole(_slopes, jax.lax.stop_gradient(loss), z, outcomes)
    is_bent = jnp.any(jnp.abs(slopes[2] - 0.7 * slopes[0] - 0.3 * slopes[1]) > 1e-4)
    is_binary = jnp.all(jnp.isfinite(slopes)) & jnp.all((y >= 0) & (y <= 1))
    misread = is_bent & is_binary & jnp.any((y > 0) & (y < 1))
    if not isinstance(misread, jax.core.Tracer) and misread:
        raise ValueError(
            "y holds proportions, but the loss is not linear in y. Give a row of 1 and a row of 0, "
            "weighted by their counts, or pass trials= to a loss that takes them."
        )
    return nan_unless(~misread, y)


def _slopes(loss: Partial, z: Array, outcomes: Array) -> Array:
    return jax.vmap(jax.vmap(jax.grad(loss), (0, None)), (None, 0))(z, outcomes)


def nan_unless(valid: Array, values: Array) -> Array:
    """Compiled code cannot raise, so an impossible value must spoil the result."""
    return values * jnp.where(valid, 1, jnp.nan).astype(values.dtype)


def repeated(values: Any, shape: tuple[int, ...], dtype: Any, name: str) -> Array:
    """Repeat `values` along the trailing axes of `shape`."""
    values = as_array(values, name).astype(dtype)
    if values.shape != shape[: values.ndim]:
        raise ValueError(f"{name} has shape {values.shape}, which does not match {shape}.")
    return jnp.broadcast_to(values.reshape(values.shape + (1,) * (len(shape) - values.ndim)), shape)


def row_weights(given: Any, n_rows: int, dtype: Any) -> Array:
    weights = repeated(1 if given is None else given, (n_rows,), dtype, "weights")
    return nan_unless(weights >= 0, weights)


def _penalty(penalty: Any, X: Array, weights: Array, coef: Array) -> tuple[Any, Any, Array]:
    """The smooth part, the L1 strengths, and which coefficients feel neither."""
    if penalty is None or isinstance(penalty, penalties.Firth):
        return None if penalty is None else Jeffreys(), None, jnp.ones(coef.shape, bool)
    if not isinstance(penalty, penalties.Shrinkage):
        if not callable(penalty):
            raise TypeError(f"penalty must be L1, L2, ElasticNet, Firth or a function: {penalty!r}")
        smooth = penalties.Smooth(on_flat(as_pytree(penalty, "penalty", coef), coef.shape))
        return smooth, None, _ignores_shift(penalty, coef)

    standard_deviations = None
    if penalty.standardize:
        standard_deviations = repeated(_standard_deviations(X, weights), coef.shape, X.dtype, "X")
    alpha = repeated(penalty.alpha, coef.shape, coef.dtype, "alpha")
    penalty = jax.tree.map(lambda a: jnp.asarray(a).astype(coef.dtype), penalty)
    both = penalties.strengths(penalty, alpha, standard_deviations)
    l1, l2 = (nan_unless(strength >= 0, strength) for strength in both)
    smooth = None if isinstance(penalty, penalties.L1) else penalties.Ridge(flatten(l2))
    return smooth, None if isinstance(penalty, penalties.L2) else flatten(l1), (l1 == 0) & (l2 == 0)


def _standard_deviations(X: Array, weights: Array) -> Array:
    shares = (weights / jnp.sum(weights))[:, None]
    shifted = X - X[:1]  # makes a constant column exactly zero, and so leaves it free
    variances = jnp.sum(shares * (shifted - jnp.sum(shares * shifted, 0, keepdims=True)) ** 2, 0)
    # The inner `where` keeps the derivative of a constant column finite.
    return jnp.where(variances > 0, jnp.sqrt(jnp.where(variances > 0, variances, 1)), 0)


def _ignores_shift(penalty: Any, coef: Array) -> Array:
    """For each row of softmax coefficients, whether `penalty` ignores a shift of all classes."""
    if coef.ndim == 1:
        return jnp.zeros(coef.shape, bool)
    anywhere = 1 + jnp.sin(jnp.arange(coef.size, dtype=coef.dtype)).reshape(coef.shape) / 2
    slope = jax.grad(penalty)(anywhere)
    rounding = 100 * jnp.finfo(coef.dtype).eps * jnp.abs(slope).sum(axis=1)
    flat = jnp.abs(slope.sum(axis=1)) <= rounding
    return jnp.broadcast_to(flat[:, None], coef.shape)
