"""An analysis is made of first calls, so here each call runs once, on a shape new to its process.

Every process, R's too, first does the same job on another model. Times are medians over models.
"""

import functools
import subprocess
import sys
import warnings
from importlib.resources import files

import numpy as np
import psutil
import statsmodels.api as sm
from sklearn import linear_model, metrics
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import RFECV
from sklearn.pipeline import make_pipeline

import jaxlogit as jl
from benchmarks import problems
from benchmarks.bootstrap import statsmodels_refit
from benchmarks.measure import against, duration, fastest, in_r, once
from jaxlogit.sklearn import LogisticRegression

DATA = {name: getattr(jl.datasets, name)() for name in ("birthwt", "pima_test", "infert")}
DATA["pima_test"]["type"] = (DATA["pima_test"]["type"] == "Yes") * 1
# The first term of each is binary or continuous, and stands for the exposure.
MODELS = [
    ("low ~ smoke + age + lwt", "birthwt"),
    ("low ~ smoke + age + lwt + race + ptl + ht + ui", "birthwt"),
    ("type ~ ped + glu", "pima_test"),
    ("type ~ ped + npreg + glu + bp + bmi + age", "pima_test"),
    ("case ~ induced + spontaneous + age + parity", "infert"),
    ("case ~ induced + spontaneous + age + parity + education", "infert"),
]

PYTHON_ANALYSIS = """
import sys, jaxlogit as jl
for formula, path in zip(sys.argv[1::2], sys.argv[2::2]):
    fit = jl.fit(formula, jl.read_table(path))
    print(fit, fit.conf_int("profile"), fit.lr_tests(), fit.bootstrap(2000).conf_int("percentile"))
"""
R_ANALYSIS = """
given <- matrix(commandArgs(TRUE), 2)
for (i in seq_len(ncol(given))) {
  fit <- glm(given[1, i], binomial, read.csv(given[2, i], stringsAsFactors = TRUE))
  print(summary(fit)); print(confint(fit)); print(drop1(fit, test = "LRT"))
  X <- model.matrix(fit)
  refit <- function(X, rows) glm.fit(X[rows, ], fit$y[rows], start = coef(fit), family = binomial())
  draws <- boot::boot(X, function(X, rows) refit(X, rows)$coefficients, 2000)$t
  print(apply(draws, 2, quantile, c(0.025, 0.975), na.rm = TRUE))
}
"""


def whole_process():
    """Six models, each with its summary, profile intervals, LR tests and 2000 resamples."""
    folder = files("jaxlogit.datasets")
    arguments = [word for formula, name in MODELS for word in (formula, folder / f"{name}.csv")]

    def run(*command):
        return once(lambda: subprocess.run([*command, *arguments], check=True, capture_output=True))

    ours = min(run(sys.executable, "-c", PYTHON_ANALYSIS)[0] for _ in range(3))
    has_r = in_r(["0"], 'library("boot")') is not None
    return row(ours, {"R": run("Rscript", "-e", R_ANALYSIS)[0] if has_r else None})


def row(ours, peers):
    return {"jaxlogit": duration(ours)} | against(ours, peers)


def unseen(job, cases):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return np.median([once(functools.partial(job, *case))[0] for case in cases][1:])


def new_formula():
    rng = np.random.default_rng(0)
    cases = []
    for n in (150, 200, 500, 1100, 2300, 5000):
        for formula, name in MODELS[1::2]:
            cases.append((formula, DATA[name].sample(n, replace=True, random_state=rng)))

    def statsmodels(formula, table):
        return sm.Logit.from_formula(formula, table).fit(disp=False).bse

    calls = [f"summary(glm({formula}, binomial, d{i}))" for i, (formula, _) in enumerate(cases)]
    r = in_r(calls, **{f"d{i}": table for i, (_, table) in enumerate(cases)})
    peers = {"statsmodels": unseen(statsmodels, cases), "R": r if r is None else np.median(r[1:])}
    return row(unseen(lambda *case: jl.fit(*case).se, cases), peers)


def after_a_fit(ours, python=None, r=None, packages=(), share=1.0, peer="statsmodels"):
    """Each job takes a fit, its table and its exposure. Python's peer does `share` of the work."""
    cases = [(formula, DATA[name], formula.split()[2]) for formula, name in MODELS]
    peers = {}
    if python:
        fits = [(sm.Logit.from_formula(f, d).fit(disp=False), d, x) for f, d, x in cases]
        peers[peer] = unseen(python, fits) / share
    if r:
        setup = [f'library("{package}")' for package in packages]
        setup += [f"f{i} <- glm({f}, binomial, {name})" for i, (f, name) in enumerate(MODELS)]
        jobs = (f'job(f{i}, {name}, "{cases[i][2]}")' for i, (_, name) in enumerate(MODELS))
        times = in_r(jobs, "\n".join([*setup, f"job <- function(fit, d, x) {r}"]), **DATA)
        peers["R"] = times if times is None else np.median(times[1:])
    return row(unseen(ours, [(jl.fit(f, d), d, x) for f, d, x in cases]), peers)


