import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics

from jaxlogit.evaluation import scores

REFERENCES = {
    scores.log_loss: metrics.log_loss,
    scores.brier: metrics.brier_score_loss,
    scores.accuracy: lambda y, p, **weights: metrics.accuracy_score(y, p >= 0.5, **weights),
    scores.auc: metrics.roc_auc_score,
}
pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("score", REFERENCES)
@pytest.mark.parametrize(
    ("p_shape", "weights_shape"),
    [((), None), ((3,), None), ((), ()), ((3,), ()), ((), (3,)), ((3,), (3,)), ((2, 1), (3,))],
)
def test_each_member_of_a_batch_matches_scikit_learn(score, p_shape, weights_shape):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 40)
    p = rng.integers(1, 10, (*p_shape, 40)) / 10  # many ties, some at the threshold
    weights = None if weights_shape is None else rng.poisson(1, (*weights_shape, 40))
    all_p, all_weights = np.broadcast_arrays(p, np.ones(40) if weights is None else weights)
    found = score(y, p, weights)
    assert found.shape == all_p.shape[:-1]
    for index in np.ndindex(found.shape):
        expected = REFERENCES[score](y, all_p[index], sample_weight=all_weights[index])
        assert_allclose(found[index], expected, rtol=1e-13)


@pytest.mark.parametrize("score", REFERENCES)
def test_a_row_without_weight_cannot_spoil_a_score(score):
    expected = REFERENCES[score]([0, 1], np.array([0.2, 0.7]))
    assert_allclose(score([0, 1, 1, 0], [0.2, 0.7, 0, np.nan], [1, 1, 0, 0]), expected)


@pytest.mark.parametrize("score", REFERENCES)
def test_a_failed_or_empty_member_is_nan_alone(score):
    p = [[0.2, 0.7], [np.nan, 0.7], [0.2, 0.7]]
    assert_array_equal(np.isnan(score([0, 1], p, [[1, 1], [1, 1], [0, 0]])), [False, True, True])


def test_log_loss_is_not_clipped():
    assert scores.log_loss([1], [0.0]) == np.inf
    assert_allclose(scores.log_loss([1], [1e-300]), 300 * np.log(10))
    assert_allclose(scores.log_loss([0], [1e-300]), 1e-300)
