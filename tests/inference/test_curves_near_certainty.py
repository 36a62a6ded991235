"""Splines and polynomials whose risks reach 0 or 1, where errors can collapse."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from scipy.special import expit

import jaxlogit as jl

CUBIC = "y ~ x + I(x**2) + I(x**3)"


def straight(seed, n_rows=400, n_others=0):
    rng = np.random.default_rng(seed)
    names = ["x", *(f"z{j}" for j in range(n_others))]
    table = pd.DataFrame(rng.normal(size=(n_rows, len(names))), columns=names)
    return table.assign(y=rng.binomial(1, expit(3 * table["x"])), s=rng.binomial(1, 0.5, n_rows))


@pytest.mark.parametrize("formula", [CUBIC, "y ~ poly(x, 3)", "y ~ ns(x, 5)", "y ~ ns(x, 3) * s"])
def test_a_curve_alone_keeps_the_intervals_of_maximum_likelihood(formula):
    fit = jl.fit(formula, straight(0))
    assert_allclose(fit.conf_int(), fit.conf_int("wald"))


@pytest.mark.parametrize("n_others", [0, 28])
def test_a_straight_line_is_seldom_called_a_curve(n_others):
    formula = " + ".join(["y ~ poly(x, 3)", *(f"z{j}" for j in range(n_others))])
    summaries = [jl.fit(formula, straight(seed, 400, n_others)).summary() for seed in range(20)]
    assert all(("reduced_coef" in each.table) == bool(n_others) for each in summaries)
    # An exact 5% test rejects over 4 of 20 once in 400 times.
    assert sum(each.joint_tests["nonlinear_p"].iloc[0] < 0.05 for each in summaries) <= 4


def test_a_joint_test_of_the_bends_is_the_test_of_nonlinearity():
    bends, gaps = ["I(x ** 2)", "I(x ** 3)"], []
    for seed in range(5):
        fit = jl.fit(CUBIC, straight(seed), cov="HC0")
        p = fit.joint_test(bends)["p"]
        assert_allclose(p, fit.summary().joint_tests["nonlinear_p"].iloc[0])
        gaps.append(p - fit.joint_test(bends, method="wald")["p"])
    assert min(gaps) >= 0
    assert max(gaps) > 0.01


def test_a_firth_fit_tests_its_bends_by_the_penalised_likelihood_ratio(tmp_path):
    fit = jl.fit("y ~ x + I(x**2)", straight(0), penalty=jl.Firth())
    fit.save(tmp_path / "fit.json")
    for each in (fit, jl.load(tmp_path / "fit.json")):
        p = each.summary("wald").joint_tests["nonlinear_p"].iloc[0]
        assert_allclose(p, fit.lr_tests().loc["I(x ** 2)", "p"])
    assert "penalised likelihood-ratio p" in str(fit.summary())


def test_a_pool_of_firth_fits_has_no_test_of_its_bends():
    table = straight(0)
    copies = [table.assign(x=table["x"] + shift * table["s"]) for shift in (0, 0.1, 0.2)]
    for penalty in (None, jl.Firth()):
        pooled = jl.pool([jl.fit(CUBIC, copy, penalty=penalty) for copy in copies])
        assert ("nonlinear_p" in pooled.summary().joint_tests) == (penalty is None)


def steep_line(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=300)
    return pd.DataFrame({"x": x, "y": (rng.random(300) < expit(3 * x)) * 1})


def test_the_band_of_a_firth_curve_holds_the_truth_at_its_ends():
    ends, truth = pd.DataFrame({"x": [-2.0, 2.0]}), expit([-6, 6])
    hits = {None: 0, "wald": 0}
    for seed in range(10):
        fit = jl.fit("y ~ poly(x, 3)", steep_line(seed), penalty="firth")
        for method in hits:
            band = fit.predict_interval(ends, method=method)
            hits[method] += np.sum((band["lower"] < truth) & (truth < band["upper"]))
    assert hits[None] >= 17 > hits["wald"]
    assert fit.predict_interval(ends)["probability"].tolist() == approx(fit.predict_proba(ends))


def test_a_saved_firth_curve_says_that_its_band_is_walds(tmp_path):
    fit = jl.fit("y ~ poly(x, 3)", data := steep_line(0), penalty="firth")
    fit.save(tmp_path / "model.json")
    with pytest.warns(jl.DataWarning, match="Wald limits can miss"):
        band = jl.load(tmp_path / "model.json").predict_interval(data[:3])
    assert band.to_numpy() == approx(fit.predict_interval(data[:3], method="wald").to_numpy())


def test_a_ridge_curve_is_debiased_by_maximum_likelihood():
    data = steep_line(0)
    drawn = jl.fit("y ~ poly(x, 3)", data, penalty=jl.L2(1e-3)).bootstrap(4)
    expected = jl.fit("y ~ poly(x, 3)", data).predict_interval(data[:5])
    limits = ["lower", "upper"]
    assert drawn.predict_interval(data[:5])[limits].to_numpy() == approx(
        expected[limits].to_numpy()
    )
