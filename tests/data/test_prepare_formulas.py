import json
import pickle
from pathlib import Path

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxlogit import datasets
from jaxlogit.data.prepare import prepare
from jaxlogit.errors import DataError, DataWarning
from jaxlogit.names import match_case, match_name

BIRTHWT = datasets.birthwt()
R = json.loads((Path(__file__).parents[1] / "reference" / "r_values.json").read_text())


def matrix(formula, data=BIRTHWT, **options):
    return prepare(formula, data, **options).blocks[0].X


@pytest.mark.parametrize(("name", "options"), [("birthwt", {}), ("esoph", {"trials": "n"})])
def test_names_are_those_of_the_r_reference(name, options):
    dataset = prepare(R[name]["formula"], getattr(datasets, name)(), **options)
    assert dataset.design.names == tuple(R[name]["coef"])


@pytest.mark.parametrize(
    "right",
    [
        "1",
        ".",
        ". - bwt",
        "race * smoke + C(ftv) + np.log(lwt)",
        "0 + race + C(ui)",
        "age:race + race:C(ui) - 1",
        "race:C(ui):C(ht) + (age + lwt + ptl)^2",
        "race / age + {lwt / 10}",
        "bs(age, df=5) + poly(lwt, 3) + cr(bwt, df=3, constraints='center'):race",
        "center(ptl) + scale(ftv) + standardize(age) + scale(lwt, center=False) + scale(bwt, 1, 2)",
        "bs(age, df=4, include_intercept=True) + poly(lwt, 2, raw=True)",
        "C(race, contr.sum) * C(ftv, Treatment(1))",
        "C(race, levels=['white', 'black', 'other']) + C(ftv, contr.poly) + C(ptl, Helmert)",
        "C(race, {'first': [1, -1, 0]}) + I(race == 'white') + C(age // 10)",
        "I(age - age.mean()) + I(center(lwt) * center(lwt))",
    ],
)
def test_designs_equal_formulaic_and_repeat_on_new_rows(right):
    expected = formulaic.model_matrix(f"low ~ {right}", BIRTHWT).rhs
    dataset = pickle.loads(pickle.dumps(prepare(f"low ~ {right}", BIRTHWT)))
    design, X = dataset.design, dataset.blocks[0].X
    assert design.names == tuple(expected.columns)
    assert_allclose(X, expected.to_numpy(float)[:, design.intercept :], atol=1e-12)
    assert_array_equal(design.matrix(dataset.frame), X)
    assert_allclose(design.matrix(BIRTHWT.iloc[[7]]), X[[7]], atol=1e-12)


def test_terms_variables_and_levels():
    design = prepare("low ~ C(race, Treatment('white')) * np.log(lwt / age)", BIRTHWT).design
    assert list(design.terms.values()) == [(1, 2), (3,), (4, 5)]
    assert list(design.variables.values()) == [("race",), ("lwt", "age"), ("race", "lwt", "age")]
    assert design.levels == {"race": ("white", "black", "other")}


def test_intercept_false_is_honoured():
    names = prepare("low ~ race", BIRTHWT, intercept=False).design.names
    assert names == ("race[black]", "race[other]", "race[white]")


def test_the_left_side_may_be_an_expression():
    dataset = prepare("I(bwt < 2500) ~ . - low", BIRTHWT, offset="age", also_required=["ui"])
    assert_array_equal(dataset.blocks[0].y, BIRTHWT["low"])
    assert list(dataset.design.terms) == ["lwt", "race", "smoke", "ptl", "ht", "ftv"]
    assert (dataset.outcome.name, dataset.offset_column) == ("I(bwt < 2500)", "age")


def test_arithmetic_neither_overflows_nor_saturates():
    table = {"y": [0, 1], "year": [2000, 3000], "a": [True, True], "b": [True, False]}
    X = matrix("y ~ I(year**6) + I(a + b) + I(a & ~b) + exp10(a + b)", table)
    assert_allclose(X, [[6.4e19, 2, 0, 100], [7.29e20, 1, 1, 10]])
    X = matrix("y ~ exp(b) + I(-(year > 2500)) + I((year > 0) + (year > 1))", table)
    assert_allclose(X, [[np.e, 0, 2], [1, -1, 2]])


