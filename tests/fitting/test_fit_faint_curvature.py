"""Fits in which some direction has almost no curvature, or the solver stops early."""

import mpmath
import numpy as np
import pytest
import scipy.sparse
from fitting.hard_inputs import hidden_by_an_offset
from scipy.special import expit, softmax
from support import simulate, textbook_newton
from threadpoolctl import threadpool_info

import jaxlogit as jl


@pytest.mark.parametrize("alpha", [1e-2, 1e-22])
def test_l2_softmax_is_optimal_beside_a_timestamp(alpha):
    X, _ = simulate(150, 3)
    y = np.random.default_rng(1).integers(0, 3, len(X))
    raw = X * [1, 1, 1e5] + [0, 0, 1.7e9]
    fit = jl.fit(raw, y, loss="softmax", penalty=jl.L2(alpha))
    coef = np.column_stack([np.zeros(4), fit.coef])
    slopes = coef[1:] - coef[1:].mean(axis=1, keepdims=True)
    residuals = softmax(raw @ coef[1:] + coef[0], axis=1) - np.eye(3)[y]
    np.testing.assert_allclose(residuals.mean(axis=0), 0, atol=1e-10)
    gradient = X.T @ residuals / len(y) + alpha * slopes / [[1], [1], [1e5]]
    np.testing.assert_allclose(gradient, 0, atol=1e-10)


def test_l1_is_unaffected_by_an_inactive_column_without_curvature():
    X, y, keywords, _ = hidden_by_an_offset(np.random.default_rng(1))
    with_it, without = (jl.fit(v, y, penalty=jl.L1(0.01), **keywords) for v in (X, X * [1, 0, 1]))
    np.testing.assert_allclose(with_it.coef, without.coef, rtol=1e-9)


def test_probit_errors_when_the_expected_information_is_nearly_singular():
    rng = np.random.default_rng(3)
    X, y, offset = rng.normal(size=(60, 3)), rng.integers(0, 2, 60), 60 * rng.normal(size=60)
    fit = jl.fit(X, y, loss="probit", offset=offset)
    full = np.column_stack([np.ones(60), X])
    with mpmath.workdps(200):
        information = mpmath.zeros(4)
        for x, z in zip(full, full @ fit.coef + offset, strict=True):
            weight = mpmath.npdf(z) ** 2 / (mpmath.ncdf(z) * mpmath.ncdf(-z))
            information += weight * mpmath.matrix(x) * mpmath.matrix(x).T
        expected = [float(mpmath.sqrt((information**-1)[j, j])) for j in range(4)]
    np.testing.assert_allclose(fit.se, expected, rtol=1e-6)


def test_a_loose_tolerance_reports_the_figures_of_the_point_that_it_returns():
    X, y = simulate(150, 3)
    fit = jl.fit(scipy.sparse.csr_array(X), y, tol=1e-2)
    p = expit(fit.coef.iloc[0] + X @ fit.coef.iloc[1:])
    np.testing.assert_allclose(fit.predict_proba(), p)
    assert fit.loglik == pytest.approx(np.log(np.where(y, p, 1 - p)).sum(), rel=1e-13)


def test_a_fit_in_chunks_leaves_blas_with_its_threads():
    X, y = simulate(150, 3)
    jl.fit(X, y)
    before = threadpool_info()
    fit = jl.fit(scipy.sparse.csr_array(X), y)
    np.testing.assert_allclose(fit.coef, textbook_newton(X, y)[0])
    assert threadpool_info() == before


@pytest.mark.parametrize("gap", [1e-4, 1e-5, 1e-6, 1e-7, 1e-8])
def test_separation_is_found_beside_a_thin_overlap(gap):
    """The unexposed have no events. Among the exposed, one pair overlaps by `gap`."""
    for seed in range(5):
        x, exposed = np.random.default_rng(seed).normal(size=150), np.arange(150) % 2 == 1
        x[[1, 3]] = 1, 1 + gap
        y = exposed & (x >= 1) & (np.arange(150) != 3)
        with pytest.raises(jl.SeparationError) as caught:
            jl.fit(np.column_stack([exposed, x]), y)
        assert caught.value.terms == ["Intercept", "x0"]
