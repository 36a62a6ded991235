"""Each row's curvature W in its K linear predictors, and what a solver does with it.

Autodiff gives W as K² numbers for each row. With many classes those would be nearly all of a fit's
time and memory, so the softmax's W = diag(p) − p·pᵀ is held as its K chances.
"""

from typing import NamedTuple

import numpy as np

from jaxlogit.core.autodiff import Quadratic, row_derivatives
from jaxlogit.core.control import Array
from jaxlogit.core.losses import Loss, is_canonical
from jaxlogit.core.matrix import Matrix, block_gram

MOST_HELD_WHOLE = 12  # predictors


class Matrices(NamedTuple):
    values: Array  # K × K × rows

    def weighted(self, weights: Array) -> "Matrices":
        return Matrices(self.values * weights[..., None, None, :])

    def gram(self, X: Matrix) -> Array:
        """A block of XᵀWX for each pair of predictors."""
        return block_gram(X, self.values)

    def times(self, z: np.ndarray) -> np.ndarray:
        return np.einsum("...kmn,...mn->...kn", self.values, z)

    def diagonal(self) -> np.ndarray:
        return np.einsum("...kkn->...kn", self.values)

    def root_times(self, moves: np.ndarray) -> np.ndarray:
        """R·v for each v of axes × K × rows, as K × axes × rows, where RᵀR = W."""
        return np.einsum("...rkn,...akn->...ran", _roots(self.values), moves)


class Multinomial(NamedTuple):
    """The same operations, for the softmax."""

    chances: np.ndarray  # K × rows
    counts: np.ndarray  # the chances times each row's weight

    @classmethod
    def at(cls, z: np.ndarray) -> "Multinomial":
        odds = np.exp(z - z.max(axis=-2, keepdims=True))
        chances = odds / odds.sum(axis=-2, keepdims=True)
        return cls(chances, chances)

    def weighted(self, weights: np.ndarray) -> "Multinomial":
        return Multinomial(self.chances, self.counts * weights[..., None, :])

    def gram(self, X: Matrix) -> np.ndarray:
        (*batch, K, _), p = self.counts.shape, X.width
        blocks = np.zeros((*batch, K, K, p, p))
        for k in range(K - 1):
            pairs = X.gram(self.counts[..., k, None, :] * self.chances[..., k + 1 :, :])
            blocks[..., k, k + 1 :, :, :] = blocks[..., k + 1 :, k, :, :] = -pairs
        # Each row of W sums to zero, which gives the diagonal without the cancellation of p − p².
        blocks[..., range(K), range(K), :, :] = -blocks.sum(axis=-3)
        return blocks.swapaxes(-3, -2).reshape(*batch, K * p, K * p)

    def times(self, z: np.ndarray) -> np.ndarray:
        return self.counts * (z - np.sum(self.chances * z, axis=-2, keepdims=True))

    def diagonal(self) -> np.ndarray:
        return self.counts * (1 - self.chances)

    def root_times(self, moves: np.ndarray) -> np.ndarray:
        mean = np.einsum("...kn,...akn->...an", self.chances, moves)
        deviations = moves.swapaxes(-3, -2) - mean[..., None, :, :]
        return np.sqrt(self.counts)[..., None, :] * deviations


def row_expansions(loss: Loss, z: Array, y: Array, order: int = 2) -> Quadratic:
    """`row_derivatives`, with the curvature in one of the forms above."""
    is_many = isinstance(z, np.ndarray) and z.shape[-2] > MOST_HELD_WHOLE and is_canonical(loss)
    found = row_derivatives(loss, z, y, min(order, 1) if is_many else order)
    if order < 2:
        return found
    return found._replace(hessian=Multinomial.at(z) if is_many else Matrices(found.hessian))


def _roots(matrices: np.ndarray) -> np.ndarray:
    """R with RᵀR each row's matrix. Curvature that is zero or negative gives a row of zeros."""
    left, roots = matrices, np.zeros_like(matrices)
    for j in range(matrices.shape[-2]):
        pivot = left[..., j, j, :]
        sound = pivot > 1e-12 * np.abs(matrices[..., j, j, :])
        scale = sound / np.sqrt(np.where(sound, pivot, 1))
        roots[..., j, :, :] = row = left[..., j, :, :] * scale[..., None, :]
        left = left - row[..., None, :] * row[..., None, :, :]
    return roots
