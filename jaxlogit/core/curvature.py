"""Solving H·d = r, with the Hessian H as a matrix or known only by its products."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxlogit.core.control import repeat
from jaxlogit.core.linear import cho_solve, cholesky


@dataclass(frozen=True)
class Products:
    """A Hessian that is never formed."""

    times: Callable[[Array], Array]
    rough_diagonal: Array
    covered: Array  # the coefficients for which `times` is right
    block: Callable[[Array], Array]  # the matrix among a few coefficients

    @classmethod
    def identity(cls, size: int) -> "Products":
        return cls(lambda v: v, jnp.ones(size), jnp.ones(size, bool), lambda few: jnp.eye(len(few)))

    def __matmul__(self, v: Array) -> Array:
        return self.times(v)

    def diagonal(self) -> Array:
        return self.rough_diagonal


class Definite(NamedTuple):
    """A Hessian, damped as far as it takes to make it positive definite."""

    matrix: Any
    factor: Any
    damping: Array


def restrict(matrix: Array, free: Array) -> Array:
    """The identity in place of the rows and columns that are not free."""
    return jnp.where(free[:, None] & free[None, :], matrix, jnp.eye(free.size, dtype=matrix.dtype))


def add_diagonal(hessian: Any, extra: Array) -> Any:
    if isinstance(hessian, Products):
        times, diagonal = hessian.times, hessian.rough_diagonal + extra
        return replace(hessian, times=lambda v: times(v) + extra * v, rough_diagonal=diagonal)
    return hessian + jnp.diag(extra)


def block(hessian: Any, chosen: Array) -> Array:
    return hessian.block(chosen) if isinstance(hessian, Products) else hessian[chosen][:, chosen]


def sound_pivots(factor: Array, matrix: Array) -> Array:
    """Cholesky never raises, and can give a finite factor of a singular matrix."""
    return jnp.diag(factor) ** 2 > 100 * jnp.finfo(matrix.dtype).eps * jnp.diag(matrix)


def make_definite(hessian: Any, free: Array, scale: Array) -> Definite:
    """Add a multiple of diag(scale²), so that a step goes downhill where curvature is negative."""
    if isinstance(hessian, Products):
        return Definite(hessian, None, jnp.zeros((), scale.dtype))
    limits = jnp.finfo(hessian.dtype)
    largest = jnp.max(jnp.where(free, jnp.abs(jnp.diag(hessian)) / scale**2, 0))
    least = jnp.sqrt(limits.eps) * largest + jnp.sqrt(limits.tiny)

    def failed(attempt: Definite) -> Array:
        # Under separation the gradient can underflow to zero just before the curvature does.
        alive = ~free | (jnp.diag(attempt.factor) / scale > limits.tiny**0.25)
        sound = sound_pivots(attempt.factor, attempt.matrix) & alive
        return ~jnp.all(sound) & jnp.isfinite(attempt.damping)

    def retry(attempt: Definite) -> Definite:
        damping = jnp.where(attempt.damping < 0, 0, jnp.maximum(4 * attempt.damping, least))
        matrix = restrict(hessian + jnp.diag(damping * scale**2), free)
        return Definite(matrix, cholesky(matrix), damping)

    untried = Definite(hessian, jnp.full_like(hessian, jnp.nan), -jnp.ones((), hessian.dtype))
    return repeat(failed, retry, untried)


def solve(hessian: Any, rhs: Array, free: Array, factor: Array | None = None) -> Array:
    """d with H·d = rhs among the free coordinates, and zero in the others."""
    rhs = jnp.where(free, rhs, 0)
    if isinstance(hessian, Products):
        return _conjugate_gradients(hessian, rhs, free)
    factor = cholesky(restrict(hessian, free)) if factor is None else factor
    return cho_solve(factor, rhs)


def accuracy(hessian: Any) -> float:
    """The share of the right-hand side that `solve` may leave. Newton's next step mends it."""
    return 0.02 if isinstance(hessian, Products) else float(jnp.finfo(hessian.dtype).eps) ** 0.5


def secant_update(hessian: Array, step: Array, change: Array) -> Array:
    """BFGS: the nearby Hessian that explains this `change` of gradient over this `step`."""
    expected = jnp.sum(hessian * step[None, :], axis=1)
    seen, modelled = jnp.sum(step * change), jnp.sum(step * expected)
    updated = hessian + jnp.outer(change, change) / seen - jnp.outer(expected, expected) / modelled
    return jnp.where((seen > 0) & (modelled > 0), updated, hessian)


def _conjugate_gradients(hessian: Products, rhs: Array, free: Array) -> Array:
    """Written out because its products come from outside JAX, which JAX's own `cg` cannot call."""
    diagonal = hessian.diagonal()
    solution, residual, direction = jnp.zeros_like(rhs), rhs, rhs / diagonal
    size = residual @ direction
    enough = accuracy(hessian) ** 2 * size
    for _ in range(10 * int(free.sum())):
        if not size > enough:
            break
        product = jnp.where(free, hessian @ direction, 0)
        curvature = direction @ product
        if not curvature > 0:
            return solution if solution.any() else direction
        solution += size / curvature * direction
        residual -= size / curvature * product
        size, previous = residual @ (residual / diagonal), size
        direction = residual / diagonal + size / previous * direction
    return solution
