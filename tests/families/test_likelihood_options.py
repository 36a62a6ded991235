"""columns, levels, arrays of parameters, bounds, shares, likelihood and information."""

import pickle

import jax
import jax.numpy as jnp
import likelihoods
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from pytest import approx
from scipy.optimize import minimize
from scipy.special import expit, logsumexp, softmax
from scipy.stats import chi2, f, gumbel_l, norm
from statsmodels.genmod import families

import jaxlogit as jl

BIRTHS = jl.datasets.birthwt()
RACES = sorted(BIRTHS.race.unique())


def by_class(z, y, smoke, coef):
    return -jax.nn.log_softmax(jnp.append(0, coef[:, 0] + coef[:, 1] * smoke))[y]


def multinomial(data=BIRTHS, **options):
    own = {"levels": RACES, "columns": "smoke", "parameters": {"coef": jl.Parameter(np.eye(2))}}
    return jl.fit("race ~ 0", data, loss=by_class, **own | options)


def test_a_matrix_of_parameters_over_levels_is_the_multinomial_model(tmp_path):
    fit, counts = multinomial(), pd.crosstab(BIRTHS.smoke, BIRTHS.race)[RACES].to_numpy()
    odds, variances = np.log(counts[:, 1:] / counts[:, :1]), 1 / counts[:, 1:] + 1 / counts[:, :1]
    assert list(fit.coef.index) == ["coef[0,0]", "coef[0,1]", "coef[1,0]", "coef[1,1]"]
    assert fit.coef.tolist() == approx(np.ravel([odds[0], odds[1] - odds[0]], "F"))
    assert (fit.se**2).tolist() == approx(np.ravel([variances[0], variances.sum(axis=0)], "F"))
    assert "is a likelihood" in str(fit) and len(fit.conf_int(terms="coef")) == 4
    fit.save(tmp_path / "model.json")
    for kept in (jl.load(tmp_path / "model.json", loss=by_class), pickle.loads(pickle.dumps(fit))):
        table = kept.predict_proba({"smoke": [0, 1, None]})
        assert table[RACES].to_numpy()[:2] == approx(counts / counts.sum(axis=1, keepdims=True))
        assert table.iloc[2].isna().all()


def test_a_saved_model_notices_a_loss_that_reads_its_column_otherwise(tmp_path):
    def ignoring(z, y, smoke, coef):
        return by_class(z, y, 1, coef)

    multinomial().save(tmp_path / "model.json")
    with pytest.raises(jl.DataError, match="loss"):
        jl.load(tmp_path / "model.json", loss=ignoring)


def test_an_array_is_fixed_whole_by_its_name():
    values = [[1, 2], [3, 4]]
    assert multinomial(fixed={"coef": values}).coef.tolist() == [1, 2, 3, 4]
    with pytest.raises(jl.DataError, match=r"shape \(2, 2\)"):
        multinomial(fixed={"coef": [1, 2]})


def test_a_loss_with_too_few_entries_for_its_levels():
    with pytest.raises(jl.DataError, match="each of the 3 levels"):
        jl.fit("race ~ 1", BIRTHS, loss=lambda z, y: jnp.array([z**2, z])[y], levels=RACES)


def test_an_array_is_penalised_only_by_name():
    assert multinomial(penalty=jl.L2(1.0)).coef.tolist() == approx(multinomial().coef.tolist())
    assert multinomial(penalty=jl.L1({"coef": 1.0})).coef.tolist() == [0] * 4


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compiles")
def test_a_level_that_no_row_has_keeps_its_place():
    def binomial(z, y):
        return 2 * jax.nn.softplus(z) - y * z - jnp.log(jnp.array([1, 2, 1]))[y]

    data = {"allele": ["aa"] * 3 + ["AB"] * 7}
    fit = jl.fit("allele ~ 1", data, loss=binomial, levels=["aa", "mixed", "AB"])
    assert fit.predict_proba().iloc[0].tolist() == approx([0.09, 0.42, 0.49])
    drawn = fit.bootstrap(300, kind="parametric").coef["Intercept"]
    assert expit(drawn).std() == approx(np.sqrt(0.21 / 20), rel=0.15)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compiles")
