import inspect
import io
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import BIRTHWT, R, assert_matches

import jaxlogit as jl
from jaxlogit.cli import main
from jaxlogit.cli.declarations import DECLARED, FIT_KEYWORDS
from jaxlogit.cli.wording import as_typed

ROOT = Path(__file__).parents[1]
DATA = Path(jl.__file__).parent / "datasets"
BIRTHS = DATA / "birthwt.csv"
EXAMPLES = re.findall(r"(?m)^jaxlogit (.*)", (ROOT / "docs/command-line.md").read_text("utf-8"))


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    def run(options="", file=BIRTHS, formula=BIRTHWT, command="fit"):
        return main([command, str(file), formula, *shlex.split(options)]), *capsys.readouterr()

    return run


@pytest.fixture
def result(run):
    def result(options="", *source):
        status, out, err = run(f"{options} --format json", *source)
        assert status == 0, err
        return json.loads(out, parse_constant=pytest.fail)

    return result


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_manual_s_examples(example, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert main(shlex.split(example)) == 0
    out, err = capsys.readouterr()
    assert out and not err


def test_the_manual_names_every_option():
    named = set(re.findall(r"--[\w-]+", (ROOT / "docs/command-line.md").read_text("utf-8")))
    options = [each for each in DECLARED.values() if not each.is_argument]
    assert {flag for each in options for flag in each.flags} <= named


def test_fit_takes_every_forwarded_option():
    assert set(FIT_KEYWORDS) <= set(inspect.signature(jl.fit).parameters)


def test_the_main_job(run):
    _, out, _ = run("--bootstrap 2000")
    assert "Event: low = 1 (59 of 189)" in out and re.search(r"2,000 resamples.*\d+ separated", out)
    assert re.search(r"95% Wald +95% BCa", out) and "[1.148, 5.524]" in out


def test_json_matches_r_with_names_in_any_case(result):
    found = result("--per LWT=10 --interval profile", BIRTHS, BIRTHWT.upper())
    assert_matches(pd.Series(found["coef"]), R["birthwt"]["coef"])
    assert_matches(pd.Series(found["se"]), R["birthwt"]["se"])
    lower = np.exp(10 * R["birthwt"]["profile_95"]["lower"]["lwt"])
    assert found["lower"]["lwt"] == pytest.approx(lower, rel=1e-5)


def test_json_is_strict_with_infinite_limits_and_the_seed_counts(result):
    first, second = (result(f"--bootstrap 2000 --level 0.99999 --seed {s}") for s in (1, 2))
    assert first["bootstrap"]["upper"]["ht"] == "Infinity"
    assert first["bootstrap"]["lower"] != second["bootstrap"]["lower"]


def test_labels_terms_and_a_spline_s_joint_test(run, result):
    formula, options = (
        "low ~ race + smoke + ns(lwt, df=3)",
        "--label RACE=Race --term race --term lwt",
    )
    for command in ("fit", "table"):
        _, out, _ = run(f"{options} --label 'ns(lwt, df=3)=Weight'", BIRTHS, formula, command)
        assert re.search(r"\nRace.*\nWeight", out, re.S) and "\nsmoke" not in out
        assert "joint test" in out.lower()
    expected = jl.fit(formula, jl.datasets.birthwt()).wald_tests()["p"].iloc[-1]
    assert result("", BIRTHS, formula)["joint_tests"][0]["p"] == pytest.approx(expected)
    assert "\nrace  " in run("--tests", BIRTHS, "low ~ C(race, contr.sum)")[1]
    assert "--label has 'rase'" in run("--label rase=Race")[2]


def test_a_saved_model_is_evaluated(run):
    assert run("--save model.json", DATA / "pima_train.csv", "type ~ .")[0] == 0
    test = str(DATA / "pima_test.csv")
    status, out, _ = run("--format json --plot curves.svg", "model.json", test, "evaluate")
    found = json.loads(out)
    for name in ("auc", "brier", "calibration_slope"):
        assert found[name]["estimate"] == pytest.approx(R["pima"]["on_pima_test"][name])
    assert status == 0 and len(found["calibration_curve"]) == 200 and Path("curves.svg").exists()
    assert "Observed over expected" in run("", "model.json", test, "evaluate")[1]
    assert (
        "with sampling weights" in run("--sampling-weights age", "model.json", test, "evaluate")[1]
    )


def test_options_reach_the_model(result):
    birthwt, bacteria, esoph = R["birthwt"], R["bacteria"], R["esoph"]
    clustered = result(
        "--cluster id --event y --cov hc0", DATA / "bacteria.csv", bacteria["formula"]
    )
    for found, expected in (
        (result("--cov hc3")["se"], birthwt["se_hc3"]),
        (result("--loss probit")["coef"], birthwt["links"]["probit"]["coef"]),
        (result("--trials N", DATA / "esoph.csv", esoph["formula"])["coef"], esoph["coef"]),
        (clustered["se"], bacteria["se_cluster"]),
        (result("--event 0")["coef"], {k: -v for k, v in birthwt["coef"].items()}),
        (result("--offset ui")["coef"], birthwt["coef"] | {"ui": birthwt["coef"]["ui"] - 1}),
    ):
        assert_matches(pd.Series(found), expected, rtol=1e-5)


def test_softmax_with_weights_and_predictions(result):
    housing, file = R["housing"], DATA / "housing.csv"
    options = f"--loss softmax --reference Low --weights freq --predict {shlex.quote(str(file))}"
    found = result(options, file, housing["formula"])
    assert found["loglik"] == pytest.approx(housing["multinomial"]["loglik"])
    assert set(found["coef"]["Intercept"]) == {"High", "Medium"}
    assert "frequency weights" in found["heading"][2]
    first = found["predictions"][0]
    assert sum(first[f"probability_{k}"] for k in ("Low", "Medium", "High")) == pytest.approx(1)


def test_a_penalty_gets_all_its_options(result):
    found = result("--penalty elasticnet --alpha 0.05 --l1-ratio 0.7 --standardize")
    assert "ElasticNet, alpha = 0.05, l1_ratio = 0.7, standardi" in found["heading"][-1]
    assert set(found["se"].values()) == {None}


def test_predictions_keep_each_row_of_a_file_in_another_format(run):
    new = jl.datasets.birthwt().head(3).rename(columns=str.upper)
    new.assign(AGE=[19, 33, None]).to_parquet("new.parquet")
    _, out, err = run("--predict new.parquet --separator , --threshold 0.2 --format csv")
    table = pd.read_csv(io.StringIO(out))
    expected = [*R["birthwt"]["first_rows"]["probability"][:2], np.nan]
    np.testing.assert_allclose(table["probability"], expected, 1e-6)
    np.testing.assert_array_equal(table["prediction"], [1, 0, np.nan])
    assert err == "Warning: No prediction for 1 of 3 new rows, for missing values.\n"


def test_standard_input_with_a_missing_value(run, monkeypatch):
    content = BIRTHS.read_bytes().replace(b"0,19,182", b"0,-9,182")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    status, out, err = run("--missing -9", "-")
    assert status == 0 and "Rows used: 188" in out
    assert re.fullmatch(r"Warning: Dropped 1 of 189 rows.*\n", err)


@pytest.mark.parametrize("command", ["fit", "table"])
@pytest.mark.parametrize(
    ("name", "start"),
    [("csv", '"term"'), ("markdown", "| term"), ("latex", r"\begin{table}"), ("html", "<table>")],
)
def test_formats(run, command, name, start):
    status, out, _ = run(f"--format {name}", command=command)
    assert status == 0 and f"\n{start}" in f"\n{out}"


def test_the_table_as_json(result):
    rows = result("--per LWT=10", BIRTHS, BIRTHWT, "table")["rows"]
    assert rows[1]["adjusted_odds_ratio"] == pytest.approx(np.exp(10 * R["birthwt"]["coef"]["lwt"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--alpha 1", "--alpha needs --penalty"),
        ("--penalty firth --standardize", "--standardize needs"),
        ("--penalty l1", "needs its strength"),
        ("--penalty l1 --alpha nan", "must be finite"),
        ("--penalty l1 --alpha 1 --l1-ratio 0.5", "needs --penalty elasticnet"),
        ("--penalty l2 --alpha 1 --level 0.9", "only from the bootstrap"),
        ("--penalty l2 --alpha 1 --cluster id", "Add --bootstrap"),
        ("--penalty firth --cluster id", "not valid with --cluster"),
        ("--seed 0", "--seed needs --bootstrap"),
        ("--penalty l2 --alpha 1 --level 0.95", "only from the bootstrap"),
        ("--threshold 0.5", "needs --predict"),
        ("--interval bca", "needs --bootstrap"),
        ("--interval wald --method profile", "one of wald and profile"),
        ("--interval profile --cov HC1", "would ignore --cov HC1"),
        ("--level 95", "between 0 and 1"),
        ("--per lwt", "--per age=10"),
        ("--per lwt=10 --loss probit", "does not have"),
        ("--threshold 0.3", "needs --predict"),
        ("--predict new.csv --format csv --bootstrap 10", "only the predictions"),
        ("--weights a --sampling-weights b", "only one of"),
        ("--offset a --offset=b", "more than once"),
        ("--plot nowhere/a.png", "Cannot write"),
        ("--plot a.docx", "ends in one of"),
    ],
)
def test_wrong_options_fail_before_the_file_is_read(run, options, message):
    status, out, err = run(options, "absent.csv")
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err


@pytest.mark.parametrize(
    ("options", "file", "formula", "message"),
    [
        ("", "absent", "y ~ x", "There is no file"),
        ("", "birthwt", "low ~ aeg", "Did you mean 'age'"),
        ("", "birthwt", "race ~ age", "use --loss softmax"),
        ("", "bacteria", "hilo ~ week", "--event hi or --event lo"),
        ("", "endometrial", "HG ~ NV + PI + EH", "--penalty firth or --penalty l2 --alpha"),
        ("--trials nn", "esoph", "ncases ~ agegp", "which --trials needs"),
        ("--weights ped", "pima_train", "type ~ glu", "Use --sampling-weights"),
        ("--reference 0", "birthwt", BIRTHWT, "--reference needs --loss softmax"),
        ("--per Intercept=2", "birthwt", BIRTHWT, "no odds ratio named"),
        ("--sheet 2", "birthwt", BIRTHWT, "does not apply"),
        ("--predict absent.csv", "birthwt", BIRTHWT, "In the --predict file"),
    ],
)
def test_a_mistake_is_one_line_with_a_remedy_to_type(run, options, file, formula, message):
    status, out, err = run(options, DATA / f"{file}.csv", formula)
    assert (status, out, err.count("\n")) == (1, "", 1) and message in err


def test_respelling_leaves_quoted_names_alone():
    message = "Firth's rule: 'freq_weights' is not freq_weights. Choose one (sheet= or --sheet)."
    expected = "Firth's rule: 'freq_weights' is not --freq-weights. Choose one (--sheet)."
    assert as_typed(message) == expected


def test_plot(run):
    status, _, err = run("--plot forest.svg --bootstrap 2000 --interval bca --per lwt=10")
    assert (status, err) == (0, "") and "<svg" in Path("forest.svg").read_text("utf-8")


def test_plot_never_overwrites_an_input(run):
    Path("data.csv").write_bytes(BIRTHS.read_bytes())
    os.link("data.csv", "data.png")
    for options, file in (("", "data.csv"), ("--predict data.csv", BIRTHS)):
        assert "would overwrite" in run(f"--plot data.png {options}", file)[2]


def test_plot_without_matplotlib(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert run("--plot a.png")[2].endswith("pip install matplotlib\n")
    assert not Path("a.png").exists()


def test_help_and_version_load_nothing_heavy():
    code = (
        "import sys; from jaxlogit.cli import main; main(['--version']); main(['fit', '--help']); "
        "assert not {'jax', 'pandas', 'matplotlib'} & set(sys.modules)"
    )
    out = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert out.startswith(f"jaxlogit {jl.__version__}\n") and "Examples:" in out


def test_every_public_name_resolves():
    assert all(getattr(jl, name) for name in [*jl.__all__, "plots"]) and not hasattr(jl, "fitt")


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX locales and pipes")
def test_a_real_process_in_an_ascii_locale_and_with_a_closed_pipe(tmp_path):
    Path("data.csv").write_bytes(BIRTHS.read_bytes().replace(b"age", "âge".encode()))
    command = [sys.executable, "-m", "jaxlogit", "fit", "data.csv", "low ~ ÂGE".encode()]
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run(command, env=env, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"") and rb"\xe2ge" in done.stdout
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*command[:3], "--version"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")
