"""Counts and `fixed=` take whatever a plain fit takes.

A fixed coefficient must give what the same offset gives, and counts what statsmodels gives.
"""

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit, gammaln

import jaxlogit as jl
from jaxlogit.fitting.method import Route


def simulated(n=400):
    rng = np.random.default_rng(2)
    data = pd.DataFrame({"x": rng.normal(size=n), "age": rng.normal(50, 9, n)})
    data["arm"], data["site"] = rng.choice(list("abc"), n), np.arange(n) % 20
    z = 0.6 * data.x + 0.03 * (data.age - 50) + 0.5 * (data.arm == "b")
    return data.assign(y=(rng.random(n) < expit(z)) * 1, count=rng.poisson(np.exp(z)))


DATA = simulated()
X = np.column_stack([np.ones(len(DATA)), DATA.arm == "b", DATA.arm == "c", DATA.x])
COUNTS = "count ~ arm + x"
INDICES = np.random.default_rng(0).integers(0, len(DATA), (6, len(DATA)))
PENALTIES = {
    "none": None,
    "lasso": jl.L1(0.02),
    "net": jl.ElasticNet(0.02, standardize=True),
    "ridge": jl.L2(0.05),
    "Firth": jl.Firth(),
}


def poisson_peer(X, y, **options):
    return sm.GLM(np.asarray(y), X, sm.families.Poisson()).fit(tol=1e-13, **options)


def route_of(fit):
    return fit._fitted.optimum.problem.method.route


def fixed_and_offset(outcome="y", data=DATA, terms="arm + x", **options):
    fixed = jl.fit(f"{outcome} ~ age + {terms}", data, fixed={"age": 0.03}, **options)
    return fixed, jl.fit(f"{outcome} ~ offset(0.03 * age) + {terms}", data, **options)


@pytest.mark.parametrize("penalty", PENALTIES.values(), ids=PENALTIES)
@pytest.mark.parametrize(
    ("outcome", "loss"), [("y", "logistic"), ("y", "probit"), ("count", "poisson")]
)
@pytest.mark.slow
def test_a_fixed_slope_is_an_offset(outcome, loss, penalty):
    has_errors = penalty in (None, jl.Firth())
    options = {"loss": loss, "penalty": penalty, "cov": "model" if has_errors else None}
    fixed, offset = fixed_and_offset(outcome, **options)
    assert fixed.coef["age"] == 0.03
    assert_allclose(fixed.coef.drop("age"), offset.coef, 1e-6, 1e-8)
    drawn, expected = (fit.bootstrap(indices=INDICES).coef for fit in (fixed, offset))
    assert (drawn["age"] == 0.03).all()
    assert_allclose(drawn.drop(columns="age"), expected, 0, 1e-4)
    if has_errors:
        assert np.isnan([fixed.se["age"], fixed.p_values["age"]]).all()
        assert_allclose(fixed.se.drop("age"), offset.se, 1e-6)
        assert_allclose(fixed.p_values.drop("age"), offset.p_values, 1e-5)
        assert_allclose(fixed.conf_int("profile").drop("age"), offset.conf_int("profile"), 1e-5)
        assert_allclose(fixed.lr_tests(), offset.lr_tests(), 1e-6)
        assert fixed.null_deviance == pytest.approx(offset.null_deviance)


@pytest.mark.parametrize("penalty", PENALTIES.values(), ids=PENALTIES)
def test_a_fixed_intercept_is_an_offset(penalty):
    fixed = jl.fit("y ~ x + age", DATA, fixed={"Intercept": -1.5}, penalty=penalty)
    offset = jl.fit("y ~ 0 + x + age", DATA, offset=np.full(len(DATA), -1.5), penalty=penalty)
    assert_allclose(fixed.coef, [-1.5, *offset.coef], 1e-6)


def test_a_custom_penalty_sees_the_fixed_value():
    fit = jl.fit(
        "y ~ age + x", DATA, fixed={"age": 0.03}, penalty=lambda b: 50 * (b[2] - b[1]) ** 2
    )
    slope = np.mean((fit.predict_proba() - DATA.y) * DATA.x)
    assert slope == pytest.approx(-100 * (fit.coef["x"] - 0.03))


def test_a_fixed_slope_has_influence_and_leverage_errors():
    fixed, offset = fixed_and_offset(cov="HC3")
    assert_allclose(fixed.se.drop("age"), offset.se, 1e-6)
    assert_allclose(fixed.influence().table, offset.influence().table, 1e-6)


def test_a_fixed_column_is_never_redundant_or_separating():
    data = DATA.assign(twice=2 * DATA.x, outcome=DATA.y)
    fit = jl.fit("y ~ x + twice + outcome", data, fixed={"twice": 1, "outcome": 0.5})
    expected = jl.fit("y ~ x", data, offset=data.twice + 0.5 * data.y)
    assert_allclose(fit.coef[:2], expected.coef, 1e-7)


