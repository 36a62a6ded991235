"""Timing, memory, and finding the settings at which a peer is at its best."""

import os
import threading
import time
import warnings
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import psutil
from threadpoolctl import threadpool_limits

ACCURACY = 1e-4  # standard errors from the exact answer
TOLERANCES = [10.0**-k for k in range(1, 13)]


def once(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def fastest(function, seconds=2.0, least=3):
    """The best of several runs, since noise only ever adds time."""
    times = [once(function)[0]]
    while (len(times) < least and sum(times) < 30) or sum(times) < seconds:
        times.append(once(function)[0])
    return min(times)


@dataclass
class Measured:
    first: float
    warm: float
    extra_bytes: float
    result: object

    def cells(self):
        return {
            "jaxlogit": duration(self.warm),
            "first call": duration(self.first),
            "extra memory": f"{self.extra_bytes / 1e6:,.0f} MB",
        }


def measure(function):
    """Memory is the peak above the level before the first call, so it includes the compiler's."""
    with peak_memory() as peak:
        first, result = once(function)
    return Measured(first, fastest(function, least=5), peak["extra"], result)


@contextmanager
def peak_memory():
    process, done = psutil.Process(), threading.Event()
    before = process.memory_info().rss
    peak = {"total": before, "extra": 0}

    def watch():
        while not done.wait(0.005):
            peak["total"] = max(peak["total"], process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()
        peak["extra"] = peak["total"] - before


def at_its_best(run, error, tolerances=TOLERANCES, accuracy=ACCURACY):
    """A peer's time at the loosest tolerance that is accurate, on its best number of threads.

    `run(tolerance)` gives a result, and `error(result)` its distance from the exact answer.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tolerance = next((t for t in tolerances if error(run(t)) <= accuracy), None)
        if tolerance is None:
            return np.inf
        times = []
        for threads in {1, os.cpu_count()}:
            with threadpool_limits(threads):
                times.append(fastest(lambda: run(tolerance), seconds=1.0))
    return min(times)


def duration(seconds):
    if not np.isfinite(seconds):
        return "never accurate"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def ratio(peer, ours):
    value = peer / ours
    return f"**{value:,.0f}×**" if value >= 10 else f"**{value:.2g}×**"
