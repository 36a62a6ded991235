"""Many refits of one X under different row weights, each for the price of a few gradients.

Every refit starts at the full-data estimate, where its Hessian over u is near the identity. So
BFGS needs a handful of steps, and a step of the whole batch is two matrix products. Those steps
run in float32. A last step in full precision corrects them, and proves the result or disowns it.
docs/methods.md derives the bounds. Here the batch is the last axis of u.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxlogit.core import linear
from jaxlogit.core.autodiff import row_derivatives
from jaxlogit.core.control import each
from jaxlogit.core.matrix import Dense, block_gram
from jaxlogit.core.solvers.hessians import restrict
from jaxlogit.core.units.rows import Rows
from jaxlogit.fitting.problem import Problem
from jaxlogit.fitting.rank import triangle
from jaxlogit.fitting.reweighting import TiledRows

TOLERANCE = 1e-4  # in standard errors, on a cautious estimate of the error
ROUGH_STEPS = 10  # a separated refit never arrives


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
        columns = problem.scaling.columns(problem.block.X, np.empty((n, model.width)).T)
        rows, loss = model.family.rows(Dense(columns), problem.block), model.family.loss
        rows = rows._replace(offset=rows.predictors(theta))
        _, residuals, curvatures = row_derivatives(loss, rows.offset, rows.y)
        self.rough, self.exact = (TiledRows(loss, rows, t, devices) for t in (np.float32, float))

        axes = linear.inverse_root(restrict(hessian, free)) * free
        by_column = triangle([axes.T.reshape(-1, model.width)], model.width)
        whitened = columns.T.astype(np.float32) @ by_column.T.astype(np.float32)
        lengths = np.einsum("ij,ij->i", whitened, whitened).astype(float)  # over u, squared
        noise = (variances * lengths) @ np.mean(residuals**2, axis=0)
        self.precision = free.sum() * problem.total**2 / noise  # makes a unit one standard error
        self.axes = axes / self.precision**0.5
        self.inverse_axes = self.precision * self.axes.T @ hessian
        self.widest_move = (lengths.max() / self.precision) ** 0.5  # of any z, for a unit of u
        self.model, self.theta, self.hessian = model, theta, hessian
        self.objective = problem.objective
        # At u = 0 every refit has the same residuals, so its gradient is one plain product.
        self.scores = (residuals[:, None] * columns).reshape(-1, n).T.astype(np.float32, "C")

        # Each refit computes the Hessian of a sample of rows, and borrows that of the others from
        # the full data. Rows are picked by leverage, so that about 12 stand for every direction.
        self.sampled, self.sample_X, self.sample, self.borrowed_hessian = (
            None,
            rows.X,
            self.rough,
            0.0,
        )
        if (count := max(256, 12 * len(theta))) < n:
            leverage = rows.weights * lengths * np.abs(curvatures).sum(axis=(0, 1))
            running = np.cumsum(np.minimum(1, count * leverage / leverage.sum()))
            self.sampled = picked = np.unique(np.searchsorted(running, np.arange(0.5, running[-1])))
            self.sample_X = Dense(columns[:, picked])
            sample = Rows(self.sample_X, *(a[..., picked] for a in rows[1:]))
            self.sample = TiledRows(loss, sample, np.float32, devices)
            own = (curvatures * rows.weights / problem.total)[..., picked]
            self.borrowed_hessian = hessian - self._hessian_of_sample(own, theta)

    def __call__(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """θ for each row of weights, and whether it is proven to be the minimum."""
        totals = weights.sum(axis=1, dtype=np.uint32 if weights.dtype == np.uint8 else float) * 1.0
        tiles = self.rough.cut(weights)
        with np.errstate(all="ignore"):
            u, slack = self._descend(weights, tiles, totals)
            proven, left = np.zeros(len(weights), bool), np.arange(len(weights))
            for _ in range(4):
                if weights.dtype != np.uint8 or len(left) < len(proven):
                    tiles = self.exact.cut(weights)
                step, is_finite = self._correct(u[:, left], weights, tiles, totals)
                u[:, left] += step
                near = self._error_after(_length(step), slack) <= TOLERANCE
                proven[left], again = is_finite & near, is_finite & ~near
                if not again.any():
                    break
                left, weights, totals = left[again], weights[again], totals[again]
        return self.theta + (self.axes @ u).T, proven

    def _descend(
        self, weights: np.ndarray, tiles: Any, totals: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """BFGS, and the share by which a borrowed Hessian may be wrong."""
        size, count, slack = len(self.theta), len(weights), 0.0
        ends, left, u = np.empty((size, count)), np.arange(count), np.zeros((size, count))
        gradient = self._gradient_from_sums(self._sums_at_estimate(weights), u, totals)
        # The inverse Hessian is I + Σ (step·halfᵀ + half·stepᵀ), which is never multiplied out.
        steps, halves = np.empty((2, ROUGH_STEPS, size, count))
        scaled, step = gradient, -gradient  # the inverse times the gradient, and the step taken
        for k in range(ROUGH_STEPS):
            u, before, earlier = u + step, gradient, scaled
            gradient = self._gradient(self.rough, u, tiles, totals)
            scaled = gradient + _rank_two(steps[:k], halves[:k], gradient)
            change, mapped = gradient - before, scaled - earlier
            seen = _dot(step, change)
            rate = np.where(seen > 1e-12, 1 / seen, 0)
            steps[k], halves[k] = (
                step,
                rate * ((1 + rate * _dot(change, mapped)) * step / 2 - mapped),
            )
            scaled += _rank_two(steps[k : k + 1], halves[k : k + 1], gradient)

            # With no line search to catch it, a step may not be long.
            full, last = _length(scaled), _length(step)
            length = np.minimum(full, 3 * size**0.5)
            step, shrinking = scaled * -np.fmin(1, length / full), np.nan_to_num(length / last)
            if k == 0 and self.sampled is not None:
                # The first step took every Hessian for the identity, and shows how wrong that is.
                worst = np.clip(shrinking.max(), 0.5 / count, 0.9)
                slack = 3 * worst / (1 - worst)
            ends[:, left] = u + step
            going = self._error_after(1.5 * shrinking * length, slack) > TOLERANCE
            going &= (shrinking <= 0.9) | (k < 3)
            if not going.any():
                break
            # Members leave once that frees a tile, or a good part of the work on the host.
            if (
                going.mean() < 0.5
                or (going.sum() - 1) // self.rough.n_resamples
                < (len(going) - 1) // self.rough.n_resamples
            ):
                left, weights, totals = left[going], weights[going], totals[going]
                tiles = self.rough.cut(weights)
                u, gradient, scaled, step = (a[:, going] for a in (u, gradient, scaled, step))
                history = np.empty((2, ROUGH_STEPS, size, len(left)))
                history[:, : k + 1] = steps[: k + 1, :, going], halves[: k + 1, :, going]
                steps, halves = history
        return ends, slack

    def _correct(
        self, u: np.ndarray, weights: np.ndarray, tiles: Any, totals: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """A Newton step with the sample's own curvature, and whether a minimum is sure to be near.

        A zero gradient is not enough: a refit may have lost every row that bears on a coefficient.
        But if the true Newton step moves no z by more than ¼, the minimum is finite and unique.
        """
        free, gradient = self.objective.free, self._gradient(self.exact, u, tiles, totals)
        if self.sampled is not None or weights.dtype != np.uint8:
            tiles = self.sample.cut(weights if self.sampled is None else weights[:, self.sampled])
        curvatures = self.sample.curvatures(self._shifts(u), tiles)
        seen = self._hessian_of_sample(curvatures, self.theta + (self.axes @ u).T, totals)
        factor = linear.cholesky(restrict(seen + self.borrowed_hessian, free))
        slope = gradient.T @ self.inverse_axes / self.precision
        step = -self.inverse_axes @ linear.cho_solve(factor, slope * free).T
        if self.sampled is None:  # then this is the true step, unless the Hessian is singular
            least = 1e-9 * linear.diagonal(self.hessian).max() * free
            regular = (linear.diagonal(factor) ** 2 > least).all(axis=1)
            return step, regular & (self.widest_move * _length(step) < 0.25)
        # The true Hessian is at least the sample's, so it is enough that the sample's is large.
        needed = 4 * self.widest_move * _length(gradient) + 1e-9
        margin = linear.cholesky(restrict(seen - needed[:, None, None] * self.hessian, free))
        return step, (linear.diagonal(margin) > 0).all(axis=1)

    def _hessian_of_sample(
        self, curvatures: np.ndarray, theta: np.ndarray, totals: Any = 1.0
    ) -> Any:
        """With that of the penalty."""
        seen, penalty = block_gram(self.sample_X, curvatures), self.objective.penalty
        seen /= each(each(totals))
        return seen if penalty is None else seen + penalty.expand(self.objective, theta, 2).hessian

    def _shifts(self, u: np.ndarray) -> np.ndarray:
        return self.model.layout.by_predictor(u.T @ self.axes.T)

    def _gradient(self, rows: TiledRows, u: np.ndarray, tiles: Any, totals: np.ndarray) -> Any:
        return self._gradient_from_sums(rows.gradients(self._shifts(u), tiles), u, totals)

    def _sums_at_estimate(self, weights: np.ndarray) -> np.ndarray:
        step = max(2**17 // len(weights), 256)  # rows, whose weights then stay in the cache
        parts = (slice(start, start + step) for start in range(0, len(self.scores), step))
        return sum(weights[:, rows].astype(np.float32) @ self.scores[rows] for rows in parts)  # pyright: ignore

    def _gradient_from_sums(
        self, sums: np.ndarray, u: np.ndarray, totals: np.ndarray
    ) -> np.ndarray:
        scaled, penalty = self.precision * self.axes.T, self.objective.penalty
        gradient = scaled @ sums.reshape(len(sums), -1).T / totals
        if penalty is not None:
            theta = self.theta + (self.axes @ u).T
            gradient += scaled @ penalty.expand(self.objective, theta, 1).gradient.T
        return gradient

    def _error_after(self, length: np.ndarray, slack: float) -> np.ndarray:
        """What a last step leaves: its length, times the share by which its Hessian is wrong."""
        return length * (self.widest_move * length + slack)


def _rank_two(steps: np.ndarray, halves: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    def outer_times(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.einsum("kib,kb->ib", left, np.einsum("kib,ib->kb", right, vectors))

    return outer_times(steps, halves) + outer_times(halves, steps)


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ib,ib->b", a, b)


def _length(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(_dot(vectors, vectors))
