"""The figures of nine textbook examples, reproduced through the public interface.

Each is compared to the digits given. scikit-learn supplies only data sets and splits.
"""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy.special import expit, logit
from scipy.stats import binom
from sklearn.datasets import load_iris, make_circles, make_classification
from sklearn.model_selection import StratifiedKFold, train_test_split

import jaxlogit as jl

pytestmark = pytest.mark.usefixtures("float64")

PATIENT_COEF = [-1.00354556, 0.79156031, -1.21506914]


def assert_rounds_to(actual, expected, decimals):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=0.5 * 10.0**-decimals)


def with_ones(X):
    return np.column_stack([np.ones(len(X)), X])


def descend(X, y, rate, steps, **options):
    trace = jl.core.trace(with_ones(X), y, solver=optax.sgd(rate), steps=steps, **options)
    return np.asarray(trace.coef), np.asarray(trace.loss)


def fit_with_c(X, y, C):
    return jl.fit(X, y, penalty=jl.L2(1 / (C * len(y))))


def score(fit, X, y):
    return jl.evaluate(y, fit.predict_proba(X))


def standardised_split(X, y):
    train, test, y_train, y_test = train_test_split(X, y, test_size=0.3, stratify=y, random_state=0)
    mean, sd = train.mean(axis=0), train.std(axis=0)
    return (train - mean) / sd, (test - mean) / sd, y_train, y_test


@functools.cache
def one_column():
    """Two overlapping classes, two separated ones, and their labels."""
    rng = np.random.default_rng(0)
    overlapping = np.r_[rng.normal(2, 1, 50), rng.normal(5, 1, 50)]
    separated = np.r_[rng.normal(-3, 0.5, 50), rng.normal(3, 0.5, 50)]
    return overlapping[:, None], separated[:, None], np.repeat([0, 1], 50)


@functools.cache
def simulated():
    rng = np.random.default_rng(0)
    age, dose = rng.normal(0, 1, 2000), rng.normal(0, 1, 2000)
    y = rng.uniform(size=2000) < expit(-1 + 0.8 * age - 1.2 * dose)
    wide = rng.normal(size=(300, 100))
    y_wide = wide[:, 0] + rng.normal(0, 2, 300) > 0
    return (np.column_stack([age, dose]), y.astype(int)), (wide, y_wide.astype(int))


def patients():
    return simulated()[0]


def halves(X, y):
    return train_test_split(X, y, test_size=0.5, random_state=0)


def test_the_loss_gives_the_sigmoid_and_its_slope():
    z = np.linspace(-6, 6, 13)
    sigmoid = jax.grad(lambda z: jl.losses.logistic(z, 0.0))
    p, mirrored, slope = jax.jit(
        jax.vmap(lambda z: (sigmoid(z), sigmoid(-z), jax.grad(sigmoid)(z)))
    )(z)
    p = np.asarray(p)
    np.testing.assert_allclose(logit(p), z, atol=1e-12)
    np.testing.assert_allclose(mirrored, 1 - p, rtol=1e-12)
    np.testing.assert_allclose(slope, p * (1 - p), rtol=1e-12)


def test_cross_entropy_is_the_negative_log_likelihood():
    x, _, y = one_column()
    assert jl.core.objective(np.zeros(2), with_ones(x), y) == pytest.approx(np.log(2), rel=1e-14)
    fit = jl.fit(x, y)
    assert fit.loglik == pytest.approx(binom.logpmf(y, 1, fit.predict_proba()).sum(), rel=1e-10)
    grouped = jl.fit(x, y + 1, trials=np.full(100, 3))
    expected = binom.logpmf(y + 1, 3, grouped.predict_proba()).sum()
    assert grouped.loglik == pytest.approx(expected, rel=1e-10)


