"""s(x) against mgcv, against the criterion computed by hand, and with the other features."""

import json
import pickle
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.interpolate import CubicSpline
from scipy.optimize import minimize_scalar
from scipy.special import expit, logit
from scipy.stats import chi2

import jaxlogit as jl
from tests.support import HERE

slow = pytest.mark.slow


def simulated(n=400):
    rng = np.random.default_rng(1)
    u, w, v = rng.random(n), rng.normal(size=n), rng.normal(size=n)
    data = pd.DataFrame({"x": u, "w": w, "v": v, "g": np.arange(n) % 10, "n": 1 + np.arange(n) % 5})
    z, noise = 1.3 * np.sin(6 * u) + 0.5 * w, rng.logistic(size=n)
    return data.assign(
        y=1 * (z + noise > 0),
        both=1 * (z + 0.7 * v**2 + noise > 1),
        rare=1 * (z + noise > 3),
        one_end=1 * (z + noise > 0) * (u < 0.7),
        grouped=1 * (z + rng.normal(size=10)[data.g] + noise > 0),
        level=1 + np.digitize(z + noise, [-1, 0, 1.5]),
        count=rng.poisson(data.n * np.exp(z / 2)),
        events=rng.binomial(data.n, expit(z)),
        time=1.7e9 + np.round(1e6 * u),
        few=np.floor(6 * u),
        skewed=np.exp(3 * logit(u) / 2),
    )


DATA = simulated()
MGCV = json.loads((HERE / "reference" / "smooth_values.json").read_text())
CASES = {
    "three": ("both ~ s(x) + s(w) + s(v, k=6)", {}),
    "rare": ("rare ~ s(x) + w", {}),
    "one end": ("one_end ~ s(x) + w", {}),
    "timestamps": ("y ~ s(time) + w", {}),
    "few values": ("y ~ s(few) + w", {}),
    "skewed": ("y ~ s(skewed) + w", {}),
    "trials": ("events ~ s(x) + w", {"trials": "n", "cov": "model"}),
    "cloglog": ("y ~ s(x) + w", {"loss": "cloglog"}),
    "counts": ("count ~ s(x) + w + offset(log(n))", {"loss": "poisson", "cov": "model"}),
    "ordinal": ("level ~ s(x) + w", {"loss": "ordinal"}),
    "mixed": ("grouped ~ s(x) + w + (1 | g)", {"cov": "model"}),
}
DEAR = ("cloglog", "counts", "ordinal", "mixed")


@pytest.fixture(scope="module")
def fit():
    return jl.fit("y ~ s(x) + s(w) + v", DATA)


@pytest.mark.parametrize("case", [pytest.param(k, marks=[slow] * (k in DEAR)) for k in CASES])
def test_curves_and_errors_are_mgcvs(case):
    """Each of the next eight rows against the first, which leaves out thresholds and groups."""
    formula, options = CASES[case]
    fit, expected = jl.fit(formula, DATA, **options), MGCV[case]
    design = fit._fitted.model.design
    X = pd.DataFrame(design.matrix(DATA[:9]), columns=design.names[1:])
    found = fit.contrast({i: dict(X.loc[i] - X.loc[0]) for i in range(1, 9)})
    # With groups, mgcv gives the joint mode, which is nearer zero than the likelihood's maximum.
    allowed = 0.2 if case == "mixed" else 0.05
    np.testing.assert_array_less(abs(found["estimate"] - expected["z"]) / expected["se"], allowed)
    changes = (X[1:] - X.loc[0]).reindex(columns=fit.coef.index, fill_value=0).to_numpy()
    at_chosen_scales = np.sqrt(np.vecdot(changes @ fit.cov.fillna(0).to_numpy(), changes))
    np.testing.assert_allclose(at_chosen_scales, expected["se"], rtol=0.07)
    np.testing.assert_allclose(found["se"], expected["se"], rtol=0.2)
    np.testing.assert_allclose(fit.edf, expected["edf"], atol=0.1)


