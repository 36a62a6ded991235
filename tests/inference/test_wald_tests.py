"""Joint tests. R's figures are from car's Anova and linearHypothesis, and nnet."""

import numpy as np
import pytest
from pytest import approx
from scipy import stats
from support import simulate

import jaxlogit as jl


def test_terms_match_car(births):
    found = jl.fit("low ~ bs(age, df=4) + race * smoke + lwt", births).wald_tests("wald")
    assert found.to_dict("list") == {
        "statistic": approx([7.16438286462, 2.54500304024, 3.44203375381]),
        "df": [4, 1, 2],
        "p": approx([0.127452176637, 0.110643697983, 0.178884152231]),
    }


def test_contrasts_match_car_under_robust_errors(births):
    fit = jl.fit("low ~ race + smoke + lwt", births, cov="HC3")
    races = {"race[T.other]": 1, "race[T.white]": -1}
    for what in (
        [races, "smoke"],
        {"races": races, "smoke": {"smoke": 1}, "a repeat": races | {"smoke": 3}},
        lambda b: [b["race[T.other]"] - b["race[T.white]"], b["smoke"]],
    ):
        assert fit.joint_test(what).tolist() == approx([9.48100891077, 2, 0.00873423904])


def test_a_softmax_term_is_tested_in_every_class():
    fit = jl.fit("Sat ~ Infl + Type", jl.datasets.housing(), freq_weights="Freq", loss="softmax")
    assert fit.wald_tests().loc["Type"].tolist()[:2] == approx([54.6155893, 6])
    assert fit.joint_test("Type").tolist()[:2] == approx([54.6155893, 6])


def test_a_redundant_column_is_not_counted(births):
    with pytest.warns(jl.DataWarning, match="Redundant"):
        fit = jl.fit("low ~ race + white", births.assign(white=births.race == "white"))
    assert fit.wald_tests()["df"].tolist() == [1, 0]


def test_one_clustered_coefficient_has_its_t_test():
    fit = jl.fit("y ~ trt + week", jl.datasets.bacteria(), cluster="ID")
    found = fit.wald_tests().loc["week"]
    assert [found["p"], found["denominator_df"]] == approx([fit.p_values["week"], fit.df["week"]])


@pytest.mark.parametrize("q", [3, 26])
def test_identical_clusters_give_hotellings_test(q):
    X = np.tile(simulate(60, q)[0], (40, 1))
    first = np.random.default_rng(0).random(1200) < 0.5  # mirrored, so that every slope is zero
    fit = jl.fit(X, np.r_[first, ~first], cluster=np.arange(2400) // 60)
    assert fit.joint_test([f"x{j}" for j in range(q)])["denominator_df"] == approx(40 - q)


def test_a_clustered_test_does_not_depend_on_the_coding():
    data = jl.datasets.bacteria()
    one, other = (
        jl.fit(f"y ~ {term} + week", data, cluster="ID").wald_tests().iloc[0]
        for term in ("trt", "C(trt, contr.sum)")
    )
    assert one.tolist() == approx(other.tolist())
    scale = one["denominator_df"] / (one["denominator_df"] + 1) / 2
    assert one["p"] == approx(stats.f.sf(one["statistic"] * scale, 2, one["denominator_df"]))


@pytest.mark.parametrize("cov", ["CR2", "HC0"])
def test_too_few_clusters_give_no_test(cov):
    X, y = simulate(300, 4)
    fit = jl.fit(X, y, cluster=np.arange(300) % 3, cov=cov)
    assert np.isnan(fit.joint_test(["x0", "x1", "x2"])["p"])


def test_a_penalised_fit_is_refused(births):
    with pytest.raises(jl.DataError, match="no valid Wald"):
        jl.fit("low ~ race", births, penalty=jl.L2(0.1)).wald_tests()
