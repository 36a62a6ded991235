"""The recipes in examples/ run, and agree with the same models written for SciPy."""

import importlib.util
import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logsumexp, ndtr, owens_t, softmax
from scipy.stats import chi2
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import jaxlogit as jl

pytestmark = pytest.mark.slow
FOLDER = Path(__file__).parents[1] / "examples"
TRUTHS = {
    "psychometric": [0, 2, 0.25, 0.05],
    "misclassified": [-1, 1.5, 0.85],
    "learned_link": [0, 0.8, np.log(0.4)],
    "heteroskedastic_probit": [0.5, 0.7, 0.2],
    "beta_binomial": [0, 0.5, np.log(5)],
    "zero_inflated": [0, 0.5, -1],
}


@pytest.fixture
def name(request):
    return request.node.name.removeprefix("test_")


@pytest.fixture
def example(name, tmp_path, monkeypatch):
    """The script that the test is named for, as a module, so that its fit can be pickled."""
    spec = importlib.util.spec_from_file_location(name, FOLDER / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.chdir(tmp_path)
    spec.loader.exec_module(module)
    return module


def least(function, start):
    return minimize(function, start, method="BFGS", jac="3-point", options={"gtol": 1e-7})


def check(fit, resamples, loss, start, term, predict, new):
    """`loss` is the negative log-likelihood and `predict` the probabilities, of the free terms."""
    free = fit.se.notna()
    found = least(loss, start)
    cov = np.linalg.inv(approx_hess(found.x, loss))
    assert fit.coef[free].tolist() == approx(found.x, abs=1e-4)
    assert fit.se[free].tolist() == approx(np.sqrt(np.diag(cov)), rel=1e-3)
    assert fit.aic == approx(2 * found.fun + 2 * len(start))

    j = fit.coef.index[free].get_loc(term)
    for limit in fit.conf_int("profile", terms=term).loc[term]:
        held = least(lambda b, at=limit: loss(np.insert(b, j, at)), np.delete(found.x, j))
        assert 2 * (held.fun - found.fun) == approx(chi2.ppf(0.95, 1), abs=5e-3)

    assert resamples.counts["failed"] == 0
    quartiles = resamples.coef[term].quantile([0.25, 0.75])
    assert 0.6 < np.ptp(quartiles) / 1.349 / fit.se[term] < 1.6

    expected = np.ravel(predict(found.x))
    slopes = approx_fprime(found.x, lambda b: log_odds(predict(b)), centered=True)
    table = pickle.loads(pickle.dumps(fit)).predict_interval(new)
    assert np.ravel(fit.predict_proba(new)) == approx(expected, abs=1e-4)
    assert table["probability"].tolist() == approx(expected, abs=1e-4)
    errors = np.sqrt(np.vecdot(slopes @ cov, slopes))
    assert table["log_odds_se"].tolist() == approx(errors, rel=2e-3)


def log_odds(p):
    return np.ravel(np.log(p) - np.log1p(-p))


def test_every_example_is_tested():
    names = {path.stem for path in FOLDER.glob("*.py")} - set(TRUTHS)
    assert [name for name in names if f"test_{name}" not in globals()] == []


@pytest.mark.parametrize("name", TRUTHS)
@pytest.mark.usefixtures("quick_compiles")
def test_the_truth_is_found(name, example):
    assert np.all(np.abs(example.fit.coef - TRUTHS[name]) < 4 * example.fit.se)


@pytest.mark.usefixtures("quick_compiles")
def test_emax(example):
    data, fit = example.data, example.fit
    age, dose, sign = data.age.to_numpy(), data.dose.to_numpy(), 2 * data.response.to_numpy() - 1

    def z(b, age, dose):
        return b[0] + b[1] * age + b[2] * dose / (dose + np.exp(b[3]))

    new = pd.DataFrame({"age": [40, 70], "dose": [0, 7.5]})
    check(
        fit,
        example.resamples,
        lambda b: -log_expit(sign * z(b, age, dose)).sum(),
        [0, 0, 1, 2],
        "log_ed50",
        lambda b: expit(z(b, new.age, new.dose)),
        new,
    )
    risks = [expit(z(fit.coef.to_numpy(), age, each)).mean() for each in (0, 20)]
    assert fit.risks("dose", [0, 20]).risks["risk"].tolist() == approx(risks)


@pytest.mark.usefixtures("quick_compiles")
def test_bradley_terry(example):
    outcome = example.utilities.argmax(axis=1)

    def chances(b, home, away):
        strength = np.exp(np.append(0, b[1:5]))
        win, loss = strength[home] * np.exp(b[0]), strength[away]
        odds = np.column_stack([loss, np.exp(b[5]) * np.sqrt(win * loss), win])
        return odds / odds.sum(axis=1, keepdims=True)

    check(
        example.fit,
        example.resamples,
        lambda b: -np.log(chances(b, example.home, example.away)[range(400), outcome]).sum(),
        np.zeros(6),
        "skill[2]",
        lambda b: chances(b, [4, 0], [3, 2]),
        {"home": ["Oak", "Ash"], "away": ["Elm", "Cedar"]},
    )


@pytest.mark.usefixtures("quick_compiles")
def test_item_response(example):
    patterns, counts = np.unique(
        example.data.correct.to_numpy().reshape(-1, 5), axis=0, return_counts=True
    )
    abilities, masses = example.abilities, example.masses

    def chances(b):
        return expit(b[:5, None] + np.outer(b[5:], abilities))

    def loss(b):
        logs = patterns @ np.log(chances(b)) + ~patterns @ np.log1p(-chances(b))
        return -counts @ logsumexp(logs, axis=1, b=masses)

    start, new = np.repeat([0.0, 1], 5), {"item": list("ABCDE")}
    check(
        example.fit, example.resamples, loss, start, "slope[0]", lambda b: chances(b) @ masses, new
    )


@pytest.mark.usefixtures("quick_compiles")
def test_bivariate_probit(example):
    data = example.data
    x, w, s, t = (data[name].to_numpy(float) for name in ("x", "w", "works", "insured"))
    s, t = 2 * s - 1, 2 * t - 1

    def cdf(h, k, rho):
        """By Owen's T function."""
        root = np.sqrt(1 - rho**2)
        tails = owens_t(h, (k - rho * h) / (h * root)) + owens_t(k, (h - rho * k) / (k * root))
        return (ndtr(h) + ndtr(k)) / 2 - tails - (h * k < 0) / 2

    def loss(b):
        rho = np.clip(b[5], -0.9, 0.9)
        p = cdf(s * (b[0] + b[1] * x), t * (b[2] + b[3] * x + b[4] * w), s * t * rho)
        return -np.log(np.maximum(p, 1e-300)).sum()

    def both(b):
        return cdf(b[0] + b[1] * np.array([1, -1]), b[2] + b[3] * np.array([1, -1]) + b[4], b[5])

    start, new = [0.3, 0.8, -0.2, 0.4, 0.6, 0.5], {"x": [1, -1], "w": [1, 1]}
    check(example.fit, example.resamples, loss, start, "rho", both, new)


@pytest.mark.usefixtures("quick_compiles")
def test_nested_logit(example):
    cost, chosen = (example.data[name].to_numpy().reshape(-1, 2, 2) for name in ("cost", "chosen"))

    def shares(b, cost):
        """The chance of the nest, times that of the mode within it."""
        utility = (b[0] * cost + np.array([[0, b[3]], [b[1], b[2]]])) / b[4]
        of_nest = softmax(b[4] * logsumexp(utility, axis=2, keepdims=True), axis=1)
        return of_nest * softmax(utility, axis=2)

    new = example.dearer_bus
    check(
        example.fit,
        example.resamples,
        lambda b: -np.log(shares(b, cost)[chosen == 1]).sum(),
        [-1, 0.5, 0, 0, 0.6],
        "scale",
        lambda b: shares(b, new.cost.to_numpy().reshape(1, 2, 2)),
        new,
    )
    with pytest.raises(jl.DataError, match="other rows of its group"):
        example.fit.risks("cost", [1, 2])


def test_mcp(example):
    X, sign = example.data.filter(like="x").to_numpy(), 2 * example.data.y.to_numpy() - 1

    def objective(parts, alpha=0.06, gamma=10):
        """Each slope is the difference of two positive parts, in which the penalty is smooth."""
        up, down = parts[1:].reshape(2, -1)
        size = np.minimum(up + down, alpha * gamma)
        loss = -log_expit(sign * (parts[0] + X @ (up - down))).mean()
        return loss + np.sum(alpha * size - size**2 / (2 * gamma))

    bounds, options = [(None, None)] + [(0, None)] * 24, {"ftol": 1e-14, "gtol": 1e-9}
    found = minimize(objective, np.zeros(25), bounds=bounds, options=options).x
    expected = [found[0], *(found[1:13] - found[13:])]
    assert example.fit.coef.tolist() == approx(expected, abs=1e-4)
    assert example.refit.coef.tolist() == approx(expected[:4], abs=1e-4)
    assert example.resamples.counts["failed"] == 0
    assert jl.load("mcp.json").predict_proba(example.data) == approx(
        expit(expected[0] + X @ expected[1:]), abs=1e-4
    )
