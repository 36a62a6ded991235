"""Matched sets: the exact likelihood of which rows had the events, given how many did."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxlogit.core import losses
from jaxlogit.core.units.designs import UnitDesigns
from jaxlogit.data.blocks import Block, Dataset
from jaxlogit.data.chunks import offset_of, single_trials, weights_of
from jaxlogit.data.sets import Sets
from jaxlogit.errors import DataError
from jaxlogit.families.binary import Binary
from jaxlogit.families.layout import Layout
from jaxlogit.names import listing

_ABSENT = -1e4  # the z of a padding row, which so has no chance of an event
_ROUNDING = 1e-14  # of a column's size: smaller differences within sets are none


class Conditional(Binary):
    def _layout(self) -> Layout:
        first, columns = int(self.design.intercept), self.design.names
        if len(columns) == first:
            raise DataError("A conditional model has no intercept, so it needs a predictor.")
        places, slopes = np.arange(len(columns))[None] - first, np.arange(first, len(columns))
        return Layout(columns[first:], places, np.ones(len(slopes)), [slopes])

    def informative(self, block: Block) -> Block:
        """Only differences within a set count, and only if the set has both outcomes."""
        assert block.group is not None
        weights, group = weights_of(block), block.group
        both = (np.bincount(group, weights * block.y) > 0) & (
            np.bincount(group, weights * (1 - block.y)) > 0
        )
        if not both.any():
            raise DataError(
                f"No set of {self.structure.within} has both outcomes, so none carries "
                "information. Check that within= names the matched sets."
            )
        one, counted = np.zeros(len(both), int), np.flatnonzero(weights)
        one[group[counted]] = counted
        X, weights = block.X - block.X[one[group]], weights * both[group]
        varies = np.abs(X[weights > 0]).max(axis=0) > _ROUNDING * np.abs(block.X).max(axis=0)
        return block._replace(X=X * varies, weights=weights)

    def units(self, columns: np.ndarray, block: Block, nodes: int | None) -> UnitDesigns:
        sets, offset, runs = Sets.of(block), offset_of(block), []
        events = np.add.reduceat(block.y[sets.rows], sets.starts)
        useful = (events > 0) & (events < sets.sizes)
        lengths = np.maximum(2 ** np.ceil(np.log2(sets.sizes)).astype(int), 2) * useful
        # Each length is compiled, which takes longer than some padding does.
        for short, long in itertools.pairwise(np.union1d(lengths[useful], max(lengths.max(), 4))):
            if np.sum(lengths == short) * (long**1.5 - short**1.5) < 1e5:
                lengths[lengths == short] = long
        loss = Partial(_one_event if np.all(events[useful] == 1) else losses.conditional)
        for units, rows, real in sets.by_length(lengths):
            shifts = np.where(real, offset[rows] - offset[rows[0]], _ABSENT)
            differences = columns[:, rows] - columns[:, rows[:1]]
            y = block.y[rows] * real
            runs += self._similar_units(loss, [0], differences, y, shifts, units)
        return UnitDesigns(tuple(runs), np.ones(len(lengths)))

    def facts(self, units: UnitDesigns, theta: np.ndarray, basis: Any, data: Dataset) -> dict:
        rows = self.informative(next(iter(single_trials(data.blocks))))
        constant = ~rows.X[weights_of(rows) > 0].any(axis=0)
        return {
            "sets": (len(units.weights), sum(len(run.units) for run in units.runs)),
            "never vary": tuple(np.array(self.layout.names)[constant].tolist()),
        }

    def notes(self, coef: np.ndarray, facts: dict) -> list[str]:
        (count, useful), constant = facts["sets"], facts["never vary"]
        notes = [
            f"Sets of {self.structure.within}: {count:,}, of which {count - useful:,} have one "
            "outcome only and carry no information"
        ]
        if constant:
            notes.append(f"Never vary within a set: {listing(constant, str)}")
        return notes


def _one_event(z: jax.Array, y: jax.Array) -> jax.Array:
    """`losses.conditional` is then a softmax, which is several times faster."""
    z = z - jax.lax.stop_gradient(jnp.max(z))
    return jnp.log(jnp.sum(jnp.exp(z))) - jnp.sum(y * z)


def no_link(z: Any) -> Any:
    raise DataError(
        "A conditional model has no predictions or risks, since it does not estimate each set's "
        "intercept. Use odds_ratios() or contrast(), or fit (1 | set) as a random effect."
    )
