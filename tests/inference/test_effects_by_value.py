"""Odds ratios and risks in the user's terms. R's figures: emmeans and marginaleffects."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import jaxlogit as jl


@pytest.fixture(scope="module")
def crossed(births):
    return jl.fit("low ~ smoke * race + lwt + ht", births)


@pytest.fixture(scope="module")
def curved(births):
    return jl.fit("low ~ bs(age, df=4) + race * lwt", births)


def logs(table):
    return [*np.log(table["odds_ratio"]), *table["log_se"]]


@pytest.mark.parametrize("by", ["race", None])
def test_odds_ratios_in_each_level_of_a_modifier(births, by):
    found = jl.fit("low ~ smoke * race + lwt", births).odds_ratios(of="smoke", by=by)
    assert found.index.tolist() == [("black", 1), ("other", 1), ("white", 1)]
    expected = [1.178503797, 0.2533978959, 1.610673015, 0.8597233117, 0.6625110017, 0.6053153289]
    assert logs(found) == approx(expected)


def test_odds_ratios_along_a_spline(curved):
    found = curved.odds_ratios(of="age", at=[18, 25, 32], reference=25, method="wald")
    assert logs(found) == approx([-0.5791689325, 0, -1.015835653, 0.455508031, 0, 0.6147787048])
    assert found.loc[25, ["lower", "upper"]].tolist() == [1, 1]


def test_odds_ratios_against_a_chosen_level_at_chosen_values(curved):
    found = curved.odds_ratios(of="race", reference="white", by={"lwt": [100, 150]}, method="wald")
    estimates = [0.7488709417, 0.5443712887, 1.097425619, 0.05307468075]
    assert logs(found) == approx(
        [*estimates, 0.737561409, 0.5041926876, 0.5488852755, 0.6580153232]
    )


def test_a_plain_term_has_its_coefficients_odds_ratio(birth_fit, birth_bootstrap):
    for source in (birth_fit, birth_bootstrap):
        expected = source.odds_ratios(per={"lwt": 10}).loc["lwt"]
        found = source.odds_ratios(of="lwt", per={"lwt": 10}).iloc[0]
        assert found[expected.index].tolist() == approx(expected.tolist())


def test_softmax_has_odds_ratios_and_risks_for_each_class():
    data = jl.datasets.housing()
    fit = jl.fit("Sat ~ Infl * Cont", data, freq_weights="Freq", loss="softmax")
    n = data.groupby(["Cont", "Infl", "Sat"]).Freq.sum()["Low"]
    odds = n[:, "Medium"] / n[:, "High"]
    found = fit.odds_ratios(of="Infl")["odds_ratio"]["Medium", "Low", "Low"]
    assert found == approx(odds["Low"] / odds["High"])
    risk = fit.risks("Infl", by="Cont").risks["risk"]["Low", "High", "Medium"]
    assert risk == approx(n["Medium", "High"] / n["Medium"].sum())


def test_an_empty_cell_has_no_odds_ratio(births):
    with pytest.warns(jl.DataWarning, match="Redundant"):
        fit = jl.fit("low ~ smoke * race", births.query("not (race == 'other' and smoke == 1)"))
    assert fit.odds_ratios(of="smoke")["odds_ratio"].isna().tolist() == [False, True, False]


def test_risks_and_slopes_in_subgroups(crossed):
    found = crossed.risks("smoke", by="race", fixed_covariates=True).differences
    assert found.index.names == ["race", "smoke"]
    assert found["risk_difference"].tolist() == approx([0.2711955611, 0.0835813012, 0.2306623649])
    assert found["se"].tolist() == approx([0.1858238417, 0.154332494, 0.08008427455], rel=1e-5)
    slopes = crossed.marginal_effects("lwt", by="ht", fixed_covariates=True)
    assert slopes["effect"].tolist() == approx([-0.003172390015, -0.00365126081])


def test_several_exposures_are_crossed(crossed):
    found = crossed.risks(["smoke", "ht"], fixed_covariates=True)
    risk = found.risks["risk"]
    assert risk.tolist() == approx([0.2060227151, 0.5204620261, 0.3855334986, 0.7475494677])
    se = found.risks["log_odds_se"] * risk * (1 - risk)
    assert se.tolist() == approx([0.03605121735, 0.1481642546, 0.06384924805, 0.1216075911], 1e-5)
    assert found.ratios["risk_ratio"][1, 1] == approx(0.7475494677 / 0.2060227151)


def test_a_subgroup_with_its_own_coefficients_answers_as_its_own_fit(births):
    whole = jl.fit("low ~ (smoke + lwt) * ui", births)
    part = jl.fit("low ~ smoke + lwt", births[births.ui == 0])
    found = whole.risks("smoke", by=births.ui.to_numpy()).ratios.loc[0]
    assert found.to_numpy() == approx(part.risks("smoke").ratios.to_numpy())
    found, expected = (
        fit.bootstrap(5000).risks("smoke", **by).differences.iloc[0][["lower", "upper"]].tolist()
        for fit, by in ((whole, {"by": ["ui"]}), (part, {}))
    )
    assert found == approx(expected, abs=0.025)


def peak_megabytes(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def test_many_levels_take_little_memory():
    level = np.arange(3000) % 150
    data = pd.DataFrame({"g": level, "y": np.arange(3000) // 150 <= level % 17})
    fit = jl.fit("y ~ C(g)", data)
    found, peak = peak_megabytes(lambda: fit.risks("g"))
    risks = data.groupby("g").y.mean().to_numpy()
    assert found.risks["risk"].to_numpy() == approx(risks)
    assert found.ratios["risk_ratio"].to_numpy() == approx(risks[1:] / risks[0])
    assert found.differences["risk_difference"].to_numpy() == approx(risks[1:] - risks[0], abs=1e-9)
    assert peak < 150


@pytest.mark.parametrize(
    "options, message",
    [
        ({"by": "race"}, "of="),
        ({"of": "rase"}, "race"),
        ({"of": "race", "at": ["green"]}, "green"),
        ({"of": "race", "by": "race"}, "both"),
        ({"of": "race", "per": {"lwt": 10}}, "per is only"),
        ({"of": "lwt", "reference": [1, 2]}, "one value"),
    ],
)
def test_unclear_comparisons_are_refused(crossed, options, message):
    with pytest.raises(jl.DataError, match=message):
        crossed.odds_ratios(**options)


def test_the_curve_draws_the_table(curved):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    ax = jl.plots.odds_ratio_curve(
        curved, "lwt", reference=120, method="wald", ax=figure.subplots()
    )
    x, y = ax.lines[2].get_data()
    slope = curved.coef["lwt"] + curved.coef["race[T.white]:lwt"]
    assert y == approx(np.exp(slope * (x - 120)))
    assert ax.get_legend().get_texts()[2].get_text() == "race = white"
