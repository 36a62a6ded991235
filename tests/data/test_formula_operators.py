"""Booleans, powers, brackets and conditions mean what they mean in R."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxlogit as jl
from jaxlogit.data.prepare import prepare
from jaxlogit.data.survey import prepare_survey

BIRTHS = jl.datasets.birthwt().assign(t=lambda d: d.smoke == 1, u=lambda d: d.lwt > 120)
AGE = BIRTHS.age.to_numpy(float)
TIMES = BIRTHS.assign(start=17 * 10**17 - 2000, end=17 * 10**17 + BIRTHS.age)


def names(right, data=BIRTHS):
    return " ".join(prepare(f"low ~ {right}", data).design.names)


def matrix(right, data=BIRTHS):
    dataset = prepare(f"low ~ {right}", data)
    X = dataset.blocks[0].X
    return np.c_[np.ones(len(X)), X] if dataset.design.intercept else X


@pytest.mark.parametrize(
    "right", ["t:age", "t / age", "0 + t", "t:race", "t:u", "t + t:race", "0 + t + race", "t * u"]
)
def test_a_boolean_spans_what_two_labels_span(right):
    words = BIRTHS.assign(t=BIRTHS.t.map({False: "a", True: "b"}), u=BIRTHS.u.astype(str))
    expected = matrix(right, words)
    for data in (BIRTHS, BIRTHS.astype({"t": object, "u": "boolean"})):
        found = matrix(right, data)
        assert found.shape == expected.shape
        assert np.linalg.matrix_rank(np.c_[found, expected]) == np.linalg.matrix_rank(found)


@pytest.mark.parametrize(
    ("right", "expected"),
    [
        ("t * age", "Intercept t age t:age"),
        ("0 + t + race", "t race[black] race[other] race[white]"),
        ("t:age", "Intercept t[False]:age t[True]:age"),
        ("0 + I(t)", "I(t)[False] I(t)[True]"),
        ("0 + I(age > 20)", "I(age > 20)[False] I(age > 20)[True]"),
        ("0 + I((age > 20) * (lwt > 99))", "I((age > 20) * (lwt > 99))"),
        ("(age - 1)", "age"),
        ("(age + lwt + 0)^2", "age lwt age:lwt"),
        ("0 + age - (lwt - 1)", "Intercept age"),
        ("(1 + age):lwt", "Intercept age:lwt"),
        ("ui * age %in% lwt", "Intercept ui lwt:age ui:lwt:age"),
        ("ui / age %in% lwt", "Intercept ui ui:lwt:age"),
    ],
)
def test_columns(right, expected):
    assert names(right) == expected


def test_a_slope_for_each_value_of_a_boolean_is_shown_and_saved(tmp_path):
    fit = jl.fit("low ~ t / age", BIRTHS)
    apart = jl.fit("low ~ age", BIRTHS[~BIRTHS.t])
    assert fit.coef["t[False]:age"] == pytest.approx(apart.coef["age"])
    assert "column" not in str(fit.summary(labels={"t": "Smoker"}))
    fit.save(tmp_path / "model.json")
    for loaded in (jl.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(fit))):
        assert_allclose(loaded.predict_proba(BIRTHS[~BIRTHS.t]), apart.predict_proba())


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I((age - 2)^2)", (AGE - 2) ** 2),
        ("I(1 + age^2 / 100)", 1 + AGE**2 / 100),
        ("I(-age^2)", -(AGE**2)),
        ("I(age^-0.5^2)", AGE**-0.25),
        ("log(2^age)", AGE * np.log(2)),
        ("I(age.map(lambda v: v^2))", AGE**2),
        ("I(race + '^ for' == 'white^ for' & age^2 > 400)", (BIRTHS.race == "white") & (AGE > 20)),
    ],
)
def test_a_caret_is_a_power(term, expected):
    assert_allclose(matrix(term)[:, 1], expected)


@pytest.mark.parametrize("base", ["age - 2", "age - 1"])
def test_the_advice_for_a_power_of_terms_keeps_the_brackets(base):
    with pytest.raises(jl.DataError) as error:
        matrix(f"({base})^2")
    advised = re.findall(r"Write (I\(.*\)) or", str(error.value))[0]
    assert_allclose(matrix(advised)[:, 1], (AGE - int(base[-1])) ** 2)


def test_the_advice_for_a_subtracted_offset():
    with pytest.raises(jl.DataError, match="cannot subtract") as error:
        prepare("low ~ lwt - offset(age - 1)", BIRTHS)
    advised = str(error.value).partition("Write ")[2].rstrip(".")
    assert_allclose(prepare(f"low ~ lwt {advised}", BIRTHS).blocks[0].offset, 1 - AGE)


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(end - 1700000000000000000)", AGE),
        ("I(end - 1.7e18)", AGE),
        ("I((end - start)^6)", (AGE + 2000) ** 6),
        ("log1p(end - end.min())", np.log1p(AGE - 14)),
        ("I(end % 10)", AGE % 10),
        ("I(end > 1700000000000000020)", AGE > 20),
        ("I(end - 17 * 10^17)", AGE),
        ("I(end.isin([1700000000000000020]))", AGE == 20),
        ("log(start)", np.log(1.7e18)),
    ],
)
def test_long_whole_numbers_keep_their_last_digits(term, expected):
    assert_allclose(matrix(term, TIMES)[:, 1], expected)


@pytest.mark.parametrize("term", ["end", "scale(end)", "I(end - end.mean())", "I(end - lwt)"])
def test_a_term_that_would_round_them_away_is_refused(term):
    with pytest.raises(jl.DataError, match="last digits") as error:
        matrix(term, TIMES)
    advised = re.findall(r"Use (.*) in its place", str(error.value))[0]
    assert_allclose(matrix(advised, TIMES)[:, 1], AGE - 14)


@pytest.mark.parametrize(
    ("left", "labels"),
    [
        ("cut(age, c(0, 19, 25, 99))", ("(0,19]", "(19,25]", "(25,99]")),
        ("factor(race, c('white', 'other', 'black'))", ("white", "other", "black")),
    ],
)
def test_an_ordered_outcome_takes_its_order_from_the_formula(left, labels):
    dataset = prepare(f"{left} ~ lwt", BIRTHS, multiclass=True, needs={"is_ordered": True})
    assert dataset.outcome.labels == labels


@pytest.mark.parametrize(("y", "means"), [([3, 3, 3, 5], [3, 4]), ([0, 2, 2, 2], [1, 2])])
def test_counts_with_two_values_are_counts(y, means):
    fit = jl.fit("y ~ 0 + C(x)", {"x": [0, 0, 1, 1], "y": y}, loss="poisson")
    assert_allclose(np.exp(fit.coef), means)


@pytest.mark.parametrize("kind", [object, "string", "category", pd.CategoricalDtype(ordered=True)])
@pytest.mark.parametrize(
    ("condition", "inside"),
    [
        ("job != 'c'", [0, 1, 5]),
        ("!(job == 'c')", [0, 1, 5]),
        ("job not in ['c']", [0, 1, 5]),
        ("~job.isin(['c'])", [0, 1, 5]),
        ("job %in% c('a', 'b')", [0, 1, 5]),
        ("~job.str.startswith('c')", [0, 1, 5]),
        ("job %in% 'a'", [0, 5]),
        ("job != 'c' | x > 3", [0, 1, 4, 5]),
        ("not (job == 'c' and x > 3)", [0, 1, 2, 3, 5]),
        ("is.na(job) | job == 'b'", [1, 3, 4]),
        ("job.isna() or job == 'b'", [1, 3, 4]),
        ("x not in [0]", [1, 2, 3, 4]),
        ("x.fillna(9)^2 > 10", [4, 5]),
        ("row > x.median()", [3, 4, 5]),
        ("day != '2020-01-01'", [1, 2, 3, 4]),
    ],
)
def test_an_unknown_condition_is_outside(condition, inside, kind):
    table = pd.DataFrame({"row": range(6), "x": [0, 1, 2, 3, 4, None]}, pd.Index([7] * 6))
    table["job"] = pd.Series(["a", "b", "c", None, None, "a"], table.index).astype(kind)
    table["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(table.x, "D")
    table["y"] = [0, 1, 0, 1, 0, 1]
    dataset = prepare_survey("y ~ row", table, None, None, condition, False)
    assert_array_equal(dataset.blocks[0].X[:, 0], inside)
