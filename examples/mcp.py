"""The minimax concave penalty (MCP), as a loop of weighted lassos.

Each lasso is the penalty's tangent at the last estimate, so a large coefficient ends unshrunk.
"""

import numpy as np
import pandas as pd
from scipy.special import expit

import jaxlogit as jl

rng = np.random.default_rng(0)
data = pd.DataFrame(rng.normal(size=(500, 12))).add_prefix("x")
data["y"] = rng.random(500) < expit(1.5 * data.x0 - data.x1 + 0.8 * data.x2)


def mcp(rows, alpha=0.06, gamma=10):
    X, y, weights = rows.drop(columns="y"), rows.y, np.full(12, alpha)
    while True:
        fit = jl.fit(X, y, penalty=jl.L1(weights))
        before, weights = weights, np.maximum(alpha - np.abs(fit.coef.values[1:]) / gamma, 0)
        if np.abs(weights - before).max() < 1e-4:
            return fit


fit = mcp(data)
print(fit)
# Resampling the whole loop allows for the selection. Errors and profiles of a refit do not.
resamples = jl.bootstrap(lambda rows: mcp(rows).coef, data, 10)
print(resamples.conf_int("percentile"))
refit = jl.fit("y ~ " + " + ".join(fit.coef[fit.coef != 0].index.drop("Intercept")), data)
print(refit.se, refit.conf_int("profile"))
fit.save("mcp.json")
print(jl.load("mcp.json").predict_proba(data.head()))
