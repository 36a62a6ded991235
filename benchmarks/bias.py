"""What the check for bias adds to a large fit, when its p-values are first asked for."""

import functools

import numpy as np

import jaxlogit as jl
from benchmarks.measure import duration, once


def checked(loss, n, p, n_classes):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p))
    z = X @ rng.normal(size=(p, n_classes)) / np.sqrt(p)
    if loss == "softmax":
        y = np.argmax(z + rng.gumbel(size=z.shape), axis=1)
    else:
        y = np.digitize(z[:, 0] + rng.logistic(size=n), np.arange(n_classes - 1) - 1)

    def run():
        seconds, fit = once(lambda: jl.fit(X, y, loss=loss))
        return seconds, once(lambda: fit.p_values)[0]

    fitting, checking = np.min([run() for _ in range(3)], axis=0)
    return {"fit": duration(fitting), "check": duration(checking)}


CASES = {
    "softmax, 50,000 × 50 × 10": functools.partial(checked, "softmax", 50_000, 50, 10),
    "ordinal, 20,000 × 200": functools.partial(checked, "ordinal", 20_000, 200, 5),
}
