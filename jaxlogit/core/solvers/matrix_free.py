"""The objective of a wide problem, whose Hessian is never a dense matrix."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from jaxlogit.core.control import dot, each
from jaxlogit.core.objective import (
    Objective,
    Quadratic,
    Rows,
    each_block,
    row_derivatives,
    sum_over,
    with_blocks,
)
from jaxlogit.core.penalties import Ridge
from jaxlogit.core.solvers.curvature import MatrixFree


class TooManyProducts(Exception):
    """It would have been quicker to form the Hessian."""


def expand_matrix_free(
    objective: Objective, coef: np.ndarray, order: int, most: float = np.inf
) -> Quadratic:
    """With the Hessian as v ↦ Xᵀ(W·(X·v)), which may be called `most` times."""
    value, gradient, weights, ridge = _expand(objective, coef)
    typical = np.sum([np.einsum("...kkn->...k", part) for part in weights], axis=0)
    diagonal = typical.repeat(coef.shape[-1] // typical.shape[-1], -1) * objective.scale**2 + ridge
    hessian = MatrixFree(_Through(objective.blocks, most), weights, ridge, diagonal)
    return Quadratic(value, gradient, hessian)


def expand_by_levels(objective: Objective, coef: np.ndarray, order: int) -> Quadratic:
    """With a `Bordered` Hessian, for one predictor and one block of rows that can give one."""
    (value, gradient, (weights,), ridge), (rows,) = _expand(objective, coef), objective.blocks
    hessian = cast(Any, rows.X).bordered(weights[..., 0, 0, :])
    return Quadratic(value, gradient, hessian.plus(ridge))


def _expand(objective: Objective, coef: np.ndarray) -> tuple:
    """The value, the gradient, each block's curvature by row, and the penalty's by coefficient."""

    def of_block(rows: Rows) -> tuple:
        losses, residuals, weights = row_derivatives(objective.loss, rows.predictors(coef), rows.y)
        shares = rows.weights / each(objective.total)
        gradient = rows.summed(residuals * shares[..., None, :])
        return dot(losses, shares), gradient, weights * shares[..., None, None, :]

    values, gradients, weights = zip(*each_block(objective.blocks, of_block), strict=True)
    value, gradient, ridge = sum(values), sum(gradients), np.zeros_like(coef)
    if objective.penalty is not None:
        assert isinstance(objective.penalty, Ridge)
        extra = objective.penalty.expand(objective, coef, 1)
        value, gradient = value + extra.value, gradient + extra.gradient
        ridge += objective.penalty.strength
    return value, gradient, weights, ridge


@dataclass(unsafe_hash=True)
class _Through:
    # The members of a batch share X, so it makes no difference whose blocks these are.
    blocks: Iterable[Rows] = field(compare=False)
    left: float = field(compare=False)

    def __call__(self, weights: tuple[np.ndarray, ...], vector: np.ndarray) -> np.ndarray:
        def of_block(rows: Rows) -> np.ndarray:
            z = rows.predictors(vector)
            return rows.summed(np.einsum("...kmn,...mn->...kn", rows.weights, z))

        self.left -= 1
        if self.left < 0:
            raise TooManyProducts
        pairs = zip(self.blocks, weights, strict=True)
        weighted = [rows._replace(weights=part, offset=None) for rows, part in pairs]
        return sum_over(with_blocks(self.blocks, weighted), of_block)
