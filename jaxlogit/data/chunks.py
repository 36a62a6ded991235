"""Passes over the rows of a data set, on the host."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlogit.data.blocks import Block, Dataset
from jaxlogit.errors import DataError
from jaxlogit.runtime.resources import n_workers

Blocks = Iterable[Block]

CHUNK_ENTRIES = 1 << 20  # 8 MB: a chunk is still in the cache when it is needed a second time


@dataclass(frozen=True)
class Lazily:
    """`function(source)`, started afresh for each pass, so that its items are never all held."""

    function: Callable[[Any], Iterable[Any]]
    source: Any

    def __iter__(self) -> Iterator[Any]:
        return iter(self.function(self.source))


def is_sparse(X: Any) -> bool:
    return not isinstance(X, np.ndarray)


def weights_of(block: Block) -> np.ndarray:
    return np.ones(block.y.shape) if block.weights is None else block.weights


def take(block: Block, rows: Any) -> Block:
    return Block._make(None if part is None else part[rows] for part in block)


def _run_of(block: Block, start: int, stop: int) -> Block:
    """A view of some rows, which SciPy's own slices are not."""
    X, rows = block.X, slice(start, stop)
    if not is_sparse(X):
        return take(block, rows)
    edges = X.indptr[start : stop + 1]
    view, cells = type(X)((len(edges) - 1, X.shape[1])), slice(edges[0], edges[-1])
    view.data, view.indices, view.indptr = X.data[cells], X.indices[cells], edges - edges[0]
    return take(block._replace(X=None), rows)._replace(X=view)


def chunks(blocks: Blocks, wide: bool = False, n_predictors: int = 1) -> Iterator[Block]:
    for block in blocks:
        n, p = block.X.shape
        least = min(4096, max(CHUNK_ENTRIES // n_predictors**2, 16))
        size = max(least, 1 << (CHUNK_ENTRIES // (p + n_predictors**2)).bit_length() >> 1)
        if wide and is_sparse(block.X):  # each chunk costs a vector as long as the coefficients
            size = -(-n // min(n_workers(), 1 + 4 * block.X.nnz // CHUNK_ENTRIES))
        if n <= size or block.group is not None:
            yield block
        else:
            yield from (_run_of(block, start, start + size) for start in range(0, n, size))


def with_intercept(X: Any, intercept: bool) -> np.ndarray:
    """A dense copy of a chunk, with a column for every coefficient."""
    full = np.ones((X.shape[0], X.shape[1] + intercept))
    full[:, int(intercept) :] = X.toarray() if is_sparse(X) else X
    return full


def as_stored(X: Any, intercept: bool) -> Any:
    """As `with_intercept`, but a sparse X stays sparse."""
    if not is_sparse(X):
        return with_intercept(X, intercept)
    from scipy.sparse import csr_array, hstack

    return hstack([csr_array(np.ones((X.shape[0], int(intercept)))), X], format="csr")


def chosen_columns(X: Any, intercept: bool, columns: np.ndarray) -> np.ndarray:
    """Some columns of `with_intercept(X)`, without building the others."""
    slopes = columns[int(intercept) :]
    return with_intercept(X if slopes.all() else X[:, slopes], intercept and bool(columns[0]))


def sum_by(codes: np.ndarray, values: np.ndarray, n_codes: int) -> np.ndarray:
    return np.column_stack([np.bincount(codes, column, n_codes) for column in values.T])


def split_trials(block: Block) -> tuple[Block, np.ndarray, np.ndarray]:
    """One row for the successes and one for the failures, so that any loss sees only 0 and 1.

    Also returns the row that each came from, and how many trials it stands for.
    """
    n = block.y.shape[-1]
    if block.trials is None:
        return block, np.arange(n), np.ones(n)
    counts = np.column_stack([block.y, block.trials - block.y]).ravel()
    used = np.flatnonzero(counts)
    source = used // 2
    rows = take(block, source)
    weights = weights_of(rows) * counts[used]
    return rows._replace(y=1.0 - used % 2, trials=None, weights=weights), source, counts[used]


def single_trials(blocks: Blocks) -> Blocks:
    if isinstance(blocks, tuple):
        return tuple(_single_trials(blocks))
    return Lazily(_single_trials, blocks)


def _single_trials(blocks: Blocks) -> Iterator[Block]:
    return (block if block.trials is None else split_trials(block)[0] for block in blocks)


def spaced_rows(block: Block, size: int) -> Block:
    """About `size` rows of positive weight from all over the block."""
    n = len(block.y)
    if block.weights is not None and not block.weights.all():
        used = np.flatnonzero(block.weights)
        return take(block, used if len(used) <= size else used[_spaced(len(used), size)])
    if n > size > 10_000 and not is_sparse(block.X) and block.X.flags.c_contiguous:
        return take(block, slice(None, None, n // size | 1))  # a view, where a copy would be large
    return block if n <= size else take(block, _spaced(n, size))


def _spaced(n: int, size: int) -> np.ndarray:
    # An irrational jitter keeps the sample from falling in step with a periodic design.
    i = np.arange(size)
    return ((i + i * 0.6180339887498949 % 1) * (n / size)).astype(np.intp)


def whole_numbers(
    counts: np.ndarray,
    what: str = "This bootstrap",
    remedy: str = "If they are survey weights, fit with sampling_weights; or use kind='bayesian'",
) -> np.ndarray:
    whole = np.rint(counts)
    if np.any(np.abs(counts - whole) > 1e-9):
        raise DataError(
            f"{what} counts observations, so freq_weights must be whole numbers. {remedy}."
        )
    return whole.astype(np.int64)


def require_in_memory(dataset: Dataset, what: str) -> None:
    if not isinstance(dataset.blocks, tuple):
        raise DataError(f"{what} needs the rows in memory. Load them with jl.read_table.")


def require_dense(dataset: Dataset, what: str) -> None:
    require_in_memory(dataset, what)
    if is_sparse(next(iter(dataset.blocks)).X):
        raise DataError(f"{what} needs a dense X. Pass X.toarray() if that fits in memory.")


def offset_of(block: Block) -> np.ndarray:
    return np.zeros(len(block.y)) if block.offset is None else block.offset


def longest_run(X: Any) -> slice:
    """Of a sparse X's columns of which no row has two, as with the levels of a factor."""
    X, width = X if X.has_sorted_indices else X.sorted_indices(), X.shape[1]
    follows = np.ones(X.nnz + 1, bool)  # whether an entry has one before it in its row
    follows[X.indptr] = False
    starts = np.zeros(width, X.indices.dtype)
    np.maximum.at(starts, X.indices[follows[:-1]], X.indices[follows[1:]] + 1)
    starts = np.maximum.accumulate(starts)
    last = np.argmax(np.arange(width) - starts) if width else 0
    return slice(starts[last : last + 1].sum(), last + 1)


def trials_of(block: Block) -> np.ndarray:
    return np.ones(len(block.y)) if block.trials is None else block.trials


def weighted_total(block: Block, values: np.ndarray) -> np.ndarray:
    """Over the rows. A dot product would wake BLAS's threads, which then spin beside ours."""
    return np.einsum("...n,...n->...", weights_of(block), values)
