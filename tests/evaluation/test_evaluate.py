import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from scipy.special import expit, logit

from jaxlogit import datasets
from jaxlogit.errors import DataError
from jaxlogit.evaluation.evaluate import evaluate

Y, P = np.array([0, 0, 1, 1]), np.array([0.125, 0.5, 0.25, 0.75])
FIGURES = ("log_loss", "brier", "auc", "calibration_slope", "calibration_in_the_large")
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def test_pima_matches_r():
    pima = json.loads((Path(__file__).parents[1] / "reference/r_values.json").read_text())["pima"]
    rows, coef = datasets.pima_test().assign(Intercept=1), pd.Series(pima["coef"])
    result = evaluate(rows["type"], expit(rows[coef.index] @ coef), auc_method="delong")
    for name in FIGURES:
        assert_allclose(getattr(result, name), pima["on_pima_test"][name], rtol=1e-8)
    assert_allclose(result.auc_interval, pima["on_pima_test"]["auc_delong_95"], rtol=1e-8)
    assert (result.event, result.n_rows, result.notes) == ("Yes", 332, ())
    assert "0.8264 to 0.9054" in str(result) and "Event: 'Yes'" in repr(result)
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.auc = 1


def test_ties_and_weights_match_r_on_the_repeated_rows():
    y, p = np.r_[[0] * 5, [1] * 5, 1], np.r_[[0.1, 0.3, 0.5, 0.7, 0.9] * 2, 0]
    weights = [9, 7, 5, 2, 1, 1, 3, 4, 6, 8, 0]
    weighted = evaluate(y, p, weights=weights, level=0.9, auc_method="delong")
    repeated = evaluate(y.repeat(weights), p.repeat(weights), level=0.9, auc_method="delong")
    for result in (weighted, repeated):
        # pROC's ci.auc(conf.level = 0.9), glm(y ~ z) and glm(y ~ offset(z))
        assert_allclose(result.auc_interval, [0.7260993119409, 0.9254158395742], rtol=1e-9)
        assert_allclose(result.calibration_slope, 1.00979189489285, rtol=1e-8)
        assert_allclose(result.calibration_in_the_large, -0.02585064465995, rtol=1e-8)
    for name in (*FIGURES, "accuracy"):
        assert_allclose(getattr(weighted, name), getattr(repeated, name), rtol=1e-12)
    for method in ("calibration", "roc", "precision_recall", "confusion"):
        pd.testing.assert_frame_equal(getattr(weighted, method)(), getattr(repeated, method)())
    pd.testing.assert_frame_equal(
        weighted.calibration(3, "count"), repeated.calibration(3, "count")
    )


@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0), (1, -300), (1, 15), (60, -400)])
def test_calibration_of_extreme_or_nearly_constant_predictions(scale, shift):
    rng = np.random.default_rng(0)
    z = rng.normal(size=200)
    y = rng.uniform(size=200) < expit(z)
    p = expit(scale * z + shift)
    result = evaluate(y, p)
    assert_allclose(result.calibration_slope * scale, evaluate(y, expit(z)).calibration_slope, 1e-6)
    balanced = brentq(lambda a: (y - expit(a + logit(p))).sum(), -1000, 1000)
    assert_allclose(result.calibration_in_the_large, balanced, rtol=1e-6)


@pytest.mark.parametrize(
    ("p", "slope", "reason"),
    [
        ([0.1, 0.2, 0.7, 0.8], np.inf, "separates"),
        ([0.1, 0.5, 0.5, 0.8], np.inf, "separates"),
        ([0.9, 0.8, 0.3, 0.2], -np.inf, "separates"),
        ([0.2, 0.2, 0.2, 0.2], np.nan, "constant"),
        ([0.0, 0.6, 0.4, 1.0], np.nan, "exactly 0 or 1"),
    ],
)
def test_a_slope_that_does_not_exist_comes_with_its_reason(p, slope, reason):
    result = evaluate(Y, p)
    assert_allclose(result.calibration_slope, slope)
    assert reason in result.notes[-1] and reason in result._repr_html_()
    assert np.isfinite(result.log_loss)


def test_constant_predictions_are_still_calibrated_in_the_large():
    result = evaluate(Y, [0.2] * 4)
    assert_allclose(result.calibration_in_the_large, np.log(4))
    assert result.auc == 0.5 and result.auc_interval[0] < 0.2
    assert "no width" in str(evaluate(Y, [0.2] * 4, auc_method="delong"))


