"""A two-parameter item-response model. The loss takes one person, and integrates out ability."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.special import expit

import jaxlogit as jl

rng = np.random.default_rng(0)
person, item = np.divmod(np.arange(1500), 5)
chance = expit((1 - 0.5 * item) + (0.9 + 0.1 * item) * rng.normal(size=300)[person])
data = pd.DataFrame({"person": person, "item": np.array(list("ABCDE"))[item]})
data["correct"] = rng.random(1500) < chance

abilities, masses = np.polynomial.hermite_e.hermegauss(9)
masses /= masses.sum()


def two_parameter(z, y, item, slope):
    given_ability = jl.losses.logistic(z + slope[item] * abilities[:, None], y).sum(axis=1)
    return -jax.nn.logsumexp(-given_ability, b=masses)


def pass_rate(z, item, slope):
    return jnp.dot(masses, jax.nn.sigmoid(z + slope[item] * abilities[:, None]))


model = {"loss": two_parameter, "mean": pass_rate}
slopes = {"slope": jl.Parameter(np.ones(5))}
fit = jl.fit(
    "correct ~ 0 + item", data, within="person", columns=["item"], parameters=slopes, **model
)

print(fit)
print(fit.conf_int("profile", terms="slope[0]"))
resamples = fit.bootstrap(20)
print(resamples.conf_int("percentile", terms="slope"))
fit.save("items.json")
print(jl.load("items.json", **model).predict_interval({"item": list("ABCDE")}))
