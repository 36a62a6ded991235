"""The rows of each group that a loss takes together, such as a matched set."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import weights_of, whole_numbers
from jaxlogit.errors import DataError


def group_numbers(block: Block) -> np.ndarray:
    """Each row's unit, counted from zero among the groups that have weight, or else −1."""
    assert block.group is not None
    counted = weights_of(block) > 0
    present = np.bincount(block.group, counted) > 0
    return np.where(counted, (np.cumsum(present) - 1)[block.group], -1)


def one_row_each(block: Block) -> np.ndarray:
    """For each unit of `group_numbers`, a row of it that has weight."""
    group = group_numbers(block)
    one, counted = np.empty(group.max() + 1, int), np.flatnonzero(group >= 0)
    one[group[counted]] = counted
    return one


class Sets(NamedTuple):
    """Each group's rows, with one of weight 2 listed twice."""

    rows: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, block: Block) -> "Sets":
        group = group_numbers(block)
        counts = whole_numbers(weights_of(block), "A loss over a group", "Round them")
        order = np.argsort(group, kind="stable")
        rows = np.repeat(order, counts[order])
        sizes = np.bincount(group[rows])
        return cls(rows, np.cumsum(sizes) - sizes, sizes)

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
