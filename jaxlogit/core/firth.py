"""Firth's penalty, −½·log det(I) over the total weight, where I = XᵀW(z)X is the information.

Autodiff gives the derivatives of one row's W. They reach the coefficients through X, by
d log det(I) = tr(I⁻¹·dI), where a row's share of that trace is its W times its variance of z.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogit.core import linear
from jaxlogit.core.autodiff import Quadratic, row_derivatives
from jaxlogit.core.control import Array, each, namespace
from jaxlogit.core.likelihood import expected_information, information, row_information
from jaxlogit.core.losses import LOGISTIC, Loss, is_canonical
from jaxlogit.core.matrix import block_gram, product
from jaxlogit.core.objective import Objective
from jaxlogit.core.solvers.hessians import restrict
from jaxlogit.runtime.tiles import by_row

_SHIFT = 1e-5  # of z. A central difference over it is right to about ten digits


class Jeffreys(NamedTuple):
    """Firth's penalty, which is Jeffreys's prior. It needs the rows as one dense block."""

    def select(self, members: Array) -> "Jeffreys":
        return self

    def expand(self, objective: Objective, coef: Array, order: int) -> Quadratic:
        matrix = _information(objective, coef)
        factor = -0.5 / objective.total
        value = factor * linear.log_determinant(matrix)
        if order == 0:
            return Quadratic(value)
        (rows,) = objective.blocks
        trace = _Trace.at(objective, coef, matrix, order)
        weights = rows.weights[..., None, :]
        gradient = each(factor) * rows.summed(trace.slope * weights)
        if order == 1:
            return Quadratic(value, gradient)
        # ∂²log det(I)/∂a∂b = tr(I⁻¹·∂²I/∂a∂b) − tr(I⁻¹·∂I/∂a·I⁻¹·∂I/∂b)
        direct = block_gram(rows.X, trace.curvature * weights[..., None, :])
        changes = trace.changes(objective)
        flat, transposed = (a.reshape(*a.shape[:-2], -1) for a in (changes, changes.mT))
        return Quadratic(
            value, gradient, each(each(factor)) * (direct - product(flat, transposed.mT))
        )


def weight_slopes(objective: Objective, coef: Array) -> Array:
    """How the gradient of −½·log det(I) moves with each row's weight, as coefficients × rows."""
    (rows,) = objective.blocks
    trace = _Trace.at(objective, coef, _information(objective, coef), 1)
    columns, W = rows.X.columns, row_information(objective.loss, rows.predictors(coef))
    direct = (trace.slope[:, None] * columns).reshape(len(coef), -1)
    indirect = [_variances(columns, a @ trace.covariance) * W for a in trace.changes(objective)]
    return (namespace(coef).stack(indirect).sum(axis=(1, 2)) - direct) / 2


def potential_leverages(objective: Objective, coef: Array) -> tuple[Array, Array]:
    """The leverage of one trial at each row, had it the largest W of any, and also I⁻¹.

    It is large for an extreme row, whether or not the fit has pushed its chance to 0 or 1.
    """
    (rows,) = objective.blocks
    covariance = _covariance(objective, _information(objective, coef))
    W = row_information(objective.loss, rows.predictors(coef))
    variances = np.einsum("...kkn->...n", _variances(rows.X.columns, covariance))
    return variances * (rows.weights > 0) * each(W.max(axis=(-3, -2, -1))), covariance


def _covariance(objective: Objective, matrix: Array) -> Array:
    both_free = objective.free[..., None] & objective.free[..., None, :]
    return namespace(matrix).where(both_free, linear.inverse(matrix), 0)


def _information(objective: Objective, coef: Array) -> Array:
    return restrict(expected_information(objective, coef), objective.free)


