"""A row's chances in a mixed model, averaged over the population of random effects.

They depend on two numbers: the mean of the row's z, and its variance. Each row would take an
integral, so many rows share a Chebyshev series in those two. That agrees with the integral to ten
digits, and is some 50 times as fast.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from numpy.polynomial.chebyshev import chebder, chebpts1, chebvander
from scipy.special import logsumexp

from jaxlogit.core.control import Array, namespace
from jaxlogit.families.family import log_chances
from jaxlogit.runtime.threads import batches
from jaxlogit.runtime.tiles import by_row

_TERMS = (32, 12)  # of a series, in the mean and in the variance. Each takes one integral
_LEAST_SHARING = 1500  # rows. Fewer do not repay a series
_NEGLIGIBLE = 1e-10  # in the log-odds, for its last terms
_MARGIN = 0.01  # around the rows, so that a series has slopes even if they are all alike
_DERIVATIVES = ((0, 0), (1, 0), (0, 1), (2, 0), (1, 1), (0, 2))  # their orders in each coordinate


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Moments:
    """z holds the fixed part, and then each effect's column times its standard deviation.

    The correlations of the first factor's effects come between those effects and any others.
    """

    n_correlated: int

    def __call__(self, z: Array) -> tuple[Array, Array]:
        """The mean and the variance of a row's linear predictor."""
        q, (a, b) = self.n_correlated, np.tril_indices(self.n_correlated, -1)
        deviations, correlations, others = z[1 : 1 + q], z[1 + q :][: len(a)], z[1 + q + len(a) :]
        covariances = correlations * deviations[a] * deviations[b]
        variances = (deviations**2).sum(axis=0) + (others**2).sum(axis=0)
        return z[0], variances + 2 * covariances.sum(axis=0)


def population_link(link: Partial, n_correlated: int) -> Partial:
    return Partial(_averaged, link, _Moments(n_correlated))


def of_many_rows(function: Callable[..., tuple], link: Partial, z: np.ndarray, order: int) -> tuple:
    """`by_row(function, link, z)`, where `function` differentiates the link up to that order."""
    if z.size < _LEAST_SHARING * z.shape[-2]:
        return by_row(function, link, z)
    rows = np.moveaxis(z, -2, 0).reshape(z.shape[-2], -1)
    taylor, unshared = _log_odds(link, rows, _DERIVATIVES[: (1, 3, 6)[order]])
    near = by_row(_apply, Partial(_near_a_row, Partial(function), link.args[1]), rows, taylor)
    parts = [np.array(part) for part in near]
    if len(unshared):
        for part, own in zip(parts, by_row(function, link, rows[:, unshared]), strict=True):
            part[..., unshared] = own
    if z.ndim == 2:
        return tuple(parts)
    return tuple(np.moveaxis(part.reshape(*part.shape[:-1], len(z), -1), -2, 0) for part in parts)


# The integral


def _averaged(link: Partial, moments: _Moments, z: jax.Array) -> jax.Array:
    mean, variance = moments(z)
    deviation = jnp.sqrt(jnp.maximum(variance, 1e-12))
    u, log_weights = jax.lax.stop_gradient(_nodes_around(mean, deviation))
    logs = jax.vmap(link)((mean + deviation * u)[:, None])
    return jax.nn.logsumexp(logs + jax.nn.log_softmax(log_weights)[:, None], axis=0)


def _nodes_around(mean: Array, deviation: Array) -> tuple[Array, Array]:
    """A trapezoid rule for a normal u, densest where the chance rises, which may be a step.

    The nodes are the first axis, and their weights are known only up to a factor.
    """
    xp = namespace(mean)
    rise, width = xp.clip(-mean / deviation, -8, 8), 2 / deviation
    even = xp.linspace(xp.arcsinh((-8 - rise) / width), xp.arcsinh((8 - rise) / width), 129)
    u = rise + width * xp.sinh(even)
    return u, xp.log(xp.cosh(even)) - u**2 / 2


# The series


def _coordinates(moments: _Moments, z: Array) -> Array:
    """The mean and the variance, on scales over which the log-odds are smooth however far out."""
    xp, (mean, variance) = namespace(z), moments(z)
    spread = xp.sqrt(4 + variance)
    return xp.stack([xp.arcsinh(mean / spread), xp.log(spread / 2)])


