"""A model and its rows, in the coordinates that a solver sees."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import jax
import numpy as np
from jax.tree_util import Partial

from jaxlogit.core import penalties
from jaxlogit.core.autodiff import Quadratic
from jaxlogit.core.control import each
from jaxlogit.core.curvature import MOST_HELD_WHOLE, row_expansions
from jaxlogit.core.firth import Jeffreys
from jaxlogit.core.objective import Objective, SmoothPenalty, expand, with_blocks
from jaxlogit.core.several_factors import VALUE_ERROR, SeveralFactors
from jaxlogit.core.solvers import newton, working_set
from jaxlogit.core.solvers.matrix_free import expand_by_levels, expand_matrix_free
from jaxlogit.core.units.designs import UnitDesigns
from jaxlogit.core.units.rows import Rows
from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import Blocks, Lazily, chunks, is_sparse, weights_of
from jaxlogit.data.sets import one_row_each
from jaxlogit.fitting import method
from jaxlogit.fitting.basis import Basis, Scaling
from jaxlogit.fitting.centred import Centred, ThreadedChunks
from jaxlogit.fitting.conditioning import (
    Conditioned,
    condition,
    ridge_of,
    rotate_to_weights,
    standard_deviations,
)
from jaxlogit.fitting.factored import Factored
from jaxlogit.fitting.method import DEVIATION_ROUNDING, WITHOUT_ERRORS, Method, Route
from jaxlogit.fitting.model import CustomPenalty, Model, Prior
from jaxlogit.runtime.devices import shard
from jaxlogit.runtime.threads import batches, in_threads, serial_blas
from jaxlogit.runtime.tiles import pad, padded_size


@dataclass(frozen=True, eq=False)
class Problem:
    model: Model
    blocks: Blocks  # of single trials
    method: Method
    scaling: Scaling
    aliased: np.ndarray  # for each column
    sizes: np.ndarray  # the root mean square of each column, once scaled
    free: np.ndarray  # for each coefficient
    outcomes: np.ndarray  # the total weight of each
    n_rows: int
    column_sds: np.ndarray | None  # the columns' standard deviations, if the penalty asks
    nodes: int | None  # of any quadrature
    simulates: bool = False  # whether other weights change a group's rows, or repeat the group
    mean_trials: float = 1.0  # of a row, if the model `penalises_by_trial`

    @property
    def basis(self) -> Basis:
        return Basis(self.model.family, self.scaling)

    @property
    def total(self) -> np.float64:
        return self.outcomes.sum()

    @property
    def is_in_memory(self) -> bool:
        return isinstance(self.blocks, tuple)

    @property
    def block(self) -> Block:
        """All the rows, when they are in memory."""
        assert isinstance(self.blocks, tuple)
        return self.blocks[0]

    @property
    def is_dense(self) -> bool:
        """Whether the rows are one array in memory."""
        return self.is_in_memory and not is_sparse(self.block.X)

    @property
    def can_level_off(self) -> bool:
        """Whether the loss may go flat in a way that the exact test for separation cannot see."""
        family = self.model.family
        is_seen = family.is_convex and family.is_monotone and not self.model.has_prior_function
        return not (is_seen or self.method.is_matrix_free)

    @property
    def bytes_each(self) -> float:
        """The memory for one member of a batch of Newton's solves."""
        held = next(iter(self.objective.blocks)).numbers_held
        return method.newton_bytes(self.model, self.method, self.n_rows, held)

    @property
    def has_dear_hessian(self) -> bool:
        """Whether it costs so many gradients that BFGS is quicker, from a Hessian at hand."""
        if self.method.uses_secants:
            return True
        units = next(iter(self.objective.blocks))
        is_wide = isinstance(units, UnitDesigns) and units.is_wide
        return is_wide or isinstance(units, SeveralFactors)

    # The objective

    @functools.cached_property
    def objective(self) -> Objective:
        if self.method.copies_columns:
            return self.whole()
        if self.method.levels:
            X = Factored.of(self.block.X, self.scaling, self.method.levels)
            return self._summing((self.model.family.rows(X, self.block),))
        rows = Lazily(self._chunks, self.blocks)
        # Chunks of an array are only views, so they are cheap to keep between passes.
        keep = self.method.is_matrix_free or (self.is_in_memory and not self.scaling.needs_a_copy)
        return self._summing(ThreadedChunks(list(rows) if keep else rows))

    def units(self, block: Block) -> Any:
        """The kernel for some rows, with their columns as one dense array."""
        return self.model.family.units(self.scaling.columns(block.X), block, self.nodes)

    def whole(self) -> Objective:
        return self._summing((self.units(self.block),))

    def traceable(self, devices: Sequence[Any] | None) -> Objective:
        """For a program that is compiled whole. Rows of no weight bring it to a usual length."""
        count = len(devices) if devices else 1
        size, whole = -(-padded_size(self.n_rows) // count) * count, self.whole()
        blocks = jax.tree.map(lambda values: pad(values, size), whole.blocks)
        return whole._replace(blocks=shard(blocks, devices, -1) if devices else blocks)

    def under(self, weights: np.ndarray) -> Objective:
        """With other row weights, or a batch of them, and the penalty that follows from those."""
        sds, mean_trials = self.sds_under(weights), 1.0
        if self.model.penalises_by_trial:
            mean_trials = weights @ self.trials / weights.sum(axis=-1)
        total = weights.sum(axis=-1)
        smooth, l1 = self._added(total, sds, mean_trials)
        return self.objective._replace(
            blocks=with_blocks(self.objective.blocks, list(self._reweighted(weights))),
            total=total,
            penalty=smooth,
            l1=l1,
            constraint_projection=self.model.family.ties(self.block, weights),
        )

    def sds_under(self, weights: np.ndarray) -> np.ndarray | None:
        if self.column_sds is None:
            return None
        return standard_deviations(self.blocks, self.model.intercept, weights * self.trials)

    @property
    def trials(self) -> Any:
        """How many observations each row is to the penalty."""
        return self.block.size if self.model.penalises_by_trial else 1.0

    def _reweighted(self, weights: np.ndarray) -> Iterator[Any]:
        kernels, block, start = self.objective.blocks, self.block, 0
        if self.simulates:
            yield from (units.with_repeats(weights) for units in kernels)
            return
        if block.group is not None:  # a group's rows are drawn together, so any one of them tells
            one = one_row_each(block)
            weights = weights[..., one] / weights_of(block)[one]
        for units in kernels:
            yield units._replace(weights=weights[..., start : start + len(units.weights)])
            start += len(units.weights)

    def _summing(self, kernels: Any) -> Objective:
        model, scale = self.model, self.model.by_coefficient(self.sizes)
        added = self._added(self.total, self.column_sds, self.mean_trials)
        objective = Objective(kernels, self.total, model.family.loss, self.free, scale, *added)
        if model.family.structure.has_several_factors:
            return objective._replace(value_error=VALUE_ERROR / self.total)
        return objective

    def _added(self, total: Any, column_sds: np.ndarray | None, mean_trials: Any) -> tuple:
        """What is added to the mean loss: a smooth function, and the L1 strengths."""
        if self.model.prior is not None:
            return prior_in(self.model, self.basis, total), None
        return penalties_in(self.model, self.basis, self.method, column_sds, mean_trials)

    def _chunks(self, blocks: Blocks) -> Iterator[Rows]:
        scaling, family = self.scaling, self.model.family
        is_copied = scaling.rotation is not None or (
            scaling.needs_a_copy and not method.is_too_wide(self.model)
        )
        held_whole = min(family.n_predictors, MOST_HELD_WHOLE)
        for chunk in chunks(blocks, self.method.is_matrix_free, held_whole):
            X = Centred(chunk.X, scaling)
            if is_copied:
                unchanged = Scaling((), np.zeros(scaling.width), np.ones(scaling.width))
                X = Centred(scaling.columns(chunk.X).T, unchanged)
            yield family.rows(X, chunk)

    # Related problems

    def on(self, block: Block) -> "Problem":
        """The same coordinates and penalty, on other rows."""
        n_rows, is_mild_ridge = len(block.y), self.method.route is Route.MATRIX_FREE
        chosen = method.choose(self.model, (block,), n_rows, is_mild_ridge)
        # The scaling was found for a route, so that stays.
        chosen = chosen if chosen.route is self.method.route else self.method
        chosen = chosen._replace(levels=self.method.levels)
        outcomes = self.model.family.totals(block)
        return replace(self, blocks=(block,), method=chosen, outcomes=outcomes, n_rows=n_rows)

    def with_penalty(self, penalty: penalties.Shrinkage) -> "Problem":
        """Another strength of the same penalty, with no need to prepare the rows again."""
        return self._on_same_kernels(replace(self.model, penalty=penalty))

    def with_prior(self, prior: Prior) -> "Problem":
        """Other precisions for the same columns, with no need to prepare the rows again."""
        return self._on_same_kernels(replace(self.model, prior=prior))

    def _on_same_kernels(self, model: Model) -> "Problem":
        other = replace(self, model=model)
        other.__dict__["objective"] = other._summing(self.objective.blocks)
        return other

    def with_kernel(self, units: Any) -> "Problem":
        """The same, with these units in the place of its own."""
        other = replace(self)
        other.__dict__["objective"] = other._summing((units,))
        return other

    def refined(self) -> "Problem | None":
        """The same with a more exact quadrature, if it has one that can be refined."""
        counts = list(self.model.family.node_counts())
        finer = counts[counts.index(self.nodes) + 1 :]
        return replace(self, nodes=finer[0]) if finer else None

    def rotated_to_curvature(self, theta: np.ndarray) -> "Problem":
        """In coordinates that suit the rows which carry the curvature at θ."""

        def curvatures(block: Block) -> np.ndarray:
            rows = self.units(block)
            W = row_expansions(self.model.family.loss, rows.predictors(theta), rows.y).hessian
            return 1e-300 + weights_of(block) * np.abs(W.diagonal()).sum(axis=0)

        found = Conditioned(self.scaling, self.aliased, self.sizes)
        ridge = ridge_of(self.model, self.column_sds, self.total)
        found = rotate_to_weights(self.model, self.blocks, found, ridge, curvatures)
        return replace(self, method=self.method.rotated(), scaling=found.scaling, sizes=found.sizes)

    # Solving

    def start_at(self, coef: np.ndarray, exactly: bool = False) -> np.ndarray:
        """θ for the given coefficients, with the family's own guess for any that are NaN.

        Unless `exactly`, those on a bound move off it.
        """
        model = self.model
        if np.isnan(coef).any():
            coef = np.where(np.isnan(coef), model.family.start(self.outcomes), coef)
        coef = np.where(model.by_coefficient(self.aliased), 0, coef)
        coef = np.where(model.is_fixed, model.fixed, coef)
        theta = self.basis.from_user(coef, None if exactly else self.free)
        if model.family.anchored.any():
            reference = model.layout.by_predictor(theta * anchored(model, self.method)).sum(axis=-2)
            theta = theta - model.by_coefficient(reference)
        return theta * (self.free | model.is_fixed)

    def off_the_boundary(self, theta: np.ndarray) -> np.ndarray:
        return self.basis.off_the_boundary(theta, self.free)

    def expand(self, theta: np.ndarray) -> Quadratic:
        """The objective around θ, with the Hessian in the form that this problem's solves leave."""
        with np.errstate(all="ignore"):
            evaluate = expand_by_levels if self.method.levels else expand
            return evaluate(self.objective, theta, 1 if self.method.is_matrix_free else 2)

    def minimize(
        self,
        theta: np.ndarray,
        max_steps: int,
        tolerance: float | None = None,
        objective: Objective | None = None,
        hessian: np.ndarray | None = None,
        most_products: float = np.inf,
    ) -> newton.State:
        """Newton's method by this problem's route, from one θ or a batch.

        `objective` may be a variant of its own. Given a `hessian`, the method is BFGS.
        """
        objective = self.objective if objective is None else objective
        route, evaluate = self.method.route if hessian is None else Route.FORMED, expand
        if self.nodes:
            tolerance = method.quadrature_tolerance(self.model, tolerance, self.total)
        is_threaded = method.starts_blas_threads(self.n_rows, theta)
        with serial_blas() if is_threaded else contextlib.nullcontext():
            if route is Route.WORKING_SET:
                limits = max_steps, tolerance or WITHOUT_ERRORS, method.working_set_plan
                return working_set.minimize(objective, theta, *limits)
            if route is Route.MATRIX_FREE:
                seen = method.share_seen(cast(penalties.Ridge, objective.penalty).strength)
                tolerance = seen * (tolerance or WITHOUT_ERRORS)
                evaluate = functools.partial(expand_matrix_free, most=most_products)
            elif route is Route.BORDERED and objective.constraint_projection is None:
                evaluate = expand_by_levels
            end = newton.minimize(objective, theta, max_steps, tolerance, hessian, evaluate)
        if self.method.is_matrix_free:
            return end._replace(here=end.here._replace(hessian=None))
        return end

    def minimize_batch(
        self,
        objective: Objective,
        thetas: np.ndarray,
        max_steps: int,
        tolerance: float | None = None,
        hessian: np.ndarray | None = None,
    ) -> newton.State:
        """A batch of variants of the objective, as many at a time as memory allows."""
        if hessian is not None:
            hessian = np.broadcast_to(hessian, (*thetas.shape, thetas.shape[-1]))

        def run(some: Any) -> newton.State:
            own = None if hessian is None else np.array(hessian[some])
            return self.minimize(thetas[some], max_steps, tolerance, objective.select(some), own)

        if len(thetas) == 1:  # a single solve is quicker without the batch axis
            return jax.tree.map(lambda part: np.asarray(part)[None], run(0))
        over_batches = in_threads if self.model.is_firth else map  # its one block has no threads
        parts = over_batches(run, batches(len(thetas), self.bytes_each))
        return jax.tree.map(lambda *parts: np.concatenate(parts), *parts)


def set_up(
    model: Model, blocks: Blocks, leave_out: np.ndarray | None = None, is_mild_ridge: bool = False
) -> Problem:
    """`leave_out` marks columns to treat as redundant, whether or not these rows make them so."""
    outcomes, n_rows = np.zeros(model.family.n_outcomes), 0
    for block in blocks:
        outcomes += model.family.totals(block)
        n_rows += len(block.y)
    chosen = method.choose(model, blocks, n_rows, is_mild_ridge)
    counted, mean_trials = blocks, 1.0
    if model.penalises_by_trial:
        counted = Lazily(_weighted_by_trials, blocks)
        mean_trials = float(sum(weights_of(block).sum() for block in counted) / outcomes.sum())
    sds = standard_deviations(counted, model.intercept) if model.is_standardised else None
    scaling, aliased, sizes = condition(model, blocks, chosen, ridge_of(model, sds, outcomes.sum()))
    chosen = chosen if scaling.rotation is None else chosen.rotated()
    aliased = aliased if leave_out is None else aliased | leave_out
    free = ~(model.by_coefficient(aliased) | model.is_fixed | anchored(model, chosen))
    nodes = model.family.node_counts()[0]
    of_rows = (outcomes, n_rows, sds, nodes)
    return Problem(
        model, blocks, chosen, scaling, aliased, sizes, free, *of_rows, mean_trials=mean_trials
    )


def _weighted_by_trials(blocks: Blocks) -> Iterator[Block]:
    return (block._replace(weights=weights_of(block) * block.size) for block in blocks)


def anchored(model: Model, chosen: Method) -> np.ndarray:
    """The coefficients that stay at zero, as no penalty settles a shift of all the predictors.

    A ridge with a Hessian is measured about the predictors' mean, and so settles none.
    """
    ignores_shift = model.unpenalised | (model.is_ridge and not chosen.is_matrix_free)
    return ~model.is_reported & model.by_coefficient(ignores_shift)


def penalties_in(
    model: Model,
    basis: Basis,
    chosen: Method,
    column_sds: np.ndarray | None,
    mean_trials: Any = 1.0,
) -> tuple[SmoothPenalty | None, np.ndarray | None]:
    """The smooth penalty and the L1 strengths, as functions of θ.

    The mean loss of rows that hold `mean_trials` is that many times a trial's, and so is this.
    """
    penalty, scaling = model.penalty, basis.scaling
    if isinstance(penalty, CustomPenalty):
        return _of_theta(cast(Partial, penalty.traced), basis, mean_trials), None
    if not isinstance(penalty, penalties.Shrinkage):
        return None if penalty is None else Jeffreys(), None

    l1, l2 = penalties.strengths(penalty, each(mean_trials) * penalty.alpha, column_sds)
    smooth = penalties.Ridge(model.by_coefficient(l2 / scaling.scale**2))
    may_be_mixed = model.is_ridge and not chosen.is_matrix_free
    if may_be_mixed and model.family.anchored.any():
        # The penalty at the shift of all predictors that makes it least. A faint one would
        # otherwise be all that resists the shift, and be lost in rounding.
        K, T = model.family.n_predictors, scaling.matrix()
        matrix = np.einsum("km,...ij->...kimj", np.eye(K) - 1 / K, T.mT @ (l2[..., None] * T))
        smooth = penalties.MixedRidge(matrix.reshape(*matrix.shape[:-4], model.size, model.size))
    elif may_be_mixed and scaling.rotation is not None:
        T = basis.matrix()
        smooth = penalties.MixedRidge(T.mT @ (model.by_coefficient(l2)[..., None] * T))
    l1 = model.by_coefficient(l1 / scaling.scale) if model.has_l1 else None
    return smooth if penalty.l1_ratio < 1 else None, l1


def prior_in(model: Model, basis: Basis, total: Any) -> SmoothPenalty:
    """Minus the log prior as a function of θ, over the `total` weight since the loss is a mean."""
    prior, scaling = cast(Prior, model.prior), basis.scaling
    precisions = model.by_coefficient(prior.precisions)
    if prior.has_function or precisions[basis.bounded].any():
        rounding = {"rounding": DEVIATION_ROUNDING} if model.family.structure.effects else {}
        function = Partial(log_prior, prior.traced, precisions)
        return _of_theta(function, basis, -1 / total, **rounding)
    if scaling.rotation is None and not prior.precisions[list(scaling.intercepts)].any():
        return penalties.Ridge(precisions / model.by_coefficient(scaling.scale) ** 2 / each(total))
    T = basis.matrix()
    return penalties.MixedRidge(T.mT @ (precisions[:, None] * T) / each(each(total)))


def log_prior(function: Partial | None, precisions: Any, coef: Any) -> Any:
    """Of the flat coefficients, less the normal's constant."""
    return (0 if function is None else function(coef)) - (precisions * coef**2).sum() / 2


def _of_theta(function: Partial, basis: Basis, multiple: Any, **options: float) -> penalties.Smooth:
    """From a function of the coefficients. The options are those of the family's `natural`."""
    if len(basis.bounded):
        natural = Partial(basis.natural.func, *basis.natural.args, **options)
        function = Partial(_of_natural, function, natural, basis.bounded)
    return penalties.Smooth(function, basis.matrix(), multiple)


def _of_natural(
    penalty: Partial, natural: Partial, bounded: jax.Array, raw: jax.Array
) -> jax.Array:
    return penalty(raw.at[bounded].set(natural(raw[bounded])))
