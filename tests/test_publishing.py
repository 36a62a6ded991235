"""Subgroups, results as reports, and models side by side. R's values are from marginaleffects."""

import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from pytest import approx
from scipy.stats import chi2

import jaxlogit as jl

BIRTHS, FORMULA = jl.datasets.birthwt(), "low ~ smoke * race + lwt + ht"
LABELS = {"smoke": "Smoking", "smoke[0]": "no", "smoke[1]": "yes"}
BY_RACE = np.exp([1.231898066, 0.371845485, 1.526674525])
INTERACTION_P = chi2.sf(1.66013964, 2)


@pytest.fixture(scope="module")
def fit():
    return jl.fit(FORMULA, BIRTHS)


def forest(result, **options):
    """The axes, the names of the rows, and the words beside them."""
    ax = jl.plots.forest(result, ax=Figure().subplots(), **options)
    left, right = ([t.get_text() for t in each.get_yticklabels()] for each in (ax, *ax.child_axes))
    return ax, left, right


def test_a_summary_gives_each_subgroups_ratio_and_keeps_it_when_saved(fit, tmp_path):
    summary = fit.summary("wald")
    assert summary.subgroups["odds_ratio"].iloc[:3].tolist() == approx(BY_RACE)
    assert summary.joint_tests.loc["smoke:race", "p"] == approx(INTERACTION_P)
    names = [row[0] for row in summary.cells]
    assert "smoke" not in names and "race: white against black, at smoke = 1" in names
    assert "smoke: at race = black" in str(fit.odds_ratios())
    assert fit.conf_int().report().cells[-1][0].endswith("log of a ratio of odds ratios")
    fit.save(tmp_path / "model.json")
    loaded = jl.load(tmp_path / "model.json").summary("wald", 0.9)
    pd.testing.assert_frame_equal(loaded.subgroups, fit.summary("wald", 0.9).subgroups)


@pytest.mark.parametrize("terms", ["smoke * C(race, contr.sum)", "C(smoke) * race", "race * smoke"])
def test_subgroups_do_not_depend_on_the_coding(terms):
    table = jl.fit(f"low ~ {terms} + lwt + ht", BIRTHS).summary("wald").subgroups
    assert table["odds_ratio"].filter(regex="^(C.)?smoke", axis=0).tolist() == approx(BY_RACE)


def test_a_quantity_gives_subgroups_at_its_quartiles_and_takes_units():
    fit = jl.fit("low ~ smoke * age", BIRTHS)
    b, ratios = fit.coef, fit.summary("wald", per={"age": -5}).subgroups
    expected = [b["smoke"] + 26 * b["smoke:age"], -5 * (b["age"] + b["smoke:age"])]
    found = ratios.loc[["smoke at age = 26", "age at smoke = 1"]]
    assert np.log(found["odds_ratio"]).tolist() == approx(expected)
    assert (found["lower"] < found["upper"]).all()


def test_powers_have_a_joint_test_and_no_odds_ratio():
    powers, basis = (jl.fit(f"low ~ {t}", BIRTHS) for t in ("age + I(age**2)", "poly(age, 2)"))
    assert powers.summary().table["odds_ratio"].isna().all()
    assert powers.odds_ratios()["joint_p"].item() == approx(basis.wald_tests()["p"].item())
    assert forest(powers, terms="age")[1] == ["age (curve)"]


@pytest.mark.parametrize("terms", ["smoke * race", "race + race:smoke"])
def test_the_subgroup_plot_has_its_interaction_test(terms):
    table = jl.fit(f"low ~ {terms} + lwt + ht", BIRTHS).odds_ratios("wald", of="smoke")
    assert table.report().joint_tests.loc["race", "p"] == approx(INTERACTION_P)
    ax, names, figures = forest(table, labels=LABELS)
    assert names == ["race = black", "race = other", "race = white", "Interaction with race"]
    assert figures[-1] == f"p = {INTERACTION_P:.3f}" and figures[-1] in str(table)
    assert ax.lines[-1].get_xdata() == approx(BY_RACE)
    assert "Smoking = yes against no" in ax.get_xlabel() and ax.get_legend() is None


