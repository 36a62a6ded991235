"""An outcome from a test whose specificity is known, and whose sensitivity is estimated."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.special import expit

import jaxlogit as jl

rng = np.random.default_rng(0)
data = pd.DataFrame({"x": rng.uniform(-4, 4, 3000)})
data["positive"] = rng.random(3000) < 0.05 + 0.8 * expit(1.5 * data.x - 1)


def tested(z, y, sensitivity):
    ill = jax.nn.sigmoid(z)
    p = sensitivity * ill + 0.05 * (1 - ill)
    return -y * jnp.log(p) - (1 - y) * jnp.log1p(-p)


# `mean` makes the predictions and the odds ratios about the disease, and not about the test.
accuracy = {"sensitivity": jl.Parameter(0.9, (0.5, 1))}
fit = jl.fit("positive ~ x", data, loss=tested, parameters=accuracy, mean=jax.nn.sigmoid)
print(fit)
print(fit.odds_ratios())
