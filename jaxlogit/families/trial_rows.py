"""What only the data can tell about a user's functions, found on a few of its rows.

A saved model has no rows, so the findings are kept in its `Structure`.
"""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from jaxlogit.core.parameters import Parameter
from jaxlogit.data.blocks import Block, Dataset, Outcome
from jaxlogit.data.chunks import single_trials
from jaxlogit.data.sets import Sets
from jaxlogit.errors import DataError
from jaxlogit.families import signatures, traits
from jaxlogit.families.family import Structure

_TRIED = 24  # rows or groups, beside those where a column is at its least or its most
_MOST_OUTCOMES = 4096  # of a group, if every one is to be tried


def tried_on_rows(
    function: Callable, mean: Any, dataset: Dataset, structure: Structure
) -> Structure:
    """Only a loss with columns, or over groups, needs any."""
    if not (structure.within or structure.data):
        if _has_array(structure):
            loss = signatures.traced_loss(function, dataset.outcome, structure, None)
            z = np.append(0.3, signatures.usual(structure))
            _require_indices_in_range(loss, z[:, None, None], structure)
        return structure
    outcome, (block,) = dataset.outcome, single_trials(dataset.blocks)
    size = len(structure.examples) if structure.within else None
    loss = signatures.traced_loss(function, outcome, structure, size)
    sets = Sets.of(block) if size else Sets.from_codes(np.arange(len(block.y)))
    by_row, y = _trial_rows(structure, block, sets, size or 1)
    z = signatures.in_group(structure, by_row)
    _require_indices_in_range(loss, by_row, structure)
    if size is None:
        return structure._replace(sums_to_one=_sums_to_one(loss, z, outcome, structure))
    is_free = dataset.design.intercept and "Intercept" not in dict(structure.fixed)
    if is_free and _ignores_shift(loss, z, y, size):
        structure = structure._replace(fixed=(*structure.fixed, ("Intercept", 0.0)))
    return structure._replace(
        sums_to_one=_groups_sum_to_one(loss, z, outcome, structure, sets.totals(block.y)),
        mean_takes_groups=mean is not None and _needs_group(mean, by_row, outcome, structure),
    )


def _trial_rows(
    structure: Structure, block: Block, sets: Sets, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """z as predictors × rows × groups, with real data beside usual values of the rest, and y."""
    ((_, rows, _),) = sets.by_length(size * (sets.sizes == size))
    columns = block.X[:, block.X.shape[1] - len(structure.data) :].T
    chosen = [np.linspace(0, rows.shape[1] - 1, _TRIED).astype(int)]
    chosen += [columns[:, rows].min(axis=1).argmin(axis=1), columns[:, rows].max(axis=1).argmax(1)]
    rows = rows[:, np.concatenate(chosen)]
    z = np.empty((len(signatures.entries(structure)), *rows.shape))
    z[0] = np.sin(np.arange(1, rows.size + 1)).reshape(rows.shape)
    z[1:] = signatures.usual(structure)[:, None, None]
    z[len(z) - len(columns) :] = columns[:, rows]
    return z, np.vstack([part[rows] for part in (block.y, block.size) if part is not None])


def _sums_to_one(loss: Partial, z: np.ndarray, outcome: Outcome, structure: Structure) -> bool:
    if structure.takes_trials:
        return traits.sums_to_one_at(loss, z, np.array([[0.0, 1.0], [1.0, 1.0]]))
    if outcome.is_number:
        is_count = traits.are_counts(structure.examples)
        return is_count and traits.sums_to_one_at(loss, z, traits.COUNTS)
    return traits.sums_to_one_at(loss, z, np.arange(len(outcome.labels), dtype=float)[None])


def _groups_sum_to_one(
    loss: Partial, z: np.ndarray, outcome: Outcome, structure: Structure, totals: np.ndarray
) -> bool:
    """Over every outcome of a group or, as in a choice, over those with as many events."""
    size, n_levels = len(structure.examples), len(outcome.labels)
    if outcome.is_number:
        return False
    if n_levels**size <= _MOST_OUTCOMES:
        every = np.array(list(itertools.product(range(n_levels), repeat=size)), float).T
        if traits.sums_to_one_at(loss, z[:, -_MOST_OUTCOMES // len(every.T) :], every):
            return True
    seen = [int(total) for total in np.unique(totals) if 0 < total < size]
    if outcome.multiclass or not seen or any(math.comb(size, k) > _MOST_OUTCOMES for k in seen):
        return False
    choices = (np.array(list(itertools.combinations(range(size), k))) for k in seen)
    return all(traits.sums_to_one_at(loss, z, np.eye(size)[own].sum(axis=1).T) for own in choices)


def _ignores_shift(loss: Partial, z: np.ndarray, y: np.ndarray, size: int) -> bool:
    """Whether only differences within a group count, as in a choice, which has no intercept."""
    shifts = np.multiply.outer([0, 0.7, -1.9], np.arange(len(z)) < size)
    here, *moved = traits.values_of(loss, z + shifts[..., None], y)
    return np.allclose(moved, here, rtol=1e-12, atol=1e-12)


def _needs_group(mean: Callable, z: np.ndarray, outcome: Outcome, structure: Structure) -> bool:
    """Unless each row would get the same alone, so that new rows need no group."""
    try:
        together = signatures.traced_mean(mean, outcome, structure, z.shape[1])
    except DataError as error:
        with contextlib.suppress(DataError):
            signatures.traced_mean(mean, outcome, structure, None)
            return False  # it is written for the numbers of one row
        raise error
    try:
        alone = signatures.mean_of_a_row(mean, outcome, structure)
    except DataError:
        return True
    expected = traits.values_of(together, signatures.in_group(structure, z))
    found = traits.values_of(alone, z.reshape(len(z), -1)).reshape(expected.shape)
    return not np.allclose(found, expected, rtol=1e-9, atol=0, equal_nan=True)


def _has_array(structure: Structure) -> bool:
    return any(isinstance(p, Parameter) and p.shape for _, p in structure.parameters)


def _require_indices_in_range(loss: Partial, z: np.ndarray, structure: Structure) -> None:
    """JAX answers a position past the end of an array with its last value."""
    if not (any(column.codes for column in structure.data) or _has_array(structure)):
        return
    from jax.experimental import checkify

    z = z.copy()
    for k, column in enumerate(structure.data, -len(structure.data)):
        if column.codes:  # new rows may have a category that the fitted ones lack
            z[k, :, 0] = len(column.codes.labels) - 1
    y = np.repeat([0.0, 1.0][: 1 + structure.takes_trials], z.shape[1])
    checked = checkify.checkify(jax.vmap(loss, (1, None)), checkify.index_checks)
    error, _ = jax.jit(checked)(signatures.in_group(structure, z), y)
    if (cause := error.get()) is not None:
        raise DataError(
            f"The loss reads past the end of an array: {cause.partition(': ')[2].strip(' .')}. "
            "Give it an entry for each position that is read, or each code, counting from 0."
        )
