"""From the vectors that the kernels hold to the arguments that a user's loss and mean take.

z holds the formula's predictor, each parameter in turn, and then each column of data. For a group,
all but the entries of a `Parameter` have a value for each of its rows.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxlogit.core.parameters import Parameter
from jaxlogit.core.tracing import as_pytree
from jaxlogit.data.blocks import Outcome
from jaxlogit.errors import DataError
from jaxlogit.families import traits
from jaxlogit.families.family import Structure


def entries(structure: Structure) -> list[Parameter | None]:
    """For each predictor, the one number that it is, or None if it differs between rows."""
    own = (p.entries if isinstance(p, Parameter) else [None] for _, p in structure.parameters)
    return [None, *itertools.chain(*own), *[None] * len(structure.data)]


def transformed(structure: Structure) -> dict[int, Parameter]:
    """By predictor, the numbers that the solver sees in other coordinates.

    An array's unbounded entries are ordinary coefficients, whose sums can be profiled or penalised.
    """
    found, k = {}, 1
    for _, kind in structure.parameters:
        for entry in kind.entries if isinstance(kind, Parameter) else [None]:
            if entry is not None and (entry.is_bounded or entry is kind):
                found[k] = entry
            k += 1
    return found


def heights(structure: Structure, size: int) -> np.ndarray:
    """How many values each predictor has, in a group of `size` rows."""
    return np.array([size if entry is None else 1 for entry in entries(structure)])


def in_group(structure: Structure, z: np.ndarray) -> np.ndarray:
    """The z of groups, from predictors × rows × groups."""
    is_kept = np.arange(z.shape[1]) < heights(structure, z.shape[1])[:, None]
    return z[is_kept]


def usual(structure: Structure) -> np.ndarray:
    """All of a row's z but the first, at values that are clear of bounds and of coincidences."""
    values = []
    for _, kind in structure.parameters:
        if not isinstance(kind, Parameter):
            values.append(0.321)
            continue
        shifts = 0.0321 * (1 + np.arange(len(kind.entries)) / len(kind.entries))
        for entry, shift in zip(kind.entries, shifts, strict=True):
            values.append(entry.natural(entry.free(np.float64(entry.init), 0.15) + shift))
    return np.array([*values, *(column.typical for column in structure.data)], float)


def trial_points(structure: Structure, z: np.ndarray, size: int) -> np.ndarray:
    """The z of a group for each of some values, which differ between its rows."""
    first = [np.roll(z, row) for row in range(size)]
    others = np.repeat(usual(structure), heights(structure, size)[1:])
    return np.vstack([first, others[:, None] + 0 * z])


def with_varied_data(structure: Structure, points: np.ndarray, size: int) -> np.ndarray:
    """Those points, with data that differ between them, between columns and between rows."""
    points, turns = points.copy(), np.arange(size)[:, None] + np.arange(points.shape[1])
    for k, column in enumerate(structure.data):
        start = len(points) - (len(structure.data) - k) * size
        points[start : start + size] = np.take(column.examples, turns + k, mode="wrap")
    return points


def keywords_of(function: Callable, names: Sequence[str]) -> list[str]:
    """Those of `names` that a function takes after its first argument."""
    try:
        _, *taken = arguments = list(inspect.signature(function).parameters.values())
    except ValueError:  # some compiled functions have no signature
        return list(names)
    if any(argument.kind is argument.VAR_KEYWORD for argument in arguments):
        return list(names)
    return [name for name in names if name in {argument.name for argument in taken}]


def _names(structure: Structure) -> list[str]:
    return [*dict(structure.parameters), *(column.name for column in structure.data)]


def _unpacked(structure: Structure, z: jax.Array, size: int | None) -> tuple[jax.Array, dict]:
    """The formula's predictor and the keywords, of one row or of a group with `size` rows."""
    rows = () if size is None else (size,)
    own = [p.shape if isinstance(p, Parameter) else rows for _, p in structure.parameters]
    shapes = [rows, *own, *[rows] * len(structure.data)]
    edges = itertools.pairwise(np.cumsum([0, *(np.prod(shape, dtype=int) for shape in shapes)]))
    first, *others = (z[a:b].reshape(shape) for (a, b), shape in zip(edges, shapes, strict=True))
    keywords = dict(zip(_names(structure), others, strict=True))
    for column in structure.data:
        # A slope in the data, which may be infinite at a dose of zero, must not spoil the others.
        values = jax.lax.stop_gradient(keywords[column.name])
        keywords[column.name] = values if column.codes is None else values.astype(int)
    return first, keywords


