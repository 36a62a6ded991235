import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score
from support import R, simulate, textbook_newton

import jaxlogit as jl
from jaxlogit.inference.resamples import plans

MEASURES = ("leverage", "cooks_distance", "deviance_residual", "pearson_residual")


def test_diagnostics_match_r(birth_fit):
    influence = birth_fit.influence()
    for name in MEASURES:
        np.testing.assert_allclose(
            getattr(influence, name)[:5], R["birthwt"]["first_rows"][name], 1e-6
        )


def test_diagnostics_of_grouped_rows_match_r():
    table = jl.fit(R["esoph"]["formula"], jl.datasets.esoph(), trials="n").influence().table
    # hatvalues, cooks.distance and residuals of the same glm, for its 40th row
    np.testing.assert_allclose(
        table.iloc[39][list(MEASURES)], [0.23928265, 0.0204066412, 0.7541587, 0.769562866], 1e-6
    )


def test_effects_and_leave_one_out_against_the_textbook():
    X, y = simulate(150, 3)
    fit = jl.fit(X, y)
    influence = fit.influence(leave_one_out=True)
    scores = np.c_[np.ones(150), X] * (y - fit.predict_proba())[:, None]
    np.testing.assert_allclose(influence.effects, scores @ fit.cov.to_numpy(), atol=1e-9)
    exact = [textbook_newton(X, y, np.arange(150) != i)[0] for i in range(150)]
    np.testing.assert_allclose(influence.leave_one_out, exact, atol=1e-6)


def test_effects_under_a_standardised_penalty_are_derivatives():
    (X, y), penalty = simulate(150, 3), jl.ElasticNet(0.02, standardize=True)
    nudge = 1e-3 * (np.arange(150) == 7)
    above, below = (jl.fit(X, y, penalty=penalty, freq_weights=1 + h).coef for h in (nudge, -nudge))
    influence = jl.fit(X, y, penalty=penalty).influence()
    np.testing.assert_allclose(influence.effects.iloc[7], (above - below) / 2e-3, atol=1e-7)
    with pytest.raises(jl.DataError, match="effects"):
        _ = influence.leverage


def test_influence_with_frequencies_is_that_of_one_copy():
    (X, y), counts = simulate(130, 3), np.resize([2, 1, 1], 130)
    weighted = jl.fit(X, y, freq_weights=counts).influence(leave_one_out=True)
    repeated = jl.fit(X.repeat(counts, axis=0), y.repeat(counts)).influence(leave_one_out=True)
    for name in ("table", "effects", "leave_one_out"):
        expected = getattr(repeated, name).iloc[np.cumsum(counts) - 1]
        np.testing.assert_allclose(getattr(weighted, name), expected, atol=1e-6)


def test_a_row_that_alone_prevents_separation():
    X, y = simulate(150, 3)
    X[:, 2], y[:4] = np.arange(150) < 4, [0, 1, 1, 1]
    refits = jl.fit(X, y).influence(leave_one_out=True).leave_one_out
    assert refits.iloc[0, 3] == np.inf
    assert np.isfinite(refits).sum(axis=None) == refits.size - 1


def test_a_redundant_column_changes_no_diagnostic():
    X, y = simulate(150, 3)
    X[:, 2] = X[:, 0] - X[:, 1]
    with pytest.warns(UserWarning, match="Redundant"):
        influence = jl.fit(X, y).influence()
    np.testing.assert_allclose(influence.table, jl.fit(X[:, :2], y).influence().table, 1e-6)
    assert influence.effects.isna().all().tolist() == [False, False, False, True]


def test_validation_of_birthwt_is_near_that_of_rms(birth_fit):
    table = birth_fit.validate()
    assert table.loc["auc", "apparent"] == pytest.approx(0.746, abs=5e-4)
    assert table.loc["auc", "corrected"] == pytest.approx(0.70, abs=0.01)
    assert table.loc["calibration_slope", "corrected"] == pytest.approx(0.76, abs=0.04)
    assert table["n_resamples"]["calibration_slope"] < table["n_resamples"]["auc"] == 500


def test_optimism_is_harrells(float64):
    X, y = simulate(189, 3)
    fit, gaps = jl.fit(X, y), []
    counts = np.asarray(plans.drawn(fit._fitted, 130, 0).weighting(range(130)), float)
    for w in counts[:, :189]:
        coef, _ = textbook_newton(X, y, w)
        z = coef[0] + X @ coef[1:]
        auc = roc_auc_score(y, z, sample_weight=w) - roc_auc_score(y, z)
        brier = np.mean((w - 1) * (expit(z) - y) ** 2)
        gaps.append([auc, brier, 1 - textbook_newton(z[:, None], y)[0][1]])
    np.testing.assert_allclose(fit.validate(130)["optimism"], np.mean(gaps, axis=0), atol=1e-6)