def test_separated_resamples_keep_the_fixed_value():
    data = DATA.assign(rare=np.isin(DATA.index, [*DATA.y.nlargest(3).index, DATA.y.idxmin()]) * 1)
    fixed, offset = (fit.bootstrap(40) for fit in fixed_and_offset(data=data, terms="x + rare"))
    assert fixed.counts["separated"] > 5 and (fixed.coef["age"] == 0.03).all()
    assert_allclose(fixed.coef.drop(columns="age"), offset.coef, 0, 1e-3)


@pytest.mark.parametrize(
    ("penalty", "route"), [(jl.L1(0.03), Route.WORKING_SET), (jl.L2(0.1), Route.MATRIX_FREE)]
)
@pytest.mark.parametrize(("outcome", "loss"), [("y", "logistic"), ("count", "poisson")])
def test_wide_fits(penalty, route, outcome, loss):
    rng, y = np.random.default_rng(1), DATA[outcome].to_numpy()
    wide = sparse.csr_array(rng.normal(size=(400, 400)) * (rng.random((400, 400)) < 0.3))
    fit = jl.fit(wide, y, loss=loss, penalty=penalty, fixed={"x7": 0.4})
    assert route_of(fit) is route and fit.coef["x7"] == 0.4
    coef = np.delete(fit.coef.to_numpy()[1:], 7)
    gradient = np.delete((fit.predict_proba() - y) @ wide / 400, 7)
    pull = penalty.alpha * (np.sign(coef) if penalty.l1_ratio else coef)
    assert_allclose(gradient[coef != 0], -pull[coef != 0], 0, 1e-6)
    assert np.all(np.abs(gradient[coef == 0]) <= penalty.alpha)
    assert (fit.bootstrap(3).coef["x7"] == 0.4).all()


@pytest.mark.parametrize(("outcome", "loss"), [("y", "logistic"), ("count", "poisson")])
def test_a_factor_of_many_levels(outcome, loss):
    data = simulated(4800).assign(level=pd.Categorical(np.arange(4800) % 120))
    fixed, offset = fixed_and_offset(outcome, data, "x + level", loss=loss, cov="model")
    assert route_of(fixed) is Route.BORDERED
    dense = np.column_stack([np.ones(4800), data.x, np.eye(120)[data.level][:, 1:]])
    family = sm.families.Poisson() if loss == "poisson" else sm.families.Binomial()
    peer = sm.GLM(data[outcome].to_numpy(), dense, family, 0.03 * data.age).fit(tol=1e-13)
    for fit in (fixed, offset):
        assert_allclose(fit.coef.drop("age", errors="ignore"), peer.params, 1e-6, 1e-8)
        assert_allclose(fit.se.drop("age", errors="ignore"), peer.bse, 1e-6)


@pytest.mark.parametrize(("outcome", "loss"), [("y", "logistic"), ("count", "poisson")])
@pytest.mark.slow
def test_streams_and_optax(outcome, loss, tmp_path):
    """The first chunk has only counts of 0 and 1."""
    DATA.sort_values("count").to_parquet(tmp_path / "rows.parquet")
    options = {"loss": loss, "fixed": {"age": 0.03}, "cov": "model"}
    formula, files = f"{outcome} ~ age + x", jl.ParquetFiles(tmp_path / "rows.parquet", 150)
    expected = jl.fit(formula, DATA, **options)
    assert str(jl.fit(formula, files, **options)) == str(expected)
    assert_allclose(
        jl.fit(formula, DATA, solver=optax.lbfgs(), **options).coef, expected.coef, 1e-5
    )


@pytest.mark.parametrize(("outcome", "loss"), [("y", "logistic"), ("count", "poisson")])
def test_paths_and_many_fits(outcome, loss):
    formula, options = f"{outcome} ~ age + arm + x", {"loss": loss, "fixed": {"age": 0.03}}
    path = jl.fit_path(formula, DATA, alphas=5, cv=3, **options)
    assert np.count_nonzero(path.coef.iloc[0]) == 2 and (path.coef["age"] == 0.03).all()
    for alpha in path.alphas[1::3]:
        expected = jl.fit(formula, DATA, penalty=jl.L1(alpha, standardize=True), **options)
        assert_allclose(path.coef.loc[alpha], expected.coef, 1e-5, 1e-7)
    many = jl.fit_many(formula, DATA, by=DATA.site % 2, **options)
    expected = jl.fit(formula, DATA[DATA.site % 2 == 1], **options)
    assert_allclose([many.coef.loc[1], many.se.loc[1]], [expected.coef, expected.se], 1e-6)


@pytest.mark.parametrize("outcome", ["y", "count"])
def test_a_poisson_path_is_scored_by_its_likelihood(outcome):
    y, folds = DATA[outcome], DATA.site % 2
    path = jl.fit_path(f"{outcome} ~ x", DATA, loss="poisson", alphas=[0.05], cv=folds)
    lasso = jl.L1(0.05, standardize=True)
    train = jl.fit(f"{outcome} ~ x", DATA[folds == 1], loss="poisson", penalty=lasso)
    mean, held_out = train.predict_proba(DATA[folds == 0]), y[folds == 0]
    expected = np.mean(mean - held_out * np.log(mean) + gammaln(held_out + 1))
    assert path.fold_scores.iloc[0, 0] == pytest.approx(expected)


