"""What the sampling of the covariates adds to the variance of a mean over the fitted rows."""

from dataclasses import replace

import numpy as np

from jaxlogit.data.blocks import Dataset
from jaxlogit.data.chunks import sum_by, trials_of
from jaxlogit.inference.covariance import strata
from jaxlogit.inference.covariance.units import copies_of


def with_sampled_rows(
    se: np.ndarray, df: np.ndarray, effects: np.ndarray, shares: np.ndarray, data: Dataset
) -> tuple[np.ndarray, np.ndarray]:
    """The error and its degrees of freedom, from the coefficients' part and each row's effect.

    Scores have mean zero whatever the covariates, so the variances add (Graubard and Korn, 1999).
    """
    block = next(iter(data.blocks))
    further = () if block.other_groups is None else block.other_groups.T
    for codes in (*data.other_clusters, *further):  # each kind of cluster adds its own part
        rows = block._replace(cluster=codes, other_groups=None)
        own = replace(data, blocks=(rows,), other_clusters=())
        se, df = with_sampled_rows(se, df, effects, shares, own)
    copies = copies_of(block, data.weight_kind == "sampling")
    copies, stratum = copies * (1 if data.by_row else trials_of(block)), block.stratum
    if (cluster := block.group if block.cluster is None else block.cluster) is not None:
        shares, copies = np.bincount(cluster, shares), np.ones(cluster.max() + 1)
        effects = sum_by(cluster, effects, len(shares))
        stratum = None if stratum is None else strata.of_clusters(cluster, stratum)
    each = np.where(copies > 0, copies, 1)
    if data.strata is not None and stratum is not None:
        rows = strata.deviations(effects / each[:, None], copies, stratum, data.strata)
        return np.hypot(se, np.linalg.norm(rows, axis=0)), df
    leverage = shares / each  # CR2, as for a weighted mean
    with np.errstate(all="ignore"):
        added = 1 / (each * (1 - leverage)) @ effects**2
        variance = se**2 + added
        if np.isinf(df).all():
            return np.sqrt(variance), df
        added_df = max(1 / (each @ leverage**2) - 1, 1)
        pooled = variance**2 / (se**4 / df + added**2 / added_df)
    return np.sqrt(variance), np.where(variance > 0, pooled, df)
