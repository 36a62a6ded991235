"""A nested logit. The loss takes one trip's alternatives, and `mean` gives their shares."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxlogit as jl

rng = np.random.default_rng(0)
data = pd.DataFrame({"trip": np.repeat(range(500), 4), "cost": rng.uniform(0, 3, 2000)})
data["mode"] = ["bus", "train", "car", "taxi"] * 500
data["nest"] = ["public", "public", "private", "private"] * 500
odds = np.exp((0.5 * (data["mode"] == "car") - data.cost) / 0.6).to_numpy().reshape(500, 2, 2)
chances = (odds * odds.sum(axis=2, keepdims=True) ** (0.6 - 1)).reshape(500, 4)
data["chosen"] = rng.multinomial(1, chances / chances.sum(axis=1, keepdims=True)).ravel()


def log_shares(z, nest, scale):
    of_own_nest = jax.nn.logsumexp(z / scale, axis=1, b=nest[:, None] == nest)
    return jax.nn.log_softmax(z / scale + (scale - 1) * of_own_nest)


def nested(z, y, nest, scale):
    return -y @ log_shares(z, nest, scale)


def shares(z, nest, scale):
    return jnp.exp(log_shares(z, nest, scale))


fit = jl.fit(
    "chosen ~ cost + mode",
    data,
    loss=nested,
    mean=shares,
    within="trip",
    columns=["nest"],
    parameters={"scale": jl.Parameter(0.8, (0.05, 1))},
)

print(fit)
print(fit.conf_int("profile"))
resamples = fit.bootstrap(100)
dearer_bus = data.head(4).assign(cost=[2, 1, 1, 1])
print(resamples.predict_interval(dearer_bus))
fit.save("nested.json")
print(jl.load("nested.json", loss=nested, mean=shares).predict_interval(dearer_bus))
