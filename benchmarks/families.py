"""The ordinal, conditional and mixed models, beside R and the glmm package.

R's packages ordinal, survival and lme4 are timed inside R, if `Rscript` is on the path. A first
call is of a shape that the process has not seen, after one small fit of the same family. The
peers' bootstrap is a loop of their fits, timed as one fit.
"""

import functools
import json
import shutil
import subprocess
import tempfile
import warnings

import numpy as np
import pandas as pd

import jaxlogit as jl
from benchmarks.measure import duration, fastest, once, ratio

_ = jl.fit  # names load on first use, which is not what is timed
TERMS, RESAMPLES = "x0 + x1 + x2 + x3", 1000
R_SCRIPT = """
d <- read.csv(commandArgs(TRUE)[1]); suppressWarnings(suppressMessages({{ {setup} }}))
times <- c()
while (length(times) < 5 && sum(times) < 5) {{
  start <- Sys.time(); m <- suppressWarnings({call}); v <- vcov(m)
  times <- c(times, as.numeric(Sys.time() - start, units = "secs"))
}}
cat(sprintf("[%f, %.12g]", min(times), coef(summary(m))["x0", 1]))
"""


def table(n, size, sd=0.0, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(n, 4)), columns=TERMS.split(" + "))
    z = data.to_numpy() @ [0.8, -0.5, 0.3, 0] + sd * rng.normal(size=n)[np.arange(n) // size]
    return data.assign(g=np.arange(n) // size), z + rng.logistic(size=n)


def in_r(data, setup, call):
    """The time of a fit with its errors, and the slope of x0."""
    if shutil.which("Rscript") is None:
        return np.nan, np.nan
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        data.to_csv(file.name, index=False)
        script = R_SCRIPT.format(setup=setup, call=call)
        output = subprocess.run(
            ["Rscript", "-e", script, file.name], capture_output=True, text=True, check=True
        )
    return json.loads(output.stdout)


def compare(make, small, fit, peers, resampled):
    compiling, _ = once(lambda: fit(small))
    data = make()
    first, found = once(lambda: fit(data))
    warm, times = fastest(lambda: fit(data), 1.0), peers(data, found)
    row = {
        "jaxlogit": duration(warm),
        "first call": duration(first),
        "first of its family": duration(compiling),
    }
    rows = [row | _against(times, warm, found)]
    if resampled:
        first, _ = once(lambda: found.bootstrap(RESAMPLES))
        warm = min(first, once(lambda: found.bootstrap(RESAMPLES))[0])
        row = {"jaxlogit": duration(warm), "first call": duration(first), "first of its family": ""}
        looped = {
            f"loop of {name}": (RESAMPLES * seconds, slope)
            for name, (seconds, slope) in times.items()
        }
        rows.append(row | _against(looped, warm, found))
    return rows


def _against(times, ours, fit):
    apart = max(abs(slope - fit.coef["x0"]) for _, slope in times.values()) / fit.se["x0"]
    peers = (f"{name} {duration(t)}, {ratio(t, ours)}" for name, (t, _) in times.items())
    return {"peers": "; ".join(peers), "apart": f"{apart:.0e}"}


def ordinal(n, resampled=False):
    def make(n=n):
        data, latent = table(n, 1)
        return data.assign(y=np.digitize(latent, [-1.5, -0.5, 0.5, 1.5]))

    def peers(data, _):
        return {
            "clm": in_r(
                data, "library(ordinal); d$y <- ordered(d$y)", f"clm(y ~ {TERMS}, data = d)"
            )
        }

    return compare(
        make, make(77), lambda data: jl.fit(f"y ~ {TERMS}", data, loss="ordinal"), peers, resampled
    )


def conditional(n_sets, size, events, resampled=False):
    def make(n_sets=n_sets):
        data, latent = table(n_sets * size, size)
        ranks = np.argsort(np.argsort(-latent.reshape(-1, size)))
        return data.assign(y=(ranks.ravel() < events) * 1)

    def peers(data, _):
        return {"clogit": in_r(data, "library(survival)", f"clogit(y ~ {TERMS} + strata(g), d)")}

    def fit(data):
        return jl.fit(f"y ~ {TERMS}", data, loss="conditional", within="g")

    return compare(make, make(4000 // size), fit, peers, resampled)


def mixed(n, size, resampled=False):
    formula = f"y ~ {TERMS} + (1 | g)"

    def make(n=n):
        data, latent = table(n, size, sd=1.5)
        return data.assign(y=(latent > 0) * 1)

    def peers(data, fit):
        """At the fewest nodes that come within 0.002 standard errors."""
        for nodes in range(1, 26, 2):
            if np.max(np.abs(jl.fit(formula, data, nodes=nodes).coef - fit.coef) / fit.se) < 2e-3:
                break
        call = f"glmer({formula}, d, binomial, nAGQ = {nodes})"
        times = {f"glmer ({nodes} nodes)": in_r(data, "library(lme4)", call)}
        try:
            import glmm
        except ImportError:
            return times
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            run = functools.partial(
                glmm.fit, data.astype({"g": str}), formula, "binomial", nagq=nodes
            )
            return times | {"glmm": (fastest(run, 1.0), run().beta[1])}

    return compare(make, make(6000), lambda data: jl.fit(formula, data), peers, resampled)


CASES = {
    "ordinal, 5,000 rows": functools.partial(ordinal, 5000, True),
    "ordinal, 500,000 rows": functools.partial(ordinal, 500_000),
    "conditional, 500 sets of 4": functools.partial(conditional, 500, 4, 1, True),
    "conditional, 100,000 sets of 4": functools.partial(conditional, 100_000, 4, 1),
    "conditional, 60 sets of 100": functools.partial(conditional, 60, 100, 30),
    "random intercept, 500 rows": functools.partial(mixed, 500, 10, True),
    "random intercept, 10,000 rows": functools.partial(mixed, 10_000, 10),
    "random intercept, 200,000 rows": functools.partial(mixed, 200_000, 20),
}
