"""Each member of `jl.fit_many` is what `jl.fit` gives, or is marked."""

import numpy as np
import pandas as pd
import pytest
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
    np.testing.assert_allclose(fits.p_values.loc[3], fit.p_values, 1e-6)
    np.testing.assert_allclose(
        fits.conf_int(level=0.9).loc[3], fit.conf_int(level=0.9).T.stack(), 1e-6
    )
    if not options:
        np.testing.assert_allclose(fits.odds_ratios().loc[3], fit.odds_ratios().T.stack(), 1e-6)


def test_firth_fits_give_wald_intervals_only_on_request():
    fits = jl.fit_many(XS, YS, penalty=jl.Firth())
    with pytest.raises(jl.DataError, match="profile"):
        fits.conf_int()
    expected = jl.fit(XS[0], YS[0], penalty=jl.Firth()).conf_int("wald")["upper"]
    np.testing.assert_allclose(fits.conf_int("wald")["upper"].loc[0], expected, 1e-6)