def test_a_loss_that_is_a_likelihood_only_in_most_rows_is_not_one():
    def weighted(z, y, w):
        return w * jl.losses.logistic(z, y)

    data = BIRTHS.assign(w=np.where(BIRTHS.index == 100, 0.5, 1))
    fit = jl.fit("low ~ smoke", data, loss=weighted, columns=["w"])
    peer = smf.glm("low ~ smoke", data, family=families.Binomial(), var_weights=data.w).fit()
    assert "not a likelihood" in str(fit)
    assert fit.predict_proba() == approx(peer.fittedvalues.to_numpy())


@pytest.mark.slow
def test_a_dose_of_zero_is_exact_and_has_no_slope():
    def root(z, y, dose, effect):
        return jl.losses.logistic(z + effect * jnp.sqrt(dose) + 9 * (dose > 0) * (dose < 1e-9), y)

    options = {"loss": root, "columns": ["dose"], "parameters": {"effect": jl.Parameter()}}
    data = BIRTHS.assign(dose=BIRTHS.ptl)
    fit = jl.fit(data[["age", "dose"]], data.low, **options)
    peer = smf.logit("low ~ age + np.sqrt(dose)", data).fit(disp=0)
    assert [*fit.coef, *fit.se] == approx([*peer.params, *peer.bse])
    limits = fit.predict_interval(data.head(30))[["lower", "upper"]].to_numpy()
    plain = jl.fit("low ~ age + np.sqrt(dose)", data).predict_interval(data.head(30), method="wald")
    assert limits == approx(plain[["lower", "upper"]].to_numpy())
    with pytest.raises(jl.DataError, match=r"Use risks\(\)"):
        fit.marginal_effects("dose")


def by_label(z, y, race, shift):
    return jl.losses.logistic(z + shift[race], y)


def of_two(z, y, a, b):
    return jl.losses.logistic(z + a - b, y)


SHIFTS = {"loss": by_label, "parameters": {"shift": jl.Parameter([0, 0])}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["age"]}, "a loss of your own"),
        ({"loss": of_two, "columns": [BIRTHS.age]}, "must list names"),
        ({"loss": of_two, "columns": ["a"]}, "'b'"),
        ({"loss": of_two, "columns": ["a", "a"]}, "two keywords"),
        ({"loss": of_two, "columns": ["a", "b"]}, "different codes"),
        (SHIFTS | {"columns": ["race"]}, "past the end.*index 2"),
        (SHIFTS | {"loss": lambda z, y, shift: by_label(z, y, 2, shift)}, "past the end.*index 2"),
        ({"loss": likelihoods.cauchit, "levels": [0, 2]}, "leaves out 1"),
        ({"loss": likelihoods.cauchit, "levels": [0, 1], "event": 1}, "levels has no event"),
        ({"bounds": {"lwd": (0, 1)}}, "'lwt'"),
        ({"bounds": {"year": (0, None)}}, "Subtract a number"),
        ({"bounds": {"lwt": (1, 0)}}, r"\(lower, upper\)"),
        ({"bounds": {"lwt": (0, 1)}, "penalty": jl.L2(1)}, "cannot penalise"),
        ({"bounds": {"lwt": (0, 1)}, "fixed": {"lwt": 2}}, "outside its bounds"),
        ({"information": "fisher"}, "'expected'"),
        ({"information": "observed", "loss": "probit", "penalty": "firth"}, "Leave out"),
        ({"information": "observed", "penalty": jl.L2(1)}, "Leave out"),
        ({"information": "expected", "loss": "ordinal"}, "information='observed'"),
        ({"likelihood": "yes"}, "True or False"),
    ],
)
def test_refusals(options, message):
    data = BIRTHS.assign(a=BIRTHS.race, b=BIRTHS.race.replace(RACES[0], RACES[1]))
    with pytest.raises(jl.DataError, match=message):
        jl.fit("low ~ lwt + year", data.assign(year=2000 + BIRTHS.age), **options)


