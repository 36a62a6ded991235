"""Random formulas, families, options and results. Each draw is invariant, or raises our own error.

`JAXLOGIT_SEEDS=500 pytest tests/test_properties.py -m slow` tries more draws of every family. A
failure prints its `Draw`, and `check(drawn(seed, families), folder)` repeats it.
"""

import os
import pickle
import warnings
from typing import NamedTuple

import likelihoods
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import jaxlogit as jl

OUR_ERRORS = (jl.DataError, jl.SeparationError, jl.ConvergenceError)
BETA = {"loss": likelihoods.beta_binomial, "trials": "n", "parameters": {"log_precision": "1"}}
FAMILIES = {
    "logistic": ("y ~ {}", {}),
    "trials": ("k ~ {}", {"trials": "n"}),
    "counts": ("count ~ {}", {"loss": "poisson"}),
    "softmax": ("grade ~ {}", {"loss": "softmax"}),
    "ordinal": ("grade ~ {}", {"loss": "ordinal"}),
    "probit": ("y ~ {}", {"loss": "probit"}),
    "cloglog": ("k ~ {}", {"loss": "cloglog", "trials": "n"}),
    "conditional": ("y ~ {}", {"loss": "conditional", "within": "group"}),
    "mixed": ("y ~ {} + (1 | group)", {}),
    "loss of trials": ("k ~ {}", {"loss": likelihoods.binomial, "trials": "n"}),
    "beta-binomial": ("k ~ {}", BETA),
}
QUICK_TO_COMPILE = list(FAMILIES)[:5]

# One spelling of each variable enters a formula, so that few draws have redundant columns.
SPELLINGS = [
    ["x", "I(x**2)", "I(2 * x + 1)", "scale(x)", "poly(x, 2)"],
    ["z", "log(z)", "I(z > 2)", "bs(z, df=3)"],
    ["arm", "C(arm)"],
    ["treated", "C(treated)"],
]
PENALTIES = [jl.L2(0.02), jl.L1(0.01), jl.ElasticNet(0.02, standardize=True), jl.Firth()]
COVARIANCES = [{"cov": "HC0"}, {"cov": "HC3"}, {"cluster": "site"}, {"sampling_weights": "w"}]

# From a fit, and some rows to predict.
ESTIMATES = {
    "coef": lambda fit, new: fit.coef,
    "loglik": lambda fit, new: fit.loglik,
    "predict_proba": lambda fit, new: fit.predict_proba(new),
}
RESULTS = ESTIMATES | {
    "se": lambda fit, new: fit.se,
    "p_values": lambda fit, new: fit.p_values,
    "conf_int": lambda fit, new: fit.conf_int(),
    "odds_ratios": lambda fit, new: fit.odds_ratios(),
    "wald_tests": lambda fit, new: fit.wald_tests(),
    "lr_tests": lambda fit, new: fit.lr_tests(),
    "predict_interval": lambda fit, new: fit.predict_interval(new),
    "marginal_effects": lambda fit, new: fit.marginal_effects(),
}


class Draw(NamedTuple):
    seed: int
    family: str
    terms: str
    options: dict
    results: list[str]
    invariance: str

    def fit(self, data, extra_term="", **extra):
        formula, own = FAMILIES[self.family]
        return jl.fit(formula.format(self.terms + extra_term), data, **own | self.options | extra)