class _Trace(NamedTuple):
    """tr(I⁻¹·XᵀW(z)X) as a function of each row's z, with I⁻¹ held still."""

    covariance: Array  # I⁻¹
    information_slopes: Array  # of each row's W
    slope: Array  # of each row's share of the trace
    curvature: Array

    @classmethod
    def at(cls, objective: Objective, coef: Array, matrix: Array, order: int) -> "_Trace":
        (rows,) = objective.blocks
        covariance = _covariance(objective, matrix)
        variances = _variances(rows.X.columns, covariance)
        flat = variances.reshape(*coef.shape[:-1], -1, variances.shape[-1])
        loss, z = objective.loss, rows.predictors(coef)
        if loss is LOGISTIC:
            slope, bend = _of_log_odds(z)
        elif z.shape[-2] > 1 or is_canonical(loss):
            return cls(covariance, *by_row(_of_row, loss, z, flat))
        else:
            slope, bend = _of_events(loss, z, order)
        curvature = (bend * flat)[..., None, :] if order == 2 else None
        return cls(covariance, slope[..., None, None, :], slope * flat, curvature)

    def changes(self, objective: Objective) -> Array:
        """I⁻¹·∂I/∂b for each coefficient."""
        (rows,) = objective.blocks
        xp = namespace(self.information_slopes)
        # A coefficient moves one predictor by one column, and so each row's W by their product.
        weighted = rows.X.columns * rows.weights[..., None, :]
        W = self.information_slopes[..., :, None, :, :, :] * weighted[..., None, :, None, None, :]
        W = W.reshape(*W.shape[:-5], -1, *W.shape[-3:])
        if rows.X.columns.ndim == 3:  # a batch of X lines up with the first axis only
            changes = xp.stack([block_gram(rows.X, w) for w in W.swapaxes(0, 1)], axis=1)
        else:
            changes = block_gram(rows.X, W)
        return product(xp.expand_dims(self.covariance, -3), changes)


def _of_row(loss: Loss, z: Array, variance: Array) -> tuple[Array, Array, Array]:
    def trace(z: Array) -> Array:
        return jnp.sum(information(loss, z).ravel() * variance)

    slopes = jnp.moveaxis(jax.jacfwd(information, 1)(loss, z), -1, 0)
    return slopes, jax.jacfwd(trace)(z), jax.jacfwd(jax.jacfwd(trace))(z)


def _of_log_odds(z: Array) -> tuple[Array, Array]:
    """W′ and W″ of the logistic loss, from the p and W that every fit compiles."""
    _, p, W = row_derivatives(LOGISTIC, z, namespace(z).zeros(z.shape[-2:], z.dtype))
    W = W[..., 0, :]
    return W * (1 - 2 * p), W * (1 - 6 * W)


def _of_events(loss: Loss, z: Array, order: int) -> tuple[Array, Array]:
    """W′ and, at the second order, W″, where the outcome is 0 or 1.

    There W = p′²/(p·(1 − p)), which is minus the product of the two outcomes' residuals. So W′
    needs only what every fit compiles, where `_of_row` would take seconds over a fourth derivative.
    """
    xp = namespace(z)

    def derivatives(z: Array) -> list[Quadratic]:
        return [row_derivatives(loss, z, xp.full(z.shape[-2:], y, z.dtype)) for y in (0, 1)]

    def weights(z: Array) -> Array:
        return xp.stack([found.hessian[..., 0, :] for found in derivatives(z)])

    zero, one = derivatives(z)
    r0, w0, r1, w1 = zero.gradient, zero.hessian[..., 0, :], one.gradient, one.hessian[..., 0, :]
    # Where an outcome has no chance, W is zero, though a plainly written loss gives 0 × ∞.
    is_possible = (xp.exp(-zero.value) * xp.exp(-one.value) > 0)[..., None, :]
    slope = xp.where(is_possible, -(w0 * r1 + r0 * w1), 0)
    if order < 2:
        return slope, None
    if xp is np:  # W″ does not move the estimate, so it is not worth compiling
        t0, t1 = (weights(z + _SHIFT) - weights(z - _SHIFT)) / (2 * _SHIFT)
    else:
        t0, t1 = jax.jvp(weights, (z,), (jnp.ones_like(z),))[1]
    return slope, xp.where(is_possible, -(t0 * r1 + 2 * w0 * w1 + r0 * t1), 0)


def _variances(columns: Array, covariance: Array) -> Array:
    """xᵀ·covariance·x for each row and each pair of predictors."""
    p = columns.shape[-2]
    lead, K = covariance.shape[:-2], covariance.shape[-1] // p
    mapped = product(covariance.reshape(*lead, K * p * K, p), columns)
    subscripts, mapped = "...kpmn,...pn->...kmn", mapped.reshape(*lead, K, p, K, -1)
    if isinstance(mapped, np.ndarray):
        return np.einsum(subscripts, mapped, columns)
    return jnp.einsum(subscripts, mapped, columns, precision="highest")
