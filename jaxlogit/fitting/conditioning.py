"""Choosing a basis, at a cost that grows only with the trouble that the columns give."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxlogit.core import penalties
from jaxlogit.core.solvers import curvature
from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import (
    Blocks,
    chosen_columns,
    chunks,
    is_sparse,
    weights_of,
    with_intercept,
)
from jaxlogit.errors import DataError
from jaxlogit.fitting import rank
from jaxlogit.fitting.basis import Basis
from jaxlogit.fitting.centred import Centred
from jaxlogit.fitting.factored import Factored, find_levels
from jaxlogit.fitting.model import Model
from jaxlogit.runtime.threads import in_threads

HEALTHY = 1e-6  # the least eigenvalue of the columns' correlations that needs no rotation


def find_basis(
    model: Model, blocks: Blocks, spread: np.ndarray | None
) -> tuple[Basis, np.ndarray, np.ndarray]:
    """The basis, which columns are redundant, and the size of each column in that basis."""
    p = len(model.unpenalised)
    is_intercept, center = np.zeros(p), np.zeros(p)
    if model.intercept:
        is_intercept[0] = 1
        center[1:] = _centres(blocks, model.is_wide)
    mixable, ridge = _mixable(model, spread)
    aliased = np.zeros(p, bool)

    if split := find_levels(model, blocks, center):
        (block,) = blocks
        used = (weights_of(block) > 0) / np.count_nonzero(weights_of(block))
        with np.errstate(all="ignore"):
            scale = _moments(blocks, is_intercept, center, is_intercept > 0)[0]
            basis = Basis(is_intercept, center, np.where(scale > 0, scale, 1))
            gram = Factored.of(block.X, basis, split).bordered(used).plus(ridge / basis.scale**2)
        if curvature.exceeds(gram, HEALTHY):
            return basis, aliased, np.ones(p)

    # More rows cannot lower the rank, so a healthy sample settles it for all of them.
    for rows in ((rank.sample_rows(blocks, 2000 + 4 * int(mixable.sum())),), blocks):
        with np.errstate(over="ignore", invalid="ignore"):
            scale, gram = _moments(rows, is_intercept, center, mixable)
        if not np.isfinite(scale).all():
            raise DataError("A column has values beyond 1e150, whose squares overflow. Rescale it.")
        basis = Basis(is_intercept, center, np.where(scale > 0, scale, 1))
        gram += np.diag((ridge / basis.scale**2)[mixable])
        if curvature.exceeds(gram, HEALTHY) and (rows is blocks or scale.all()):
            return basis, aliased, np.ones(p)

    if model.unpenalised.any():
        aliased[model.unpenalised] = ~rank.span(blocks, model.intercept, model.unpenalised).kept
    kept = ~aliased[mixable]
    if curvature.exceeds(gram[np.ix_(kept, kept)], HEALTHY):
        return basis, aliased, np.ones(p)
    basis, scale = rotate(
        model, blocks, basis, aliased, spread, lambda block: weights_of(block) > 0
    )
    return basis, aliased, scale


def _centres(blocks: Blocks, is_wide: bool) -> np.ndarray:
    few = rank.sample_rows(blocks, 31).X
    if not is_wide:
        return rank.middle(with_intercept(few, False))
    # Small errors in many centres add up, and slow conjugate gradients.
    with np.errstate(over="ignore", invalid="ignore"):
        means = rank.sample_rows(blocks, 2000).X.mean(axis=0)
    ends = few.min(axis=0), few.max(axis=0)
    return np.clip(means, *(end.toarray() if is_sparse(few) else end for end in ends))


def rotate(
    model: Model,
    blocks: Blocks,
    basis: Basis,
    aliased: np.ndarray,
    spread: np.ndarray | None,
    row_weights: Callable[[Block], np.ndarray],
) -> tuple[Basis, np.ndarray]:
    """A basis orthonormal under the given weights, and the plain size of its columns.

    It comes from a QR decomposition of X, which keeps twice the digits that XᵀX would.
    """
    mixable, ridge = _mixable(model, spread)
    columns = mixable & ~aliased
    center, scale = basis.center[columns], basis.scale[columns]

    def scaled(block: Block) -> np.ndarray:
        return (chosen_columns(block.X, model.intercept, columns) - center) / scale

    total = sum(row_weights(block).sum() for block in chunks(blocks))
    pieces = (scaled(b) * np.sqrt(row_weights(b) / total)[:, None] for b in chunks(blocks))
    R = rank.triangle(
        itertools.chain(pieces, [np.diag(np.sqrt(ridge[columns]) / scale)]), len(scale)
    )
    pivots = np.diag(R)
    R += np.diag(pivots == 0)  # a direction without curvature is left as it is
    inverse = np.linalg.inv(R * np.where(pivots < 0, -1, 1)[:, None])

    used = (scaled(b)[weights_of(b) > 0] @ inverse for b in chunks(blocks))
    sums = np.sum([np.append((X**2).sum(axis=0), len(X)) for X in used], axis=0)
    sizes, rotation = np.ones(len(columns)), np.eye(len(columns))
    sizes[columns] = np.maximum(np.sqrt(sums[:-1] / sums[-1]), 1e-3)
    rotation[np.ix_(columns, columns)] = inverse
    return basis._replace(rotation=rotation), sizes


def _mixable(model: Model, spread: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The columns that a rotation may combine, and the L2 strength on each.

    An L1 penalty needs its columns left apart, or its zeros would not be exact.
    """
    penalty, p = model.penalty, len(model.unpenalised)
    if not model.is_ridge:
        return model.unpenalised, np.zeros(p)
    assert isinstance(penalty, penalties.Shrinkage)
    return np.ones(p, bool), penalties.strengths(penalty, penalty.alpha, spread)[1]


