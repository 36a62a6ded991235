"""The coordinates in which a fit is solved: columns centred, scaled and, if need be, orthogonal.

Raw timestamps and powers of a calendar year are ordinary input, and their Hessian has no correct
digits left. The solver sees X·T and finds θ; the coefficients are T·θ. T is upper triangular.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxlogit.inference.rows import is_sparse, with_intercept


class Basis(NamedTuple):
    is_intercept: Any  # 1 for the intercept, 0 for every other column
    center: Any
    scale: Any
    rotation: Any = None  # only for nearly collinear columns: it costs as much as a Hessian

    @property
    def needs_a_copy(self) -> bool:
        """Whether T, if applied to b and not to X, would cancel away the digits that it saves."""
        return self.rotation is not None or bool(np.any(np.abs(self.center) > 1e3 * self.scale))

    def to_user(self, theta: Any) -> Any:
        """T·θ, along the first axis. It works on JAX arrays too."""
        column = (slice(None),) + (None,) * (theta.ndim - 1)
        scaled = (theta if self.rotation is None else self.rotation @ theta) / self.scale[column]
        return scaled - self.is_intercept[column] * (self.center @ scaled)[None]

    def from_user(self, coef: np.ndarray) -> np.ndarray:
        shifted = coef + np.multiply.outer(self.is_intercept, self.center @ coef)
        scaled = (shifted.T * self.scale).T
        return scaled if self.rotation is None else np.linalg.solve(self.rotation, scaled)

    def matrix(self, n_classes: int | None = None) -> np.ndarray:
        """T, over the flattened coefficients."""
        T = self.to_user(np.eye(len(self.scale)))
        return T if n_classes is None else np.kron(T, np.eye(n_classes))

    def columns(self, X: Any) -> np.ndarray:
        """X·T as a dense array. Centring comes first, where it loses no digits."""
        full = with_intercept(X, len(self.scale) > X.shape[1])
        full -= self.center
        full /= self.scale
        return full if self.rotation is None else full @ self.rotation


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

    def times(self, theta: Any) -> np.ndarray:
        coef = self.basis.to_user(np.asarray(theta))
        z = np.zeros((self.size, *coef.shape[1:]))
        np.add(self.X @ coef[self.first :], coef[0] if self.first else 0, out=z[: self.n])
        return z

    def transposed_times(self, residuals: Any) -> np.ndarray:
        r = np.asarray(residuals)[: self.n]
        total = r.sum(axis=0, keepdims=True)
        raw = np.concatenate([total[: self.first], (r.T @ self.X).T])
        return ((raw - np.multiply.outer(self.basis.center, total[0])).T / self.basis.scale).T

    def gram(self, weights: Any) -> np.ndarray:
        W, p = np.asarray(weights)[: self.n], len(self.basis.scale)
        product = self._sparse_gram if is_sparse(self.X) else _DenseGram(self.X, self.basis)
        units = np.outer(self.basis.scale, self.basis.scale)
        if W.ndim == 1:
            return product(W) / units
        K = W.shape[1]
        blocks = np.empty((p, K, p, K))
        for k, m in zip(*np.triu_indices(K), strict=True):
            blocks[:, k, :, m] = blocks[:, m, :, k] = product(W[:, k, m]) / units
        return blocks.reshape(p * K, p * K)

    def _sparse_gram(self, w: np.ndarray) -> np.ndarray:
        center, first = self.basis.center, self.first
        sums = np.concatenate([[w.sum()][:first], w @ self.X])
        raw = np.outer(self.basis.is_intercept, sums)
        raw[first:, :first] = sums[first:, None]
        raw[first:, first:] = (self.X.T @ self.X.multiply(w[:, None]).tocsr()).toarray()
        shift = np.outer(center, sums - w.sum() * center / 2)
        return raw - shift - shift.T


class _DenseGram:
    def __init__(self, X: np.ndarray, basis: Basis) -> None:
        self.first = len(basis.scale) - X.shape[1]
        self.centered = X - basis.center[self.first :]
        self.scratch = np.empty_like(self.centered)

    def __call__(self, w: np.ndarray) -> np.ndarray:
        first = self.first
        gram = np.empty((first + self.centered.shape[1],) * 2)
        if first:
            gram[0, 0] = w.sum()
            gram[0, 1:] = gram[1:, 0] = w @ self.centered
        if w.min() < 0 < w.max():
            gram[first:, first:] = self.centered.T @ (w[:, None] * self.centered)
        else:
            # NumPy sees that AᵀA is symmetric and does half the work.
            A = np.multiply(self.centered, np.sqrt(np.abs(w))[:, None], out=self.scratch)
            gram[first:, first:] = A.T @ A if w.max() > 0 else -(A.T @ A)
        return gram
