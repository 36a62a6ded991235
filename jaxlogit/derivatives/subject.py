"""The caller's function and formulas, as functions of a flat vector of coordinates."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogit.derivatives.coordinates import Coordinates
from jaxlogit.derivatives.differences import Function
from jaxlogit.derivatives.row_terms import RowTerms, row_terms
from jaxlogit.errors import DataError

Formula = Callable[[Any], Any] | None


class Subject:
    def __init__(
        self, function: Callable[[Any], Any], at: Any, gradient: Formula, hessian: Formula
    ) -> None:
        self.coordinates = Coordinates(at, gradient)
        self.at, self.labels = self.coordinates.at, self.coordinates.labels
        self._formulas = {1: gradient, 2: hessian}
        self.has_formula = gradient is not None or hessian is not None

        def flat(x: jax.Array) -> jax.Array:
            value = function(self.coordinates.point(x))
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
        self._flat = flat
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

    @functools.cached_property
    def rows(self) -> RowTerms | None:
        return row_terms(self._flat, self.at)

    def autodiff(self, point: np.ndarray, order: int) -> np.ndarray:
        return self.gradient(point) if order == 1 else self.hessian(point)

    def by_hand(self, point: np.ndarray, order: int) -> np.ndarray | None:
        """The formula's value over flat coordinates, if there is one. It may raise `WrongShape`."""
        formula = self._formulas[order]
        if formula is None:
            return None
        try:
            value = formula(self.coordinates.point(point.copy()))
        except (ArithmeticError, ValueError):
            if np.array_equal(point, self.at):
                raise
            return np.full((point.size,) * order, np.nan)  # `math` raises where NumPy gives NaN
        return self.coordinates.flatten(value, order)


def _on_numpy(function: Callable[[jax.Array], jax.Array], compiled: bool) -> Function:
    if compiled:
        fast = jax.jit(function)
        return lambda x: np.asarray(fast(x), float)
    return lambda x: np.asarray(function(jnp.asarray(x)), float)
