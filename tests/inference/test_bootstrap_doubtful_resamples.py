"""Resamples that a zero gradient alone would pass as converged."""

import numpy as np
import pytest
from scipy.special import expit
from support import textbook_newton

import jaxlogit as jl


def with_rare_level(n, seed, outcomes):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    y = (rng.random(n) < expit(x)) * 1.0
    y[: len(outcomes)] = outcomes
    return np.column_stack([x, np.arange(n) < len(outcomes)]), y


@pytest.mark.parametrize("seed", range(7, 13))
def test_a_resample_without_a_rare_level_is_rank_deficient(seed):
    X, y = with_rare_level(100, seed, [0, 1])
    indices = np.random.default_rng(seed).integers(0, 100, (64, 100))
    has_first, has_second = ((indices == row).any(axis=1) for row in (0, 1))
    expected = np.select(
        [has_first & has_second, has_first | has_second],
        [jl.Status.CONVERGED, jl.Status.SEPARATED],
        jl.Status.RANK_DEFICIENT,
    )
    np.testing.assert_array_equal(jl.fit(X, y).bootstrap(indices=indices).status, expected)


@pytest.mark.parametrize("n", [60, 300])
def test_parametric_cloglog_resamples_are_separated_as_often_as_theory_says(n):
    X, y = with_rare_level(n, 0, [0, 1, 1, 1, 1])
    fit = jl.fit(X, y, loss="cloglog")
    chance = fit.predict_proba()[:5].prod()
    seen = np.mean(fit.bootstrap(256, kind="parametric").coef["x1"] == np.inf)
    assert chance > 0.15
    assert abs(seen - chance) < 3.5 * np.sqrt(chance * (1 - chance) / 256)


def test_coefficients_that_rest_on_light_rows_are_as_exact_as_the_others():
    rng = np.random.default_rng(0)
    x, light = rng.normal(size=2000), np.arange(2000) < 1000
    X, y = np.column_stack([x, light, x * light]), (rng.random(2000) < expit(x - 0.5)) * 1.0
    weights, indices = np.where(light, 1, 1e6), rng.integers(0, 2000, (16, 2000))
    fit = jl.fit(X, y, sampling_weights=weights)
    exact = [textbook_newton(X[rows], y[rows], weights[rows] / 1e6)[0] for rows in indices]
    assert np.max(np.abs(fit.bootstrap(indices=indices).coef - np.array(exact)) / fit.se) < 1e-4
