"""Few groups, wide effects, and the groups of new rows and of saved models."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_expit, logsumexp, ndtr

import jaxlogit as jl
from jaxlogit.fitting import method
from jaxlogit.inference.likelihood import stand_in
from jaxlogit.storage import saving

HERDS = jl.datasets.cbpp()
GRID = np.linspace(-9, 9, 20_001)
MASSES = stats.norm.pdf(GRID) / stats.norm.pdf(GRID).sum()


def by_herd(data=HERDS, **options):
    return jl.fit("incidence ~ period + (1 | herd)", data, trials="size", **options)


def test_large_groups_give_the_analysis_of_variance_of_their_logits():
    logits = np.array([-0.9, -0.3, -0.2, 0.3, 0.1, 0.4, 0.5, 1.1, 0.6])
    data = pd.DataFrame({"g": range(9), "arm": list("aaabbbccc"), "n": 200_000})
    data["k"] = np.round(data.n * expit(logits))
    fit, null = (jl.fit(f"k ~ {terms} + (1 | g)", data, trials="n") for terms in ("arm", "1"))
    tests = [fit.wald_tests().loc["arm"], fit.lr_tests().loc["arm"], fit.compare(null)]
    expected = stats.f_oneway(*logits.reshape(3, 3)).pvalue
    assert [test["p"] for test in tests] == approx([expected] * 3, rel=2e-3)
    plain = jl.fit("k ~ arm + (1 | g)", data, trials="n", cov="model")
    assert fit.se.iloc[1] / plain.se.iloc[1] == approx(np.sqrt(9 / 6))


def nine_groups(logits, trials):
    data = pd.DataFrame({"g": range(9), "arm": list("aaabbbccc"), "n": trials})
    return data.assign(k=np.round(trials * expit(logits)))


def with_slopes(n_groups, size, sds, seed=0):
    rng, g = np.random.default_rng(seed), np.repeat(np.arange(n_groups), size)
    x, effects = rng.normal(size=len(g)), (sds * rng.normal(size=(n_groups, 2)))[g]
    p = expit(effects[:, 0] + (0.7 + effects[:, 1]) * x)
    return pd.DataFrame({"y": rng.random(len(g)) < p, "x": x, "g": g, "p": p})


@pytest.mark.parametrize("trials", [1e9, 1e12])
def test_huge_groups_give_the_normal_model_of_their_logits(trials):
    logits = np.array([-0.9, -0.3, -0.2, 0.3, 0.1, 0.4, 0.5, 1.1, 0.6])
    fit = jl.fit("k ~ arm + (1 | g)", nine_groups(logits, trials), trials="n")
    means = logits.reshape(3, 3).mean(axis=1)
    squares = np.sum((logits - means.repeat(3)) ** 2)
    expected = [means[0], *(means[1:] - means[0]), np.sqrt(squares / 9)]
    assert list(fit.coef) == approx(expected, abs=1e-4)
    assert fit.se.iloc[1] == approx(np.sqrt(squares / 6 * 2 / 3), rel=2e-3)
    limits = np.sqrt(squares / stats.chi2.ppf([0.975, 0.025], 6))
    assert list(fit.conf_int().iloc[-1]) == approx(limits, rel=5e-3)


def test_more_trials_than_the_arithmetic_holds_are_refused():
    data = nine_groups(np.sin(np.arange(9)), 1e15)
    with pytest.raises(jl.DataError, match="Divide every count"):
        jl.fit("k ~ arm + (1 | g)", data, trials="n")
    fit = jl.fit("k ~ 1 + (1 | g)", data.assign(k=data.k // 10**6, n=10**9), trials="n")
    assert fit.coef.iloc[-1] == approx(np.sin(np.arange(9)).std(), rel=1e-4)


def test_groups_that_are_too_alike_for_any_variance_keep_the_analysis_of_variance():
    # Chance alone gives each logit a variance of 1e-4. They have 0.8 of that, or else a tenth.
    within, arms = np.tile([-1, 0, 1], 3), np.repeat([0, 0.01, 0.03], 3)
    alike, closer = (nine_groups(arms + s * within, 40_000) for s in (0.011, 0.004))
    fit = jl.fit("k ~ arm + (1 | g)", alike, trials="n")
    expected = stats.f_oneway(*(alike.k / alike.n).to_numpy().reshape(3, 3)).pvalue
    assert fit.coef.iloc[-1] == 0
    assert [fit.wald_tests().p.iloc[0], fit.lr_tests().p.iloc[0]] == approx([expected] * 2, 0.01)
    fit, plain = (jl.fit(f"k ~ arm{term}", closer, trials="n") for term in (" + (1 | g)", ""))
    assert list(fit.se[:3]) == approx(list(plain.se), rel=1e-5)


def test_terms_dropped_with_a_slope_allow_for_few_groups():
    logits = np.array([-0.9, -0.3, -0.2, 0.3, 0.1, 0.4, 0.5, 1.1, 0.6])
    sides = [nine_groups(logits + 0.5 * x, 200_000).assign(x=x) for x in (-1, 1)]
    large, small = (
        jl.fit(f"k ~ x + {rest}", pd.concat(sides), trials="n")
        for rest in ("arm + (1 + x | g)", "(1 | g)")
    )
    # The slopes are all the same, so the whole rise is the arms'. It has 2 df, and they add 1 or 2.
    chi2 = stats.chi2.isf(stats.f_oneway(*logits.reshape(3, 3)).pvalue, 2)
    assert large.compare(small)["p"] == approx(stats.chi2.sf(chi2, [3, 4]).mean(), rel=0.02)


def test_overdispersion_is_told_from_random_slopes():
    data, rng = with_slopes(20, 6, [0.7, 0.7]).assign(n=40), np.random.default_rng(1)
    for chances, is_found in ((data.p, False), (rng.beta(8 * data.p, 8 - 8 * data.p), True)):
        counts = data.assign(k=rng.binomial(40, chances))
        fit = jl.fit("k ~ x + (1 + x | g)", counts, trials="n")
        named = jl.fit("k ~ x + (1 + x | g)", counts, trials="n", cov="CR2")
        assert np.allclose(fit.se, named.se) == is_found


@pytest.mark.parametrize("level", [0, 7])
def test_a_pure_level_of_a_large_factor_is_named(level):
    data = with_slopes(300, 8, [1, 0]).assign(site=pd.Categorical(np.arange(2400) % 120))
    data["y"] = np.where(data.index < 240, data.index < 120, data.y) & (data.site != level)
    with pytest.raises(jl.SeparationError, match=f"site {level} has 0 events") as refusal:
        jl.fit("y ~ x + site + (1 | g)", data)
    assert len(refusal.value.terms) == (1 if level else 120)


def test_terms_that_separate_together_are_named():
    data = with_slopes(30, 8, [1, 0])
    data["w"] = data.x + data.y * (data.index % 5 == 0)
    with pytest.raises(jl.SeparationError, match="L2") as refusal:
        jl.fit("y ~ x + w + p + (1 | g)", data)
    assert list(refusal.value.terms) == ["x", "w"]
    assert jl.fit("y ~ x + w + (1 | g)", data, penalty=jl.L2(0.01)).coef["w"] > 0


@pytest.mark.slow
def test_many_rows_get_the_population_means_of_the_probit_closed_form():
    data = with_slopes(40, 10, [1, 0.8])
    fit = jl.fit("y ~ x + (1 + x | g)", data, loss="probit")
    x = np.append(np.linspace(-4, 4, 6000), [-9, np.nan])

    def z(coef):
        a, b, first, second, cor = coef
        return (a + b * x) / np.sqrt(
            1 + first**2 + 2 * cor * first * second * x + (second * x) ** 2
        )

    coef, table = fit.coef.to_numpy(), fit.predict_interval(pd.DataFrame({"x": x}))
    assert table.iloc[:, 0].to_numpy() == approx(ndtr(z(coef)), rel=1e-8, nan_ok=True)
    log_odds = lambda coef: stats.norm.logcdf(z(coef)) - stats.norm.logsf(z(coef))  # noqa: E731
    slopes = np.array([log_odds(coef + h) - log_odds(coef - h) for h in 1e-5 * np.eye(5)]) / 2e-5
    errors = np.sqrt(np.einsum("in,ij,jn->n", slopes, fit.cov, slopes))
    upper = expit(log_odds(coef) + stats.t.ppf(0.975, table["df"]) * errors)
    assert table["upper"].to_numpy() == approx(upper, rel=1e-6, nan_ok=True)


@pytest.mark.slow
def test_a_large_model_has_the_profiles_of_its_own_rule(monkeypatch):
    data = with_slopes(80, 12, [1.3, 0.8])
    fit = jl.fit("y ~ x + (1 + x | g)", data)
    assert method.profiles_a_stand_in(fit._fitted.model, 960, fit._fitted.problem.nodes)
    quick = fit.conf_int()
    monkeypatch.setattr(method, "profiles_a_stand_in", lambda *_: False)
    own = jl.fit("y ~ x + (1 + x | g)", data).conf_int()
    assert (quick - own).div(fit.se, axis=0).abs().max(axis=None) < 5e-3


@pytest.mark.slow
def test_two_wide_effects_match_a_plain_grid():
    data = with_slopes(24, 6, [9, 6], seed=1)
    fit = jl.fit("y ~ x + (1 + x | g)", data)
    a, b, first, second, cor = fit.coef
    u, v = np.reshape(np.meshgrid(*[np.linspace(-6, 6, 241)] * 2), (2, -1, 1))
    slopes = b + second * (cor * u + np.sqrt(1 - cor**2) * v)
    logs = log_expit((2 * data.y.to_numpy() - 1) * (a + first * u + slopes * data.x.to_numpy()))
    masses = -(u**2 + v**2) / 2
    by_group = logsumexp(logs.reshape(-1, 24, 6).sum(axis=2) + masses - logsumexp(masses), axis=0)
    assert first > 8 and fit.loglik == approx(by_group.sum(), abs=1e-3)


def test_a_random_slope_ignores_the_order_of_rows():
    data = with_slopes(40, 8, [1, 0.8]).assign(site=np.arange(320) // 16)
    a, b = (jl.fit("y ~ x + (1 + x | g)", d, cluster="site") for d in (data, data.sort_values("x")))
    assert [*a.coef, *a.se, *a.df] == approx([*b.coef, *b.se, *b.df], rel=1e-7)


def test_a_correlation_beside_no_variance_is_zero_and_free():
    data = pd.DataFrame(
        {"g": np.arange(96) // 8, "x": [-1, 1] * 48, "y": [0, 1, 0, 1, 0, 1, 1, 0] * 12}
    )
    fit = jl.fit("y ~ x + (1 + x | g)", data)
    assert list(fit.coef[2:]) == [0, 0, 0] and list(fit.conf_int().iloc[-1]) == [-1, 1]


def test_a_wide_effect_matches_a_plain_grid():
    counts = np.array([0] * 30 + [5] * 17 + [1, 2, 4])
    data = pd.DataFrame({"g": range(50), "k": counts, "n": 5})
    fit = jl.fit("k ~ 1 + (1 | g)", data, trials="n")

    def loglik(coef):
        chances = stats.binom.pmf(np.arange(6)[:, None], 5, expit(coef[0] + coef[1] * GRID))
        return np.log(chances @ MASSES)[counts].sum()

    coef = fit.coef.to_numpy()
    assert coef[1] > 15 and fit.loglik == approx(loglik(coef), abs=1e-3)
    for step in 0.01 * np.linalg.cholesky(fit.cov).T:
        assert loglik(coef + step) == approx(loglik(coef - step), abs=4e-5)
    mean = expit(coef[0] + coef[1] * GRID) @ MASSES
    assert fit.predict_proba(data[:1], population=True) == approx([mean], rel=1e-8)


@pytest.mark.slow
def test_laplace_has_no_maximum_where_every_group_has_a_threshold():
    rng, g = np.random.default_rng(4), np.repeat(np.arange(15), 8)
    x = rng.normal(size=len(g))
    data = pd.DataFrame({"y": x > rng.normal(size=15)[g], "x": x, "g": g})
    with pytest.raises(jl.SeparationError, match="within the groups"):
        jl.fit("y ~ x + (1 | g)", data, nodes=1)
    assert jl.fit("y ~ x + (1 | g)", data, penalty=jl.L2(0.01)).coef["x"] > 0
    assert jl.fit("y ~ x", data, cluster="g").coef["x"] > 0


def test_clustered_errors_ignore_the_order_of_rows():
    rng, g = np.random.default_rng(1), np.repeat(np.arange(60), 6)
    data = pd.DataFrame({"x": rng.normal(size=360), "g": g, "site": g // 2})
    data["y"] = rng.random(360) < expit(data.x + rng.normal(size=60)[g])
    a, b = (jl.fit("y ~ x + (1 | g)", d, cluster="site") for d in (data, data.sort_values("x")))
    assert [*a.se, *a.df] == approx([*b.se, *b.df], rel=1e-5)


def test_groups_match_in_other_spellings():
    expected = by_herd().predict_proba()
    assert by_herd().predict_proba(HERDS.astype({"herd": str})) == approx(expected)
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(HERDS.herd, "D")
    dated = by_herd(HERDS.assign(herd=days))
    assert dated.predict_proba(HERDS.assign(herd=days.astype(str))) == approx(expected)
    with pytest.raises(jl.DataError, match="cannot be compared"):
        dated.predict_proba(HERDS.assign(herd=days.dt.strftime("%d/%m/%Y")))
    named = by_herd(HERDS.assign(herd=HERDS.herd.map("Farm {}".format)))
    with pytest.warns(jl.DataWarning, match="letter case"):
        found = named.predict_proba(HERDS.assign(herd=HERDS.herd.map("FARM {} ".format)))
    assert found == approx(expected)
    with pytest.raises(jl.DataError, match="'Herd'"):
        named.predict_proba(HERDS.rename(columns={"herd": "Herd"}))


def test_groups_are_saved_only_on_request(tmp_path):
    data, path = HERDS.assign(herd=HERDS.herd.map("Farm {}".format)), tmp_path / "model.json"
    fit = by_herd(data)
    fit.save(path)
    loaded = jl.load(path)
    assert "Farm" not in path.read_text() and str(loaded) == str(fit)
    with pytest.raises(jl.DataError, match="groups=True"):
        loaded.predict_proba(data)
    expected = fit.predict_proba(population=True)
    assert loaded.predict_proba(data, population=True) == approx(expected)
    fit.save(path, groups=True)
    assert jl.load(path).predict_proba(data) == approx(fit.predict_proba())


def test_bad_paths_and_edited_columns_are_data_errors(tmp_path):
    fit, path = jl.fit("incidence ~ period", HERDS, trials="size"), tmp_path / "model.json"
    (tmp_path / "loop").symlink_to("loop")
    for bad in (tmp_path / "loop", tmp_path / ("n" * 300), "~nobody_at_all/m.json", "a\0b"):
        for act in (fit.save, jl.load):
            with pytest.raises(jl.DataError):
                act(bad)
    fit.save(path)
    document = json.loads(path.read_text())
    document["model"]["design"]["products"].append([])
    path.write_text(json.dumps(document | {"sha256": saving._checksum(document)}))
    with pytest.raises(jl.DataError, match="damaged"):
        jl.load(path)


@pytest.mark.parametrize("group", ["factor(herd)", "C(herd)"])
def test_a_group_may_be_written_as_a_factor(group):
    herds = jl.datasets.cbpp()
    fit, plain = (
        jl.fit(f"incidence ~ 1 + (1 | {g})", herds, trials="size") for g in (group, "herd")
    )
    assert fit.loglik == plain.loglik


@pytest.mark.slow
def test_a_slope_beside_an_intercept_that_hardly_varies():
    """Newton's method creeps around a ring here, for longer than one rule is tried."""
    data = with_slopes(30, 60, [0, 0.6], seed=1)
    fit = jl.fit("y ~ x + (1 + x | g)", data)
    a, b, first, second, cor = fit.coef
    u, x = GRID[::20, None], data.x.to_numpy()  # one effect moves both, as the correlation is 1
    logs = log_expit((2 * data.y.to_numpy() - 1) * (a + first * u + (b + second * u) * x))
    by_group = logsumexp(logs.reshape(-1, 30, 60).sum(axis=2), 0, MASSES[::20, None] * 20)
    assert cor == approx(1) and fit.loglik == approx(by_group.sum(), abs=1e-4)


