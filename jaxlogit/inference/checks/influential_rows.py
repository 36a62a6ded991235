"""The rows that move a fit the most."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from jaxlogit.data.blocks import Block, Dataset
from jaxlogit.data.chunks import chunks, split_trials, take, weights_of
from jaxlogit.errors import DataError
from jaxlogit.fitting.solved import Solved
from jaxlogit.inference.checks import A_CHECK
from jaxlogit.inference.covariance.sandwich import root_at
from jaxlogit.inference.covariance.units import copies_of, units_of
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.prediction import row_index

_SHOWN, _SCREENED = 3, 500


def most_influential(fitted: Fitted) -> pd.DataFrame:
    """The rows with the largest Cook's distances, and the coefficient that each moves the most.

    `shift` is that coefficient with the row less that without, after one Newton step and in
    standard errors. `residual` is the size of the row's score, over its expected size.
    """
    model, family = fitted.model, fitted.model.family
    data = fitted.dataset(A_CHECK)
    if family.structure.within:
        raise DataError("This likelihood is of groups, so no row has an influence of its own.")
    if fitted.estimate.root is None:
        raise DataError("A penalised fit has no errors to measure it by. Use influence().effects.")
    if not fitted.estimate.n_free:
        raise DataError("The model has no coefficient to move.")
    solved = fitted.solved or fitted.optimum
    bread, found = root_at(solved), []
    for positions, block in _candidates(solved, data, bread):
        steps, leverages = _steps(solved, bread, block, data.weight_kind == "sampling")
        largest = np.argsort(-np.vecdot(steps, steps), kind="stable")[:_SHOWN]
        found.append((positions[largest], steps[largest], leverages[largest]))
    rows, moves, leverages = map(np.concatenate, zip(*found, strict=True))

    squares = np.vecdot(moves, moves) / _unit_weight(data)
    with np.errstate(all="ignore"):
        shifts = model.reported(solved.changes(moves @ bread)) / fitted.se
        residuals = np.sqrt(squares * (1 - leverages) / leverages)
    shifts = np.nan_to_num(shifts, posinf=0, neginf=0)
    is_baseline = model.by_reported(np.arange(model.width) < model.intercept)
    # An intercept's shift depends on where the columns have their zeros, and says little.
    most = np.where(is_baseline, 0, np.abs(shifts)).argmax(axis=1)
    table = {
        "cooks_distance": squares / len(bread),
        "leverage": leverages,
        "residual": residuals,
        "coefficient": model.index[most].tolist(),
        "shift": shifts[np.arange(len(most)), most],
    }
    chosen = np.argsort(-squares, kind="stable")[:_SHOWN]
    index = row_index(data)[rows].to_flat_index().rename("row")
    return pd.DataFrame(table, index).iloc[chosen[squares[chosen] > 1e-16]]


def _candidates(
    solved: Solved, data: Dataset, bread: np.ndarray
) -> Iterator[tuple[np.ndarray, Block]]:
    """Rows with their positions: all of them, unless a large factor makes each one dear."""
    problem, family, start = solved.problem, solved.problem.model.family, 0
    if problem.method.levels and family.has_leverages:
        (block,), (units,) = data.blocks, problem.objective.blocks
        variances = np.zeros(len(block.y))  # of each row's z
        variances[split_trials(block)[1]] = units.X.variances(bread, problem.free)
        z = problem.model.predictors(block.X, solved.coef, block.offset)
        excess, variance, _ = family.residuals(z, block)
        each = weights_of(block) / _copies(block, data.weight_kind == "sampling").clip(1)
        kept = np.maximum(1 - each * variance * variances, 1e-9)
        rough = np.abs(each * excess) * np.sqrt(variances) / kept  # exact for a canonical link
        positions = np.sort(np.argsort(-rough)[:_SCREENED])
        yield positions, take(block, positions)
        return
    for block in chunks(data.blocks, n_predictors=family.n_predictors):
        yield start + np.arange(len(block.y)), block
        start += len(block.y)


def _copies(block: Block, is_sampled: bool) -> np.ndarray:
    """A frequency weight under 1 is one light copy."""
    copies = copies_of(block, is_sampled)
    return np.where(copies > 0, np.maximum(copies, 1), 0)


def _steps(
    solved: Solved, bread: np.ndarray, block: Block, is_sampled: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's, in coordinates where the information is the identity, and its leverage."""
    problem, copies = solved.problem, _copies(block, is_sampled)
    units = units_of(problem.model.family, problem.units, solved.theta, bread, block, copies)
    # Its share of the information along its own score, which is all that a binary row has.
    along = np.einsum("rkn,kn->rn", units.factors, units.scores)
    squares = np.einsum("kn,kn->n", units.scores, units.scores)
    leverage = np.sum(along**2, axis=0) / np.maximum(squares, 1e-300)
    # A row that alone determines a coefficient fits exactly, and moves no other.
    return (-units.scores / np.where(leverage < 1 - 1e-9, 1 - leverage, np.inf)).T, leverage


def _unit_weight(data: Dataset) -> float:
    """The weight that counts as one observation."""
    if data.weight_kind != "sampling":
        return 1.0
    sums = [(weights.sum(), np.count_nonzero(weights)) for weights in map(weights_of, data.blocks)]
    return float(np.divide(*np.sum(sums, axis=0)))
