"""Reference values and small independent solvers that several test files share."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

HERE = Path(__file__).parent
R = json.loads((HERE / "reference" / "r_values.json").read_text())
BIRTHWT = R["birthwt"]["formula"]


def assert_matches(actual, expected, rtol=1e-6, atol=1e-12):
    """Compare a Series with a dict that has the same names."""
    assert set(actual.index) == set(expected)
    np.testing.assert_allclose(actual[list(expected)], list(expected.values()), rtol, atol)


def simulate(n, p, seed=0, strength=1.0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    z = -0.3 + X @ rng.normal(size=p) * strength / np.sqrt(p)
    return X, (rng.random(n) < expit(z)).astype(float)


def textbook_newton(X, y, weights=1.0, offset=0.0):
    """Coefficients and standard errors by hand-derived IRLS. An intercept is added."""
    X = np.column_stack([np.ones(len(X)), X])
    coef = np.zeros(X.shape[1])
    for _ in range(50):
        p = expit(X @ coef + offset)
        information = X.T @ (X * (weights * p * (1 - p))[:, None])
        step = np.linalg.solve(information, X.T @ (weights * (y - p)))
        coef += step
        se = np.sqrt(np.diag(np.linalg.inv(information)))
        if np.all(np.abs(step) < 1e-10 * se):
            return coef, se
    raise AssertionError("the reference solver did not converge")


def cauchit(z, y):
    """A custom loss. Stored fits name it, so it must stay here."""
    p = 0.5 + jnp.arctan(z) / jnp.pi
    return -y * jnp.log(p) - (1 - y) * jnp.log1p(-p)


def quartic(coef):
    """A custom penalty, which stored fits name too."""
    return 0.01 * jnp.sum(coef[1:] ** 2 + coef[1:] ** 4)


FAMILIES = json.loads((HERE / "reference" / "family_values.json").read_text())


def numeric_maximum(loglik, start):
    """The estimate and errors of a NumPy log-likelihood, by Newton's method on differences."""
    from statsmodels.tools.numdiff import approx_fprime, approx_hess

    coef = np.array(start, float)
    for _ in range(8):
        hessian = approx_hess(coef, loglik, epsilon=np.full(len(coef), 1e-3))
        coef -= np.linalg.solve(hessian, approx_fprime(coef, loglik, 1e-5, centered=True).ravel())
    return coef, np.sqrt(np.diag(np.linalg.inv(-hessian)))


def quick_first(first, *others):
    """Parameters, of which only the first runs unless slow tests are asked for."""
    return [first, *(pytest.param(each, marks=pytest.mark.slow) for each in others)]


def skip_before_pandas_3():
    """For stored files that hold objects of pandas 3, which pandas 2 itself cannot unpickle."""
    pytest.importorskip("pandas", minversion="3")
