"""The three things that a solver does with X."""

import functools
import math
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogit.core.control import Array

_SYMMETRIC_FROM_ENTRIES = 1 << 15  # of one X. A smaller one does not repay a call for each Gram
_SYMMETRIC_FROM_WIDTH = 32
_NARROW_UP_TO = 8  # columns. BLAS spends longer setting up so small a product than computing it
_CACHED_ENTRIES = 1 << 17


class Matrix(Protocol):
    """Dense, sparse, streamed and sharded data differ only here.

    Each operation takes a stack of vectors, such as one for each linear predictor, and any batch
    axis before that.
    """

    @property
    def width(self) -> int: ...

    def times(self, coef: Array, /) -> Array:
        """X·b"""

    def transposed_times(self, residuals: Array, /) -> Array:
        """Xᵀr"""

    def gram(self, weights: Array, /) -> Array:
        """XᵀWX"""


class Dense(NamedTuple):
    """X as one array. With a batch axis, each member has an X of its own."""

    columns: Array  # columns × rows

    @property
    def width(self) -> int:
        return self.columns.shape[-2]

    def only(self, columns: np.ndarray, densely: bool) -> "Dense":
        return Dense(self.columns[columns])

    def times(self, coef: Array) -> Array:
        return product(coef, self.columns)

    def transposed_times(self, residuals: Array) -> Array:
        return product(residuals, self.columns.mT)

    def gram_diagonal(self, weights: Array) -> Array:
        return product(weights, self.columns.mT**2)

    def gram(self, weights: Array) -> Array:
        columns = self.columns
        if not isinstance(columns, np.ndarray):
            return _traced_grams(columns, weights)
        count = math.prod(weights.shape[:-1])
        if columns.ndim == 2 and count > max(self.width / 5, 2):
            return _grams_by_pairs(columns, weights)
        if columns.ndim == 2 and columns.size > _SYMMETRIC_FROM_ENTRIES:
            grams = [symmetric_gram(columns, w) for w in weights.reshape(count, -1)]
            return np.reshape(grams, (*weights.shape[:-1], self.width, self.width))
        is_narrow_batch = columns.ndim == 3 and self.width <= _NARROW_UP_TO
        columns = columns[..., None, :, :]
        if self.width > _SYMMETRIC_FROM_WIDTH and weights.min() >= 0:
            scaled = columns * np.sqrt(weights)[..., None, :]
            return scaled @ scaled.mT
        weighted = columns * weights[..., None, :]
        if is_narrow_batch:
            return np.vecdot(weighted[..., None, :], columns[..., None, :, :])
        return weighted @ columns.mT


def product(stack: Array, matrix: Array) -> Array:
    if not (isinstance(stack, np.ndarray) and isinstance(matrix, np.ndarray)):
        # A GPU would otherwise round float32 products to about three digits.
        return jnp.matmul(stack, matrix, precision="highest")
    if stack.ndim > 2 == matrix.ndim:  # NumPy would make one small product for each member
        flat = stack.reshape(math.prod(stack.shape[:-1]), stack.shape[-1])
        return (flat @ matrix).reshape(*stack.shape[:-1], matrix.shape[1])
    return stack @ matrix


def block_gram(X: Matrix, weights: Array) -> Array:
    """From a symmetric K × K weight for each row to a block of XᵀWX for each pair of predictors."""
    K = weights.shape[-2]
    if K == 1:
        return X.gram(weights[..., 0, :, :])[..., 0, :, :]
    first, second, place = _pairs(K)
    blocks = X.gram(weights[..., first, second, :])[..., place, :, :].swapaxes(-3, -2)
    return blocks.reshape(*blocks.shape[:-4], K * X.width, K * X.width)


def symmetric_gram(columns: np.ndarray, weights: np.ndarray, out: Any = None) -> np.ndarray:
    """For one vector of weights. `out` is room for a scaled copy of the columns."""
    if weights.min() < 0 < weights.max():
        return (columns * weights) @ columns.T
    scaled = np.multiply(columns, np.sqrt(np.abs(weights)), out=out)
    gram = scaled @ scaled.T  # NumPy sees that this is symmetric: half the work
    return gram if weights.max() > 0 else -gram


def _grams_by_pairs(columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For many vectors of weights, it pays to multiply out each pair of columns once."""
    p, n = columns.shape
    first, second, place = _pairs(p)
    flat = weights.reshape(math.prod(weights.shape[:-1]), n).T
    if len(first) * n <= _CACHED_ENTRIES:
        sums = (columns[first] * columns[second]) @ flat
    else:
        columns, room = np.ascontiguousarray(columns), np.empty((p, n), columns.dtype)
        parts = [np.multiply(columns[j:], columns[j], out=room[j:]) @ flat for j in range(p)]
        sums = np.concatenate(parts)
    return sums[place].transpose(2, 0, 1).reshape(*weights.shape[:-1], p, p)


@functools.lru_cache(64)
def _pairs(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each pair of positions once, and for every two positions the number of their pair."""
    first, second = np.triu_indices(size)
    place = np.empty((size, size), int)
    place[first, second] = place[second, first] = np.arange(len(first))
    return first, second, place


def _traced_grams(columns: Array, weights: Array) -> Array:
    def gram(w: Array) -> Array:
        # The barrier keeps the scaling out of the product, which is slow with it folded in.
        return product(jax.lax.optimization_barrier(columns * w[None, :]), columns.T)

    flat = weights.reshape(-1, weights.shape[-1])
    grams = gram(flat[0]) if len(flat) == 1 else jax.lax.map(gram, flat)  # one copy of X at a time
    return grams.reshape(*weights.shape[:-1], len(columns), len(columns))
