"""Gradients for a batch of refits that share X, each with its own weights and coefficients.

One compiled loop visits the tiles of resamples × rows. How many there are is an argument, so that
on the host the same program serves data of many sizes.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogit.core.autodiff import (
    resample_gradients,
    resample_irls_weights,
    resample_scores,
    residuals,
)
from jaxlogit.core.control import Array, namespace
from jaxlogit.core.losses import Loss
from jaxlogit.core.matrix import Dense, block_gram
from jaxlogit.core.units.rows import Rows
from jaxlogit.runtime.tiles import aligned_empty, aligned_zeros, compiled, pad

_DEVICE_ROWS = 4096  # of a tile, which must be large to keep an accelerator busy
_NARROW_UP_TO = 24  # columns. The library's products then take up to a third off a pass
_CURVED_REFITS, _CURVED_ROWS = 500, 256  # of a tile of IRLS weights


@jax.tree_util.register_static
@dataclass(frozen=True)
class Tiling:
    """A matrix of resamples × rows as a stack of tiles: along the rows for one group of
    resamples, and then for the next group. Only the start of the stack need be filled."""

    resamples: int  # of one tile
    rows: int
    most_rows: int
    n_tiles: int
    n_groups: int  # the most that there can be

    @classmethod
    def for_refits(cls, n_rows: int, n_predictors: int) -> "Tiling":
        """Tiles that stay in a core's cache, in a stack of one of a few sizes.

        A tile has 100 resamples unless the rows are very many, since people ask for round numbers.
        """
        most_rows = 2**15 if n_rows <= 2**15 else max(2 ** (n_rows - 1).bit_length(), 2**18)
        rows = min(max(most_rows // 1024, 256), 2048)
        resamples = max(25_600 // rows >> (n_predictors - 1).bit_length(), 8)
        return cls(resamples, rows, most_rows, max(most_rows // rows, 512), 16)

    @classmethod
    def for_device(cls, n_resamples: int, n_rows: int) -> "Tiling":
        """A device compiles for the very shapes of its work, and takes a batch as one group."""
        n_tiles = math.ceil(n_rows / _DEVICE_ROWS)
        rows = 128 * math.ceil(n_rows / n_tiles / 128)
        return cls(n_resamples, rows, n_tiles * rows, n_tiles, 1)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.n_tiles, self.resamples, self.rows

    def filled(self, n_resamples: Any, n_rows: Any) -> tuple[Any, Any]:
        """How many groups a matrix makes, and how many tiles each has."""
        return -(-n_resamples // self.resamples), -(-n_rows // self.rows)

    def most_resamples(self, n_rows: int) -> int:
        return self.resamples * min(self.n_groups, self.n_tiles // self.filled(1, n_rows)[1])

    def cut(self, matrix: Array, dtype: Any, room: np.ndarray | None) -> Array:
        """`room` is a stack that is no longer needed. Fresh memory costs more than the copying."""
        n_groups, n_each = self.filled(*matrix.shape)
        if not isinstance(matrix, np.ndarray):
            padded = jnp.pad(matrix, ((0, 0), (0, n_each * self.rows - matrix.shape[1])))
            return padded.reshape(-1, n_each, self.rows).swapaxes(0, 1).astype(dtype)
        stack = aligned_empty(self.shape, dtype) if room is None else room
        groups = stack[: n_groups * n_each].reshape(n_groups, n_each, *self.shape[1:])
        n_whole, n_left = divmod(matrix.shape[1], self.rows)
        for group, start in zip(groups, range(0, len(matrix), self.resamples), strict=True):
            part, tiles = matrix[start : start + self.resamples], group.swapaxes(0, 1)
            whole, rest = np.hsplit(part, [n_whole * self.rows])
            tiles[len(part) :] = tiles[:, n_whole:] = 0
            tiles[: len(part), :n_whole] = whole.reshape(len(part), n_whole, self.rows)
            tiles[: len(part), n_whole:, :n_left] = rest[:, None]
        return stack


class TiledRows(NamedTuple):
    """The rows of a fit, with zeros after them and after their last column."""

    loss: Loss
    tiling: Tiling
    X: Array  # rows × columns
    z: Array  # at the estimate. Like y, it is predictors × rows
    y: Array
    weights: Array  # those of the fit, about which the refits' vary

    @classmethod
    def blank(cls, loss: Loss, tiling: Tiling, like: Rows, n_rows: int, dtype: Any) -> "TiledRows":
        """Each width is compiled, so fine ones are kept for data on which the padding is felt."""
        length, width = tiling.most_rows, like.X.width
        step = 64 if width > 64 else 8 if n_rows >= 2000 else 16
        shapes = (length, step * math.ceil(width / step)), (len(like.offset), length)
        shapes += (len(like.y), length), (length,)
        return cls(loss, tiling, *(aligned_zeros(shape, dtype) for shape in shapes))

    def take(self, positions: np.ndarray, width: int) -> Rows:
        """Whose offset is z at the estimate."""
        X, y, z = self.X[positions, :width].T.copy(), self.y[:, positions], self.z[:, positions]
        return Rows(Dense(X), y, self.weights[positions], z)

    def cut(self, weights: Array, room: np.ndarray | None = None) -> Array:
        """Counts stay as bytes, so that they pass through the cache quickly."""
        dtype = np.uint8 if weights.dtype == np.uint8 else self.z.dtype
        return self.tiling.cut(weights, dtype, room)

    def gradient_changes(self, shifts: Array, tiles: Array, n_rows: int, has_moved: bool) -> Array:
        """Each refit's Xᵀ(w·r) less the fit's, given the `shifts` of its coefficients.

        Until the refits have moved they share their residuals, which saves over half the work.
        """
        tiling, shifts = self.tiling, shifts.reshape(len(shifts), len(self.z), -1)
        (n_refits, n_predictors, width), dtype = shifts.shape, self.z.dtype
        shape = (tiling.n_groups * tiling.resamples, n_predictors, self.X.shape[1])
        n_groups, n_each = tiling.filled(n_refits, n_rows)
        if isinstance(shifts, np.ndarray):
            padded, zeros = aligned_zeros((2, *shape), dtype)
            padded[:n_refits, :, :width] = shifts
            key = (shape, len(self.y), dtype, tiles.dtype)
            is_narrow = n_predictors == 1 and shape[2] <= _NARROW_UP_TO
            kernel = compiled(_sweep, self, key, is_serial=True, uses_library=is_narrow)
        else:
            zeros, kernel = jnp.zeros(shape, dtype), functools.partial(_sweep, self)
            padded = zeros.at[:, :, :width].set(shifts.astype(dtype))
        padded, zeros = (a.reshape(tiling.n_groups, -1, shape[2]) for a in (padded, zeros))
        sums = kernel(padded, zeros, tiles, n_groups, n_each, 0 if has_moved else n_each)
        sums = namespace(shifts).asarray(sums).reshape(shape)
        return sums[:n_refits, :, :width].reshape(n_refits, -1)


def _sweep(
    rows: TiledRows,
    shifts: Array,
    zeros: Array,
    tiles: Array,
    n_groups: Array,
    n_each: Array,
    n_still: Array,
) -> Array:
    """Of each group's tiles, the first `n_still` are taken at the estimate. That is all or none.

    Every operation here, even on one number, takes 20 ms to compile, so there are few. A loop
    that does not run compiles more quickly than a branch that is not taken.
    """
    tiling = rows.tiling
    X = rows.X.reshape(-1, tiling.rows, rows.X.shape[1])
    by_row = rows.z, rows.y, rows.weights, residuals(rows.loss, rows.z, rows.y)
    z, y, weights, shared = (values.reshape(-1, *X.shape[:2]) for values in by_row)

    def add_group(group: Array, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
        (first, sums), own = so_far, _at(shifts, group)

        def add_still(i: Array, part: Array) -> Array:
            counts = _at(tiles, first + i)
            return part + resample_scores(counts, _at(X, i), _at(shared, i, 1), _at(weights, i, 1))

        def add_moved(i: Array, part: Array) -> Array:
            counts = _at(tiles, first + i)
            of_rows = _at(X, i), _at(z, i, 1), _at(y, i, 1), _at(weights, i, 1) * _at(shared, i, 1)
            by_refit = own.reshape(tiling.resamples, -1, X.shape[2])
            gradients = resample_gradients(rows.loss, by_refit, counts, *of_rows)
            return part + gradients.reshape(part.shape)

        part = jax.lax.fori_loop(0, n_still, add_still, _at(sums, group))
        part = jax.lax.fori_loop(n_still, n_each, add_moved, part)
        return first + n_each, jax.lax.dynamic_update_index_in_dim(sums, part, group, 0)

    return jax.lax.fori_loop(0, n_groups, add_group, (0, zeros))[1]


def _at(stack: Array, index: Array, axis: int = 0) -> Array:
    """Square brackets would allow for a negative index, which takes longer to compile."""
    return jax.lax.dynamic_index_in_dim(stack, index, axis, False, allow_negative_indices=False)


def hessians(loss: Loss, rows: Rows, shifts: Array, weights: Array) -> Array:
    """XᵀWX for each refit, in the precision of the rows. If they are traced, it is for one refit.

    The offset of the rows is z at the estimate, from which the `shifts` move it.
    """
    z, y, linear = rows.offset, rows.y, rows._replace(offset=None)
    shifts = shifts.astype(z.dtype)
    if not isinstance(shifts, np.ndarray):
        curvatures = resample_irls_weights(loss, linear.predictors(shifts)[None], z, y)[0]
        return block_gram(rows.X, curvatures * weights.astype(z.dtype))
    length, size = max(_CURVED_REFITS // len(z) ** 2, 8), len(z) * rows.X.width
    grams = np.empty((len(shifts), size, size), z.dtype)
    for start in range(0, len(shifts), length):
        some = slice(start, start + length)
        curvatures = _curvatures(loss, rows, shifts[some], weights[some], length)
        grams[some] = block_gram(rows.X, curvatures)
    return grams


def _curvatures(
    loss: Loss, rows: Rows, shifts: np.ndarray, weights: np.ndarray, length: int
) -> np.ndarray:
    """Each row's IRLS weight times its own. It is from float32, since it needs few digits."""
    z, y, columns = rows.offset, rows.y, cast(Dense, rows.X).columns
    (K, n_rows), n_refits = z.shape, len(shifts)
    kernel = compiled(resample_irls_weights, loss, (K, len(y)), is_serial=True)
    curvatures = np.empty((n_refits, K, K, n_rows), z.dtype)
    moves = aligned_zeros((length, K, _CURVED_ROWS), np.float32)
    for start in range(0, n_rows, _CURVED_ROWS):
        some, count = slice(start, start + _CURVED_ROWS), min(_CURVED_ROWS, n_rows - start)
        filled = moves.reshape(-1, _CURVED_ROWS)[: n_refits * K, :count]
        np.matmul(shifts.reshape(len(filled), -1), columns[:, some], out=filled)
        shared = (pad(values[:, some].astype(np.float32), _CURVED_ROWS) for values in (z, y))
        tile = np.asarray(kernel(moves, *shared))[:n_refits, ..., :count]
        np.multiply(tile, weights[:, None, None, some], out=curvatures[..., some])
    return curvatures
