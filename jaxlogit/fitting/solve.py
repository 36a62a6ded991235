"""The one driver: from a problem to a minimum that can be trusted, or the reason there is none."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from jaxlogit.core import drivers, linear
from jaxlogit.core.drivers import Solver
from jaxlogit.core.objective import Objective, Quadratic, expand, row_derivatives
from jaxlogit.core.penalties import Ridge
from jaxlogit.core.solvers import curvature, newton, working_set
from jaxlogit.core.solvers.bordered import Bordered
from jaxlogit.core.solvers.matrix_free import expand_by_levels, expand_matrix_free
from jaxlogit.core.status import Status
from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import chosen_columns, weights_of
from jaxlogit.errors import ConvergenceError
from jaxlogit.fitting import rank
from jaxlogit.fitting.conditioning import rotate
from jaxlogit.fitting.discriminant import discriminant_start
from jaxlogit.fitting.factored import pure_levels
from jaxlogit.fitting.joint import JointProblem
from jaxlogit.fitting.limits import PATIENCE, Recession, find_limit, find_valley
from jaxlogit.fitting.model import Model
from jaxlogit.fitting.problem import Problem
from jaxlogit.fitting.separation import Cone, find_cone
from jaxlogit.runtime.devices import accelerator, fetch
from jaxlogit.runtime.threads import serial_blas
from jaxlogit.runtime.tiles import run_whole

FIRST_STEPS = 30  # an ordinary fit is done by now, and a separated one should not run on
QUADRATURE_ERROR = 1e-3  # in standard errors
WELL_CONDITIONED = 1e-8
CONFIRMED = 1e-7  # a last step this small leaves standard errors right to seven digits
WITHOUT_ERRORS = 1e-6  # for a fit that has none. A last step leaves under a fiftieth of itself
LEAST_SEEN = 1e-5  # below this share of a tolerance, steps are lost in rounding
_NEWTON = Solver()


class Solved(NamedTuple):
    problem: Problem
    end: newton.State  # over θ. A problem that goes by products leaves no Hessian
    cone: Cone | Recession | None = None  # the evidence, if there is no finite estimate

    @property
    def theta(self) -> np.ndarray:
        return self.end.coef

    @property
    def coef(self) -> np.ndarray:
        """With zero for a redundant column."""
        return self.problem.basis.to_user(self.end.coef)

    @property
    def tangent(self) -> Any:
        """The basis for small changes of θ."""
        return self.problem.basis.tangent(self.theta)

    @property
    def status(self) -> Status:
        if isinstance(self.cone, Recession):
            return self.cone.status
        return Status.SEPARATED if self.cone else Status(int(self.end.status))


def solve(
    problem: Problem,
    solver: Solver = _NEWTON,
    init: np.ndarray | None = None,
    known_finite: bool = False,
    devices: Sequence[Any] | None = None,
) -> Solved:
    """Solve, and examine the data only if the solution is not its own proof."""
    model, budget = (
        problem.model,
        newton.MAX_STEPS if solver.max_steps is None else solver.max_steps,
    )
    if isinstance(problem, JointProblem):
        return _solve_joint(problem, init, budget, solver.tol)
    theta = first_guess(problem) if init is None else problem.start_at(init)
    is_left_to_us = init is None and solver.is_newton and solver.max_steps is None
    if is_left_to_us and model.intercept and problem.basis.rotation is None:
        theta = discriminant_start(problem.objective, theta)
    if problem.is_dense and not problem.is_matrix_free:
        devices = devices or accelerator(problem.n_rows * model.width)
    first = solver._replace(max_steps=min(budget, FIRST_STEPS)) if solver.is_newton else solver
    if devices or not solver.is_newton:
        objective = problem.traceable(devices)
        end = fetch(run_whole(drivers.minimize, objective, theta, first, problem.n_rows))
    else:
        enough = WITHOUT_ERRORS if model.is_shrunk else CONFIRMED
        ahead = _head_start(problem, theta, solver, enough) if init is None else theta
        tolerance = solver.tol or (enough if model.is_shrunk or ahead is not theta else None)
        end = run_newton(problem, ahead, first.max_steps, tolerance)
    if solver.tol is None and is_proven(model, problem.free, end):
        return Solved(problem, end)

    if model.can_separate and not known_finite:
        if limit := _along_pure_levels(problem, end):
            return Solved(problem, end, limit)
        columns = model.unpenalised & ~problem.aliased
        cone = find_cone(problem.blocks, model.intercept, columns, model.family.n_outcomes)
        if cone.directions:
            return Solved(problem, end, cone)
    if not solver.is_newton:
        return Solved(problem, end)
    if not ((model.family.is_convex and model.family.is_monotone) or problem.is_matrix_free):
        further = run_newton(problem, end.point, max(min(budget, PATIENCE) - int(end.n_steps), 0))
        if limit := find_limit(problem, problem.objective, theta, further):
            return Solved(problem, further, limit)
    problem, end, _ = _reconditioned(Solved(problem, end), budget, solver.tol)
    if solver.tol is not None:  # The last step was not negligible, so `here` is out of date.
        here = expand_at(problem.objective, end.coef, 1 if problem.is_matrix_free else 2)
        end = end._replace(point=end.coef, here=here, step=0 * end.step)
    return Solved(problem, end)


def _along_pure_levels(problem: Problem, end: newton.State) -> Recession | None:
    """A level with one outcome proves separation, where the exact test would take minutes."""
    if not problem.levels or problem.model.penalty is not None:
        return None
    direction = pure_levels(problem.block, problem.levels, problem.model.intercept)
    if not direction.any():
        return None
    none, finite = np.zeros((len(direction), 0)), problem.basis.to_user(end.coef)
    return Recession(finite, direction, none, none, none, none[:0], 0, none[:0], np.zeros(0))


def _solve_joint(problem: JointProblem, init: Any, budget: int, tolerance: Any) -> Solved:
    """With a quadrature, refine it until the estimate moves by next to nothing."""
    start = problem.first_guess() if init is None else problem.start_at(init)
    theta, second_stage, steps = start, problem.family.layout.second_stage, 0
    if init is None and second_stage is not None and second_stage.any():
        early = problem.objective._replace(free=problem.free & ~second_stage)
        end = run_newton(problem, theta, 15, 1e-2, objective=early)
        theta = end.coef if end.status == Status.CONVERGED else theta
    is_refined, before = problem.refined() is not None, None
    rough = min(0.3 / problem.total**0.5, 3e-3)  # the last step squares it
    while True:
        limit = min(budget - steps, FIRST_STEPS if is_refined else budget)
        end = run_newton(problem, theta, limit, rough if is_refined else tolerance)
        steps += int(end.n_steps)
        solved = Solved(problem, end._replace(n_steps=steps))
        if not is_proven(problem.model, problem.free, end):
            if found := find_limit(problem, problem.objective, start, end):
                return solved._replace(cone=found)
            end = end._replace(n_steps=steps, status=unless_singular(end, problem.free))
            solved = Solved(problem, end)
            if solved.status and problem.refined() is None:
                return Solved(problem, end, find_valley(problem, problem.objective, start, end))
        if not is_refined:
            return solved
        if before is not None and not solved.status and _moved(before, solved) < QUADRATURE_ERROR:
            return solved
        if (refined := problem.refined()) is None:
            raise ConvergenceError(
                f"The estimate still moves with {problem.basis.nodes} nodes for each random "
                "effect, whose variances must be very large. Leave out a slope, or accept a rule "
                "with nodes=."
            )
        before = None if solved.status else solved
        problem, theta = refined, problem.off_the_boundary(end.point) if solved.status else end.coef


def _moved(before: Solved, after: Solved) -> float:
    """The most that any function of θ has moved, in its standard errors."""
    change = after.theta - before.theta
    return float(np.sqrt(after.problem.total * abs(change @ after.end.here.hessian @ change)))


def unless_singular(end: newton.State, free: np.ndarray) -> Any:
    """The status, but a minimum along a curved valley is no estimate."""
    if end.status != Status.CONVERGED:
        return end.status
    hessian = curvature.restrict(end.here.hessian, free)
    sizes = np.sqrt(np.maximum(linear.diagonal(hessian), 1e-150))
    is_sound = np.linalg.eigvalsh(hessian / np.outer(sizes, sizes))[0] > 1e-9
    return np.int32(Status.CONVERGED if is_sound else Status.SINGULAR)


def run_newton(
    problem: Problem,
    theta: np.ndarray,
    max_steps: int,
    tolerance: float | None = None,
    hessian: np.ndarray | None = None,
    objective: Objective | None = None,
) -> newton.State:
    """On the problem's own objective or a variant of it, for one θ or a batch."""
    objective = problem.objective if objective is None else objective
    tiny = problem.n_rows * theta.size * theta.shape[-1] < 2e5  # BLAS starts no threads for it
    with contextlib.nullcontext() if tiny else serial_blas():
        if not problem.is_matrix_free:
            by_levels = (
                problem.levels and hessian is None and objective.constraint_projection is None
            )
            evaluate = expand_by_levels if by_levels else expand
            return newton.minimize(objective, theta, max_steps, tolerance, hessian, evaluate)
        tolerance = tolerance or WITHOUT_ERRORS
        if objective.l1 is not None:
            return working_set.minimize(objective, theta, max_steps, tolerance)
        tolerance *= share_seen(objective)
        end = newton.minimize(objective, theta, max_steps, tolerance, evaluate=expand_matrix_free)
    return end._replace(here=end.here._replace(hessian=None))


