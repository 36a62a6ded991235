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
