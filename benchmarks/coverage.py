"""How often nominal 95% intervals hold the truth, in seeded simulations.

Each design makes one data set and says, for each method, whether its interval covered. A data set
that a method refuses, as every method but Firth's does a separated one, is counted apart.
Clustered outcomes are tied by a Gaussian copula, which leaves the logistic model true for each row.
"""

import functools
import zlib
from collections import defaultdict

import numpy as np
from scipy.special import chdtrc, expit, ndtr, ndtri

import jaxlogit as jl

DATA_SETS, RESAMPLES, TRUTH = 2000, 499, 0.7
NODES, MASSES = np.polynomial.hermite_e.hermegauss(80)


def holds(table, truth=TRUTH, row=1):
    """None if there is no interval."""
    lower, upper = table["lower"].iloc[row], table["upper"].iloc[row]
    return None if np.isnan(lower) or np.isnan(upper) else bool(lower <= truth <= upper)


def resample(fit, rng, **options):
    return fit.bootstrap(RESAMPLES, seed=int(rng.integers(2**31)), **options)


def by_bootstrap(boot, truth=TRUTH):
    return {
        "**BCa**": holds(boot.conf_int(), truth),
        "percentile": holds(boot.conf_int("percentile"), truth),
    }


def draw(rng, n, terms, intercept, slope=TRUTH, binary=False):
    """The slope of interest, one other that matters, and noise."""
    X = rng.normal(size=(n, terms))
    X[:, 0] = np.arange(n) % 2 if binary else X[:, 0]
    return X, expit(intercept + slope * X[:, 0] + 0.5 * X[:, 1])


def independent(rng, n, terms, intercept=-0.5, slope=TRUTH, binary=False):
    X, chance = draw(rng, n, terms, intercept, slope, binary)
    fit = jl.fit(X, rng.random(n) < chance)
    return {"**default**": holds(fit.conf_int(), slope)} | by_bootstrap(resample(fit, rng), slope)


def ten_slopes(rng, n, terms, loss="logistic"):
    """Ten slopes of 1 on the latent scale, whose error has the logistic's spread, and noise."""
    X = rng.normal(size=(n, terms))
    noise = rng.normal(0, 1.7, n) if loss == "probit" else rng.logistic(size=n)
    cuts = [-1, 1] if loss in ("ordinal", "softmax") else [0]
    return X, np.digitize(X[:, :10].sum(axis=1) + noise, cuts)


def many_terms(rng, n, terms, loss="logistic"):
    X, y = ten_slopes(rng, n, terms, loss)
    fit, truth = jl.fit(X, y, loss=loss), 1 / 1.7 if loss == "probit" else 1
    found = {
        "**default**": holds(fit.conf_int(terms="x0"), truth, 0),
        "plain Wald": holds(fit.conf_int("wald", terms="x0"), truth, 0),
    }
    return found | {"**test of noise**": fit.p_values.iloc[-1] > 0.05}


def tests_with_many_terms(rng, n, terms, dropped, loss="logistic"):
    """Whether tests at 5% keep the true hypothesis that the last terms are noise."""
    X, y = ten_slopes(rng, n, terms, loss)
    fit, names = jl.fit(X, y, loss=loss), [f"x{j}" for j in range(terms - dropped, terms)]
    test = fit.compare(jl.fit(X[:, :-dropped], y, loss=loss))
    p = {"**LR**": test["p"], "plain χ²": chdtrc(dropped, test["chi2"])}
    return {k: v > 0.05 for k, v in (p | {"**Wald**": fit.joint_test(names)["p"]}).items()}


def test_among_noise(rng, n, terms, dropped):
    """No term matters, so the estimate has little bias."""
    X, y = rng.normal(size=(n, terms)), rng.random(n) < 0.5
    test = jl.fit(X, y).compare(jl.fit(X[:, :-dropped], y))
    return {"**LR**": test["p"] > 0.05, "plain χ²": chdtrc(dropped, test["chi2"]) > 0.05}


def profiles_with_many_terms(rng, n, terms):
    X, y = ten_slopes(rng, n, terms)
    fits = {"**Firth's profile**": jl.fit(X, y, penalty=jl.Firth()), "profile": jl.fit(X, y)}
    return {k: holds(fit.conf_int("profile", terms="x0"), 1, 0) for k, fit in fits.items()}


