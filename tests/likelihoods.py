"""Losses with parameters of their own. They have a module, so that fits of them can be pickled."""

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln

import jaxlogit as jl


def cross_entropy(p, y):
    return -y * jnp.log(p) - (1 - y) * jnp.log1p(-p)


def lapsing(z, y, lapse):
    return cross_entropy(lapse + (1 - 2 * lapse) * jax.nn.sigmoid(z), y)


def heteroskedastic(z, y, log_scale):
    return jl.losses.probit(z / jnp.exp(log_scale), y)


def scaled(z, y, log_scale):
    return jl.losses.logistic(z / jnp.exp(log_scale), y)


def beta_binomial(z, y, trials, log_precision):
    a, b = jnp.exp(log_precision) * jax.nn.sigmoid(jnp.array([z, -z]))
    top, bottom = jnp.array([y + a, trials - y + b, a + b]), jnp.array([a, b, trials + a + b])
    return jnp.sum(gammaln(bottom) - gammaln(top))


def binomial(z, y, trials):
    return trials * jax.nn.softplus(z) - y * z


def gamma(z, y):
    return z + y * jnp.exp(-z)


def normal(z, y, log_sd):
    return ((y - z) / jnp.exp(log_sd)) ** 2 / 2 + log_sd + jnp.log(2 * jnp.pi) / 2


def two_classes(z, y, gap):
    """A group lies `gap` above or below the others, with equal chances."""
    given = jax.vmap(lambda u: jnp.sum(jax.vmap(jl.losses.logistic)(z + u, y)))
    return -jax.nn.logsumexp(-given(jnp.array([-gap, gap])), b=0.5)


def adjacent(z, y, stretch, steps):
    """Adjacent categories: the log-odds of each level against the one below."""
    return -jax.nn.log_softmax(jnp.cumsum(jnp.append(0, z * stretch - jnp.append(0, steps))))[y]


def cauchit(z, y):
    return -jnp.log(0.5 + (2 * y - 1) * jnp.arctan(z) / jnp.pi)


def without_lapses(z, lapse):
    return jax.nn.sigmoid(z)
