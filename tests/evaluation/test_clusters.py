"""With clusters, an evaluation's intervals rest on each cluster's sum."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, logit
from scipy.stats import beta, norm, t

import jaxlogit as jl

RNG = np.random.default_rng(0)
SITE, W = RNG.integers(0, 25, 300), RNG.uniform(1, 4, 300)
Z = (RNG.normal(size=300) + RNG.normal(size=25)[SITE]).round(1)
Y, P = (RNG.random(300) < expit(Z + RNG.normal(size=25)[SITE])) * 1, expit(Z)


@pytest.mark.parametrize("weights", [None, W])
def test_errors_are_sums_over_clusters(weights):
    result = jl.evaluate(Y, P, sampling_weights=weights, cluster=SITE)
    found = pickle.loads(pickle.dumps(result)).table
    w = np.ones(300) if weights is None else weights
    assert "in 25 clusters" in repr(result)
    shares = [w * (y == Y) / w[y == Y].sum() for y in (1, 0)]
    sizes = [1 / np.sum(np.bincount(SITE, each) ** 2) for each in shares]
    margins = t.ppf(0.975, min(sizes) - 1) * np.array([0, -1, 1])

    wins = (1 + np.sign(Z[:, None] - Z)) / 2
    auc, placements = shares[0] @ wins @ shares[1], (wins @ shares[1], shares[0] @ wins)
    parts = zip(shares, placements, sizes, strict=True)
    sums = sum(np.bincount(SITE, s * (v - auc)) / np.sqrt(1 - 1 / k) for s, v, k in parts)
    logits = logit(auc) + margins * np.linalg.norm(sums) / (auc * (1 - auc))
    assert_allclose(found.loc["auc"], expit(logits))

    line = jl.fit(Z[:, None], Y, sampling_weights=weights, cluster=SITE, cov="HC0")
    assert_allclose(found.loc["calibration_slope"], line.coef["x0"] + margins * line.se["x0"])


def test_copies_of_a_row_in_one_cluster_add_nothing():
    rows = np.arange(300)
    once = jl.evaluate(Y, P, cluster=rows)
    copied = jl.evaluate(*(each.repeat(4) for each in (Y, P)), cluster=rows.repeat(4))
    counted = jl.evaluate(Y, P, freq_weights=np.full(300, 4), cluster=rows)
    assert_allclose(once.auc_interval, jl.evaluate(Y, P).auc_interval)
    # Korn and Graubard's limits for independent rows: Clopper and Pearson's, at a smaller n.
    n, share = jl.evaluate(Y, P).calibration(3)[["n", "observed"]].to_numpy().T
    n = n * (norm.ppf(0.975) / t.ppf(0.975, n - 1)) ** 2
    k = n * share
    limits = np.transpose([beta.ppf(0.025, k, n - k + 1), beta.ppf(0.975, k + 1, n - k)])
    for result in (copied, counted):
        assert_allclose(result.table, once.table)
        assert_allclose(result.calibration_curve(), once.calibration_curve())
        assert_allclose(result.calibration(3)[["lower", "upper"]], limits)


def test_a_bins_interval_covers_with_few_clusters():
    rng, site, covered = np.random.default_rng(0), np.arange(240) // 20, 0
    for _ in range(300):  # By symmetry the true share is a half.
        y = rng.random(240) < expit(rng.normal(size=12)[site])
        bins = jl.evaluate(y, np.full(240, 0.5), cluster=site).calibration(1)
        covered += bins["lower"].item() < 0.5 < bins["upper"].item()
    assert covered / 300 > 0.94


def test_nested_clusters_are_the_wider_and_crossed_ones_are_refused():
    nested = jl.evaluate(Y, P, cluster=[SITE, SITE // 2])
    assert_allclose(nested.table, jl.evaluate(Y, P, cluster=SITE // 2).table)
    for cluster, cause in (([SITE, np.arange(300) % 7], "cross"), (0 * SITE, "one cluster")):
        with pytest.raises(jl.DataError, match=cause):
            jl.evaluate(Y, P, cluster=cluster)
