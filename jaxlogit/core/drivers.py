"""The compiled programs that run a solver on a `Problem`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxlogit.core import first_order, losses, newton
from jaxlogit.core.implicit import as_solution
from jaxlogit.core.objective import Problem, approximate, l1_value, row_derivatives
from jaxlogit.core.penalties import Firth
from jaxlogit.core.status import RUNNING, Status
from jaxlogit.core.whitening import whiten


class Solution(NamedTuple):
    coef: Array
    status: Array
    n_steps: Array


class Trace(NamedTuple):
    """Entry k is the state after k steps, so entry 0 is the start."""

    coef: Array
    loss: Array


@functools.partial(jax.jit, static_argnames=("solver", "batch_size"))
def solve(
    problem: Problem,
    start: Array,
    max_steps: int | None,
    tol: float | None,
    seed: int,
    solver: Any,
    batch_size: int | None,
) -> Solution:
    axes = None
    # A learning rate and a penalty both refer to the caller's coordinates.
    if isinstance(solver, str) and problem.l1 is None and problem.penalty in (None, Firth()):
        problem, start, axes = whiten(problem, start)
    frozen, start = jax.lax.stop_gradient((problem, start))
    options = (max_steps, tol, seed, _n_rows(problem), solver, batch_size)
    coef, status, n_steps = minimize(frozen, start, *options)
    if getattr(problem.loss, "func", None) not in losses.BY_NAME.values():
        doubtful = (status == Status.CONVERGED.value) & _rests_on_rounding(frozen, coef, tol)
        status = jnp.where(doubtful, jnp.int32(Status.SINGULAR), status)
    coef = as_solution(problem, coef, status == Status.CONVERGED.value)
    return Solution(coef if axes is None else axes.times(coef), status, n_steps)


def _rests_on_rounding(problem: Problem, coef: Array, tol: float | None) -> Array:
    """Whether `coef` is no minimum without the rows whose slope is rounding error.

    Far out, a plainly written loss has a slope of exactly zero and a meaningless curvature, which
    together would pass for convergence.
    """
    (rows,) = problem.blocks
    z, ones = rows.X.times(coef), jnp.ones_like(rows.weights)

    def slopes(z: Array) -> Array:
        gradient = row_derivatives(problem.loss, z, rows.y, ones, rows.offset, 1).gradient
        return jnp.abs(gradient).reshape(len(z), -1).max(axis=1)

    # A row that is fitted exactly has no slope either, but unlike a flat one it has some nearby.
    nudge = jnp.linspace(0.5, 0, z[0].size, dtype=z.dtype).reshape(z[:1].shape)
    informative = slopes(z) + slopes(z + nudge) > 8 * jnp.finfo(z.dtype).eps
    weights = jnp.where(informative, rows.weights, 0)
    rest = problem._replace(blocks=(rows._replace(weights=weights),))
    step, trusted = newton.direction(coef, approximate(rest, coef), rest)
    near = jnp.finfo(z.dtype).eps ** 0.25 + (0 if tol is None else tol)
    return ~(trusted & (newton.relative_size(step, coef, problem.scale) <= near))


@functools.partial(jax.jit, static_argnames=("solver", "batch_size"))
def minimize(
    problem: Problem,
    start: Array,
    max_steps: int | None,
    tol: float | None,
    seed: int,
    n_rows: int,
    solver: Any,
    batch_size: int | None,
) -> Solution:
    if isinstance(solver, str):
        steps = newton.MAX_STEPS if max_steps is None else max_steps
        end = newton.minimize(functools.partial(approximate, problem), problem, start, steps, tol)
        return Solution(end.estimate, end.status, end.n_steps)
    batches = _batches(problem, batch_size, n_rows, seed)
    if max_steps is None:
        max_steps = first_order.MAX_STEPS * (1 if batches is None else 10)
    return Solution(*first_order.minimize(solver, problem, start, max_steps, tol, batches))


@functools.partial(jax.jit, static_argnames=("solver", "batch_size", "steps"))
def trace(
    problem: Problem,
    start: Array,
    seed: int,
    solver: Any,
    batch_size: int | None,
    steps: int,
) -> Trace:
    def newton_step(state: newton.State) -> newton.State:
        def attempt(s: newton.State) -> newton.State:
            return newton.advance(s, approximate(problem, s.trial), problem, steps + 1, 0.0)

        def unmoved(s: newton.State) -> Array:
            return (s.status == RUNNING) & (s.n_steps == state.n_steps)

        return jax.lax.while_loop(unmoved, attempt, state)

    if isinstance(solver, str):
        first, step = newton_step(newton.start(start)), newton_step
    else:
        batches = _batches(problem, batch_size, _n_rows(problem), seed)
        first = first_order.start(solver, start)
        # Plain descent needs no softmax class held at zero, since it never inverts a Hessian.
        problem = problem._replace(free=jnp.ones_like(problem.free))
        step = functools.partial(first_order.advance, solver, problem, batches=batches)

    def record(state: Any, _: None) -> tuple[Any, Trace]:
        return step(state), Trace(state.coef, value(problem, state.coef))

    return jax.lax.scan(record, first, length=steps + 1)[1]


def value(problem: Problem, coef: Array) -> Array:
    return approximate(problem, coef, order=0).value + l1_value(problem.l1, coef)


def _n_rows(problem: Problem) -> int:
    return sum(len(rows.y) for rows in problem.blocks)


def _batches(
    problem: Problem, size: int | None, n_rows: int, seed: int
) -> first_order.Minibatches | None:
    if size is None or size >= _n_rows(problem):
        return None
    return first_order.Minibatches(size, n_rows, jax.random.key(seed))