def test_incomplete_rows_go_before_anything_is_learned():
    frame = pd.DataFrame(
        {
            "y": [0, 1, None, 1, 0, 1, 0],
            "x": [1, 2, 100, np.nan, 3, 100, 100],
            "g": ["b", "c", "a", "a", "b", "a", "a"],
            "w": pd.array([1, 1, 1, 1, 1, None, 1]),
            "by": [1, 1, 1, 1, 1, 1, None],
            "unused": np.nan,
        }
    )
    options = {"freq_weights": "w", "offset": np.arange(7), "also_required": ["by"]}
    with pytest.warns(DataWarning, match="4 of 7 rows.*'y'.*'x'.*'w'.*'by'") as caught:
        dataset = prepare("y ~ center(x) + g", frame, **options)
    assert len(caught) == 1
    assert_array_equal(dataset.blocks[0].X, [[-1, 0], [0, 1], [1, 0]])
    assert_array_equal(dataset.blocks[0].offset, [0, 1, 4])
    assert_array_equal(np.flatnonzero(dataset.kept), [0, 1, 4])
    assert (dataset.n_rows, dataset.n_dropped, dataset.frame.shape) == (3, 4, (3, 6))


def test_repeated_index_labels_are_harmless():
    doubled = pd.concat([BIRTHWT, BIRTHWT])
    X = matrix("low ~ I(age * lwt) + C(race)", doubled, offset=doubled["age"])
    assert_array_equal(X[:, 0], doubled["age"] * doubled["lwt"])


def test_a_categorical_keeps_its_order_and_loses_unused_levels():
    levels = ["unused", "z", "a"]
    for table in (
        {"y": [0, 1], "g": pd.Categorical(["a", "z"], levels)},
        pl.DataFrame({"y": [0, 1], "g": pl.Series(["a", "z"], dtype=pl.Enum(levels))}),
    ):
        assert prepare("y ~ g", table).design.names == ("Intercept", "g[T.a]")
    unordered = pl.DataFrame({"y": [0, 1], "g": pl.Series(["z", "a"], dtype=pl.Categorical)})
    assert prepare("y ~ g", unordered).design.names == ("Intercept", "g[T.z]")


@pytest.mark.parametrize(
    "name", ["a b", "it's", 'say "x"', "1/0", "a\\b", "class", "np", "C", ".", "x.y", "a~b", "{0}"]
)
def test_odd_names_are_never_code(name):
    table = {"y": [0, 1], name: [1.0, np.e]}
    assert_allclose(matrix(f"y ~ `{name}` + np.log(`{name}`)", table), [[1, 0], [np.e, 1]])
    assert prepare("y ~ .", table).design.names == ("Intercept", name)
    assert prepare({name: ["a", "b"]}, [0, 1]).design.names == ("Intercept", f"{name}[T.b]")


