"""fit.checks() and plots.residuals. R's values are from car, rms, ordinal, nnet and survey."""

import io
import json
import pickle
import re

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from pytest import approx
from scipy import sparse
from scipy.linalg import null_space
from scipy.special import expit
from scipy.stats import chi2, t
from support import quick_first

import jaxlogit as jl
from jaxlogit.cli import main
from jaxlogit.data.formulas.splines import ns

ROW = np.arange(189)
BIRTHS = jl.datasets.birthwt().assign(set=ROW % 20, w=1 + ROW % 4, v=lambda d: d.ftv.clip(0, 2))
FORMULA = "low ~ age + lwt + race + smoke + ht"


def simulated(log_odds, n=1000):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(n, 2)), columns=["x", "w"])
    data = data.assign(
        arm=rng.choice(["a", "b"], n),
        dose=rng.exponential(size=n) * (rng.random(n) < 0.25),
        grade=rng.integers(0, 3, n),
    )
    return data.assign(y=1 * (rng.random(n) < expit(log_odds(data))))


def test_figures_match_r():
    fit = jl.fit(FORMULA, BIRTHS)
    found = fit.checks()
    expected = [26.7944846465, 0.11417844942, 0.18588137082, 12.8313865893, np.nan]
    assert found.overall["value"].tolist() == approx(expected, nan_ok=True)
    assert found.overall["p"].dropna().tolist() == approx(chi2.sf(expected[::3], [6, 8]))
    gvif = [1.0382797153, 1.2673631865, 1.4763031776, 1.3189837753, 1.1391941243]
    assert found.terms["gvif"].tolist() == approx(gvif)
    linearity = found.terms["linearity_p"].dropna().to_dict()
    assert linearity == approx({"age": 0.092747299983, "lwt": 0.41865137025})
    cooks = fit.influence().cooks_distance.nlargest(3)
    assert found.influential["cooks_distance"].to_dict() == approx(cooks.to_dict())
    assert found.findings == () and list(found.left_out) == ["dispersion"]


@pytest.mark.slow
def test_other_families_match_r():
    ordinal = jl.fit("v ~ age + lwt", BIRTHS, loss="ordinal").checks()
    assert ordinal.overall.loc["lr_chi2", "value"] == approx(11.07328514)
    assert ordinal.terms.loc["age", ["gvif", "linearity_p"]].tolist() == approx(
        [1.026852455, 0.8422183589]
    )
    classes = jl.fit("race ~ age + lwt", BIRTHS, loss="softmax").checks()
    assert classes.overall.loc["mcfadden", "value"] == approx(0.06686361871)
    assert classes.terms.loc["age", "linearity_p"] == approx(0.5342646504, rel=1e-5)
    assert [each.overall.loc["hosmer_lemeshow", "df"] for each in (ordinal, classes)] == [17, 16]

    counts = jl.fit("ftv ~ age + lwt", BIRTHS, loss="poisson", cov="model").checks()
    assert counts.overall.loc["mcfadden", "value"] == approx(0.02988286228)
    assert counts.overall.loc["dispersion", "value"] == approx(1.346577552)
    assert "cov='quasi'" in counts.findings[0]
    quasi = jl.fit("ftv ~ age + lwt", BIRTHS, loss="poisson", cov="quasi").checks()
    assert quasi.terms.loc["age", "linearity_p"] == approx(0.7332107765)
    assert "already allow" in quasi.findings[0]


@pytest.mark.slow
def test_matched_sets_and_offsets_match_r():
    sets = jl.fit("low ~ age + lwt", BIRTHS, loss="conditional", within="set").checks()
    assert sets.overall["value"].dropna().tolist() == approx([7.291210028, 0.04007079108])
    assert sets.terms.loc["age", "linearity_p"] == approx(0.197269435)
    probit = jl.fit("low ~ age + lwt + smoke", BIRTHS, loss="probit", offset="ht").checks()
    assert probit.overall.loc["lr_chi2", "value"] == approx(15.49904084)
    assert probit.terms["gvif"].tolist() == approx([1.02184073, 1.022205462, 1.000610143])
    assert probit.terms.loc["age", "linearity_p"] == approx(0.1138796404)
    assert probit.influential.loc[146, "cooks_distance"] == approx(0.08107037163, rel=1e-5)


