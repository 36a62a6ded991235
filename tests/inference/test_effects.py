"""Contrasts, risks, marginal effects and predictions, against computations done another way."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from formulaic import model_matrix
from scipy.special import expit, logit, ndtri
from support import R

import jaxlogit as jl

CURVED = "poly(age, 2) * smoke + bs(lwt, df=3, extrapolation='extend')"
SMALL = "low ~ age + lwt + smoke"


@pytest.fixture(scope="module")
def curved(births):
    """A fit, and its predictions for changed rows and any coefficients by formulaic alone."""
    fit, spec = jl.fit(f"low ~ {CURVED}", births), model_matrix(CURVED, births).model_spec
    assert np.allclose(
        expit(spec.get_model_matrix(births) @ fit.coef.to_numpy()), fit.predict_proba()
    )

    def predictor(**changes):
        X = spec.get_model_matrix(births.assign(**changes)).to_numpy()
        return lambda coef: expit(X @ coef)

    return fit, predictor


def delta_method(fit, function):
    coef, se = fit.coef.to_numpy(), fit.se.to_numpy()
    steps = np.diag(1e-4 * se)
    slopes = np.array([function(coef + d) - function(coef - d) for d in steps]) / (2e-4 * se)
    return [function(coef), np.sqrt(slopes @ fit.cov.to_numpy() @ slopes)]


def test_risks_match_r(birth_fit):
    found, expected = birth_fit.risks("smoke", fixed_covariates=True), R["birthwt"]["smoke"]
    assert found.risks["risk"].tolist() == pytest.approx(expected["risks"], rel=1e-6)
    ratio, difference = found.ratios.loc[1], found.differences.loc[1]
    assert ratio["risk_ratio"] == pytest.approx(expected["risk_ratio"], rel=1e-6)
    assert ratio["log_se"] == pytest.approx(expected["log_risk_ratio_se"], rel=1e-6)
    assert difference["risk_difference"] == pytest.approx(expected["risk_difference"], rel=1e-6)
    assert difference["se"] == pytest.approx(expected["risk_difference_se"], rel=1e-6)
    upper = expected["risk_ratio"] * np.exp(ndtri(0.975) * expected["log_risk_ratio_se"])
    assert ratio["upper"] == pytest.approx(upper, rel=1e-6)


def test_prediction_intervals_match_r_and_an_incomplete_row_spoils_no_other(births, birth_fit):
    expected = R["birthwt"]["first_rows"]
    new = births.head(6).assign(age=lambda rows: rows["age"].mask(rows.index == 5))
    table = birth_fit.predict_interval(new)
    assert table.iloc[5].isna().all()
    np.testing.assert_allclose(table["probability"][:5], expected["probability"], 1e-6)
    np.testing.assert_allclose(table["log_odds_se"][:5], expected["link_se"], 1e-6)
    lower = expit(logit(expected["probability"]) - ndtri(0.975) * np.array(expected["link_se"]))
    np.testing.assert_allclose(table["lower"][:5], lower, 1e-6)


@pytest.mark.parametrize("name, values", [("smoke", [0, 1]), ("age", [20, 30]), ("lwt", [99, 150])])
def test_risks_pass_through_interactions_polynomials_and_splines(curved, name, values):
    fit, predictor = curved
    before, after = (predictor(**{name: float(value)}) for value in values)
    expected = delta_method(fit, lambda coef: np.mean(after(coef) - before(coef)))
    found = fit.risks(name, values, fixed_covariates=True).differences.iloc[0]
    np.testing.assert_allclose(found[["risk_difference", "se"]], expected, 1e-6)


@pytest.mark.parametrize("name", ["age", "lwt"])
def test_marginal_effects_pass_through_them_too(births, curved, name):
    fit, predictor = curved
    above, below = (predictor(**{name: births[name] + h}) for h in (1e-3, -1e-3))
    expected = delta_method(fit, lambda coef: np.mean(above(coef) - below(coef)) / 2e-3)
    found = fit.marginal_effects(fixed_covariates=True)
    np.testing.assert_allclose(found.loc[name, ["effect", "se"]], expected, 1e-5)


def test_a_marginal_effect_survives_a_value_within_rounding_of_zero(births):
    data = births.assign(x=np.where(births["age"] == 23, 1e-17, births["age"] - 23))
    fit = jl.fit("low ~ I(x + 23) + lwt + smoke", data)
    p = fit.predict_proba()
    expected = np.mean(p * (1 - p)) * fit.coef.iloc[1]
    assert fit.marginal_effects("x")["effect"].item() == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("term", ["I(age > 25)", "I(age > 25.5)", "np.sqrt(age - 14)"])
def test_a_step_or_an_infinite_slope_has_no_marginal_effect(births, term):
    with pytest.raises(jl.DataError, match="step"):
        jl.fit(f"low ~ {term} + lwt + smoke", births).marginal_effects("age")


def test_arrays_and_frames_give_the_effects_of_the_formula(births):
    columns, by_formula = births[["age", "lwt", "smoke"]], jl.fit(SMALL, births)
    for X in (columns, columns.to_numpy()):
        fit = jl.fit(X, births["low"])
        found = fit.risks(fit.coef.index[3]).ratios
        np.testing.assert_allclose(found, by_formula.risks("smoke").ratios, 1e-7)
        np.testing.assert_allclose(fit.marginal_effects(), by_formula.marginal_effects(), 1e-6)


def test_risks_weigh_rows_by_their_trials():
    esoph = jl.datasets.esoph()
    fit = jl.fit(R["esoph"]["formula"], esoph, trials="n")
    expected = np.average(fit.predict_proba(esoph.assign(tobgp="30+")), weights=esoph["n"])
    assert fit.risks("tobgp").risks.loc["30+", "risk"] == pytest.approx(expected)


def test_softmax_effects_are_labelled_by_class():
    housing = jl.datasets.housing()
    options = {"loss": "softmax", "freq_weights": "Freq", "reference": "Low"}
    fit = jl.fit(R["housing"]["formula"], housing, **options)
    chances = fit.predict_proba(housing.assign(Cont="Low"))
    risks = fit.risks("Cont").risks["risk"]
    rows = fit.predict_interval(housing.assign(Cont="Low").head(2))["probability"]
    for label in fit.classes:
        expected = np.average(chances[label], weights=housing["Freq"])
        assert risks[label, "Low"] == pytest.approx(expected)
        assert rows[1, label] == pytest.approx(chances.loc[1, label])
    error = R["housing"]["multinomial"]["se"]["High"]["Cont[T.Low]"]
    assert fit.contrast({"High:Cont[T.Low]": 1})["se"].item() == pytest.approx(error, rel=1e-6)
    assert fit.predict(housing).tolist() == fit.predict_proba().idxmax(axis=1).tolist()


def test_a_contrast_is_the_coefficient_of_the_recentred_model(births):
    fit = jl.fit("low ~ smoke * age", births)
    expected = jl.fit("low ~ smoke * I(age - 30)", births).odds_ratios().loc["smoke"]
    for what in (
        {"smoke": 1, "smoke:age": 30},
        {"at 30": {"smoke": 1, "smoke:age": 30}},
        lambda b: b["smoke"] + 30 * b["smoke:age"],
        lambda b: b[1] + 30 * b[-1],
        lambda b: b @ jnp.array([0, 1, 0, 30]),
    ):
        found = fit.contrast(what, odds_ratio=True).iloc[0]
        np.testing.assert_allclose(found[expected.index], expected, 1e-7)


def test_a_nonlinear_contrast_gets_the_delta_method(birth_fit):
    found = birth_fit.contrast(lambda b: b["smoke"] / b["lwt"]).iloc[0]
    expected = delta_method(birth_fit, lambda b: b[5] / b[2])
    np.testing.assert_allclose(found[["estimate", "se"]], expected, 1e-6)


@pytest.mark.parametrize(
    "ask, reason",
    [
        (lambda fit: fit.contrast({"smok": 1}), "smoke"),
        (lambda fit: fit.contrast(lambda b: b["smok"]), "smoke"),
        (lambda fit: fit.contrast(lambda b: b[9]), "does not exist"),
        (lambda fit: fit.contrast(lambda b: np.exp(b["age"])), "jax.numpy"),
        (lambda fit: fit.contrast({"age": None}), "number"),
        (lambda fit: fit.contrast({"age": 1}, method="bca"), "bootstrap"),
        (lambda fit: fit.risks("age"), "values"),
        (lambda fit: fit.risks("race", "white"), "values"),
        (lambda fit: fit.risks("race", ["white", "green"]), "green"),
        (lambda fit: fit.risks("ftv"), "ftv"),
        (lambda fit: fit.marginal_effects("rase"), "race"),
        (lambda fit: fit.odds_ratios(per={"lwt": None}), "number"),
        (lambda fit: fit.conf_int(level=95), "level"),
        (lambda fit: fit.predict(threshold="high"), "threshold"),
        (lambda fit: fit.predict_proba(offset=1.0), "offset"),
    ],
)
def test_bad_requests_name_their_cause(birth_fit, ask, reason):
    with pytest.raises(jl.DataError, match=reason):
        ask(birth_fit)


def test_effects_that_need_a_redundant_column_are_refused(births):
    data = births.assign(twice=2 * births["lwt"])
    with pytest.warns(UserWarning, match="Redundant"):
        fit = jl.fit("low ~ age + lwt + twice", data)
    assert fit.contrast({"lwt": 1, "twice": 2})["se"].item() == pytest.approx(fit.se["lwt"])
    for ask in (
        lambda: fit.contrast({"twice": 1}),
        lambda: fit.contrast(lambda b: b["twice"] ** 2),
        lambda: fit.risks("twice", [200, 300]),
        lambda: fit.marginal_effects("lwt"),
    ):
        with pytest.raises(jl.DataError, match="redundant"):
            ask()
    with pytest.warns(UserWarning, match="break a relation"):
        fit.predict_proba(data.assign(twice=0))


def test_odds_ratios_in_other_units(birth_fit):
    plain, scaled = birth_fit.odds_ratios(), birth_fit.odds_ratios(per={"lwt": -10})
    assert "Intercept" not in plain.index
    expected = plain.loc["lwt", ["odds_ratio", "upper", "lower"]].to_numpy() ** -10
    np.testing.assert_allclose(scaled.loc["lwt"], expected)


def test_prediction_uses_the_labels_and_the_offset(births):
    data = births.assign(low=births["low"].map({0: "no", 1: "yes"}))
    fit = jl.fit(SMALL, data, offset="ptl")
    z = fit.coef.iloc[0] + births[["age", "lwt", "smoke"]] @ fit.coef.iloc[1:]
    np.testing.assert_allclose(fit.predict_proba(data), expit(z + births["ptl"]))
    np.testing.assert_allclose(fit.predict_proba(data, offset=np.int64(2)), expit(z + 2))
    np.testing.assert_allclose(fit.predict_interval()["probability"], fit.predict_proba())
    labels = np.where(expit(z + births["ptl"]) >= 0.3, "yes", "no")
    assert fit.predict(data, threshold=0.3).tolist() == labels.tolist()
    gappy = pd.DataFrame({"age": [20, None], "lwt": 100, "smoke": 1, "ptl": 3})
    assert fit.predict(gappy).tolist() == ["yes", None]


def test_an_exposure_that_is_also_the_offset_is_refused(births):
    with pytest.raises(jl.DataError, match="also the offset"):
        jl.fit(SMALL, births, offset="smoke").risks("smoke")


@pytest.mark.parametrize("per", [10, {"lwt": None}])
def test_units_must_be_numbers_by_term(births, per):
    with pytest.raises(jl.DataError, match="per"):
        jl.fit(SMALL, births).odds_ratios(per=per)
    with pytest.raises(jl.DataError, match="per"):
        jl.odds_ratio_table(SMALL, births, per=per)


@pytest.mark.parametrize("n_sites", [4, 60])
def test_a_column_set_in_every_row_has_the_risks_and_errors_of_its_predictions(n_sites):
    """With 60 sites the design is sparse. The offset and the other terms keep each row's own."""
    rng, n = np.random.default_rng(0), 6000
    data = pd.DataFrame({"x": rng.normal(size=n), "o": rng.random(n), "y": rng.integers(0, 2, n)})
    data["site"] = pd.Categorical(rng.integers(0, n_sites, n))
    data["arm"] = rng.integers(0, 2, n)
    fit = jl.fit("y ~ x + site * arm", data, offset="o")
    found = fit.marginal_effects("site", fixed_covariates=True).loc["site[T.2]"]

    def risk_and_slopes(site):
        sites = np.tile(np.arange(1, n_sites) == site, (n, 1))
        X = np.column_stack([np.ones(n), data.x, sites, data.arm, sites * data[["arm"]].to_numpy()])
        p = expit(X @ fit.coef.to_numpy() + data.o.to_numpy())
        return np.append(p.mean(), p * (1 - p) @ X / n)

    effect, *slopes = risk_and_slopes(2) - risk_and_slopes(0)
    assert found["effect"] == pytest.approx(effect)
    assert found["se"] == pytest.approx(np.sqrt(slopes @ fit.cov.to_numpy() @ slopes))
