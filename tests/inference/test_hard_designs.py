"""Defaults under many terms, overdispersion and crossed clusters, against plain formulas."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse, stats
from scipy.special import expit, ndtr

import jaxlogit as jl
from jaxlogit.fitting import method

RNG = np.random.default_rng(7)
X = RNG.normal(size=(200, 24))
Y = (RNG.random(200) < expit(X[:, :5].sum(axis=1))) * 1
DESIGN = np.column_stack([np.ones(200), X])


def adjusted_scoring(design, y, link):
    """Kosmidis and Firth's (2009) iteration: the estimate and its errors."""
    b = np.zeros(design.shape[1])
    for _ in range(300):
        z = design @ b
        p = link(z)
        slope, bend = (p * (1 - p), 1 - 2 * p) if link is expit else (stats.norm.pdf(z), -z)
        w = slope**2 / (p * (1 - p))
        covariance = np.linalg.inv(design.T * w @ design)
        leverage = w * np.vecdot(design @ covariance, design)
        b = b + covariance @ design.T @ (w * (y - p) / slope + leverage * bend / 2)
    return b, np.sqrt(np.diag(covariance))


def test_with_many_terms_the_defaults_are_about_firths_estimate():
    fit, (b, se) = jl.fit(X, Y), adjusted_scoring(DESIGN, Y, expit)
    limits = b[:, None] + np.outer(se, stats.norm.ppf([0.025, 0.975]))
    assert_allclose(fit.conf_int(), limits, atol=1e-6)
    assert_allclose(np.log(fit.odds_ratios()), np.c_[b, limits][1:], atol=1e-6)
    assert_allclose(fit.p_values, 2 * ndtr(-abs(b / se)), 1e-5)
    assert_allclose(fit.wald_tests()["statistic"], (b / se)[1:] ** 2, 1e-5)
    assert_allclose(fit.contrast({"x0": 1})[["lower", "upper"]], limits[[1]], atol=1e-6)
    assert_allclose(fit.summary().table[["reduced_coef", "reduced_se"]], np.c_[b, se], atol=1e-6)
    assert "bias-reduced" in str(fit)
    assert_allclose(fit.predict_interval(X[:3])["probability"], fit.predict_proba(X[:3]))


def test_coef_and_the_wald_method_stay_with_maximum_likelihood():
    fit, peer = jl.fit(X, Y), sm.Logit(Y, DESIGN).fit(disp=False, tol=1e-12)
    assert_allclose([fit.coef, fit.se], [peer.params, peer.bse], 1e-6)
    assert_allclose(fit.conf_int("wald"), peer.conf_int(), 1e-6)
    assert_allclose(fit.summary("wald").table["p"], peer.pvalues, 1e-5)
    assert_allclose(fit.wald_tests("wald")["p"], peer.pvalues[1:], 1e-5)
    assert "reduced" not in str(fit.summary("wald"))


def test_probit_gets_its_own_adjustment():
    fit, (b, se) = jl.fit(X, Y, loss="probit"), adjusted_scoring(DESIGN, Y, ndtr)
    assert np.max(abs(fit.coef - b) / se) > 0.5
    assert_allclose(fit.conf_int().mean(axis=1), b, atol=1e-6)


def test_on_much_data_a_few_random_directions_find_the_bias(monkeypatch):
    monkeypatch.setattr(method, "bias_probes", lambda n_rows, size: 16)
    b, se = adjusted_scoring(DESIGN, Y, expit)
    centres = jl.fit(X, Y, loss="softmax").conf_int().mean(axis=1)
    assert np.max(abs(centres - b) / se) < 0.1


@pytest.mark.parametrize("form", ["softmax", "sparse", "repeats"])
def test_other_forms_of_the_model_agree(form):
    repeats = 1 + (np.arange(200) % 9 == 0)
    expected = jl.fit(X, Y, freq_weights=repeats).conf_int().to_numpy()
    if form == "repeats":
        fit = jl.fit(X.repeat(repeats, axis=0), Y.repeat(repeats))
    elif form == "sparse":
        fit = jl.fit(sparse.csr_array(X), Y, freq_weights=repeats)
    else:
        fit = jl.fit(X, Y, freq_weights=repeats, loss="softmax")
    assert_allclose(fit.conf_int(), expected, atol=1e-4)


