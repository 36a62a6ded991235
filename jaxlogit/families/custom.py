"""A user's loss: of events, counts or other numbers, with any parameters, of a row or a group."""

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
from jaxlogit.data.chunks import offset_of, weights_of
from jaxlogit.data.sets import Sets
from jaxlogit.errors import DataError
from jaxlogit.families import traits
from jaxlogit.families.binary import Binary
from jaxlogit.families.family import Structure
from jaxlogit.families.layout import Layout

_MOST_COUNT = 400  # that a likelihood of counts is summed to


_MOST_ENUMERATED = 12  # rows of a group, whose every outcome is tried


@dataclass(frozen=True, eq=False)
class Custom(Binary):
    """`loss` takes z and the parameters as one vector, and y with any trials as another."""

    by_size: dict[int, Partial] = field(default_factory=dict)  # the loss of a group of each size

    @property
    def n_predictors(self) -> int:
        return 1 + len(self.structure.parameters)

    @property
    def numbers(self) -> tuple[Parameter, ...]:
        return tuple(p for _, p in self.structure.parameters if isinstance(p, Parameter))

    def _layout(self) -> Layout:
        if not self.structure.parameters:
            return super()._layout()
        widths, segments, bounded = [self.n_main], [np.arange(self.n_main)], []
        for _, kind in self.structure.parameters:
            if isinstance(kind, Parameter):
                bounded.append(sum(widths))
            else:
                segments.append(sum(widths) + np.arange(kind))
            widths.append(1 if isinstance(kind, Parameter) else kind)
        return Layout.in_turn(
            self.design.names,
            widths,
            segments=segments,
            bounded=np.array(bounded, int),
            bounds=np.reshape([p.bounds for p in self.numbers], (-1, 2)),
            second_stage=np.arange(sum(widths)) >= self.n_main,
        )

    def start(self, totals: np.ndarray) -> np.ndarray:
        """Parameters or groups may give z any meaning, so there it starts at zero."""
        if self.shares_columns:
            return super().start(totals)
        coef = np.zeros(len(self.layout.names))
        coef[self.layout.bounded] = [p.init for p in self.numbers]
        return coef

    def natural(self, axes: np.ndarray) -> Partial:
        return Partial(_each_natural(self.numbers))

    def free(self, natural: np.ndarray, axes: np.ndarray, margin: float) -> np.ndarray:
        return np.stack([p.free(natural[..., i], margin) for i, p in enumerate(self.numbers)], -1)

    def units(self, columns: np.ndarray, block: Block, nodes: int | None) -> Any:
        if self.shares_columns:
            return super().units(columns, block, nodes)
        y, offset = self.encode(block.y, block.size), offset_of(block)
        everything = range(self.n_predictors)
        if block.group is None:
            loss, units = self._solving(self.loss), np.arange(len(offset))
            runs = self._similar_units(loss, everything, columns, y, offset, units)
            return UnitDesigns(tuple(runs), weights_of(block))
        sets, runs = Sets.of(block), []
        for units, rows, _ in sets.by_length(sets.sizes):
            loss, own = self._solving(self._of_size(len(rows))), y[:, rows].reshape(-1, len(units))
            runs += self._similar_units(
                loss, everything, columns[:, rows], own, offset[rows], units
            )
        return UnitDesigns(tuple(runs), np.ones(len(sets.sizes)))

    def _solving(self, loss: Partial) -> Partial:
        kinds = tuple(p for _, p in self.structure.parameters)
        return Partial(_in_free_coordinates(kinds), loss) if self.numbers else loss

    def _of_size(self, size: int) -> Partial:
        if size not in self.by_size:
            self.by_size[size] = _traced(self.given, self.structure, size)
        return self.by_size[size]

    def probe(self, z: np.ndarray) -> np.ndarray:
        structure = self.structure
        if _is_simple(structure) and not self.outcome.is_number:
            return super().probe(z)
        y = np.array(structure.examples if structure.within else structure.examples[-1:])[:, None]
        predictors = [np.roll(z, row) for row in range(len(y))]
        others = np.repeat(_usual(structure), len(y))[:, None] + 0 * z
        y = np.vstack([y, y + 2]) if structure.takes_trials else y
        return traits.values_of(self.loss, np.vstack([predictors, others]), y + 0 * z)


def custom_family(function: Callable, mean: Any, outcome: Outcome, structure: Structure) -> Custom:
    """What kind of loss it is, found by trying it."""
    loss = _traced(function, structure, len(structure.examples) if structure.within else None)
    others = _usual(structure)
    found: dict[str, Any] = {"is_monotone": False, "is_convex": False}
    given = _traced_mean(mean, tuple(dict(structure.parameters))) if mean else None
    if structure.within or (outcome.is_number and not structure.takes_trials):
        look = _of_groups if structure.within else _of_numbers
        is_likelihood, implied = look(loss, others, structure, mean)
        is_share = not outcome.is_number or _are_shares(structure.examples)
        found |= traits.link_traits(given or implied, others, is_share)
        if _is_simple(structure):
            found["is_convex"] = _is_convex(traits.on_grid(loss, others, structure.examples, 2)[2])
    else:
        if _is_simple(structure):
            loss, found["is_monotone"], found["is_convex"] = _of_events(loss)
        single = Partial(_one_trial, loss) if structure.takes_trials else loss
        is_likelihood, link = _binary_link(single, others, given, _is_simple(structure))
        found |= link
        if structure.takes_trials:
            loss, is_likelihood = _of_counts(loss, others)

    found |= traits.odds_traits(found["link"], found.get("scale", "odds"), others)
    if _is_simple(structure) and not (outcome.is_number or is_likelihood):
        found["has_odds"] = False
    if (
        structure.parameters
        and found.get("has_mean", True)
        and found.get("scale", "odds") == "odds"
    ):
        found["mean_range"] = _mean_range(found["link"], structure)
    name = getattr(getattr(function, "func", function), "__name__", "custom").strip("_<>")
    found |= {"is_likelihood": is_likelihood, "mean": mean, "outcome": outcome}
    return Custom(function, name, loss, structure=structure, **found)


