"""Cholesky factors, and what follows from them, for one matrix or a batch, in NumPy or JAX.

Under `vmap` on a CPU, jaxlib 0.10 spreads a batch of LAPACK calls over its thread pool and waits
for them, so two batches at once can deadlock. A traced batch therefore never reaches LAPACK whole:
small matrices are eliminated with array operations, and large ones go one at a time.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax.custom_batching import custom_vmap, sequential_vmap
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
        try:
            return np.linalg.cholesky(matrix)
        except np.linalg.LinAlgError:  # NumPy does not say which members failed
            return np.stack([cholesky(member) for member in matrix])
    factor, failed = _lapack.dpotrf(matrix.T, True)
    return factor * np.nan if failed else factor


def cho_solve(factor: Array, rhs: Array) -> Array:
    """x with L·Lᵀ·x = rhs, for a vector rhs."""
    if not isinstance(factor, np.ndarray):
        return _traced_cho_solve(factor, rhs)
    if factor.ndim == 2:
        return _lapack.dpotrs(factor, rhs, True)[0]
    if _are_few(factor):
        return np.stack([cho_solve(*member) for member in zip(factor, rhs, strict=True)])
    # Read from its far corner, Lᵀ is lower triangular too.
    halfway = _solve_lower(factor, rhs)
    return _solve_lower(factor.mT[..., ::-1, ::-1], halfway[..., ::-1])[..., ::-1]


def inverse_root(matrix: np.ndarray) -> np.ndarray:
    """The upper triangular A with A·Aᵀ the inverse of a positive definite matrix."""
    if matrix.ndim == 2:
        return _lapack.dtrtri(cholesky(matrix), True)[0].T
    if _are_few(matrix):
        return np.stack([inverse_root(member) for member in matrix])
    return _solve_lower(cholesky(matrix)[..., None, :, :], np.eye(matrix.shape[-1]))


def _are_few(stack: np.ndarray) -> bool:
    """Whether a loop over the members is quicker than one over the rows of a matrix."""
    *batch, size, _ = stack.shape
    return 0 < math.prod(batch) < 4 * size


def _solve_lower(factors: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    """Forward substitution for a batch. `np.linalg.solve` takes 3 to 10 times as long."""
    x = np.empty(np.broadcast_shapes(rhs.shape, factors.shape[:-1]), factors.dtype)
    with np.errstate(all="ignore"):
        for j in range(factors.shape[-1]):
            known = np.einsum("...k,...k->...", factors[..., j, :j], x[..., :j])
            x[..., j] = (rhs[..., j] - known) / factors[..., j, j]
    return x


def inverse(matrix: Array) -> Array:
    """The inverse of a positive definite matrix. JAX can differentiate it, but not `cholesky`."""
    if not isinstance(matrix, np.ndarray):
        return _smooth_inverse(matrix)
    root = inverse_root(matrix)
    return root @ root.mT


def eigh(matrix: Array) -> tuple[Array, Array]:
    """The eigenvalues of a symmetric matrix, the least first, and its eigenvectors as columns."""
    if isinstance(matrix, np.ndarray):
        return np.linalg.eigh(matrix)
    if jax.default_backend() != "cpu":
        return jnp.linalg.eigh(matrix)
    return sequential_vmap(lambda member: jnp.linalg.eigh(member))(matrix)


def log_determinant(matrix: Array) -> Array:
    traced = not isinstance(matrix, np.ndarray)
    return _smooth_log_determinant(matrix) if traced else _log_determinant(matrix)


def _log_determinant(matrix: Array) -> Array:
    return 2 * namespace(matrix).log(diagonal(cholesky(matrix))).sum(axis=-1)


# The next five functions are traced, with the batch last so that each operation runs along it.


def _eliminate(matrix: Array) -> Array:
    rows = jnp.arange(len(matrix), dtype=jnp.int32)[:, None]

    def fill_column(j: Array, factor: Array) -> Array:
        column = matrix[:, j] - (factor * factor[j]).sum(axis=1)
        return factor.at[:, j].set(jnp.where(rows >= j, column / column[j] ** 0.5, 0))

    return _fill_in_turn(fill_column, matrix)


def _forward(factor: Array, rhs: Array) -> Array:
    def fill_entry(j: Array, x: Array) -> Array:
        return x.at[j].set((rhs[j] - (x * factor[j]).sum(axis=0)) / factor[j, j])

    return _fill_in_turn(fill_entry, rhs)


def _substitute(factor: Array, rhs: Array) -> Array:
    """Forward through L, then backward through Lᵀ."""
    return _forward(factor.swapaxes(0, 1)[::-1, ::-1], _forward(factor, rhs)[::-1])[::-1]


def _invert_factor(matrix: Array) -> Array:
    factor = _eliminate(matrix)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)[:, :, None]

    def fill_column(j: Array, root: Array) -> Array:
        return root.at[:, j].set((identity[j] - (root * factor[j]).sum(axis=1)) / factor[j, j])

    return _fill_in_turn(fill_column, matrix)


def _fill_in_turn(fill: Callable, like: Array) -> Array:
    """Start from zeros, so that a sum over all the entries counts only those filled so far."""
    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(len(like)), fill, jnp.zeros_like(like))


def _batched_with(together: Callable[..., Array], function: Callable[..., Array]) -> Any:
    single = custom_vmap(function)

    def on_a_cpu(*stacks: Array) -> Array:
        if stacks[0].shape[1] > SMALL:
            return jax.lax.map(lambda member: single(*member), stacks)
        with jax.numpy_rank_promotion("allow"):
            return jnp.moveaxis(together(*(jnp.moveaxis(a, 0, -1) for a in stacks)), -1, 0)

    @single.def_vmap
    def rule(size: int, is_batched: list[bool], *arguments: Array) -> tuple[Array, bool]:
        pairs = zip(arguments, is_batched, strict=True)
        stacks = [a if batched else jnp.broadcast_to(a, (size, *a.shape)) for a, batched in pairs]
        return jax.lax.platform_dependent(*stacks, cpu=on_a_cpu, default=jax.vmap(function)), True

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
