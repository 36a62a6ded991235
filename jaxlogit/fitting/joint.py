"""The problem of a `Joint` family: one small dense matrix takes θ to the coefficients.

Bounded coefficients then pass through a smooth map, so that the solver needs no constraints.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from jaxlogit.core import penalties
from jaxlogit.core.objective import Objective
from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import Blocks, weights_of, with_intercept
from jaxlogit.families.joint import Joint, one_row_each
from jaxlogit.fitting import rank
from jaxlogit.fitting.basis import Basis
from jaxlogit.fitting.conditioning import find_basis, standard_deviations
from jaxlogit.fitting.model import CustomPenalty, Model
from jaxlogit.fitting.problem import Problem, set_up
from jaxlogit.runtime.tiles import by_row

MARGIN = 0.1  # from a bound, for a start, in the solver's coordinates
_ON_BOUND = 1e-5  # likewise, for an estimate


class Tangent(NamedTuple):
    """The linear map from small changes of θ to those of the coefficients."""

    T: np.ndarray

    def to_user(self, theta: np.ndarray) -> np.ndarray:
        return theta @ self.T.T

    def matrix(self, n_predictors: int = 1) -> np.ndarray:
        return self.T


class JointBasis(NamedTuple):
    family: Joint
    center: np.ndarray  # the solver's columns are (X − center)·axes
    axes: np.ndarray
    T: np.ndarray
    null: np.ndarray  # as `Estimate.null`
    nodes: int | None  # of any quadrature

    @property
    def mixing(self) -> np.ndarray:
        """The same as one matrix, since each centred run of columns starts with its ones."""
        mixing = self.axes.copy()
        for first, *others in filter(None, self.family.layout.segments):
            mixing[first, others] -= self.center[others] @ self.axes[np.ix_(others, others)]
        return mixing

    @property
    def natural(self) -> Partial:
        return self.family.natural(self.mixing)

    def columns(self, X: np.ndarray) -> np.ndarray:
        return self.axes.T @ (with_intercept(X, self.family.structure.intercept) - self.center).T

    def units(self, block: Block) -> Any:
        return self.family.units(self.columns(block.X), block, self.nodes)

    def to_user(self, theta: np.ndarray) -> np.ndarray:
        coef, (bounded, bounds) = theta @ self.T.T, self.family.layout[4:6]
        if len(bounded):
            values, slopes, _ = self.curve(theta)
            near = _ON_BOUND * np.linalg.norm(slopes, axis=-1) + 1e-15 * np.abs(values)
            for bound in bounds.T:  # one that a tiny step in θ would reach
                values = np.where(np.abs(values - bound) <= near, bound, values)
            coef[..., bounded] = values
        return coef

    def curve(self, theta: np.ndarray) -> tuple[np.ndarray, ...]:
        """The bounded coefficients, with two derivatives in their own coordinates."""
        own = np.atleast_2d(theta)[:, self.family.layout.bounded].T
        parts = (np.moveaxis(a, -1, 0) for a in by_row(_expansion, self.natural, own))
        return tuple(parts if theta.ndim == 2 else (part[0] for part in parts))

    def from_user(self, coef: np.ndarray, margin: float = 0.0) -> np.ndarray:
        bounded, raw = self.family.layout.bounded, coef.copy()
        if len(bounded):
            raw[..., bounded] = self.family.free(coef[..., bounded], self.mixing, margin)
        return np.linalg.solve(self.T, raw.T).T

    def tangent(self, theta: np.ndarray) -> Tangent:
        """A coefficient on its bound does not move, nor does one that it leaves undefined."""
        T, (bounded, bounds) = self.T.copy(), self.family.layout[4:6]
        if len(bounded):
            slopes, values = self.curve(theta)[1], self.to_user(theta)[bounded]
            still = (values[:, None] == bounds).any(axis=1) | (np.abs(slopes).max(axis=1) > 1e30)
            T[np.ix_(bounded, bounded)] = np.where(still[:, None], 0, slopes)
        return Tangent(T)


@dataclass(frozen=True, eq=False)
class JointProblem(Problem):
    basis: JointBasis  # pyright: ignore[reportIncompatibleVariableOverride]
    simulates: bool = False  # whether other weights change a group's rows, or repeat the group

    shares_columns = False
    levels = None  # pyright: ignore[reportAssignmentType]

    @property
    def family(self) -> Joint:
        return self.basis.family

    @functools.cached_property
    def objective(self) -> Objective:
        blocks, model = (self.basis.units(self.block),), self.model
        ones, penalty = np.ones(model.size), self._penalty(self.spread)
        return Objective(blocks, self.total, model.family.loss, self.free, ones, penalty)

    def under(self, weights: np.ndarray) -> Objective:
        block, ((units,), spread) = self.block, (self.objective.blocks, self.spread)
        if self.simulates:
            units = units._replace(repeats=weights)
        elif block.group is None:
            units = units._replace(weights=weights)
        else:
            one = one_row_each(block)
            units = units._replace(weights=weights[..., one] / weights_of(block)[one])
        if spread is not None:
            spread = standard_deviations(self.blocks, self.model.intercept, weights)
        parts = {
            "penalty": self._penalty(spread),
            "constraint_projection": self.family.ties(block, weights),
        }
        return self.objective._replace(blocks=(units,), total=weights.sum(axis=-1), **parts)

    def start_at(self, coef: np.ndarray) -> np.ndarray:
        model = self.model
        unknown = np.isnan(coef) & np.isnan(model.fixed)
        coef = np.where(unknown, self.family.start(self.outcomes), coef)
        coef = np.where(model.by_coefficient(self.aliased), 0, coef)
        coef = np.where(np.isnan(model.fixed), coef, model.fixed)
        return np.where(self.free, self.basis.from_user(coef, MARGIN), self.basis.from_user(coef))

    def first_guess(self) -> np.ndarray:
        theta = self.start_at(self.family.start(self.outcomes))
        if self.block.offset is not None and self.model.intercept:
            layout = self.family.layout
            intercepts = layout.places[self.family.takes_offset, 0]
            if np.all(intercepts >= 0) and self.free[intercepts].all():
                theta[intercepts] -= rank.middle(self.block.offset) * layout.signs[intercepts]
        return theta

    def off_the_boundary(self, theta: np.ndarray) -> np.ndarray:
        bounded = self.family.layout.bounded
        if not len(bounded):
            return theta
        values, mixing = self.basis.curve(theta)[0], self.basis.mixing
        inside, own = (self.family.free(values, mixing, margin) for margin in (MARGIN, 0))
        moved, loose = theta.copy(), np.abs(inside - own).max(axis=-1, keepdims=True) > 1e-9
        moved[..., bounded] = np.where(loose & self.free[bounded], inside, theta[..., bounded])
        return moved

    def refined(self) -> "JointProblem | None":
        counts = list(self.family.node_counts())
        more = counts[counts.index(self.basis.nodes) + 1 :]
        return replace(self, basis=self.basis._replace(nodes=more[0])) if more else None

    def for_wide_effects(self) -> Objective:
        """Far from the estimate its nodes are too few, and their movement is in the Hessian."""
        is_cheap = self.family.structure.effects == 1
        nodes = self.family.node_counts()[-1] if is_cheap else self.basis.nodes
        units = self.basis._replace(nodes=nodes).units(self.block)
        return self.objective._replace(blocks=(units._replace(is_exact=False),))

    @property
    def cells(self) -> int:
        return sum(units.cells for units in self.objective.blocks)  # pyright: ignore

    def _penalty(self, spread: np.ndarray | None) -> Any:
        penalty, basis = self.model.penalty, self.basis
        if isinstance(penalty, CustomPenalty):
            bounded, function = self.family.layout.bounded, penalty.traced
            if len(bounded):
                function = Partial(_of_natural, function, basis.natural, bounded)
            return penalties.Smooth(function, basis.T)  # pyright: ignore[reportArgumentType]
        if not isinstance(penalty, penalties.Shrinkage):
            return None
        l2 = self.model.by_coefficient(penalties.strengths(penalty, penalty.alpha, spread)[1])
        return penalties.MixedRidge(basis.T.T @ (l2[..., None] * basis.T))


def set_up_any(model: Model, blocks: Blocks) -> Problem:
    family, width = model.family, model.width
    if not isinstance(family, Joint):
        return set_up(model, blocks)
    (block,) = blocks
    layout, rows = family.layout, family.informative(block)
    full, is_fixed = with_intercept(rows.X, model.intercept), ~np.isnan(model.fixed)
    center, axes, aliased = np.zeros(width), np.eye(width), np.zeros(width, bool)
    nulls = [np.zeros((width, 0))]
    for segment in layout.segments:
        # A fixed coefficient is a coordinate of θ as it stands, so its column is not mixed.
        own = np.array([j for j in segment if j not in layout.columns[is_fixed]], int)
        if len(own):
            ones = bool(own[0] == segment[0] and np.all(full[:, own[0]] == 1))
            blocks, loose = (rows._replace(X=full[:, own[ones:]]),), model.unpenalised[own]
            basis, aliased[own], _ = find_basis(_Columns(ones, loose), blocks, None)  # pyright: ignore
            center[own], axes[np.ix_(own, own)] = basis.center, _uncentred(basis).matrix()
            if aliased[own].any():
                nulls.append(np.zeros((width, aliased[own].sum())))
                nulls[-1][own] = rank.null_space(blocks, ones, loose)

    basis = JointBasis(
        family, center, axes, np.eye(model.size), np.hstack(nulls), family.node_counts()[0]
    )
    # Whatever the columns' mixing does to a predictor, the coefficients that it reads must do.
    T, mixing = basis.T, basis.mixing
    for cells in layout.places:
        places, used = cells[cells >= 0], np.flatnonzero(cells >= 0)
        signs = layout.signs[places]
        T[np.ix_(places, places)] = mixing[np.ix_(used, used)] * signs * signs[:, None]
    T[layout.bounded] = np.eye(model.size)[layout.bounded]

    standardize = getattr(model.penalty, "standardize", False)
    spread = standard_deviations((block,), model.intercept) if standardize else None
    free, totals = ~(model.by_coefficient(aliased) | is_fixed), family.totals(block)
    sizes = (np.ones(width), totals, len(block.y), spread)
    return JointProblem(model, (block,), basis, aliased, free, *sizes)


class _Columns(NamedTuple):
    """As much of a model as `find_basis` reads."""

    intercept: bool
    unpenalised: np.ndarray
    penalty: None = None
    is_ridge: bool = False
    is_wide: bool = False


def _uncentred(basis: Basis) -> Basis:
    return basis._replace(center=0 * basis.center)


def _expansion(natural: Partial, free: jax.Array) -> tuple:
    return natural(free), jax.jacfwd(natural)(free), jax.jacfwd(jax.jacfwd(natural))(free)


def _of_natural(
    penalty: Partial, natural: Partial, bounded: jax.Array, raw: jax.Array
) -> jax.Array:
    return penalty(raw.at[bounded].set(natural(raw[bounded])))
