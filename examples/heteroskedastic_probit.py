"""A probit model whose scale has a formula of its own."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.special import ndtr

import jaxlogit as jl

rng = np.random.default_rng(0)
data = pd.DataFrame({"x": rng.uniform(-4, 4, 3000)})
data["y"] = rng.random(3000) < ndtr((0.5 + 0.7 * data.x) / np.exp(0.2 * data.x))


def heteroskedastic(z, y, log_scale):
    return jl.losses.probit(z / jnp.exp(log_scale), y)


fit = jl.fit("y ~ x", data, loss=heteroskedastic, parameters={"log_scale": "0 + x"})
print(fit)
