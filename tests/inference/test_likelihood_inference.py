"""Likelihood figures, profile limits, robust errors and tests, against R."""

import functools

import numpy as np
import pandas as pd
import pytest
from likelihoods import lapsing
from scipy.special import chdtrc
from support import BIRTHWT, R, assert_matches

import jaxlogit as jl

FIGURES = ("loglik", "aic", "bic", "deviance", "null_deviance")


def fit_example(name, **options):
    data = getattr(jl.datasets, name)()
    return jl.fit(R[name]["formula"], data, trials=R[name].get("trials"), **options)


def assert_limits(table, expected):
    for side in ("lower", "upper"):
        assert_matches(table[side], expected[side])


@pytest.mark.parametrize("name", ["birthwt", "esoph"])
def test_figures_profile_limits_and_term_tests_match_r(name):
    fit, expected = fit_example(name), R[name]
    for figure in FIGURES:
        assert getattr(fit, figure) == pytest.approx(expected[figure], rel=1e-6)
    assert_limits(fit.conf_int("profile"), expected["profile_95"])
    tests = fit.lr_tests()
    for column in ("chi2", "df", "p"):
        wanted = {term: row[column] for term, row in expected["lr_tests"].items()}
        assert_matches(tests[column], wanted, atol=0)


@pytest.mark.parametrize("name", ["birthwt", "esoph"])
@pytest.mark.parametrize("kind", ["HC0", "HC1", "HC3"])
def test_robust_errors_match_r(name, kind):
    assert_matches(fit_example(name, cov=kind).se, R[name][f"se_{kind.lower()}"])


def test_hc2_divides_by_the_root_of_one_minus_leverage(births, birth_fit):
    X = design(births)
    p, bread = birth_fit.predict_proba(), birth_fit.cov.to_numpy()
    leverage = p * (1 - p) * np.sum(X @ bread * X, axis=1)
    scores = X * ((births["low"].to_numpy() - p) / np.sqrt(1 - leverage))[:, None]
    expected = bread @ scores.T @ scores @ bread
    np.testing.assert_allclose(jl.fit(BIRTHWT, births, cov="HC2").cov, expected, rtol=1e-7)


def design(births):
    race = [births["race"] == level for level in ("other", "white")]
    others = births[["smoke", "ptl", "ht", "ui"]]
    return np.column_stack([np.ones(len(births)), births[["age", "lwt"]], *race, others])


def test_cluster_errors_match_r():
    assert_matches(fit_example("bacteria", cluster="ID", cov="HC0").se, R["bacteria"]["se_cluster"])


@pytest.mark.parametrize("name", ["birthwt", "endometrial", "sex2"])
def test_firth_defaults_to_profile_limits_and_penalised_tests(name):
    fit, expected = fit_example(name, penalty=jl.Firth()), R[name]["firth"]
    assert_limits(fit.conf_int(), expected["profile_95"])
    assert_matches(fit.p_values, expected["penalized_lr_p"])


def test_softmax_likelihood_and_term_tests():
    housing, options = jl.datasets.housing(), {"loss": "softmax", "freq_weights": "Freq"}
    fit = jl.fit(R["housing"]["formula"], housing, reference="Low", **options)
    assert fit.loglik == pytest.approx(R["housing"]["multinomial"]["loglik"], rel=1e-6)
    # nnet::multinom with and without Type
    assert fit.lr_tests().loc["Type", ["chi2", "df"]].tolist() == pytest.approx([62.2269221, 6])
    shares = housing.groupby("Sat")["Freq"].sum()
    assert fit.null_deviance == pytest.approx(-2 * shares @ np.log(shares / shares.sum()))


def test_null_deviance_keeps_the_offset(births):
    # glm(low ~ age + lwt + smoke + offset(ptl), binomial, birthwt), and the same with 0 +
    fit = jl.fit("low ~ age + lwt + smoke", births, offset="ptl")
    assert fit.null_deviance == pytest.approx(228.272439839, rel=1e-8)
    fit = jl.fit("low ~ 0 + age + lwt + smoke + ht", births, offset="ptl")
    assert fit.null_deviance == pytest.approx(270.823819233, rel=1e-8)


