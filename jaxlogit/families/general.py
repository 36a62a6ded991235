"""Any loss: with further parameters, over groups of rows, or of counts and other numbers."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jax.tree_util import Partial

from jaxlogit.core.parameters import Parameter
from jaxlogit.core.units.designs import UnitDesigns
from jaxlogit.data.blocks import Block, Outcome
from jaxlogit.data.chunks import weights_of
from jaxlogit.errors import DataError
from jaxlogit.families import traits
from jaxlogit.families.binary import Binary
from jaxlogit.families.custom import binary_traits, name_of, off_zero, traced_mean
from jaxlogit.families.family import Layout
from jaxlogit.families.joint import Joint, Sets, Structure, apply_each, offset_of, plain_layout

_MOST_COUNT = 400  # that a likelihood of counts is summed to
_MOST_ENUMERATED = 12  # rows of a group, whose every outcome is tried


@dataclass(frozen=True, eq=False)
class General(Joint, Binary):
    """`loss` takes z and the parameters as one vector, and y with any trials as another."""

    function: Any = field(default=None, kw_only=True)  # the user's
    by_size: dict[int, Partial] = field(default_factory=dict, kw_only=True)  # of a group

    @property
    def numbers(self) -> tuple[Parameter, ...]:
        return tuple(p for _, p in self.structure.parameters if isinstance(p, Parameter))

    def _layout(self) -> Layout:
        kinds = [self.structure.n_main, *(p for _, p in self.structure.parameters)]
        widths = [1 if isinstance(p, Parameter) else p for p in kinds]
        spans = list(zip(kinds, itertools.pairwise(np.cumsum([0, *widths])), strict=True))
        segments = tuple(list(range(*span)) for p, span in spans if not isinstance(p, Parameter))
        bounded = np.array([span[0] for p, span in spans if isinstance(p, Parameter)], int)
        bounds = np.reshape([p.bounds for p in self.numbers], (-1, 2))
        second_stage = np.arange(sum(widths)) >= widths[0]
        parts = {
            "segments": segments,
            "bounded": bounded,
            "bounds": bounds,
            "second_stage": second_stage,
        }
        return plain_layout(self.structure, widths, **parts)

    def start(self, totals: np.ndarray) -> np.ndarray:
        coef = super().start(totals)
        coef[self.layout.bounded] = [p.init for p in self.numbers]
        return coef

    def natural(self, axes: np.ndarray) -> Partial:
        return apply_each(self.numbers)

    def free(self, natural: np.ndarray, axes: np.ndarray, margin: float) -> np.ndarray:
        return np.stack([p.free(natural[..., i], margin) for i, p in enumerate(self.numbers)], -1)

    def units(self, columns: np.ndarray, block: Block, nodes: int | None) -> UnitDesigns:
        y = np.stack([block.y] if block.size is None else [block.y, block.size])
        offset, everything = offset_of(block), range(self.n_predictors)
        if block.group is None:
            loss, units = self._solving(self.loss), np.arange(len(offset))
            run = self.run(loss, everything, columns, y, offset, units)
            return UnitDesigns(tuple(run.cut()), weights_of(block))
        sets, runs = Sets.of(block), []
        for units, rows, _ in sets.by_length(sets.sizes):
            loss, own = self._solving(self._of_size(len(rows))), y[:, rows].reshape(-1, len(units))
            runs += self.run(loss, everything, columns[:, rows], own, offset[rows], units).cut()
        return UnitDesigns(tuple(runs), np.ones(len(sets.sizes)))

    def _solving(self, loss: Partial) -> Partial:
        kinds = tuple(p for _, p in self.structure.parameters)
        return Partial(_in_free_coordinates(kinds), loss) if self.numbers else loss

    def _of_size(self, size: int) -> Partial:
        if size not in self.by_size:
            self.by_size[size] = _traced(self.function, self.structure, size)
        return self.by_size[size]

    def totals(self, block: Block) -> np.ndarray:
        weights = weights_of(block)
        events = weights @ (block.y if block.size is None else block.y / np.maximum(block.size, 1))
        return np.array([weights.sum() - events, events])

    def describe(self, totals: np.ndarray, has_trials: bool, by_weight: bool) -> str:
        if not self.outcome.is_number:
            return super().describe(totals, has_trials, by_weight)
        share = " of its trials" * self.structure.takes_trials
        return f"Outcome: {self.outcome.name}, with a mean of {totals[1] / totals.sum():.4g}{share}"

    def probe(self, z: np.ndarray) -> np.ndarray:
        structure, size = self.structure, self._probed_size
        y = np.array(structure.examples)[:, None] if size else np.array([structure.examples[-1:]])
        y = np.vstack([y, y + 2]) if structure.takes_trials else y
        others = np.repeat(_usual(structure), max(size, 1))[:, None]
        z = np.vstack([[np.roll(z, k) for k in range(max(size, 1))], others + 0 * z])
        return traits.values_of(self.loss, z, y + 0 * z[:1])

    @property
    def _probed_size(self) -> int:
        return len(self.structure.examples) if self.structure.within else 0


def general_family(
    given: Any, function: Callable, mean: Any, outcome: Outcome, structure: Structure
) -> General:
    others, names = _usual(structure), tuple(name for name, _ in structure.parameters)
    loss = _traced(function, structure, len(structure.examples) if structure.within else None)
    if structure.within or (outcome.is_number and not structure.takes_trials):
        look = _of_groups if structure.within else _of_numbers
        is_likelihood, implied = look(loss, others, structure, mean)
        is_share = not outcome.is_number or _are_shares(structure.examples)
        found = traits.link_traits(traced_mean(mean, names) if mean else implied, others, is_share)
        found |= traits.odds_traits(found["link"], found.get("scale", "odds"), others)
        found |= {"is_likelihood": is_likelihood, "mean": mean}
    else:
        single = Partial(_one_trial, loss) if structure.takes_trials else loss
        parts = traits.on_grid(single, others, [0, 1], 0)
        traits.require_smooth(parts, [0, 1])
        is_likelihood = traits.sums_to_one(parts[0][traits.NEAR])
        found = binary_traits(single, others, is_likelihood, mean, names)
        if structure.takes_trials:
            loss, found["is_likelihood"] = _of_counts(loss, others)
    if found.get("has_mean", True) and found.get("scale", "odds") == "odds" and names:
        found["mean_range"] = _mean_range(found["link"], structure)
    name = given if isinstance(given, str) else name_of(function)
    found |= {"is_monotone": False, "is_convex": False, "outcome": outcome}
    return General(given, name, loss, structure=structure, function=function, **found)


def _mean_range(link: Partial, structure: Structure) -> tuple[float, float] | None:
    """As far as z and the bounds of the parameters can take it, if they all have bounds."""
    bounds = [p.bounds if isinstance(p, Parameter) else (np.inf,) for _, p in structure.parameters]
    if len(bounds) > 6 or not np.isfinite(np.concatenate(bounds)).all():
        return None
    corners = np.array(list(itertools.product((-700.0, -350.0, 350.0, 700.0), *bounds))).T
    means = np.exp(traits.values_of(link, corners)[1]).reshape(4, -1)
    is_level = np.allclose(means[::2], means[1::2], rtol=0, atol=1e-12)
    return (float(means.min().round(12)), float(means.max().round(12))) if is_level else None


def _usual(structure: Structure) -> np.ndarray:
    """Values of the parameters at which to try the loss, clear of bounds and of coincidences."""

    def inside(p: Parameter) -> float:
        return float(p.natural(p.free(np.float64(p.init), 0.15) + 0.0321))

    return np.array(
        [inside(p) if isinstance(p, Parameter) else 0.321 for _, p in structure.parameters]
    )


def _traced(function: Callable, structure: Structure, size: int | None) -> Partial:
    """Of one row, or of a group with `size` rows."""
    parameters, shape = structure.parameters, () if size is None else (size,)

    def of_vectors(z: jax.Array, y: jax.Array) -> jax.Array:
        z, y = z.reshape(-1, *shape), y.reshape(-1, *shape)
        keywords = {"trials": y[1]} if structure.takes_trials else {}
        for (name, kind), values in zip(parameters, z[1:], strict=True):
            keywords[name] = values.ravel()[0] if isinstance(kind, Parameter) else values
        return function(z[0], y[0], **keywords)

    names = ["z", "y", *["trials"] * structure.takes_trials, *(name for name, _ in parameters)]
    widths = (1 + len(parameters), 1 + structure.takes_trials)
    examples = (np.zeros(width * (size or 1)) for width in widths)
    return Partial(off_zero, traits.traced(of_vectors, "loss", f"({', '.join(names)})", *examples))


@functools.lru_cache(64)
def _in_free_coordinates(kinds: tuple[Parameter | int, ...]) -> Callable:
    def solving(loss: Partial, z: jax.Array, y: jax.Array) -> jax.Array:
        pairs = zip((0, *kinds), z.reshape(1 + len(kinds), -1), strict=True)
        return loss(
            jnp.concatenate([p.natural(v) if isinstance(p, Parameter) else v for p, v in pairs]), y
        )

    return solving


def _one_trial(loss: Partial, z: jax.Array, y: jax.Array) -> jax.Array:
    return loss(z, jnp.append(y, 1.0))


def _with_combinations(loss: Partial, z: jax.Array, y: jax.Array) -> jax.Array:
    return loss(z, y) + gammaln(y[0] + 1) + gammaln(y[1] - y[0] + 1) - gammaln(y[1] + 1)


def _of_counts(loss: Partial, others: np.ndarray) -> tuple[Partial, bool]:
    """The loss, with the binomial coefficient if only that keeps it from being a likelihood."""
    values = traits.on_grid(loss, others, [range(5), [4] * 5], 0)[0][traits.NEAR]
    if traits.sums_to_one(values - np.log([1, 4, 6, 4, 1])):
        return Partial(_with_combinations, loss), True
    return loss, traits.sums_to_one(values)


def _are_shares(examples: tuple[float, ...]) -> bool:
    return min(examples) >= 0 and max(examples) <= 1


def _of_numbers(loss: Partial, others: np.ndarray, structure: Structure, mean: Any) -> tuple:
    examples = structure.examples
    traits.require_smooth(traits.on_grid(loss, others, examples, 0), examples)
    ends = traits.on_grid(loss, others, [0, 1], 0)[0][traits.NEAR]
    if traits.sums_to_one(ends) and not _are_shares(examples):
        raise DataError(
            f"The loss is a likelihood for outcomes of 0 and 1, but the outcome runs from "
            f"{min(examples):g} to {max(examples):g}. For counts of successes give trials=, and "
            'for classes use loss="softmax" or loss="ordinal".'
        )
    is_linear = traits.is_linear_in_y(loss, others, examples)
    if _are_shares(examples) and np.isfinite(ends).all() and not (is_linear or mean):
        raise DataError(
            "The outcome holds proportions, but the loss is not linear in y, so a proportion "
            "would not act as that share of events. Give the counts and trials=, or pass mean= "
            "if the loss is meant for proportions."
        )
    is_likelihood = False
    if all(y == int(y) >= 0 for y in examples):
        counts = np.arange(_MOST_COUNT)[None] * 1.0
        at = traits.points(others)[:, np.abs(traits.GRID) < 1][:, ::5].T[:, :, None]
        is_likelihood = traits.sums_to_one(traits.values_of(loss, at + 0 * counts, counts))
    return is_likelihood, Partial(traits.implied_mean, loss) if is_linear else None


def _of_groups(loss: Partial, others: np.ndarray, structure: Structure, mean: Any) -> tuple:
    """A likelihood may be over every outcome of the group, or over those with one total."""
    size = len(structure.examples)
    if size > _MOST_ENUMERATED or structure.takes_trials or set(structure.examples) - {0, 1}:
        return False, None
    y = np.array(list(itertools.product([0.0, 1.0], repeat=size))).T
    z = np.concatenate([np.sin(np.arange(1, size + 1)), np.repeat(others, size)])[:, None]
    values = traits.values_of(loss, z + 0 * y[:1], y)
    by_total = all(traits.sums_to_one(values[y.sum(axis=0) == d]) for d in range(1, size))
    return traits.sums_to_one(values) or (size > 1 and by_total), None
