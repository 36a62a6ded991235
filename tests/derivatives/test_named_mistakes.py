"""Formulas as a student writes them, and points that are pytrees."""

import re
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import norm

import jaxlogit as jl

pytestmark = pytest.mark.usefixtures("quick_compiles")
BIRTHS = jl.datasets.birthwt()
X, Y = np.c_[np.ones(189), BIRTHS[["lwt", "smoke"]]], BIRTHS["low"].to_numpy(float)
AGE, VISITS = BIRTHS["age"].to_numpy(), BIRTHS["ftv"].to_numpy()
START = np.array([0.5, -0.01, 0.6])
INTERCEPT_LAST = X[:, [1, 2, 0]]


def logistic(b):
    p = 1 / (1 + jnp.exp(-X @ b))
    return -jnp.mean(Y * jnp.log(p) + (1 - Y) * jnp.log(1 - p))


@jax.jit
def probit_with_a_prior(b):
    p = jax.scipy.stats.norm.cdf(X @ b)
    return Y @ jnp.log(p) + (1 - Y) @ jnp.log(1 - p) - b @ b / 2


def weighted_probit(b):
    return -jnp.mean(AGE * jnp.log(jax.scipy.special.ndtr((2 * Y - 1) * (X @ b))))


def probit_counts(b):
    p = jax.scipy.special.ndtr(X @ b)
    return -jnp.mean(VISITS * jnp.log(p) + (AGE - VISITS) * jnp.log(1 - p))


def gamma(b):
    return jnp.mean(AGE * jnp.exp(-X @ b) + X @ b)


def squared_error(b):
    return jnp.mean((jax.nn.sigmoid(X @ b) - Y) ** 2) / 2


def gram(weights, X=X):
    return (X.T * weights) @ X / 189


def gradient(b, X=X):
    return X.T @ (expit(X @ b) - Y) / 189


def hessian(b, X=X):
    return gram(expit(X @ b) * expit(-X @ b), X)


def probit_fisher(b, weights=1):
    z = X @ b
    return gram(weights * norm.pdf(z) ** 2 / (norm.cdf(z) * norm.cdf(-z)))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("function", "formula", "words"),
    [
        slow(logistic, lambda b: gram((expit(X @ b) - Y) ** 2), "outer product of the rows"),
        (logistic, lambda b: np.diag(np.diag(hessian(b))), "only the diagonal"),
        (logistic, lambda b: np.linalg.inv(189 * hessian(b)), "inverse of the Hessian.*0.00529"),
        (logistic, lambda b: hessian(b, INTERCEPT_LAST), r"its \[0\] is the function's \[1\]"),
        slow(logistic, lambda b: np.outer(gradient(b), gradient(b)), "gradient with itself"),
        slow(probit_with_a_prior, lambda b: -189 * probit_fisher(b) - np.eye(3), r"Fisher's.*p\.$"),
        slow(weighted_probit, lambda b: probit_fisher(b, AGE), r"Fisher's.*p\.$"),
        slow(probit_counts, lambda b: probit_fisher(b, AGE), r"Fisher's.*p\.$"),
        slow(gamma, lambda b: gram(1), r"Fisher's.*p\.$"),
        slow(squared_error, lambda b: gram((expit(X @ b) * expit(-X @ b)) ** 2), "Gauss-Newton"),
        # A near miss, which must not be given the name.
        (logistic, lambda b: np.diag(np.diag(gram(expit(X @ b)))), "worst entry"),
    ],
)
def test_a_matrix_mistaken_for_the_hessian(function, formula, words):
    (problem,) = jl.check_derivatives(function, START, hessian=formula).problems
    assert re.search(words, problem), problem


def test_a_gradient_returned_in_another_order():
    (problem,) = jl.check_derivatives(
        logistic, START, gradient=lambda b: gradient(b)[::-1]
    ).problems
    assert "permuted: its [0] is the function's [2], [2] is the function's [0]." in problem


