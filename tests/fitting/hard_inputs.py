"""Seeded inputs of each hard kind, all with three columns, and an oracle in 80-digit arithmetic."""

import mpmath as mp
import numpy as np
from scipy.special import expit

N = 60
NAMES = ["Intercept", "x0", "x1", "x2"]


def ordinary(rng):
    X = rng.normal(size=(N, 3))
    y = (rng.random(N) < expit(X @ [0.8, -0.5, 0.3])) * 1.0
    # Four points seen with both outcomes rule out separation.
    X[-4:], y[-8:-4], y[-4:] = X[-8:-4], 0, 1
    return X, y, {}


def timestamps(rng):
    X, y, _ = ordinary(rng)
    return np.round(X * [1e3, 1e7, 1e10] + [1.7e9, 1.7e12, 1.7e18]), y, {}


def year_cubic(rng):
    X, y, _ = ordinary(rng)
    year = np.round(2010 + rng.choice([3, 8, 20]) * X[:, :1])
    return year ** [1, 2, 3], y, {}


def scales(rng):
    X, y, _ = ordinary(rng)
    return X * rng.permutation([1e-9, 1, 1e9]), y, {}


def uneven_weights(rng):
    X, y, _ = ordinary(rng)
    return X, y, {"freq_weights": 10 ** rng.uniform(-6, 6, N)}


def large_offset(rng):
    X, y, _ = ordinary(rng)
    return X, y, {"offset": rng.choice([-800, 45, 1e4]) + X[:, 1] ** 2}


def sloping_offset(rng):
    X, y, _ = ordinary(rng)
    return X, y, {"offset": rng.choice([30, 300, 3000]) * X[:, 0]}


def scattered_offset(rng):
    X, y, _ = ordinary(rng)
    return X, y, {"offset": rng.choice([10, 40]) * rng.normal(size=N)}


def rare_events(rng):
    X, y, _ = ordinary(rng)
    return X, y, {"freq_weights": np.where(y == rng.integers(2), 1, 1e7)}


def far_outlier(rng):
    """On either side: the row may be predicted perfectly, or may pin its slope near zero."""
    X, y, _ = ordinary(rng)
    X[0, 0] = rng.choice([-1, 1]) * 10.0 ** rng.choice([4, 8, 12, 15])
    return X, y, {}


def far_row(rng):
    X, y, _ = ordinary(rng)
    X[0] *= 10.0 ** rng.choice([4, 8, 12, 15])
    y[0] = X[0] @ [0.8, -0.5, 0.3] > 0
    return X, y, {}


def near_separation(rng):
    X, _, _ = ordinary(rng)
    y, gap = (X[:, 0] > 0) * 1.0, 10.0 ** -rng.integers(2, 8)
    y[-8:-4], y[-4:], X[-8:-4, 0], X[-4:, 0] = 0, 1, gap, -gap
    return X, y, {}


def heavy_tails(rng):
    X, y, _ = ordinary(rng)
    X[:-8] /= rng.normal(size=(N - 8, 3)) ** 2
    y[:-8] = rng.random(N - 8) < expit(X[:-8] @ [2, -1, 1])
    return X, y, {"freq_weights": np.ceil(rng.pareto(0.7, N))}


FINITE = [
    timestamps, year_cubic, scales, uneven_weights, large_offset, sloping_offset,
    scattered_offset, rare_events, far_outlier, far_row, near_separation, heavy_tails,
]  # fmt: skip


def complete(rng):
    X, _, _ = ordinary(rng)
    return X, (X[:, 0] > 0.2) * 1.0, {}, NAMES


def rare_dummy(rng):
    X, y, _ = ordinary(rng)
    count = rng.integers(1, 6)
    X[:, 1], y[:count] = np.arange(N) < count, rng.integers(2)
    return X, y, {}, ["x1"]


def dummy_beside_timestamp(rng):
    X, y, _, terms = rare_dummy(rng)
    return X * [1e4, 1, 1e-9] + [1.7e9, 0, 0], y, {}, terms


