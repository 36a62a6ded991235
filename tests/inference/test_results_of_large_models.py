"""Results that take another route when classes, levels or rows are very many."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logit, softmax
from scipy.stats import chi2

import jaxlogit as jl

N_CLASSES = 14


def classes():
    rng = np.random.default_rng(0)
    x = rng.normal(size=900)
    scores = np.outer(x, np.linspace(-1, 1, N_CLASSES)) + rng.gumbel(size=(900, N_CLASSES))
    return pd.DataFrame({"x": x, "y": scores.argmax(axis=1)})


def errors_by_differences(function, fit):
    coef = fit.coef.to_numpy().T.ravel()
    slopes = np.array([function(coef + h) - function(coef - h) for h in 1e-6 * np.eye(len(coef))])
    return np.sqrt(np.einsum("im,ij,jm->m", slopes, fit.cov.to_numpy(), slopes)) / 2e-6


def predictors(coef, x):
    return np.column_stack([np.ones(len(x)), x]) @ np.insert(coef.reshape(-1, 2), 0, 0, axis=0).T


def test_prediction_intervals_of_many_classes():
    def log_odds(coef):
        z = predictors(coef, x)
        rivals = np.where(np.eye(N_CLASSES, dtype=bool), -np.inf, z[:, None])
        return (z - np.logaddexp.reduce(rivals, axis=2)).ravel()

    fit, x = jl.fit("y ~ x", classes(), loss="softmax"), np.array([-1, 0.3, 400])
    found = fit.predict_interval(pd.DataFrame({"x": x}), method="wald")
    centre = log_odds(fit.coef.to_numpy().T.ravel())
    margin = 1.959964 * errors_by_differences(log_odds, fit)
    np.testing.assert_allclose(found.lower, expit(centre - margin), rtol=1e-4, atol=1e-300)
    np.testing.assert_allclose(found.upper, expit(centre + margin), rtol=1e-4, atol=1e-300)
    np.testing.assert_allclose(logit(found.probability[:N_CLASSES]), centre[:N_CLASSES])


@pytest.mark.slow
def test_marginal_effects_of_many_classes():
    def effects(coef):
        chances, slopes = softmax(predictors(coef, data.x), axis=1), np.append(0, coef[1::2])
        return np.mean(chances * (slopes - (chances @ slopes)[:, None]), axis=0)

    data = classes()
    fit = jl.fit("y ~ x", data, loss="softmax")
    found = fit.marginal_effects(fixed_covariates=True)
    np.testing.assert_allclose(found.se, errors_by_differences(effects, fit), rtol=1e-6)


def test_risks_and_curved_effects_of_many_classes():
    def risks(coef, x):
        z = np.vander(x, 3, increasing=True) @ np.insert(coef.reshape(-1, 3), 0, 0, axis=0).T
        return softmax(z, axis=1).mean(axis=0)

    def effects(coef):
        return (risks(coef, data.x + 1e-3) - risks(coef, data.x - 1e-3)) / 2e-3

    data = classes()
    fit = jl.fit("y ~ x + I(x**2)", data, loss="softmax")
    found = fit.marginal_effects(fixed_covariates=True)
    np.testing.assert_allclose(found.se, errors_by_differences(effects, fit), rtol=1e-4)
    found = fit.risks("x", [0, 1], fixed_covariates=True).differences
    expected = errors_by_differences(lambda coef: risks(coef, [1]) - risks(coef, [0]), fit)
    np.testing.assert_allclose(found.se, expected, rtol=1e-6)


@pytest.mark.parametrize("lacking", [[5], [0], [5, 9]])
def test_separation_among_many_classes_names_only_what_diverges(lacking):
    """Some classes have no treated row. If the reference is one, every class diverges from it."""
    y, treated = np.indices((33, 2)).reshape(2, -1)
    data = pd.DataFrame({"y": y, "treated": treated * ~np.isin(y, lacking)})
    with pytest.raises(jl.SeparationError) as error:
        jl.fit("y ~ treated", data, loss="softmax")
    assert error.value.terms == [f"{k}:treated" for k in (lacking if lacking[0] else range(1, 33))]


def test_many_classes_that_take_many_steps_are_fitted():
    y, treated = np.indices((33, 2)).reshape(2, -1)
    counts = np.where((y == 5) & (treated == 1), 1, np.where(y == 5, 1e6, 10))
    data = pd.DataFrame({"y": y, "treated": treated})
    fit = jl.fit("y ~ treated", data, loss="softmax", freq_weights=counts)
    np.testing.assert_allclose(fit.coef[5], np.log([1e5, 1e-6]))


@pytest.mark.parametrize("penalty", [None, "firth"])
@pytest.mark.parametrize("n_exposed", [6, 300])
def test_the_deviance_at_a_large_models_profile_limits(penalty, n_exposed):
    """With six rows exposed, that one profile is far from a parabola."""

    def loss(coef):
        p = expit(X @ coef)
        value, residuals = -log_expit((2 * y - 1) * (X @ coef)).sum(), p - y
        if penalty:
            information = (X.T * p * (1 - p)) @ X
            leverages = p * (1 - p) * np.vecdot(X @ np.linalg.inv(information), X)
            value -= np.linalg.slogdet(information)[1] / 2
            residuals += leverages * (p - 0.5)
        return value, residuals @ X

    def least(j, limit):
        def held(others):
            value, gradient = loss(np.insert(others, j, limit))
            return value, np.delete(gradient, j)

        return minimize(held, np.delete(fit.coef, j), jac=True).fun

    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(1600), np.arange(1600) < n_exposed, rng.normal(size=(1600, 6))])
    y = 1.0 * (rng.random(1600) < expit(X[:, 2] - 1))
    y[:6] = [1, 0, 0, 0, 0, 0]
    fit = jl.fit(X[:, 1:], y, penalty=penalty)
    limits = fit.conf_int("profile", level=0.9).to_numpy()
    found = np.array([least(j, limit) for j in range(3) for limit in limits[j]])
    np.testing.assert_allclose(2 * (found - loss(fit.coef)[0]), chi2.ppf(0.9, 1), rtol=1e-5)
    assert np.all((limits[:, 0] < fit.coef) & (fit.coef < limits[:, 1]))


def test_influence_with_a_large_factor():
    """With only the factor, a row's leverage is one over its level's size."""
    level = np.repeat(np.arange(300), 40 + np.arange(300) % 3)
    y = np.random.default_rng(0).random(len(level)) < 0.5
    fit = jl.fit("y ~ C(level)", pd.DataFrame({"level": level, "y": y}))
    assert fit._fitted.solved.problem.method.levels
    np.testing.assert_allclose(fit.influence().leverage, 1 / np.bincount(level)[level])


def test_the_jackknife_of_many_rows_adds_a_tenth_to_a_statistics_calls():
    def mean(values):
        sizes.append(len(values))
        return values.mean()

    sizes = []
    jl.bootstrap(mean, np.arange(1000.0), 400)
    assert sizes == [1000] * 401 + [975] * 40
