"""The zero-inflated binomial: some rows are immune, and can have no event."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.special import expit

import jaxlogit as jl

rng = np.random.default_rng(0)
data = pd.DataFrame({"x": rng.uniform(-4, 4, 3000), "n": 8})
data["k"] = rng.binomial(data.n, expit(0.5 * data.x)) * (rng.random(3000) > expit(-1))


def zero_inflated(z, y, trials, immune):
    binomial = jax.nn.log_sigmoid(-immune) - trials * jl.losses.logistic(z, y / trials)
    return -jnp.where(y == 0, jnp.logaddexp(jax.nn.log_sigmoid(immune), binomial), binomial)


fit = jl.fit("k ~ x", data, trials="n", loss=zero_inflated, parameters={"immune": "1"})
print(fit)
