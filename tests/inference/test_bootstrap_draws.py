"""The resamples follow the distributions that they claim to."""

import io
import sys

import numpy as np
import pytest
from scipy import stats
from scipy.special import logit
from support import BIRTHWT, simulate

import jaxlogit as jl
from jaxlogit.data.blocks import Block
from jaxlogit.inference.resamples import schemes as resampling

B, N = 4000, 12
ROWS = Block(np.arange(N * 1.0)[:, None], np.arange(N) % 2.0)
STRATA = np.array(list("abbabbabbabb"))

pytestmark = pytest.mark.usefixtures("float64")


def draw(scheme, block=ROWS, is_frequency=False, strata=None, cluster=None):
    group = resampling.population(block, is_frequency, strata, cluster)
    weights = np.asarray(scheme(group, 0)(range(B)), float)
    return group, weights


def assert_multinomial(counts, shares):
    total = counts[0].sum()
    assert np.all(counts.sum(axis=1) == total)
    assert stats.chisquare(counts.sum(axis=0), B * total * shares).pvalue > 1e-3
    covariance = total * (np.diag(shares) - np.outer(shares, shares))
    np.testing.assert_allclose(np.cov(counts.T), covariance, atol=0.12 * covariance.max())
    assert abs(np.corrcoef(counts[1:, 0], counts[:-1, 0])[0, 1]) < 4 / np.sqrt(B)


def test_rows_are_drawn_uniformly():
    assert_multinomial(draw(resampling.with_replacement)[1], np.full(N, 1 / N))


@pytest.mark.parametrize("n", [60, 700, 20_000])  # few, many and nearly all are Poisson counts
def test_many_rows_are_multinomial(n):
    rows = Block(np.arange(n * 1.0)[:, None], np.arange(n) % 2.0)
    group = resampling.population(rows, False, None, None)
    n_resamples = 4_000_000 // n
    counts = resampling.with_replacement(group, 3)(range(n_resamples))
    assert np.all(counts.sum(axis=1) == n)

    found = np.bincount(np.minimum(counts, 8).ravel())
    chances = np.append(stats.binom.pmf(range(8), n, 1 / n), stats.binom.sf(7, n, 1 / n))
    assert stats.chisquare(found, counts.size * chances).pvalue > 1e-3
    assert 1e-3 < stats.chisquare(counts.sum(axis=0, dtype=int)).pvalue < 1 - 1e-3

    # Neighbours are where a weak generator would show, and halves where the picks would.
    excess, noise = counts - 1.0, 4 / np.sqrt(counts.size)
    for lag in (1, 2, 16, 32):
        assert np.mean(excess[:, lag:] * excess[:, :-lag]) == pytest.approx(-1 / n, abs=noise)
        assert np.mean(excess[lag:] * excess[:-lag]) == pytest.approx(0, abs=noise)
    halves = excess[:, : n // 2].sum(axis=1)
    assert np.mean(halves**2) == pytest.approx(n / 4, rel=4 * np.sqrt(2 / n_resamples))


@pytest.mark.parametrize("most", [3, 40])  # one by one, and by one multinomial draw
def test_frequencies_are_drawn_as_repeated_rows(most):
    counts = np.resize([1.0, 2, most], N)
    weights = draw(resampling.with_replacement, ROWS._replace(weights=counts), True)[1]
    assert_multinomial(weights, counts / counts.sum())


def test_trials_are_drawn_one_by_one():
    block = Block(np.array([[0.0], [1.0]]), np.array([3.0, 10]), np.array([20.0, 30]))
    group, weights = draw(resampling.with_replacement, block)
    assert sorted(group.counts) == [3, 10, 17, 20]
    assert_multinomial(weights, group.counts / 50)


def test_a_row_brings_its_sampling_weight():
    w = np.linspace(0.5, 30, N)
    weights = draw(resampling.with_replacement, ROWS._replace(weights=w))[1]
    assert_multinomial(np.round(weights / w, 4), np.full(N, 1 / N))


def test_strata_keep_their_sizes():
    weights = draw(resampling.with_replacement, strata=STRATA)[1]
    for label, size in (("a", 4), ("b", 8)):
        assert weights[0, label == STRATA].sum() == size
        assert_multinomial(weights[:, label == STRATA], np.full(size, 1 / size))


def test_strata_of_very_different_sizes_are_each_multinomial():
    # The small ones often get too many Poisson counts, and the large one never does.
    sizes = np.array([3, 8, 389])
    strata = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], sizes))
    rows = Block(np.arange(400.0)[:, None], np.arange(400) % 2.0)
    weights = draw(resampling.with_replacement, rows, strata=strata)[1]
    for label, size in enumerate(sizes):
        assert weights[0, strata == label].sum() == size
        assert_multinomial(weights[:, strata == label], np.full(size, 1 / size))


def test_a_resample_depends_only_on_its_number():
    rows = Block(np.arange(900.0)[:, None], np.arange(900) % 2.0)
    weighting = resampling.with_replacement(resampling.population(rows, False, None, None), 0)
    np.testing.assert_array_equal(weighting([2999, 5, 17]), weighting(range(3000))[[2999, 5, 17]])


