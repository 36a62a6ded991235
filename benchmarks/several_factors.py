"""Nested and crossed random intercepts, with their errors.

lme4 and glmmTMB are timed inside R, if `Rscript` is on the path. Both use Laplace's approximation
for every factor, which is less exact.
"""

import functools

import numpy as np
import pandas as pd
from scipy.special import expit

import jaxlogit as jl
from benchmarks.measure import duration, fastest, in_r, once, peak_memory, ratio

_ = jl.fit  # names load on first use, which is not what is timed
IMMUNISATION = (
    "immun ~ kid2p + mom25p + ord + ethn + momEd + husEd + momWork + rural + pcInd81"
    " + (1 | comm) + (1 | mom)"
)
AGGRESSION = "r2 ~ Anger + Gender + btype + situ + (1 | item) + (1 | id)"
CROSSED = "y ~ x + arm + (1 | subject) + (1 | item)"
PACKAGES = {"glmer": "lme4", "glmmTMB": "glmmTMB"}


def subjects_and_items(n_rows=200_000, n_subjects=10_000, n_items=500):
    rng = np.random.default_rng(0)
    subject, item = rng.integers([n_subjects, n_items], size=(n_rows, 2)).T
    x, arm = rng.normal(size=n_rows), subject % 2
    z = 0.5 * x + 0.3 * arm + rng.normal(size=n_subjects)[subject]
    z += 0.7 * rng.normal(size=n_items)[item]
    y = (rng.random(n_rows) < expit(z)) * 1
    return pd.DataFrame({"y": y, "x": x, "arm": arm, "subject": subject, "item": item})


def against_r(formula, table, repeats):
    data = table()

    def fit():
        return jl.fit(formula, data).se

    with peak_memory() as peak:
        first = once(fit)[0]
    warm = fastest(fit, least=2)
    row = {"jaxlogit": duration(warm), "first call": duration(first)}
    row["whole process"] = f"{peak['total'] / 1e6:,.0f} MB"
    for function, package in PACKAGES.items():
        calls = [f"vcov({function}({formula}, d, binomial))"] * repeats
        if (times := in_r(calls, f"suppressMessages(library('{package}'))", d=data)) is not None:
            row[function] = f"{duration(times.min())}, {ratio(times.min(), warm)}"
    return row


CASES = {
    "immunisation": functools.partial(against_r, IMMUNISATION, jl.datasets.immunisation, 2),
    "aggression": functools.partial(against_r, AGGRESSION, jl.datasets.aggression, 3),
    "200,000 rows, 10,000 subjects by 500 items": functools.partial(
        against_r, CROSSED, subjects_and_items, 1
    ),
}
