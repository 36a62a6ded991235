"""`fit.checks()`: its time as a multiple of the fit's, and its false alarms on correct models."""

import functools

import numpy as np
import pandas as pd
from scipy.special import expit

import jaxlogit as jl
from benchmarks.measure import duration, once

N_DATA_SETS = 300


def simulated(rng, n, p, outcome="binary", intercept=-0.5, strength=1, **options):
    """A function that fits the true model."""
    data = pd.DataFrame(rng.normal(size=(n, p))).add_prefix("x")
    formula, site = "y ~ " + " + ".join(data.columns), np.arange(n) % 25
    z = intercept + strength * data.to_numpy().sum(axis=1) / np.sqrt(p)
    z = z + rng.normal(size=25)[site] * ("cluster" in options)
    draw = {
        "binary": lambda: rng.binomial(1, expit(z)),
        "trials": lambda: rng.binomial(10, expit(z)),
        "counts": lambda: rng.poisson(np.exp(z)),
        "levels": lambda: np.digitize(z + rng.logistic(size=n), [-1.5, -0.3, 1]),
        "classes": lambda: (np.outer(z, [0, 1, -0.5]) + rng.gumbel(size=(n, 3))).argmax(axis=1),
    }
    data = data.assign(y=draw[outcome](), site=site, n=10, w=rng.lognormal(0, 0.7, n))
    return functools.partial(jl.fit, formula, data, **options)


def timed(*arguments, **options):
    fit = simulated(np.random.default_rng(0), *arguments, **options)

    def run():
        seconds, found = once(fit)
        return seconds, once(found.checks)[0]

    fitting, checking = np.min([run() for _ in range(3)], axis=0)
    return {"fit": duration(fitting), "checks": duration(checking)}


def false_alarms(*arguments, count=N_DATA_SETS, **options):
    """The percentage of p-values under 0.05, and of reports that find any fault."""
    rng = np.random.default_rng(0)
    reports = [simulated(rng, *arguments, **options)().checks() for _ in range(count)]

    def rejected(p):
        return "" if np.isnan(p).all() else f"{100 * np.mean(np.less(p, 0.05)):.1f}"

    tests = ("hosmer_lemeshow", "dispersion")
    return {
        **{name: rejected([each.overall.loc[name, "p"] for each in reports]) for name in tests},
        "linearity": rejected([each.terms["linearity_p"] for each in reports]),
        "any finding": f"{100 * np.mean([bool(each.findings) for each in reports]):.1f}",
    }


_MODELS = {
    "200 rows, 3 terms": functools.partial(false_alarms, 200, 3),
    "400 rows, 25 terms": functools.partial(false_alarms, 400, 25, count=100),
    "3% of events": functools.partial(false_alarms, 1000, 2, intercept=-4),
    "25 clusters": functools.partial(false_alarms, 500, 2, cluster="site"),
    "sampling weights": functools.partial(false_alarms, 400, 2, sampling_weights="w"),
    "sampling weights, a strong term": functools.partial(
        false_alarms, 400, 1, strength=2.5, sampling_weights="w"
    ),
    "30 rows of 10 trials": functools.partial(false_alarms, 30, 2, "trials", trials="n"),
    "Poisson": functools.partial(false_alarms, 200, 2, "counts", 0, loss="poisson", cov="model"),
    "ordinal": functools.partial(false_alarms, 400, 2, "levels", loss="ordinal"),
    "multinomial": functools.partial(false_alarms, 400, 2, "classes", loss="softmax"),
}
_TIMED = {
    "5": {"p": 5},
    "30": {"p": 30},
    "10, clustered": {"p": 10, "cluster": "site"},
    "10, ordinal": {"p": 10, "outcome": "levels", "loss": "ordinal"},
}
CASES = {
    f"time, {n:,} × {name}": functools.partial(timed, n, **options)
    for n in (20_000, 200_000)
    for name, options in _TIMED.items()
}
CASES |= {f"false alarms, {name}": run for name, run in _MODELS.items()}
