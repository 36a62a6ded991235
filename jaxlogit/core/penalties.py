"""Penalties, added once to the weighted mean loss: as users state them, and as solvers see them."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial, register_dataclass

from jaxlogit.core.autodiff import Quadratic
from jaxlogit.core.control import Array, dot, each, namespace, select_if_batched
from jaxlogit.core.matrix import product
from jaxlogit.core.objective import Objective
from jaxlogit.runtime.tiles import compiled, pad


@register_dataclass
@dataclass(frozen=True)
class L2:
    """alpha/2·‖b‖². `alpha` is one number, or one for each term.

    With `standardize`, b is measured per standard deviation of its column, as in glmnet.
    """

    alpha: Any
    standardize: bool = field(default=False, metadata={"static": True})

    @property
    def l1_ratio(self) -> float:
        return 0.0


@register_dataclass
@dataclass(frozen=True)
class L1:
    """alpha·‖b‖₁, which sets coefficients to exactly zero. Arguments as for `L2`."""

    alpha: Any
    standardize: bool = field(default=False, metadata={"static": True})

    @property
    def l1_ratio(self) -> float:
        return 1.0


@register_dataclass
@dataclass(frozen=True)
class ElasticNet:
    """alpha·(l1_ratio·‖b‖₁ + (1 − l1_ratio)/2·‖b‖²). Zou and Hastie (2005)."""

    alpha: Any
    l1_ratio: Any = 0.5
    standardize: bool = field(default=False, metadata={"static": True})


@jax.tree_util.register_static
@dataclass(frozen=True)
class Firth:
    """Adds ½·log det(information) to the log-likelihood. Finite under separation. Firth (1993)."""


Shrinkage = L1 | L2 | ElasticNet


def strengths(penalty: Shrinkage, alpha: Any, column_sds: Any) -> tuple[Any, Any]:
    """The factors of |b| and of b²/2, for columns whose standard deviations are `column_sds`."""
    unit = column_sds if penalty.standardize else 1.0
    return alpha * penalty.l1_ratio * unit, alpha * (1 - penalty.l1_ratio) * unit**2


class Ridge(NamedTuple):
    """Σ strength·b²/2. A quadratic is its own expansion, so there is nothing to differentiate."""

    strength: Array

    def select(self, members: Array) -> "Ridge":
        return Ridge(select_if_batched(self.strength, members, 1))

    def expand(self, objective: Objective, coef: Array, order: int) -> Quadratic:
        hessian = None
        if order == 2:
            identity = namespace(coef).eye(coef.shape[-1], dtype=coef.dtype)
            hessian = identity * self.strength[..., None, :]
        return _quadratic(coef, self.strength * coef, hessian, order)


class MixedRidge(NamedTuple):
    """bᵀ·matrix·b/2: a ridge penalty in coordinates that mix its coefficients."""

    matrix: Array

    def select(self, members: Array) -> "MixedRidge":
        return MixedRidge(select_if_batched(self.matrix, members, 2))

    def expand(self, objective: Objective, coef: Array, order: int) -> Quadratic:
        return _quadratic(coef, _times(self.matrix, coef), self.matrix, order)


class Smooth(NamedTuple):
    """A multiple of any JAX function of axes·b, or of b itself."""

    function: Partial
    axes: Array = None
    multiple: Array = None

    def select(self, members: Array) -> "Smooth":
        axes = select_if_batched(self.axes, members, 2)
        return Smooth(self.function, axes, select_if_batched(self.multiple, members, 0))

    def expand(self, objective: Objective, coef: Array, order: int) -> Quadratic:
        axes = self.axes
        value, gradient, hessian = derivatives(
            self.function, coef if axes is None else _times(axes, coef)
        )
        if axes is not None:
            gradient, hessian = _times(axes.mT, gradient), product(axes.mT, product(hessian, axes))
        if (multiple := self.multiple) is not None:
            value, gradient = multiple * value, each(multiple) * gradient
            hessian = each(each(multiple)) * hessian
        return Quadratic(*(value, gradient, hessian)[: order + 1])


def derivatives(function: Partial, coef: Array) -> Quadratic:
    """Of a function of all the coefficients, which is compiled for their number."""
    if not isinstance(coef, np.ndarray):
        return _derivatives(function, coef)
    points = np.atleast_2d(coef)
    length = 32 if points.shape[1] <= 64 else 1
    kernel = compiled(_for_points, function, points.shape[1])
    tiles = [kernel(pad(points[i : i + length], length, 0)) for i in range(0, len(points), length)]
    members = slice(len(points)) if coef.ndim == 2 else 0
    return Quadratic(*(np.concatenate(parts)[members] for parts in zip(*tiles, strict=True)))


def _derivatives(function: Partial, coef: Array) -> Quadratic:
    return Quadratic(*jax.value_and_grad(function)(coef), jax.hessian(function)(coef))


_for_points = jax.vmap(_derivatives, (None, 0))


def _quadratic(coef: Array, slope: Array, hessian: Array, order: int) -> Quadratic:
    return Quadratic(*(dot(slope, coef) / 2, slope, hessian)[: order + 1])


def _times(matrix: Array, vector: Array) -> Array:
    return product(vector[..., None, :], matrix.mT)[..., 0, :]
