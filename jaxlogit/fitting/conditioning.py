"""Choosing the columns' scaling, at a cost that grows only with the trouble that they give."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from jaxlogit.core import penalties
from jaxlogit.core.solvers.hessians import Formed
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
from jaxlogit.fitting.basis import Scaling
from jaxlogit.fitting.centred import Centred
from jaxlogit.fitting.factored import Factored
from jaxlogit.fitting.method import Method
from jaxlogit.fitting.model import Model
from jaxlogit.runtime.threads import in_threads

HEALTHY = 1e-6  # the least eigenvalue of the columns' correlations that needs no rotation


class Conditioned(NamedTuple):
    scaling: Scaling
    aliased: np.ndarray  # which columns are redundant
    sizes: np.ndarray  # the root mean square of each column, once scaled


class _Segment(NamedTuple):
    """Some columns that may be mixed with each other, as a design of their own."""

    columns: np.ndarray
    blocks: Blocks
    intercept: bool  # whether the first is of ones. The blocks then leave it out
    loose: np.ndarray  # those that may be redundant
    fixed: np.ndarray
    ridge: np.ndarray | None  # the strength on each, if penalised columns may be mixed too
    are_effects: bool  # whether the columns are those of random effects

    @property
    def mixable(self) -> np.ndarray:
        """Under L1 the columns must stay apart, or zeros would not be exact."""
        return self.loose if self.ridge is None else ~self.fixed


def condition(
    model: Model, blocks: Blocks, method: Method, ridge: np.ndarray | None
) -> Conditioned:
    """The scaling of every column, found one segment of the layout at a time."""
    width = model.width
    intercepts, center, scale, rotation = [], np.zeros(width), np.ones(width), None
    aliased, sizes = np.zeros(width, bool), np.ones(width)
    for segment in _segments(model, blocks, None if method.is_matrix_free else ridge):
        own = segment.columns
        scaling, aliased[own], sizes[own] = _condition_segment(segment, method)
        center[own], scale[own] = scaling.center, scaling.scale
        if segment.intercept:
            intercepts.append(int(own[0]))
        if scaling.rotation is not None:
            rotation = np.eye(width) if rotation is None else rotation
            rotation[np.ix_(own, own)] = scaling.rotation
    return Conditioned(Scaling(tuple(intercepts), center, scale, rotation), aliased, sizes)


def null_space(model: Model, blocks: Blocks, aliased: np.ndarray) -> np.ndarray:
    """For each redundant column, a combination of the columns that is zero in every row."""
    nulls = [np.zeros((model.width, 0))]
    for segment in _segments(model, blocks, None) if aliased.any() else ():
        if aliased[segment.columns].any():
            own = rank.null_space(segment.blocks, segment.intercept, segment.loose)
            nulls.append(np.zeros((model.width, own.shape[1])))
            nulls[-1][segment.columns] = own
    return np.hstack(nulls)


def rotate_to_weights(
    model: Model,
    blocks: Blocks,
    found: Conditioned,
    ridge: np.ndarray | None,
    row_weights: Callable[[Block], np.ndarray],
) -> Conditioned:
    """For a model of one segment: columns that are orthonormal under other weights."""
    (segment,) = _segments(model, blocks, ridge)
    return _rotated(segment, found.scaling, found.aliased, row_weights)


def ridge_of(model: Model, column_sds: np.ndarray | None, total: float) -> np.ndarray | None:
    """The curvature that a ridge or a prior adds to the mean loss, for each column."""
    if model.prior is not None:
        return model.prior.strengths / total
    penalty = cast(penalties.Shrinkage, model.penalty)
    return penalties.strengths(penalty, penalty.alpha, column_sds)[1] if model.is_ridge else None


def _segments(model: Model, blocks: Blocks, ridge: np.ndarray | None) -> Iterator[_Segment]:
    if isinstance(blocks, tuple):
        blocks = tuple(map(model.family.informative, blocks))
    for own in filter(len, model.layout.segments):
        rows, intercept = blocks, model.intercept and own[0] == 0
        if len(own) < model.width or np.any(np.diff(own) < 0):
            (block,) = blocks
            X = with_intercept(block.X, model.intercept)[:, own]
            intercept = intercept or (own[0] >= model.family.n_main and np.all(X[:, 0] == 1))
            rows = (block._replace(X=X[:, int(intercept) :]),)
        loose, fixed = model.loose_columns[own], model.fixed_columns[own]
        own_ridge = None if ridge is None else ridge[own]
        are_effects = model.family.structure.whitens_groups and own[0] >= model.family.n_main
        yield _Segment(own, rows, bool(intercept), loose, fixed, own_ridge, bool(are_effects))


def _condition_segment(segment: _Segment, method: Method) -> Conditioned:
    """Centre and scale. Only if the columns are then still nearly collinear, look further."""
    blocks, mixable, width = segment.blocks, segment.mixable, len(segment.columns)
    center, aliased, sizes = _centres(segment, method), np.zeros(width, bool), np.ones(width)
    ridge = np.zeros(width) if segment.ridge is None else segment.ridge

    if method.levels:
        (block,) = blocks
        used = (weights_of(block) > 0) / np.count_nonzero(weights_of(block))
        with np.errstate(all="ignore"):
            scaling = _scaling(segment, center, _moments(segment, blocks, center, aliased)[0])
            gram = Factored.of(block.X, scaling, method.levels).bordered(used)
        if gram.plus_diagonal(ridge / scaling.scale**2).restrict(~segment.fixed).exceeds(HEALTHY):
            return Conditioned(scaling, aliased, sizes)

    # More rows cannot lower the rank, so a healthy sample settles it for all of them.
    for rows in ((rank.sample_rows(blocks, 2000 + 4 * int(mixable.sum())),), blocks):
        with np.errstate(over="ignore", invalid="ignore"):
            scale, gram = _moments(segment, rows, center, mixable)
        if not np.isfinite(scale).all():
            raise DataError("A column has values beyond 1e150, whose squares overflow. Rescale it.")
        scaling = _scaling(segment, center, scale)
        gram += np.diag((ridge / scaling.scale**2)[mixable])
        if Formed(gram).exceeds(HEALTHY) and (rows is blocks or scale.all()):
            return Conditioned(scaling, aliased, sizes)

    if segment.loose.any():
        aliased[segment.loose] = ~rank.span(blocks, segment.intercept, segment.loose).kept
    kept = ~aliased[mixable]
    if Formed(gram[np.ix_(kept, kept)]).exceeds(HEALTHY):
        return Conditioned(scaling, aliased, sizes)
    return _rotated(segment, scaling, aliased, lambda block: weights_of(block) > 0)


def _scaling(segment: _Segment, center: np.ndarray, scale: np.ndarray) -> Scaling:
    scale = np.where(scale > 0, scale, 1)
    # A power of two takes a fixed value to θ and back with no rounding.
    scale[segment.fixed] = 2 ** np.round(np.log2(scale[segment.fixed]))
    return Scaling((0,) if segment.intercept else (), center, scale)


def _centres(segment: _Segment, method: Method) -> np.ndarray:
    """A free intercept makes up for them. A fixed coefficient must act alone, and so has none."""
    center = np.zeros(len(segment.columns))
    if not segment.intercept or segment.fixed[0]:
        return center
    few = rank.sample_rows(segment.blocks, 31).X
    if segment.are_effects:  # Their centres shape the quadrature, so row order must not move them.
        (block,) = segment.blocks
        center[1:] = [
            np.quantile(x, 0.5, weights=weights_of(block), method="inverted_cdf") for x in block.X.T
        ]
    elif method.is_matrix_free:
        # Small errors in many medians add up, and slow conjugate gradients.
        with np.errstate(over="ignore", invalid="ignore"):
            means = rank.sample_rows(segment.blocks, 2000).X.mean(axis=0)
        ends = few.min(axis=0), few.max(axis=0)
        center[1:] = np.clip(means, *(end.toarray() if is_sparse(few) else end for end in ends))
    else:
        center[1:] = rank.middle(with_intercept(few, False))
    if method.levels:
        center[method.levels.levels] = 0  # centring would fill a sparse column
    center[segment.fixed] = 0
    return center


def _rotated(
    segment: _Segment,
    scaling: Scaling,
    aliased: np.ndarray,
    row_weights: Callable[[Block], np.ndarray],
) -> Conditioned:
    """Columns that are orthonormal under the given weights.

    The rotation comes from a QR decomposition of X, which keeps twice the digits that XᵀX would.
    """
    blocks, columns = segment.blocks, segment.mixable & ~aliased
    ridge = np.zeros(len(columns)) if segment.ridge is None else segment.ridge
    center, scale = scaling.center[columns], scaling.scale[columns]

    def scaled(block: Block) -> np.ndarray:
        return (chosen_columns(block.X, segment.intercept, columns) - center) / scale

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
    return Conditioned(scaling._replace(rotation=rotation), aliased, sizes)


def _moments(
    segment: _Segment, blocks: Blocks, center: np.ndarray, columns: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The root mean square of every centred column, and the correlations of some."""
    first = int(segment.intercept)

    def of_chunk(block: Block) -> tuple[int, np.ndarray, np.ndarray]:
        X = block.X if weights_of(block).all() else block.X[weights_of(block) > 0]
        if is_sparse(X):
            part = _scaling(segment, center, np.ones(len(center))).only(np.flatnonzero(columns))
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
    stored, where = X.data, X.indices.astype(np.intp)  # once, and not in each use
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