@pytest.mark.slow
def test_a_factor_of_many_levels_is_reduced_too():
    rng, level = np.random.default_rng(1), np.arange(2400) // 20
    x = rng.normal(size=2400)
    y = (rng.random(2400) < expit(x)) * 1
    fit = jl.fit("y ~ C(level) + x", pd.DataFrame({"y": y, "x": x, "level": level}))
    assert fit._fitted.solved.problem.method.levels
    design = np.c_[np.ones(2400), np.eye(120)[level][:, 1:], x]
    assert_allclose(fit.conf_int().mean(axis=1), adjusted_scoring(design, y, expit)[0], atol=1e-6)


def test_stored_and_pooled_fits_keep_the_reduced_intervals(tmp_path):
    fit = jl.fit(X, Y)
    thawed = pickle.loads(pickle.dumps(fit))
    fit.save(tmp_path / "model.json")
    for other in (thawed, jl.load(tmp_path / "model.json"), jl.pool([fit, fit])):
        assert_allclose(other.odds_ratios()["odds_ratio"], fit.odds_ratios()["odds_ratio"])


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("birthwt", "low ~ age + lwt + race + smoke + ptl + ht + ui"),
        ("esoph", "cbind(ncases, n - ncases) ~ agegp + alcgp + tobgp"),
    ],
    ids=["birthwt", "esoph"],
)
def test_ordinary_data_keep_rs_intervals(name, formula):
    fit = jl.fit(formula, getattr(jl.datasets, name)())
    assert fit.conf_int().equals(fit.conf_int("wald"))
    assert list(fit.lr_tests()) == ["chi2", "df", "p"]
    assert "biased" not in str(fit.summary("profile"))


def test_with_many_terms_a_likelihood_ratio_is_barndorff_nielsens():
    large, small = (sm.Logit(Y, own).fit(disp=False, tol=1e-12) for own in (DESIGN, DESIGN[:, :-1]))
    r = np.sqrt(2 * (large.llf - small.llf))
    determinants = np.linalg.det(small.cov_params()) / np.linalg.det(large.cov_params())
    r_star = r + np.log(abs(large.params[-1]) * np.sqrt(determinants) / r) / r
    fit = jl.fit(X, Y)
    for test in (fit.lr_tests().iloc[-1], fit.compare(jl.fit(X[:, :-1], Y))):
        expected = [r**2, r_star**2, 2 * ndtr(-abs(r_star))]
        assert_allclose(test[["chi2", "adjusted_chi2", "p"]], expected, 1e-5)
    assert "may cover too seldom" in str(fit.summary("profile"))


@pytest.mark.parametrize(("n_rows", "is_adjusted"), [(150, True), (200, False)])
def test_many_terms_of_noise_have_no_bias_but_need_adjusted_tests(n_rows, is_adjusted):
    fit = jl.fit(X[:n_rows, 10:21], Y[:n_rows])
    assert "reduced" not in str(fit)
    assert ("adjusted_chi2" in fit.lr_tests()) == is_adjusted


def test_a_ratio_test_of_many_levels_is_skovgaards():
    """In a one-way table the score statistic is Pearson's, and the information is diagonal."""
    events = np.array([1, 3, 9, 7, 8, 6, 5, 9])
    shares, overall = events / 10, events.sum() / 80
    counts, expected = np.r_[events, 10 - events], np.repeat([overall, 1 - overall], 8) * 10
    rise, pearson = (stats.power_divergence(counts, expected, lambda_=k)[0] for k in (0, 1))
    gradient = np.log(shares / (1 - shares)) @ (events - 10 * overall)
    informations = np.prod(overall * (1 - overall) / (shares * (1 - shares)))
    gamma = pearson**3.5 / (rise**2.5 * gradient) * np.sqrt(informations)
    table = pd.DataFrame({"level": list("abcdefgh"), "y": events, "n": 10})
    test = jl.fit("y ~ level", table, trials="n").lr_tests().loc["level"]
    assert test["adjusted_chi2"] == pytest.approx(rise * (1 - np.log(gamma) / rise) ** 2)


