"""Bradley-Terry with ties (Davidson's model): three `levels`, and a vector of skills."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxlogit as jl

rng, teams = np.random.default_rng(0), np.array(["Ash", "Birch", "Cedar", "Elm", "Oak"])
home, away = np.tile(np.nonzero(~np.eye(5, dtype=bool)), 20)
lead = 0.3 + 0.4 * (home - away)
utilities = np.column_stack([-lead / 2, 0 * lead - 0.5, lead / 2]) + rng.gumbel(size=(400, 3))
levels = np.array(["loss", "tie", "win"])
data = pd.DataFrame({"home": teams[home], "away": teams[away]})
data["result"] = levels[utilities.argmax(axis=1)]


def davidson(z, y, home, away, skill, tie):
    lead = z + skill[home] - skill[away]  # the intercept is the advantage of playing at home
    return -jax.nn.log_softmax(jnp.array([-lead / 2, tie, lead / 2]))[y]


fit = jl.fit(
    "result ~ 1",
    data,
    loss=davidson,
    levels=["loss", "tie", "win"],
    columns=["home", "away"],
    parameters={"skill": jl.Parameter(np.zeros(5)), "tie": jl.Parameter()},
    fixed={"skill[0]": 0},  # only differences in skill matter
)

print(fit)
print(fit.contrast({"skill[4]": 1, "skill[3]": -1}, method="profile"))
resamples = fit.bootstrap(200, kind="parametric")
print(resamples.conf_int(terms="skill"))
fit.save("davidson.json")
print(jl.load("davidson.json", loss=davidson).predict_proba({"home": ["Oak"], "away": ["Elm"]}))
