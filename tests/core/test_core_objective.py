"""Autodiff of the objective, and the derivatives that the solvers use, against the closed forms."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxlogit as jl
from jaxlogit import closed_form, core

pytestmark = pytest.mark.usefixtures("float64")
X = np.random.default_rng(0).normal(size=(12, 3))
Y = (X[:, 0] > 0) * 1.0


@functools.partial(jax.jit, static_argnames="loss")
def both_routes(coef, X, y, loss, **rows):
    objective = functools.partial(core.objective, X=X, y=y, loss=loss, **rows)
    gradients = jax.grad(objective)(coef), core.gradient(coef, X, y, loss=loss, **rows)
    return gradients, (jax.hessian(objective)(coef), core.hessian(coef, X, y, loss=loss, **rows))


def assert_agree(coef, X, y, **rows):
    routes = both_routes(coef, X, y, "softmax" if coef.ndim == 2 else "logistic", **rows)
    for by_hand, results in zip((closed_form.gradient, closed_form.hessian), routes, strict=True):
        expected = by_hand(coef, X, y, **rows)
        for result in results:
            np.testing.assert_allclose(result, expected, 0, 1e-12 * np.abs(expected).max())


@pytest.mark.parametrize("classes", [(), (3,)])
@pytest.mark.parametrize("size", [0.0, 1.0, 40.0, -40.0, 300.0, -300.0])
def test_at_zero_and_in_the_tails(size, classes):
    signs = np.column_stack([2 * Y - 1, X[:, 1:]])  # every row is `size` from the boundary
    coef = np.zeros((3, *classes))
    coef[(0, 1)[: coef.ndim]] = size
    assert_agree(coef, signs, Y)


@pytest.mark.parametrize("classes", [(), (3,)])
@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(seed=st.integers(0, 2**32), size=st.floats(0, 30), spread=st.floats(0, 6))
def test_random_problems_with_weights_and_offsets(classes, seed, size, spread):
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 3, 12) if classes else rng.integers(0, 5, 12) / 4
    weights = 10 ** rng.uniform(-spread, spread, 12) * (np.arange(12) > 0)
    coef, offset = size * rng.normal(size=(3, *classes)), rng.normal(size=(12, *classes))
    assert_agree(coef, rng.normal(size=(12, 3)), y, weights=weights, offset=offset)


def test_the_objective_is_the_weighted_mean_loss_plus_the_penalty():
    coef, weights, alpha = np.array([0.5, -1, 0]), np.arange(12.0), np.array([0, 0.2, 0.3])
    options = {"weights": weights, "penalty": jl.ElasticNet(alpha, 0.25, standardize=True)}
    value, gradient, hessian = jax.jit(
        lambda b: [f(b, X, Y, **options) for f in (core.objective, core.gradient, core.hessian)]
    )(coef)
    sd = np.sqrt(np.diag(np.cov(X.T, aweights=weights, bias=True)))
    l1, l2 = 0.25 * alpha * sd, 0.75 * alpha * sd**2
    mean = np.average(np.logaddexp(0, X @ coef) - Y * (X @ coef), weights=weights)
    np.testing.assert_allclose(value, mean + l1 @ np.abs(coef) + l2 @ coef**2 / 2, 1e-13)
    slope = closed_form.gradient(coef, X, Y, weights=weights) + l1 * np.sign(coef) + l2 * coef
    np.testing.assert_allclose(gradient, slope, 1e-12)
    curvature = closed_form.hessian(coef, X, Y, weights=weights) + np.diag(l2)
    np.testing.assert_allclose(hessian, curvature, 1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": Y[:5]}, "as long"),
        ({"X": X[:0], "y": Y[:0]}, "rows × columns"),
        ({"y": Y[:, None]}, "Flatten"),
        ({"weights": Y[:, None]}, "weights has shape"),
        ({"offset": Y[:3]}, "offset has shape"),
        ({"init": np.zeros(2)}, "must have shape"),
        ({"init": np.zeros((3, 2))}, "softmax"),
        ({"loss": "logit"}, "Unknown loss"),
        ({"loss": lambda z, y: z * np.ones(2)}, "must return a scalar"),
        ({"penalty": 0.1}, "penalty must be"),
        ({"penalty": jl.L2(np.ones(2))}, "alpha has shape"),
        ({"solver": "adam"}, "optax optimizer"),
        ({"batch_size": 4}, "needs an optax solver"),
    ],
)
def test_mistakes_that_shapes_and_types_reveal_are_raised(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        core.solve(**{"X": X, "y": Y} | options)
