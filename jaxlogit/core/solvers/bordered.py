"""A symmetric matrix with a large diagonal block: the Hessian of a model with a many-level factor.

No row has two levels, so their columns are orthogonal under any weights. Eliminating them first
leaves a small dense matrix, and nothing takes more than levels × others² operations.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jax.tree_util import register_dataclass

from jaxlogit.core import linear
from jaxlogit.core.solvers.hessians import Factorable, Formed, sound_pivots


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
class Bordered(Factorable):
    """[[diag(own), borderᵀ], [border, corner]], or its Cholesky factor, or a batch of those."""

    split: Split = field(metadata={"static": True})
    own: np.ndarray
    border: np.ndarray  # others × levels
    corner: np.ndarray

    def diagonal(self) -> np.ndarray:
        return self.split.join(self.own, linear.diagonal(self.corner))

    def plus_diagonal(self, diagonal: np.ndarray) -> "Bordered":
        own, other = self.split.part(diagonal)
        extra = other[..., None] * np.eye(other.shape[-1])
        return replace(self, own=self.own + own, corner=self.corner + extra)

    def restrict(self, free: np.ndarray, fill: float = 1) -> "Bordered":
        """The identity in place of the rows and columns that are not free."""
        own, other = self.split.part(free)
        border, both = other[..., None] & own[..., None, :], other[..., None] & other[..., None, :]
        corner = np.where(both, self.corner, fill * np.eye(other.shape[-1]))
        return Bordered(self.split, np.where(own, self.own, fill), self.border * border, corner)

    among = restrict

    def norm(self) -> np.ndarray:
        """At least its largest eigenvalue."""
        own, corner = abs(self.own).max(axis=-1), abs(self.corner).sum(axis=-1).max(axis=-1)
        return np.maximum(own, corner) + np.linalg.norm(self.border, axis=(-2, -1))

    def times(self, vector: np.ndarray) -> np.ndarray:
        own, other = self.split.part(vector)
        of_levels = self.own * own + np.vecdot(self.border.mT, other[..., None, :])
        of_others = np.vecdot(self.border, own[..., None, :]) + Formed(self.corner).times(other)
        return self.split.join(of_levels, of_others)

    def pivots(self) -> np.ndarray:
        return self._cholesky().diagonal()

    def solve(self, rhs: np.ndarray, free: np.ndarray, scale: np.ndarray) -> tuple[Any, Any]:
        factor = (self if free.all() else self.restrict(free))._cholesky()
        is_sound = sound_pivots(factor.diagonal(), self.diagonal(), scale) | ~free
        return factor._cho_solve(np.where(free, rhs, 0)), is_sound.all(axis=-1)

    def _cholesky(self) -> "Bordered":
        root = np.sqrt(self.own)
        border = self.border / root[..., None, :]
        return Bordered(self.split, root, border, linear.cholesky(self.corner - border @ border.mT))

    def _cho_solve(self, rhs: np.ndarray) -> np.ndarray:
        """For a factor: x with L·Lᵀ·x = rhs."""
        own, other = self.split.part(rhs)
        own = own / self.own
        other = linear.cho_solve(self.corner, other - np.vecdot(self.border, own[..., None, :]))
        own = (own - np.vecdot(self.border.mT, other[..., None, :])) / self.own
        return self.split.join(own, other)

    def inverse_root(self) -> np.ndarray:
        """The dense A with AᵀA the inverse of one matrix."""
        factor, levels, size = self._cholesky(), self.split.levels, len(self.diagonal())
        inverse, root = np.linalg.inv(factor.corner), np.zeros((size, size))
        root[levels, levels] = 1 / factor.own
        root[self.split.others] = self.split.join(-inverse @ factor.border / factor.own, inverse)
        return root

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        levels, others, size = self.split.levels, self.split.others, self.diagonal().shape[-1]
        dense = np.zeros((*self.own.shape[:-1], size, size))
        dense[..., levels, levels] = self.own
        dense[..., others, :] = rows = self.split.join(self.border, self.corner)
        dense[..., others] = rows.mT
        return dense
