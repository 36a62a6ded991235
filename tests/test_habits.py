"""Spellings from R get the right one in reply, and following it gives R's model."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxlogit as jl
from jaxlogit.cli import main

BIRTHS = jl.datasets.birthwt()


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("splines::ns(age, df=3)", "ns(age, df=3)"),
        ("stats::poly(base::log(lwt), 2) + `a::b(c)`", "poly(log(lwt), 2) + `a::b(c)`"),
    ],
)
def test_a_package_name_is_answered_with_the_formula_without_it(written, meant):
    data = BIRTHS.assign(**{"a::b(c)": BIRTHS["smoke"]})
    with pytest.raises(jl.DataError, match="no package name") as caught:
        jl.fit(f"low ~ {written}", data)
    advised = re.search("Write '(.*)'", str(caught.value))[1]
    assert advised == f"low ~ {meant}" and len(jl.fit(advised, data).coef) == 4


@pytest.mark.parametrize(
    ("term", "advice"),
    [
        ("rms::rcs(age, 4)", r"write ns\(x, 3\)"),
        ("age + survival::strata(race)", 'within="race"'),
        ("dplyr::lag(age)", "no function 'lag'"),
    ],
)
def test_a_function_that_is_unknown_is_not_advised(term, advice):
    with pytest.raises(jl.DataError, match=advice):
        jl.fit(f"low ~ {term}", BIRTHS)


def test_gee_is_a_fit_with_clusters(capsys):
    import statsmodels.api as sm

    data = BIRTHS.assign(id=np.arange(189) % 30)
    with pytest.raises(jl.DataError, match=r'no corstr= option.*cluster="id"'):
        jl.fit("low ~ smoke", data, id="id", corstr="exchangeable")
    fit = jl.fit("low ~ smoke", data, cluster="id", cov="HC0")
    X = np.column_stack([np.ones(189), data["smoke"]])
    gee = sm.GEE(data["low"], X, data["id"], family=sm.families.Binomial()).fit()
    assert_allclose([fit.coef, fit.se * np.sqrt(29 / 30)], [gee.params, gee.bse], rtol=1e-6)
    assert main(["fit", "data.csv", "y ~ x", "--corstr=ar1"]) == 2
    assert "--cluster COLUMN" in capsys.readouterr().err


def test_standardize_belongs_to_the_penalty():
    with pytest.raises(jl.DataError, match=r"penalty=jl.L1\(0.01, standardize=True\)"):
        jl.fit("low ~ lwt", BIRTHS, penalty=jl.L1(0.01), standardize=True)
    fit = jl.fit("low ~ lwt", BIRTHS, penalty=jl.L1(0.01, standardize=True))
    sd = BIRTHS["lwt"].std(ddof=0)
    scaled = jl.fit("low ~ lwt", BIRTHS.assign(lwt=BIRTHS["lwt"] / sd), penalty=jl.L1(0.01))
    assert fit.coef["lwt"] * sd == pytest.approx(scaled.coef["lwt"])


def test_counts_out_of_trials_are_evaluated_as_advised():
    events, trials, p = np.array([29, 30]), np.array([115, 74]), np.array([0.2, 0.45])
    with pytest.raises(jl.DataError, match="no trials= option") as caught:
        jl.evaluate(events, p, trials=trials)
    advice = re.search(r"jl\.evaluate.*\)", str(caught.value))[0]
    advised = eval(advice, {"jl": jl, "np": np, "events": events, "trials": trials, "p": p})
    assert_allclose(advised.table, jl.evaluate(BIRTHS["low"], p[BIRTHS["smoke"]]).table)
    with pytest.raises(jl.DataError, match="freq_weights= for counts"):
        jl.evaluate([0, 1], p, sample_weight=trials)
