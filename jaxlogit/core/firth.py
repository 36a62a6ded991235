"""Firth's penalty, −½·log det(I) over the total weight, where I = XᵀW(z)X is the information.

Autodiff gives the derivatives of one row's W. They reach the coefficients through X, by
d log det(I) = tr(I⁻¹·dI), where a row's share of that trace is its W times its variance of z.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogit.core import linear
from jaxlogit.core.autodiff import Quadratic
from jaxlogit.core.control import Array, each, namespace
from jaxlogit.core.likelihood import expected_information, information, row_information
from jaxlogit.core.losses import Loss
from jaxlogit.core.matrix import block_gram, product
from jaxlogit.core.objective import Objective
from jaxlogit.core.solvers.hessians import restrict
from jaxlogit.runtime.tiles import by_row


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
        trace = _Trace.at(objective, coef, matrix)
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
    trace = _Trace.at(objective, coef, _information(objective, coef))
    columns, W = rows.X.columns, row_information(objective.loss, rows.predictors(coef))
    direct = (trace.slope[:, None] * columns).reshape(len(coef), -1)
    indirect = [_variances(columns, a @ trace.covariance) * W for a in trace.changes(objective)]
    return (namespace(coef).stack(indirect).sum(axis=(1, 2)) - direct) / 2


def _information(objective: Objective, coef: Array) -> Array:
    return restrict(expected_information(objective, coef), objective.free)


class _Trace(NamedTuple):
    """tr(I⁻¹·XᵀW(z)X) as a function of each row's z, with I⁻¹ held still."""

    covariance: Array  # I⁻¹
    information_slopes: Array  # of each row's W
    slope: Array  # of each row's share of the trace
    curvature: Array

    @classmethod
    def at(cls, objective: Objective, coef: Array, matrix: Array) -> "_Trace":
        (rows,) = objective.blocks
        both_free = objective.free[..., None] & objective.free[..., None, :]
        covariance = namespace(coef).where(both_free, linear.inverse(matrix), 0)
        variances = _variances(rows.X.columns, covariance)
        flat = variances.reshape(*coef.shape[:-1], -1, variances.shape[-1])
        return cls(covariance, *by_row(_of_row, objective.loss, rows.predictors(coef), flat))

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


def _variances(columns: Array, covariance: Array) -> Array:
    """xᵀ·covariance·x for each row and each pair of predictors."""
    p = columns.shape[-2]
    lead, K = covariance.shape[:-2], covariance.shape[-1] // p
    mapped = product(covariance.reshape(*lead, K * p * K, p), columns)
    subscripts, mapped = "...kpmn,...pn->...kmn", mapped.reshape(*lead, K, p, K, -1)
    if isinstance(mapped, np.ndarray):
        return np.einsum(subscripts, mapped, columns)
    return jnp.einsum(subscripts, mapped, columns, precision="highest")
