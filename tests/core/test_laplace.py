"""For a quadratic loss, Laplace's approximation is the normal integral in closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlogit.core.autodiff import Quadratic
from jaxlogit.core.laplace import Expansion, integrate
from jaxlogit.runtime.precision import in_float64


@pytest.mark.parametrize("scales", [(0.7, -1.3), (0.0, 2.0)])
@in_float64
def test_least_squares_gives_the_normal_likelihood_of_a_linear_mixed_model(scales):
    rng = np.random.default_rng(0)
    X, y, coef = rng.normal(size=(10, 2)), rng.normal(size=10), rng.normal(size=2)
    Z = np.zeros((10, 6))
    Z[:5, :3], Z[5:, 3:] = rng.normal(size=(2, 5, 3))
    owners = np.eye(2)[[0, 1, 1, 0, 0, 1]]

    def exact(parameters):
        variance = jnp.eye(10) + (Z * (owners @ parameters[2:]) ** 2) @ Z.T
        rest = y - X @ parameters[:2]
        return (rest @ jnp.linalg.solve(variance, rest) + jnp.linalg.slogdet(variance)[1]) / 2

    effects = rng.normal(size=6)
    errors, gram = X @ coef + Z @ effects - y, Z.T @ Z
    loss = Expansion(
        Quadratic(errors @ errors / 2, X.T @ errors, X.T @ X),
        effects.reshape(2, 3),
        (Z.T @ errors).reshape(2, 3),
        np.stack([gram[:3, :3], gram[3:, 3:]]),
        (Z.T @ X).reshape(2, 3, 2),
    )
    found = integrate(loss, owners.reshape(2, 3, 2), np.array(scales)).marginal
    at = np.r_[coef, scales]
    expected = jax.jit(lambda at: (*jax.value_and_grad(exact)(at), jax.hessian(exact)(at)))(at)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-10)