def test_a_path_of_counts_has_no_accuracy():
    with pytest.raises(jl.DataError, match="Use log_loss or brier"):
        jl.fit_path(COUNTS, DATA, loss="poisson", score="accuracy")
    assert jl.fit_path(COUNTS, DATA, loss="poisson", score="brier", alphas=5).fit.coef["x"] > 0.4


def test_counts_have_a_null_deviance_and_resamples_in_tiles():
    fit, peer = jl.fit(COUNTS, DATA, loss="poisson", cov="model"), poisson_peer(X, DATA["count"])
    assert_allclose([fit.deviance, fit.null_deviance], [peer.deviance, peer.null_deviance])
    assert fit._fitted.optimum.problem.method.refits_in_tiles
    indices = np.random.default_rng(0).integers(0, len(DATA), (300, len(DATA)))
    found = fit.bootstrap(indices=indices).coef.to_numpy()[:20]
    expected = [poisson_peer(X[rows], DATA["count"][rows]).params for rows in indices[:20]]
    assert np.abs((found - expected) / peer.bse).max() < 1e-4


def test_a_level_with_no_counts_is_infinite_in_its_resamples():
    rare = np.isin(DATA.index, [*DATA["count"].nsmallest(3).index, DATA["count"].idxmax()])
    fit = jl.fit("count ~ x + rare", DATA.assign(rare=rare * 1), loss="poisson")
    indices = np.random.default_rng(0).integers(0, len(DATA), (60, len(DATA)))
    found = fit.bootstrap(indices=indices).coef["rare"]
    present, counted = rare[indices].any(axis=1), (rare * DATA["count"]).to_numpy()[indices].any(1)
    assert (np.isneginf(found) == (present & ~counted)).all() and (found.isna() == ~present).all()


def test_firths_penalty_adds_a_half_to_each_cell_of_counts():
    """That holds for a saturated model, even where a cell has no counts."""
    data = DATA.assign(count=DATA["count"] * (DATA.arm != "c"))
    with pytest.raises(jl.DataError, match="Pass cov='model'"):
        jl.fit("count ~ 0 + arm", data, loss="poisson", penalty=jl.Firth())
    fit = jl.fit("count ~ 0 + arm", data, loss="poisson", penalty=jl.Firth(), cov="model")
    cells = data.groupby("arm")["count"]
    assert_allclose(fit.coef, np.log((cells.sum() + 0.5) / cells.size()), 1e-8)
    assert_allclose(fit.se, (cells.sum() + 0.5) ** -0.5, 1e-7)


def test_a_count_loss_of_your_own_takes_a_lasso_and_sparse_rows():
    def own(z, y):
        return jnp.exp(z) - y * z

    y, options = DATA["count"].to_numpy(), {"penalty": jl.L1(0.05)}
    found = jl.fit(sparse.csr_array(X[:, 1:]), y, loss=own, **options)
    assert_allclose(found.coef, jl.fit(X[:, 1:], y, loss="poisson", **options).coef, 1e-7)


def test_counts_have_the_leverages_and_residuals_of_statsmodels():
    peer = sm.GLM(DATA["count"], X, sm.families.Poisson()).fit(tol=1e-13)
    influence, fit = peer.get_influence(), jl.fit(COUNTS, DATA, loss="poisson", cov="HC3")
    expected = [influence.hat_matrix_diag, peer.resid_pearson, peer.resid_deviance]
    assert_allclose(fit.influence().table.T, [*expected, influence.cooks_distance[0]], rtol=1e-6)

    scores = X * (peer.resid_response.to_numpy() / (1 - influence.hat_matrix_diag))[:, None]
    assert_allclose(fit.se, np.linalg.norm(scores @ peer.cov_params().to_numpy(), axis=0), 1e-6)


@pytest.mark.parametrize(
    "options",
    [{}, {"penalty": jl.Firth()}, {"cluster": "site"}, {"sampling_weights": "age"}],
    ids=["plain", "Firth", "clustered", "weighted"],
)
def test_every_coefficient_can_be_fixed(options):
    fit = jl.fit("y ~ x", DATA, fixed={"Intercept": 0.1, "x": 0.4}, **options)
    assert "Intercept" in str(fit.summary())
    assert_allclose(fit.bootstrap(5).coef, [[0.1, 0.4]] * 5)
    assert_allclose(fit.influence(leave_one_out=True).leave_one_out, [[0.1, 0.4]] * len(DATA))


@pytest.mark.parametrize("start", [0.1, 0.3])
@pytest.mark.slow
def test_a_lasso_that_leaves_a_parameter_unidentified_says_so(start):
    def lapsing(z, y, lapse):
        p = lapse / 2 + (1 - lapse) / (1 + jnp.exp(-z))
        return -y * jnp.log(p) - (1 - y) * jnp.log1p(-p)

    options = {"loss": lapsing, "parameters": {"lapse": jl.Parameter(start, (0, 0.6))}}
    with pytest.raises(jl.DataError, match="cannot tell apart the values of 'Intercept', 'lapse'"):
        jl.fit("low ~ smoke + ht", jl.datasets.birthwt(), penalty=jl.L1(0.5), **options)
