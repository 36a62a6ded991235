"""Every public feature beside its fastest peer, on shapes that are drawn afresh, the worst first.

This is a survey, to find what is slow: peers run at fixed settings, which a row names where they
are not the defaults. `BENCHMARK_SEED` repeats the shapes of a run. With `--case "ten times"`, each
feature runs alone on ten times the rows of its large case, with its peak memory. R's packages,
adelie and skglm are peers where they are installed.
"""

import functools
import importlib.util
import os
import subprocess
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
from glum import GeneralizedLinearRegressor
from scipy.special import expit
from sklearn import linear_model
from sklearn.feature_extraction.text import TfidfVectorizer

import jaxlogit as jl
from benchmarks import problems
from benchmarks.analyses import three_scores
from benchmarks.bootstrap import statsmodels_refit
from benchmarks.measure import against, duration, fastest, in_r, once, peak_memory
from jaxlogit.sklearn import LogisticRegression

USUAL = "small and large"
SEED = int(os.environ.get("BENCHMARK_SEED", np.random.default_rng().integers(10**6)))
FOLDER = tempfile.TemporaryDirectory()
FEATURES = {}
TERMS = "x0 + x1 + x2 + x3 + arm"
FORMULA = f"y ~ {TERMS}"
Peer = linear_model.LogisticRegression


@dataclass
class Share:
    """A peer that is timed on part of the work."""

    function: object
    share: float


class R:
    def __init__(self, call, package="stats", setup="", share=1.0, **tables):
        self.call, self.share, self.tables = call, share, tables
        self.setup = f'library("{package}")\n{setup}'


def feature(name, small, large):
    """Register `job(rows, rng)`, which gives jaxlogit's call and its peers by name."""
    return lambda job: FEATURES.setdefault(name, (job, small, large))[0]


