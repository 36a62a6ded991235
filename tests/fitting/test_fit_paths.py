"""`jl.fit_path` against separate fits, and its cross-validation against explicit refits."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn import metrics
from support import simulate

import jaxlogit as jl
from jaxlogit.data.blocks import Block
from jaxlogit.evaluation import folds

X, Y = simulate(150, 3, strength=1.5)
X = X * [1, 30, 0.1] + [0, 500, 0]
FOLD = np.arange(150) % 7 % 3  # of unequal sizes
GRADE = np.where(np.arange(150) % 4 == 0, 2, Y)


@pytest.mark.parametrize(("l1_ratio", "standardize"), [(1, False), (0.5, True)])
def test_the_path_starts_where_the_last_slope_vanishes(l1_ratio, standardize):
    path = jl.fit_path(X, Y, l1_ratio=l1_ratio, standardize=standardize, alphas=6, cv=3)
    pull = np.abs((Y - Y.mean()) @ X / len(Y) / (X.std(axis=0) if standardize else 1))
    assert path.alphas[0] == pytest.approx(pull.max() / l1_ratio, rel=1e-6)
    assert not path.coef.iloc[0, 1:].any()
    for alpha, coef in path.coef.iterrows():
        fit = jl.fit(X, Y, penalty=jl.ElasticNet(alpha, l1_ratio, standardize))
        np.testing.assert_allclose(coef, fit.coef, rtol=1e-7)
    np.testing.assert_allclose(path.fit.coef, path.coef.loc[path.alpha], rtol=1e-7)


@pytest.mark.parametrize(
    ("score", "reference"),
    [
        ("log_loss", metrics.log_loss),
        ("auc", metrics.roc_auc_score),
        ("brier", metrics.brier_score_loss),
        ("accuracy", lambda y, p, **weights: metrics.accuracy_score(y, p > 0.5, **weights)),
    ],
)
def test_each_fold_is_standardised_and_scored_on_its_own(score, reference):
    w = 1 + np.arange(150) % 2
    path = jl.fit_path(
        X, Y, standardize=True, alphas=np.geomspace(0.1, 0.005, 6), cv=FOLD, score=score,
        rule="1se", freq_weights=w,
    )  # fmt: skip

    def held_out_score(alpha, held):
        spread = np.repeat(X[~held], w[~held], axis=0).std(axis=0)
        fit = jl.fit(X[~held], Y[~held], penalty=jl.L1(alpha * spread), freq_weights=w[~held])
        p = expit(fit.coef.iloc[0] + X[held] @ fit.coef.to_numpy()[1:])
        return reference(Y[held], p, sample_weight=w[held])

    expected = np.array([[held_out_score(a, k == FOLD) for k in range(3)] for a in path.alphas])
    np.testing.assert_allclose(path.fold_scores, expected, rtol=1e-7)
    shares = np.bincount(FOLD, w) / w.sum()
    mean = expected @ shares
    se = np.sqrt((expected - mean[:, None]) ** 2 @ shares / 2)
    np.testing.assert_allclose(path.scores[["mean", "se"]], np.c_[mean, se], rtol=1e-6)
    cost = -mean if score in ("auc", "accuracy") else mean
    assert path.best_alpha == path.alphas[cost.argmin()]
    assert path.alpha == path.alphas[cost <= cost.min() + se[cost.argmin()]].max()


@pytest.mark.parametrize("l1_ratio", [1, 0])
def test_the_default_path_does_not_depend_on_units(l1_ratio):
    # The last two columns are constant: in one fold's training rows, and in all the rows.
    columns = np.c_[X, np.arange(150) == 0, np.full(150, 3.0)]
    units = np.array([1e4, 0.01, 100, 1e-3, 7])
    plain, scaled = (
        jl.fit_path(columns * unit, Y, l1_ratio=l1_ratio, alphas=4, cv=FOLD) for unit in (1, units)
    )
    np.testing.assert_allclose(scaled.fold_scores, plain.fold_scores, rtol=1e-6)
    np.testing.assert_allclose(scaled.coef.iloc[:, 1:] * units, plain.coef.iloc[:, 1:], 1e-5, 1e-9)


def test_a_free_term_stays_in_from_the_start():
    path = jl.fit_path(X, Y, factors=[0, 1, 1], alphas=3, cv=3)
    np.testing.assert_allclose(path.coef.iloc[0], [*jl.fit(X[:, :1], Y).coef, 0, 0], rtol=1e-7)
    with pytest.raises(jl.SeparationError) as error:
        jl.fit_path(np.c_[X[:, :2], Y * (X[:, 0] > 1)], Y, factors=[1, 1, 0], cv=3)
    assert error.value.terms == ["x2"]


def test_softmax_path():
    path = jl.fit_path(X, GRADE, loss="softmax", standardize=True, alphas=4, cv=FOLD)
    assert path.scores["n_nonzero"].iloc[0] == 0 < path.scores["n_nonzero"].iloc[1]
    penalty, held = jl.L1(path.alphas[1], standardize=True), FOLD == 0
    fit = jl.fit(X, GRADE, loss="softmax", penalty=penalty)
    np.testing.assert_allclose(path.coef.iloc[1], fit.coef.to_numpy().T.ravel(), rtol=1e-7)
    rest = jl.fit(X[~held], GRADE[~held], loss="softmax", penalty=penalty)
    expected = metrics.log_loss(GRADE[held], rest.predict_proba(X[held]))
    assert path.fold_scores.iloc[1, 0] == pytest.approx(expected, rel=1e-7)


def test_more_columns_than_rows():
    X, y = simulate(30, 80, strength=3)
    path = jl.fit_path(X, y, standardize=False, alphas=8, cv=None)
    assert path.alphas[-1] == pytest.approx(path.alphas[0] / 100)
    for alpha, coef in zip(path.alphas, path.coef.to_numpy(), strict=True):
        pull, active = (y - expit(coef[0] + X @ coef[1:])) @ X / 30, coef[1:] != 0
        np.testing.assert_allclose(pull[active], alpha * np.sign(coef[1:][active]), rtol=1e-7)
        assert np.all(np.abs(pull[~active]) <= alpha)


def test_stratified_folds_share_out_each_outcome():
    counts = 1.0 + np.arange(150) % 3
    held = folds.stratified(Block(X, GRADE, weights=counts), counts, 4, np.random.default_rng(0))
    np.testing.assert_array_equal(held.sum(axis=0), counts)
    assert np.ptp(held @ np.eye(3)[GRADE.astype(int)], axis=0).max() <= 1
    assert np.ptp(held.sum(axis=1)) <= 1


def test_groups_stay_together():
    groups = np.arange(150) % 3
    by_group, by_label = (
        jl.fit_path(X, Y, alphas=2, **cv).fold_scores
        for cv in ({"cv": 3, "groups": groups}, {"cv": groups})
    )
    np.testing.assert_allclose(np.sort(by_group), np.sort(by_label))
    groups = np.random.default_rng(0).integers(20, size=150)
    held = folds.grouped(Block(X, Y), groups, 4, np.random.default_rng(0))
    assert (pd.Series(held.argmax(axis=0)).groupby(groups).nunique() == 1).all()
    assert held.sum(axis=1).min() > 25


def test_the_seed_fixes_the_folds():
    first, again, other = (jl.fit_path(X, Y, alphas=2, cv=3, seed=s).scores for s in (1, 1, 2))
    assert first.equals(again)
    assert not first.equals(other)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score": "f1"}, "score must be"),
        ({"cv": 1}, "2 or more"),
        ({"cv": 151}, "151 folds"),
        ({"cv": None, "rule": "1se"}, "cv is None"),
        ({"cv": Y}, "One fold holds every row"),
        ({"cv": 3, "groups": Y}, "fewer groups"),
        ({"alphas": [0.1, -1]}, "positive numbers"),
        ({"alphas": ["small"]}, "positive numbers"),
        ({"min_ratio": "tiny"}, "min_ratio"),
        ({"alphas": 10**12}, "GB"),
        ({"factors": 0}, "No term is penalised"),
        ({"l1_ratio": 2}, "l1_ratio"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(jl.DataError, match=message):
        jl.fit_path(X, Y, **options)
