"""Strata, fpc and subset. The expected errors and df are from svyglm and degf of R's survey."""

import pickle

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats

import jaxlogit as jl

FORMULA = "sch.wide ~ ell + meals"
STRATIFIED, CLUSTERED = (
    jl.datasets.schools().query(f"sample == '{name}'") for name in ("stratified", "clustered")
)
STRATA = {"sampling_weights": "pw", "strata": "stype"}
NESTED = STRATA | {"cluster": "dnum"}
DISTRICTS = {"sampling_weights": "pw", "cluster": "dnum"}
POOR = STRATA | {"subset": "meals > 30"}
CASES = {
    "strata": (STRATA, [0.321439707, 0.01336118497, 0.008821048603], 197),
    "subset": (POOR, [0.5630307306, 0.01382896886, 0.01164838799], 126),
    "fpc": (STRATA | {"fpc": "fpc"}, [0.3155304093, 0.01314706888, 0.008650137773], 197),
    "weights from the fpc": (
        {"strata": "stype", "fpc": "fpc"},
        [0.3155304118, 0.01314706898, 0.008650137786],
        197,
    ),
    "nested": (NESTED, [0.3100206434, 0.0136672711, 0.009195887259], 159),
    "a stratum outside": (
        NESTED | {"subset": "meals > 30 & stype != 'H'"},
        [0.6853127411, 0.01657428763, 0.01426481945],
        84,
    ),
    "probit": (NESTED | {"loss": "probit"}, [0.1738418496, 0.007656331863, 0.00509575539], 159),
    "clusters": (DISTRICTS | {"cov": "survey"}, [0.5150431414, 0.01256781176, 0.008914204481], 14),
    "clusters, fpc": (
        DISTRICTS | {"fpc": "fpc"},
        [0.5099148045, 0.01244267278, 0.008825444841],
        14,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_errors_and_intervals_match_r(name):
    options, se, df = CASES[name]
    fit = jl.fit(FORMULA, STRATIFIED if "strata" in options else CLUSTERED, **options)
    assert fit.se.tolist() == approx(se)
    assert fit.df.tolist() == [df] * 3
    assert (fit.conf_int()["upper"] - fit.coef).tolist() == approx(
        stats.t.ppf(0.975, df) * np.r_[se]
    )


def test_incomplete_rows_stay_in_the_design():
    with pytest.warns(jl.DataWarning, match="Dropped"):
        fit = jl.fit(
            FORMULA, STRATIFIED.assign(ell=lambda d: d.ell.mask(d.mobility > 20)), **NESTED
        )
    assert fit.se.tolist() == approx([0.3347248414, 0.0136546547, 0.00950639832])
    assert fit.df["ell"] == 133


def test_arrays_frames_and_dots_give_the_same_fit():
    d, se = STRATIFIED, CASES["subset"][1]
    X, inside = d[["ell", "meals"]], d.meals > 30
    given = {"sampling_weights": d.pw, "strata": d.stype, "subset": inside}
    plain = {name: values.to_numpy() for name, values in given.items()}
    few = d[["sch.wide", "ell", "meals", "pw", "stype"]]
    for fit in (
        jl.fit(X, d["sch.wide"], **given),
        jl.fit(X.to_numpy(), d["sch.wide"].tolist(), **plain),
        jl.fit("sch.wide ~ .", few, **POOR),
        jl.fit(few.assign(poor=inside), "sch.wide", **STRATA, subset="poor"),
        jl.fit(few, "sch.wide", **POOR),
    ):
        assert fit.se.tolist() == approx(se)


def test_trials_are_units():
    rows = STRATIFIED.assign(y=STRATIFIED["sch.wide"] == "Yes", poor=STRATIFIED.meals > 50)
    cells = rows.groupby(["stype", "pw", "fpc", "poor"]).y.agg(y="sum", n="size").reset_index()
    one = jl.fit("y ~ poor", rows, **STRATA, fpc="fpc")
    other = jl.fit("y ~ poor", cells, trials="n", **STRATA, fpc="fpc")
    assert np.c_[other.se, other.df] == approx(np.c_[one.se, one.df])
    assert jl.fit("cbind(y, n - y) ~ poor", cells, **STRATA, fpc="fpc").se.equals(other.se)
    assert other.risks("poor").risks.to_numpy() == approx(one.risks("poor").risks.to_numpy())


def test_joint_tests_and_risks_match_r():  # regTermTest and svypredmeans
    test = jl.fit(FORMULA, STRATIFIED, **NESTED).joint_test(["ell", "meals"])
    assert [test["statistic"], test["denominator_df"]] == approx([0.25149865067, 158])
    data = STRATIFIED.assign(poor=STRATIFIED.meals > 50)
    found = jl.fit("sch.wide ~ ell + poor", data, **NESTED).risks("poor").risks
    assert found.risk.tolist() == approx([0.851407839, 0.797149992])
    se = found.log_odds_se * found.risk * (1 - found.risk)
    assert se.tolist() == approx([0.03111, 0.05026], abs=5e-6)


@pytest.mark.parametrize("design", [{}, {"fpc": 0.6}, {"subset": "x > 0 or psu == 0"}])
def test_resamples_vary_as_the_design_says(design):
    rng, psu = np.random.default_rng(0), np.arange(2400) // 20
    data = pd.DataFrame({"psu": psu % 2, "stratum": psu // 2, "x": rng.normal(size=120)[psu]})
    data["y"] = rng.logistic(size=2400) < rng.normal(size=120)[psu] + data.stratum % 2
    design = design | ({"fpc": np.full(2400, 0.6)} if "fpc" in design else {})
    fit = jl.fit("y ~ x", data, cluster="psu", strata="stratum", **design)
    boot = fit.bootstrap(1500)
    assert boot.coef.std().tolist() == approx(fit.se.tolist(), rel=0.08)
    assert np.diff(boot.conf_int()) == approx(np.diff(fit.conf_int()), rel=0.15)


def test_a_survey_survives_saving(tmp_path):
    fit = jl.fit(FORMULA, STRATIFIED, **POOR)
    fit.save(tmp_path / "model.json")
    assert str(jl.load(tmp_path / "model.json")) == str(fit)
    assert "leaving 71 outside the subset" in str(fit)
    boot = fit.bootstrap(50)
    assert pickle.loads(pickle.dumps(boot)).conf_int().equals(boot.conf_int())


def test_without_a_design_a_subset_is_only_its_rows(births):
    data = births.assign(ftv=births.ftv.mask(births.age > 30))
    fit = jl.fit("low ~ scale(lwt)", data, subset="ftv != 1")
    rows = data[data.ftv.notna() & (data.ftv != 1)]
    assert fit.cov.equals(jl.fit("low ~ scale(lwt)", rows).cov)
    assert (fit.n_rows, fit.n_dropped) == (len(rows), 0)
    assert fit.bootstrap(20, strata=data.low.to_numpy()).n_resamples == 20


def test_a_lonely_cluster_is_named_unless_it_was_certain():
    data = STRATIFIED.assign(stype=lambda d: d.stype.mask(d.dnum == 401, "city"))
    with pytest.raises(jl.DataError, match="one cluster in stratum 'city'"):
        jl.fit(FORMULA, data, **NESTED)
    with pytest.raises(jl.DataError, match="one cluster in stratum 'city, stratified'"):
        jl.fit(FORMULA, data, **NESTED | {"strata": ["stype", "sample"]})
    fit = jl.fit(FORMULA, data, **NESTED, fpc=np.where(data.dnum == 401, 1, 0.1))
    assert np.isfinite(fit.se).all()
    assert np.isfinite(fit.bootstrap(100).conf_int()).all(axis=None)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"cov": "HC0"}, "ignore strata"),
        ({"fpc": "meals"}, "one number for each stratum"),
        ({"fpc": np.full(200, 60)}, "not so for stratum 'E'"),
        ({"subset": "meals > 300"}, "No row"),
        ({"subset": "meals"}, "true or false"),
        ({"subset": "mels > 3"}, "cannot be evaluated"),
        ({"strata": [None] + ["a"] * 199}, "missing"),
    ],
)
def test_wrong_designs_are_refused(options, message):
    with pytest.raises(jl.DataError, match=message):
        jl.fit(FORMULA, STRATIFIED, **STRATA | options)


def test_the_table_counts_rows_and_weighs_percentages():
    data = STRATIFIED.assign(big=STRATIFIED.ell > 20)
    line = jl.odds_ratio_table("sch.wide ~ big + meals", data, **POOR).table.loc["big"].iloc[1]
    rows = data.query("meals > 30 and big")
    met = rows["sch.wide"] == "Yes"
    expected = [met.sum(), len(rows), 100 * np.average(met, weights=rows.pw)]
    assert line[["events", "total", "weighted_percent"]].tolist() == approx(expected)
    assert line["crude_p"] == approx(jl.fit("sch.wide ~ big", data, **POOR).p_values["big"])
