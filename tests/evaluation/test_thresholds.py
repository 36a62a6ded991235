import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics

from jaxlogit.errors import DataError
from jaxlogit.evaluation.evaluate import evaluate

RNG = np.random.default_rng(0)
P = RNG.integers(0, 21, 150) / 20
Y = (RNG.uniform(size=150) < 0.1 + 0.7 * P).astype(int)
W = RNG.integers(1, 4, 150)


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def result():
    return evaluate(Y, P, weights=W)


def at(threshold, metric):
    return metric(Y, threshold <= P, sample_weight=W)


def test_curves_match_scikit_learn(result):
    fpr, tpr, thresholds = metrics.roc_curve(Y, P, sample_weight=W, drop_intermediate=False)
    assert_allclose(result.roc(), np.c_[thresholds, fpr, tpr])
    precision, recall, thresholds = metrics.precision_recall_curve(Y, P, sample_weight=W)
    f1 = [at(threshold, metrics.f1_score) for threshold in thresholds]
    assert_allclose(
        result.precision_recall()[::-1], np.c_[thresholds, precision[:-1], recall[:-1], f1]
    )


@pytest.mark.parametrize("threshold", [0, 0.5, 0.52, 1, np.inf])
def test_a_probability_at_the_threshold_predicts_the_event(result, threshold):
    assert_array_equal(result.confusion(threshold), at(threshold, metrics.confusion_matrix))


def test_the_confusion_matrix_is_labelled_with_the_event_second():
    counts = evaluate(["a", "a", "b"], [0.9, 0.1, 0.2], event="a").confusion()
    assert counts.index.tolist() == counts.columns.tolist() == ["b", "a"]
    assert counts.to_numpy().tolist() == [[1, 0], [1, 1]]


@pytest.mark.parametrize(
    ("criterion", "merit"),
    [
        ({"f1": True}, lambda t: at(t, metrics.f1_score)),
        (
            {"false_positive_cost": 1, "false_negative_cost": 3},
            lambda t: -(at(t, metrics.confusion_matrix) * [[0, 1], [3, 0]]).sum(),
        ),
        (
            {"precision": 0.6},
            lambda t: at(t, metrics.recall_score) * (at(t, metrics.precision_score) >= 0.6),
        ),
        (
            {"recall": 0.8},
            lambda t: at(t, metrics.precision_score) * (at(t, metrics.recall_score) >= 0.8),
        ),
    ],
)
def test_no_other_threshold_is_better(result, criterion, merit):
    assert merit(result.best_threshold(**criterion)) == max(map(merit, np.unique(P))) != 0


def test_ties_and_extremes():
    result = evaluate([1, 0, 1, 0], [0.2, 0.4, 0.6, 0.8])
    assert result.best_threshold(false_positive_cost=9, false_negative_cost=1) == np.inf
    assert result.best_threshold(recall=0.5) == 0.2  # as precise as 0.6, and finds both events
    assert result.best_threshold(precision=0.5) == 0.2
    with pytest.raises(DataError, match=r"The highest is 0\.5"):
        result.best_threshold(precision=0.51)


@pytest.mark.parametrize(
    ("criterion", "message"),
    [
        ({}, "exactly one"),
        ({"f1": True, "recall": 0.9}, "exactly one"),
        ({"false_negative_cost": 5}, "must both be positive"),
        ({"false_positive_cost": -1, "false_negative_cost": 5}, "must both be positive"),
        ({"recall": 90}, "from 0 to 1"),
        ({"precision": np.nan}, "from 0 to 1"),
    ],
)
def test_bad_criteria_are_named(result, criterion, message):
    with pytest.raises(DataError, match=message):
        result.best_threshold(**criterion)


def test_a_threshold_must_be_a_probability(result):
    with pytest.raises(DataError, match="threshold must be"):
        result.confusion(50)