@pytest.mark.parametrize(
    "options",
    [{}, {"cov": "HC0"}, {"cov": "HC1"}, {"cov": "HC3"}, {"cluster": "age", "cov": "HC1"}],
)
def test_frequency_weights_are_repeated_rows(births, options):
    counts = np.resize([2, 0, 1, 1, 3, 0], len(births))
    weighted = jl.fit(BIRTHWT, births, freq_weights=counts, **options)
    repeated = jl.fit(BIRTHWT, births.loc[births.index.repeat(counts)], **options)
    np.testing.assert_allclose(weighted.cov, repeated.cov, rtol=1e-6)
    for figure in FIGURES:
        assert getattr(weighted, figure) == pytest.approx(getattr(repeated, figure))
    np.testing.assert_allclose(weighted.risks("smoke").ratios, repeated.risks("smoke").ratios, 1e-6)
    if not options:
        np.testing.assert_allclose(weighted.conf_int("profile"), repeated.conf_int("profile"), 1e-6)
        np.testing.assert_allclose(weighted.lr_tests(), repeated.lr_tests(), 1e-6)


@pytest.mark.parametrize("unit", [1, 1e4])
def test_sampling_weights_get_the_sandwich_whatever_their_unit(births, unit):
    w, X = np.resize([0.5, 1.0, 4.0], len(births)), design(births)
    fit = jl.fit(BIRTHWT, births, sampling_weights=unit * w, cov="HC0")
    p = fit.predict_proba()
    bread = np.linalg.inv(X.T @ (X * (w * p * (1 - p))[:, None]))
    scores = X * (w * (births["low"].to_numpy() - p))[:, None]
    np.testing.assert_allclose(fit.cov, bread @ scores.T @ scores @ bread, rtol=1e-6)
    with pytest.raises(jl.DataError, match="sampling_weights"):
        _ = fit.aic


@pytest.mark.parametrize(
    "options",
    [{"cov": "HC1"}, {"cluster": "age"}, {"sampling_weights": "lwt"}, {"penalty": jl.L2(0.1)}],
)
def test_likelihood_methods_refuse_fits_that_they_would_misjudge(births, birth_fit, options):
    fit = jl.fit(BIRTHWT, births, **options)
    for ask in (lambda: fit.conf_int("profile"), fit.lr_tests, lambda: birth_fit.compare(fit)):
        with pytest.raises(jl.DataError, match="bootstrap"):
            ask()


def test_a_shrunk_fit_has_no_wald_figures(births):
    fit = jl.fit(BIRTHWT, births, penalty=jl.L2(0.1))
    for ask in (lambda: fit.se, lambda: fit.cov, lambda: fit.p_values, fit.odds_ratios):
        with pytest.raises(jl.DataError, match="bootstrap"):
            ask()


def test_compare_is_the_likelihood_ratio_test_in_either_order(births, birth_fit):
    smaller = jl.fit(BIRTHWT.replace(" + race", ""), births)
    assert_matches(birth_fit.compare(smaller), R["birthwt"]["lr_tests"]["race"])
    pd.testing.assert_series_equal(smaller.compare(birth_fit), birth_fit.compare(smaller))


def test_compare_refuses_other_rows_and_fits_that_are_not_nested(births, birth_fit):
    formula = "low ~ age + lwt + smoke"
    swapped = births.iloc[[1, 0, *range(2, len(births))]]  # the outcomes are still the same
    for other, reason in [
        (jl.fit(formula, births.iloc[1:]), "different rows"),
        (jl.fit(formula, swapped), "different rows"),
        (jl.fit(formula, births, event=0), "outcomes"),
        (jl.fit("low ~ age + lwt + ftv", births), "not nested"),
        (jl.fit(formula, births, offset="ftv"), "not nested"),
        (jl.fit(formula, births, loss="cloglog"), "different losses"),
        (birth_fit, "not nested"),
        (births, "another fit"),
    ]:
        with pytest.raises(jl.DataError, match=reason):
            birth_fit.compare(other)


