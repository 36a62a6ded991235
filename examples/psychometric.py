"""A psychometric curve with guesses and lapses, and a test of whether there are lapses."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.special import expit

import jaxlogit as jl

rng = np.random.default_rng(0)
data = pd.DataFrame({"x": rng.uniform(-4, 4, 3000), "n": 8})
data["correct"] = rng.binomial(data.n, 0.25 + 0.7 * expit(2 * data.x))


def psychometric(z, y, guess, lapse):
    p = guess + (1 - guess - lapse) * jax.nn.sigmoid(z)
    return -y * jnp.log(p) - (1 - y) * jnp.log1p(-p)


rates = {"guess": jl.Parameter(0.2, (0, 0.6)), "lapse": jl.Parameter(0.02, (0, 0.3))}
options = {"trials": "n", "loss": psychometric, "parameters": rates}
fit = jl.fit("correct ~ x", data, **options)
print(fit)
print(fit.compare(jl.fit("correct ~ x", data, fixed={"lapse": 0}, **options)))
