"""Running batches of work side by side, with only a few of them in memory."""

import functools
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import jax

A = TypeVar("A")
B = TypeVar("B")

_worker = threading.local()
_blas_lock = threading.Lock()
_blas_users: list[Any] = []


def in_threads(function: Callable[[A], B], items: Iterable[A], warm: bool = False) -> Iterator[B]:
    """`map`, on several cores. A batch is many small operations, which XLA keeps on one core.

    Unless `warm`, the first item runs alone, so that only one thread compiles.
    """
    if hasattr(_worker, "is_busy") or n_workers() == 1:
        yield from map(function, items)
        return
    x64 = bool(jax.enable_x64.value)

    def run(item: A) -> B:
        _worker.is_busy = True
        with jax.enable_x64(x64), jax.numpy_rank_promotion("allow"):  # settings are per thread
            return function(item)

    items = iter(items)
    yield from map(function, itertools.islice(items, 0 if warm else 1))
    pending: deque[Future[B]] = deque()
    try:
        for item in items:
            pending.append(_pool(os.getpid()).submit(run, item))
            if len(pending) > 2 * n_workers():
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


@functools.cache
def n_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 8)


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(n_workers(), "jaxlogit")


@contextmanager
def serial_blas() -> Iterator[None]:
    """While chunks run side by side, BLAS's own threads would only spin and take their cores."""
    with _blas_lock:
        _blas_users.append(_blas_users[0] if _blas_users else _blas().limit(limits=1))
    try:
        yield
    finally:
        with _blas_lock:
            limit = _blas_users.pop()
            if not _blas_users:
                limit.restore_original_limits()


@functools.cache
def _blas() -> Any:
    import scipy.linalg  # noqa: F401  (JAX calls SciPy's LAPACK, so that must be loaded)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def batch_size(n_members: int, bytes_each: float, most: int = 256) -> int:
    """One of a few sizes, so that few are compiled, within a share of the device's memory."""
    stats = jax.local_devices()[0].memory_stats()
    budget, most = (stats["bytes_limit"] / 16, 16 * most) if stats else (2**26, most)
    fits = 1 << max(int(budget // bytes_each), 1).bit_length() - 1
    size = min(most, fits, max(8, 1 << (n_members - 1).bit_length()))
    # The last batch is padded: when that would waste much, take a size that divides better.
    sizes = [size * eighths // 8 for eighths in (8, 7, 6, 5)] if size >= 64 else [size]
    return next((s for s in sizes if -n_members % s <= max(n_members / 10, size / 16)), size)
