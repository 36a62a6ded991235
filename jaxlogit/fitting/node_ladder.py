"""Solving a mixed model, whose quadrature takes more nodes until the estimate stands still."""

from dataclasses import replace

import numpy as np

from jaxlogit.core.status import Status
from jaxlogit.errors import ConvergenceError
from jaxlogit.fitting import several_factors, wide_effects
from jaxlogit.fitting.limits import along_ray
from jaxlogit.fitting.method import FIRST_STEPS, QUADRATURE_ERROR
from jaxlogit.fitting.problem import Problem
from jaxlogit.fitting.pursuit import pursued
from jaxlogit.fitting.solved import Solved
from jaxlogit.fitting.wide_effects import WIDE, WIDE_STEP


def with_enough_nodes(problem: Problem, start: np.ndarray, budget: int) -> Solved:
    """Climb the ladder with ever finer quadratures, until the estimate stands still."""
    rough = min(0.3 / problem.total**0.5, 3e-3)  # the last step squares it
    theta, steps, before, grids = start, 0, None, wide_effects.wide_grids(problem)
    while True:
        end = problem.minimize(theta, min(budget - steps, FIRST_STEPS), rough)
        steps += int(end.n_steps)
        width = _width(problem, end.point)
        if width > WIDE and wide_effects.reaches(problem):
            return _with_a_wide_effect(problem, start, _narrowed(problem, end.point, width), budget)
        if width > WIDE and grids and problem.nodes not in grids:
            theta, before = _narrowed(problem, end.point, width), None
            problem = replace(problem, nodes=grids[0])
            continue
        solved = pursued(Solved(problem, end._replace(n_steps=steps)), start, steps, rough)
        refined = problem.refined()
        if solved.evidence or (solved.status and refined is None):
            return solved
        if before and not solved.status and _moved(before, solved) < QUADRATURE_ERROR:
            return solved
        if refined is None and problem.model.has_prior_function and width < WIDE:
            # The nodes are ample for effects so narrow. It is the prior that has no steady mode.
            return solved._replace(end=solved.end._replace(status=np.int32(Status.MAX_STEPS)))
        if refined is None or (problem.nodes in grids and width > problem.nodes):
            raise ConvergenceError(
                f"The estimate still moves with {problem.nodes} nodes for each random effect, "
                f"where a standard deviation has reached {width:.0f}. Leave out a slope, or leave "
                "out the random term and pass cluster=."
            )
        before = None if solved.status else solved
        theta = end.point if solved.status else end.coef
        if solved.status and solved.status != Status.MAX_STEPS:  # slow steps go on where they were
            theta = problem.off_the_boundary(theta)
        problem = refined


def with_several_factors(
    problem: Problem, start: np.ndarray, budget: int, tolerance: float | None
) -> Solved:
    """Newton's method takes the last step, and so leaves the true Hessian for the errors."""
    problem, near = several_factors.approach(problem, start, budget)
    if several_factors.is_too_wide(problem, near.point):
        if wide_effects.is_separated_within_groups(problem):
            return Solved(problem, near, along_ray(problem, near.point))
        raise ConvergenceError(
            f"A standard deviation has reached {_width(problem, near.point):.0f}, which is too "
            "wide to integrate beside other factors: the groups and the terms all but decide "
            "every outcome. Fit without the random terms, and allow for the groups by listing "
            "their columns in cluster=."
        )
    tolerance = tolerance or 0.1 / problem.total**0.5
    end = problem.minimize(near.coef, min(budget - int(near.n_steps), FIRST_STEPS), tolerance)
    solved = Solved(problem, end._replace(n_steps=near.n_steps + end.n_steps))
    return pursued(solved, start, budget, tolerance)


def _with_a_wide_effect(
    problem: Problem, start: np.ndarray, theta: np.ndarray, budget: int
) -> Solved:
    """Take a step at a time, and take more nodes as soon as the effect outgrows them."""
    steps, reaches = 0, wide_effects.reaches(problem)
    for nodes, reach in reaches.items():
        problem = replace(problem, nodes=nodes)
        while True:
            end = problem.minimize(theta, min(budget - steps, 1), WIDE_STEP)
            theta, steps = end.point, steps + int(end.n_steps)
            solved = Solved(problem, end._replace(n_steps=np.int32(steps)))
            if _width(problem, theta) > reach:
                break
            if end.status != Status.MAX_STEPS or steps >= min(budget, FIRST_STEPS):
                return pursued(solved, start, budget, WIDE_STEP)
        if wide_effects.is_separated_within_groups(problem):
            return solved._replace(evidence=along_ray(problem, theta))
    raise ConvergenceError(
        f"The random effect's standard deviation is above {max(reaches.values()):.0f}, which the "
        "quadrature cannot resolve: hardly any group has both outcomes. Fit one row for each "
        "group, with no random term, or leave out that term and pass cluster=."
    )


def separated_despite_few_nodes(problem: Problem, start: np.ndarray, budget: int) -> Solved | None:
    """A rule that `nodes=` chose can have a maximum where the integral has none."""
    if not wide_effects.is_separated_within_groups(problem):
        return None
    family = problem.model.family
    family = replace(family, structure=family.structure._replace(nodes=None))
    exact = replace(problem, model=replace(problem.model, family=family))
    solved = with_enough_nodes(replace(exact, nodes=family.node_counts()[0]), start, budget)
    if solved.evidence:
        return solved
    if _width(problem, problem.minimize(start, FIRST_STEPS).point) > WIDE:
        raise ConvergenceError(
            "The terms order the outcomes perfectly within every group, where "
            f"nodes={problem.nodes} is far from the integral. Leave out nodes=."
        )
    return None


def _width(problem: Problem, theta: np.ndarray) -> float:
    return float(wide_effects.width(problem, theta))


def _narrowed(problem: Problem, theta: np.ndarray, width: float) -> np.ndarray:
    """Too few nodes may have led far astray. Shrinking all together keeps each row's mean risk."""
    is_free = problem.free[problem.basis.bounded].all()
    return np.where(problem.free & is_free, theta * WIDE / width, theta)


def _moved(before: Solved, after: Solved) -> float:
    """The most that any function of θ has moved, in its standard errors."""
    change = after.theta - before.theta
    return float(np.sqrt(after.problem.total * abs(change @ after.end.here.hessian @ change)))