def test_bands_allow_for_other_scales_by_their_likelihood():
    """Against plain fits over a grid of scales, each weighted by Laplace's marginal likelihood."""
    fit = jl.fit("y ~ s(x)", DATA)
    X = np.column_stack([np.ones(len(DATA)), fit._fitted.model.design.matrix(DATA)])
    y, coef, changes, found = DATA.y.to_numpy(), np.zeros(10), X[1:30] - X[0], []
    for scale in np.linspace(0.02, 12, 300):
        precisions = np.r_[0, 0, np.full(8, scale**-2)]
        for _ in range(5):
            p = expit(X @ coef)
            hessian = X.T * (p * (1 - p)) @ X + np.diag(precisions)
            coef = coef + np.linalg.solve(hessian, X.T @ (y - p) - precisions * coef)
        loss = np.sum(np.logaddexp(0, X @ coef) - y * (X @ coef)) + precisions @ coef**2 / 2
        loss += np.linalg.slogdet(hessian[2:, 2:] * scale**2)[1] / 2
        variances = np.vecdot(changes @ np.linalg.inv(hessian), changes)
        found.append((loss, variances + (changes @ (coef - fit.coef.to_numpy())) ** 2, variances))
    losses, squared_errors, variances = map(np.array, zip(*found, strict=True))
    mean = np.average(squared_errors, axis=0, weights=np.exp(losses.min() - losses))
    expected = np.sqrt(np.minimum(mean, 1.15**2 * variances[losses.argmin()]))
    contrasts = {i: dict(zip(fit.coef.index, row, strict=True)) for i, row in enumerate(changes)}
    np.testing.assert_allclose(fit.contrast(contrasts)["se"], expected, rtol=0.02)


def test_pimas_curve_is_mgcvs():
    fit = jl.fit("type ~ s(age) + glu", jl.datasets.pima_test())
    new = pd.DataFrame({"age": [22, 30, 40, 50, 60], "glu": 148})
    z, lower, upper = logit(fit.predict_interval(new).to_numpy()[:, [0, -2, -1]]).T
    np.testing.assert_allclose(z, [-0.7713, 0.5817, 1.1664, 1.1576, 0.3418], atol=0.005)
    se = [0.3051, 0.2556, 0.3038, 0.3788, 0.5718]
    widening = (upper - lower) / 3.92 / se
    assert np.all((widening > 1) & (widening < 1.16))
    assert fit.edf["s(age)"] == pytest.approx(3.18, abs=0.01)


def test_the_scale_maximises_laplaces_integral(fit):
    one, line = (jl.fit(f"y ~ {term} + w", DATA) for term in ("s(x)", "x"))
    X = np.column_stack([np.ones(len(DATA)), one._fitted.model.design.matrix(DATA)])
    y, wiggles = DATA.y.to_numpy(), slice(2, 10)

    def criterion(scale):
        b, penalty = np.zeros(11), np.diag([0, 0, *[scale**-2] * 8, 0])
        for _ in range(12):
            p = expit(X @ b)
            hessian = X.T * (p * (1 - p)) @ X + penalty
            b += np.linalg.solve(hessian, X.T @ (y - p) - penalty @ b)
        loss = np.sum(np.logaddexp(0, X @ b) - y * (X @ b)) + b @ penalty @ b / 2
        return loss + np.linalg.slogdet(scale**2 * hessian[wiggles, wiggles])[1] / 2

    rise = -2 * (minimize_scalar(criterion, bounds=(0.05, 20)).fun + line.loglik)
    test = one.compare(line)
    assert test["chi2"] == pytest.approx(rise, abs=2e-3)
    assert (test["df"], test["p"]) == (1, pytest.approx(chi2.sf(rise, 1) / 2, rel=2e-3))


def test_wiggles_are_natural_splines_of_equal_roughness(fit):
    knots = np.quantile(DATA.x, np.linspace(0, 1, 10))

    def columns(x):
        return fit._fitted.model.design.matrix({"x": x, "w": 0 * x, "v": 0 * x})[:, 1:9]

    spline, grid = CubicSpline(knots, columns(knots), bc_type="natural"), np.linspace(-1, 2, 30_001)
    inside = np.clip(grid, knots[0], knots[-1])
    extended = spline(inside) + (grid - inside)[:, None] * spline(inside, 1)
    np.testing.assert_allclose(columns(grid), extended, atol=1e-10)
    roughness = spline(inside, 2).T @ spline(inside, 2)
    np.testing.assert_allclose(roughness / roughness[0, 0], np.eye(8), atol=1e-4)


def test_many_new_rows_get_the_columns_of_a_few(fit):
    many = fit.predict_proba(pd.concat([DATA] * 50))
    np.testing.assert_allclose(many, np.tile(fit.predict_proba(), 50))


def test_a_straight_line_is_an_answer():
    smooth, line = jl.fit("y ~ s(w) + x", DATA), jl.fit("y ~ w + x", DATA)
    assert smooth.edf["s(w)"] == 1
    assert not smooth.coef.filter(regex=r"\[\d\]").any()
    np.testing.assert_allclose(smooth.predict_proba(DATA), line.predict_proba(DATA), 1e-6)
    np.testing.assert_allclose(smooth.se["x"], line.se["x"], 1e-6)
    np.testing.assert_allclose(smooth.wald_tests(), line.wald_tests(), 1e-6)
    assert (smooth.aic, smooth.null_deviance) == pytest.approx((line.aic, line.null_deviance))
    assert smooth.compare(line)["p"] == 1
    assert "a straight line" in str(smooth)
    assert "Fixed" not in str(smooth)


