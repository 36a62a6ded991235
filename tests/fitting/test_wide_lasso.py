"""A lasso's working set, checked by the conditions that define its minimum."""

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit, log_expit, softmax

import jaxlogit as jl
from jaxlogit.core.solvers import pivoting, working_set
from jaxlogit.sklearn import LogisticRegression


def wide(n=60, p=150):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p)) + rng.normal(size=(n, 1))
    return X, (rng.random(n) < expit(X[:, :4].sum(axis=1) / 2)) * 1.0


def violation(X, residuals, coef, alpha):
    """The largest subgradient. The intercept is the first row of `coef`."""
    slopes = X.T @ residuals / len(residuals) + alpha * np.sign(coef[1:])
    return max(np.max(abs(slopes) - alpha * (coef[1:] == 0)), abs(residuals.mean(axis=0)).max())


def assert_optimal(X, y, coef, alpha):
    coef = np.asarray(coef)
    assert violation(X, expit(X @ coef[1:] + coef[0]) - y, coef, alpha) < 1e-10


@pytest.mark.parametrize(
    "limit",
    [None, (pivoting, "_MAX_ROUNDS", 1), (working_set, "_HESSIAN_BYTES", 20_000)],
    ids=["usual", "pivoting gives up", "no room for all the Hessians"],
)
def test_a_path_and_its_folds_are_optimal(limit, monkeypatch):
    (X, y), fold = wide(), np.arange(60) % 2
    with monkeypatch.context() as patch:
        if limit:
            patch.setattr(*limit)
        path = jl.fit_path(X, y, standardize=False, alphas=12, cv=fold)
    for alpha, coef in path.coef.iterrows():
        assert_optimal(X, y, coef, alpha)

    alpha, seen = path.alphas[-2], fold == 1
    coef = jl.fit(X[seen], y[seen], penalty=jl.L1(alpha)).coef.to_numpy()
    assert_optimal(X[seen], y[seen], coef, alpha)
    margins = (2 * y[~seen] - 1) * (X[~seen] @ coef[1:] + coef[0])
    assert path.fold_scores.iloc[-2, 0] == pytest.approx(-log_expit(margins).mean(), abs=1e-8)


def test_repeated_and_empty_columns():
    X, y = wide()
    X = np.hstack([X, X[:, :20], np.zeros((60, 2))])
    assert_optimal(X, y, jl.fit(X, y, penalty=jl.L1(0.002)).coef, 0.002)


def test_a_faint_penalty_on_many_more_collinear_columns_than_rows():
    X, y = wide(30, 400)
    X = X[:, np.arange(400) % 5] + 1e-4 * X
    fit = jl.fit(X, y, penalty=jl.L1(3e-7), max_steps=60)
    assert_optimal(X, y, fit.coef, 3e-7)


def test_no_coefficient_at_all():
    X, y = wide()
    assert not jl.fit(X, y, intercept=False, penalty=jl.L1(10.0)).coef.any()


def test_a_weak_penalty_on_words_that_only_one_text_has():
    """Their columns are multiples of each other, and more of them want in than there are rows."""
    rng, n, p = np.random.default_rng(0), 400, 2000
    shares = 1 / np.arange(1, p + 1)
    words, texts = rng.choice(p, 40 * n, p=shares / shares.sum()), np.arange(40 * n) // 40
    X = sparse.csr_array((rng.uniform(0.1, 0.2, 40 * n), (texts, words)), shape=(n, p))
    y = (rng.random(n) < expit(X @ rng.normal(size=p))) * 1.0
    assert_optimal(X, y, jl.fit(X, y, penalty=jl.L1(5e-5)).coef, 5e-5)


@pytest.mark.slow
def test_a_softmax_whose_minimum_is_a_segment():
    """With four classes, a column's coefficients can all shift between their middle two."""
    X, y = wide(200, 20)[0], np.arange(200) % 4
    model = LogisticRegression(C=20, l1_ratio=1).fit(X, y)
    residuals = softmax(model.decision_function(X), axis=1) - np.eye(4)[y]
    coef = np.vstack([model.intercept_, model.coef_.T])
    assert violation(X, residuals, coef, 1 / 20 / 200) < 1e-10
    assert model.n_iter_[0] < 12
