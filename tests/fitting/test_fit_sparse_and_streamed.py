"""Sparse, wide, streamed and large data give what dense data in memory give."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest
from scipy import sparse
from scipy.special import expit, softmax
from support import simulate, textbook_newton

import jaxlogit as jl


def assert_same_fit(actual, expected, errors=True):
    np.testing.assert_allclose(actual.coef, expected.coef, rtol=1e-7)
    assert actual.loglik == pytest.approx(expected.loglik, rel=1e-9)
    if errors:
        np.testing.assert_allclose(actual.se, expected.se, rtol=1e-6)


def wide_problem(n=1000, p=3000, per_row=12):
    rng = np.random.default_rng(0)
    columns = (p * rng.random(n * per_row) ** 3).astype(int)
    rows = np.repeat(np.arange(n), per_row)
    X = sparse.csr_array((rng.exponential(size=len(rows)), (rows, columns)), shape=(n, p))
    return X, (rng.random(n) < expit(X @ rng.normal(size=p) / 2)) * 1.0


def assert_optimal(X, y, coef, l1, l2):
    residuals = (expit(X @ coef[1:] + coef[0]) - y) / len(y)
    slope, active = residuals @ X + l2 * coef[1:], coef[1:] != 0
    assert abs(residuals.sum()) < 1e-9
    np.testing.assert_allclose(slope[active], -l1 * np.sign(coef[1:][active]), rtol=0, atol=1e-9)
    assert np.all(np.abs(slope[~active]) <= l1 + 1e-12)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"intercept": False},
        {"loss": "cloglog"},
        {"loss": "softmax"},
        {"cov": "HC3", "freq_weights": np.arange(200) % 3, "offset": np.linspace(-1, 1, 200)},
        {"penalty": jl.L1(0.01, standardize=True)},
        {"penalty": jl.L2(0.01)},
    ],
    ids=lambda options: "+".join(options),
)
def test_sparse_equals_dense(options):
    X, y = simulate(200, 3)
    X[X < -0.3] = 0
    if options.get("loss") == "softmax":
        y[::4] = 2
    actual, expected = (jl.fit(A, y, **options) for A in (sparse.csc_matrix(X), X))
    assert_same_fit(actual, expected, errors="penalty" not in options)


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
def test_a_timestamp_is_standardised_exactly(storage):
    X, y = simulate(200, 3)
    X, w = np.round(100 * X), np.arange(200) % 3
    X[X[:, 1] < 0, 1] = 0
    spread = np.repeat(X, w, axis=0).std(axis=0)
    expected = jl.fit(X, y, penalty=jl.L1(0.01 * spread), freq_weights=w).coef
    X[:, 0] += 1.7e9
    actual = jl.fit(storage(X), y, penalty=jl.L1(0.01, standardize=True), freq_weights=w).coef
    assert expected["x0"] != 0
    np.testing.assert_allclose(actual.iloc[1:], expected.iloc[1:], rtol=1e-7)


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_wide_fit_is_optimal_and_never_dense(l1_ratio):
    X, y = wide_problem()
    penalty = (jl.L1 if l1_ratio else jl.L2)(0.002)
    coef = jl.fit(X, y, penalty=penalty).coef.to_numpy()
    assert_optimal(X, y, coef, 0.002 * l1_ratio, 0.002 * (1 - l1_ratio))
    tracemalloc.start()
    jl.fit(X, y, penalty=penalty, init=coef)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * np.prod(X.shape) / 5


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
def test_wide_fit_in_several_chunks_is_optimal(l1_ratio):
    X, y = wide_problem(n=15_001, per_row=20)
    coef = jl.fit(X, y, penalty=jl.ElasticNet(0.001, l1_ratio)).coef.to_numpy()
    assert_optimal(X, y, coef, 0.001 * l1_ratio, 0.001 * (1 - l1_ratio))


def test_wide_lasso_finds_a_column_that_matters_only_beside_another():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 1600)) / 10
    signal, noise = rng.normal(size=(2, 400))
    y = (rng.random(400) < expit(3 * signal)) * 1.0
    noise -= np.polyval(np.polyfit(y, noise, 1), y)  # no gradient at the start
    X[:, 0], X[:, 1] = signal + noise + 50, noise
    coef = jl.fit(X, y, penalty=jl.L1(0.01)).coef.to_numpy()
    assert coef[2] < -1
    assert_optimal(X, y, coef, 0.01, 0)


@pytest.mark.parametrize("n_columns", [400, 1700])
def test_a_weak_lasso_with_far_more_columns_than_rows(n_columns):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(120, n_columns)) + rng.normal(size=(120, 1))
    y = (rng.random(120) < expit(X[:, :10] @ rng.normal(size=10))) * 1.0
    coef = jl.fit(X, y, penalty=jl.L1(1e-5)).coef.to_numpy()
    assert np.count_nonzero(coef) <= 120
    assert_optimal(X, y, coef, 1e-5, 0)


def test_wide_fit_beside_a_timestamp():
    X, y = wide_problem()
    seconds = np.round(1e5 * (np.random.default_rng(1).normal(size=len(y)) + y))
    near, far = (
        jl.fit(sparse.hstack([(seconds + origin)[:, None], X[:, 1:]]), y, penalty=jl.L2(0.002))
        for origin in (0, 1.7e12)
    )
    np.testing.assert_allclose(far.coef.iloc[1:], near.coef.iloc[1:], rtol=1e-6, atol=1e-9)


def test_wide_path_is_optimal_throughout():
    X, y = wide_problem()
    path = jl.fit_path(X, y, standardize=False, alphas=3, min_ratio=0.2, cv=2)
    assert path.scores["n_nonzero"].iloc[0] == 0 < path.scores["n_nonzero"].iloc[1]
    for alpha, coef in path.coef.iterrows():
        assert_optimal(X, y, coef.to_numpy(), alpha, 0)


@pytest.mark.parametrize("n_columns", [450, 1600])
def test_path_is_optimal_before_and_after_it_outgrows_the_working_set(n_columns):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, n_columns))
    y = (rng.random(150) < expit(X[:, :5].sum(axis=1))) * 1.0
    path = jl.fit_path(X, y, l1_ratio=0.05, standardize=False, alphas=5, min_ratio=0.01, cv=2)
    sizes = path.scores["n_nonzero"]
    assert 0 < sizes.iloc[1] < 200 and sizes.iloc[-1] > 256
    for alpha, coef in path.coef.iterrows():
        assert_optimal(X, y, coef.to_numpy(), 0.05 * alpha, 0.95 * alpha)


def test_wide_softmax_is_optimal():
    X, y = wide_problem(p=1000)
    y[::3] = 2
    fit = jl.fit(X, y, loss="softmax", penalty=jl.L2(0.01))
    coef = np.column_stack([np.zeros(1001), fit.coef])
    coef -= coef.mean(axis=1, keepdims=True)
    residuals = softmax(X @ coef[1:] + coef[0], axis=1) - np.eye(3)[y.astype(int)]
    np.testing.assert_allclose(X.T @ residuals / len(y), -0.01 * coef[1:], rtol=0, atol=1e-9)


def test_wide_softmax_lasso_is_optimal():
    X, y = wide_problem(p=1000)
    y[::3] = 2
    fit = jl.fit(X, y, loss="softmax", penalty=jl.L1(0.004))
    residuals = np.asarray(fit.predict_proba(X)) - np.eye(3)[y.astype(int)]
    pull = np.abs(X.T @ residuals / len(y)).max(axis=1)
    active = np.asarray(fit.coef)[1:].any(axis=1)
    assert 0 < active.sum() < 300
    np.testing.assert_allclose(pull[active], 0.004, rtol=0, atol=1e-9)
    assert np.all(pull[~active] <= 0.004 + 1e-12)


def test_separation_in_a_free_column_of_a_wide_fit():
    X, y = wide_problem()
    X = sparse.hstack([(y * (np.arange(len(y)) < 20))[:, None], X[:, 1:]])
    with pytest.raises(jl.SeparationError) as error:
        jl.fit(X, y, penalty=jl.L2(0.01 * (np.arange(X.shape[1]) > 0)))
    assert error.value.terms == ["x0"]


@pytest.mark.slow
def test_large_fit_matches_the_textbook_and_finds_separation():
    X, y = simulate(200_000, 30)
    X = X * np.geomspace(0.01, 100, 30) + X[:, :1] / 100
    fit, (coef, se) = jl.fit(X, y), textbook_newton(X, y)
    np.testing.assert_allclose(fit.coef, coef, rtol=1e-7)
    np.testing.assert_allclose(fit.se, se, rtol=1e-7)
    X[:, 7] = y * (np.arange(len(y)) % 40_001 < 3)
    with pytest.raises(jl.SeparationError) as error:
        jl.fit(X, y)
    assert error.value.terms == ["x7"]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Sorted, so that the first chunk sees one level, one outcome and a narrow range of times."""
    X, y = simulate(240, 2)
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"y": y, "x": X[:, 0], "time": 1.7e9 + np.round(1e4 * X[:, 1])})
    data = data.assign(
        arm=rng.choice(["a", "b"], 240, p=[0.7, 0.3]),
        site=rng.integers(12, size=240),
        count=rng.integers(3, size=240),
        n=y + rng.integers(1, 4, size=240),
        grade=rng.integers(3, size=240),
        twice=2 * data["x"] + 1,
        marker=y * (np.arange(240) % 50 < 2),
    ).sort_values(["arm", "y", "time"], ignore_index=True)
    data.loc[:69, "count"] = 0
    folder = tmp_path_factory.mktemp("rows")
    data[:100].to_parquet(folder / "1.parquet")
    data[100:].to_parquet(folder / "2.parquet")
    return data, jl.ParquetFiles(folder, chunk_rows=70)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cov": "HC3", "trials": "n"},
        {"cluster": "site", "offset": "x"},
        {"sampling_weights": "count", "loss": "cloglog"},
        {"penalty": jl.L1(0.02, standardize=True), "freq_weights": "count"},
        {"loss": "softmax"},
    ],
    ids=lambda options: "+".join(options),
)
def test_stream_equals_memory(stored, options):
    formula = ("grade" if options.get("loss") == "softmax" else "y") + " ~ scale(x) + time + arm"
    expected, actual = (jl.fit(formula, source, **options) for source in stored)
    np.testing.assert_allclose(actual.coef, expected.coef, rtol=1e-7)
    if "penalty" not in options:
        np.testing.assert_allclose(actual.se, expected.se, rtol=1e-6)


