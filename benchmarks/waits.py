"""Work that can take seconds: profiles, Firth's fit and summary, separation among many classes,
and the bootstrap of a statistic. `BENCHMARK_SEED` gives other data.
"""

import contextlib
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.optimize import brentq, minimize
from scipy.special import expit, log_expit, logsumexp

import jaxlogit as jl
from benchmarks import problems
from benchmarks.measure import duration, fastest, once, ratio

SEED = int(os.environ.get("BENCHMARK_SEED", 0))
ABILITIES, MASSES = np.polynomial.hermite_e.hermegauss(21)
LOG_MASSES = np.log(MASSES / MASSES.sum())
CUTOFF = 3.841459 / 2  # of the log-likelihood, for 95%


def item_response(z, y, slope):
    """One person's answers under the two-parameter logistic model."""

    def given(ability):
        return jnp.sum(jax.vmap(jl.losses.logistic)(z + slope * ability, y))

    return -jax.nn.logsumexp(LOG_MASSES - jax.vmap(given)(ABILITIES))


def by_hand(coef, answers):
    """The same loss for everyone at once, and its gradient."""
    easiness, slopes = np.split(coef, 2)
    z = easiness + np.outer(ABILITIES, slopes)
    joint = answers @ z.T + log_expit(-z).sum(axis=1) + LOG_MASSES
    each = logsumexp(joint, axis=1, keepdims=True)
    posterior = np.exp(joint - each)
    residuals = posterior.sum(axis=0)[:, None] * expit(z) - posterior.T @ answers
    return -each.sum(), np.concatenate([residuals.sum(axis=0), ABILITIES @ residuals])


def scipy_profiles(answers, coef, se):
    """Brent's method for each limit, around BFGS with a gradient that was derived by hand."""
    least = by_hand(coef, answers)[0]

    def excess(value, j):
        def held(others):
            loss, gradient = by_hand(np.insert(others, j, value), answers)
            return loss, np.delete(gradient, j)

        return minimize(held, np.delete(coef, j), jac=True).fun - least - CUTOFF

    def limit(j, sign):
        for distance in (3, 6, 12, 24, 48):
            if excess(end := coef[j] + sign * distance * se[j], j) > 0:
                return brentq(excess, coef[j], end, args=(j,), xtol=1e-4 * se[j])
        return sign * np.inf

    return np.array([[limit(j, -1), limit(j, 1)] for j in range(len(coef))])


def profiles(n_people, n_items):
    rng = np.random.default_rng(SEED)
    abilities, slopes = rng.normal(size=(n_people, 1)), rng.uniform(0.7, 1.8, n_items)
    answers = 1.0 * (
        rng.normal(size=n_items) + slopes * abilities > rng.logistic(size=(n_people, n_items))
    )
    person, item = np.indices(answers.shape).reshape(2, -1)
    data = pd.DataFrame({"y": answers.ravel(), "person": person, "item": pd.Categorical(item)})
    options = {"loss": item_response, "within": "person", "parameters": {"slope": "0 + item"}}
    fit = jl.fit("y ~ 0 + item", data, **options)
    ours, limits = once(lambda: fit.conf_int("profile").to_numpy())
    coef, se = fit.coef.to_numpy(), fit.se.to_numpy()
    peer, expected = once(lambda: scipy_profiles(answers, coef, se))
    with np.errstate(invalid="ignore"):
        errors = np.where(limits == expected, 0, np.abs(limits - expected)) / se[:, None]
    return {
        "jaxlogit": duration(ours),
        "SciPy": duration(peer),
        "gain": ratio(peer, ours),
        "difference in standard errors": f"{errors.max():.0e}",
    }


def beside_its_fit(fit, result):
    """Both are warm. A fit keeps what it has found, so each result is of a new one."""
    result(fit())
    fitting, fitted = once(fit)
    seconds, _ = once(lambda: result(fitted))
    return {
        "fit": duration(fitting),
        "takes": duration(seconds),
        "fits": f"{seconds / fitting:.1f}",
    }


def many_profiles(n_rows, n_columns):
    X, y = problems.standard(n_rows, n_columns, SEED)
    return beside_its_fit(lambda: jl.fit(X, y), lambda fit: fit.conf_int("profile"))


def firth_summary(n_rows, n_columns):
    X, y = problems.standard(n_rows, n_columns, SEED)
    return beside_its_fit(lambda: jl.fit(X, y, penalty="firth"), lambda fit: fit.summary())


def separated_class(n_rows, n_classes):
    rng = np.random.default_rng(SEED)
    y, arm = (rng.integers(0, size, n_rows) for size in (n_classes, 2))
    X = rng.normal(size=(n_rows, 2))

    def fit(arm):
        with contextlib.suppress(jl.SeparationError):
            jl.fit(np.column_stack([X, arm]), y, loss="softmax")

    return beside_its_fit(lambda: fit(arm), lambda _: fit(arm * (y != 7)))


def cauchit(z, y):
    p = 0.5 + jnp.arctan(z) / jnp.pi
    return -y * jnp.log(p) - (1 - y) * jnp.log1p(-p)


def first_firth_fit(loss):
    """After a plain logistic fit, which starts JAX."""
    X, y = problems.standard(300, 5, SEED)
    jl.fit(X, y)

    def fit():
        return jl.fit(X, y, loss=loss, penalty="firth")

    return {"first call": duration(once(fit)[0]), "warm": duration(fastest(fit, 0.2))}


def statistic(n_rows, n_resamples):
    data = pd.DataFrame(problems.standard(n_rows, 8, SEED)[0]).add_prefix("x")

    def loop():
        return [data.sample(frac=1, replace=True).x0.median() for _ in range(n_resamples)]

    ours = fastest(lambda: jl.bootstrap(lambda rows: rows.x0.median(), data, n_resamples))
    peer = fastest(loop)
    return {"jaxlogit": duration(ours), "a loop": duration(peer), "gain": ratio(peer, ours)}


CASES = {
    "profiles, 400 people × 6 items": functools.partial(profiles, 400, 6),
    "profiles, 1000 people × 10 items": functools.partial(profiles, 1000, 10),
    "profiles, 200 terms of 20,000 rows": functools.partial(many_profiles, 20_000, 200),
    "Firth's summary, 200,000 × 10": functools.partial(firth_summary, 200_000, 10),
    "separation among 150 classes": functools.partial(separated_class, 5000, 150),
    "first Firth fit, logistic": functools.partial(first_firth_fit, "logistic"),
    "first Firth fit, probit": functools.partial(first_firth_fit, "probit"),
    "first Firth fit, cloglog": functools.partial(first_firth_fit, "cloglog"),
    "first Firth fit, a user's loss": functools.partial(first_firth_fit, cauchit),
    "statistic, 2000 resamples of 500 rows": functools.partial(statistic, 500, 2000),
    "statistic, 200 resamples of 20,000 rows": functools.partial(statistic, 20_000, 200),
}
