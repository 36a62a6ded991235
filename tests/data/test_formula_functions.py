"""What formulas take from R, and what they learn from their rows."""

import itertools
import time

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxlogit as jl

BIRTHS = jl.datasets.birthwt()
COUNTS = np.where(BIRTHS.lwt > 140, 10, 1) * (BIRTHS.age != 45)

GLM = {  # R 4.5.2
    "low ~ ns(lwt, df=3) + sqrt(age) + factor(ui)": (
        "2.37118873 -0.664640941 -3.93263062 -2.3956771 -0.367244821 0.728069779"
    ),
    "low ~ ns(ftv, df=3)": "-0.575364145 0.92498811 -1.28275709 -0.519426388",
    "low ~ ns(age, knots=c(20, 25), Boundary.knots=c(16, 35))": (
        "-0.467962767 0.905170593 -1.75123708 -2.09668916"
    ),
    "low ~ cut(age, c(-Inf, 20, 25, Inf)) + cut(lwt, 3)": (
        "-0.608484056 0.0547960708 -0.392785488 -0.285624027 -1.0460514"
    ),
    "low ~ relevel(factor(race), ref='white') + offset(log(lwt))": (
        "-6.02705642 0.755886825 0.73501301"
    ),
    "low ~ poly(age, 2) + scale(lwt) + ifelse(ptl > 0, 1, 0) + pmin(ftv, 2)": (
        "-1.06278107 -5.08154388 -3.13000021 -0.31536179 1.50420434 -0.0991481356"
    ),
    "cbind(ptl, ftv + 1) ~ age": "-2.44377185 0.00950962139",
}


@pytest.mark.parametrize("formula", GLM)
def test_formulas_from_r_give_its_fit_and_predict_from_a_series(formula):
    fit = jl.fit(formula, BIRTHS)
    assert_allclose(fit.coef, np.array(GLM[formula].split(), float), 1e-7)
    assert_allclose(fit.predict_proba(BIRTHS.iloc[7]), fit.predict_proba()[7:8])


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        ("smoke == 1 & older", (BIRTHS.smoke == 1) & (BIRTHS.age > 22)),
        ("older | lwt > 150 & ui != 1", (BIRTHS.age > 22) | (BIRTHS.lwt > 150) & (BIRTHS.ui == 0)),
        ("!race == 'white' & race + '|' != 'black|'", BIRTHS.race == "other"),
        ("older.map(lambda v: not v)", BIRTHS.age <= 22),
    ],
)
def test_conditions_bind_as_in_r(condition, holds):
    births = BIRTHS.assign(older=BIRTHS.age > 22, holds=holds)
    assert_allclose(
        jl.fit(f"low ~ I({condition})", births).coef, jl.fit("low ~ holds", births).coef
    )


TEXTS = BIRTHS.assign(
    visits=BIRTHS.ftv.clip(upper=2).astype(str).replace("2", "2+"),
    flag=np.where(BIRTHS.smoke, "TRUE", "FALSE"),
)


@pytest.mark.parametrize(
    ("on_text", "on_numbers"),
    [
        ("I(visits == 1 | ui == 1)", "I(ftv == 1 | ui == 1)"),
        ("I(visits.isin(c(0, 1)))", "I(ftv < 2)"),
        ("I(flag == TRUE)", "smoke"),
        ("I(flag & !ui)", "I(smoke > ui)"),
        ("ifelse(flag, age, 0)", "smoke:age"),
        ("I(!flag & age > 20)", "I(smoke == 0 & age > 20)"),
    ],
)
def test_conditions_on_text_mean_what_they_say(on_text, on_numbers):
    assert_allclose(*(jl.fit(f"low ~ {term}", TEXTS).coef for term in (on_text, on_numbers)))


