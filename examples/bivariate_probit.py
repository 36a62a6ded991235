"""Two probit equations with correlated errors. The second outcome reaches the loss as a column."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy.special import ndtr

import jaxlogit as jl

rng = np.random.default_rng(0)
data = pd.DataFrame({"x": rng.normal(size=300), "w": rng.normal(size=300)})
errors = rng.multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], 300)
data["works"] = 0.3 + 0.8 * data.x + errors[:, 0] > 0
data["insured"] = -0.2 + 0.4 * data.x + 0.6 * data.w + errors[:, 1] > 0

nodes, masses = np.polynomial.legendre.leggauss(8)


def normal_cdf(a, b, rho):
    """Of two variables, by Sheppard's integral over the angle from 0 to arcsin(rho)."""
    angles = jnp.arcsin(rho) * (nodes + 1) / 2
    heights = jnp.exp(-(a**2 + b**2 - 2 * a * b * jnp.sin(angles)) / (2 * jnp.cos(angles) ** 2))
    return ndtr(a) * ndtr(b) + jnp.arcsin(rho) * (masses @ heights) / (4 * np.pi)


def biprobit(z, y, insured, second, rho):
    s, t = 2 * y - 1, 2 * insured - 1
    return -jnp.log(normal_cdf(s * z, t * second, s * t * rho))


def both(z, second, rho):
    return normal_cdf(z, second, rho)


fit = jl.fit(
    "works ~ x",
    data,
    loss=biprobit,
    columns=["insured"],
    parameters={"second": "x + w", "rho": jl.Parameter(0.0, (-1, 1))},
    likelihood=True,  # of both outcomes, so it does not sum to 1 over y alone
    mean=both,
)

print(fit)
print(fit.conf_int("profile", terms="rho"))
resamples = fit.bootstrap(30)
print(resamples.conf_int())
fit.save("biprobit.json")
print(jl.load("biprobit.json", loss=biprobit, mean=both).predict_interval({"x": [1], "w": [0]}))
