"""Families whose predictors do not all share one X, or whose units are groups of rows.

Such a family says where each coefficient acts, and how rows become units. `fitting.joint` does
the rest.
"""

import abc
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from jax.tree_util import Partial

from jaxlogit.core.objective import row_derivatives
from jaxlogit.core.parameters import Parameter
from jaxlogit.core.units.designs import SimilarUnits
from jaxlogit.data.blocks import Block, Dataset
from jaxlogit.data.chunks import weights_of, whole_numbers
from jaxlogit.errors import DataError
from jaxlogit.families.family import Family, Layout
from jaxlogit.names import position


class Structure(NamedTuple):
    """All that a fit's options add to its loss, as plain data."""

    columns: tuple[str, ...]  # of the design: the formula's own, and then the further ones
    intercept: bool
    n_main: int  # how many are the formula's own
    parameters: tuple[tuple[str, Parameter | int], ...] = ()  # a number, or a count of columns
    fixed: tuple[tuple[str, float], ...] = ()
    within: str | None = None  # what the groups are called
    effects: int = 0  # random ones, for each group
    nodes: int | None = None
    nonparallel: tuple[int, ...] = ()  # columns
    takes_trials: bool = False
    examples: tuple[float, ...] = (0.0, 1.0)  # outcomes to try a loss on. Within, one group's


@dataclass(frozen=True, eq=False)
class Joint(Family):
    structure: Structure = field(kw_only=True)

    @functools.cached_property
    def layout(self) -> Layout:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self._layout()

    @functools.cached_property
    def fixed(self) -> np.ndarray:
        """The value at which each coefficient is held, or NaN."""
        names, _, _, _, bounded, bounds, _ = self.layout
        values = np.full(len(names), np.nan)
        for name, value in self.structure.fixed:
            values[position(name, names)] = value
        outside = (values[bounded] < bounds[:, 0]) | (values[bounded] > bounds[:, 1])
        if outside.any():
            raise DataError(f"fixed holds {names[bounded[outside][0]]!r} outside its bounds.")
        if self.structure.effects > 1 and not np.isnan(values[bounded]).all():
            raise DataError(
                "With several random effects, their deviations and correlations cannot be fixed. "
                "Leave an effect out of the formula, and compare the two fits."
            )
        return values

    @abc.abstractmethod
    def _layout(self) -> Layout: ...

    @abc.abstractmethod
    def units(self, columns: np.ndarray, block: Block, nodes: int | None) -> Any:
        """`UnitDesigns` or `AdaptiveQuadrature`, from the solver's columns × rows."""

    def start(self, totals: np.ndarray) -> np.ndarray:
        """A first guess at the coefficients, from the total weight of each outcome."""
        return np.zeros(len(self.layout.names))

    def natural(self, axes: np.ndarray) -> Partial:
        """From the solver's free coordinates to the coefficients at `layout.bounded`.

        The solver's columns are the design's times `axes`.
        """
        raise NotImplementedError

    def free(self, natural: np.ndarray, axes: np.ndarray, margin: float) -> np.ndarray:
        """The inverse, kept some `margin` from any bound."""
        raise NotImplementedError

    def scales_of_bounded(self) -> np.ndarray:
        """Curved × bounded: for each, the others without which it has no meaning."""
        return np.zeros((len(self.layout.bounded),) * 2)

    def informative(self, block: Block) -> Block:
        """The rows as far as they can tell coefficients apart."""
        return block

    def ties(self, block: Block, weights: np.ndarray) -> np.ndarray | None:
        """For each row of weights, the projection on the differences that must stay zero."""
        return None

    def node_counts(self) -> Sequence[int | None]:
        """Ever finer quadratures, to try until the estimate stands still."""
        return [None]

    def figures(self, units: Any, theta: Any, coef: Any, axes: Any, data: Dataset) -> dict:
        """What `notes` and predictions need from the rows, as plain data."""
        return {}

    def probe(self, z: np.ndarray) -> np.ndarray:
        return row_derivatives(self.loss, z[None], np.ones((1, len(z)))).value

    def simulate(self, rng: np.random.Generator, coef: np.ndarray, block: Block) -> np.ndarray:
        """For a likelihood of whole groups: newly drawn chances, as rows × outcomes."""
        raise DataError("New outcomes cannot be drawn for this model's groups. Use kind='cases'.")

    def _anchored(self) -> np.ndarray:
        return np.zeros(len(self.layout.places), bool)

    def coef_shape(self, width: int) -> tuple[int, ...]:
        return (len(self.layout.names),)

    def coef_index(self, names: tuple[str, ...]) -> pd.Index:
        return pd.Index(list(self.layout.names))

    def labelled(self, values: np.ndarray, names: tuple[str, ...], title: str) -> Any:
        return pd.Series(values, self.coef_index(names), name=title)

    def run(
        self,
        loss: Any,
        predictors: Sequence[int],
        columns: np.ndarray,
        y: Any,
        offset: Any,
        units: Any,
    ) -> SimilarUnits:
        """Some predictors of some rows. Given columns × rows × groups, of each group's rows."""
        cells, signs = self.layout.places[list(predictors)], self.layout.signs
        places = np.unique(cells[cells >= 0])
        jacobian = np.zeros((len(cells), len(places), *columns.shape[1:]))
        for k, j in np.argwhere(cells >= 0):
            jacobian[k, np.searchsorted(places, cells[k, j])] = signs[cells[k, j]] * columns[j]
        shifts = np.zeros((len(cells), *columns.shape[1:]))
        shifts[self.takes_offset[list(predictors)]] = offset
        if columns.ndim == 3:
            jacobian = jacobian.swapaxes(1, 2).reshape(-1, len(places), len(units))
        return SimilarUnits(loss, places, jacobian, y, shifts.reshape(-1, len(units)), units)


def plain_layout(structure: Structure, widths: Sequence[int], **parts: Any) -> Layout:
    """A coefficient for each column. Each predictor takes the next of `widths` columns."""
    size = len(structure.columns)
    predictor = np.repeat(np.arange(len(widths)), widths)
    cells = np.where(predictor == np.arange(len(widths))[:, None], np.arange(size), -1)
    return Layout(structure.columns, cells, np.ones(size), **parts)


def offset_of(block: Block) -> np.ndarray:
    return np.zeros(len(block.y)) if block.offset is None else block.offset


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


def apply_each(parameters: tuple[Parameter, ...]) -> Partial:
    return Partial(_each_natural(parameters))


@functools.lru_cache(64)
def _each_natural(parameters: tuple[Parameter, ...]) -> Any:
    return lambda free: jax.numpy.stack([p.natural(free[i]) for i, p in enumerate(parameters)])
