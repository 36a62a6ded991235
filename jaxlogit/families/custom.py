"""A user's loss: of events, levels or numbers, with parameters and data, of a row or a group."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax.tree_util import Partial

from jaxlogit.core.parameters import Parameter
from jaxlogit.core.units.designs import UnitDesigns
from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import offset_of, weights_of
from jaxlogit.data.sets import Sets
from jaxlogit.families import signatures, traits
from jaxlogit.families.binary import Binary
from jaxlogit.families.family import Family
from jaxlogit.families.layout import Layout
from jaxlogit.families.softmax import SeveralOutcomes
from jaxlogit.names import listing


@dataclass(frozen=True, eq=False)
class Custom(Family):
    """`loss` takes the z that `signatures` describes, and y with any trials."""

    traced: dict[tuple[str, int], Partial] = field(default_factory=dict)  # for a size of group

    @property
    def n_predictors(self) -> int:
        return len(signatures.entries(self.structure))

    def heights(self, size: int) -> np.ndarray:
        return signatures.heights(self.structure, size)

    @property
    def transformed(self) -> tuple[Parameter, ...]:
        return (*super().transformed, *signatures.transformed(self.structure).values())

    def _layout(self) -> Layout:
        if self.n_predictors == 1 and self.has_event:
            return super()._layout()
        widths, segments = [self.n_main], [np.arange(self.n_main)]
        for _, kind in self.structure.parameters:
            if isinstance(kind, Parameter):
                widths += [1] * len(kind.entries)
            else:
                segments.append(sum(widths) + np.arange(kind))
                widths.append(kind)
        transformed = signatures.transformed(self.structure)
        is_parameter = np.arange(sum(widths)) >= self.n_main
        return Layout.in_turn(
            self.design.names,
            widths,
            segments=segments,
            bounded=np.array([sum(widths[:k]) for k in transformed], int),
            bounds=np.reshape([entry.bounds for entry in transformed.values()], (-1, 2)),
            second_stage=is_parameter if 0 < self.n_main < sum(widths) else None,
        )

    def start(self, totals: np.ndarray) -> np.ndarray:
        """Parameters or groups may give z any meaning, so there it starts at zero."""
        if self.shares_columns:
            return super().start(totals)
        coef = np.zeros(len(self.layout.names))
        for places, entry in zip(
            self.layout.places, signatures.entries(self.structure), strict=True
        ):
            coef[places[places >= 0]] = 0 if entry is None else entry.init
        return coef

    def units(self, columns: np.ndarray, block: Block, nodes: int | None) -> Any:
        if self.shares_columns:
            return super().units(columns, block, nodes)
        n_data, offset = self.layout.n_data, offset_of(block)
        y = np.vstack([self.encode(block.y, block.size), columns[len(columns) - n_data :]])
        unknown = range(self.n_predictors - n_data)
        if block.group is None:
            loss = signatures.for_solver(self.loss, self.structure, 1)
            runs = self._similar_units(loss, unknown, columns, y, offset, np.arange(len(offset)))
            return UnitDesigns(tuple(runs), weights_of(block))
        sets, runs = Sets.of(block), []
        for units, rows, _ in sets.by_length(sets.sizes):
            loss = signatures.for_solver(self._group_loss(len(rows)), self.structure, len(rows))
            own = y[:, rows].reshape(-1, len(units))
            runs += self._similar_units(loss, unknown, columns[:, rows], own, offset[rows], units)
        return UnitDesigns(tuple(runs), np.ones(len(sets.sizes)))

    def _group_loss(self, size: int) -> Partial:
        if (key := ("loss", size)) not in self.traced:
            self.traced[key] = signatures.traced_loss(
                self.given, self.outcome, self.structure, size
            )
        return self.traced[key]

    @property
    def predicts_by_group(self) -> bool:
        return self.structure.mean_takes_groups

    def group_link(self, size: int) -> Partial:
        if (key := ("mean", size)) not in self.traced:
            self.traced[key] = signatures.traced_mean(self.mean, self.outcome, self.structure, size)
        return Partial(traits.ON_SCALE[self.scale], self.traced[key])

    def probe(self, z: np.ndarray) -> np.ndarray:
        structure = self.structure
        if structure.is_simple and self.has_event and not self.outcome.is_number:
            return super().probe(z)
        y = np.array(structure.examples if structure.within else structure.examples[-1:])[:, None]
        at = self._probed_points(z)
        if not (self.has_event or structure.within):
            levels = np.arange(self.n_outcomes, dtype=float)
            return np.array([traits.values_of(self.loss, at, k + 0 * at[:1]) for k in levels])
        y = np.vstack([y, y + 2]) if structure.takes_trials else y
        return traits.values_of(self.loss, at, y + 0 * z)

    def probe_mean(self, z: np.ndarray) -> np.ndarray:
        if self.predicts_by_group:
            link = self.group_link(len(self.structure.examples))
            return self.means(traits.values_of(link, self._probed_points(z))).reshape(-1, len(z))
        if self.structure.data:
            return self.means(self.log_chances(self._probed_points(z, size=1)))
        return super().probe_mean(z)

    def _probed_points(self, z: np.ndarray, size: int | None = None) -> np.ndarray:
        size = size or (len(self.structure.examples) if self.structure.within else 1)
        points = signatures.trial_points(self.structure, z, size)
        return signatures.with_varied_data(self.structure, points, size)


class CustomBinary(Custom, Binary):
    """Of an event or a number."""


class CustomLevels(Custom, SeveralOutcomes):
    """Its y is a position among the outcome's labels."""

    def describe(self, totals: np.ndarray, has_trials: bool, by_weight: bool) -> str:
        return f"Outcome: {self.outcome.name}, with the levels {listing(self.outcome.labels, str)}"
