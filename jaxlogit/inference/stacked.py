"""A batch of fits that each have their own X, with their errors."""

import numpy as np

from jaxlogit.core.control import select
from jaxlogit.core.matrix import Dense
from jaxlogit.core.objective import Objective
from jaxlogit.core.solvers import newton
from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import split_trials, take, weights_of
from jaxlogit.fitting.basis import Basis
from jaxlogit.fitting.discriminant import discriminant_start
from jaxlogit.fitting.divergence import settle
from jaxlogit.fitting.model import Model
from jaxlogit.fitting.problem import penalties_in, rows_of
from jaxlogit.fitting.refit import Refits
from jaxlogit.fitting.solve import CONFIRMED, FIRST_STEPS, is_proven
from jaxlogit.inference.covariance import sandwich


def solve_stacked(model: Model, batch: Block) -> tuple[np.ndarray, ...]:
    """The reported coefficients, their errors and df, and the status. `batch` is stacked."""
    # As in a single fit, each trial is then a unit of a corrected sandwich, which has no batch.
    is_corrected = batch.trials is not None and not (model.family.is_likelihood or model.is_shrunk)
    with np.errstate(all="ignore"):
        objective, basis, start = _set_up(model, _single_trials(batch))
        start = discriminant_start(objective, start) if model.intercept else start
        end = newton.minimize(objective, start, FIRST_STEPS // 2, CONFIRMED)
        proven = is_proven(model, objective.free, end) & (not is_corrected)
        fits = Refits.of(basis.to_user(end.coef))
        se = np.full(model.reported(start).shape, np.nan)
        df = np.full(se.shape, np.inf)
        if proven.any() and not model.is_shrunk:
            some = slice(None) if proven.all() else proven
            own = Basis(basis.is_intercept, basis.center[some], basis.scale[some])
            se[some] = _errors(
                model, objective.select(some), select(end, some), own, take(batch, some)
            )

    for i in np.flatnonzero(~proven):
        member = take(batch, i)
        rows, source, _ = split_trials(member)
        used = weights_of(rows) > 0
        settled = settle(model, take(rows, used))
        fits.record(int(i), settled)
        if settled.solved is not None and not model.is_shrunk:
            problem, end, _ = settled.solved
            # Separated rows have no part in the errors of what stays finite.
            kept = take(member, np.unique(source[used][weights_of(problem.block) > 0]))
            if is_corrected:
                trials = sandwich.observations([kept], False, model.family.n_predictors)
                root, _, found = sandwich.corrected(settled.solved, trials, None, "CR2", None)
                se[i] = np.linalg.norm(model.reported(root), axis=0)
                df[i] = found.df(model.functionals)
            else:
                se[i] = _errors(model, problem.objective, end, problem.basis, kept)
    coef = fits.linear(model.reported)
    return coef, np.where(np.isfinite(coef), se, np.nan), df, fits.status


def _single_trials(batch: Block) -> Block:
    """As `split_trials`, but keeping the empty halves, so that members stay equally long."""
    if batch.trials is None:
        return batch
    n, counts = batch.y.shape[1], np.hstack([batch.y, batch.trials - batch.y])
    twice = take(batch, (slice(None), np.tile(np.arange(n), 2)))
    y = np.broadcast_to(np.repeat([1.0, 0.0], n), counts.shape)
    return twice._replace(y=y, trials=None, weights=counts * weights_of(twice))


def _set_up(model: Model, batch: Block) -> tuple[Objective, Basis, np.ndarray]:
    weights, first = weights_of(batch), int(model.intercept)
    total, members = weights.sum(axis=1), np.arange(len(weights))
    # Measured from one of the rows, a timestamp keeps its digits and a constant is exactly zero.
    origin = np.pad(batch.X[members, weights.argmax(axis=1)], ((0, 0), (first, 0)))
    is_intercept = (np.arange(model.width) < first) * 1.0
    basis = Basis(is_intercept, origin * first, np.ones_like(origin))
    columns, shares = basis.columns(batch.X), (weights / total[:, None])[:, None, :]

    spread = None
    if getattr(model.penalty, "standardize", False):
        moved = columns - (origin - basis.center + is_intercept)[..., None]
        variance = np.vecdot(moved**2, shares) - np.vecdot(moved, shares) ** 2
        spread = np.sqrt(np.where(variance > 0, variance, 1))
    sizes = np.sqrt(
        np.vecdot(columns, columns if batch.weights is None else columns * (shares > 0))
    )
    basis = basis._replace(
        scale=np.where(sizes > 0, sizes / (weights > 0).sum(1)[:, None] ** 0.5, 1)
    )
    columns *= 1 / basis.scale[..., None]

    start = np.zeros((len(weights), model.size))
    if model.intercept and not model.has_offset:
        outcomes = [np.vecdot(weights, batch.y == k) for k in range(model.family.n_outcomes)]
        null = model.family.null_predictors(np.column_stack(outcomes))
        start[:, :: model.width] = np.where(np.isfinite(null), null, 0)
    blocks, ones = (rows_of(model, Dense(columns), batch),), np.ones(model.size)
    penalty = penalties_in(model, basis, spread)
    return (
        Objective(blocks, total, model.family.loss, ~model.anchored, ones, *penalty),
        basis,
        start,
    )


def _errors(
    model: Model, objective: Objective, end: newton.State, basis: Basis, rows: Block
) -> np.ndarray:
    root = sandwich.model_root(model.family, objective, end)
    if not model.family.is_likelihood:
        root = sandwich.sandwich_root(model.family, basis, [rows], end.coef, root)
    return np.linalg.norm(model.reported(basis.to_user(root)), axis=-2)