@pytest.mark.slow
def test_a_stand_in_follows_a_deviation_near_zero():
    """With few large groups the likelihood bends sharply there, though its Hessian is small."""
    fit = jl.fit("y ~ x + (1 + x | g)", with_slopes(6, 700, [0.7, 0.05], seed=12))
    with jax.enable_x64(True):
        quick, own = stand_in.stand_in(fit._fitted), fit._fitted.optimum
        for theta in own.theta + np.outer(np.linspace(0, 0.2, 21), [0, 0, 0, 0, 1]):
            error = quick.problem.expand(theta).value - own.problem.expand(theta).value
            assert 2 * 4200 * abs(error) < 0.02


@pytest.mark.slow
def test_a_large_models_profile_of_rare_events_in_pairs():
    """The deviation is estimated at zero, where a rule of few nodes seems as good as any."""

    def deviance(intercept, sd):
        chances = stats.binom.pmf([[0], [1], [2]], 2, expit(intercept + sd * GRID[::20]))
        return -2 * pairs @ np.log(chances @ MASSES[::20] * 20)

    pairs = np.array([10_350, 150, 0])  # with no event, one and two
    y = np.repeat([[0, 0], [1, 0], [1, 1]], pairs, axis=0).ravel()
    fit = jl.fit("y ~ 1 + (1 | g)", pd.DataFrame({"y": y, "g": np.arange(len(y)) // 2}))
    upper = fit.conf_int("profile").upper.iloc[-1]
    least, at_limit = (minimize_scalar(deviance, (-6, -5), args=(sd,)).fun for sd in (0, upper))
    assert at_limit - least == approx(stats.chi2.ppf(0.95, 1), abs=0.02)


@pytest.mark.slow
def test_a_separated_resample_is_the_fit_of_its_other_rows():
    """Only the last group has an exposed row with no event. Some resamples are groups 0, 0, 1."""
    plain = pd.DataFrame({"g": range(3), "k": [2, 16, 9], "n": 20, "exposed": 0})
    data = pd.concat([plain, plain.assign(k=[1, 1, 0], n=1, exposed=1)])
    draws = jl.fit("k ~ exposed + (1 | g)", data, trials="n").bootstrap(40).coef
    finite = draws[draws.exposed == np.inf].drop(columns="exposed").to_numpy()
    expected = jl.fit("k ~ 1 + (1 | g)", plain.assign(k=[2, 2, 16]), trials="n").coef.to_numpy()
    assert np.abs(finite - expected).max(axis=1).min() < 1e-3