def factor_tests(rng, n, levels):
    """Whether tests at 5% keep the true hypothesis that a factor has no effect."""
    X, chance = draw(rng, n, 2, -0.5)
    data = {"x": X[:, 0], "w": X[:, 1], "f": np.arange(n) % levels, "y": rng.random(n) < chance}
    fit = jl.fit("y ~ x + w + C(f)", data)
    tests = {"**LR**": fit.lr_tests(), "**Wald**": fit.wald_tests()}
    kept = {name: table.loc["C(f)", "p"] > 0.05 for name, table in tests.items()}
    return kept | {"plain χ²": chdtrc(levels - 1, tests["**LR**"].loc["C(f)", "chi2"]) > 0.05}


def beta_binomial(rng, n, trials, correlation):
    """With no number of `trials`, they are lognormal about 20."""
    X = np.linspace(-1.5, 1.5, n)[:, None]
    chance = expit(-0.3 + TRUTH * X[:, 0])
    if correlation:
        chance = rng.beta(*np.array([chance, 1 - chance]) * (1 / correlation - 1))
    trials = np.full(n, trials) if trials else 2 + rng.lognormal(3, 1, n).astype(int)
    return X, rng.binomial(trials, chance), trials


def overdispersed(rng, n, trials, correlation):
    X, y, trials = beta_binomial(rng, n, trials, correlation)
    kinds = {"**default**": None, "model": "model", "quasi": "quasi"}
    return {k: holds(jl.fit(X, y, trials=trials, cov=cov).conf_int()) for k, cov in kinds.items()}


def overdispersed_sample(rng, n, trials, correlation):
    X, y, trials = beta_binomial(rng, n, trials, correlation)
    fit = functools.partial(jl.fit, X, y, trials=trials, sampling_weights=rng.lognormal(0, 0.5, n))
    return {
        "**weights**": holds(fit().conf_int()),
        "**and strata**": holds(fit(strata=np.arange(n) % 4).conf_int()),
    }


def counts(rng, n, shape):
    """Negative binomial counts or, with no `shape`, Poisson ones."""
    X = rng.normal(size=(n, 1))
    frailty = rng.gamma(shape, 1 / shape, n) if shape else 1
    y = rng.poisson(np.exp(0.5 + TRUTH * X[:, 0]) * frailty)
    kinds = {"**CR3**": None, "HC0": "HC0"}
    return {k: holds(jl.fit(X, y, loss="poisson", cov=cov).conf_int()) for k, cov in kinds.items()}


def crossed(rng, n_subjects, n_items):
    """Every subject answers every item, and half of the subjects are treated."""
    subject, item = np.divmod(np.arange(n_subjects * n_items), n_items)
    shared = rng.normal(size=n_subjects)[subject] + rng.normal(size=n_items)[item]
    uniform = ndtr(np.sqrt(0.2) * shared + np.sqrt(0.6) * rng.normal(size=len(item)))
    data = {"subject": subject, "item": item, "t": subject % 2}
    data["y"] = uniform < expit(-0.5 + TRUTH * data["t"])
    kinds = {"**CR2**": ["subject", "item"], "pasted": "subject:item"}
    return {k: holds(jl.fit("y ~ t", data, cluster=c).conf_int()) for k, c in kinds.items()}


def other_schemes(rng, n, terms, kind):
    X, chance = draw(rng, n, terms, -0.5)
    return by_bootstrap(resample(jl.fit(X, rng.random(n) < chance), rng, kind=kind))


def firth(rng, n, terms, intercept, binary=False):
    X, chance = draw(rng, n, terms, intercept, binary=binary)
    return {"**profile**": holds(jl.fit(X, rng.random(n) < chance, penalty=jl.Firth()).conf_int())}


def correlated(rng, cluster, chance, correlation=0.2):
    shared, own = rng.normal(size=cluster.max() + 1)[cluster], rng.normal(size=len(cluster))
    return ndtr(np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * own) < chance


def by_sandwich(rng, X, y, resampled, **design):
    fit = jl.fit(X, y, **design)
    plain = jl.fit(X, y, cov="HC0", init=fit.coef.to_numpy(), **design)
    wald = {"**CR2**": holds(fit.conf_int()), "HC0": holds(plain.conf_int())}
    return wald | (by_bootstrap(resample(fit, rng)) if resampled else {})


def clustered(rng, n_clusters, treated, resampled=False):
    """Lognormal sizes about 15. `treated` clusters are exposed, or with None each row is apart."""
    cluster = np.repeat(np.arange(n_clusters), 2 + rng.lognormal(2.3, 0.8, n_clusters).astype(int))
    X = rng.normal(size=(len(cluster), 2))
    X[:, 0] = X[:, 0] if treated is None else cluster < treated
    y = correlated(rng, cluster, expit(-0.7 + X @ [TRUTH, 0.5]))
    return by_sandwich(rng, X, y, resampled, cluster=cluster)


