"""Units that are single rows, whose predictors all read one X."""

from typing import NamedTuple

import numpy as np

from jaxlogit.core.autodiff import Quadratic
from jaxlogit.core.control import Array, dot, each, select_if_batched
from jaxlogit.core.curvature import MOST_HELD_WHOLE, Matrices, row_expansions
from jaxlogit.core.likelihood import row_information
from jaxlogit.core.losses import Loss, is_canonical
from jaxlogit.core.matrix import Dense, Matrix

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
        for_each_row = n_predictors if n_predictors > MOST_HELD_WHOLE else n_predictors**2
        return _ARRAYS_HELD * min(n_rows, _LONGEST_CHUNK) * for_each_row

    def predictors(self, coef: Array) -> Array:
        """z, as predictors × rows."""
        z = self.X.times(coef.reshape(*coef.shape[:-1], -1, self.X.width))
        return z if self.offset is None else z + self.offset

    def summed(self, residuals: Array) -> Array:
        """Xᵀr, as one flat vector."""
        sums = self.X.transposed_times(residuals)
        return sums.reshape(*sums.shape[:-2], -1)

    def expand(self, loss: Loss, coef: Array, total: Array, order: int) -> Quadratic:
        losses, residuals, curvatures = row_expansions(loss, self.predictors(coef), self.y, order)
        shares = self.weights / each(total)
        return Quadratic(
            dot(losses, shares),
            self.summed(residuals * shares[..., None, :]) if order >= 1 else None,
            curvatures.weighted(shares).gram(self.X) if order >= 2 else None,
        )

    def by_unit(self, loss: Loss, coef: Array, axes: Array, information: str | None) -> tuple:
        z = self.predictors(coef)
        order = 1 if information is None else 2
        _, residuals, curvatures = row_expansions(loss, z, self.y, order)
        *batch, n_axes, _ = axes.shape
        if information is None:  # one predictor at a time, since there may be very many
            by_predictor = axes.reshape(*batch, n_axes, -1, self.X.width)
            return sum(
                residuals[..., k, None, :] * self.X.times(by_predictor[..., k, :])
                for k in range(z.shape[-2])
            ), None
        moves = self.X.times(axes.reshape(*batch, -1, self.X.width))  # of z, along each axis
        moves = moves.reshape(*batch, n_axes, *z.shape[-2:])
        scores = np.einsum("...kn,...akn->...an", residuals, moves)
        if information == "expected" and not is_canonical(loss):
            curvatures = Matrices(row_information(loss, z))
        return scores, curvatures.root_times(moves)

    def select(self, members: Array) -> "Rows":
        X = self.X
        X = Dense(select_if_batched(X.columns, members, 2)) if isinstance(X, Dense) else X
        y, offset = (select_if_batched(a, members, 2) for a in (self.y, self.offset))
        return Rows(X, y, select_if_batched(self.weights, members, 1), offset)
