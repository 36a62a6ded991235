"""A batch of fits that each have their own X."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxlogit.core import newton
from jaxlogit.core.arguments import build
from jaxlogit.core.curvature import restrict
from jaxlogit.core.linear import cholesky, inverse
from jaxlogit.core.objective import Problem, approximate, expected_information, row_derivatives
from jaxlogit.core.penalties import Shrinkage
from jaxlogit.core.status import Status
from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import take, weights_of
from jaxlogit.fitting.basis import Basis
from jaxlogit.fitting.divergence import solve_to_the_limit
from jaxlogit.fitting.model import Specification, against_reference
from jaxlogit.fitting.problem import in_basis, pad, set_up
from jaxlogit.fitting.solve import WELL_CONDITIONED
from jaxlogit.runtime.tiles import padded_size

MOST_STEPS = 15  # a batch waits for its slowest member, so any that needs more is solved alone


class _Form(NamedTuple):
    """What decides the compiled program."""

    intercept: bool
    n_classes: int | None
    is_likelihood: bool
    has_l1: bool
    hessian_is_information: bool


class _Origins(NamedTuple):
    """For each single-trial row, the caller's row and how many of its trials it stands for."""

    row: Any
    trials: Any


def solve(spec: Specification, batch: Block) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The reported coefficients, their errors and the status. Each part of `batch` is stacked."""
    batch, origins = _single_trials(batch)
    has_l1 = isinstance(spec.penalty, Shrinkage) and spec.penalty.l1_ratio > 0
    plain = spec.loss.has_odds and spec.penalty is None
    form = _Form(spec.intercept, spec.n_classes, spec.loss.is_likelihood, has_l1, plain)
    ends = _solve_batch(
        batch,
        None if form.is_likelihood else origins,
        spec.loss.function,
        spec.penalty,
        spec.unpenalised,
        form,
    )
    coef, se, proven = (np.array(part) for part in ends)
    coef, status = against_reference(coef, spec.n_classes), np.zeros(len(coef), np.int8)
    if getattr(spec.penalty, "standardize", False) and not spec.intercept:
        proven &= ~_has_constant_column(batch)  # which `build` would take for an intercept
    for i in np.flatnonzero(~proven):
        used = (i, weights_of(take(batch, i)) > 0)
        own = _Origins(origins.row[used], origins.trials[used])
        coef[i], se[i], status[i] = _alone(spec, take(batch, used), own)
    return coef, se, status


def _single_trials(batch: Block) -> tuple[Block, _Origins]:
    """As `rows.split_trials`, but keeping the empty halves, so that members stay equally long."""
    n, counts = batch.y.shape[1], np.broadcast_to(1.0, batch.y.shape)
    source = np.arange(n)
    if batch.trials is not None:
        counts, source = np.hstack([batch.y, batch.trials - batch.y]), np.tile(source, 2)
        y = np.broadcast_to(np.repeat([1.0, 0.0], n), counts.shape)
        batch = take(batch, (slice(None), source))._replace(y=y, trials=None)
    weights = counts if batch.weights is None else counts * batch.weights
    return batch._replace(weights=weights), _Origins(np.broadcast_to(source, counts.shape), counts)


def _has_constant_column(batch: Block) -> np.ndarray:
    used = weights_of(batch)[:, :, None] > 0
    highest = batch.X.max(axis=1, where=used, initial=-np.inf)
    return np.any(highest == batch.X.min(axis=1, where=used, initial=np.inf), axis=1)


@functools.partial(jax.jit, static_argnames="form")
def _solve_batch(
    batch: Block, origins: _Origins | None, loss: Any, penalty: Any, unpenalised: Any, form: _Form
) -> tuple:
    def one(rows: Any, origins: _Origins | None) -> tuple:
        X, basis = _centred(rows.X, rows.weights, form.intercept)
        own = Partial(in_basis, penalty, basis) if isinstance(penalty, Partial) else penalty
        start = jnp.zeros((X.shape[1],) + ((form.n_classes,) if form.n_classes else ()))
        problem, _ = build(start, X, rows.y, loss, rows.weights, rows.offset, own)
        problem = problem if form.has_l1 else problem._replace(l1=None)
        end = newton.minimize(functools.partial(approximate, problem), problem, start, MOST_STEPS)

        scale = problem.scale.ravel()
        loose = (problem.free.T & unpenalised).T.ravel()
        scaled = end.here.hessian / jnp.outer(scale, scale)
        shift = WELL_CONDITIONED * jnp.max(jnp.diag(scaled) * loose) * jnp.eye(len(scale))
        sound = jnp.isfinite(cholesky(restrict(scaled - shift, loose))).all()
        known = end.here.hessian * problem.total if form.hessian_is_information else None
        se = _errors(problem, end.estimate, basis, origins, known)
        return basis.to_user(end.estimate), se, sound & (end.status == Status.CONVERGED)

    return jax.vmap(one)(batch, origins)


def _centred(X: jax.Array, weights: jax.Array, intercept: bool) -> tuple[jax.Array, Basis]:
    # Centring on one of the rows leaves a constant column exactly zero.
    center, first = X[jnp.argmax(weights)] * intercept, int(intercept)
    X = jnp.concatenate([jnp.ones((len(X), first)), X - center], axis=1)
    is_intercept = (jnp.arange(X.shape[1]) < first) * 1.0
    return X, Basis(is_intercept, jnp.pad(center, (first, 0)), jnp.ones(X.shape[1]))


@jax.jit
def _errors(
    problem: Problem, theta: Any, basis: Basis, origins: _Origins | None, information: Any = None
) -> jax.Array:
    """From the expected information or, given `origins`, by the sandwich over the caller's rows.

    For softmax they come class by class, without the reference.
    """
    free = problem.free.ravel()
    functionals = basis.to_user(jnp.eye(len(theta)))
    if theta.ndim == 2:
        K = theta.shape[1]
        functionals = jnp.einsum("km,ij->kijm", jnp.eye(K)[1:], functionals).reshape(-1, theta.size)
    columns = jnp.where(free, functionals, 0).T
    if origins is None:
        meat = None
        information = expected_information(problem, theta) if information is None else information
    else:
        (rows,) = problem.blocks
        z, ones = rows.X.times(theta), jnp.ones_like(rows.weights)
        _, slope, curvature = row_derivatives(problem.loss, z, rows.y, ones, rows.offset, 2)
        pooled = jnp.zeros_like(slope).at[origins.row].add(origins.trials * slope)[origins.row]
        information = rows.X.gram(rows.weights * curvature)
        meat = rows.X.gram(rows.weights * slope * pooled)
    bread = inverse(restrict(information, free)) @ columns
    return jnp.sqrt(jnp.sum(bread * (columns if meat is None else meat @ bread), axis=0))


def _alone(spec: Specification, rows: Block, origins: _Origins) -> tuple[Any, Any, Status]:
    if not len(rows.y):
        return np.nan, np.nan, Status.RANK_DEFICIENT
    status, finite, limit, found = solve_to_the_limit(
        set_up(spec, (rows,)), np.ones(len(spec.unpenalised), bool)
    )
    coef = against_reference(finite, spec.n_classes)
    if limit is not None:
        axes = np.eye(finite.size).reshape(finite.size, *finite.shape)
        coef = coef + limit.drift(against_reference(axes, spec.n_classes).T)
    if found is None or spec.is_shrunk:
        return coef, np.nan, status
    size, row = padded_size(len(rows.y)), np.unique(origins.row, return_inverse=True)[1]
    padded = (
        None if spec.loss.is_likelihood else _Origins(pad(row, size), pad(origins.trials, size))
    )
    se = _errors(found.setup.whole(), found.theta, found.setup.basis, padded)
    return coef, np.where(np.isfinite(coef), se, np.nan), status
