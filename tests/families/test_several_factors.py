"""Nested and crossed random intercepts, against integrals that are written out plainly."""

import functools
import itertools
import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logsumexp, roots_hermitenorm
from scipy.stats import chi2

import jaxlogit as jl
from jaxlogit.cli import main
from jaxlogit.fitting import method

VALUES = json.loads((Path(__file__).parents[1] / "reference/two_factor_values.json").read_text())
NODES, WEIGHTS = roots_hermitenorm(40)
WEIGHTS = WEIGHTS / WEIGHTS.sum()
NESTED, BOTH = "y ~ x + w + (1 | school/room)", "y ~ x + (1 | a) + (1 | b)"


def schools(n_schools=20, n_rooms=5, size=4, sds=(1.0, 1.0), seed=0):
    """Each school numbers its own rooms from zero, and w is the same throughout a school."""
    rng, shape = np.random.default_rng(seed), (n_schools, n_rooms, size)
    school, room, _ = np.indices(shape)
    x, w = rng.normal(size=shape), rng.normal(size=n_schools)[school]
    z = 0.6 * x + 0.5 * w + sds[0] * rng.normal(size=n_schools)[school]
    z += sds[1] * rng.normal(size=shape[:2])[school, room]
    columns = {"school": school, "room": room, "x": x, "w": w, "z": z}
    columns["y"] = (rng.random(shape) < expit(z)) * 1
    return pd.DataFrame({name: values.ravel() for name, values in columns.items()})


def crossed(n_a, n_b, share=1.0, seed=0):
    rng = np.random.default_rng(seed)
    a, b = np.nonzero(rng.random((n_a, n_b)) < share)
    x = rng.normal(size=len(a))
    z = 0.6 * x + rng.normal(size=n_a)[a] + rng.normal(size=n_b)[b]
    return pd.DataFrame({"a": a, "b": b, "x": x, "z": z, "y": (rng.random(len(a)) < expit(z)) * 1})


def nested_loglik(coef, data, nodes=NODES, weights=WEIGHTS):
    shape = (data.school.nunique(), data.room.nunique(), -1, 1, 1)
    x, w, y = (data[name].to_numpy().reshape(shape) for name in "xwy")
    z = coef[0] + coef[1] * x + coef[2] * w + coef[3] * nodes + coef[4] * nodes[:, None]
    rooms = logsumexp(log_expit((2 * y - 1) * z).sum(axis=2), axis=-1, b=weights)
    return logsumexp(rooms.sum(axis=1), axis=-1, b=weights).sum()


def exact_estimate(data, start):
    return minimize(lambda coef: -nested_loglik(coef, data), start, tol=1e-4).x


SCHOOLS = schools()


@functools.cache
def usual():
    return jl.fit(NESTED, SCHOOLS)


@pytest.mark.parametrize("name", VALUES)
def test_real_data(name):
    expected = VALUES[name]
    fit = jl.fit(expected["formula"], getattr(jl.datasets, name)(), event="Y", cov="model")
    coef, se = (pd.Series(expected[key])[fit.coef.index] for key in ("coef", "se"))
    assert ((fit.coef - coef) / se).abs().max() < 0.05
    assert fit.se.tolist() == approx(se.tolist(), rel=0.01)
    assert fit.loglik == approx(expected["loglik"], abs=0.2)


@pytest.mark.parametrize(
    ("data", "outer_rule"),
    [
        (schools(6, 10, 10, (0.5, 0.7)), "Laplace"),
        (schools(120, 2, 2, (1.5, 1.5), seed=3), "adaptive quadrature"),
    ],
)
def test_nested_groups_reach_the_exact_integral(data, outer_rule):
    fit = jl.fit(NESTED, data, cov="model")
    assert np.abs((exact_estimate(data, fit.coef) - fit.coef) / fit.se).max() < 0.1
    assert fit.loglik == approx(nested_loglik(fit.coef.to_numpy(), data), abs=0.03)
    assert f"Groups of school: {data.school.nunique()}; {outer_rule}" in str(fit)


