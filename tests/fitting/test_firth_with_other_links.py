"""Firth's penalty where the link is not the logit, against its closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit
from scipy.stats import gumbel_l, logistic, norm

import jaxlogit as jl
from jaxlogit.core.objective import expand_at

RNG = np.random.default_rng(3)
X = RNG.normal(size=(40, 2))
Y = 1.0 * (RNG.random(40) < expit(2 * X[:, 0]))


def plainly_written(z, y):
    p = jax.nn.sigmoid(z)
    return -y * jnp.log(p) - (1 - y) * jnp.log(1 - p)


def penalised(coef, curve, X, y):
    design = np.column_stack([np.ones(len(X)), X])
    z = design @ coef
    weights = np.exp(2 * curve.logpdf(z) - curve.logcdf(z) - curve.logsf(z))
    loglik = np.where(y > 0, curve.logcdf(z), curve.logsf(z)).sum()
    return -loglik - np.linalg.slogdet(design.T * weights @ design)[1] / 2


@pytest.mark.parametrize(
    ("loss", "curve"),
    [
        ("probit", norm),
        ("cloglog", gumbel_l),
        pytest.param(plainly_written, logistic, marks=pytest.mark.slow),
    ],
    ids=["probit", "cloglog", "plain"],
)
def test_the_estimate_and_the_curvature(loss, curve, float64):
    # The last row's event is certain to rounding. It also makes a second optimum, nearer zero.
    rows, y = np.vstack([X, [30 if curve is not gumbel_l else 5, 0]]), np.append(Y, 1)
    fit = jl.fit(rows, y, loss=loss, penalty="firth")
    start = fit.coef.to_numpy() + 0.05
    expected = minimize(penalised, start, (curve, rows, y), jac="3-point", tol=1e-8)
    np.testing.assert_allclose(fit.coef, expected.x, atol=1e-6)

    solved = fit._fitted.optimum
    ahead, behind = (
        expand_at(solved.problem.objective, solved.theta + shift * np.eye(3), 1).gradient
        for shift in (1e-5, -1e-5)
    )
    np.testing.assert_allclose(solved.end.here.hessian, (ahead - behind) / 2e-5, atol=1e-8)


@pytest.mark.parametrize(("loss", "curve"), [("logistic", logistic), ("probit", norm)])
def test_an_extreme_row_leaves_the_best_optimum(loss, curve):
    """A strong slope is best where it lets that row go, and a weak one where it holds it."""
    rows, y = np.append(X[:, 0], 100)[:, None], np.append(Y, 1)
    outcomes = np.stack([y, np.where(np.arange(41) % 3 == 2, 1 - y, y)])
    many = jl.fit_many(rows, outcomes, loss=loss, penalty="firth").coef.to_numpy()
    for y, in_batch, is_held in zip(outcomes, many, (False, True), strict=True):
        held, let_go = (
            minimize(
                penalised, [0, low], (curve, rows, y), bounds=[(-2, 2), (low, high)], tol=1e-12
            )
            for low, high in ((0, 0.04), (0.1, 5))
        )
        assert (held.fun < let_go.fun) == is_held
        best = held.x if is_held else let_go.x
        np.testing.assert_allclose(in_batch, best, atol=1e-5)
        for init in (None, held.x, let_go.x):
            fit = jl.fit(rows, y, loss=loss, penalty="firth", init=init)
            np.testing.assert_allclose(fit.coef, best, atol=1e-5)
