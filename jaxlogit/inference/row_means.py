"""What the sampling of the covariates adds to the variance of a mean over the fitted rows."""

import numpy as np

from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import sum_by, weights_of
from jaxlogit.inference.units import copies_of


def with_sampled_rows(
    se: np.ndarray, df: np.ndarray, effects: np.ndarray, block: Block, is_sampled: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The error and its degrees of freedom, from the coefficients' part and each row's effect.

    Scores have mean zero whatever the covariates, so the two variances add (Graubard and Korn, 1999).
    """
    trials = 1 if block.trials is None else block.trials
    weights, copies = weights_of(block) * trials, copies_of(block, is_sampled) * trials
    if block.cluster is not None:
        weights = np.bincount(block.cluster, weights)
        effects, copies = sum_by(block.cluster, effects, len(weights)), np.ones(len(weights))
    copies = np.where(copies > 0, copies, 1)
    leverage = weights / weights.sum() / copies  # CR2, as for a weighted mean
    added = 1 / (copies * (1 - leverage)) @ effects**2
    variance = se**2 + added
    if np.isinf(df).all():
        return np.sqrt(variance), df
    added_df = max(1 / (copies @ leverage**2) - 1, 1)
    with np.errstate(all="ignore"):
        pooled = variance**2 / (se**4 / df + added**2 / added_df)
    return np.sqrt(variance), np.where(variance > 0, pooled, df)
