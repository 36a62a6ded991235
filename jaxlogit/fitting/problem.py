"""From a specification and rows of data to the problem that a solver sees."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from jaxlogit.core import penalties
from jaxlogit.core.matrix import Dense
from jaxlogit.core.objective import Problem, Rows
from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import Blocks, Lazily, chunks, is_sparse, weights_of
from jaxlogit.fitting.basis import Basis
from jaxlogit.fitting.conditioning import find_basis
from jaxlogit.fitting.host import HostChunks, HostMatrix
from jaxlogit.fitting.model import Specification
from jaxlogit.runtime.devices import shard
from jaxlogit.runtime.tiles import padded_size

# Past this, copying X into JAX costs more than driving the solver from Python.
COMPILED_CELLS = 1 << 18


@dataclass(frozen=True)
class Setup:
    spec: Specification
    blocks: Blocks  # of single trials
    basis: Basis
    aliased: np.ndarray  # for each column
    free: np.ndarray  # for each coefficient
    scale: np.ndarray  # the root mean square of each column in the basis
    outcomes: np.ndarray  # the total weight of each
    has_offset: bool
    n_rows: int
    spread: np.ndarray | None = None  # each column's standard deviation, if the penalty asks
    devices: Sequence[Any] | None = None
    batched: bool = False  # whether its problem will be solved many times over

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k != "problem"} | {"devices": None}

    @property
    def total(self) -> float:
        return float(self.outcomes.sum())

    @property
    def block(self) -> Block:
        """All the rows, when they are in memory."""
        assert isinstance(self.blocks, tuple)
        return self.blocks[0]

    @property
    def can_compile(self) -> bool:
        in_memory = isinstance(self.blocks, tuple) and not is_sparse(self.block.X)
        return in_memory and not self.spec.is_wide

    @property
    def is_compiled(self) -> bool:
        """Whether the rows go to JAX whole, or stay on the host and pass by in chunks."""
        small = self.n_rows * len(self.scale) <= COMPILED_CELLS
        elsewhere = self.devices is not None or jax.default_backend() != "cpu"
        return self.can_compile and (small or elsewhere or self.spec.is_firth)

    @functools.cached_property
    def problem(self) -> Problem:
        if not self.is_compiled:
            rows = Lazily(self._host_rows, self.blocks)
            # Chunks of a dense array are only views, so they are cheap to keep between passes.
            keep = isinstance(self.blocks, tuple) and not self.basis.needs_a_copy
            return self._with_rows(HostChunks(list(rows) if keep else rows))
        if self.devices is None:
            return self.whole()
        return self._with_rows(shard(self.whole(len(self.devices)).blocks, self.devices))

    def whole(self, multiple: int = 1) -> Problem:
        """The problem with all its rows in one padded array, ready for compiled code."""
        size = -(-padded_size(self.n_rows, self.batched) // multiple) * multiple
        X: Any = aligned_zeros((size, len(self.scale)), np.float64)
        start = 0
        for chunk in chunks(self.blocks):
            self.basis.columns(chunk.X, out=X[start : start + len(chunk.y)])
            start += len(chunk.y)
        return self._with_rows((self._rows(Dense(X), self.block, size),))

    def on(self, block: Block) -> "Setup":
        """The same coordinates and penalty, on other rows."""
        outcomes = outcome_totals(block, len(self.outcomes))
        return replace(self, blocks=(block,), outcomes=outcomes, n_rows=len(block.y))

    def reweighted(self, weights: np.ndarray) -> "Setup":
        """The same coordinates, with other row weights and the penalty that follows from them."""
        other = replace(self.on(self.block._replace(weights=weights)), devices=None, batched=False)
        if self.spread is None:
            return other
        return replace(other, spread=standard_deviations(other.blocks, self.spec.intercept))

    def with_penalty(self, penalty: penalties.Shrinkage) -> "Setup":
        """Another strength of the same penalty, with no need to prepare the rows again."""
        other = replace(self, spec=replace(self.spec, penalty=penalty))
        other.__dict__["problem"] = other._with_rows(self.problem.blocks)
        return other

    def penalty(self, spread: np.ndarray | None) -> tuple[Any, np.ndarray | None]:
        """The smooth penalty and the L1 strengths, as functions of θ."""
        penalty, spread_out = self.spec.penalty, self.spec.by_coefficient
        if isinstance(penalty, Partial):
            return Partial(in_basis, penalty, self.basis), None
        if not isinstance(penalty, penalties.Shrinkage):
            return penalty, None
        l1, l2 = penalties.strengths(penalty, penalty.alpha, spread)
        about_mean = self.spec.is_ridge and self.spec.n_classes is not None
        ridge = penalties.ridge_about_mean if about_mean else penalties.ridge
        if self.basis.rotation is None:
            smooth = Partial(ridge, spread_out(l2 / self.basis.scale**2))
        else:
            smooth = Partial(in_basis, Partial(ridge, spread_out(l2)), self.basis)
        return (
            smooth if penalty.l1_ratio < 1 else None,
            spread_out(l1 / self.basis.scale) if penalty.l1_ratio > 0 else None,
        )

    def _with_rows(self, rows: Any) -> Problem:
        scale, total = self.spec.by_coefficient(self.scale), np.float64(self.total)
        loss = self.spec.loss.function
        return Problem(rows, total, loss, self.free, scale, *self.penalty(self.spread))

    def _host_rows(self, blocks: Blocks) -> Iterator[Rows]:
        wide = self.spec.is_wide
        for chunk in chunks(blocks, wide, self.spec.n_classes or 1):
            size = padded_size(len(chunk.y))
            yield self._rows(HostMatrix(chunk.X, self.basis, size, wide), chunk, size)

    def _rows(self, X: Any, block: Block, size: int) -> Rows:
        K = self.spec.n_classes
        y = block.y if K is None else np.eye(K)[block.y.astype(int)]
        offset = None if block.offset is None else pad(block.offset, size)
        return Rows(X, pad(y, size), pad(weights_of(block), size), offset)


def set_up(
    spec: Specification,
    blocks: Blocks,
    devices: Sequence[Any] | None = None,
    leave_out: np.ndarray | None = None,
) -> Setup:
    outcomes, has_offset, n_rows = np.zeros(spec.n_classes or 2), False, 0
    for block in blocks:
        outcomes += outcome_totals(block, len(outcomes))
        has_offset = block.offset is not None
        n_rows += len(block.y)
    standardize = getattr(spec.penalty, "standardize", False)
    spread = standard_deviations(blocks, spec.intercept) if standardize else None
    basis, aliased, scale = find_basis(spec, blocks, spread)
    aliased = aliased if leave_out is None else aliased | leave_out

    free = spec.by_coefficient(~aliased)
    if spec.n_classes is not None:
        free[:, 0] &= ~spec.shiftable  # there the first class stays at zero
    return Setup(
        spec, blocks, basis, aliased, free, scale, outcomes, has_offset, n_rows, spread, devices
    )


def outcome_totals(block: Block, n_outcomes: int) -> np.ndarray:
    return np.bincount(block.y.astype(np.intp), block.weights, n_outcomes).astype(float)


def standard_deviations(blocks: Blocks, intercept: bool) -> np.ndarray:
    """Weighted, with no correction for degrees of freedom, as in glmnet. 1 for a constant."""
    first = next(iter(blocks))
    variance = _sparse_variance(first) if is_sparse(first.X) else _dense_variance(blocks)
    return np.concatenate([[1.0][:intercept], np.sqrt(np.where(variance > 0, variance, 1))])


def _dense_variance(blocks: Blocks) -> np.ndarray:
    total, sums, squares, origin = 0.0, 0.0, 0.0, None
    for chunk in chunks(blocks):
        w = weights_of(chunk)
        if w.any():
            # Measured from one of the rows, a timestamp keeps its digits and a constant is zero.
            origin = chunk.X[w.argmax()] if origin is None else origin
            X = chunk.X - origin
            total, sums, squares = total + w.sum(), sums + w @ X, squares + w @ (X * X)
    return np.asarray(squares / total - (sums / total) ** 2)


def _sparse_variance(block: Block) -> np.ndarray:
    w, p = weights_of(block), block.X.shape[1]
    X, w = (block.X, w / w.sum()) if w.all() else (block.X[w > 0], w[w > 0] / w.sum())
    shares = np.repeat(w, np.diff(X.indptr))
    # As for dense rows, but only a column with no zeros can be shifted and stay sparse.
    origin = X[[w.argmax()]].toarray()[0] * (np.bincount(X.indices, minlength=p) == len(w))
    shifted = X.data - origin[X.indices]
    mean, square = (np.bincount(X.indices, shares * shifted**k, p) for k in (1, 2))
    return square - mean**2


def aligned_zeros(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """JAX copies an array unless it starts at a multiple of 64 bytes."""
    size = math.prod(shape)
    memory = np.zeros(size + 16, dtype)
    start = -memory.__array_interface__["data"][0] % 64 // memory.itemsize
    return memory[start : start + size].reshape(shape)


def pad(values: np.ndarray, size: int) -> np.ndarray:
    if len(values) == size:
        return values
    padded = np.zeros((size, *values.shape[1:]), values.dtype)
    padded[: len(values)] = values
    return padded


def in_basis(penalty: Partial, basis: Basis, theta: Any) -> Any:
    return penalty(basis.to_user(theta))
