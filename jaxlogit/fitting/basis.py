"""The coordinates in which a fit is solved: columns centred, scaled and, if need be, orthogonal.

Raw timestamps and powers of a calendar year are ordinary input, and their Hessian has no correct
digits left. The solver sees X·T and finds θ; the coefficients are T·θ. T is upper triangular.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxlogit.data.chunks import is_sparse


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

    def columns(self, X: Any, out: np.ndarray | None = None) -> np.ndarray:
        """X·T as a dense array. Centring comes first, where it loses no digits."""
        first = len(self.scale) - X.shape[1]
        full = np.empty((X.shape[0], len(self.scale))) if out is None else out
        full[:, :first] = 1
        np.subtract(X.toarray() if is_sparse(X) else X, self.center[first:], out=full[:, first:])
        full *= 1 / self.scale
        if self.rotation is not None:
            full[:] = full @ self.rotation
        return full