@pytest.mark.parametrize("init", [[], [0, 2], [[0, np.nan]], "a"])
def test_every_entry_of_a_parameter_starts_within_its_bounds(init):
    with pytest.raises(jl.DataError, match="within its bounds"):
        jl.Parameter(init, (0, 1))


def test_bounded_terms():
    free, without = jl.fit("low ~ lwt + smoke", BIRTHS), jl.fit("low ~ smoke", BIRTHS)
    inside = jl.fit("low ~ lwt + smoke", BIRTHS, bounds={"lwt": (-1e6, 0)})
    assert [*inside.coef, *inside.se] == approx([*free.coef, *free.se])
    assert inside.conf_int().loc["lwt"].tolist() == approx(
        free.conf_int("profile").loc["lwt"].tolist(), rel=1e-3
    )
    assert inside.compare(without)["p"] == approx(free.compare(without)["p"] / 2)
    expected = free.lr_tests().to_numpy() * [[1, 1, 0.5], [1, 1, 1]]
    assert inside.lr_tests().to_numpy() == approx(expected)
    assert inside.wald_tests().to_numpy() == approx(free.wald_tests().to_numpy())
    never_zero = jl.fit("low ~ lwt + smoke", BIRTHS, bounds={"lwt": (-1, -1e-3)})
    for table in (never_zero.lr_tests(), never_zero.wald_tests()):
        assert table["p"].isna().tolist() == [True, False]


def test_a_term_on_its_bound():
    without = jl.fit("low ~ smoke", BIRTHS)
    held = jl.fit("low ~ smoke + lwt", BIRTHS, bounds={"lwt": (0, None)})
    assert held.coef.tolist() == approx([*without.coef, 0])
    assert held.se.tolist() == approx([*without.se, np.nan], nan_ok=True)
    assert held.lr_tests().loc["lwt", "p"] == 1 and np.isnan(held.wald_tests().loc["lwt", "p"])
    upper = held.conf_int().loc["lwt", "upper"]
    there = smf.logit("low ~ smoke", BIRTHS, offset=upper * BIRTHS.lwt).fit(disp=0)
    assert 2 * (held.loglik - there.llf) == approx(chi2.ppf(0.95, 1), abs=1e-3)
    with pytest.raises(jl.DataError, match="not nested"):
        held.compare(jl.fit("low ~ lwt", BIRTHS))


def litters():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=40), "n": 30})
    return data.assign(k=rng.binomial(30, expit(0.4 * data.x + rng.normal(size=40))))


def with_a_slope(z, y, x, slope):
    return jl.losses.logistic(z + slope * x, y)


SLOPE = {"loss": with_a_slope, "columns": ["x"], "parameters": {"slope": jl.Parameter(1, (0, 9))}}


@pytest.mark.parametrize(
    ("formula", "options", "smaller"),
    [
        ("k ~ x", {"bounds": {"x": (0, None)}}, {"x": 0}),
        pytest.param("k ~ 1", SLOPE, {"slope": 0}, marks=pytest.mark.slow),
    ],
)
def test_counts_are_tested_for_overdispersion_beside_bounds(formula, options, smaller):
    data = litters()
    peer = smf.glm("k + I(n - k) ~ x", data, family=families.Binomial()).fit()
    factor = peer.pearson_chi2 / 38
    fit = jl.fit(formula, data, trials="n", **options)
    assert "overdispersed" in str(fit) and np.all(fit.se.values >= 0.999 * factor**0.5 * peer.bse)

    quasi = jl.fit(formula, data, trials="n", cov="quasi", **options)
    assert quasi.se.tolist() == approx(factor**0.5 * peer.bse.to_numpy())
    test = quasi.compare(jl.fit(formula, data, trials="n", fixed=smaller, **options))
    assert test["p"] == approx(f.sf((peer.null_deviance - peer.deviance) / factor, 1, 38) / 2)


def test_an_overdispersed_profile_from_a_bound():
    data = litters()
    held = jl.fit("k ~ x", data, trials="n", bounds={"x": (None, 0)})
    null, there = (
        smf.glm("k + I(n - k) ~ 1", data, family=families.Binomial(), offset=b * data.x).fit()
        for b in (0, held.conf_int().loc["x", "lower"])
    )
    rise = (there.deviance - null.deviance) / (null.pearson_chi2 / 38)
    assert rise == approx(f.ppf(0.95, 1, 38), rel=1e-3)