def test_crossed_groups_reach_the_exact_integral():
    """With three items, the integral over all their effects is a grid."""
    data, (nodes, weights) = crossed(60, 3, seed=2), roots_hermitenorm(31)
    fit = jl.fit(BOTH, data, cov="model")
    x, sign = data.x.to_numpy().reshape(60, 3, 1, 1), 2 * data.y.to_numpy().reshape(60, 3, 1, 1) - 1
    items = np.linspace(-3, 3, 21)[:, None] / 3 + fit.random_effects.loc["b", "Intercept"].values

    def loglik(coef):
        z = coef[0] + coef[1] * x + coef[2] * nodes + items.T[..., None]
        first, second, third = expit(sign * z).swapaxes(0, 1)
        subjects = np.einsum("sik,sjk,slk->sijl", first * weights, second, third, optimize=True)
        priors = -((items.T / coef[3]) ** 2) / 2 - np.log(coef[3])
        return logsumexp(np.log(subjects).sum(axis=0) + sum(np.ix_(*priors)))

    exact = minimize(lambda coef: -loglik(coef), fit.coef, tol=1e-3).x
    assert np.abs((exact - fit.coef) / fit.se).max() < 0.1


def test_a_wide_inner_factor_is_integrated_as_exactly():
    data, nodes = schools(60, 6, 3, (0.5, 6.0)), np.linspace(-6, 6, 121)
    fit, weights = jl.fit(NESTED, data), np.exp(-(nodes**2) / 2)
    exact = nested_loglik(fit.coef.to_numpy(), data, nodes, weights / weights.sum())
    assert fit.coef["sd(Intercept|room)"] > 4
    assert fit.loglik == approx(exact, abs=0.3)


@pytest.mark.parametrize(
    "terms", ["(1 | school) + (1 | school:room)", "(1 | unique) + (1 | school)"]
)
def test_other_spellings_and_row_orders(terms):
    data = SCHOOLS.assign(unique=SCHOOLS.school * 9 + SCHOOLS.room).sample(frac=1, random_state=0)
    fit = jl.fit(f"y ~ x + w + {terms}", data)
    assert fit.coef.tolist() == approx(usual().coef.tolist(), abs=1e-3)
    assert fit.se.tolist() == approx(usual().se.tolist(), abs=1e-3)


def test_a_factor_without_variance_leaves_the_other_model():
    """Also beside slopes, which the quadrature takes."""
    data = crossed(16, 40)
    for terms in ("(1 | b)", "(1 + x | b)"):
        alone = jl.fit(f"y ~ x + {terms}", data)
        held = jl.fit(f"y ~ x + {terms} + (1 | a)", data, fixed={"sd(Intercept|a)": 0})
        assert held.coef.iloc[:-1].tolist() == approx(alone.coef.tolist(), abs=2e-3)


def test_the_test_of_a_variance_allows_for_its_bound():
    smaller = jl.fit("y ~ x + w + (1 | school:room)", SCHOOLS)
    test = usual().compare(smaller)
    assert test["chi2"] == approx(2 * (usual().loglik - smaller.loglik), abs=1e-2)
    assert test["p"] == approx(chi2.sf(test["chi2"], 1) / 2)


def test_a_profile_ends_where_the_deviance_has_risen_enough():
    name = "sd(Intercept|school)"
    for limit in usual().conf_int("profile", terms=[name]).loc[name]:
        held = jl.fit(NESTED, SCHOOLS, fixed={name: limit})
        assert 2 * (usual().loglik - held.loglik) == approx(chi2.ppf(0.95, 1), abs=0.05)


@pytest.mark.slow
def test_the_quick_profiles_are_those_of_the_likelihood_itself(monkeypatch):
    data, formula = crossed(40, 16), "y ~ x + (1 + x | a) + (1 | b)"
    data["y"] = 1 * (data.z + data.x * np.sin(data.a) > np.random.default_rng(1).logistic(size=640))
    fit = jl.fit(formula, data)
    quick = fit.conf_int("profile")
    monkeypatch.setattr(method, "profiles_a_stand_in", lambda *_: False)
    own = jl.fit(formula, data).conf_int("profile")
    assert (quick - own).div(fit.se, axis=0).abs().max(axis=None) < 5e-3


def test_a_term_between_schools_has_their_degrees_of_freedom():
    assert 17 < usual().df["w"] < 21
    assert usual().df["x"] > 500


