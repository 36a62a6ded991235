"""Terms are named in words, and a spline shows its joint test in place of odds ratios."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.stats import chi2

import jaxlogit as jl

BIRTHS = jl.datasets.birthwt()
FORMULA = "low ~ C(race, contr.treatment('white')) + smoke + ns(lwt, df=3)"
LABELS = {"race": "Race", "race[white]": "White", "lwt": "Weight", "smoke[1]": "yes"}


@pytest.fixture(scope="module")
def fit():
    return jl.fit(FORMULA, BIRTHS)


def wald_p(fit):
    b, cov = fit.coef.to_numpy()[-3:], fit.cov.to_numpy()[-3:, -3:]
    return chi2.sf(b @ np.linalg.solve(cov, b), 3)


def first_column(report):
    return [row[0] for row in report.cells[1:]]


@pytest.mark.parametrize(
    ("right", "last"),
    [
        ("relevel(factor(race), 'other')", "race: white against other"),
        ("0 + race", "race: white"),
        ("race * age", "race (white against black) × age, ratio of odds ratios"),
        ("cut(age, c(0, 20, 99))", "age: (20,99] against (0,20]"),
        ("C(ftv > 0)", "ftv > 0: True against False"),
        ("I(age ** 2)", "age ** 2"),
        ("np.log(lwt)", "log(lwt)"),
        ("poly(age, 2)", "age (polynomial): column 2"),
    ],
)
def test_coefficients_in_words(right, last):
    fit = jl.fit(f"low ~ {right}", BIRTHS)
    assert first_column(fit.summary())[len(fit.coef) - 1] == last


def test_labels_and_terms_in_a_summary_a_table_and_a_forest(fit):
    options = {"labels": LABELS, "terms": ["smoke", "race"]}
    expected = ["smoke: yes against 0", "Race: black against White", "Race: other against White"]
    rows = ["smoke: 0", "smoke: yes", "Race: White", "Race: black", "Race: other"]
    for result in (fit, fit.bootstrap(50)):
        assert first_column(result.summary(**options)) == expected
        ax = jl.plots.forest(result, ax=Figure().subplots(), **options)
        assert [label.get_text() for label in ax.get_yticklabels()] == rows
    report = jl.odds_ratio_table(FORMULA, BIRTHS, **options)
    lines = [row[:2] for row in report.cells[1:4]]
    assert lines == [("smoke", "0"), ("", "yes"), ("Race", "White")]
    assert "contr." not in report.to_latex() and report.notes[-1].endswith("Weight (spline)")
    expected_ratio = fit.odds_ratios().loc["smoke", "odds_ratio"]
    assert report.table["adjusted_odds_ratio"].iloc[1] == pytest.approx(expected_ratio)


@pytest.mark.parametrize("options", [{"labels": {"rase": "Race"}}, {"terms": ["rase"]}])
def test_an_unknown_name_is_refused(fit, options):
    with pytest.raises(jl.DataError, match="Did you mean 'race'"):
        fit.summary(**options)


def test_a_spline_shows_its_joint_test_and_no_odds_ratio(fit):
    p, summary, ratios = wald_p(fit), fit.summary(), fit.odds_ratios()
    assert summary.table.iloc[-3:][["odds_ratio", "lower", "upper"]].isna().all(axis=None)
    assert f"on 3 df, p {p:.3f}" in summary.notes[0]
    assert list(ratios.index[-2:]) == ["smoke", "ns(lwt, df=3)"]
    joint = ratios.drop(columns="nonlinear_p").iloc[-1]
    assert joint.tolist() == pytest.approx([np.nan] * 3 + [p], nan_ok=True)
    beside = jl.plots.forest(fit, ax=Figure().subplots()).child_axes[0]
    assert beside.get_yticklabels()[-1].get_text() == f"joint test: p = {p:.3f}"
    report, crude = jl.odds_ratio_table(FORMULA, BIRTHS), jl.fit("low ~ ns(lwt, df=3)", BIRTHS)
    assert report.joint_tests.iloc[0, :3].tolist() == pytest.approx([3, wald_p(crude), p])
    assert report.cells[-2][1] == "joint test, 3 df" and report.cells[-2][-1] == f"{p:.3f}"
    assert report.cells[-1][1] == "non-linearity"


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("race ~ smoke + bs(lwt, df=3)", {"loss": "softmax"}),
        ("ftv ~ smoke + ns(lwt, df=2)", {"loss": "ordinal"}),
        ("low ~ smoke + ns(lwt, df=2) + (1 | race)", {}),
        ("low ~ smoke * poly(lwt, 2)", {"cluster": "age"}),
        ("low ~ smoke + cr(lwt, df=3)", {"penalty": jl.L2(0.01)}),
    ],
)
def test_no_basis_has_an_odds_ratio_in_any_model(formula, options):
    ratios = jl.fit(formula, BIRTHS, **options).summary().table["odds_ratio"].dropna()
    assert set(ratios.index.get_level_values(-1)) == {"smoke"}


def test_an_unknown_term_lists_the_known_ones_in_the_models_order():
    fit = jl.fit("low ~ C(race) + log(lwt)", jl.datasets.birthwt())
    listed = "'C(race)', 'C(race)[T.other]', 'race', 'C(race)[T.white]', 'log(lwt)', 'lwt'."
    with pytest.raises(jl.DataError) as error:
        fit.summary(terms="zzz")
    assert str(error.value).endswith(listed)
