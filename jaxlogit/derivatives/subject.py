"""The caller's function and formulas, as functions of a flat vector of coordinates."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxlogit.derivatives.differences import Function
from jaxlogit.errors import DataError


class Subject:
    def __init__(self, function: Callable[[Any], Any], at: Any) -> None:
        point = _checked_point(at)
        self.shape = point.shape
        self.at = point.ravel()
        self.labels = _labels(at, point.shape)

        def flat(x: jax.Array) -> jax.Array:
            value = function(x.reshape(self.shape))
            if isinstance(value, tuple) or value is None or jnp.size(value) != 1:
                got = f"shape {value.shape}" if isinstance(value, jax.Array) else repr(type(value))
                raise DataError(f"function must return one number, such as a mean, not {got}.")
            return jnp.reshape(value, ()) * 1.0

        try:
            program = str(jax.make_jaxpr(flat)(self.at))
            compiled = True
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            # Autodiff can follow a Python `if` that the compiler cannot.
            program, compiled = "", False
        self.uses_float32 = "f32[" in program
        self.value = _on_numpy(flat, compiled)
        self.gradient = _on_numpy(jax.grad(flat), compiled)
        self.hessian = _on_numpy(jax.hessian(flat), compiled)
        try:
            self.gradient(self.at)
        except jax.errors.JAXTypeError as error:
            raise DataError(
                "JAX cannot differentiate the function. Write it with jax.numpy, not with numpy "
                "or math, and do not convert its value with float(). The hand-written "
                "derivatives may use anything."
            ) from error

    def by_hand(self, formula: Callable[[Any], Any], point: np.ndarray, order: int) -> np.ndarray:
        """The formula's value over flat coordinates, or in its own shape if that is wrong."""
        flat_shape = (point.size,) * order
        try:
            value = np.asarray(formula(point.reshape(self.shape).copy()[()]))
        except (ArithmeticError, ValueError):
            if np.array_equal(point, self.at):
                raise
            return np.full(flat_shape, np.nan)  # `math` raises where NumPy gives inf or NaN
        if value.dtype.kind not in "biuf":
            name = "gradient" if order == 1 else "hessian"
            raise DataError(f"{name} must return an array of real numbers, not {value.tolist()!r}.")
        fits = value.shape == self.shape * order or value.size == point.size == 1
        return value.reshape(flat_shape) if fits else value


def _on_numpy(function: Callable[[jax.Array], jax.Array], compiled: bool) -> Function:
    if compiled:
        fast = jax.jit(function)
        return lambda x: np.asarray(fast(x), float)
    return lambda x: np.asarray(function(jnp.asarray(x)), float)


def _checked_point(at: Any) -> np.ndarray:
    try:
        point = np.array(at, float)
    except (TypeError, ValueError) as error:
        raise DataError(
            "at must be a number or one array of numbers. Join separate parameters into one array."
        ) from error
    if point.size == 0 or not np.isfinite(point).all():
        raise DataError("at must hold at least one number, and no NaN or infinity.")
    return point


def _labels(at: Any, shape: tuple[int, ...]) -> list[str]:
    if isinstance(at, pd.Series):
        return [repr(name) for name in at.index]
    return [", ".join(map(str, index)) or "0" for index in np.ndindex(shape)]
