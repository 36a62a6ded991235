"""Each family, crossed with each feature. A cell is right by an invariance, or is refused."""

import functools
import pickle

import jax
import jax.numpy as jnp
import likelihoods
import numpy as np
import optax
import pandas as pd
import pytest
from matplotlib.figure import Figure
from pytest import approx
from scipy.special import expit
from scipy.stats import chi2

import jaxlogit as jl


def simulated(n_groups=60, size=8):
    rng, n = np.random.default_rng(5), n_groups * size
    group = np.repeat(np.arange(n_groups), size)
    x, w, arm = 2 * rng.normal(size=n), rng.normal(size=n), rng.choice(["a", "b"], n)
    z = 0.3 + 1.2 * x + 0.5 * w + 0.6 * (arm == "b")
    shared = z + rng.normal(size=n_groups)[group]
    return pd.DataFrame(
        {
            "x": x,
            "w": w,
            "arm": arm,
            "group": group,
            "y": (rng.random(n) < 0.08 + 0.84 * expit(1.5 * z)) * 1,
            "grouped": (rng.random(n) < expit(shared / 1.2)) * 1,
            "grade": np.digitize(z + rng.logistic(size=n), [-1.5, 0.5, 2]),
            "count": rng.poisson(np.exp(z / 4)),
            "k": rng.binomial(6, rng.beta(4 * expit(z / 2), 4 * expit(-z / 2))),
            "n": 6,
            "half": np.arange(n) % 2,
            "copies": rng.integers(0, 3, n),
            "stretch": rng.uniform(0.8, 1.2, n),
        }
    )


DATA = simulated()
LAPSE = {"lapse": jl.Parameter(0.05, (0, 0.5))}
FAMILIES = {
    "ordinal": ("grade ~ {}", {"loss": "ordinal"}),
    "nonparallel": ("grade ~ {}", {"loss": "ordinal", "nonparallel": ["arm"]}),
    "conditional": ("grouped ~ {}", {"loss": "conditional", "within": "group"}),
    "mixed": ("grouped ~ {} + (1 | group)", {}),
    "nested": ("grouped ~ {} + (1 | group/half)", {}),
    "lapse": ("y ~ {}", {"loss": likelihoods.lapsing, "parameters": LAPSE}),
    "scale": (
        "y ~ {}",
        {"loss": likelihoods.scaled, "parameters": {"log_scale": "0 + arm:copies"}},
    ),
    "beta": (
        "k ~ {}",
        {"loss": likelihoods.beta_binomial, "trials": "n", "parameters": {"log_precision": "1"}},
    ),
    "counts": ("count ~ {}", {"loss": "poisson", "cov": "model"}),
    "levels": (
        "grade ~ {}",
        {
            "loss": likelihoods.adjacent,
            "levels": range(4),
            "columns": ["stretch"],
            "parameters": {"steps": jl.Parameter([0, 0])},
            "bounds": {"arm": (0, None)},
        },
    ),
}
MIXED = {"mixed", "nested"}
GROUPED = {"conditional", *MIXED}
NO_ODDS = {"lapse", "scale", "counts", "levels"}
SLOW = {"nested", "scale", "beta", "lapse", "levels"}


def fit_of(family, data=DATA, terms="x + w + arm", **options):
    formula, own = FAMILIES[family]
    own = {k: v for k, v in (own | options).items() if v is not None}
    return jl.fit(formula.format(terms), data, **own)


usual = functools.cache(fit_of)


def agree(found, expected, fit=None):
    """To rounding or, for quadrature, to a few thousandths of a standard error."""
    loose = fit is not None and fit.coef.index[-1].startswith("sd(")
    return np.asarray(found, float) == approx(
        np.asarray(expected, float), rel=1e-6, abs=5e-4 if loose else 1e-6, nan_ok=True
    )


def same(one, other):
    return agree(one.coef, other.coef, one) and agree(one.se, other.se, one)


def summary(family):
    fit = usual(family)
    assert agree(fit.summary().table["coef"], fit.coef)
    assert all(name in str(fit) for name in ("x", "Log-likelihood"))
    assert fit.aic == approx(2 * len(fit.coef) - 2 * fit.loglik)


