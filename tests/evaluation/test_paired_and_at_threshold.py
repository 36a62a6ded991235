"""Sensitivity and its kin at a threshold, and paired comparisons of two models."""

import dataclasses
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxlogit as jl
from jaxlogit.evaluation.tally import tally, with_clusters
from jaxlogit.evaluation.thresholds import at_threshold

TEST = jl.datasets.pima_test()
Y = (TEST["type"] == "Yes").to_numpy() * 1
W, SITE = 1.0 + TEST["npreg"].to_numpy(), np.arange(332) % 20


@pytest.fixture(scope="module")
def risks():
    formulas = "type ~ glu + bmi + ped + age", "type ~ glu"
    return [jl.fit(each, jl.datasets.pima_train()).predict_proba(TEST) for each in formulas]


def compare(y, p, q, **design):
    return jl.evaluate(y, p, **design).compare(jl.evaluate(y, q, **design))


def test_plain_rows_have_wilsons_limits(risks):
    table = jl.evaluate(Y, risks[0], level=0.9).at_threshold(0.3)
    counts = [(90, 109), (175, 223), (90, 138), (175, 194)]  # from R's table(y, p >= 0.3)
    expected = [(k / n, *stats.binomtest(k, n).proportion_ci(0.9, "wilson")) for k, n in counts]
    assert_allclose(table, expected)


def test_a_rule_that_flags_nobody_has_no_positive_predictive_value(risks):
    for design in ({}, {"sampling_weights": W, "cluster": SITE}):
        table = jl.evaluate(Y, risks[0], **design).at_threshold(np.inf)
        assert table.loc["positive_predictive_value"].isna().all()
        assert 0 == table.loc["sensitivity", "lower"] < table.loc["sensitivity", "upper"] < 0.5
    with pytest.raises(jl.DataError, match="from 0 to 1"):
        jl.evaluate(Y, risks[0]).at_threshold(30)


def test_sampling_weights_have_korn_and_graubards_limits(risks):
    found = jl.evaluate(Y, risks[0], sampling_weights=1000 * W).at_threshold(0.3).loc["sensitivity"]
    w, hit = W[Y == 1] / W[Y == 1].sum(), risks[0][Y == 1] >= 0.3
    share = w @ hit
    n = share * (1 - share) / np.sum((w * (hit - share)) ** 2)
    n *= (stats.norm.ppf(0.975) / stats.t.ppf(0.975, 1 / (w @ w) - 1)) ** 2
    k = n * share
    limits = stats.beta.ppf(0.025, k, n - k + 1), stats.beta.ppf(0.975, k + 1, n - k)
    assert_allclose(found, [share, *limits])
    # R's svyciprop(method="beta") counts the degrees of freedom a little differently.
    assert_allclose(limits, [0.744790504911, 0.914771511199], atol=0.002)


def test_copies_within_a_cluster_add_nothing(risks):
    rows = np.arange(332)
    once = jl.evaluate(Y, risks[0], cluster=rows).at_threshold(0.3)
    copied = jl.evaluate(Y.repeat(3), risks[0].repeat(3), cluster=rows.repeat(3))
    assert_allclose(copied.at_threshold(0.3), once)
    exact = stats.binomtest(90, 109).proportion_ci()
    assert_allclose(once.loc["sensitivity", ["lower", "upper"]], exact, atol=0.002)
    copies = compare(*(each.repeat(3) for each in (Y, *risks)), cluster=rows.repeat(3))
    assert_allclose(copies, compare(Y, *risks, cluster=rows))


def test_the_comparison_is_that_of_proc(risks):
    table = compare(TEST["type"], *risks)
    in_r = [0.061422635455, 0.0221667669456, 0.1006785039640, 0.0021643261621]  # roc.test
    assert_allclose(table.loc["auc"], in_r, rtol=1e-8)
    losses = {
        "brier": [(p - Y) ** 2 for p in risks],
        "log_loss": [-stats.bernoulli.logpmf(Y, p) for p in risks],
    }
    for name, (first, second) in losses.items():
        mean, se = np.mean(first - second), stats.sem(first - second)
        limits, p = stats.norm.interval(0.95, mean, se), 2 * stats.norm.sf(abs(mean) / se)
        assert_allclose(table.loc[name], [mean, *limits, p])


def test_counts_are_repeated_rows(risks):
    counts = TEST["npreg"].to_numpy() % 4  # some are zero
    repeated = [each.repeat(counts) for each in (Y, *risks)]
    assert_allclose(compare(Y, *risks, freq_weights=counts), compare(*repeated))
    counted = jl.evaluate(Y, risks[0], freq_weights=counts)
    assert_allclose(counted.at_threshold(), jl.evaluate(*repeated[:2]).at_threshold())


