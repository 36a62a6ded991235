"""How often the 95% intervals of a fit with a prior hold the truth."""

import functools
import warnings

import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from scipy.special import expit

import jaxlogit as jl
from benchmarks.coverage import cell
from benchmarks.family_coverage import covers, grouped


def cauchy(b):
    return stats.cauchy.logpdf(b.slopes, scale=2.5).sum()


def normal(b):
    return stats.norm.logpdf(b.slopes).sum()


def with_gamma(b):
    return cauchy(b) + jnp.log(b["sd(Intercept|g)"]) - b["sd(Intercept|g)"]


def by_each_method(X, slopes, prior, rng):
    y = rng.random(len(X)) < expit(X @ slopes - 0.5)
    with warnings.catch_warnings(action="ignore"):
        fit = jl.fit(X, y, prior=prior)
    tables = {
        "Laplace": fit.conf_int(terms="x0"),
        "profile": fit.conf_int("profile", terms="x0"),
        "BCa": fit.bootstrap(200).conf_int(terms="x0"),
    }
    return {name: covers(table, x0=slopes[0])["x0"] for name, table in tables.items()}


def rare_exposure(rng, effect):
    """Eight of 80 rows are exposed. With an effect of 3, half of the data sets are separated."""
    X = np.column_stack([np.arange(80) < 8, rng.normal(size=(80, 2))])
    return by_each_method(X, np.array([effect, 0.5, -0.5]), cauchy, rng)


def drawn_from_the_prior(rng, n_rows, n_terms):
    X = rng.normal(size=(n_rows, n_terms))
    return by_each_method(X, rng.normal(size=n_terms), normal, rng)


def mixed(rng, prior):
    data = grouped(rng, 8, 40)
    z = -0.5 + 0.5 * data.x + data.treated + rng.normal(size=8)[data.g]
    data["y"] = rng.random(len(data)) < expit(z)
    fit = functools.partial(jl.fit, "y ~ x + treated + (1 | g)", data, prior=prior)
    plain = covers(fit(cov="model").conf_int("wald"), treated=1)["treated"]
    return covers(fit().conf_int(), x=0.5, treated=1, sd=1) | {"treated, cov='model'": plain}


DESIGNS = {
    "Cauchy, rare exposure, effect 0": (rare_exposure, 0.0),
    "Cauchy, rare exposure, effect 3": (rare_exposure, 3.0),
    "Cauchy, rare exposure, effect 5": (rare_exposure, 5.0),
    "normal, slopes drawn from it, 50 x 5": (drawn_from_the_prior, 50, 5),
    "normal, slopes drawn from it, 100 x 20": (drawn_from_the_prior, 100, 20),
    "mixed, 8 groups, Cauchy": (mixed, cauchy),
    "mixed, 8 groups, Cauchy and gamma": (mixed, with_gamma),
}
CASES = {design: functools.partial(cell, design, 400, DESIGNS) for design in DESIGNS}
