"""Compiled functions of one row, run on tiles of a few fixed shapes.

Compiling takes far longer than fitting, and every new shape compiles. So nothing that is compiled
here depends on the data's rows or columns: a loss is compiled once, and serves every model.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

SHORT, LONG = 1024, 8192  # rows: a call costs as much as about 3000 of them
_MOST_PROGRAMS = 96  # each holds memory maps, and the process aborts when those run out


def compiled(function: Callable[..., Any], fixed: Any, key: Hashable = None) -> Callable[..., Any]:
    """`function(fixed, *arrays)`, compiled. Arrays inside `fixed` can change without compiling.

    Callers give each shape of array its own `key`, so that unused programs can be let go.
    """
    leaves, structure = jax.tree.flatten(fixed)
    return functools.partial(_program(function, structure, key), *leaves)


@functools.lru_cache(_MOST_PROGRAMS)
def _program(function: Callable[..., Any], structure: Any, key: Hashable) -> Callable[..., Any]:
    count = structure.num_leaves
    return jax.jit(lambda *given: function(structure.unflatten(given[:count]), *given[count:]))


def run_whole(function: Callable[..., Any], *arguments: Any, **static: Hashable) -> Any:
    """Compile for these very shapes. It is for `jl.core`, and the few jobs that have no tiles."""
    shapes = tuple(map(np.shape, jax.tree.leaves(arguments)))
    return compiled(_unpacking(function, *static.items()), arguments, shapes)()


@functools.lru_cache(_MOST_PROGRAMS)
def _unpacking(function: Callable[..., Any], *static: tuple) -> Callable[[tuple], Any]:
    def run(arguments: tuple) -> Any:
        with jax.numpy_rank_promotion("allow"):  # the solvers broadcast as NumPy does
            return function(*arguments, **dict(static))

    return run


def by_row(function: Callable[..., tuple], fixed: Any, *arrays: Any) -> tuple:
    """`function(fixed, *vectors)` for each row. Here rows are the last axis, in and out.

    Each array is entries × rows. In NumPy, the first may have a batch axis before those, and the
    others are broadcast along it. JAX arrays may be tracers, and are not cut into tiles.
    """
    if not isinstance(arrays[0], np.ndarray):
        return jax.vmap(functools.partial(function, fixed), -1, -1)(*arrays)
    batch, n = arrays[0].shape[:-2], arrays[0].shape[-1]
    widths, cells = tuple([a.shape[-2] for a in arrays]), math.prod(batch) * n
    length = LONG if cells > 5 * SHORT and sum(widths) <= 6 else SHORT
    if sum(widths) > 64:  # a group of rows, or very many classes
        length = max(2**15 >> sum(widths).bit_length(), 8)
    packed, start = np.zeros((sum(widths), max(-(-cells // length), 1) * length)), 0
    inputs = packed[:, :cells].reshape(len(packed), *batch, n).swapaxes(0, -2)
    for array, width in zip(arrays, widths, strict=True):
        inputs[..., start : start + width, :] = array
        start += width

    kernel = compiled(_over_tile(function, widths), fixed, length)
    if cells <= length:
        results = [np.asarray(part)[..., :cells] for part in kernel(packed)]
    else:
        tiles = [kernel(packed[:, i : i + length].copy()) for i in range(0, cells, length)]
        results = [np.concatenate(parts, -1)[..., :cells] for parts in zip(*tiles, strict=True)]
    if batch:
        results = [np.moveaxis(a.reshape(*a.shape[:-1], *batch, n), -2, 0) for a in results]
    return tuple(results)


@functools.cache
def _over_tile(function: Callable[..., tuple], widths: tuple[int, ...]) -> Callable[..., tuple]:
    """The arguments travel as one array, since each array that enters JAX has its own cost."""
    edges = list(itertools.pairwise(itertools.accumulate(widths, initial=0)))
    return lambda fixed, tile: by_row(function, fixed, *(tile[a:b] for a, b in edges))


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """JAX copies an array unless it starts at a multiple of 64 bytes."""
    size = math.prod(shape)
    memory = np.zeros(size + 64, dtype)
    start = -memory.__array_interface__["data"][0] % 64 // memory.itemsize
    return memory[start : start + size].reshape(shape)


def pad(values: np.ndarray, size: int, axis: int = -1) -> np.ndarray:
    """With zeros up to `size`."""
    shape = list(values.shape)
    shape[axis] = size
    padded = aligned_zeros(tuple(shape), values.dtype)
    padded[tuple(map(slice, values.shape))] = values
    return padded


def padded_size(n_rows: int) -> int:
    """One of a few lengths, for a program that takes all the rows at once.

    >>> [padded_size(n) for n in (3, 189, 257, 5000, 100_000)]
    [256, 256, 512, 5120, 106496]
    """
    step = 1 << max(8, (n_rows - 1).bit_length() - 4)
    return max(-(-n_rows // step), 1) * step
