"""The objective: a weighted sum of one loss over rows, and a penalty added once.

Autodiff is applied to the loss of one row, and the chain rule through z = X·b is two matrix
products. That takes less time and memory than differentiating with respect to b directly.
"""

import abc
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxlogit.core.curvature import restrict
from jaxlogit.core.likelihood import information
from jaxlogit.core.linear import log_determinant
from jaxlogit.core.losses import Loss
from jaxlogit.core.matrix import Matrix
from jaxlogit.core.penalties import Firth

T = TypeVar("T")


class Rows(NamedTuple):
    X: Matrix
    y: Any
    weights: Any
    offset: Any = None


class Problem(NamedTuple):
    blocks: Iterable[Rows]  # chunks of rows only add
    total: Any  # the sum of their weights
    loss: Loss
    free: Any  # which coefficients may move; it has their shape
    scale: Any  # a typical |x| for each coefficient, which puts steps in units of z
    penalty: Callable[[Array], Array] | Firth | None = None  # the smooth part
    l1: Any = None  # the factor of each |b|


class Quadratic(NamedTuple):
    """The smooth part of the objective around one point."""

    value: Any
    gradient: Any = None
    hessian: Any = None  # square, over the flattened coefficients


class Chunks(abc.ABC):
    """Blocks that stay outside JAX, and know how best to be passed over."""

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Rows]: ...

    @abc.abstractmethod
    def map(self, function: Callable[[Rows], T]) -> Iterator[T]: ...

    @abc.abstractmethod
    def changed(self, function: Callable[[Rows], Rows]) -> "Chunks":
        """The function of each block, held in memory."""


def sum_over(blocks: Iterable[Rows], function: Callable[[Rows], T]) -> T:
    parts = blocks.map(function) if isinstance(blocks, Chunks) else map(function, blocks)
    return functools.reduce(_add, parts)


def approximate(problem: Problem, coef: Array, order: int = 2) -> Quadratic:
    """The value and the first `order` derivatives at `coef`, in one pass over the rows."""

    def of_block(rows: Rows) -> Quadratic:
        z = rows.X.times(coef)
        by_row = row_derivatives(problem.loss, z, rows.y, rows.weights, rows.offset, order)
        return Quadratic(
            by_row.value,
            rows.X.transposed_times(by_row.gradient) if order >= 1 else None,
            rows.X.gram(by_row.hessian) if order >= 2 else None,
        )

    summed = sum_over(problem.blocks, of_block)
    mean = jax.tree.map(lambda part: part / problem.total, summed)
    if problem.penalty is None:
        return mean
    seen = problem if isinstance(problem.penalty, Firth) else problem._replace(blocks=())
    return _add(mean, _approximate_penalty(seen, coef, order))


@functools.partial(jax.jit, static_argnames="order")
def row_derivatives(
    loss: Loss, z: Array, y: Array, weights: Array, offset: Array | None, order: int
) -> Quadratic:
    """The weighted sum of losses, each row's residual ∂ℓ/∂z and each row's IRLS weight ∂²ℓ/∂z²."""
    z = z if offset is None else z + offset

    def weighted(function: Loss) -> Array:
        return jax.vmap(lambda z, y, w: w * function(z, y))(z, y, weights)

    return Quadratic(
        jnp.sum(weighted(loss)),
        weighted(jax.grad(loss)) if order >= 1 else None,
        weighted(jax.hessian(loss)) if order >= 2 else None,
    )


def expected_information(problem: Problem, coef: Array) -> Array:
    """XᵀWX, with the curvature that the model expects in place of the observed one."""

    def of_block(rows: Rows) -> Array:
        z = rows.X.times(coef)
        return rows.X.gram(_row_information(problem.loss, z, rows.weights, rows.offset))

    return sum_over(problem.blocks, of_block)


def penalty_value(problem: Problem, coef: Array) -> Array:
    """The smooth part of the penalty."""
    if problem.penalty is None:
        return jnp.zeros((), coef.dtype)
    if isinstance(problem.penalty, Firth):
        matrix = restrict(expected_information(problem, coef), problem.free.ravel())
        return -log_determinant(matrix) / 2 / problem.total
    return problem.penalty(coef)


def l1_value(l1: Array | None, coef: Array) -> Array:
    # b·sign(b) and not abs(b), whose derivative JAX sets to 1 at zero.
    return jnp.zeros((), coef.dtype) if l1 is None else jnp.sum(l1 * coef * jnp.sign(coef))


@functools.partial(jax.jit, static_argnames="order")
def _approximate_penalty(problem: Problem, coef: Array, order: int) -> Quadratic:
    value_and_grad = jax.value_and_grad(functools.partial(penalty_value, problem))
    if order < 2:
        value, gradient = value_and_grad(coef)
        return Quadratic(value, gradient if order else None)
    (value, gradient), along = jax.linearize(value_and_grad, coef)
    axes = jnp.eye(coef.size, dtype=coef.dtype).reshape(-1, *coef.shape)
    # Firth's penalty holds a copy of X for each direction, so it takes them one at a time.
    together = None if isinstance(problem.penalty, Firth) else coef.size
    hessian = jax.lax.map(lambda axis: along(axis)[1].ravel(), axes, batch_size=together)
    return Quadratic(value, gradient, hessian)


@jax.jit
def _row_information(loss: Loss, z: Array, weights: Array, offset: Array | None) -> Array:
    z = z if offset is None else z + offset
    return jax.vmap(lambda z, w: w * information(loss, z))(z, weights)


def _add(a: T, b: T) -> T:
    return jax.tree.map(operator.add, a, b)
