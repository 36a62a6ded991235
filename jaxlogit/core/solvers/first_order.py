"""One loop for every optax optimizer, on all rows or on minibatches."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.core.control import choose
from jaxlogit.core.objective import Objective, expand
from jaxlogit.core.solvers import newton
from jaxlogit.core.solvers.saddles import off_a_saddle
from jaxlogit.core.status import RUNNING, Status, first_that_holds

MAX_STEPS = 20_000


class Minibatches(NamedTuple):
    size: int
    n_rows: Any  # rows from here on are padding
    key: Array


class Progress(NamedTuple):
    coef: Array
    memory: Any  # the optimizer's own
    n_steps: Array
    anchor: Array  # for minibatches: a recent point, and the gradient of all rows there
    anchor_gradient: Array


def start(optimizer: Any, coef: Array) -> Progress:
    memory = jax.tree.map(lambda a: jnp.asarray(a, jnp.result_type(a)), optimizer.init(coef))
    return Progress(coef, memory, jnp.int32(0), coef, jnp.zeros_like(coef))


def advance(
    optimizer: Any, objective: Objective, state: Progress, batches: Minibatches | None
) -> Progress:
    """One update."""
    import optax  # slow to load, and Newton's method never needs it

    bias = jnp.zeros_like(state.coef)
    if batches is not None:
        state, objective, bias = _draw_batch(objective, state, batches)

    def value_fn(coef: Array) -> Array:
        return expand(objective, coef, order=0).value - jnp.sum(bias * coef)

    value, gradient = jax.value_and_grad(value_fn)(state.coef)
    gradient = jnp.where(objective.free, gradient, 0)
    # Line searches, as in optax.lbfgs, need the extra arguments. The wrapper lets others drop them.
    update = optax.with_extra_args_support(optimizer).update
    with jax.numpy_dtype_promotion("standard"):  # optax mixes its step counts with floats
        updates, memory = update(
            gradient, state.memory, state.coef, value=value, grad=gradient, value_fn=value_fn
        )
    coef = jnp.where(objective.free, state.coef + jnp.asarray(updates), state.coef)
    return state._replace(coef=coef, memory=memory, n_steps=state.n_steps + 1)


def minimize(
    optimizer: Any,
    objective: Objective,
    coef: Array,
    max_steps: Any,
    tolerance: Any = None,
    batches: Minibatches | None = None,
) -> newton.State:
    """Run until Newton's step says that the minimum is near. That step is not taken."""
    tolerance = jnp.finfo(coef.dtype).eps ** 0.45 if tolerance is None else tolerance
    # A Hessian costs about as much as one gradient for each coefficient.
    between_checks = max(10, coef.size) * (1 if batches is None else _epoch(batches))

    def run_and_check(carry: tuple[Progress, newton.State]) -> tuple[Progress, newton.State]:
        stop = jnp.minimum(carry[0].n_steps + between_checks, max_steps)

        def step(inner: tuple[Progress, Array]) -> tuple[Progress, Array]:
            # L-BFGS divides zero by zero once it has converged: keep the last finite point.
            after = advance(optimizer, objective, inner[0], batches)
            finite = jnp.all(jnp.isfinite(after.coef))
            return choose(finite, after, inner[0]), finite

        state, finite = jax.lax.while_loop(
            lambda inner: inner[1] & (inner[0].n_steps < stop), step, (carry[0], jnp.bool_(True))
        )
        here = expand(objective, state.coef)
        remaining, trusted = newton.direction(state.coef, here, objective)
        arrived = newton.measure(remaining, state.coef, objective.scale)[0] <= tolerance
        status = first_that_holds(
            (~jnp.isfinite(here.value), Status.NOT_FINITE),
            (arrived & trusted, Status.CONVERGED),
            (~finite, Status.NOT_FINITE),
            (state.n_steps >= max_steps, Status.MAX_STEPS),
        )
        ahead = jnp.where(status == Status.CONVERGED.value, 0, remaining)
        end = carry[1]._replace(
            point=state.coef, here=here, step=ahead, n_steps=state.n_steps, status=status
        )
        # No optimizer leaves a saddle by its gradient alone, and a nudge is all that it needs.
        downhill = -here.gradient / objective.scale**2
        away = off_a_saddle(state.coef, downhill, trusted, here.hessian, objective) - downhill
        return state._replace(coef=state.coef + 0.1 * away), end

    first = (start(optimizer, coef), newton.start(coef))
    return jax.lax.while_loop(lambda carry: carry[1].status == RUNNING, run_and_check, first)[1]


def _epoch(batches: Minibatches) -> Array:
    return jnp.int32((batches.n_rows + batches.size - 1) // batches.size)


def _draw_batch(
    objective: Objective, state: Progress, batches: Minibatches
) -> tuple[Progress, Objective, Array]:
    """Random rows, and their gradient's error at an anchor that moves once an epoch.

    Subtracting that error (SVRG; Johnson and Zhang, 2013) makes the noise vanish at the optimum,
    so a constant learning rate reaches the estimate and does not hover around it.
    """
    anchor, anchor_gradient = jax.lax.cond(
        state.n_steps % _epoch(batches) == 0,
        lambda: (state.coef, expand(objective, state.coef, order=1).gradient),
        lambda: (state.anchor, state.anchor_gradient),
    )
    key = jax.random.fold_in(batches.key, state.n_steps)
    chosen = jax.random.randint(key, (batches.size,), 0, jnp.int32(batches.n_rows), jnp.int32)
    (rows,) = objective.blocks
    share = batches.size / jnp.asarray(batches.n_rows, state.coef.dtype)
    batch = objective._replace(
        blocks=(jax.tree.map(lambda a: a[..., chosen], rows),), total=objective.total * share
    )
    bias = expand(batch, anchor, order=1).gradient - anchor_gradient
    return state._replace(anchor=anchor, anchor_gradient=anchor_gradient), batch, bias
