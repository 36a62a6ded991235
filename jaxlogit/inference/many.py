"""A batch of fits that each have their own X."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve
from jax.tree_util import Partial

from jaxlogit.core import newton
from jaxlogit.core.arguments import build
from jaxlogit.core.curvature import restrict
from jaxlogit.core.penalties import Shrinkage
from jaxlogit.core.problem import Problem, approximate, expected_information, row_derivatives
from jaxlogit.core.status import Status
from jaxlogit.data.dataset import Block
from jaxlogit.inference.basis import Basis
from jaxlogit.inference.estimate import WELL_CONDITIONED
from jaxlogit.inference.limits import solve_to_the_limit
from jaxlogit.inference.rows import take
from jaxlogit.inference.setup import in_basis, set_up
from jaxlogit.inference.specification import LossTraits, Specification, against_reference

MOST_STEPS = 15  # a batch waits for its slowest member, so any that needs more is solved alone


def solve(spec: Specification, batch: Block) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The reported coefficients, their errors and the status. Each part of `batch` is stacked."""
    X, y, trials, weights, offset, _ = batch
    weights = np.ones_like(y) if weights is None else weights
    if trials is not None:
        X, offset = (None if v is None else np.concatenate([v, v], axis=1) for v in (X, offset))
        weights = np.concatenate([weights * y, weights * (trials - y)], axis=1)
        y = np.concatenate([np.ones_like(y), np.zeros_like(y)], axis=1)
    penalty, errors = spec.penalty, _error_kind(spec.loss)
    has_l1 = isinstance(penalty, Shrinkage) and penalty.l1_ratio > 0
    ends = _solve_batch(
        X, y, weights, offset, spec.loss.function, penalty, spec.unpenalised,
        spec.intercept, spec.n_classes, errors, has_l1,
    )  # fmt: skip
    coef, se, proven = (np.array(part) for part in ends)
    coef, se = against_reference(coef, spec.n_classes), se.reshape(len(se), -1)
    status = np.zeros(len(y), np.int8)
    for i in np.flatnonzero(~proven):
        rows = Block(X[i], y[i], None, weights[i], None if offset is None else offset[i])  # type: ignore[index]
        coef[i], se[i], status[i] = _alone(spec, take(rows, weights[i] > 0))
    return coef, se, status


def _error_kind(loss: LossTraits) -> str:
    return "expected" if loss.is_likelihood else "sandwich"


@functools.partial(jax.jit, static_argnums=(7, 8, 9, 10))
def _solve_batch(
    X: Any, y: Any, weights: Any, offset: Any, loss: Any, penalty: Any, unpenalised: Any,
    intercept: bool, n_classes: int | None, errors: str, has_l1: bool,
) -> tuple:  # fmt: skip
    def one(X: jax.Array, y: jax.Array, weights: jax.Array, offset: Any) -> tuple:
        # Centring on one of the rows leaves a constant column exactly zero.
        center = X[jnp.argmax(weights)] * intercept
        X = jnp.concatenate([jnp.ones((len(X), int(intercept))), X - center], axis=1)
        first = (jnp.arange(X.shape[1]) < intercept) * 1.0
        basis = Basis(
            first, jnp.concatenate([jnp.zeros(int(intercept)), center]), jnp.ones(X.shape[1])
        )
        own = Partial(in_basis, penalty, basis) if isinstance(penalty, Partial) else penalty
        start = jnp.zeros((X.shape[1],) + ((n_classes,) if n_classes else ()))
        problem, _ = build(start, X, y, loss, weights, offset, own)
        problem = problem if has_l1 else problem._replace(l1=None)
        end = newton.minimize(functools.partial(approximate, problem), problem, start, MOST_STEPS)

        scale = problem.scale.ravel()
        loose = (problem.free.T & unpenalised).T.ravel()
        scaled = end.here.hessian / jnp.outer(scale, scale)
        shift = WELL_CONDITIONED * jnp.max(jnp.diag(scaled) * loose) * jnp.eye(len(scale))
        sound = jnp.isfinite(jnp.linalg.cholesky(restrict(scaled - shift, loose))).all()
        se = _errors(problem, end.estimate, basis, errors)
        return basis.to_user(end.estimate), se, sound & (end.status == Status.CONVERGED)

    return jax.vmap(one)(X, y, weights, offset)


@functools.partial(jax.jit, static_argnames="kind")
def _errors(problem: Problem, theta: jax.Array, basis: Basis, kind: str) -> jax.Array:
    """For softmax, class by class without the reference."""
    free = problem.free.ravel()
    functionals = basis.to_user(jnp.eye(len(theta)))
    if theta.ndim == 2:
        K = theta.shape[1]
        functionals = jnp.einsum("km,ij->kijm", jnp.eye(K)[1:], functionals).reshape(-1, theta.size)
    functionals = jnp.where(free, functionals, 0)
    if kind == "expected":
        information = meat = expected_information(problem, theta)
    else:
        (rows,) = problem.blocks
        unit = row_derivatives(
            problem.loss, rows.X.times(theta), rows.y, 1 + 0 * rows.weights, rows.offset, 2
        )
        information, meat = (
            rows.X.gram(rows.weights * w) for w in (unit.hessian, unit.gradient**2)
        )
    bread = cho_solve((jnp.linalg.cholesky(restrict(information, free)), True), functionals.T)
    return jnp.sqrt(
        jnp.sum(bread * (functionals.T if kind == "expected" else meat @ bread), axis=0)
    )


def _alone(spec: Specification, rows: Block) -> tuple[Any, Any, Status]:
    if not len(rows.y):
        return np.nan, np.nan, Status.RANK_DEFICIENT
    status, finite, limit, found = solve_to_the_limit(
        set_up(spec, (rows,)), np.ones(len(spec.unpenalised), bool)
    )
    coef = against_reference(finite, spec.n_classes)
    if limit is not None:
        axes = np.eye(finite.size).reshape(finite.size, *finite.shape)
        coef = coef + limit.drift(against_reference(axes, spec.n_classes).T)
    if found is None:
        return coef, np.nan, status
    se = _errors(found.setup.whole(), found.theta, found.setup.basis, _error_kind(spec.loss))
    return coef, np.where(np.isfinite(coef), se, np.nan), status
