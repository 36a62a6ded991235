"""What a user waits for after fitting a mixed model, beside the time of the fit itself.

A first call follows one small fit, so it counts only the compiling that the result adds.
"""

import contextlib
import functools
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import jaxlogit as jl
from benchmarks.measure import against, duration, in_r, once

INTERCEPT, SLOPE = (f"y ~ x + w + arm + ({effects} | g)" for effects in ("1", "1 + x"))
_ = jl.fit  # names load on first use, and a first call does not count imports


def table(n, size, slope_sd=0.5):
    rng = np.random.default_rng(0)
    g, (x, w) = rng.integers(n // size, size=n), rng.normal(size=(2, n))
    intercepts, slopes = rng.normal(size=(2, n // size))[:, g]
    z = intercepts - 0.5 + (0.7 + slope_sd * slopes) * x - 0.3 * w + 0.5 * (g % 2)
    return pd.DataFrame({"y": 1 * (rng.random(n) < expit(z)), "x": x, "w": w, "arm": g % 2, "g": g})


def beside(seconds, of):
    return {"takes": duration(seconds), "times the fit": f"{seconds / of:.2g}"}


def summary(size, slope_sd):
    jl.fit(SLOPE, table(600, 20)).summary()
    data = table(12_000, size, slope_sd)
    fitting, fit = once(lambda: jl.fit(SLOPE, data))
    seconds, _ = once(fit.summary)
    glmer = in_r([f"summary(glmer({SLOPE}, d, binomial))"], 'library("lme4")', d=data)
    peers = {"glmer and its summary": None if glmer is None else glmer[0]}
    return {"fit": duration(fitting)} | beside(seconds, fitting) | against(fitting + seconds, peers)


def crossed_summary(formula, n):
    """The rows are crossed with 16 items, which differ a little."""
    data = table(n, 16).assign(item=np.arange(n) % 16)
    data.loc[(data.item < 4) & (data.index % 3 == 0), "y"] = 1
    formula += " + (1 | item)"
    jl.fit(formula, data[data.g < 40]).summary()
    fitting, fit = once(lambda: jl.fit(formula, data))
    return {"fit": duration(fitting)} | beside(once(fit.summary)[0], fitting)


def resampled_risks(formula):
    fit = jl.fit(formula, table(3000, 15))
    refitting, resamples = once(lambda: fit.bootstrap(100))
    first, warm = (once(lambda: resamples.risks("arm"))[0] for _ in range(2))
    return {"bootstrap": duration(refitting), "first call": duration(first), "warm": duration(warm)}


def separation():
    data = table(12_000, 20, 0).assign(site=pd.Categorical(np.arange(12_000) % 160))
    data.loc[data.site == 7, "y"] = 0

    def refuse():
        with contextlib.suppress(jl.SeparationError):
            jl.fit("y ~ x + site + (1 | g)", data)

    return {"first call": duration(once(refuse)[0]), "warm": duration(once(refuse)[0])}


def separated_resamples():
    """A third of them lose the one exposed row that has no event."""
    data = table(3000, 15).assign(rare=0)
    data.loc[[*data.index[data.y == 1][:4], data.index[data.y == 0][0]], "rare"] = 1
    usual, rare = (jl.fit(f"y ~ x + {term} + (1 | g)", data) for term in ("w", "rare"))
    usual.bootstrap(40)
    times = (duration(once(lambda fit=fit: fit.bootstrap(40))[0]) for fit in (usual, rare))
    return dict(zip(("none separated", "some separated"), times, strict=True))


def huge_counts():
    herds = jl.datasets.cbpp()
    herds[["incidence", "size"]] *= 10**11

    def run():
        return jl.fit("incidence ~ period + (1 | herd)", herds, trials="size").summary()

    return {"first call": duration(once(run)[0]), "warm": duration(once(run)[0])}


def every_result(formula, n):
    jl.fit(formula, table(600, 20))
    data = table(n, 20)
    smaller = jl.fit(formula.replace(" + w", ""), data)
    fitting, fit = once(lambda: jl.fit(formula, data))
    stored, rows = pickle.dumps(fit), []
    with tempfile.TemporaryDirectory() as folder:
        results = {
            "summary": lambda fit: fit.summary(),
            "profile intervals": lambda fit: fit.conf_int("profile", terms=["x", "w", "arm"]),
            "lr_tests": lambda fit: fit.lr_tests(),
            "wald_tests": lambda fit: fit.wald_tests(),
            "compare": lambda fit: fit.compare(smaller),
            "random_effects": lambda fit: fit.random_effects,
            "predict_proba": lambda fit: fit.predict_proba(data),
            "predict_interval": lambda fit: fit.predict_interval(data, population=True),
            "risks": lambda fit: fit.risks("arm"),
            "marginal_effects": lambda fit: fit.marginal_effects(),
            "save": lambda fit: fit.save(Path(folder, "model.json"), groups=True),
        }
        for name, result in results.items():
            # A fit keeps its profiles, so the warm call is to a copy that has none yet.
            first, warm = (
                once(functools.partial(result, each))[0] for each in (fit, pickle.loads(stored))
            )
            rows.append({"result": name, "first call": duration(first)} | beside(warm, fitting))
    return rows


CASES = {
    "summary of a random slope, groups of 20": functools.partial(summary, 20, 0.5),
    "summary of a random slope, groups of 200": functools.partial(summary, 200, 0.5),
    "summary of a random slope, groups of 400": functools.partial(summary, 400, 0.5),
    "summary of a random slope that does not vary": functools.partial(summary, 20, 0),
    "summary with a crossed factor, 640 rows": functools.partial(crossed_summary, SLOPE, 640),
    "summary with a crossed factor, 50,000 rows": functools.partial(
        crossed_summary, INTERCEPT, 50_000
    ),
    "risks of a mixed bootstrap, intercept": functools.partial(resampled_risks, INTERCEPT),
    "risks of a mixed bootstrap, slope": functools.partial(resampled_risks, SLOPE),
    "separation of a mixed model, 160 levels": separation,
    "separated resamples of a mixed model": separated_resamples,
    "mixed model, 1e12 trials": huge_counts,
    "results with an intercept, 20,000 rows": functools.partial(every_result, INTERCEPT, 20_000),
    "results with an intercept, 200,000 rows": functools.partial(every_result, INTERCEPT, 200_000),
    "results with a slope, 20,000 rows": functools.partial(every_result, SLOPE, 20_000),
}
