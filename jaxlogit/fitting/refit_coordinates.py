"""The coordinates in which refits of one X are all alike, and its rows laid out for them.

A refit's unknown is u, and its coefficients are θ + axes·u. Over u the full data's Hessian is the
identity, and a unit is one standard error. If the rows' weights vary unevenly, it is the least
standard error in any direction.
"""

from typing import Any, NamedTuple, cast

import jax
import numpy as np
import pandas as pd

from jaxlogit.core import linear
from jaxlogit.core.autodiff import row_derivatives
from jaxlogit.core.control import Array
from jaxlogit.core.matrix import Dense, block_gram, symmetric_gram
from jaxlogit.core.solvers.hessians import restrict
from jaxlogit.core.units.rows import Rows
from jaxlogit.data.chunks import take, weights_of
from jaxlogit.fitting.problem import Problem
from jaxlogit.fitting.reweighting import TiledRows, Tiling, weighted_sums
from jaxlogit.runtime.threads import batches, in_threads

_MOST_ROUNDING = 1e-5  # in standard errors. If float32 would leave more, the rows are float64
_LEAST_TOTAL = 1e-15  # of the weights. Far smaller ones would underflow in float32
_SAMPLED_PER_COEFFICIENT = 12  # rows
_LEAST_SAMPLED = 256


class Sample(NamedTuple):
    """Each refit computes the Hessian of these rows, and borrows the rest from the full data."""

    positions: Array  # None if they are all the rows
    rows: Rows  # whose offset is z at the estimate
    borrowed_hessian: Array


class Coordinates(NamedTuple):
    theta: Array
    free: Array
    penalty: Any
    hessian: Array  # of the mean loss, over θ
    pivots: Array  # the diagonal of its Cholesky factor
    precision: Array  # that Hessian, times this, is one over the variance of θ
    axes: Array
    inverse_axes: Array
    rows: TiledRows  # with whitened columns, which lose no digits however collinear X is
    moves: Array  # from u to those columns' coefficients, as u × predictors × columns
    sums: Array  # the fit's own Xᵀ(w·r), for those columns
    scores: Array  # each row's x·r at the estimate, which all the refits share, and then a 1
    sample: Sample
    widest_move: Array  # of any z, for a unit of u
    usual_length: Array  # of a refit's u
    rounding: Array  # of a gradient over u

    def gradient_at_estimate(self, weights: Array) -> tuple[Array, Array]:
        """Each refit's, as u × refits, and its total weight."""
        both = weighted_sums(weights, self.scores)
        sums, totals = both[:, :-1], both[:, -1]
        return self._over_u(sums, np.zeros((len(self.theta), 1)), totals), totals

    def gradient(self, u: Array, tiles: Array, totals: Array, n_rows: int) -> Array:
        shifts = (u.T @ self.moves.reshape(len(u), -1)).reshape(-1, *self.moves.shape[1:])
        return self._over_u(
            self.sums + self.rows.gradient_changes(shifts, tiles, n_rows), u, totals
        )

    def _over_u(self, sums: Array, u: Array, totals: Array) -> Array:
        gradient = self.moves.reshape(len(u), -1) @ sums.T / totals
        if (penalty := self.penalty) is not None:

            def slope(theta: Array) -> Array:
                return penalty.expand(None, theta, 1).gradient

            thetas = self.theta + (self.axes @ u).T
            slopes = slope(thetas) if isinstance(thetas, np.ndarray) else jax.vmap(slope)(thetas)
            gradient = gradient + self.axes.T @ slopes.T
        return self.precision * gradient


class _ByRow(NamedTuple):
    """At the estimate, each summed over the predictors."""

    z: np.ndarray
    squared_residual: np.ndarray
    curvature: np.ndarray
    squared_length: np.ndarray  # of the whitened row


def coordinates(
    problem: Problem, theta: np.ndarray, hessian: np.ndarray, variances: np.ndarray, tiling: Tiling
) -> Coordinates:
    """`variances` says how much each row's weight varies between refits."""
    model, free, weights = problem.model, problem.free, weights_of(problem.block)
    axes = linear.inverse_root(restrict(hessian, free)) * free
    moves, whitening = np.linalg.qr(axes.T.reshape(-1, model.width))
    rows, scores, sums, by_row = _whitened(problem, theta, whitening, tiling, np.float32)

    # Along these axes the Hessian is the identity, so a refit's estimate varies as its gradient.
    along = moves.reshape(len(theta), -1)[free]
    covariance = along @ _covariance(scores[:, :-1], variances) @ along.T / problem.total**2
    unit = _standard_error(covariance, variances[weights > 0] / weights[weights > 0])

    rounding = _rounding(by_row, weights) / (unit * problem.total)
    is_fine = rounding * np.finfo(np.float32).eps / 2 <= _MOST_ROUNDING
    dtype = np.float32 if is_fine and problem.total > _LEAST_TOTAL else np.float64
    if dtype is np.float64:
        rows, scores, _, _ = _whitened(problem, theta, whitening, tiling, dtype)
    leverages = weights * by_row.squared_length * by_row.curvature
    return Coordinates(
        theta=theta,
        free=free,
        penalty=problem.objective.penalty,
        hessian=hessian,
        pivots=linear.diagonal(linear.cholesky(restrict(hessian, free))),
        precision=unit**-2,
        axes=unit * axes,
        inverse_axes=axes.T @ hessian / unit,
        rows=rows,
        moves=unit * moves.reshape(len(theta), -1, model.width),
        sums=sums,
        scores=scores,
        sample=_sample(problem, theta, hessian, leverages),
        widest_move=unit * by_row.squared_length.max() ** 0.5,
        usual_length=np.trace(covariance) ** 0.5 / unit,
        rounding=rounding * np.finfo(dtype).eps / 2,
    )


