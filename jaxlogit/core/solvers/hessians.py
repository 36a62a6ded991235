"""What a solver asks of a Hessian, and the usual one: a matrix that has been formed.

`Bordered` and `MatrixFree` answer the same questions. Any of them may be a batch.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass

from jaxlogit.core import linear
from jaxlogit.core.control import Array, choose, dot, each, namespace, repeat
from jaxlogit.core.matrix import product


class Hessian(Protocol):
    @property
    def accuracy(self) -> float:
        """The share of the right-hand side that `solve` may leave. Newton's next step mends it."""
        ...

    @property
    def far_lift(self) -> float:
        """How much curvature a lasso must add far from its optimum, for `solve` to be quick."""
        ...

    def diagonal(self) -> Array: ...

    def times(self, vector: Array, /) -> Array: ...

    def plus_diagonal(self, extra: Array, /) -> Self: ...

    def solve(self, rhs: Array, free: Array, scale: Array, /) -> tuple[Array, Array]:
        """d with H·d = rhs among the free coordinates and zero in the others, and whether H is
        positive definite there. If it is not, d means nothing."""
        ...


class Factorable:
    """What the Hessians that have a Cholesky factor share."""

    far_lift = 0.0

    @property
    def accuracy(self) -> float:
        return float(np.finfo(self.diagonal().dtype).eps) ** 0.5

    def diagonal(self) -> Array:
        raise NotImplementedError

    def plus_diagonal(self, extra: Array, /) -> Self:
        raise NotImplementedError

    def pivots(self) -> Array:
        """The diagonal of the Cholesky factor. It holds NaN unless that exists."""
        raise NotImplementedError

    def exceeds(self, least: Array) -> Array:
        """Whether every eigenvalue does: just then, the shifted matrix has a Cholesky factor."""
        diagonal = self.diagonal()
        if not diagonal.shape[-1]:
            return np.ones(np.shape(least), bool)
        with np.errstate(all="ignore"):
            return (self.plus_diagonal(0 * diagonal - each(least)).pivots() > 0).all(axis=-1)