def test_compare_accepts_the_same_rows_under_other_labels(births):
    gappy = births.assign(ht=births["ht"].mask(births.index == 3))
    with pytest.warns(UserWarning, match="missing"):
        large = jl.fit(BIRTHWT, gappy)
    small = jl.fit("low ~ age + lwt + smoke", gappy.dropna().reset_index(drop=True))
    assert large.compare(small)["p"] == pytest.approx(chdtrc(5, small.deviance - large.deviance))


def test_term_tests_respect_interactions(births):
    assert jl.fit("low ~ age * smoke", births).lr_tests().index.tolist() == ["age:smoke"]


def test_redundant_columns_are_blank_and_change_nothing_else(births):
    with pytest.warns(UserWarning, match="Redundant"):
        fit = jl.fit("low ~ age + lwt + I(2 * lwt)", births)
    plain = jl.fit("low ~ age + lwt", births)
    for method in ("wald", "profile"):
        np.testing.assert_allclose(fit.conf_int(method)[:3], plain.conf_int(method), 1e-6)
        assert fit.conf_int(method).iloc[3].isna().all()
    assert fit.aic == pytest.approx(plain.aic)
    tests = fit.lr_tests()
    assert tests["df"].tolist() == [1, 0, 0]  # as drop1: each of the two stands in for the other
    assert tests["chi2"].tolist() == pytest.approx([plain.lr_tests()["chi2"]["age"], 0, 0])


def nearly_separated(seed):
    rng = np.random.default_rng(seed)
    X = np.round(rng.normal(size=(20, 3)), 1)
    return X, X @ [2, 1, 0] + 0.5 * rng.normal(size=20) > 0


def test_a_firth_profile_takes_the_best_optimum():
    limits = jl.fit(*nearly_separated(17), penalty=jl.Firth()).conf_int()
    assert limits.loc["x0", "upper"] == pytest.approx(32.324, abs=0.01)  # logistf


def test_a_firth_contrast_agrees_with_the_summary():
    fit = jl.fit(*nearly_separated(1), penalty=jl.Firth())
    expected = [*fit.conf_int().loc["x0"], fit.p_values["x0"]]
    for what in ({"x0": 1}, lambda coef: coef["x0"]):
        assert fit.contrast(what)[["lower", "upper", "p"]].iloc[0].tolist() == pytest.approx(
            expected
        )


def test_a_profiled_contrast_is_the_coefficient_of_the_recentred_model():
    births = jl.datasets.birthwt()
    found = jl.fit("low ~ smoke * age", births).contrast(
        {"smoke": 1, "smoke:age": 30}, method="profile"
    )
    expected = jl.fit("low ~ smoke * I(age - 30)", births).conf_int("profile").loc["smoke"]
    assert found[["lower", "upper"]].iloc[0].tolist() == pytest.approx(expected.tolist())


def test_the_lasso_accepts_a_local_minimum_of_a_loss_that_is_not_convex():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 40))
    y = rng.random(100) < 0.1 + 0.8 / (1 + np.exp(-3 * X[:, 0]))
    coef = jl.fit(X, y, loss=functools.partial(lapsing, lapse=0.1), penalty=jl.L1(0.04)).coef
    inner = 1 / (1 + np.exp(-coef.iloc[0] - X @ coef.iloc[1:]))
    p = 0.1 + 0.8 * inner
    slopes = X.T @ ((p - y) / (p * (1 - p)) * 0.8 * inner * (1 - inner)) / 100
    kept = coef.iloc[1:].to_numpy() != 0
    assert slopes[kept] == pytest.approx(-0.04 * np.sign(coef.iloc[1:][kept].to_numpy()))
    assert np.abs(slopes[~kept]).max() < 0.04
