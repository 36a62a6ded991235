"""How often the default 95% intervals of the ordinal, conditional and mixed models, and of a
likelihood with a bounded parameter, hold the truth."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.special import chdtrc, expit

import jaxlogit as jl
from benchmarks.coverage import TRUTH, cell

LAPSE = {"lapse": jl.Parameter(0.05, (0, 0.5))}


def covers(table, **truths):
    limits = {name: table.loc[table.index.str.startswith(name)].iloc[0] for name in truths}
    return {
        name: None
        if limits[name].isna().any()
        else limits[name].lower <= truth <= limits[name].upper
        for name, truth in truths.items()
    }


def grouped(rng, n_groups, size):
    """Unequal groups. Every other one is treated."""
    g = np.repeat(np.arange(n_groups), 2 + rng.poisson((size - 2) * rng.gamma(4, 0.25, n_groups)))
    return pd.DataFrame({"g": g, "x": rng.normal(size=len(g)), "treated": g % 2})


def ordinal(rng, n_groups, size, clustered):
    data = grouped(rng, n_groups, size)
    z = TRUTH * (data.x + data.treated) + rng.logistic(size=len(data))
    data["y"], cluster = np.digitize(z, [-1, 0.3, 1.5]), "g" if clustered else None
    fit = jl.fit("y ~ x + treated", data, loss="ordinal", cluster=cluster)
    return covers(fit.conf_int(), x=TRUTH, treated=TRUTH)


def conditional(rng, n_groups, size):
    data = grouped(rng, n_groups, size)
    data["y"] = rng.random(len(data)) < expit(TRUTH * data.x + rng.normal(size=n_groups)[data.g])
    return covers(jl.fit("y ~ x", data, loss="conditional", within="g").conf_int(), x=TRUTH)


def mixed(rng, n_groups, size, sd):
    data = grouped(rng, n_groups, size)
    z = -0.5 + TRUTH * (data.x + data.treated) + sd * rng.normal(size=n_groups)[data.g]
    data["y"] = rng.random(len(data)) < expit(z)
    fit = jl.fit("y ~ x + treated + (1 | g)", data)
    return covers(fit.conf_int(), x=TRUTH, treated=TRUTH, sd=sd)


def few_groups(rng, n_groups, size, sd, n_arms):
    """The arms are the same, so each test should accept 95% of the time."""
    data = grouped(rng, n_groups, size)
    data["arm"] = (data.g % n_arms).map("arm {}".format)
    z = -0.5 + 0.5 * data.x + sd * rng.normal(size=n_groups)[data.g]
    data["y"] = rng.random(len(data)) < expit(z)
    fit = jl.fit("y ~ x + arm + (1 | g)", data)
    tests = {"Wald test": fit.wald_tests(), "LR test": fit.lr_tests()}
    accepts = {name: table.loc["arm", "p"] >= 0.05 for name, table in tests.items()}
    return covers(fit.conf_int("wald"), x=0.5, arm=0) | accepts


def terms_and_slope(rng, n_groups, size, sd, n_arms):
    """The arms are the same and so are the groups' slopes, and one test drops both."""
    data = grouped(rng, n_groups, size)
    data["arm"] = (data.g % n_arms).map("arm {}".format)
    z = -0.5 + 0.5 * data.x + sd * rng.normal(size=n_groups)[data.g]
    data["y"] = rng.random(len(data)) < expit(z)
    large, small = (jl.fit(f"y ~ x + {rest}", data) for rest in ("arm + (1 + x | g)", "(1 | g)"))
    test = large.compare(small)
    plain = np.mean(chdtrc([test["df"], test["df"] - 1], test["chi2"]))
    return {"compare": test["p"] >= 0.05, "plain χ²": plain >= 0.05}


def overdispersed(rng, n_groups, size, trials, correlation, slope_sd):
    """Beta-binomial counts, whose mean follows the mixed model."""
    data = grouped(rng, n_groups, size)
    intercepts, slopes = rng.normal(size=(2, n_groups))[:, data.g]
    p = expit(
        -0.5 + TRUTH * (data.x + data.treated) + 0.7 * intercepts + slope_sd * slopes * data.x
    )
    if correlation:
        p = rng.beta(*np.multiply([p, 1 - p], 1 / correlation - 1))
    data["k"], data["n"] = rng.binomial(trials, p), trials
    formula = f"k ~ x + treated + (1 {'+ x' * (slope_sd > 0)} | g)"
    found = {}
    for cov in (None, "model"):
        table = jl.fit(formula, data, trials="n", cov=cov).conf_int(terms=["x", "treated"])
        hits = covers(table, x=TRUTH, treated=TRUTH)
        found |= {name + ", cov='model'" * bool(cov): hit for name, hit in hits.items()}
    return found


