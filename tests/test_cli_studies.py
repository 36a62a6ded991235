"""Tests, designs, imputations and effects give on the command line what they give in Python."""

import io
import json
import shlex

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import jaxlogit as jl
from jaxlogit.cli import main

BIRTHS, FORMULA = jl.datasets.birthwt(), "low ~ smoke * race + lwt"


@pytest.fixture
def run(capsys, tmp_path):
    def run(options, data=BIRTHS, formula=FORMULA, command="fit", status=0):
        data.to_csv(file := tmp_path / "data.csv", index=False)
        code, out, err = (
            main([command, str(file), formula, *shlex.split(options)]),
            *capsys.readouterr(),
        )
        assert code == status, err
        return json.loads(out) if "json" in options else out or err

    return run


def column(records, name):
    return approx([line[name] for line in records])


def test_tests_and_effects(run):
    found = run(
        "--tests --joint-test LWT --joint-test race --of lwt --at lwt=100,150 --against 120 "
        "--risks smoke --by RACE --format json"
    )
    fit = jl.fit(FORMULA, BIRTHS)
    assert fit.wald_tests()["p"].tolist() == column(found["tests"], "p")
    assert [fit.joint_test(["lwt", "race"])["p"]] == column(found["joint_test"], "p")
    ratios = fit.odds_ratios(of="lwt", at=[100, 150], reference=120, by="race")
    assert ratios["upper"].tolist() == column(found["odds_ratios_of"], "upper")
    assert fit.risks("smoke", by="race").ratios["lower"].tolist() == column(
        found["risk_ratios"], "lower"
    )


def test_risks_as_one_csv_table_with_bootstrap_limits(run):
    table = pd.read_csv(
        io.StringIO(run("--risks race --at race=white,black --bootstrap 50 --format csv"))
    )
    expected = jl.fit(FORMULA, BIRTHS).bootstrap(50).risks("race", ["white", "black"])
    assert table["measure"].tolist() == ["risks", "risks", "risk_ratios", "risk_differences"]
    assert table["upper"].iloc[-1] == approx(expected.differences["upper"].item())


def test_a_survey_matches_r(run):
    data = jl.datasets.schools().query("sample == 'stratified'")
    source = (data, "sch.wide ~ ell + meals")
    options = "--sampling-weights pw --strata stype --cluster dnum"
    options += " --subset \"MEALS > 30 and stype != 'H'\""
    found = run(f"{options} --bootstrap 20 --format json", *source)
    assert [found["se"]["ell"], found["df"]["ell"]] == approx([0.01657428763, 84])
    assert "weighted %" in run(options, *source, "table")


def test_imputations_are_pooled_without_the_original(run):
    copies = [BIRTHS.assign(lwt=BIRTHS.lwt.mask(BIRTHS.age > 30, v)) for v in (None, 100, 180)]
    stacked = pd.concat(copies, keys=range(3), names=["imp"]).reset_index("imp")
    found = run("--imputation imp --tests --format json", stacked)
    expected = jl.pool(jl.fit(FORMULA, data) for data in copies[1:])
    assert found["se"] == approx(expected.se.to_dict())


@pytest.mark.parametrize("style", ["spss", "flong", "mlong", "from one"])
def test_stacks_of_other_programs(run, style):
    gap = BIRTHS.age > 30
    copies = [BIRTHS.assign(lwt=BIRTHS.lwt.mask(gap, v)) for v in (None, 100, 180)]
    expected = jl.pool(jl.fit(FORMULA, data) for data in copies[1:])
    if style.endswith("long"):  # Stata fills _mi_miss only in the original.
        copies[0] = copies[0].assign(_mi_miss=gap * 1)
        copies[1:] = [data[gap] if style == "mlong" else data for data in copies[1:]]
    keys = {"spss": ["Original data", 1, 2], "from one": [1, 2, 3]}.get(style, range(3))
    stacked = pd.concat(copies, keys=keys, names=["imp", "_mi_id"]).reset_index()
    assert run("--imputation imp --format json", stacked)["se"] == approx(expected.se.to_dict())
    if style == "mlong":
        assert "_mi_id" in run("--imputation imp", stacked.drop(columns="_mi_id"), status=1)


def test_codes_in_new_rows_are_read_as_they_were_fitted(run, tmp_path):
    data = BIRTHS.assign(icd=BIRTHS.race.map({"white": "250.1", "black": "250.10", "other": "9"}))
    (new := tmp_path / "new.csv").write_text("ICD\n250.10\n")
    found = run(f"--predict {new} --format json", data, "low ~ C(icd)")
    assert found["predictions"][0]["probability"] == approx(11 / 26)
    found = run("--text ICD --format json", data[data.icd != "250.1"], "low ~ icd")
    assert list(found["coef"]) == ["Intercept", "icd[T.9]"]


def test_a_fit_for_each_group(run):
    found = run("race --format json", formula="low ~ smoke", command="many")["rows"]
    expected = jl.fit("low ~ smoke", BIRTHS.query("race == 'white'")).p_values
    assert expected.tolist() == column(found[-2:], "p")