@pytest.mark.slow
def test_a_lasso_of_positive_slopes_is_a_smooth_penalty():
    bounds, formula = dict.fromkeys(["smoke", "ftv"], (0, None)), "low ~ smoke + ftv"
    own = jl.fit(formula, BIRTHS, bounds=bounds, penalty=lambda coef: 0.02 * jnp.sum(coef[1:]))
    held = jl.fit(formula, BIRTHS, fixed={"ftv": 0}, penalty=jl.L1(0.02))
    assert own.coef.tolist() == approx(held.coef.tolist(), abs=1e-6)


def test_a_conditional_model_gives_shares():
    data = jl.datasets.infert().sample(frac=1, random_state=0)
    fit = jl.fit("case ~ spontaneous + induced", data, loss="conditional", within="stratum")
    X = data[["spontaneous", "induced"]]
    shares = (X @ fit.coef).groupby(data.stratum).transform(softmax)
    assert fit.predict_proba() == approx(shares.to_numpy())

    far = data.assign(induced=data.induced - 1e5)
    assert fit.predict_proba(far) == approx(shares.to_numpy())

    others = (X.mul(shares, axis=0)).groupby(data.stratum).transform("sum")
    slopes = (X - others).div(1 - shares, axis=0).to_numpy()
    errors = np.sqrt(np.abs(np.vecdot(slopes @ fit.cov.to_numpy(), slopes)))
    assert fit.predict_interval(data)["log_odds_se"].tolist() == approx(errors, abs=1e-9)

    new = {"stratum": list("aabbc"), "spontaneous": [0, 1, None, 1, 2], "induced": [0] * 5}
    expected = [*softmax([0, fit.coef["spontaneous"]]), np.nan, np.nan, 1]
    assert fit.predict_proba(new) == approx(expected, nan_ok=True)
    assert fit.predict_interval(new)["probability"].tolist() == approx(expected, nan_ok=True)
    with pytest.raises(jl.DataError, match="'stratum'"):
        fit.predict_proba(X)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compiles")
