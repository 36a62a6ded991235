"""Fits with a prior, and `log_density`, against posteriors that are written out in NumPy."""

import json
import pickle
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from jax.scipy import stats
from matplotlib.figure import Figure
from pytest import approx
from scipy import optimize, sparse
from scipy.special import expit, log_expit, logsumexp
from scipy.stats import cauchy as scipy_cauchy
from scipy.stats import chi2, norm
from statsmodels.tools.numdiff import approx_hess3

import jaxlogit as jl
from jaxlogit.cli import main

PATIENTS, BIRTHS = jl.datasets.endometrial(), jl.datasets.birthwt()
SEPARATED = "HG ~ NV + EH"
X = np.column_stack([np.ones(len(PATIENTS)), PATIENTS.NV, PATIENTS.EH])
SD = "sd(Intercept|g)"


def cauchy(b):
    return stats.cauchy.logpdf(b.slopes, scale=2.5).sum()


def log_posterior(coef):
    loglik = log_expit((2 * PATIENTS.HG.to_numpy() - 1) * (coef @ X.T)).sum(axis=-1)
    return loglik + scipy_cauchy.logpdf(coef[..., 1:], scale=2.5).sum(axis=-1)


def laplace(density, start):
    """SciPy's mode, and the covariance from differences."""
    mode = optimize.minimize(lambda b: -density(b), start, jac="3-point", tol=1e-9).x
    return mode, np.linalg.inv(-approx_hess3(mode, density, 1e-3))


