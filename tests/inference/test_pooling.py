"""Imputed data. R's figures are from pool, D1 and pool.scalar of mice."""

import pickle

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import jaxlogit as jl

FORMULA = "low ~ race + lwt + smoke"


@pytest.fixture(scope="module")
def copies(births):
    def imputed(k):  # every fourth row borrows from others
        gap, rows = births.index % 4 == 0, np.arange(189)
        lwt, race = (
            np.where(gap, (rows + 7 * k) % 189, rows),
            np.where(gap, (rows + 31 * k) % 189, rows),
        )
        return births.assign(lwt=births.lwt.to_numpy()[lwt], race=births.race.to_numpy()[race])

    return [imputed(k) for k in range(1, 6)]


@pytest.fixture(scope="module")
def pooled(copies):
    return jl.pool(jl.fit(FORMULA, data) for data in copies)


def test_coefficients_match_mice(pooled):
    expected = [
        [0.7872856238, -0.2052743113, -1.088789825, -0.01110578147, 1.022674774],
        [1.116066083, 0.6576884669, 0.6778390299, 0.006666586386, 0.3687392028],
        [46.76548716, 26.0682431, 24.73837708, 68.7137121, 172.806443],
        [0.2687201789, 0.391157598, 0.4034448221, 0.2004133527, 0.03588422011],
    ]
    np.testing.assert_allclose(
        [pooled.coef, pooled.se, pooled.df, pooled.missing_information], expected, 1e-6
    )
    assert pooled.contrast({"smoke": 1})["p"].item() == approx(pooled.p_values["smoke"])
    assert pooled.odds_ratios(of="smoke")["upper"].item() == approx(
        pooled.odds_ratios()["upper"]["smoke"]
    )


def test_joint_tests_match_mice(pooled):
    tests = pooled.wald_tests()
    assert tests.loc["race"].tolist() == approx([2 * 2.4289295593, 2, 0.10473834791, 30.974034146])
    assert tests["p"]["lwt"] == approx(pooled.p_values["lwt"])


def test_risks_are_pooled_over_each_copys_own_rows(pooled):
    found = pooled.risks("smoke", fixed_covariates=True).differences.iloc[0]
    expected = [0.2077039744, 0.07229552158, 174.9044562]
    assert found[["risk_difference", "se", "df"]].tolist() == approx(expected, rel=1e-5)
    each = [fit.risks("smoke", by="race").differences["risk_difference"] for fit in pooled.fits]
    found = pooled.risks("smoke", by="race").differences["risk_difference"]
    assert found.tolist() == approx(np.mean(each, axis=0))


def test_few_clusters_keep_their_few_df():
    fit = jl.fit("y ~ trt + week", jl.datasets.bacteria(), cluster="ID")
    pooled = jl.pool([fit] * 5)
    assert pooled.se.tolist() == approx(fit.se.tolist())
    assert pooled.df.tolist() == approx((fit.df * (fit.df + 1) / (fit.df + 3)).tolist())
    assert pooled.wald_tests()["p"]["trt"] == approx(fit.wald_tests()["p"]["trt"], rel=0.02)


def test_it_is_stored_and_has_no_likelihood(pooled, tmp_path):
    pooled.save(tmp_path / "model.json")
    for loaded in (jl.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(pooled))):
        assert str(loaded) == str(pooled)
    assert "5 imputations" in str(pooled) and "AIC" not in str(pooled)
    for ask in (lambda: pooled.aic, pooled.lr_tests, pooled.bootstrap, pooled.influence):
        with pytest.raises(jl.DataError, match="pooled fit"):
            ask()


@pytest.mark.parametrize(
    "formulas, options, message",
    [
        (["low ~ lwt"], {}, "two or more"),
        (["low ~ lwt", "low ~ age"], {}, "coefficients differ"),
        (["low ~ lwt", "ui ~ lwt"], {}, "outcomes"),
        (["low ~ scale(lwt)"] * 2, {}, "learned from imputed"),
        (["low ~ lwt"] * 2, {"penalty": jl.L2(1)}, "no valid Wald"),
    ],
)
def test_unlike_fits_are_refused(copies, formulas, options, message):
    with pytest.raises(jl.DataError, match=message):
        jl.pool([jl.fit(f, data, **options) for f, data in zip(formulas, copies, strict=False)])


def test_copies_of_other_lengths_are_refused(copies):
    with pytest.raises(jl.DataError, match="189 and 188 complete rows"):
        jl.pool(jl.fit(FORMULA, data) for data in (copies[0], copies[1][1:]))


def test_loaded_fits_and_other_functions_are_checked_too(tmp_path):
    births, loaded = jl.datasets.birthwt(), []
    for shift in (0, 0, 1):
        jl.fit("low ~ scale(lwt)", births.assign(lwt=births.lwt + shift)).save(tmp_path / "m.json")
        loaded.append(jl.load(tmp_path / "m.json"))
    assert jl.pool(loaded[:2]).coef.tolist() == approx(loaded[0].coef.tolist())
    with pytest.raises(jl.DataError, match="centres"):
        jl.pool(loaded[1:])
    losses = [lambda z, y, k=k: jl.losses.logistic(k * z, y) for k in (1, 2)]
    with pytest.raises(jl.DataError, match="losses"):
        jl.pool(jl.fit("low ~ age", births, loss=loss) for loss in losses)


def test_a_variance_of_zero_in_one_copy_leaves_no_pooled_interval():
    g = np.arange(200) // 20
    copies = [pd.DataFrame({"g": g, "y": np.arange(200) % 20 < k}) for k in (10, 2 + g * 1.7)]
    limits = jl.pool(jl.fit("y ~ 1 + (1 | g)", copy) for copy in copies).conf_int()
    assert limits.isna().all(axis=1).tolist() == [False, True]
