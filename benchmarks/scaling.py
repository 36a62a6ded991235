"""Time and memory at ten times the rows, and at ten times the resamples."""

import jaxlogit as jl
from benchmarks import problems
from benchmarks.measure import measure


def fit(n):
    X, y = problems.correlated(n, 50)
    return measure(lambda: jl.fit(X, y).se).cells()


def bootstrap(n, n_resamples):
    fitted = jl.fit(*problems.standard(n, 20))
    return measure(lambda: fitted.bootstrap(n_resamples)).cells()


def separated(n, p):
    X, y = problems.standard(n, p)
    X[:, 0] = (y == 1) & (X[:, 0] > 3)

    def run():
        try:
            jl.fit(X, y)
        except jl.SeparationError as error:
            return error.terms

    ours = measure(run)
    assert ours.result == ["x0"]
    return ours.cells()


CASES = {
    "fit, 400,000 × 50": lambda: fit(400_000),
    "fit, 4,000,000 × 50": lambda: fit(4_000_000),
    "bootstrap, 10,000 × 20 × 1000": lambda: bootstrap(10_000, 1000),
    "bootstrap, 100,000 × 20 × 1000": lambda: bootstrap(100_000, 1000),
    "bootstrap, 10,000 × 20 × 10,000": lambda: bootstrap(10_000, 10_000),
    "separation found, 200,000 × 30": lambda: separated(200_000, 30),
}
