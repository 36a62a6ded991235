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
from jaxlogit.families.joint import Joint

MOST_FORMED = 1500  # penalised coefficients: beyond this the Hessian is never formed


class CustomPenalty(NamedTuple):
    given: Any  # the user's function
    traced: Partial | None  # of the flat coefficients. A saved model has none


@dataclass(frozen=True, eq=False)
class Model:
    """Its coefficients are one flat vector: the design's columns for each predictor in turn,
    unless the family has a layout of its own."""

    family: Family
    design: Design
    unpenalised: np.ndarray  # for each column. Firth's penalty leaves them all unpenalised here
    penalty: Shrinkage | Firth | CustomPenalty | None = None  # an alpha has one entry a column
    penalty_note: str | None = None  # the penalty as the summary states it
    formula: str | None = None
    has_offset: bool = False
    offset_column: str | None = None  # lets prediction find the offset in new rows
    as_wide: bool = False  # for a smaller ridge, once it is known to be quick without a Hessian

    @property
    def intercept(self) -> bool:
        return self.design.intercept

    @property
    def width(self) -> int:
        return len(self.unpenalised)

    @property
    def size(self) -> int:
        layout = self.family.layout
        return self.family.n_predictors * self.width if layout is None else len(layout.names)

    @property
    def fixed(self) -> np.ndarray:
        """The value at which each coefficient is held, or NaN."""
        return self.family.fixed if isinstance(self.family, Joint) else np.full(self.size, np.nan)

    @property
    def is_convex(self) -> bool:
        return self.family.is_convex and not self.is_firth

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
    def penalises_every_slope(self) -> bool:
        return bool(self.unpenalised.sum() <= self.intercept)

    @property
    def is_too_wide(self) -> bool:
        """Whether its Hessian is never formed."""
        is_large = self.size > MOST_FORMED
        return is_large and isinstance(self.penalty, Shrinkage) and not self.family.layout

    @property
    def is_wide(self) -> bool:
        return self.is_too_wide or (self.as_wide and isinstance(self.penalty, Shrinkage))

    @property
    def is_ridge(self) -> bool:
        """Whether the penalty is L2 alone and has a matrix, so that its columns may be mixed."""
        return isinstance(self.penalty, Shrinkage) and not (self.has_l1 or self.is_wide)

    @functools.cached_property
    def anchored(self) -> np.ndarray:
        """The coefficients that stay at zero, as no penalty settles a shift of all predictors."""
        if self.family.layout is not None:
            return np.zeros(self.size, bool)
        return (self.family.anchored[:, None] & (self.unpenalised | self.is_ridge)).ravel()

    def by_predictor(self, coef: np.ndarray) -> np.ndarray:
        """The last axis as predictors × columns."""
        if (layout := self.family.layout) is None:
            return coef.reshape(*coef.shape[:-1], self.family.n_predictors, self.width)
        return np.where(layout.places < 0, 0, (coef * layout.signs)[..., layout.places])

    def from_predictors(self, slopes: np.ndarray) -> np.ndarray:
        """The transpose: from derivatives by predictor and column to those by coefficient."""
        flat = slopes.reshape(*slopes.shape[:-2], -1)
        if (layout := self.family.layout) is None:
            return flat
        cells = layout.places.ravel()
        order = np.argsort(cells, kind="stable")
        starts = np.searchsorted(cells[order], np.arange(self.size))
        return np.add.reduceat(flat[..., order], starts, axis=-1) * layout.signs

    def by_coefficient(self, by_column: np.ndarray) -> np.ndarray:
        if self.family.layout is not None:
            return by_column[..., self.family.layout.columns]
        return np.concatenate([by_column] * self.family.n_predictors, axis=-1)

    def by_reported(self, by_column: np.ndarray) -> np.ndarray:
        if self.family.layout is not None:
            return self.by_coefficient(by_column)
        return np.concatenate([by_column] * len(self.family.reporting), axis=-1)

    def on_each_predictor(self, rows: np.ndarray) -> np.ndarray:
        """Linear functions of the columns' coefficients, for every predictor that has them free."""
        if (layout := self.family.layout) is None:
            return np.kron(self.family.reporting, rows)
        used, found = rows.any(axis=0), []
        for cells in np.unique(layout.places[:, used], axis=0):
            if np.all(cells >= 0):
                found.append(np.zeros((len(rows), self.size)))
                found[-1][:, cells] = rows[:, used] * np.isnan(self.fixed[cells])
        found = np.vstack([np.zeros((0, self.size)), *found])
        return found[found.any(axis=1)]

    @property
    def is_effect(self) -> np.ndarray:
        """Which reported coefficients are slopes of the formula's own terms."""
        main = getattr(self.design, "main", self.design)
        columns = np.arange(self.width)
        return self.by_reported((columns >= self.intercept) & (columns < len(main.names)))

    @property
    def bounds(self) -> np.ndarray:
        """Of each reported coefficient."""
        bounds, layout = np.tile([-np.inf, np.inf], (len(self.is_effect), 1)), self.family.layout
        if layout is not None:
            bounds[layout.bounded] = layout.bounds
        return bounds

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
        flat, first = self.by_predictor(coef).reshape(-1, self.width), int(self.intercept)
        z = (X @ flat[:, first:].T).T + (flat[:, :1] if first else 0)
        shape = (*coef.shape[:-1], self.family.n_predictors, X.shape[0])
        return self.with_offset(z.reshape(shape), offset)

    def with_offset(self, z: np.ndarray, offset: Any) -> np.ndarray:
        return z if offset is None else z + self.family.takes_offset[:, None] * offset