@pytest.mark.slow
def test_a_far_point_moves_the_line_but_not_the_logistic_curve():
    x, _, y = one_column()
    X, y = with_ones(np.r_[x[:, 0], 40]), np.r_[y, 1]

    def squared(z, y):
        return (z - y) ** 2

    for far_weight, crossing in ((0, 3.581), (1, 3.853)):
        weights = np.r_[np.ones(100), far_weight]
        a, b = np.asarray(jl.core.solve(X, y, loss=squared, weights=weights).coef)
        assert_rounds_to((0.5 - a) / b, crossing, 3)
        a, b = jl.fit(X[:, 1:], y, freq_weights=weights).coef
        assert_rounds_to(-a / b, 3.571, 3)


def test_autodiff_agrees_with_the_hand_formulas():
    x, _, y = one_column()
    X, b, B = with_ones(x), np.array([-1.0, 0.4]), np.array([[0.3, -1, 0.2], [0.1, 0.4, -0.2]])
    p = expit(X @ b)
    P, labels = np.exp(X @ B) / np.exp(X @ B).sum(axis=1, keepdims=True), np.arange(100) % 3
    for actual, expected in [
        (jl.core.gradient(b, X, y), X.T @ (p - y)),
        (jl.closed_form.gradient(b, X, y), X.T @ (p - y)),
        (jl.core.hessian(b, X, y), X.T @ np.diag(p * (1 - p)) @ X),
        (jl.closed_form.hessian(b, X, y), X.T @ np.diag(p * (1 - p)) @ X),
        (jl.core.gradient(B, X, labels, loss="softmax"), X.T @ (P - np.eye(3)[labels])),
        (jl.closed_form.softmax_gradient(B, X, labels), X.T @ (P - np.eye(3)[labels])),
    ]:
        np.testing.assert_allclose(actual, expected / 100, rtol=1e-12)


def test_squared_error_is_not_convex_and_is_flat_when_confidently_wrong():
    slope = jax.grad(jl.losses.squared_error)
    assert jax.jit(jax.grad(slope))(-3.0, 1.0) < 0
    assert abs(jax.jit(slope)(-20.0, 1.0)) < 1e-8
    assert jax.jit(jax.grad(jl.losses.logistic))(-20.0, 1.0) == pytest.approx(-1)


@pytest.mark.parametrize(
    ("loss_sign", "gradient_sign", "explanation"), [(1, -1, "sign flipped"), (-1, 1, "negative")]
)
def test_the_checker_explains_both_misprints(loss_sign, gradient_sign, explanation):
    x, _, y = one_column()
    X = with_ones(x)

    def loss(b):
        log_p, log_q = jax.nn.log_sigmoid(X @ b), jax.nn.log_sigmoid(-X @ b)
        return -jnp.mean(y * log_p + loss_sign * (1 - y) * log_q)

    def gradient(b):
        return gradient_sign * X.T @ (expit(X @ b) - y) / len(y)

    report = jl.check_derivatives(loss, np.array([-1.0, 0.4]), gradient=gradient)
    assert not report.ok
    assert explanation in " ".join(report.problems)


def test_gradient_descent():
    shape = {"n_features": 2, "n_redundant": 0, "n_informative": 2, "n_clusters_per_class": 1}
    data = make_classification(600, **shape, class_sep=1.0, flip_y=0.03, random_state=3)
    X, X_test, y, y_test = standardised_split(*data)
    coef, loss = descend(X, y, 0.5, 2000)
    assert_rounds_to(loss[[100, 2000]], [0.2553, 0.2511], 4)
    assert_rounds_to(coef[-1], [0.38697, -3.73809, 0.32531], 5)
    assert_rounds_to(np.mean((with_ones(X_test) @ coef[-1] > 0) == y_test), 0.939, 3)