def test_a_survey_gets_walds_tests():
    design = {"sampling_weights": "w", "cluster": "set", "cov": "survey"}
    found = jl.fit("low ~ age + lwt", BIRTHS, **design).checks()
    values = found.overall["value"]
    assert values[["wald_chi2", "nagelkerke"]].tolist() == approx([7.822666677, 0.04550454504])
    assert {*found.left_out} == {"lr_chi2", "hosmer_lemeshow", "dispersion"}
    curved = jl.fit("low ~ ns(age, 3) + lwt", BIRTHS, **design).summary().joint_tests
    assert found.terms.loc["age", "linearity_p"] == approx(curved["nonlinear_p"].iloc[0])


@pytest.mark.parametrize("options", quick_first({"cov": "HC0"}, {"sampling_weights": "w"}))
def test_a_sandwich_that_collapses_in_the_tails_finds_no_bend(options):
    rng = np.random.default_rng(24)
    data = pd.DataFrame({"x": 2 * rng.normal(size=400), "w": rng.uniform(1, 3, 400)})
    data["y"] = rng.binomial(1, expit(1.5 * data.x))
    curved = jl.fit("y ~ ns(x, 3)", data, **options)
    X = np.column_stack([np.ones(400), *ns(data.x, 3, _state={}).values()])
    bends = null_space(np.linalg.lstsq(X, np.column_stack([X[:, 0], data.x]))[0].T).T

    def p_value(covariance):
        values = bends @ curved.coef
        return chi2.sf(values @ np.linalg.solve(bends @ covariance @ bends.T, values), 2)

    risk, w = expit(X @ curved.coef), data.w if "sampling_weights" in options else 1
    information = np.array(w * risk * (1 - risk))
    bread = np.linalg.inv(X.T * information @ X)
    floor = p_value(bread @ (X.T * np.array(w * information) @ X) @ bread)
    assert p_value(curved.cov.to_numpy()) < 0.01 and floor > 0.05
    assert curved.summary("wald").joint_tests["nonlinear_p"].iloc[0] == approx(floor, rel=1e-4)
    assert jl.fit("y ~ x", data, **options).checks().terms.loc["x", "linearity_p"] > 0.05


def test_weights_and_trials_are_repeated_rows():
    counts = BIRTHS.assign(copies=ROW % 3)
    repeated = counts.loc[counts.index.repeat(counts["copies"])]
    weighted = jl.fit(FORMULA, counts, freq_weights="copies").checks()
    expected = jl.fit(FORMULA, repeated).checks()
    pd.testing.assert_frame_equal(weighted.overall, expected.overall)
    pd.testing.assert_frame_equal(weighted.terms, expected.terms)
    assert weighted.influential.iloc[0].tolist() == approx(expected.influential.iloc[0].tolist())

    grouped = BIRTHS.groupby(["age", "smoke"], as_index=False)["low"].agg(["sum", "size"])
    by_trials = jl.fit("sum ~ age + smoke", grouped, trials="size").checks().overall
    by_rows = jl.fit("low ~ age + smoke", BIRTHS).checks().overall
    pd.testing.assert_frame_equal(by_trials[:4], by_rows[:4])


