"""A ridge fit for prediction alone. It needs no covariance, and so no Hessian, unless it is stiff.

The penalty makes the minimum finite and unique, so there is also nothing to prove.
"""

import contextlib
import functools
from dataclasses import fields
from typing import cast

import numpy as np

from jaxlogit.core import curvature, newton
from jaxlogit.core.matrix import Dense
from jaxlogit.core.objective import row_derivatives
from jaxlogit.core.penalties import Ridge
from jaxlogit.core.products import TooManyProducts, expand_by_products
from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import is_sparse, spaced_rows
from jaxlogit.fitting.model import Model
from jaxlogit.fitting.problem import Problem, rows_of, set_up
from jaxlogit.fitting.solve import CONFIRMED, FIRST_STEPS, WITHOUT_ERRORS, Solved, first_guess
from jaxlogit.runtime.threads import serial_blas

_SMALL = 100  # coefficients: a Hessian of fewer costs only a few passes


class _Wide(Model):
    """Prepared and solved as a wide model is, whatever its size."""

    @property
    def is_wide(self) -> bool:
        return True


def solve(model: Model, block: Block, init: np.ndarray | None) -> Solved | None:
    """None where Newton's method with its Hessian is the better way."""
    (n, width), size = block.X.shape, model.size
    is_held = model.is_ridge and model.unpenalised.sum() <= model.intercept
    if not (is_held and model.family.has_odds) or size < _SMALL or size**2 * (n + size) < 2e7:
        return None
    problem = set_up(_Wide(*(getattr(model, each.name) for each in fields(model))), (block,))
    if problem.basis.needs_a_copy or not problem.outcomes.all():
        return None
    objective, theta = (
        problem.objective,
        first_guess(problem) if init is None else problem.start_at(init),
    )
    with serial_blas(), contextlib.suppress(TooManyProducts):
        if size > width + 1 and size**2 < 100 * n and not is_sparse(block.X):
            theta = newton.minimize(objective, theta, 10, 0.03, _rough_hessian(problem, theta)).coef
            end = newton.minimize(objective, theta, 60, CONFIRMED, _rough_hessian(problem, theta))
        else:
            # Twice the products that cost as much as a Hessian.
            most = 20 + size**2 * (block.X.size / width + size) / (8 * block.X.size + 1e6)
            evaluate = functools.partial(expand_by_products, most=most)
            end = newton.minimize(objective, theta, FIRST_STEPS, WITHOUT_ERRORS, None, evaluate)
        return None if end.status else Solved(problem, end)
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