@pytest.mark.skipif(
    not os.environ.get("JAXLOGIT_BANKNOTE"),
    reason="JAXLOGIT_BANKNOTE does not give the path of the UCI banknote authentication data",
)
def test_banknote():
    rows = np.genfromtxt(os.environ["JAXLOGIT_BANKNOTE"], delimiter=",")
    rows = rows[~np.isnan(rows).all(axis=1)]  # a header, if there is one
    assert rows.shape == (1372, 5)
    expected = [7.32180471, -7.85933049, -4.19096321, -5.28743068, -0.60531897]
    assert_rounds_to(jl.fit(rows[:, :4], rows[:, 4]).coef, expected, 8)

    X, y = rows[1:, :4], rows[1:, 4]
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.33, random_state=42)
    coef = descend(X, y, 0.05, 2500, init=np.ones(5))[0][-1]
    assert_rounds_to(coef, [-0.79795648, -3.72638035, -3.0569379, -2.96198232, 0.36577552], 8)
    assert_rounds_to(np.mean((with_ones(X_test) @ coef > 0) == y_test), 0.977925, 6)
    fit = fit_with_c(X, y, 1)
    assert_rounds_to(fit.coef, [-1.35229247, -4.5554352, -4.47292567, -4.1942225, 0.31206398], 8)
    assert_rounds_to(np.mean(fit.predict(X_test) == y_test), 0.980132, 6)


def test_watermelons():
    # Watermelon data 3.0α: Zhou Zhihua, Machine Learning (2016), p. 89.
    density = [697, 774, 634, 608, 556, 403, 481, 437, 666, 243, 245, 343, 639, 657, 360, 593, 719]
    sugar = [460, 376, 264, 318, 215, 237, 149, 211, 91, 267, 57, 99, 161, 198, 370, 42, 103]
    fit = jl.fit(np.column_stack([density, sugar]) / 1000, np.arange(17) < 8)
    assert_rounds_to(fit.coef, [-4.42886451, 3.15832966, 12.52119579], 8)


def test_newton_converges_quadratically():
    X, y = patients()
    assert_rounds_to(jl.fit(X, y).coef, PATIENT_COEF, 8)
    trace = jl.core.trace(with_ones(X), y, steps=6)
    loglik = -2000 * np.asarray(trace.loss)[:5]
    assert_rounds_to(loglik, [-1386.2944, -1009.3351, -976.6892, -975.1331, -975.1277], 4)
    steps = np.abs(np.diff(trace.coef, axis=0)).max(axis=1)
    assert [float(f"{s:.3g}") for s in steps] == [0.769, 0.343, 0.0969, 6.14e-3, 2.26e-5, 3.06e-10]


def test_descent_needs_352_steps():
    X, y = patients()
    errors = np.abs(descend(X, y, 0.5, 400)[0] - jl.fit(X, y).coef.to_numpy()).max(axis=1)
    assert np.argmax(errors < 1e-6) == 352


def test_odds_ratios_and_their_bootstrap_intervals():
    X, y = patients()
    indices = [np.random.default_rng(s).integers(0, 2000, 2000) for s in range(300)]
    table = jl.fit(X, y).bootstrap(indices=indices).odds_ratios("percentile")
    assert_rounds_to(table["odds_ratio"], [2.207, 0.297], 3)
    assert_rounds_to(table[["lower", "upper"]], [[1.97659, 2.50371], [0.25499, 0.33693]], 5)


def test_a_common_outcome_parts_the_odds_ratio_from_the_risk_ratio():
    X, y = patients()
    fit = jl.fit(X, y)
    assert_rounds_to(fit.predict_proba().mean(), 1 / 3, 1)
    assert 1 < fit.risks(fit.coef.index[1], [0, 1]).ratios["risk_ratio"].item() < 1.5


def test_descent_never_settles_on_separated_data():
    _, x, y = one_column()
    coef, loss = (values[[10, 100, 1000, 10000]] for values in descend(x, y, 0.5, 10000))
    assert_rounds_to(coef.T, [[0.006, 0.025, 0.068, 0.145], [1.336, 2.132, 3.010, 3.941]], 3)
    assert_rounds_to(loss, [0.02277, 0.00288, 0.00033, 0.00004], 5)
    with pytest.raises(jl.SeparationError):
        jl.fit(x, y)


