"""An Emax dose-response curve, with its ED50. The dose reaches the loss through `columns`."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.special import expit

import jaxlogit as jl

rng = np.random.default_rng(0)
data = pd.DataFrame(
    {"dose": np.repeat([0, 5, 10, 25, 50, 100], 150), "age": rng.normal(55, 9, 900)}
)
data["response"] = rng.random(900) < expit(
    -0.4 - 0.02 * data.age + 3 * data.dose / (data.dose + 15)
)


def emax(z, y, dose, top, log_ed50):
    return jl.losses.logistic(z + top * dose / (dose + jnp.exp(log_ed50)), y)


parameters = {"top": jl.Parameter(1.0), "log_ed50": jl.Parameter(2.0)}
fit = jl.fit("response ~ age", data, loss=emax, columns=["dose"], parameters=parameters)

print(fit)
print("ED50:", np.exp(fit.coef["log_ed50"]), np.exp(fit.conf_int("profile", terms="log_ed50")))
resamples = fit.bootstrap(100)
print(np.exp(resamples.conf_int(terms="log_ed50")))
print(fit.risks("dose", [0, 20, 100]))
fit.save("emax.json")
print(jl.load("emax.json", loss=emax).predict_interval({"dose": [0, 20], "age": [60, 60]}))