def nested(rng, n_outer, n_inner, size):
    """Unequal groups within unequal outer groups, every other one of which is treated."""
    outer = grouped(rng, n_outer, n_inner).g.to_numpy()
    inner = grouped(rng, len(outer), size).g.to_numpy()
    return pd.DataFrame({"outer": outer[inner], "inner": inner})


def crossed(rng, n_items, n_subjects):
    """Subjects, the inner groups, answer nine in ten items. Every other item is treated."""
    outer, inner = np.nonzero(rng.random((n_items, n_subjects)) < 0.9)
    return pd.DataFrame({"outer": outer, "inner": inner})


def two_factors(rng, layout, sizes, outer_sd, inner_sd, n_resamples=0):
    data = layout(rng, *sizes)
    data["x"], data["treated"] = rng.normal(size=len(data)), data.outer % 2
    z = -0.5 + TRUTH * (data.x + data.treated)
    for groups, sd in ((data.outer, outer_sd), (data.inner, inner_sd)):
        z += sd * rng.normal(size=groups.max() + 1)[groups]
    data["y"] = rng.random(len(data)) < expit(z)
    fit = jl.fit("y ~ x + treated + (1 | outer) + (1 | inner)", data)
    result = fit.bootstrap(n_resamples) if n_resamples else fit
    truths = {"sd(Intercept|outer)": outer_sd, "sd(Intercept|inner)": inner_sd}
    return covers(result.conf_int(), x=TRUTH, treated=TRUTH, **truths)


def lapsing(z, y, lapse):
    p = lapse + (1 - 2 * lapse) * jax.nn.sigmoid(z)
    return -y * jnp.log(p) - (1 - y) * jnp.log1p(-p)


def psychometric(rng, trials):
    x = np.linspace(-4, 4, 9)
    k = rng.binomial(trials, 0.04 + 0.92 * expit(1.5 * x))
    fit = jl.fit(x[:, None], k, trials=np.full(9, trials), loss=lapsing, parameters=LAPSE)
    return covers(fit.conf_int(), x=1.5, lapse=0.04)


DESIGNS = {
    "ordinal, 60 rows": (ordinal, 10, 6, False),
    "ordinal, 10 clusters": (ordinal, 10, 20, True),
    "conditional, 10 sets of 8": (conditional, 10, 8),
    "conditional, 60 sets of 4": (conditional, 60, 4),
    "mixed, 10 groups of 20, sd 1": (mixed, 10, 20, 1.0),
    "mixed, 10 groups of 60, sd 0.5": (mixed, 10, 60, 0.5),
    "mixed, 40 groups of 8, sd 1.5": (mixed, 40, 8, 1.5),
    "mixed, 6 groups of 30 in 2 arms, sd 1": (few_groups, 6, 30, 1.0, 2),
    "mixed, 8 groups of 50 in 4 arms, sd 1": (few_groups, 8, 50, 1.0, 4),
    "mixed, 8 groups of 50 in 4 arms, sd 0.5": (few_groups, 8, 50, 0.5, 4),
    "mixed, 10 groups of 20 in 2 arms, sd 0.3": (few_groups, 10, 20, 0.3, 2),
    "mixed, 20 groups of 10 in 4 arms, sd 1": (few_groups, 20, 10, 1.0, 4),
    "mixed, 100 groups of 8, sd 10": (mixed, 100, 8, 10.0),
    "mixed, arms and a slope dropped together": (terms_and_slope, 8, 50, 1.0, 4),
    "mixed, 30 groups of 8 counts, overdispersed": (overdispersed, 30, 8, 20, 0.1, 0),
    "mixed with a slope, 30 groups of 8 counts, overdispersed": (
        overdispersed,
        30,
        8,
        20,
        0.1,
        0.3,
    ),
    "mixed with a slope, 30 groups of 8 counts": (overdispersed, 30, 8, 20, 0, 0.3),
    "nested, 8 groups of 10 of 4": (two_factors, nested, (8, 10, 4), 1.0, 1.0),
    "nested, 8 groups of 6 of 20": (two_factors, nested, (8, 6, 20), 0.4, 0.7),
    "nested, 60 groups of 4 of 3": (two_factors, nested, (60, 4, 3), 1.0, 2.0),
    "crossed, 8 items by 60 subjects": (two_factors, crossed, (8, 60), 1.0, 1.0),
    "crossed, 8 items by 16 subjects": (two_factors, crossed, (8, 16), 0.5, 1.0),
    "crossed, 24 items by 30 subjects": (two_factors, crossed, (24, 30), 0.7, 1.5),
    "bootstrap of 8 items by 30 subjects": (two_factors, crossed, (8, 30), 1.0, 1.0, 199),
    "lapse rate, 360 trials": (psychometric, 40),
}
CASES = {design: functools.partial(cell, design, 1000, DESIGNS) for design in DESIGNS}
