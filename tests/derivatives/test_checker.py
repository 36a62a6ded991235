import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from jaxlogit import datasets
from jaxlogit.derivatives import closed_form
from jaxlogit.derivatives.checker import check_derivatives
from jaxlogit.errors import DataError

BIRTHS = datasets.birthwt()
X = np.c_[np.ones(189), BIRTHS[["age", "lwt", "smoke", "ht"]]]
Y = BIRTHS["low"].to_numpy(float)
SCALES = np.array([1, 1e-6, 1e6, 1e3, 1e-3])
START = np.array([0.5, -0.02, -0.01, 0.6, 1.0])


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def stable(z, y):
    return -y * jax.nn.log_sigmoid(z) - (1 - y) * jax.nn.log_sigmoid(-z)


def naive(z, y):
    return -y * jnp.log(jax.nn.sigmoid(z)) - (1 - y) * jnp.log(1 - jax.nn.sigmoid(z))


def naive_with_own_sigmoid(z, y):
    p = 1 / (1 + jnp.exp(-z))
    return -y * jnp.log(p) - (1 - y) * jnp.log(1 - p)


def kinked(z, y):
    return jnp.maximum(z, 0) - y * z + jnp.log1p(jnp.exp(-jnp.abs(z)))


def mean_loss(row_loss=stable, X=X):
    return lambda b: jnp.mean(row_loss(X @ b, Y))


def gradient(b, X=X):
    return X.T @ (expit(X @ b) - Y) / len(Y)


def hessian(b, X=X):
    p = expit(X @ b)
    return (X.T * p * (1 - p)) @ X / len(Y)


def optimum():
    b = np.zeros(5)
    for _ in range(8):
        b -= np.linalg.solve(hessian(b), gradient(b))
    return b


def only_problem(report):
    assert not report.ok and not report.table["ok"].all()
    assert len(report.problems) == 1, report
    return report.problems[0]


@pytest.mark.parametrize("scales", [np.ones(5), SCALES], ids=["raw", "wild"])
@pytest.mark.parametrize("where", ["zero", "optimum", "ones"])
@pytest.mark.slow
def test_unscaled_data_passes_when_right_and_fails_one_percent_off(scales, where):
    at = {"zero": np.zeros(5), "optimum": optimum() / scales, "ones": np.ones(5)}[where]
    data = X * scales
    loss = mean_loss(X=data)
    right = check_derivatives(
        loss, at, gradient=lambda b: gradient(b, data), hessian=lambda b: hessian(b, data)
    )
    assert right.ok and not right.notes, right
    slip = np.array([1, 1.01, 1, 1, 1])
    wrong = check_derivatives(loss, at, gradient=lambda b: gradient(b, data) * slip)
    assert "one coordinate only: [1]. There it is 1.01 times" in only_problem(wrong)


def test_the_table_holds_the_three_values_at_each_point():
    table = check_derivatives(jnp.sin, 1.0, gradient=math.cos, hessian=lambda x: -math.sin(x)).table
    assert {"given", "zero", "further out"} <= set(table["point"])
    given = table[table["point"] == "given"].set_index("derivative")
    for column in ("hand", "autodiff", "finite_difference"):
        assert given.loc["gradient", column] == pytest.approx(math.cos(1), rel=1e-8)
        assert given.loc["Hessian", column] == pytest.approx(-math.sin(1), rel=1e-8)


@pytest.mark.parametrize("cast", [jnp.float64, jnp.float32])
@pytest.mark.slow
def test_float32_data_or_arithmetic(cast):
    data, y = jnp.asarray(X * SCALES, jnp.float32), jnp.asarray(Y, jnp.float32)

    def loss(b):
        return jnp.mean(stable(data @ b.astype(cast), y))

    def by_hand(b):
        return (data.T @ jax.nn.sigmoid(data @ b.astype(cast)) - data.T @ y) / 189

    at = optimum() / SCALES
    assert check_derivatives(loss, at, gradient=by_hand, hessian=lambda b: hessian(b, X * SCALES))
    slip = np.array([1, 1.01, 1, 1, 1])
    assert "[1]" in only_problem(check_derivatives(loss, at, gradient=lambda b: by_hand(b) * slip))


