"""A factor of many levels is held sparse, and answers as its dense indicators do."""

import pickle
import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxlogit as jl


def table(n_levels=120, each=80):
    rng, n = np.random.default_rng(0), n_levels * each
    g, x = np.arange(n) % n_levels, rng.normal(size=n)
    y = rng.logistic(size=n) < x / 2 + rng.normal(size=n_levels)[g] / 3
    y[: 2 * n_levels] = np.arange(2 * n_levels) < n_levels  # each level has both outcomes
    columns = {"y": y * 1, "x": x, "time": 1.7e9 + 1e4 * rng.random(n), "w": rng.integers(1, 3, n)}
    return pd.DataFrame(columns | {"g": pd.Categorical(g), "h": rng.choice(list("abc"), n)})


DATA = table()
INDICATORS = np.eye(120)[DATA.g.to_numpy()][:, 1:]
X = np.column_stack([DATA.x, INDICATORS, DATA.time])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss": "probit", "freq_weights": DATA.w},
        {"cov": "HC1", "offset": DATA.w / 3},
        {"penalty": jl.L2(1e-3)},
        {"penalty": jl.L1(2e-4)},
    ],
)
def test_the_fit_is_that_of_the_indicators(options):
    fit, dense = jl.fit("y ~ x + g + time", DATA, **options), jl.fit(X, DATA.y, **options)
    assert_allclose(fit.coef, dense.coef, 1e-7, 1e-12)
    if "penalty" not in options:
        assert_allclose(fit.cov, dense.cov, 1e-6, 1e-14)


def test_what_follows_a_fit(tmp_path):
    fit, dense = jl.fit("y ~ x + g + time", DATA), jl.fit(X, DATA.y)
    fit = pickle.loads(pickle.dumps(fit))
    assert_allclose(fit.risks("x", [0, 1]).risks, dense.risks("x0", [0, 1]).risks, 1e-6)
    assert_allclose(
        fit.conf_int("profile", terms=["x"]), dense.conf_int("profile", terms=["x0"]), 1e-6
    )
    assert_allclose(fit.bootstrap(3).coef, dense.bootstrap(3).coef, 1e-3, 1e-4)
    without = jl.fit("y ~ x + time", DATA)
    assert_allclose(fit.lr_tests().loc["g"].iloc[0], without.deviance - dense.deviance, 1e-7)
    fit.save(tmp_path / "model.json")
    new = DATA[:4].assign(x=DATA.x[:4].where([True, False, True, True]))
    found = jl.load(tmp_path / "model.json").predict_interval(new).to_numpy()
    assert np.isnan(found[1]).all()
    assert_allclose(found[[0, 2, 3]], dense.predict_interval(X[[0, 2, 3]]), 1e-6)


@pytest.mark.parametrize("terms", ["g * x", "0 + C(g, contr.sum) + h:x", "h + g + I(g == 3)"])
@pytest.mark.filterwarnings("ignore::jaxlogit.DataWarning")
def test_crossed_contrasted_and_redundant_terms(terms):
    fit = jl.fit(f"y ~ {terms}", DATA)
    dense = jl.fit(f"y ~ {terms}", DATA, loss=lambda z, y: jl.losses.logistic(z, y))
    assert_allclose(fit.coef, dense.coef, 1e-7, 1e-10)
    assert_allclose(fit.se, dense.se, 1e-6)


@pytest.mark.parametrize(("level", "count"), [(7, 1), (0, 120)])
def test_a_level_with_one_outcome_is_named(level, count):
    with pytest.raises(jl.SeparationError) as error:
        jl.fit("y ~ x + g", DATA.assign(y=DATA.y.where(DATA.g != level, 1)))
    assert len(error.value.terms) == count
    assert "g[T.7]" in error.value.terms and "x" not in error.value.terms


def test_no_dense_design_is_made():
    data = table(600, 50)
    jl.fit("y ~ x + g", DATA)
    tracemalloc.start()
    errors = jl.fit("y ~ x + g", data).se
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert errors.notna().all() and peak < 8 * 600 * len(data) / 5


@pytest.mark.parametrize(
    "terms", ["x + g + h", "np.exp(x / 3) * h + g", "0 + g + x + I(2 * w) + w"]
)
@pytest.mark.filterwarnings("ignore:Redundant")
@pytest.mark.slow
def test_effects_are_those_of_the_dense_design(terms):
    sparse = jl.fit(f"y ~ {terms}", DATA)
    dense = jl.fit(f"y ~ {terms}", DATA, devices=jax.devices()[:1])  # which rules out a sparse X
    for ask in (
        lambda fit: fit.risks("g", [3, 7], by="h").ratios,
        lambda fit: fit.marginal_effects("x", by="h"),
        lambda fit: fit.odds_ratios(of="x").drop(columns="reference"),
    ):
        assert_allclose(ask(sparse), ask(dense), 1e-6)
    resampled = (f.bootstrap(4).marginal_effects("x", method="percentile") for f in (sparse, dense))
    assert_allclose(*(table[["lower", "upper"]] for table in resampled), 1e-4)


@pytest.mark.slow
def test_effects_make_no_dense_design():
    data = table(600, 50)
    fit = jl.fit("y ~ np.exp(x / 3) + g", data)
    tracemalloc.start()
    fit.risks("x", [0, 1]), fit.marginal_effects("x")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 600 * len(data) / 5
