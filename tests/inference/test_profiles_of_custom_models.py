"""Profiles where units repeat, where the likelihood levels off, and where one limit is lost."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logsumexp

import jaxlogit as jl
from jaxlogit.core.status import Status
from jaxlogit.inference.likelihood import constrained, profile, restricted

CUTOFF = 3.841459
ABILITIES, MASSES = np.polynomial.hermite_e.hermegauss(9)
LOG_MASSES = np.log(MASSES / MASSES.sum())


@pytest.mark.slow
def test_an_item_response_model_whose_people_repeat():
    def item_response(z, y, slope):
        signed = (2 * y - 1) * (z + slope * ABILITIES[:, None])
        return -jax.nn.logsumexp(LOG_MASSES + jax.nn.log_sigmoid(signed).sum(axis=1))

    def by_person(coef):
        signed = (2 * answers[:, None] - 1) * (coef[:5] + coef[5:] * ABILITIES[:, None])
        return -logsumexp(LOG_MASSES + log_expit(signed).sum(axis=2), axis=1)

    def deviance_at(value, j):
        found = minimize(lambda b: by_person(np.insert(b, j, value)).sum(), np.delete(coef, j))
        return 2 * (found.fun - by_person(coef).sum())

    rng = np.random.default_rng(0)
    answers = 1 * (np.linspace(-1, 1, 5) + rng.normal(size=(300, 1)) > rng.logistic(size=(300, 5)))
    person, item = np.indices(answers.shape).reshape(2, -1)
    data = pd.DataFrame({"y": answers.ravel(), "person": person, "item": pd.Categorical(item)})
    options = {"loss": item_response, "within": "person", "parameters": {"slope": "0 + item"}}
    fit = jl.fit("y ~ 0 + item", data, **options)
    coef, limits = fit.coef.to_numpy(), fit.conf_int("profile").to_numpy()
    assert fit.loglik == pytest.approx(-by_person(coef).sum(), rel=1e-12)
    for j in (1, 8):
        np.testing.assert_allclose([deviance_at(end, j) for end in limits[j]], CUTOFF, atol=1e-4)

    # Each person still has a score of their own.
    scores = np.array([by_person(coef + h) - by_person(coef - h) for h in 1e-6 * np.eye(10)]) / 2e-6
    sandwich = fit.cov.to_numpy() @ scores @ scores.T @ fit.cov.to_numpy()
    robust = jl.fit("y ~ 0 + item", data, cov="HC0", **options)
    np.testing.assert_allclose(robust.se, np.sqrt(np.diag(sandwich)), rtol=1e-6)


@pytest.mark.slow
def test_a_limit_at_which_other_parameters_run_off_along_a_curve():
    """An Emax curve tends to a straight line as its top and its ED50 grow together."""

    def emax(z, y, dose, top, log_ed50):
        return jl.losses.logistic(z + top * dose / (jnp.exp(log_ed50) + dose), y)

    dose = np.repeat([0, 5, 10, 25, 50.0], 40)
    y = np.random.default_rng(4).random(200) < expit(-1 + 2.5 * dose / (20 + dose))
    data = pd.DataFrame({"dose": dose, "y": y})
    parameters = {"dose": "0 + dose", "top": "1", "log_ed50": "1"}
    fit = jl.fit("y ~ 1", data, loss=emax, parameters=parameters, fixed={"dose:dose": 1})
    upper = fit.conf_int("profile").upper.to_numpy()

    assert 2 * (fit.loglik - jl.fit("y ~ dose", data).loglik) < CUTOFF
    assert upper[2] == upper[3] == np.inf
    line = jl.fit("y ~ dose", data, fixed={"Intercept": upper[0]})
    assert 2 * (fit.loglik - line.loglik) == pytest.approx(CUTOFF, abs=2e-3)


def test_one_terms_failure_leaves_the_rest_of_the_table(monkeypatch):
    def fit():
        return jl.fit("low ~ 0 + age + smoke", jl.datasets.birthwt())

    def failing_for_smoke(*arguments, constraint_projection):
        end = constrained.constrained_minima(
            *arguments, constraint_projection=constraint_projection
        )
        fails = constraint_projection[:, 1, 1] > 0.5
        lost = end.here._replace(value=np.where(fails, np.nan, end.here.value))
        return end._replace(here=lost, status=np.where(fails, Status.NOT_FINITE, end.status))

    limits, tests = fit().conf_int("profile"), fit().lr_tests()
    for module in (profile, restricted):
        monkeypatch.setattr(module, "constrained_minima", failing_for_smoke)
    with pytest.warns(jl.DataWarning, match="of '?smoke'? cannot be followed"):
        found = fit().conf_int("profile")
    np.testing.assert_allclose(found, [limits.loc["age"], [np.nan, np.nan]])
    with pytest.warns(jl.DataWarning, match="its test is NaN"):
        np.testing.assert_allclose(fit().lr_tests().p, [tests.p["age"], np.nan])
