"""Derivatives of the solution, by the implicit function theorem.

At the minimum the gradient g(b, data) is zero, and stays zero as the data move, so
db = −H⁻¹·(∂g/∂data)·d(data). The solver's steps are never differentiated. The rule is written in
terms of the solution itself, so it can be differentiated again.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.core import linear
from jaxlogit.core.objective import Objective, expand
from jaxlogit.core.solvers.hessians import restrict, sound_pivots


@jax.custom_jvp
def as_solution(objective: Objective, coef: Array, converged: Array) -> Array:
    """`coef` unchanged, with the derivatives of the minimum of `objective`."""
    return coef


@as_solution.defjvp
def _solution_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    objective, _, converged = primals
    coef = as_solution(*primals)
    # Under L1, a zero stays zero for small changes, and the other coefficients keep their signs.
    moving = objective.moving(coef)

    def optimality(objective: Objective) -> Array:
        gradient = expand(objective, coef, order=1).gradient
        return gradient if objective.l1 is None else gradient + objective.l1 * jnp.sign(coef)

    _, push = jax.jvp(optimality, (objective,), (tangents[0],))
    # The observed Hessian: for probit or cloglog the expected information would be wrong here.
    hessian = restrict(expand(objective, coef).hessian, moving)
    factor = linear.cholesky(jax.lax.stop_gradient(hessian))
    # An L1 minimum need not be unique, and then it has no derivative either.
    exists = converged & jnp.all(sound_pivots(linear.diagonal(factor), linear.diagonal(hessian)))
    spoil = jnp.where(exists, 1, jnp.nan).astype(coef.dtype)
    # On both sides of the solve, since it masks what does not move in either mode.
    push = jnp.where(moving, spoil * push, 0)
    change = -spoil * jnp.sum(linear.inverse(hessian) * push[None, :], axis=1)
    return coef, change
