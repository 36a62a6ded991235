import re

import numpy as np
import pandas as pd
import pytest

from jaxlogit.data.per_row import column_values
from jaxlogit.data.prepare import prepare
from jaxlogit.errors import DataError

NON_LABELS = ["#VALUE!", "#DIV/0!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "", "  "]


def table(x):
    rows = np.arange(len(x))
    return pd.DataFrame({"y": rows % 2, "z": rows * 0.5, "x": x}, index=rows + 2)


@pytest.mark.parametrize("other", ["S1", " s1"])
def test_group_labels_that_nearly_match_are_refused(other):
    frame = table(["s1", "s2", other, "s2"])
    message = f"'s1' and '{other}'.*clean the column.*Categorical"
    with pytest.raises(DataError, match=f"cluster .column 'x'.*{message}"):
        prepare("y ~ z", frame, cluster="x")
    with pytest.raises(DataError, match=f"strata .column 'x'.*{message}"):
        column_values("x", frame, 4, "strata")
    with pytest.raises(DataError, match=message):
        column_values(frame["x"].tolist(), None, 4, "groups")
    frame = frame.astype({"x": "category"})
    assert prepare("y ~ z", frame, cluster="x").n_clusters == 3
    assert len(set(column_values("x", frame, 4, "strata"))) == 3


def test_cluster_labels_are_compared_across_files(tmp_path):
    table(["s1", "s2"] * 2).to_parquet(tmp_path / "a.parquet", index=False)
    table(["S1", "s3"] * 2).to_parquet(tmp_path / "b.parquet", index=False)
    with pytest.raises(DataError, match="'s1' and 'S1'"):
        prepare("y ~ z", tmp_path, cluster="x")


def test_spellings_of_yes_and_no_are_one_stratum():
    strata = column_values(["yes", "no", "YES ", "yes"], None, 4, "strata")
    assert strata.tolist() == ["yes", "no", "yes", "yes"]


@pytest.mark.parametrize("cell", NON_LABELS)
@pytest.mark.parametrize("right", ["x", "C(x)", "I(x == 'a')"])
def test_error_values_and_blanks_are_not_levels(right, cell):
    with pytest.raises(DataError, match=f"'x'.*{re.escape(repr(cell))} in row 4"):
        prepare(f"y ~ {right}", table(["a", "b", cell, "a", "b"]))


@pytest.mark.parametrize("cell", ["#REF!", ""])
def test_error_values_and_blanks_are_not_groups_or_classes(cell):
    frame = table(["a", "b", cell, "a", "b"])
    message = f"'x'.*{cell!r} in row 4"
    with pytest.raises(DataError, match=message):
        prepare("y ~ z", frame, cluster="x")
    with pytest.raises(DataError, match=message):
        column_values("x", frame, 5, "by")
    with pytest.raises(DataError, match=message):
        prepare("x ~ z", frame, multiclass=True)
    with pytest.raises(DataError, match=message):
        prepare(frame.astype({"x": "category"}), "y")


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ z + x", {}),
        ("y ~ z + np.log(x)", {}),
        ("y ~ z", {"offset": "x"}),
        ("y ~ z", {"freq_weights": ["19", "years", "33", "20", "21"]}),
        ("x ~ z", {"trials": [50] * 5}),
    ],
)
def test_stray_text_in_a_dropped_row_is_named(formula, options):
    frame = table(["19", "years", "33", "20", "21"])
    frame.loc[3, "z"] = np.nan
    with pytest.raises(DataError, match="'years' in row 3"):
        prepare(formula, frame, **options)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (["<25", "ND"] * 10 + ["31", "40.5", "77", "26", "90"], "'<25' in row 2"),
        ([f"{n} lb" for n in range(182, 193)] * 3, "unit, such as '182 lb' in row 2"),
        ([f"{n}.5kg/m2" for n in range(20, 31)] * 3 + ["refused"], "'20.5kg/m2' in row 2"),
    ],
)
def test_measurements_held_as_text_are_refused_unless_declared(x, message):
    with pytest.raises(DataError, match=message):
        prepare("y ~ x", table(x))
    prepare("y ~ C(x)", table(x))
    prepare("y ~ x", table(pd.Categorical(x)))


@pytest.mark.parametrize(
    "levels",
    [
        ["25-34", "35-44", "45-54", "55-64", "65-74", "75+"],
        ["0-39g/day", "40-79", "80-119", "120+"],
        ["5 mg", "10 mg", "20 mg"],
        [f"{n} to {n + 4} years" for n in range(0, 90, 5)],
        [f"{n}th" for n in range(4, 20)],
        ["1", "2", "none", "many"],
    ],
)
def test_ordinary_levels_with_digits_stay_levels(levels):
    assert set(prepare("y ~ x", table(levels * 4)).design.levels["x"]) == set(levels)
