"""What a fit says about each of the caller's rows."""

from typing import NamedTuple

import numpy as np
from scipy.special import betaln, xlogy

from jaxlogit.core.likelihood import row_information
from jaxlogit.core.objective import row_derivatives
from jaxlogit.data.blocks import Block
from jaxlogit.families.family import Family


class RowTerms(NamedTuple):
    """For one copy of each row, summed over its trials. The rows are the last axis."""

    loss: np.ndarray
    score: np.ndarray  # ∂loss/∂z
    information: np.ndarray  # expected for a likelihood, and otherwise observed


def row_terms(family: Family, z: np.ndarray, block: Block) -> RowTerms:
    def times(counts: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
        losses, scores, weights = row_derivatives(family.loss, z, family.encode(y))
        if family.is_likelihood and not family.has_odds:
            weights = row_information(family.loss, z)
        return [
            losses * counts,
            scores * counts[..., None, :],
            weights * counts[..., None, None, :],
        ]

    ones = np.ones_like(block.y)
    if block.trials is None:
        return RowTerms(*times(ones, block.y))
    return RowTerms(*map(np.add, times(block.y, ones), times(block.trials - block.y, 0 * ones)))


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
