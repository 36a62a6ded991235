"""How exactly the integrals of a model with several grouping factors must be taken.

Each approximation is judged by how far a better one would move the estimate. Their Hessian takes
a gradient for each coefficient, so BFGS does the climbing.
"""

from dataclasses import replace

import numpy as np

from jaxlogit.core.objective import expand_at
from jaxlogit.core.solvers import newton
from jaxlogit.core.solvers.hessians import Formed, solve_damped
from jaxlogit.core.status import Status
from jaxlogit.errors import DataError
from jaxlogit.fitting import method, wide_effects
from jaxlogit.fitting.problem import Problem


def approach(problem: Problem, theta: np.ndarray, budget: int) -> tuple[Problem, newton.State]:
    """A problem that is exact enough, and a point that is one Newton step from its minimum.

    It stops short at a standard deviation that is too wide for any rule.
    """
    hessian, steps = _first_hessian(problem, theta), 0
    while True:
        allowed = min(budget - steps, method.STEPS_BETWEEN_RULES)
        end = problem.minimize(theta, allowed, 0.02 / problem.total**0.5, hessian=hessian)
        steps += int(end.n_steps)
        end = end._replace(n_steps=np.int32(steps))
        if steps >= budget or is_too_wide(problem, end.point):
            return problem, end
        theta, hessian = end.coef, end.here.hessian
        if end.status == Status.MAX_STEPS and steps < method.FIRST_STEPS:
            continue
        problem = _resolving(problem, end.point)
        better = _with_more_nodes(problem, end) or _with_more_outer_nodes(problem, end)
        if better is None:
            return problem, end
        problem = better
        if end.status:  # too few nodes may have led astray
            theta = problem.off_the_boundary(theta)
            hessian = _first_hessian(problem, theta)


def is_too_wide(problem: Problem, theta: np.ndarray) -> bool:
    """The finest rule is kept for checking the one before it."""
    (units,) = problem.objective.blocks
    return bool(wide_effects.width(problem, theta) > units.reach(units.node_counts[-2]))


def _resolving(problem: Problem, theta: np.ndarray) -> Problem:
    """With the nodes that the kernel has taken there."""
    (units,) = problem.objective.blocks
    if (nodes := units.resolving(theta).nodes) == problem.nodes:
        return problem
    return _knowing_the_modes(replace(problem, nodes=nodes), problem)


def _knowing_the_modes(finer: Problem, problem: Problem) -> Problem:
    (known,), (units,) = problem.objective.blocks, finer.objective.blocks
    units.latest.extend(known.latest)
    return finer


def _first_hessian(problem: Problem, theta: np.ndarray) -> np.ndarray:
    objective = problem.objective
    with np.errstate(all="ignore"):
        hessian = next(iter(objective.blocks)).rough_hessian(theta) / problem.total
    if objective.penalty is None:
        return hessian
    return hessian + objective.penalty.expand(objective, theta, 2).hessian


def _with_more_nodes(problem: Problem, end: newton.State) -> Problem | None:
    finer = problem.refined()
    return finer if finer and _is_better(finer, problem, end, method.NODES_MAY_MOVE) else None


def _with_more_outer_nodes(problem: Problem, end: newton.State) -> Problem | None:
    """One node is Laplace's approximation. More need a second factor that holds the first."""
    (units,), family = problem.objective.blocks, problem.model.family
    if not units.is_nested_pair:
        _require_accuracy(problem, end)
        return None
    own = family.structure.outer_nodes
    if (nodes := next((n for n in method.OUTER_NODES if n > own), None)) is None:
        return None
    family = replace(family, structure=family.structure._replace(outer_nodes=nodes))
    finer = replace(problem, model=replace(problem.model, family=family))
    allowed = method.LAPLACE_MAY_MOVE if own == 1 else method.NODES_MAY_MOVE
    return finer if _is_better(finer, problem, end, allowed) else None


def _is_better(finer: Problem, problem: Problem, end: newton.State, allowed: float) -> bool:
    """Whether there is no estimate yet, or it would move that or the log-likelihood too far."""
    finer = _knowing_the_modes(finer, problem)
    if end.status:
        return True
    value, gradient, _ = expand_at(finer.objective, end.point, 1)
    is_level = problem.total * abs(value - end.here.value) <= method.LOGLIK_MAY_MOVE
    return not (is_level and _move(problem, end, gradient - end.here.gradient) <= allowed)


def _require_accuracy(problem: Problem, end: newton.State) -> None:
    if end.status:
        return
    (units,), (first, *others) = problem.objective.blocks, problem.model.family.structure.factors
    errors = units.laplace_errors(end.point) / problem.total
    move = _move(problem, end, errors.sum(axis=0))
    is_wide = wide_effects.width(problem, end.point) > method.WIDE_FOR_THE_CHECK
    is_hard = is_wide or len(others) > 1 or units.is_partly_nested
    miss = method.CHECK_OF_HARD_DESIGN_MAY_MISS if is_hard else method.CHECK_MAY_MISS
    if method.LAPLACE_MAY_MOVE / miss < move < method.SURELY_MOVES:
        move = _sampled_move(problem, end)
    if move > method.LAPLACE_MAY_MOVE:
        worst = others[np.argmax([_move(problem, end, each) for each in errors])]
        raise DataError(
            f"The groups of {worst.name} hold too little information for "
            f"Laplace's approximation, which would put an estimate out by about {move:.2g} "
            f"standard errors, and those of {first.name} need the quadrature. Fit without the "
            "random terms, and allow for the groups by listing their columns in cluster=."
        )


def _sampled_move(problem: Problem, end: newton.State) -> float:
    """The most that any coefficient moves, from enough draws to tell whether that is allowed."""
    (units,), moving = problem.objective.blocks, problem.objective.moving(end.coef)
    covariance = np.linalg.pinv(end.here.hessian[np.ix_(moving, moving)] * problem.total)
    in_errors = covariance / np.sqrt(np.abs(covariance.diagonal()) + 1e-300)
    rounds = units.sampled_laplace_errors(end.point)
    while True:
        draws = next(rounds)[:, moving] @ in_errors
        moves, doubts = np.abs(draws.mean(axis=0)), 3 * draws.std(axis=0) / len(draws) ** 0.5
        least, most = (np.max(moves + side * doubts, initial=0) for side in (-1, 1))
        if not least < method.LAPLACE_MAY_MOVE < most or len(draws) >= method.MOST_CHECKING_DRAWS:
            return float(moves.max(initial=0))


def _move(problem: Problem, end: newton.State, change: np.ndarray) -> float:
    """The most that a change of gradient moves any function of θ, in its standard errors."""
    objective = problem.objective
    moving = objective.moving(end.coef)
    step, _ = solve_damped(Formed(end.here.hessian), change, moving, objective.scale)
    return float(np.sqrt(problem.total * abs(step @ change)))
