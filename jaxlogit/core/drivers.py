"""The compiled programs that run a solver on a `Problem`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxlogit.core import first_order, losses, newton
from jaxlogit.core.implicit import as_solution
from jaxlogit.core.penalties import Firth
from jaxlogit.core.problem import Problem, approximate, l1_value, row_derivatives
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
        doubtful = (status == Status.CONVERGED.value) & _rests_on_rounding(frozen, coef)
        status = jnp.where(doubtful, jnp.int32(Status.SINGULAR), status)
    coef = as_solution(problem, coef, status == Status.CONVERGED.value)
    return Solution(coef if axes is None else axes.times(coef), status, n_steps)


def _rests_on_rounding(problem: Problem, coef: Array) -> Array:
    """Whether the minimum is undetermined without the rows whose derivatives are rounding error.

    Far out, a plainly written loss has a slope of exactly zero, which would pass for convergence.
    """
    (rows,) = problem.blocks
    ones = jnp.ones_like(rows.weights)
    unit = row_derivatives(problem.loss, rows.X.times(coef), rows.y, ones, rows.offset, 2)
    sizes = sum(jnp.abs(part).reshape(len(ones), -1).max(axis=1) for part in unit[1:])
    weights = jnp.where(sizes > 8 * jnp.finfo(coef.dtype).eps, rows.weights, 0)
    rest = problem._replace(blocks=(rows._replace(weights=weights),))
    return ~newton.direction(coef, approximate(rest, coef), rest)[1]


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