def table(n, rng):
    X, group = rng.normal(size=(n, 4)), np.arange(n) // 8
    arm, site = rng.integers(0, 2, n), rng.integers(0, 40, n)
    z = (
        X @ [0.6, -0.4, 0.2, 0]
        + arm / 2
        + rng.normal(size=n // 8 + 1)[group]
        + rng.logistic(size=n)
    )
    outcomes = {"y": (z > 0.5) * 1, "grade": np.digitize(z, [-1, 0.5, 2])}
    others = {"arm": arm, "home": group, "site": site, "w": rng.lognormal(0, 0.5, n)}
    return pd.DataFrame(X).add_prefix("x").assign(**outcomes, **others)


def logit(d, **options):
    return sm.Logit.from_formula(FORMULA, d).fit(disp=False, **options)


def formula_fit(name, sizes, formula=FORMULA, python=None, r=None, package="stats", **options):
    @feature(name, *sizes)
    def job(n, rng):
        d = table(n, rng)
        peers = {"statsmodels": python and (lambda: python(d).bse), "R": r and R(r, package, d=d)}
        return lambda: jl.fit(formula, d, **options).se, peers


def after_a_fit(name, sizes, ours, python=None, r=None, package="stats", share=1.0):
    @feature(name, *sizes)
    def job(n, rng):
        d, setup = table(n, rng), f"fit <- glm({FORMULA}, binomial, d)"
        fits, other = iter([jl.fit(FORMULA, d) for _ in range(3)]), logit(d)
        peers = {"statsmodels": python and Share(lambda: python(other, d), share)}
        peers["R"] = r and R(r, package, setup, share, d=d)
        return lambda: ours(next(fits), d), peers  # a fit remembers what it has been asked


def heteroskedastic(z, y, log_scale):
    import jax.numpy as jnp

    return jl.losses.probit(z / jnp.exp(log_scale), y)


LARGE, MEDIUM = (600, 100_000), (600, 10_000)
formula_fit("a formula fit", LARGE, python=logit)
formula_fit(
    "probit",
    LARGE,
    python=lambda d: sm.Probit.from_formula(FORMULA, d).fit(disp=False),
    loss="probit",
)
formula_fit(
    "softmax",
    LARGE,
    f"grade ~ {TERMS}",
    lambda d: sm.MNLogit.from_formula(f"grade ~ {TERMS}", d).fit(disp=False),
    loss="softmax",
)
formula_fit(
    "splines",
    LARGE,
    "y ~ bs(x0, df=5) * arm",
    lambda d: sm.Logit.from_formula("y ~ bs(x0, df=5) * arm", d).fit(disp=False),
)
formula_fit(
    "clustered errors, CR2 against HC1",
    LARGE,
    python=lambda d: logit(d, cov_type="cluster", cov_kwds={"groups": d.site}),
    cluster="site",
)
formula_fit(
    "a survey",
    LARGE,
    r=f"svyglm({FORMULA}, svydesign(~site, weights = ~w, data = d), family = quasibinomial)",
    package="survey",
    cluster="site",
    sampling_weights="w",
)
formula_fit(
    "ordinal",
    MEDIUM,
    f"grade ~ {TERMS}",
    r=f"clm(factor(grade) ~ {TERMS}, data = d)",
    package="ordinal",
    loss="ordinal",
)
formula_fit(
    "conditional",
    MEDIUM,
    r=f"clogit({FORMULA} + strata(home), d)",
    package="survival",
    loss="conditional",
    within="home",
)
formula_fit(
    "a random intercept, against Laplace",
    (600, 4000),
    f"{FORMULA} + (1 | home)",
    r=f"glmer({FORMULA} + (1 | home), d, binomial)",
    package="lme4",
)
formula_fit(
    "a loss with a further predictor",
    MEDIUM,
    r=f"clm(factor(y) ~ {TERMS}, scale = ~x1, data = d, link = 'probit')",
    package="ordinal",
    loss=heteroskedastic,
    parameters={"log_scale": "0 + x1"},
)

after_a_fit("summary", LARGE, lambda fit, d: str(fit), lambda fit, d: str(fit.summary()))
after_a_fit("profile intervals", MEDIUM, lambda fit, d: fit.conf_int("profile"), r="confint(fit)")
after_a_fit("LR tests", LARGE, lambda fit, d: fit.lr_tests(), r='drop1(fit, test = "LRT")')
after_a_fit(
    "Wald tests",
    LARGE,
    lambda fit, d: fit.wald_tests(),
    lambda fit, d: fit.wald_test_terms(scalar=True),
)
after_a_fit(
    "a contrast",
    LARGE,
    lambda fit, d: fit.contrast({"x0": 1, "arm": -1}),
    lambda fit, d: fit.t_test("x0 - arm").summary_frame(),
)
after_a_fit(
    "predictions", LARGE, lambda fit, d: fit.predict_proba(d), lambda fit, d: fit.predict(d)
)
after_a_fit(
    "predictions with intervals",
    LARGE,
    lambda fit, d: fit.predict_interval(d),
    lambda fit, d: fit.get_prediction(d).summary_frame(),
)
after_a_fit(
    "marginal effects",
    LARGE,
    lambda fit, d: fit.marginal_effects(),
    lambda fit, d: fit.get_margeff(dummy=True).conf_int(),
)
after_a_fit(
    "risks",
    MEDIUM,
    lambda fit, d: fit.risks("arm"),
    r='avg_predictions(fit, variables = "arm")',
    package="marginaleffects",
)
after_a_fit(
    "influence",
    LARGE,
    lambda fit, d: fit.influence(),
    lambda fit, d: fit.get_influence().summary_frame(),
)
after_a_fit(
    "validate",
    MEDIUM,
    lambda fit, d: fit.validate(200),
    r=f"validate(lrm({FORMULA}, d, x = TRUE, y = TRUE), B = 10)",
    package="rms",
    share=0.05,
)
after_a_fit(
    "save and load",
    LARGE,
    lambda fit, d: (fit.save(scratch("m.json")), jl.load(scratch("m.json"))),
    lambda fit, d: (fit.save(scratch("m.pickle")), sm.load(scratch("m.pickle"))),
)


def scratch(name):
    return str(Path(FOLDER.name, name))


@feature("Firth, with its summary", 200, 1500)
def firth(n, rng):
    X, y = problems.standard(n, rng.integers(15, 30) if n > 500 else 5, SEED)
    peers = {"logistf": R("logistf(y ~ X)", "logistf", X=X, y=y)}
    return lambda: str(jl.fit(X, y, penalty=jl.Firth())), peers


@feature("a factor with a level for each 60 rows", 6000, 100_000)
def many_levels(n, rng):
    d = table(n, rng).assign(level=pd.Categorical(np.arange(n) % min(n // 60, 5000)))
    glum = GeneralizedLinearRegressor(family="binomial", alpha=0, drop_first=True)
    peers = {"glum, no errors": lambda: glum.fit(d[["x0", "x1", "level"]], d.y)}
    return lambda: jl.fit("y ~ x0 + x1 + level", d).se, peers


@feature("crude and adjusted odds ratios", *LARGE)
def odds_table(n, rng):
    d, sides = table(n, rng), [TERMS, *TERMS.split(" + ")]

    def peer():
        return [sm.Logit.from_formula(f"y ~ {s}", d).fit(disp=False).conf_int() for s in sides]

    return lambda: str(jl.odds_ratio_table(FORMULA, d)), {"statsmodels": peer}


@feature("pooling 10 imputations", *MEDIUM)
def pooling(n, rng):
    tables = [(d := table(n, rng)), *(d.assign(x3=rng.normal(size=n)) for _ in range(9))]
    peer = R(f"summary(pool(lapply(1:10, \\(i) glm({FORMULA}, binomial, d))))", "mice", d=d)
    return lambda: jl.pool([jl.fit(FORMULA, d) for d in tables]).conf_int(), {"mice": peer}


@feature("fit_many, 200 rows each", 20_000, 600_000)
def many_fits(n, rng):
    d = table(n, rng).assign(part=np.arange(n) % (n // 200))
    parts = [d[d.part == k] for k in range(30)]
    parts = [(p.y.to_numpy(), problems.with_ones(p[TERMS.split(" + ")])) for p in parts]
    loop = Share(lambda: [sm.Logit(*p).fit(disp=False).bse for p in parts], 30 / (n // 200))
    return lambda: jl.fit_many(FORMULA, d, by="part").se, {"statsmodels": loop}


def bootstrap(name, sizes, n_resamples, make, penalty, refit):
    @feature(f"{n_resamples} resamples of {name}", *sizes)
    def job(n, rng):
        X, y = make(n, rng)
        fit, draws = jl.fit(X, y, penalty=penalty), rng.integers(0, n, (10, n))
        loop = Share(lambda: [refit(X, y, rows, fit) for rows in draws], 10 / n_resamples)
        return lambda: fit.bootstrap(n_resamples), {"a loop": loop}


def dense(low, high, **options):
    return lambda n, rng: problems.correlated(
        n, rng.integers(low, high), scaled=True, seed=SEED, **options
    )


def texts(n, rng):
    documents, y = problems.documents(n, n * rng.integers(2, 5), SEED)
    return TfidfVectorizer().fit_transform(documents), y


def by_statsmodels(X, y, rows, fit):
    return statsmodels_refit(problems.with_ones(X), y, rows, fit.coef.to_numpy(), 1e-3)


def by_scikit_learn(alpha, **options):
    return lambda X, y, rows, _: Peer(C=1 / alpha / len(y), **options).fit(X[rows], y[rows])


LIBLINEAR = {"solver": "liblinear", "l1_ratio": 1, "tol": 1e-6}
bootstrap("a fit", MEDIUM, 2000, dense(5, 20), None, by_statsmodels)
bootstrap(
    "a lasso", (400, 5000), 500, dense(20, 40), jl.L1(0.01), by_scikit_learn(0.01, **LIBLINEAR)
)
bootstrap("a sparse ridge", (500, 2000), 100, texts, jl.L2(1e-3), by_scikit_learn(1e-3, tol=1e-7))


@feature("a bootstrap of any statistic", *MEDIUM)
def statistic(n, rng):
    d = table(n, rng)
    loop = {"a loop": lambda: [d.sample(frac=1, replace=True).x0.median() for _ in range(200)]}
    return lambda: jl.bootstrap(lambda rows: rows.x0.median(), d, 200), loop


def path(name, sizes, shape):
    @feature(f"a cross-validated lasso path, {name}", *sizes)
    def job(size, rng):
        X, _ = problems.correlated(*shape(size, rng), scaled=True, seed=SEED)
        y, peers = problems.outcomes(rng, X[:, :15]), {}
        call = 'cv.glmnet(X, y, family = "binomial", nfolds = 5, standardize = FALSE, thresh = %s)'
        # Its default leaves errors near 5e-3, and 1e-12 near 5e-5.
        peers |= {f"glmnet {t}": R(call % t, "glmnet", X=X, y=y) for t in ("1e-7", "1e-12")}
        if importlib.util.find_spec("adelie"):
            peers["adelie"] = functools.partial(by_adelie, np.asfortranarray(X), y)
        return lambda: jl.fit_path(X, y, standardize=False), peers


def by_adelie(X, y):
    import adelie

    ratio = 0.01 if len(X) < X.shape[1] else 1e-4
    adelie.cv_grpnet(X, adelie.glm.binomial(y), min_ratio=ratio, n_folds=5, progress_bar=False)


path(
    "tall",
    (500, 7000),
    lambda n, rng: (n, rng.integers(15, 30) if n < 1000 else rng.integers(100, 180)),
)
path("wide (the size is its columns)", (600, 4000), lambda p, rng: (rng.integers(120, 240), p))


@feature("a weak elastic net on collinear columns", 300, 700)
def collinear(n, rng):
    hidden = rng.normal(size=(n, 8))
    X = hidden[:, np.arange(min(n // 6, 500)) % 8]
    X, y = X + 0.01 * rng.normal(size=X.shape), problems.outcomes(rng, hidden)
    glum = GeneralizedLinearRegressor(family="binomial", alpha=1e-5, l1_ratio=0.5)
    return lambda: jl.fit(X, y, penalty=jl.ElasticNet(1e-5, 0.5)), {"glum": lambda: glum.fit(X, y)}


def estimator(name, sizes, make, solvers, **options):
    @feature(f"the estimator, {name}", *sizes)
    def job(n, rng):
        X, y = make(n, rng)
        models = {f"{s} {t:g}": Peer(solver=s, tol=t, max_iter=999, **options) for s, t in solvers}
        if options.get("l1_ratio") and importlib.util.find_spec("skglm"):
            from skglm import SparseLogisticRegression

            models["skglm 1e-7"] = SparseLogisticRegression(1 / options["C"] / n, tol=1e-7)
        peers = {name: functools.partial(model.fit, X, y) for name, model in models.items()}
        return lambda: LogisticRegression(**options).fit(X, y), peers


# At these tolerances the peers come within about 1e-4 of the largest coefficient.
SMOOTH = [("newton-cholesky", 1e-5), ("lbfgs", 1e-6)]
estimator("narrow", (700, 200_000), dense(5, 30), SMOOTH)
estimator("wide", (1000, 8000), dense(200, 500), SMOOTH)
estimator("softmax", (700, 40_000), dense(30, 70, n_classes=6), SMOOTH[1:])
estimator("sparse L2", (1000, 20_000), texts, [("lbfgs", 1e-7), ("liblinear", 1e-6)])
estimator("sparse L1", (1000, 20_000), texts, [("liblinear", 1e-6)], l1_ratio=1, C=3)


@feature("evaluate", 1000, 1_000_000)
def evaluation(n, rng):
    p = expit(rng.normal(size=n))
    y = (rng.random(n) < p) * 1
    return lambda: jl.evaluate(y, p), {"scikit-learn's three scores": lambda: three_scores(y, p)}


@feature("read_table", 1000, 300_000)
def reading(n, rng):
    table(n, rng).to_csv(path := scratch("rows.csv"), index=False)
    return lambda: jl.read_table(path), {"pandas": lambda: pd.read_csv(path)}


@feature("a fit to Parquet files", 20_000, 500_000)
def stream(n, rng):
    table(n, rng).to_parquet(path := scratch("rows.parquet"))
    peers = {"statsmodels, in memory": lambda: logit(pd.read_parquet(path))}
    return lambda: jl.fit(FORMULA, jl.ParquetFiles(path)), peers


def command(name, words, script):
    @feature(f"jaxlogit {name}, as a process", None, 20_000)
    def job(n, rng):
        d, rows, model = table(n, rng), scratch("rows.csv"), scratch("model")
        d.to_csv(rows, index=False)
        jl.fit(FORMULA, d).save(f"{model}.json")
        logit(d).save(f"{model}.pickle")
        start = f"import pandas as pd, statsmodels.api as sm; d = pd.read_csv({rows!r})"
        names = {"rows": rows, "model": model, "formula": FORMULA}
        ours = ["-m", "jaxlogit", name, *(word.format(**names) for word in words)]

        def run(*words):
            return lambda: subprocess.run([sys.executable, *words], check=True, capture_output=True)

        return run(*ours), {"a script": run("-c", f"{start}; print({script.format(**names)})")}


FIT, LOAD = (
    "sm.Logit.from_formula({formula!r}, d).fit()",
    "sm.load({model!r} + '.pickle').predict(d)",
)
command("fit", ["{rows}", "{formula}"], f"{FIT}.summary()")
command("table", ["{rows}", "{formula}"], f"{FIT}.summary()")
command("many", ["{rows}", "{formula}", "site"], f"[{FIT}.bse for _, d in d.groupby('site')]")
command("predict", ["{model}.json", "{rows}", "--format", "csv"], f"{LOAD}.to_csv()")
command("evaluate", ["{model}.json", "{rows}"], f"((d.y - {LOAD}) ** 2).mean()")


def seconds_of(peer):
    if isinstance(peer, R):
        times = in_r([peer.call] * 2, peer.setup, **peer.tables)
        return None if times is None else times.min() / peer.share
    if isinstance(peer, Share):
        return seconds_of(peer.function) / peer.share
    return fastest(peer, seconds=0, least=2)


def drawn(name, size):
    rng = np.random.default_rng([SEED, list(FEATURES).index(name), size])
    n = int(size * rng.uniform(0.75, 1.3))
    return n, *FEATURES[name][0](n, rng)


def survey():
    warnings.simplefilter("ignore")
    jl.fit(FORMULA, table(6000, np.random.default_rng(0)))  # a process's first fit starts JAX
    rows = []
    for name, (_, *sizes) in FEATURES.items():
        for size in filter(None, sizes):
            n, ours, peers = drawn(name, size)
            first, warm = once(ours)[0], fastest(ours, seconds=0, least=2)
            peers = {peer: seconds_of(job) for peer, job in peers.items() if job}
            gain = min(filter(None, peers.values()), default=np.inf) / warm
            cells = {"feature": name, "rows": f"{n:,}", "first call": duration(first)}
            rows.append((gain, cells | {"warm": duration(warm)} | against(warm, peers)))
    return [row | {"case": f"seed {SEED}"} for _, row in sorted(rows, key=lambda pair: pair[0])]


def ten_times(name):
    warnings.simplefilter("ignore")
    n, ours, _ = drawn(name, 10 * FEATURES[name][2])
    with peak_memory() as peak:
        seconds = once(ours)[0]
    memory = "" if name.startswith("jaxlogit") else f"{peak['extra'] / 1e6:,.0f} MB"
    return {"rows": f"{n:,}", "first call": duration(seconds), "extra memory": memory}


CASES = {USUAL: survey} | {
    f"ten times: {name}": functools.partial(ten_times, name) for name in FEATURES
}
