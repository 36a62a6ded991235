"""Predictions that depend on the other rows of a group, as an alternative's share of a choice."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from jaxlogit.data.sets import Sets
from jaxlogit.errors import DataError
from jaxlogit.families.family import Family, log_chances
from jaxlogit.runtime.tiles import by_row

_ABSENT = -1e30  # the z of a padding row, which so has no share beside any real one


class GroupMeans(NamedTuple):
    """Of some rows, whose z is predictors × rows, after any batch axis."""

    family: Family
    groups: np.ndarray  # each row's, as a code

    def log_chances(self, z: np.ndarray) -> np.ndarray:
        """As outcomes × rows."""
        logs = np.empty((*z.shape[:-2], self.family.n_outcomes, z.shape[-1]))
        for link, rows, real in self._by_length():
            own = log_chances(link, self._gathered(z, rows, real, _ABSENT))
            logs[..., rows[real]] = own[..., real]
        return logs

    def changes(self, z: np.ndarray, moves: np.ndarray) -> np.ndarray:
        """The derivative of those logs at one z, along each of a batch of `moves` of z."""
        changes = np.empty((len(moves), self.family.n_outcomes, z.shape[-1]))
        for link, rows, real in self._by_length():
            along, at = self._gathered(moves, rows, real, 0), self._gathered(z, rows, real, _ABSENT)
            changes[..., rows[real]] = by_row(_derivative_along, link, along, at)[0][..., real]
        return changes

    def _by_length(self) -> Iterator[tuple[Partial, np.ndarray, np.ndarray]]:
        sets = Sets.from_codes(np.unique(self.groups, return_inverse=True)[1])
        for _, rows, real in sets.by_length(self.family.group_lengths(sets.sizes)):
            yield self.family.group_link(len(rows)), rows, real

    def _gathered(self, z: np.ndarray, rows: Any, real: Any, padding: float) -> np.ndarray:
        is_kept = np.arange(len(rows)) < self.family.heights(len(rows))[:, None]
        return np.where(real, z[..., rows], padding)[..., is_kept, :]


def _derivative_along(link: Partial, move: jax.Array, z: jax.Array) -> tuple:
    return jax.jvp(link, (z,), (move,))[1:]


def no_row_link(z: Any) -> Any:
    raise DataError(
        "A row's prediction depends on the other rows of its group, so there are no standardised "
        "risks or marginal effects. Use predict_interval() on a table with the changes made."
    )
