"""A batch of fits that each have their own X, with their errors."""

import numpy as np

from jaxlogit.core.control import select
from jaxlogit.core.objective import Kernel, Objective
from jaxlogit.core.solvers import newton
from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import split_trials, take, weights_of
from jaxlogit.fitting.basis import Basis, Scaling
from jaxlogit.fitting.divergence import settle
from jaxlogit.fitting.method import CONFIRMED, FIRST_STEPS, Method, has_discriminant
from jaxlogit.fitting.model import Model
from jaxlogit.fitting.problem import anchored, penalties_in
from jaxlogit.fitting.proof import is_proven
from jaxlogit.fitting.refit import Refits
from jaxlogit.fitting.starts import discriminant
from jaxlogit.inference.covariance import sandwich

# Wald's test takes a coefficient's score to be normal. These bound how far from that it may be.
_MOST_SKEWNESS = 0.2  # as when 25 rare events are expected among the exposed
_FEWEST_EXPECTED = 5  # events among the exposed: Cochran's rule for a 2 × 2 table


def solve_stacked(model: Model, batch: Block) -> tuple[np.ndarray, ...]:
    """The reported coefficients, their errors and df, the status, and which of the coefficients
    need Firth's profile in place of Wald's test. `batch` is stacked."""
    # As in a single fit, each trial is then a unit of a corrected sandwich, which has no batch.
    is_corrected = batch.trials is not None and not (model.family.is_likelihood or model.is_shrunk)
    with np.errstate(all="ignore"):
        objective, basis, start = set_up_stacked(model, batch)
        end = newton.minimize(objective, start, FIRST_STEPS // 2, CONFIRMED)
        proven = is_proven(model, objective.free, end) & (not is_corrected)
        fits = Refits.of(basis.to_user(end.coef))
        se = np.full(model.reported(start).shape, np.nan)
        df = np.full(se.shape, np.inf)
        can_profile = model.family.has_expected_information and not model.is_shrunk
        is_doubtful = np.full(se.shape, model.is_firth)
        if can_profile and not model.is_firth:
            is_doubtful = model.by_reported(_is_sparse(model, objective))
        if proven.any() and not model.is_shrunk:
            some = slice(None) if proven.all() else proven
            scaling = basis.scaling
            own = scaling._replace(center=scaling.center[some], scale=scaling.scale[some])
            se[some] = _errors(
                model, objective.select(some), select(end, some), own, take(batch, some)
            )

    for i in np.flatnonzero(~proven):
        member = take(batch, i)
        rows, source, _ = split_trials(member)
        used = weights_of(rows) > 0
        limiting = settle(model, take(rows, used))
        fits.record(int(i), limiting)
        if not used.any():
            is_doubtful[i] = False
        elif limiting.limit is not None and can_profile:
            limit, functionals = limiting.limit, model.functionals
            is_doubtful[i] |= limit.limits_of(functionals) != 0
            is_unseen = np.abs(functionals @ limit.flat) > np.abs(functionals) @ limit.rounding
            is_doubtful[i] &= ~is_unseen.any(axis=1)
        if limiting.solved is not None and not model.is_shrunk:
            problem, end = limiting.solved.problem, limiting.solved.end
            # Separated rows have no part in the errors of what stays finite.
            kept = take(member, np.unique(source[used][weights_of(problem.block) > 0]))
            if is_corrected:
                trials = sandwich.observations([kept], False, model.family.n_predictors)
                root, _, found = sandwich.corrected(limiting.solved, trials, None, "CR2", None)
                se[i] = np.linalg.norm(model.reported(root), axis=0)
                df[i] = found.df(model.functionals)
            else:
                se[i] = _errors(model, problem.objective, end, problem.scaling, kept)
    coef = fits.linear(model.reported)
    is_free = ~model.is_fixed[model.is_reported]
    is_doubtful &= is_free & ~np.isnan(fits.finite).any(axis=1, keepdims=True)
    return coef, np.where(np.isfinite(coef) & is_free, se, np.nan), df, fits.status, is_doubtful


def _is_sparse(model: Model, objective: Objective) -> np.ndarray:
    """For each member and column, whether too few events bear on it for its score to be normal.

    With no effect, the score's skewness is the column's times the outcome's, over √n. A column's
    kurtosis is about the rows for each that is exposed, and is as telling for doses as for 0 and 1.
    Neither depends on the association, so the choice of test does not favour small p-values.
    """
    (rows,), total, first = objective.blocks, objective.total[:, None], int(model.intercept)
    shares, columns = (rows.weights / total)[:, None], rows.X.columns[:, first:]
    rates = np.vecdot(rows.y, shares)
    rate = np.minimum(rates, 1 - rates).min(axis=1, keepdims=True)  # of the rarest outcome

    skewness, kurtosis = np.ones((2, len(total), model.width))  # those of the intercept
    skewness[:, :first] = 0
    centred = columns - (np.vecdot(columns, shares)[..., None] if first else 0)
    weighted = centred * shares
    variance = np.vecdot(weighted, centred)
    weighted *= centred
    skewness[:, first:] = np.vecdot(weighted, centred) / variance**1.5
    weighted *= centred
    kurtosis[:, first:] = np.vecdot(weighted, centred) / variance**2
    of_score = np.abs(skewness) * (1 - 2 * rate) / np.sqrt(total * rate * (1 - rate))
    return (of_score > _MOST_SKEWNESS) | (total * rate / kurtosis < _FEWEST_EXPECTED)


def _single_trials(batch: Block) -> Block:
    """As `split_trials`, but keeping the empty halves, so that members stay equally long."""
    if batch.trials is None:
        return batch
    n, counts = batch.y.shape[1], np.hstack([batch.y, batch.trials - batch.y])
    twice = take(batch, (slice(None), np.tile(np.arange(n), 2)))
    y = np.broadcast_to(np.repeat([1.0, 0.0], n), counts.shape)
    return twice._replace(y=y, trials=None, weights=counts * weights_of(twice))


def set_up_stacked(model: Model, batch: Block) -> tuple[Objective, Basis, np.ndarray]:
    """The objective, its coordinates and a start, each with an axis of fits."""
    batch = _single_trials(batch)
    family, weights, first = model.family, weights_of(batch), int(model.intercept)
    total, members = weights.sum(axis=1), np.arange(len(weights))
    # Measured from one of the rows, a timestamp keeps its digits and a constant is exactly zero.
    origin = np.pad(batch.X[members, weights.argmax(axis=1)], ((0, 0), (first, 0)))
    is_centred = (model.intercept and not model.fixed_columns[0]) & ~model.fixed_columns
    scaling = Scaling((0,) * first, origin * is_centred, np.ones_like(origin))
    columns, shares = scaling.columns(batch.X), (weights / total[:, None])[:, None, :]

    column_sds = None
    if model.is_standardised:
        moved = columns - columns[members, :, weights.argmax(axis=1)][..., None]
        variance = np.vecdot(moved**2, shares) - np.vecdot(moved, shares) ** 2
        column_sds = np.sqrt(np.where(variance > 0, variance, 1))
    squares = np.vecdot(columns, columns if batch.weights is None else columns * (shares > 0))
    sizes = np.sqrt(squares / np.count_nonzero(weights, axis=1)[:, None])
    scaling = scaling._replace(scale=np.where((sizes > 0) & ~model.fixed_columns, sizes, 1))
    columns *= 1 / scaling.scale[..., None]

    basis, plain = Basis(family, scaling), Method()
    free = ~(anchored(model, plain) | model.is_fixed)
    blocks, penalty = (
        (family.units(columns, batch, None),),
        penalties_in(model, basis, plain, column_sds),
    )
    objective = Objective(blocks, total, family.loss, free, np.ones(model.size), *penalty)
    null = family.start(family.totals(batch)) * (not model.has_offset)
    start = np.where(model.is_fixed, model.fixed, null)
    return objective, basis, discriminant(objective, start) if has_discriminant(model) else start


def _errors(
    model: Model, objective: Objective, end: newton.State, scaling: Scaling, rows: Block
) -> np.ndarray:
    family = model.family

    def kernel_of(block: Block) -> Kernel:
        return family.units(scaling.columns(block.X), block, None)

    root = sandwich.model_root(family, objective, end)
    if not family.is_likelihood:
        root = sandwich.sandwich_root(family, kernel_of, [rows], end.coef, root)
    return np.linalg.norm(model.reported(Basis(family, scaling).linear(root)), axis=-2)