def _log_odds(link: Partial, z: np.ndarray, derivatives: tuple) -> tuple[np.ndarray, np.ndarray]:
    """Those derivatives at each row, and the positions of the rows that no series serves.

    The rows are halved until a series converges over their range, or they are too few to halve.
    """
    with np.errstate(all="ignore"):
        places = _coordinates(link.args[1], z)
    is_finite = np.isfinite(places).all(axis=0)
    found = np.zeros((len(derivatives), z.shape[1]))
    waiting, unshared = [np.flatnonzero(is_finite)], [np.flatnonzero(~is_finite)]
    while waiting:
        if not len(rows := waiting.pop()):
            continue
        own = places.take(rows, axis=1)
        least, most = own.min(axis=1), own.max(axis=1)
        lower, upper = np.maximum(least - _MARGIN, [-np.inf, 0]), most + _MARGIN
        middle, radius = (upper + lower) / 2, (upper - lower) / 2
        series = _series(population_link(link.args[0], 1), middle, radius)
        errors = np.array([np.abs(series[-2:]).max(), np.abs(series[:, -2:]).max()])
        can_split = most - least > 2 * _MARGIN
        if errors.max() < _NEGLIGIBLE:
            scaled = (own - middle[:, None]) / radius[:, None]
            found[:, rows] = _evaluate(series, scaled, radius, derivatives)
        elif can_split.any() and len(rows) >= _LEAST_SHARING:
            axis = np.where(can_split, errors, -1).argmax()
            is_low = own[axis] < (least[axis] + most[axis]) / 2
            waiting += [rows[is_low], rows[~is_low]]
        else:
            unshared.append(rows)
    return found, np.concatenate(unshared)


def _series(link: Partial, middle: np.ndarray, radius: np.ndarray) -> np.ndarray:
    """The coefficients that give the log-odds exactly at a grid of Chebyshev's points."""
    points = [chebpts1(count) for count in _TERMS]
    grid = middle[:, None] + radius[:, None] * np.reshape(np.meshgrid(*points), (2, -1))
    first, second = (np.linalg.inv(chebvander(each, len(each) - 1)) for each in points)
    with np.errstate(all="ignore"):
        spread = 2 * np.exp(grid[1])
        mean, deviation = spread * np.sinh(grid[0]), np.sqrt(np.maximum(spread**2 - 4, 1e-12))
        # This is `_averaged` in NumPy, since compiling that takes longer than all these integrals.
        u, log_weights = _nodes_around(mean, deviation)
        at_nodes = log_chances(link.args[0], (mean + deviation * u).reshape(1, -1))
        logs = logsumexp(at_nodes.reshape(2, *u.shape) + log_weights, axis=1)
        return first @ (logs[1] - logs[0]).reshape(_TERMS[::-1]).T @ second.T


def _evaluate(series: np.ndarray, scaled: np.ndarray, radius: Any, derivatives: tuple) -> Any:
    each_series = [
        chebder(chebder(series, i, 1 / radius[0], 0), j, 1 / radius[1], 1) for i, j in derivatives
    ]
    found = np.empty((len(derivatives), scaled.shape[1]))
    for some in batches(scaled.shape[1], 8 * sum(_TERMS), 2**20):  # that stay in the cache
        first, second = (chebvander(scaled[k, some], _TERMS[k] - 1).T for k in (0, 1))
        for values, own in zip(found, each_series, strict=True):
            values[some] = np.einsum("jn,jn->n", own.T @ first[: len(own)], second[: len(own.T)])
    return found


def _near_a_row(
    function: Callable[..., tuple], moments: _Moments, z: jax.Array, taylor: jax.Array
) -> tuple:
    """Autodiff goes through the row's own Taylor polynomial, and from there to its z."""
    centre = _coordinates(moments, z)

    def link(near: jax.Array) -> jax.Array:
        x, y = _coordinates(moments, near) - centre
        powers = [1, x, y, x * x / 2, x * y, y * y / 2]
        log_odds = taylor[0] + sum(taylor[k] * powers[k] for k in range(1, len(taylor)))
        return jax.nn.log_sigmoid(jnp.stack([-log_odds, log_odds]))

    return function(link, z)


def _apply(function: Partial, *arrays: jax.Array) -> tuple:
    return function(*arrays)
