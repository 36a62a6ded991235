"""Objectives that are not convex, or not smooth: a saddle is left, and a kink is named."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy.special import expit

import jaxlogit as jl

# A quarter are events where x is 0, and three quarters where it is 1.
TABLE = pd.DataFrame({"x": np.repeat([0.0, 1.0], 40), "u": np.tile(np.repeat([-1, 1], 8), 5)})
TABLE["y"] = np.arange(80) % 8 < np.repeat([2, 6], 40)
X, Y = TABLE[["x"]].to_numpy(), TABLE["y"].to_numpy()
BIRTHS, FORMULA = jl.datasets.birthwt(), "low ~ age + lwt + smoke + ftv"


def squared_slope(z, y, root):
    return jl.losses.logistic(z + root**2, y)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compiles")
def test_the_core_leaves_a_saddle_under_jit_vmap_and_grad():
    """In float32. The estimate has root² + shift = ln 9, and root starts at zero."""

    def root(shift):
        model = {"loss": squared_slope, "parameters": {"root": X}, "offset": shift * X[:, 0]}
        return jl.core.solve(np.ones((80, 1)), Y, **model).coef[1]

    shifts = np.array([0.0, 1.0])
    found, slopes = jax.jit(jax.vmap(jax.value_and_grad(root)))(shifts)
    exact = np.sqrt(np.log(9) - shifts)
    np.testing.assert_allclose([found, slopes], [exact, -0.5 / exact], rtol=1e-5)


def test_a_lasso_leaves_a_saddle():
    model = {"loss": squared_slope, "parameters": {"root": "0 + x"}, "penalty": jl.L1({"u": 0.1})}
    fit = jl.fit("y ~ u", TABLE, **model)
    np.testing.assert_allclose(fit.coef, [-np.log(3), 0, np.log(9) ** 0.5], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compiles")
def test_optax_leaves_a_maximum():
    def even(z, y):
        return jl.losses.logistic(z**2 - 1, y)

    fit = jl.fit("y ~ 0 + x", TABLE, loss=even, solver=optax.sgd(0.5))
    assert fit.coef["x"] == pytest.approx(np.sqrt(1 + np.log(3)), rel=1e-5)


def rounded(u):
    return jnp.sqrt(u**2 + 1e-8)


def mcp(strength, size=jnp.abs):
    def penalty(b):
        a = jnp.minimum(size(b[1:]), 3 * strength)
        return jnp.sum(strength * a - a**2 / 6)

    return penalty


def group_norm(b):
    return 0.2 * jnp.linalg.norm(b[3:])


def cap_on_smoking(b):
    return jnp.maximum(b[3] - 0.2, 0)


def scores(coef):
    """Minus the gradient of the mean loss, which a penalty's slope must balance."""
    columns = np.c_[np.ones(189), BIRTHS[["age", "lwt", "smoke", "ftv"]]]
    return columns.T @ (BIRTHS["low"] - expit(columns @ coef)) / 189


@pytest.mark.parametrize("penalty", [group_norm, cap_on_smoking], ids=["at the start", "later"])
def test_a_kink_is_named(penalty):
    with pytest.raises(jl.ConvergenceError, match="penalty has a kink") as caught:
        jl.fit(FORMULA, BIRTHS, penalty=penalty)
    assert "max_steps" not in str(caught.value) and "nearer zero" not in str(caught.value)


def test_too_few_steps_are_not_blamed_on_a_kink():
    with pytest.raises(jl.ConvergenceError, match="Raise max_steps"):
        jl.fit(FORMULA, BIRTHS, penalty=group_norm, init=[0, 0, 0, 0.1, 0.1], max_steps=1)


@pytest.mark.slow
def test_the_advice_on_a_kink_reaches_the_minimum_with_the_kink():
    def fitted(penalty, **options):
        return jl.fit(FORMULA, BIRTHS, penalty=penalty, **options).coef.to_numpy()

    grouped = fitted(lambda b: 0.2 * jnp.sqrt(jnp.sum(b[3:] ** 2) + 1e-8))
    np.testing.assert_allclose(grouped, fitted(None, fixed={"smoke": 0, "ftv": 0}), atol=1e-3)

    capped = fitted(lambda b: jax.nn.logsumexp(1e4 * jnp.array([b[3] - 0.2, 0])) / 1e4)
    np.testing.assert_allclose(capped, fitted(None, fixed={"smoke": 0.2}), atol=1e-3)

    coef = fitted(mcp(0.05, rounded))
    slopes, pull = coef[1:], scores(coef)[1:]
    kept = np.abs(slopes) > 1e-3
    assert kept.any() and not kept.all() and (np.abs(pull[~kept]) < 0.05).all()
    balance = np.sign(slopes) * np.maximum(0.05 - np.abs(slopes) / 3, 0)
    np.testing.assert_allclose(pull[kept], balance[kept], atol=1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compiles")
def test_the_core_names_a_kink_only_where_it_stops_the_solver():
    columns = BIRTHS[["age", "lwt", "smoke", "ftv"]]
    columns = np.c_[np.ones(189), (columns - columns.mean()) / columns.std()]

    def status(strength):
        return jl.core.solve(columns, BIRTHS["low"].to_numpy(), penalty=mcp(strength)).status

    found = jax.vmap(status)(np.array([1e-5, 0.03, 0.05, 0.1]))
    assert found.tolist() == [jl.Status.CONVERGED, *[jl.Status.KINK] * 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init": {"w": np.ones(1), "b": 0.0}}, "init must be one array.*pytree.*jnp.hstack"),
        ({"penalty": jl.L2({"x": 1.0})}, "alpha must be one array.*pytree"),
        ({"loss": squared_slope, "parameters": {"root": {"w": X}}}, "pytree.*a keyword for each"),
        ({"loss": squared_slope, "parameters": (X,)}, "no other pytree"),
    ],
)
def test_the_core_refuses_a_pytree_in_place_of_an_array(options, message):
    with pytest.raises(TypeError, match=message):
        jl.core.solve(X, Y, **options)
