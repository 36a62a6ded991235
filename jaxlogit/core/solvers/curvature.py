"""Solving H·d = r, with the Hessian H as a matrix, `Bordered`, or known only by its products."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import register_dataclass

from jaxlogit.core import linear
from jaxlogit.core.control import Array, choose, dot, each, namespace, repeat
from jaxlogit.core.matrix import product
from jaxlogit.core.solvers.bordered import Bordered


@register_dataclass
@dataclass(frozen=True)
class MatrixFree:
    """A Hessian that is never formed: v ↦ through_rows(weights, v) + ridge·v."""

    through_rows: Callable[[Any, np.ndarray], np.ndarray] = field(metadata={"static": True})
    weights: Any  # each row's curvature
    ridge: np.ndarray
    rough_diagonal: np.ndarray


class Definite(NamedTuple):
    """A Hessian, damped as far as it takes to make it positive definite."""

    matrix: Any
    factor: Array
    damping: Array


def diagonal(hessian: Any) -> Array:
    return hessian.rough_diagonal if isinstance(hessian, MatrixFree) else linear.diagonal(hessian)


def times(hessian: Any, vector: Array) -> Array:
    if isinstance(hessian, MatrixFree):
        return hessian.through_rows(hessian.weights, vector) + hessian.ridge * vector
    return product(vector[..., None, :], hessian)[..., 0, :]


def restrict(matrix: Array, free: Array) -> Array:
    """The identity in place of the rows and columns that are not free."""
    if isinstance(free, np.ndarray) and free.all():
        return matrix
    if isinstance(matrix, Bordered):
        return matrix.restricted(free)
    xp = namespace(matrix)
    identity = xp.eye(free.shape[-1], dtype=matrix.dtype)
    return xp.where(free[..., None] & free[..., None, :], matrix, identity)


def add_diagonal(hessian: Any, extra: Array) -> Any:
    if isinstance(hessian, MatrixFree):
        return replace(
            hessian, ridge=hessian.ridge + extra, rough_diagonal=diagonal(hessian) + extra
        )
    if isinstance(hessian, Bordered):
        return hessian.plus(extra)
    if not isinstance(hessian, np.ndarray):
        return hessian + namespace(hessian).diag(extra)
    summed = hessian.copy()
    np.einsum("...ii->...i", summed)[...] += extra
    return summed


def cholesky(matrix: Any) -> Any:
    return matrix.cholesky() if isinstance(matrix, Bordered) else linear.cholesky(matrix)


def exceeds(matrix: Any, least: Array) -> Array:
    """Whether every eigenvalue does: just then, the shifted matrix has a Cholesky factor."""
    if not diagonal(matrix).shape[-1]:
        return np.ones(np.shape(least), bool)
    with np.errstate(all="ignore"):
        factor = cholesky(add_diagonal(matrix, -each(least) + 0 * diagonal(matrix)))
    return (diagonal(factor) > 0).all(axis=-1)


def sound_pivots(factor: Array, matrix: Array, scale: Array = 0) -> Array:
    """Cholesky can give a finite factor of a singular matrix."""
    return linear.diagonal(factor) ** 2 > _least_pivots(matrix, scale)


def _least_pivots(matrix: Array, scale: Array) -> Array:
    # Under separation the gradient can underflow to zero just before the curvature does.
    limits = np.finfo(matrix.dtype)
    return 100 * limits.eps * linear.diagonal(matrix) + limits.tiny**0.5 * scale**2


def make_definite(hessian: Any, free: Array, scale: Array) -> Definite:
    """Add a multiple of diag(scale²), so that a step goes downhill where curvature is negative."""
    if isinstance(hessian, MatrixFree):
        return Definite(hessian, None, np.float64(0))
    matrix = restrict(hessian, free)
    pivots = diagonal(matrix)
    undamped = namespace(pivots).zeros(pivots.shape[:-1], pivots.dtype)[()]
    attempt = Definite(matrix, cholesky(matrix), undamped)

    def failed(attempt: Definite, _: Array, free: Array, scale: Array) -> Array:
        sound = sound_pivots(attempt.factor, attempt.matrix, namespace(scale).where(free, scale, 0))
        return ~sound.all(axis=-1) & (attempt.damping < np.inf)

    def retry(attempt: Definite, hessian: Array, free: Array, scale: Array) -> Definite:
        damping = more_damping(attempt.damping, hessian, free, scale)
        matrix = restrict(add_diagonal(hessian, each(damping) * scale**2), free)
        return Definite(matrix, cholesky(matrix), damping)

    return repeat(failed, retry, attempt, hessian, *for_each_member(hessian, free, scale))


def more_damping(damping: Array, hessian: Any, free: Array, scale: Array) -> Array:
    xp, limits = namespace(scale), np.finfo(scale.dtype)
    largest = xp.where(free, abs(diagonal(hessian)) / scale**2, 0).max(axis=-1)
    return xp.maximum(4 * damping, limits.eps**0.5 * largest + limits.tiny**0.5)


def for_each_member(hessian: Any, *vectors: Array) -> tuple[Array, ...]:
    """Vectors that a batch shares, repeated so that each member can leave with its own."""
    shape = diagonal(hessian).shape
    return tuple(v if v.shape == shape else np.broadcast_to(v, shape) for v in vectors)


def solve(hessian: Any, rhs: Array, free: Array, factor: Array) -> Array:
    """d with H·d = rhs among the free coordinates, and zero in the others."""
    rhs = namespace(rhs).where(free, rhs, 0)
    if isinstance(hessian, MatrixFree):
        return _conjugate_gradients(hessian, rhs, *for_each_member(hessian, free))
    return factor.cho_solve(rhs) if isinstance(factor, Bordered) else linear.cho_solve(factor, rhs)


def solve_within(hessian: Any, rhs: Array, support: Array, scale: Array) -> Array:
    """`solve` with no factor at hand. NaN unless the Hessian is definite on the support."""
    if isinstance(hessian, MatrixFree):
        return solve(hessian, rhs, support, None)
    if isinstance(hessian, np.ndarray) and rhs.shape[-1] > 2 * linear.SMALL:
        return _solve_each(hessian, rhs, support, scale)
    xp, matrix = namespace(rhs), restrict(hessian, support)
    factor = linear.cholesky(matrix)
    sound = sound_pivots(factor, matrix, xp.where(support, scale, 0)).all(axis=-1, keepdims=True)
    return xp.where(sound, solve(matrix, rhs, support, factor), np.nan)


def _solve_each(hessian: np.ndarray, rhs: np.ndarray, support: np.ndarray, scale: Array) -> Array:
    """LAPACK takes one member at a time, so each may as well have only its own support."""
    solution, pivots = np.zeros_like(rhs), np.full_like(rhs, np.inf)
    for i in np.ndindex(rhs.shape[:-1]):
        matrix, (used,) = hessian[i], support[i].nonzero()
        if len(used):
            is_whole = len(used) == len(matrix)
            factor = linear.cholesky(matrix if is_whole else matrix.take(used, 0).take(used, 1))
            solution[i][used] = linear.cho_solve(factor, rhs[i][used])
            pivots[i][used] = factor.diagonal()
    sound = (pivots**2 > _least_pivots(hessian, scale)).all(axis=-1, keepdims=True)
    return np.where(sound, solution, np.nan)


def accuracy(hessian: Any) -> float:
    """The share of the right-hand side that `solve` may leave. Newton's next step mends it."""
    return 0.02 if isinstance(hessian, MatrixFree) else float(np.finfo(hessian.dtype).eps) ** 0.5


