"""The quadrature's hand-written derivatives, against autodiff of a plain adaptive quadrature."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import erfc
from jax.tree_util import Partial
from numpy.polynomial.hermite_e import hermegauss

from jaxlogit.core import losses
from jaxlogit.core.units.quadrature import AdaptiveQuadrature

pytestmark = pytest.mark.usefixtures("float64")

N_GROUPS, N_ROWS, N_FIXED = 5, 6, 2
COEF = np.array([-0.3, 0.8, 1.1, -0.4, 0.7])  # b, then the lower triangle of L
N_COEF = {1: 3, 2: 5}  # for one effect and for two

rng = np.random.default_rng(0)
SHAPE = (N_GROUPS, N_ROWS)
X = np.stack([np.ones(SHAPE), rng.normal(size=SHAPE)], axis=-1)  # Z is its first columns
Y = rng.integers(0, 2, SHAPE).astype(float)
OFFSET = rng.normal(0, 0.5, SHAPE)
FREQUENCIES = rng.integers(1, 4, SHAPE).astype(float)


def plain_loss(coef, is_probit, t, log_weights):
    """The mean negative log-likelihood for two effects. Autodiff sees the nodes move."""
    fixed = X @ coef[:N_FIXED] + OFFSET
    loadings = X @ jnp.array([[coef[2], 0], [coef[3], coef[4]]])

    def loss(z):
        s = (2 * Y - 1) * z
        probit = -jnp.log(erfc(-s / 2**0.5) / 2) if is_probit is not False else 0
        return jnp.sum(FREQUENCIES * jnp.where(is_probit, probit, jnp.log1p(jnp.exp(-s))), axis=1)

    def h(u):
        """For each group, the negative log of its integrand."""
        return loss(fixed + jnp.einsum("gnc,gc->gn", loadings, u)) + jnp.sum(u**2, axis=1) / 2

    def slope_and_root(u):
        """The gradient of h, and the upper triangular C with C·Cᵀ the inverse of its Hessian."""
        z = fixed + jnp.einsum("gnc,gc->gn", loadings, u)
        residuals, weights = jax.jvp(jax.grad(lambda z: loss(z).sum()), (z,), (np.ones(SHAPE),))
        M = jnp.einsum("gn,gna,gnc->acg", weights, loadings, loadings) + np.eye(2)[..., None]
        ratio = M[0, 1] / M[0, 0]
        first, second = M[0, 0] ** -0.5, (M[1, 1] - ratio * M[0, 1]) ** -0.5
        C = jnp.array([[first, -ratio * second], [0 * first, second]])
        return jnp.einsum("gn,gnc->gc", residuals, loadings) + u, C

    def newton_step(u, _):
        slope, C = slope_and_root(u)
        return u - jnp.einsum("acg,dcg,gd->ga", C, C, slope), C

    # Autodiff passes through every step of a scan, which compiles faster than a Python loop.
    mode, roots = jax.lax.scan(newton_step, jnp.zeros((N_GROUPS, 2)), length=12)
    C = roots[-1]
    terms = jnp.exp(log_weights[:, None] - jax.vmap(h)(mode + jnp.einsum("acg,kc->kga", C, t)))
    return -jnp.log(C[0, 0] * C[1, 1] * terms.sum(axis=0)).sum() / FREQUENCIES.sum()


def gauss_hermite(nodes):
    """The nodes in two dimensions, and their log weights over the normal density."""
    points, weights = hermegauss(nodes)
    grid = np.array(list(itertools.product(range(nodes), repeat=2)))
    logs = np.log(weights / np.sqrt(2 * np.pi)) + points**2 / 2
    return points[grid], logs[grid].sum(axis=1)


QUICKLY = {"xla_backend_optimization_level": 0}
plain_gradient = jax.jit(jax.value_and_grad(plain_loss), compiler_options=QUICKLY)
plain_hessian = jax.jit(jax.hessian(plain_loss), static_argnums=1, compiler_options=QUICKLY)


def by_hand(link, n_effects, nodes, order, is_exact):
    columns = X.reshape(-1, N_FIXED).T
    units = AdaptiveQuadrature.of(
        (columns, columns[:n_effects], Y.ravel(), OFFSET.ravel()),
        np.repeat(np.arange(N_GROUPS), N_ROWS),
        FREQUENCIES.ravel(),
        losses.on_vectors(Partial(losses.BY_NAME[link]), ()),
        nodes,
        is_exact,
    )
    return units.expand(None, COEF[: N_COEF[n_effects]], FREQUENCIES.sum(), order)


@pytest.mark.parametrize("link", ["logistic", "probit"])
@pytest.mark.parametrize("n_effects", [1, 2])
@pytest.mark.parametrize("nodes", [1, 3])
def test_the_gradient_follows_the_moving_nodes(link, n_effects, nodes):
    size = N_COEF[n_effects]
    # A second effect that moves no z integrates to exactly 1, so one compilation serves both.
    coef = np.where(np.arange(len(COEF)) < size, COEF, 0)
    t, log_weights = gauss_hermite(nodes)
    # Nor does it matter if the one node comes nine times, with a ninth of its weight.
    copies = 9 // len(t)
    rule = np.repeat(t, copies, axis=0), np.repeat(log_weights - np.log(copies), copies)
    value, gradient = plain_gradient(coef, link == "probit", *rule)
    found = by_hand(link, n_effects, nodes, order=1, is_exact=False)
    np.testing.assert_allclose(found.value, value, rtol=1e-10)
    np.testing.assert_allclose(found.gradient, gradient[:size], rtol=0, atol=1e-10)


@pytest.mark.slow
def test_many_nodes_give_the_hessian_without_moving():
    hessian = plain_hessian(COEF, False, *gauss_hermite(31))
    found = by_hand("logistic", 2, 31, order=2, is_exact=True)
    np.testing.assert_allclose(found.hessian, hessian, rtol=0, atol=1e-8)
