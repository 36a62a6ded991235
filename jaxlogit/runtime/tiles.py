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
import jax.numpy as jnp
import numpy as np

SHORT, LONG = 1024, 16384  # rows: a call costs as much as about 5000 of them
_SHORT_BATCH = 4  # a batch keeps the short tile this much longer, to spare a slow compilation
_MOST_PROGRAMS = 96  # each holds memory maps, and the process aborts when those run out

# Passes of XLA's compiler that tiles do better without. It ignores a name that it does not know.
_LIBRARY_CALLS = "dot-library-rewriter"  # a sum over a few classes takes 6 times as long in one
_THREADS = "cpu-parallel-task-assigner"


def compiled(
    function: Callable[..., Any],
    fixed: Any,
    key: Hashable = None,
    is_serial: bool = False,
    uses_library: bool = False,
) -> Callable[..., Any]:
    """`function(fixed, *arrays)`, compiled. Arrays inside `fixed` can change without compiling.

    Callers give each shape of array its own `key`, so that unused programs can be let go. A
    program that `is_serial` stays on one core, since the others are running copies of it, and
    takes the widest vectors that the core has. One that `uses_library` hands its sums and matrix
    products to XLA's library of kernels.
    """
    skipped = [_LIBRARY_CALLS] * (not uses_library) + [_THREADS] * is_serial
    options: tuple = (("xla_disable_hlo_passes", ",".join(skipped)),)
    if is_serial:
        options += (("xla_cpu_prefer_vector_width", 512),)
    leaves, structure = jax.tree.flatten(fixed)
    return functools.partial(_program(function, structure, key, options), *leaves)


@functools.lru_cache(_MOST_PROGRAMS)
def _program(
    function: Callable[..., Any], structure: Any, key: Hashable, options: tuple
) -> Callable[..., Any]:
    count = structure.num_leaves
    return jax.jit(
        lambda *given: function(structure.unflatten(given[:count]), *given[count:]),
        compiler_options=dict(options) or None,
    )


def run_whole(function: Callable[..., Any], *arguments: Any, **static: Hashable) -> Any:
    """Compile for these very shapes. It is for `jl.core`, and the few jobs that have no tiles."""
    leaves, structure = jax.tree.flatten(arguments)
    shapes = tuple(map(np.shape, leaves))
    return _program(_unpacking(function, *static.items()), structure, shapes, ())(*leaves)


@functools.lru_cache(_MOST_PROGRAMS)
def _unpacking(function: Callable[..., Any], *static: tuple) -> Callable[[tuple], Any]:
    def run(arguments: tuple) -> Any:
        with jax.numpy_rank_promotion("allow"):  # the solvers broadcast as NumPy does
            return function(*arguments, **dict(static))

    return run


def by_row(
    function: Callable[..., tuple], fixed: Any, *arrays: Any, is_cheap: bool = False
) -> tuple:
    """`function(fixed, *vectors)` for each row. Here rows are the last axis, in and out.

    Each array is entries × rows. In NumPy, the first may have a batch axis before those, and the
    others are broadcast along it. JAX arrays may be tracers, and are not cut into tiles.
    A function that `is_cheap` takes under a hundred operations a row.
    """
    if not isinstance(arrays[0], np.ndarray):
        return jax.vmap(functools.partial(function, fixed), -1, -1)(*arrays)
    batch, n = arrays[0].shape[:-2], arrays[0].shape[-1]
    widths, cells = tuple([a.shape[-2] for a in arrays]), math.prod(batch) * n
    as_if_rows = cells if is_cheap else max(n, cells // _SHORT_BATCH)
    length, lanes = _tile_shape(sum(widths), as_if_rows, is_cheap)
    if batch:
        whole = (a if a.ndim > 2 else np.broadcast_to(a, (*batch, *a.shape)) for a in arrays)
        arrays = tuple(a.swapaxes(0, 1).reshape(a.shape[1], cells) for a in whole)
    kernel = compiled(_over_tile(function, widths, lanes), fixed, length)

    def run(start: int) -> tuple:
        tile, count = np.empty((sum(widths), length + (lanes < length))), min(length, cells - start)
        np.concatenate([a[:, start : start + count] for a in arrays], out=tile[:, :count])
        tile[:, count : count + lanes] = 0
        tile[0, length:] = count  # in a last column, since another argument would cost more
        return kernel(tile)

    results, shapes = run(0)
    results = np.asarray(results)[:, :cells]
    if cells > length:
        first, results = results, np.empty((len(results), cells))
        results[:, :length] = first
        for start, (tile, _) in [(start, run(start)) for start in range(length, cells, length)]:
            results[:, start : start + length] = np.asarray(tile)[:, : cells - start]
    parts, start = [], 0
    for shape in shapes:
        part = results[start : (start := start + math.prod(shape))].reshape(*shape, *batch, n)
        parts.append(part.transpose(-2, *range(len(shape)), -1) if batch else part)
    return tuple(parts)


def _tile_shape(width: int, n_rows: int, is_cheap: bool) -> tuple[int, int]:
    """A tile's rows, and how many of them are worked at a time.

    JAX hands a program to another thread unless it looks cheap, which takes longer than a few
    hundred rows do. It counts a loop's body only once, so a cheap one stays here with 8 lanes.
    """
    length = 4 * SHORT if is_cheap else SHORT
    if width > 32:  # a group of rows, or very many classes
        length = max(2**14 >> width.bit_length(), 8 if width < 2**11 else 1)
    if n_rows >= min(7 * length, LONG) and width <= 6:
        return LONG, LONG
    return length, 8 if is_cheap else min(max(length // 16, 8), length)


@jax.tree_util.register_static
class _Shapes(tuple):
    """Of one row's results."""


@functools.cache
def _over_tile(
    function: Callable[..., tuple], widths: tuple[int, ...], lanes: int
) -> Callable[..., tuple]:
    """Arguments and results each travel as one array, since every array has its own cost."""
    edges = list(itertools.pairwise(itertools.accumulate(widths, initial=0)))

    def at_once(fixed: Any, tile: jax.Array) -> tuple:
        parts = by_row(function, fixed, *(tile[a:b] for a, b in edges))
        stacked = jnp.concatenate([part.reshape(-1, tile.shape[1]) for part in parts])
        return stacked, _Shapes(part.shape[:-1] for part in parts)

    def in_a_loop(fixed: Any, tile: jax.Array) -> tuple:
        """Only as far as the tile is filled."""
        some = jax.jit(at_once)
        like, shapes = some.eval_shape(fixed, tile[:, :lanes])

        def step(i: jax.Array, results: jax.Array) -> jax.Array:
            part, _ = some(fixed, jax.lax.dynamic_slice_in_dim(tile, i * lanes, lanes, 1))
            return jax.lax.dynamic_update_slice_in_dim(results, part, i * lanes, 1)

        results = jnp.zeros((len(like), tile.shape[1] - 1), like.dtype)
        return jax.lax.fori_loop(0, -(-tile[0, -1].astype(int) // lanes), step, results), shapes

    return lambda fixed, tile: (in_a_loop if tile.shape[1] > lanes else at_once)(fixed, tile)


def aligned_empty(shape: tuple[int, ...], dtype: Any, allocate: Any = np.empty) -> np.ndarray:
    """JAX copies an array unless it starts at a multiple of 64 bytes."""
    size = math.prod(shape)
    memory = allocate(size + 64, dtype)
    start = -memory.__array_interface__["data"][0] % 64 // memory.itemsize
    return memory[start : start + size].reshape(shape)


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return aligned_empty(shape, dtype, np.zeros)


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
