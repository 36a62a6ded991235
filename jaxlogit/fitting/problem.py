"""A model and its rows, in the coordinates that a solver sees."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxlogit.core import penalties
from jaxlogit.core.firth import Jeffreys
from jaxlogit.core.matrix import Dense, Matrix
from jaxlogit.core.objective import Objective, Rows, SmoothPenalty, with_blocks
from jaxlogit.core.solvers.bordered import Split
from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import Blocks, Lazily, chunks, is_sparse, weights_of
from jaxlogit.fitting.basis import Basis
from jaxlogit.fitting.centred import Centred, ThreadedChunks
from jaxlogit.fitting.conditioning import find_basis, standard_deviations
from jaxlogit.fitting.factored import Factored, find_levels
from jaxlogit.fitting.model import CustomPenalty, Model
from jaxlogit.runtime.devices import shard
from jaxlogit.runtime.tiles import pad, padded_size

COPIED_ENTRIES = 1 << 18  # a larger X is centred as it is used, and never copied
WORKING_SET_FROM = 256  # coefficients, under L1


@dataclass(frozen=True, eq=False)
class Problem:
    model: Model
    blocks: Blocks  # of single trials
    basis: Basis
    aliased: np.ndarray  # for each column
    free: np.ndarray  # for each coefficient
    scale: np.ndarray  # the root mean square of each column in the basis
    outcomes: np.ndarray  # the total weight of each
    n_rows: int
    spread: np.ndarray | None = None  # each column's standard deviation, if the penalty asks

    shares_columns = True  # whether every predictor has the same X, which the fast routes need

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
    def is_matrix_free(self) -> bool:
        """Whether the solver goes without the whole Hessian."""
        model = self.model
        return model.is_wide or (
            model.has_l1 and model.size > WORKING_SET_FROM and self.is_in_memory
        )

    @functools.cached_property
    def levels(self) -> Split | None:
        """The columns of a large factor, whose block of the Hessian is diagonal."""
        is_apart = self.basis.rotation is None
        return find_levels(self.model, self.blocks, self.basis.center) if is_apart else None

    @functools.cached_property
    def objective(self) -> Objective:
        if self.levels:
            X = Factored.of(self.block.X, self.basis, self.levels)
            return self._with_rows((rows_of(self.model, X, self.block),))
        small = self.n_rows * self.model.width <= COPIED_ENTRIES and not self.is_matrix_free
        if self.is_in_memory and (small or self.model.is_firth):
            return self.whole()
        rows = Lazily(self._chunks, self.blocks)
        # Chunks of an array are only views, so they are cheap to keep between passes.
        keep = self.is_matrix_free or (self.is_in_memory and not self.basis.needs_a_copy)
        return self._with_rows(ThreadedChunks(list(rows) if keep else rows))

    def whole(self) -> Objective:
        """With all the rows in one dense array."""
        X = Dense(self.basis.columns(self.block.X))
        return self._with_rows((rows_of(self.model, X, self.block),))

    def traceable(self, devices: Sequence[Any] | None) -> Objective:
        """For a program that is compiled whole. Rows of no weight bring it to a usual length."""
        count = len(devices) if devices else 1
        size, whole = -(-padded_size(self.n_rows) // count) * count, self.whole()
        blocks = jax.tree.map(lambda values: pad(values, size), whole.blocks)
        return whole._replace(blocks=shard(blocks, devices, -1) if devices else blocks)

    def under(self, weights: np.ndarray) -> Objective:
        """With other row weights, or a batch of them, and the penalty that follows from those."""
        blocks, start, spread = [], 0, self.spread
        for rows in self.objective.blocks:
            blocks.append(rows._replace(weights=weights[..., start : start + len(rows.weights)]))
            start += len(rows.weights)
        if spread is not None:
            spread = standard_deviations(self.blocks, self.model.intercept, weights)
        blocks, total = with_blocks(self.objective.blocks, blocks), weights.sum(axis=-1)
        smooth, l1 = penalties_in(self.model, self.basis, spread)
        return self.objective._replace(blocks=blocks, total=total, penalty=smooth, l1=l1)

    def on(self, block: Block) -> "Problem":
        """The same coordinates and penalty, on other rows."""
        outcomes = self.model.family.totals(block)
        return replace(self, blocks=(block,), outcomes=outcomes, n_rows=len(block.y))

    def with_penalty(self, penalty: penalties.Shrinkage) -> "Problem":
        """Another strength of the same penalty, with no need to prepare the rows again."""
        other = replace(self, model=replace(self.model, penalty=penalty))
        other.__dict__["objective"] = other._with_rows(self.objective.blocks)
        return other

    def start_at(self, coef: np.ndarray) -> np.ndarray:
        """θ for the given coefficients, with zero for whatever is not free."""
        model = self.model
        theta = self.basis.from_user(np.where(model.by_coefficient(self.aliased), 0, coef))
        shift = model.by_predictor(theta * model.anchored).sum(axis=-2)
        return (theta - model.by_coefficient(shift)) * self.free

    def off_the_boundary(self, theta: np.ndarray) -> np.ndarray:
        """A start near θ that is clear of any bound."""
        return theta

    def refined(self) -> "Problem | None":
        """The same with a more exact quadrature, if it has one that can be refined."""
        return None

    def _with_rows(self, blocks: Any) -> Objective:
        model = self.model
        scale, penalty = (
            model.by_coefficient(self.scale),
            penalties_in(model, self.basis, self.spread),
        )
        return Objective(blocks, self.total, model.family.loss, self.free, scale, *penalty)

    def _chunks(self, blocks: Blocks) -> Iterator[Rows]:
        basis, wide = self.basis, self.is_matrix_free
        copied = basis.rotation is not None or (basis.needs_a_copy and not self.model.is_wide)
        for chunk in chunks(blocks, wide, self.model.family.n_predictors):
            X: Matrix = Centred(chunk.X, basis)
            if copied:
                zeros = np.zeros_like(basis.scale)
                X = Centred(basis.columns(chunk.X).T, Basis(zeros, zeros, zeros + 1))
            yield rows_of(self.model, X, chunk)


def set_up(model: Model, blocks: Blocks, leave_out: np.ndarray | None = None) -> Problem:
    outcomes, n_rows = np.zeros(model.family.n_outcomes), 0
    for block in blocks:
        outcomes += model.family.totals(block)
        n_rows += len(block.y)
    standardize = getattr(model.penalty, "standardize", False)
    spread = standard_deviations(blocks, model.intercept) if standardize else None
    basis, aliased, scale = find_basis(model, blocks, spread)
    aliased = aliased if leave_out is None else aliased | leave_out
    free = ~(model.by_coefficient(aliased) | model.anchored)
    return Problem(model, blocks, basis, aliased, free, scale, outcomes, n_rows, spread)


def rows_of(model: Model, X: Matrix, block: Block) -> Rows:
    offset = block.offset
    if offset is not None:  # one for each row, or for each row and predictor
        offset = offset[..., None, :] if offset.ndim == block.y.ndim else offset.mT
    return Rows(X, model.family.encode(block.y), weights_of(block), offset)


def penalties_in(
    model: Model, basis: Basis, spread: np.ndarray | None
) -> tuple[SmoothPenalty | None, np.ndarray | None]:
    """The smooth penalty and the L1 strengths, as functions of θ."""
    penalty, K = model.penalty, model.family.n_predictors
    if isinstance(penalty, CustomPenalty):
        assert penalty.traced is not None
        return penalties.Smooth(penalty.traced, basis.matrix(K)), None
    if not isinstance(penalty, penalties.Shrinkage):
        return None if penalty is None else Jeffreys(), None
    l1, l2 = penalties.strengths(penalty, penalty.alpha, spread)
    smooth = penalties.Ridge(model.by_coefficient(l2 / basis.scale**2))
    if model.is_ridge and (basis.rotation is not None or model.anchored.any()):
        # The penalty at the shift of all predictors that makes it least. A faint one would
        # otherwise be all that resists the shift, and be lost in rounding.
        about_mean, T = np.eye(K) - model.family.anchored.sum() / K, basis.matrix()
        matrix = np.einsum("km,...ij->...kimj", about_mean, T.mT @ (l2[..., None] * T))
        smooth = penalties.MixedRidge(matrix.reshape(*matrix.shape[:-4], model.size, model.size))
    l1 = model.by_coefficient(l1 / basis.scale) if model.has_l1 else None
    return smooth if penalty.l1_ratio < 1 else None, l1
