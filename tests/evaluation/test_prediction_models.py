"""Calibration and net benefit. R's figures are from rms's val.prob and lrm, glm and survey."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import expit

import jaxlogit as jl

TEST = jl.datasets.pima_test()


@pytest.fixture(scope="module")
def fit():
    return jl.fit("type ~ glu + bmi + ped + age", jl.datasets.pima_train())


@pytest.fixture(scope="module")
def result(fit):
    return jl.evaluate(TEST["type"], fit.predict_proba(TEST))


def test_figures_and_their_intervals_match_r(result):
    ratio = 0.974949017707 * np.exp(np.array([0, -1, 1]) * 1.959963984540 * 0.062911822965)
    expected = {
        "calibration_slope": [0.95013482437, 0.73427701067, 1.16599263806],
        "calibration_intercept": [-0.08553161323, -0.39001924549, 0.21895601903],
        "calibration_in_the_large": [-0.05986216316, -0.34731356698, 0.22758924067],
        "observed_over_expected": ratio,
    }
    for name, figures in expected.items():
        assert_allclose(result.table.loc[name], figures, 1e-6)
        assert getattr(result, name) == pytest.approx(figures[0])
    assert "0.7343 to 1.166" in str(result)


@pytest.mark.parametrize(
    ("knots", "observed", "lower"),
    [
        (3, [9.1620863e-4, 0.54430603, 0.96186687], [6.7545810e-5, 0.45374404, 0.76835572]),
        (None, [4.1604259e-3, 0.57446782, 0.90311330], [8.2239552e-5, 0.47064115, 0.48816495]),
        (5, [7.5097086e-4, 0.57669250, 0.85654014], [1.0243499e-6, 0.47375707, 0.36551959]),
    ],
)
def test_the_curve_and_its_band_match_rms(result, knots, observed, lower):
    curve = result.calibration_curve(knots).iloc[[0, 99, 199]]
    assert_allclose(curve[["observed", "lower"]].T, [observed, lower], 1e-6)


def test_weights_stand_for_repeated_rows(fit):
    y, p, n = TEST["type"].to_numpy(), fit.predict_proba(TEST), np.arange(332) % 4
    weighted, repeated = jl.evaluate(y, p, weights=n), jl.evaluate(y.repeat(n), p.repeat(n))
    assert_allclose(weighted.table, repeated.table)
    assert_allclose(weighted.calibration_curve(), repeated.calibration_curve())
    assert_allclose(weighted.decision_curve(), repeated.decision_curve())


def test_a_tree_has_a_curve_and_a_constant_has_none():
    p = np.repeat([0, 0.5, 1], 20)
    y = np.arange(60) % 20 < np.repeat([2, 10, 18], 20)
    ends = jl.evaluate(y, p).calibration_curve()["observed"].iloc[[0, -1]]
    assert_allclose(ends, [0.1, 0.9], 1e-6)
    with pytest.raises(jl.DataError, match="Use bins"):
        jl.evaluate(y, np.full(60, 0.4)).calibration_curve()


def test_net_benefit_by_hand():
    result = jl.evaluate([0, 0, 1, 0, 1], [0.1, 0.2, 0.2, 0.5, 0.9])
    expected = [[0.2, (2 - 2 / 4) / 5, (2 - 3 / 4) / 5, 0], [0.6, 1 / 5, (2 - 4.5) / 5, 0]]
    assert_allclose(result.decision_curve([0.2, 0.6]), expected)
    with pytest.raises(jl.DataError, match="below 1"):
        result.decision_curve([20])


def test_rows_without_a_prediction_are_counted_and_dropped(fit):
    gaps = TEST.assign(bmi=TEST["bmi"].mask(TEST.index < 5))
    with pytest.warns(jl.DataWarning, match="5 of 332"):
        result = jl.evaluate(gaps["type"], fit.predict_proba(gaps), weights=gaps["npreg"] + 1)
    rest = TEST[5:]
    expected = jl.evaluate(rest["type"], fit.predict_proba(rest), weights=rest["npreg"] + 1)
    assert_allclose(result.table, expected.table)
    assert (result.n_rows, result.n_dropped) == (327, 5) and "without 5" in str(result)


@pytest.mark.slow
def test_intervals_cover_for_true_probabilities():
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        p = expit(rng.normal(-1.5, 1.3, 150))
        _, lower, upper = jl.evaluate(rng.random(150) < p, p).table[-4:].to_numpy().T
        covered.append((lower < [1, 0, 0, 1]) & (upper > [1, 0, 0, 1]))
    assert_allclose(np.mean(covered, axis=0), 0.95, atol=0.04)


def test_the_calibration_line_has_double_precision():
    rng = np.random.default_rng(0)
    z = rng.normal(size=300)
    y = (rng.random(300) < expit(0.3 + 0.7 * z)) * 1
    found = jl.evaluate(y, expit(z))
    expected = sm.Logit(y, sm.add_constant(z)).fit(disp=False, tol=1e-14).params
    np.testing.assert_allclose(
        [found.calibration_intercept, found.calibration_slope], expected, 1e-9
    )
