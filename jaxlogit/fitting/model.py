"""A model, apart from any rows."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jax.tree_util import Partial

from jaxlogit.core.penalties import Firth, Shrinkage
from jaxlogit.data.blocks import Design
from jaxlogit.data.further import main_design
from jaxlogit.data.matrices import ArrayDesign
from jaxlogit.families.family import Family
from jaxlogit.families.layout import Layout


class CustomPenalty(NamedTuple):
    given: Any  # the user's function
    traced: Partial | None  # of the flat coefficients. A saved model has none


class Prior(NamedTuple):
    """A log density of the coefficients, added once to the summed log-likelihood.

    It is normal about zero, or a user's function, or the sum of the two.
    """

    precisions: np.ndarray  # of the normal, for each column. Zero leaves a column free
    given: Any = None  # the user's function
    traced: Partial | None = None  # of the flat coefficients. A saved model has none
    curvatures: np.ndarray | None = None  # its usual one in each column, or zero if it has none
    values: np.ndarray | None = None  # at some points, by which it is known again
    name: str | None = None

    @property
    def has_function(self) -> bool:
        return self.curvatures is not None

    @property
    def strengths(self) -> np.ndarray:
        """About how much curvature it gives each column."""
        return self.precisions if self.curvatures is None else self.precisions + self.curvatures


class Smooth(NamedTuple):
    """A term s(x): a straight line, and wiggles whose coefficients have a normal prior."""

    term: str
    wiggles: np.ndarray  # their columns
    scale: float | None = None  # of that prior, once a solve has chosen it. Zero fixes them
    axes: np.ndarray = np.zeros((0, 0))  # uncorrelated combinations (rows), the best known first
    kept: np.ndarray = np.zeros(0)  # the share of each that the prior does not shrink away
    edf: float = 0.0  # its effective degrees of freedom: those shares, and 1 for the line
    doubt: np.ndarray = np.zeros((0, 0))  # a root of the variance that the scale's choice adds


@dataclass(frozen=True, eq=False)
class Model:
    """Its coefficients are one flat vector, and the family's layout says where each one acts."""

    family: Family
    design: Design
    unpenalised: np.ndarray  # for each column. Firth's penalty leaves them all unpenalised here
    penalty: Shrinkage | Firth | CustomPenalty | None = None  # an alpha has one entry a column
    penalty_note: str | None = None  # the penalty as the summary states it
    formula: str | None = None
    has_offset: bool = False
    offset_column: str | None = None  # lets prediction find the offset in new rows
    # Whether the penalty is weighed against the mean loss of a trial, though the loss takes a row's
    # trials together. Older stored fits weighed it against that of a row.
    penalises_by_trial: bool = False
    prior: Prior | None = None  # never beside a penalty
    smooths: tuple[Smooth, ...] = ()
    cost_of_wiggles: float = 0.0  # the log-likelihood less its integral over them

    @property
    def intercept(self) -> bool:
        return self.design.intercept

    @property
    def width(self) -> int:
        return len(self.unpenalised)

    @property
    def layout(self) -> Layout:
        return self.family.layout

    @property
    def size(self) -> int:
        return len(self.layout.names)

    @functools.cached_property
    def fixed(self) -> np.ndarray:
        """The value at which each coefficient is held, or NaN."""
        fixed = self.family.fixed.copy()
        for smooth in self.smooths:
            if smooth.scale == 0:
                fixed[np.isin(self.layout.columns, smooth.wiggles)] = 0
        return fixed

    def places_of(self, smooth: Smooth) -> np.ndarray:
        """Among the coefficients, those of its line and its wiggles."""
        return self.layout.places[0, list(self.design.terms[smooth.term])]

    @functools.cached_property
    def wiggly_columns(self) -> np.ndarray:
        return np.isin(range(self.width), [j for each in self.smooths for j in each.wiggles])

    @functools.cached_property
    def is_fixed(self) -> np.ndarray:
        return ~np.isnan(self.fixed)

    @functools.cached_property
    def fixed_columns(self) -> np.ndarray:
        """Which columns have a fixed coefficient, and so act as an offset does."""
        return np.bincount(self.layout.columns[self.is_fixed], minlength=self.width) > 0

    @functools.cached_property
    def loose_columns(self) -> np.ndarray:
        """Those that the data alone must determine, and that so can be redundant or diverge."""
        return self.unshrunk_columns & ~self.fixed_columns

    @property
    def unshrunk_columns(self) -> np.ndarray:
        """Those that neither a penalty nor a prior holds in place."""
        return self.unpenalised if self.prior is None else self.prior.strengths == 0

    @property
    def is_loss_alone(self) -> bool:
        """Whether nothing is added to the loss: no penalty and no prior."""
        return self.penalty is None and self.prior is None

    @property
    def has_prior_function(self) -> bool:
        return self.prior is not None and self.prior.has_function

    @property
    def is_convex(self) -> bool:
        return self.family.is_convex and not (self.is_firth or self.has_prior_function)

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
        """Whether the exact test for separation applies."""
        return self.family.is_monotone and not self.is_firth and bool(self.loose_columns.any())

    @property
    def penalises_every_slope(self) -> bool:
        return not self.loose_columns[int(self.intercept) :].any()

    @property
    def is_ridge(self) -> bool:
        return isinstance(self.penalty, Shrinkage) and not self.has_l1

    @property
    def is_standardised(self) -> bool:
        return isinstance(self.penalty, Shrinkage) and self.penalty.standardize

    def only(self, columns: np.ndarray) -> "Model":
        """With some of the columns, and no penalty or prior."""
        names = tuple(itertools.compress(self.design.names, columns))
        intercept = self.intercept and bool(columns[0])
        design = ArrayDesign(len(names) - intercept, intercept, names[intercept:])
        unpenalised = np.ones(len(names), bool)
        return Model(self.family.on(design), design, unpenalised, has_offset=self.has_offset)

    def by_coefficient(self, by_column: np.ndarray) -> np.ndarray:
        return by_column.take(self.layout.columns, axis=-1)

    @functools.cached_property
    def is_reported(self) -> np.ndarray:
        """Which coefficients users see: all but those of a reference class."""
        is_reported = np.ones(self.size, bool)
        is_reported[self.layout.places[self.family.anchored]] = False
        return is_reported

    def by_reported(self, by_column: np.ndarray) -> np.ndarray:
        return by_column.take(self.layout.columns[self.is_reported], axis=-1)

    def on_each_predictor(self, rows: np.ndarray) -> np.ndarray:
        """Linear functions of the columns' coefficients, for every predictor that has them free."""
        used, found = rows.any(axis=0), [np.zeros((0, self.size))]
        places, anchored = self.layout.places[:, used], self.family.anchored
        for own in map(list, sorted(set(map(tuple, places[~anchored].tolist())))):
            if -1 not in own:
                found.append(np.zeros((len(rows), self.size)))
                found[-1][:, own] = rows[:, used] * ~self.is_fixed[own]
                for reference in places[anchored]:
                    found[-1][:, reference] = -rows[:, used]
        stacked = np.vstack(found)
        return stacked[stacked.any(axis=1)]

    @functools.cached_property
    def is_special(self) -> np.ndarray:
        """Which coefficients are no column of the formula: thresholds, parameters and the like."""
        main, pairs = (
            main_design(self.design).names,
            zip(self.layout.names, self.layout.columns.tolist(), strict=True),
        )
        return np.array([j >= len(main) or name != main[j] for name, j in pairs], bool)

    @property
    def is_effect(self) -> np.ndarray:
        """Which reported coefficients are slopes of the formula's own terms."""
        columns = np.arange(self.width)
        return self.by_reported((columns >= self.intercept) & (columns < self.family.n_main))

    @property
    def bounds(self) -> np.ndarray:
        """Of each reported coefficient."""
        bounds = np.full((self.size, 2), [-np.inf, np.inf])
        bounds[self.layout.bounded] = self.layout.bounds
        return bounds[self.is_reported]

    def reported(self, coef: Any) -> Any:
        """The last axis as users see it. It works on JAX arrays too."""
        reporting = self.family.reporting
        if not self.family.anchored.any():
            return coef
        shown = reporting @ self.layout.by_predictor(coef)
        return shown.reshape(*coef.shape[:-1], len(reporting) * self.width)

    @functools.cached_property
    def functionals(self) -> np.ndarray:
        """Each reported coefficient as a linear function (row) of the flat ones."""
        return self.reported(np.eye(self.size)).T

    @property
    def index(self) -> pd.Index:
        return self.family.index

    @property
    def labels(self) -> list[str]:
        """As contrasts and messages name the reported coefficients."""
        index = self.index
        return [":".join(map(str, key)) for key in index] if index.nlevels > 1 else list(index)

    def predictors(self, X: Any, coef: np.ndarray, offset: np.ndarray | None) -> np.ndarray:
        """z as predictors × rows, for an X with no intercept column, and any batch of `coef`."""
        flat, first = self.layout.multipliers(coef).reshape(-1, self.width), int(self.intercept)
        z = (X @ flat[:, first:].T).T + (flat[:, :1] if first else 0)
        shape = (*coef.shape[:-1], self.family.n_predictors, X.shape[0])
        return self.with_offset(z.reshape(shape), offset)

    def with_offset(self, z: np.ndarray, offset: Any) -> np.ndarray:
        return z if offset is None else z + self.family.takes_offset[:, None] * offset
