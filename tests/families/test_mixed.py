import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.integrate import quad
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_expit, logsumexp
from scipy.stats import chi2, norm
from support import FAMILIES, numeric_maximum

import jaxlogit as jl

R, HERDS = FAMILIES["mixed"], jl.datasets.cbpp()


def fit_of(case, **options):
    event = {"event": "y"} if case == "bacteria" else {}
    return jl.fit(R[case]["formula"], getattr(jl.datasets, case)(), **event, **options)


def simulated(root, n_groups, size, seed=0):
    rng, q = np.random.default_rng(seed), len(root)
    Z = np.dstack([np.ones((n_groups, size)), rng.normal(size=(n_groups, size, 2))])
    effects = rng.normal(size=(n_groups, q)) @ np.transpose(root)
    y = rng.random((n_groups, size)) < expit(
        0.3 + Z[..., 1] + np.vecdot(Z[..., :q], effects[:, None])
    )
    columns = {"y": y.ravel() * 1, "x": Z[..., 1].ravel(), "w": Z[..., 2].ravel()}
    return pd.DataFrame(columns | {"g": np.repeat(range(n_groups), size)})


def integral(data, q, points):
    """The log-likelihood of intercept, slope, deviations and correlations, on a plain grid."""
    size = len(data) // data.g.nunique()
    Z = np.column_stack([np.ones(len(data)), data.x, data.w])
    u = np.stack(np.meshgrid(*[np.linspace(-6, 6, points)] * q)).reshape(q, -1)
    prior = -np.sum(u**2, axis=0) / 2

    def loglik(coef):
        correlations = np.eye(q)
        correlations[np.tril_indices(q, -1)] = coef[2 + q :]
        root = coef[2 : 2 + q, None] * np.linalg.cholesky(correlations)
        z = (Z[:, :2] @ coef[:2])[:, None] + Z[:, :q] @ root @ u
        chances = 1 / (1 + np.exp((1 - 2 * data.y.to_numpy())[:, None] * z))
        by_group = chances.reshape(-1, size, u.shape[1]).prod(axis=1)
        return np.sum(np.log(by_group @ np.exp(prior)) - logsumexp(prior))

    return loglik


@pytest.mark.parametrize("case", R)
def test_matches_glmer(case):
    r, se = R[case], pd.Series(R[case]["se"])
    for fit, expected in ((fit_of(case), r), (fit_of(case, nodes=1), r["laplace"])):
        assert (fit.coef[se.index] - pd.Series(expected["coef"])).abs().div(se).max() < 1e-3
        assert fit.coef.iloc[-1] == approx(expected["sd"], abs=1e-3 * fit.se.iloc[-1])
    fit = fit_of(case, cov="model")
    assert fit.se[se.index].tolist() == approx(se.tolist(), rel=5e-4)
    assert fit.loglik == approx(r.get("loglik", fit.loglik), abs=1e-3)


@pytest.mark.slow
def test_a_correlated_slope_matches_a_plain_grid():
    data = simulated([[1.2, 0], [0.4, 0.7]], 40, 10)
    fit, loglik = jl.fit("y ~ x + (1 + x | g)", data, cov="model"), integral(data, 2, 31)
    assert list(fit.coef.index[2:]) == ["sd(Intercept|g)", "sd(x|g)", "cor(Intercept,x|g)"]
    coef, se = numeric_maximum(loglik, fit.coef)
    assert np.abs((fit.coef - coef) / se).max() < 1e-3
    assert fit.se.tolist() == approx(se, rel=2e-3)

    upper = fit.conf_int("profile", terms="sd(x|g)").iloc[0, 1]
    rest = numeric_maximum(lambda b: loglik(np.insert(b, 3, upper)), np.delete(coef, 3))[0]
    assert 2 * (loglik(coef) - loglik(np.insert(rest, 3, upper))) == approx(3.8415, abs=5e-3)


