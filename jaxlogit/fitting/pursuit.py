"""Going on from first steps that proved nothing: the ladder of `solve` from its third rung."""

import numpy as np

from jaxlogit.core.status import Status
from jaxlogit.fitting.limits import find_limit, find_valley
from jaxlogit.fitting.method import FIRST_STEPS, PATIENCE
from jaxlogit.fitting.problem import Problem
from jaxlogit.fitting.proof import unless_singular
from jaxlogit.fitting.solved import Solved


def pursued(solved: Solved, start: np.ndarray, budget: int, tolerance: float | None) -> Solved:
    """Whether the loss has gone flat, or the estimate is merely hard to reach."""
    problem = solved.problem
    if not problem.can_level_off:
        return _persisted(solved, budget, tolerance)
    solved = continued(solved, problem, min(budget, PATIENCE), tolerance)
    if solved.is_proven:
        return solved
    if found := find_limit(problem, problem.objective, start, solved.end):
        return solved._replace(evidence=found)

    last = _persisted(solved, budget, tolerance)
    if last.is_proven:
        return last
    end = unless_singular(last.problem.objective, last.end)
    if end.status == Status.CONVERGED or problem.refined() is not None:
        return last._replace(end=end)
    # Flatness is judged along columns of size 1, and so in the coordinates before any rotation.
    seen = end if last.problem is problem else solved.end
    at = (problem, problem.objective, start, seen)
    found = find_limit(*at) or find_valley(*at)
    return Solved(problem, seen, found) if found else last._replace(end=end)


def _persisted(solved: Solved, budget: int, tolerance: float | None) -> Solved:
    """Where the rows that carry the curvature are few or nearly collinear, go on in coordinates
    that suit those rows, and renew them as the rows change."""
    for _ in range(max(8, budget // FIRST_STEPS)):
        problem, steps = solved.problem, int(solved.end.n_steps)
        if solved.is_proven or steps >= budget or solved.status == Status.NOT_FINITE:
            break
        if problem.method.can_rotate:
            problem = problem.rotated_to_curvature(solved.theta)
        solved = continued(solved, problem, min(budget, steps + 2 * FIRST_STEPS), tolerance)
        if solved.end.n_steps == steps:
            break
    return solved


def continued(solved: Solved, problem: Problem, until: int, tolerance: float | None) -> Solved:
    """On the same problem or in other coordinates, up to that many steps in all."""
    steps, is_same = solved.end.n_steps, problem is solved.problem
    if steps >= until or (is_same and solved.status != Status.MAX_STEPS):
        return solved
    theta = solved.theta if is_same else problem.start_at(solved.coef)
    end = problem.minimize(theta, until - int(steps), tolerance)
    return Solved(problem, end._replace(n_steps=steps + end.n_steps))