def _is_simple(structure: Structure) -> bool:
    """Whether the loss takes one row's z and y, and nothing else."""
    return not (structure.parameters or structure.within or structure.takes_trials)


def _is_convex(curvatures: np.ndarray) -> bool:
    return bool(np.all(curvatures[np.abs(traits.GRID) < 12] > -1e-9))


def _of_events(loss: Partial) -> tuple[Partial, bool, bool]:
    """The loss, mended where it overflows, and whether it is monotone and convex."""
    values, _, curvatures = parts = traits.on_grid(loss, np.zeros(0), [0, 1], 2)
    traits.require_smooth(parts, [0, 1])
    with np.errstate(invalid="ignore"):
        is_monotone = not np.any(np.diff(values, axis=0) * [-1, 1] > 1e-12)
    vanishes = is_monotone and np.all(np.abs(np.nanmin(values, axis=0)) < 1e-12)
    if vanishes and np.isnan(values).any():
        loss = Partial(_zero_when_certain, loss)
    return loss, is_monotone, _is_convex(curvatures)


def _zero_when_certain(loss: Partial, z: jax.Array, y: jax.Array) -> jax.Array:
    """Once p rounds to the outcome, a plainly written loss meets 0 × log(0). Its limit is 0."""
    is_far_right = ((z[0] > 0) == (y[0] > 0.5)) & (jnp.abs(z[0]) > 3)
    certain = is_far_right & ~(loss(jax.lax.stop_gradient(z), y) > 0)
    return jnp.where(certain, 0, loss(jnp.where(certain, 1, z), y))


def _binary_link(
    loss: Partial, others: np.ndarray, mean: Partial | None, is_compiled: bool
) -> tuple[bool, dict[str, Any]]:
    """Whether a loss of 0 and 1 is a likelihood, and its link.

    If it `is_compiled` with its derivatives already, that program gives its values too.
    """
    values = traits.on_grid(loss, others, [0, 1], 2 if is_compiled else 0)[0]
    traits.require_smooth([values], [0, 1])
    is_likelihood = traits.sums_to_one(values[traits.NEAR])
    if is_likelihood and mean is None:
        return True, {"link": traits.likelihood_link(loss)}
    mean = mean or Partial(traits.implied_mean, loss)
    return is_likelihood, traits.link_traits(mean, others, is_share=True)


def _mean_range(link: Partial, structure: Structure) -> tuple[float, float] | None:
    """As far as z and the bounds of the parameters can take it, if they all have bounds."""
    bounds = [p.bounds if isinstance(p, Parameter) else (np.inf,) for _, p in structure.parameters]
    if len(bounds) > 6 or not np.isfinite(np.concatenate(bounds)).all():
        return None
    corners = np.array(list(itertools.product((-700.0, -350.0, 350.0, 700.0), *bounds))).T
    means = np.exp(traits.values_of(link, corners)[1]).reshape(4, -1)
    is_level = np.allclose(means[::2], means[1::2], rtol=0, atol=1e-12)
    return (float(means.min().round(12)), float(means.max().round(12))) if is_level else None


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
    return Partial(_off_zero, traits.traced(of_vectors, "loss", f"({', '.join(names)})", *examples))


@functools.lru_cache(64)
def _in_free_coordinates(kinds: tuple[Parameter | int, ...]) -> Callable:
    def solving(loss: Partial, z: jax.Array, y: jax.Array) -> jax.Array:
        pairs = zip((0, *kinds), z.reshape(1 + len(kinds), -1), strict=True)
        return loss(
            jnp.concatenate([p.natural(v) if isinstance(p, Parameter) else v for p, v in pairs]), y
        )

    return solving


def _off_zero(loss: Partial, z: jax.Array, y: jax.Array) -> jax.Array:
    """A smooth loss spelled with `abs` or `maximum` has wrong derivatives at exactly z = 0."""
    return loss(z + jnp.where(z == 0, 1e-30, 0), y)


def _traced_mean(mean: Callable, names: tuple[str, ...]) -> Partial:
    def of_vector(z: jax.Array) -> jax.Array:
        return mean(z[0], **dict(zip(names, z[1:], strict=True)))

    signature = f"({', '.join(['z', *names])})"
    return Partial(
        traits.given_mean, traits.traced(of_vector, "mean", signature, np.zeros(1 + len(names)))
    )


@functools.lru_cache(64)
def _each_natural(parameters: tuple[Parameter, ...]) -> Callable:
    return lambda free: jnp.stack([p.natural(free[i]) for i, p in enumerate(parameters)])