def units_and_origin(family):
    fit, moved = usual(family), fit_of(family, DATA.assign(x=DATA.x * 1e3 + 1e7))
    assert agree([moved.coef["x"] * 1e3, moved.se["x"] * 1e3], [fit.coef["x"], fit.se["x"]], fit)
    assert moved.loglik == approx(fit.loglik)


def row_order(family):
    assert same(usual(family), fit_of(family, DATA.sample(frac=1, random_state=0)))


def odds_ratios(family):
    fit = usual(family)
    table = fit.odds_ratios(terms=["x"], per={"x": 2})
    assert agree(np.log(table.loc["x"]) / 2, [fit.coef["x"], *fit.conf_int().loc["x"]])
    assert agree(fit.odds_ratios(of="x")["odds_ratio"], [np.exp(fit.coef["x"])])
    assert not any(
        name.startswith(("sd(", "log_")) or name == "0|1" for name in fit.odds_ratios().index
    )


def profile_and_fixed(family):
    fit = usual(family)
    for limit in fit.conf_int("profile", terms=["w"]).loc["w"]:
        held = fit_of(family, fixed={"w": limit})
        assert held.coef["w"] == limit and np.isnan(held.se["w"])
        assert fit.compare(held)["chi2"] == approx(chi2.ppf(0.95, 1), abs=1e-3)


def likelihood_ratio(family):
    fit, smaller = usual(family), fit_of(family, terms="x + arm")
    expected = 2 * (fit.loglik - smaller.loglik)
    assert fit.lr_tests().loc["w", "chi2"] == approx(expected, abs=1e-3)
    assert fit.compare(smaller)[["chi2", "df"]].tolist() == approx([expected, 1])
    assert fit.wald_tests().loc["w", "statistic"] == approx((fit.coef["w"] / fit.se["w"]) ** 2)


def robust_errors(family):
    """Two copies of each cluster's data say no more than one."""
    twice = pd.concat(
        [DATA.assign(site=DATA.group), DATA.assign(site=DATA.group, group=-1 - DATA.group)]
    )
    for cov in ("HC0", "CR2"):
        once = fit_of(family, cluster="group", cov=cov)
        assert same(once, fit_of(family, twice, cluster="site", cov=cov))
    assert 0.6 < once.se["w"] / usual(family).se["w"] < 1.6


def frequency_weights(family):
    repeated = DATA.loc[DATA.index.repeat(DATA.copies)]
    assert same(fit_of(family, freq_weights="copies"), fit_of(family, repeated))


def sampling_weights(family):
    small, large = (
        fit_of(family, sampling_weights=unit * (DATA.copies + 1), cov=None) for unit in (1, 50)
    )
    assert same(small, large)
    assert agree(small.coef, fit_of(family, freq_weights=DATA.copies + 1).coef)


def offsets(family):
    fit, moved = usual(family), fit_of(family, offset=0.4 * DATA.x)
    assert agree(moved.coef + 0.4 * (moved.coef.index == "x"), fit.coef, fit)


def smooth_penalties(family):
    place = usual(family).coef.index.get_loc("x")
    ridge = fit_of(family, penalty=jl.L2({"x": 0.1}), cov=None)
    own = fit_of(family, penalty=lambda coef: 0.05 * jnp.sum(coef[place] ** 2), cov=None)
    assert agree(ridge.coef, own.coef, ridge)
    assert ridge.coef["x"] < usual(family).coef["x"]


def prior(family):
    """At the mode, the log-likelihood's slope and curvature are those of fits that hold x still."""
    fit, step = fit_of(family, prior=lambda b: -((b["x"] / 0.1) ** 2) / 2, cov="model"), 1e-2
    mode = fit.coef["x"]
    below, here, above = (fit_of(family, fixed={"x": mode + h}).loglik for h in (-step, 0, step))
    assert fit.loglik == approx(here)
    assert (above - below) / (2 * step) == approx(mode / 0.1**2, rel=1e-3)
    assert fit.se["x"] ** -2 == approx((2 * here - above - below) / step**2 + 100, rel=1e-3)


def log_density(family):
    fit = usual(family)
    held = fit_of(family, fixed={"x": fit.coef["x"] + 0.2})
    assert float(fit.log_density(fit.coef)) == approx(fit.loglik)
    value, slopes = jax.jit(jax.value_and_grad(fit.log_density))(held.coef.to_numpy())
    assert float(value) == approx(held.loglik)
    assert (slopes * fit.se.to_numpy())[fit.coef.index != "x"].tolist() == approx(
        [0] * (len(slopes) - 1), abs=2e-3
    )