@pytest.mark.slow
def test_softmax_on_iris():
    X, X_test, y, y_test = standardised_split(*load_iris(return_X_y=True))
    coef, loss = descend(X, np.eye(3)[y], 0.3, 3000, loss="softmax")
    assert coef[-1].shape == (5, 3)
    assert_rounds_to(loss[-1], 0.0646, 4)
    assert np.array_equal((with_ones(X_test) @ coef[-1]).argmax(axis=1), y_test)
    with pytest.raises(jl.SeparationError):
        jl.fit(X, y, loss="softmax")


def test_calibration_table():
    X, X_test, y, y_test = halves(*patients())
    fit = fit_with_c(X, y, 1)
    table = score(fit, X_test, y_test).calibration(bins=5)
    assert table["n"].tolist() == [373, 268, 185, 122, 52]
    assert_rounds_to(table["predicted"], [0.103, 0.297, 0.501, 0.700, 0.864], 3)
    assert_rounds_to(table["observed"], [0.094, 0.250, 0.546, 0.648, 0.942], 3)
    few = score(fit, X_test[:200], y_test[:200]).calibration(bins=5)
    assert np.all(few["upper"] - few["lower"] > 1.5 * (table["upper"] - table["lower"]))


@pytest.mark.parametrize(
    ("C", "figures"), [(1, [0.993, 0.520, 2.078]), (0.01, [0.833, 0.560, 0.699])]
)
def test_a_penalty_on_wide_data(C, figures):
    X, X_test, y, y_test = halves(*simulated()[1])
    fit = fit_with_c(X, y, C)
    held_out = score(fit, X_test, y_test)
    assert_rounds_to([score(fit, X, y).accuracy, held_out.accuracy, held_out.log_loss], figures, 3)


def test_wide_data_are_separated_and_l1_gives_exact_zeros():
    X, _, y, _ = halves(*simulated()[1])
    with pytest.raises(jl.SeparationError):
        jl.fit(X, y)
    assert 80 < np.sum(jl.fit(X, y, penalty=jl.L1(0.08)).coef.iloc[1:] == 0) < 100


def test_log_loss_and_accuracy_choose_different_penalties():
    X, _, y, _ = halves(*simulated()[1])
    alphas = 1 / (np.logspace(-3, 2, 6) * len(y))
    by_loss, by_accuracy = (
        jl.fit_path(X, y, l1_ratio=0, alphas=alphas, score=name, standardize=False).alpha
        for name in ("log_loss", "accuracy")
    )
    assert by_loss != by_accuracy


def test_a_lower_threshold_or_balanced_weights_find_more_events():
    X, y = patients()
    result = score(jl.fit(X, y), X, y)
    threshold = result.best_threshold(recall=0.9)
    assert threshold < 0.5
    assert result.confusion(threshold).loc[1, 1] >= 0.9 * y.sum()
    balanced = jl.fit(X, y, sampling_weights=1 / np.bincount(y)[y])
    assert balanced.predict(X)[y == 1].sum() > result.confusion().loc[1, 1]


def circles(degree):
    X, y = make_circles(600, noise=0.1, factor=0.4, random_state=0)
    powers = [(i, total - i) for total in range(1, degree + 1) for i in range(total + 1)]
    return pd.DataFrame({f"u{i}v{j}": X[:, 0] ** i * X[:, 1] ** j for i, j in powers}), y


def cross_validated_accuracy(X, y, C):
    hits = [
        fit_with_c(X.iloc[train], y[train], C).predict(X.iloc[test]) == y[test]
        for train, test in StratifiedKFold(5).split(X, y)
    ]
    return np.mean(hits)


def test_circles_need_a_curved_boundary():
    assert_rounds_to(cross_validated_accuracy(*circles(1), C=1), 0.48, 2)
    assert_rounds_to(cross_validated_accuracy(*circles(2), C=10), 0.993, 3)
    assert_rounds_to(fit_with_c(*circles(2), C=10).coef[["u2v0", "u0v2"]], -12.5, 0)


@pytest.mark.parametrize("degree", [3, 6])
def test_higher_degrees_gain_nothing_on_circles(degree):
    assert cross_validated_accuracy(*circles(degree), C=10) == pytest.approx(0.993, abs=0.005)
