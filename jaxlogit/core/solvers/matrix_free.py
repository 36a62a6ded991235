"""The objective of a wide problem, whose Hessian is never a dense matrix."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, cast

import numpy as np
from jax.tree_util import register_dataclass

from jaxlogit.core.autodiff import Quadratic
from jaxlogit.core.control import Array, dot, each, repeat
from jaxlogit.core.curvature import row_expansions
from jaxlogit.core.objective import Objective, each_block, sum_over, with_blocks
from jaxlogit.core.penalties import Ridge
from jaxlogit.core.solvers.hessians import for_each_member
from jaxlogit.core.units.rows import Rows


class TooManyProducts(Exception):
    """It would have been quicker to form the Hessian."""


@register_dataclass
@dataclass(frozen=True)
class MatrixFree:
    """A Hessian that is never formed: v ↦ through_rows(weights, v) + ridge·v."""

    through_rows: Callable[[Any, np.ndarray], np.ndarray] = field(metadata={"static": True})
    weights: Any  # each row's curvature
    ridge: np.ndarray
    rough_diagonal: np.ndarray

    @property
    def accuracy(self) -> float:
        return 0.02

    @property
    def far_lift(self) -> float:
        return 0.1

    def diagonal(self) -> np.ndarray:
        return self.rough_diagonal

    def times(self, vector: np.ndarray) -> np.ndarray:
        return self.through_rows(self.weights, vector) + self.ridge * vector

    def plus_diagonal(self, extra: np.ndarray) -> Self:
        return replace(self, ridge=self.ridge + extra, rough_diagonal=self.rough_diagonal + extra)

    def solve(self, rhs: np.ndarray, free: np.ndarray, scale: np.ndarray) -> tuple[Any, Any]:
        """Conjugate gradients stop at negative curvature by themselves, so need no damping."""
        solution = _conjugate_gradients(self, np.where(free, rhs, 0), *for_each_member(self, free))
        return solution, np.ones(rhs.shape[:-1], bool)[()]


def expand_matrix_free(
    objective: Objective, coef: np.ndarray, order: int, most: float = np.inf
) -> Quadratic:
    """With the Hessian as v ↦ Xᵀ(W·(X·v)), which may be called `most` times."""
    value, gradient, weights, ridge = expand_by_rows(objective, coef)
    typical = np.sum([part.diagonal().sum(axis=-1) for part in weights], axis=0)
    diagonal = typical.repeat(coef.shape[-1] // typical.shape[-1], -1) * objective.scale**2 + ridge
    hessian = MatrixFree(_Through(objective.blocks, most), weights, ridge, diagonal)
    return Quadratic(value, gradient, hessian)


def lasso_hessian(
    blocks: Iterable[Rows], weights: tuple, ridge: np.ndarray, most: float
) -> MatrixFree:
    """With its true diagonal, where a ridge makes do with the rows' mean curvature.

    A lasso fits some rows almost perfectly. A rare column may then have next to no curvature, and
    nothing else holds its step back.
    """
    pairs = zip(blocks, weights, strict=True)
    stack: Any = sum(cast(Any, rows.X).gram_diagonal(part.diagonal()) for rows, part in pairs)
    # It preconditions, so it must be positive even for a column that no row uses.
    diagonal = np.maximum(abs(stack.reshape(ridge.shape)), 1e-10 * each(mean_curvature(weights)))
    return MatrixFree(_Through(blocks, most), weights, ridge, diagonal + ridge)


def mean_curvature(weights: tuple) -> Any:
    """Of the rows, whose weights each block has."""
    return sum(abs(part.diagonal()).sum(axis=(-2, -1)) for part in weights)


def expand_by_levels(objective: Objective, coef: np.ndarray, order: int) -> Quadratic:
    """With a `Bordered` Hessian, for one predictor and one block of rows that can give one."""
    value, gradient, (weights,), ridge = expand_by_rows(objective, coef)
    (rows,) = objective.blocks
    hessian = cast(Any, rows.X).bordered(weights.values[..., 0, 0, :])
    return Quadratic(value, gradient, hessian.plus_diagonal(ridge))


def expand_by_rows(objective: Objective, coef: np.ndarray) -> tuple:
    """The value, the gradient, each block's curvature by row, and the penalty's by coefficient."""

    def of_block(rows: Rows) -> tuple:
        losses, residuals, weights = row_expansions(objective.loss, rows.predictors(coef), rows.y)
        shares = rows.weights / each(objective.total)
        gradient = rows.summed(residuals * shares[..., None, :])
        return dot(losses, shares), gradient, weights.weighted(shares)

    values, gradients, weights = zip(*each_block(objective.blocks, of_block), strict=True)
    value, gradient, ridge = sum(values), sum(gradients), np.zeros_like(coef)
    if objective.penalty is not None:
        assert isinstance(objective.penalty, Ridge)
        extra = objective.penalty.expand(objective, coef, 1)
        value, gradient = value + extra.value, gradient + extra.gradient
        ridge += objective.penalty.strength
    return value, gradient, weights, ridge


@dataclass(unsafe_hash=True)
class _Through:
    # The members of a batch share X, so it makes no difference whose blocks these are.
    blocks: Iterable[Rows] = field(compare=False)
    left: float = field(compare=False)

    def __call__(self, weights: tuple, vector: np.ndarray) -> np.ndarray:
        def of_block(rows: Rows) -> np.ndarray:
            z = rows.predictors(vector)
            return rows.summed(rows.weights.times(z))

        self.left -= 1
        if self.left < 0:
            raise TooManyProducts
        pairs = zip(self.blocks, weights, strict=True)
        weighted = [rows._replace(weights=part, offset=None) for rows, part in pairs]
        return sum_over(with_blocks(self.blocks, weighted), of_block)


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
        mapped = hessian.times(direction) * free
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
    enough = np.clip(size**0.5, hessian.accuracy**2, 0.1) * size
    return repeat(unfinished, step, start, enough, hessian, free).solution