def smooths(family):
    """A curve makes up for most of the harm of a wavy offset, whatever the units of x."""
    wave, terms = 2 * np.sin(1.5 * DATA.x), "s(x) + w + arm"
    line, fit = fit_of(family, offset=wave), fit_of(family, terms=terms, offset=wave)
    assert usual(family).loglik - fit.loglik < (usual(family).loglik - line.loglik) / 4
    assert fit.compare(line)["df"] == 1
    moved = fit_of(family, DATA.assign(x=1e3 * DATA.x + 1e7), terms, offset=wave)
    assert moved.edf["s(x)"] == approx(fit.edf["s(x)"], abs=0.01)


def redundant_columns(family):
    with pytest.warns(jl.DataWarning, match="Redundant"):
        wider = fit_of(family, terms="x + w + arm + I(x + w)")
    assert agree(wider.se.drop("I(x + w)"), usual(family).se, wider)


def separation(family):
    outcome = FAMILIES[family][0].split()[0]
    rare = (DATA[outcome] == 0) & (DATA.index % 7 == 0)
    with pytest.raises(jl.SeparationError) as caught:
        fit_of(family, DATA.assign(rare=rare * 1), "x + w + arm + rare")
    assert list(caught.value.terms) == ["rare"]


def predictions(family):
    fit, new = (
        usual(family),
        DATA.head(5).drop(columns=["group", "half"] if family in MIXED else []),
    )
    p, table = np.ravel(fit.predict_proba(new)), fit.predict_interval(new)
    assert agree(table.iloc[:, 0], p)
    assert np.all((table["lower"] < p) & (p < table["upper"]))


def risks(family):
    fit, rows = usual(family), DATA.drop(columns=["group", "half"])
    means = [np.mean(np.asarray(fit.predict_proba(rows.assign(arm=arm))), axis=0) for arm in "ab"]
    assert agree(fit.risks("arm").risks.iloc[:, 0], np.transpose(means).ravel())
    up, down = (np.asarray(fit.predict_proba(rows.assign(x=rows.x + h))) for h in (1e-5, -1e-5))
    assert agree(fit.marginal_effects("x")["effect"], np.ravel((up - down).mean(axis=0) / 2e-5))


def bootstrap(family):
    fit = usual(family)
    drawn = fit.bootstrap(60, cluster="group", seed=1)
    assert drawn.counts["failed"] == 0
    assert 0.6 < drawn.coef["w"].std() / fit.se["w"] < 1.6
    assert (
        drawn.conf_int(terms="w").loc["w", "lower"]
        < fit.coef["w"]
        < drawn.conf_int().loc["w", "upper"]
    )
    assert "Bootstrap" in str(drawn)


def simulation(family):
    fit = usual(family)
    drawn = fit.bootstrap(60, kind="parametric")
    assert 0.6 < drawn.coef["w"].std() / fit.se["w"] < 1.6
    assert abs(drawn.coef.median() - fit.coef).div(fit.se).max() < 0.8
    assert np.isfinite(drawn.conf_int().loc["w"]).all()


def saving(family, tmp_path):
    fit, loss = usual(family), FAMILIES[family][1].get("loss")
    fit.save(tmp_path / "model.json", groups=family in MIXED)
    loaded = jl.load(tmp_path / "model.json", loss=loss)
    thawed = pickle.loads(pickle.dumps(fit))
    assert str(loaded) == str(thawed) == str(fit)
    if family == "nested":  # each search for its modes starts where the last one ended
        assert agree(thawed.lr_tests(), fit.lr_tests())
    else:
        assert thawed.lr_tests().equals(fit.lr_tests())
    assert agree(loaded.predict_proba(DATA), fit.predict_proba())


def plots(family):
    fit, (left, right) = usual(family), Figure().subplots(1, 2)
    if family not in NO_ODDS:
        jl.plots.forest(fit, ax=left)
        assert len(left.get_yticklabels()) >= 3
    if family != "conditional":
        jl.plots.probability_curve(fit, "x", ax=right)
        assert right.lines
        outcome = 1 if FAMILIES[family][0].startswith("grade") else None
        assert jl.plots.residuals(fit, "w", outcome=outcome, ax=Figure().subplots()).lines


