import numpy as np
import pandas as pd
import pytest
from support import BIRTHWT, R, textbook_newton

import jaxlogit as jl

Z = 1.959963984540054
BIRTHS = jl.datasets.birthwt()
SMOKE = ("smoke", "1")


def figures(report, line, model):
    row = report.table.loc[line]
    return [row[f"{model}_{name}"] for name in ("odds_ratio", "lower", "upper")]


def wald(coef, se):
    return np.exp([coef, coef - Z * se, coef + Z * se])


def woolf(a, b, c, d):
    return wald(np.log(a * d / (b * c)), np.sqrt(1 / a + 1 / b + 1 / c + 1 / d))


def test_adjusted_as_r_and_crude_as_the_two_by_two_table():
    report = jl.odds_ratio_table(BIRTHWT, BIRTHS, per={"lwt": -10})
    coef, se = R["birthwt"]["coef"], R["birthwt"]["se"]
    for line, name in ((SMOKE, "smoke"), (("race", "white"), "race[T.white]")):
        np.testing.assert_allclose(
            figures(report, line, "adjusted"), wald(coef[name], se[name]), 1e-6
        )
    expected = wald(-10 * coef["lwt"], 10 * se["lwt"])
    np.testing.assert_allclose(figures(report, ("lwt", ""), "adjusted"), expected, 1e-6)
    np.testing.assert_allclose(figures(report, SMOKE, "crude"), woolf(30, 44, 29, 86), 1e-6)
    race = report.table.loc["race", ["reference", "events", "total"]]
    assert race.to_numpy().tolist() == [[True, 11, 26], [False, 25, 67], [False, 23, 96]]
    assert "2.02 [1.08, 3.78]" in str(report) and "per -10" in str(report)


def test_crude_models_use_the_rows_of_the_adjusted_one():
    gaps = BIRTHS.assign(age=BIRTHS["age"].where(BIRTHS.index % 20 > 0))
    with pytest.warns(jl.DataWarning, match="Dropped 10") as caught:
        report = jl.odds_ratio_table("low ~ age + smoke", gaps, offset=np.zeros(189))
    d, c, b, a = gaps.dropna().groupby(["smoke", "low"]).size()
    np.testing.assert_allclose(figures(report, SMOKE, "crude"), woolf(a, b, c, d), 1e-6)
    assert len(caught) == 1 and report.table.loc[SMOKE, "total"] == a + b


def test_a_chosen_reference_comes_first():
    report = jl.odds_ratio_table("low ~ C(race, contr.treatment('white'))", BIRTHS)
    assert [level for _, level in report.table.index] == ["white", "black", "other"]
    black = report.table.index[1]
    np.testing.assert_allclose(figures(report, black, "crude"), woolf(11, 15, 23, 73), 1e-6)


def test_counts_as_trials_or_as_frequency_weights():
    grouped = {"smoke": [0, 1], "low": [29, 30], "n": [115, 74]}
    cells = {"smoke": [0, 0, 1, 1], "low": list("abab"), "n": [29, 86, 30, 44]}
    for report in (
        jl.odds_ratio_table("low ~ smoke", grouped, trials="n"),
        jl.odds_ratio_table("low ~ smoke", cells, freq_weights="n", event="a"),
    ):
        assert report.table[["events", "total"]].to_numpy().tolist() == [[29, 115], [30, 74]]
        np.testing.assert_allclose(figures(report, SMOKE, "crude"), woolf(30, 44, 29, 86), 1e-6)


def test_the_offset_is_in_the_crude_model():
    offset = BIRTHS["age"].to_numpy() / 20
    report = jl.odds_ratio_table("low ~ lwt + smoke", BIRTHS, offset=offset)
    coef, se = textbook_newton(BIRTHS[["smoke"]].to_numpy(), BIRTHS["low"].to_numpy(), 1, offset)
    np.testing.assert_allclose(figures(report, SMOKE, "crude"), wald(coef[1], se[1]), 1e-6)