def test_a_penalty_that_spares_the_intercept():
    def penalised(b):
        return jnp.sum(jnp.exp(b)) + b[1:] @ b[1:]

    report = jl.check_derivatives(penalised, START, gradient=np.exp)
    assert "by -2 times the point, except in [0]: an L2" in report.problems[0]


def test_the_worst_entry_is_given_with_its_size():
    report = jl.check_derivatives(lambda x: jnp.sum(x**3), [1, 2, 5], gradient=lambda x: 3 * x)
    assert "worst entry is [2]: 15 by hand and 75 by autodiff, a difference of -60" in str(
        report.problems
    )


def test_a_log_likelihood_is_not_suspected_for_being_negative():
    report = jl.check_derivatives(lambda b: -logistic(b), START, gradient=lambda b: X.T @ (X @ b))
    assert not report.ok and "suspect" not in report.problems[0]


@jax.tree_util.register_dataclass
@dataclass
class Line:
    weights: np.ndarray
    bias: float
    link: object = jax.nn.sigmoid
    width: int = 2


def of_line(line):
    p = line.link(line.bias + X[:, 1 : 1 + line.width] @ line.weights)
    return -jnp.mean(Y * jnp.log(p) + (1 - Y) * jnp.log(1 - p))


def test_a_module_with_leaves_that_are_not_floats():
    def by_hand(line):
        slopes = gradient(np.append(line.bias, line.weights))
        return Line(slopes[1:] * [1, 2], slopes[0], None, None)

    report = jl.check_derivatives(of_line, Line(START[1:], 0.5), gradient=by_hand)
    assert "one coordinate only: [weights[1]]. There it is 2 times" in report.problems[0]
    assert "Held fixed and not checked: 'width'." in report.notes[0]


def of_dict(p):
    return p["a"] * p["w"] @ p["w"] / 2


POINT = {"w": np.array([1.0, 2.0]), "a": 3.0}


@pytest.mark.parametrize(
    "formula",
    [
        lambda p: {"a": {"a": 0, "w": p["w"]}, "w": {"a": p["w"], "w": p["a"] * np.eye(2)}},
        lambda p: np.block([[np.zeros(1), p["w"]], [p["w"][:, None], p["a"] * np.eye(2)]]),
    ],
    ids=["in blocks", "flat"],
)
def test_the_hessian_of_a_dict(formula):
    def by_hand(p):
        return {"a": p["w"] @ p["w"] / 2, "w": p["a"] * p["w"]}

    report = jl.check_derivatives(of_dict, POINT, gradient=by_hand, hessian=formula)
    assert report.ok and not report.notes, report


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        (lambda p: {"w": p["w"]}, "Give it the structure that autodiff does"),
        (lambda p: {"a": 1.0, "w": np.ones((2, 1))}, "(2, 1) instead of (2,) for w"),
        (lambda p: np.append(p["a"] * p["w"], p["w"] @ p["w"] / 2), "[a] is the function's [w[0]]"),
    ],
)
def test_a_gradient_laid_out_unlike_its_dict(formula, words):
    assert words in jl.check_derivatives(of_dict, POINT, gradient=formula).problems[0]


def test_a_leaf_whose_hand_gradient_is_none_is_held_and_noted():
    report = jl.check_derivatives(of_dict, POINT, gradient=lambda p: {"a": None, "w": 3 * p["w"]})
    assert report.ok and "not checked: 'a'." in report.notes[0]


@pytest.mark.slow
def test_autodiff_is_not_blamed_for_the_kinks_of_a_relu_network():
    rng = np.random.default_rng(0)
    columns = (X[:, 1:] - X[:, 1:].mean(axis=0)) / X[:, 1:].std(axis=0)

    def loss(layers):
        hidden, bias, out = layers
        return jnp.mean(jax.vmap(jl.losses.logistic)(jax.nn.relu(columns @ hidden + bias) @ out, Y))

    report = jl.check_derivatives(loss, (rng.normal(size=(2, 3)), *rng.normal(size=(2, 3))))
    assert report.ok, report
