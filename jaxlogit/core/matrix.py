"""The three things that a solver does with X."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# A GPU would otherwise round float32 products to about three digits.
EXACT = jax.lax.Precision.HIGHEST


class Matrix(Protocol):
    """Dense, sparse, streamed and sharded data differ only here."""

    def times(self, coef: Any, /) -> Any:
        """X·b"""

    def transposed_times(self, residuals: Any, /) -> Any:
        """Xᵀr"""

    def gram(self, weights: Any, /) -> Any:
        """XᵀWX. With a K × K weight for each row, it has a row for each (column, class)."""


class Dense(NamedTuple):
    """X as a JAX array, on one device or with its rows sharded over many."""

    values: Float[Array, "rows columns"]

    def times(self, coef: Array) -> Array:
        return jnp.matmul(self.values, coef, precision=EXACT)

    def transposed_times(self, residuals: Array) -> Array:
        return jnp.tensordot(self.values, residuals, (0, 0), precision=EXACT)

    def gram(self, weights: Array) -> Array:
        if weights.ndim == 1:
            # The barrier keeps the transpose out of the product, which is slow with it folded in.
            scaled = jax.lax.optimization_barrier(self.values.T * weights[None, :])
            return jnp.matmul(scaled, self.values, precision=EXACT)

        def for_class(row: Array) -> Array:
            return self.transposed_times(self.values[:, :, None] * row[:, None, :])

        # A class at a time, to hold K copies of X and not K².
        blocks = jax.lax.map(for_class, jnp.swapaxes(weights, 0, 1))
        size = self.values.shape[1] * weights.shape[1]
        return jnp.swapaxes(blocks, 0, 1).reshape(size, size)


class Tabulated(NamedTuple):
    """A small X beside each row's xxᵀ, so that a whole batch of XᵀWX is one matrix product."""

    values: Float[Array, "rows columns"]
    squares: Float[Array, "rows pairs"]

    @classmethod
    def of(cls, X: Array) -> "Tabulated":
        return cls(X, (X[:, :, None] * X[:, None, :]).reshape(len(X), -1))

    times = Dense.times
    transposed_times = Dense.transposed_times

    def gram(self, weights: Array) -> Array:
        p = self.values.shape[1]
        return jnp.matmul(weights, self.squares, precision=EXACT).reshape(p, p)


def entries(X: Matrix) -> Float[Array, "rows columns"]:
    """X itself, for the few methods that need it dense and in memory."""
    assert isinstance(X, Dense | Tabulated)
    return X.values
