"""Overdispersed counts. The loss has an argument named `trials`, so y is the row's count."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy.special import gammaln
from scipy.special import expit

import jaxlogit as jl

rng = np.random.default_rng(0)
data = pd.DataFrame({"x": rng.uniform(-4, 4, 3000), "n": 8})
data["k"] = rng.binomial(data.n, rng.beta(5 * expit(0.5 * data.x), 5 * expit(-0.5 * data.x)))


def beta_binomial(z, y, trials, log_precision):
    a, b = jnp.exp(log_precision) * jax.nn.sigmoid(jnp.array([z, -z]))
    above, below = jnp.array([y + a, trials - y + b, a + b]), jnp.array([a, b, trials + a + b])
    return jnp.sum(gammaln(below) - gammaln(above))  # JAX's betaln is slower, and less accurate


fit = jl.fit("k ~ x", data, trials="n", loss=beta_binomial, parameters={"log_precision": "1"})
print(fit)
