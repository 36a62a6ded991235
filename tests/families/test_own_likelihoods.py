import pickle

import jax
import jax.numpy as jnp
import likelihoods
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from likelihoods import cross_entropy
from pytest import approx
from scipy.special import expit
from scipy.stats import norm
from statsmodels.genmod import families
from support import FAMILIES, assert_matches

import jaxlogit as jl

BIRTHS, LITTERS = jl.datasets.birthwt(), jl.datasets.litters()
LAPSE = {"lapse": jl.Parameter(0.05, (0, 0.5))}


def two_choices(ceiling, guard=0):
    return lambda z, y: cross_entropy(0.5 + ceiling * jax.nn.sigmoid(z) + guard * (2 * y - 1), y)


def test_beta_binomial_matches_r():
    r = FAMILIES["custom"]["beta_binomial"]
    options = {"loss": likelihoods.beta_binomial, "parameters": {"log_precision": "1"}}
    fit = jl.fit("dead ~ hb", LITTERS, trials="size", **options)
    assert_matches(fit.coef, r["coef"])
    assert_matches(fit.se, r["se"])
    assert fit.loglik == approx(r["loglik"], rel=1e-9)
    assert fit.predict_proba() == approx(expit(fit.coef.iloc[0] + fit.coef["hb"] * LITTERS.hb))


@pytest.mark.slow
def test_heteroskedastic_probit_matches_r():
    r = FAMILIES["custom"]["heteroskedastic_probit"]
    options = {"loss": likelihoods.heteroskedastic, "parameters": {"log_scale": "0 + ped"}}
    fit = jl.fit("type ~ ped + npreg", jl.datasets.pima_train(), **options)
    assert_matches(fit.coef, r["coef"])
    assert_matches(fit.se, r["se"])
    assert fit.loglik == approx(r["loglik"], rel=1e-9)


def test_a_parameter_on_its_bound():
    doses = pd.DataFrame({"x": np.linspace(-3, 3, 7), "k": [0, 1, 5, 10, 16, 19, 20], "n": 20})
    options = {"trials": "n", "loss": likelihoods.lapsing, "parameters": LAPSE}
    fit, plain = jl.fit("k ~ x", doses, **options), jl.fit("k ~ x", doses, trials="n")
    assert fit.coef["lapse"] == 0 and np.isnan(fit.se["lapse"])
    assert fit.se[:2].tolist() == approx(plain.se.tolist())
    assert "On a bound, and so with no error: lapse" in str(fit)
    lower, upper = fit.conf_int().loc["lapse"]
    held = jl.fit("k ~ x", doses, fixed={"lapse": upper}, **options)
    assert [lower, fit.compare(held)["chi2"]] == approx([0, 3.841459], abs=1e-4)
    assert fit.contrast({"lapse": 1})["upper"].item() == approx(upper)
    drawn = fit.bootstrap(100, kind="parametric")
    assert drawn.counts["failed"] == 0 and (drawn.coef["lapse"] > 0).any()


def test_parameters_that_the_data_cannot_tell_apart():
    options = {"loss": lambda z, y, shift: jl.losses.logistic(z + shift, y)}
    with pytest.raises(jl.DataError, match=r"'Intercept', 'shift'|'Intercept' and 'shift'"):
        jl.fit("low ~ lwt", BIRTHS, parameters={"shift": jl.Parameter()}, **options)


def test_poisson_gives_risk_ratios_with_robust_errors():
    fit = jl.fit("low ~ smoke", BIRTHS, loss="poisson")
    assert fit.risk_ratios().loc["smoke", "risk_ratio"] == approx((30 / 74) / (29 / 115))
    assert fit.risks("smoke").risks["risk"].tolist() == approx([29 / 115, 30 / 74])
    peer = smf.glm("low ~ smoke", BIRTHS, family=families.Poisson()).fit(cov_type="HC0", tol=1e-12)
    robust = jl.fit("low ~ smoke", BIRTHS, loss="poisson", cov="HC0")
    assert robust.se.tolist() == approx(peer.bse.tolist())
    assert "risk ratio" in str(fit) and "robust" in str(fit)
    with pytest.raises(jl.SeparationError, match="never"):
        jl.fit(
            "low ~ never",
            BIRTHS.assign(never=(BIRTHS.low == 0) & (BIRTHS.age > 30)),
            loss="poisson",
        )