@pytest.mark.slow
def test_arrays_streams_and_saved_models(tmp_path):
    fit, X = jl.fit("low ~ age + lwt", BIRTHS), BIRTHS[["age", "lwt"]].to_numpy(float)
    expected = fit.checks().table
    for each in (X, sparse.csr_array(X)):
        found = jl.fit(each, BIRTHS["low"]).checks().table
        np.testing.assert_allclose(found, expected, rtol=1e-7)
    BIRTHS.to_parquet(tmp_path / "births.parquet")
    stream = jl.fit("low ~ age + lwt", jl.ParquetFiles(tmp_path, chunk_rows=50)).checks()
    pd.testing.assert_frame_equal(stream.table, expected.drop("linearity", level=0))
    fit.save(tmp_path / "model.json")
    saved = jl.load(tmp_path / "model.json").checks()
    kept = expected.drop(["hosmer_lemeshow", "linearity", "cooks_distance"], level=0)
    pd.testing.assert_frame_equal(saved.table, kept)
    assert str(saved).count("needs the fitted rows") == 1


@pytest.mark.parametrize(
    ("formula", "options", "left_out"),
    [
        (FORMULA, {"cluster": "set"}, "lr_chi2 hosmer_lemeshow"),
        pytest.param(FORMULA, {"penalty": "firth"}, "hosmer_lemeshow", marks=pytest.mark.slow),
        (
            FORMULA,
            {"penalty": jl.L2(0.1)},
            "lr_chi2 hosmer_lemeshow gvif linearity_p influential",
        ),
        (FORMULA, {"loss": "poisson"}, "lr_chi2 mcfadden nagelkerke hosmer_lemeshow"),
        pytest.param(
            FORMULA,
            {"loss": lambda z, y: (jax.nn.sigmoid(z) - y) ** 2},
            "lr_chi2 mcfadden nagelkerke hosmer_lemeshow linearity_p",
            marks=pytest.mark.slow,
        ),
        ("low ~ 0 + race + age", {}, "mcfadden nagelkerke gvif"),
        ("low ~ race * smoke", {}, "hosmer_lemeshow"),
        ("low ~ 1", {}, "lr_chi2 mcfadden nagelkerke hosmer_lemeshow gvif"),
    ],
)
def test_an_invalid_check_is_left_out(formula, options, left_out):
    found = jl.fit(formula, BIRTHS, **options).checks()
    assert {*found.left_out} == {*left_out.split(), "dispersion"}
    assert {*found.overall.index[found.overall["value"].isna()]} <= {*found.left_out}
    assert all(reason in str(found) for reason in found.left_out.values())


@pytest.mark.parametrize(
    ("formula", "term", "log_odds"),
    [
        ("y ~ x + w", "x", lambda d: d.x**2 - 1),
        ("y ~ x * arm", "x", lambda d: d.x**2 - 1),
        ("y ~ dose + w", "dose", lambda d: 3 * np.sin(2 * d.dose.clip(0, 1.5))),
        ("y ~ grade + x", "grade", lambda d: 2 * (d.grade == 1)),
    ],
)
def test_following_the_advice_on_a_curve(formula, term, log_odds):
    data = simulated(log_odds)
    (remedy,) = re.findall(r"Try (.*) in its place", jl.fit(formula, data).checks().findings[0])
    assert jl.fit(formula.replace(term, remedy), data).checks().findings == ()


@pytest.mark.slow
def test_following_the_advice_on_imputed_data():
    data, rng = simulated(lambda d: d.x**2 - 1), np.random.default_rng(1)
    copies = [data.assign(x=data.x + rng.normal(0, 0.05, len(data))) for _ in range(3)]
    found = jl.pool(jl.fit("y ~ x + w", copy) for copy in copies).checks()
    (remedy,) = re.findall(r"Try (.*) in its place", found.findings[0])
    curved = jl.pool(jl.fit(f"y ~ {remedy} + w", copy) for copy in copies).checks()
    assert curved.findings == ()
    logs = np.log([curved.terms["nonlinear_p"].iloc[0], found.terms.loc["x", "linearity_p"]])
    assert logs[0] == approx(logs[1], rel=1e-3)