@pytest.mark.parametrize("clusters", [None, SITE])
def test_a_weighted_comparison_sums_over_its_units(risks, clusters):
    table = compare(Y, *risks, sampling_weights=W, cluster=clusters)
    units = np.arange(332) if clusters is None else clusters
    shares = [W * (y == Y) / W[y == Y].sum() for y in (1, 0)]
    sizes = [1 / np.sum(np.bincount(units, each) ** 2) for each in shares]
    gain = np.subtract(*(np.sign(p[:, None] - p) / 2 for p in risks))  # for each pair of rows
    difference, placements = shares[0] @ gain @ shares[1], (gain @ shares[1], shares[0] @ gain)
    parts = zip(shares, placements, sizes, strict=True)
    sums = sum(np.bincount(units, s * (v - difference)) / np.sqrt(1 - 1 / k) for s, v, k in parts)
    t = stats.t(min(sizes) - 1, difference, np.linalg.norm(sums))
    assert_allclose(table.loc["auc"], [difference, *t.interval(0.95), 2 * t.cdf(0)])
    if clusters is not None:  # R's svymean of the differences in squared error
        estimate, _, upper, _ = table.loc["brier"]
        assert estimate == pytest.approx(-0.02158133103)
        se = (upper - estimate) / stats.t.ppf(0.975, min(sizes) - 1)
        assert se == pytest.approx(0.01582, rel=0.005)


def test_differences_without_a_variance(risks):
    recalibrated = compare(Y, risks[0], risks[0] ** 2)
    assert recalibrated.loc["auc"].tolist() == [0, 0, 0, 1] and recalibrated.loc["brier", "p"] < 1
    with pytest.warns(jl.DataWarning, match="'auc' has no interval"):
        perfect = compare([0, 0, 1, 1], [0.1, 0.2, 0.7, 0.8], [0.2, 0.1, 0.9, 0.6])
    assert perfect.loc["auc"].isna().tolist() == [False, True, True, True]
    with pytest.warns(jl.DataWarning, match="'log_loss' has no interval"):
        assert compare(Y, risks[0].round(), risks[1]).loc["log_loss", "difference"] == np.inf


def test_only_the_same_rows_are_compared(risks):
    p, q = risks
    first, gap = jl.evaluate(TEST["type"], p), np.arange(332) == 1
    others = {
        "332 rows and the other 331.*either cannot predict": (Y, np.where(gap, np.nan, q), {}),
        "outcomes differ": (Y[::-1], q[::-1], {}),
        "different labels": (TEST["type"].set_axis(np.arange(332)[::-1]), q, {}),
        "the same event": (TEST["type"], 1 - q, {"event": "No"}),
        "different weights": (Y, q, {"sampling_weights": np.ones(332)}),
        "different clusters": (Y, q, {"cluster": SITE}),
    }
    for cause, (y, probability, options) in others.items():
        with pytest.warns(jl.DataWarning) if "331" in cause else np.errstate():
            other = jl.evaluate(y, probability, **options)
        with pytest.raises(jl.DataError, match=cause):
            first.compare(other)
    assert Y[1] == Y[2]  # so only their positions tell these two apart
    with pytest.warns(jl.DataWarning), pytest.raises(jl.DataError, match="positions"):
        compare(Y, np.where(gap, np.nan, p), np.where(np.roll(gap, 1), np.nan, q))
    with pytest.raises(jl.DataError, match="earlier version"):
        first.compare(dataclasses.replace(first, _rows=None))


def test_a_pickle_can_be_compared_but_holds_no_labels_of_rows(risks):
    y = pd.Series(Y, [f"patient {k}" for k in range(332)])
    stored = pickle.dumps(jl.evaluate(y, risks[0]))
    assert b"patient" not in stored
    assert_allclose(pickle.loads(stored).compare(jl.evaluate(y, risks[1])), compare(Y, *risks))


def test_the_advice_for_trials_works():
    events, trials, p = np.array([1, 3, 6]), 8, np.array([0.2, 0.4, 0.7])
    with pytest.raises(jl.DataError, match="give each row twice"):
        jl.evaluate(events, p)
    result = jl.evaluate([1, 1, 1, 0, 0, 0], [*p, *p], freq_weights=[*events, *(trials - events)])
    assert_allclose(result.at_threshold()["estimate"], [6 / 10, 12 / 14, 6 / 8, 12 / 16])


@pytest.mark.slow
def test_sensitivity_covers_with_few_clusters():
    """Each cluster has a sensitivity of its own, drawn from a beta distribution with mean 0.75."""
    rng, site, y = np.random.default_rng(0), np.arange(160) // 20, np.arange(160) % 2
    covered = []
    for _ in range(1000):
        p = np.where(rng.random(160) < rng.beta(4.5, 1.5, 8)[site], 0.8, 0.2)
        counts = with_clusters(tally(y, p, np.ones(160), False), y, p, np.ones(160), site)
        _, lower, upper = at_threshold(counts, 0.5, 0.95, 1).loc["sensitivity"]
        covered.append(lower <= 0.75 <= upper)
    assert 0.935 < np.mean(covered) < 0.985
