"""How often nominal 95% intervals hold the true log odds ratio, in seeded simulations.

The model has a binary exposure (half the rows, log odds ratio 0.7) and a normal covariate (0.5).
Only Firth's method has an answer for a separated data set, so the others are scored on the rest.
Clustered rows come in tens that share their exposure, and their outcomes are tied by a Gaussian
copula with correlation 0.4, which leaves the logistic model true for each row.
"""

import functools
from collections import defaultdict

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, ndtr

import jaxlogit as jl

DATA_SETS, RESAMPLES, TRUTH = 2000, 499, 0.7


def intercept_for(rate):
    normal = np.random.default_rng(0).normal(size=(100_000, 1))
    return brentq(lambda a: expit(a + TRUTH * np.array([0, 1]) + 0.5 * normal).mean() - rate, -9, 9)


def independent(rng, n, intercept):
    X = np.column_stack([np.arange(n) % 2, rng.normal(size=n)])
    y = rng.random(n) < expit(intercept + X @ [TRUTH, 0.5])
    if not y.any():
        return {}
    intervals = {"Firth": jl.fit(X, y, penalty=jl.Firth()).conf_int()}
    try:
        fit = jl.fit(X, y)
    except jl.SeparationError:
        return intervals
    profile = {"Wald": fit.conf_int(), "profile": fit.conf_int("profile")}
    return profile | intervals | resampled(fit, rng)


def clustered(rng, n, intercept):
    cluster = np.arange(n) // 10
    X = np.column_stack([cluster % 2, rng.normal(size=n)])
    latent = np.sqrt(0.4) * rng.normal(size=n // 10)[cluster] + np.sqrt(0.6) * rng.normal(size=n)
    y = ndtr(latent) < expit(intercept + X @ [TRUTH, 0.5])
    try:
        fit = jl.fit(X, y, cluster=cluster)
    except jl.SeparationError:
        return {}
    return {"Wald": jl.fit(X, y).conf_int(), "cluster Wald": fit.conf_int()} | resampled(fit, rng)


def resampled(fit, rng):
    resamples = fit.bootstrap(RESAMPLES, seed=int(rng.integers(2**31)))
    return {"percentile": resamples.conf_int(), "BCa": resamples.conf_int("bca")}


def cell(simulate, n, rate):
    rng, intercept = np.random.default_rng([n, int(100 * rate)]), intercept_for(rate)
    results = [simulate(rng, n, intercept) for _ in range(DATA_SETS)]
    covered = defaultdict(list)
    for intervals in sorted(results, key=len, reverse=True):
        for method, table in intervals.items():
            covered[method].append(table.lower["x0"] <= TRUTH <= table.upper["x0"])
    separated = DATA_SETS - len(covered["Wald"])
    return {"separated": separated} | {
        name: f"{np.mean(hits):.1%}" for name, hits in covered.items()
    }


CASES = {
    f"{n} rows, {rate:.0%} events": functools.partial(cell, independent, n, rate)
    for rate in (0.3, 0.05)
    for n in (50, 200, 2000)
} | {f"{n // 10} clusters of 10": functools.partial(cell, clustered, n, 0.3) for n in (200, 2000)}
