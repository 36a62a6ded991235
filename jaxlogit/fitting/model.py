"""A model, apart from any rows."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jax.tree_util import Partial

from jaxlogit.core.penalties import Firth, Shrinkage
from jaxlogit.data.blocks import Design
from jaxlogit.families.family import Family

MOST_FORMED = 1500  # penalised coefficients: beyond this the Hessian is never formed


class CustomPenalty(NamedTuple):
    given: Any  # the user's function
    traced: Partial | None  # of the flat coefficients. A saved model has none


@dataclass(frozen=True, eq=False)
class Model:
    """Its coefficients are one flat vector: the design's columns, for each predictor in turn."""

    family: Family
    design: Design
    unpenalised: np.ndarray  # for each column. Firth's penalty leaves them all unpenalised here
    penalty: Shrinkage | Firth | CustomPenalty | None = None  # an alpha has one entry a column
    penalty_note: str | None = None  # the penalty as the summary states it
    formula: str | None = None
    has_offset: bool = False
    offset_column: str | None = None  # lets prediction find the offset in new rows

    @property
    def intercept(self) -> bool:
        return self.design.intercept

    @property
    def width(self) -> int:
        return len(self.unpenalised)

    @property
    def size(self) -> int:
        return self.family.n_predictors * self.width

    @property
    def is_firth(self) -> bool:
        return isinstance(self.penalty, Firth)

    @property
    def is_shrunk(self) -> bool:
        return self.penalty is not None and not self.is_firth

    @property
    def has_l1(self) -> bool:
        return isinstance(self.penalty, Shrinkage) and self.penalty.l1_ratio > 0

    @property
    def can_separate(self) -> bool:
        return self.family.is_monotone and not self.is_firth and bool(self.unpenalised.any())

    @property
    def is_wide(self) -> bool:
        return isinstance(self.penalty, Shrinkage) and self.size > MOST_FORMED

    @property
    def is_ridge(self) -> bool:
        """Whether the penalty is L2 alone and has a matrix, so that its columns may be mixed."""
        return isinstance(self.penalty, Shrinkage) and not (self.has_l1 or self.is_wide)

    @functools.cached_property
    def anchored(self) -> np.ndarray:
        """The coefficients that stay at zero, since no penalty settles a shift of all predictors."""
        return (self.family.anchored[:, None] & (self.unpenalised | self.is_ridge)).ravel()

    def by_predictor(self, coef: np.ndarray) -> np.ndarray:
        """The last axis as predictors × columns."""
        return coef.reshape(*coef.shape[:-1], self.family.n_predictors, self.width)

    def by_coefficient(self, by_column: np.ndarray) -> np.ndarray:
        return np.concatenate([by_column] * self.family.n_predictors, axis=-1)

    def by_reported(self, by_column: np.ndarray) -> np.ndarray:
        return np.concatenate([by_column] * len(self.family.reporting), axis=-1)

    def reported(self, coef: Any) -> Any:
        """The last axis as users see it. It works on JAX arrays too."""
        reporting = self.family.reporting
        if not self.family.anchored.any():
            return coef
        shown = reporting @ self.by_predictor(coef)
        return shown.reshape(*coef.shape[:-1], len(reporting) * self.width)

    @functools.cached_property
    def functionals(self) -> np.ndarray:
        """Each reported coefficient as a linear function (row) of the flat ones."""
        return self.reported(np.eye(self.size)).T

    @property
    def index(self) -> pd.Index:
        return self.family.coef_index(self.design.names)

    @property
    def labels(self) -> list[str]:
        return self.family.coef_labels(self.design.names)

    def predictors(self, X: Any, coef: np.ndarray, offset: np.ndarray | None) -> np.ndarray:
        """z as predictors × rows, for an X with no intercept column, and any batch of `coef`."""
        flat, first = coef.reshape(-1, self.width), int(self.intercept)
        z = (X @ flat[:, first:].T).T + (flat[:, :1] if first else 0)
        z = z.reshape(*coef.shape[:-1], self.family.n_predictors, X.shape[0])
        return z if offset is None else z + offset
