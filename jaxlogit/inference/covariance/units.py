"""All that a robust covariance knows of a model: each unit's score, and its information."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxlogit.core.objective import Kernel
from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import split_trials, sum_by, weights_of
from jaxlogit.data.sets import one_row_each
from jaxlogit.families.family import Family


class Units(NamedTuple):
    """The terms of the objective in one chunk, for one copy of each. They are the last axis.

    Information is held as factors F, with FᵀF the k × k matrix, so that a row costs k and not k².
    A cluster's factors are those of its units, stacked.
    """

    scores: np.ndarray  # coordinates × units
    factors: np.ndarray  # rank × coordinates × units
    copies: np.ndarray
    cluster: np.ndarray | None
    stratum: np.ndarray | None
    weights: np.ndarray | float = 1.0  # of one copy: a sampling weight, which scales its variance

    @property
    def leverage(self) -> np.ndarray:
        """The trace of each information, in coordinates where their sum is the identity."""
        return np.einsum("rkn,rkn->n", self.factors, self.factors)

    def information(self, weights: np.ndarray | float = 1.0) -> np.ndarray:
        """Summed over all the copies, each times its entry of `weights`."""
        return ((self.factors * (self.copies * weights)) @ self.factors.mT).sum(axis=0)


def units_of(
    family: Family,
    kernel_of: Callable[[Block], Kernel],
    theta: np.ndarray,
    axes: np.ndarray,
    block: Block,
    copies: np.ndarray,
    with_information: bool = True,
) -> Units:
    """Along the rows of `axes`. Each row's weight is shared between its `copies`."""
    rows, source, _ = split_trials(block)
    is_expected = family.uses_expected_information
    information = ("expected" if is_expected else "observed") if with_information else None
    scores, factors = kernel_of(rows).by_unit(family.loss, theta, axes, information)
    factors = np.zeros((0, *scores.shape[-2:])) if factors is None else factors
    if block.group is not None:
        cluster = None if rows.cluster is None else rows.cluster[one_row_each(rows)]
        return Units(scores, factors, np.ones(scores.shape[1]), cluster, None)

    each = weights_of(rows) / np.where(copies > 0, copies, 1)[..., source]
    scores, factors = scores * each[..., None, :], factors * np.sqrt(each)[..., None, None, :]
    if block.trials is not None:  # its successes and its failures become one unit again
        scores, by_outcome = (
            sum_by(source, scores.T, len(copies)).T,
            np.zeros((2, *factors.shape[:-1], len(copies))),
        )
        by_outcome[rows.y.astype(int), :, :, source] = np.moveaxis(factors, -1, 0)
        factors, each = np.concatenate(by_outcome), weights_of(block) / np.maximum(copies, 1e-300)
    return Units(scores, factors, copies, block.cluster, block.stratum, each)


def copies_of(block: Block, is_sampled: bool) -> np.ndarray:
    """A sampling weight scales one observation, where a frequency weight repeats it."""
    weights = weights_of(block)
    copies = (weights > 0) * 1.0 if is_sampled else weights
    return copies if block.trials is None else copies * (block.trials > 0)
