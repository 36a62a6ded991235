"""The objective of a wide problem: v ↦ Xᵀ(W·(X·v)) stands for a Hessian too large to hold."""

import functools
from typing import Any, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxlogit.core.curvature import Products
from jaxlogit.core.matrix import Matrix
from jaxlogit.core.objective import (
    Chunks,
    Problem,
    Quadratic,
    Rows,
    approximate,
    penalty_value,
    row_derivatives,
    sum_over,
)

NEAR = 0.9  # a zero whose gradient is this share of its L1 strength may soon leave zero


class Narrowable(Matrix, Protocol):
    def only(self, columns: Any, /) -> Matrix:
        """X, for products that need no other columns."""
        ...

    def gram_among(self, columns: Any, weights: Any, /) -> Any:
        """The rows and columns of XᵀWX for some columns of X, given in order."""
        ...


def approximate_by_products(problem: Problem, coef: Array) -> Quadratic:
    assert isinstance(problem.blocks, Chunks)
    here, awake = approximate(problem, coef, order=1), problem.free
    if problem.l1 is not None:
        # Most zeros stay zero, so a product need not read their columns. The next gradient checks.
        awake = awake & ((coef != 0) | (jnp.abs(here.gradient) >= NEAR * problem.l1))

    def with_curvature(rows: Rows) -> Rows:
        W = row_derivatives(problem.loss, rows.X.times(coef), *rows[1:], 2).hessian
        return rows._replace(weights=W)

    blocks = problem.blocks.changed(with_curvature)
    diagonal = _penalty_curvature(problem._replace(blocks=()), coef)

    @functools.cache
    def narrowed() -> Chunks:
        columns = jnp.any(awake.reshape(len(coef), -1), axis=1)
        return blocks.changed(lambda rows: rows._replace(X=cast(Narrowable, rows.X).only(columns)))

    def times(v: Array) -> Array:
        shaped = v.reshape(coef.shape)

        def of_block(rows: Rows) -> Array:
            return rows.X.transposed_times(_row_products(rows.weights, rows.X.times(shaped)))

        return jnp.ravel(sum_over(narrowed(), of_block)) / problem.total + diagonal * v

    def block(chosen: Array) -> Any:
        n_classes = coef.size // len(coef)
        column, of_class = np.divmod(np.asarray(chosen), n_classes)
        columns, place = np.unique(column, return_inverse=True)
        gram = sum_over(blocks, lambda r: cast(Narrowable, r.X).gram_among(columns, r.weights))
        kept = place * n_classes + of_class
        return gram[np.ix_(kept, kept)] / problem.total + np.diag(np.asarray(diagonal)[chosen])

    summed = sum_over(blocks, lambda rows: jnp.sum(rows.weights, axis=0)) / problem.total
    typical = summed if coef.ndim == 1 else jnp.diag(summed)[None, :]
    rough_diagonal = jnp.ravel(typical * problem.scale**2) + diagonal
    return here._replace(hessian=Products(times, rough_diagonal, awake.ravel(), block))


@jax.jit
def _penalty_curvature(problem: Problem, coef: Array) -> Array:
    """Wide problems take only penalties that act on each coefficient alone: a diagonal Hessian."""
    gradient = jax.grad(functools.partial(penalty_value, problem))
    return jax.jvp(gradient, (coef,), (jnp.ones_like(coef),))[1].ravel()


_row_products = jax.jit(jax.vmap(jnp.dot))
