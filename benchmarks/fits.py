"""Single fits and a penalty path, through the public functions with their checks on."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import statsmodels.api as sm
from glum import GeneralizedLinearRegressor
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import jaxlogit as jl
from benchmarks import problems
from benchmarks.measure import ACCURACY, at_its_best, duration, fastest, measure, ratio


def with_errors(fit):
    return fit.coef.to_numpy(), fit.se.to_numpy()


def row(ours, error, peers, **more):
    listed = ", ".join(f"{name} {duration(seconds)}" for name, seconds in peers.items())
    gain = ratio(min(peers.values()), ours.warm)
    return ours.cells() | {"error": f"{error:.0e}", "peers": listed, "gain": gain} | more


def large(n, p):
    """The peers give no standard errors in this time; jaxlogit does."""
    X, y = problems.correlated(n, p)
    ours = measure(lambda: with_errors(jl.fit(X, y)))
    exact, se = problems.newton(problems.with_ones(X), y, start=ours.result[0], tolerance=1e-7)

    def error(model):
        return np.max(np.abs(np.append(model.intercept_, model.coef_) - exact) / se)

    def glum(tolerance):
        model = GeneralizedLinearRegressor(family="binomial", alpha=0, gradient_tol=tolerance)
        return model.fit(X, y)

    def sklearn(tolerance):
        return LogisticRegression(C=np.inf, solver="newton-cholesky", tol=tolerance).fit(X, y)

    peers = {"glum": at_its_best(glum, error), "scikit-learn": at_its_best(sklearn, error)}
    sweep, gram = fastest(lambda: (y @ X, X @ exact[1:]), 0.5), fastest(lambda: X.T @ X, 0.5)
    floor = f"{duration(sweep)} a sweep, {duration(gram)} for XᵀX"
    return row(ours, np.max(np.abs(ours.result[0] - exact) / se), peers, **{"NumPy floor": floor})


def multiclass(scaled):
    X, y = problems.correlated(100_000, 50, n_classes=10, scaled=scaled)
    ours = measure(lambda: with_errors(jl.fit(X, y, loss="softmax")))
    exact, se = problems.softmax_newton_step(problems.with_ones(X), y, ours.result[0])

    def error(model):
        coef = np.vstack([model.intercept_, model.coef_.T])
        return np.max(np.abs(coef[:, 1:] - coef[:, :1] - exact) / se)

    def peer(solver):
        def run(tolerance):
            return LogisticRegression(C=np.inf, solver=solver, tol=tolerance, max_iter=300).fit(
                X, y
            )

        return at_its_best(run, error, [1e-6, 1e-7, 1e-8, 1e-9] if scaled else [1e-5, 1e-7, 1e-9])

    solvers = ["newton-cholesky", "lbfgs", "newton-cg"] if scaled else ["newton-cholesky", "lbfgs"]
    peers = {solver: peer(solver) for solver in solvers}
    return row(ours, np.max(np.abs(ours.result[0] - exact) / se), peers)


def small():
    X, y = problems.birthwt()
    ours, full = measure(lambda: with_errors(jl.fit(X, y))), problems.with_ones(X)
    exact, se = problems.newton(full, y)

    def statsmodels(tolerance):
        result = sm.Logit(y, full).fit(disp=False, tol=tolerance)
        return result.params, result.bse

    def error(result):
        return np.max(np.abs(result[0] - exact) / se)

    return row(ours, error(ours.result), {"statsmodels": at_its_best(statsmodels, error)})


GLMNET = """
suppressMessages(library(glmnet)); read <- function(name) readBin(name, "double", 1e8)
y <- read("y"); X <- matrix(read("X"), length(y)); alphas <- read("alphas")
run <- function() glmnet(X, y, "binomial", lambda = alphas, standardize = FALSE, thresh = %g)
seconds <- min(replicate(5, system.time(run())[["elapsed"]]))
writeBin(c(seconds, as.vector(as.matrix(coef(run())))), "result")
"""


def glmnet(X, y, alphas, error):
    with tempfile.TemporaryDirectory() as folder:
        for name, values in {"X": X.T, "y": y, "alphas": alphas}.items():
            values.tofile(Path(folder, name))
        for threshold in 10.0 ** -np.arange(7, 19):
            subprocess.run(["Rscript", "-e", GLMNET % threshold], cwd=folder, check=True)
            result = np.fromfile(Path(folder, "result"))
            if error(result[1:].reshape(len(alphas), -1)) <= ACCURACY:
                return result[0]
    return np.inf


def l1_path():
    X, y = problems.correlated(10_000, 200, scaled=True)
    ours, full = (
        measure(lambda: jl.fit_path(X, y, standardize=False, cv=None)),
        problems.with_ones(X),
    )
    alphas, found = ours.result.alphas, ours.result.coef.to_numpy()
    se = problems.newton(full, y)[1]

    exact = found.copy()
    for coef, alpha in zip(exact, alphas, strict=True):  # Newton's step on the support
        p, support = expit(full @ coef), coef != 0
        gradient, kept = full.T @ (p - y) / len(y), full[:, support]
        assert np.all(np.abs(gradient[~support]) <= alpha * (1 + 1e-6)), "a zero should not be"
        gradient[1:] += alpha * np.sign(coef[1:])
        hessian = kept.T @ (kept * (p * (1 - p))[:, None]) / len(y)
        coef[support] -= np.linalg.solve(hessian, gradient[support])

    def error(path):
        return np.max(np.abs(path - exact) / se)

    def glum(tolerance):
        model = GeneralizedLinearRegressor(
            family="binomial", l1_ratio=1, alpha_search=True, alphas=alphas, gradient_tol=tolerance
        ).fit(X, y)
        return np.column_stack([model.intercept_path_, model.coef_path_])

    peers = {"glum": at_its_best(glum, error, 10.0 ** -np.arange(4, 11))}
    probe = ["Rscript", "-e", "library(glmnet)"]
    if shutil.which("Rscript") and not subprocess.run(probe, capture_output=True).returncode:
        peers["glmnet"] = glmnet(X, y, alphas, error)
    return row(ours, error(found), peers)


CASES = {
    "1,000,000 × 50": lambda: large(1_000_000, 50),
    "100,000 × 500": lambda: large(100_000, 500),
    "softmax, 100,000 × 50 × 10, unscaled": lambda: multiclass(scaled=False),
    "softmax, 100,000 × 50 × 10, scaled": lambda: multiclass(scaled=True),
    "L1 path, 10,000 × 200": l1_path,
    "birthwt from arrays": small,
}
