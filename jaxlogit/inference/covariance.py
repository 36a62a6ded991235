"""The covariance of the estimate, from the model or by the sandwich.

It is kept as a square root, whose rows are each shaped as the coefficients. The variance of a
prediction or a contrast is then a sum of squares, and loses nothing to cancellation between nearly
collinear columns.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from jaxlogit.core import linear, newton
from jaxlogit.core.control import each
from jaxlogit.core.curvature import restrict
from jaxlogit.core.likelihood import expected_information, row_information
from jaxlogit.core.objective import Objective
from jaxlogit.data.blocks import Block, Sample
from jaxlogit.data.chunks import sum_by, weights_of
from jaxlogit.errors import DataError
from jaxlogit.families.family import Family
from jaxlogit.fitting import rank
from jaxlogit.fitting.basis import Basis
from jaxlogit.fitting.by_row import row_terms
from jaxlogit.fitting.solve import WELL_CONDITIONED

KINDS = ("model", "HC0", "HC1", "HC2", "HC3")


def model_root(family: Family, objective: Objective, end: newton.State) -> np.ndarray:
    """A with AᵀA the inverse information over θ: the bread. It has a row for each free entry."""
    free, theta = objective.free, end.coef
    if family.is_likelihood and (objective.penalty is not None or not family.has_odds):
        information = expected_information(objective, theta)
    else:
        information = end.here.hessian * each(each(objective.total))
    # The solve vouches only for the observed curvature, and the expected one can be far flatter.
    if family.is_likelihood and not family.has_odds and theta.ndim == 1:
        inner = information[np.ix_(free, free)]
        if np.linalg.cond(inner) > 1 / WELL_CONDITIONED:
            root = np.zeros((len(inner), len(free)))
            triangle = rank.triangle(_weighted_rows(objective, theta), len(inner))
            root[:, free] = np.linalg.inv(triangle).T
            return root
    return linear.inverse_root(restrict(information, free)).mT[..., free, :]


def _weighted_rows(objective: Objective, theta: np.ndarray) -> Iterator[np.ndarray]:
    """√W·X, the heaviest rows first, in which order QR keeps the digits of the light ones."""
    for rows in objective.blocks:
        W = rows.weights * row_information(objective.loss, rows.predictors(theta))[0, 0]
        columns = rows.X.times(np.eye(len(theta))[objective.free])
        yield (np.sqrt(W) * columns).T[np.argsort(-W)]


def sandwich_root(
    family: Family,
    basis: Basis,
    blocks: Iterable[Block],
    theta: np.ndarray,
    bread: np.ndarray,
    kind: str = "HC0",
    sample: Sample | None = None,
) -> np.ndarray:
    """As R's sandwich package: vcovHC, or vcovCL when the rows are clustered."""
    k, n = bread.shape[-2], 0.0
    is_sampled = sample is not None and sample.weight_kind == "sampling"
    meat, sums = np.zeros((k, k)), np.zeros(((sample and sample.n_clusters) or 0, k))
    present = np.zeros(len(sums))
    for block in blocks:
        columns, weights = basis.columns(block.X), weights_of(block)
        z = theta.reshape(*theta.shape[:-1], family.n_predictors, -1) @ columns
        terms = row_terms(
            family, z if block.offset is None else z + block.offset[..., None, :], block
        )
        copies = (weights > 0) * 1.0 if is_sampled else weights
        each_copy = weights / np.where(copies > 0, copies, 1)
        copies = copies if block.trials is None else copies * (block.trials > 0)
        scores = (terms.score * each_copy[..., None, :])[..., None, :] * columns[..., None, :, :]
        scores = bread @ scores.reshape(*theta.shape, -1)
        if kind in ("HC2", "HC3"):
            leverage = each_copy * terms.information[0, 0] * np.sum((bread @ columns) ** 2, axis=0)
            if np.any(leverage > 1 - 1e-9):
                raise DataError(f"A row has leverage 1, so {kind} is undefined. Use cov='HC1'.")
            scores /= (1 - leverage) ** (0.5 if kind == "HC2" else 1)
        n += copies.sum()
        if block.cluster is None:
            meat = meat + (scores * copies[..., None, :]) @ scores.mT
        else:
            sums += sum_by(block.cluster, (copies * scores).T, len(sums))
            present += np.bincount(block.cluster, copies, len(sums))

    if sample is not None and n <= k:
        raise DataError(f"Robust errors need more than {k} rows, one for each coefficient.")
    if len(sums):
        G = np.count_nonzero(present)
        if G < 2:
            raise DataError("Only one cluster has any weight. Clustered errors need at least two.")
        meat = sums.T @ sums * G / (G - 1) * ((n - 1) / (n - k) if kind == "HC1" else 1)
    elif kind == "HC1":
        meat *= n / (n - k)
    sizes, axes = np.linalg.eigh(meat)
    return (axes * np.sqrt(np.maximum(sizes, 0))[..., None, :]).mT @ bread
