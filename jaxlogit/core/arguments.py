"""From the arguments of `jl.core`'s functions to a `Problem`."""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array

from jaxlogit.core import losses, penalties
from jaxlogit.core.matrix import Dense
from jaxlogit.core.problem import Problem, Rows
from jaxlogit.core.tracing import as_pytree


def build(
    coef: Any, X: Any, y: Any, loss: Any, weights: Any, offset: Any, penalty: Any
) -> tuple[Problem, Array]:
    """The problem and the coefficients (zeros if None), all in one floating-point type."""
    X, y = jnp.asarray(X), jnp.asarray(y)
    given = [X] if coef is None else [X, jnp.asarray(coef)]
    floats = [a.dtype for a in given if jnp.issubdtype(a.dtype, jnp.floating)]
    dtype = max(floats, key=lambda t: t.itemsize, default=jnp.result_type(float))
    if X.ndim != 2 or y.ndim == 0 or len(y) != len(X):
        raise ValueError(f"X must be rows × columns and y as long: got {X.shape} and {y.shape}.")
    if isinstance(loss, str):
        if loss not in losses.BY_NAME:
            raise ValueError(f"Unknown loss {loss!r}. Give a function or {list(losses.BY_NAME)}.")
        loss = losses.BY_NAME[loss]
    elif isinstance(loss, Partial) and not loss.args and not loss.keywords:
        loss = loss.func
    if y.ndim == 1 and (loss is losses.softmax or jnp.ndim(given[-1]) == 2 == len(given)):
        y = _one_hot(y, None if coef is None else given[1].shape[-1], loss)
    if y.ndim > 1 and loss in (losses.logistic, losses.probit, losses.cloglog):
        raise ValueError(f"y has shape {y.shape}. Flatten it, or pass loss='softmax' for classes.")

    X, y = X.astype(dtype), y.astype(dtype)
    shape = X.shape[1:] + y.shape[1:]
    coef = jnp.zeros(shape, dtype) if coef is None else given[1].astype(dtype)
    if coef.shape != shape:
        raise ValueError(f"The coefficients must have shape {shape}, not {coef.shape}.")
    weights = _spread(1 if weights is None else weights, y.shape[:1], dtype, "weights")
    offset = None if offset is None else _spread(offset, y.shape, dtype, "offset")

    row = jax.ShapeDtypeStruct(y.shape[1:], dtype)
    known = any(loss is builtin for builtin in losses.BY_NAME.values())
    traced = Partial(loss) if known else as_pytree(loss, "loss", row, row)
    smooth, l1, unpenalised = _penalty(penalty, X, weights, coef)
    free = jnp.ones(shape, bool)
    if loss is losses.softmax:
        # Adding a number to every class changes nothing, so the first class is held where no
        # penalty settles the choice.
        free = free.at[:, 0].set(~jnp.all(unpenalised, axis=1))
    size = jnp.sqrt(jnp.mean(jax.lax.stop_gradient(X) ** 2, axis=0))
    scale = _spread(jnp.where(size > 0, size, 1), shape, dtype, "X")
    rows = Rows(Dense(X), y, weights, offset)
    return Problem((rows,), jnp.sum(weights), traced, free, scale, smooth, l1), coef


def _one_hot(y: Array, n_classes: int | None, loss: Any) -> Array:
    if loss in (losses.logistic, losses.probit, losses.cloglog):
        raise ValueError("A matrix of coefficients needs loss='softmax'.")
    if n_classes is None:
        if isinstance(y, jax.core.Tracer):
            raise ValueError("The number of classes is unknown here: pass y one-hot, or pass init.")
        with jax.ensure_compile_time_eval():
            n_classes = int(y.max()) + 1
    matches = y[:, None] == jnp.arange(n_classes, dtype=y.dtype)[None, :]
    # A label outside 0…K−1 must not pass for a row of no class.
    return jnp.where(jnp.any(matches, axis=1, keepdims=True), jnp.where(matches, 1.0, 0.0), jnp.nan)


def _spread(values: Any, shape: tuple[int, ...], dtype: Any, name: str) -> Array:
    """Repeat `values` along the trailing axes of `shape`."""
    values = jnp.asarray(values).astype(dtype)
    if values.shape != shape[: values.ndim]:
        raise ValueError(f"{name} has shape {values.shape}, which does not match {shape}.")
    return jnp.broadcast_to(values.reshape(values.shape + (1,) * (len(shape) - values.ndim)), shape)


def _penalty(penalty: Any, X: Array, weights: Array, coef: Array) -> tuple[Any, Any, Array]:
    """The smooth part, the L1 strengths, and which coefficients feel neither."""
    if penalty is None or isinstance(penalty, penalties.Firth):
        return penalty, None, jnp.ones(coef.shape, bool)
    if not isinstance(penalty, penalties.Shrinkage):
        if not callable(penalty):
            raise TypeError(f"penalty must be L1, L2, ElasticNet, Firth or a function: {penalty!r}")
        return as_pytree(penalty, "penalty", coef), None, flat_along_classes(penalty, coef)

    spread = None
    if penalty.standardize:
        share = (weights / jnp.sum(weights))[:, None]
        shifted = X - X[:1]  # makes a constant column exactly zero, and so leaves it free
        variance = jnp.sum(share * (shifted - jnp.sum(share * shifted, 0, keepdims=True)) ** 2, 0)
        spread = jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), 0)
        spread = _spread(spread, coef.shape, coef.dtype, "X")
    alpha = _spread(penalty.alpha, coef.shape, coef.dtype, "alpha")
    l1, l2 = (a.astype(coef.dtype) for a in penalties.strengths(penalty, alpha, spread))
    smooth = None if isinstance(penalty, penalties.L1) else Partial(penalties.ridge, l2)
    return smooth, None if isinstance(penalty, penalties.L2) else l1, (l1 == 0) & (l2 == 0)


def flat_along_classes(penalty: Any, coef: Array) -> Array:
    """For each row of softmax coefficients, whether `penalty` ignores a shift of all classes."""
    if coef.ndim == 1:
        return jnp.zeros(coef.shape, bool)
    anywhere = 1 + jnp.sin(jnp.arange(coef.size, dtype=coef.dtype)).reshape(coef.shape) / 2
    slope = jax.grad(penalty)(anywhere)
    flat = jnp.abs(slope.sum(axis=1)) <= 100 * jnp.finfo(coef.dtype).eps * jnp.abs(slope).sum(
        axis=1
    )
    return jnp.broadcast_to(flat[:, None], coef.shape)
