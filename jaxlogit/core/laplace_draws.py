"""The gradient of an integral that Laplace's method approximates, from draws of its effects.

The exact gradient is the posterior mean of the gradient given the effects. Hamiltonian Monte Carlo
draws them: the normal approximation's part of the motion is a rotation, and is exact, so only the
small remainder is taken in steps. The notation is that of `laplace`.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxlogit.core.laplace import Integral, times

_TURNS = 3  # to a draw. They make a right angle, so it is all but independent of the last
_WARM_UP = 2  # draws, which are always accepted
_DRAWS_AT_ONCE = 100


class Point(NamedTuple):
    """f at some v, with its gradients."""

    v: np.ndarray
    value: float
    in_coef: np.ndarray
    in_v: np.ndarray


def gradient_draws(
    at: Callable[[np.ndarray], Point], integral: Integral, root: np.ndarray, owners: np.ndarray
) -> Iterator[np.ndarray]:
    """Ever more draws × coefficients, whose mean is the exact gradient.

    root·rootᵀ is the approximate covariance of v. Terms whose posterior mean is zero, by Stein's
    identity, cancel most of the noise.
    """
    gradients, controls, variances = [], [], np.vecdot(root, root)
    for point in itertools.islice(_draws(at, integral.modes, root), _WARM_UP, None):
        gradients.append(point.in_coef + np.tensordot(point.in_v, integral.mode_slopes, 2))
        shift, newton_step = point.v - integral.modes, times(root, times(root.mT, point.in_v))
        squares = shift * point.in_v - 1, shift * newton_step - variances
        controls.append(np.tensordot(squares, owners, 2).ravel())
        if len(gradients) % _DRAWS_AT_ONCE == 0:
            found, zeros = np.array(gradients), np.array(controls)
            yield found - zeros @ np.linalg.lstsq(zeros - zeros.mean(axis=0), found, 1e-8)[0]


def _draws(
    at: Callable[[np.ndarray], Point], modes: np.ndarray, root: np.ndarray
) -> Iterator[Point]:
    """With v = modes + root·u, the posterior of u is nearly standard normal."""
    rng, turn = np.random.default_rng(0), np.pi / 2 / _TURNS
    cos, sin = np.cos(turn), np.sin(turn)

    def half_kick(u: np.ndarray, point: Point) -> np.ndarray:
        return turn / 2 * (u - times(root.mT, point.in_v))

    last = np.zeros(modes.shape), at(modes)
    for count in itertools.count():
        (u, point), momentum = last, rng.standard_normal(modes.shape)
        energy = point.value + np.sum(momentum**2) / 2
        for _ in range(_TURNS):
            momentum = momentum + half_kick(u, point)
            u, momentum = cos * u + sin * momentum, cos * momentum - sin * u
            point = at(modes + times(root, u))
            momentum = momentum + half_kick(u, point)
        allowed = np.inf if count < _WARM_UP else rng.exponential()
        if point.value + np.sum(momentum**2) / 2 - energy < allowed:
            last = u, point
        yield last[1]