def statsmodels_loop(fit, *_):
    X, y, rng = fit.model.exog, fit.model.endog, np.random.default_rng(0)
    for rows in rng.integers(0, len(y), (200, len(y))):
        statsmodels_refit(X, y, rows, fit.params.to_numpy(), 1e-3)


def three_scores(y, p):
    return metrics.roc_auc_score(y, p), metrics.log_loss(y, p), metrics.brier_score_loss(y, p)


def in_scikit_learn(job, *cases):
    """The peer's solvers stop at their default tolerance, which is far looser than jaxlogit's."""
    makers = {
        solver: functools.partial(linear_model.LogisticRegression, solver=solver)
        for solver in ("lbfgs", "liblinear")
    }
    peers = {name: unseen(job, [(make(), *c) for c in cases]) for name, make in makers.items()}
    return row(unseen(job, [(LogisticRegression(), *case) for case in cases]), peers)


def elimination():
    cases = [problems.correlated(n, p, scaled=True) for n, p in [(90, 3), (570, 30), (1300, 22)]]
    return in_scikit_learn(lambda model, X, y: RFECV(model).fit(X, y), *cases)


def tf_idf():
    cases = [problems.documents(n, words) for n, words in [(50, 99), (900, 1200), (4000, 20_000)]]
    return in_scikit_learn(lambda m, *data: make_pipeline(TfidfVectorizer(), m).fit(*data), *cases)


def large_first_call(function, n, p):
    function(*problems.correlated(3000, 7))
    X, y = problems.correlated(n, p, scaled=True)
    first, warm = once(lambda: function(X, y))[0], fastest(lambda: function(X, y))
    return {"first call": duration(first), "warm": duration(warm), "ratio": f"{first / warm:.2f}"}


def many_shapes():
    """A process aborts when it runs out of memory maps, and each compiled program holds some."""
    process, rng, rows = psutil.Process(), np.random.default_rng(0), []
    for count in range(1, 501):
        fit = jl.fit(*problems.standard(300 + 11 * count, rng.integers(1, 16), count))
        fit.conf_int("profile"), fit.bootstrap(20)
        if count in (50, 250, 500):
            maps = len(process.memory_maps(False)) if hasattr(process, "memory_maps") else ""
            memory = f"{process.memory_info().rss / 1e6:,.0f} MB"
            rows.append({"shapes so far": count, "memory": memory, "memory maps": maps})
    return rows


CASES = {
    "six models, as a process": whole_process,
    "2000 resamples": lambda: after_a_fit(
        lambda fit, *_: fit.bootstrap(2000), statsmodels_loop, share=0.1
    ),
    "a formula fit of 200 to 5000 rows": new_formula,
    "profile intervals and LR tests": lambda: after_a_fit(
        lambda fit, *_: (fit.conf_int("profile"), fit.lr_tests()),
        r='list(confint(fit), drop1(fit, test = "LRT"))',
    ),
    "risks": lambda: after_a_fit(
        lambda fit, d, x: fit.risks(x, [0, 1]),
        r="avg_predictions(fit, variables = setNames(list(0:1), x))",
        packages=["marginaleffects"],
    ),
    "marginal effects": lambda: after_a_fit(
        lambda fit, *_: fit.marginal_effects(),
        lambda fit, *_: fit.get_margeff(dummy=True).conf_int(),
        "avg_slopes(fit)",
        ["marginaleffects"],
    ),
    "a contrast": lambda: after_a_fit(
        lambda fit, d, x: fit.contrast({x: 2, "Intercept": 1}),
        lambda fit, d, x: fit.t_test(f"2 * {x} + Intercept").summary_frame(),
    ),
    "predictions with intervals": lambda: after_a_fit(
        lambda fit, d, _: fit.predict_interval(d),
        lambda fit, d, _: fit.get_prediction(d).summary_frame(),
        "predict(fit, d, se.fit = TRUE)",
    ),
    "influence": lambda: after_a_fit(
        lambda fit, *_: fit.influence(),
        lambda fit, *_: fit.get_influence().summary_frame(),
        "influence.measures(fit)",
    ),
    "validate, 200 resamples": lambda: after_a_fit(
        lambda fit, *_: fit.validate(200),
        r="validate(lrm(formula(fit), d, x = TRUE, y = TRUE), B = 200)",
        packages=["rms"],
    ),
    "evaluate": lambda: after_a_fit(
        lambda fit, d, _: jl.evaluate(
            d.filter(["low", "type", "case"]).squeeze(), fit.predict_proba()
        ),
        lambda fit, *_: three_scores(fit.model.endog, fit.predict()),
        "val.prob(fitted(fit), fit$y, pl = FALSE)",
        ["rms"],
        peer="scikit-learn",
    ),
    "RFECV": elimination,
    "a tf-idf pipeline": tf_idf,
    "large fit, 700,000 × 40": lambda: large_first_call(jl.fit, 700_000, 40),
    "large path, 9000 × 130": lambda: large_first_call(jl.fit_path, 9000, 130),
    "500 shapes": many_shapes,
}