WIDE = pd.DataFrame(X[:, :14]).add_prefix("x").assign(y=Y, f=np.arange(200) % 4)
WIDE["grade"] = np.digitize(
    X[:, :5].sum(axis=1) + np.random.default_rng(0).logistic(size=200), [-1, 1]
)
WIDE["twin"], WIDE["set"] = WIDE.x0 + WIDE.x1, np.arange(200) // 5
TERMS = " + ".join(WIDE.columns[:14])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxlogit.DataWarning")
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        (f"y ~ {TERMS} + twin + offset(x2 / 3)", {"loss": "probit", "fixed": {"x3": 1}}),
        (f"grade ~ {TERMS}", {"loss": "softmax"}),
        (f"grade ~ {TERMS} + twin", {"loss": "ordinal"}),
        (f"y ~ {TERMS} + set", {"loss": "conditional", "within": "set"}),
    ],
    ids=["probit", "softmax", "ordinal", "conditional"],
)
def test_comparing_fits_adjusts_as_dropping_a_term_does(formula, options):
    small, large = (jl.fit(formula + more, WIDE, **options) for more in ("", " + C(f)"))
    test = large.compare(small)
    assert test["adjusted_chi2"] < test["chi2"]
    assert_allclose(test, large.lr_tests().loc["C(f)"], 1e-5)


@pytest.mark.slow
def test_parallel_tests_are_adjusted_too():
    fit = jl.fit(f"grade ~ {TERMS}", WIDE, loss="ordinal")
    wider = jl.fit(f"grade ~ {TERMS}", WIDE, loss="ordinal", nonparallel=["x1"])
    assert_allclose(fit.parallel_tests().loc["x1"], wider.compare(fit), 1e-5)


DOSES = pd.DataFrame({"x": np.linspace(-1, 1, 16), "n": RNG.integers(20, 80, 16)})
DOSES["y"] = RNG.binomial(DOSES.n, expit(DOSES.x + RNG.normal(size=16)))
DOSE_DESIGN = np.c_[np.ones(16), DOSES.x]
BINOMIAL = sm.GLM(np.c_[DOSES.y, DOSES.n - DOSES.y], DOSE_DESIGN, sm.families.Binomial()).fit()
PHI = BINOMIAL.pearson_chi2 / 14


def sandwich_of_rows(power):
    p, bread = BINOMIAL.fittedvalues, BINOMIAL.cov_params()
    leverage = DOSES.n * p * (1 - p) * np.vecdot(DOSE_DESIGN @ bread, DOSE_DESIGN)
    residuals = ((DOSES.y - DOSES.n * p) / (1 - leverage) ** power).to_numpy()
    return np.linalg.norm(residuals[:, None] * DOSE_DESIGN @ bread, axis=0)


def test_quasi_scales_errors_tests_and_profiles_by_pearsons_dispersion():
    fit = jl.fit("y ~ x", DOSES, trials="n", cov="quasi")
    assert_allclose(fit.se, BINOMIAL.bse * np.sqrt(PHI), 1e-6)
    assert_allclose(fit.df, 14)
    p = stats.f.sf((BINOMIAL.null_deviance - BINOMIAL.deviance) / PHI, 1, 14)
    assert fit.lr_tests().loc["x", "p"] == pytest.approx(p)
    assert fit.compare(jl.fit("y ~ 1", DOSES, trials="n"))["p"] == pytest.approx(p)
    upper = fit.conf_int("profile").loc["x", "upper"]
    rise = jl.fit("y ~ x", DOSES, trials="n", fixed={"x": upper}).deviance - fit.deviance
    assert rise / PHI == pytest.approx(stats.f.ppf(0.95, 1, 14), rel=1e-4)


