"""The coordinates in which refits of one X are all alike, and its rows laid out for them.

A refit's unknown is u, and its coefficients are θ + unit·axes·u. Over u the full data's Hessian is
the identity, and a length of 1 is one standard error.
"""

from typing import Any, NamedTuple, cast

import jax
import numpy as np
import pandas as pd

from jaxlogit.core import linear
from jaxlogit.core.autodiff import row_derivatives
from jaxlogit.core.control import Array, each
from jaxlogit.core.matrix import Dense, product
from jaxlogit.core.solvers.hessians import restrict
from jaxlogit.core.units.rows import Rows
from jaxlogit.data.chunks import take, weights_of
from jaxlogit.fitting.problem import Problem
from jaxlogit.fitting.reweighting import TiledRows, Tiling, hessians
from jaxlogit.runtime.threads import batches, in_threads

_MOST_ROUNDING = 1e-5  # in standard errors. If float32 would leave more, the rows are float64
_LEAST_TOTAL = 1e-15  # of the weights. Far smaller ones would underflow in float32
_SAMPLED_PER_COEFFICIENT = 12  # rows
_LEAST_SAMPLED = 256


class Sample(NamedTuple):
    """Each refit computes the Hessian of these rows, and borrows the rest from the full data."""

    positions: Array  # None if they are all the rows
    rows: Rows  # whose offset is z at the estimate
    borrowed_hessian: Array = 0.0


