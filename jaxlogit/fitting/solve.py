"""The one driver: from a problem to a minimum that can be trusted, or the reason there is none.

Every model climbs the same ladder, and leaves it as soon as it has an answer:

1. Take Newton's steps. An ordinary fit ends here, since its last step proves the minimum finite.
   Under Firth's penalty, extreme rows call for other starts too.
2. Where it applies, run the exact test for separation.
3. If the loss may level off in other ways, run on, and see whether it has gone flat.
4. The estimate is finite, but hard to reach. Go on, in coordinates that suit its curvature.
5. If that fails too, look for a valley that explains why.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
from scipy.sparse import csr_array

from jaxlogit.core import drivers
from jaxlogit.core.drivers import Solver
from jaxlogit.core.penalties import Ridge
from jaxlogit.core.solvers import newton
from jaxlogit.core.solvers.matrix_free import TooManyProducts
from jaxlogit.core.status import Status
from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import Blocks, is_sparse
from jaxlogit.data.matrices import ArrayDesign
from jaxlogit.families.lookup import family_of
from jaxlogit.fitting import method
from jaxlogit.fitting.factored import diverging_levels
from jaxlogit.fitting.firth_optima import better_optima
from jaxlogit.fitting.limits import Recession
from jaxlogit.fitting.method import CONFIRMED, FIRST_STEPS, PATIENCE, WITHOUT_ERRORS
from jaxlogit.fitting.model import Model
from jaxlogit.fitting.node_ladder import (
    separated_despite_few_nodes,
    with_enough_nodes,
    with_several_factors,
)
from jaxlogit.fitting.problem import Problem, set_up
from jaxlogit.fitting.pursuit import continued, pursued
from jaxlogit.fitting.separation import Cone, cone_of_single_classes, find_cone
from jaxlogit.fitting.smoothing import with_chosen_scales
from jaxlogit.fitting.solved import Solved
from jaxlogit.fitting.starts import (
    discriminant,
    first_guess,
    first_stage,
    head_start,
    rough_hessian,
    with_fewer_trials,
)
from jaxlogit.runtime.devices import fetch
from jaxlogit.runtime.threads import serial_blas
from jaxlogit.runtime.tiles import run_whole

_NEWTON = Solver()


def solve_model(
    model: Model,
    blocks: Blocks,
    solver: Solver = _NEWTON,
    init: np.ndarray | None = None,
    devices: Sequence[Any] | None = None,
    will_refit: bool = True,
) -> Solved:
    """`solve`, from the rows. A ridge first tries to do without a Hessian."""
    quick = None if devices else solve_mild_ridge(model, blocks, solver, init, will_refit)
    return quick or solve(set_up(model, blocks), solver, init, devices=devices)


def solve(
    problem: Problem,
    solver: Solver = _NEWTON,
    init: np.ndarray | None = None,
    known_finite: bool = False,
    devices: Sequence[Any] | None = None,
) -> Solved:
    """Solve, and examine the data only if the solution is not its own proof."""
    if any(smooth.scale is None for smooth in problem.model.smooths):
        return _smoothed(problem, solver, init)
    budget = newton.MAX_STEPS if solver.max_steps is None else solver.max_steps
    start = first_guess(problem) if init is None else problem.start_at(init)
    if problem.nodes and not known_finite and (separated := _separated_by_terms(problem, start)):
        return separated
    if problem.model.family.structure.has_several_factors:
        return with_several_factors(problem, start, budget, solver.tol)
    if problem.nodes and init is None:
        start = with_fewer_trials(problem, start)
    if problem.refined() is not None:
        return with_enough_nodes(problem, start, budget)
    if problem.nodes and (separated := separated_despite_few_nodes(problem, start, budget)):
        return separated

    solved = Solved(problem, _first_steps(problem, start, solver, init is None, devices))
    if problem.model.is_firth and solver.is_newton and solver.max_steps is None:
        solved = _at_the_best_optimum(solved, solver.tol)
    if _tests_single_classes(problem) and not (solver.tol is None and solved.is_proven):
        if not known_finite and (found := _separated_classes(problem)):
            return solved._replace(evidence=found)
        if solver.is_newton:
            solved = continued(solved, problem, min(budget, FIRST_STEPS), solver.tol)
    if solver.tol is None and solved.is_proven:
        return solved
    if problem.model.can_separate and not known_finite and (found := _exact_test(solved)):
        return solved._replace(evidence=found)
    if not solver.is_newton:
        return solved
    solved = pursued(solved, start, budget, solver.tol)
    if solver.tol is None or solved.evidence:
        return solved
    # The last step was not negligible, so the objective has not been seen where it ended.
    here, theta = solved.problem.expand(solved.theta), solved.theta
    return solved._replace(end=solved.end._replace(point=theta, here=here, step=0 * theta))


def _smoothed(problem: Problem, solver: Solver, init: np.ndarray | None) -> Solved:
    """Whether there is an estimate does not depend on the scales, so any will do to find out."""
    smooths = tuple(smooth._replace(scale=1.0) for smooth in problem.model.smooths)
    pilot = solve(replace(problem, model=replace(problem.model, smooths=smooths)), solver, init)
    if pilot.status:
        return pilot
    with serial_blas():
        model, coef = with_chosen_scales(pilot.problem, pilot.theta)
    return solve(set_up(model, problem.blocks), solver, coef)


def _first_steps(
    problem: Problem,
    theta: np.ndarray,
    solver: Solver,
    may_improve_start: bool,
    devices: Sequence[Any] | None,
) -> newton.State:
    model, chosen = problem.model, problem.method
    # Whoever limits the steps means to count them all.
    takes_shortcuts = may_improve_start and solver.is_newton and solver.max_steps is None
    if takes_shortcuts and chosen.starts_at_discriminant:
        theta = discriminant(problem.objective, theta)
    if may_improve_start and model.layout.second_stage is not None:
        theta = first_stage(problem, theta, model.layout.second_stage)
    pauses = _tests_single_classes(problem) and model.penalty is None
    steps = method.STEPS_BEFORE_CLASSES if pauses else FIRST_STEPS
    steps = steps if solver.max_steps is None else min(solver.max_steps, steps)

    if chosen.is_traceable:
        devices = devices or method.accelerator(problem.n_rows, model.size, model.size)
    if devices or not solver.is_newton:
        solver = solver._replace(max_steps=steps) if solver.is_newton else solver
        objective = problem.traceable(devices)
        return fetch(run_whole(drivers.minimize, objective, theta, solver, problem.n_rows))

    # Along a curved valley, a point that is merely near the floor seems to have curvature.
    is_rough = model.is_shrunk and model.is_convex
    enough = WITHOUT_ERRORS if is_rough else CONFIRMED
    ahead = head_start(problem, theta, enough) if takes_shortcuts and chosen.pilot_rows else None
    tolerance = solver.tol or (enough if is_rough or ahead is not None else None)
    return problem.minimize(theta if ahead is None else ahead, steps, tolerance)


def _at_the_best_optimum(solved: Solved, tolerance: float | None) -> Solved:
    problem, values = solved.problem, np.array([solved.end.here.value])
    (is_bettered,), (theta,) = better_optima(
        problem.objective, solved.theta[None], values, problem.minimize_batch
    )
    if not is_bettered:
        return solved
    end = problem.minimize(theta, FIRST_STEPS, tolerance)
    return Solved(problem, end._replace(n_steps=solved.end.n_steps + end.n_steps))


def _exact_test(solved: Solved) -> Cone | Recession | None:
    problem, model = solved.problem, solved.problem.model
    # A level with one outcome proves separation, where the whole test would take minutes.
    if problem.method.levels and model.is_loss_alone:
        direction = diverging_levels(problem.block, problem.method.levels, model.intercept)
        if direction.any() and not direction[model.is_fixed].any():
            return Recession.along(solved.coef, direction)
    columns = model.loose_columns & ~problem.aliased
    cone = find_cone(problem.blocks, model.intercept, columns, model.family.n_outcomes)
    return cone if cone.directions else None


def _tests_single_classes(problem: Problem) -> bool:
    model = problem.model
    return method.has_many_classes(model) and model.can_separate and problem.is_in_memory


def _separated_classes(problem: Problem) -> Cone | None:
    """One class that is separated from very many others is a proof, and far quicker to find."""
    model, columns = problem.model, problem.model.loose_columns & ~problem.aliased
    cone = cone_of_single_classes(problem.block, model.intercept, columns, model.family.n_outcomes)
    return cone if cone.directions else None


def _separated_by_terms(problem: Problem, start: np.ndarray) -> Solved | None:
    """Terms that diverge without any random effects do so with them too.

    A plain fit finds them at once, where the quadrature would follow them for a hundred steps.
    """
    model, block = problem.model, problem.block
    is_main = np.arange(model.width) < model.family.n_main
    columns = np.flatnonzero(model.loose_columns & ~problem.aliased & is_main)
    slopes = columns[columns >= model.intercept] - model.intercept
    if not (len(slopes) and isinstance(model.family.given, str)):
        return None
    X, design = block.X[:, slopes], ArrayDesign(len(slopes), len(slopes) < len(columns))
    plain = Model(family_of("logistic").on(design), design, np.ones(len(columns), bool))
    rows = Block(csr_array(X) if method.is_better_sparse(X) else X, block.y, weights=block.weights)
    if (found := solve(set_up(plain, (rows,))).evidence) is None:
        return None
    diverges = np.zeros(model.size)  # which of them do is all that the refusal needs
    if isinstance(found, Cone):
        diverges[columns[found.span.leveller.columns]] = found.unbounded
    else:
        diverges[columns] = found.direction
    return Solved(problem, newton.start(start), Recession.along(0 * start, diverges))


def solve_mild_ridge(
    model: Model,
    blocks: Blocks,
    solver: Solver = _NEWTON,
    init: np.ndarray | None = None,
    will_refit: bool = True,
) -> Solved | None:
    """A ridge without any Hessian. None if it is too stiff for that, or a Hessian is cheap.

    Refits go by conjugate gradients if this solve did, so it must then show that they can.
    """
    is_default = solver.is_newton and solver.tol is None
    is_default = is_default and (solver.max_steps is None or solver.max_steps >= PATIENCE)
    if not (is_default and model.is_ridge and isinstance(blocks, tuple)):
        return None
    X = blocks[0].X
    usual = method.choose(model, blocks, X.shape[0])
    by_secants = usual.uses_secants and model.family.n_predictors > 1 and not is_sparse(X)
    if not usual.tries_matrix_free or (by_secants and will_refit):
        return None
    problem = set_up(model, blocks, is_mild_ridge=True)
    strength = cast(Ridge, problem.objective.penalty).strength
    if problem.scaling.needs_a_copy or not problem.outcomes.all() or method.is_faint(strength):
        return None

    theta = first_guess(problem) if init is None else problem.start_at(init)
    if by_secants:
        theta = problem.minimize(theta, 10, 0.03, hessian=rough_hessian(problem, theta)).coef
        tolerance = method.share_seen(strength) * CONFIRMED
        end = problem.minimize(theta, 60, tolerance, hessian=rough_hessian(problem, theta))
    else:
        most = method.ridge_allowance(model, X, will_refit)
        try:
            end = problem.minimize(theta, FIRST_STEPS, most_products=most)
        except TooManyProducts:
            return None
    return None if end.status else Solved(problem, end)


def set_up_again(model: Model, blocks: Blocks, nodes: int | None) -> Problem:
    """The problem of a stored fit, whose quadrature had that many nodes."""
    quick = solve_mild_ridge(model, blocks)
    return quick.problem if quick else replace(set_up(model, blocks), nodes=nodes)


def standing_at(problem: Problem, coef: np.ndarray) -> Solved:
    """The objective around a known estimate, in coordinates that suit its curvature."""

    def evaluated(problem: Problem) -> Solved:
        theta, status = problem.start_at(coef, exactly=True), np.int32(Status.CONVERGED)
        end = newton.start(theta)._replace(here=problem.expand(theta), status=status)
        return Solved(problem, end)

    solved = evaluated(problem)
    if solved.is_proven or not problem.method.can_rotate:
        return solved
    return evaluated(problem.rotated_to_curvature(solved.theta))
