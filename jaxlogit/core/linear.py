"""Cholesky factors, and what follows from them, for one matrix or a batch, in NumPy or JAX.

LAPACK takes one matrix at a time, so a batch of small ones is eliminated with array operations
along the batch. Under `vmap` that is also safer: on a CPU, jaxlib 0.10 spreads a batch of LAPACK
calls over its thread pool and waits for them, so two batches at once can deadlock.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax.custom_batching import custom_vmap
from scipy.linalg import lapack

from jaxlogit.core.control import Array, namespace

SMALL = 16
_lapack: Any = lapack  # SciPy has no type stubs for it


def diagonal(matrix: Array) -> Array:
    return matrix.diagonal(0, -2, -1)


def cholesky(matrix: Array) -> Array:
    """L with L·Lᵀ = matrix. Its diagonal holds NaN unless the matrix is positive definite."""
    if not isinstance(matrix, np.ndarray):
        return _traced_cholesky(matrix)
    if matrix.ndim > 2:
        return _for_batch(cholesky, _eliminate, matrix)
    factor, failed = _lapack.dpotrf(matrix.T, True)
    return factor * np.nan if failed else factor


def cho_solve(factor: Array, rhs: Array) -> Array:
    """x with L·Lᵀ·x = rhs, for a vector rhs."""
    if not isinstance(factor, np.ndarray):
        return _traced_cho_solve(factor, rhs)
    if factor.ndim > 2:
        return _for_batch(cho_solve, _substitute, factor, rhs)
    return _lapack.dpotrs(factor, rhs, True)[0]


def inverse_root(matrix: np.ndarray) -> np.ndarray:
    """The upper triangular A with A·Aᵀ the inverse of a positive definite matrix."""
    if matrix.ndim > 2:
        return _for_batch(inverse_root, _invert_factor, matrix)
    return _lapack.dtrtri(cholesky(matrix), True)[0].T


def inverse(matrix: Array) -> Array:
    """Of a positive definite matrix. Unlike those above, it can be differentiated."""
    if not isinstance(matrix, np.ndarray):
        return _smooth_inverse(matrix)
    root = inverse_root(matrix)
    return root @ root.mT


def log_determinant(matrix: Array) -> Array:
    traced = not isinstance(matrix, np.ndarray)
    return _smooth_log_determinant(matrix) if traced else _log_determinant(matrix)


def _log_determinant(matrix: Array) -> Array:
    return 2 * namespace(matrix).log(diagonal(cholesky(matrix))).sum(axis=-1)


def _for_batch(single: Callable, together: Callable, *stacks: np.ndarray) -> np.ndarray:
    count, size = stacks[0].shape[:2]
    if count and (size > 2 * SMALL or count < 4 * size):
        return np.stack([single(*member) for member in zip(*stacks, strict=True)])
    with np.errstate(all="ignore"):
        return np.moveaxis(together(*(np.moveaxis(a, 0, -1).copy() for a in stacks)), -1, 0)


# In the next five functions the batch is the last axis, so that each operation runs along it.


def _eliminate(matrix: Array) -> Array:
    xp = namespace(matrix)

    def step(j: Array, factor: Array) -> Array:
        column = matrix[:, j] - _combine(factor, factor[j], j)
        places = xp.arange(len(matrix), dtype=np.int32)[:, None]
        return _set(factor, (slice(None), j), xp.where(places >= j, column / column[j] ** 0.5, 0))

    return _for_each_place(step, xp.zeros_like(matrix))


def _forward(factor: Array, rhs: Array) -> Array:
    def step(j: Array, x: Array) -> Array:
        known = _combine(x[None], factor[j], j)[0]
        return _set(x, j, (rhs[j] - known) / factor[j, j])

    return _for_each_place(step, namespace(rhs).zeros_like(rhs))


def _substitute(factor: Array, rhs: Array) -> Array:
    # Read from its far corner, Lᵀ is lower triangular too.
    return _forward(factor.swapaxes(0, 1)[::-1, ::-1], _forward(factor, rhs)[::-1])[::-1]


def _invert_factor(matrix: Array) -> Array:
    xp, factor = namespace(matrix), _eliminate(matrix)
    identity = xp.eye(len(matrix), dtype=matrix.dtype)[:, :, None]

    def step(j: Array, root: Array) -> Array:
        column = (identity[j] - _combine(root, factor[j], j)) / factor[j, j]
        return _set(root, (slice(None), j), column)

    return _for_each_place(step, xp.zeros_like(matrix))


def _combine(columns: Array, shares: Array, count: Array) -> Array:
    """Σ columns[:, k]·shares[k]. Past `count` the columns are still zero, which NumPy can skip."""
    if isinstance(columns, np.ndarray):
        return np.einsum("ikb,kb->ib", columns[:, :count], shares[:count])
    return (columns * shares[None]).sum(axis=1)


def _set(array: Array, place: Any, values: Array) -> Array:
    if not isinstance(array, np.ndarray):
        return array.at[place].set(values)
    array[place] = values
    return array


def _for_each_place(step: Callable, state: Array) -> Array:
    if not isinstance(state, np.ndarray):
        return jax.lax.fori_loop(jnp.int32(0), jnp.int32(len(state)), step, state)
    for j in range(len(state)):
        state = step(j, state)
    return state


def _batched_with(together: Callable[..., Array], function: Callable[..., Array]) -> Any:
    single = custom_vmap(function)

    @single.def_vmap
    def rule(size: int, is_batched: list[bool], *arguments: Array) -> tuple[Array, bool]:
        pairs = zip(arguments, is_batched, strict=True)
        stacks = [a if batched else jnp.broadcast_to(a, (size, *a.shape)) for a, batched in pairs]
        if jax.default_backend() != "cpu":
            return jax.vmap(function)(*stacks), True
        if stacks[0].shape[1] > SMALL:
            return jax.lax.map(lambda member: single(*member), stacks), True
        with jax.numpy_rank_promotion("allow"):
            return jnp.moveaxis(together(*(jnp.moveaxis(a, 0, -1) for a in stacks)), -1, 0), True

    return single


_traced_cholesky = _batched_with(_eliminate, lambda matrix: jnp.linalg.cholesky(matrix))
_traced_cho_solve = _batched_with(
    _substitute, lambda factor, rhs: jax.scipy.linalg.cho_solve((factor, True), rhs)
)
_traced_inverse_root = _batched_with(
    _invert_factor,
    lambda matrix: (
        jax.scipy.linalg.solve_triangular(
            jnp.linalg.cholesky(matrix), jnp.eye(len(matrix), dtype=matrix.dtype), lower=True
        ).T
    ),
)


@jax.custom_jvp
def _smooth_inverse(matrix: Array) -> Array:
    root = _traced_inverse_root(matrix)
    return jnp.matmul(root, root.T, precision="highest")


@_smooth_inverse.defjvp
def _inverse_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    result = _smooth_inverse(*primals)
    return result, -jnp.linalg.multi_dot([result, tangents[0], result], precision="highest")


_smooth_log_determinant = jax.custom_jvp(_log_determinant)


@_smooth_log_determinant.defjvp
def _log_determinant_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return _smooth_log_determinant(*primals), jnp.sum(_smooth_inverse(*primals) * tangents[0])