def test_a_ratio_that_is_the_same_by_assumption_is_not_tested(fit):
    assert "Interaction with ht: none in the model" in str(fit.odds_ratios(of="lwt", by="ht"))


def test_several_tables_are_drawn_under_their_headings(fit):
    tables = {"Smoking": fit.odds_ratios(of="smoke"), "Race": fit.odds_ratios(of="race")}
    names = forest(tables)[1]
    assert names[0] == "Smoking for smoke = 1 against 0" and "Race against race = black" in names
    with pytest.raises(jl.DataError, match="same measure"):
        forest([tables["Race"], fit.risks("smoke").differences])
    with pytest.raises(jl.DataError, match="level is for a fit"):
        forest(tables["Race"], level=0.9)


def test_a_fits_forest_has_subgroups_references_and_enough_digits(fit):
    ax, names, _ = forest(fit, terms="smoke", method="wald")
    assert names[2:] == ["smoke, at race = white", "smoke × race"]
    assert ax.lines[-1].get_xdata() == approx(BY_RACE)
    grams = jl.fit("low ~ grams", BIRTHS.assign(grams=BIRTHS["lwt"] * 453.6))
    assert forest(grams)[2] == ["0.99997 (0.99994 to 1.00000)"]
    assert "[0.99994, 1.00000]" in str(grams)
    _, names, figures = forest(jl.fit("low ~ smoke", BIRTHS), labels=LABELS)
    assert names == ["Smoking: no", "Smoking: yes"]
    assert figures == ["reference", "2.02 (1.08 to 3.78)"]


def scored(fit):
    return jl.evaluate(BIRTHS["low"], fit.predict_proba(BIRTHS))


RESULTS = {
    "at a threshold": lambda fit: scored(fit).at_threshold(0.3),
    "paired": lambda fit: scored(fit).compare(scored(jl.fit("low ~ age", BIRTHS))),
    "bins": lambda fit: scored(fit).calibration(3),
    "odds ratios": lambda fit: fit.odds_ratios(),
    "by value": lambda fit: fit.odds_ratios(of="smoke"),
    "contrast": lambda fit: fit.contrast({"smoke": 1, "ht": -1}),
    "differences": lambda fit: fit.risks("smoke", by="race").differences,
    "marginal effects": lambda fit: fit.marginal_effects(),
    "predictions": lambda fit: fit.predict_interval(BIRTHS.head(2)),
    "limits": lambda fit: fit.conf_int(),
}


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_is_a_data_frame_a_report_and_a_plot(fit, name):
    table = RESULTS[name](fit)
    plain, report = pd.DataFrame(table), table.report()
    assert table.to_csv() == plain.to_csv() and table.to_html(border=2) == plain.to_html(border=2)
    assert table.to_markdown() == report.to_markdown() and "95\\% " in table.to_latex()
    ends = np.array(forest(table)[0].collections[0].get_segments())[..., 0]
    assert ends == approx(table[["lower", "upper"]].to_numpy())
    thawed = pickle.loads(pickle.dumps(table))
    assert thawed.equals(table) and thawed.report().heading == report.heading
    table.insert(0, "model", "A")  # and then it is only a data frame
    assert table.to_html() == pd.DataFrame(table).to_html()


def test_an_evaluations_tables_are_in_words():
    result = scored(jl.fit("low ~ smoke", BIRTHS))
    report = result.at_threshold(0.3).report({"sensitivity": "Recall"})
    assert [row[0] for row in report.cells[1:3]] == ["Recall", "Specificity"]
    assert report.cells[1][1].startswith(f"{30 / 59:.3f} [") and "0.3 or more" in report.heading[0]
    assert forest(result.calibration(3))[0].lines[-1].get_xdata() == approx([29 / 115, 30 / 74])
    assert "| AUC |" in result.to_markdown()


