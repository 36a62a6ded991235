"""Derivatives of the solution, by the implicit function theorem.

At the minimum the gradient g(b, data) is zero, and stays zero as the data move, so
db = −H⁻¹·(∂g/∂data)·d(data). The solver's steps are never differentiated. The rule is written in
terms of the solution itself, so it can be differentiated again.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxlogit.core import curvature, linear
from jaxlogit.core.objective import Problem, approximate
from jaxlogit.core.proximal import in_model


@jax.custom_jvp
def as_solution(problem: Problem, coef: Array, converged: Array) -> Array:
    """`coef` unchanged, with the derivatives of the minimum of `problem`."""
    return coef


@as_solution.defjvp
def _solution_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    problem, _, converged = primals
    coef = as_solution(*primals)
    # Under L1, a zero stays zero for small changes, and the other coefficients keep their signs.
    moving = problem.free if problem.l1 is None else in_model(coef, problem.l1, problem.free)

    def optimality(problem: Problem) -> Array:
        gradient = approximate(problem, coef, order=1).gradient
        return gradient if problem.l1 is None else gradient + problem.l1 * jnp.sign(coef)

    _, push = jax.jvp(optimality, (problem,), (tangents[0],))
    # The observed Hessian: for probit or cloglog the expected information would be wrong here.
    hessian = curvature.restrict(approximate(problem, coef).hessian, moving.ravel())
    factor = linear.cholesky(jax.lax.stop_gradient(hessian))
    # An L1 minimum need not be unique, and then it has no derivative either.
    exists = converged & jnp.all(curvature.sound_pivots(factor, hessian))
    spoil = jnp.where(exists, 1, jnp.nan).astype(coef.dtype)
    # On both sides of the solve, since it masks what does not move in either mode.
    push = jnp.where(moving, spoil * push, 0).ravel()
    change = -spoil * jnp.sum(linear.inverse(hessian) * push[None, :], axis=1)
    return coef, change.reshape(coef.shape)