def test_a_matrix_of_coefficients():
    labels = pd.factorize(BIRTHS["race"])[0]

    def loss(B):
        return -jnp.mean(jax.nn.log_softmax(X @ B)[np.arange(189), labels])

    def by_hand(B):
        return closed_form.softmax_gradient(B, X, labels)

    at = np.outer(START, [1, 0, -1])
    assert check_derivatives(
        loss, at, gradient=by_hand, hessian=lambda B: closed_form.softmax_hessian(B, X, labels)
    ).ok
    transposed = only_problem(check_derivatives(loss, at, gradient=lambda B: by_hand(B).T))
    assert "(3, 5) instead of (5, 3)" in transposed and "transposed" in transposed


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        (lambda b: X.T @ (Y - expit(X @ b)) / 189, "sign flipped"),
        (lambda b: X.T @ (expit(X @ b) - Y), "m = 189 rows, that is a missing 1/m"),
        (lambda b: X.T @ (Y - expit(X @ b)), "flipped as well"),
        (lambda b: gradient(b) / 189, "extra 1/m"),
        (lambda b: gradient(b) * 1.0001, "1.0001 times"),
        (lambda b: gradient(b) * [0, 1, 1, 1, 1], "one coordinate only: [0]"),
        (lambda b: gradient(b) + 0.1 * b, "0.1 times the point"),
        (lambda b: gradient(b)[:, None], "(5, 1) instead of (5,)"),
        (lambda b: X.T @ (expit(np.clip(X @ b, -3, 3)) - Y) / 189, "right near zero"),
        (lambda b: X.T @ (expit(2 * X @ b) - Y) / 189, "not by a sign or a constant factor"),
        (lambda b: gradient(b) * np.nan, "not finite"),
    ],
)
def test_usual_mistakes_are_named_even_from_the_optimum(formula, words):
    problem = only_problem(check_derivatives(mean_loss(), optimum(), gradient=formula))
    assert words in problem and "suspect the function" not in problem


def test_a_hessian_that_is_right_only_at_zero():
    report = check_derivatives(
        mean_loss(), np.zeros(5), gradient=gradient, hessian=lambda b: X.T @ X / (4 * 189)
    )
    assert only_problem(report).startswith("The hand Hessian")


@pytest.mark.parametrize("at", [np.zeros(5), START])
def test_a_wrong_sign_in_the_loss_puts_the_function_under_suspicion(at):
    def misprinted(z, y):
        p = jax.nn.sigmoid(z)
        return -(y * jnp.log(p) + (y - 1) * jnp.log(1 - p))

    problem = only_problem(check_derivatives(mean_loss(misprinted), at, gradient=gradient))
    assert "suspect the function" in problem and "negative" in problem


def test_autodiff_is_wrong_where_kinks_cancel():
    report = check_derivatives(mean_loss(kinked), START, gradient=gradient, hessian=hessian)
    assert "Autodiff's gradient is wrong at zero" in report.problems[0]
    assert "kink" in report.problems[0] and "hand gradient agrees" in report.problems[0]
    assert not report.table["verdict"].str.contains("hand").any()
    alone = check_derivatives(lambda z: kinked(z, 1.0), 0.0)
    assert not alone.ok
    assert alone.table.loc[0, ["autodiff", "finite_difference"]].tolist() == pytest.approx(
        [-1, -0.5]
    )


def test_a_stopped_gradient_is_not_blamed_on_the_formulas():
    report = check_derivatives(
        lambda x: x * jax.lax.stop_gradient(x), 1.0, gradient=lambda x: 2 * x, hessian=lambda x: 2
    )
    assert only_problem(report).startswith("Autodiff's gradient is wrong")


def test_a_true_kink_fails_only_at_the_given_point():
    def lasso(b):
        return mean_loss()(b) + 0.01 * jnp.abs(b).sum()

    def by_hand(b):
        return gradient(b) + 0.01 * np.sign(b)

    away = check_derivatives(lasso, START, gradient=by_hand, hessian=hessian)
    assert away.ok and "kink at zero" in away.notes[0]
    on = check_derivatives(lasso, START * [1, 1, 1, 0, 1], gradient=by_hand)
    assert "kink at the given point" in only_problem(on)


