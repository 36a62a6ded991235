"""A fit with a Cauchy prior and its errors, beside the plain fit, and a sampler's gradient."""

import functools

import jax
import numpy as np
from scipy.special import expit

import jaxlogit as jl
from benchmarks.measure import duration, fastest, once
from benchmarks.prior_coverage import cauchy


def with_cauchy(n_rows, n_terms):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, n_terms))
    y = rng.random(n_rows) < expit(X @ rng.normal(size=n_terms) / n_terms**0.5)
    first, fit = once(lambda: jl.fit(X, y, prior=cauchy))
    gradient, point = jax.jit(jax.grad(fit.log_density)), fit.coef.to_numpy()
    return {
        "first call": duration(first),
        "with the prior": duration(fastest(lambda: jl.fit(X, y, prior=cauchy), 1.0)),
        "without": duration(fastest(lambda: jl.fit(X, y), 1.0)),
        "gradient of log_density": duration(fastest(lambda: np.asarray(gradient(point)), 1.0)),
    }


CASES = {f"{n:,} x 20": functools.partial(with_cauchy, n, 20) for n in (20_000, 200_000)}
