"""Newton's method. For the logistic loss it is iteratively reweighted least squares (IRLS).

At each point, solve H·d = −g and try b + d. If the objective has not fallen, halve the step:
the full one can overshoot and diverge even where a finite minimum exists.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxlogit.core import curvature, proximal
from jaxlogit.core.control import choose, repeat
from jaxlogit.core.objective import Problem, Quadratic, l1_value
from jaxlogit.core.status import RUNNING, Status, first_that_holds

MAX_STEPS = 200


class State(NamedTuple):
    coef: Array  # the best point so far
    here: Quadratic  # the objective around it
    step: Array  # Newton's step from it
    length: Array  # the fraction of that step to try next
    n_steps: Array
    status: Array

    @property
    def trial(self) -> Array:
        return self.coef + self.length * self.step

    @property
    def estimate(self) -> Array:
        """The last step is free, and doubles the number of correct digits."""
        return jnp.where(self.status == Status.CONVERGED, self.coef + self.step, self.coef)


def minimize(
    evaluate: Callable[[Array], Quadratic],
    problem: Problem,
    coef: Array,
    max_steps: Any = MAX_STEPS,
    tolerance: Any = None,
    hessian: Any = None,
) -> State:
    """Run to the end. If `evaluate` gives no Hessian, BFGS updates keep `hessian` current."""
    geometry = problem._replace(blocks=(), loss=None, penalty=None)
    run = advance if isinstance(hessian, curvature.Products) else _advance_compiled

    def step(state: State) -> State:
        return run(state, evaluate(state.trial), geometry, max_steps, tolerance)

    return repeat(lambda state: state.status == RUNNING, step, start(coef, hessian))


def start(coef: Array, hessian: Any = None) -> State:
    coef = jnp.asarray(coef)
    hessian = jnp.zeros((coef.size, coef.size), coef.dtype) if hessian is None else hessian
    nowhere = Quadratic(jnp.full((), jnp.inf, coef.dtype), jnp.zeros_like(coef), hessian)
    one = jnp.ones((), coef.dtype)
    return State(coef, nowhere, jnp.zeros_like(coef), one, jnp.int32(-1), jnp.int32(RUNNING))


def advance(
    state: State, there: Quadratic, problem: Problem, max_steps: Any, tolerance: Any
) -> State:
    """Move to the trial point or shorten the step, given the objective `there`."""
    if there.hessian is None:
        moved, change = state.trial - state.coef, there.gradient - state.here.gradient
        updated = curvature.secant_update(state.here.hessian, moved.ravel(), change.ravel())
        there = there._replace(hessian=updated)

    accepted = (state.n_steps < 0) | _is_better(state, there, problem.l1)
    coef, here = choose(accepted, (state.trial, there), (state.coef, state.here))
    step, trusted = direction(coef, here, problem)
    n_steps = state.n_steps + accepted.astype(jnp.int32)
    length = jnp.where(accepted, _first_length(step, coef, problem.scale), state.length / 2)

    eps = jnp.finfo(coef.dtype).eps
    size, before = (relative_size(d, coef, problem.scale) for d in (step, state.step))
    # Steps shrink quadratically near a minimum. Small ones that have stopped shrinking are noise.
    only_noise_left = (size <= eps**0.37) & (size > before / 2) & (n_steps > 0)
    arrived = (size <= (eps**0.5 if tolerance is None else tolerance)) | only_noise_left
    status = first_that_holds(
        (~jnp.isfinite(here.value + size), Status.NOT_FINITE),
        (arrived & trusted, Status.CONVERGED),
        (arrived, Status.SINGULAR),
        (length * size < eps, Status.STALLED),
        (n_steps >= max_steps, Status.MAX_STEPS),
    )
    return State(coef, here, step, length, n_steps, status)


_advance_compiled = jax.jit(advance)


def direction(coef: Array, here: Quadratic, problem: Problem) -> tuple[Array, Array]:
    """Newton's step, and whether it is the true one: not damped, and not cut short."""
    free, gradient, scale = problem.free.ravel(), here.gradient.ravel(), problem.scale.ravel()
    if problem.l1 is not None:
        lasso = proximal.Lasso(coef.ravel(), gradient, problem.l1.ravel(), free, scale)
        step, trusted = proximal.direction(lasso, here.hessian)
        return step.reshape(coef.shape), trusted
    matrix, factor, damping = curvature.make_definite(here.hessian, free, scale)
    return -curvature.solve(matrix, gradient, free, factor).reshape(coef.shape), damping == 0


def relative_size(step: Array, coef: Array, scale: Array) -> Array:
    """How far a step moves z. Convergence is judged by this alone.

    A small gradient or a small change in the loss proves nothing: both also occur with rare events,
    with uneven weights, and under separation, where Newton's step stays near 1 for ever.
    """
    return jnp.max(jnp.abs(scale * step) / (1 + jnp.abs(scale * coef)))


def _first_length(step: Array, coef: Array, scale: Array) -> Array:
    """1, unless curvature has all but vanished: then the step is astronomical in units of z."""
    reach = 10 + 2 * jnp.max(jnp.abs(scale * coef))
    return jnp.minimum(1, reach / jnp.max(jnp.abs(scale * step)))


def _is_better(state: State, there: Quadratic, l1: Array | None) -> Array:
    """Armijo's rule: the objective must fall by some share of what its slope promised."""
    moved = state.trial - state.coef
    l1_change = 0 if l1 is None else jnp.sum(l1 * (jnp.abs(state.trial) - jnp.abs(state.coef)))
    promised = jnp.sum(state.here.gradient * moved) + l1_change
    change = there.value - state.here.value + l1_change
    # Rounding hides a small change in the value, but the mean of the two slopes still measures it.
    size = jnp.abs(state.here.value) + l1_value(l1, state.coef)
    hidden = jnp.abs(change) <= jnp.finfo(moved.dtype).eps ** 0.5 * size
    by_slopes = (promised + jnp.sum(there.gradient * moved) + l1_change) / 2
    finite = jnp.isfinite(there.value + jnp.sum(there.gradient) + jnp.sum(there.hessian.diagonal()))
    return finite & (jnp.where(hidden, by_slopes, change) <= 1e-4 * promised)
