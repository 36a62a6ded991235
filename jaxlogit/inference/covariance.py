"""The covariance of the estimate, from the model or by the sandwich.

It is kept as a square root in the solver's basis: the variance of a prediction or a contrast is
then a sum of squares, and loses nothing to cancellation between nearly collinear columns.
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxlogit.core.objective import expected_information
from jaxlogit.data.blocks import Dataset
from jaxlogit.data.chunks import chunks, weights_of
from jaxlogit.errors import DataError
from jaxlogit.fitting import rank
from jaxlogit.fitting.by_row import row_terms
from jaxlogit.fitting.solve import WELL_CONDITIONED, Estimate
from jaxlogit.inference.intervals import sum_by
from jaxlogit.runtime.devices import fetch

KINDS = ("model", "HC0", "HC1", "HC2", "HC3")

_expected_compiled = jax.jit(expected_information)


def model_root(found: Estimate) -> np.ndarray:
    """A with A·Aᵀ the inverse information over θ, and zero rows for what is not free."""
    setup, loss = found.setup, found.setup.spec.loss
    if loss.is_likelihood and (setup.spec.penalty is not None or not loss.has_odds):
        compute: Any = _expected_compiled if setup.is_compiled else expected_information
        information = fetch(compute(setup.problem, found.theta))
    else:
        assert found.hessian is not None
        information = found.hessian * setup.total
    free = setup.free.ravel()
    inner = information if free.all() else information[np.ix_(free, free)]
    root = np.zeros((len(free), len(inner)))
    # The solve vouches only for the observed curvature, and the expected one can be far flatter.
    if not loss.has_odds and loss.is_likelihood and np.linalg.cond(inner) > 1 / WELL_CONDITIONED:
        root[free] = np.linalg.inv(rank.triangle(_weighted_rows(found), len(inner)))
    else:
        root[free] = np.linalg.inv(np.linalg.cholesky(inner)).T
    return root


def _weighted_rows(found: Estimate) -> Iterator[np.ndarray]:
    """√W·X, the heaviest rows first, in which order QR keeps the digits of the light ones."""
    setup = found.setup
    for block in chunks(setup.blocks):
        X = setup.basis.columns(block.X)
        z = X @ found.theta + (0 if block.offset is None else block.offset)
        W = weights_of(block) * row_terms(setup.spec.loss, z, block).information
        yield (np.sqrt(W)[:, None] * X[:, setup.free])[np.argsort(-W)]


def sandwich_root(found: Estimate, dataset: Dataset, kind: str) -> np.ndarray:
    """As R's sandwich package: vcovHC, or vcovCL when the rows are clustered."""
    setup, bread = found.setup, model_root(found)
    k, n = bread.shape[1], 0.0
    meat, sums = np.zeros((k, k)), np.zeros((dataset.n_clusters or 0, k))
    present = np.zeros(len(sums))
    for block in chunks(dataset.blocks):
        X, weights = setup.basis.columns(block.X), weights_of(block)
        z = X @ found.theta + (0 if block.offset is None else block.offset)
        terms = row_terms(setup.spec.loss, z, block)
        copies = weights if dataset.weight_kind == "frequency" else (weights > 0) * 1.0
        each = weights / np.where(copies > 0, copies, 1)
        copies = copies if block.trials is None else copies * (block.trials > 0)
        scores = (X[:, :, None] * terms.score.reshape(len(X), 1, -1)).reshape(len(X), -1) @ bread
        scores *= each[:, None]
        if kind in ("HC2", "HC3"):
            leverage = each * terms.information * np.sum((X @ bread) ** 2, axis=1)
            if np.any(leverage > 1 - 1e-9):
                raise DataError(f"A row has leverage 1, so {kind} is undefined. Use cov='HC1'.")
            scores /= ((1 - leverage) ** (0.5 if kind == "HC2" else 1))[:, None]
        n += copies.sum()
        if block.cluster is None:
            meat += scores.T @ (copies[:, None] * scores)
        else:
            sums += sum_by(block.cluster, copies[:, None] * scores, len(sums))
            present += np.bincount(block.cluster, copies, len(sums))

    if n <= k:
        raise DataError(f"Robust errors need more than {k} rows, one for each coefficient.")
    if dataset.n_clusters is not None:
        G = np.count_nonzero(present)
        if G < 2:
            raise DataError("Only one cluster has any weight. Clustered errors need at least two.")
        meat = sums.T @ sums * G / (G - 1) * ((n - 1) / (n - k) if kind == "HC1" else 1)
    elif kind == "HC1":
        meat *= n / (n - k)
    sizes, axes = np.linalg.eigh(meat)
    return bread @ axes * np.sqrt(np.maximum(sizes, 0))
