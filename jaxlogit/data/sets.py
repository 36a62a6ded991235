"""The rows of each group that a loss takes together, such as a matched set."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import weights_of
from jaxlogit.errors import DataError
from jaxlogit.runtime.memory import require_memory

_BYTES_FOR_EACH_CELL = 400  # of a design: its copies, and what a typical loss's derivatives hold


def group_numbers(block: Block) -> np.ndarray:
    """Each row's unit, counted from zero among the groups that have weight, or else −1."""
    assert block.group is not None
    counted = weights_of(block) > 0
    present = np.bincount(block.group, counted) > 0
    return np.where(counted, (np.cumsum(present) - 1)[block.group], -1)


def by_factor(block: Block) -> list[Block]:
    """The rows as each grouping factor alone would group them."""
    further = () if block.other_groups is None else block.other_groups.T
    return [block._replace(group=codes, other_groups=None) for codes in (block.group, *further)]


def one_row_each(block: Block) -> np.ndarray:
    """For each unit of `group_numbers`, a row of it that has weight."""
    group = group_numbers(block)
    one, counted = np.empty(group.max() + 1, int), np.flatnonzero(group >= 0)
    one[group[counted]] = counted
    return one


def head_counts(block: Block) -> np.ndarray:
    """How many observations each row stands for."""
    counts = np.rint(weights := weights_of(block))
    if np.any(np.abs(weights - counts) > 1e-9):
        raise DataError(
            "A loss over a group counts observations, so freq_weights must be whole numbers. "
            "Round them."
        )
    if counts.sum() > 2**53:
        raise DataError(
            f"The rows stand for {counts.sum():.3g} observations, which is too many to count "
            "exactly. Check freq_weights and trials, or fit each group's intercept as a term."
        )
    return counts


class Sets(NamedTuple):
    """The rows of each group that has weight."""

    rows: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, block: Block) -> "Sets":
        """With a row of weight 2 listed twice."""
        counts = head_counts(block)
        require_memory(
            _BYTES_FOR_EACH_CELL * counts.sum() * (block.X.shape[1] + 1),
            f"a loss over a group takes a row for each observation, and these {counts.sum():,.0f}",
            "Give the loss an argument named trials, and pass the counts as trials=.",
        )
        return cls.distinct(block).repeated(counts)

    @classmethod
    def distinct(cls, block: Block) -> "Sets":
        """With each row listed once, whatever its weight."""
        return cls.from_codes(group_numbers(block))

    @classmethod
    def from_codes(cls, group: np.ndarray) -> "Sets":
        """From each row's group, counted from zero, or −1."""
        rows = np.argsort(group, kind="stable")[np.sum(group < 0) :]
        sizes = np.bincount(group[rows])
        return cls(rows, np.cumsum(sizes) - sizes, sizes)

    def repeated(self, copies: np.ndarray) -> "Sets":
        copies = copies.astype(np.int64)
        sizes = self.totals(copies)
        return Sets(np.repeat(self.rows, copies[self.rows]), np.cumsum(sizes) - sizes, sizes)

    def totals(self, by_row: np.ndarray) -> np.ndarray:
        return np.add.reduceat(by_row[self.rows], self.starts)

    def by_length(self, lengths: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each length but 0: its groups, their rows as length × groups, and which are real."""
        for length in np.unique(lengths[lengths > 0]):
            units, places = np.flatnonzero(lengths == length), np.arange(length)[:, None]
            real = places < self.sizes[units]
            yield units, self.rows[self.starts[units] + places * real], real


def require_nested(block: Block, labels: np.ndarray, role: str) -> None:
    assert block.group is not None
    of_group = np.empty(block.group.max() + 1, labels.dtype)
    of_group[block.group] = labels
    if np.any(of_group[block.group] != labels):
        raise DataError(
            f"{role} splits a group of rows that the likelihood takes together. Give a {role} "
            "that holds whole groups, or leave it out."
        )