@pytest.mark.parametrize(
    "options, status, message",
    [
        ("--strata race", 2, "needs --bootstrap N or"),
        ("--by race", 2, "needs --of, --risks or"),
        ("--of lwt --at age=3", 2, "--at names 'age'"),
        ("--tests --risks smoke --format csv", 2, "one table"),
        ("--imputation ht --bootstrap 9", 2, "pools Wald"),
        ("--risks lwt", 1, "--at COLUMN=20,30"),
        ("--of race --against green", 1, "one of 'black'"),
    ],
)
def test_mistakes(run, options, status, message):
    assert message in run(options, status=status)


def test_a_saved_model_remembers_its_missing_marks(capsys, tmp_path):
    rows, new, model = (str(tmp_path / name) for name in ("rows.csv", "new.csv", "model.json"))
    jl.datasets.birthwt().to_csv(rows)
    pd.DataFrame({"lwt": [-99, 120]}).to_csv(new, index=False)
    main(["fit", rows, "low ~ lwt", "--missing", "-99", "--save", model])
    capsys.readouterr()
    main(["predict", model, new, "--format", "csv"])
    predictions = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert predictions["probability"].isna().tolist() == [True, False]


def test_several_terms_can_be_fixed(capsys, tmp_path):
    jl.datasets.birthwt().to_csv(rows := str(tmp_path / "rows.csv"))
    fixed = ["--fixed", "age=0", "--fixed", "lwt=0", "--save", str(tmp_path / "model.json")]
    assert main(["fit", rows, "low ~ age + lwt", *fixed]) == 0
    assert jl.load(tmp_path / "model.json").coef.tolist() == approx([np.log(59 / 130), 0, 0])


def test_clusters_are_pasted_and_reach_an_evaluation(run, capsys, tmp_path):
    model, fit = tmp_path / "model.json", jl.fit("low ~ lwt", BIRTHS, cluster="age:smoke")
    found = run(f"--cluster AGE:smoke --save {model} --format json", formula="low ~ lwt")
    assert found["se"] == approx(fit.se.to_dict())
    command = ["evaluate", str(model), str(tmp_path / "data.csv"), "--format", "json"]
    assert main(command) == 0 and "--cluster" in capsys.readouterr().err
    assert main([*command, "--cluster", "age"]) == 0
    out, err = capsys.readouterr()
    expected = jl.evaluate(BIRTHS.low, fit.predict_proba(), cluster=BIRTHS.age)
    assert not err and json.loads(out)["auc"]["lower"] == approx(expected.auc_interval[0])


def test_a_plot_of_an_ordinal_probit_is_refused_before_the_fit(run, tmp_path):
    options = f"--loss ordinal_probit --plot {tmp_path / 'a.png'}"
    assert "does not have" in run(options, formula="absent ~ lwt", status=2)


@pytest.mark.slow
def test_a_group_that_is_a_code_keeps_its_spelling_in_new_rows(run, tmp_path):
    data = BIRTHS.assign(icd=[f"{i // 20}.1" + "0" * (i % 2) for i in range(189)])
    (new := tmp_path / "new.csv").write_text("icd,lwt\n3.10,120\n")
    found = run(f"--predict {new} --format json", data, "smoke ~ lwt + (1 | icd)")
    fit = jl.fit("smoke ~ lwt + (1 | icd)", data)
    expected = fit.predict_proba({"icd": ["3.10"], "lwt": [120]})
    assert column(found["predictions"], "probability") == list(expected)


def test_models_side_by_side(run):
    found = run("'LOW ~ smoke' --name Full --name Crude --format json", command="models")
    crude = {(row["term"], row["figure"]): row["Crude"] for row in found["rows"]}
    assert crude["smoke", "estimate"] == approx(30 * 86 / (44 * 29)) and crude["N", ""] == 189
    assert "its own --name" in run("'low ~ smoke' --name Full", command="models", status=2)


def test_a_table_of_imputed_copies(run):
    copies = [BIRTHS.assign(lwt=BIRTHS.lwt + k * np.cos(BIRTHS.index * k), m=k) for k in (5, 10)]
    found = run("--imputation m --format json", pd.concat(copies), "low ~ lwt", "table")
    pooled = jl.pool(jl.fit("low ~ lwt", each) for each in copies)
    assert pooled.odds_ratios()["upper"].tolist() == column(found["rows"], "crude_upper")


def test_the_subgroup_plot_and_marginal_effects(run, tmp_path):
    found = run(f"--of smoke --marginal-effects --plot {tmp_path / 'plot.svg'} --format json")
    fit = jl.fit(FORMULA, BIRTHS)
    assert [fit.wald_tests().loc["smoke:race", "p"]] == column(found["interaction_tests"], "p")
    assert fit.marginal_effects()["effect"].tolist() == column(found["marginal_effects"], "effect")
    assert found["subgroups"][2]["term"] == "smoke at race = white"
    assert "Interaction with race" in (tmp_path / "plot.svg").read_text("utf-8")