def test_two_slopes_match_a_plain_grid():
    data = simulated([[0.9, 0, 0], [0.3, 0.7, 0], [0, -0.2, 0.7]], 30, 14, seed=3)
    fit, loglik = jl.fit("y ~ x + (x + w | g)", data), integral(data, 3, 21)
    assert fit.loglik == approx(loglik(fit.coef.to_numpy()), abs=1e-3)
    for step in np.linalg.cholesky(fit.cov).T[::3]:
        assert (
            abs(
                loglik(fit.coef.to_numpy() + 0.01 * step)
                - loglik(fit.coef.to_numpy() - 0.01 * step)
            )
            < 4e-5
        )


@pytest.mark.parametrize("nodes", [1, 2, 4])
def test_few_nodes_reach_the_maximum_of_their_own_approximation(nodes):
    data = simulated([[1.5, 0], [0.6, 1.0]], 30, 8, seed=1)
    fit = jl.fit("y ~ x + (1 + x | g)", data, nodes=nodes, cov="model")
    moved = [
        jl.fit(
            "y ~ x + (1 + x | g)", data, nodes=nodes, fixed={"x": fit.coef["x"] + h * fit.se["x"]}
        )
        for h in (-0.01, 0.01)
    ]
    assert [(fit.loglik - each.loglik) / 5e-5 for each in moved] == approx([1, 1], abs=0.02)


def test_a_variance_of_zero_is_an_answer():
    data = pd.DataFrame({"g": np.repeat(range(12), 6), "x": [0, 0, 0, 1, 1, 1] * 12})
    data["y"] = [0, 0, 1, 0, 1, 1] * 12
    fit, plain = jl.fit("y ~ x + (1 | g)", data), jl.fit("y ~ x", data)
    assert fit.coef.tolist() == approx([*plain.coef, 0], abs=1e-7)
    assert fit.coef.iloc[-1] == fit.icc == 0
    as_in_r = jl.fit("y ~ x + (1 | g)", data, cov="model")
    assert as_in_r.se.tolist() == approx([*plain.se, np.nan], nan_ok=True, rel=1e-4)
    assert "On a bound, and so with no error: sd(Intercept|g)" in str(fit)
    lower, upper = fit.conf_int("profile").iloc[-1]
    assert fit.conf_int().iloc[-1, 1] > upper  # which allows for the few groups
    held = jl.fit("y ~ x + (1 | g)", data, fixed={"sd(Intercept|g)": upper})
    assert [lower, 2 * (fit.loglik - held.loglik)] == approx([0, chi2.ppf(0.95, 1)], abs=1e-3)
    drawn = fit.bootstrap(100, kind="parametric")
    assert drawn.counts["converged"] == 100
    assert 0.1 < (drawn.coef.iloc[:, -1] > 0).mean() < 0.6


def test_a_variance_is_tested_on_its_bound():
    fit, plain = fit_of("cbpp"), jl.fit("incidence ~ period", HERDS, trials="size")
    test = fit.compare(plain)
    assert test["chi2"] == approx(2 * (fit.loglik - plain.loglik))
    assert test["p"] == approx(chi2.sf(test["chi2"], 1) / 2)


def test_effects_and_predictions():
    fit = fit_of("cbpp")
    sd, herd = fit.coef.iloc[-1], HERDS[HERDS.herd == 7]
    z = fit.coef.iloc[0] + np.append(0, fit.coef.iloc[1:4])

    def loss(b):
        kept = herd["size"] - herd.incidence
        return b**2 / sd**2 / 2 - np.sum(
            herd.incidence * log_expit(z + b) + kept * log_expit(-z - b)
        )

    mode = minimize_scalar(loss, tol=1e-10).x
    assert fit.random_effects.loc[7, "Intercept"] == approx(mode)
    assert fit.icc == approx(sd**2 / (sd**2 + np.pi**2 / 3))
    averaged = [quad(lambda u, at=at: expit(at + sd * u) * norm.pdf(u), -9, 9)[0] for at in z]
    both = pd.concat([herd, herd.assign(herd=99)])
    assert fit.predict_proba(both) == approx([*expit(z + mode), *averaged])
    assert fit.predict_proba(herd, population=True) == approx(averaged)
    assert fit.risks("period").risks["risk"].tolist() == approx(averaged)
    with pytest.raises(jl.DataError, match="population=True"):
        fit.predict_interval(herd)


