"""What a fit says about each of the caller's rows."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import betaln, xlogy

from jaxlogit.core import likelihood
from jaxlogit.data.blocks import Block
from jaxlogit.fitting.model import LossTraits
from jaxlogit.fitting.problem import pad
from jaxlogit.runtime.tiles import padded_size


class RowTerms(NamedTuple):
    """For one copy of each row, summed over its trials."""

    loss: np.ndarray
    score: np.ndarray  # ∂loss/∂z
    information: np.ndarray  # expected for a likelihood, and otherwise observed


def linear_predictor(X: Any, coef: np.ndarray, offset: np.ndarray | None) -> np.ndarray:
    first = len(coef) - X.shape[1]
    return X @ coef[first:] + (coef[0] if first else 0) + (0 if offset is None else offset)


def log_chance_function(loss: LossTraits) -> Callable[[jax.Array], jax.Array]:
    """z ↦ the log-probability of each outcome. Without a likelihood, z is a log-odds."""
    if loss.is_likelihood:
        return jax.tree_util.Partial(likelihood.log_probabilities, loss.function)
    return jax.tree_util.Partial(_through_sigmoid)


def log_chances(loss: LossTraits, z: np.ndarray) -> np.ndarray:
    return np.asarray(_for_rows(log_chance_function(loss), pad(z, padded_size(len(z)))))[: len(z)]


def chances(loss: LossTraits, z: np.ndarray) -> np.ndarray:
    return np.exp(log_chances(loss, z))


def row_terms(loss: LossTraits, z: np.ndarray, block: Block) -> RowTerms:
    size = padded_size(len(z))
    terms = _row_terms(
        loss.function, pad(z, size), pad(outcome_counts(block, z), size), loss.is_likelihood
    )
    return RowTerms(*(np.asarray(term)[: len(z)] for term in terms))


def outcome_counts(block: Block, z: np.ndarray) -> np.ndarray:
    """How often each outcome was seen in each row."""
    if z.ndim == 2:
        return np.eye(z.shape[1])[block.y.astype(int)]
    return np.column_stack([(1 if block.trials is None else block.trials) - block.y, block.y])


def saturated_loss(block: Block) -> np.ndarray:
    """The loss of a model with a parameter for every row. Deviance is measured from it."""
    if block.trials is None:
        return np.zeros(len(block.y))
    fewer = np.minimum(block.y, block.trials - block.y)
    share = fewer / np.maximum(block.trials, 1)
    return -xlogy(fewer, share) - (block.trials - fewer) * np.log1p(-share)


def log_combinations(block: Block) -> np.ndarray:
    if block.trials is None:
        return np.zeros(len(block.y))
    return -np.log1p(block.trials) - betaln(block.y + 1, block.trials - block.y + 1)


def _through_sigmoid(z: jax.Array) -> jax.Array:
    return jax.nn.log_sigmoid(jnp.stack([-z, z]))


@jax.jit
def _for_rows(function: Callable, z: jax.Array) -> jax.Array:
    return jax.vmap(function)(z)


@functools.partial(jax.jit, static_argnames="expected")
def _row_terms(loss: Callable, z: jax.Array, counts: jax.Array, expected: bool) -> tuple:
    def one(z: jax.Array, counts: jax.Array) -> tuple:
        def total(z: jax.Array) -> jax.Array:
            return counts @ jax.vmap(loss, (None, 0))(z, likelihood.outcomes(z))

        curvature = (
            jnp.sum(counts) * likelihood.information(loss, z) if expected else jax.hessian(total)(z)
        )
        return total(z), jax.grad(total)(z), curvature

    return jax.vmap(one)(z, counts)
