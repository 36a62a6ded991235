"""The README's main job as a whole process, against a statsmodels script that does the same."""

import os
import subprocess
import sys
import tempfile
from importlib.resources import files

from benchmarks.measure import duration, fastest, once, ratio
from benchmarks.problems import BIRTHWT

SCRIPT = """
import sys, warnings
import numpy as np, pandas as pd
from statsmodels.discrete.discrete_model import Logit

warnings.simplefilter("ignore")
fit = Logit.from_formula(sys.argv[2], pd.read_csv(sys.argv[1])).fit(disp=False)
X, y, rng, start = fit.model.exog, fit.model.endog, np.random.default_rng(0), fit.params.to_numpy()
draws = []
for _ in range(2000):
    rows = rng.integers(0, len(y), len(y))
    model = Logit(y[rows], X[rows], check_rank=False, hasconst=True)
    draws.append(model.fit(start, disp=False, tol=1e-3, skip_hessian=True).params)
print(np.exp(np.column_stack([start, fit.conf_int(), np.percentile(draws, [2.5, 97.5], axis=0).T])))
"""


def compare():
    arguments = [str(files("jaxlogit.datasets") / "birthwt.csv"), BIRTHWT]
    with tempfile.TemporaryDirectory() as cache:

        def run(*command):
            environment = os.environ | {"XDG_CACHE_HOME": cache}
            subprocess.run(
                [sys.executable, *command], env=environment, check=True, capture_output=True
            )

        def job():
            run("-m", "jaxlogit", "fit", *arguments, "--bootstrap", "2000")

        first, again = once(job)[0], fastest(job, least=7)
        peer = fastest(lambda: run("-c", SCRIPT, *arguments), least=7)
    return {
        "jaxlogit, run again": duration(again),
        "first run": duration(first),
        "statsmodels script": duration(peer),
        "gain": ratio(peer, again),
    }


CASES = {"birthwt, 2000 resamples": compare}