class Coordinates(NamedTuple):
    """The methods take u with the batch last."""

    theta: Array
    free: Array
    penalty: Any
    prior_total: Array  # the full data's weight, if the penalty is a prior. Otherwise None
    unit: Array  # a standard error, along directions in which the mean loss has a curvature of 1
    axes: Array  # those directions
    rows: TiledRows  # with whitened columns, which lose no digits however collinear X is
    rotation: Array  # from the axes to those columns' coefficients. None if they are the same
    sums: Array  # the fit's own Xᵀ(w·r), for those columns
    sample: Sample
    widest_move: Array  # of any z, for a unit of u
    usual_length: Array  # of a refit's u
    rounding: Array  # of a gradient over u

    def coefficients(self, u: Array) -> Array:
        """With the batch first."""
        return self.theta + self.unit * (self.axes @ u).T

    def gradient(
        self, u: Array, tiles: Array, totals: Array, n_rows: int, has_moved: bool = True
    ) -> Array:
        sums = self.sums + self.rows.gradient_changes(self._shifts(u), tiles, n_rows, has_moved)
        along_axes = sums.T if self.rotation is None else self.rotation @ sums.T
        gradient = along_axes / (self.unit * totals)
        if self.penalty is None:
            return gradient
        if isinstance(gradient, np.ndarray):
            return gradient + self.penalty_at(u, totals, 1)[0]
        slopes = jax.vmap(lambda one, total: self.penalty_at(one, total, 1)[0], (1, 0), 1)
        return gradient + slopes(u, totals)

    def sampled_hessian(self, u: Array, weights: Array, totals: Array) -> Array:
        """Of the loss, with the batch first. If it is traced, it is for one refit."""
        sums = hessians(self.rows.loss, self.sample.rows, self._shifts(u), weights)
        if self.rotation is not None:
            sums = product(product(sums, self.rotation.T).mT, self.rotation.T)
        return sums / each(each(totals))

    def penalty_at(self, u: Array, totals: Array, order: int) -> tuple[Array, Array]:
        """Its gradient and, with an `order` of 2, its Hessian. If it is traced, for one refit."""
        _, slope, bend = self.penalty.expand(None, self.coefficients(u), order)
        # A prior counts once, so its share of a mean loss falls as the weights rise.
        share = np.ones(()) if self.prior_total is None else self.prior_total / totals
        bend = each(each(share)) * (self.axes.T @ bend @ self.axes) if order == 2 else None
        return share * (slope @ self.axes).T / self.unit, bend

    def _shifts(self, u: Array) -> Array:
        return self.unit * (u.T if self.rotation is None else u.T @ self.rotation)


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
    rotation, whitening = None, axes.T
    if model.family.n_predictors > 1:  # they must share one set of columns
        rotation, whitening = np.linalg.qr(axes.T.reshape(-1, model.width))
        rotation = rotation.reshape(len(theta), -1)
    rows, sums, covariance, by_row = _whitened(
        problem, theta, whitening, variances, tiling, np.float32
    )

    # Along these axes the Hessian is the identity, so a refit's estimate varies as its gradient.
    covariance = covariance / problem.total**2
    covariance = covariance if rotation is None else rotation @ covariance @ rotation.T
    unit = _standard_error(covariance[free][:, free], variances[weights > 0] / weights[weights > 0])

    rounding = _rounding(by_row, weights) / (unit * problem.total)
    is_fine = rounding * np.finfo(np.float32).eps / 2 <= _MOST_ROUNDING
    dtype = np.float32 if is_fine and problem.total > _LEAST_TOTAL else np.float64
    if dtype is np.float64:
        rows, *_ = _whitened(problem, theta, whitening, variances, tiling, dtype)
    positions = _sampled(weights * by_row.squared_length * by_row.curvature, len(theta))
    space = Coordinates(
        theta=theta,
        free=free,
        penalty=problem.objective.penalty,
        prior_total=None if model.prior is None else problem.total,
        unit=unit,
        axes=axes,
        rows=rows,
        rotation=rotation,
        sums=sums,
        sample=Sample(None, rows.take(positions, model.width)),
        widest_move=unit * by_row.squared_length.max() ** 0.5,
        usual_length=np.trace(covariance) ** 0.5 / unit,
        rounding=rounding * np.finfo(dtype).eps / 2,
    )
    if len(positions) == problem.n_rows:
        return space
    zero, total = np.zeros((len(theta), 1)), np.array([problem.total])
    own = space.sampled_hessian(zero, weights[None, positions], total)
    own = own if space.penalty is None else own + space.penalty_at(zero, total, 2)[1]
    return space._replace(sample=Sample(positions, space.sample.rows, np.eye(len(theta)) - own[0]))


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
    problem: Problem,
    theta: np.ndarray,
    whitening: np.ndarray,
    variances: np.ndarray,
    tiling: Tiling,
    dtype: Any,
) -> tuple[TiledRows, np.ndarray, np.ndarray, _ByRow]:
    """The rows in tiles, their Xᵀ(w·r) and its covariance, and what else is needed of each."""
    loss, width, like = problem.model.family.loss, len(whitening), _rows_at(problem, theta, [0])
    tiled, largest = TiledRows.blank(loss, tiling, like, problem.n_rows, dtype), variances.max()

    def fill(some: slice) -> tuple[np.ndarray, np.ndarray, _ByRow]:
        rows = _rows_at(problem, theta, some)
        z, X = rows.offset, cast(Dense, rows.X).columns.T @ whitening.T
        _, residuals, curvatures = row_derivatives(loss, z, rows.y)
        sums = (rows.weights * residuals) @ X
        tiled.X[some, :width], tiled.z[:, some], tiled.y[:, some] = X, z, rows.y
        tiled.weights[some] = rows.weights

        # Scaled to the largest variance, so that tiny weights do not underflow in float32.
        varying = (residuals * np.sqrt(variances[some] / largest)).astype(dtype)
        scores = np.einsum("kn,nj->nkj", varying, tiled.X[some, :width]).reshape(len(X), -1)
        by_row = _ByRow(
            z=np.abs(z).sum(axis=0),
            squared_residual=(residuals**2).sum(axis=0),
            curvature=np.abs(curvatures).sum(axis=(0, 1)),
            squared_length=np.einsum("nj,nj->n", X, X),
        )
        return sums.ravel(), (scores.T @ scores).astype(float), by_row

    chunks = batches(problem.n_rows, 8 * max(len(theta), len(like.offset) ** 2), 2**20)
    sums, covariances, by_row = zip(*in_threads(fill, chunks), strict=True)
    by_row = _ByRow(*map(np.concatenate, zip(*by_row, strict=True)))
    return tiled, np.sum(sums, axis=0), largest * np.sum(covariances, axis=0), by_row


def _rounding(by_row: _ByRow, weights: np.ndarray) -> np.ndarray:
    """The error of Xᵀ(w·r), for each unit of relative error in z and in the residuals.

    The errors of different rows mostly cancel, but those of rows with the same z add up.
    """
    of_residuals = by_row.squared_residual**0.5 + by_row.curvature * (1 + by_row.z)
    errors = weights * of_residuals * by_row.squared_length**0.5
    return np.sqrt(np.sum(np.bincount(pd.factorize(by_row.z)[0], errors) ** 2))


def _sampled(leverages: np.ndarray, size: int) -> np.ndarray:
    """A systematic sample in proportion to leverage, which has rows for every direction."""
    n_rows, n_sampled = len(leverages), max(_LEAST_SAMPLED, _SAMPLED_PER_COEFFICIENT * size)
    if 2 * n_sampled >= n_rows:
        return np.arange(n_rows)
    expected = np.cumsum(np.minimum(1, n_sampled * leverages / leverages.sum()))
    return np.unique(np.searchsorted(expected, np.arange(0.5, expected[-1])))