@pytest.mark.slow
def test_what_a_prior_shrinks_does_not_pass_for_a_bend():
    data = simulated(lambda d: 2 * d.x)
    found = jl.fit("y ~ x + w", data, prior=lambda b: -100 * b["x"] ** 2).checks()
    plain = jl.fit("y ~ x + w", data).checks()
    assert found.terms["linearity_p"].tolist() == approx(plain.terms["linearity_p"].tolist())
    assert found.findings == ()
    assert {*found.left_out} == {"lr_chi2", "hosmer_lemeshow", "dispersion"}


def test_a_fit_that_cannot_be_checked_is_not_cleared():
    assert "Nothing looks wrong" not in str(jl.fit(FORMULA, BIRTHS, penalty=jl.L2(0.1)).checks())


def test_collinearity_is_told_from_a_columns_own_powers():
    data = simulated(lambda d: d.x).assign(year=lambda d: 2000 + 5 * d.w)
    harmless = jl.fit("y ~ x + year * arm + I(year**2)", data).checks()
    assert harmless.terms.loc["year", "gvif"] > 1e4 and harmless.findings == ()
    data["twin"] = data.x + 0.05 * data.w
    (finding,) = jl.fit("y ~ x * arm + twin", data).checks().findings
    assert re.match(r"(x|twin) is collinear with other terms, most of all (x|twin)", finding)


def test_a_miscoded_row_is_found_though_it_fits_well():
    data = simulated(lambda d: d.x, 300)
    data.loc[7, ["x", "y"]] = 999, 0
    fit = jl.fit("y ~ x + w", data)
    assert abs(fit.influence().pearson_residual[7]) < 0.5
    assert fit.checks().findings[0].startswith("Row 7 alone moves x")
    assert jl.fit("y ~ x + w", data.drop(index=7)).checks().findings == ()


def test_hosmer_lemeshow_finds_an_interaction_but_not_a_stray_event():
    data = simulated(lambda d: 1 + 3 * d.x * (d.arm == "a"), 3000)
    assert "Hosmer-Lemeshow" in jl.fit("y ~ x + arm", data).checks().findings[-1]
    assert jl.fit("y ~ x * arm", data).checks().findings == ()
    data = simulated(lambda d: 3 * d.x - 4)
    data.loc[data.x.nsmallest(90).index[-1], "y"] = 1
    value, df, p = jl.fit("y ~ x", data).checks().overall.loc["hosmer_lemeshow"]
    assert chi2.sf(value, df) < 0.01 and np.isnan(p)


@pytest.mark.parametrize(
    "options",
    quick_first(
        {},
        {"loss": "probit", "offset": "dose", "fixed": {"arm[T.b]": 0.2}},
        {"loss": "cloglog", "freq_weights": "grade"},
        {"loss": "poisson", "cov": "model"},
    ),
)
def test_a_long_table_gets_the_same_linearity_as_from_refits(options):
    data = simulated(lambda d: d.x + np.sin(3 * d.w) - 1, 5000)
    data["skewed"] = np.exp(2 * data.w + data.x)  # which bends too much for the short cut
    terms = ["x", "w", "skewed"]
    fit = jl.fit(f"y ~ arm + {' + '.join(terms)}", data, **options)
    found = fit.checks().table.xs("linearity")
    for term in terms:
        curved = " + ".join(f"ns({each}, 3)" if each == term else each for each in terms)
        expected = 2 * (jl.fit(f"y ~ arm + {curved}", data, **options).loglik - fit.loglik)
        assert found.loc[term, ["value", "df"]].tolist() == approx([expected, 2], rel=1e-5)