def share_seen(objective: Objective) -> float:
    """How much of the error a step of conjugate gradients is sure to show, under a ridge.

    Where only a faint penalty tells columns apart, a large error has a gradient too small to see.
    """
    strength = cast(Ridge, objective.penalty).strength
    return float(np.clip(1e3 * strength.min(initial=1, where=strength > 0), LEAST_SEEN, 1))


def expand_at(objective: Objective, theta: np.ndarray, order: int) -> Quadratic:
    with np.errstate(all="ignore"):
        return expand(objective, theta, order)


def is_proven(model: Model, free: np.ndarray, end: newton.State) -> Any:
    """Whether a finite minimum has been reached, for each member of any batch.

    When Newton's step is tiny and the Hessian well conditioned, the residuals after that step keep
    their signs and are orthogonal to X, which rules out any separating direction.
    """
    converged, hessian = end.status == Status.CONVERGED.value, end.here.hessian
    if hessian is None:
        return converged & model.penalises_every_slope
    loose = free & model.by_coefficient(model.unpenalised)  # a penalty holds the others in place
    if not loose.any():
        return converged
    with np.errstate(all="ignore"):
        if isinstance(hessian, Bordered):
            hessian, largest = hessian.restricted(loose), hessian.restricted(loose, 0).norm()
        else:
            hessian = hessian if loose.all() else hessian[..., loose, :][..., loose]
            largest = abs(hessian).sum(axis=-1).max(axis=-1)  # at least the largest eigenvalue
    # Columns have a size near 1, unless a far outlier escaped the sample that scaled them.
    is_sized = (largest > 1e-12) & (largest < 1e6)
    return converged & curvature.exceeds(hessian, WELL_CONDITIONED * largest) & is_sized


