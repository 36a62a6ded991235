"""Derivatives of `solve` against finite differences, and what a user's functions close over."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from support import simulate, textbook_newton

import jaxlogit as jl
from jaxlogit import core, losses

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("float64")]
SLOPES, Y = simulate(40, 2, seed=2, strength=2)
X = np.column_stack([np.ones(40), SLOPES])
RNG = np.random.default_rng(0)
# No column is constant: its standard deviation would have a kink there.
ROWS = {
    "X": X + 0.2 * RNG.normal(size=X.shape),
    "y": 0.1 + 0.8 * Y,
    "weights": RNG.uniform(1, 2, 40),
    "offset": RNG.random(40),
}


def cloglog(rows, _):
    return core.solve(
        **rows | {"X": rows["X"].at[:, 1].add(1000 * rows["X"][:, 0])}, loss="cloglog"
    )


def elastic_net(rows, extra):
    return core.solve(**rows, penalty=jl.ElasticNet(extra[:3], extra[3], standardize=True))


def closures(rows, extra):
    return core.solve(
        **rows,
        loss=lambda z, y: losses.logistic(z, y) + extra[0] * y * jnp.sin(z) + extra[1] * z**2,
        penalty=lambda b: extra[2] * jnp.sum(jnp.cosh(b)),
    )


def softmax(rows, extra):
    y = jnp.stack([rows["y"] / 2, rows["y"] ** 2 / 2, 1 - (rows["y"] + rows["y"] ** 2) / 2], axis=1)
    penalty = jl.L2(extra[:3] * np.array([0, 1, 1]))
    return core.solve(rows["X"], y, weights=rows["weights"], loss="softmax", penalty=penalty)


@pytest.mark.parametrize("model", [cloglog, elastic_net, closures, softmax])
def test_first_and_second_derivatives_by_every_input(model):
    at, unravel = ravel_pytree((ROWS, np.array([0.01, 0.02, 0.9, 0.6])))
    at = np.asarray(at)

    def summary(flat):
        coef = model(*unravel(flat)).coef
        return jnp.sum(jnp.sin(coef[1:] + 1))

    @jax.jit
    def derivatives(flat, direction):
        (value, gradient), tangents = jax.jvp(jax.value_and_grad(summary), (flat,), (direction,))
        return value, gradient, *tangents

    # One direction within each input, so that a large derivative cannot hide a wrong small one.
    sizes = [ROWS[name].size for name in sorted(ROWS)] + [1] * 4
    owner, h = np.repeat(np.arange(len(sizes)), sizes), 1e-6
    for k in range(len(sizes)):
        direction = np.random.default_rng(k).normal(size=at.size) * (owner == k)
        here, up, down = (derivatives(at + t * direction, direction) for t in (0, h, -h))
        slope, bend = ((np.asarray(up[i]) - np.asarray(down[i])) / (2 * h) for i in (0, 1))
        np.testing.assert_allclose([np.dot(here[1], direction), here[2]], slope, 1e-5, 1e-7)
        np.testing.assert_allclose(here[3], bend, 0, 1e-5 * np.abs(bend).max() + 1e-7)


def test_probit_uses_the_observed_hessian():
    @jax.jit
    def fit(offset):
        return jax.jvp(lambda o: core.solve(X, Y, loss="probit", offset=o).coef, (offset,), (Y,))

    up, down = (np.asarray(fit(t * Y)[0]) for t in (1e-6, -1e-6))
    np.testing.assert_allclose(fit(0 * Y)[1], (up - down) / 2e-6, 1e-6)


def log_odds(weight, **options):
    """log(weight / 2), by way of a fit."""
    weights = jnp.stack([weight, 2.0])
    return core.solve(np.ones((2, 1)), np.array([1.0, 0.0]), weights=weights, **options).coef[0]


W = np.array([1.0, 5.0])
NESTINGS = {
    "grad of jit of vmap": (jax.grad(lambda w: jax.jit(jax.vmap(log_odds))(w).sum()), 1 / W),
    "vmap of grad of grad": (jax.vmap(jax.grad(jax.grad(log_odds))), -1 / W**2),
    "jit of vmap of jacfwd of jacfwd": (
        jax.jit(jax.vmap(jax.jacfwd(jax.jacfwd(log_odds)))),
        -1 / W**2,
    ),
    "third order": (jax.jit(jax.vmap(jax.grad(jax.jacfwd(jax.grad(log_odds))))), 2 / W**3),
    "optax": (jax.jit(jax.vmap(jax.grad(lambda w: log_odds(w, solver=optax.sgd(4.0))))), 1 / W),
}


@pytest.mark.parametrize("name", NESTINGS)
def test_nestings(name):
    function, expected = NESTINGS[name]
    np.testing.assert_allclose(function(W), expected, 1e-6 if name == "optax" else 1e-11)


def test_a_failed_member_has_nan_derivatives_and_spares_the_others():
    def derivatives(weight):
        return jnp.stack([f(log_odds)(weight) for f in (jax.grad, jax.jacfwd, jax.hessian)])

    separated, fine, invalid = jax.jit(jax.vmap(derivatives))(np.array([0.0, 4.0, -1.0]))
    assert np.isnan([separated, invalid]).all()
    np.testing.assert_allclose(fine, [1 / 4, 1 / 4, -1 / 16], 1e-11)


def test_l1_derivatives_are_zero_off_the_active_set_and_nan_without_a_unique_solution():
    @jax.jit
    def jacobian(alpha, X, max_steps=50):
        return jax.jacrev(lambda a: core.solve(X, Y, penalty=jl.L1(a), max_steps=max_steps).coef)(
            alpha
        )

    sparse = np.asarray(jacobian(np.array([0, 0.01, 5]), X, 50))
    assert sparse[1, 1] != 0
    assert not sparse[2].any()
    assert not sparse[:, 2].any()
    assert np.isnan(jacobian(np.full(3, 0.01), X, 0)).all()
    assert np.isnan(jacobian(np.full(3, 0.01), X[:, [0, 1, 1]], 50)).all()


def test_the_same_function_is_compiled_once_and_a_changed_array_is_seen(caplog):
    shift = np.zeros(1)

    def loss(z, y):
        z = z + jnp.sum(shift)
        return jax.nn.softplus(z) - y * z

    def compilations():
        caplog.clear()
        with jax.log_compiles():
            coef = core.solve(X, Y, loss=loss).coef
        expected = textbook_newton(SLOPES, Y, offset=shift[0])[0]
        np.testing.assert_allclose(coef, expected, 1e-10)
        return caplog.text.count("Compiling")

    assert compilations() > 0
    assert compilations() == 0
    shift = np.ones(1)
    assert compilations() == 0


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jitted"])
@pytest.mark.parametrize("kind", [float, lambda v: jnp.full(2, v / 2)], ids=["number", "array"])
def test_closures_that_differ_only_in_a_value_are_told_apart(kind, wrap):
    def scaled(factor):
        return wrap(lambda z, y: jnp.sum(factor) * losses.logistic(z, y))

    for value in (1.0, 1.0 + 1e-9):
        actual = core.objective(np.zeros(3), X, Y, loss=scaled(kind(value)))
        np.testing.assert_allclose(actual, value * np.log(2), 1e-14)


@pytest.mark.parametrize("mode", ["jvp", "vjp"])
@pytest.mark.parametrize("kind", [float, lambda v: jnp.full(2, v / 2)], ids=["number", "array"])
def test_losses_that_differ_only_in_a_hand_written_rule_are_told_apart(kind, mode):
    def with_slope(factor):
        def slope(z):
            return jnp.sum(factor) * jax.nn.sigmoid(z)

        def plain(z):
            return jnp.log1p(jnp.exp(z))

        if mode == "jvp":
            soft = jax.custom_jvp(plain)
            soft.defjvps(lambda tangent, _, z: slope(z) * tangent)
        else:
            soft = jax.custom_vjp(plain)
            soft.defvjp(lambda z: (plain(z), z), lambda z, cotangent: (slope(z) * cotangent,))
        return lambda z, y: soft(z) - y * z

    for value in (1.0, 1.5):
        actual = core.gradient(np.zeros(3), X, Y, loss=with_slope(kind(value)))
        np.testing.assert_allclose(actual, X.T @ (value / 2 - Y) / len(Y), 1e-12)
