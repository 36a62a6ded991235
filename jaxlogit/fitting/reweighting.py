"""Derivatives for a batch of refits that share X, each with its own weights and coefficients.

The functions of `core/autodiff.py` that map over resamples are compiled here, for tiles of a few
fixed shapes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxlogit.core.autodiff import (
    Quadratic,
    resample_gradients,
    resample_irls_weights,
    row_derivatives,
)
from jaxlogit.core.losses import Loss
from jaxlogit.core.matrix import Dense
from jaxlogit.core.units.rows import Rows
from jaxlogit.runtime.devices import fetch, shard
from jaxlogit.runtime.tiles import aligned_zeros, compiled


def tile_shape(n_rows: int, n_predictors: int, n_devices: int = 0) -> tuple[int, int]:
    """Resamples × rows: what stays in a core's cache, or keeps some devices busy."""
    is_long = n_rows > 8192 or -n_rows % 2048 < n_rows / 8  # so that little of it is padding
    resamples, rows = (128, 2048) if is_long else (512, 256)
    if n_devices:
        resamples *= 4
        rows *= 16 if is_long else 4
    halvings = math.ceil(math.log2(n_predictors))
    return max(resamples // 2**halvings, 8) * max(n_devices, 1), rows


class TiledRows:
    """Rows whose offset is their z at the estimate, which each refit shifts."""

    def __init__(self, loss: Loss, rows: Rows, dtype: Any, devices: Sequence[Any] | None) -> None:
        assert isinstance(rows.X, Dense)
        self.loss, self.rows, self.dtype, self.devices = loss, rows, dtype, devices
        self.columns = rows.X.columns
        p, self.n_rows = self.columns.shape
        self.n_resamples, self.length = tile_shape(
            self.n_rows, len(rows.offset), len(devices or ())
        )
        self.width = 16 if p <= 16 else 32 if p <= 32 else 64 * math.ceil(p / 64)
        z_and_y = np.concatenate([rows.offset, rows.y])
        X_tiles = _padded(self.columns.T, self.length, self.width, dtype)
        z_and_y_tiles = _padded(z_and_y.T, self.length, len(z_and_y), dtype).mT.copy()
        self.row_tiles = list(zip(X_tiles, z_and_y_tiles, strict=True))
        if devices:
            self.row_tiles = shard(self.row_tiles, devices, None)

    def only(self, positions: np.ndarray) -> "TiledRows":
        by_row = (self.columns, self.rows.y, self.rows.weights, self.rows.offset)
        columns, y, weights, z = (a[..., positions] for a in by_row)
        return TiledRows(self.loss, Rows(Dense(columns), y, weights, z), self.dtype, self.devices)

    def tiles_for(self, n_resamples: Any) -> int:
        """How many tiles it takes to hold so many resamples of one row."""
        return math.ceil(n_resamples / self.n_resamples)

    def cut(self, weights: np.ndarray) -> Any:
        """Resamples × rows, as tiles. They serve for as long as the batch keeps its members.

        A few stragglers would leave a tile all but empty, so they stay as they are.
        """
        if weights.size <= self.n_resamples * self.length * len(self.row_tiles) / 10:
            return weights
        dtype = np.uint8 if weights.dtype == np.uint8 else self.dtype
        by_rows = [
            _padded(weights[:, start : start + self.length], self.n_resamples, self.length, dtype)
            for start in range(0, self.n_rows, self.length)
        ]
        tiles = [list(group) for group in zip(*by_rows, strict=True)]
        return shard(tiles, self.devices, 0) if self.devices else tiles

    def gradients(self, shifts: np.ndarray, weights: Any) -> np.ndarray:
        """Xᵀ(w·r), which like `shifts` is resamples × predictors × columns."""
        if isinstance(weights, np.ndarray):
            return self.rows.X.transposed_times(self._by_row(shifts).gradient * weights[:, None])
        groups = self._map(resample_gradients, shifts, weights)
        sums = [np.sum(group, axis=0, dtype=float) for group in groups]
        return np.concatenate(sums)[: len(shifts), :, : shifts.shape[2]]

    def curvatures(self, shifts: np.ndarray, weights: Any) -> np.ndarray:
        """Each row's IRLS weight times its own, as resamples × predictors × predictors × rows."""
        if isinstance(weights, np.ndarray):
            return self._by_row(shifts).hessian * weights[:, None, None]
        K = shifts.shape[1]
        whole = np.empty((len(shifts), K, K, self.n_rows))
        for i, group in enumerate(self._map(resample_irls_weights, shifts, weights)):
            for j, tile in enumerate(group):
                resamples = slice(i * self.n_resamples, (i + 1) * self.n_resamples)
                part = whole[resamples, ..., j * self.length : (j + 1) * self.length]
                part[:] = tile[: len(part), ..., : part.shape[-1]]
        return whole

    def _by_row(self, shifts: np.ndarray) -> Quadratic:
        z = self.rows.predictors(shifts.reshape(len(shifts), -1))
        return row_derivatives(self.loss, z, self.rows.y)

    def _map(self, function: Callable, shifts: np.ndarray, weights: list[list[Any]]) -> Any:
        """`function` of every tile: for each group of resamples, a list along the rows."""
        key = (self.n_resamples, self.length, self.width, self.dtype, weights[0][0].dtype)
        kernel = compiled(function, self.loss, (*key, shifts.shape[1]))
        groups = list(_padded(shifts, self.n_resamples, self.width, self.dtype))
        groups = shard(groups, self.devices, 0) if self.devices else groups
        results = [
            [kernel(group, *rows, w) for rows, w in zip(self.row_tiles, own, strict=True)]
            for group, own in zip(groups, weights, strict=True)
        ]
        return fetch(results) if self.devices else [list(map(np.asarray, own)) for own in results]


def _padded(values: np.ndarray, length: int, width: int, dtype: Any) -> np.ndarray:
    """The first axis in pieces of `length`, and the last padded with zeros to `width`."""
    count = math.ceil(len(values) / length)
    tiles = aligned_zeros((count * length, *values.shape[1:-1], width), dtype)
    tiles[: len(values), ..., : values.shape[-1]] = values
    return tiles.reshape(count, length, *tiles.shape[1:])
