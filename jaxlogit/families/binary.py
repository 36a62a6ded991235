"""One value for each row, which is an event or none, or else a count or another number."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.tree_util import Partial
from scipy.special import gammaln, rel_entr, xlogy

from jaxlogit.core.likelihood import log_probabilities
from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import trials_of, weighted_total
from jaxlogit.families.family import Family, Residuals, log_chances
from jaxlogit.families.traits import likelihood_link


class Binary(Family):
    has_event = True

    @property
    def has_residuals(self) -> bool:
        is_of_one_trial = not (self.structure.within or self.structure.takes_trials)
        return self.is_likelihood and is_of_one_trial and not self.outcome.is_number

    def residuals(self, z: np.ndarray, block: Block) -> Residuals:
        counts = np.stack([trials_of(block) - block.y, block.y])
        logs = log_chances(self._link_of_loss, z)  # whatever mean= says
        loss, chance = -np.sum(counts * logs, axis=0, where=counts > 0), np.exp(logs)
        return Residuals(
            excess=counts[1] * chance[0] - counts[0] * chance[1],  # y − np, without cancellation
            variance=counts.sum(axis=0) * chance[0] * chance[1],
            deviance=2 * (loss - saturated_loss(block)),
        )

    @property
    def _link_of_loss(self) -> Partial:
        is_plain = self.n_predictors == 1
        return Partial(log_probabilities, self.loss) if is_plain else likelihood_link(self.loss)

    def totals(self, block: Block) -> np.ndarray:
        """A number counts as that many events, so the two still add up to the total weight."""
        share = block.y if block.size is None else block.y / np.maximum(block.size, 1)
        return np.stack([weighted_total(block, 1 - share), weighted_total(block, share)], axis=-1)

    def _null_intercepts(self, totals: np.ndarray) -> np.ndarray:
        if not self.outcome.is_number:
            return super()._null_intercepts(totals)
        mean = totals[..., 1:] / totals.sum(axis=-1, keepdims=True)
        return np.log(mean) if self.is_log_linear else 0 * mean

    @property
    def events(self) -> list[int]:
        return [1]

    def by_event(self, index: pd.Index, first: bool) -> pd.Index:
        return index

    def probabilities(self, chances: np.ndarray, index: pd.Index) -> Any:
        return chances[1].copy()

    def choose(self, probabilities: np.ndarray, threshold: float) -> np.ndarray:
        return (probabilities >= threshold).astype(int)

    def describe(self, totals: np.ndarray, has_trials: bool, by_weight: bool) -> str:
        name, labels = self.outcome.name, self.outcome.labels
        if self.outcome.is_number:
            share = " of its trials" if self.structure.takes_trials else ""
            return f"Outcome: {name}, with a mean of {totals[1] / totals.sum():.4g}{share}"
        event = f"successes in {name}" if has_trials else f"{name} = {labels[1]}"
        if by_weight:
            return f"Event: {event} ({totals[1] / totals.sum():.1%} by weight)"
        return f"Event: {event} ({totals[1]:,.10g} of {totals.sum():,.10g})"


class Poisson(Binary):
    @property
    def has_residuals(self) -> bool:
        return True

    def residuals(self, z: np.ndarray, block: Block) -> Residuals:
        mean = trials_of(block) * np.exp(z[0])
        excess = block.y - mean
        return Residuals(excess, mean, deviance=2 * (rel_entr(block.y, mean) - excess))

    @property
    def constants(self) -> Callable[[np.ndarray], np.ndarray]:
        return lambda y: np.array([y - xlogy(y, y), -gammaln(y + 1)])


def log_link(z: jax.Array) -> jax.Array:
    """Zero, and beside it the log of the mean."""
    return jnp.append(0 * z, z)


def saturated_loss(block: Block) -> np.ndarray:
    """The loss of a model with a parameter for every row. Deviance is measured from it."""
    if block.trials is None:
        return np.zeros(len(block.y))
    fewer = np.minimum(block.y, block.trials - block.y)
    share = fewer / np.maximum(block.trials, 1)
    return -xlogy(fewer, share) - (block.trials - fewer) * np.log1p(-share)
