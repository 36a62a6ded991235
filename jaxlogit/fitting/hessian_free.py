"""A ridge fit has no covariance, and so needs no Hessian, unless it is stiff.

The penalty makes the minimum finite and unique, so there is also nothing to prove.
"""

import contextlib
import functools
from dataclasses import replace
from typing import cast

import numpy as np

from jaxlogit.core.drivers import Solver
from jaxlogit.core.matrix import Dense
from jaxlogit.core.objective import row_derivatives
from jaxlogit.core.penalties import Ridge
from jaxlogit.core.solvers import curvature, newton
from jaxlogit.core.solvers.matrix_free import TooManyProducts, expand_matrix_free
from jaxlogit.data.chunks import Blocks, is_sparse, spaced_rows
from jaxlogit.fitting.model import Model
from jaxlogit.fitting.problem import Problem, rows_of, set_up
from jaxlogit.fitting.solve import (
    CONFIRMED,
    FIRST_STEPS,
    LEAST_SEEN,
    WITHOUT_ERRORS,
    Solved,
    first_guess,
    share_seen,
)
from jaxlogit.runtime.threads import serial_blas

_SMALL = 100  # coefficients: a Hessian of fewer costs only a few passes


def solve(
    model: Model,
    blocks: Blocks,
    solver: Solver,
    init: np.ndarray | None = None,
    is_final: bool = False,
) -> Solved | None:
    """None where Newton's method with its Hessian is the better way, or another was asked for.

    Unless the result `is_final`, refits will go by products, so this solve must show that they can.
    """
    is_default = solver.is_newton and solver.tol is None
    is_default = is_default and (solver.max_steps is None or solver.max_steps >= 100)
    is_held = model.is_ridge and model.penalises_every_slope
    is_plain = model.is_convex and model.family.layout is None and isinstance(blocks, tuple)
    if not (is_default and is_held and is_plain):
        return None
    X = next(iter(blocks)).X
    (n, width), size = X.shape, model.size
    by_secants = size > width + 1 and size**2 < 100 * n and not is_sparse(X)  # a tall softmax
    if size < _SMALL or size**2 * (n + size) < 2e7 or (by_secants and not is_final):
        return None
    problem = set_up(replace(model, as_wide=True), blocks)
    if problem.basis.needs_a_copy or not problem.outcomes.all():
        return None
    objective = problem.objective
    if (seen := share_seen(objective)) <= LEAST_SEEN:
        return None
    theta = first_guess(problem) if init is None else problem.start_at(init)
    with serial_blas(), contextlib.suppress(TooManyProducts):
        if by_secants:
            theta = newton.minimize(objective, theta, 10, 0.03, _rough_hessian(problem, theta)).coef
            end = newton.minimize(
                objective, theta, 60, seen * CONFIRMED, _rough_hessian(problem, theta)
            )
        else:
            # Twice the products that cost as much as a Hessian, which batches get for less.
            most = 20 + size**2 * (X.size / width + size) / (8 * X.size + 1e6)
            evaluate = functools.partial(expand_matrix_free, most=most if is_final else 0.6 * most)
            tolerance = seen * WITHOUT_ERRORS
            end = newton.minimize(objective, theta, FIRST_STEPS, tolerance, None, evaluate)
        if not end.status:
            return Solved(problem, end._replace(here=end.here._replace(hessian=None)))
    return None


def _rough_hessian(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """For BFGS: as if every row had the mean curvature. Its cost does not grow with the classes."""
    sample, objective = spaced_rows(problem.block, 300 * problem.model.width), problem.objective
    rows = rows_of(problem.model, Dense(problem.basis.columns(sample.X)), sample)
    shares = rows.weights / rows.weights.sum()
    some = slice(None, None, 1 + len(shares) // 1024)
    W = row_derivatives(objective.loss, rows.predictors(theta)[:, some], rows.y[:, some]).hessian
    product = np.kron(np.average(W, -1, shares[some]), rows.X.gram(shares[None])[0])
    return curvature.add_diagonal(product, cast(Ridge, objective.penalty).strength)
