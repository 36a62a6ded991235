"""Solving H·d = r, with the Hessian H as a matrix or known only by its products."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.core import linear
from jaxlogit.core.control import Array, choose, dot, each, namespace, repeat
from jaxlogit.core.matrix import product


class Products(NamedTuple):
    """A Hessian that is never formed."""

    times: Callable[[np.ndarray], np.ndarray]
    rough_diagonal: np.ndarray


class Partly(NamedTuple):
    """A Hessian among only the coefficients that the next step may move."""

    chosen: np.ndarray
    hessian: np.ndarray | Products


class Definite(NamedTuple):
    """A Hessian, damped as far as it takes to make it positive definite."""

    matrix: Any
    factor: Array
    damping: Array


def diagonal(hessian: Any) -> Array:
    if isinstance(hessian, Partly):
        return diagonal(hessian.hessian)
    return hessian.rough_diagonal if isinstance(hessian, Products) else linear.diagonal(hessian)


def times(hessian: Any, vector: Array) -> Array:
    if isinstance(hessian, Products):
        return hessian.times(vector)
    return product(vector[..., None, :], hessian)[..., 0, :]


def restrict(matrix: Array, free: Array) -> Array:
    """The identity in place of the rows and columns that are not free."""
    if isinstance(free, np.ndarray) and free.all():
        return matrix
    xp = namespace(matrix)
    identity = xp.eye(free.shape[-1], dtype=matrix.dtype)
    return xp.where(free[..., None] & free[..., None, :], matrix, identity)


def add_diagonal(hessian: Any, extra: Array) -> Any:
    if isinstance(hessian, Products):
        return Products(lambda v: hessian.times(v) + extra * v, hessian.rough_diagonal + extra)
    if not isinstance(hessian, np.ndarray):
        return hessian + namespace(hessian).diag(extra)
    summed = hessian.copy()
    np.einsum("...ii->...i", summed)[...] += extra
    return summed


def sound_pivots(factor: Array, matrix: Array) -> Array:
    """Cholesky can give a finite factor of a singular matrix."""
    rounding = 100 * np.finfo(matrix.dtype).eps
    return linear.diagonal(factor) ** 2 > rounding * linear.diagonal(matrix)


def make_definite(hessian: Any, free: Array, scale: Array, damped: Array = None) -> Definite:
    """Add a multiple of diag(scale²), so that a step goes downhill where curvature is negative.

    `damped` limits that to some of the coefficients.
    """
    if isinstance(hessian, Products):
        return Definite(hessian, None, np.float64(0))
    xp, limits = namespace(hessian), np.finfo(hessian.dtype)
    matrix = restrict(hessian, free)
    undamped = xp.zeros(matrix.shape[:-2], matrix.dtype)[()]
    attempt = Definite(matrix, linear.cholesky(matrix), undamped)

    def failed(attempt: Definite, _: Array, free: Array, scale: Array, *__: Array) -> Array:
        # Under separation the gradient can underflow to zero just before the curvature does.
        alive = ~free | (linear.diagonal(attempt.factor) > limits.tiny**0.25 * scale)
        sound = sound_pivots(attempt.factor, attempt.matrix) & alive
        return ~sound.all(axis=-1) & (attempt.damping < np.inf)

    def retry(attempt: Definite, hessian: Array, free: Array, scale: Array, damped: Array) -> Any:
        largest = xp.where(free, abs(linear.diagonal(hessian)) / scale**2, 0).max(axis=-1)
        least = limits.eps**0.5 * largest + limits.tiny**0.5
        damping = xp.maximum(4 * attempt.damping, least)
        extra = xp.where(damped, each(damping) * scale**2, 0)
        matrix = restrict(add_diagonal(hessian, extra), free)
        return Definite(matrix, linear.cholesky(matrix), damping)

    vectors = (free, scale, free if damped is None else damped)
    return repeat(failed, retry, attempt, hessian, *for_each_member(hessian, *vectors))


def for_each_member(hessian: Any, *vectors: Array) -> tuple[Array, ...]:
    """Vectors that a batch shares, repeated so that each member can leave with its own."""
    if getattr(hessian, "ndim", 2) == 2:
        return vectors
    return tuple(np.broadcast_to(vector, hessian.shape[:-1]) for vector in vectors)


def solve(hessian: Any, rhs: Array, free: Array, factor: Array = None) -> Array:
    """d with H·d = rhs among the free coordinates, and zero in the others."""
    rhs = namespace(rhs).where(free, rhs, 0)
    if isinstance(hessian, Products):
        return _conjugate_gradients(hessian, rhs, free)
    if factor is not None:
        return linear.cho_solve(factor, rhs)
    if isinstance(free, np.ndarray) and free.shape[-1] > 32:  # a lasso's support is often small
        used = np.flatnonzero(free.reshape(-1, free.shape[-1]).any(axis=0))
        if len(used):
            inner = restrict(hessian.take(used, -2).take(used, -1), free[..., used])
            rhs[..., used] = linear.cho_solve(linear.cholesky(inner), rhs[..., used])
        return rhs
    return linear.cho_solve(linear.cholesky(restrict(hessian, free)), rhs)


def accuracy(hessian: Any) -> float:
    """The share of the right-hand side that `solve` may leave. Newton's next step mends it."""
    return 0.02 if isinstance(hessian, Products) else float(np.finfo(hessian.dtype).eps) ** 0.5


def secant_update(hessian: Array, step: Array, change: Array) -> Array:
    """BFGS: the nearby Hessian that explains this `change` of gradient over this `step`."""
    xp, expected = namespace(step), times(hessian, step)
    seen, modelled = dot(step, change), dot(step, expected)
    vectors = xp.stack([change, expected], axis=-1)
    scaled = xp.stack([change / each(seen), -expected / each(modelled)], axis=-2)
    return choose((seen > 0) & (modelled > 0), hessian + product(vectors, scaled), hessian)


def _conjugate_gradients(hessian: Products, rhs: np.ndarray, free: np.ndarray) -> np.ndarray:
    rough = hessian.rough_diagonal
    solution, residual, direction = np.zeros_like(rhs), rhs, rhs / rough
    size = residual @ direction
    enough = accuracy(hessian) ** 2 * size
    for _ in range(10 * int(free.sum())):
        if not size > enough:
            break
        mapped = hessian.times(direction) * free
        curvature = direction @ mapped
        if not curvature > 0:
            return solution if solution.any() else direction
        solution += size / curvature * direction
        residual -= size / curvature * mapped
        size, previous = residual @ (residual / rough), size
        direction = residual / rough + size / previous * direction
    return solution