def test_summary_has_effective_df_and_joint_tests(fit):
    summary = fit.summary()
    assert f"s(x): {fit.edf['s(x)']:.2f} effective degrees of freedom" in str(summary)
    assert list(summary.table["odds_ratio"].dropna().index) == ["v"]
    assert list(fit.odds_ratios()["odds_ratio"].dropna().index) == ["v"]
    tests = summary.joint_tests.drop(columns="nonlinear_p")
    np.testing.assert_allclose(tests, fit.wald_tests().loc[["s(x)", "s(w)"]])
    assert list(fit.lr_tests()["df"]) == list(fit.wald_tests()["df"])
    assert fit.edf["s(x)"] < fit.wald_tests().loc["s(x)", "df"] < 9
    assert fit.aic == pytest.approx(fit.deviance + 2 * (2 + fit.edf.sum()), abs=1e-3)


def test_effects_go_through_the_curve(fit):
    low, high = (fit.predict_proba(DATA.assign(x=x)) for x in (0.25, 0.75))
    ratio = fit.odds_ratios(of="x", at=[0.75], reference=0.25)["odds_ratio"].iloc[0]
    np.testing.assert_allclose(logit(high) - logit(low), np.log(ratio))
    risks = fit.risks("x", [0.25, 0.75]).risks.iloc[:, 0]
    np.testing.assert_allclose(risks, [low.mean(), high.mean()])


def test_frequency_weights_are_repeated_rows():
    weighted = jl.fit("y ~ s(x) + w", DATA, freq_weights="n")
    repeated = jl.fit("y ~ s(x) + w", DATA.loc[DATA.index.repeat(DATA.n)])
    np.testing.assert_allclose(
        weighted.predict_interval(DATA), repeated.predict_interval(DATA), 1e-4
    )


def test_nearly_collinear_columns_beside_it_change_nothing():
    data = DATA.assign(year=2000 + DATA.g)
    raw = jl.fit("y ~ s(x) + year + I(year**2) + I(year**3)", data)
    orthogonal = jl.fit("y ~ s(x) + poly(year, 3)", data)
    np.testing.assert_allclose(raw.predict_proba(), orthogonal.predict_proba(), atol=1e-3)


def test_stored_fits_answer_alike(fit, tmp_path):
    fit.save(tmp_path / "model.json")
    for stored in jl.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(fit)):
        assert str(stored) == str(fit)
        np.testing.assert_allclose(stored.predict_interval(DATA), fit.predict_interval(DATA))


def test_a_line_and_a_curve_can_be_pooled():
    flat, curved = pd.concat([DATA.assign(y=0), DATA.assign(y=1)]), pd.concat([DATA, DATA])
    fits = [jl.fit("y ~ s(x)", each) for each in (flat, curved)]
    assert fits[0].edf["s(x)"] == 1
    pooled = jl.pool(fits)
    np.testing.assert_allclose(pooled.coef, (fits[0].coef + fits[1].coef) / 2)
    assert pooled.edf["s(x)"] == pytest.approx((1 + fits[1].edf["s(x)"]) / 2)
    assert (pooled.se > 0).all()
    assert pooled.wald_tests().loc["s(x)", "df"] > 1


@slow
def test_streamed_rows_give_the_same_fit(fit, tmp_path):
    DATA.to_parquet(tmp_path / "rows.parquet")
    files = jl.ParquetFiles(tmp_path / "rows.parquet", chunk_rows=250)
    streamed = jl.fit("y ~ s(x) + s(w) + v", files)
    np.testing.assert_allclose(streamed.predict_proba(DATA), fit.predict_proba(DATA), atol=1e-4)


@slow
def test_a_far_outlier_does_not_flatten_the_curve():
    """The straight line is an optimum too, and of slightly higher likelihood."""
    data = DATA.assign(x=DATA.x.where(DATA.index > 0, 1e4))
    assert jl.fit("y ~ s(x) + w", data).edf["s(x)"] == pytest.approx(MGCV["outlier"], abs=0.1)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ s(x, w)", {}, "one column and k="),
        ("y ~ s(x, by=g)", {}, "one column and k="),
        ("y ~ s(x, bs='tp')", {}, "one column and k="),
        ("y ~ s(x, k=2)", {}, "from 3 to 100"),
        ("y ~ s(x > 0.5)", {}, "three or more distinct"),
        ("y ~ s(log(g))", {}, "is -inf in row 0, where g is 0"),
        ("y ~ s(x) * w", {}, "cannot be in an interaction"),
        ("y ~ I(2 * s(x))", {}, "a term of its own"),
        ("y ~ w + (0 + s(x, k=3) | g)", {}, "own fixed terms"),
        ("y ~ s(x)", {"penalty": jl.L2(0.1)}, "takes no other"),
        ("y ~ s(x)", {"cluster": "g"}, "would ignore cluster"),
        ("y ~ s(x)", {"sampling_weights": "n"}, "would ignore cluster"),
        ("y ~ s(x)", {"fixed": {"s(x)[1]": 0}}, "wiggles to be free"),
        ("level ~ s(x)", {"loss": "softmax"}, "has one curve"),
        ("level ~ s(x)", {"loss": "ordinal", "nonparallel": ["s(x)"]}, "has one curve"),
    ],
)
def test_refusals(formula, options, message):
    with pytest.raises(jl.DataError, match=message):
        jl.fit(formula, DATA, **options)


