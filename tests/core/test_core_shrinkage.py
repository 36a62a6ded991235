"""The optimality conditions of L1 and the elastic net, with the gradient from the closed form."""

import jax
import numpy as np
import pytest

import jaxlogit as jl
from jaxlogit import closed_form, core

pytestmark = pytest.mark.usefixtures("float64")
N, P = 18, 26


def design(kind, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(N, P))
    if kind == "duplicated":
        X[:, 13:] = X[:, :13] * rng.choice([-1, 1], 13)
    elif kind == "correlated":
        X = X[:, :1] + 0.01 * X
    elif kind == "mostly empty":
        X[:, 8:] = 0
    elif kind == "scaled":
        X *= 10 ** rng.uniform(-2, 2, P)
    signal = X[:, 1] / X[:, 1].std() + rng.normal(size=N)
    X[:, 0] = 1
    return X, signal


@pytest.mark.parametrize("kind", ["wide", "duplicated", "correlated", "mostly empty", "scaled"])
@pytest.mark.parametrize(
    ("loss", "dtype"),
    [
        ("logistic", np.float64),
        pytest.param("softmax", np.float64, marks=pytest.mark.slow),
        pytest.param("logistic", np.float32, marks=pytest.mark.slow),
    ],
)
def test_optimality_conditions(kind, loss, dtype):
    cuts = [1 / 3, 2 / 3] if loss == "softmax" else [0.5]
    for seed, strength in enumerate([5.0, 0.1, 0.02, 0.002]):
        X, signal = design(kind, seed)
        X, y = X.astype(dtype), np.digitize(signal, np.quantile(signal, cuts))
        alpha = strength * (np.arange(P) > 0)
        for ratio in (1.0, 0.5):
            solution = core.solve(X, y, loss=loss, penalty=jl.ElasticNet(alpha, ratio))
            coef, status, _ = jax.device_get(solution)
            assert status == jl.Status.CONVERGED, (strength, ratio)
            by_term = alpha.reshape((P,) + (1,) * (coef.ndim - 1))
            slope = closed_form.gradient(coef, X, y) + by_term * (1 - ratio) * coef
            l1 = by_term * ratio
            excess = np.where(coef == 0, np.abs(slope) - l1, np.abs(slope + l1 * np.sign(coef)))
            allowed = (1e-10 if dtype == np.float64 else 1e-4) * np.abs(X).max(axis=0)
            assert (allowed >= excess.T).all(), (strength, ratio)
            assert ratio < 1 or (coef == 0).any()  # the elastic net may keep every column


def test_redundant_columns_that_the_penalty_leaves_free_do_not_converge():
    X, signal = design("wide", 0)
    X[:, 2] = X[:, 1]
    penalty = jl.ElasticNet(0.1 * (np.arange(P) > 2), 1.0)
    assert core.solve(X, signal > 0, penalty=penalty).status == jl.Status.SINGULAR


@pytest.mark.slow
def test_a_column_that_float32_cannot_tell_from_the_intercept_is_singular():
    rng = np.random.default_rng(0)
    signal = rng.normal(size=100)
    y = np.float32(signal + rng.logistic(size=100) > 0)
    X = np.float32(np.column_stack([np.ones(100), 1.7e9 + 1e3 * signal]))
    solution = core.solve(X, y, penalty=jl.L1(np.float32([0, 0.02])))
    assert solution.coef.dtype == np.float32
    assert solution.status == core.Status.SINGULAR
