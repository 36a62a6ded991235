"""Rows that stay where they are, large, sparse or streamed, and are centred as they pass by."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from jaxlogit.core.matrix import Dense, Matrix, product, symmetric_gram
from jaxlogit.core.objective import Chunks, Rows
from jaxlogit.data.chunks import is_sparse
from jaxlogit.fitting.basis import Basis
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
    basis: Basis

    @property
    def width(self) -> int:
        return len(self.basis.scale)

    @property
    def _first(self) -> int:
        return self.width - self.X.shape[1]

    @property
    def work(self) -> float:
        return self.X.size / self.width * (8 if is_sparse(self.X) else 1)

    @functools.cached_property
    def _transposed(self) -> Any:
        return self.X.T  # SciPy takes as long over this as over a small product

    def only(self, columns: np.ndarray) -> Matrix:
        if columns.ndim > 1:
            return Dense(self.basis.columns(self.X)[columns])
        basis = Basis(*(part[columns] for part in self.basis[:3]))
        own = columns[self._first :] - self._first
        if is_sparse(self.X):
            X = self.X[:, own]
            return (
                Centred(X, basis)
                if math.prod(X.shape) > min(8 * X.nnz, 2**20)
                else Dense(basis.columns(X))
            )
        return Dense(
            basis.columns(self.X.take(own, 1) if self.X.flags.c_contiguous else self.X[:, own])
        )

    def times(self, theta: np.ndarray) -> np.ndarray:
        coef, first = self.basis.to_user(theta), self._first
        slopes, X = coef[..., first:], self.X
        if not is_sparse(X) and slopes.size > 4 * X.shape[1] > 1000:
            used = np.flatnonzero(slopes.reshape(-1, X.shape[1]).any(axis=0))  # by a wide lasso
            if 4 * len(used) < X.shape[1]:
                slopes, X = slopes[..., used], X[:, used]
        z = _row_products(X, slopes) if is_sparse(X) else product(slopes, X.T)
        return z + coef[..., :1] if first else z

    def transposed_times(self, residuals: np.ndarray) -> np.ndarray:
        basis = self.basis
        sums = (basis.is_intercept - basis.center) * residuals.sum(axis=-1, keepdims=True)
        sums[..., self._first :] += (
            _row_products(self._transposed, residuals)
            if is_sparse(self.X)
            else product(residuals, self.X)
        )
        return sums / basis.scale

    def gram(self, weights: np.ndarray) -> np.ndarray:
        flat, shape = weights.reshape(-1, weights.shape[-1]), (self.width, self.width)
        if is_sparse(self.X):
            grams = np.stack([self._sparse_gram(w) for w in flat])
        elif len(flat) > 1:
            grams = Dense(self._centred("C")).gram(flat)
        else:
            columns = self._centred("C" if self.X.strides[0] == 8 else "F")
            grams = symmetric_gram(columns, flat[0], out=columns)
        units = np.outer(self.basis.scale, self.basis.scale)
        return grams.reshape(*weights.shape[:-1], *shape) / units

    def against(self, other: Any, w: np.ndarray) -> np.ndarray:
        """XᵀW·other, where both are sparse."""
        basis = self.basis
        sums = np.outer(basis.is_intercept - basis.center, w @ other)
        sums[self._first :] += (self.X.T @ other.multiply(w[:, None]).tocsr()).toarray()
        return sums / basis.scale[:, None]

    def _centred(self, order: Any) -> np.ndarray:
        columns, first = np.empty((self.width, self.X.shape[0]), order=order), self._first
        columns[:first] = 1
        np.subtract(self.X.T, self.basis.center[first:, None], out=columns[first:])
        return columns

    def _sparse_gram(self, w: np.ndarray) -> np.ndarray:
        center, first = self.basis.center, self._first
        sums = np.concatenate([[w.sum()][:first], w @ self.X])
        raw = np.outer(self.basis.is_intercept, sums)
        raw[first:, :first] = sums[first:, None]
        raw[first:, first:] = (self.X.T @ self.X.multiply(w[:, None]).tocsr()).toarray()
        shift = np.outer(center, sums - w.sum() * center / 2)
        return raw - shift - shift.T


def sparse_product(stack: np.ndarray, X: Any) -> np.ndarray:
    return _row_products(X.T, stack)


def _row_products(X: Any, stack: np.ndarray) -> np.ndarray:
    flat = stack.reshape(math.prod(stack.shape[:-1]), X.shape[1])
    return (X @ flat.T).T.reshape(*stack.shape[:-1], X.shape[0])
