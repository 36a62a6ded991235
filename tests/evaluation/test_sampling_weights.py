"""Survey weights give the estimates of counts, and the intervals of the rows that were drawn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, logit
from scipy.stats import t

import jaxlogit as jl

RNG = np.random.default_rng(0)
Z = RNG.normal(size=200).round(1)
Y, P, W = (RNG.random(200) < expit(Z)) * 1, expit(Z), RNG.integers(500, 5000, 200)


def test_errors_are_those_of_linearisation():
    found = jl.evaluate(Y, P, sampling_weights=W).table
    assert_allclose(found["estimate"], jl.evaluate(Y, P, freq_weights=W).table["estimate"])
    shares = [W[y == Y] / W[y == Y].sum() for y in (1, 0)]
    critical = t.ppf(0.975, min(1 / np.sum(each**2) for each in shares) - 1)

    wins = (1 + np.sign(Z[Y == 1, None] - Z[Y == 0])) / 2
    auc, placements = shares[0] @ wins @ shares[1], (wins @ shares[1], shares[0] @ wins)
    parts = zip(shares, placements, strict=True)
    se = np.sqrt(sum(w**2 @ (v - auc) ** 2 / (1 - w @ w) for w, v in parts))
    margin = critical * se / (auc * (1 - auc))
    assert_allclose(found.loc["auc"], expit(logit(auc) + margin * np.array([0, -1, 1])))

    line = jl.fit(Z[:, None], Y, sampling_weights=W, cov="HC0")
    shift = jl.fit(np.ones((200, 1)), Y, intercept=False, offset=Z, sampling_weights=W, cov="HC0")
    rows = found.loc[["calibration_intercept", "calibration_slope", "calibration_in_the_large"]]
    assert_allclose(rows["upper"] - rows["estimate"], critical * np.r_[line.se, shift.se], 1e-5)


def test_the_unit_of_the_weights_changes_nothing():
    large, small = (jl.evaluate(Y, P, sampling_weights=w) for w in (W, W / W.sum()))
    assert_allclose(large.table, small.table)
    assert_allclose(large.calibration_curve(), small.calibration_curve())
    equal, plain = jl.evaluate(Y, P, sampling_weights=np.full(200, 1e4)), jl.evaluate(Y, P)
    assert_allclose(equal.auc_interval, plain.auc_interval)
    assert_allclose(large.calibration().drop(columns="n"), small.calibration().drop(columns="n"))
    assert_allclose(equal.calibration()["observed"], plain.calibration()["observed"])


def test_weights_of_no_stated_kind(recwarn):
    expected = jl.evaluate(Y, P, sampling_weights=W).auc_interval
    fractional = jl.evaluate(Y, P, weights=W / 7)
    assert_allclose(fractional.auc_interval, expected)
    assert "with sampling weights" in str(fractional)
    cells = jl.evaluate([0, 1, 0, 1], [0.2, 0.2, 0.6, 0.6], weights=[800, 200, 400, 600])
    assert "as counts" in str(cells) and not recwarn
    with pytest.warns(jl.DataWarning, match="freq_weights="):
        assert_allclose(jl.evaluate(Y, P, weights=W).auc_interval, expected)
    with pytest.raises(jl.DataError, match="not both"):
        jl.evaluate(Y, P, freq_weights=W, sampling_weights=W)