@pytest.mark.parametrize("keywords", [{"cluster": "ftv"}, {"sampling_weights": "age"}])
def test_robust_errors_reach_the_crude_model(keywords):
    report = jl.odds_ratio_table("low ~ smoke", BIRTHS, **keywords)
    crude = figures(report, SMOKE, "crude")
    np.testing.assert_allclose(crude, figures(report, SMOKE, "adjusted"), 1e-8)
    assert "robust" in str(report) and not np.allclose(crude, woolf(30, 44, 29, 86), 1e-3)


def test_separation_names_firth_which_matches_logistf():
    formula, data = R["endometrial"]["formula"], jl.datasets.endometrial()
    with pytest.raises(jl.SeparationError, match=r"'NV'.*jl\.Firth"):
        jl.odds_ratio_table(formula, data)
    report, firth = (
        jl.odds_ratio_table(formula, data, penalty=jl.Firth()),
        R["endometrial"]["firth"],
    )
    expected = [firth["coef"]["NV"], *(firth["profile_95"][k]["NV"] for k in ("lower", "upper"))]
    np.testing.assert_allclose(np.log(figures(report, ("NV", "1"), "adjusted")), expected, 1e-4)
    # In a two-by-two table, Firth's penalty adds a half to each cell.
    assert figures(report, ("NV", "1"), "crude")[0] == pytest.approx(13.5 * 49.5 / (0.5 * 17.5))


@pytest.mark.parametrize("terms", ["bs(age, df=3)", "age + I(age**2)", "C(race, contr.sum)"])
def test_terms_without_one_odds_ratio_are_adjusted_for_and_named(terms):
    report = jl.odds_ratio_table(f"low ~ smoke + {terms}", BIRTHS)
    assert {term for term, _ in report.table.index} == {"smoke"}
    assert any(note.startswith("Also adjusted for") for note in report.notes)


def test_neither_of_two_identical_columns_has_an_adjusted_odds_ratio():
    with pytest.warns(jl.DataWarning, match="twin"):
        report = jl.odds_ratio_table("low ~ smoke + twin + age", BIRTHS.assign(twin=BIRTHS.smoke))
    unknown = report.table[report.table["adjusted_odds_ratio"].isna()]
    assert list(unknown.index) == [SMOKE, ("twin", "1")]
    assert unknown["crude_odds_ratio"].tolist() == pytest.approx([30 * 86 / (44 * 29)] * 2)


def test_an_odds_ratio_near_one_gets_more_digits():
    report = jl.odds_ratio_table("low ~ grams", BIRTHS.assign(grams=BIRTHS["lwt"] * 453.6))
    assert "0.99997 [0.99994, 1.00000]" in str(report)


@pytest.mark.parametrize(
    ("formula", "keywords", "message"),
    [
        ("low ~ age + I(age**2)", {"per": {"age": 2}}, "'age' is not one"),
        ("low ~ 0 + race", {}, "needs an intercept"),
        ("low ~ race", {"per": {"race": 2}}, "'race' is not one"),
        ("low ~ lwt", {"per": {"lwtt": 2}}, "Did you mean 'lwt'"),
        ("low ~ lwt", {"per": {"lwt": 0}}, "other than zero"),
        ("low ~ lwt", {"penalty": jl.L2(1)}, "no penalty but"),
        ("low ~ lwt", {"method": "bca"}, "'wald', 'profile'"),
    ],
)
def test_refusals(formula, keywords, message):
    with pytest.raises(jl.DataError, match=message):
        jl.odds_ratio_table(formula, BIRTHS, **keywords)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("case ~ {}", {"loss": "conditional", "within": "stratum"}),
        ("spontaneous ~ {}", {"loss": "ordinal", "method": "profile"}),
        ("case ~ {} + (1 | spontaneous)", {}),
    ],
)
def test_matched_ordinal_and_mixed_models_are_so_in_both_columns(formula, options):
    data = jl.datasets.infert().assign(noise=lambda d: np.cos(d.index))
    report = jl.odds_ratio_table(formula.format("noise + C(induced)"), data, **options)
    method = options.pop("method", "wald")
    for model, terms in (("crude", "C(induced)"), ("adjusted", "noise + C(induced)")):
        expected = jl.fit(formula.format(terms), data, **options).odds_ratios(method).iloc[-1]
        np.testing.assert_allclose(figures(report, ("C(induced)", "2"), model), expected, 1e-5)


