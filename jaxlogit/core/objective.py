"""The objective: a weighted sum of one loss over rows, and a penalty added once.

Autodiff is applied to the loss of one row, and the chain rule through z = X·b is two matrix
products. That takes less time and memory than differentiating with respect to b directly.

The coefficients are one flat vector: those of the first linear predictor, then of the second.
"""

import abc
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import numpy as np

from jaxlogit.core.control import Array, dot, each, namespace, select_if_batched
from jaxlogit.core.losses import LOGISTIC, Loss
from jaxlogit.core.matrix import Dense, Matrix, block_gram
from jaxlogit.runtime.tiles import by_row

T = TypeVar("T")


class Quadratic(NamedTuple):
    """A function around one point."""

    value: Array
    gradient: Array = None
    hessian: Any = None


class Rows(NamedTuple):
    """The rows are the last axis of each array."""

    X: Matrix
    y: Array  # a vector for each row, as the loss takes it
    weights: Array
    offset: Array = None  # a vector for each row, as z is

    def predictors(self, coef: Array) -> Array:
        """z, as predictors × rows."""
        z = self.X.times(coef.reshape(*coef.shape[:-1], -1, self.X.width))
        return z if self.offset is None else z + self.offset

    def summed(self, residuals: Array) -> Array:
        """Xᵀr, as one flat vector."""
        sums = self.X.transposed_times(residuals)
        return sums.reshape(*sums.shape[:-2], -1)

    def expand(self, loss: Loss, coef: Array, total: Array, order: int) -> Quadratic:
        """These rows' part of the mean loss. The other kernels answer this too."""
        losses, residuals, weights = row_derivatives(loss, self.predictors(coef), self.y, order)
        shares = self.weights / each(total)
        return Quadratic(
            dot(losses, shares),
            self.summed(residuals * shares[..., None, :]) if order >= 1 else None,
            block_gram(self.X, weights * shares[..., None, None, :]) if order >= 2 else None,
        )

    def select(self, members: Array) -> "Rows":
        X = self.X
        X = Dense(select_if_batched(X.columns, members, 2)) if isinstance(X, Dense) else X
        y, offset = (select_if_batched(a, members, 2) for a in (self.y, self.offset))
        return Rows(X, y, select_if_batched(self.weights, members, 1), offset)


class Chunks(abc.ABC):
    """Blocks that know how best to be passed over."""

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Rows]: ...

    @abc.abstractmethod
    def map(self, function: Callable[[Rows], T]) -> Iterator[T]: ...

    @abc.abstractmethod
    def holding(self, blocks: Iterable[Rows]) -> "Chunks": ...


class SmoothPenalty(Protocol):
    def expand(self, objective: "Objective", coef: Array, order: int) -> Quadratic: ...

    def select(self, members: Array) -> "SmoothPenalty": ...


class Objective(NamedTuple):
    """In NumPy, any array here may have a batch axis first. The others are shared."""

    blocks: Iterable[Rows]  # chunks of rows only add
    total: Array  # the sum of their weights
    loss: Loss  # of two vectors, z and y
    free: Array  # which coefficients may move
    scale: Array  # a typical |x| for each coefficient, which puts steps in units of z
    penalty: SmoothPenalty | None = None
    l1: Array = None  # the factor of each |b|
    constraint_projection: Array = None  # on the linear functions of b that may not change

    def select(self, members: Array) -> "Objective":
        free, scale, l1 = (select_if_batched(a, members, 1) for a in (self[3], self[4], self.l1))
        blocks = self.blocks
        if isinstance(blocks, tuple) or np.ndim(self.total):  # or else a stream would be held
            blocks = with_blocks(blocks, [rows.select(members) for rows in blocks])
        total, held = select_if_batched(self.total, members, 0), self.constraint_projection
        penalty = None if self.penalty is None else self.penalty.select(members)
        held = select_if_batched(held, members, 2)
        return Objective(blocks, total, self.loss, free, scale, penalty, l1, held)


def with_blocks(like: Iterable[Rows], blocks: Iterable[Rows]) -> Iterable[Rows]:
    return like.holding(blocks) if isinstance(like, Chunks) else tuple(blocks)


def each_block(blocks: Iterable[Rows], function: Callable[[Rows], T]) -> Iterator[T]:
    return blocks.map(function) if isinstance(blocks, Chunks) else map(function, blocks)


def sum_over(blocks: Iterable[Rows], function: Callable[[Rows], T]) -> T:
    return functools.reduce(_add, each_block(blocks, function))


def expand(objective: Objective, coef: Array, order: int = 2) -> Quadratic:
    """The smooth part's value and first `order` derivatives, in one pass over the rows."""
    loss, total = objective.loss, objective.total
    mean = sum_over(objective.blocks, lambda rows: rows.expand(loss, coef, total, order))
    if objective.penalty is None:
        return mean
    return _add(mean, objective.penalty.expand(objective, coef, order))


def row_derivatives(loss: Loss, z: Array, y: Array, order: int = 2) -> Quadratic:
    """Each row's loss, its residual ∂ℓ/∂z and its IRLS weight ∂²ℓ/∂z²."""
    if isinstance(z, np.ndarray):  # one compilation serves lower orders too, where that is cheap
        order = 2 if z.shape[-2] == 1 else max(order, 1)
    return Quadratic(*by_row(_UP_TO[order], loss, z, y, is_cheap=loss is LOGISTIC))


_UP_TO = (
    lambda loss, z, y: (loss(z, y),),
    lambda loss, z, y: jax.value_and_grad(loss)(z, y),
    lambda loss, z, y: (*jax.value_and_grad(loss)(z, y), jax.hessian(loss)(z, y)),
)


def l1_value(l1: Array, coef: Array) -> Array:
    # b·sign(b) and not abs(b), whose derivative JAX sets to 1 at zero.
    return 0 if l1 is None else dot(coef * namespace(coef).sign(coef), l1)


def _add(a: T, b: T) -> T:
    return jax.tree.map(operator.add, a, b)
