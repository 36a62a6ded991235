import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.special import expit, logit
from support import FAMILIES, assert_matches, numeric_maximum

import jaxlogit as jl

R, WINE = FAMILIES["ordinal"], jl.datasets.wine()
LEVELS = ["Low", "Medium", "High"]


def housing(**options):
    options = {"loss": "ordinal", "levels": LEVELS, "freq_weights": "Freq"} | options
    return jl.fit("Sat ~ Infl + Type + Cont", jl.datasets.housing(), **options)


@pytest.mark.parametrize("case", R)
def test_matches_clm(case):
    r, data = R[case], WINE if case == "wine" else jl.datasets.housing()
    loss = "ordinal_probit" if "probit" in case else "ordinal"
    fit = jl.fit(r["formula"], WINE, loss=loss) if case == "wine" else housing(loss=loss)
    assert list(fit.coef.index) == list(r["coef"])
    assert_matches(fit.coef, r["coef"])
    assert_matches(fit.se, r["se"])
    assert fit.loglik == approx(r["loglik"], rel=1e-10)
    assert fit.predict_proba(data.head(1)).iloc[0].tolist() == approx(r["first_row_probabilities"])
    limits = fit.conf_int("profile", terms=list(r["profile_95"]["lower"]))
    for side, expected in r["profile_95"].items():
        assert_matches(limits[side], expected, atol=2e-5)
    for term, expected in r.get("parallel_tests", {}).items():
        assert fit.parallel_tests().loc[term, ["chi2", "df"]].to_dict() == approx(expected)


def test_a_separated_parallel_test_is_blank():
    fit = jl.fit("rating ~ temp + contact", WINE, loss="ordinal")
    with pytest.warns(jl.DataWarning, match="temp"):
        assert fit.parallel_tests()["chi2"].isna().tolist() == [True, False]


def test_free_slopes_of_one_factor_are_its_cumulative_odds():
    table = pd.crosstab(WINE.contact, WINE.rating)
    above = logit(1 - table.cumsum(axis=1).div(table.sum(axis=1), axis=0).iloc[:, :-1])
    fit = jl.fit("rating ~ contact", WINE, loss="ordinal", nonparallel=["contact"])
    assert fit.coef.tolist() == approx([*-above.loc["no"], *(above.loc["yes"] - above.loc["no"])])
    assert np.log(fit.odds_ratios(of="contact")["odds_ratio"]).tolist() == approx(
        fit.coef[4:].tolist()
    )


def test_two_levels_are_logistic_regression():
    births = jl.datasets.birthwt()
    plain, ordinal = (jl.fit("low ~ lwt", births, loss=loss) for loss in ("logistic", "ordinal"))
    assert ordinal.coef.tolist() == approx((plain.coef * [-1, 1]).tolist())


def test_the_order_never_comes_from_the_alphabet():
    table = jl.datasets.housing()
    for column in (table.Sat, pd.Categorical(table.Sat, LEVELS)):
        with pytest.raises(jl.DataError, match="levels="):
            jl.fit("Sat ~ Cont", table.assign(Sat=column), loss="ordinal")
    ordered = table.assign(Sat=pd.Categorical(table.Sat, LEVELS, ordered=True))
    assert jl.fit("Sat ~ Cont", ordered, loss="ordinal").classes == tuple(LEVELS)
    with pytest.raises(jl.DataError, match="leaves out 'High'"):
        housing(levels=LEVELS[:2])


def test_an_empty_level_is_left_out():
    with pytest.warns(jl.DataWarning, match="'Fair'"):
        assert housing(levels=["Low", "Fair", "Medium", "High"]).coef.equals(housing().coef)


@pytest.mark.parametrize("lost", [1, 3, 5])
def test_a_resample_that_loses_a_level(lost):
    fit, kept = (jl.fit("rating ~ temp + contact", WINE, loss="ordinal"), WINE.rating != lost)
    rows = np.resize(np.flatnonzero(kept), len(WINE))
    draw = fit.bootstrap(indices=[rows]).coef.iloc[0].to_numpy()
    alone = jl.fit("rating ~ temp + contact", WINE.iloc[rows], loss="ordinal").coef.to_numpy()
    place, value = {1: (0, -np.inf), 3: (2, alone[1]), 5: (3, np.inf)}[lost]
    assert draw == approx(np.insert(alone, place, value), abs=1e-5)


def test_many_levels():
    rng = np.random.default_rng(0)
    x = rng.normal(size=3000)
    y = pd.qcut(x + rng.logistic(size=3000), 300, labels=False)
    fit = jl.fit(x[:, None], y, loss="ordinal")
    edges = np.concatenate([[-np.inf], fit.coef[:-1], [np.inf]])
    assert np.all(np.diff(edges) > 0)

    def loglik(b):
        return np.sum(np.log(expit(edges[y + 1] - x * b[0]) - expit(edges[y] - x * b[0])))

    assert numeric_maximum(loglik, [1.0])[0] == approx(fit.coef["x0"])
    assert fit.loglik == approx(loglik([fit.coef["x0"]]))


def test_a_level_of_no_weight_is_left_out():
    table = WINE.assign(count=1 * ~WINE.rating.isin([1, 3]))
    with pytest.warns(jl.DataWarning, match="no weight"):
        fit = jl.fit("rating ~ contact", table, loss="ordinal", freq_weights="count")
    rest = jl.fit("rating ~ contact", table[table["count"] > 0], loss="ordinal")
    assert fit.coef.to_dict() == approx(rest.coef.to_dict())


def test_resamples_that_lose_neighbouring_levels():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(16, 1))
    y, rows = x[:, 0] + rng.logistic(size=16), rng.integers(0, 16, (4, 16))
    draws = jl.fit(x, y, loss="ordinal").bootstrap(indices=rows).coef["x0"]
    alone = [jl.fit(x[some], y[some], loss="ordinal").coef["x0"] for some in rows]
    assert draws.tolist() == approx(alone, abs=1e-5)


def test_a_fixed_threshold_may_be_far_from_the_others():
    fit = jl.fit("rating ~ 1", WINE, loss="ordinal", fixed={"2|3": 4})
    counts = WINE.rating.value_counts().sort_index().to_numpy()
    assert expit(fit.coef["1|2"]) == approx(expit(4) * counts[0] / counts[:2].sum())
    with pytest.raises(jl.DataError, match="must rise"):
        jl.fit("rating ~ 1", WINE, loss="ordinal", fixed={"1|2": 1, "3|4": 0})


def test_parametric_resamples_pass_over_rows_of_no_weight():
    table = WINE.assign(count=np.arange(len(WINE)) % 3)
    fit = jl.fit("rating ~ contact", table, loss="ordinal", freq_weights="count")
    limits = fit.bootstrap(200, kind="parametric").conf_int(terms="contact")
    assert limits.to_numpy() == approx(fit.conf_int(terms="contact").to_numpy(), abs=0.4)


@pytest.mark.parametrize("loss", ["ordinal", "softmax", "poisson"])
def test_no_new_rows_have_no_predictions(loss):
    assert len(jl.fit("rating ~ contact", WINE, loss=loss).predict_proba(WINE[:0])) == 0
