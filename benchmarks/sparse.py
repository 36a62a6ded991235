"""A wide sparse fit. With no standard errors here, accuracy is 1e-4 of the largest coefficient."""

import numpy as np
import scipy.sparse
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import jaxlogit as jl
from benchmarks.measure import at_its_best, duration, fastest, once, peak_memory, ratio

ROWS, COLUMNS, FILLED = 200_000, 100_000, 50


def problem():
    rng = np.random.default_rng(0)
    places = rng.integers(0, COLUMNS, ROWS * FILLED, dtype=np.int32)
    starts = np.arange(ROWS + 1, dtype=np.int32) * FILLED
    X = scipy.sparse.csr_array((rng.normal(size=places.size), places, starts), (ROWS, COLUMNS))
    X.sum_duplicates()
    coef = rng.normal(size=COLUMNS) * (rng.random(COLUMNS) < 0.05)
    return X, (rng.random(ROWS) < expit(X @ coef)).astype(float)


def compare(l1_ratio, C, solvers):
    """There is no intercept, since liblinear would penalise it."""
    X, y = problem()
    alpha = 1 / (C * ROWS)

    def run():
        return jl.fit(X, y, intercept=False, penalty=jl.ElasticNet(alpha, l1_ratio)).coef.to_numpy()

    with peak_memory() as peak:
        first, coef = once(run)
    warm = fastest(run, least=2)
    slope = X.T @ (expit(X @ coef) - y) / ROWS + alpha * (1 - l1_ratio) * coef
    excess = np.abs(slope + alpha * l1_ratio * np.sign(coef)) - alpha * l1_ratio * (coef == 0)

    def peer(solver):
        def fit(tolerance):
            options = {"l1_ratio": l1_ratio, "solver": solver, "tol": tolerance, "max_iter": 2000}
            return LogisticRegression(C=C, fit_intercept=False, **options).fit(X, y).coef_[0]

        return at_its_best(fit, lambda b: np.abs(b - coef).max() / np.abs(coef).max())

    peers = {solver: peer(solver) for solver in solvers}
    return {
        "jaxlogit": duration(warm),
        "first call": duration(first),
        "whole process": f"{peak['total'] / 1e9:.2f} GB",
        "optimality / alpha": f"{excess.max() / alpha:.0e}",
        "peers": ", ".join(f"{name} {duration(seconds)}" for name, seconds in peers.items()),
        "gain": ratio(min(peers.values()), warm),
    }


CASES = {
    "L2, C = 1": lambda: compare(0, 1.0, ["liblinear", "lbfgs"]),
    "L1, C = 0.1": lambda: compare(1, 0.1, ["liblinear"]),
}