def test_predictions_use_as_many_effects_as_are_known():
    fit = usual()
    intercept, _, _, room_sd, school_sd = fit.coef
    effects = fit.random_effects["Intercept"]
    school, room = effects["school", 3], effects["room", "3:1"]
    new = pd.DataFrame({"school": [3, 3, 99], "room": [1, 99, 1], "x": 0.0, "w": 0.0})
    expected = [
        expit(intercept + school + room),
        expit(intercept + school + room_sd * NODES) @ WEIGHTS,
        expit(intercept + np.hypot(school_sd, room_sd) * NODES) @ WEIGHTS,
    ]
    assert fit.predict_proba(new) == approx(expected, abs=1e-6)
    assert fit.predict_proba(new, population=True) == approx(expected[-1], abs=1e-6)
    with pytest.raises(jl.DataError, match="need both columns"):
        fit.predict_proba(new.drop(columns="school"))


def test_a_school_effect_is_near_its_posterior_mode():
    fit, grid = usual(), np.linspace(-4, 4, 801)
    coef, rows = fit.coef.to_numpy(), SCHOOLS[SCHOOLS.school == 7]
    x, w, y = (rows[name].to_numpy().reshape(5, 4, 1, 1) for name in "xwy")
    z = coef[0] + coef[1] * x + coef[2] * w + coef[3] * NODES + grid[:, None]
    rooms = logsumexp(log_expit((2 * y - 1) * z).sum(axis=1), axis=-1, b=WEIGHTS)
    density = rooms.sum(axis=0) - (grid / coef[4]) ** 2 / 2
    mode, se = fit.random_effects.loc["school", 7]
    top = density.argmax()
    assert mode == approx(grid[top], abs=0.01)
    assert se == approx((-np.diff(density, 2)[top - 1] / 0.01**2) ** -0.5, rel=0.01)


def test_risks_average_over_both_factors():
    data = SCHOOLS.assign(arm=SCHOOLS.room % 2)
    fit = jl.fit("y ~ x + arm + (1 | school/room)", data)
    intercept, slope, effect, *sds = fit.coef
    z = intercept + slope * data.x.to_numpy()[:, None] + np.hypot(*sds) * NODES
    expected = [np.mean(expit(z + shift) @ WEIGHTS) for shift in (0, effect)]
    assert fit.risks("arm").risks["risk"].tolist() == approx(expected, abs=1e-6)


def test_counts_are_their_rows():
    rows = SCHOOLS.assign(x=SCHOOLS.x.gt(0) * 1)
    counts = rows.groupby(["school", "room", "x", "w"]).y.agg(y="sum", n="size").reset_index()
    found, expected = jl.fit(NESTED, counts, trials="n"), jl.fit(NESTED, rows)
    assert found.coef.tolist() == approx(expected.coef.tolist(), abs=1e-3)


def test_the_bootstrap_draws_new_effects_and_allows_for_few_groups():
    fit = jl.fit(NESTED, schools(8, 6, 6))
    drawn = fit.bootstrap(100)
    assert drawn.counts["failed"] == 0
    own, resampled, plain = (
        np.ptp(table.loc["w"])
        for table in (fit.conf_int(), drawn.conf_int(), drawn.conf_int("percentile"))
    )
    assert plain < 0.85 * own
    assert resampled == approx(own, rel=0.25)


def test_saving(tmp_path):
    fit, path = usual(), tmp_path / "model.json"
    fit.save(path, groups=True)
    for copy in (jl.load(path), pickle.loads(pickle.dumps(fit))):
        assert str(copy) == str(fit)
        assert copy.random_effects.equals(fit.random_effects)
        assert copy.predict_proba(SCHOOLS) == approx(fit.predict_proba())
    fit.save(path)
    with pytest.raises(jl.DataError, match="groups=True"):
        jl.load(path).predict_proba(SCHOOLS)