def test_dotted_names_and_patsy_quoting():
    table = {"y": [0, 1], "Sepal.Length": [-1.0, 2.0], "a`b": [3, 4]}
    X = matrix("y ~ Sepal.Length + I(Sepal.Length.abs()) + Q('a`b')", table)
    assert_array_equal(X, [[-1, 1, 3], [2, 2, 4]])


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("low ~ agee", "no column 'agee'.*Did you mean 'age'"),
        ("low ~ np.log(LWT)", "Did you mean 'lwt'"),
        ("low ~ . - bwtt", "Did you mean 'bwt'"),
        ("low ~ `no such`", "no column 'no such'"),
        ("low ~ I(age * BIRTHWT)", "no column 'BIRTHWT'"),
        ("low ~ arctan(age)", "np.arctan"),
        ("low ~ age +", "cannot be read"),
        ("low ~ (age", "cannot be read"),
        ("low ~ age lwt", "cannot be read"),
        ("low ~ I(age +)", "cannot be read"),
        ("low ~ age ~ lwt", "cannot be read"),
        ("bwt < 2500 ~ age", r"I\(\.\.\.\)"),
        ("low ~ age | race", "parts"),
        ("age + lwt", "no outcome"),
        ("~ age", "no outcome"),
        ("", "no outcome"),
        ("low + ui ~ age", "one column"),
        ("low ~ cbind(age, ui)", "whole left side"),
        ("low ~ age:offset(lwt)", "a term of its own"),
        ("low ~ age + age^2", r"I\(age\*\*2\)"),
        ("low ~ (age)**2", r"I\(age\*\*2\)"),
        ("low ~ 1/age", "/ is out of place"),
        ("low ~ age:1", "1 can only be added"),
        ("low ~ 2:age", "uses no column"),
        ("low ~ age + low", "predict itself"),
        ("I(bwt < 2500) ~ np.log(bwt)", "predict itself"),
        ("low ~ 0", "nothing to fit"),
        ("low ~ np.log(age - 20)", "is nan in row 0, where age is 19"),
        ("low ~ np.log(ptl)", "is -inf in row 0"),
        ("low ~ np.log(race)", r"np.log\(race\) cannot be computed"),
        ("low ~ I(age.rank())", "depends on rows other than its own"),
        ("low ~ I(age.mean())", "one value for each row"),
        ("low ~ C(age > 0)", "one level only"),
        ("low ~ C(race, Treatment('blue'))", "contrasts"),
        ("low ~ C(race, levels=['white', 'black'])", "also has 'other'"),
    ],
)
def test_bad_formulas_name_their_cause(formula, message):
    with pytest.raises(DataError, match=message):
        prepare(formula, BIRTHWT)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([1, np.inf], "'x' is infinite .* row 1"),
        ([None, None], "No rows are left.*'x'"),
        ([1j, 2], "complex"),
        (pd.to_datetime(["2020-01-01", "2021-01-01"]), "'x' holds dates"),
        (pd.to_datetime(["2020-01-01", "2021-01-01"]).date, "'x' holds dates"),
        (pd.to_timedelta([1, 2], "D"), "durations"),
        (["a", "a"], "one level only"),
        ([[1], [2]], "one number or label"),
        ([1, 2, 3], "differ in length"),
    ],
)
def test_bad_columns_name_their_cause(x, message):
    with pytest.raises(DataError, match=message):
        prepare("y ~ x", {"y": [0, 1], "x": x})


def test_new_rows_stay_aligned_and_are_checked():
    design = prepare("low ~ np.log(age) + race", BIRTHWT).design
    X = design.matrix(pl.DataFrame({"race": ["white", None, "other"], "age": [1, 1, None]}))
    assert_array_equal(X, [[0, 0, 1], [np.nan] * 3, [np.nan] * 3])
    assert_array_equal(design.matrix({"age": 1, "race": "other"}), [[0, 1, 0]])
    assert design.matrix(BIRTHWT.iloc[:0]).shape == (0, 3)
    for new, message in [
        ({"age": [1], "race": ["whit"]}, "'whit' in row 0.*Did you mean 'white'"),
        ({"age": [1]}, "no column 'race'"),
        ({"age": ["1"], "race": ["white"]}, "'age' must hold numbers"),
        (np.ones((1, 3)), "data frame"),
    ]:
        with pytest.raises(DataError, match=message):
            design.matrix(new)


def test_splines_extrapolate():
    design = prepare("y ~ bs(x, df=3)", {"y": [0, 1, 0], "x": [0, 0.5, 1]}).design
    # With no inner knot the basis is Bernstein's: 3x(1 − x)², 3x²(1 − x), x³.
    assert_allclose(design.matrix({"x": [2]}), [[6, -12, 8]])


def test_names_match_in_any_case_where_unambiguous():
    columns = ["Low", "Mother Age", "ab", "AB", "Df", "Race"]
    formula = "low ~ bs(`mother age`, df=4) + aB + ab + I(RACE == 'race')"
    expected = "Low ~ bs(`Mother Age`, df=4) + aB + ab + I(Race == 'race')"
    assert match_case(formula, columns) == expected
    assert [match_name(name, columns) for name in ("LOW", "Ab", "z")] == ["Low", "Ab", "z"]
