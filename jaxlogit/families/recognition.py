"""From a user's function to its family: whether it is a likelihood, and what it predicts."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jax.tree_util import Partial

from jaxlogit.data.blocks import Outcome
from jaxlogit.errors import DataError
from jaxlogit.families import signatures, traits
from jaxlogit.families.custom import Custom, CustomBinary, CustomLevels
from jaxlogit.families.family import Structure
from jaxlogit.families.group_means import no_row_link
from jaxlogit.names import listing


def custom_family(function: Callable, mean: Any, outcome: Outcome, structure: Structure) -> Custom:
    """What kind of loss it is, found by trying it."""
    size = len(structure.examples) if structure.within else None
    loss = signatures.traced_loss(function, outcome, structure, size)
    others, given = signatures.usual(structure), _given_mean(mean, outcome, structure)
    found: dict[str, Any] = {"is_monotone": False, "is_convex": False}
    if outcome.multiclass:
        found |= _of_levels(loss, others, given, outcome, structure)
    elif structure.within or (outcome.is_number and not structure.takes_trials):
        is_likelihood, implied = bool(structure.sums_to_one), None
        if not structure.within:
            is_likelihood, implied = _of_numbers(loss, others, structure, mean)
        is_share = not outcome.is_number or _are_shares(structure.examples)
        found |= traits.link_traits(given or implied, others, is_share, given is not None)
        found["is_likelihood"] = is_likelihood
        if structure.is_simple:
            found["is_convex"] = _is_convex(traits.on_grid(loss, others, structure.examples, 2)[2])
    else:
        if structure.is_simple:
            loss, found["is_monotone"], found["is_convex"] = _of_events(loss)
        single = Partial(_one_trial, loss) if structure.takes_trials else loss
        found |= _binary_link(single, others, given, structure)
        if structure.takes_trials:
            loss, found["is_likelihood"] = _of_counts(loss, others, structure)

    if structure.mean_takes_groups:
        found |= {"link": Partial(no_row_link), "has_mean": True}
    elif not (outcome.multiclass or any(column.is_predictor for column in structure.data)):
        found |= _scale_traits(found, others, outcome, structure)
    name = getattr(getattr(function, "func", function), "__name__", "custom").strip("_<>")
    kind = CustomLevels if outcome.multiclass else CustomBinary
    return kind(function, name, loss, outcome=outcome, mean=mean, structure=structure, **found)


def _given_mean(mean: Any, outcome: Outcome, structure: Structure) -> Partial | None:
    """Of one row. If it needs a group, that row is the first of one whose others have z = 0."""
    if mean is None:
        return None
    if not structure.mean_takes_groups:
        return signatures.mean_of_a_row(mean, outcome, structure)
    size = len(structure.examples)
    others = signatures.trial_points(structure, np.zeros(1), size)[1:, 0]
    return Partial(_among, signatures.traced_mean(mean, outcome, structure, size), others)


def _among(mean: Partial, others: jax.Array, z: jax.Array) -> jax.Array:
    return signatures.of_first_row(mean, jnp.concatenate([z[:1], others]))


def _scale_traits(
    found: dict[str, Any], others: np.ndarray, outcome: Outcome, structure: Structure
) -> dict[str, Any]:
    link, scale = found["link"], found.get("scale", "odds")
    more = traits.odds_traits(link, scale, others)
    if structure.is_simple and not (outcome.is_number or found["is_likelihood"]):
        more["has_odds"] = False
    if structure.parameters and not structure.data and found.get("has_mean", True):
        more["mean_range"] = _mean_range(link, structure) if scale == "odds" else None
    return more


def _is_convex(curvatures: np.ndarray) -> bool:
    return bool(np.all(curvatures[np.abs(traits.GRID) < 12] > -1e-9))


def _of_levels(
    loss: Partial, others: np.ndarray, mean: Partial | None, outcome: Outcome, structure: Structure
) -> dict[str, Any]:
    levels, is_likelihood = range(len(outcome.labels)), structure.sums_to_one
    if not structure.within:
        values = traits.on_grid(loss, others, levels, 0)[0]
        if not structure.data:
            traits.require_smooth([values], levels, others)
            is_likelihood = traits.sums_to_one(values[traits.NEAR])
        # JAX answers a position past the end of an array with its last value.
        is_as_last = np.all(values == values[:, -1:], axis=0)
        if not is_likelihood and is_as_last[-2] and not is_as_last.all():
            raise DataError(
                f"The loss is the same for the levels {listing(outcome.labels[-2:])}. If y indexes "
                f"an array, that needs an entry for each of the {len(levels)} levels. If the two "
                "are meant to be alike, merge them."
            )
    found: dict[str, Any] = {"is_likelihood": bool(is_likelihood)}
    if mean is not None:
        return found | {"link": Partial(traits.ON_SCALE["odds"], mean)}
    if structure.within or not (is_likelihood or structure.likelihood):
        return found | traits.NO_MEAN
    return found | {"link": traits.levels_link(loss, len(levels))}


def _of_events(loss: Partial) -> tuple[Partial, bool, bool]:
    """The loss, mended where it overflows, and whether it is monotone and convex."""
    values, _, curvatures = parts = traits.on_grid(loss, np.zeros(0), [0, 1], 2)
    traits.require_smooth(parts, [0, 1], np.zeros(0))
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
    loss: Partial, others: np.ndarray, mean: Partial | None, structure: Structure
) -> dict[str, Any]:
    """Whether a loss of 0 and 1 is a likelihood, and its link."""
    is_likelihood = structure.sums_to_one
    if not structure.data:
        # A simple loss is compiled with its derivatives already, and that gives its values too.
        values = traits.on_grid(loss, others, [0, 1], 2 if structure.is_simple else 0)[0]
        traits.require_smooth([values], [0, 1], others)
        is_likelihood = traits.sums_to_one(values[traits.NEAR])
    found: dict[str, Any] = {"is_likelihood": bool(is_likelihood)}
    if (is_likelihood or structure.likelihood) and mean is None:
        return found | {"link": traits.likelihood_link(loss)}
    own = mean or Partial(traits.implied_mean, loss)
    return found | traits.link_traits(own, others, is_share=True, is_given=mean is not None)


def _mean_range(link: Partial, structure: Structure) -> tuple[float, float] | None:
    """As far as z and the bounds of the parameters can take it, if they all have bounds."""
    bounds = [p.bounds if p else (np.inf,) for p in signatures.entries(structure)[1:]]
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


def _of_counts(loss: Partial, others: np.ndarray, structure: Structure) -> tuple[Partial, bool]:
    """The loss, with the binomial coefficient if only that keeps it from being a likelihood."""
    values = traits.on_grid(loss, others, [range(5), [4] * 5], 0)[0][traits.NEAR]
    in_every_row = structure.sums_to_one is not False
    if traits.sums_to_one(values - np.log([1, 4, 6, 4, 1])):
        return Partial(_with_combinations, loss), in_every_row
    return loss, in_every_row and traits.sums_to_one(values)


def _are_shares(examples: tuple[float, ...]) -> bool:
    return min(examples) >= 0 and max(examples) <= 1


def _of_numbers(loss: Partial, others: np.ndarray, structure: Structure, mean: Any) -> tuple:
    examples = structure.examples
    if not structure.data:  # beside data, an outcome may well be impossible
        traits.require_smooth(traits.on_grid(loss, others, examples, 0), examples, others)
    ends = traits.on_grid(loss, others, [0, 1], 0)[0][traits.NEAR]
    if traits.sums_to_one(ends) and not (_are_shares(examples) or structure.data):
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
    is_likelihood = structure.sums_to_one
    if is_likelihood is None and traits.are_counts(examples):
        at = traits.points(others)[:, np.abs(traits.GRID) < 1][:, ::5]
        is_likelihood = traits.sums_to_one_at(loss, at, traits.COUNTS)
    return bool(is_likelihood), Partial(traits.implied_mean, loss) if is_linear else None
