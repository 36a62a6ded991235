"""Where the effects of further grouping factors stand, and which of them the rows tie together.

Two effects are tied if their levels meet in one group of the first factor. Tied effects share a
block, so a factor that holds the first has blocks of length 1, and a crossed one is one block.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components

from jaxlogit.core.units.quadrature import Groups

_WIDTH_RATIO = 1.3  # between tables of cells, which so are at most a quarter padding


class LevelBlocks(NamedTuple):
    """A slot is a position in the flattened blocks × length. Spare slots belong to no factor."""

    slots: tuple[np.ndarray, ...]  # for each factor, of each of its levels
    owners: np.ndarray  # blocks × length × factors

    @classmethod
    def of(cls, group: np.ndarray, levels: np.ndarray) -> "LevelBlocks":
        """From each row's group and its levels (rows × factors), all counted from zero."""
        edges = np.append(0, np.cumsum(levels.max(axis=0) + 1))
        n_levels, size = edges[-1], edges[-1] + group.max() + 1
        ties = (levels + edges[:-1]).ravel(), n_levels + np.repeat(group, levels.shape[1])
        graph = coo_array((np.ones(levels.size), ties), (size, size))
        component = connected_components(graph, directed=False)[1][:n_levels]

        # Small components are packed together, so that every block can be as long as the largest.
        sizes = np.bincount(component)
        length, firsts, end = int(sizes.max()), [], 0
        for count in sizes.tolist():
            room = -end % length
            firsts.append(end if count <= room else end + room)
            end = firsts[-1] + count
        slots = np.empty(n_levels, int)
        spare_before = np.repeat(firsts - (np.cumsum(sizes) - sizes), sizes)
        slots[np.argsort(component, kind="stable")] = np.arange(n_levels) + spare_before

        by_factor = tuple(slots[start:stop] for start, stop in itertools.pairwise(edges))
        owners = np.zeros((end + -end % length, len(by_factor)))
        for factor, own in enumerate(by_factor):
            owners[own, factor] = 1
        return cls(by_factor, owners.reshape(-1, length, len(by_factor)))

    @property
    def shape(self) -> tuple[int, int]:
        n_blocks, length, _ = self.owners.shape
        return n_blocks, length

    def of_rows(self, levels: np.ndarray) -> np.ndarray:
        """Their slots, as rows × factors."""
        return np.column_stack(
            [own[codes] for own, codes in zip(self.slots, levels.T, strict=True)]
        )

    def entries(self, slots: np.ndarray) -> np.ndarray:
        """For each pair along the last axis, its position in a flattened matrix of blocks."""
        _, length = self.shape
        return (slots * length)[..., None] + (slots % length)[..., None, :]

    def total(self, slots: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The sum of the values in each slot."""
        each = np.broadcast_to(values, slots.shape).ravel()
        return np.bincount(slots.ravel(), each, self.owners[..., 0].size).reshape(self.shape)


class Cells(NamedTuple):
    """A cell is the rows that one group has at one level. An empty cell, the last, pads tables."""

    row_slots: np.ndarray  # rows × factors
    slots: np.ndarray  # of each cell
    group: np.ndarray  # of each cell
    sums: Any  # the sparse matrix that adds up each cell's rows
    tables: tuple[tuple[np.ndarray, np.ndarray], ...]  # groups of a like size, and their cells

    @classmethod
    def of(cls, part: Groups, row_slots: np.ndarray) -> "Cells":
        (n_rows, n_factors), span = row_slots.shape, row_slots.max() + 1
        keys, cell = np.unique(
            (part.group[:, None] * span + row_slots).ravel(), return_inverse=True
        )
        members = cell, np.repeat(np.arange(n_rows), n_factors)
        sums = csr_array((np.ones(len(cell)), members), (len(keys) + 1, n_rows))
        group, slots = np.divmod(keys, span)

        counts, tables = np.bincount(group), []
        starts, classes = np.cumsum(counts) - counts, np.log(counts) // np.log(_WIDTH_RATIO)
        for each in np.unique(classes):
            groups = np.flatnonzero(classes == each)
            places = np.arange(counts[groups].max())
            is_real = places < counts[groups, None]
            tables.append((groups, np.where(is_real, starts[groups, None] + places, len(keys))))
        return cls(row_slots, np.append(slots, 0), np.append(group, 0), sums, tuple(tables))
