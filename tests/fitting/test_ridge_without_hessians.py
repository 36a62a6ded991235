"""A ridge of a few hundred coefficients forms no Hessian, and gives what one would."""

import pickle

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit
from scipy.stats import norm
from sklearn.linear_model import LogisticRegression

import jaxlogit as jl


def problem(n, p, density=1.0, n_classes=2):
    rng = np.random.default_rng(0)
    X = rng.exponential(size=(n, p)) * (rng.random((n, p)) < density)
    z = X @ rng.normal(size=(p, n_classes)) / (p * density) ** 0.5
    y = (z - z.mean(axis=0) + rng.gumbel(size=z.shape)).argmax(axis=1)
    return X if density == 1 else sparse.csr_array(X), y


def exact(X, y, alpha):
    X = np.column_stack([np.ones(len(y)), X.toarray() if sparse.issparse(X) else X])
    coef, ridge = np.zeros(X.shape[1]), alpha * (np.arange(X.shape[1]) > 0)
    for _ in range(12):
        p = expit(X @ coef)
        hessian = (X.T * p * (1 - p)) @ X / len(y) + np.diag(ridge)
        coef -= np.linalg.solve(hessian, X.T @ (p - y) / len(y) + ridge * coef)
    return coef


@pytest.mark.parametrize("shape", [(300, 320, 1.0), (300, 320, 0.05), (1500, 130, 1.0)])
def test_the_fit_its_resamples_and_its_path(shape):
    X, y = problem(*shape)
    fit = jl.fit(X, y, penalty=jl.L2(0.05))
    assert fit._fitted.optimum.problem.method.is_matrix_free
    np.testing.assert_allclose(fit.coef, exact(X, y, 0.05), rtol=0, atol=1e-7)

    indices = np.random.default_rng(1).integers(0, len(y), (3, len(y)))
    expected = np.array([exact(X[rows], y[rows], 0.05) for rows in indices])
    for each in (fit, pickle.loads(pickle.dumps(fit))):
        np.testing.assert_allclose(each.bootstrap(indices=indices).coef, expected, 0, 1e-5)

    path = jl.fit_path(X, y, l1_ratio=0, standardize=False, alphas=[1, 0.3, 0.05], cv=3)
    np.testing.assert_allclose(path.coef.loc[0.3], exact(X, y, 0.3), rtol=0, atol=1e-7)
    np.testing.assert_allclose(path.fit.coef, exact(X, y, path.alpha), rtol=0, atol=1e-7)


@pytest.mark.parametrize("shape", [(300, 120, 0.1, 3), (4000, 30, 1.0, 4)])
@pytest.mark.slow
def test_softmax(shape, tmp_path):
    X, y = problem(*shape)

    def peer(rows):
        model = LogisticRegression(C=100 / len(y), solver="newton-cholesky", tol=1e-12)
        return model.fit(X[rows], y[rows])

    fit = jl.fit(X, y, loss="softmax", penalty=jl.L2(0.01))
    assert fit._fitted.optimum.problem.method.is_matrix_free == sparse.issparse(X)
    fit.save(tmp_path / "model.json")
    for each in (fit, jl.load(tmp_path / "model.json")):
        np.testing.assert_allclose(each.predict_proba(X), peer(slice(None)).predict_proba(X), 1e-6)

    rows = np.random.default_rng(1).integers(0, len(y), len(y))
    expected = np.column_stack([(model := peer(rows)).intercept_, model.coef_])
    found = pickle.loads(pickle.dumps(fit)).bootstrap(indices=[rows]).coef
    np.testing.assert_allclose(found.iloc[0], np.ravel(expected[1:] - expected[0]), 0, 1e-5)


@pytest.mark.parametrize(("n_blank", "alpha"), [(0, 1e-5), (0, 1e-7), (0, 1e-11), (1500, 1e-7)])
def test_only_a_faint_penalty_tells_two_columns_apart(n_blank, alpha):
    X, y = problem(2000, 110)
    X = np.column_stack([X, 3 * X[:, 0]])
    X = sparse.hstack([X, sparse.csr_array((len(y), n_blank))]).tocsr() if n_blank else X
    coef = jl.fit(X, y, penalty=jl.L2(alpha)).coef.to_numpy()
    assert coef[111] == pytest.approx(3 * coef[1], rel=1e-4)  # the least sum of squares


def test_probit():
    X, y = problem(300, 320)
    fit = jl.fit(X, y, loss="probit", penalty=jl.L2(0.05))
    assert fit._fitted.optimum.problem.method.is_matrix_free
    signs, coef = 2 * y - 1, fit.coef.to_numpy()
    margins = signs * (coef[0] + X @ coef[1:])
    scores = signs * norm.pdf(margins) / norm.cdf(margins)
    np.testing.assert_allclose(scores @ X / len(y), 0.05 * coef[1:], rtol=0, atol=1e-8)


def test_debiased_intervals_and_influence_are_those_of_newtons_method():
    X, y = problem(1500, 210)
    quick, newton = (jl.fit(X, y, penalty=jl.L2(0.05), max_steps=most) for most in (None, 50))
    np.testing.assert_allclose(quick.influence().effects, newton.influence().effects, 1e-5, 1e-9)
    X, y = problem(4000, 210)
    limits = jl.fit(X, y, penalty=jl.L2(0.05)).bootstrap(2).conf_int()
    np.testing.assert_allclose(limits, jl.fit(X, y).conf_int(), 1e-6)


def test_a_tall_ridge_forms_its_hessian():
    X, y = problem(9000, 105)
    fit = jl.fit(X, y, penalty=jl.L2(0.05))
    assert not fit._fitted.optimum.problem.method.is_matrix_free
    np.testing.assert_allclose(fit.coef, exact(X, y, 0.05), rtol=0, atol=1e-7)
