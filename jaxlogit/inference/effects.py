"""Quantities that are functions of the coefficients. Each gives a vector, the coefficients last."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import logsumexp
from jaxtyping import Array

from jaxlogit.fitting.divergence import Limit
from jaxlogit.fitting.refit import Refits


def log_odds(log_chances: Array) -> Array:
    """Of each outcome (the last axis) against all the others."""
    others = ~jnp.eye(log_chances.shape[-1], dtype=bool)
    return log_chances - logsumexp(jnp.where(others, log_chances[..., None, :], -jnp.inf), axis=-1)


def predicted_log_odds(link: Callable, events: Array, X: Array, offset: Any, coef: Array) -> Array:
    return log_odds(jax.vmap(link)(X @ coef + offset))[:, events].ravel()


def standardised_risks(
    link: Callable, events: Array, scenarios: Array, offset: Any, shares: Array, coef: Array
) -> Array:
    """Each scenario's mean risk as log-odds, then log ratios and differences from the first."""
    log_chances = jax.vmap(jax.vmap(link))(scenarios @ coef + offset)
    log_risks = logsumexp(log_chances + jnp.log(shares)[:, None], axis=1)
    chosen = log_risks[:, events].T
    parts = [log_odds(log_risks)[:, events].T, chosen[:, 1:] - chosen[:, :1]]
    parts.append(jnp.exp(chosen[:, 1:]) - jnp.exp(chosen[:, :1]))
    return jnp.concatenate([part.ravel() for part in parts])


def mean_slope(
    link: Callable, events: Array, X: Array, rates: Array, offset: Any, shares: Array, coef: Array
) -> Array:
    """The mean derivative of the probability, when the rows of X change at the given `rates`."""

    def chances(z: Array) -> Array:
        return jnp.exp(jax.vmap(link)(z))[:, events]

    return shares @ jax.jvp(chances, (X @ coef + offset,), (rates @ coef,))[1]


@jax.jit
def value_and_jacobian(function: Callable, coef: Array) -> tuple[Array, Array]:
    value = function(coef)
    differentiate = jax.jacrev if value.size < coef.size else jax.jacfwd
    return value, differentiate(function)(coef).reshape(value.size, coef.size)


def resampled_values(function: Callable, refits: Refits) -> np.ndarray:
    """The function at each refit, or its limit where the refit has no finite estimate."""
    values = np.array(_for_each(function, refits.finite))
    for i, limit in refits.limits.items():
        values[i] = _limit_of(function, limit, refits.finite.shape[1:])
    return values


def _limit_of(function: Callable, limit: Limit, shape: tuple[int, ...]) -> np.ndarray:
    """NaN where the value depends on what the rows leave open."""
    slopes = np.asarray(value_and_jacobian(function, limit.far.reshape(shape))[1])
    slopes = np.nan_to_num(slopes, posinf=0, neginf=0)
    drift = limit.drift(np.where(np.abs(slopes).max(axis=1, keepdims=True) > 1e-20, slopes, 0))

    def along(direction: np.ndarray) -> np.ndarray:
        points = limit.finite + np.outer([1e2, 1e4, 1e6], direction)
        near, further, furthest = np.asarray(_for_each(function, points.reshape(3, *shape)))
        with np.errstate(invalid="ignore"):
            first, second = np.abs(further - near), np.abs(furthest - further)
            settled = np.where(first <= 1e-8 * (1 + np.abs(near)), near, furthest)
            grows = (drift != 0) & (second > 0.05 * first + 1e-6)
            return np.where(grows, (furthest - further) * np.inf, settled)

    # A risk that has reached 0 or 1 has no slope left to show that another direction changes it.
    value, determined = along(limit.direction), ~np.isnan(drift)
    for direction in limit.other_directions():
        determined &= np.isclose(along(direction), value, rtol=1e-4, atol=1e-4)
    return np.where(determined, value, np.nan)


@jax.jit
def _for_each(function: Callable, coefs: Array) -> Array:
    return jax.lax.map(function, coefs, batch_size=8)
