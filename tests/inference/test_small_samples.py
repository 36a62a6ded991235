"""The corrections for few clusters, uneven weights, penalties and sampled covariates."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats
from scipy.special import expit, logit
from support import simulate

import jaxlogit as jl

BACTERIA = jl.datasets.bacteria()


@pytest.mark.parametrize(
    "loss, se, df",
    [  # R's estimatr: lm_robust(se_type = "CR2") of glm's last weighted least-squares step
        (
            "logistic",
            [0.405921065175, 0.509417905914, 0.573966703061, 0.0384526949014],
            [21.476482610552, 25.094786838879, 31.544332583525, 43.8930865355398],
        ),
        (
            "probit",
            [0.235633715916, 0.297625751492, 0.320963471855, 0.0221072951917],
            [20.702019717805, 25.335538997548, 30.294695101490, 45.4066694566835],
        ),
    ],
)
def test_clusters_default_to_cr2(loss, se, df):
    fit = jl.fit("y ~ trt + week", BACTERIA, cluster="ID", loss=loss)
    assert np.c_[fit.se, fit.df] == approx(np.c_[se, df])
    assert fit.conf_int()["upper"].to_numpy() == approx(fit.coef + stats.t.ppf(0.975, df) * se)
    assert "Bell and McCaffrey" in str(fit)


@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_sampling_weights_default_to_cr2_whatever_their_unit(births, unit):
    fit = jl.fit("low ~ age + smoke", births, sampling_weights=births.lwt * unit)
    assert fit.se.tolist() == approx([0.752078104477, 0.0305893904373, 0.334873451009])  # estimatr
    X, p, w = births[["age", "smoke"]], fit.predict_proba(), births.lwt.to_numpy()
    assert np.c_[fit.se, fit.df] == approx(by_definition(X, births.low, p, np.arange(189), 0.5, w))


def by_definition(X, y, p, cluster, power, w=1.0):
    """Errors and df from the n × n hat matrix, as Bell and McCaffrey wrote them."""
    X = np.c_[np.ones(len(X)), X] * np.sqrt(w * p * (1 - p))[:, None]
    residuals, loadings = (y - p) * np.sqrt(w / (p * (1 - p))), np.linalg.pinv(X).T
    maker, members = np.eye(len(X)) - X @ loadings.T, cluster[:, None] == np.unique(cluster)
    for rows in members.T:
        values, axes = np.linalg.eigh(maker[np.ix_(rows, rows)])
        loadings[rows] = axes * values**-power @ axes.T @ loadings[rows]
    forms = [members * column[:, None] for column in loadings.T]
    leverage = 1 - np.diag(maker)
    scale = np.sqrt((w * leverage) @ members / (leverage @ members))  # each cluster's mean weight
    gammas = [(form * scale).T @ maker @ (form * scale) for form in forms]
    se = [np.linalg.norm(residuals @ form) for form in forms]
    return np.c_[se, [np.trace(gamma) ** 2 / np.sum(gamma**2) for gamma in gammas]]


@pytest.mark.parametrize(
    "cov, terms, n_clusters", [("CR2", 2, 300), ("CR3", 3, 7), ("CR2", 26, 40)]
)
@pytest.mark.parametrize("w", [None, np.resize([1.0, 2, 7], 500)])
def test_corrections_follow_their_definition(cov, terms, n_clusters, w):
    X, y = simulate(500, terms)
    cluster = (np.random.default_rng(1).random(500) ** 2 * n_clusters).astype(int)
    fit = jl.fit(X, y, cluster=cluster, cov=cov, sampling_weights=w)
    power, p = 0.5 if cov == "CR2" else 1, fit.predict_proba()
    expected = by_definition(X, y, p, cluster, power, 1 if w is None else w)
    assert np.c_[fit.se, fit.df] == approx(expected)


def test_softmax_of_two_classes_is_corrected_as_the_binary_model():
    binary, softmax = (
        jl.fit("y ~ trt + week", BACTERIA, cluster="ID", loss=loss)
        for loss in ("logistic", "softmax")
    )
    assert np.c_[softmax.se, softmax.df] == approx(np.c_[binary.se, binary.df])


def test_many_clusters_take_their_df_from_a_sample():
    x = np.arange(40_000) < 8000  # two groups of equal clusters, for which the df are Welch's
    fit = jl.fit(x[:, None], np.arange(40_000) % 8 % 3 == 0, cluster=np.arange(40_000) // 4)
    parts = np.array([1 / 2000, 1 / 8000])
    assert fit.df["x0"] == approx(parts.sum() ** 2 / np.sum(parts**2 / [1999, 7999]), rel=0.02)


def test_very_wide_models_pair_only_the_clusters_that_matter():
    rng, g = np.random.default_rng(0), np.arange(1800) % 100
    X, y = np.c_[np.eye(100)[g][:, 1:], rng.normal(size=1800)], np.arange(1800) // 100 % 2
    fit = jl.fit(X, y, cov="CR2")
    assert fit.df.to_numpy() == approx(df_of_single_rows(X, fit.predict_proba()), rel=0.02)


def df_of_single_rows(X, p):
    """Bell and McCaffrey's, from the whole matrix of residuals."""
    X = np.c_[np.ones(len(X)), X] * np.sqrt(p * (1 - p))[:, None]
    effects = X @ np.linalg.inv(X.T @ X)
    residual = np.eye(len(X)) - effects @ X.T
    squares = effects**2 / np.diag(residual)[:, None]
    return (np.diag(residual) @ squares) ** 2 / np.sum(squares * (residual**2 @ squares), axis=0)


