"""`fit_many` against a statsmodels loop, which is timed on the first 500 fits and scaled up."""

import numpy as np
import statsmodels.api as sm
from scipy.special import expit

import jaxlogit as jl
from benchmarks import problems
from benchmarks.measure import at_its_best, duration, measure, ratio


def compare(n_fits=10_000, n=200, p=5, n_timed=500):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_fits, n, p))
    y = (rng.random((n_fits, n)) < expit(X @ rng.normal(size=p) / np.sqrt(p))).astype(float)
    ours = measure(lambda: jl.fit_many(X, y))

    members = [(problems.with_ones(X[i]), y[i]) for i in range(n_timed)]
    exact, se = np.stack([problems.newton(*member) for member in members], axis=1)

    def error(coef):
        return np.max(np.abs(coef[:n_timed] - exact) / se)

    def loop(tolerance):
        fits = (sm.Logit(y, X, check_rank=False).fit(disp=False, tol=tolerance) for X, y in members)
        return np.array([(fit.params, fit.bse) for fit in fits])[:, 0]

    peer = at_its_best(loop, error) * n_fits / n_timed
    return ours.cells() | {
        "error": f"{error(ours.result.coef.to_numpy()):.0e}",
        "statsmodels": duration(peer),
        "gain": ratio(peer, ours.warm),
    }


def tables(n_fits=10_000, n=12, trials=30):
    """One in eight of these binomial tables looks overdispersed, and needs other errors."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_fits, n, 1))
    y = rng.binomial(trials, expit(X[..., 0]))
    return measure(lambda: jl.fit_many(X, y, trials=np.full(n, trials))).cells()


CASES = {"10,000 fits of 200 × 5": compare, "10,000 tables of 12 rows": tables}
