"""Seeded data, and exact answers from a hand-written Newton's method."""

import numpy as np
from scipy.special import expit, softmax

import jaxlogit as jl

_ = jl.fit, jl.fit_many, jl.fit_path  # names load on first use, which is not what is timed

BIRTHWT = "low ~ age + lwt + race + smoke + ptl + ht + ui"


def standard(n, p, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    return X, outcomes(rng, X)


def outcomes(rng, X):
    z = X @ rng.normal(size=X.shape[1])
    return (rng.random(len(X)) < expit((z - z.mean()) / z.std() - 0.3)).astype(float)


def correlated(n, p, n_classes=None, scaled=False, seed=0):
    """Neighbouring columns correlate at 0.7. Unless `scaled`, sizes run from 0.1 to 100."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    for j in range(1, p):
        X[:, j] = 0.7 * X[:, j - 1] + np.sqrt(0.51) * X[:, j]
    if n_classes is None:
        y = outcomes(rng, X)
    else:
        z = X @ rng.normal(size=(p, n_classes)) / np.sqrt(p)
        y = np.argmax(z + rng.gumbel(size=z.shape), axis=1)
    if not scaled:
        X += rng.normal(size=p)
        X *= 10 ** rng.uniform(-1, 2, p)
    return X, y


def categorical(n, levels=(2, 3, 4, 5), seed=0):
    rng = np.random.default_rng(seed)
    X = np.hstack([np.eye(k)[rng.integers(0, k, n)][:, 1:] for k in levels])
    return X, outcomes(rng, X)


def birthwt():
    table = jl.datasets.birthwt()
    table = table.assign(other=table.race == "other", white=table.race == "white")
    columns = ["age", "lwt", "other", "white", "smoke", "ptl", "ht", "ui"]
    return table[columns].to_numpy(float), table.low.to_numpy(float)


def with_ones(X):
    return np.column_stack([np.ones(len(X)), X])


def newton(X, y, weights=1.0, start=None, tolerance=1e-9):
    """Coefficients and errors, or None if there is no finite estimate. X has its column of ones."""
    coef = np.zeros(X.shape[1]) if start is None else start.copy()
    for _ in range(20):
        p = expit(X @ coef)
        scaled = X * np.sqrt(weights * p * (1 - p))[:, None]
        covariance = np.linalg.inv(scaled.T @ scaled)
        step = covariance @ (X.T @ (weights * (y - p)))
        coef += step
        if np.abs(step).max() < tolerance:
            return coef, np.sqrt(np.diag(covariance))
    return None


def softmax_newton_step(X, y, coef):
    """One exact step from `coef` (against the first class), and the standard errors."""
    P = softmax(np.column_stack([np.zeros(len(X)), X @ coef]), axis=1)[:, 1:]
    K = P.shape[1]
    gradient = X.T @ (P - (y[:, None] == np.arange(1, K + 1)))
    weights = [[P[:, k] * ((k == m) - P[:, m]) for m in range(K)] for k in range(K)]
    covariance = np.linalg.inv(np.block([[X.T @ (X * w[:, None]) for w in row] for row in weights]))
    step, se = covariance @ gradient.T.ravel(), np.sqrt(np.diag(covariance))
    return coef - step.reshape(K, -1).T, se.reshape(K, -1).T


def documents(n, n_words, seed=0):
    """Texts of 80 words with Zipf's frequencies, and a label that depends on them."""
    rng, shares = np.random.default_rng(seed), 1 / np.arange(1, n_words + 1)
    words = rng.choice(n_words, (n, 80), p=shares / shares.sum())
    z = rng.normal(size=n_words)[words].sum(axis=1)
    texts = [" ".join(f"w{word}" for word in text) for text in words]
    return texts, 2 * (z - z.mean()) / z.std() > rng.logistic(size=n)
