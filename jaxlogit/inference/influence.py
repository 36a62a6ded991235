"""How much each row moves the fit."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogit.core.implicit import as_solution
from jaxlogit.core.objective import Problem
from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import weights_of, with_intercept
from jaxlogit.fitting import by_row
from jaxlogit.fitting.problem import pad
from jaxlogit.fitting.solve import Estimate
from jaxlogit.runtime.memory import require_memory


def weight_derivatives(found: Estimate, functionals: np.ndarray) -> np.ndarray:
    """∂(functionals·coef)/∂(weight of each row), as rows × functionals, by implicit autodiff."""
    setup, n = found.setup, found.setup.n_rows
    need = 8.0 * (found.theta.size**2 * 4 + n * (len(setup.scale) * 3 + len(functionals) * 2))
    require_memory(need, "the influence of every row", "Use the percentile bootstrap.")
    problem, over_theta = setup.whole(), functionals @ setup.basis.matrix(setup.spec.n_classes)
    if setup.spread is None:
        return np.asarray(_pull_back(problem, found.theta, over_theta, None))[:, :n].T

    # A standardised penalty depends on the weights too, through each column's spread.
    X, spread = with_intercept(setup.block.X, setup.spec.intercept), setup.spread
    share, (rows,) = weights_of(setup.block) / setup.total, problem.blocks
    squares = (X - share @ X) ** 2
    rates = pad((squares - share @ squares) / (2 * spread * setup.total), len(rows.y))

    def penalty(change: Any) -> tuple:
        return setup.penalty(spread + change @ rates)

    return np.asarray(_pull_back(problem, found.theta, over_theta, penalty))[:, :n].T


@functools.partial(jax.jit, static_argnames="penalty")
def _pull_back(
    problem: Problem, theta: Any, functionals: Any, penalty: Callable | None
) -> jax.Array:
    (rows,) = problem.blocks

    def solution(change: jax.Array) -> jax.Array:
        moved = rows._replace(weights=rows.weights + change)
        own = problem._replace(blocks=(moved,), total=problem.total + jnp.sum(change))
        if penalty is not None:
            own = own._replace(**dict(zip(("penalty", "l1"), penalty(change), strict=True)))
        return as_solution(own, theta, jnp.bool_(True)).ravel()

    _, backward = jax.vjp(solution, jnp.zeros_like(rows.weights))
    return jax.lax.map(lambda functional: backward(functional)[0], functionals)


def diagnostics(
    found: Estimate, root: np.ndarray, block: Block, each: np.ndarray
) -> dict[str, Any]:
    """R's hatvalues, residuals and cooks.distance, for a copy of each row with weight `each`."""
    loss, X = found.setup.spec.loss, found.setup.basis.columns(block.X)
    z = X @ found.theta + (0 if block.offset is None else block.offset)
    terms, chance = by_row.row_terms(loss, z, block), by_row.chances(loss, z)
    failures, successes = by_row.outcome_counts(block, z).T
    excess = successes * chance[:, 0] - failures * chance[:, 1]  # y − np, without cancellation
    variance = (failures + successes) * chance[:, 0] * chance[:, 1]
    leverage = each * terms.information * np.sum((X @ root) ** 2, axis=1)
    deviance = np.maximum(2 * each * (terms.loss - by_row.saturated_loss(block)), 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        pearson = np.where(excess == 0, 0, excess * np.sqrt(each / variance))
        cook = np.where(leverage < 1 - 1e-12, (pearson / (1 - leverage)) ** 2, np.nan)
    return {
        "leverage": leverage,
        "pearson_residual": pearson,
        "deviance_residual": np.sign(excess) * np.sqrt(deviance),
        "cooks_distance": cook * leverage / root.shape[1],
    }