def test_the_default_auc_interval_is_on_the_logit_scale():
    y, p = np.arange(60) < 12, np.random.default_rng(0).random(60)
    plain = evaluate(y, p, auc_method="delong")
    se = np.diff(plain.auc_interval) / 2 / 1.959963984540054 / (plain.auc * (1 - plain.auc))
    limits = np.log(plain.auc / (1 - plain.auc)) + np.array([-1, 1]) * 2.200985160 * se  # t(11)
    assert_allclose(evaluate(y, p).auc_interval, expit(limits))
    assert evaluate([0, 0, 0, 1, 1], [0.1, 0.2, 0.3, 0.6, 0.7]).auc_interval[0] < 0.6


@pytest.mark.parametrize("y", [[0, 1], [1, 0]])
def test_calibration_in_the_large_across_a_wide_gap(y):
    # σ(a + z₁) + σ(a + z₂) = 1 when a lies midway between −z₁ and −z₂.
    assert_allclose(evaluate(y, [1e-200, 0.5]).calibration_in_the_large, 100 * np.log(10))


def test_a_certain_mistake_has_infinite_log_loss():
    result = evaluate(Y, [0, 1, 1, 1])
    assert (result.log_loss, result.brier, result.auc) == (np.inf, 0.25, 0.75)
    assert np.isnan(result.calibration_in_the_large) and "Log loss is infinite" in str(result)


def test_a_single_event_gives_no_interval():
    result = evaluate([0, 1, 0], [0.2, 0.3, 0.4])
    assert np.isnan(result.auc_interval).all() and "no interval" in str(result)


@pytest.mark.parametrize(
    ("y", "p", "event"),
    [
        (Y.tolist(), P.tolist(), None),
        (jnp.asarray(Y), jnp.asarray(P, jnp.float32), None),
        (pd.Series(Y == 1, index=[7, 3, 5, 1]), P[:, None], None),
        (2 * Y - 1, np.c_[1 - P, P], None),
        (["no", "No", "yes", "yes"], pd.Series(P), None),
        (np.where(Y, "case", "control"), P, "case"),
        (np.where(Y, "case", "control"), pd.DataFrame({"case": P, "control": 1 - P}), "case"),
    ],
)
def test_kinds_of_input(y, p, event):
    result = evaluate(y, p, event=event)
    assert (result.auc, result.brier) == (0.75, (1 + 16 + 36 + 4) / 64 / 4)


def test_labels_are_escaped_in_html():
    page = evaluate(np.where(Y, "<script>", "b"), P, event="<script>")._repr_html_()
    assert "<script>" not in page and "&lt;script&gt;" in page


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": [], "probability": []}, "no rows"),
        ({"y": "low"}, "one value for each row"),
        ({"y": [1, 1, 1, 1]}, "one class only"),
        ({"y": [0, 1, 2, 1]}, "two different values"),
        ({"y": [0, 1, None, 1]}, "missing"),
        ({"y": P, "probability": Y}, "outcomes come first"),
        ({"y": Y + 1}, "event="),
        ({"event": 5}, "not a value"),
        ({"probability": 0.5}, "one value for each row"),
        ({"probability": P[:3]}, "lengths differ"),
        ({"probability": logit(P)}, "between 0 and 1"),
        ({"probability": [np.nan] * 4}, "missing"),
        ({"probability": list("abcd")}, "must hold numbers"),
        ({"probability": np.c_[P, P]}, "do not sum to 1"),
        ({"probability": np.c_[P, P, P]}, "3 columns"),
        ({"probability": np.c_[1 - P, P], "event": 0}, "either could belong"),
        ({"y": pd.Series(Y), "probability": pd.Series(P)[::-1]}, "index"),
        ({"weights": [1, -1, 1, 1]}, "negative"),
        ({"weights": [1, 1, 0, 0]}, "zero weight"),
        ({"weights": [1, 1, 1, np.inf]}, "infinite"),
        ({"level": 95}, "level"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(DataError, match=message):
        evaluate(**{"y": Y, "probability": P} | change)


def test_many_rows_against_independent_fits():
    import statsmodels.api as sm
    from sklearn.metrics import roc_auc_score

    rng = np.random.default_rng(0)
    z = 1.5 * rng.standard_t(5, 50_000).clip(-15, 15) - 2
    y = (rng.random(len(z)) < expit(0.7 * z + 0.3)).astype(int)
    found = evaluate(y, expit(z))
    slope = sm.Logit(y, sm.add_constant(z)).fit(disp=False, tol=1e-12).params[1]
    shift = brentq(lambda a: expit(z + a).sum() - y.sum(), -5, 5, xtol=1e-14)
    assert_allclose([found.calibration_slope, found.calibration_in_the_large], [slope, shift], 1e-9)
    assert_allclose(found.auc, roc_auc_score(y, z), 1e-12)