@pytest.mark.parametrize(
    ("formula", "loss", "family"),
    [
        ("dead ~ hb", "poisson", families.Poisson()),
        ("I(dead / size) ~ hb", lambda z, y: jl.losses.logistic(z, y), families.Binomial()),
        ("I(hb - 7) ~ size", lambda z, y: (y - z) ** 2 / 2, families.Gaussian()),
    ],
)
@pytest.mark.slow
def test_counts_fractions_and_measurements(formula, loss, family):
    model = smf.glm(formula, LITTERS, family=family).fit(tol=1e-13, scale=1.0)
    robust = smf.glm(formula, LITTERS, family=family).fit(tol=1e-13, cov_type="HC0")
    for cov, peer in (("HC0", robust), ("model", model)):
        fit = jl.fit(formula, LITTERS, loss=loss, cov=cov)
        assert [*fit.coef, *fit.se] == approx([*peer.params, *peer.bse])
    assert fit.predict_proba() == approx(model.fittedvalues.to_numpy())
    X, cov = model.model.exog, model.cov_params().to_numpy()
    margins = np.outer(np.sqrt(np.vecdot(X @ cov, X)), norm.ppf([0.025, 0.975]))
    limits = family.link.inverse((X @ model.params.to_numpy())[:, None] + margins)
    assert fit.predict_interval()[["lower", "upper"]].to_numpy() == approx(limits)


def test_a_loss_that_implies_no_mean_needs_one(tmp_path):
    def robust(z, y):
        return jnp.sqrt(1 + (y - z) ** 2)

    def centre(z):
        return z

    with pytest.raises(jl.DataError, match="mean="):
        jl.fit("hb ~ size", LITTERS, loss=robust).predict_proba()
    fit = jl.fit("hb ~ size", LITTERS, loss=robust, mean=centre)
    expected = fit.coef["Intercept"] + fit.coef["size"] * LITTERS["size"]
    fit.save(tmp_path / "model.json")
    loaded = jl.load(tmp_path / "model.json", loss=robust, mean=centre)
    assert loaded.predict_proba(LITTERS) == approx(expected.to_numpy())
    with pytest.raises(jl.DataError, match="other values"):
        jl.load(tmp_path / "model.json", loss=robust, mean=jnp.exp)


@pytest.mark.slow
def test_a_loss_over_groups_is_a_random_intercept():
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)

    def integrated(z, y, sd):
        given = jax.vmap(lambda u: jnp.sum(jax.vmap(jl.losses.logistic)(z + sd * u, y)))(nodes)
        return -jax.nn.logsumexp(-given, b=weights / weights.sum())

    visits = jl.datasets.bacteria().groupby("ID").filter(lambda rows: len(rows) >= 4)
    parameters = {"sd": jl.Parameter(1, (0, None))}
    own = jl.fit("y ~ week", visits, event="y", loss=integrated, within="ID", parameters=parameters)
    built_in = jl.fit("y ~ week + (1 | ID)", visits, event="y", cov="model")
    assert [*own.coef, *own.se] == approx([*built_in.coef, *built_in.se], rel=1e-3)
    assert own.loglik == approx(built_in.loglik, abs=1e-4)


@pytest.mark.parametrize(
    "loss",
    [
        jl.losses.focal(2),
        jl.losses.squared_error,
        jl.losses.label_smoothing(0.1),
        lambda z, y: jnp.exp((1 - 2 * y) * z),
        lambda z, y: (1 + 4 * y) * jl.losses.logistic(z, y),
        lambda z, y: (z - y) ** 2,
    ],
)
@pytest.mark.slow
def test_any_loss_predicts_the_observed_risks(loss):
    fit = jl.fit("low ~ smoke", BIRTHS, loss=loss)
    table = fit.predict_interval({"smoke": [0, 1]})
    assert table["probability"].tolist() == approx([29 / 115, 30 / 74])
    assert table["upper"].tolist() == approx([0.335, 0.52], abs=0.012)
    assert "The loss is not a likelihood" in str(fit)


@pytest.mark.slow
def test_a_guarded_logarithm_changes_nothing():
    doses = pd.DataFrame(
        {"x": np.linspace(-3, 3, 9), "k": [29, 33, 38, 44, 43, 51, 57, 57, 58], "n": 60}
    )
    plain, guarded = (
        jl.fit("k ~ x", doses, trials="n", loss=two_choices(0.47, g)) for g in (0, 1e-8)
    )
    assert guarded.predict_proba() == approx(plain.predict_proba(), rel=1e-5)
    assert guarded.se["x"] == approx(plain.se["x"], rel=1e-5)
    limits = guarded.predict_interval({"x": [-9, 9]})[["lower", "upper"]].to_numpy()
    assert limits.min() > 0.5 and limits.max() < 0.97


@pytest.mark.slow
def test_what_runs_off_to_infinity_is_infinite():
    doses = pd.DataFrame({"x": np.linspace(-3, 3, 7), "k": [9, 13, 9, 15, 19, 19, 20], "n": 20})
    fit = jl.fit("k ~ x", doses, trials="n", loss=two_choices(0.48))
    assert fit.conf_int("profile").loc["x"].tolist() == approx([0.98, np.inf], abs=0.01)
    drawn = fit.bootstrap(100)
    assert drawn.counts["failed"] == 0
    assert drawn.conf_int("percentile").loc["x", "upper"] == np.inf
    with pytest.raises(jl.SeparationError, match="'x'"):
        jl.fit(
            "k ~ x", doses.assign(k=[10, 9, 10, 10, 20, 20, 20]), trials="n", loss=two_choices(0.48)
        )


