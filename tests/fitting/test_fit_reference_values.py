"""Real data against R, and the stored hard cases against 100-digit arithmetic."""

import json

import numpy as np
import pandas as pd
import pytest
from support import BIRTHWT, HERE, R, assert_matches

import jaxlogit as jl

HARD = json.loads((HERE / "hard_cases" / "expected.json").read_text())


@pytest.mark.parametrize("name", ["birthwt", "esoph"])
def test_logistic_matches_r(name):
    expected = R[name]
    fit = jl.fit(expected["formula"], getattr(jl.datasets, name)(), trials=expected.get("trials"))
    assert_matches(fit.coef, expected["coef"])
    assert_matches(fit.se, expected["se"])
    for figure in ("loglik", "aic", "bic", "deviance", "null_deviance", "n_rows"):
        assert getattr(fit, figure) == pytest.approx(expected[figure], rel=1e-6)


@pytest.mark.parametrize("link", ["probit", "cloglog"])
def test_other_links_match_r(link):
    fit, expected = jl.fit(BIRTHWT, jl.datasets.birthwt(), loss=link), R["birthwt"]["links"][link]
    assert_matches(fit.coef, expected["coef"])
    assert_matches(fit.se, expected["se_expected_information"])


def test_softmax_matches_r():
    formula, expected = R["housing"]["formula"], R["housing"]["multinomial"]
    data = jl.datasets.housing()
    fit = jl.fit(formula, data, loss="softmax", reference="Low", freq_weights="Freq")
    for label in ("Medium", "High"):
        assert_matches(fit.coef[label], expected["coef"][label])
        assert_matches(fit.se[label], expected["se"][label])
    assert fit.loglik == pytest.approx(expected["loglik"], rel=1e-6)


@pytest.mark.parametrize("case", R["pima"]["glmnet"])
def test_penalties_match_glmnet(case):
    penalty = jl.ElasticNet(case["lambda"], case["l1_ratio"], case["standardize"])
    fit = jl.fit(R["pima"]["formula"], jl.datasets.pima_train(), penalty=penalty)
    assert_matches(fit.coef, case["coef"], atol=0)


@pytest.mark.parametrize("name", ["birthwt", "endometrial", "sex2"])
def test_firth_matches_logistf(name):
    fit = jl.fit(R[name]["formula"], getattr(jl.datasets, name)(), penalty=jl.Firth())
    assert_matches(fit.coef, R[name]["firth"]["coef"])
    assert_matches(fit.se, R[name]["firth"]["se_inverse_information"])


@pytest.mark.parametrize("name", ["endometrial", "sex2"])
def test_separation_in_real_data(name):
    with pytest.raises(jl.SeparationError, match=r"jl\.Firth\(\).*jl\.L2") as error:
        jl.fit(R[name]["formula"], getattr(jl.datasets, name)())
    assert error.value.terms == R[name]["infinite"]


@pytest.mark.parametrize("name", HARD)
def test_stored_hard_case(name):
    expected = HARD[name]
    data = pd.read_csv(HERE / "hard_cases" / f"{name}.csv")
    roles = {"trials": "trials", "offset": "offset", "freq_weights": "weights"}
    options = {role: column for role, column in roles.items() if column in data}
    options["loss"] = "softmax" if name.startswith("multinomial") else "logistic"

    if expected["outcome"] == "separated":
        with pytest.raises(jl.SeparationError) as error:
            jl.fit(data, "y", **options)
        assert error.value.terms == expected["must_diverge"]
        return
    if expected["outcome"] == "aliased":
        with pytest.warns(UserWarning, match=r"Redundant.*g3"):
            fit = jl.fit(data, "y", **options)
    else:
        fit = jl.fit(data, "y", **options)
    for part in ("coef", "se"):
        actual = getattr(fit, part)
        wanted = type(actual)(expected[part], dtype=float).reindex_like(actual)
        np.testing.assert_allclose(actual, wanted, rtol=1e-7)
