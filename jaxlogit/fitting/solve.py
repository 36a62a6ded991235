"""One fit, carried through to an estimate that can be trusted or a reason that there is none."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlogit.core import drivers, newton
from jaxlogit.core.curvature import Products
from jaxlogit.core.objective import Problem, approximate, row_derivatives
from jaxlogit.core.products import approximate_by_products
from jaxlogit.core.status import Status
from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import chosen_columns, is_sparse
from jaxlogit.fitting import rank
from jaxlogit.fitting.conditioning import rotate
from jaxlogit.fitting.model import Solver
from jaxlogit.fitting.problem import Setup
from jaxlogit.fitting.separation import Cone, find_cone
from jaxlogit.runtime import threads as batches
from jaxlogit.runtime.devices import fetch

FIRST_STEPS = 30  # an ordinary fit is done by now, and a separated one should not run on
WELL_CONDITIONED = 1e-8
CONFIRMED = 1e-7  # a last step this small leaves standard errors right to seven digits
_NEWTON = Solver()


class Estimate(NamedTuple):
    setup: Setup
    theta: np.ndarray
    value: float  # the smooth part of the objective
    hessian: np.ndarray | None  # its Hessian over θ; None for a wide problem
    status: Status
    n_steps: int
    cone: Cone | None = None  # the evidence, when the status is SEPARATED

    @property
    def coef(self) -> np.ndarray:
        """With zero for a redundant column, and a column for every softmax class."""
        return self.setup.basis.to_user(self.theta)


def estimate(
    setup: Setup,
    solver: Solver = _NEWTON,
    init: np.ndarray | None = None,
    known_finite: bool = False,
) -> Estimate:
    """Solve, and examine the data only if the solution is not its own proof.

    When Newton's step is tiny and the Hessian well conditioned, the residuals after that step keep
    their signs and are orthogonal to X, which rules out any separating direction.
    """
    budget = newton.MAX_STEPS if solver.max_steps is None else solver.max_steps
    theta = _first_guess(setup) if init is None else starting_point(setup, init)
    if solver.is_newton:
        ahead = _head_start(setup, theta, solver) if init is None else theta
        tolerance = solver.tol or (None if ahead is theta else CONFIRMED)
        found = run_newton(setup, ahead, min(budget, FIRST_STEPS), tolerance)
    else:
        found = _run_optax(setup, theta, solver)
    if is_certified(found) and solver.tol is None:
        return found

    spec = setup.spec
    if spec.can_separate and not known_finite:
        columns = spec.unpenalised & ~setup.aliased
        cone = find_cone(setup.blocks, spec.intercept, columns, spec.n_classes or 2)
        if cone.directions:
            return found._replace(status=Status.SEPARATED, cone=cone)
    if not solver.is_newton:
        return found
    found = _persist(found, budget, solver.tol)
    if solver.tol is None:
        return found
    # The last step was not negligible, so what was computed before it is out of date.
    here = approximate_at(found.setup, found.theta, order=0 if spec.is_wide else 2)
    return found._replace(value=float(here.value), hessian=here.hessian)


def _persist(found: Estimate, budget: int, tolerance: float | None) -> Estimate:
    """The estimate is finite, but the rows that carry the curvature are few or nearly collinear.

    So go on in coordinates that suit those rows, and renew them as the rows change.
    """
    for _ in range(max(8, budget // FIRST_STEPS)):
        steps = found.n_steps
        if is_certified(found) or steps >= budget or found.status == Status.NOT_FINITE:
            break
        setup = found.setup if found.setup.spec.is_wide else _rotated_to_curvature(found)
        theta = starting_point(setup, found.coef)
        found = run_newton(setup, theta, min(budget - steps, 2 * FIRST_STEPS), tolerance)
        found = found._replace(n_steps=steps + found.n_steps)
        if found.n_steps == steps:
            break
    return found


def is_certified(found: Estimate) -> bool:
    if found.status != Status.CONVERGED:
        return False
    if found.hessian is None:
        return int(found.setup.spec.unpenalised.sum()) <= found.setup.spec.intercept
    return bool(is_well_conditioned(found.setup, found.hessian))


def is_well_conditioned(setup: Setup, hessians: np.ndarray) -> np.ndarray:
    """For one Hessian or a stack, among the coefficients that no penalty holds in place."""
    loose = np.flatnonzero(setup.free & setup.spec.by_coefficient(setup.spec.unpenalised))
    if not len(loose):
        return np.ones(hessians.shape[:-2], bool)
    whole = len(loose) == hessians.shape[-1]
    sizes = np.linalg.eigvalsh(hessians if whole else hessians[..., loose[:, None], loose])
    # Columns have a size near 1, unless a far outlier escaped the sample that scaled them.
    return (sizes[..., 0] > WELL_CONDITIONED * sizes[..., -1]) & (sizes[..., -1] < 1e6)


def starting_point(setup: Setup, coef: np.ndarray) -> np.ndarray:
    """θ for the given coefficients, with zero for whatever is not free."""
    theta = setup.basis.from_user(np.where(setup.spec.by_coefficient(setup.aliased), 0, coef))
    if setup.spec.n_classes is not None:
        theta = theta - theta[:, :1] * setup.spec.shiftable[:, None]
    return theta * setup.free


def _first_guess(setup: Setup) -> np.ndarray:
    """The null model, with as much of any offset cancelled as the columns can."""
    spec, coef = setup.spec, np.zeros(setup.spec.shape)
    if spec.intercept and setup.outcomes.all():
        log_odds = np.log(setup.outcomes / setup.outcomes[0])
        coef[0] = log_odds if spec.n_classes else log_odds[1]
    if not setup.has_offset or spec.n_classes:
        return coef if setup.basis.rotation is None else starting_point(setup, coef)

    columns = spec.unpenalised & setup.free
    sample = rank.sample_rows(setup.blocks, 255 + 2 * int(columns.sum()))
    assert sample.offset is not None
    level = rank.middle(sample.offset) * spec.intercept
    coef[0] -= level
    guesses = [starting_point(setup, coef)]
    # An offset that saturates the loss leaves Newton's method nothing to steer by.
    if np.abs(sample.offset - level).max() < 10 or not columns.any():
        return guesses[0]
    center, scale = setup.basis.center[columns], setup.basis.scale[columns]
    scaled = (chosen_columns(sample.X, spec.intercept, columns) - center) / scale
    slopes = np.linalg.lstsq(scaled, level - sample.offset)[0] / scale
    coef[columns] += slopes
    coef[0] -= center @ slopes
    guesses.append(starting_point(setup, coef))
    return min(guesses, key=lambda t: np.nan_to_num(approximate_at(setup, t, 0).value, nan=np.inf))


def run_newton(
    setup: Setup,
    theta: Any,
    max_steps: int,
    tolerance: float | None = None,
    hessian: np.ndarray | None = None,
) -> Estimate:
    """Given a `hessian`, it is kept current by BFGS and never computed again."""
    if setup.is_compiled:
        end = _newton_compiled(setup.problem, theta, max_steps, tolerance, hessian)
    elif setup.spec.is_wide:
        evaluate = functools.partial(approximate_by_products, setup.problem)
        unused = Products.identity(theta.size)
        state = newton.minimize(evaluate, setup.problem, theta, max_steps, tolerance, unused)
        end = (state.estimate, state.here.value, None, state.status, state.n_steps)
    else:
        with batches.serial_blas():
            end = newton_summary(setup.problem, theta, max_steps, tolerance, hessian)
    return _as_estimate(setup, end)


def newton_summary(
    problem: Problem, theta: Any, max_steps: Any, tolerance: Any, hessian: Any
) -> tuple:
    evaluate = functools.partial(approximate, problem, order=2 if hessian is None else 1)
    end = newton.minimize(evaluate, problem, theta, max_steps, tolerance, hessian)
    return end.estimate, end.here.value, end.here.hessian, end.status, end.n_steps


_newton_compiled = jax.jit(newton_summary)
_approximate_compiled = jax.jit(approximate, static_argnames="order")


def approximate_at(setup: Setup, theta: Any, order: int, penalised: bool = True) -> Any:
    problem = setup.problem if penalised else setup.problem._replace(penalty=None)
    return fetch(
        (_approximate_compiled if setup.is_compiled else approximate)(problem, theta, order)
    )


def _as_estimate(setup: Setup, end: tuple) -> Estimate:
    theta, value, hessian, status, n_steps = fetch(end)
    return Estimate(setup, theta, float(value), hessian, Status(int(status)), int(n_steps))


def _head_start(setup: Setup, theta: np.ndarray, solver: Solver) -> np.ndarray:
    """On many rows a Hessian costs tens of gradients. So fit a sample, carry its Hessian to the
    optimum by BFGS, and leave Newton's method one evaluation to confirm the result."""
    size = max(40 * theta.size, min(setup.n_rows // 32, 30_000))
    cheap = setup.n_rows * theta.size**2 < 2e7
    if cheap or 2 * size > setup.n_rows or setup.spec.is_wide or solver.max_steps is not None:
        return theta
    block = rank.sample_rows(setup.blocks, size)
    sample = replace(setup.on(block), devices=None)
    pilot = run_newton(sample, theta, 10, tolerance=0.1)
    if not is_certified(pilot):
        return theta
    if not isinstance(setup.blocks, tuple):  # reading a stream costs more than its Hessian
        return pilot.theta
    return run_newton(setup, pilot.theta, 25, 2 * CONFIRMED, pilot.hessian).theta


def _run_optax(setup: Setup, theta: np.ndarray, solver: Solver) -> Estimate:
    problem = setup.problem if setup.is_compiled else setup.whole()
    options = (solver.max_steps, solver.tol, solver.seed, setup.n_rows)
    theta, status, n_steps = fetch(
        drivers.minimize(problem, theta, *options, solver.method, solver.batch_size)
    )
    here = _approximate_compiled(problem, theta, 2)
    return _as_estimate(setup, (theta, here.value, here.hessian, status, n_steps))


def _rotated_to_curvature(found: Estimate) -> Setup:
    setup = found.setup

    def curvature(block: Block) -> np.ndarray:
        dense = block._replace(X=block.X.toarray()) if is_sparse(block.X) else block
        (rows,) = setup.on(dense).whole().blocks
        z = rows.X.times(found.theta)
        W = np.abs(row_derivatives(setup.problem.loss, z, *rows[1:], 2).hessian)[: len(block.y)]
        return 1e-300 + (W if W.ndim == 1 else np.trace(W, axis1=1, axis2=2))

    basis, scale = rotate(
        setup.spec, setup.blocks, setup.basis, setup.aliased, setup.spread, curvature
    )
    return replace(setup, basis=basis, scale=scale)
