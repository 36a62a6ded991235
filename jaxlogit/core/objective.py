"""The objective: a weighted sum of one loss over units, and a penalty added once.

The coefficients are one flat vector. A kernel in `core/units` says how they act on its units.
"""

import abc
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import jax
import numpy as np

from jaxlogit.core.autodiff import Quadratic
from jaxlogit.core.control import Array, dot, namespace, select_if_batched
from jaxlogit.core.losses import Loss

T = TypeVar("T")


class Kernel(Protocol):
    """Some units, each a row or a group of rows, and the way to add up their losses."""

    @property
    def weights(self) -> Array:
        """Of each unit's loss."""

    @property
    def numbers_held(self) -> int:
        """About how many numbers an evaluation holds at once, for each member of a batch."""
        ...

    def expand(self, loss: Loss, coef: Array, total: Array, order: int) -> Quadratic:
        """These units' part of the mean loss, with its first `order` derivatives."""
        ...

    def by_unit(self, loss: Loss, coef: Array, axes: Array, information: str | None) -> tuple:
        """Along the rows of `axes`: each unit's gradient, and a root of its information.

        That is "observed", "expected" or, if the root is not wanted, None.
        """
        ...

    def select(self, members: Array) -> Self:
        """For some members of a batch."""
        ...


class Chunks(abc.ABC):
    """Blocks that know how best to be passed over."""

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Any]: ...

    @abc.abstractmethod
    def map(self, function: Callable[[Any], T]) -> Iterator[T]: ...

    @abc.abstractmethod
    def holding(self, blocks: Iterable[Any]) -> "Chunks": ...


class SmoothPenalty(Protocol):
    def expand(self, objective: "Objective", coef: Array, order: int) -> Quadratic: ...

    def select(self, members: Array) -> "SmoothPenalty": ...


class Objective(NamedTuple):
    """In NumPy, any array here may have a batch axis first. The others are shared."""

    blocks: Iterable[Any]  # each a `Kernel`. Chunks of rows only add
    total: Array  # the sum of their weights
    loss: Loss  # of two vectors, z and y
    free: Array  # which coefficients may move
    scale: Array  # a typical |x| for each coefficient, which puts steps in units of z
    penalty: SmoothPenalty | None = None
    l1: Array = None  # the factor of each |b|
    constraint_projection: Array = None  # on the linear functions of b that may not change
    value_error: Array = None  # how far the values may disagree with their own gradients

    def select(self, members: Array) -> "Objective":
        """For some members of a batch."""
        blocks = self.blocks
        if isinstance(blocks, tuple) or np.ndim(self.total):  # or else a stream would be held
            blocks = with_blocks(blocks, [units.select(members) for units in blocks])
        return Objective(
            blocks,
            select_if_batched(self.total, members, 0),
            self.loss,
            select_if_batched(self.free, members, 1),
            select_if_batched(self.scale, members, 1),
            None if self.penalty is None else self.penalty.select(members),
            select_if_batched(self.l1, members, 1),
            select_if_batched(self.constraint_projection, members, 2),
            self.value_error,
        )

    def moving(self, coef: Array) -> Array:
        """The free coefficients that an L1 penalty does not hold at zero."""
        return self.free if self.l1 is None else self.free & ((coef != 0) | (self.l1 == 0))


def with_blocks(like: Iterable[Any], blocks: Iterable[Any]) -> Iterable[Any]:
    return like.holding(blocks) if isinstance(like, Chunks) else tuple(blocks)


def each_block(blocks: Iterable[Any], function: Callable[[Any], T]) -> Iterator[T]:
    return blocks.map(function) if isinstance(blocks, Chunks) else map(function, blocks)


def sum_over(blocks: Iterable[Any], function: Callable[[Any], T]) -> T:
    return functools.reduce(_add, each_block(blocks, function))


def expand(objective: Objective, coef: Array, order: int = 2) -> Quadratic:
    """The smooth part's value and first `order` derivatives, in one pass over the rows."""
    loss, total = objective.loss, objective.total
    mean = sum_over(objective.blocks, lambda rows: rows.expand(loss, coef, total, order))
    if objective.penalty is None:
        return mean
    return _add(mean, objective.penalty.expand(objective, coef, order))


def l1_value(l1: Array, coef: Array) -> Array:
    # b·sign(b) and not abs(b), whose derivative JAX sets to 1 at zero.
    return 0 if l1 is None else dot(coef * namespace(coef).sign(coef), l1)


def _add(a: T, b: T) -> T:
    return jax.tree.map(operator.add, a, b)


def expand_at(objective: Objective, coef: np.ndarray, order: int) -> Quadratic:
    """`expand` in NumPy, where an overflow is left to show in the result."""
    with np.errstate(all="ignore"):
        return expand(objective, coef, order)
