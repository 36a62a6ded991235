"""Saved models on the command line: IDs, intervals, rows that are left blank, and comparisons."""

import io
import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxlogit as jl
from jaxlogit.cli import main

BIRTHS = jl.datasets.birthwt()
FORMULA = "low ~ log(lwt) + race + cut(age, c(0, 20, 50)) + offset(log(ftv + 1))"
NEW = """ID;lwt;race;age;ftv
007;120,5;white;20;1
12345678901234567890123;-5;black;22;0
NA;130;martian;25;1
1.10;;white;30;0
;<90;other;20;1
7;150;other;70;2
1e5;inf;white;22;1
x9;100;black;19;0
07;0;venusian;22;0
8;100;white;22;-3
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    BIRTHS.to_csv("births.csv", index=False)
    Path("new.csv").write_text(NEW)

    def run(command, status=0):
        code, out, err = main(shlex.split(command)), *capsys.readouterr()
        assert code == status, err
        if status == 0 and "format json" in command:
            return json.loads(out), err
        return out, err

    return run


def test_ids_are_kept_and_rows_that_cannot_be_computed_are_counted(run):
    (fit := jl.fit(FORMULA, BIRTHS)).save("model.json")
    command = "predict model.json new.csv --keep id --keep lwt --intervals --level 0.9"
    out, err = run(f"{command} --format csv")
    table = pd.read_csv(io.StringIO(out), dtype=str, keep_default_na=False)
    written = pd.read_csv("new.csv", sep=";", dtype=str, keep_default_na=False)
    assert table[["ID", "lwt"]].equals(written[["ID", "lwt"]])
    good = {"lwt": [120.5, 100], "race": ["white", "black"], "age": [20, 19], "ftv": [1, 0]}
    figures = ["probability", "lower", "upper"]
    expected = fit.predict_interval(good, level=0.9)[figures]
    assert_allclose(table.loc[[0, 7], figures].astype(float), expected)
    assert (table.drop(index=[0, 7])[[*figures, "prediction"]] == "").all(axis=None)
    assert "8 of 10 new rows: 7 for values that the model cannot take, and 1 for missing" in err
    for cause in ("'<90' in row 6", "2 rows (3, 10)", "'martian'", "70 lies in no", "row 11"):
        assert cause in err
    assert "12345678901234567890123" in run(command)[0]


def test_a_parquet_file_keeps_long_ids_beside_gaps(run):
    jl.fit("low ~ lwt", BIRTHS).save("model.json")
    ids = pd.array([2**60 + 1, None], "Int64")
    pd.DataFrame({"id": ids, "lwt": [100, 120]}).set_index("id").to_parquet("new.parquet")
    found, _ = run("predict model.json new.parquet --keep id --format json")
    assert [row["id"] for row in found["predictions"]] == [str(2**60 + 1), ""]


def test_a_fault_of_the_whole_file_or_of_the_options_still_stops_it(run):
    jl.fit("low ~ race", BIRTHS).save("model.json")
    Path("codes.csv").write_text("race,row\n1,a\n2,b\n")
    assert "not seen" in run("predict model.json codes.csv", 1)[1]
    assert "--keep" in run("predict model.json new.csv --keep patient", 1)[1]
    assert "needs --intervals" in run("predict model.json new.csv --level 0.9", 2)[1]
    assert "needs --predict" in run("fit births.csv 'low ~ age' --keep age", 2)[1]
    Path("taken.csv").write_text("race,prediction\nwhite,a\nblack,b\n")
    assert "Rename" in run("predict model.json taken.csv --keep prediction", 2)[1]


@pytest.mark.slow
def test_a_penalised_model_takes_its_intervals_from_the_bootstrap(run):
    (fit := jl.fit("low ~ age", BIRTHS, penalty=jl.L2(0.1))).save("model.json")
    advice = "--predict NEW --intervals --bootstrap 2000"
    assert advice in run("predict model.json new.csv --intervals", 1)[1]
    options = f"--penalty l2 --alpha 0.1 {advice.replace('NEW', 'births.csv')} --format csv"
    table = pd.read_csv(io.StringIO(run(f"fit births.csv 'low ~ age' {options}")[0]))
    expected = fit.bootstrap(2000).predict_interval(BIRTHS)
    assert_allclose(table[["lower", "upper"]], expected[["lower", "upper"]])


@pytest.mark.slow
def test_each_class_has_its_limits(run):
    options = "--loss softmax --reference white --predict new.csv --intervals --format json"
    first = run(f"fit births.csv 'race ~ log(lwt)' {options}")[0]["predictions"][0]
    fit = jl.fit("race ~ log(lwt)", BIRTHS, loss="softmax", reference="white")
    for (_, label), row in fit.predict_interval({"lwt": [120.5]}).iterrows():
        for name in ("probability", "lower", "upper"):
            assert first[f"{name}_{label}"] == pytest.approx(row[name])


@pytest.mark.slow
def test_one_bad_row_leaves_its_whole_matched_set_blank(run):
    data = jl.datasets.infert()
    fit = jl.fit("case ~ sqrt(induced)", data, loss="conditional", within="stratum")
    fit.save("model.json")
    data.assign(induced=data["induced"].mask(data.index == 0, -1)).to_csv("sets.csv", index=False)
    found, err = run("predict model.json sets.csv --format json")
    expected = np.where(data["stratum"] == data["stratum"][0], np.nan, fit.predict_proba(data))
    assert_allclose(pd.DataFrame(found["predictions"])["probability"], expected)
    assert "3 of 248" in err


def test_two_models_are_compared_on_the_rows_that_both_predict(run):
    fits = [jl.fit(formula, BIRTHS) for formula in ("low ~ lwt + age", "low ~ lwt")]
    for fit, name in zip(fits, ("larger.json", "smaller.json"), strict=True):
        fit.save(name)
    BIRTHS.assign(age=BIRTHS["age"].mask(BIRTHS.index < 5)).to_csv("gaps.csv", index=False)
    command = "evaluate larger.json gaps.csv --compare smaller.json --threshold 0.3 --cluster lwt"
    found, err = run(f"{command} --format json")
    rows = BIRTHS[5:]
    one, other = (jl.evaluate(rows.low, fit.predict_proba(rows), cluster=rows.lwt) for fit in fits)
    assert "Dropped 5 of 189" in err
    assert_allclose(pd.DataFrame(found["comparison"]).T, one.compare(other))
    assert_allclose(pd.DataFrame(found["at_threshold"]).T, one.at_threshold(0.3))
    table = pd.read_csv(io.StringIO(run(f"{command} --format csv")[0]))
    assert list(table["measure"].unique()) == ["scores", "at_threshold", "comparison"]
    assert "larger.json minus smaller.json" in run(command)[0]


def test_rows_in_fitted_groups_are_refused_intervals_in_the_commands_own_words(run):
    jl.fit("low ~ lwt + (1 | race)", BIRTHS).save("mixed.json", groups=True)
    _, err = run("predict mixed.json births.csv --intervals", status=1)
    assert err.rstrip().endswith("Pass --population for population-averaged risks.")
