"""Timing, memory, and finding the settings at which a peer is at its best."""

import os
import shutil
import subprocess
import tempfile
import threading
import time
import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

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


def in_r(calls, setup="", **tables):
    """The seconds that each call takes, in turn, in one R process. Each table is a variable.

    None without `Rscript`, or without a package that `setup` loads.
    """
    if not shutil.which("Rscript"):
        return None
    with tempfile.TemporaryDirectory() as folder:
        lines = [
            "options(warn = -1)",
            "library <- function(p) if (!require(p, character.only = TRUE)) q(status = 9)",
        ]
        for name, table in tables.items():
            if isinstance(table, np.ndarray):
                table.T.astype(float).tofile(Path(folder, name))
                cells = f'readBin("{name}", "double", {table.size})'
                lines.append(f"{name} <- drop(matrix({cells}, {len(table)}))")
            else:
                table.to_csv(Path(folder, name), index=False)
                lines.append(f'{name} <- read.csv("{name}", stringsAsFactors = TRUE)')
        lines += [setup, "seconds <- c()"]
        for call in calls:
            lines.append(f"began <- Sys.time(); invisible({call})")
            lines.append("seconds <- c(seconds, as.numeric(Sys.time()) - as.numeric(began))")
        Path(folder, "script.R").write_text("\n".join([*lines, 'writeBin(seconds, "seconds")']))
        done = subprocess.run(["Rscript", "script.R"], cwd=folder, capture_output=True, text=True)
        if done.returncode not in (0, 9):
            raise RuntimeError(done.stderr)
        return None if done.returncode else np.fromfile(Path(folder, "seconds"))


def against(ours, peers):
    """The cells that compare one time with those of the peers that could be run."""
    peers = {name: seconds for name, seconds in peers.items() if seconds is not None}
    listed = ", ".join(f"{name} {duration(seconds)}" for name, seconds in peers.items())
    return {"peers": listed, "gain": ratio(min(peers.values()), ours) if peers else ""}


def duration(seconds):
    if not np.isfinite(seconds):
        return "never accurate"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def ratio(peer, ours):
    value = peer / ours
    return f"**{value:,.0f}×**" if value >= 10 else f"**{value:.2g}×**"