def test_what_single_clusters_determine_has_no_error():
    X, y = simulate(120, 1)
    data = pd.DataFrame({"x": X[:, 0], "y": y, "site": np.repeat(list("abcdef"), 20)})
    fit = jl.fit("y ~ site + x", data, cluster="site")
    assert fit.p_values.drop("x").isna().all()
    assert fit.wald_tests()["p"].isna().tolist() == [True, False]
    assert fit.bootstrap(50).conf_int().drop("x").isna().all(axis=None)


def test_several_columns_make_one_cluster():
    data = BACTERIA.assign(letter=BACTERIA.ID.str[0], number=BACTERIA.ID.str[1:])
    one, other = (jl.fit("y ~ week", data, cluster=c) for c in ("ID", "letter:number"))
    assert other.se.tolist() == approx(one.se.tolist())


def test_each_weighted_trial_is_a_unit():
    cells = pd.DataFrame({"t": [0, 1, 2], "y": [10, 12, 19], "n": 40, "w": [1.0, 3, 2]})
    rows = cells.loc[cells.index.repeat(40)].assign(y=lambda d: np.tile(range(40), 3) < d.y)
    one = jl.fit("y ~ t", rows, sampling_weights="w")
    other = jl.fit("y ~ t", cells, trials="n", sampling_weights="w")
    assert np.c_[other.se, other.df] == approx(np.c_[one.se, one.df])


def test_risks_and_slopes_count_the_sampling_of_the_covariates(births):
    fit = jl.fit("low ~ smoke + lwt", births)
    b, p = fit.coef, fit.predict_proba()
    each = np.diff(
        [expit(b["Intercept"] + v * b["smoke"] + b["lwt"] * births.lwt) for v in (0, 1)], axis=0
    )
    for by_row, find in (
        (each[0], lambda **options: fit.risks("smoke", **options).differences),
        (b["lwt"] * p * (1 - p), lambda **options: fit.marginal_effects("lwt", **options)),
    ):
        fixed = find(fixed_covariates=True)["se"].item()
        assert find()["se"].item() == approx(np.hypot(fixed, stats.sem(by_row)))


def test_a_resampled_risk_is_over_the_resampled_rows():
    X, y = simulate(80, 2)
    indices = np.random.default_rng(0).integers(0, 80, (100, 80))
    boot = jl.fit(X, y).bootstrap(indices=indices)
    b = boot.coef.to_numpy()
    risks = logit(expit(b[:, :1] + b[:, 2:] * X[indices, 1]).mean(axis=1))
    found = boot.risks("x0", [0, 1], method="percentile").risks.iloc[0]
    assert found[["lower", "upper"]].tolist() == approx(expit(np.percentile(risks, [2.5, 97.5])))


def test_the_bootstrap_of_a_firth_fit_names_the_profile(births):
    boot = jl.fit("low ~ smoke", births, penalty=jl.Firth()).bootstrap(50)
    with pytest.raises(jl.DataError, match="profile"):
        boot.conf_int()
    assert np.isfinite(boot.conf_int("percentile")).all(axis=None)


def test_a_lasso_is_debiased_or_gives_how_often_terms_are_kept():
    X, y = simulate(200, 4)
    boot = jl.fit(X, y, penalty=jl.L1(0.05)).bootstrap(30)
    assert boot.conf_int().to_numpy() == approx(jl.fit(X, y, penalty=jl.Firth()).conf_int("wald"))
    wide = jl.fit(*simulate(30, 40), penalty=jl.L1(0.1)).bootstrap(10)
    with pytest.raises(jl.DataError, match="selection_frequency"):
        wide.conf_int()
    assert wide.selection_frequency.tolist() == (wide.coef != 0).mean().tolist()


def test_validation_scores_only_unseen_groups():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(40), 10)
    X, noise = rng.normal(size=(40, 10))[groups], (rng.random(40) < 0.5)[groups]
    fit = jl.fit_path(X, noise, l1_ratio=0, alphas=[0.1], groups=groups).fit
    assert fit.validate(100).loc["auc", "corrected"] < 0.7


def test_cooks_distance_ignores_the_unit_of_the_weights(births):
    plain = jl.fit("low ~ age", births).influence().table
    weighted = jl.fit("low ~ age", births, sampling_weights=np.full(189, 250.0)).influence().table
    assert weighted.to_numpy() == approx(plain.to_numpy())


def test_a_saved_wide_model_keeps_its_df_but_nothing_of_each_row(tmp_path):
    def saved(n):
        X, y = simulate(n, 24)
        data = pd.DataFrame(X).add_prefix("x").assign(y=y, w=np.resize([1.0, 3], n))
        fit = jl.fit("y ~ . - x0 + bs(x0, df=3)", data, sampling_weights="w")
        fit.save(path := tmp_path / f"{n}.json")
        return fit, jl.load(path), path.stat().st_size

    (fit, loaded, size), (*_, larger) = saved(300), saved(900)
    assert str(loaded) == str(fit)
    assert loaded.contrast({"x1": 1, "x2": 1})["df"].item() == approx(fit.df[["x1", "x2"]].min())
    assert larger < 1.05 * size
