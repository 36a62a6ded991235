"""The objective of a wide problem, whose whole Hessian would be too large or too slow to form.

Under L1 only the working set needs one. Where that is large too, v ↦ Xᵀ(W·(X·v)) stands for it.
"""

from collections.abc import Iterable
from typing import Protocol, cast

import numpy as np

from jaxlogit.core.curvature import Partly, Products, add_diagonal
from jaxlogit.core.matrix import Matrix, block_gram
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
from jaxlogit.core.proximal import Lasso, working_set

MOST_FORMED = 600  # coefficients: a larger matrix takes longer than conjugate gradients do


class Narrowable(Matrix, Protocol):
    def only(self, columns: np.ndarray, /) -> Matrix:
        """Some columns of X, in order, the first among them."""
        ...


def expand_by_products(objective: Objective, coef: np.ndarray, order: int) -> Quadratic:
    """Wide problems take only penalties that act on each coefficient alone."""

    def of_block(rows: Rows) -> tuple:
        losses, residuals, weights = row_derivatives(objective.loss, rows.predictors(coef), rows.y)
        shares = rows.weights / objective.total
        return (
            losses @ shares,
            rows.summed(residuals * shares),
            rows._replace(weights=weights * shares),
        )

    values, gradients, blocks = zip(*each_block(objective.blocks, of_block), strict=True)
    value, gradient, ridge = sum(values), sum(gradients), np.zeros_like(coef)
    if objective.penalty is not None:
        assert isinstance(objective.penalty, Ridge)
        extra, ridge = objective.penalty.expand(objective, coef, 1), objective.penalty.strength
        value, gradient = value + extra.value, gradient + extra.gradient

    width, K = blocks[0].X.width, len(blocks[0].weights)
    typical = sum(np.einsum("kkn->k", rows.weights) for rows in blocks)
    diagonal = np.repeat(typical, width) * objective.scale**2 + ridge
    if objective.l1 is None:
        hessian = _products(with_blocks(objective.blocks, blocks), slice(None), ridge, diagonal)
        return Quadratic(value, gradient, hessian)

    chosen = working_set(Lasso(coef, gradient, objective.l1, objective.free, objective.scale))
    columns, place = np.unique(chosen % width, return_inverse=True)
    kept = chosen // width * len(columns) + place  # among the coefficients of those columns
    narrowed = each_block(
        with_blocks(objective.blocks, blocks),
        lambda rows: rows._replace(X=cast(Narrowable, rows.X).only(columns)),
    )
    narrow = with_blocks(objective.blocks, list(narrowed))
    if K * len(columns) > MOST_FORMED:
        hessian = _products(narrow, kept, ridge[chosen], diagonal[chosen])
    else:
        gram = sum_over(narrow, lambda rows: block_gram(rows.X, rows.weights))
        hessian = add_diagonal(gram if K == 1 else gram[np.ix_(kept, kept)], ridge[chosen])
    return Quadratic(value, gradient, Partly(chosen, hessian))


def _products(
    blocks: Iterable[Rows], kept: np.ndarray | slice, ridge: np.ndarray, diagonal: np.ndarray
) -> Products:
    """The blocks' weights are each row's curvature."""
    first = next(iter(blocks))

    def times(vector: np.ndarray) -> np.ndarray:
        full = np.zeros((len(first.weights), first.X.width))
        full.ravel()[kept] = vector

        def of_block(rows: Rows) -> np.ndarray:
            return rows.summed(np.einsum("kmn,mn->kn", rows.weights, rows.X.times(full)))

        return sum_over(blocks, of_block)[kept] + ridge * vector

    return Products(times, diagonal)
