"""Running batches of work side by side, with only a few of them in memory."""

import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
import numpy as np

from jaxlogit.runtime.resources import n_workers

A = TypeVar("A")
B = TypeVar("B")

_worker = threading.local()
_blas_lock = threading.Lock()
_blas_users: list[Any] = []


def in_threads(function: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """`map`, on several cores. NumPy and JAX both let other threads run while they compute."""
    items = iter(items)
    first = list(itertools.islice(items, 2))
    items = itertools.chain(first, items)
    if len(first) < 2 or hasattr(_worker, "is_busy") or n_workers() == 1:
        yield from map(function, items)
        return
    x64, device, errors = bool(jax.enable_x64.value), jax.default_device.value, np.geterr()

    def run(item: A) -> B:
        _worker.is_busy = True
        # Each thread has its own settings.
        with (
            jax.enable_x64(x64),
            jax.default_device(device),
            jax.numpy_rank_promotion("allow"),
            np.errstate(**errors),
        ):
            return function(item)

    pending: deque[Future[B]] = deque()
    with serial_blas():
        try:
            for item in items:
                pending.append(_pool().submit(run, item))
                if len(pending) > 2 * n_workers():
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(n_workers(), "jaxlogit")


@contextmanager
def serial_blas() -> Iterator[None]:
    """Between products, BLAS's own threads would only spin, and take the cores from JAX's."""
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
    import scipy.linalg  # noqa: F401  (it brings a BLAS of its own, which must be found too)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def batches(n_members: int, bytes_each: float, budget: float = 2**25) -> list[slice]:
    """Runs of nearly equal length, each within the budget of memory.

    >>> batches(5, 2**24)
    [slice(0, 1, None), slice(1, 3, None), slice(3, 5, None)]
    """
    count = -(-n_members // max(int(budget // max(bytes_each, 1)), 1))
    return [slice(n_members * i // count, n_members * (i + 1) // count) for i in range(count)]