@register_dataclass
@dataclass(frozen=True)
class Formed(Factorable):
    matrix: Array

    def diagonal(self) -> Array:
        return linear.diagonal(self.matrix)

    def times(self, vector: Array) -> Array:
        return product(vector[..., None, :], self.matrix)[..., 0, :]

    def plus_diagonal(self, extra: Array) -> "Formed":
        if not isinstance(self.matrix, np.ndarray):
            return Formed(self.matrix + jnp.diag(extra))
        summed = self.matrix.copy()
        np.einsum("...ii->...i", summed)[...] += extra
        return Formed(summed)

    def restrict(self, free: Array) -> "Formed":
        return Formed(restrict(self.matrix, free))

    def among(self, chosen: np.ndarray, fill: float = 1) -> "Formed":
        """As `restrict`, for questions about eigenvalues. Here the rest can simply be left out."""
        return self if chosen.all() else Formed(self.matrix[..., chosen, :][..., chosen])

    def norm(self) -> Array:
        """At least its largest eigenvalue."""
        return abs(self.matrix).sum(axis=-1).max(axis=-1)

    def pivots(self) -> Array:
        return linear.diagonal(linear.cholesky(self.matrix))

    def inverse_root(self) -> np.ndarray:
        """A with AᵀA the inverse."""
        return linear.inverse_root(self.matrix).mT

    def solve(self, rhs: Array, free: Array, scale: Array) -> tuple[Array, Array]:
        xp = namespace(rhs)
        if xp is np and rhs.shape[-1] > 2 * linear.SMALL and not free.all():
            solution, pivots = self._solve_each(rhs, np.broadcast_to(free, rhs.shape))
        else:
            factor = linear.cholesky(restrict(self.matrix, free))
            solution = linear.cho_solve(factor, xp.where(free, rhs, 0))
            pivots = linear.diagonal(factor)
        return solution, (sound_pivots(pivots, self.diagonal(), scale) | ~free).all(axis=-1)

    def _solve_each(self, rhs: np.ndarray, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """LAPACK takes one member at a time, so each may as well have only its own coordinates."""
        solution, pivots = np.zeros_like(rhs), np.ones_like(rhs)
        for member in np.ndindex(rhs.shape[:-1]):
            if len(used := np.flatnonzero(free[member])):
                factor = linear.cholesky(self.matrix[member].take(used, 0).take(used, 1))
                solution[member][used] = linear.cho_solve(factor, rhs[member][used])
                pivots[member][used] = factor.diagonal()
        return solution, pivots


class BlockDiagonal(NamedTuple):
    """One Hessian, whose blocks are of one length and whose coordinates are all free."""

    blocks: np.ndarray

    def diagonal(self) -> np.ndarray:
        return linear.diagonal(self.blocks).ravel()

    def plus_diagonal(self, extra: np.ndarray) -> "BlockDiagonal":
        by_block = extra.reshape(len(self.blocks), -1)
        return BlockDiagonal(Formed(self.blocks).plus_diagonal(by_block).matrix)

    def solve(self, rhs: np.ndarray, free: Array, scale: Array) -> tuple[Array, Array]:
        factors = linear.cholesky(self.blocks)
        solution = linear.cho_solve(factors, rhs.reshape(len(factors), -1))
        return solution.ravel(), (linear.diagonal(factors) > 0).all()


def as_operator(hessian: Any) -> Any:
    """The Hessian of a `Quadratic` as a `Hessian`. A formed one travels as a bare array."""
    return Formed(hessian) if hasattr(hessian, "shape") else hessian


def restrict(matrix: Array, free: Array) -> Array:
    """The identity in place of the rows and columns that are not free."""
    if isinstance(free, np.ndarray) and free.all():
        return matrix
    xp = namespace(matrix)
    identity = xp.eye(free.shape[-1], dtype=matrix.dtype)
    return xp.where(free[..., None] & free[..., None, :], matrix, identity)


def sound_pivots(pivots: Array, diagonal: Array, scale: Array = 0) -> Array:
    """Which pivots are clear of rounding. Cholesky can give a finite factor of a singular matrix.

    Under separation the gradient can underflow to zero just before the curvature does, so a pivot
    must also stay clear of underflow.
    """
    limits = np.finfo(diagonal.dtype)
    return pivots**2 > 100 * limits.eps * diagonal + limits.tiny**0.5 * scale**2


class _Attempt(NamedTuple):
    solution: Array
    is_definite: Array
    damping: Array


def solve_damped(hessian: Hessian, rhs: Array, free: Array, scale: Array) -> tuple[Array, Array]:
    """`hessian.solve`, and whether it took no damping.

    Where curvature is negative, a multiple of diag(scale²) is added until the step goes downhill.
    """

    def failed(attempt: _Attempt, *_: Any) -> Array:
        return ~attempt.is_definite & (attempt.damping < np.inf)

    def retry(last: _Attempt, hessian: Hessian, rhs: Array, free: Array, scale: Array) -> _Attempt:
        damping = more_damping(last.damping, hessian, free, scale)
        damped = hessian.plus_diagonal(each(damping) * scale**2)
        return _Attempt(*damped.solve(rhs, free, scale), damping)

    undamped = namespace(rhs).zeros(rhs.shape[:-1], rhs.dtype)[()]
    first = _Attempt(*hessian.solve(rhs, free, scale), undamped)
    last = repeat(failed, retry, first, hessian, rhs, *for_each_member(hessian, free, scale))
    return last.solution, last.damping == 0


def more_damping(damping: Array, hessian: Hessian, free: Array, scale: Array) -> Array:
    xp, limits = namespace(scale), np.finfo(scale.dtype)
    largest = xp.where(free, abs(hessian.diagonal()) / scale**2, 0).max(axis=-1)
    return xp.maximum(4 * damping, limits.eps**0.5 * largest + limits.tiny**0.5)


def for_each_member(hessian: Hessian, *vectors: Array) -> tuple[Array, ...]:
    """Vectors that a batch shares, repeated so that each member can leave with its own."""
    shape = hessian.diagonal().shape
    return tuple(v if v.shape == shape else np.broadcast_to(v, shape) for v in vectors)


def secant_update(hessian: Array, step: Array, change: Array) -> Array:
    """BFGS: the nearby Hessian that explains this `change` of gradient over this `step`."""
    xp, expected = namespace(step), Formed(hessian).times(step)
    seen, modelled = dot(step, change), dot(step, expected)
    vectors = xp.stack([change, expected], axis=-1)
    scaled = xp.stack([change / each(seen), -expected / each(modelled)], axis=-2)
    return choose((seen > 0) & (modelled > 0), hessian + product(vectors, scaled), hessian)