def test_a_resample_takes_each_copy_of_a_group_as_its_own():
    data = pd.DataFrame({"g": [0, 1, 2], "k": [2, 9, 16], "n": 20})
    draws = jl.fit("k ~ 1 + (1 | g)", data, trials="n").bootstrap(60).coef.to_numpy()
    expected = jl.fit("k ~ 1 + (1 | g)", data.assign(k=[2, 2, 16]), trials="n").coef.to_numpy()
    assert np.abs(draws - expected).max(axis=1).min() < 1e-3


def test_groups_with_one_outcome_each_are_separated():
    data = pd.DataFrame({"g": np.repeat(range(8), 3), "y": np.repeat([0, 1] * 4, 3)})
    with pytest.raises(jl.SeparationError, match=r"sd\(Intercept\|g\)"):
        jl.fit("y ~ 1 + (1 | g)", data)


@pytest.mark.parametrize(
    ("terms", "options", "message"),
    [
        ("(period | herd)", {}, "two slopes"),
        ("(1 | herd)", {"loss": "poisson"}, "logistic, probit or cloglog"),
        ("(1 | herd)", {"nodes": 0}, "whole number"),
        ("period", {"nodes": 5}, "random effects"),
    ],
)
def test_refusals(terms, options, message):
    with pytest.raises(jl.DataError, match=message):
        jl.fit(f"incidence ~ 1 + {terms}", HERDS, trials="size", **options)


def test_parametric_resamples_have_default_intervals():
    fit = jl.fit("y ~ x + (1 | g)", simulated([[1.5]], 30, 8))
    limits = fit.bootstrap(100, kind="parametric").conf_int()
    assert limits.to_numpy() == approx(fit.conf_int().to_numpy(), abs=0.5)


def test_a_slope_that_groups_cannot_show_is_refused():
    data = simulated([[1]], 20, 5)
    with pytest.raises(jl.DataError, match="vary within groups"):
        jl.fit("y ~ x + (1 + arm | g)", data.assign(arm=data.g % 2))


@pytest.mark.slow
def test_a_correlation_is_free_beside_a_deviation_that_may_be_zero():
    data = simulated([[1]], 20, 8).assign(year=lambda rows: 2000 + 3 * rows.w)
    limits = jl.fit("y ~ x + (1 + year | g)", data, nodes=3).conf_int()
    assert limits.loc["sd(year|g)", "lower"] == approx(0, abs=1e-12)
    assert limits.iloc[-1].tolist() == approx([-1, 1])


@pytest.mark.slow
def test_separation_within_groups_is_named():
    data = simulated([[1]], 12, 5)
    with pytest.raises(jl.SeparationError, match="'marker'"):
        jl.fit("y ~ marker + (1 | g)", data.assign(marker=data.y + 2 * np.sin(data.g)))


def test_labels_may_mix_numbers_and_text():
    data = simulated([[1]], 10, 6)
    mixed = data.assign(g=[label if label % 2 else f"site {label}" for label in data.g])
    found, expected = (jl.fit("y ~ x + (1 | g)", d).random_effects for d in (mixed, data))
    assert found.loc["site 4"].tolist() == approx(expected.loc[4].tolist())


def test_a_deviation_that_the_rows_do_not_bound_has_an_open_interval():
    rng, group = np.random.default_rng(8), np.repeat(np.arange(15), 3)
    x = rng.normal(size=45)
    y = rng.random(45) < expit(x + 2 * rng.normal(size=15)[group])
    fit = jl.fit("y ~ x + (1 | g)", pd.DataFrame({"y": y, "x": x, "g": group}))
    assert fit.conf_int("profile", terms="sd(Intercept|g)")["upper"].item() == np.inf


def test_fits_with_other_quadratures_are_not_compared():
    toenail = jl.datasets.toenail()[:400]
    laplace = jl.fit("outcome ~ month + (1 | ID)", toenail, nodes=1)
    with pytest.raises(jl.DataError, match="nodes"):
        laplace.compare(jl.fit("outcome ~ month + treatment + (1 | ID)", toenail, nodes=9))