def test_a_table_of_data_too_large_to_copy():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.integers(0, 2, (420_000, 6)), columns=list("yabcde"))
    table = jl.odds_ratio_table("y ~ .", data, terms="a").table
    (none, only_y), (only_a, both) = pd.crosstab(data["a"], data["y"]).to_numpy()
    assert table["crude_odds_ratio"].iloc[1] == pytest.approx(none * both / (only_a * only_y))


def test_an_interaction_gives_each_subgroups_own_table():
    report = jl.odds_ratio_table("low ~ smoke * race + lwt + ht", BIRTHS)
    white = ("smoke", "1 at race = white")
    np.testing.assert_allclose(figures(report, white, "crude"), woolf(19, 33, 4, 40), 1e-6)
    assert report.table.loc[white, ["events", "total"]].tolist() == [19, 52]
    adjusted = jl.odds_ratio_table("low ~ smoke * race + lwt + ht", BIRTHS, method="wald")
    expected = wald(1.526674525, 0.612321913)  # from marginaleffects
    np.testing.assert_allclose(figures(adjusted, white, "adjusted"), expected, 1e-6)
    product = figures(report, ("smoke:race", "smoke:race[T.white]"), "crude")[0]
    assert product == pytest.approx((19 * 40 / (33 * 4)) / (6 * 11 / (4 * 5)))
    assert "white against black, ratio of odds ratios" in str(report)
    assert report.cells[-1][1] == "interaction, 2 df"


def test_the_powers_of_a_column_are_tested_together():
    powers, basis = (
        jl.odds_ratio_table(f"low ~ smoke + {terms}", BIRTHS).joint_tests
        for terms in ("age + I(age**2)", "poly(age, 2)")
    )
    np.testing.assert_allclose(powers, basis, 1e-6)


def test_imputed_copies_match_mice():
    copies = [BIRTHS.assign(lwt=BIRTHS.lwt + k * np.cos(BIRTHS.index * k)) for k in (5, 10, 20)]
    report = jl.odds_ratio_table("low ~ lwt + smoke", copies)
    for model, expected in {
        "crude": [-0.0126076956, -0.0255880175, 0.000372626202],
        "adjusted": [-0.0119967937, -0.0249960727, 0.00100248526],
    }.items():
        np.testing.assert_allclose(np.log(figures(report, ("lwt", ""), model)), expected, 1e-5)
    with pytest.raises(jl.DataError, match="Leave out method"):
        jl.odds_ratio_table("low ~ lwt", copies, method="profile")


def test_each_class_is_compared_with_the_reference():
    report = jl.odds_ratio_table("race ~ smoke + lwt", BIRTHS, loss="softmax", reference="white")
    black = ("black", *SMOKE)
    np.testing.assert_allclose(figures(report, black, "crude"), woolf(10, 52, 16, 44), 1e-6)
    assert report.table.loc[black, ["events", "total"]].tolist() == [10, 74]


def test_poisson_gives_the_two_by_two_tables_risk_ratio():
    line = jl.odds_ratio_table("low ~ smoke + lwt", BIRTHS, loss="poisson").table.loc[SMOKE]
    katz = wald(np.log(30 / 74 / (29 / 115)), np.sqrt(1 / 30 - 1 / 74 + 1 / 29 - 1 / 115))
    assert line[["crude_risk_ratio", "crude_lower", "crude_upper"]].tolist() == pytest.approx(katz)
