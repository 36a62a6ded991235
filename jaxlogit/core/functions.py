"""The objective, its derivatives and its minimum, as pure functions of arrays."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxlogit.core import drivers
from jaxlogit.core.arguments import build
from jaxlogit.core.drivers import Solution, Trace, minimize
from jaxlogit.core.losses import Loss
from jaxlogit.core.objective import Problem, approximate
from jaxlogit.core.penalties import Firth

__all__ = ["gradient", "hessian", "minimize", "objective", "solve", "trace", "why_not"]

Coef = Float[ArrayLike, "columns *classes"]
Predictors = Float[ArrayLike, "rows columns"]


def objective(
    coef: Coef,
    X: Predictors,
    y: ArrayLike,
    *,
    loss: str | Loss = "logistic",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    penalty: Any = None,
) -> Array:
    """Σ wᵢ·loss(xᵢ·b + offsetᵢ, yᵢ) / Σ wᵢ + penalty(b).

    X is used as given, so a column of ones is penalised like any other unless its alpha is zero.
    For binomial counts, pass the proportion of successes as y and the trials as weights.

    >>> X, y = jnp.array([[1.0, -2.0], [1.0, 3.0]]), jnp.array([0.0, 1.0])
    >>> round(float(objective(jnp.zeros(2), X, y)), 4)  # ln 2
    0.6931
    """
    return drivers.value(*build(coef, X, y, loss, weights, offset, penalty))


def gradient(
    coef: Coef,
    X: Predictors,
    y: ArrayLike,
    *,
    loss: str | Loss = "logistic",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    penalty: Any = None,
) -> Array:
    """The gradient that the solvers use. An L1 penalty adds alpha·sign(b)."""
    problem, at = build(coef, X, y, loss, weights, offset, penalty)
    smooth = approximate(problem, at, order=1).gradient
    return smooth if problem.l1 is None else smooth + problem.l1 * jnp.sign(at)


def hessian(
    coef: Coef,
    X: Predictors,
    y: ArrayLike,
    *,
    loss: str | Loss = "logistic",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    penalty: Any = None,
) -> Array:
    """The Hessian that the solvers use, shaped as `jax.hessian` shapes it."""
    problem, at = build(coef, X, y, loss, weights, offset, penalty)
    return approximate(problem, at).hessian.reshape(at.shape * 2)


def solve(
    X: Predictors,
    y: ArrayLike,
    *,
    loss: str | Loss = "logistic",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    penalty: Any = None,
    solver: Any = "newton",
    init: Coef | None = None,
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
    problem, start = build(init, X, y, loss, weights, offset, penalty)
    _check_solver(solver, problem, batch_size)
    return drivers.solve(problem, start, max_steps, tol, seed, solver, batch_size)


def trace(
    X: Predictors,
    y: ArrayLike,
    *,
    steps: int,
    loss: str | Loss = "logistic",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    penalty: Any = None,
    solver: Any = "newton",
    init: Coef | None = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> Trace:
    """Take exactly `steps` steps, and record the coefficients and the objective after each."""
    problem, start = build(init, X, y, loss, weights, offset, penalty)
    _check_solver(solver, problem, batch_size)
    return drivers.trace(problem, start, seed, solver, batch_size, steps)


def why_not(solver: Any, batch_size: int | None, has_l1: bool, has_firth: bool) -> str | None:
    """The reason that these options do not go together, if there is one."""
    if isinstance(solver, str) and solver == "newton":
        if batch_size is not None:
            return "batch_size needs an optax solver: Newton's method uses every row."
    elif not (hasattr(solver, "init") and hasattr(solver, "update")):
        return f"solver must be 'newton' or an optax optimizer like optax.lbfgs(), not {solver!r}."
    elif has_l1:
        return "An L1 penalty needs solver='newton': optax cannot reach exact zeros."
    elif batch_size is not None and has_firth:
        return "Firth's penalty needs every row at each step: leave out batch_size."
    elif batch_size is not None and batch_size < 1:
        return f"batch_size must be at least 1, not {batch_size}."
    return None


def _check_solver(solver: Any, problem: Problem, batch_size: int | None) -> None:
    has_firth = isinstance(problem.penalty, Firth)
    if reason := why_not(solver, batch_size, problem.l1 is not None, has_firth):
        raise ValueError(reason)
