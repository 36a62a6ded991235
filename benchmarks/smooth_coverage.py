"""How often the default 95% bands of a smooth hold the truth, and its tests keep a true hypothesis.

A band's figure is the share of the fitted rows at which it covers.
"""

import functools

import numpy as np
import pandas as pd
from scipy.special import expit

import jaxlogit as jl
from benchmarks.coverage import cell

CURVES = {
    "wave": lambda u: np.sin(6 * u),
    "bend": lambda u: 4 * (u - 0.4) ** 2,
    "line": lambda u: 2 * u - 1,
    "flat": lambda u: 0 * u,
}
OPTIONS = {"ordinal": {"loss": "ordinal"}, "counts": {"loss": "poisson"}, "trials": {"trials": "n"}}


def share_covered(table, truth):
    return np.mean((table["lower"].to_numpy() <= truth) & (truth <= table["upper"].to_numpy()))


def simulate(rng, n, curve, kind="binary", intercept=-0.3, resamples=0):
    u, w, group = rng.random(n), rng.normal(size=n), np.arange(n) // 15
    z = intercept + CURVES[curve](u) + 0.5 * w
    latent = z + rng.logistic(size=n) + (kind == "mixed") * rng.normal(size=n)[group]
    outcomes = {
        "ordinal": np.digitize(latent, [-1, 0, 1]),
        "counts": rng.poisson(np.exp(z)),
        "trials": rng.binomial(20, expit(z)),
    }
    x = -np.log1p(-u) if kind == "skewed" else u
    data = pd.DataFrame({"x": x, "w": w, "g": group, "n": 20, "y": outcomes.get(kind, latent > 0)})
    rest, options = " + w" + " + (1 | g)" * (kind == "mixed"), OPTIONS.get(kind, {})
    fit, found = jl.fit(f"y ~ s(x){rest}", data, **options), {}

    some, truth = data.iloc[:50], np.exp(z[:50]) if kind == "counts" else expit(z[:50])
    if kind in ("ordinal", "mixed"):
        # Their risks are not expit(z), but their odds ratios are those of a binary model.
        ratios = np.exp(CURVES[curve](u[:50]) - CURVES[curve](0.5))
        found["band"] = share_covered(fit.odds_ratios(of="x", at=x[:50], reference=0.5), ratios)
    else:
        found["band"] = share_covered(fit.predict_interval(some), truth)
    found["other slope"] = share_covered(fit.conf_int(terms="w"), 0.5)
    if resamples:
        boot = fit.bootstrap(resamples, seed=int(rng.integers(2**31)))
        found["bootstrap band"] = share_covered(boot.predict_interval(some), truth)
    if curve == "flat":
        found["Wald test"] = fit.wald_tests().loc["s(x)", "p"] >= 0.05
        if kind != "counts":
            found["LR test"] = fit.lr_tests().loc["s(x)", "p"] >= 0.05
    if curve == "line":
        found["compare"] = fit.compare(jl.fit(f"y ~ x{rest}", data, **options))["p"] >= 0.05
    return found


DESIGNS = {
    "wave, 150 rows": (simulate, 150, "wave"),
    "wave, 500 rows": (simulate, 500, "wave", "binary", -0.3, 199),
    "wave, 3000 rows with 3% events": (simulate, 3000, "wave", "binary", -3.8),
    "wave, skewed x": (simulate, 500, "wave", "skewed"),
    "wave, ordinal": (simulate, 500, "wave", "ordinal"),
    "wave, mixed": (simulate, 450, "wave", "mixed"),
    "wave, counts": (simulate, 200, "wave", "counts"),
    "wave, 30 rows of 20 trials": (simulate, 30, "wave", "trials"),
    "bend, 500 rows": (simulate, 500, "bend", "binary", -0.3, 199),
    "line, 500 rows": (simulate, 500, "line"),
    "flat, 500 rows": (simulate, 500, "flat"),
    "flat, skewed x": (simulate, 500, "flat", "skewed"),
    "flat, ordinal": (simulate, 500, "flat", "ordinal"),
    "flat, counts": (simulate, 200, "flat", "counts"),
}
CASES = {design: functools.partial(cell, design, 400, DESIGNS) for design in DESIGNS}