def test_redundancy_and_separation_in_a_stream(stored):
    data, files = stored
    with pytest.warns(UserWarning, match=r"Redundant.*twice"):
        fit = jl.fit("y ~ x + twice + time", files)
    np.testing.assert_allclose(fit.coef.dropna(), jl.fit("y ~ x + time", data).coef, rtol=1e-7)
    with pytest.raises(jl.SeparationError) as error:
        jl.fit("y ~ x + time + marker", files)
    assert error.value.terms == ["marker"]


def test_a_wide_stream_is_held_in_memory_or_refused(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    level = np.arange(6400) % 1600
    y = (rng.random(6400) < expit(rng.normal(size=1600)[level])) * 1.0
    pd.DataFrame({"y": y, "level": level}).to_parquet(tmp_path / "rows.parquet")
    files = jl.ParquetFiles(tmp_path, chunk_rows=2500)
    coef = jl.fit("y ~ C(level)", files, penalty=jl.L2(0.001)).coef.to_numpy()
    assert_optimal(sparse.eye_array(1600, format="csr")[level][:, 1:], y, coef, 0, 0.001)

    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=7e7))
    with pytest.raises(jl.DataError, match="holds its rows in memory"):
        jl.fit("y ~ C(level)", files, penalty=jl.L2(0.001))