@pytest.mark.parametrize("groups", ["(1 | a) + (1 | b)", "(1 | a/b)"])
def test_tables_keep_every_grouping_factor(groups):
    rng = np.random.default_rng(0)
    a, b, x, w = (rng.integers(0, k, 600) for k in (12, 6, 2, 3))
    z = x + rng.normal(size=12)[a] + rng.normal(size=6)[b] + rng.normal(size=(12, 6))[a, b]
    data = {"a": a, "b": b, "x": x, "w": w, "y": z + rng.logistic(size=600) > 0.5}
    crude, report = (
        jl.fit(f"y ~ x + {groups}", data),
        jl.odds_ratio_table(f"y ~ x + w + {groups}", data),
    )
    found = report.table.loc[("x", "1"), ["crude_odds_ratio", "crude_lower", "crude_upper"]]
    assert found.tolist() == approx(crude.odds_ratios().iloc[0].tolist()[:3], 1e-5)
    models = jl.model_table([crude], method="wald")
    assert sum(row[0].startswith("sd(") for row in models.cells) == 2
    assert " and " in report.notes[-1] and " and " in models.notes[0]


def test_a_prior_is_named_in_tables_and_plots():
    fit = jl.fit("low ~ smoke", BIRTHS, prior=lambda b: -(b["smoke"] ** 2))
    report = jl.model_table([fit])
    assert "posterior mode" in report.notes[0] and "Laplace intervals" in report.notes[0]
    assert np.isnan(report.table.loc[("AIC", "")].item())
    assert "Laplace" in forest(fit)[0].get_xlabel() and "Laplace" in fit.risks("smoke").to_html()


def test_a_smooths_crude_model_chooses_its_own_smoothness():
    pima = jl.datasets.pima_test()
    tests = jl.odds_ratio_table("type ~ s(age) + glu", pima).joint_tests
    alone = jl.fit("type ~ s(age)", pima)
    assert tests.loc["s(age)", "crude_p"] == approx(alone.wald_tests()["p"].item(), 1e-4)
    assert jl.model_table([alone]).cells[1][1].startswith("joint test")
    assert forest(alone)[1] == ["age (spline)"]


def test_risks_are_one_table_with_their_comparisons():
    risks = jl.fit("low ~ smoke", BIRTHS).risks("smoke")
    for each in (risks, pickle.loads(pickle.dumps(risks))):
        no, yes = each.report(LABELS).cells[1:]
        assert no[::2] == ("no", "reference") and no[1].startswith(f"{29 / 115:.3f} [")
        assert yes[2] == "1.61 [1.06, 2.44]" and yes[3].startswith(f"{30 / 74 - 29 / 115:.3f} [")


def test_users_text_stays_text():
    level = "=<b>$1_$"
    fit = jl.fit("low ~ smoke * race", BIRTHS.assign(race=BIRTHS["race"].replace("white", level)))
    table = fit.odds_ratios(of="smoke")
    assert f"\n'{level}," in table.to_csv()
    for result in (table, fit.risks("race"), jl.model_table({level: fit}), fit.summary()):
        assert "<b>" not in result.to_html() + result._repr_html_()
        assert "\\$1\\_\\$" in result.to_latex() and "\\$1\\_\\$" in result.to_markdown()
    assert "<b>" not in fit.odds_ratios()._repr_html_()
    assert forest(table)[1][0] == "race = =<b>\\$1_\\$"


def test_marginal_effects_of_categories_match_r(fit):
    found = fit.marginal_effects(fixed_covariates=True)
    assert list(found.index) == ["smoke", "race[T.other]", "race[T.white]", "lwt", "ht"]
    effects = [0.18409851218, -0.106334857, -0.25659357753, -0.00320279451, 0.33890627067]
    errors = [0.07287416334, 0.11699417185, 0.10146841503, 0.00120628974, 0.13167793585]
    assert approx(np.array([effects, errors]), 1e-4) == found[["effect", "se"]].to_numpy().T
    within = fit.marginal_effects("race", by="ht", fixed_covariates=True).loc[1, "effect"]
    assert within.tolist() == approx([-0.0989442264, -0.3025415382])
    by_race = fit.marginal_effects(by="race").report().table.reset_index()
    assert by_race["term"].unique().tolist() == ["smoke", "lwt", "ht"]


