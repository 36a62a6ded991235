"""A symmetric matrix with a large diagonal block: the Hessian of a model with a many-level factor.

No row has two levels, so their columns are orthogonal under any weights. Eliminating them first
leaves a small dense matrix, and nothing takes more than levels × others² operations.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jax.tree_util import register_dataclass

from jaxlogit.core import linear


class Split:
    """The places of the levels' coefficients, and of the others."""

    def __init__(self, is_level: np.ndarray) -> None:
        self.is_level = is_level
        self.levels, self.others = np.flatnonzero(is_level), np.flatnonzero(~is_level)
        self._order = np.argsort(np.concatenate([self.levels, self.others]))

    def part(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return values[..., self.levels], values[..., self.others]

    def join(self, of_levels: np.ndarray, of_others: np.ndarray) -> np.ndarray:
        return np.concatenate([of_levels, of_others], axis=-1)[..., self._order]


@register_dataclass
@dataclass(frozen=True)
class Bordered:
    """[[diag(own), borderᵀ], [border, corner]], or its Cholesky factor, or a batch of those."""

    split: Split = field(metadata={"static": True})
    own: np.ndarray
    border: np.ndarray  # others × levels
    corner: np.ndarray

    @property
    def dtype(self) -> np.dtype:
        return self.own.dtype

    def diagonal(self, *_: int) -> np.ndarray:
        return self.split.join(self.own, linear.diagonal(self.corner))

    def plus(self, diagonal: np.ndarray) -> "Bordered":
        own, other = self.split.part(diagonal)
        extra = other[..., None] * np.eye(other.shape[-1])
        return replace(self, own=self.own + own, corner=self.corner + extra)

    def restricted(self, free: np.ndarray, fill: float = 1) -> "Bordered":
        """The identity in place of the rows and columns that are not free."""
        own, other = self.split.part(free)
        border, both = other[..., None] & own[..., None, :], other[..., None] & other[..., None, :]
        corner = np.where(both, self.corner, fill * np.eye(other.shape[-1]))
        return Bordered(self.split, np.where(own, self.own, fill), self.border * border, corner)

    def norm(self) -> np.ndarray:
        """At least its largest eigenvalue."""
        own, corner = abs(self.own).max(axis=-1), abs(self.corner).sum(axis=-1).max(axis=-1)
        return np.maximum(own, corner) + np.linalg.norm(self.border, axis=(-2, -1))

    def cholesky(self) -> "Bordered":
        root = np.sqrt(self.own)
        border = self.border / root[..., None, :]
        return Bordered(self.split, root, border, linear.cholesky(self.corner - border @ border.mT))

    def cho_solve(self, rhs: np.ndarray) -> np.ndarray:
        """For a factor: x with L·Lᵀ·x = rhs."""
        own, other = self.split.part(rhs)
        own = own / self.own
        other = linear.cho_solve(self.corner, other - np.vecdot(self.border, own[..., None, :]))
        own = (own - np.vecdot(self.border.mT, other[..., None, :])) / self.own
        return self.split.join(own, other)

    def inverse_factor(self) -> np.ndarray:
        """For one factor: the dense A with AᵀA the inverse of the matrix."""
        levels, others, size = self.split.levels, self.split.others, len(self.diagonal())
        inverse, root = np.linalg.inv(self.corner), np.zeros((size, size))
        root[levels, levels] = 1 / self.own
        root[others] = self.split.join(-inverse @ self.border / self.own, inverse)
        return root

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        levels, others, size = self.split.levels, self.split.others, self.diagonal().shape[-1]
        dense = np.zeros((*self.own.shape[:-1], size, size))
        dense[..., levels, levels] = self.own
        dense[..., others, :] = rows = self.split.join(self.border, self.corner)
        dense[..., others] = rows.mT
        return dense