def test_quasi_poisson():
    peer = sm.GLM(DOSES.y, DOSE_DESIGN, sm.families.Poisson()).fit(scale="X2")
    assert_allclose(jl.fit("y ~ x", DOSES, loss="poisson", cov="quasi").se, peer.bse, 1e-6)


@pytest.mark.parametrize("options", [{"cluster": "n"}, {"sampling_weights": "n"}])
def test_quasi_is_refused_where_it_would_ignore_the_design(options):
    with pytest.raises(jl.DataError, match="would be wrong"):
        jl.fit("y ~ x", DOSES, trials="n", cov="quasi", **options)


def test_the_default_allows_for_overdispersion_and_says_so(tmp_path):
    fit = jl.fit("y ~ x", DOSES, trials="n")
    larger = np.maximum(BINOMIAL.bse * np.sqrt(PHI), sandwich_of_rows(1))
    assert np.all((fit.se >= larger * 0.999999) & (fit.se < larger * 1.15))
    assert "overdispersion" in str(fit)
    assert_allclose(jl.fit("y ~ x", DOSES, trials="n", cov="model").se, BINOMIAL.bse, 1e-6)
    assert fit.bootstrap(300).coef["x"].std() > sandwich_of_rows(0)[1] > 1.3 * BINOMIAL.bse[1]
    with pytest.raises(jl.DataError, match="overdispersion"):
        fit.bootstrap(10, kind="parametric")
    fit.save(tmp_path / "model.json")
    assert str(jl.load(tmp_path / "model.json")) == str(fit)


def test_binomial_counts_keep_the_models_errors():
    data = DOSES.assign(y=np.random.default_rng(0).binomial(DOSES.n, expit(DOSES.x)))
    default, named = (jl.fit("y ~ x", data, trials="n", cov=cov) for cov in (None, "model"))
    assert str(default) == str(named)


@pytest.mark.parametrize(
    ("n_rows", "gap", "is_allowed_for"), [(8, 4, True), (8, 3, False), (4, 4, False)]
)
def test_a_large_dispersion_counts_before_it_is_significant(n_rows, gap, is_allowed_for):
    """Every count is `gap` from its fitted 20, whose variance is 10."""
    table = pd.DataFrame({"y": 20 + gap * (-1) ** np.arange(n_rows), "n": 40, "study": 0})
    df = n_rows - 1
    assert stats.chi2.sf(n_rows * gap**2 / 10, df) > 0.05
    se = np.sqrt(n_rows * gap**2 / 10 / df) if is_allowed_for else 1
    fit = jl.fit("y ~ 1", table, trials="n")
    assert ("seem to vary" in str(fit)) == is_allowed_for
    # The jackknife's error is the larger, by the root of n/(n − 1).
    se *= np.sqrt((n_rows / df if is_allowed_for else 1) / (10 * n_rows))
    assert_allclose(fit.se, se)
    assert_allclose(jl.fit_many("y ~ 1", table, trials="n", by="study").se, se)


SAMPLED = DOSES.assign(w=1 + np.arange(16) % 3, stratum=np.arange(16) % 2, row=np.arange(16))


@pytest.mark.parametrize("design", [{}, {"strata": "stratum"}], ids=["weights", "strata"])
def test_a_sample_of_overdispersed_rows_takes_them_as_its_units(design, tmp_path):
    options = design | {"trials": "n", "sampling_weights": "w"}
    fit, by_row = (jl.fit("y ~ x", SAMPLED, cluster=c, **options) for c in (None, "row"))
    assert np.all((fit.se >= by_row.se * 0.999999) & (fit.se < by_row.se * 1.4))
    assert_allclose(fit.df, by_row.df)
    assert_allclose(fit.bootstrap(20).coef, by_row.bootstrap(20).coef)
    fit.save(tmp_path / "model.json")
    assert "whole rows" in str(jl.load(tmp_path / "model.json"))

    binomial = SAMPLED.assign(y=np.round(SAMPLED.n * expit(SAMPLED.x)))
    assert "whole rows" not in str(jl.fit("y ~ x", binomial, **options))