def _reconditioned(solved: Solved, budget: int, tolerance: float | None) -> Solved:
    """The estimate is finite, but the rows that carry the curvature are few or nearly collinear.

    So go on in coordinates that suit those rows, and renew them as the rows change.
    """
    for _ in range(max(8, budget // FIRST_STEPS)):
        problem, steps = solved.problem, int(solved.end.n_steps)
        proven = is_proven(problem.model, problem.free, solved.end)
        if proven or steps >= budget or solved.status == Status.NOT_FINITE:
            break
        problem = problem if problem.is_matrix_free else _rotated_to_curvature(solved)
        theta = problem.start_at(solved.coef)
        end = run_newton(problem, theta, min(budget - steps, 2 * FIRST_STEPS), tolerance)
        solved = Solved(problem, end._replace(n_steps=steps + end.n_steps))
        if not end.n_steps:
            break
    return solved


def _rotated_to_curvature(solved: Solved) -> Problem:
    problem = solved.problem

    def weights(block: Block) -> np.ndarray:
        (rows,) = problem.on(block).whole().blocks
        W = row_derivatives(
            problem.model.family.loss, rows.predictors(solved.theta), rows.y
        ).hessian
        return 1e-300 + weights_of(block) * np.abs(W).trace()

    arguments = (problem.blocks, problem.basis, problem.aliased, problem.spread)
    basis, scale = rotate(problem.model, *arguments, weights)
    return replace(problem, basis=basis, scale=scale)


def first_guess(problem: Problem) -> np.ndarray:
    """The null model, with as much of any offset cancelled as the columns can."""
    model, coef = problem.model, np.zeros(problem.model.size)
    if model.intercept and problem.outcomes.all():
        coef[:: model.width] = model.family.null_predictors(problem.outcomes)
    if not model.has_offset:
        return coef if problem.basis.rotation is None else problem.start_at(coef)

    columns = model.unpenalised & problem.free
    sample = rank.sample_rows(problem.blocks, 255 + 2 * int(columns.sum()))
    assert sample.offset is not None
    level = rank.middle(sample.offset) * model.intercept
    coef[0] -= level
    guesses = [problem.start_at(coef)]
    # An offset that saturates the loss leaves Newton's method nothing to steer by.
    if np.abs(sample.offset - level).max() < 10 or not columns.any():
        return guesses[0]
    center, scale = problem.basis.center[columns], problem.basis.scale[columns]
    scaled = (chosen_columns(sample.X, model.intercept, columns) - center) / scale
    slopes = np.linalg.lstsq(scaled, level - sample.offset)[0] / scale
    coef[columns] += slopes
    coef[0] -= center @ slopes
    guesses.append(problem.start_at(coef))
    values = [expand_at(problem.objective, theta, 0).value for theta in guesses]
    return guesses[np.argmin(np.nan_to_num(values, nan=np.inf))]


def _head_start(
    problem: Problem, theta: np.ndarray, solver: Solver, tolerance: float
) -> np.ndarray:
    """On many rows a Hessian costs tens of gradients. So fit a sample, carry its Hessian to the
    optimum by BFGS, and leave Newton's method one evaluation to confirm the result."""
    n, size = problem.n_rows, max(40 * theta.size, min(problem.n_rows // 32, 30_000))
    if (
        n * theta.size**2 < 2e7
        or 2 * size > n
        or problem.is_matrix_free
        or problem.levels
        or solver.max_steps is not None
    ):
        return theta
    pilot = run_newton(problem.on(rank.sample_rows(problem.blocks, size)), theta, 10, tolerance=0.1)
    if not is_proven(problem.model, problem.free, pilot):
        return theta
    if not problem.is_in_memory:  # reading a stream costs more than its Hessian
        return pilot.coef
    return run_newton(problem, pilot.coef, 25, 2 * tolerance, pilot.here.hessian).coef