def test_a_curve_that_separates_the_outcomes_is_refused():
    data = DATA.assign(y=DATA.x.between(0.3, 0.7))
    with pytest.raises(jl.SeparationError, match="Use ns"):
        jl.fit("y ~ s(x)", data)
    assert jl.fit("y ~ ns(x, df=4)", data, penalty=jl.Firth()).lr_tests()["p"].iloc[0] < 1e-10


@slow
def test_random_effects_do_not_hide_such_a_curve():
    with pytest.raises(jl.SeparationError, match="smooths bend"):
        jl.fit("y ~ s(x) + (1 | g)", DATA.assign(y=DATA.x.between(0.3, 0.7)))


def test_too_many_coefficients_are_refused():
    with pytest.raises(jl.DataError, match="up to 1,500 coefficients"):
        jl.fit("y ~ " + " + ".join(f"s(x + {j} * w, k=100)" for j in range(16)), DATA)


def test_a_straight_smooth_has_the_lines_goodness_of_fit():
    smooth, line = (jl.fit(f"y ~ {term} + x", DATA).checks().overall for term in ("s(w)", "w"))
    np.testing.assert_allclose(smooth.loc["hosmer_lemeshow"], line.loc["hosmer_lemeshow"], 1e-5)


def test_a_crude_smooth_chooses_its_own_wiggliness(fit):
    tests = jl.odds_ratio_table("y ~ s(x) + s(w) + v", DATA).joint_tests.loc["s(x)"]
    expected = [each.wald_tests().loc["s(x)", "p"] for each in (jl.fit("y ~ s(x)", DATA), fit)]
    np.testing.assert_allclose(tests[["crude_p", "adjusted_p"]], expected, 1e-4)


def test_bootstrap_bands_are_no_narrower_than_the_fits(fit):
    own, drawn = (each.predict_interval(DATA[:20]) for each in (fit, fit.bootstrap(100)))
    assert (drawn["lower"] <= own["lower"] + 1e-9).all()
    assert (drawn["upper"] >= own["upper"] - 1e-9).all()


@slow
def test_a_second_factor_of_no_variance_changes_nothing():
    """Each row has a copy at every level of that factor."""
    data = pd.concat([DATA.assign(side=side) for side in range(3)])
    one, two = (jl.fit(f"grouped ~ s(x) + (1 | g){more}", data) for more in ("", " + (1 | side)"))
    assert two.coef["sd(Intercept|side)"] == 0
    np.testing.assert_allclose(two.edf, one.edf, atol=0.02)
    np.testing.assert_allclose(two.coef[one.coef.index], one.coef, atol=0.01)


@slow
def test_the_command_gives_effective_df(fit, tmp_path):
    DATA.to_csv(tmp_path / "rows.csv")
    arguments = ["fit", tmp_path / "rows.csv", "y ~ s(x) + s(w) + v", "--format", "json"]
    printed = subprocess.check_output([sys.executable, "-m", "jaxlogit", *arguments])
    assert json.loads(printed)["edf"] == pytest.approx(fit.edf.to_dict(), 1e-4)


def test_rows_that_it_cannot_compute_are_named():
    new = pd.DataFrame({"x": [0.5, 0, -1, np.nan]}, list("abcd"))
    with pytest.raises(jl.DataError, match="in row b") as caught:
        jl.fit("y ~ s(log(x))", DATA).predict_proba(new)
    assert list(caught.value.rows) == ["b", "c"]


def test_other_entry_points_refuse(fit):
    with pytest.raises(jl.DataError, match="nor a path"):
        jl.fit_path("y ~ s(x)", DATA)
    with pytest.raises(jl.DataError, match="takes no s"):
        jl.fit_many("y ~ s(x)", DATA, by="n")
    with pytest.raises(jl.DataError, match="wiggliness"):
        jl.fit("y ~ s(x)", DATA, devices=jax.devices())
    with pytest.raises(jl.DataError, match="not nested"):
        jl.fit("y ~ s(x) + w", DATA).compare(jl.fit("y ~ x + w + v + n", DATA))
