"""A fit's log posterior, as a JAX function for samplers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogit.core.objective import l1_value
from jaxlogit.data.chunks import take, weights_of
from jaxlogit.data.matrices import require_room
from jaxlogit.errors import DataError, warn
from jaxlogit.fitting.basis import Scaling
from jaxlogit.fitting.method import Method
from jaxlogit.fitting.model import CustomPenalty
from jaxlogit.fitting.problem import Problem, log_prior
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.likelihood import deviance
from jaxlogit.runtime.precision import with_float64_inside


def log_density(fitted: Fitted) -> Callable[[Any], jax.Array]:
    _require_a_density(fitted)
    model, estimate = fitted.model, fitted.estimate
    require_room(len(fitted.rows("log_density").y), model.width)
    unscaled = Scaling((), np.zeros(model.width), np.ones(model.width))
    problem = replace(fitted.problem, scaling=unscaled, method=Method())
    rows = take(problem.block, weights_of(problem.block) > 0)
    loss = model.family.summed_loss(unscaled.columns(rows.X), rows, problem.nodes)
    added, constant = _added(problem), deviance.loglik(fitted) + estimate.mean_loss * estimate.total
    shape, (lower, upper) = np.shape(fitted.labelled(fitted.coef, "coef")), model.bounds.T
    is_idle, held = fitted.is_fixed | np.isnan(fitted.coef), np.nan_to_num(fitted.coef)

    @with_float64_inside
    def of_reported(given: jax.Array) -> jax.Array:
        coef = jnp.where(is_idle, held, given)
        flat = jnp.zeros(model.size).at[np.flatnonzero(model.is_reported)].set(coef)
        # What the fit does not estimate gets a standard normal, so that a sampler cannot drift.
        drift = jnp.where(is_idle & ~jnp.isnan(given), given - held, 0)
        value = constant - loss(flat) + added(flat) - drift @ drift / 2
        is_undefined = jnp.isnan(value) & ~jnp.isnan(coef).any()  # as with thresholds out of order
        return jnp.where(is_undefined | jnp.any((coef < lower) | (coef > upper)), -jnp.inf, value)

    def density(coef: Any) -> jax.Array:
        coef = jnp.asarray(coef if isinstance(coef, jax.Array) else np.asarray(coef, float)) * 1.0
        if coef.shape != shape:
            raise DataError(f"log_density takes the shape of coef, {shape}, and not {coef.shape}.")
        return of_reported(coef.T.ravel())

    return density


def _added(problem: Problem) -> Callable[[jax.Array], Any]:
    """The log prior. A penalty is one too, once it is weighed against the summed loss."""
    model, total = problem.model, problem.total
    if (prior := model.prior) is not None:
        return lambda flat: log_prior(prior.traced, model.by_coefficient(prior.precisions), flat)
    if model.penalty is None:
        return lambda flat: 0
    if isinstance(model.penalty, CustomPenalty):
        return lambda flat: -total * problem.mean_trials * cast(Any, model.penalty).traced(flat)
    objective = problem.objective

    def penalty(flat: jax.Array) -> jax.Array:
        smooth = 0 if objective.penalty is None else objective.penalty.expand(objective, flat, 0)[0]
        return -total * (smooth + l1_value(objective.l1, flat))

    return penalty


def _require_a_density(fitted: Fitted) -> None:
    deviance.require_likelihood(fitted, "log density")
    model, estimate = fitted.model, fitted.estimate
    if model.family.structure.has_several_factors:
        raise DataError(
            "A model with several grouping factors has no log_density, since JAX cannot trace its "
            "integral. Use conf_int() or the bootstrap, or keep one random term."
        )
    if estimate.sample.weight_kind == "sampling":
        raise DataError(
            "Sampling weights give no likelihood, so a sampler's errors would be wrong. Use the "
            "fit's own intervals, or its bootstrap."
        )
    if model.family.anchored.any() and model.is_shrunk and not model.is_ridge:
        raise DataError(
            "This penalty reads the reference class, which coef leaves out, so it is no density of "
            "coef. Use jl.L2(alpha), or prior=."
        )
    if estimate.cov_kind not in (None, "model") or estimate.sample.n_clusters:
        warn(
            "log_density is the likelihood as it stands: unlike the fit's errors, it allows for "
            "no clusters or overdispersion. A random intercept, (1 | group), puts them into it."
        )
