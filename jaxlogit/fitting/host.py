"""Rows that stay outside JAX: large, sparse or streamed. Only their z and residuals enter it."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from jaxlogit.core.objective import Chunks, Rows
from jaxlogit.data.chunks import is_sparse
from jaxlogit.fitting.basis import Basis
from jaxlogit.runtime import threads as batches
from jaxlogit.runtime.devices import fetch

T = TypeVar("T")


@dataclass(frozen=True)
class HostChunks(Chunks):
    rows: Iterable[Rows]

    def __iter__(self) -> Iterator[Rows]:
        return iter(self.rows)

    def map(self, function: Callable[[Rows], T]) -> Iterator[T]:
        return self._each(lambda rows: fetch(function(rows)))

    def changed(self, function: Callable[[Rows], Rows]) -> Chunks:
        return HostChunks(list(self._each(function)))

    def _each(self, function: Callable[[Rows], T]) -> Iterator[T]:
        with batches.serial_blas():
            yield from batches.in_threads(function, self.rows, warm=True)


class HostMatrix:
    """X·T for a chunk that stays where it is, as a NumPy or a SciPy sparse array.

    Vectors with an entry for each row are padded to `size`, so that few shapes are compiled.
    """

    def __init__(self, X: Any, basis: Basis, size: int, wide: bool = False) -> None:
        if basis.rotation is not None or (basis.needs_a_copy and not wide):
            X, zeros = basis.columns(X), np.zeros_like(basis.scale)
            basis = Basis(zeros, zeros, zeros + 1)
        self.X, self.basis, self.size = X, basis, size
        self.n, self.first = X.shape[0], len(basis.scale) - X.shape[1]
        self.held: Any = slice(self.first, None)  # the coefficient of each column of X

    def only(self, columns: Any) -> "HostMatrix":
        """A copy of these columns, if they are few enough to repay it."""
        slopes = np.flatnonzero(np.asarray(columns)[self.first :])
        if len(slopes) > self.X.shape[1] / 3:
            return self
        narrow = copy.copy(self)
        narrow.X, narrow.held = self.X[:, slopes], slopes + self.first
        return narrow

    def times(self, theta: Any) -> np.ndarray:
        coef = self.basis.to_user(np.asarray(theta))
        z = np.zeros((self.size, *coef.shape[1:]))
        np.add(self.X @ coef[self.held], coef[0] if self.first else 0, out=z[: self.n])
        return z

    def transposed_times(self, residuals: Any) -> np.ndarray:
        r = np.asarray(residuals)[: self.n]
        total = r.sum(axis=0)
        centred = np.multiply.outer(self.basis.is_intercept - self.basis.center, total)
        centred[self.held] += (r.T @ self.X).T
        return (centred.T / self.basis.scale).T

    def gram(self, weights: Any) -> np.ndarray:
        W, p = np.asarray(weights)[: self.n], len(self.basis.scale)
        units = np.outer(self.basis.scale, self.basis.scale)
        if W.ndim == 1:
            return (self._sparse_gram if is_sparse(self.X) else self._dense_gram)(W) / units
        K = W.shape[1]
        k, m = np.triu_indices(K)
        if is_sparse(self.X):
            grams = np.stack([self._sparse_gram(w) for w in W[:, k, m].T])
        elif p > 10 * K:
            grams = np.stack([self._dense_gram(w) for w in W[:, k, m].T])
        else:
            grams = self._dense_grams(W[:, k, m])
        blocks = np.empty((K, K, p, p))
        blocks[k, m] = blocks[m, k] = grams / units
        return blocks.transpose(2, 0, 3, 1).reshape(p * K, p * K)

    def gram_among(self, columns: np.ndarray, weights: Any) -> np.ndarray:
        """The columns must include the intercept, if there is one."""
        basis = Basis(*(part[columns] for part in self.basis[:3]))
        slopes = columns[self.first :] - self.first
        return HostMatrix(self.X[:, slopes], basis, self.size).gram(weights)

    def _centred(self) -> np.ndarray:
        rows = np.empty(
            (self.n, len(self.basis.scale)), order="F" if self.X.strides[0] == 8 else "C"
        )
        rows[:, : self.first] = 1
        np.subtract(self.X, self.basis.center[self.first :], out=rows[:, self.first :])
        return rows

    def _dense_gram(self, w: np.ndarray) -> np.ndarray:
        rows = self._centred()
        if w.min() < 0 < w.max():
            return rows.T @ (w[:, None] * rows)
        rows *= np.sqrt(np.abs(w))[:, None]  # NumPy sees that AᵀA is symmetric: half the work
        return rows.T @ rows if w.max() > 0 else -(rows.T @ rows)

    def _dense_grams(self, weights: np.ndarray) -> np.ndarray:
        """For many columns of weights, it pays to multiply out each pair of columns of X once."""
        columns = np.ascontiguousarray(self._centred().T)
        p = len(columns)
        grams = np.empty((weights.shape[1], p, p))
        scratch = np.empty_like(columns)
        for j, column in enumerate(columns):
            products = np.multiply(columns[j:], column, out=scratch[j:])
            grams[:, j, j:] = grams[:, j:, j] = (products @ weights).T
        return grams

    def _sparse_gram(self, w: np.ndarray) -> np.ndarray:
        center, first = self.basis.center, self.first
        sums = np.concatenate([[w.sum()][:first], w @ self.X])
        raw = np.outer(self.basis.is_intercept, sums)
        raw[first:, :first] = sums[first:, None]
        raw[first:, first:] = (self.X.T @ self.X.multiply(w[:, None]).tocsr()).toarray()
        shift = np.outer(center, sums - w.sum() * center / 2)
        return raw - shift - shift.T
