"""Three smooths with their errors, beside mgcv, timed inside R if `Rscript` is on the path.

`bam` runs with `discrete=TRUE`, on its better number of threads. That allows only its fast REML.
"""

import functools

import numpy as np
import pandas as pd
from scipy.special import expit

import jaxlogit as jl
from benchmarks.measure import duration, fastest, in_r, once, ratio

_ = jl.fit  # names load on first use, which is not what is timed
IN_R = "y ~ s(a, bs='cr') + s(b, bs='cr') + s(c, bs='cr'), binomial, d"


def three_smooths(n, repeats):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"a": rng.random(n), "b": rng.normal(size=n), "c": rng.gamma(3, size=n)})
    z = np.sin(6 * data.a) + 0.3 * data.b**2 + 0.5 * np.log(data.c) - 1
    data["y"] = (rng.random(n) < expit(z)) * 1

    def fit():
        return jl.fit("y ~ s(a) + s(b) + s(c)", data).se

    first, warm = once(fit)[0], fastest(fit, 1.0)
    row = {"jaxlogit": duration(warm), "first call": duration(first)}
    calls = [f"gam({IN_R}, method='ML')"] * repeats
    calls += [f"bam({IN_R}, discrete=TRUE, nthreads={k})" for k in (1, 2)] * 2
    if (times := in_r(calls, "suppressMessages(library('mgcv'))", d=data)) is None:
        return row
    peers = {"gam": times[:repeats].min(), "bam": times[repeats:].min()}
    return row | {name: f"{duration(t)}, {ratio(t, warm)}" for name, t in peers.items()}


CASES = {
    "3,000 rows": functools.partial(three_smooths, 3000, 4),
    "300,000 rows": functools.partial(three_smooths, 300_000, 1),
}