def weighted(rng, n, terms, spread, resampled=False):
    X, chance = draw(rng, n, terms, -0.5)
    return by_sandwich(
        rng, X, rng.random(n) < chance, resampled, sampling_weights=rng.lognormal(0, spread, n)
    )


def weighted_trials(rng, n):
    X, trials = np.linspace(-1.5, 1.5, n)[:, None], np.full(n, 30)
    y = rng.binomial(trials, expit(-0.5 + TRUTH * X[:, 0]))
    return by_sandwich(rng, X, y, False, trials=trials, sampling_weights=rng.lognormal(0, 0.5, n))


def stratified(rng, n_strata, each):
    cluster = np.arange(n_strata * each * 10) // 10
    X = rng.normal(size=(len(cluster), 2))
    X[:, 0] = rng.normal(size=n_strata * each)[cluster]
    fit = jl.fit(X, correlated(rng, cluster, expit(-0.5 + X @ [TRUTH, 0.5])), cluster=cluster)
    return by_bootstrap(resample(fit, rng, strata=cluster // each))


def survey(rng, n_strata, each, size, spread):
    """Clusters of `size` rows share a lognormal weight, and half of their exposure's variance."""
    cluster = np.arange(n_strata * each * size) // size
    X = rng.normal(size=(len(cluster), 2))
    X[:, 0] = (X[:, 0] + rng.normal(size=n_strata * each)[cluster]) / np.sqrt(2)
    y, w = (
        correlated(rng, cluster, expit(-0.5 + X @ [TRUTH, 0.5])),
        rng.lognormal(0, spread, n_strata * each),
    )
    design = {"strata": cluster // each, "cluster": cluster, "sampling_weights": w[cluster]}
    fit, corrected = (jl.fit(X, y, cov=cov, **design) for cov in (None, "CR2"))
    return {"**survey**": holds(fit.conf_int()), "CR2": holds(corrected.conf_int())}


def joint(rng, n_clusters):
    """Whether a test at 5% keeps the true hypothesis that four arms of clusters are alike."""
    cluster = np.repeat(np.arange(n_clusters), 2 + rng.lognormal(2.3, 0.8, n_clusters).astype(int))
    X, y = cluster[:, None] % 4 == np.arange(1, 4), correlated(rng, cluster, 0.4)
    p = [
        jl.fit(X, y, cluster=cluster, cov=c).joint_test(["x0", "x1", "x2"])["p"]
        for c in ("CR2", "HC0")
    ]
    return {
        name: None if np.isnan(v) else v > 0.05
        for name, v in zip(("**CR2**", "HC0"), p, strict=True)
    }


def penalised(rng, n, terms, penalty):
    X, chance = draw(rng, n, terms, -0.5)
    # Debiased limits do not depend on the resamples, so one is enough.
    boot = jl.fit(X, rng.random(n) < chance, penalty=penalty).bootstrap(1)
    return {"**debiased**": holds(boot.conf_int())}


def effects(rng, n, slope):
    X = np.column_stack([rng.random(n) < 0.5, rng.normal(size=n)])
    fit = jl.fit(X, rng.random(n) < expit(-0.5 + X @ [1.5, slope]))
    chances = expit(-0.5 + np.array([[0], [1.5]]) + slope * NODES)
    risks = chances @ MASSES / MASSES.sum()
    effect = slope * np.mean(chances * (1 - chances) @ MASSES) / MASSES.sum()
    covered = {}
    for name, source, fixed in (
        ("**Wald**", fit, False),
        ("fixed covariates", fit, True),
        ("**BCa**", resample(fit, rng), False),
    ):
        found = source.risks("x0", fixed_covariates=fixed)
        slopes = source.marginal_effects("x1", fixed_covariates=fixed)
        covered[f"risk, {name}"] = holds(found.risks, risks[1])
        covered[f"difference, {name}"] = holds(found.differences, risks[1] - risks[0], 0)
        covered[f"slope, {name}"] = holds(slopes, effect, 0)
    return covered


def auc(rng, events, others, truth):
    y = np.arange(events + others) < events
    p = expit(rng.normal(size=len(y)) + y * np.sqrt(2) * ndtri(truth))
    found = (jl.evaluate(y, p, auc_method=method).auc_interval for method in ("logit", "delong"))
    return {
        name: a <= truth <= b for name, (a, b) in zip(("**logit**", "DeLong"), found, strict=True)
    }


def resampled_with_many_terms(rng, n, terms, n_real, n_clusters=None):
    """Half of each term's variance is shared within any clusters."""
    X, cluster = rng.normal(size=(n, terms)), None
    if n_clusters:
        cluster = np.arange(n) % n_clusters
        X = (X + rng.normal(size=(n_clusters, terms))[cluster]) / np.sqrt(2)
    chance = expit(TRUTH * X[:, :n_real].sum(axis=1))
    y = rng.random(n) < chance if cluster is None else correlated(rng, cluster, chance)
    boot = resample(jl.fit(X, y, cluster=cluster), rng)
    return {"**bootstrap's default**": holds(boot.conf_int()), "BCa": holds(boot.conf_int("bca"))}


def separated_ridge(rng, n, slope):
    """An exposure of one row in five, under which nearly all have the event."""
    X = np.column_stack([np.arange(n) % 5 == 0, rng.normal(size=n)])
    fit = jl.fit(X, rng.random(n) < expit(X @ [slope, 0.5]), penalty=jl.L2(0.01))
    return {"**debiased**": holds(fit.bootstrap(1).conf_int(), slope)}


def weighted_scores(rng, n, spread):
    """Calibrated predictions with an AUC of 0.75. Events are drawn at twice the others' rate."""
    y, gap = rng.random(n) < 1 / 3, np.sqrt(2) * ndtri(0.75)
    p = expit(np.log(1 / 4) + gap * (rng.normal(size=n) + gap * (y - 0.5)))
    weights = 1000 * rng.lognormal(0, spread, n) * (2 - y)
    table = jl.evaluate(y, p, sampling_weights=weights).table
    truths = {"auc": 0.75, "calibration_slope": 1, "calibration_in_the_large": 0}
    truths["observed_over_expected"] = 1
    return {f"**{k}**": holds(table.loc[[k]], truth, 0) for k, truth in truths.items()}


def separated_statistic(rng, n):
    """jl.bootstrap of an odds ratio whose resamples are often separated."""
    exposed = np.arange(n) % 4 == 0
    rows = np.column_stack([exposed, rng.random(n) < expit(1.5 * exposed)])
    boot = jl.bootstrap(
        lambda r: jl.fit(r[:, :1], r[:, 1]), rows, 199, seed=int(rng.integers(2**31))
    )
    return {"**BCa**": holds(boot.conf_int(), 1.5)}


def rare_variant(rng, n, cases, carriers, slope=TRUTH):
    """One fit of a scan. The chance of being a case is about cases / n without the variant."""
    x = (np.arange(n) < carriers) * 1.0
    y = rng.random(n) < expit(np.log(cases / (n - cases)) + slope * x)
    fits = jl.fit_many(x[None, :, None], y)
    limits = {"**fit_many**": fits.conf_int(), "Wald": fits.conf_int("wald")}
    return {k: holds(table.xs("x0", axis=1, level=1), slope, 0) for k, table in limits.items()}


DESIGNS = {
    "30 rows, 2 terms": (independent, 30, 2),
    "100 rows, 2 terms, slope 2": (independent, 100, 2, -0.5, 2.0),
    "100 rows, 10 terms": (independent, 100, 10),
    "200 rows, 20 terms": (independent, 200, 20),
    "200 rows, 5% events, binary exposure": (independent, 200, 2, -3.4, TRUTH, True),
    "1000 rows, 2% events, 5 terms": (independent, 1000, 5, -4.25),
    **{f"{n} rows, {k} terms": (many_terms, n, k) for n, k in ((400, 60), (1300, 60), (1000, 200))},
    "probit, 400 rows, 60 terms": (many_terms, 400, 60, "probit"),
    "ordinal, 300 rows, 30 terms": (many_terms, 300, 30, "ordinal"),
    **{
        f"test of {dropped}, {loss}, {n} rows, {k} terms": (
            tests_with_many_terms,
            n,
            k,
            dropped,
            loss,
        )
        for n, k, dropped, loss in (
            (400, 60, 1, "logistic"),
            (400, 60, 10, "logistic"),
            (400, 60, 10, "probit"),
            (300, 30, 5, "ordinal"),
            (300, 20, 5, "softmax"),
        )
    },
    "test of 10, all noise, 400 rows, 40 terms": (test_among_noise, 400, 40, 10),
    "profiles, 200 rows, 25 terms": (profiles_with_many_terms, 200, 25),
    "a factor of 10 levels, 150 rows": (factor_tests, 150, 10),
    **{
        f"{n} rows of {trials} trials, correlation {rho}": (overdispersed, n, trials, rho)
        for n, trials in ((20, 50), (60, 10), (8, 50))
        for rho in (0, 0.01, 0.03, 0.1)
    },
    "30 rows of uneven trials, correlation 0.1": (overdispersed, 30, None, 0.1),
    **{
        f"{n} sampled rows of 50 trials, correlation {rho}": (overdispersed_sample, n, 50, rho)
        for n in (20, 60)
        for rho in (0, 0.01, 0.1)
    },
    "30 Poisson counts": (counts, 30, None),
    "30 overdispersed counts": (counts, 30, 2),
    "20 subjects crossed with 20 items": (crossed, 20, 20),
    "Bayesian, 50 rows": (other_schemes, 50, 2, "bayesian"),
    "parametric, 50 rows": (other_schemes, 50, 2, "parametric"),
    "15 strata of 2 clusters": (stratified, 15, 2),
    **{
        f"{g} clusters, half treated": (clustered, g, g // 2, g in (6, 40)) for g in (6, 10, 20, 40)
    },
    "40 clusters, 5 treated": (clustered, 40, 5, True),
    "10 clusters, slope within them": (clustered, 10, None),
    "uneven weights, 200 rows": (weighted, 200, 2, 1.0),
    "very uneven weights, 200 rows, 5 terms": (weighted, 200, 5, 1.5, True),
    "very uneven weights, 1000 rows": (weighted, 1000, 2, 1.5),
    "weights with trials, 4 rows": (weighted_trials, 4),
    "joint test, 4 arms of 5 clusters": (joint, 20),
    "survey, 15 strata of 2 clusters": (survey, 15, 2, 10, 0.5),
    "survey, 4 strata of 50 rows, uneven weights": (survey, 4, 50, 1, 1.0),
    "Firth, 80 rows, 9% events": (firth, 80, 2, -2.8, True),
    "lasso, 100 rows, 30 terms": (penalised, 100, 30, jl.L1(0.05)),
    "ridge, 200 rows, 5 terms": (penalised, 200, 5, jl.L2(0.2)),
    "effects, 300 rows, slope 3": (effects, 300, 3.0),
    "AUC 0.75, 10 events in 100": (auc, 10, 90, 0.75),
    "AUC 0.9, 10 events in 100": (auc, 10, 90, 0.9),
    "AUC 0.95, 25 events in 200": (auc, 25, 175, 0.95),
    "bootstrap, 400 rows, 60 terms": (resampled_with_many_terms, 400, 60, 10),
    "bootstrap, 300 rows, 30 terms": (resampled_with_many_terms, 300, 30, 8),
    "bootstrap, 400 rows in 80 clusters, 40 terms": (resampled_with_many_terms, 400, 40, 10, 80),
    "ridge, 60 rows, often separated": (separated_ridge, 60, 3.0),
    "scores with survey weights, 500 rows": (weighted_scores, 500, 0.5),
    "scores with uneven survey weights, 200 rows": (weighted_scores, 200, 1.0),
    "a statistic with separated resamples, 80 rows": (separated_statistic, 80),
    "1000 rows, 50 cases, 10 carriers": (rare_variant, 1000, 50, 10),
    "1000 rows, 50 cases, 40 carriers": (rare_variant, 1000, 50, 40),
}


def coverage(design, data_sets=DATA_SETS, designs=DESIGNS):
    """The share of intervals that covered, by method, and how many data sets were refused."""
    (simulate, *arguments), rng = (
        designs[design],
        np.random.default_rng(zlib.crc32(design.encode())),
    )
    covered, refused = defaultdict(list), 0
    for _ in range(data_sets):
        try:
            found = simulate(rng, *arguments)
        except (jl.SeparationError, jl.DataError):
            refused += 1
            continue
        for method, hit in found.items():
            covered[method] += [] if hit is None else [hit]
    return {method: float(np.mean(hits)) for method, hits in covered.items()}, refused


def cell(design, data_sets=DATA_SETS, designs=DESIGNS):
    shares, refused = coverage(design, data_sets, designs)
    return {"refused": refused} | {method: f"{share:.1%}" for method, share in shares.items()}


CASES = {design: functools.partial(cell, design) for design in DESIGNS}
