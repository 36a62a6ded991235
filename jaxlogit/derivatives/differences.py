"""Finite differences that choose their own steps and know their own error.

No fixed step suits both a column of millions and a column of millionths, so every step is a
fraction of the distance over which the function bends in that coordinate.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Function = Callable[[np.ndarray], np.ndarray]

EPSILON = np.finfo(float).eps
DISTANCES = 2.0 ** np.arange(-56, 44)
STEPS = 0.5 * 4.0 ** -np.arange(8)
TINY_STEP = 1e-7


class Slopes(NamedTuple):
    """Each array has the shape of the function's value, then an axis of coordinates."""

    estimate: np.ndarray
    error: np.ndarray  # infinite where no step gave an estimate
    jump: np.ndarray  # the slope to the right less the slope to the left; zero if smooth
    closest: np.ndarray  # over a tiny step: it may be all noise, but it seldom spans a kink


def bending_distance(
    function: Function, origin: np.ndarray, direction: np.ndarray, default: float
) -> float:
    """How far along `direction` the function stops looking like a low power of the distance.

    The second difference of a parabola quadruples when the distance doubles. That of a logistic
    loss does so until the scores reach about 1. Looking to one side ignores a kink at the origin.
    """
    start = function(origin)
    values = np.array([function(origin + distance * direction) for distance in DISTANCES])
    bend = np.abs(values[1:] - 2 * values[:-1] + start)
    growth = bend[1:] / bend[:-1]
    above_rounding = bend[:-1] > 1e3 * EPSILON * np.abs(values[1:-1])
    run = 0
    for end, regular in enumerate([*(above_rounding & (growth > 3) & (growth < 40)), False]):
        if not regular and run >= 5:  # noise can imitate a shorter run
            if end < len(growth) and np.isfinite(growth[end]):
                return float(DISTANCES[end])
            # It overflowed first, or went on for ever.
            if (ripple := _first_ripple(growth[end - run : end])) is not None:
                return float(DISTANCES[end - run + ripple])
            return float(DISTANCES[end]) if end < len(growth) else default
        run = run + 1 if regular else 0
    return default


def _first_ripple(growth: np.ndarray) -> int | None:
    """A probit loss is one parabola near the origin and another far out, with a ripple between."""
    sizes = np.abs(np.log2(growth / growth[0]))
    peaks = np.flatnonzero((sizes[:-1] > 0.01) & (sizes[:-1] > sizes[1:]))
    return int(peaks[0]) if len(peaks) else None


def slopes(function: Function, point: np.ndarray, lengths: np.ndarray) -> Slopes:
    """Central differences, extrapolated to a zero step from the pair of steps that does best."""
    centre = function(point)
    noise = _noise(function, point, lengths) + EPSILON * np.abs(centre)
    columns = []
    for unit, length in zip(np.eye(len(point)), lengths, strict=True):
        right = np.array([function(point + step * length * unit) for step in STEPS])
        left = np.array([function(point - step * length * unit) for step in STEPS])
        steps = (STEPS * length).reshape(-1, *[1] * centre.ndim)
        estimate, error = _best((right - left) / (2 * steps), noise / steps)
        jump = _settled_jump((right + left - 2 * centre) / steps)
        tiny = TINY_STEP * length
        closest = (function(point + tiny * unit) - function(point - tiny * unit)) / (2 * tiny)
        columns.append((estimate, error, jump, closest))
    return Slopes(*(np.stack(part, axis=-1) for part in zip(*columns, strict=True)))


def _best(central: np.ndarray, rounding: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    extrapolated = (16 * central[1:] - central[:-1]) / 15  # Richardson: cancels the step² term
    error = np.abs(np.diff(extrapolated, axis=0)) + rounding[2:]
    error = np.where(np.isnan(error), np.inf, error)
    best = error.argmin(axis=0, keepdims=True)
    return np.take_along_axis(extrapolated[1:], best, 0)[0], error.min(axis=0)


def _settled_jump(jumps: np.ndarray) -> np.ndarray:
    """As the step shrinks, curvature's share fades and noise's grows. A kink's stays the same."""
    finest = ((4 * jumps[1:] - jumps[:-1]) / 3)[-3:]
    return np.where(np.ptp(finest, axis=0) < 0.01 * np.abs(finest[0]), finest[0], 0.0)


def _noise(function: Function, point: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The error in the function's own values: what is left in eighth differences along rays.

    It can be far above rounding level. log(1 − σ(z)) is a staircase by z = 30, and tiny steps
    along one stair would agree with each other on a wrong slope.
    """
    rays = np.random.default_rng(0).uniform(0.5, 1.5, (2, len(point))) * lengths
    rays[1, ::2] *= -1
    spacings = np.concatenate([rays, -rays]) / (16 * np.sqrt(len(point)))
    values = np.array([[function(point + k * step) for step in spacings] for k in range(1, 21)])
    # Eighth differences magnify independent errors by √12870, about 113.
    left_over = np.abs(np.diff(values, n=8, axis=0)) / 113
    return np.fmax.reduce(np.where(np.isfinite(left_over), left_over, np.nan), axis=(0, 1))
