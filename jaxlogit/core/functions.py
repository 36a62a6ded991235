"""The objective, its derivatives and its minimum, as pure functions of arrays."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxlogit.core import drivers, losses
from jaxlogit.core.arguments import as_array, build, loss_function, unflatten
from jaxlogit.core.drivers import Solution, Solver, Trace
from jaxlogit.core.firth import Jeffreys
from jaxlogit.core.losses import Loss
from jaxlogit.core.objective import Objective, expand
from jaxlogit.core.traced_objective import Arguments
from jaxlogit.core.units.rows import Rows
from jaxlogit.runtime.forks import refuse_forked_jax
from jaxlogit.runtime.tiles import run_whole

_ONE_ARRAY = (
    "Join its leaves with jnp.hstack, in the order of X's columns and then of parameters. If z is "
    "not linear in them, as in a neural network, give optax the mean of jl.losses.logistic(z, y)."
)


def objective(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    *,
    loss: str | Loss = "logistic",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    penalty: Any = None,
    parameters: Mapping[str, Any] | None = None,
    within: ArrayLike | None = None,
    trials: ArrayLike | None = None,
) -> Array:
    """Σ wᵢ·loss(xᵢ·b + offsetᵢ, yᵢ) / Σ wᵢ + penalty(b).

    X is used as given, so a column of ones is penalised like any other unless its alpha is zero.
    For binomial counts, pass the proportion of successes as y and the trials as weights.

    parameters: by keyword of the loss, a matrix like X or a `Parameter`. Their coefficients
        follow those of X, as those of X follow the thresholds of loss="ordinal".
    within: each row's group, whose rows the loss takes together.
    trials: passed to the loss by that name.

    >>> X, y = jnp.array([[1.0, -2.0], [1.0, 3.0]]), jnp.array([0.0, 1.0])
    >>> round(float(objective(jnp.zeros(2), X, y)), 4)  # ln 2
    0.6931
    """
    arguments = Arguments(X, y, loss, weights, offset, penalty, parameters, within, trials)
    built, at, _ = _built(arguments, coef)
    return run_whole(drivers.value, built, at)


def gradient(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    *,
    loss: str | Loss = "logistic",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    penalty: Any = None,
    parameters: Mapping[str, Any] | None = None,
    within: ArrayLike | None = None,
    trials: ArrayLike | None = None,
) -> Array:
    """The gradient that the solvers use. An L1 penalty adds alpha·sign(b)."""
    arguments = Arguments(X, y, loss, weights, offset, penalty, parameters, within, trials)
    built, at, shaped = _built(arguments, coef)
    return shaped(run_whole(_gradient, built, at))


def hessian(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    *,
    loss: str | Loss = "logistic",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    penalty: Any = None,
    parameters: Mapping[str, Any] | None = None,
    within: ArrayLike | None = None,
    trials: ArrayLike | None = None,
) -> Array:
    """The Hessian that the solvers use, shaped as `jax.hessian` shapes it."""
    arguments = Arguments(X, y, loss, weights, offset, penalty, parameters, within, trials)
    built, at, shaped = _built(arguments, coef)
    order = shaped(np.arange(at.size))
    matrix = run_whole(expand, built, at).hessian
    return matrix[order.ravel()][:, order.ravel()].reshape(order.shape * 2)


def solve(
    X: ArrayLike,
    y: ArrayLike,
    *,
    loss: str | Loss = "logistic",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    penalty: Any = None,
    parameters: Mapping[str, Any] | None = None,
    within: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    solver: Any = "newton",
    init: ArrayLike | None = None,
    max_steps: int | None = None,
    tol: float | None = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> Solution:
    """Minimise `objective`, by Newton's method or any optax optimizer.

    The coefficients can be differentiated, to any order, with respect to the data, the penalty and
    whatever the loss closes over. Unless `status` is zero, those derivatives are NaN.

    >>> X, y = jnp.ones((4, 1)), jnp.array([1.0, 1.0, 1.0, 0.0])
    >>> round(float(solve(X, y).coef[0]), 4)  # ln 3
    1.0986
    """
    arguments = Arguments(X, y, loss, weights, offset, penalty, parameters, within, trials)
    built, start, shaped = _built(arguments, init, solving=True)
    method = _checked(Solver(solver, batch_size, max_steps, tol, seed), built)
    is_custom = arguments.is_plain and loss_function(loss) not in losses.BY_NAME.values()
    found = run_whole(drivers.solve, built, start, method, is_custom=is_custom)
    return found._replace(coef=shaped(found.coef))


def trace(
    X: ArrayLike,
    y: ArrayLike,
    *,
    steps: int,
    loss: str | Loss = "logistic",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    penalty: Any = None,
    parameters: Mapping[str, Any] | None = None,
    within: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    solver: Any = "newton",
    init: ArrayLike | None = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> Trace:
    """Take exactly `steps` steps, and record the coefficients and the objective after each."""
    arguments = Arguments(X, y, loss, weights, offset, penalty, parameters, within, trials)
    built, start, shaped = _built(arguments, init, solving=True)
    method = _checked(Solver(solver, batch_size, seed=seed), built)
    found = run_whole(drivers.trace, built, start, method, steps=steps)
    return found._replace(coef=shaped(found.coef))


def _built(
    arguments: Arguments, coef: Any, solving: bool = False
) -> tuple[Objective, Array, Callable]:
    """The objective, the flat coefficients, and the way back to the caller's."""
    refuse_forked_jax()
    if coef is not None:
        coef = as_array(coef, "init" if solving else "coef", _ONE_ARRAY)
    if not arguments.is_plain:
        return arguments.build(coef, solving)
    X, y, loss = arguments.X, arguments.y, arguments.loss
    weights, offset, penalty = arguments.weights, arguments.offset, arguments.penalty
    built, flat, shape = build(coef, X, y, loss, weights, offset, penalty)
    return built, flat, lambda flat: unflatten(flat, shape)


def _gradient(built: Objective, coef: Array) -> Array:
    smooth = expand(built, coef, order=1).gradient
    return smooth if built.l1 is None else smooth + built.l1 * jnp.sign(coef)


def _checked(solver: Solver, built: Objective) -> Solver:
    if solver.batch_size is not None and not isinstance(next(iter(built.blocks)), Rows):
        raise ValueError("batch_size needs a loss of one row, with no parameters or trials.")
    if reason := solver.why_not(built.l1 is not None, isinstance(built.penalty, Jeffreys)):
        raise ValueError(reason)
    return solver