def traced_loss(
    function: Callable, outcome: Outcome, structure: Structure, size: int | None
) -> Partial:
    """Of one row, or of a group with `size` rows. Under y are any trials."""
    n_data = len(structure.data) * (size or 1)

    def of_vectors(z: jax.Array, y: jax.Array) -> jax.Array:
        first, keywords = _unpacked(structure, _off_zero(z, len(z) - n_data), size)
        y = y.reshape(-1, *first.shape)
        keywords |= {"trials": y[1]} if structure.takes_trials else {}
        return function(first, y[0].astype(int) if outcome.multiclass else y[0], **keywords)

    names = ["z", "y", *["trials"] * structure.takes_trials, *_names(structure)]
    z = np.zeros(heights(structure, size or 1).sum())
    y = np.zeros((1 + structure.takes_trials) * (size or 1))
    return traits.traced(of_vectors, "loss", f"({', '.join(names)})", z, y)


def _off_zero(z: jax.Array, n_predictors: int) -> jax.Array:
    """A smooth loss spelled with `abs` or `maximum` has wrong derivatives at exactly z = 0."""
    return z + jnp.where(z == 0, np.where(np.arange(len(z)) < n_predictors, 1e-30, 0), 0)


def traced_mean(
    mean: Callable, outcome: Outcome, structure: Structure, size: int | None
) -> Partial:
    """It gives (1 − mean, mean), or each level's chance. A group's has those for each row."""
    names = keywords_of(mean, _names(structure))
    rows, levels = () if size is None else (size,), (len(outcome.labels),) * outcome.multiclass

    def of_vector(z: jax.Array) -> jax.Array:
        first, keywords = _unpacked(structure, z, size)
        value = jnp.asarray(mean(first, **{name: keywords[name] for name in names}), z.dtype)
        if value.shape not in (levels, rows + levels):
            wanted = f"shape {rows + levels}" if rows + levels else "a scalar"
            raise TypeError(f"It must return {wanted}, but it returned shape {value.shape}.")
        value = jnp.broadcast_to(value, rows + levels)
        return value.T if levels else jnp.stack([1 - value, value])

    with traits.explaining("mean", f"({', '.join(['z', *names])})"):
        return as_pytree(of_vector, None, np.zeros(heights(structure, size or 1).sum()))


def mean_of_a_row(mean: Callable, outcome: Outcome, structure: Structure) -> Partial:
    """A mean that is written for the vectors of a group takes the row as a group of one."""
    try:
        return traced_mean(mean, outcome, structure, None)
    except DataError:
        if not structure.within:
            raise
    return Partial(of_first_row, traced_mean(mean, outcome, structure, 1))


def of_first_row(mean: Partial, z: jax.Array) -> jax.Array:
    return mean(z)[:, 0]


def for_solver(loss: Partial, structure: Structure, size: int) -> Partial:
    """The loss with its parameters in free coordinates, and with the data at the end of y."""
    ends = np.cumsum(heights(structure, size))
    places = tuple((int(ends[k]) - 1, entry) for k, entry in transformed(structure).items())
    n_data = len(structure.data) * size
    return Partial(_solving(places, n_data), loss) if places or n_data else loss


@functools.lru_cache(64)
def _solving(places: tuple[tuple[int, Parameter], ...], n_data: int) -> Callable:
    def solving(loss: Partial, z: jax.Array, y: jax.Array) -> jax.Array:
        parts, start = [], 0
        for place, entry in places:
            parts += [z[start:place], entry.natural(z[place : place + 1])]
            start = place + 1
        y, data = jnp.split(y, [len(y) - n_data])
        return loss(jnp.concatenate([*parts, z[start:], data]), y)

    return solving
