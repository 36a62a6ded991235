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
    table = birth_fit.validate(2000)
    assert table.loc["auc", "apparent"] == pytest.approx(0.746, abs=5e-4)
    assert table.loc["auc", "corrected"] == pytest.approx(0.70, abs=0.01)
    # rms scores rows that each refit has seen, and its slope is the kinder for it.
    assert 0.76 - 0.1 < table.loc["calibration_slope", "corrected"] < 0.76
    assert table["n_resamples"]["calibration_slope"] < table["n_resamples"]["auc"] == 2000


def test_validation_is_the_632_plus_rule_on_unseen_rows(float64):
    X, y = simulate(189, 3)
    fit, unseen = jl.fit(X, y), []
    counts = np.asarray(plans.drawn(fit._fitted, 130, 0).weighting(range(130)), float)
    for w in counts[:, :189]:
        coef, _ = textbook_newton(X, y, w)
        z, left = coef[0] + X[w == 0] @ coef[1:], y[w == 0]
        slope = textbook_newton(z[:, None], left)[0][1]
        unseen.append([roc_auc_score(left, z), np.mean((expit(z) - left) ** 2), slope])
    p, out = fit.predict_proba(), np.mean(unseen, axis=0)[:2]
    apparent = np.array([roc_auc_score(y, p), np.mean((p - y) ** 2)])
    overfitting = (out - apparent) / ([0.5, np.mean((p[:, None] - y) ** 2)] - apparent)
    share = (1 - 1 / np.e) / (1 - overfitting / np.e)
    slope = np.median(unseen, axis=0)[2]
    expected = [*(share * out + (1 - share) * apparent), 2 * slope / (1 + slope)]
    np.testing.assert_allclose(fit.validate(130)["corrected"], expected, atol=1e-4)


@pytest.mark.parametrize("weights", [None, "freq_weights", "sampling_weights"])
def test_validation_finds_no_skill_in_noise(weights):
    rng = np.random.default_rng(1)
    options = {weights: np.ones(80)} if weights else {}
    fit = jl.fit(rng.normal(size=(80, 100)), np.arange(80) % 2, penalty=jl.L2(0.1), **options)
    apparent, corrected = fit.validate(20).loc["auc", ["apparent", "corrected"]]
    assert apparent > 0.99 and corrected == pytest.approx(0.5, abs=0.13)  # two errors of an AUC


def test_counts_are_validated_as_their_repeated_rows():
    X, y = simulate(60, 4)
    counts = 1 + np.arange(60) % 3
    weighted = jl.fit(X, y, freq_weights=counts).validate(300)
    repeated = jl.fit(X.repeat(counts, axis=0), y.repeat(counts)).validate(300)
    np.testing.assert_allclose(weighted["corrected"][:2], repeated["corrected"][:2], atol=0.005)
