"""Rows that stay where they are, large, sparse or streamed, and are centred as they pass by."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from jaxlogit.core.matrix import Dense, Matrix, product, symmetric_gram
from jaxlogit.core.objective import Chunks
from jaxlogit.core.units.rows import Rows
from jaxlogit.data.chunks import is_sparse
from jaxlogit.fitting.basis import Scaling
from jaxlogit.runtime.threads import in_threads

T = TypeVar("T")


@dataclass(frozen=True)
class ThreadedChunks(Chunks):
    blocks: Iterable[Rows]

    def __iter__(self) -> Iterator[Rows]:
        return iter(self.blocks)

    def map(self, function: Callable[[Rows], T]) -> Iterator[T]:
        return in_threads(function, self.blocks)

    def holding(self, blocks: Iterable[Rows]) -> Chunks:
        return ThreadedChunks(blocks)


@dataclass(frozen=True)
class Centred:
    """X·T for a NumPy or SciPy sparse X, where T only centres and scales."""

    X: Any
    scaling: Scaling

    @property
    def width(self) -> int:
        return len(self.scaling.scale)

    @property
    def _first(self) -> int:
        return self.width - self.X.shape[1]

    @property
    def work(self) -> float:
        return self.X.size / self.width * (8 if is_sparse(self.X) else 1)

    @functools.cached_property
    def _transposed(self) -> Any:
        return self.X.T  # SciPy takes as long over this as over a small product

    @functools.cached_property
    def _constants(self) -> np.ndarray:
        """What each centred column adds to that of X, in every row."""
        return (np.arange(self.width) < self._first) - self.scaling.center

    def only(self, columns: np.ndarray, densely: bool) -> Matrix:
        scaling = self.scaling.only(columns)
        own = columns[self._first :] - self._first
        if is_sparse(self.X):
            X = self.X[:, own]
            if not densely and math.prod(X.shape) > min(8 * X.nnz, 2**20):
                return Centred(X, scaling)
            full = np.empty((scaling.width, X.shape[0]))  # centred in place, with no transposing
            return Dense(scaling.columns(X.toarray(out=full[self._first :].T), out=full))
        return Dense(
            scaling.columns(self.X.take(own, 1) if self.X.flags.c_contiguous else self.X[:, own])
        )

    def times(self, theta: np.ndarray) -> np.ndarray:
        coef, first = self.scaling.to_user(theta), self._first
        slopes, X = coef[..., first:], self.X
        if not is_sparse(X) and slopes.size > 4 * X.shape[1] > 1000:
            used = np.flatnonzero(slopes.reshape(-1, X.shape[1]).any(axis=0))  # by a wide lasso
            if 4 * len(used) < X.shape[1]:
                slopes, X = slopes[..., used], X[:, used]
        z = _row_products(X, slopes) if is_sparse(X) else product(slopes, X.T)
        return z + coef[..., :1] if first else z

    def transposed_times(self, residuals: np.ndarray) -> np.ndarray:
        scaling = self.scaling
        sums = self._constants * residuals.sum(axis=-1, keepdims=True)
        sums[..., self._first :] += (
            _row_products(self._transposed, residuals)
            if is_sparse(self.X)
            else product(residuals, self.X)
        )
        return sums / scaling.scale

    def gram(self, weights: np.ndarray) -> np.ndarray:
        flat, shape = weights.reshape(-1, weights.shape[-1]), (self.width, self.width)
        if is_sparse(self.X):
            grams = np.stack([self._sparse_gram(w) for w in flat])
        elif len(flat) > 1:
            grams = Dense(self._centred("C")).gram(flat)
        else:
            columns = self._centred("C" if self.X.strides[0] == 8 else "F")
            grams = symmetric_gram(columns, flat[0], out=columns)
        units = np.outer(self.scaling.scale, self.scaling.scale)
        return grams.reshape(*weights.shape[:-1], *shape) / units

    def gram_diagonal(self, weights: np.ndarray) -> np.ndarray:
        """For a sparse X. Each centred square is that of a zero, and a change where X has none."""
        sums = self._constants**2 * weights.sum(axis=-1, keepdims=True)
        sums[..., self._first :] += _row_products(self._changes_of_squares, weights)
        return sums / self.scaling.scale**2

    @functools.cached_property
    def _changes_of_squares(self) -> Any:
        X, center = self.X, self.scaling.center[self._first :]
        changes = X.data * (X.data - (2 * center).take(X.indices))
        return type(self._transposed)((changes, X.indices, X.indptr), X.shape[::-1])

    def against(self, other: Any, w: np.ndarray) -> np.ndarray:
        """XᵀW·other, where both are sparse."""
        scaling = self.scaling
        sums = np.outer(self._constants, w @ other)
        sums[self._first :] += (self.X.T @ other.multiply(w[:, None]).tocsr()).toarray()
        return sums / scaling.scale[:, None]

    def _centred(self, order: Any) -> np.ndarray:
        columns, first = np.empty((self.width, self.X.shape[0]), order=order), self._first
        columns[:first] = 1
        np.subtract(self.X.T, self.scaling.center[first:, None], out=columns[first:])
        return columns

    def _sparse_gram(self, w: np.ndarray) -> np.ndarray:
        center, first = self.scaling.center, self._first
        sums = np.concatenate([[w.sum()][:first], w @ self.X])
        raw = np.empty((self.width, self.width))
        raw[:first], raw[:, :first] = sums, sums[:, None]
        raw[first:, first:] = (self.X.T @ self.X.multiply(w[:, None]).tocsr()).toarray()
        shift = np.outer(center, sums - w.sum() * center / 2)
        return raw - shift - shift.T


def sparse_product(stack: np.ndarray, X: Any) -> np.ndarray:
    return _row_products(X.T, stack)


def _row_products(X: Any, stack: np.ndarray) -> np.ndarray:
    flat = stack.reshape(math.prod(stack.shape[:-1]), X.shape[1])
    return (X @ flat.T).T.reshape(*stack.shape[:-1], X.shape[0])