def test_a_binary_loss_is_never_given_other_outcomes():
    def either(z, y):
        return jnp.where(y == 1, jax.nn.softplus(-z), jax.nn.softplus(z)) ** 2

    with pytest.raises(jl.DataError, match="trials="):
        jl.fit("I(dead / size) ~ hb", LITTERS, loss=either)
    with pytest.raises(jl.DataError, match="trials="):
        jl.fit("dead ~ hb", LITTERS, loss=lambda z, y: jl.losses.logistic(z, y))
    X = np.ones((3, 1))
    with pytest.raises(ValueError, match="proportions"):
        jl.core.solve(X, np.array([0.2, 0.5, 1]), loss=either)
    with pytest.raises(ValueError, match="one-hot"):
        jl.core.solve(
            X, np.array([0, 1, 1]), loss=lambda z, y: jnp.sum(either(z, y)), init=np.zeros((1, 2))
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": likelihoods.lapsing}, "'lapse'"),
        ({"parameters": LAPSE}, "a loss of your own"),
        ({"loss": likelihoods.lapsing, "parameters": {"lapse": 0.1}}, "jl.Parameter"),
        ({"loss": likelihoods.lapsing, "parameters": LAPSE, "fixed": {"lapse": 2}}, "bounds"),
        ({"fixed": {"lwd": 0}}, "'lwt'"),
        ({"levels": [0, 1]}, "ordinal"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(jl.DataError, match=message):
        jl.fit("low ~ lwt", BIRTHS, **options)


@pytest.mark.slow
def test_the_core_takes_the_same_models(float64):
    wine, sets = jl.datasets.wine(), jl.datasets.infert()
    X = np.column_stack([wine.temp == "warm", wine.contact == "yes"]) * 1.0
    expected = list(FAMILIES["ordinal"]["wine"]["coef"].values())
    assert jl.core.solve(X, wine.rating.to_numpy() - 1, loss="ordinal").coef == approx(expected)

    X, y = sets[["spontaneous", "induced"]].to_numpy(float), sets.case.to_numpy()
    found = jl.core.solve(X, y, loss="conditional", within=sets.stratum.to_numpy())
    assert found.coef == approx(list(FAMILIES["conditional"]["infert"]["coef"].values()))

    X = np.column_stack([np.ones(7), np.linspace(-3, 3, 7)]).repeat(2, axis=0)
    counts = np.array([[20 - k, k] for k in (2, 2, 4, 10, 17, 18, 18)]).ravel()
    model = {"loss": likelihoods.lapsing, "parameters": LAPSE, "weights": counts}
    y = np.tile([0, 1], 7)
    fit = jl.fit(X[:, 1:], y, freq_weights=counts, loss=likelihoods.lapsing, parameters=LAPSE)
    assert jl.core.solve(X, y, **model).coef == approx(fit.coef.to_numpy())
    hessian = jl.core.hessian(fit.coef.to_numpy(), X, y, **model) * counts.sum()
    assert np.linalg.inv(hessian) == approx(fit.cov.to_numpy())

    def objective(free):
        return jl.core.objective(free.at[2].set(jax.nn.sigmoid(free[2]) / 2), X, y, **model)

    assert jl.check_derivatives(objective, [0.1, 1, -2]).ok


@pytest.mark.slow
def test_a_precision_that_runs_off_is_named_before_rounding_takes_over():
    options = {"loss": likelihoods.beta_binomial, "parameters": {"log_precision": "1"}}
    outcomes = set()
    for seed in range(5):
        rng = np.random.default_rng(seed)
        data = pd.DataFrame({"x": rng.normal(size=100), "n": rng.integers(1, 9, 100)})
        data["k"] = rng.binomial(data.n, expit(data.x))
        try:
            fit = jl.fit("k ~ x", data, trials="n", **options)
        except jl.SeparationError as error:
            outcomes.add(str(error).split("'")[1])
            continue
        if "finite" not in outcomes:
            outcomes.add("finite")
            limits = fit.conf_int("profile").to_numpy()
            assert limits[:2] == approx(fit.conf_int().to_numpy()[:2], abs=0.05)
            assert limits[2, 1] == np.inf
    assert outcomes == {"finite", "log_precision:Intercept"}


def test_parameters_along_a_curved_valley_are_named():
    with pytest.raises(jl.DataError, match=r"cannot tell apart.*'lapse'"):
        jl.fit("low ~ smoke", BIRTHS, loss=likelihoods.lapsing, parameters=LAPSE)


def test_an_estimate_on_its_bound_has_no_interval_of_zero_width():
    x = np.linspace(-3, 3, 60)
    data = pd.DataFrame({"x": x, "y": x + np.cos(np.arange(60) * 2) > 0})
    fit = jl.fit("y ~ x", data, loss=likelihoods.lapsing, parameters=LAPSE)
    own = fit.conf_int(terms="lapse")
    assert fit.coef["lapse"] == 0 < own["upper"].item()
    assert fit.bootstrap(20).conf_int(terms="lapse").equals(own)
    assert fit.contrast(lambda coef: 2 * coef["lapse"])["upper"].isna().all()


@pytest.mark.parametrize("outcome", ["ftv", "low"])
def test_poisson_likelihood_figures(outcome):
    fit = jl.fit(f"{outcome} ~ age", BIRTHS, loss="poisson", cov="model")
    peer = smf.glm(f"{outcome} ~ age", BIRTHS, family=families.Poisson()).fit()
    assert [fit.loglik, fit.deviance, fit.aic] == approx([peer.llf, peer.deviance, peer.aic])
    if outcome == "low":
        assert fit.null_deviance == approx(peer.null_deviance)


def test_negative_counts_are_refused():
    with pytest.raises(jl.DataError, match="goes down to -1"):
        jl.fit("I(ftv - 1) ~ age", BIRTHS, loss="poisson")


def test_a_compiled_mean_can_be_pickled():
    fit = jl.fit("low ~ age", BIRTHS, loss=jl.losses.squared_error, mean=jax.nn.sigmoid)
    assert str(pickle.loads(pickle.dumps(fit))) == str(fit)


def test_fits_with_other_fixed_values_are_not_pooled():
    with pytest.raises(jl.DataError, match="fixed values"):
        jl.pool([jl.fit("low ~ age + smoke", BIRTHS, fixed={"smoke": value}) for value in (0, 1)])


def binomial(z, y, trials):
    return trials * jax.nn.softplus(z) - y * z


def test_risks_count_the_trials_that_a_loss_takes():
    table = pd.DataFrame(
        {"x": [0, 0, 1, 1] * 3, "t": [0, 1] * 6, "n": [200, 200, 5, 5] * 3, "k": [20, 40, 3, 4] * 3}
    )
    plain, own = (jl.fit("k ~ x + t", table, trials="n", loss=f) for f in ("logistic", binomial))
    assert own.risks("t").risks["risk"].tolist() == approx(plain.risks("t").risks["risk"].tolist())
    rows = np.tile([0, 0, 1, 2, 3, 4, 5, 6, 7, 9, 10, 11], (2, 1))
    drawn = own.bootstrap(indices=rows).risks("t", method="percentile").risks["lower"]
    alone = jl.fit("k ~ x + t", table.iloc[rows[0]], trials="n").risks("t").risks["risk"]
    assert drawn.tolist() == approx(alone.tolist(), rel=1e-4)


def with_guessing(z, y, guess, lapse):
    p = guess + (1 - guess - lapse) * jax.nn.sigmoid(z)
    return -y * jnp.log(p) - (1 - y) * jnp.log1p(-p)


@pytest.mark.slow
def test_resamples_of_a_curve_with_a_rate_on_its_bound():
    x, counts = np.repeat(np.arange(-3.0, 4), 20), np.repeat([5, 4, 8, 12, 17, 20, 20], 20)
    rates = {"guess": jl.Parameter(0.2, (0, 0.6)), "lapse": jl.Parameter(0.02, (0, 0.3))}
    fit = jl.fit(x[:, None], np.arange(140) % 20 < counts, loss=with_guessing, parameters=rates)
    assert fit.bootstrap(50, kind="parametric").conf_int().notna().all(axis=None)
    # The curve becomes a step at x = 1, where it keeps the 17 of 20 that were seen.
    step = [[20 * i] * k + [20 * i + 19] * (20 - k) for i, k in enumerate([7, 7, 7, 6, 17, 20, 20])]
    limits = fit.bootstrap(indices=[np.ravel(step)] * 2).predict_interval(
        [[1]], method="percentile"
    )
    assert limits["lower"].item() == approx(17 / 20, abs=1e-3)


def test_a_saturated_poisson_fit_answers_as_the_logistic_one():
    births = jl.datasets.birthwt()
    poisson, logistic = (jl.fit("low ~ smoke", births, loss=f) for f in ("poisson", "logistic"))
    scores = [fit.validate(5)["apparent"].tolist() for fit in (poisson, logistic)]
    assert scores[0] == approx(scores[1], abs=1e-6)
    assert poisson.risk_ratios(of="smoke")["risk_ratio"].item() == approx(30 / 74 / (29 / 115))