def test_marginal_effects_of_a_category_on_each_class():
    found = jl.fit("race ~ C(ui)", BIRTHS, loss="softmax")
    shares = pd.crosstab(BIRTHS["ui"], BIRTHS["race"], normalize="index")
    assert found.marginal_effects()["effect"].tolist() == approx(shares.diff().iloc[1].tolist())


def test_a_category_that_cannot_change_alone_costs_only_its_own_effect():
    with pytest.warns(jl.DataWarning, match="Redundant"):
        fit = jl.fit("low ~ lwt + smoke + twin", BIRTHS.assign(twin=BIRTHS["smoke"]))
    with pytest.warns(jl.DataWarning, match="marginal effects are NaN"):
        assert fit.marginal_effects()["effect"].isna().tolist() == [False, True, True]


def test_models_side_by_side(fit):
    fits = {"Crude": jl.fit("low ~ smoke", BIRTHS), "Race": jl.fit("low ~ race + smoke", BIRTHS)}
    report = jl.model_table(fits | {"Full": fit}, method="wald", per={"lwt": 10})
    rows, table = {row[0]: row[1:] for row in report.cells}, report.table
    assert list(table.columns) == ["Crude", "Race", "Full"]
    assert rows["smoke"][::2] == ("2.02 [1.08, 3.78]", "")
    assert rows["race: black"] == ("", "reference", "") and "lwt (per 10)" in rows
    assert (rows["N"], rows["events"]) == (("189",) * 3, ("59",) * 3)
    assert table.loc[("AIC", ""), "Full"] == approx(222.548263)
    assert table.loc[("smoke at race = white", "estimate"), "Full"] == approx(BY_RACE[2])
    ordered = jl.model_table(fits, terms=["race", "smoke"])
    assert [row[0] for row in ordered.cells[1:5:3]] == ["race: black", "smoke"]
    legend = forest(ordered)[0].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["Crude", "Race"]
    for option in ({"labels": {"rase": "Race"}}, {"terms": "rase"}, {"per": {"rase": 2}}):
        with pytest.raises(jl.DataError, match="has 'rase'"):
            jl.model_table(fits, **option)


def test_a_table_of_models_shows_only_what_is_valid_for_each():
    cells = {"smoke": [0, 1], "low": [29, 30], "n": [115, 74]}
    fits = {
        "trials": jl.fit("low ~ smoke", cells, trials="n"),
        "fewer": jl.fit("low ~ smoke", BIRTHS.iloc[9:]),
        "ridge": jl.fit("low ~ smoke", BIRTHS, penalty=jl.L2(0.1)),
        "survey": jl.fit("low ~ smoke", BIRTHS, sampling_weights="age"),
        "pooled": jl.pool(
            [jl.fit("low ~ smoke", BIRTHS.assign(smoke=s)) for s in (BIRTHS.smoke, BIRTHS.ui)]
        ),
    }
    report = jl.model_table(fits)
    assert report.table.loc[("N", "")].tolist() == [189, 180, 189, 189, 189]
    assert report.table.loc[("events", ""), "survey"] == 59
    assert report.table.loc[("AIC", "")].isna().tolist() == [False, False, True, True, True]
    assert report.cells[1][3] == f"{np.exp(fits['ridge'].coef['smoke']):.2f}"
    assert "do not compare their AICs" in report.notes[-1]


def test_results_drawn_together_share_their_labels():
    births = jl.datasets.birthwt()
    by_race = jl.fit("low ~ smoke * race", births).odds_ratios(of="smoke")
    by_age = jl.fit("low ~ smoke * age", births).odds_ratios(of="smoke")
    ax = jl.plots.forest([by_race, by_age], labels={"race": "Race", "age": "Age"})
    rows = {label.get_text() for label in ax.get_yticklabels()}
    assert {"Race = black", "Age = 19"} <= rows
    with pytest.raises(jl.DataError, match="Did you mean 'race'"):
        jl.plots.forest([by_race, by_age], labels={"rase": "Race"})
