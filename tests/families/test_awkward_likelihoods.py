"""Losses that take trials under a penalty, that start on a saddle, or that level off."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import likelihoods
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import jaxlogit as jl
from jaxlogit.fitting.problem import set_up
from jaxlogit.fitting.solve import solve

ESOPH = jl.datasets.esoph()


def penalised(loss, penalty, data=ESOPH, **options):
    return jl.fit("ncases ~ alcgp", data, trials="n", loss=loss, penalty=penalty, **options)


@pytest.mark.parametrize(
    "penalty",
    [
        jl.L2(0.01),
        jl.ElasticNet(0.01, standardize=True),
        pytest.param(lambda coef: 0.01 * jnp.sum(coef[1:] ** 4), marks=pytest.mark.slow),
    ],
    ids=["ridge", "standardised", "function"],
)
def test_a_penalty_is_weighed_against_one_trial(penalty, float64):
    weights = np.random.default_rng(0).integers(1, 4, (2, len(ESOPH))) * 1.0
    fit = penalised(likelihoods.binomial, penalty)
    np.testing.assert_allclose(fit.coef, penalised("logistic", penalty).coef, atol=1e-6)
    # Resamples and folds have their own mean number of trials.
    solved = fit._fitted.optimum
    problem, starts = solved.problem, np.tile(solved.theta, (2, 1))
    refits = problem.minimize(starts, 30, objective=problem.under(weights)).coef
    expected = penalised("logistic", penalty, freq_weights=weights[1]).coef
    np.testing.assert_allclose(problem.basis.to_user(refits)[1], expected, atol=1e-6)


def test_a_model_that_was_stored_earlier_weighs_it_against_a_row():
    fitted = pickle.loads(pickle.dumps(penalised(likelihoods.binomial, jl.L2(0.1))))._fitted
    fields = vars(fitted.model)
    names = {field.name for field in dataclasses.fields(fitted.model)} - {"penalises_by_trial"}
    earlier = type(fitted.model)(**{name: fields[name] for name in names})
    with jax.enable_x64(True):
        found = solve(set_up(earlier, fitted.data.blocks)).coef
    expected = penalised("logistic", jl.L2(0.1 / ESOPH.n.mean())).coef
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.slow
def test_the_core_weighs_it_so_too(float64):
    X, k, n = np.array([[1.0, -1], [1, 0], [1, 2]]), np.array([1.0, 4, 9]), np.array([5.0, 9, 12])
    own = jl.core.solve(X, k, loss=likelihoods.binomial, trials=n, penalty=jl.L2(0.1))
    expected = jl.core.solve(X, k / n, weights=n, penalty=jl.L2(0.1))
    np.testing.assert_allclose(own.coef, expected.coef, rtol=1e-7)


@pytest.mark.slow
def test_every_traced_product_asks_for_full_precision():
    X, y = np.ones((20, 2), "f4"), np.ones(20, "f4")
    program = jax.jit(lambda X, y: jl.core.solve(X, y, penalty=jl.Firth())).lower(X, y).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_a_start_on_a_saddle_is_left():
    """The slope of x is root², which has no gradient at its start of zero."""

    def squared_slope(z, y, root):
        return jl.losses.logistic(z + root**2, y)

    y = np.arange(80) % 8 < np.repeat([2, 6], 40)
    data = pd.DataFrame({"x": np.repeat([0, 1], 40), "y": y})
    fit = jl.fit("y ~ 1", data, loss=squared_slope, parameters={"root": "0 + x"})
    np.testing.assert_allclose(fit.coef, [-np.log(3), np.log(9) ** 0.5], rtol=1e-7)


@pytest.mark.slow
def test_a_profile_comes_back_from_a_plateau():
    """Wald's lower limit is a negative slope, where the best fit ignores x altogether."""

    def flipped(z, y, flip):
        p = flip + (1 - 2 * flip) * jax.nn.sigmoid(z)
        return -jnp.log(jnp.where(y > 0, p, 1 - p))

    rng = np.random.default_rng(24)
    x = rng.normal(0, 1.5, 150)
    data = pd.DataFrame({"x": x, "y": rng.random(150) < 0.1 + 0.8 * expit(2 * x)})
    options = {"loss": flipped, "parameters": {"flip": jl.Parameter(0.05, (0, 0.4))}}
    for rows in (data, data[::-1]):
        fit = jl.fit("y ~ x", rows, **options)
        lower, upper = fit.conf_int("profile", terms=["x"]).iloc[0]
        held = jl.fit("y ~ x", rows, fixed={"x": lower}, **options)
        assert 2 * (fit.loglik - held.loglik) == pytest.approx(3.841459) and upper == np.inf
