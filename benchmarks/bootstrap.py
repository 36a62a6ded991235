"""`fit.bootstrap`, drawing included, against loops that start each refit at the estimate.

The loops are timed on the first resamples, and scaled up to the full number.
"""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import statsmodels.api as sm
from sklearn import config_context
from sklearn.linear_model import LogisticRegression

import jaxlogit as jl
from benchmarks import problems
from benchmarks.measure import at_its_best, duration, measure, once, ratio


def statsmodels_refit(X, y, rows, start, tolerance):
    model = sm.Logit(y[rows], X[rows], check_rank=False, hasconst=True)
    return model.fit(start, disp=False, tol=tolerance, skip_hessian=True).params


def sklearn_refit(X, y, rows, start, tolerance):
    counts = np.bincount(rows, minlength=len(y))
    drawn = counts > 0
    model = LogisticRegression(
        C=np.inf, solver="newton-cholesky", tol=tolerance, warm_start=True, fit_intercept=False
    )
    model.coef_ = start[None].copy()
    with config_context(assume_finite=True, skip_parameter_validation=True):
        return model.fit(X[drawn], y[drawn], counts[drawn]).coef_[0]


def numpy_refit(X, y, rows, start, tolerance):
    counts = np.bincount(rows, minlength=len(y))
    drawn = counts > 0
    found = problems.newton(X[drawn], y[drawn], counts[drawn], start, tolerance)
    return start * np.nan if found is None else found[0]


@functools.partial(jax.jit, static_argnames="steps")
def plain_vmap(X, y, indices, start, steps):
    def refit(rows):
        def step(_, coef):
            p = jax.nn.sigmoid(X[rows] @ coef)
            hessian = X[rows].T @ (X[rows] * (p * (1 - p))[:, None])
            return coef - jnp.linalg.solve(hessian, X[rows].T @ (p - y[rows]))

        return jax.lax.fori_loop(0, steps, step, start)

    return jax.vmap(refit)(indices)


def compare(make, n_resamples):
    X, y = make()
    n, fit = len(y), jl.fit(X, y)
    ours = measure(lambda: fit.bootstrap(n_resamples))

    full, start = problems.with_ones(X), fit.coef.to_numpy()
    n_timed = int(np.clip(2e7 // X.size, 3, 300))

    def draw():
        rng = np.random.default_rng(0)
        return (rng.integers(0, n, n) for _ in range(n_timed))

    exact = [problems.newton(full[rows], y[rows], start=start) for rows in draw()]

    def error(coefs):
        pairs = zip(coefs, exact, strict=True)
        return max(np.max(np.abs(coef - truth[0]) / truth[1]) for coef, truth in pairs if truth)

    def loop(refit):
        return at_its_best(lambda t: [refit(full, y, rows, start, t) for rows in draw()], error)

    times = {
        "statsmodels": loop(statsmodels_refit),
        "scikit-learn": loop(sklearn_refit),
        "NumPy Newton": loop(numpy_refit),
    }
    with jax.enable_x64(True):
        data = jnp.asarray(full), jnp.asarray(y)
        times["plain vmap"] = at_its_best(
            lambda steps: np.asarray(plain_vmap(*data, np.stack(list(draw())), start, steps)),
            error,
            range(1, 12),
        )
    times = {name: seconds * n_resamples / n_timed for name, seconds in times.items()}
    return (
        ours.cells()
        | {"error": f"{error(fit.bootstrap(indices=list(draw())).coef.to_numpy()):.0e}"}
        | {name: duration(seconds) for name, seconds in times.items()}
        | {"gain": ratio(min(times["statsmodels"], times["scikit-learn"]), ours.warm)}
    )


def on_cores(n_cores, n, p, n_resamples):
    """In a process of its own, since JAX sizes its threads as it starts."""
    script = f"""
import os
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:{n_cores}])
import jaxlogit as jl
from benchmarks import measure, problems
fit = jl.fit(*problems.standard({n}, {p}))
print(measure.fastest(lambda: fit.bootstrap({n_resamples}), least=5))
"""
    return float(subprocess.check_output([sys.executable, "-c", script]))


def two_cores(n, p, n_resamples):
    one, two = (on_cores(n_cores, n, p, n_resamples) for n_cores in (1, 2))
    return {"one core": duration(one), "two cores": duration(two), "gain": ratio(one, two)}


def limits_of_separated(n, p, n_resamples):
    """The signal is so strong that nearly every resample is completely separated."""
    rng = np.random.default_rng(0)
    X, slopes = rng.normal(size=(n, p)), rng.normal(size=p)
    fit = jl.fit(X, 15 * X @ slopes / np.linalg.norm(slopes) > rng.logistic(size=n))
    fit.bootstrap(2)
    refits, found = once(lambda: fit.bootstrap(n_resamples))
    limits = once(lambda: found.coef)[0]
    return {
        "separated": found.counts["separated"],
        "refits": duration(refits),
        ".coef": duration(limits),
        "multiple": ratio(limits, refits),
    }


def standard(n, p, n_resamples):
    return functools.partial(compare, lambda: problems.standard(n, p), n_resamples)


CASES = {
    "189 × 8 × 2000": standard(189, 8, 2000),
    "450 × 5 × 2000": standard(450, 5, 2000),
    "1200 × 12 × 2000": standard(1200, 12, 2000),
    "2000 × 2 × 2000": standard(2000, 2, 2000),
    "4700 × 11 × 2000": standard(4700, 11, 2000),
    "10,000 × 20 × 1000": standard(10_000, 20, 1000),
    "45,000 × 7 × 2000": standard(45_000, 7, 2000),
    "100,000 × 50 × 200": standard(100_000, 50, 200),
    "birthwt × 2000": lambda: compare(problems.birthwt, 2000),
    "1,000,000 categorical × 1000": lambda: compare(lambda: problems.categorical(10**6), 1000),
    "two cores, 4700 × 11 × 2000": lambda: two_cores(4700, 11, 2000),
    "two cores, 45,000 × 7 × 2000": lambda: two_cores(45_000, 7, 2000),
    "separated, 2500 × 99 × 40": lambda: limits_of_separated(2500, 99, 40),
}