def test_a_smooth_is_a_curve_already():
    """The other term's test is Wald's, in a refit that keeps the smooth's wiggliness."""
    data = simulated(lambda d: 2 * np.sin(2 * d.x) + 0.4 * d.w**2)
    fit = jl.fit("y ~ s(x) + w", data)
    found, curved = fit.checks(), jl.fit("y ~ s(x) + ns(w, 3)", data)
    assert [re.findall(r"Try (.*) in its place", each) for each in found.findings] == [["ns(w, 3)"]]
    expected = curved.summary().joint_tests.loc["ns(w, 3)", "nonlinear_p"]
    assert np.log(found.terms.loc["w", "linearity_p"]) == approx(np.log(expected), rel=0.02)
    assert found.terms.loc["s(x)", "nonlinear_p"] < 1e-10 and "Knots" not in str(found)
    overall = found.overall.loc["wald_chi2", ["value", "df"]].tolist()
    assert overall == approx(fit.joint_test(["s(x)", "w"])[["statistic", "df"]].tolist())
    assert curved.checks().findings == ()


def test_a_smooth_that_is_straight_is_checked_as_a_line():
    data = simulated(lambda d: d.x + d.w)
    smooth, line = (jl.fit(f"y ~ {x} + w", data).checks() for x in ("s(x)", "x"))
    rows = ["mcfadden", "nagelkerke", "hosmer_lemeshow"]
    pd.testing.assert_frame_equal(smooth.overall.loc[rows], line.overall.loc[rows])
    assert smooth.terms["gvif"].tolist() == approx(line.terms["gvif"].tolist())


@pytest.mark.slow
def test_a_large_table_shares_one_refit_and_screens_its_rows():
    data = simulated(lambda d: 0.1 * d.x**2 + d.w, 24_000).assign(site=np.arange(24_000) % 150)
    fit = jl.fit("y ~ x + w + C(site)", data)
    found = fit.checks()
    both = jl.fit("y ~ ns(x, 3) + ns(w, 3) + C(site)", data).summary().joint_tests["nonlinear_p"]
    assert np.log(found.terms["linearity_p"][:2]).tolist() == approx(np.log(both).tolist(), abs=0.1)
    cooks = fit.influence().cooks_distance.nlargest(3)
    assert found.influential["cooks_distance"].to_dict() == approx(cooks.to_dict())


@pytest.mark.parametrize(
    ("terms", "p"),
    [
        ("ns(lwt, 3)", 0.4225206564),
        ("cr(lwt, knots=[115, 132])", 0.4225206564),
        ("poly(lwt, 3)", 0.3233370155),
        ("bs(lwt, df=3)", 0.3233370155),
        ("poly(lwt, 2, raw=True)", 0.6556167499),
    ],
)
def test_nonlinearity_matches_r(terms, p):
    found = jl.fit(f"low ~ {terms} + smoke", BIRTHS).summary("wald").joint_tests
    assert found["nonlinear_p"].tolist() == approx([p], rel=1e-5)


def test_a_square_is_a_curve_already():
    found = jl.fit("low ~ lwt + I(lwt**2) + smoke", BIRTHS).checks().terms
    assert found["nonlinear_p"].dropna().to_dict() == approx({"lwt": 0.6556167499})
    assert found["linearity_p"].isna().all()


def test_every_report_shows_a_splines_test_and_knots(tmp_path):
    formula = "low ~ ns(lwt, 3) + smoke"
    jl.fit(formula, BIRTHS).save(tmp_path / "model.json")
    fit = jl.load(tmp_path / "model.json")
    assert fit.knots == {"ns(lwt, 3)": approx((80, 115, 132, 250))}
    assert fit.odds_ratios()["nonlinear_p"].iloc[0] == approx(0.4225206564)
    for text in map(str, (fit, fit.checks(), jl.odds_ratio_table(formula, BIRTHS))):
        assert "0.423" in text and "80, 115, 132, 250" in text
    assert "nonlinear_p" not in jl.fit("low ~ ns(lwt, 3) * smoke", BIRTHS).checks().terms


