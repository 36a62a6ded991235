"""Xᵀ(w·r) for a batch of refits that share X, each with its own weights and coefficients.

The residual is `jax.grad` of the loss, mapped over rows and over resamples by `vmap`.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxlogit.core.control import Array
from jaxlogit.core.losses import Loss
from jaxlogit.core.matrix import Dense
from jaxlogit.runtime.devices import fetch, shard
from jaxlogit.runtime.tiles import aligned_zeros, compiled, pad, padded_size, run_whole


def weighted_residuals(loss: Loss, moves: Array, at: Array, weights: Array) -> Array:
    """`moves` is resamples × predictors × rows. `at` holds z, which they move, and then y."""
    z, y = at[: moves.shape[1]], at[moves.shape[1] :]
    of_resample = jax.vmap(jax.grad(loss), -1, -1)
    residuals = jax.vmap(of_resample, (0, None))(z + moves, y)
    return residuals * weights[:, None, :].astype(moves.dtype)


def tile_shape(n_rows: int, n_predictors: int) -> tuple[int, int]:
    """Resamples × rows: as much as stays in a core's cache."""
    resamples, rows = (512, 256) if n_rows <= 8192 else (64, 2048)
    return max(resamples >> (n_predictors - 1).bit_length(), 8), rows


class Tiled:
    """On the host, where NumPy makes the products and JAX sees only tiles of one shape."""

    def __init__(self, loss: Loss, X: np.ndarray, z: np.ndarray, y: np.ndarray) -> None:
        """X is rows × columns, in the precision to work in."""
        self.shape = tile_shape(len(X), len(z))
        self.loss, self.X, length = loss, X, self.shape[1]
        at = pad(np.concatenate([z, y], dtype=X.dtype), -(-len(X) // length) * length)
        self.at = at.reshape(len(at), -1, length).swapaxes(0, 1).copy()

    def gradients(self, shifts: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """`shifts` and the result are resamples × predictors × columns."""
        (count, length), dtype, K = self.shape, self.X.dtype, shifts.shape[1]
        moves = aligned_zeros((count, K, length), dtype)
        tile = aligned_zeros(self.shape, np.uint8 if weights.dtype == np.uint8 else dtype)
        kernel = compiled(weighted_residuals, self.loss, (moves.shape, dtype, tile.dtype))
        flat = shifts.reshape(-1, shifts.shape[2]).astype(dtype)
        sums = np.zeros(flat.shape)
        for at, start in zip(self.at, range(0, len(self.X), length), strict=True):
            X = self.X[start : start + length]
            for first in range(0, len(shifts), count):
                w, some = weights[first : first + count], slice(K * first, K * (first + count))
                used = np.s_[: K * len(w), : len(X)]
                tile[: len(w), : len(X)] = w[:, start : start + length]
                np.matmul(flat[some], X.T, out=moves.reshape(-1, length)[used])
                sums[some] += np.asarray(kernel(moves, at, tile)).reshape(-1, length)[used] @ X
        return sums.reshape(shifts.shape)


class OnDevices:
    """Each device has all the rows, and a share of the resamples."""

    def __init__(
        self, loss: Loss, X: np.ndarray, z: np.ndarray, y: np.ndarray, devices: Sequence[Any]
    ) -> None:
        self.loss, self.devices, self.length = loss, devices, padded_size(len(X))
        shared = (pad(a, self.length) for a in (X.T, np.concatenate([z, y], dtype=X.dtype)))
        self.columns, self.at = shard(tuple(shared), devices, None)

    def gradients(self, shifts: np.ndarray, weights: np.ndarray) -> np.ndarray:
        share = -(-len(shifts) // len(self.devices))
        count = len(self.devices) * 4 ** max(3, -(-(share - 1).bit_length() // 2))  # few to compile
        batch = (shifts.astype(self.columns.dtype), pad(weights, self.length))
        batch = shard(tuple(pad(values, count, 0) for values in batch), self.devices, 0)
        sums = run_whole(_gradients, self.loss, Dense(self.columns), self.at, *batch)
        return fetch(sums)[: len(shifts)].astype(float)


def _gradients(loss: Loss, X: Dense, at: Array, shifts: Array, weights: Array) -> Array:
    return X.transposed_times(weighted_residuals(loss, X.times(shifts), at, weights))
