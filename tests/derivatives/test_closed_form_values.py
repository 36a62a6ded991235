"""The closed forms against the loss itself, differentiated by mpmath with 400 digits."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxlogit.derivatives import closed_form
from jaxlogit.errors import DataError


def exact(coef, X, Y, weights, offset):
    """Gradient and Hessian of the weighted mean of −Σ Y·log softmax(X·coef + offset)."""
    shape, size = coef.shape, coef.size
    precise = np.vectorize(lambda value: mpmath.mpf(float(value)), otypes=[object])
    X, Y, weights, offset = map(precise, (X, Y, weights, offset))

    def loss(*flat):
        Z = X @ np.array(flat, object).reshape(shape) + offset
        rows = [
            sum(y) * mpmath.log(sum(map(mpmath.exp, z))) - y @ z for z, y in zip(Z, Y, strict=True)
        ]
        return weights @ np.array(rows, object) / sum(weights)

    def partial(orders):
        return float(mpmath.diff(loss, list(precise(coef).ravel()), orders.tolist()))

    unit = np.eye(size, dtype=int)
    with mpmath.workdps(400 if size <= 3 else 40):
        gradient = [partial(one) for one in unit]
        hessian = [[partial(one + other) for other in unit] for one in unit]
    return np.reshape(gradient, shape), np.reshape(hessian, shape * 2)


def exact_logistic(coef, X, y, weights, offset):
    """The logistic model is softmax with a first class whose score is zero."""
    gradient, hessian = exact(
        np.c_[0 * coef, coef], X, np.c_[1 - y, y], weights, np.c_[0 * offset, offset]
    )
    return gradient[:, 1], hessian[:, 1, :, 1]


@pytest.mark.parametrize("y", [0.0, 1.0, 0.25])
@pytest.mark.parametrize("z", [-700.0, -40.0, -1.0, 0.0, 1e-3, 30.0, 40.0, 700.0])
def test_logistic_keeps_its_digits_in_both_tails(z, y):
    coef, X, y = np.array([z]), np.ones((1, 1)), np.array([y])
    gradient, hessian = exact_logistic(coef, X, y, np.ones(1), np.zeros(1))
    assert_allclose(closed_form.gradient(coef, X, y), gradient, rtol=1e-14)
    assert_allclose(closed_form.hessian(coef, X, y), hessian, rtol=1e-14)


def test_logistic_with_weights_and_offsets():
    rng = np.random.default_rng(0)
    coef, X, y = rng.normal(size=3), rng.normal(size=(6, 3)), rng.integers(0, 2, 6)
    extras = {"weights": rng.uniform(0, 5, 6), "offset": rng.normal(size=6)}
    gradient, hessian = exact_logistic(coef, X, y, **extras)
    assert_allclose(closed_form.gradient(coef, X, y, **extras), gradient, rtol=1e-13)
    assert_allclose(closed_form.hessian(coef, X, y, **extras), hessian, rtol=1e-13)


@pytest.mark.parametrize("label", [0, 1])
@pytest.mark.parametrize("scores", [(0, 0, 0), (40, 0, 0), (-40, 0, 0), (900, 600, 650)])
def test_softmax_keeps_the_digits_of_every_class(scores, label):
    coef, X = np.array([scores], float), np.ones((1, 1))
    gradient, hessian = exact(coef, X, np.eye(3)[[label]], np.ones(1), np.zeros((1, 3)))
    assert_allclose(closed_form.softmax_gradient(coef, X, [label]), gradient, rtol=1e-14)
    assert_allclose(closed_form.softmax_hessian(coef, X, [label]), hessian, rtol=1e-14)


def test_softmax_with_weights_offsets_and_either_coding():
    rng = np.random.default_rng(1)
    coef, X, labels = rng.normal(size=(2, 3)), rng.normal(size=(5, 2)), rng.integers(0, 3, 5)
    extras = {"weights": rng.uniform(0, 5, 5), "offset": rng.normal(size=(5, 3))}
    gradient, hessian = exact(coef, X, np.eye(3)[labels], **extras)
    for y in (labels, np.eye(3)[labels]):
        assert_allclose(closed_form.gradient(coef, X, y, **extras), gradient, rtol=1e-13)
        assert_allclose(closed_form.hessian(coef, X, y, **extras), hessian, rtol=1e-13)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": [[0], [1]]}, r"y has shape \(2, 1\)"),
        ({"y": [-1, 1]}, "between 0 and 1"),
        ({"coef": [0, 0, 0]}, "No intercept is added"),
        ({"coef": [[0], [0]]}, "flat vector"),
        ({"coef": np.zeros((2, 3)), "y": [0, 3]}, "labels from 0 to 2"),
        ({"weights": [1, -1]}, "negative weight"),
        ({"offset": [1, 2, 3]}, "offset has shape"),
    ],
)
@pytest.mark.parametrize("formula", [closed_form.gradient, closed_form.hessian])
def test_input_that_would_give_a_wrong_answer_is_refused(formula, change, message):
    with pytest.raises(DataError, match=message):
        formula(**{"coef": [0, 0], "X": np.eye(2), "y": [0, 1]} | change)
