"""Bootstraps of estimates that are shrunken, or inflated by many terms."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.special import expit
from support import simulate

import jaxlogit as jl


def test_estimates_are_the_fits_own_and_tables_name_their_method(births):
    fit = jl.fit("low ~ lwt + smoke", births, penalty=jl.L2(0.1))
    boot, (b0, lwt, smoke) = fit.bootstrap(10), fit.coef
    chances = [expit(b0 + lwt * births.lwt + smoke * value) for value in (0, 1)]
    p = np.where(births.smoke, chances[1], chances[0])
    for method, name in {None: "debiased Wald", "percentile": "percentile bootstrap"}.items():
        tables = [
            (boot.odds_ratios(method), np.exp([lwt, smoke])),
            (boot.odds_ratios(method, of="smoke"), [np.exp(smoke)]),
            (boot.contrast({"smoke": 1, "lwt": 10}, method=method), [smoke + 10 * lwt]),
            (boot.risks("smoke", method=method).risks, np.mean(chances, axis=1)),
            (boot.marginal_effects("lwt", method=method), [lwt * np.mean(p * (1 - p))]),
            (boot.predict_interval(births[:3], method=method), p[:3]),
        ]
        for table, expected in tables:
            assert table.iloc[:, 0].to_numpy() == approx(expected)
            assert name in str(table)
        assert boot.conf_int(method).columns.name == name
    assert "Wald limits of Firth's fit, and use no resample" in str(boot.summary())


def test_a_ridge_of_separated_data_gets_profile_limits():
    data, formula = jl.datasets.endometrial(), "HG ~ NV + PI + EH"
    fit = jl.fit(formula, data, penalty=jl.L2(0.002))
    boot = fit.bootstrap(10)
    limits = boot.conf_int()
    assert limits.columns.name == "debiased profile"
    assert limits.loc["NV"].tolist() == approx([0.6097, 7.8546], abs=1e-3)  # R's logistf
    origin = boot.predict_interval(pd.DataFrame({"NV": [0], "PI": 0, "EH": 0})).iloc[0]
    assert origin["probability"] == approx(expit(fit.coef["Intercept"]))
    assert origin[["lower", "upper"]].tolist() == approx(expit(limits.loc["Intercept"]).tolist())
    with pytest.raises(jl.DataError, match="method='percentile'"):
        boot.risks("NV")
    assert np.isfinite(boot.risks("NV", method="percentile").ratios["lower"]).all()


def test_a_lasso_that_many_terms_separate_has_no_intervals():
    X = np.random.default_rng(0).normal(size=(50, 15))
    boot = jl.fit(X, X[:, 0] > 0, penalty=jl.L1(0.05)).bootstrap(4)
    with pytest.raises(jl.DataError, match=r"no finite estimate.*selection_frequency"):
        boot.conf_int()
    assert boot.selection_frequency["x0"] == 1 and "no confidence intervals" in str(boot)


def test_many_terms_take_the_default_from_bca():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 35))
    y = rng.random(300) < expit(X[:, :2] @ [2, 1])
    boot = jl.fit(X, y).bootstrap(500)
    firth = jl.fit(X, y, penalty=jl.Firth()).conf_int("wald")
    assert boot.conf_int().to_numpy() == approx(firth.to_numpy())
    assert "too biased for BCa" in str(boot.summary())
    with pytest.warns(jl.DataWarning, match="beyond every resample"):
        assert "beyond the most extreme resamples" in str(boot.summary("bca"))


def test_many_terms_in_clusters_get_the_bias_reduced_limits():
    rng = np.random.default_rng(0)
    X, cluster = rng.normal(size=(300, 35)), np.arange(300) // 3
    y = rng.random(300) < expit(X[:, :2] @ [2, 1])
    boot = jl.fit(X, y).bootstrap(1000, cluster=cluster)
    limits, firth = boot.conf_int().to_numpy(), jl.fit(X, y, penalty=jl.Firth())
    assert limits.mean(axis=1) == approx(firth.coef.to_numpy(), abs=1e-6)
    assert limits == approx(jl.fit(X, y, cluster=cluster).conf_int().to_numpy())
    assert "limits of the bias-reduced fit" in str(boot.summary())


def test_few_terms_keep_bca(recwarn):
    boot = jl.fit(*simulate(200, 3)).bootstrap(500)
    assert boot.conf_int().columns.name == "BCa bootstrap"
    assert "extreme" not in str(boot.summary()) and not recwarn


def test_a_risk_above_one_is_warned_of(recwarn):
    x = np.repeat([0, 1], 10)
    data = pd.DataFrame({"x": x, "y": np.arange(20) % 10 < 3 + 3 * x})  # risks of 0.3 and 0.6
    fit, far = jl.fit("y ~ x", data, loss="poisson"), pd.DataFrame({"x": [2]})
    fit.risks("x")
    jl.fit("y ~ x", data.assign(y=np.arange(20)), loss="poisson").predict_proba(far)
    assert not recwarn
    for ask in (fit.predict_proba, fit.predict_interval, lambda _: fit.risks("x", [0, 2])):
        with pytest.warns(jl.DataWarning, match="outside 0 to 1, as far as 1.2"):
            ask(far)
    assert jl.fit("y ~ x", data).risks("x", [0, 2]).risks["risk"].max() < 1