def test_the_mean_of_a_group():
    def independent(z, y):
        return jnp.sum(jl.losses.logistic(z, y))

    data = BIRTHS.assign(g=np.arange(189) // 3)
    options, p = {"loss": independent, "within": "g"}, jl.fit("low ~ lwt", data).predict_proba()
    any_low = jl.fit("low ~ lwt", data, mean=lambda z: 1 - jnp.prod(jax.nn.sigmoid(-z)), **options)
    assert any_low.predict_proba() == approx(np.repeat(1 - (1 - p.reshape(-1, 3)).prod(axis=1), 3))
    by_row = jl.fit("low ~ lwt", data, mean=jax.nn.sigmoid, **options)
    assert by_row.predict_proba(BIRTHS) == approx(p)
    with pytest.raises(jl.DataError, match=r"must return shape \(3,\)"):
        jl.fit("low ~ lwt", data, mean=lambda z: z[:2], **options)


@pytest.mark.parametrize("options", [{}, {"fixed": {"age": 0}}])
def test_either_information_for_probit(options):
    formula = "low ~ lwt + smoke"
    asked = formula + " + age" * bool(options)
    link = families.Binomial(families.links.Probit())
    peers = {
        "observed": smf.probit(formula, BIRTHS).fit(disp=0),
        "expected": smf.glm(formula, BIRTHS, family=link).fit(tol=1e-13),
    }
    for information, peer in peers.items():
        fit = jl.fit(asked, BIRTHS, loss="probit", information=information, **options)
        assert fit.se.dropna().tolist() == approx(peer.bse.tolist())
    robust = jl.fit(asked, BIRTHS, loss="probit", information="observed", cov="HC0", **options)
    peer = smf.probit(formula, BIRTHS).fit(disp=0, cov_type="HC0")
    assert robust.se.dropna().tolist() == approx(peer.bse.tolist())


@pytest.mark.slow
def test_the_expected_information_beside_bounds_and_parameters():
    link = families.Binomial(families.links.CLogLog())
    peer = smf.glm("low ~ smoke + lwt", BIRTHS, family=link).fit(tol=1e-13)
    bounded = jl.fit("low ~ smoke + lwt + age", BIRTHS, loss="cloglog", bounds={"age": (0, None)})
    assert bounded.se.tolist() == approx([*peer.bse, np.nan], nan_ok=True)

    def cloglog(z, y, lwt, slope):
        return jl.losses.cloglog(z + slope * lwt, y)

    options = {"loss": cloglog, "columns": ["lwt"], "parameters": {"slope": jl.Parameter()}}
    own = jl.fit("low ~ smoke", BIRTHS, information="expected", **options)
    assert own.se.tolist() == approx(peer.bse.tolist())


def test_a_declared_likelihood_has_an_aic_beside_cluster_errors():
    options = {"loss": "poisson", "cluster": "age"}
    fit, undeclared = (jl.fit("ftv ~ lwt", BIRTHS, likelihood=v, **options) for v in (True, False))
    peer = smf.poisson("ftv ~ lwt", BIRTHS).fit(disp=0)
    assert fit.aic == approx(peer.aic) and fit.se.equals(undeclared.se)
    with pytest.raises(jl.DataError, match="likelihood=True"):
        _ = undeclared.aic
    by_model = jl.fit("ftv ~ lwt", BIRTHS, loss="poisson", likelihood=True)
    assert by_model.se.tolist() == approx(peer.bse.tolist())


def plain_cloglog(z, y):
    return likelihoods.cross_entropy(1 - jnp.exp(-jnp.exp(z)), y)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "chance"),
    [(likelihoods.cauchit, lambda z: 0.5 + np.arctan(z) / np.pi), (plain_cloglog, gumbel_l.cdf)],
)
@pytest.mark.usefixtures("quick_compiles")
def test_a_random_intercept_under_a_loss_of_your_own(loss, chance, tmp_path):
    """One is not convex, and the other overflows at the outer nodes."""
    rng, u = np.random.default_rng(1), np.linspace(-7, 7, 141)
    group, x = np.repeat(range(30), 6), np.tile([0, 1], 90)
    y = rng.random(180) < chance(x + 2 * rng.normal(size=30)[group])
    log_masses = norm.logpdf(u) + np.log(0.1)

    def total(b):
        p = np.abs(chance(b[0] + b[1] * x[:, None] + b[2] * u) - ~y[:, None])
        return -logsumexp(np.log(p + 1e-300).reshape(30, 6, -1).sum(axis=1) + log_masses, 1).sum()

    found = minimize(total, [0, 1, 2])
    fit = jl.fit("y ~ x + (1 | g)", {"y": y, "x": x, "g": group}, loss=loss)
    assert [*fit.coef, fit.loglik] == approx([*found.x, -found.fun], abs=5e-3)
    fit.save(tmp_path / "model.json")
    loaded = jl.load(tmp_path / "model.json", loss=loss)
    risk = chance(found.x[0] + found.x[2] * u) @ np.exp(log_masses)
    assert loaded.predict_proba({"x": [0]}) == approx([risk], abs=1e-3)
    assert "intraclass" not in str(loaded)


def test_random_effects_need_a_likelihood():
    with pytest.raises(jl.DataError, match="cluster="):
        jl.fit("low ~ lwt + (1 | race)", BIRTHS, loss=jl.losses.squared_error)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compiles")
def test_the_core_takes_an_array_of_parameters(float64):
    def loss(z, y, parts):
        return (
            jl.losses.logistic(z + parts[0, 1], y) + jnp.sum((parts[:, 0] - 2) ** 2) + parts[1, 1]
        )

    parameters = {"parts": jl.Parameter(np.ones((2, 2)), (-1, [[5, 5], [1.5, 5]]))}
    found = jl.core.solve(
        np.array([[-1.0], [1]] * 3), np.array([1, 1, 1, 1, 0, 0]), loss=loss, parameters=parameters
    )
    assert np.asarray(found.coef) == approx([0, 2, np.log(2), 1.5, -1], abs=1e-6)