def table(seed, n_groups=40, size=5):
    rng, n = np.random.default_rng(seed), n_groups * size
    group, x, u = np.arange(n) // size, rng.normal(size=n), rng.normal(size=n)
    treated, trials = rng.random(n) < 0.5, rng.integers(1, 7, n)
    z = 0.6 * x + 0.4 * treated + 0.3 * u + rng.normal(size=n_groups)[group]
    predictors = {"x": x, "z": rng.uniform(1, 3, n), "arm": rng.choice(list("abc"), n)}
    outcomes = {
        "y": (rng.random(n) < expit(z)) * 1,
        "k": rng.binomial(trials, expit(z)),
        "count": rng.poisson(np.exp(z / 2)),
        "grade": np.digitize(z + rng.logistic(size=n), [-0.6, 0.9]),
    }
    design = {"n": trials, "group": group, "site": group // 2, "w": rng.uniform(0.5, 2, n)}
    others = {
        "treated": treated,
        "u": u,
        "shift": 0.3 * u,
        "copies": rng.choice([0, 1, 1, 2, 3], n),
    }
    return pd.DataFrame(predictors | outcomes | design | others)


def drawn(seed, families):
    rng = np.random.default_rng(seed)

    def one_of(choices):
        return list(choices)[rng.integers(len(choices))]

    first, *others = (one_of(SPELLINGS[i]) for i in rng.permutation(4)[: rng.integers(1, 4)])
    terms = first + "".join(one_of([" + ", " + ", " + ", " * ", ":", " / "]) + t for t in others)
    terms = one_of(["{}"] * 6 + ["0 + {}", "({})^2"]).format(terms)
    options = one_of(
        [{}, {}, {"penalty": one_of(PENALTIES)}, one_of(COVARIANCES), {"subset": "z < 2.8"}]
    )
    is_shrunk = options.get("penalty", jl.Firth()) != jl.Firth()
    results = rng.permutation(list(ESTIMATES if is_shrunk else RESULTS))[:4].tolist()
    return Draw(seed, one_of(families), terms, options, results, one_of(INVARIANCES))


# Each gives two fits that must agree.


def row_order(draw, data, folder):
    return draw.fit(data), draw.fit(data.sample(frac=1, random_state=draw.seed))


def weights_against_repeats(draw, data, folder):
    return draw.fit(data, freq_weights="copies"), draw.fit(data.loc[data.index.repeat(data.copies)])


def fixed_against_an_offset(draw, data, folder):
    return draw.fit(data, " + u", fixed={"u": 0.3}), draw.fit(data, offset="shift")


def pickled_against_fresh(draw, data, folder):
    return pickle.loads(pickle.dumps(draw.fit(data))), draw.fit(data)


def loaded_against_fresh(draw, data, folder):
    draw.fit(data).save(folder / "model.json")
    loss = FAMILIES[draw.family][1].get("loss")
    return jl.load(folder / "model.json", **{"loss": loss} if callable(loss) else {}), draw.fit(
        data
    )


INVARIANCES = {
    each.__name__: each
    for each in (
        row_order,
        weights_against_repeats,
        fixed_against_an_offset,
        pickled_against_fresh,
        loaded_against_fresh,
    )
}


def numbers(answer):
    """Less the lines of u, which only a fit that fixes it has."""
    if isinstance(answer, pd.Series | pd.DataFrame):
        answer = answer[answer.index.get_level_values(-1) != "u"]
    if isinstance(answer, pd.DataFrame):
        answer = answer.select_dtypes("number")
    return np.asarray(answer, float)


def unless_refused(draw, function, *arguments):
    """None for one of our own errors. Any other is a failure."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jl.DataWarning)
        try:
            return function(*arguments)
        except OUR_ERRORS:
            return None
        except Exception as error:
            raise AssertionError(f"{draw} raised {error!r}") from error


def check(draw, folder):
    """The share of the draw's results that both fits gave, and so agreed on."""
    data, answered = table(draw.seed), 0
    fits = unless_refused(draw, INVARIANCES[draw.invariance], draw, data, folder)
    for name in draw.results if fits else []:
        found, expected = (unless_refused(draw, RESULTS[name], fit, data[:6]) for fit in fits)
        if found is not None and expected is not None:
            # Quadrature stops within a thousandth of a standard error.
            rtol = atol = 2e-3 if draw.family == "mixed" else 1e-5
            message = f"{name} of {draw}"
            np.testing.assert_allclose(numbers(found), numbers(expected), rtol, atol, True, message)
            answered += 1
    return answered / len(draw.results)


def assert_most_are_answered(seeds, families, folder):
    assert np.mean([check(drawn(seed, families), folder) for seed in seeds]) > 0.6


def test_draws_of_the_common_families(tmp_path):
    assert_most_are_answered(range(60), QUICK_TO_COMPILE, tmp_path)


@pytest.mark.slow
def test_draws_of_every_family(tmp_path):
    count = int(os.environ.get("JAXLOGIT_SEEDS", "16"))
    assert_most_are_answered(range(1000, 1000 + count), list(FAMILIES), tmp_path)
