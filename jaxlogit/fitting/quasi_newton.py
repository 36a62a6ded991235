"""Many refits of one X under different row weights, each for the price of a few gradients.

Every refit starts at the full-data estimate, where its Hessian over u is near the identity. So
BFGS needs a handful of steps, and a step of the whole batch is two matrix products. Those steps
run in float32. A last step in full precision corrects them, and proves the result or disowns it.
docs/methods.md derives the bounds. Here the batch is the last axis of u.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.core import linear
from jaxlogit.core.autodiff import row_derivatives
from jaxlogit.core.matrix import Dense, block_gram
from jaxlogit.core.solvers.hessians import restrict
from jaxlogit.fitting.problem import Problem
from jaxlogit.fitting.rank import triangle
from jaxlogit.fitting.reweighting import TiledRows

TOLERANCE = 1e-4  # in standard errors, on a cautious estimate of the error
ROUGH_STEPS = 10  # a separated refit never arrives
_EXACT_STEPS = 4
_SAMPLED_PER_COEFFICIENT = 12  # rows
_LEAST_SAMPLED = 256
_CACHED_WEIGHTS = 2**17


class _Sample(NamedTuple):
    """Each refit computes the Hessian of these rows, and borrows the rest from the full data."""

    positions: np.ndarray | None  # None if they are all the rows
    tiled: TiledRows
    borrowed_hessian: Any


class QuasiNewton:
    """A refit's unknown is u, and its coefficients are θ + axes·u. Over u the full-data Hessian is
    the identity, and a unit is one standard error."""

    def __init__(
        self,
        problem: Problem,
        theta: np.ndarray,
        hessian: np.ndarray,
        variances: np.ndarray,
        devices: Sequence[Any] | None,
    ) -> None:
        """`variances` says how much each row's weight varies between refits."""
        model, free, n = problem.model, problem.free, problem.n_rows
        self.layout, self.objective = model.layout, problem.objective
        self.theta, self.hessian = theta, hessian

        columns = problem.scaling.columns(problem.block.X, np.empty((n, model.width)).T)
        rows = model.family.rows(Dense(columns), problem.block)
        rows = rows._replace(offset=rows.predictors(theta))
        self.rough = TiledRows(model.family.loss, rows, np.float32, devices)
        self.exact = TiledRows(model.family.loss, rows, float, devices)
        _, residuals, curvatures = row_derivatives(model.family.loss, rows.offset, rows.y)
        # At u = 0 every refit has the same residuals, so its gradient is one plain product.
        self.scores = (residuals[:, None] * columns).reshape(-1, n).T.astype(np.float32, "C")

        # Along these axes the Hessian is the identity, so a refit's estimate varies as its gradient
        # does. They are then scaled to make that variance 1, on average over the axes.
        axes = linear.inverse_root(restrict(hessian, free)) * free
        squared_lengths = _squared_lengths(columns, axes)
        variance_of_sum = (variances * squared_lengths) @ np.mean(residuals**2, axis=0)
        self.precision = free.sum() * problem.total**2 / variance_of_sum
        self.axes = axes / self.precision**0.5
        self.inverse_axes = self.precision * self.axes.T @ hessian
        self.widest_move = (squared_lengths.max() / self.precision) ** 0.5  # of z, for a unit of u

        leverages = rows.weights * squared_lengths * np.abs(curvatures).sum(axis=(0, 1))
        self.sample = self._sample(leverages, curvatures * rows.weights / problem.total)

    def _sample(self, leverages: np.ndarray, curvatures: np.ndarray) -> _Sample:
        """A systematic sample in proportion to leverage, which has rows for every direction."""
        size = max(_LEAST_SAMPLED, _SAMPLED_PER_COEFFICIENT * len(self.theta))
        if size >= len(leverages):
            return _Sample(None, self.rough, 0.0)
        expected = np.cumsum(np.minimum(1, size * leverages / leverages.sum()))
        picked = np.unique(np.searchsorted(expected, np.arange(0.5, expected[-1])))
        tiled = self.rough.only(picked)
        own = self._plus_penalty(block_gram(tiled.rows.X, curvatures[..., picked]), self.theta)
        return _Sample(picked, tiled, self.hessian - own)

    def __call__(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """θ for each row of weights, and whether it is proven to be the minimum."""
        are_counts = weights.dtype == np.uint8  # whose tiles serve in either precision
        totals = weights.sum(axis=1, dtype=np.uint32 if are_counts else float) * 1.0
        tiles = self.rough.cut(weights)
        proven = np.zeros(len(weights), bool)
        left = np.arange(len(weights))
        with np.errstate(all="ignore"):
            u, slack = self._descend(weights, tiles, totals)
            for _ in range(_EXACT_STEPS):
                if not are_counts or len(left) < len(proven):
                    tiles = self.exact.cut(weights)
                step, is_finite = self._correct(u[:, left], weights, tiles, totals)
                u[:, left] += step
                is_near = self._error_after(_length(step), slack) <= TOLERANCE
                proven[left] = is_finite & is_near
                again = is_finite & ~is_near
                if not again.any():
                    break
                left, weights, totals = left[again], weights[again], totals[again]
        return self._theta_at(u), proven

    def _descend(
        self, weights: np.ndarray, tiles: Any, totals: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """BFGS: where each refit ends, and the share by which a borrowed Hessian may be wrong."""
        u = np.zeros((len(self.theta), len(weights)))
        ends = np.empty_like(u)
        left = np.arange(len(weights))
        inverse = _InverseHessians(*u.shape)
        gradient = self._gradient_from_sums(self._sums_at_estimate(weights), u, totals)
        step = full_step = -gradient
        longest_step = 3 * len(u) ** 0.5  # with no line search to catch it, none may be long
        slack = 0.0
        for k in range(ROUGH_STEPS):
            u = u + step
            previous = gradient
            gradient = self._gradient(self.rough, u, tiles, totals)
            full_step = inverse.update(step, full_step, gradient - previous, gradient)

            full_length = _length(full_step)
            length = np.minimum(full_length, longest_step)
            contraction = np.nan_to_num(length / _length(step))
            step = full_step * np.fmin(1, length / full_length)
            ends[:, left] = u + step
            if k == 0 and self.sample.positions is not None:
                # The first step took every Hessian for the identity, and shows how wrong that is.
                worst = np.clip(contraction.max(), 0.5 / len(left), 0.9)
                slack = 3 * worst / (1 - worst)

            # Go on while the exact step would leave too much error, and the steps still shrink.
            going = self._error_after(1.5 * contraction * length, slack) > TOLERANCE
            going &= (contraction <= 0.9) | (k < 3)
            if not going.any():
                break
            # Members leave once that frees a tile, or a good part of the work on the host.
            frees_a_tile = self.rough.tiles_for(going.sum()) < self.rough.tiles_for(len(left))
            if frees_a_tile or going.mean() < 0.5:
                left, weights, totals = left[going], weights[going], totals[going]
                u, gradient, full_step, step = (a[:, going] for a in (u, gradient, full_step, step))
                inverse.keep(going)
                tiles = self.rough.cut(weights)
        return ends, slack

    def _correct(
        self, u: np.ndarray, weights: np.ndarray, tiles: Any, totals: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """A Newton step with the sample's own curvature, and whether a minimum is sure to be near.

        A zero gradient is not enough: a refit may have lost every row that bears on a coefficient.
        But if the true Newton step moves no z by more than ¼, the minimum is finite and unique.
        """
        free, sample = self.objective.free, self.sample
        gradient = self._gradient(self.exact, u, tiles, totals)
        if sample.positions is not None:
            tiles = sample.tiled.cut(weights[:, sample.positions])
        elif weights.dtype != np.uint8:
            tiles = sample.tiled.cut(weights)
        own = block_gram(sample.tiled.rows.X, sample.tiled.curvatures(self._shifts(u), tiles))
        own /= totals[:, None, None]
        own = self._plus_penalty(own, self._theta_at(u))
        factor = linear.cholesky(restrict(own + sample.borrowed_hessian, free))
        slope = gradient.T @ self.inverse_axes / self.precision  # over θ
        step = -self.inverse_axes @ linear.cho_solve(factor, slope * free).T
        if sample.positions is None:  # then this is the true step, unless the Hessian is singular
            least = 1e-9 * linear.diagonal(self.hessian).max() * free
            is_regular = (linear.diagonal(factor) ** 2 > least).all(axis=1)
            return step, is_regular & (self.widest_move * _length(step) < 0.25)
        # The true Hessian is at least the sample's, so it is enough that the sample's is large.
        needed = 4 * self.widest_move * _length(gradient) + 1e-9
        margin = linear.cholesky(restrict(own - needed[:, None, None] * self.hessian, free))
        return step, (linear.diagonal(margin) > 0).all(axis=1)

    def _plus_penalty(self, hessian: np.ndarray, theta: np.ndarray) -> np.ndarray:
        penalty = self.objective.penalty
        if penalty is None:
            return hessian
        return hessian + penalty.expand(self.objective, theta, 2).hessian

    def _theta_at(self, u: np.ndarray) -> np.ndarray:
        return self.theta + (self.axes @ u).T

    def _shifts(self, u: np.ndarray) -> np.ndarray:
        return self.layout.by_predictor(u.T @ self.axes.T)

    def _gradient(self, rows: TiledRows, u: np.ndarray, tiles: Any, totals: np.ndarray) -> Any:
        return self._gradient_from_sums(rows.gradients(self._shifts(u), tiles), u, totals)

    def _sums_at_estimate(self, weights: np.ndarray) -> Any:
        """Xᵀ(w·r) at u = 0, over so few rows at a time that their weights stay in the cache."""
        n_rows = max(_CACHED_WEIGHTS // len(weights), 256)
        parts = (slice(start, start + n_rows) for start in range(0, len(self.scores), n_rows))
        return sum(weights[:, rows].astype(np.float32) @ self.scores[rows] for rows in parts)

    def _gradient_from_sums(self, sums: np.ndarray, u: np.ndarray, totals: np.ndarray) -> Any:
        """The gradient over u, with the penalty's, from each refit's Xᵀ(w·r)."""
        to_u = self.precision * self.axes.T
        gradient = to_u @ sums.reshape(len(sums), -1).T / totals
        if (penalty := self.objective.penalty) is not None:
            gradient += to_u @ penalty.expand(self.objective, self._theta_at(u), 1).gradient.T
        return gradient

    def _error_after(self, length: np.ndarray, slack: float) -> np.ndarray:
        """What a last step leaves: its length, times the share by which its Hessian is wrong."""
        return length * (self.widest_move * length + slack)


class _InverseHessians:
    """For each member, BFGS's B = I + Σ (step·partnerᵀ + partner·stepᵀ), never multiplied out."""

    def __init__(self, size: int, n_members: int) -> None:
        self.pairs = np.empty((ROUGH_STEPS, 2, size, n_members))  # each step and its partner
        self.n_steps = 0

    def update(
        self, step: np.ndarray, full_step: np.ndarray, change: np.ndarray, gradient: np.ndarray
    ) -> np.ndarray:
        """Learn from the `change` of gradient over `step`, and give the next step, −B·gradient.

        `full_step` is the last such result, of which `step` may have been only a part.
        """
        k = self.n_steps
        B_gradient = gradient + _rank_two(self.pairs[:k], gradient)
        B_change = B_gradient + full_step
        curvature = _dot(step, change)
        rho = np.where(curvature > 1e-12, 1 / curvature, 0)
        self.pairs[k, 0] = step
        self.pairs[k, 1] = rho * ((1 + rho * _dot(change, B_change)) * step / 2 - B_change)
        self.n_steps += 1
        return -(B_gradient + _rank_two(self.pairs[k : k + 1], gradient))

    def keep(self, members: np.ndarray) -> None:
        kept = self.pairs[: self.n_steps, ..., members]
        self.pairs = np.empty((ROUGH_STEPS, *kept.shape[1:]))
        self.pairs[: self.n_steps] = kept


def _rank_two(pairs: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Σ (a·bᵀ + b·aᵀ)·vector over the pairs (a, b), for each member."""
    return np.einsum("kpib,kpb->ib", pairs, np.einsum("kpib,ib->kpb", pairs, vectors)[:, ::-1])


def _squared_lengths(columns: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """For each row, the sum of squares of how far each of the axes moves each of its z."""
    root = triangle([axes.T.reshape(-1, len(columns))], len(columns))
    whitened = columns.T.astype(np.float32) @ root.T.astype(np.float32)
    return np.einsum("ij,ij->i", whitened, whitened).astype(float)


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ib,ib->b", a, b)


def _length(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(_dot(vectors, vectors))