def table_of_models(family):
    """A subgroup's line adds its product term to the main effect."""
    crossed = fit_of(family, terms="x + w * arm")
    table = jl.model_table({"plain": usual(family), "crossed": crossed}, method="wald").table
    scale = np.array if family in NO_ODDS - {"counts"} else np.exp
    assert agree(table.loc[("x", "estimate")], scale([usual(family).coef["x"], crossed.coef["x"]]))
    slope = crossed.coef["w"] + crossed.coef["w:arm[T.b]"]
    assert agree(table.loc[("w at arm = b", "estimate"), "crossed"], scale(slope))
    assert agree(table.loc[("AIC", "")], [usual(family).aic, crossed.aic])


def checks(family):
    """The test of linearity is the one that a user would make by hand."""
    fit, curved = usual(family), fit_of(family, terms="x + ns(w, 3) + arm")
    found = fit.checks()
    if "lr_chi2" in found.left_out:
        expected = curved.summary().joint_tests.loc["ns(w, 3)", "nonlinear_p"]
    else:
        expected = curved.compare(fit)["p"]
    assert agree(found.terms.loc["w", "linearity_p"], expected, fit)
    assert {*found.overall.index[found.overall["value"].isna()]} <= {*found.left_out}


def lasso(family):
    """Where it is not zero, the slope of the mean log-likelihood balances the penalty."""
    fit, step = fit_of(family, penalty=jl.L1({"x": 0.01, "w": 5}), cov=None), 1e-3
    assert fit.coef["w"] == 0 and fit.coef["x"] > 0
    below, above = (fit_of(family, fixed={"x": fit.coef["x"] + h, "w": 0}) for h in (-step, step))
    n_trials = DATA["n"].sum() if family == "beta" else len(DATA)
    assert (above.loglik - below.loglik) / (2 * step * n_trials) == approx(0.01, rel=1e-2)
    drawn = fit.bootstrap(8, cluster=None if family == "nested" else "group")
    assert drawn.selection_frequency[["x", "w"]].tolist() == [1, 0]


def debiased_ridge(family):
    """Its intervals are those of the same model with no penalty."""
    options = {"fixed": {"w": 0.5}, "cluster": "group", "cov": None}
    found = fit_of(family, penalty=jl.L2(0.01), **options).bootstrap(4).conf_int()
    assert agree(found, fit_of(family, **options).conf_int("wald"), usual(family))


def firth(family):
    fit = fit_of(family, penalty=jl.Firth())
    assert 0 < abs((fit.coef - usual(family).coef) / fit.se).max() < 0.1


def first_order_solver(family):
    assert agree(fit_of(family, solver=optax.lbfgs()).coef, usual(family).coef)


EVERY = set(FAMILIES)
REFUSED = {
    summary: set(),
    units_and_origin: set(),
    row_order: set(),
    odds_ratios: NO_ODDS,
    profile_and_fixed: set(),
    likelihood_ratio: set(),
    robust_errors: {"nested"},
    frequency_weights: set(),
    sampling_weights: GROUPED,
    offsets: set(),
    smooth_penalties: set(),
    prior: set(),
    log_density: {"nested"},
    smooths: set(),
    redundant_columns: set(),
    separation: set(),
    predictions: set(),
    risks: {"conditional"},
    bootstrap: {"nested"},
    simulation: {"conditional", "beta", "counts"},
    saving: set(),
    plots: set(),
    table_of_models: set(),
    checks: set(),
    lasso: set(),
    debiased_ridge: {"levels", "nested"},
    firth: EVERY - {"counts"},
    first_order_solver: EVERY - {"counts"},
}


@pytest.mark.parametrize("feature", REFUSED)
@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=pytest.mark.slow if name in SLOW else ()) for name in FAMILIES],
)
def test_cell(family, feature, tmp_path):
    arguments = (family, tmp_path) if feature is saving else (family,)
    if family in REFUSED[feature]:
        with pytest.raises(jl.DataError, match=r"[Uu]se|Leave out"):
            feature(*arguments)
    else:
        feature(*arguments)