def test_many_kinks_do_not_excuse_a_small_mistake():
    sign = 2 * Y - 1

    def by_hand(b):
        return -X.T @ (sign * (sign * (X @ b) < 1)) / 189

    hinge = mean_loss(lambda z, y: jnp.maximum(0, 1 - sign * z))
    assert check_derivatives(hinge, START + 0.001, gradient=by_hand).ok
    assert not check_derivatives(hinge, START + 0.001, gradient=lambda b: 1.01 * by_hand(b)).ok


def test_overflow_fails_at_the_given_point_and_is_a_note_far_out():
    def branching(z):
        return jnp.where(z > 30, z, jnp.log1p(jnp.exp(z)))

    problem = only_problem(check_derivatives(branching, 800.0, gradient=expit))
    assert "Autodiff's gradient is not finite" in problem and "overflow" in problem
    report = check_derivatives(branching, 1.0)
    assert report.ok and "overflow" in report.notes[0]


def test_a_right_formula_gets_no_note_on_overflow():
    def plain(z):
        return jnp.log(1 + jnp.exp(z))

    # Further out, exp(z) overflows in the function and in the formula.
    report = check_derivatives(plain, 707.0, gradient=lambda z: np.exp(z) / (1 + np.exp(z)))
    assert report.ok and not report.notes and "function not finite" in set(report.table["verdict"])


@pytest.mark.parametrize("row_loss", [naive, naive_with_own_sigmoid])
@pytest.mark.parametrize("largest_score", [0, 2, 20, 25, 30, 33, 36, 250])
@pytest.mark.slow
def test_a_naive_loss_is_never_blamed_on_the_formulas(row_loss, largest_score):
    at = np.ones(5) * largest_score / X.sum(axis=1).max()
    report = check_derivatives(mean_loss(row_loss), at, gradient=gradient, hessian=hessian)
    assert not report.table["verdict"].str.contains("hand").any(), report
    if largest_score < 37:
        assert report.ok, report
    else:
        assert only_problem(report).startswith("The function is not finite at the given point")


@pytest.mark.parametrize(
    ("function", "at", "first", "second"),
    [
        (jnp.log, 1e-8, lambda x: 1 / x, lambda x: -1 / x**2),
        (jnp.sqrt, 2.0, lambda x: 0.5 / math.sqrt(x), lambda x: -0.25 * x**-1.5),
        (jnp.exp, 3, math.exp, math.exp),
        (lambda x: 3 * x + 1e9, 0.0, lambda x: 3, lambda x: 0),
        (lambda x: x**3, -1e6, lambda x: 3 * x**2, lambda x: 6 * x),
        (lambda x: x**3 if x > 0 else 0 * x, 2.0, lambda x: 3 * max(x, 0) ** 2, None),
    ],
)
@pytest.mark.slow
def test_functions_that_are_not_losses(function, at, first, second):
    report = check_derivatives(function, at, gradient=first, hessian=second)
    assert report.ok, report
    assert not check_derivatives(function, at, gradient=lambda x: 1.01 * first(x)).ok


def test_names_are_shown_and_escaped():
    at = pd.Series([1.0, 2.0, 3.0], ["a", "<b>&", "c"])
    report = check_derivatives(lambda x: x @ x, at, gradient=lambda x: x * [2, 3, 2])
    assert not report and "FAILED" in str(report) and "['<b>&']" in repr(report)
    assert "&lt;b&gt;&amp;" in report._repr_html_() and "<b>" not in report._repr_html_()


@pytest.mark.parametrize(
    ("function", "at", "formula", "message"),
    [
        (jnp.sin, [1.0, 2.0], None, "one number"),
        (np.sin, 1.0, None, "jax.numpy"),
        (jnp.sin, np.nan, None, "NaN"),
        (jnp.sin, {"w": 1}, None, "write 1.0, not 1"),
        (jnp.sin, object(), None, "register_dataclass"),
        (jnp.sin, 1.0, 0.54, "gradient must be a function"),
        (jnp.sin, 1.0, lambda x: None, "not None"),
    ],
)
def test_bad_input_is_named(function, at, formula, message):
    with pytest.raises(DataError, match=message):
        check_derivatives(function, at, gradient=formula)
