"""A model, apart from its data."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.tree_util import Partial

from jaxlogit.core.losses import softmax
from jaxlogit.core.penalties import Firth, Shrinkage


@dataclass(frozen=True)
class LossTraits:
    function: Partial
    name: str
    is_likelihood: bool = True  # exp(−loss) sums to 1 over the outcomes
    has_odds: bool = False  # z is the log-odds, so observed and expected curvature agree
    is_monotone: bool = True  # more confidence in the right outcome never costs, so b can diverge

    @property
    def is_softmax(self) -> bool:
        return self.function.func is softmax


@dataclass(frozen=True)
class Specification:
    loss: LossTraits
    intercept: bool
    unpenalised: np.ndarray  # for each column. Firth's penalty leaves them all unpenalised here
    n_classes: int | None = None  # for softmax
    penalty: Shrinkage | Firth | Partial | None = None  # any alpha has an entry for each column

    @property
    def shape(self) -> tuple[int, ...]:
        p = len(self.unpenalised)
        return (p,) if self.n_classes is None else (p, self.n_classes)

    @property
    def is_firth(self) -> bool:
        return isinstance(self.penalty, Firth)

    @property
    def is_shrunk(self) -> bool:
        return self.penalty is not None and not self.is_firth

    @property
    def can_separate(self) -> bool:
        return self.loss.is_monotone and not self.is_firth and bool(self.unpenalised.any())

    @property
    def is_wide(self) -> bool:
        """Whether products with the Hessian take the place of the matrix."""
        return isinstance(self.penalty, Shrinkage) and int(np.prod(self.shape)) > 1500

    @property
    def is_ridge(self) -> bool:
        """Whether the penalty is L2 alone and has a matrix, so that its columns may be mixed."""
        is_l2 = isinstance(self.penalty, Shrinkage) and self.penalty.l1_ratio == 0
        return is_l2 and not self.is_wide

    @property
    def shiftable(self) -> np.ndarray:
        """The softmax columns in which a shift of all classes changes nothing."""
        return self.unpenalised | self.is_ridge

    def by_coefficient(self, by_column: np.ndarray) -> np.ndarray:
        """Repeat a value for each column (the last axis) across the classes."""
        if self.n_classes is None:
            return by_column
        return np.repeat(by_column[..., None], self.n_classes, axis=-1)


@dataclass(frozen=True)
class Solver:
    method: Any = "newton"
    max_steps: int | None = None
    tol: float | None = None
    batch_size: int | None = None
    seed: int = 0

    @property
    def is_newton(self) -> bool:
        return isinstance(self.method, str)


def against_reference(coef: Any, n_classes: int | None) -> Any:
    """The last axes of `coef` as users see them: one, class by class, each minus the reference."""
    if n_classes is None:
        return coef
    return (coef[..., 1:] - coef[..., :1]).swapaxes(-1, -2).reshape(*coef.shape[:-2], -1)
