"""The README's main job as a whole process, against a statsmodels script that does the same."""

import subprocess
import sys
from importlib.resources import files

from benchmarks.measure import duration, fastest, ratio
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

    def run(*command):
        subprocess.run([sys.executable, *command], check=True, capture_output=True)

    ours = fastest(lambda: run("-m", "jaxlogit", "fit", *arguments, "--bootstrap", "2000"), least=7)
    peer = fastest(lambda: run("-c", SCRIPT, *arguments), least=7)
    return {
        "jaxlogit": duration(ours),
        "statsmodels script": duration(peer),
        "gain": ratio(peer, ours),
    }


CASES = {"birthwt, 2000 resamples": compare}
