"""Units that are single rows, whose predictors all read one X."""

from typing import NamedTuple

import numpy as np

from jaxlogit.core.autodiff import Quadratic, row_derivatives
from jaxlogit.core.control import Array, dot, each, select_if_batched
from jaxlogit.core.likelihood import row_information
from jaxlogit.core.losses import Loss, is_canonical
from jaxlogit.core.matrix import Dense, Matrix, block_gram

_ARRAYS_HELD = 12  # z, the loss, its derivatives and their weighted copies
_LONGEST_CHUNK = 2**15  # rows


class Rows(NamedTuple):
    """The rows are the last axis of each array."""

    X: Matrix
    y: Array  # a vector for each row, as the loss takes it
    weights: Array
    offset: Array = None  # a vector for each row, as z is

    @property
    def numbers_held(self) -> int:
        n_predictors, n_rows = self.y.shape[-2:]
        return _ARRAYS_HELD * min(n_rows, _LONGEST_CHUNK) * n_predictors**2

    def predictors(self, coef: Array) -> Array:
        """z, as predictors × rows."""
        z = self.X.times(coef.reshape(*coef.shape[:-1], -1, self.X.width))
        return z if self.offset is None else z + self.offset

    def summed(self, residuals: Array) -> Array:
        """Xᵀr, as one flat vector."""
        sums = self.X.transposed_times(residuals)
        return sums.reshape(*sums.shape[:-2], -1)

    def expand(self, loss: Loss, coef: Array, total: Array, order: int) -> Quadratic:
        losses, residuals, weights = row_derivatives(loss, self.predictors(coef), self.y, order)
        shares = self.weights / each(total)
        return Quadratic(
            dot(losses, shares),
            self.summed(residuals * shares[..., None, :]) if order >= 1 else None,
            block_gram(self.X, weights * shares[..., None, None, :]) if order >= 2 else None,
        )

    def by_unit(self, loss: Loss, coef: Array, axes: Array, information: str | None) -> tuple:
        z = self.predictors(coef)
        _, residuals, curvatures = row_derivatives(loss, z, self.y)
        *batch, n_axes, _ = axes.shape
        moves = self.X.times(axes.reshape(*batch, -1, self.X.width))  # of z, along each axis
        moves = moves.reshape(*batch, n_axes, *z.shape[-2:])
        scores = np.einsum("...kn,...akn->...an", residuals, moves)
        if information is None:
            return scores, None
        if information == "expected" and not is_canonical(loss):
            curvatures = row_information(loss, z)
        return scores, np.einsum("...rkn,...akn->...ran", _roots(curvatures), moves)

    def select(self, members: Array) -> "Rows":
        X = self.X
        X = Dense(select_if_batched(X.columns, members, 2)) if isinstance(X, Dense) else X
        y, offset = (select_if_batched(a, members, 2) for a in (self.y, self.offset))
        return Rows(X, y, select_if_batched(self.weights, members, 1), offset)


def _roots(matrices: np.ndarray) -> np.ndarray:
    """R with RᵀR each row's matrix. Curvature that is zero or negative gives a row of zeros."""
    left, roots = matrices, np.zeros_like(matrices)
    for j in range(matrices.shape[-2]):
        pivot = left[..., j, j, :]
        sound = pivot > 1e-12 * np.abs(matrices[..., j, j, :])
        scale = sound / np.sqrt(np.where(sound, pivot, 1))
        roots[..., j, :, :] = row = left[..., j, :, :] * scale[..., None, :]
        left = left - row[..., None, :] * row[..., None, :, :]
    return roots