@pytest.mark.parametrize(
    "design", [{"strata": "row"}, {"strata": "stratum", "fpc": "size"}], ids=str
)
def test_a_survey_that_drew_trials_keeps_them_as_its_units(design):
    table = SAMPLED.assign(size=5000)
    trials = table.loc[table.index.repeat(table.n)].reset_index(drop=True)
    trials["y"] = trials.groupby("row").cumcount() < trials.y
    assert_allclose(
        jl.fit("y ~ x", table, trials="n", **design).se, jl.fit("y ~ x", trials, **design).se
    )


def test_a_penalised_fit_resamples_overdispersed_rows_whole():
    fit, by_row = (
        jl.fit("y ~ x", SAMPLED, trials="n", penalty=jl.L2(0.01), cluster=c) for c in (None, "row")
    )
    assert_allclose(fit.bootstrap(20).coef, by_row.bootstrap(20).coef)
    assert_allclose(fit.validate(20), by_row.validate(20))
    with pytest.raises(jl.DataError, match="overdispersion"):
        fit.bootstrap(10, kind="parametric")

    # The misfit that a strong penalty causes is no overdispersion.
    binomial = SAMPLED.assign(y=np.round(SAMPLED.n * expit(2 * SAMPLED.x)))
    shrunk = jl.fit("y ~ x", binomial, trials="n", penalty=jl.L2(10))
    assert "whole rows" not in str(shrunk.bootstrap(5).summary())


@pytest.mark.parametrize(("cov", "power"), [("HC0", 0), ("CR2", 0.5), ("CR3", 1)])
def test_a_named_sandwich_takes_the_row_as_its_unit(cov, power):
    assert_allclose(jl.fit("y ~ x", DOSES, trials="n", cov=cov).se, sandwich_of_rows(power), 1e-6)


