"""Custom losses and penalties, solvers, compilation, and the options that are refused."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from fitting.hard_inputs import dummy_beside_timestamp
from jax.scipy.stats import norm
from scipy.optimize import minimize
from scipy.special import expit
from support import quick_first, simulate, textbook_newton

import jaxlogit as jl

X, Y = simulate(200, 3)
COEF, SE = textbook_newton(X, Y)
LBFGS = optax.lbfgs()


def plain_logistic(z, y):
    p = 1 / (1 + jnp.exp(-z))
    return -y * jnp.log(p) - (1 - y) * jnp.log(1 - p)


def kinked_logistic(z, y):
    """The usual stable spelling. Its autodiff derivatives are wrong at exactly z = 0."""
    return jnp.maximum(z, 0) - y * z + jnp.log1p(jnp.exp(-jnp.abs(z)))


def plain_probit(z, y):
    return -y * jnp.log(norm.cdf(z)) - (1 - y) * jnp.log(1 - norm.cdf(z))


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize(
    ("loss", "name"),
    [(plain_logistic, "logistic"), (kinked_logistic, "logistic"), (plain_probit, "probit")],
)
@pytest.mark.slow
def test_a_written_loss_reproduces_the_built_in(loss, name):
    balanced = (np.tile(np.eye(4), (4, 1)), np.r_[np.ones(4), np.zeros(4), [1, 1, 0, 0] * 2])
    balanced[1][[8, 10]] = 0, 1  # two coefficients are exactly zero
    outlier = np.vstack([X[0] + 100 * (2 * Y[0] - 1) * COEF[1:] / (COEF[1:] @ COEF[1:]), X[1:]])
    for data, intercept in (((X, Y), True), (balanced, False), ((outlier, Y), True)):
        own, built_in = (jl.fit(*data, loss=f, intercept=intercept) for f in (loss, name))
        np.testing.assert_allclose(own.coef, built_in.coef, rtol=1e-8, atol=1e-10)
        np.testing.assert_allclose(own.se, built_in.se, rtol=1e-7)
        assert own.aic == pytest.approx(built_in.aic, rel=1e-9)
    np.testing.assert_allclose(own.predict_proba(X), built_in.predict_proba(X), rtol=1e-7)
    with pytest.raises(jl.SeparationError):
        jl.fit(X, X[:, 0] > 0, loss=loss)


def test_a_loss_with_negative_curvature_gets_sandwich_errors():
    A = np.column_stack([np.ones(200), X])
    best = minimize(lambda b: np.sum((expit(A @ b) - Y) ** 2), COEF, tol=1e-12, jac="3-point").x
    fit = jl.fit(X, Y, loss=jl.losses.squared_error, init=[2, 2, -2, 2])
    np.testing.assert_allclose(fit.coef, best, atol=1e-7)
    p = expit(A @ best)
    slope = p * (1 - p)
    bread = np.linalg.inv(A.T * (slope**2 + (p - Y) * slope * (1 - 2 * p)) @ A)
    sandwich = bread @ (A.T * ((p - Y) * slope) ** 2 @ A) @ bread
    np.testing.assert_allclose(fit.se, np.sqrt(np.diag(sandwich)), rtol=1e-6)


def test_a_written_penalty_reproduces_the_built_in():
    def ridge(coef):
        return 0.05 * jnp.sum(coef[1:] ** 2)

    raw = X * [1, 1e4, 0.01] + [0, 1.7e9, 0]
    own, built_in = (jl.fit(raw, Y, penalty=penalty) for penalty in (ridge, jl.L2(0.1)))
    np.testing.assert_allclose(own.coef, built_in.coef, rtol=1e-7)
    with compilations() as seen:
        jl.fit(X, Y, penalty=ridge)
    assert not seen


def test_the_same_loss_does_not_compile_again():
    jl.fit(X, Y, loss=plain_logistic)
    with compilations() as seen:
        jl.fit(X[:150], Y[:150], loss=plain_logistic)
    assert not seen


def test_new_shapes_compile_nothing():
    X, y = simulate(3000, 12)
    jl.fit(X, y)
    with compilations() as seen:
        for n in np.linspace(60, 3000, 100).astype(int):
            assert np.isfinite(jl.fit(X[:n, : 1 + n % 7], y[:n]).se).all()
    assert not seen


def test_no_setting_of_jax_changes():
    before = dict(jax.config.values)
    assert jl.fit(X.astype(np.float32), Y).coef.dtype == np.float64
    with pytest.raises(jl.SeparationError):
        jl.fit(X, X[:, 0] > 0)
    assert dict(jax.config.values) == before
    assert jnp.zeros(1).dtype == np.float32


@pytest.mark.parametrize(
    "options",
    quick_first({"solver": LBFGS}, {"solver": optax.sgd(0.5), "batch_size": 32, "seed": 3}),
    ids=["lbfgs", "minibatches"],
)
def test_optax_reaches_the_estimate_and_finds_separation(options):
    scale = np.array([1e6, 1, 1e-6])
    fit = jl.fit(X * scale, Y, **options)
    np.testing.assert_allclose(fit.coef * [1, *scale], COEF, rtol=1e-6)
    np.testing.assert_allclose(fit.se * [1, *scale], SE, rtol=1e-6)
    *data, _, terms = dummy_beside_timestamp(np.random.default_rng(0))
    with pytest.raises(jl.SeparationError) as error:
        jl.fit(*data, **options)
    assert error.value.terms == terms
    with pytest.raises(jl.ConvergenceError, match="max_steps"):
        jl.fit(X, Y, max_steps=2, **options)


def test_init_max_steps_and_tol():
    with pytest.raises(jl.ConvergenceError, match="max_steps"):
        jl.fit(X, Y, max_steps=1)
    by_name = pd.Series(COEF, ["Intercept", "x0", "x1", "x2"])[::-1]
    for init in (COEF, by_name, dict(by_name)):
        np.testing.assert_allclose(jl.fit(X, Y, init=init, max_steps=1).coef, COEF, rtol=1e-9)
    np.testing.assert_allclose(jl.fit(X, Y, init=[1e4, -300, 50, 0]).coef, COEF, rtol=1e-9)
    np.testing.assert_allclose(jl.fit(X, Y, tol=1e-3).coef, COEF, atol=1e-3)
    with pytest.raises(jl.SeparationError):
        jl.fit(X, X[:, 0] > 0, tol=0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "logit"}, "logistic"),
        ({"loss": lambda z, y: -y * jnp.log(z)}, "NaN or infinite at z"),
        ({"loss": lambda z, y: jnp.stack([z, y])}, "must return a scalar"),
        ({"loss": lambda z, y: z if y > 0 else -z}, r"cannot trace.*jnp\.where"),
        ({"loss": lambda z, y: np.exp(z) - y * z}, r"cannot trace.*jax\.numpy"),
        ({"loss": lambda z, y: y}, "no slope"),
        ({"penalty": "l2"}, "penalty must be"),
        ({"penalty": jl.Firth}, "penalty must be"),
        ({"penalty": lambda coef: coef**2}, "must return a scalar"),
        ({"penalty": lambda coef: jnp.log(coef).sum()}, "NaN"),
        ({"penalty": jl.L2(-1)}, "not negative"),
        ({"penalty": jl.L2([1, 2])}, "3 slopes"),
        ({"penalty": jl.L2({"x9": 1})}, "x9"),
        ({"penalty": jl.L2([1, 1, 1, 1])}, "intercept is never penalised"),
        ({"penalty": jl.ElasticNet(1, 1.5)}, "l1_ratio"),
        ({"penalty": jl.L1(1), "solver": LBFGS}, "exact zeros"),
        ({"penalty": jl.L2(1), "cov": "HC0"}, "no valid Wald"),
        ({"penalty": jl.Firth(), "cov": "HC0"}, "Firth"),
        ({"penalty": jl.Firth(), "sampling_weights": 1 + Y}, "Firth"),
        ({"cov": "model", "sampling_weights": 1 + Y}, "sampling_weights"),
        ({"cov": "HC3", "cluster": np.arange(200) % 9}, "leverage"),
        ({"cov": "robust"}, "cov must be"),
        ({"solver": "lbfgs"}, "optax"),
        ({"batch_size": 10}, "optax"),
        ({"max_steps": 0}, "max_steps"),
        ({"tol": -1}, "tol"),
        ({"init": [0, 0]}, "init"),
        ({"init": "zeros"}, "init"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(jl.DataError, match=message):
        jl.fit(X, Y, **options)


def test_limits_are_refused_at_once():
    with pytest.raises(jl.DataError, match="identifier"):
        jl.fit("y ~ id", {"y": Y, "id": [f"p{i}" for i in range(200)]})
    with pytest.raises(jl.DataError, match=r"Hessian.*GB.*jl\.L2"):
        jl.fit(np.ones((2, 500_000)), np.array([0, 1]))
    with pytest.raises(jl.DataError, match="Rescale"):
        jl.fit(1e200 * X, Y)
