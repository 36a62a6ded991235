"""Aranda-Ordaz's link: the logit at a shape of 1, and the complementary log-log near 0."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxlogit as jl

rng = np.random.default_rng(0)
data = pd.DataFrame({"x": rng.uniform(-4, 4, 3000), "n": 8})
data["k"] = rng.binomial(data.n, 1 - (1 + 0.4 * np.exp(0.8 * data.x)) ** (-1 / 0.4))


def aranda_ordaz(z, y, log_shape):
    hazard = jax.nn.softplus(z + log_shape) / jnp.exp(log_shape)
    return (1 - y) * hazard - y * jnp.log(-jnp.expm1(-hazard))


fit = jl.fit("k ~ x", data, trials="n", loss=aranda_ordaz, parameters={"log_shape": jl.Parameter()})
print(fit)
