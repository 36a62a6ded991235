"""The infinitesimal jackknife: how the estimate moves with the weight of each row."""

from collections.abc import Callable
from typing import cast

import numpy as np

from jaxlogit.core import firth, linear, penalties
from jaxlogit.core.objective import expand
from jaxlogit.core.solvers.hessians import restrict
from jaxlogit.data.chunks import weights_of, with_intercept
from jaxlogit.data.sets import group_numbers
from jaxlogit.fitting.problem import Problem
from jaxlogit.fitting.solved import Solved
from jaxlogit.runtime.memory import require_memory


def weight_derivative(solved: Solved) -> Callable[[np.ndarray], np.ndarray]:
    """From some linear functions of the coefficients to their derivatives in each row's weight.

    The gradient stays zero as a weight moves, so dθ = −H⁻¹·d(gradient).
    """
    problem, theta = solved.problem, solved.theta
    if problem.simulates:  # its rows have no scores apart
        return lambda functionals: np.zeros((problem.n_rows, len(functionals)))
    model, objective, weights = problem.model, problem.objective, weights_of(problem.block)
    follows_weights = model.is_firth or problem.column_sds is not None
    need = 8.0 * len(theta) * (len(theta) * 4 + problem.n_rows * 3 * follows_weights)
    require_memory(need, "the influence of every row", "Use the percentile bootstrap.")
    sizes = problem.trials / problem.mean_trials  # of each row, as the penalty counts them
    # The total weight times the derivative of the penalty's gradient, as coefficients × rows.
    pushes = firth.weight_slopes(objective, theta) if model.is_firth else None
    if problem.column_sds is not None:
        pushes = _through_deviations(solved, weights * sizes / problem.total) * problem.trials

    # Under L1, a zero stays zero for small changes, and the other coefficients keep their signs.
    moving = objective.moving(theta)
    inverse = linear.inverse(restrict(expand(objective, theta).hessian, moving)) * moving
    responses = solved.changes(inverse).T / -problem.total

    def of(functionals: np.ndarray) -> np.ndarray:
        rates = _scores(problem, theta, directions := functionals @ responses)
        if model.is_shrunk:  # the penalty is weighed against the mean loss, and not the sum
            rates -= (rates @ weights / problem.total)[:, None] * sizes
        return (rates if pushes is None else rates + directions @ pushes).T

    return of


def _scores(problem: Problem, theta: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Each row's gradient along some directions."""
    objective, block = problem.objective, problem.block
    parts = (units.by_unit(objective.loss, theta, directions, None) for units in objective.blocks)
    scores = np.hstack([scores for scores, _ in parts])
    if block.group is None:
        return scores
    # A group's gradient is shared between its rows, whose weights only ever move together.
    group = group_numbers(block)
    return (scores / np.bincount(group + 1, weights_of(block))[1:])[:, group]


def _through_deviations(solved: Solved, shares: np.ndarray) -> np.ndarray:
    """A standardised penalty depends on the weights too, through the columns' deviations."""
    problem, model = solved.problem, solved.problem.model
    penalty, sds = cast(penalties.Shrinkage, model.penalty), cast(np.ndarray, problem.column_sds)
    X = with_intercept(problem.block.X, model.intercept)
    squares = (X - shares @ X) ** 2
    log_rates = model.by_coefficient((squares - shares @ squares) / (2 * sds**2))
    l1, l2 = map(model.by_coefficient, penalties.strengths(penalty, penalty.alpha, sds))
    coef = solved.coef
    if model.is_ridge and model.family.anchored.any():  # it is measured about the classes' mean
        coef = coef - model.by_coefficient(model.layout.by_predictor(coef).mean(axis=0))
    return (
        problem.basis.linear(np.eye(model.size))
        @ (log_rates * (l1 * np.sign(coef) + 2 * l2 * coef)).T
    )
