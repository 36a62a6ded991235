"""A batch of fits that each have their own X, with their errors."""

from typing import Any

import numpy as np

from jaxlogit.core.control import select
from jaxlogit.core.matrix import Dense
from jaxlogit.core.objective import Kernel, Objective
from jaxlogit.core.solvers import newton
from jaxlogit.data.blocks import Block, Dataset
from jaxlogit.data.chunks import split_trials, take, weights_of
from jaxlogit.fitting.basis import Basis, Scaling
from jaxlogit.fitting.divergence import settle
from jaxlogit.fitting.firth_optima import better_optima
from jaxlogit.fitting.method import CONFIRMED, FIRST_STEPS, Method, has_discriminant
from jaxlogit.fitting.model import Model
from jaxlogit.fitting.problem import anchored, penalties_in
from jaxlogit.fitting.proof import is_proven
from jaxlogit.fitting.refit import Refits
from jaxlogit.fitting.solved import Solved
from jaxlogit.fitting.starts import discriminant
from jaxlogit.inference import bias
from jaxlogit.inference.covariance import sandwich
from jaxlogit.inference.covariance.dispersion import in_each_member
from jaxlogit.inference.covariance.kinds import UNLESS_OVERDISPERSED, bread_of, covariance
from jaxlogit.inference.covariance.leverage import WHOLE
from jaxlogit.inference.covariance.units import Units, copies_of, units_of
from jaxlogit.inference.estimates import bias_may_be_large

# Wald's test takes a coefficient's score to be normal. These bound how far from that it may be.
_MOST_SKEWNESS = 0.2  # as when 25 rare events are expected among the exposed
_FEWEST_EXPECTED = 5  # events among the exposed: Cochran's rule for a 2 × 2 table


def solve_stacked(model: Model, batch: Block, kind: str | None) -> tuple[np.ndarray, ...]:
    """The reported coefficients, their errors and df, the status, and which of the coefficients
    need Firth's profile in place of Wald's test. `batch` is stacked, and `kind` its covariance."""
    family = model.family
    with np.errstate(all="ignore"):
        objective, basis, start = set_up_stacked(model, batch)
        end = newton.minimize(objective, start, FIRST_STEPS // 2, CONFIRMED)
        if model.is_firth:
            is_bettered, best = better_optima(objective, end.coef, end.here.value, newton.minimize)
            if is_bettered.any():
                end = newton.minimize(objective, best, FIRST_STEPS // 2, CONFIRMED)
        proven = is_proven(model, objective.free, end)
        # What a batch cannot give is left to the code of a single fit.
        if kind == "CR2" or (kind == "CR3" and not family.is_convex):
            proven = np.zeros_like(proven)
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
            se[some], df[some], is_biased = _errors(
                model, objective.select(some), select(end, some), own, take(batch, some), kind
            )
            is_doubtful[some] |= is_biased
            is_doubtful[some] &= np.isinf(df[some])  # the profile would ignore any overdispersion
            proven[some] &= ~np.isnan(df[some]).any(axis=1)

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
            problem = limiting.solved.problem
            # Separated rows have no part in the errors of what stays finite.
            kept = take(member, np.unique(source[used][weights_of(problem.block) > 0]))
            se[i], df[i] = _single_errors(limiting.solved, kept, kind)
            is_doubtful[i] &= np.isinf(df[i])
    coef = fits.linear(model.reported)
    is_free = ~model.is_fixed[model.is_reported]
    is_doubtful &= is_free & ~np.isnan(fits.finite).any(axis=1, keepdims=True)
    return coef, np.where(np.isfinite(coef) & is_free, se, np.nan), df, fits.status, is_doubtful


def _single_errors(solved: Solved, rows: Block, kind: str | None) -> tuple[Any, Any]:
    """One member's errors and df."""
    model = solved.problem.model
    data = Dataset(model.design, model.family.outcome, (rows,), len(rows.y))
    _, root, degrees, _ = covariance(solved, data, kind, bread_of(solved, kind))
    df = np.inf if degrees is None else degrees.df(model.functionals)
    return np.linalg.norm(model.reported(root), axis=0), df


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
    model: Model,
    objective: Objective,
    end: newton.State,
    scaling: Scaling,
    rows: Block,
    kind: str | None,
) -> tuple[np.ndarray, Any, Any]:
    """A batch's errors and df, and which members are biased by enough to spoil Wald's test."""
    family = model.family

    def kernel_of(block: Block) -> Kernel:
        return family.units(scaling.columns(block.X), block, None)

    root = sandwich.model_root(family, objective, end)
    if kind == "HC0":
        root = sandwich.sandwich_root(family, kernel_of, [rows], end.coef, root)
    reported = model.reported(Basis(family, scaling).linear(root))
    if kind == "CR3":
        units = units_of(family, kernel_of, end.coef, root, rows, weights_of(rows))
        return *_cr3(units, reported.mT), False

    se, df = np.linalg.norm(reported, axis=-2), np.full((len(root), 1), np.inf)
    if kind == UNLESS_OVERDISPERSED:
        z = next(iter(objective.blocks)).predictors(end.coef)[..., : rows.y.shape[-1]]
        test, found = in_each_member(family, z, rows, int(objective.free.sum()))
        if found.any():
            larger = np.sqrt(test.factor[found, None, None]) * np.eye(root.shape[-2])
            if not model.is_firth:
                copies = np.tile(copies_of(rows, is_sampled=False), 2)
                halves = units_of(family, kernel_of, end.coef, root, _single_trials(rows), copies)
                larger = sandwich.root_of_larger(larger, _jackknife_of_rows(halves)[found])
            se[found] = np.linalg.norm(larger @ reported[found], axis=-2)
            df[found] = test.df[found, None]

    is_binary = family.has_expected_information and family.has_event
    is_suspect = bias_may_be_large(root)[:, None] & (is_binary and not model.is_firth)
    if not is_suspect.any():
        return se, df, False
    biases = np.vecdot(reported.mT, bias.in_batch(objective, end.coef, root)[:, None])
    is_large = np.abs(biases) > bias.large_bias(model) * se
    return se, df, is_suspect & is_large.any(axis=1, keepdims=True)


def _jackknife_of_rows(halves: Units) -> np.ndarray:
    """The whitened root of CR3, from each row's successes and then each row's failures."""
    scores, leverage = (
        np.add(*np.split(each, 2, axis=-1))
        for each in (halves.scores, np.sum(halves.factors[:, 0] ** 2, axis=1))
    )
    copies = halves.copies[:, : leverage.shape[-1]]
    gains = np.where(leverage < WHOLE, np.sqrt(copies) / (1 - leverage), 0)
    return (scores * gains[:, None]).mT


def _cr3(units: Units, contrasts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`Satterthwaite`'s formulas for units of one row and one predictor, in a batch.

    The df are NaN if a row determines some coefficient alone.
    """
    factors, copies = units.factors[:, 0], units.copies[:, None]
    leverage = np.sum(factors**2, axis=1, keepdims=True) * (copies > 0)
    left = np.where(leverage < WHOLE, 1 - leverage, np.nan)
    variances = np.sum(copies * (contrasts @ units.scores) ** 2 / left**2, axis=-1)
    squares = (contrasts @ factors) ** 2 / left**2
    pairs = np.sum(Dense(factors).gram(copies * squares) ** 2, axis=(-2, -1))
    norms = pairs + np.sum(copies * squares**2 * (1 - 2 * leverage), axis=-1)
    trace = np.sum(copies * squares * left, axis=-1)
    return np.sqrt(variances), np.where(trace == 0, np.inf, trace**2 / norms)
