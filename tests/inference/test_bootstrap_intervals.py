"""From resampled values to limits and their Monte Carlo errors."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit
from support import R, simulate, textbook_newton

import jaxlogit as jl
from jaxlogit.inference.resamples.intervals import METHODS, interval


def test_the_patients_of_the_lessons():
    rng = np.random.default_rng(0)
    age, dose = rng.normal(0, 1, 2000), rng.normal(0, 1, 2000)
    y = rng.uniform(size=2000) < expit(-1 + 0.8 * age - 1.2 * dose)
    indices = [np.random.default_rng(s).integers(0, 2000, 2000) for s in range(300)]
    table = jl.fit(np.c_[age, dose], y).bootstrap(indices=indices).odds_ratios("percentile")
    expected = [[1.97659, 2.50371], [0.25499, 0.33693]]
    np.testing.assert_allclose(table[["lower", "upper"]], expected, rtol=0, atol=5e-6)


@pytest.mark.parametrize("method", METHODS)
def test_birthwt_matches_r_within_monte_carlo_error(birth_fit, birth_bootstrap, method):
    limits, errors = birth_bootstrap.conf_int(method), birth_bootstrap.monte_carlo_error(method)
    for term in ("age", "lwt", "smoke"):
        error = np.hypot(errors.loc[term], 0.015 * birth_fit.se[term])
        assert np.all(errors.loc[term] < 0.15 * birth_fit.se[term])
        assert np.all(
            np.abs(limits.loc[term] - R["birthwt"]["bootstrap_95"][term][method]) < 3 * error
        )


def test_birthwt_has_a_few_separated_resamples(birth_fit, birth_bootstrap):
    # Those that miss all 5 normal births with hypertension, or all 7 low ones.
    chance = (1 - 5 / 189) ** 189 + (1 - 7 / 189) ** 189
    assert birth_fit.bootstrap(40_000).counts["separated"] / 40_000 == pytest.approx(
        chance, rel=0.2
    )
    assert np.isinf(birth_bootstrap.coef["ht"]).any()
    assert np.isfinite(birth_bootstrap.conf_int()).all(axis=None)


def test_a_contrast_of_one_term_is_that_term(birth_bootstrap):
    for method in METHODS:
        found = birth_bootstrap.contrast({"ht": 1}, odds_ratio=True, method=method).iloc[0]
        expected = birth_bootstrap.odds_ratios(method).loc["ht"]
        np.testing.assert_allclose(found[expected.index], expected, 1e-7)
        assert found["n_resamples"] == birth_bootstrap.coef["ht"].count()


def test_risk_intervals_are_quantiles_of_the_resampled_risks():
    X, y = simulate(150, 3)
    found = jl.fit(X, y).bootstrap(256)
    coef = found.coef.to_numpy().T
    low, high = (expit(coef[0] + v * coef[1] + X[:, 1:] @ coef[2:]).mean(axis=0) for v in (0, 1))
    table = found.risks(
        found.coef.columns[1], [0, 1], method="percentile", fixed_covariates=True
    ).differences
    np.testing.assert_allclose(
        table[["lower", "upper"]].iloc[0], np.percentile(high - low, [2.5, 97.5])
    )


@pytest.mark.parametrize("by_cluster", [False, True])
def test_bca_agrees_with_the_jackknife_version(by_cluster):
    X, y = simulate(180, 3, strength=2)
    unit = np.arange(180) // (2 if by_cluster else 1)
    fit = jl.fit(X, y, cluster=unit if by_cluster else None)
    found = fit.bootstrap(20_000)  # so that the gaps between neighbouring draws do not matter
    left_out = np.array([textbook_newton(X[unit != u], y[unit != u])[0] for u in np.unique(unit)])
    acceleration = -stats.skew(left_out) / (6 * np.sqrt(len(left_out)))
    bias = stats.norm.ppf((found.coef < fit.coef).mean())

    def limits(acceleration):
        z = bias + stats.norm.ppf([[0.025], [0.975]])
        shares = stats.norm.cdf(bias + z / (1 - acceleration * z))
        return np.array([np.quantile(found.coef.iloc[:, j], shares[:, j]) for j in range(4)])

    distances = found.conf_int().to_numpy() - fit.coef.to_numpy()[:, None]
    if by_cluster:  # then the limits move out, as far as CR2's do from the plain sandwich's
        plain = jl.fit(X, y, cluster=unit, cov="HC0").se * np.sqrt(89 / 90)
        factor = fit.se * stats.t.ppf(0.975, fit.df) / (plain * stats.norm.ppf(0.975))
        distances /= factor.to_numpy()[:, None]

    # The jackknife differs from the exact derivative by terms of order 1/n.
    gap = np.linalg.norm(fit.coef.to_numpy()[:, None] + distances - limits(acceleration))
    assert gap < 0.15 * np.linalg.norm(limits(0) - limits(acceleration))


def test_bca_counts_a_repeat_of_the_estimate_as_half():
    values = np.repeat([-2.0, -1, 0, 1, 2], [100, 200, 400, 200, 100])
    draws = (values + 1e-9)[:, None]  # as a solver leaves them
    limits = interval(draws, np.zeros(1), 0.9, "bca", np.zeros(1)).limits
    np.testing.assert_allclose(limits, [[-2, 2]])


@pytest.mark.parametrize("method", METHODS)
def test_monte_carlo_errors_are_the_spread_between_seeds(method):
    draws = np.random.default_rng(0).gamma(9, size=(2000, 600))
    found = interval(draws, np.full(600, 9.0), 0.95, method, np.full(600, 0.03))
    typical = np.sqrt(np.mean(found.errors**2, axis=0))
    np.testing.assert_allclose(typical, found.limits.std(axis=0), rtol=0.15)


def test_infinite_values_count_and_missing_ones_do_not():
    draws = np.r_[np.arange(96.0), [np.inf] * 5, [np.nan] * 50][:, None]
    for level, expected in ((0.8, [10, 90]), (0.95, [2.5, np.inf])):
        found = interval(draws, np.zeros(1), level, "percentile", np.zeros(1))
        assert found.limits[0].tolist() == pytest.approx(expected)


def test_a_limit_beyond_the_resamples_has_an_infinite_error():
    found = interval(np.arange(20.0)[:, None], np.zeros(1), 0.99, "percentile", np.zeros(1))
    assert np.isinf(found.errors).all()
