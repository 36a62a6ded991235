import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.special import logsumexp
from scipy.stats.contingency import odds_ratio
from support import FAMILIES, numeric_maximum

import jaxlogit as jl

INFERT = jl.datasets.infert()


def conditional(formula, data, within="set", **options):
    return jl.fit(formula, data, loss="conditional", within=within, **options)


@pytest.mark.parametrize("case", FAMILIES["conditional"])
def test_matches_clogit(case):
    r = FAMILIES["conditional"][case]
    fit = conditional(r["formula"], getattr(jl.datasets, case)(), r["within"])
    assert fit.coef.tolist() == approx(list(r["coef"].values()), rel=1e-9)
    assert fit.se.tolist() == approx(list(r["se"].values()), rel=1e-9)
    assert fit.loglik == approx(r["loglik"], rel=1e-10)


def test_one_table_gives_fishers_conditional_odds_ratio():
    cells = pd.DataFrame({"x": [1, 0], "k": [45, 55], "n": [150, 350], "set": 1})
    fit = conditional("k ~ x", cells, trials="n")
    assert np.exp(fit.coef["x"]) == approx(odds_ratio([[45, 105], [55, 295]]).statistic)


def test_a_hundred_events_of_five_hundred():
    rng = np.random.default_rng(0)
    x = 3 * rng.normal(size=(3, 500))
    y = np.argsort(np.argsort(-x - rng.logistic(size=x.shape))) < 100

    def loglik(b):
        sums = np.full((101, 3), -np.inf)  # of products over subsets, by their size
        sums[0] = 0
        for column in (b[0] * x).T:
            sums[1:] = np.logaddexp(sums[1:], sums[:-1] + column)
        return b[0] * x[y].sum() - sums[100].sum()

    fit = jl.fit(x.reshape(-1, 1), y.ravel(), loss="conditional", within=np.repeat(range(3), 500))
    coef, se = numeric_maximum(loglik, [1.0])
    assert [fit.coef["x0"], fit.loglik] == approx([coef[0], loglik(coef)], rel=1e-8)
    assert fit.se["x0"] == approx(se[0], rel=1e-5)


def test_a_far_outlier_loses_no_digits(float64):
    z, y = np.array([900.0, -700, 0.3, -0.2, 1.0]), np.array([1.0, 0, 1, 0, 0])
    assert jl.losses.conditional(z, y) == approx(logsumexp(z[2:]) - 0.3, rel=1e-12)


def test_the_summary_counts_empty_sets_and_names_constant_terms():
    data = INFERT.assign(case=INFERT.case * (INFERT.stratum > 5))
    with pytest.warns(jl.DataWarning, match="age"):
        fit = conditional("case ~ induced + age", data, "stratum")
    assert "83, of which 5 have one outcome only" in str(fit)
    assert "Never vary within a set: age" in str(fit)


def test_a_resample_takes_each_copy_of_a_set_as_its_own():
    """With two sets there are three resamples, and two copies of one set give its own estimate."""
    cells = pd.DataFrame({"x": [1, 0, 1, 0], "k": [5, 2, 3, 4], "n": 8, "set": [0, 0, 1, 1]})
    fits = [
        conditional("k ~ x", cells.iloc[rows], trials="n") for rows in ([0, 1], [2, 3], range(4))
    ]
    draws = fits[2].bootstrap(40).coef["x"].round(5).unique()
    assert sorted(draws) == approx(sorted(fit.coef["x"] for fit in fits), abs=2e-5)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("case ~ induced + strata(stratum)", {}, "within="),
        ("case ~ induced", {"loss": "conditional"}, "needs within="),
        ("case ~ induced", {"within": "stratum"}, 'loss="conditional"'),
        ("case ~ induced", {"loss": "conditional", "within": INFERT.case}, "No set"),
        ("case ~ 1", {"loss": "conditional", "within": "stratum"}, "needs a predictor"),
        (
            "case ~ induced",
            {"loss": "conditional", "within": "stratum", "cluster": "spontaneous"},
            "splits",
        ),
    ],
)
def test_refusals(formula, options, message):
    with pytest.raises(jl.DataError, match=message):
        jl.fit(formula, INFERT, **options)


def test_rounding_is_no_variation_within_a_set():
    noise = np.sin(np.arange(len(INFERT)))
    data = INFERT.assign(level=(np.sqrt(INFERT.stratum) + noise) - noise)
    with pytest.warns(jl.DataWarning, match="'level'"):
        fit = conditional("case ~ induced + level", data, "stratum")
    assert "Never vary within a set: level" in str(fit)
