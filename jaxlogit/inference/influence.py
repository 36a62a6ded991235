"""How much each row moves the fit."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxlogit.core import firth, linear, penalties
from jaxlogit.core.objective import Objective, expand, row_derivatives
from jaxlogit.core.solvers.curvature import restrict
from jaxlogit.core.solvers.proximal import in_model
from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import weights_of, with_intercept
from jaxlogit.families.joint import group_numbers
from jaxlogit.fitting import by_row
from jaxlogit.fitting.joint import JointProblem
from jaxlogit.fitting.solve import Solved
from jaxlogit.inference.covariance.sandwich import model_root
from jaxlogit.runtime.memory import require_memory


def weight_derivatives(solved: Solved, functionals: np.ndarray) -> np.ndarray:
    """∂(functionals·coef)/∂(weight of each row), as rows × functionals."""
    need = 24.0 * solved.problem.n_rows * len(functionals)
    require_memory(need, "the influence of every row", "Use fewer rows or terms.")
    return weight_derivative(solved)(functionals)


def weight_derivative(solved: Solved) -> Callable[[np.ndarray], np.ndarray]:
    """`weight_derivatives`, ready for one batch of functionals after another.

    The gradient stays zero as a weight moves, so dθ = −H⁻¹·d(gradient).
    """
    problem, theta = solved.problem, solved.theta
    if isinstance(problem, JointProblem) and problem.simulates:  # its rows have no scores apart
        return lambda functionals: np.zeros((problem.n_rows, len(functionals)))
    model, objective, weights = problem.model, problem.objective, weights_of(problem.block)
    follows_weights = model.is_firth or problem.spread is not None
    need = 8.0 * len(theta) * (len(theta) * 4 + problem.n_rows * 3 * follows_weights)
    require_memory(need, "the influence of every row", "Use the percentile bootstrap.")
    along = (
        _along_units(problem, theta)
        if isinstance(problem, JointProblem)
        else _along_rows(objective, theta)
    )
    # The total weight times the derivative of the penalty's gradient, as coefficients × rows.
    pushes = firth.weight_slopes(objective, theta) if model.is_firth else None
    if problem.spread is not None:
        pushes = _through_spread(solved, weights / problem.total)

    # Under L1, a zero stays zero for small changes, and the other coefficients keep their signs.
    moving = problem.free if objective.l1 is None else in_model(theta, objective.l1, problem.free)
    inverse = linear.inverse(restrict(expand(objective, theta).hessian, moving)) * moving
    responses = solved.tangent.to_user(inverse).T / -problem.total

    def of(functionals: np.ndarray) -> np.ndarray:
        rates = along(directions := functionals @ responses)
        if model.is_shrunk:  # the penalty is weighed against the mean loss, and not the sum
            rates -= (rates @ weights / problem.total)[:, None]
        return (rates if pushes is None else rates + directions @ pushes).T

    return of


def _along_rows(objective: Objective, theta: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Each row's gradient along some directions."""
    blocks = list(objective.blocks)
    residuals = [row_derivatives(objective.loss, b.predictors(theta), b.y).gradient for b in blocks]

    def along(directions: np.ndarray) -> np.ndarray:
        moves = (rows._replace(offset=None).predictors(directions) for rows in blocks)
        return np.hstack([np.einsum("fkn,kn->fn", *p) for p in zip(moves, residuals, strict=True)])

    return along


def _along_units(problem: JointProblem, theta: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A group's gradient is shared between its rows, whose weights only ever move together."""
    (units,), block = problem.objective.blocks, problem.block
    scores = units.by_unit(theta, np.eye(len(theta)), 1)[0]  # pyright: ignore
    if block.group is not None:
        group, weights = group_numbers(block), weights_of(block)
        scores = (scores / np.bincount(group + 1, weights)[1:])[:, group]
    return lambda directions: directions @ scores


def _through_spread(solved: Solved, shares: np.ndarray) -> np.ndarray:
    """A standardised penalty depends on the weights too, through each column's spread."""
    problem, model = solved.problem, solved.problem.model
    assert isinstance(model.penalty, penalties.Shrinkage)
    assert problem.spread is not None
    X = with_intercept(problem.block.X, model.intercept)
    squares = (X - shares @ X) ** 2
    log_rates = (squares - shares @ squares) / (2 * problem.spread**2)
    l1, l2 = penalties.strengths(model.penalty, model.penalty.alpha, problem.spread)
    if model.family.layout is not None:
        pulls = (model.by_coefficient(2 * l2) * solved.coef)[:, None] * model.by_coefficient(
            log_rates
        ).T
        return solved.tangent.matrix().T @ pulls
    coef = model.by_predictor(solved.coef)
    if model.is_ridge:  # which is measured about the mean of any anchored predictors
        coef = coef - coef.mean(axis=0) * model.family.anchored.any()
    pulls = (l1 * np.sign(coef) + 2 * l2 * coef)[:, :, None] * log_rates.T
    return (problem.basis.matrix().T @ pulls).reshape(model.size, -1)


def diagnostics(solved: Solved, block: Block, each: np.ndarray, unit: float) -> dict[str, Any]:
    """R's hatvalues, residuals and cooks.distance, for a copy of each row with weight `each`.

    A weight of `unit` counts as one observation.
    """
    problem, family = solved.problem, solved.problem.model.family
    root, columns = (
        model_root(family, problem.objective, solved.end),
        problem.basis.columns(block.X),
    )
    z = (solved.theta @ columns + (0 if block.offset is None else block.offset))[None]
    terms, chance = by_row.row_terms(family, z, block), np.exp(family.log_chances(z))
    trials = 1 if block.trials is None else block.trials
    excess = block.y * chance[0] - (trials - block.y) * chance[1]  # y − np, without cancellation
    variance = trials * chance[0] * chance[1]
    leverage = each * terms.information[0, 0] * np.sum((root @ columns) ** 2, axis=0)
    deviance = np.maximum(2 * each / unit * (terms.loss - by_row.saturated_loss(block)), 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        pearson = np.where(excess == 0, 0, excess * np.sqrt(each / unit / variance))
        cook = np.where(leverage < 1 - 1e-12, (pearson / (1 - leverage)) ** 2, np.nan)
    return {
        "leverage": leverage,
        "pearson_residual": pearson,
        "deviance_residual": np.sign(excess) * np.sqrt(deviance),
        "cooks_distance": cook * leverage / len(root),
    }
