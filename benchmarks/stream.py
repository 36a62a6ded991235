"""A formula over Parquet files, in a process that is killed if it passes 2 GB."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from scipy.special import expit

from benchmarks.measure import duration

CAP = 2e9
TRUTH = np.linspace(-0.4, 0.4, 20)
JOB = """
import json, sys, jaxlogit as jl
fit = jl.fit("y ~ .", jl.ParquetFiles(sys.argv[1]))
print(json.dumps([fit.n_rows, fit.coef.tolist()[1:], fit.se.tolist()[1:]]))
"""


def run(n_files=20, rows_each=1_000_000):
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        for i in range(n_files):
            X = rng.normal(size=(rows_each, len(TRUTH)))
            table = (
                pd.DataFrame(X).add_prefix("x").assign(y=rng.random(rows_each) < expit(X @ TRUTH))
            )
            table.to_parquet(Path(folder, f"{i}.parquet"), use_dictionary=False)
        on_disk = sum(path.stat().st_size for path in Path(folder).iterdir())

        start, peak = time.perf_counter(), 0
        job = psutil.Popen([sys.executable, "-c", JOB, folder], stdout=subprocess.PIPE)
        while job.poll() is None:
            peak = max(peak, job.memory_info().rss)
            if peak > CAP:
                job.kill()
                raise MemoryError("the fit passed its cap")
            time.sleep(0.01)
        seconds = time.perf_counter() - start
    n_rows, coef, se = json.loads(job.stdout.read())
    assert n_rows == n_files * rows_each
    return {
        "on disk": f"{on_disk / 1e9:.1f} GB",
        "whole process": duration(seconds),
        "peak memory": f"{peak / 1e9:.2f} GB",
        "furthest from the truth": f"{np.max(np.abs(coef - TRUTH) / se):.1f} se",
    }


CASES = {"20,000,000 × 20": run}
