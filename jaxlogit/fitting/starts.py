"""Where Newton's method starts."""

from typing import cast

import numpy as np

from jaxlogit.core import linear
from jaxlogit.core.control import choose, dot, each
from jaxlogit.core.curvature import row_expansions
from jaxlogit.core.matrix import Dense
from jaxlogit.core.objective import Objective, expand_at
from jaxlogit.core.penalties import Ridge
from jaxlogit.core.solvers.hessians import Formed
from jaxlogit.core.status import Status
from jaxlogit.core.units.quadrature import HUGE
from jaxlogit.data.chunks import chosen_columns, spaced_rows, weights_of
from jaxlogit.data.sets import group_numbers
from jaxlogit.fitting import rank
from jaxlogit.fitting.method import FIRST_STEPS
from jaxlogit.fitting.problem import Problem
from jaxlogit.fitting.proof import is_proven

_SATURATING = 10  # an offset this far from the others leaves a row with almost no curvature


def first_guess(problem: Problem) -> np.ndarray:
    """The null model, with as much of any offset cancelled as the columns can."""
    model = problem.model
    null, is_free = model.family.start(problem.outcomes), ~model.fixed_columns
    is_main = np.arange(model.width) < model.family.n_main
    if not (model.has_offset or model.fixed_columns[is_main].any()):
        return problem.start_at(null)

    def shifted(by_column: np.ndarray) -> np.ndarray:
        return problem.start_at(null + model.by_coefficient(by_column) * model.layout.signs)

    columns = model.loose_columns & ~problem.aliased & is_main
    sample = rank.sample_rows(problem.blocks, 255 + 2 * int(columns.sum()))
    is_slope = model.layout.columns >= model.intercept
    fixed_slopes = np.where(model.is_fixed & is_slope, model.fixed, 0)
    offset = model.predictors(sample.X, fixed_slopes, sample.offset)[0]
    level, shift = rank.middle(offset) * (model.intercept and is_free[0]), np.zeros(model.width)
    shift[0] = -level
    guesses = [shifted(shift)]

    # An offset that saturates the loss leaves Newton's method nothing to steer by.
    if np.abs(offset - level).max() < _SATURATING or not columns.any():
        return guesses[0]
    center, scale = problem.scaling.center[columns], problem.scaling.scale[columns]
    scaled = (chosen_columns(sample.X, model.intercept, columns) - center) / scale
    slopes = np.linalg.lstsq(scaled, level - offset)[0] / scale
    shift[columns] += slopes
    shift[0] -= center @ slopes
    guesses.append(shifted(shift))
    values = [expand_at(problem.objective, theta, 0).value for theta in guesses]
    return guesses[np.argmin(np.nan_to_num(values, nan=np.inf))]


def discriminant(objective: Objective, null: np.ndarray) -> np.ndarray:
    """Fisher's discriminant, which is the logistic estimate if the columns are normal.

    The first column must be of ones. Where the approximation is poor, `null` is kept.
    """
    (rows,), penalty = objective.blocks, cast(Ridge | None, objective.penalty)
    with np.errstate(all="ignore"):
        shares, y = rows.weights / each(objective.total), rows.y[..., 0, :]
        rate = dot(shares, y)
        covariances = rows.summed((shares * (y - each(rate)))[..., None, :])
        gram, variance = Formed(rows.X.gram(shares[..., None, :])[..., 0, :, :]), rate * (1 - rate)
        if penalty is not None:
            gram = gram.plus_diagonal(penalty.strength / each(variance))
        slopes = linear.cho_solve(linear.cholesky(gram.matrix), covariances)
        explained = dot(slopes, covariances) / variance
        start = null + slopes / each(variance * (1 - explained))
        start[..., 0] -= explained / (1 - explained) * (0.5 - rate) / variance
        return choose((explained < 0.5) & (variance > 0.05) & objective.free.all(), start, null)


def first_stage(problem: Problem, theta: np.ndarray, second_stage: np.ndarray) -> np.ndarray:
    """A rough fit of the formula's own coefficients, with a loss's parameters at their starts."""
    early = problem.objective._replace(free=problem.free & ~second_stage)
    end = problem.minimize(theta, FIRST_STEPS // 2, 1e-2, early)
    return end.coef if end.status == Status.CONVERGED else theta


def head_start(problem: Problem, theta: np.ndarray, tolerance: float) -> np.ndarray | None:
    """Fit a sample, and carry its Hessian to the optimum by BFGS.

    That leaves Newton's method one evaluation, to confirm the result.
    """
    sample = problem.on(rank.sample_rows(problem.blocks, problem.method.pilot_rows))
    pilot = sample.minimize(theta, 10, tolerance=0.1)
    if not is_proven(problem.model, problem.free, pilot):
        return None
    if not problem.is_in_memory:  # reading a stream costs more than its Hessian
        return pilot.coef
    return problem.minimize(pilot.coef, 25, 2 * tolerance, hessian=pilot.here.hessian).coef


def rough_hessian(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """For BFGS: as if every row had the mean curvature. Its cost does not grow with the classes."""
    rows = problem.units(spaced_rows(problem.block, 300 * problem.model.width))
    objective, shares = problem.objective, rows.weights / rows.weights.sum()
    some = slice(None, None, 1 + len(shares) // 1024)
    W = row_expansions(objective.loss, rows.predictors(theta)[:, some], rows.y[:, some]).hessian
    ones = Dense(np.ones((1, len(shares[some]))))
    mean_curvature = W.weighted(shares[some] / shares[some].sum()).gram(ones)
    hessian = np.kron(mean_curvature, rows.X.gram(shares[None])[0])
    return Formed(hessian).plus_diagonal(cast(Ridge, objective.penalty).strength).matrix


def with_fewer_trials(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """A mixed model's estimate, had its huge groups fewer trials.

    Beside their curvature, any damping of Newton's step would halt the terms between groups.
    """
    block, (units,) = problem.block, problem.objective.blocks
    if not units.has_huge_groups:
        return theta
    group, weights = group_numbers(block) + 1, weights_of(block)
    shares = 1 / np.maximum(np.bincount(group, weights) / (HUGE / 10), 1)
    lighter = problem.on(block._replace(weights=weights * shares[group]))
    return lighter.minimize(theta, FIRST_STEPS, 1e-4).point
