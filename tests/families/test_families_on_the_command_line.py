import json
import math
import shlex
from pathlib import Path

import pytest
import statsmodels.formula.api as smf
from pytest import approx
from support import FAMILIES

import jaxlogit as jl
from jaxlogit.cli import main

DATA = Path(jl.__file__).parent / "datasets"


@pytest.fixture
def result(capsys):
    def result(name, formula, options):
        status = main(
            ["fit", str(DATA / f"{name}.csv"), formula, *shlex.split(options), "--format", "json"]
        )
        out, err = capsys.readouterr()
        assert status == 0, err
        return json.loads(out)

    return result


def test_ordinal(result):
    r, options = (
        FAMILIES["ordinal"]["housing"],
        "--loss ordinal --levels Low,Medium,High --weights Freq",
    )
    found = result(
        "housing", r["formula"], f"{options} --parallel-tests --predict {DATA}/housing.csv"
    )
    assert found["coef"] == approx(r["coef"])
    assert found["parallel_tests"][0]["chi2"] == approx(r["parallel_tests"]["Infl"]["chi2"])
    assert found["predictions"][0]["probability_Low"] == approx(r["first_row_probabilities"][0])
    wider = result("housing", r["formula"], f"{options} --nonparallel cont")
    assert 2 * (wider["loglik"] - r["loglik"]) == approx(r["parallel_tests"]["Cont"]["chi2"])


def test_conditional(result):
    r, options = FAMILIES["conditional"]["infert"], "--loss conditional --within stratum"
    assert result("infert", r["formula"], options + " --bootstrap 50")["se"] == approx(r["se"])
    assert result("infert", r["formula"], options + " --fixed induced=0")["coef"]["induced"] == 0


def test_table(capsys):
    for name, r, options, term in (
        ("infert", FAMILIES["conditional"], "conditional --within stratum", "induced"),
        ("housing", FAMILIES["ordinal"], "ordinal --levels Low,Medium,High --weights Freq", "Cont"),
    ):
        arguments = [str(DATA / f"{name}.csv"), r[name]["formula"], "--loss", *options.split()]
        assert main(["table", *arguments, "--term", term, "--format", "json"]) == 0
        line = json.loads(capsys.readouterr().out)["rows"][-1]
        (coef,) = (value for key, value in r[name]["coef"].items() if key.startswith(term))
        assert math.log(line["adjusted_odds_ratio"]) == approx(coef)


def test_mixed(result, tmp_path, capsys):
    r, model = FAMILIES["mixed"]["cbpp"], str(tmp_path / "herds.json")
    found = result("cbpp", r["formula"], f"--nodes 1 --save {model} --save-groups")
    assert found["coef"]["sd(Intercept|herd)"] == approx(r["laplace"]["sd"], abs=1e-4)
    assert len(found["random_effects"]) == 15
    for options, distinct in (([], 56), (["--population"], 4)):
        assert main(["predict", model, str(DATA / "cbpp.csv"), "--format", "json", *options]) == 0
        rows = json.loads(capsys.readouterr().out)["predictions"]
        assert len({round(row["probability"], 9) for row in rows}) == distinct


def test_poisson(result):
    found = result("birthwt", "low ~ smoke", "--loss poisson")
    assert found["risk_ratio"]["smoke"] == approx((30 / 74) / (29 / 115))
    found = result("litters", "dead ~ 1", f"--loss poisson --predict {DATA}/litters.csv")
    assert found["predictions"][0]["mean"] == approx(jl.datasets.litters().dead.mean())


def test_messages_name_the_options(capsys):
    assert main(["fit", str(DATA / "housing.csv"), "Sat ~ Cont", "--loss", "ordinal"])
    assert "--levels" in capsys.readouterr().err


def test_shares_of_matched_sets(result):
    options = f"--loss conditional --within stratum --predict {DATA}/infert.csv"
    found, data = result("infert", "case ~ induced", options), jl.datasets.infert()
    odds = math.e ** (found["coef"]["induced"] * data.induced)
    shares = odds / odds.groupby(data.stratum).transform("sum")
    assert [row["probability"] for row in found["predictions"]] == approx(shares.tolist())


def test_bounds_information_and_likelihood(result):
    held = result("birthwt", "low ~ lwt", "--bounds LWT=0,inf")
    assert held["coef"] == approx({"Intercept": math.log(59 / 130), "lwt": 0})
    births = jl.datasets.birthwt()
    observed = result("birthwt", "low ~ lwt", "--loss probit --information observed")
    assert observed["se"] == approx(smf.probit("low ~ lwt", births).fit(disp=0).bse.to_dict())
    counts = result("birthwt", "ftv ~ lwt", "--loss poisson --likelihood")
    assert counts["loglik"] == approx(smf.poisson("ftv ~ lwt", births).fit(disp=0).llf)
