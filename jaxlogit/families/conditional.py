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
from jaxlogit.data.sets import Sets, group_numbers, head_counts
from jaxlogit.errors import DataError
from jaxlogit.families.binary import Binary
from jaxlogit.families.layout import Layout
from jaxlogit.names import listing

_ABSENT = -1e4  # the z of a padding row, which so has no chance of an event
_ROUNDING = 1e-14  # of a column's size: smaller differences within sets are none
_MOST_COPIES = 8  # of the mean row of a set. Up to here it is quicker to list people than to count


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

    @property
    def has_group_effects(self) -> bool:
        return True

    def units(self, columns: np.ndarray, block: Block, nodes: int | None) -> UnitDesigns:
        sets, counts, offset = Sets.distinct(block), head_counts(block), offset_of(block)
        people, events = sets.totals(counts), sets.totals(counts * block.y)
        useful = (events > 0) & (events < people)
        if np.all(events[useful] == 1):  # copies of a row then only multiply its odds
            kinds = [(_one_event, sets, useful)]
            offset = offset + np.log(np.maximum(counts, 1))
        else:
            is_counted = people > np.minimum(_MOST_COPIES * sets.sizes, losses.LARGEST_SMALL_SET)
            listed = sets.repeated(np.where(is_counted[group_numbers(block)], 1, counts))
            kinds = [
                (losses.conditional, listed, useful & ~is_counted),
                (_of_counts, sets, useful & is_counted),
            ]

        runs = []
        for loss, own, chosen in kinds:
            for units, rows, real in own.by_length(_padded_lengths(own.sizes, chosen)):
                shifts = np.where(real, offset[rows] - offset[rows[0]], _ABSENT)
                differences = columns[:, rows] - columns[:, rows[:1]]
                y = block.y[rows] * real
                y = np.vstack([y, counts[rows] * real]) if loss is _of_counts else y
                runs += self._similar_units(Partial(loss), [0], differences, y, shifts, units)
        return UnitDesigns(tuple(runs), np.ones(len(useful)))

    @property
    def predicts_by_group(self) -> bool:
        return True

    def group_link(self, size: int) -> Partial:
        return Partial(_log_shares)

    def group_lengths(self, sizes: np.ndarray) -> np.ndarray:
        return _padded_lengths(sizes, sizes > 0)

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


def _padded_lengths(sizes: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Zero for the sets that are not chosen."""
    lengths = np.maximum(2 ** np.ceil(np.log2(sizes)).astype(int), 2) * chosen
    # Each length is compiled, which takes longer than some padding does.
    for short, long in itertools.pairwise(np.union1d(lengths[chosen], max(lengths.max(), 4))):
        if np.sum(lengths == short) * (long**1.5 - short**1.5) < 1e5:
            lengths[lengths == short] = long
    return lengths


def _of_counts(z: jax.Array, y_and_counts: jax.Array) -> jax.Array:
    return losses.conditional_of_counts(z, *y_and_counts.reshape(2, -1))


def _one_event(z: jax.Array, y: jax.Array) -> jax.Array:
    """`losses.conditional` is then a softmax, which is several times faster."""
    z = z - jax.lax.stop_gradient(jnp.max(z))
    return jnp.log(jnp.sum(jnp.exp(z))) - jnp.sum(y * z)


def _log_shares(z: jax.Array) -> jax.Array:
    """The other rows' share of the odds in a set, and under that each row's own."""
    own, is_largest = jax.nn.log_softmax(z), jnp.arange(len(z)) == jnp.argmax(z)
    # Only the largest share can be so near 1 that subtracting it would lose the rest.
    beside_largest = jax.nn.logsumexp(jnp.where(is_largest, -jnp.inf, own))
    beside_others = jnp.log1p(-jnp.exp(jnp.where(is_largest, -1.0, own)))
    return jnp.stack([jnp.where(is_largest, beside_largest, beside_others), own])


def no_link(z: Any) -> Any:
    raise DataError(
        "A conditional model has no risks, since it does not estimate each set's intercept. Use "
        "odds_ratios(), or predict_proba() for each row's share of its set, or fit (1 | set)."
    )
