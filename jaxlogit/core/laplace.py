"""Laplace's approximation, which integrates out effects whose normal prior has an unknown scale.

The effects are b = scale·v, for a standard normal v. With f(v) = loss + |v|²/2, the negative log
of the integral is f(v̂) + ½·log det ∇²f(v̂) at the mode v̂. A scale may be any number, so that
zero is an ordinary point. The groups of a random intercept are such effects, and so are the wiggles
of a smooth. docs/methods.md derives the derivatives.

Effects are held as blocks × length, where no curvature joins two blocks.
"""

from typing import NamedTuple

import numpy as np

from jaxlogit.core import linear
from jaxlogit.core.autodiff import Quadratic


class Expansion(NamedTuple):
    """A summed loss to second order, in some coefficients and in the effects."""

    in_coef: Quadratic
    effects: np.ndarray  # around which it is taken
    slopes: np.ndarray
    curvature: np.ndarray  # blocks × length × length
    cross: np.ndarray  # blocks × length × coefficients


class Integral(NamedTuple):
    """Derivatives are in the coefficients and then the scales, along the last axis."""

    marginal: Quadratic  # the negative log of the integral
    modes: np.ndarray  # v̂
    mode_slopes: np.ndarray
    effects: np.ndarray  # scale·v̂
    effect_slopes: np.ndarray
    covariance: np.ndarray  # of the effects, given the coefficients and the scales


def precision(curvature: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    """∇²f(v), from the loss's curvature in the effects and the scale of each one."""
    scaled = deviations[..., None] * curvature * deviations[..., None, :]
    return scaled + np.eye(deviations.shape[-1])


def integrate(loss: Expansion, owners: np.ndarray, scales: np.ndarray) -> Integral:
    """Exactly, for the expansion. It is Laplace's value for the loss itself if taken at the mode.

    `owners` is blocks × length × scales, and holds 1 where an effect has that scale.
    """
    deviations, A = owners @ scales, loss.curvature
    root = linear.inverse_root(precision(A, deviations))
    inverse = root @ root.mT
    modes = times(inverse, deviations * (times(A, loss.effects) - loss.slopes))
    move = deviations * modes - loss.effects
    slopes = loss.slopes + times(A, move)

    # f at its minimum. A scale acts as a coefficient would, on the column of its modes.
    value, gradient, hessian = loss.in_coef
    value = value + np.sum((loss.slopes + slopes) * move + modes**2) / 2
    columns, n_coef = owners * modes[..., None], len(gradient)
    gradient = np.concatenate([gradient + _inner(move, loss.cross), _inner(slopes, columns)])
    cross = np.concatenate([loss.cross, A @ columns], axis=-1)
    hessian = np.block([[hessian, _inner(loss.cross, columns)], [_inner(columns, cross)]])

    # The modes follow the coefficients and the scales, which takes away some curvature.
    pull = deviations[..., None] * cross
    pull[..., n_coef:] += owners * slopes[..., None]
    mode_slopes = -inverse @ pull
    hessian += _inner(pull, mode_slopes)
    effect_slopes = deviations[..., None] * mode_slopes
    effect_slopes[..., n_coef:] += columns

    # Half the log determinant.
    scaled = A * deviations[..., None, :]
    shrunk = scaled @ inverse
    second = inverse * (A - shrunk @ scaled.mT) - shrunk * shrunk.mT
    value -= np.log(linear.diagonal(root)).sum()
    gradient[n_coef:] += _inner(linear.diagonal(shrunk), owners)
    hessian[n_coef:, n_coef:] += _inner(owners, second @ owners)

    covariance = deviations[..., None] * inverse * deviations[..., None, :]
    marginal = Quadratic(value, gradient, hessian)
    return Integral(marginal, modes, mode_slopes, deviations * modes, effect_slopes, covariance)


def times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.vecdot(matrices, vectors[..., None, :])


def _inner(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Summed over all the effects."""
    return np.tensordot(a, b, ((0, 1), (0, 1)))