def test_every_format_has_every_part():
    found = jl.fit(FORMULA, BIRTHS).checks(labels={"lwt": "<b>%"}, terms=["lwt", "race"])
    assert list(found.terms.index) == ["lwt", "race"]
    texts = {"<b>%": str(found), "&lt;b&gt;%": found.to_html(), r"\<b\>%": found.to_markdown()}
    for label, text in (texts | {r"\textgreater{}\%": found.to_latex()}).items():
        assert all(part in text for part in (label, "26.794", "1.476", "0.064", "Nothing looks"))
    table = pd.read_csv(io.StringIO(found.to_csv())).set_index(["check", "of"])
    assert table.loc[("linearity", "lwt"), "p"] == approx(0.41865137025)
    assert str(pickle.loads(pickle.dumps(found))) == str(found)


def drawn(fit, *column, **options):
    """Each bin's place, its mean residual, and its upper bound."""
    ax = jl.plots.residuals(fit, *column, ax=Figure().subplots(), **options)
    points = np.vstack([line.get_xydata() for line in ax.lines[1:]])
    x, y = points[np.argsort(points[:, 0])].T
    if ax.patches:
        return x, y, [bar.get_height() / 2 for bar in ax.patches]
    outline = ax.collections[0].get_paths()[0].vertices
    return x, y, [outline[outline[:, 0] == each, 1].max() for each in x]


@pytest.mark.parametrize("column", quick_first(None, "lwt"))
def test_binned_residuals(column):
    fit = jl.fit(FORMULA, BIRTHS)
    p = pd.Series(fit.predict_proba())
    x = p if column is None else BIRTHS[column]
    rows = pd.DataFrame({"x": x, "residual": BIRTHS["low"] - p, "variance": p * (1 - p)})
    bins = rows.groupby(pd.qcut(x, 7), observed=True)
    means = bins.mean()
    limits = 1.959964 * np.sqrt(means["variance"] / bins.size())
    np.testing.assert_allclose(drawn(fit, column, bins=7), [means.x, means.residual, limits], 1e-6)


@pytest.mark.slow
def test_residual_bounds_allow_for_clusters():
    data = simulated(lambda d: d.x + 2 * np.sin(d.index // 50)).assign(site=lambda d: d.index // 50)
    fit = jl.fit("y ~ x", data, cluster="site")
    arms = (data["y"] - fit.predict_proba()).groupby(data["arm"])
    sums = arms.transform(lambda r: r - r.mean()).groupby([data["arm"], data["site"]]).sum()
    limits = t.ppf(0.975, 19) * np.sqrt((sums**2).groupby("arm").sum() * 20 / 19) / arms.size()
    for column in ("arm", data["arm"].to_numpy()):  # which the model does not have
        np.testing.assert_allclose(drawn(fit, column)[1:], [arms.mean(), limits])


@pytest.mark.slow
def test_residuals_of_a_class():
    fit = jl.fit("race ~ age", BIRTHS, loss="softmax", reference="white")
    with pytest.raises(jl.DataError, match="outcome="):
        jl.plots.residuals(fit)
    excess = (BIRTHS["race"] == "black") - fit.predict_proba()["black"]
    expected = excess.groupby(BIRTHS["smoke"]).mean()
    np.testing.assert_allclose(drawn(fit, "smoke", outcome="black")[1], expected)


@pytest.mark.parametrize("with_plot", quick_first(False, True))
def test_command_line(with_plot, tmp_path, capsys):
    BIRTHS.to_csv(file := tmp_path / "births.csv", index=False)
    command = ["fit", str(file), "ftv ~ age + lwt", "--loss", "poisson", "--checks"]
    command += ["--residual-plot", str(tmp_path / "bins.svg")] * with_plot
    assert main([*command, "--cov", "model", "--format", "json"]) == 0
    found = json.loads(capsys.readouterr().out)["checks"]
    assert found["overall"]["dispersion"]["value"] == approx(1.346577552)
    assert found["findings"][0].endswith("Try --cov quasi.")
    assert not with_plot or (tmp_path / "bins.svg").read_text().count('id="axes_') == 3
