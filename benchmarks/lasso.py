"""Wide lassos at equal accuracy, on shapes that are drawn afresh. `BENCHMARK_SEED` repeats them.

A lasso has no standard errors, so accuracy is 1e-4 of the largest coefficient. jaxlogit's answer
stands for the exact one, and *optimality* checks it: the largest subgradient, as a share of alpha.
"""

import functools
import importlib.util
import os

import numpy as np
from scipy.special import expit
from sklearn.feature_extraction.text import TfidfVectorizer

import jaxlogit as jl
from benchmarks import problems
from benchmarks.measure import ACCURACY, against, at_its_best, duration, fastest, in_r, ratio
from jaxlogit.sklearn import LogisticRegression

SEED = int(os.environ.get("BENCHMARK_SEED", np.random.default_rng().integers(10**6)))

# It finds the loosest threshold at which the path of all the rows is accurate.
GLMNET = f"""
library("glmnet")
options <- list(X, y, family = "binomial", lambda = alphas, standardize = FALSE)
for (enough in 10^-(7:18)) {{
  found <- coef(do.call(glmnet, c(options, thresh = enough)))
  error <- if (ncol(found) == length(alphas)) max(abs(found - exact)) else Inf
  if (error <= {ACCURACY} * max(abs(exact))) break
}}
run <- function(thresh) do.call(cv.glmnet, c(options, nfolds = 5, thresh = thresh))
"""


def optimality(X, y, coef, alpha):
    residuals = (expit(X @ coef[1:] + coef[0]) - y) / len(y)
    slopes = X.T @ residuals + alpha * np.sign(coef[1:])
    return max(np.max(np.abs(slopes) - alpha * (coef[1:] == 0)), abs(residuals.sum())) / alpha


def path(rows, columns):
    """100 strengths and five folds. Both sides get the same strengths."""
    rng = np.random.default_rng([SEED, *columns])
    X, _ = problems.correlated(rng.integers(*rows), rng.integers(*columns), scaled=True, seed=SEED)
    y = problems.outcomes(rng, X[:, :15])
    run = functools.partial(jl.fit_path, X, y, standardize=False)
    found = run()
    coefs, warm = found.coef.to_numpy(), fastest(run, seconds=1)
    worst = max(optimality(X, y, *pair) for pair in zip(coefs, found.alphas, strict=True))
    row = {"size": "{:,} × {:,}".format(*X.shape), "seed": SEED, "jaxlogit": duration(warm)}
    row["optimality"] = f"{worst:.0e}"

    calls = ["run(1e-7)", "run(enough)"] * 2
    times = in_r(calls, GLMNET, X=X, y=y, alphas=found.alphas, exact=coefs.T)
    if times is None:
        return row
    default, accurate = times.reshape(2, 2).min(axis=0)
    return row | against(warm, {"glmnet": accurate}) | {"at its default": ratio(default, warm)}


def estimator(rows, C):
    """Word counts as tf-idf. With rare words the coefficients are not unique, but z is."""
    rng = np.random.default_rng([SEED, *rows])
    n = rng.integers(*rows)
    documents, y = problems.documents(n, n * rng.integers(2, 5), SEED)
    X, alpha = TfidfVectorizer().fit_transform(documents), 1 / C / n
    run = functools.partial(LogisticRegression(C=C, l1_ratio=1).fit, X, y)
    model = run()
    coef, warm = np.r_[model.intercept_, model.coef_[0]], fastest(run, seconds=1)
    row = {"size": "{:,} × {:,}".format(*X.shape), "seed": SEED, "jaxlogit": duration(warm)}
    row["optimality"] = f"{optimality(X, y, coef, alpha):.0e}"
    if not importlib.util.find_spec("skglm"):
        return row
    from skglm import SparseLogisticRegression

    def skglm(tolerance):
        return SparseLogisticRegression(alpha, tol=tolerance).fit(X, y)

    def error(other):
        z, exact = (X @ m.coef_.ravel() + m.intercept_ for m in (other, model))
        return np.abs(z - exact).max() / np.abs(exact).max()

    return row | against(warm, {"skglm": at_its_best(skglm, error, 10.0 ** -np.arange(4, 13))})


CASES = {
    "path, few columns": lambda: path((50, 100), (120, 250)),
    "path, small": lambda: path((120, 240), (450, 800)),
    "path, large": lambda: path((120, 240), (3000, 5200)),
    "estimator, small": lambda: estimator((750, 1300), C=3),
    "estimator, large": lambda: estimator((15_000, 26_000), C=3),
    "estimator, weak penalty": lambda: estimator((2000, 5000), C=30),
}
