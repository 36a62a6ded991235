"""Batches of fits under constraints, from which profiles and likelihood-ratio tests are made."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxlogit.core.control import replaced
from jaxlogit.core.objective import Objective, expand_at
from jaxlogit.core.solvers import newton
from jaxlogit.core.status import Status
from jaxlogit.fitting import method, wide_effects
from jaxlogit.fitting.limits import FAR
from jaxlogit.fitting.method import FIRST_STEPS, PATIENCE
from jaxlogit.fitting.problem import Problem
from jaxlogit.fitting.solved import Solved
from jaxlogit.inference.covariance.sandwich import model_root

_STRETCHES = (0.0, 0.5, 1.7, 3.0)  # of the other coefficients, for starts that seek another optimum
WIDEST_EFFECT = 30  # past this deviation a chance is a step, and a profile is all but level
_CREEPING = 3e-5  # of the deviance: a step that gains less is on the floor of a level valley


def constrained_minima(
    solved: Solved,
    starts: np.ndarray,
    tolerance: float | None = None,
    is_rough: bool = False,
    **constraint: Any,
) -> newton.State:
    """The gradient at the end is the rate at which the minimum rises as the constraint moves.

    A solve `is_rough` if it is only to show whether there is a lower point.
    """
    problem, objective = solved.problem, solved.problem.objective
    width, own = (float(wide_effects.width(problem, at).max()) for at in (starts, solved.theta))
    if width > max(wide_effects.WIDE, min(1.5 * own, WIDEST_EFFECT)):
        objective = _for_wide_effects(problem, width)
    starts, objective = problem.off_the_boundary(starts), objective._replace(**constraint)
    steps = PATIENCE
    if wide_effects.reaches(problem) and width > WIDEST_EFFECT:
        # Each step takes thousands of nodes, whose own error hides the last digits.
        steps, tolerance = 8, tolerance or wide_effects.WIDE_STEP / 10
    if not problem.has_dear_hessian:
        return problem.minimize_batch(objective, starts, steps, tolerance)
    # BFGS from the estimate's Hessian. Only Newton's method can tell why it has not arrived.
    hessian = np.asarray(solved.end.here.hessian)
    if (spring := constraint.get("penalty")) is not None:
        hessian = hessian + spring.expand(objective, starts, 2).hessian
    enough = method.secant_tolerance(problem.total, is_rough)
    end = problem.minimize_batch(objective, starts, FIRST_STEPS, enough, hessian)
    if not is_rough and (left := end.status != Status.CONVERGED).any():
        rest = problem.minimize_batch(objective.select(left), end.point[left], steps, tolerance)
        end = jax.tree.map(lambda whole, part: replaced(whole, left, part), end, rest)
    return end


def _for_wide_effects(problem: Problem, width: float) -> Objective:
    """Far from the estimate its nodes are too few, and their movement may be in the Hessian."""
    finds_its_own = problem.model.family.structure.has_several_factors
    if finds_its_own or problem.nodes in wide_effects.wide_grids(problem):
        return problem.objective
    if reaches := wide_effects.reaches(problem):
        nodes = next((n for n, reach in reaches.items() if reach >= width), max(reaches))
        problem = replace(problem, nodes=max(nodes, problem.nodes or 0))
    units = problem.units(problem.block)._replace(is_exact=bool(reaches))
    return problem.objective._replace(blocks=(units,))


def last_value(end: newton.State) -> np.ndarray:
    """The objective after the last step, by Newton's quadratic."""
    with np.errstate(all="ignore"):
        return end.here.value + np.vecdot(end.here.gradient, end.coef - end.point) / 2


def arrival(solved: Solved, end: newton.State) -> tuple[np.ndarray, np.ndarray]:
    """Whether each solve is at its minimum, and about how much further its deviance could fall.

    Where a loss can level off, other coefficients may run to infinity and change nothing. If
    their valley is curved, Newton's method creeps along it for ever.
    """
    with np.errstate(all="ignore"):
        gain = solved.problem.total * np.abs(np.vecdot(end.here.gradient, end.step))
    is_creeping = (end.status == Status.MAX_STEPS) & (end.n_steps >= PATIENCE) & (gain < _CREEPING)
    is_flat = (end.status == Status.SINGULAR) | (end.status == Status.STALLED) | is_creeping
    model = solved.problem.model
    can_level_off = not (model.is_convex and model.family.is_monotone)
    is_minimum = (end.status == Status.CONVERGED) | (is_flat & can_level_off)
    return is_minimum, np.where(is_creeping, PATIENCE * gain, 0)


def rests_on_rounding(solved: Solved, points: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Far out, a user's loss may subtract huge numbers, whose rounding looks like a good fit."""
    problem, is_noise = solved.problem, np.zeros(len(points), bool)
    is_far = np.abs(points - solved.theta).max(axis=1) > FAR
    if isinstance(problem.model.family.given, str) or not is_far.any():
        return is_noise
    ahead, here, behind = (
        expand_at(problem.objective, points[is_far] * (1 + shift), 0).value
        for shift in (1e-7, 0, -1e-7)
    )
    is_rough = problem.total * np.abs(ahead + behind - 2 * here) > 1e-3
    is_noise[is_far] = is_rough | (problem.total * (solved.end.here.value - values[is_far]) > 1e-3)
    return is_noise


def other_starts(solved: Solved, points: np.ndarray, held: np.ndarray) -> list[np.ndarray]:
    """Under the same constraints: the points and the estimate stretched, and some draws."""
    theta, free = solved.theta, solved.problem.free
    kept, own = np.einsum("bij,bj->bi", held, points), held @ theta
    ratio = np.clip(np.vecdot(kept, own) / (np.vecdot(own, own) + 1e-300), -30, 30)[:, None]
    rests = [s * (points - kept) for s in _STRETCHES] + [theta - own, ratio * (theta - own)]
    rng, root = np.random.default_rng(0), covariance_root(solved)
    for stretch in _STRETCHES[2:] * 4:
        drawn = stretch * (theta + root @ rng.normal(size=root.shape[1]))
        rests.append(drawn - held @ drawn)
    return [np.where(free, kept + rest, theta) for rest in rests]


def covariance_root(solved: Solved) -> np.ndarray:
    return model_root(solved.problem.model.family, solved.problem.objective, solved.end).T


def over_theta(solved: Solved, functionals: np.ndarray) -> np.ndarray:
    problem = solved.problem
    return functionals @ problem.basis.jacobian(solved.theta) * problem.free