def test_what_needs_dense_rows_says_so(stored):
    X, y = simulate(200, 3)
    with pytest.raises(jl.DataError, match=r"Firth.*dense"):
        jl.fit(sparse.csr_array(X), y, penalty=jl.Firth())
    with pytest.raises(jl.DataError, match="in memory"):
        jl.fit_path("y ~ x", stored[1])
    with pytest.raises(jl.DataError, match="in memory"):
        jl.fit_many("y ~ x", stored[1], by="arm")


@pytest.mark.parametrize(("n", "p"), [(300, 120), (80, 500)])
def test_a_weak_elastic_net_on_nearly_collinear_columns(n, p):
    rng = np.random.default_rng(0)
    hidden = rng.normal(size=(n, 5))
    X = hidden[:, np.arange(p) % 5] + 0.01 * rng.normal(size=(n, p))
    y = (rng.logistic(size=n) < hidden[:, 0]).astype(float)
    coef = jl.fit(X, y, penalty=jl.ElasticNet(1e-5, 0.5)).coef.to_numpy()
    assert_optimal(X, y, coef, 5e-6, 5e-6)


@pytest.mark.parametrize(("n", "p"), [(100, 1200), (5000, 80)])
def test_the_folds_of_a_large_path_score_as_fits_of_their_own(n, p):
    rng = np.random.default_rng(1)
    X, folds = rng.normal(size=(n, p)), np.arange(n) % 3
    y = (rng.logistic(size=n) < X[:, :3].sum(axis=1)).astype(float)
    path = jl.fit_path(X, y, standardize=False, alphas=20, cv=folds)
    for alpha in path.alphas[[5, 13, 18]]:
        assert_optimal(X, y, path.coef.loc[alpha].to_numpy(), alpha, 0)
        fit = jl.fit(X[folds != 1], y[folds != 1], penalty=jl.L1(alpha))
        expected = jl.evaluate(y[folds == 1], fit.predict_proba(X[folds == 1])).log_loss
        assert path.fold_scores.loc[alpha, 1] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("penalty", [jl.L1(0.004), jl.ElasticNet(0.002, 0.5), jl.L2(0.01, True)])
def test_resamples_that_share_a_hessian_are_their_own_fits(storage, penalty):
    X, y = simulate(2000, 40)
    rng = np.random.default_rng(0)
    X[:, :10] = np.arange(2000)[:, None] % 400 == np.arange(10)  # their curvature varies much
    indices = rng.integers(0, 2000, (25, 2000))
    found = jl.fit(storage(X), y, penalty=penalty).bootstrap(indices=indices).coef
    expected = [jl.fit(X[rows], y[rows], penalty=penalty).coef for rows in indices]
    errors = np.abs(found.to_numpy() - expected) / jl.fit(X, y, penalty="firth").se.to_numpy()
    assert errors.max() < 1e-4


@pytest.mark.parametrize("n_columns", [5, 40, 300])
@pytest.mark.parametrize("alpha", [1e-5, 1e-7])
def test_a_lasso_drops_a_column_that_its_resample_lacks(n_columns, alpha):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(2500, n_columns)), rng.integers(0, 2, 2500)
    X[:, 0], y[:2] = np.arange(2500) < 2, 0
    fit = jl.fit(X, y, penalty=jl.L1(alpha))
    assert fit.coef.iloc[1] < -3
    assert (fit.bootstrap(indices=rng.integers(2, 2500, (3, 2500))).coef.iloc[:, 1] == 0).all()
