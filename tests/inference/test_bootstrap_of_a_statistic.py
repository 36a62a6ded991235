"""jl.bootstrap, for any function of a table."""

import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats
from scipy.special import logit
from support import simulate

import jaxlogit as jl

SKEWED = np.random.default_rng(0).lognormal(size=40)


@pytest.mark.parametrize("method", ["percentile", "basic", "bca"])
def test_limits_match_scipy_on_the_same_resamples(method):
    options = {"n_resamples": 300, "method": method, "rng": np.random.default_rng(1)}
    expected = stats.bootstrap((SKEWED,), np.std, **options).confidence_interval
    indices = np.random.default_rng(1).integers(0, 40, (300, 40))
    found = jl.bootstrap(np.std, SKEWED, indices=indices)
    assert found.conf_int(method).iloc[0].tolist() == approx(list(expected))
    assert str(pickle.loads(pickle.dumps(found))) == str(found)


@pytest.mark.parametrize("options", [{}, {"strata": "y"}, {"cluster": "g"}, {"kind": "bayesian"}])
def test_a_fit_is_resampled_as_by_its_own_bootstrap(options):
    X, y = simulate(60, 1)
    data = pd.DataFrame({"x": X[:, 0], "y": y, "g": np.arange(60) // 3})

    def fit(rows, weights=None):
        return jl.fit(rows[["x"]].to_numpy(), rows.y.to_numpy(), freq_weights=weights)

    found = jl.bootstrap(fit, data, 40, seed=3, **options)
    expected = jl.fit("y ~ x", data).bootstrap(40, seed=3, **options)
    assert found.values.to_numpy() == approx(expected.coef.to_numpy(), abs=1e-3)
    assert np.diff(found.conf_int()) == approx(np.diff(expected.conf_int()), rel=0.2)


@pytest.mark.parametrize("labels", [[3, 4, 9], ["a", "b", "c"]])
def test_copies_of_a_cluster_are_distinct(labels):
    data = pd.DataFrame({"g": np.repeat(labels, 2)})
    found = jl.bootstrap(lambda rows: {"n": rows.g.nunique()}, data, 30, cluster="g")
    assert (found.values["n"] == 3).all()


def test_small_strata_are_rescaled():
    pairs = np.random.default_rng(0).normal(size=(40, 2))
    found = jl.bootstrap(np.mean, pairs.ravel(), 1500, strata=np.arange(80) // 2).conf_int()
    se = np.linalg.norm(np.diff(pairs)) / 80
    assert np.diff(found).item() == approx(2 * stats.t.ppf(0.975, 40) * se, rel=0.08)


def test_failures_are_counted_and_a_fault_on_the_whole_data_is_raised():
    data = pd.DataFrame({"x": [0, 0, 1, 1, 2, 2], "y": [0, 1, 0, 1, 0, 1]})
    indices = [[0, 1, 2, 3, 4, 5], [0, 0, 2, 3, 4, 5], [0, 2, 4, 0, 2, 4], [2, 3, 4, 5, 4, 5]]
    with pytest.warns(jl.DataWarning, match="3 of 4 resamples"):
        found = jl.bootstrap(lambda rows: jl.fit("y ~ C(x)", rows), data, indices=indices)
    assert found.counts == {"converged": 1, "separated": 1, "rank_deficient": 1, "failed": 1}
    with pytest.raises(KeyError):
        jl.bootstrap(lambda rows: rows["z"].mean(), data)


def test_separated_resamples_take_their_limits():
    data = pd.DataFrame({"t": [1] * 8 + [0] * 24, "y": [1] * 7 + [0] + [1, 0] * 12})

    def several(rows):
        fit = jl.fit("y ~ t", rows)
        return {
            **fit.coef,
            "ratio": fit.odds_ratios()["odds_ratio"]["t"],
            "inverse": np.exp(-fit.coef["t"]),
            "risk": fit.predict_proba(pd.DataFrame({"t": [1]}))[0],
        }

    indices = np.random.default_rng(0).integers(0, 32, (12, 32))
    found = jl.bootstrap(several, data, indices=indices)
    exposed, others = np.array([data.iloc[i].groupby("t").y.mean()[[1, 0]] for i in indices]).T
    slope = logit(exposed) - logit(others)
    expected = np.c_[logit(others), slope, np.exp(slope), np.exp(-slope), exposed]
    assert found.counts["separated"] == np.sum(exposed == 1) > 1
    assert found.values.to_numpy() == approx(expected, abs=1e-6)
    assert found.conf_int().loc["t", "upper"] == np.inf

    with pytest.warns(jl.DataWarning, match="undetermined.*SeparationError"):
        errors = jl.bootstrap(lambda rows: jl.fit("y ~ t", rows).se, data, indices=indices[:6])
    assert errors.values["t"].isna().tolist() == (exposed[:6] == 1).tolist()
    with pytest.raises(jl.SeparationError):
        jl.fit("y ~ t", data.drop(7))


def test_only_the_resamples_own_warnings_are_silenced():
    def statistic(values):
        jl.evaluate([0, 1, 1], [0.2, 0.7, np.nan])
        pool.submit(jl.evaluate, [0, 1, 1, 1], [0.2, 0.7, 0.5, np.nan]).result()
        return values.mean()

    with ThreadPoolExecutor(1) as pool, warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        jl.bootstrap(statistic, np.arange(3.0), 2)
    texts = [str(each.message)[:14] for each in seen]
    # The estimate, two resamples and three for the jackknife.
    assert (texts.count("Dropped 1 of 3"), texts.count("Dropped 1 of 4")) == (1, 6)


def test_clustered_limits_are_values_that_the_statistic_can_take():
    births = jl.datasets.birthwt().assign(ward=np.arange(189) % 12, site=np.arange(189) // 38)
    visits = jl.bootstrap(lambda rows: rows.ftv.median(), births, 400, cluster="ward")
    assert visits.conf_int().upper.item() < 1.5  # no ward's median is above 1
    rare = jl.bootstrap(lambda rows: (rows.bwt < 1500).mean(), births, 400, cluster="site")
    assert rare.conf_int().lower.item() == 0
