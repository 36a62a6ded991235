"""Penalties, added once to the weighted mean loss."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array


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


def strengths(penalty: Shrinkage, alpha: Any, spread: Any) -> tuple[Any, Any]:
    """The factors of |b| and of b²/2, for columns whose standard deviations are `spread`."""
    unit = spread if penalty.standardize else 1.0
    return alpha * penalty.l1_ratio * unit, alpha * (1 - penalty.l1_ratio) * unit**2


def ridge(strength: Array, coef: Array) -> Array:
    return jnp.sum(strength * coef**2) / 2


def ridge_about_mean(strength: Array, coef: Array) -> Array:
    """For softmax: `ridge` at the shift of all classes that makes it least. A faint penalty would
    otherwise be all that resists the shift, and be lost in rounding."""
    return ridge(strength, coef - jnp.mean(coef, axis=1, keepdims=True))