@pytest.mark.parametrize(
    ("term", "subset", "message"),
    [
        ("ifelse(race, age, 0)", None, "as true or false"),
        ("I(smoke == '1' | age > 30)", None, "without quotes"),
        ("I(race != 'White')", None, "which holds 'white'"),
        ("age", "visits != 1 & age > 15", "which holds '1'"),
        ("age", "`smoke` not in ['1']", "which holds 1"),
    ],
)
def test_a_comparison_that_cannot_hold_is_refused(term, subset, message):
    with pytest.raises(jl.DataError, match=message):
        jl.fit(f"low ~ {term}", TEXTS, subset=subset)


def test_a_subset_names_a_label_that_no_row_has():
    with pytest.warns(jl.DataWarning, match="'wite' in 'race', but no row"):
        jl.fit("low ~ age", BIRTHS, subset="race != 'wite'")


def test_in_nests_a_term_without_adding_the_outer_one():
    assert list(jl.fit("low ~ age %in% smoke", BIRTHS).coef.index) == ["Intercept", "smoke:age"]


def test_an_offset_in_the_formula_is_held_fixed():
    fit = jl.fit("low ~ lwt + offset(log(lwt))", BIRTHS)
    assert np.isnan(fit.predict_proba({"lwt": [100, None]})).tolist() == [False, True]
    with pytest.raises(jl.DataError, match="also the offset"):
        fit.marginal_effects()
    with pytest.raises(jl.DataError, match="leave out offset="):
        jl.fit("low ~ offset(age)", BIRTHS, offset="lwt")


def test_cr_is_the_natural_spline_with_no_redundant_column():
    knots = np.quantile(BIRTHS.lwt.unique(), [1 / 3, 2 / 3]).tolist()
    fit, natural = (
        jl.fit(f"low ~ {f}", BIRTHS) for f in ("cr(lwt, df=4)", f"ns(lwt, knots={knots})")
    )
    assert fit.coef.notna().all() and fit.loglik == pytest.approx(natural.loglik)


def test_a_term_that_fills_or_flags_its_gaps_keeps_those_rows():
    gaps = BIRTHS.assign(age=BIRTHS.age.mask(BIRTHS.index % 5 == 0))
    fit = jl.fit("low ~ I(age.fillna(age.median())) + is.na(age)", gaps)
    filled = gaps.assign(a=gaps.age.fillna(gaps.age.median()), b=gaps.age.isna())
    assert_allclose(fit.coef, jl.fit("low ~ a + b", filled).coef)
    assert_allclose(fit.predict_proba(gaps[:1]), fit.predict_proba()[:1])


def test_a_dot_leaves_out_a_column_that_a_term_recodes():
    names = jl.fit("low ~ . + C(smoke)", BIRTHS[["low", "age", "smoke"]]).coef.index
    assert list(names) == ["Intercept", "age", "C(smoke)[T.1]"]


def test_powers_take_time_in_proportion_to_their_terms():
    table = pd.DataFrame(itertools.product([0, 1], repeat=4), columns=list("yabc"))
    wide = pd.DataFrame(np.eye(40)).add_prefix("x")
    assert len(jl.fit("y ~ (a + b + c)**12", table).coef) == 8
    start = time.process_time()
    for formula in ("x0 ~ .**20", "x0 ~ bs(x1, df=100000)", "x0 ~ poly(x1, 100000)"):
        with pytest.raises(jl.DataError, match=r"more than 50,000 terms|up to 1"):
            jl.fit(formula, wide)
    assert time.process_time() - start < 3


def test_an_empty_column_name():
    table = BIRTHS[["low", "age", "lwt"]].rename(columns={"lwt": ""})
    assert_allclose(jl.fit("low ~ age + ``", table).coef, jl.fit("low ~ age + lwt", BIRTHS).coef)
    with pytest.raises(jl.DataError, match="no column ''"):
        jl.fit("low ~ ``", BIRTHS)


