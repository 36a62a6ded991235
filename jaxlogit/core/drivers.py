"""A whole solve as one traced program, for `jl.core`, optax and devices."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.core.autodiff import row_derivatives
from jaxlogit.core.firth import Jeffreys
from jaxlogit.core.implicit import as_solution
from jaxlogit.core.kinks import with_kink_named
from jaxlogit.core.objective import Objective, expand, l1_value
from jaxlogit.core.solvers import first_order, newton
from jaxlogit.core.status import RUNNING, Status
from jaxlogit.core.units.rows import Rows
from jaxlogit.core.whitening import for_each_predictor, whiten


class Solution(NamedTuple):
    coef: Array
    status: Array
    n_steps: Array


class Trace(NamedTuple):
    """Entry k is the state after k steps, so entry 0 is the start."""

    coef: Array
    loss: Array


@jax.tree_util.register_pytree_node_class
class Solver(NamedTuple):
    method: Any = "newton"  # or an optax optimizer
    batch_size: int | None = None
    max_steps: Any = None
    tol: Any = None
    seed: Any = 0

    @property
    def is_newton(self) -> bool:
        return isinstance(self.method, str)

    def tree_flatten(self) -> tuple:
        """The numbers can change without compiling."""
        return (self.max_steps, self.tol, self.seed), (self.method, self.batch_size)

    @classmethod
    def tree_unflatten(cls, static: tuple, numbers: tuple) -> "Solver":
        return cls(*static, *numbers)

    def why_not(self, has_l1: bool, has_firth: bool) -> str | None:
        """The reason that these options do not go together, if there is one."""
        method, batch_size = self.method, self.batch_size
        if isinstance(method, str) and method == "newton":
            if batch_size is not None:
                return "batch_size needs an optax solver: Newton's method uses every row."
        elif not (hasattr(method, "init") and hasattr(method, "update")):
            wanted = "'newton' or an optax optimizer like optax.lbfgs()"
            return f"solver must be {wanted}, not {method!r}."
        elif has_l1:
            return "An L1 penalty needs solver='newton': optax cannot reach exact zeros."
        elif batch_size is not None and has_firth:
            return "Firth's penalty needs every row at each step: leave out batch_size."
        elif batch_size is not None and batch_size < 1:
            return f"batch_size must be at least 1, not {batch_size}."
        return None


def minimize(objective: Objective, start: Array, solver: Solver, n_rows: Any) -> newton.State:
    """Rows from `n_rows` on are padding."""
    max_steps = solver.max_steps
    if solver.is_newton:
        steps = newton.MAX_STEPS if max_steps is None else max_steps
        return newton.minimize(objective, start, steps, solver.tol)
    batches = _batches(objective, solver, n_rows)
    if max_steps is None:
        max_steps = first_order.MAX_STEPS * (1 if batches is None else 10)
    return first_order.minimize(solver.method, objective, start, max_steps, solver.tol, batches)


def solve(objective: Objective, start: Array, solver: Solver, is_custom: bool) -> Solution:
    """`minimize`, in coordinates that suit it, with the derivatives of the minimum."""
    axes = None
    # A learning rate and a penalty both refer to the caller's coordinates.
    invariant = objective.l1 is None and isinstance(objective.penalty, Jeffreys | None)
    if solver.is_newton and invariant and isinstance(next(iter(objective.blocks)), Rows):
        objective, start, axes = whiten(objective, start)
    frozen, start = jax.lax.stop_gradient((objective, start))
    end = minimize(frozen, start, solver, _n_rows(objective))
    status = with_kink_named(frozen, end)
    if is_custom:
        doubtful = (status == Status.CONVERGED.value) & _needs_flat_rows(frozen, end.coef, solver)
        status = jnp.where(doubtful, jnp.int32(Status.SINGULAR), status)
    coef = as_solution(objective, end.coef, status == Status.CONVERGED.value)
    return Solution(coef if axes is None else for_each_predictor(axes, coef), status, end.n_steps)


def _needs_flat_rows(objective: Objective, coef: Array, solver: Solver) -> Array:
    """Whether `coef` is no minimum without the rows whose slope is rounding error.

    Far out, a plainly written loss has a slope of exactly zero and a meaningless curvature, which
    together would pass for convergence.
    """
    (rows,) = objective.blocks
    z, eps = rows.predictors(coef), jnp.finfo(coef.dtype).eps

    def slopes(z: Array) -> Array:
        return jnp.abs(row_derivatives(objective.loss, z, rows.y, 1).gradient).max(axis=0)

    # A row that is fitted exactly has no slope either, but unlike a flat one it has some nearby.
    nudge = jnp.linspace(0.5, 0, len(z), dtype=z.dtype)[:, None]
    weights = jnp.where(slopes(z) + slopes(z + nudge) > 8 * eps, rows.weights, 0)
    rest = objective._replace(blocks=(rows._replace(weights=weights),))
    step, trusted = newton.direction(coef, expand(rest, coef), rest)
    near = eps**0.25 + (0 if solver.tol is None else solver.tol)
    size, _ = newton.measure(step, coef, objective.scale)
    return ~(trusted & (size <= near))


def trace(objective: Objective, start: Array, solver: Solver, steps: int) -> Trace:
    def newton_step(state: newton.State) -> newton.State:
        def attempt(s: newton.State) -> newton.State:
            return newton.advance(s, s.trial, expand(objective, s.trial), objective, steps + 1, 0.0)

        def unmoved(s: newton.State) -> Array:
            return (s.status == RUNNING) & (s.n_steps == state.n_steps)

        return jax.lax.while_loop(unmoved, attempt, state)

    batches = _batches(objective, solver, _n_rows(objective))
    # Plain descent needs no softmax class held at zero, since it never inverts a Hessian.
    loose = objective._replace(free=jnp.ones_like(objective.free))

    def record(state: Any, _: None) -> tuple[Any, Trace]:
        if solver.is_newton:
            return newton_step(state), Trace(state.point, value(objective, state.point))
        after = first_order.advance(solver.method, loose, state, batches)
        return after, Trace(state.coef, value(objective, state.coef))

    if solver.is_newton:
        first = newton_step(newton.start(start))
    else:
        first = first_order.start(solver.method, start)
    return jax.lax.scan(record, first, length=steps + 1)[1]


def value(objective: Objective, coef: Array) -> Array:
    return expand(objective, coef, order=0).value + l1_value(objective.l1, coef)


def _n_rows(objective: Objective) -> int:
    return sum(len(rows.weights) for rows in objective.blocks if isinstance(rows, Rows))


def _batches(objective: Objective, solver: Solver, n_rows: Any) -> first_order.Minibatches | None:
    if solver.batch_size is None or solver.batch_size >= _n_rows(objective):
        return None
    return first_order.Minibatches(solver.batch_size, n_rows, jax.random.key(solver.seed))
