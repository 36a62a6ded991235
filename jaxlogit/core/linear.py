"""Cholesky factors, and what follows from them, in a form that is fast and safe under `vmap`.

On a CPU, jaxlib 0.10 spreads a batch of LAPACK calls over its thread pool and waits for them, so
two batches at once can deadlock. Here a batch of small matrices is eliminated with array
operations, which is faster too, and large ones go to LAPACK one at a time.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax.custom_batching import custom_vmap
from jaxtyping import Array

SMALL = 16


@custom_vmap
def cholesky(matrix: Array) -> Array:
    """L with L·Lᵀ = matrix. It holds NaN unless the matrix is positive definite."""
    return jnp.linalg.cholesky(matrix)


@custom_vmap
def cho_solve(factor: Array, rhs: Array) -> Array:
    """x with L·Lᵀ·x = rhs, for a vector rhs."""
    return jax.scipy.linalg.cho_solve((factor, True), rhs)


@jax.custom_jvp
def inverse(matrix: Array) -> Array:
    """Of a positive definite matrix. Unlike the two above, it can be differentiated."""
    return _inverse(matrix)


@inverse.defjvp
def _inverse_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    result = inverse(*primals)
    return result, -jnp.linalg.multi_dot([result, tangents[0], result], precision="highest")


@jax.custom_jvp
def log_determinant(matrix: Array) -> Array:
    return 2 * jnp.sum(jnp.log(jnp.diag(cholesky(matrix))))


@log_determinant.defjvp
def _log_determinant_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return log_determinant(*primals), jnp.sum(inverse(*primals) * tangents[0])


@custom_vmap
def _inverse(matrix: Array) -> Array:
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(matrix), True), identity)


# The batch is the last axis from here on, so that each operation runs along it.


def _eliminate(matrix: Array) -> Array:
    places = jnp.arange(len(matrix), dtype=jnp.int32)[:, None]

    def step(j: Array, rest: Array) -> Array:
        column = jnp.where(places >= j, rest[j] * jax.lax.rsqrt(rest[j, j])[None], 0)
        return jnp.where(places[:, None] == j, column[None], rest - column[:, None] * column[None])

    return jnp.swapaxes(_for_each_place(matrix, step, matrix), 0, 1)


def _substitute(factor: Array, rhs: Array) -> Array:
    size = len(factor)
    places = jnp.arange(size, dtype=jnp.int32).reshape((size,) + (1,) * (rhs.ndim - 1))

    def sweep(x: Array, j: Array, column: Array) -> Array:
        column = column.reshape((size,) + (1,) * (x.ndim - 2) + column.shape[1:])
        known = (x[j] / column[j])[None]
        return jnp.where(places == j, known, x - column * known)

    def back(i: Array, x: Array) -> Array:
        return sweep(x, size - 1 - i, factor[size - 1 - i])

    return _for_each_place(
        factor, back, _for_each_place(factor, lambda j, x: sweep(x, j, factor[:, j]), rhs)
    )


def _invert(matrix: Array) -> Array:
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)[:, :, None]
    return _substitute(_eliminate(matrix), jnp.broadcast_to(identity, matrix.shape))


def _for_each_place(matrix: Array, step: Callable, start: Array) -> Array:
    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(len(matrix)), step, start)


def _batch_with(single: custom_vmap, together: Callable[..., Array]) -> None:
    @single.def_vmap
    def rule(size: int, is_batched: list[bool], *arguments: Array) -> tuple[Array, bool]:
        pairs = zip(arguments, is_batched, strict=True)
        stacks = [a if batched else jnp.broadcast_to(a, (size, *a.shape)) for a, batched in pairs]
        if jax.default_backend() != "cpu":
            return jax.vmap(single.fun)(*stacks), True
        if stacks[0].shape[1] > SMALL:
            return jax.lax.map(lambda each: single(*each), stacks), True
        return jnp.moveaxis(together(*(jnp.moveaxis(a, 0, -1) for a in stacks)), -1, 0), True


_batch_with(cholesky, _eliminate)
_batch_with(cho_solve, _substitute)
_batch_with(_inverse, _invert)