def dummy_beside_outlier(rng):
    X, y, _, terms = rare_dummy(rng)
    X[rng.choice([0, 10]), 0] = 10.0 ** rng.choice([6, 12, 15])
    return X, y, {}, terms


def dummy_beside_years(rng):
    X, y, _, terms = rare_dummy(rng)
    X[:, 0] = np.round(2010 + 4 * X[:, 0])
    X[:, 2] = X[:, 0] ** 2
    return X, y, {}, terms


def tied_at_a_date(rng):
    X, y, _ = ordinary(rng)
    days = np.append(rng.integers(-3, 4, N - 8), np.zeros(8))
    X[:, 0] = 1.7e9 + 86400 * days
    return X, np.where(days == 0, y, days > 0), {}, ["Intercept", "x0"]


def combination(rng):
    X, y, _ = ordinary(rng)
    change = np.append(rng.integers(-2, 3, N - 8), np.zeros(8))
    X[:, 0] = np.round(100 + 20 * X[:, 0], 1)
    X[:, 1] = X[:, 0] + change
    return X, np.where(change == 0, y, change > 0), {}, ["x0", "x1"]


def hidden_by_zero_weights(rng):
    X, y, _, terms = rare_dummy(rng)
    X[10, 1], y[10] = 1, 1 - y[0]
    return X, y, {"freq_weights": (np.arange(N) != 10) * 1.0}, terms


def lightly_weighted(rng):
    X, y, _, terms = rare_dummy(rng)
    return X, y, {"freq_weights": np.where(X[:, 1] == 1, 1e-6, 1e6)}, terms


def hidden_by_an_offset(rng):
    X, y, _, terms = rare_dummy(rng)
    return X, y, {"offset": X[:, 1] * (2 * y - 1) * rng.choice([50, 1000])}, terms


SEPARATED = [
    complete, rare_dummy, dummy_beside_timestamp, dummy_beside_outlier, dummy_beside_years,
    tied_at_a_date, combination, hidden_by_zero_weights, lightly_weighted, hidden_by_an_offset,
]  # fmt: skip


def _link(loss, z):
    """p, 1 − p, dp/dz and (d²p/dz²)/(dp/dz)."""
    if loss == "logistic":
        p, q = 1 / (1 + mp.exp(-z)), 1 / (1 + mp.exp(z))
        return p, q, p * q, q - p
    if loss == "probit":
        z = max(min(z, 1e6), -1e6)
        return mp.ncdf(z), mp.ncdf(-z), mp.npdf(z), -z
    hazard = mp.exp(max(min(z, 200), -1e6))
    return -mp.expm1(-hazard), mp.exp(-hazard), hazard * mp.exp(-hazard), 1 - hazard


def exact(X, y, start, loss="logistic", freq_weights=None, offset=None):
    """The root of the hand-derived score near `start`, and its errors. The root is unique."""
    weights = np.ones(len(y)) if freq_weights is None else freq_weights
    offset = np.zeros(len(y)) if offset is None else offset
    with mp.workdps(80):
        A = np.vectorize(mp.mpf)(np.column_stack([np.ones(len(y)), X]))
        coef = np.vectorize(mp.mpf)(np.asarray(start))
        for _ in range(60):
            p, q, slope, bend = np.array([_link(loss, z) for z in A @ coef + offset]).T
            score = np.where(y == 1, slope / p, -slope / q)
            observed, expected = (
                mp.matrix((A.T * (weights * w) @ A).tolist())
                for w in (score * (score - bend), slope**2 / (p * q))
            )
            step = np.array(list(observed**-1 * mp.matrix(list(A.T @ (weights * score)))))
            coef = coef + step
            if all(abs(A @ step) < 1e-10 * (1 + abs(A @ coef))):
                inverse = expected**-1
                se = [mp.sqrt(inverse[j, j]) for j in range(len(coef))]
                return coef.astype(float), np.array(se, float)
    raise AssertionError("the start was nowhere near the estimate")