def in_groups(sd):
    rng, n = np.random.default_rng(1), 400
    data = pd.DataFrame({"x": rng.normal(size=n), "g": np.arange(n) // 20, "h": np.arange(n) % 10})
    effects = rng.normal(size=20)[data.g] + rng.normal(size=10)[data.h]
    data["y"] = (rng.random(n) < expit(data.x + sd * effects)) * 1
    return data.assign(rare=data.y * (data.index % 23 == 0))


@pytest.fixture(scope="module")
def fit():
    return jl.fit(SEPARATED, PATIENTS, prior=cauchy)


def test_a_cauchy_prior_makes_separated_data_estimable(fit):
    with pytest.raises(jl.SeparationError, match="a Cauchy prior="):
        jl.fit(SEPARATED, PATIENTS)
    mode, cov = laplace(log_posterior, np.zeros(3))
    assert fit.coef.to_numpy() == approx(mode, abs=1e-5)
    assert fit.cov.to_numpy() == approx(cov, rel=1e-4)
    half = norm.ppf(0.975) * np.sqrt(np.diag(cov))
    assert fit.conf_int().to_numpy() == approx(np.c_[mode - half, mode + half], abs=1e-4)
    upper = expit(X @ mode + norm.ppf(0.975) * np.sqrt(np.vecdot(X @ cov, X)))
    assert fit.predict_interval(PATIENTS)["upper"].to_numpy() == approx(upper, abs=1e-5)


def test_the_summary_names_the_method_and_a_skewed_posterior(fit):
    assert "95% Laplace" in str(fit) and "Prior: cauchy, on NV, EH" in str(fit)
    assert "The posterior of NV has a longer tail" in str(fit)
    assert "longer tail" not in str(jl.fit("low ~ smoke + lwt", BIRTHS, prior=cauchy))


def test_profile_is_of_the_posterior(fit):
    for limit in fit.conf_int("profile").loc["NV"]:
        held = optimize.minimize(lambda b, at=limit: -log_posterior(np.insert(b, 1, at)), [0, 0])
        fall = log_posterior(fit.coef.to_numpy()) + held.fun
        assert 2 * fall == approx(chi2.ppf(0.95, 1), abs=1e-4)


def test_a_beta_prior_adds_its_counts():
    """Beta(3, 5) on a risk is, on the log odds, 3 more events and 5 more others."""

    def beta(b):
        return 3 * jax.nn.log_sigmoid(b["Intercept"]) + 5 * jax.nn.log_sigmoid(-b["Intercept"])

    fit = jl.fit("k ~ 1", {"k": [7], "n": [20]}, trials="n", prior=beta)
    assert fit.coef.item() == approx(np.log(10 / 18))
    assert fit.se.item() == approx(np.sqrt(1 / 10 + 1 / 18))


def test_multinomial_coefficients_are_read_against_the_reference():
    fit = jl.fit("race ~ smoke", BIRTHS, loss="softmax", prior=lambda b: -b["smoke"] @ b["smoke"])
    y, columns = pd.factorize(BIRTHS.race, sort=True)[0], np.c_[np.ones(189), BIRTHS.smoke]

    def density(flat):
        z = np.c_[np.zeros(189), columns @ flat.reshape(2, 2)]
        return np.sum(z[range(189), y] - logsumexp(z, axis=1)) - flat[2:] @ flat[2:]

    mode, cov = laplace(density, np.zeros(4))
    assert fit.coef.to_numpy().ravel() == approx(mode, abs=1e-5)
    assert fit.se.to_numpy().ravel() == approx(np.sqrt(np.diag(cov)), rel=1e-4)
    assert float(fit.log_density(np.ones((2, 2)))) == approx(density(np.ones(4)))


def test_mixed_model_with_a_prior_on_its_deviation():
    data, (nodes, weights) = in_groups(1.0), np.polynomial.hermite_e.hermegauss(100)
    signs, x, rare = (2 * data.y.to_numpy() - 1)[:, None], data.x.to_numpy(), data.rare.to_numpy()

    def density(b):
        logs = log_expit(signs * ((b[0] + b[1] * x + b[2] * rare)[:, None] + b[3] * nodes))
        groups = logsumexp(logs.reshape(20, 20, -1).sum(axis=1), axis=1, b=weights / weights.sum())
        return groups.sum() + scipy_cauchy.logpdf(b[1:3], scale=2.5).sum() - b[3]

    options = {"prior": lambda b: cauchy(b) - b[SD]}
    fit = jl.fit("y ~ x + rare + (1 | g)", data, cov="model", **options)
    mode, cov = laplace(density, np.ones(4))
    assert fit.coef.to_numpy() == approx(mode, abs=3e-4)
    assert fit.se.to_numpy() == approx(np.sqrt(np.diag(cov)), rel=1e-3)
    assert float(fit.log_density(mode + 0.2)) == approx(density(mode + 0.2), abs=1e-3)
    assert fit.log_density(mode * [1, 1, 1, -1]) == -np.inf


def test_a_wide_prior_keeps_the_allowance_for_few_groups():
    data = in_groups(1.0).head(160)
    plain = jl.fit("y ~ x + (1 | g)", data)
    wide = jl.fit("y ~ x + (1 | g)", data, prior=lambda b: -((b["x"] / 1e4) ** 2))
    assert wide.conf_int().to_numpy() == approx(plain.conf_int().to_numpy(), abs=1e-3)


def test_an_exponential_prior_may_put_a_deviation_at_zero():
    data = in_groups(0.0)
    fit = jl.fit("y ~ x + (1 | g)", data, prior=lambda b: -10 * b[SD])
    assert fit.coef.tolist() == approx([*jl.fit("y ~ x", data).coef, 0], abs=1e-6)
    assert fit.bootstrap(20).counts["failed"] == 0


@pytest.mark.slow
def test_a_prior_on_a_correlation_needs_deviations_that_stay_off_zero():
    """Every group has the same outcomes, so the rows would put both deviations at zero."""
    data, formula = in_groups(1.0).assign(y=np.arange(400) % 20 // 10), "y ~ x + (1 + x | g)"

    def prior(b):
        return jnp.log1p(-(b["cor(Intercept,x|g)"] ** 2)) - b[SD]

    with pytest.raises(jl.ConvergenceError, match="adding its logarithm"):
        jl.fit(formula, data, prior=prior, max_steps=2)
    fit = jl.fit(formula, data, prior=lambda b: prior(b) + jnp.log(b[SD] * b["sd(x|g)"]))
    slopes = jax.grad(fit.log_density)(fit.coef.to_numpy()) * fit.se.to_numpy()
    assert slopes.tolist() == approx([0] * 5, abs=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [4, 8])
def test_a_prior_cannot_hold_a_correlation_beside_a_deviation_of_zero(seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"g": np.arange(200) // 10, "x": rng.normal(size=200)})
    data["y"] = rng.binomial(1, expit(data.x))

    def prior(b):
        return -(((b["cor(Intercept,x|g)"] - 0.5) / 0.3) ** 2) / 2

    with pytest.raises(jl.ConvergenceError, match="adding its logarithm"):
        jl.fit("y ~ x + (1 + x | g)", data, prior=prior)


def test_crossed_effects():
    """The log-likelihood's slope, from fits that hold x still, balances that of the prior."""
    data, formula = in_groups(1.0), "y ~ x + (1 | g) + (1 | h)"
    fit = jl.fit(formula, data, prior=lambda b: -50 * b["x"] ** 2)
    below, above = (jl.fit(formula, data, fixed={"x": fit.coef["x"] + h}) for h in (-0.02, 0.02))
    assert (above.loglik - below.loglik) / 0.04 == approx(100 * fit.coef["x"], rel=2e-3)
    with pytest.raises(jl.DataError, match="several grouping factors"):
        _ = fit.log_density


@pytest.mark.parametrize("scale", [0.002, 0.1])
@pytest.mark.filterwarnings("ignore:The posterior has another mode")
def test_the_highest_of_two_modes_is_found(scale):
    """The rows put the log odds at 1.4, and the prior has a spike at zero."""
    grid = np.linspace(-1, 3, 400_001)
    heights = 24 * log_expit(grid) + 6 * log_expit(-grid) + scipy_cauchy.logpdf(grid, scale=scale)
    for start in (0.0, 2.0):
        fit = jl.fit(
            "k ~ 1",
            {"k": [24], "n": [30]},
            trials="n",
            init=[start],
            prior=lambda b: stats.cauchy.logpdf(b["Intercept"], scale=scale),
        )
        assert fit.coef.item() == approx(grid[heights.argmax()], abs=1e-5)


def test_a_second_mode_is_a_warning():
    with pytest.warns(jl.DataWarning, match="another mode, with other values of 'smoke'"):
        jl.fit(
            "low ~ smoke + lwt + race",
            BIRTHS,
            prior=lambda b: stats.cauchy.logpdf(b["smoke"], scale=0.02),
        )


def test_a_resample_is_the_fit_to_its_rows(fit):
    indices = np.random.default_rng(0).integers(0, 79, (3, 79))
    expected = [jl.fit(SEPARATED, PATIENTS.iloc[rows], prior=cauchy).coef for rows in indices]
    assert fit.bootstrap(indices=indices).coef.to_numpy() == approx(np.array(expected), abs=1e-4)


def test_a_prior_counts_once_in_resamples_of_any_size():
    formula, data = "k ~ x", pd.DataFrame({"x": np.linspace(-1, 1, 40), "k": np.arange(40) % 3})
    data["n"] = 2 + 30 * (np.arange(40) % 10 == 0)
    options = {"prior": lambda b: -(((b["x"] - 1) / 0.3) ** 2), "trials": "n", "cov": "model"}
    indices = np.random.default_rng(0).integers(0, 40, (3, 40))
    expected = [jl.fit(formula, data.iloc[rows], **options).coef for rows in indices]
    drawn = jl.fit(formula, data, **options).bootstrap(indices=indices)
    assert drawn.coef.to_numpy() == approx(np.array(expected), abs=1e-4)


def test_other_intervals_keep_what_the_prior_leaves_unknown(fit):
    drawn, own = fit.bootstrap(400), fit.conf_int().loc["NV"]
    assert drawn.counts["separated"] == 0
    clustered = jl.fit(SEPARATED, PATIENTS, prior=cauchy, cluster=np.arange(79) % 20)
    for lower, upper in (each.conf_int().loc["NV"] for each in (drawn, clustered)):
        assert lower <= own["lower"] + 1e-9 and upper >= own["upper"] - 1e-9
    assert "far too narrow" in str(drawn.summary(method="percentile"))


def test_the_form_of_the_rows_changes_nothing(fit):
    counted = PATIENTS.groupby(["HG", "NV", "EH"]).size().reset_index(name="n")
    for other in (
        jl.fit(SEPARATED, counted, freq_weights="n", prior=cauchy),
        jl.fit(sparse.csr_array(X[:, 1:]), PATIENTS.HG, prior=cauchy),
        jl.pool([fit, fit]),
    ):
        assert [*other.coef, *other.se] == approx([*fit.coef, *fit.se])


@pytest.mark.slow
def test_optax(fit):
    found = jl.fit(SEPARATED, PATIENTS, prior=cauchy, solver=optax.lbfgs())
    assert [*found.coef, *found.se] == approx([*fit.coef, *fit.se], rel=1e-5)


def test_fixed_and_bounded_coefficients():
    held = jl.fit(SEPARATED, PATIENTS, prior=cauchy, fixed={"EH": -1})
    mode, _ = laplace(lambda b: log_posterior(np.append(b, -1)), np.zeros(2))
    bounded = jl.fit(SEPARATED, PATIENTS, prior=cauchy, bounds={"EH": (-1, None)})
    assert [*held.coef, *bounded.coef] == approx([*mode, -1] * 2, abs=1e-5)
    assert float(bounded.log_density([1, 1, 1])) == approx(log_posterior(np.ones(3)))
    assert bounded.log_density([1, 1, -2]) == -np.inf
    assert float(held.log_density([1, 1, 1])) == approx(log_posterior(np.array([1, 1, -1])) - 2)


def test_a_prior_on_a_range_needs_bounds():
    options = {"prior": lambda b: stats.gamma.logpdf(b["lwt"], 3)}
    with pytest.raises(jl.ConvergenceError, match="bounds="):
        jl.fit("low ~ lwt", BIRTHS, **options)
    assert jl.fit("low ~ lwt", BIRTHS, bounds={"lwt": (0, None)}, **options).coef["lwt"] > 0


def test_saving(fit, tmp_path):
    fit.save(tmp_path / "model.json")
    thawed = pickle.loads(pickle.dumps(fit))
    assert str(jl.load(tmp_path / "model.json")) == str(thawed) == str(fit)
    assert float(thawed.log_density(np.ones(3))) == approx(log_posterior(np.ones(3)))


def test_forest_plot_names_both_intervals(fit):
    ax = jl.plots.forest(fit.bootstrap(100), ax=Figure().subplots())
    legend = ax.get_legend() or ax.figure.legends[0]
    assert re.search("Laplace.*BCa", " ".join(text.get_text() for text in legend.get_texts()))


def test_command_line(fit, capsys):
    command = ["fit", str(Path(jl.__file__).parent / "datasets/endometrial.csv"), SEPARATED]
    assert main(command) != 0 and "--prior cauchy" in capsys.readouterr().err
    assert main([*command, "--prior", "cauchy", "--format", "json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["coef"] == approx(fit.coef.to_dict()) and found["interval"] == "laplace"
    assert main([*command, "--prior-scale", "1"]) != 0
    assert "needs --prior" in capsys.readouterr().err
    assert main(["table", *command[1:]]) != 0 and "--prior" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": "cauchy"}, "must be a function"),
        ({"prior": lambda b: -(b["NB"] ** 2)}, "no coefficient named 'NB'"),
        ({"prior": lambda b: -(b.slopes**2)}, "must return a scalar"),
        ({"prior": lambda b: b["NV"] ** 2}, "change its sign"),
        ({"prior": lambda b: stats.norm.pdf(b["NV"])}, "use logpdf"),
        ({"penalty": jl.Firth()}, "cannot go with a penalty"),
        ({"penalty": jl.L2(0.1)}, "cannot go with a penalty"),
        ({"sampling_weights": "EH"}, "Leave out prior="),
        ({"loss": "probit", "information": "expected"}, "Leave out information="),
    ],
)
def test_refusals(options, message):
    with pytest.raises(jl.DataError, match=message):
        jl.fit(SEPARATED, PATIENTS, **{"prior": cauchy} | options)


def test_what_needs_maximum_likelihood_is_refused(fit):
    for asked in (fit.lr_tests, lambda: fit.aic, lambda: fit.compare(jl.fit("HG ~ EH", PATIENTS))):
        with pytest.raises(jl.DataError, match="with a prior"):
            asked()
    for function in (jl.fit_many, jl.fit_path, jl.odds_ratio_table):
        with pytest.raises(jl.DataError, match="takes no prior="):
            function(SEPARATED, PATIENTS, prior=cauchy)
    with pytest.raises(jl.DataError, match="priors"):
        jl.pool([fit, jl.fit(SEPARATED, PATIENTS, prior=lambda b: 2 * cauchy(b))])


@pytest.mark.parametrize("prior", [lambda b: -(b["EH"] ** 2), lambda b: -jnp.exp(-b["NV"])])
def test_a_prior_that_leaves_a_term_free_leaves_it_separated(prior):
    with pytest.raises(jl.SeparationError, match="falls on both sides"):
        jl.fit(SEPARATED, PATIENTS, prior=prior)


def test_log_density_can_be_transformed(fit):
    points = np.random.default_rng(0).normal(size=(4, 3))
    assert np.asarray(jax.jit(jax.vmap(fit.log_density))(points)) == approx(log_posterior(points))
    hessian = jax.hessian(fit.log_density)(points[0])
    assert np.asarray(hessian) == approx(approx_hess3(points[0], log_posterior, 1e-3), rel=1e-4)
    with pytest.raises(jl.DataError, match="shape of coef"):
        fit.log_density(np.zeros(2))


@pytest.mark.parametrize("penalty", [None, jl.L2(0.1, standardize=True), jl.Firth()])
def test_log_density_peaks_at_any_estimate(penalty):
    fit = jl.fit("low ~ smoke + age", BIRTHS, penalty=penalty)
    assert np.asarray(jax.grad(fit.log_density)(fit.coef.to_numpy())) == approx([0] * 3, abs=1e-3)


def test_log_density_says_what_it_leaves_out():
    with pytest.warns(jl.DataWarning, match="no clusters"):
        _ = jl.fit("low ~ smoke", BIRTHS, cluster="age").log_density
    with pytest.raises(jl.DataError, match="Sampling weights"):
        _ = jl.fit("low ~ smoke", BIRTHS, sampling_weights="age").log_density


@pytest.mark.slow
def test_the_manual_s_sampler_finds_the_posterior(fit):
    page = (Path(__file__).parents[2] / "docs/priors.md").read_text("utf-8")
    names = {"fit": fit, "jax": jax, "jnp": jnp, "np": np}
    exec(re.search(r"import blackjax.*?(?=```)", page, re.S)[0], names)

    # By a grid, with the long tail of NV reached through a tangent.
    angles, others = np.linspace(-0.8, np.pi / 2, 401)[:-1], np.mgrid[-2:9:60j, -7:1:60j]
    effects = 2.5 * np.tan(angles)
    heights = [logsumexp(log_posterior(np.insert(others, 1, b, axis=0).T)) for b in effects]
    weights = np.exp(heights) / np.cos(angles) ** 2
    shares = (np.cumsum(weights) - weights / 2) / weights.sum()
    for share, error in ((0.025, 0.015), (0.5, 0.06)):
        below = np.mean(names["draws"]["NV"] < np.interp(share, shares, effects))
        assert below == approx(share, abs=error)
