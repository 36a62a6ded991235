"""The coordinates in which a fit is solved: columns centred, scaled and, if need be, orthogonal.

Raw timestamps and powers of a calendar year are ordinary input, and their Hessian has no correct
digits left. The solver sees X·T and finds θ; the coefficients are T·θ. T is upper triangular.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxlogit.data.chunks import is_sparse


class Basis(NamedTuple):
    """In a batch of fits that each have their own X, `center` and `scale` have a batch axis."""

    is_intercept: np.ndarray  # 1 for the intercept, 0 for every other column
    center: np.ndarray
    scale: np.ndarray
    rotation: np.ndarray | None = None  # only for nearly collinear columns: it costs a Hessian

    @property
    def needs_a_copy(self) -> bool:
        """Whether T, if applied to b and not to X, would cancel away the digits that it saves."""
        return self.rotation is not None or bool(np.any(np.abs(self.center) > 1e3 * self.scale))

    def to_user(self, theta: np.ndarray) -> np.ndarray:
        """T·θ for each predictor in the last axis. A batch of bases goes with the first."""
        *batch, width = self.scale.shape
        stack = theta.reshape(*batch, theta.size // self.scale.size, width)
        stack = stack if self.rotation is None else stack @ self.rotation.T
        stack = stack / self.scale[..., None, :]
        if self.is_intercept[0]:
            stack[..., 0] -= np.vecdot(stack, self.center[..., None, :])
        return stack.reshape(theta.shape)

    def tangent(self, theta: np.ndarray) -> "Basis":
        """For small changes of θ. This basis is linear."""
        return self

    def from_user(self, coef: np.ndarray) -> np.ndarray:
        stack = coef.reshape(-1, len(self.scale))
        stack = (stack + np.outer(stack @ self.center, self.is_intercept)) * self.scale
        stack = stack if self.rotation is None else np.linalg.solve(self.rotation, stack.T).T
        return stack.reshape(coef.shape)

    def matrix(self, n_predictors: int = 1) -> np.ndarray:
        """T, over the flat coefficients."""
        size = n_predictors * self.scale.shape[-1]
        return self.to_user(np.broadcast_to(np.eye(size), (*self.scale.shape[:-1], size, size))).mT

    def columns(self, X: Any, out: np.ndarray | None = None) -> np.ndarray:
        """X·T, as dense columns × rows. Centring comes first, where it loses no digits."""
        first = self.scale.shape[-1] - X.shape[-1]
        full = np.empty((*self.scale.shape, X.shape[-2])) if out is None else out
        full[..., :first, :] = 1
        dense, slopes = X.toarray() if is_sparse(X) else X, full[..., first:, :]
        np.subtract(dense.mT, self.center[..., first:, None], out=slopes)
        slopes *= 1 / self.scale[..., first:, None]
        if self.rotation is not None:
            full[:] = self.rotation.T @ full
        return full
