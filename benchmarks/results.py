"""Every result of every family, as a multiple of the time of its fit, the worst first.

This is a survey, to find waits. Each call is of a new fit, since a fit keeps what it has found.
The usual cases have 20,000 rows, and `--case 200,000` runs them on ten times as many. Results that
a family refuses are left out, as are the bootstrap's, which has its own benchmark.
"""

import functools
import inspect
import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.special import expit

import jaxlogit as jl
from benchmarks.measure import duration, once

USUAL = "20,000"
TERMS = "x0 + x1 + x2 + x3 + arm + region"
_ = jl.fit, jl.evaluate  # names load on first use, which is not what is timed


def table(n, rng):
    X, home = rng.normal(size=(n, 4)), np.arange(n) // 6
    arm, region, site = (rng.integers(0, size, n) for size in (2, 6, 200))
    town, item = home // 50, rng.integers(0, 30, n)
    z = X @ [0.9, -0.6, 0.2, 0] + arm / 2 + region / 10 - 0.5
    for labels, sd in ((home, 0.7), (town, 0.4), (item, 0.4)):
        z += rng.normal(0, sd, n)[labels]
    latent = z + rng.logistic(size=n)
    outcomes = {
        "y": 1 * (latent > 0),
        "lapsed": 1 * (rng.random(n) < 0.9 * expit(2 * z)),
        "grade": np.digitize(latent, [-1.5, -0.5, 0.5, 2]),
        "kind": rng.integers(0, 40, n),
        "successes": rng.binomial(8, expit(X[:, 0])),
        "visits": rng.poisson(np.exp(z / 3)),
    }
    others = {"arm": arm, "region": pd.Categorical(region)}
    groups = {"home": home, "site": site, "town": town, "item": item}
    design = {"stratum": site // 10, "w": rng.lognormal(0, 0.5, n), "n": 8}
    return pd.DataFrame(X).add_prefix("x").assign(**outcomes, **others, **groups, **design)


def lapsing(z, y, lapse):
    p = (1 - lapse) * jax.nn.sigmoid(z)
    return -jnp.log(jnp.where(y > 0, p, 1 - p))


def cauchy(b):
    return -sum(jnp.log1p((b[name] / 2.5) ** 2) for name in ("x0", "x1", "arm"))


LAPSE = {"loss": lapsing, "parameters": {"lapse": jl.Parameter(0.05, (0, 0.5))}}
FAMILIES = {
    "binary": (f"y ~ {TERMS}", {}),
    "a factor of 200 levels": (f"y ~ {TERMS} + C(site)", {}),
    "counts": (f"successes ~ {TERMS}", {"trials": "n"}),
    "Poisson": (f"visits ~ {TERMS}", {"loss": "poisson"}),
    "probit": (f"y ~ {TERMS}", {"loss": "probit"}),
    "Firth": (f"y ~ {TERMS}", {"penalty": "firth"}),
    "ridge": (f"y ~ {TERMS}", {"penalty": jl.L2(1e-3)}),
    "lasso": (f"y ~ {TERMS}", {"penalty": jl.L1(1e-3)}),
    "softmax": (f"grade ~ {TERMS}", {"loss": "softmax"}),
    "40 classes": ("kind ~ x0 + arm", {"loss": "softmax"}),
    "ordinal": (f"grade ~ {TERMS}", {"loss": "ordinal"}),
    "conditional": (f"y ~ {TERMS}", {"loss": "conditional", "within": "home"}),
    "custom": (f"lapsed ~ {TERMS}", LAPSE),
    "survey": (f"y ~ {TERMS}", {"sampling_weights": "w", "cluster": "site", "strata": "stratum"}),
    "clustered": (f"y ~ {TERMS}", {"cluster": "site"}),
    "small clusters": (f"y ~ {TERMS}", {"cluster": "home"}),
    "mixed": (f"y ~ {TERMS} + (1 | home)", {}),
    "nested": (f"y ~ {TERMS} + (1 | town/home)", {}),
    "crossed": (f"y ~ {TERMS} + (1 | home) + (1 | item)", {}),
    "a prior": (f"y ~ {TERMS}", {"prior": cauchy}),
    "smooths": ("y ~ s(x0) + s(x1) + x2 + x3 + arm + region", {}),
    "an interaction": (f"y ~ {TERMS} + arm:region", {}),
}


def results(formula, data, options):
    def differences(fit):
        scores = jl.evaluate(fit, data)
        return str(scores.compare(scores))

    def crude_and_adjusted(_):
        if not options.keys() <= inspect.signature(jl.odds_ratio_table).parameters.keys():
            raise jl.DataError("The table does not take these options.")
        return str(jl.odds_ratio_table(formula, data, **options))

    population = "|" in formula
    return {
        "summary": lambda fit: str(fit.summary()),
        "conf_int": lambda fit: fit.conf_int(),
        "profiles": lambda fit: fit.conf_int("profile"),
        "odds_ratios": lambda fit: fit.odds_ratios(),
        "odds_ratios(of=)": lambda fit: fit.odds_ratios(of="x0"),
        "null_deviance": lambda fit: fit.null_deviance,
        "lr_tests": lambda fit: fit.lr_tests(),
        "wald_tests": lambda fit: fit.wald_tests(),
        "parallel_tests": lambda fit: fit.parallel_tests(),
        "predict_proba": lambda fit: fit.predict_proba(data),
        "predict_interval": lambda fit: fit.predict_interval(data, population=population),
        "risks": lambda fit: fit.risks("arm"),
        "marginal_effects": lambda fit: fit.marginal_effects(),
        "influence": lambda fit: fit.influence(),
        "checks": lambda fit: str(fit.checks()),
        "evaluate": lambda fit: str(jl.evaluate(fit, data)),
        "at_threshold": lambda fit: str(jl.evaluate(fit, data).at_threshold(0.3)),
        "evaluation.compare": differences,
        "a result's report": lambda fit: fit.odds_ratios().to_latex(),
        "model_table": lambda fit: str(jl.model_table([fit])),
        "odds_ratio_table": crude_and_adjusted,
        "pickle": lambda fit: pickle.loads(pickle.dumps(fit)),
    }


def survey(formula, options, n):
    warnings.simplefilter("ignore")
    data = table(n, np.random.default_rng(0))
    fit = functools.partial(jl.fit, formula, data, **options)
    first_fit, warm_fit = once(fit)[0], min(once(fit)[0] for _ in range(2))
    times = {"fit": (first_fit, warm_fit)}
    for name, result in results(formula, data, options).items():
        try:
            times[name] = [once(functools.partial(result, fit()))[0] for _ in range(2)]
        except jl.DataError:
            continue
    return [
        {
            "result": name,
            "first call": duration(first),
            "warm": duration(warm),
            "fits": f"{warm / warm_fit:.1f}",
        }
        for name, (first, warm) in sorted(times.items(), key=lambda pair: -pair[1][1])
    ]


CASES = {
    f"{n:,} rows, {name}": functools.partial(survey, *family, n)
    for n in (20_000, 200_000)
    for name, family in FAMILIES.items()
}
