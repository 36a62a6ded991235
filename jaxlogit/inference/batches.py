"""Running batches of work side by side, with only a few of them in memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import jax

A = TypeVar("A")
B = TypeVar("B")


def in_threads(function: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """`map`, on several cores. A batch is many small operations, which XLA keeps on one core."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers, x64 = min(cores or 1, 8), bool(jax.enable_x64.value)

    def run(item: A) -> B:
        with jax.enable_x64(x64), jax.numpy_rank_promotion("allow"):  # settings are per thread
            return function(item)

    items = iter(items)
    for first in items:  # alone, so that only one thread compiles
        yield function(first)
        break
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[B]] = deque()
        for item in items:
            pending.append(pool.submit(run, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def batch_size(n_members: int, bytes_each: float, most: int = 256) -> int:
    """A power of two, so that few shapes are compiled, within a share of the device's memory."""
    stats = jax.local_devices()[0].memory_stats()
    budget, most = (stats["bytes_limit"] / 16, 16 * most) if stats else (2**26, most)
    fits = 1 << max(int(budget // bytes_each), 1).bit_length() - 1
    return min(most, fits, max(8, 1 << (n_members - 1).bit_length()))