@pytest.mark.parametrize(
    "terms",
    [
        "center(lwt) * smoke + scale(age) + standardize(ftv)",
        "bs(lwt, df=5) + poly(age, 2)",
        "ns(lwt, df=4) + cr(age, df=3, constraints='center')",
        "I(lwt > lwt.median()) + I((age - np.mean(age)) / age.std()) + I(ftv / np.std(ftv))",
        "cut(age, np.quantile(age, [0, 0.31, 1]), include.lowest=TRUE) + I(lwt / lwt.max())",
        "I(lwt - lwt[smoke == 1].mean()) + I(age * len(age) / age.sum())",
    ],
)
def test_frequency_weights_stand_for_repeated_rows(terms):
    rows = BIRTHS.assign(n=COUNTS)[COUNTS > 0] if "cut" in terms else BIRTHS.assign(n=COUNTS)
    repeated = jl.fit(f"low ~ {terms}", rows.loc[rows.index.repeat(rows.n)])
    for counts in ("n", rows.n.to_numpy()):
        assert_allclose(
            jl.fit(f"low ~ {terms}", rows, freq_weights=counts).coef, repeated.coef, 1e-6
        )


def test_frequency_weights_may_be_vast_fractional_or_streamed(tmp_path):
    rows = BIRTHS.assign(n=(COUNTS + 0.3) * 1e9)
    rows.to_parquet(tmp_path / "a.parquet")
    centred = rows.assign(x=rows.lwt - np.average(rows.lwt, weights=rows.n))
    expected = jl.fit("low ~ x", centred, freq_weights="n").coef
    for data in (rows, jl.ParquetFiles(tmp_path, chunk_rows=50)):
        assert_allclose(jl.fit("low ~ center(lwt)", data, freq_weights="n").coef, expected)
    with pytest.raises(jl.DataError, match=r"mode\(\) cannot count"):
        jl.fit("low ~ I(age - age.mode()[0])", rows, freq_weights="n")


@pytest.mark.parametrize(
    "term",
    [
        "race.astype('category').cat.codes",
        "ptl.rank(method='dense')",
        "ht.cummax()",
        "ftv.duplicated()",
        "lwt.groupby(race).transform('min')",
        "np.unique(ui, return_inverse=True)[1]",
        "age.shift().fillna(0)",
    ],
)
def test_terms_that_depend_on_other_rows_are_refused(term):
    with pytest.raises(jl.DataError, match="depends on rows other than its own"):
        jl.fit(f"low ~ I({term})", BIRTHS)


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ("age + (1 + age || race)", "Uncorrelated"),
        ("age * (1 | race)", "a term of their own"),
        ("(1 | log(age))", "one column"),
        ("(agee | race)", "Did you mean 'age'"),
        ("age + strata(race)", 'loss="conditional", within="race"'),
    ],
)
def test_groupings_that_are_not_supported(right, message):
    with pytest.raises(jl.DataError, match=message):
        jl.fit(f"low ~ {right}", BIRTHS)


def test_a_tower_of_powers_is_refused():
    with pytest.raises(jl.DataError, match="too large"):
        jl.fit("low ~ I(age**9**9**9)", jl.datasets.birthwt())


BYTES = pd.DataFrame(
    {
        "y": [0, 1] * 6,
        "age": np.repeat([10, 20, 30, 40, 50, 60], 2).astype("uint8"),
        "a": np.repeat([True, True, False], 4),
        "b": pd.array(np.repeat([True, False, None], 4), "boolean"),
        "said": np.repeat(["TRUE", "FALSE", "FALSE", "FALSE", None, None], 2),
    }
)


@pytest.mark.parametrize(
    ("condition", "n_rows"),
    [
        ("age^2 > 200", 10),
        ("age - 35 > 0", 6),
        ("-age < -45", 4),
        ("a + b == 2", 4),
        ("(age > 15) + (age > 45) == 1", 6),
        ("b.isna() + said.isna() == 2", 4),
        ("said", 2),
        ("said != TRUE", 6),
        ("!said & age > 25", 4),
    ],
)
def test_a_subset_computes_as_r_does_whatever_the_types(condition, n_rows):
    assert jl.fit("y ~ 1", BYTES, subset=condition).n_rows == n_rows