def _moments(
    blocks: Blocks, is_intercept: np.ndarray, center: np.ndarray, columns: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The root mean square of every centred column, and the correlations of some."""
    first = int(is_intercept[:1].sum())

    def of_chunk(block: Block) -> tuple[int, np.ndarray, np.ndarray]:
        X = block.X if weights_of(block).all() else block.X[weights_of(block) > 0]
        if is_sparse(X):
            part = Basis(is_intercept[columns], center[columns], np.ones(columns.sum()))
            gram = Centred(X[:, columns[first:]], part).gram(np.ones(X.shape[0]))
            return X.shape[0], _sparse_squares(X, center[first:]), gram
        full = with_intercept(X, bool(first))
        full -= center
        some = full if columns.all() else full[:, columns]
        return len(X), np.einsum("ij,ij->j", full, full)[first:], some.T @ some

    n, squares, gram = 0, np.zeros(len(center) - first), np.zeros((columns.sum(),) * 2)
    for rows, more_squares, more_gram in in_threads(of_chunk, chunks(blocks)):
        n, squares, gram = n + rows, squares + more_squares, gram + more_gram
    scale = np.concatenate([[1.0][:first], np.sqrt(squares / n)])
    units = np.where(scale > 0, scale, 1)[columns]
    return scale, gram / (n * units[:, None] * units)


def _sparse_squares(X: Any, center: np.ndarray) -> np.ndarray:
    stored, where = X.data, X.indices
    zeros = X.shape[0] - np.bincount(where, minlength=len(center))
    return np.bincount(where, (stored - center[where]) ** 2, len(center)) + zeros * center**2


def standard_deviations(
    blocks: Blocks, intercept: bool, weights: np.ndarray | None = None
) -> np.ndarray:
    """Weighted, with no correction for degrees of freedom, as in glmnet. 1 for a constant.

    `weights`, or a batch of them, take the place of those of a block in memory.
    """
    first = next(iter(blocks))
    if weights is not None and weights.ndim > 1:
        return np.stack([standard_deviations(blocks, intercept, w) for w in weights])
    if weights is not None:
        blocks = (first := first._replace(weights=weights),)
    variance = _sparse_variance(first) if is_sparse(first.X) else _dense_variance(blocks)
    return np.concatenate([[1.0][:intercept], np.sqrt(np.where(variance > 0, variance, 1))])


def _dense_variance(blocks: Blocks) -> np.ndarray:
    total, sums, squares, origin = 0.0, 0.0, 0.0, None
    for chunk in chunks(blocks):
        w = weights_of(chunk)
        if w.any():
            # Measured from one of the rows, a timestamp keeps its digits and a constant is zero.
            origin = chunk.X[w.argmax()] if origin is None else origin
            X = chunk.X - origin
            total, sums, squares = total + w.sum(), sums + w @ X, squares + w @ (X * X)
    return np.asarray(squares / total - (sums / total) ** 2)


def _sparse_variance(block: Block) -> np.ndarray:
    w, p = weights_of(block), block.X.shape[1]
    X, w = (block.X, w / w.sum()) if w.all() else (block.X[w > 0], w[w > 0] / w.sum())
    shares = np.repeat(w, np.diff(X.indptr))
    # As for dense rows, but only a column with no zeros can be shifted and stay sparse.
    origin = X[[w.argmax()]].toarray()[0] * (np.bincount(X.indices, minlength=p) == len(w))
    shifted = X.data - origin[X.indices]
    mean, square = (np.bincount(X.indices, shares * shifted**k, p) for k in (1, 2))
    return square - mean**2