def _covariance(scores: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Of the weighted sum of the scores, in their precision."""
    largest = variances.max()
    shares = (variances / largest).astype(scores.dtype)

    def of(some: slice) -> np.ndarray:
        return symmetric_gram(scores[some].T, shares[some]).astype(float)

    return largest * sum(in_threads(of, batches(len(scores), scores[0].nbytes, 2**20)))


def _standard_error(covariance: np.ndarray, copy_weights: np.ndarray) -> float:
    """The average over the axes, if every observation weighs the same.

    If not, some coefficient may rest on the lightest rows alone, and vary far less than the others.
    The average is then shrunk to theirs, but not below the least in any direction.
    """
    variances = np.linalg.eigvalsh(covariance)
    least = variances[0] - 1e-5 * variances[-1]  # less what float32 may have added
    return max(variances.mean() * copy_weights.min() / copy_weights.max(), least) ** 0.5


def _rows_at(problem: Problem, theta: np.ndarray, which: Any) -> Rows:
    block = take(problem.block, which)
    columns = problem.scaling.columns(block.X, np.empty((len(block.y), problem.model.width)).T)
    rows = problem.model.family.rows(Dense(columns), block)
    return rows._replace(offset=rows.predictors(theta))


def _whitened(
    problem: Problem, theta: np.ndarray, whitening: np.ndarray, tiling: Tiling, dtype: Any
) -> tuple[TiledRows, np.ndarray, np.ndarray, _ByRow]:
    """The rows in tiles, their scores, their Xᵀ(w·r), and what else is needed of each."""
    loss, width, like = problem.model.family.loss, len(whitening), _rows_at(problem, theta, [0])
    tiled = TiledRows.blank(loss, tiling, like, problem.n_rows, dtype)
    scores = np.empty((len(theta) + 1, problem.n_rows), dtype)
    scores[-1] = 1

    def fill(some: slice) -> tuple[np.ndarray, _ByRow]:
        rows = _rows_at(problem, theta, some)
        z, columns = rows.offset, whitening @ cast(Dense, rows.X).columns
        _, residuals, curvatures = row_derivatives(loss, z, rows.y)
        tiled.X[some, :width], tiled.z[:, some], tiled.y[:, some] = columns.T, z, rows.y
        tiled.weights[some] = rows.weights
        scores[:-1, some] = (residuals[:, None] * columns).reshape(len(theta), -1)
        sizes = np.abs(z), residuals**2, np.abs(curvatures).sum(axis=0), columns**2
        by_row = _ByRow(*(size.sum(axis=0) for size in sizes))
        return ((rows.weights * residuals) @ columns.T).ravel(), by_row

    chunks = batches(problem.n_rows, 8 * max(len(theta), len(like.offset) ** 2), 2**20)
    sums, by_row = zip(*in_threads(fill, chunks), strict=True)
    by_row = _ByRow(*map(np.concatenate, zip(*by_row, strict=True)))
    return tiled, scores.T, np.sum(sums, axis=0), by_row


def _rounding(by_row: _ByRow, weights: np.ndarray) -> np.ndarray:
    """The error of Xᵀ(w·r), for each unit of relative error in z and in the residuals.

    The errors of different rows mostly cancel, but those of rows with the same z add up.
    """
    of_residuals = by_row.squared_residual**0.5 + by_row.curvature * (1 + by_row.z)
    errors = weights * of_residuals * by_row.squared_length**0.5
    return np.sqrt(np.sum(np.bincount(pd.factorize(by_row.z)[0], errors) ** 2))


def _sample(
    problem: Problem, theta: np.ndarray, hessian: np.ndarray, leverages: np.ndarray
) -> Sample:
    """A systematic sample in proportion to leverage, which has rows for every direction."""
    size = max(_LEAST_SAMPLED, _SAMPLED_PER_COEFFICIENT * len(theta))
    if 2 * size >= len(leverages):
        return Sample(None, _rows_at(problem, theta, slice(None)), 0.0)
    expected = np.cumsum(np.minimum(1, size * leverages / leverages.sum()))
    picked = np.unique(np.searchsorted(expected, np.arange(0.5, expected[-1])))
    rows, penalty = _rows_at(problem, theta, picked), problem.objective.penalty
    curvatures = row_derivatives(problem.model.family.loss, rows.offset, rows.y).hessian
    own = block_gram(rows.X, curvatures * rows.weights / problem.total)
    if penalty is not None:
        own = own + penalty.expand(problem.objective, theta, 2).hessian
    return Sample(picked, rows, hessian - own)