def secant_update(hessian: Array, step: Array, change: Array) -> Array:
    """BFGS: the nearby Hessian that explains this `change` of gradient over this `step`."""
    xp, expected = namespace(step), times(hessian, step)
    seen, modelled = dot(step, change), dot(step, expected)
    vectors = xp.stack([change, expected], axis=-1)
    scaled = xp.stack([change / each(seen), -expected / each(modelled)], axis=-2)
    return choose((seen > 0) & (modelled > 0), hessian + product(vectors, scaled), hessian)


class _Descent(NamedTuple):
    solution: np.ndarray
    residual: np.ndarray
    direction: np.ndarray
    size: Array  # of the residual, squared
    left: Array  # iterations


def _conjugate_gradients(hessian: MatrixFree, rhs: np.ndarray, free: np.ndarray) -> np.ndarray:
    def unfinished(descent: _Descent, enough: Array, *_: Any) -> Array:
        return (descent.size > enough) & (descent.left > 0)

    def step(descent: _Descent, _: Array, hessian: MatrixFree, free: np.ndarray) -> _Descent:
        solution, residual, direction, size, left = descent
        mapped = times(hessian, direction) * free
        curvature = dot(direction, mapped)
        # Without positive curvature, stop with what there is, or else go straight downhill.
        length = each(np.where(curvature > 0, size / curvature, left == most))
        residual = residual - length * mapped
        scaled = residual / hessian.rough_diagonal
        smaller = dot(residual, scaled) * (curvature > 0)
        onward = scaled + each(smaller / size) * direction
        return _Descent(solution + length * direction, residual, onward, smaller, left - 1)

    scaled, most = rhs / hessian.rough_diagonal, 10 * rhs.shape[-1]
    size = dot(rhs, scaled)
    start = _Descent(np.zeros_like(rhs), rhs, scaled, size, np.full(size.shape, most)[()])
    # `size` is near what the step would gain. While that is large, the quadratic itself is rough.
    enough = np.clip(size**0.5, accuracy(hessian) ** 2, 0.1) * size
    return repeat(unfinished, step, start, enough, hessian, free).solution
