"""Each member of `jl.fit_many` is what `jl.fit` gives, or is marked."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize_scalar
from scipy.stats import chi2
from support import simulate, textbook_newton

import jaxlogit as jl
from jaxlogit.core.status import Status

XS, YS = (np.stack(part) for part in zip(*(simulate(60, 3, s) for s in range(5)), strict=True))
COUNTS = np.random.default_rng(0).integers(1, 4, size=YS.shape)


@pytest.mark.parametrize("batched", ["X", "y", "weights", "X y weights"])
def test_any_argument_may_hold_the_batch(batched):
    stacks = {"X": XS, "y": YS, "weights": COUNTS}
    X, y, w = (stack if name in batched else stack[0] for name, stack in stacks.items())
    fits = jl.fit_many(X, y, freq_weights=w)
    assert fits.counts["converged"] == 5
    for i in range(5):
        coef, se = textbook_newton(*(v[i * (name in batched)] for name, v in stacks.items()))
        np.testing.assert_allclose(fits.coef.iloc[i], coef, rtol=1e-8)
        np.testing.assert_allclose(fits.se.iloc[i], se, rtol=1e-7)


@pytest.mark.parametrize(
    ("y", "per_row", "options"),
    [
        (YS, {"offset": COUNTS / 3}, {"intercept": False}),
        (YS * COUNTS, {"trials": COUNTS + 1}, {"loss": jl.losses.focal()}),
        (COUNTS, {}, {"loss": "softmax", "reference": 2}),
        (YS, {}, {"penalty": jl.ElasticNet(0.05, 0.5, standardize=True), "intercept": False}),
    ],
    ids=["offset", "trials", "softmax", "penalty"],
)
def test_members_equal_single_fits(y, per_row, options):
    X = XS.copy()
    X[1, :, 1] = X[1, :, 0] + 1e-5 * X[1, :, 1]  # too collinear for the batch, so solved alone
    if "penalty" in options:
        X[2, :, 0] = 1  # it has no spread to be standardised by
    fits = jl.fit_many(X, y, **per_row, **options)
    for i in range(3):
        fit = jl.fit(X[i], y[i], **{role: v[i] for role, v in per_row.items()}, **options)
        np.testing.assert_allclose(fits.coef.iloc[i], fit.coef.to_numpy().T.ravel(), rtol=1e-6)
        if "penalty" not in options:
            np.testing.assert_allclose(fits.se.iloc[i], fit.se.to_numpy().T.ravel(), rtol=1e-6)
    if "penalty" in options:
        with pytest.raises(jl.DataError, match="no valid Wald errors"):
            _ = fits.se


def test_troubled_members_are_marked():
    X, y, weights = XS.copy(), YS.copy(), np.ones(YS.shape)
    X[0, :, 2], y[0, :3] = np.arange(60) < 3, 0
    X[1, :, 2], y[2], weights[3] = 0, 1, 0
    fits = jl.fit_many(X, y, freq_weights=weights)
    separated, deficient = Status.SEPARATED, Status.RANK_DEFICIENT
    assert list(fits.status) == [separated, deficient, separated, deficient, Status.CONVERGED]
    for i, rows, last in ((0, slice(3, None), -np.inf), (1, slice(None), np.nan)):
        coef, se = textbook_newton(X[i, rows, :2], y[i, rows])
        np.testing.assert_allclose(fits.coef.iloc[i], [*coef, last], rtol=1e-7)
        np.testing.assert_allclose(fits.se.iloc[i], [*se, np.nan], rtol=1e-7)
    assert not np.isfinite(fits.coef.iloc[2:4]).any(axis=None)
    np.testing.assert_allclose(fits.coef.iloc[4], textbook_newton(X[4], y[4])[0], rtol=1e-8)


def test_groups_of_unequal_size():
    X, y = simulate(500, 3)
    site = np.random.default_rng(0).permutation(np.repeat(["c", "a", "b"], [300, 150, 50]))
    data = pd.DataFrame(X, columns=["u", "v", "w"]).assign(y=y, site=site)
    data.loc[0, "site"] = site[0] = None
    with pytest.warns(UserWarning, match="Dropped 1 of 500"):
        fits = jl.fit_many("y ~ .", data, by="site")
    assert list(fits.coef.index) == ["a", "b", "c"]
    for name in "abc":
        coef, se = textbook_newton(X[site == name], y[site == name])
        np.testing.assert_allclose(fits.coef.loc[name], coef, rtol=1e-8)
        np.testing.assert_allclose(fits.se.loc[name], se, rtol=1e-7)


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (XS[0], YS[0], "axis of fits"),
        (XS, YS[:4], "The shapes are"),
        (XS[:0], YS[:0], "no fits"),
        (XS * [1, np.nan, 1], YS, "NaN|missing"),
        ("y ~ x", pd.DataFrame({"y": YS[0], "x": YS[1]}), "by="),
    ],
    ids=["unbatched", "lengths", "empty", "nan", "formula"],
)
def test_bad_batches_are_refused(X, y, message):
    with pytest.raises(jl.DataError, match=message):
        jl.fit_many(X, y)


@pytest.mark.parametrize(
    "options", [{}, {"loss": jl.losses.focal(), "trials": np.ones(YS.shape[1])}]
)
def test_intervals_and_p_values_are_those_of_single_fits(options):
    fits, fit = jl.fit_many(XS, YS, **options), jl.fit(XS[3], YS[3], **options)
    np.testing.assert_allclose(
        fits.conf_int("wald", 0.9).loc[3], fit.conf_int("wald", 0.9).T.stack(), 1e-6
    )
    if options:
        np.testing.assert_allclose(fits.p_values.loc[3], fit.p_values, 1e-6)
    else:  # this member is biased, so its default is Firth's
        firth = jl.fit(XS[3], YS[3], penalty=jl.Firth())
        np.testing.assert_allclose(fits.p_values.loc[3], firth.p_values, 1e-6)
        found, expected = fits.odds_ratios("wald").loc[3], fit.odds_ratios("wald").T.stack()
        np.testing.assert_allclose(found, expected, 1e-6)


def test_firth_fits_have_the_profiles_of_single_fits():
    fits, fit = jl.fit_many(XS, YS, penalty=jl.Firth()), jl.fit(XS[2], YS[2], penalty=jl.Firth())
    np.testing.assert_allclose(fits.p_values.loc[2], fit.p_values, 1e-6)
    for method in (None, "wald"):
        expected = fit.conf_int(method, 0.9).T.stack()
        np.testing.assert_allclose(fits.conf_int(method, 0.9).loc[2], expected, 1e-5)


def firth_deviance(table, slope=None):
    """−2 × the penalised log-likelihood of a 2 × 2 table at its best intercept, and that slope."""
    events, sizes = table[:, 0], table.sum(axis=1)
    if slope is None:  # Firth's penalty adds a half to each cell
        slope = np.diff(np.log((events + 0.5) / (sizes - events + 0.5)))[0]

    def deviance(intercept):
        z = intercept + np.array([0, slope])
        return -2 * ((events + 0.5) @ z - (sizes + 1) @ np.logaddexp(0, z))

    return minimize_scalar(deviance, (-4, -2), tol=1e-12).fun, slope


def test_rare_variants_get_firths_tests_and_limits():
    y, variants = np.arange(2000) < 100, np.zeros((5, 2000))
    for variant, cases in zip(variants, (12, 11, 4, 0), strict=False):
        variant[100 - cases : 112 - cases] = 1  # twelve carriers. The last variant has none
    fits = jl.fit_many(variants[:, :, None], y)
    variants[:] = 0  # the profiles wait to be asked for, but not on the caller's array
    fits = pickle.loads(pickle.dumps(fits))
    assert list(fits.methods["x0"]) == ["firth"] * 4 + ["wald"]
    assert np.isnan(fits.p_values["x0"][4]) and fits.coef["x0"][0] == np.inf
    for i, cases in enumerate((12, 11, 4, 0)):
        table = np.array([[100 - cases, 1888 + cases], [cases, 12 - cases]])
        least, slope = firth_deviance(table)
        p = chi2.sf(firth_deviance(table, 0)[0] - least, 1)
        assert fits.p_values["x0"][i] == pytest.approx(p, rel=1e-6, abs=0)
        ratio, *limits = np.log(fits.odds_ratios(level=0.99).loc[i])
        assert ratio == pytest.approx(slope)
        for limit in limits:
            assert firth_deviance(table, limit)[0] - least == pytest.approx(chi2.ppf(0.99, 1), 1e-6)
    wald = fits.conf_int("wald")["upper"]["x0"][2] - fits.coef["x0"][2]
    assert wald == pytest.approx(1.959964 * (1 / 4 + 1 / 8 + 1 / 96 + 1 / 1892) ** 0.5)


def test_a_rare_variant_beside_an_empty_column_is_profiled_alone():
    X = XS[:1].copy()
    X[0, :, 1], X[0, :, 2] = 0, (np.cumsum(YS[0]) <= 4) * YS[0]
    fits, fit = jl.fit_many(X, YS[0]), jl.fit(X[0][:, [0, 2]], YS[0], penalty=jl.Firth())
    assert fits.p_values["x2"][0] == pytest.approx(fit.p_values.iloc[2])
    np.testing.assert_allclose(fits.conf_int().loc[0][:, "x2"], fit.conf_int().iloc[2], 1e-6)
    assert np.isnan(fits.p_values["x1"][0])