def test_clusters_are_drawn_whole():
    cluster = np.array([0, 1, 2, 3, 0, 0, 0, 1, 1, 2, 0, 0])
    weights = draw(resampling.with_replacement, cluster=cluster)[1]
    np.testing.assert_array_equal(weights, weights[:, cluster])
    assert_multinomial(weights[:, :4], np.full(4, 1 / 4))


def test_bayesian_weights_are_dirichlet():
    counts = np.resize([1.0, 2.5], N)
    weights = draw(resampling.bayesian, ROWS._replace(weights=counts), True)[1]
    for j in (0, 1):
        share = stats.beta(counts[j], counts.sum() - counts[j])
        assert stats.kstest(weights[:, j] / counts.sum(), share.cdf).pvalue > 1e-3


def test_identical_rows_are_merged_whatever_their_layout():
    counts, x, y = np.array([400, 100, 300, 200]), np.array([0.0, 0, 1, 1]), np.array([0, 1, 0, 1])
    rows = np.random.default_rng(0).permutation(np.repeat(np.arange(4), counts))
    long = jl.fit(x[rows, None], y[rows]).bootstrap(B)
    assert len(long._group.counts) == 4
    for fit in (
        jl.fit(x[:, None], y, freq_weights=counts),
        jl.fit([[0.0], [1.0]], [100, 200], trials=[500, 500]),
    ):
        np.testing.assert_allclose(fit.bootstrap(B).coef, long.coef, atol=1e-5)
    assert long.coef.iloc[:, 1].std() == pytest.approx(np.sqrt(np.sum(1 / counts)), rel=0.05)


def test_parametric_outcomes_are_binomial():
    fit = jl.fit([[0.0], [1.0]], [30, 50], trials=[100, 100])
    intercepts = fit.bootstrap(B, kind="parametric").coef["Intercept"].to_numpy()
    for events in (22, 30, 36):
        share = np.mean(intercepts < logit((events + 0.5) / 100))
        assert share == pytest.approx(stats.binom.cdf(events, 100, 0.3), abs=2 / np.sqrt(B))


def test_frequency_weights_give_the_resamples_of_repeated_rows():
    (X, y), counts = simulate(170, 3), np.resize([2, 0, 1, 1, 1], 170)
    weighted = jl.fit(X, y, freq_weights=counts).bootstrap(256)
    repeated = jl.fit(X.repeat(counts, axis=0), y.repeat(counts)).bootstrap(256)
    np.testing.assert_allclose(weighted.coef, repeated.coef, atol=1e-5)
    np.testing.assert_allclose(weighted.conf_int("bca"), repeated.conf_int("bca"), atol=1e-5)


def test_a_clustered_fit_is_resampled_by_cluster():
    X, y = simulate(90, 3)
    fit = jl.fit(X.repeat(2, axis=0), y.repeat(2), cluster=np.arange(90).repeat(2))
    found = fit.bootstrap(256)
    assert "by cluster" in found.scheme
    exact = jl.fit(X, y).bootstrap(256).coef
    np.testing.assert_allclose(found.coef, exact, atol=1e-5)


def test_a_seed_fixes_the_resamples_whatever_the_batch_size():
    fit = jl.fit(*simulate(150, 3))
    for kind in ("cases", "bayesian"):
        few, many = fit.bootstrap(21, kind=kind, batch_size=8), fit.bootstrap(256, kind=kind)
        np.testing.assert_allclose(few.coef, many.coef[:21], atol=1e-5)
        assert not np.allclose(fit.bootstrap(256, kind=kind, seed=1).coef, many.coef, atol=0.01)


@pytest.mark.parametrize(
    "options, reason",
    [
        ({"n_resamples": 0}, "n_resamples"),
        ({"seed": -1}, "seed"),
        ({"kind": "wild"}, "kind"),
        ({"batch_size": 0}, "batch_size"),
        ({"strata": "rase"}, "race"),
        ({"strata": np.arange(189)}, "every resample would be the same"),
        ({"strata": "race", "cluster": "race"}, "every resample would be the same"),
        ({"strata": "race", "cluster": "age"}, "spans several strata"),
        ({"cluster": np.zeros(189)}, "one cluster"),
        ({"kind": "parametric", "cluster": "age"}, "independent"),
        ({"indices": np.zeros((2, 100), int)}, "189 rows"),
        ({"indices": np.full((2, 189), -1)}, "from 0"),
        ({"indices": np.zeros((2, 189))}, "whole numbers"),
        ({"indices": np.zeros((2, 189), int), "seed": 1}, "leave out"),
    ],
)
def test_bad_options_name_their_cause(birth_fit, options, reason):
    with pytest.raises(jl.DataError, match=reason):
        birth_fit.bootstrap(**options)


def test_fractional_frequencies_cannot_be_drawn(births):
    with pytest.raises(jl.DataError, match="whole numbers"):
        jl.fit(BIRTHWT, births, freq_weights=np.full(189, 1.5)).bootstrap()


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_only_on_a_terminal(birth_fit, monkeypatch, is_terminal):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", stream := Stream())
    birth_fit.bootstrap(256)
    assert ("Refitting" in stream.getvalue()) if is_terminal else not stream.getvalue()