ROW = np.arange(600)
ANSWERS = pd.DataFrame({"subject": ROW // 30, "item": ROW % 30, "lesson": ROW // 10})
ANSWERS["x"] = RNG.normal(size=20)[ANSWERS.subject] + RNG.normal(size=30)[ANSWERS.item]
SHARED = RNG.normal(size=20)[ANSWERS.subject] + RNG.normal(size=30)[ANSWERS.item]
ANSWERS["y"] = (RNG.random(600) < expit(0.4 * ANSWERS.x + 1.5 * SHARED)) * 1


def clustered(cluster, **options):
    return jl.fit("y ~ x", ANSWERS, cluster=cluster, **options)


def test_crossed_clusters_add_each_sandwich_and_take_away_their_intersection():
    kinds = ("subject", "item", "subject:item")
    a, b, both = (clustered(kind, cov="HC0").cov for kind in kinds)
    assert_allclose(clustered(["subject", "item"], cov="HC0").cov, a + b - both, 1e-8)

    fit, singles = clustered(["item", "subject"]), [clustered(kind) for kind in kinds[:2]]
    assert all(np.all(fit.se > single.se) for single in singles)
    assert_allclose(fit.df, np.minimum(*(single.df for single in singles)))
    assert "20 clusters crossed with 30" in str(fit)
    assert str(pickle.loads(pickle.dumps(fit))) == str(fit)


def test_a_nested_cluster_adds_nothing():
    nested, outer = clustered(["lesson", "subject"]), clustered("subject")
    assert_allclose(nested.se, outer.se)
    assert_allclose(nested.bootstrap(5).coef, outer.bootstrap(5).coef)


def test_in_a_survey_the_first_stage_counts():
    stages, first = (clustered(kind, cov="survey") for kind in (["subject", "item"], "subject"))
    assert_allclose(stages.se, first.se)


def test_a_bootstrap_of_crossed_clusters_asks_for_one():
    fit = clustered(["subject", "item"])
    with pytest.raises(jl.DataError, match="name one in cluster="):
        fit.bootstrap(5)
    assert_allclose(fit.bootstrap(5, cluster="item").coef, clustered("item").bootstrap(5).coef)


def test_a_redundant_column_names_what_it_is_tied_to():
    data = ANSWERS.assign(group=ANSWERS.subject // 5, late=ANSWERS.subject // 10)
    with pytest.warns(jl.DataWarning, match="from those of 'late'"):
        jl.fit("y ~ x + late + C(group)", data)


@pytest.mark.parametrize(
    "options",
    [
        {"trials": "n"},
        {"trials": "n", "loss": "probit", "freq_weights": "copies"},
        {"loss": "poisson"},
    ],
    ids=str,
)
def test_many_fits_have_the_errors_of_single_ones(options):
    binomial = DOSES.assign(y=np.random.default_rng(0).binomial(DOSES.n, expit(DOSES.x)))
    parts = [DOSES, binomial, binomial[:11], DOSES[:13]]
    parts = [part.assign(copies=1 + part.index % 2) for part in parts]
    both = pd.concat([part.assign(study=k) for k, part in enumerate(parts)], ignore_index=True)
    many = jl.fit_many("y ~ x", both, by="study", **options)
    singles = [jl.fit("y ~ x", part, **options) for part in parts]
    assert_allclose(many.se, [fit.se for fit in singles], 1e-6)
    assert_allclose(many.p_values, [fit.p_values for fit in singles], 1e-4)


def test_many_fits_leave_walds_test_where_a_single_fit_does():
    rng = np.random.default_rng(3)
    stack = rng.normal(size=(8, 300, 19))
    y = rng.random((8, 300)) < expit(stack[..., :4].sum(axis=2) * np.linspace(0, 1.5, 8)[:, None])
    is_reduced = ["reduced" in str(jl.fit(*pair)) for pair in zip(stack, y, strict=True)]
    assert 0 < sum(is_reduced) < 8
    assert (jl.fit_many(stack, y).methods == "firth").all(axis=1).tolist() == is_reduced


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "options"),
    [("y ~ x + (1 | g)", {}), ("y ~ x", {"loss": "conditional", "within": "g"})],
    ids=["mixed", "conditional"],
)
def test_overdispersion_within_groups_is_allowed_for(formula, options):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=60), "g": np.arange(60) // 4, "n": 25})
    z = 0.3 * data.x + rng.normal(size=15)[data.g]
    plain, spread = (
        data.assign(y=rng.binomial(25, expit(z + e))) for e in (0, rng.normal(size=60))
    )
    assert "overdispers" not in str(jl.fit(formula, plain, trials="n", **options))
    fit, robust = (jl.fit(formula, spread, trials="n", cov=c, **options) for c in (None, "CR2"))
    assert "overdispersion" in str(fit)
    assert_allclose(fit.se, robust.se)


@pytest.mark.slow
def test_a_smaller_model_may_be_overdispersed_for_want_of_the_tested_term():
    def compared(**options):
        formulas = (f"incidence ~ {terms} + (1 | herd)" for terms in ("1", "period"))
        small, large = (jl.fit(f, jl.datasets.cbpp(), trials="size", **options) for f in formulas)
        return "overdispersion" in str(small), large.compare(small)["chi2"]

    assert compared() == (True, pytest.approx(compared(cov="model")[1]))


def test_a_statistic_sees_the_copies_of_nested_clusters_apart():
    def sizes(rows):
        return [rows.groupby(name).size().max() for name in ("subject", "lesson")]

    for cluster in (["subject", "lesson"], ["lesson", "subject"]):
        assert (jl.bootstrap(sizes, ANSWERS, 5, cluster=cluster).values == [30, 10]).all(axis=None)


def test_a_path_asks_which_of_two_crossed_clusters_to_keep_whole():
    options = {"cluster": ["subject", "item"], "alphas": 3}
    with pytest.raises(jl.DataError, match="groups="):
        jl.fit_path("y ~ x", ANSWERS, **options)
    assert jl.fit_path("y ~ x", ANSWERS, groups="subject", **options).fold_scores.shape == (3, 5)
