import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from scipy.stats import binomtest
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

from jaxlogit.errors import DataError
from jaxlogit.evaluation.evaluate import evaluate


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def test_the_patients_of_the_lesson():
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(0, 1, 2000), rng.normal(0, 1, 2000)]
    y = rng.uniform(size=2000) < expit(-1 + X @ [0.8, -1.2])
    X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.5, random_state=0)
    probability = LogisticRegression().fit(X_train, y_train).predict_proba(X_test)
    table = evaluate(y_test, probability).calibration(5)
    assert table["n"].tolist() == [373, 268, 185, 122, 52]
    assert table["predicted"].round(3).tolist() == [0.103, 0.297, 0.501, 0.700, 0.864]
    assert table["observed"].round(3).tolist() == [0.094, 0.250, 0.546, 0.648, 0.942]
    assert table["bin_end"].tolist() == [0.2, 0.4, 0.6, 0.8, 1]


@pytest.mark.parametrize(("ours", "theirs"), [("width", "uniform"), ("count", "quantile")])
@pytest.mark.parametrize("decimals", [1, 12])
def test_bins_match_scikit_learn_and_intervals_match_scipy(ours, theirs, decimals):
    rng = np.random.default_rng(1)
    p = rng.beta(0.5, 1, 332).round(decimals)
    y = rng.uniform(size=332) < p
    table = evaluate(y, p, level=0.9).calibration(10, ours)
    observed, predicted = calibration_curve(y, p, n_bins=10, strategy=theirs)
    assert_allclose(table["observed"], observed)
    assert_allclose(table["predicted"], predicted)
    for row in table.itertuples():
        wilson = binomtest(round(row.n * row.observed), row.n).proportion_ci(0.9, "wilson")
        assert_allclose([row.lower, row.upper], wilson)


@pytest.mark.parametrize("strategy", ["width", "count"])
def test_ties_share_a_bin_and_empty_bins_are_left_out(strategy):
    table = evaluate([0, 1, 0, 1], [0.25] * 4).calibration(strategy=strategy)
    assert table[["n", "predicted", "observed"]].to_numpy().tolist() == [[4, 0.25, 0.5]]


def test_fractional_weights_are_shared_equally():
    result = evaluate([0, 1, 0, 1], [0.1, 0.2, 0.3, 0.4], weights=[0.25] * 4)
    assert result.calibration(2, "count")["n"].tolist() == [0.5, 0.5]


@pytest.mark.parametrize("options", [{"bins": 0}, {"bins": 2.5}, {"strategy": "uniform"}])
def test_bad_options_are_named(options):
    with pytest.raises(DataError, match=next(iter(options))):
        evaluate([0, 1], [0.2, 0.7]).calibration(**options)