def test_the_command_line(tmp_path, capsys):
    rows, model = str(tmp_path / "rows.csv"), str(tmp_path / "model.json")
    SCHOOLS.to_csv(rows, index=False)
    assert main(["fit", rows, NESTED, "--save", model, "--save-groups", "--format", "json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["coef"] == approx(usual().coef.to_dict(), abs=1e-6)
    assert main(["predict", model, rows, "--format", "json"]) == 0
    predicted = pd.DataFrame(json.loads(capsys.readouterr().out)["predictions"])
    assert predicted["probability"].tolist() == approx(usual().predict_proba(), abs=1e-6)


def test_tiny_crossed_groups_are_refused_and_clusters_serve():
    data = crossed(150, 150, 0.025)
    with pytest.raises(jl.DataError, match=r"too little information.*cluster="):
        jl.fit(BOTH, data)
    lower, upper = jl.fit("y ~ x", data, cluster=["a", "b"]).conf_int().loc["x"]
    assert 0 < lower < 0.6 / np.sqrt(1 + 0.346 * 2) < upper  # the population's slope, by Zeger


def test_draws_give_the_gradient_of_the_exact_integral():
    """For a nested pair, quadrature over both factors gives that too."""
    rng, room = np.random.default_rng(0), np.arange(360) // 3
    data = pd.DataFrame({"school": room // 3, "room": room, "x": rng.normal(size=360)})
    z = data.x + 1.5 * rng.normal(size=120)[room] + 2 * rng.normal(size=40)[room // 3]
    data["y"] = rng.binomial(1, expit(z))
    solved = jl.fit("y ~ x + (1 | school/room)", data)._fitted.optimum
    (units,) = solved.problem.objective.blocks
    with jax.enable_x64():
        rough, exact = (units._replace(outer_nodes=n)._evaluate(solved.theta) for n in (1, 15))
        *_, draws = itertools.islice(units.sampled_laplace_errors(solved.theta), 4)
    error = exact.gradient - rough.gradient
    assert draws.mean(axis=0) == approx(error, abs=0.3 * np.abs(error).max())


def test_small_errors_of_several_factors_add_up_to_a_refusal():
    """No factor alone would be refused."""
    rng = np.random.default_rng(5)
    levels = {name: rng.integers(0, 40 if name == "a" else 25, 500) for name in "abcd"}
    data = pd.DataFrame(levels).assign(x=rng.normal(size=500))
    z = 0.6 * data.x + sum(rng.normal(size=40)[each] for each in levels.values())
    data["y"] = rng.binomial(1, expit(z))
    with pytest.raises(jl.DataError, match="too little information"):
        jl.fit("y ~ x + (1 | a) + (1 | b) + (1 | c) + (1 | d)", data)


def test_overdispersed_counts_are_refused_and_a_term_for_rows_serves():
    rng, data = np.random.default_rng(1), crossed(20, 12).assign(n=30)
    data["y"] = rng.binomial(30, expit(data.z + 0.8 * rng.normal(size=len(data))))
    with pytest.raises(jl.DataError, match=r"\(1 \| row\)"):
        jl.fit(BOTH, data, trials="n")
    fit = jl.fit(f"{BOTH} + (1 | row)", data.assign(row=data.index), trials="n")
    assert fit.coef["sd(Intercept|row)"] == approx(0.8, abs=0.15)


def test_outcomes_that_the_groups_and_terms_decide():
    with pytest.raises(jl.SeparationError, match="within the groups of room"):
        jl.fit(NESTED, SCHOOLS.assign(y=SCHOOLS.z > 0))
    data = crossed(20, 20)
    with pytest.raises(jl.ConvergenceError, match="all but decide"):
        jl.fit(BOTH, data.assign(y=data.z > 0))


@pytest.mark.parametrize(
    ("terms", "options", "message"),
    [
        ("(1 + x | school) + (1 + x | room)", {}, "Only one grouping factor"),
        ("(1 | school) + (1 | w)", {}, "make the same groups"),
        ("(1 | school/room)", {"nodes": 5}, "Leave out nodes"),
        ("(1 | school/room)", {"cluster": "school"}, "Leave out cluster"),
        ("(1 | school/room)", {"cov": "HC0"}, "Leave out cov"),
        ("(1 | school/room/z)", {}, "some with several rows"),
        ("(1 | school * room)", {}, "Crossed factors each have a term"),
    ],
)
def test_refusals(terms, options, message):
    with pytest.raises(jl.DataError, match=message):
        jl.fit(f"y ~ x + {terms}", SCHOOLS, **options)


def test_too_many_crossed_groups_are_refused():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.integers([4000, 3500, 2], size=(40_000, 3)), columns=["a", "b", "y"])
    with pytest.raises(jl.DataError, match="limits are 3,000 groups"):
        jl.fit("y ~ (1 | a) + (1 | b)", data)
