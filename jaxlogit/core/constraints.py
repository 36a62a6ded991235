"""The minimum with some linear functions of the coefficients held fixed."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxlogit.core import newton
from jaxlogit.core.objective import Problem, Quadratic, approximate


class Constrained(NamedTuple):
    coef: Any
    value: Any
    gradient: Any  # not zero: it is the rate at which the minimum rises as the constraint moves
    status: Any


def minimize_holding(
    problem: Problem, start: Array, held: Float[Array, "constraints size"]
) -> Constrained:
    """Keep held·coef as it is at `start`. The rows of `held` are orthonormal, or zero."""
    fixed = held.T @ held
    loose = jnp.eye(start.size) - fixed

    def evaluate(coef: Array) -> Quadratic:
        value, gradient, hessian = approximate(problem, coef)
        stiff = jnp.max(jnp.abs(jnp.diag(hessian))) * fixed
        gradient = (loose @ gradient.ravel()).reshape(coef.shape)
        return Quadratic(value, gradient, loose @ hessian @ loose + stiff)

    end = newton.minimize(evaluate, problem, start)
    value, gradient, _ = approximate(problem, end.estimate, order=1)
    return Constrained(end.estimate, value, gradient, end.status)
