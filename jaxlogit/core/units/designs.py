"""Units whose linear predictors each have their own columns, or span a group of rows.

As in `Rows`, autodiff is applied to one unit's loss, and the chain rule is a matrix product.
"""

import itertools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlogit.core.autodiff import Quadratic, row_derivatives
from jaxlogit.core.control import Array, each, select_if_batched
from jaxlogit.core.losses import Loss
from jaxlogit.runtime.threads import in_threads
from jaxlogit.runtime.tiles import by_row

_NARROW_UP_TO = 8  # predictors. A wider unit's Hessian is found only along the coefficients
_CACHED_ENTRIES = 2**18  # of a Jacobian
_ENTRIES_WORTH_A_THREAD = 2**13  # of a wide unit's Jacobian
_UNITS_WORTH_A_THREAD = 2000  # narrow ones
_MOST_PAIRED_ENTRIES = 2**22  # coefficients × coefficients × units
_MOST_DISTINCT = 2 / 3  # of the units. Up to this share, it pays to evaluate equal ones only once


class SimilarUnits(NamedTuple):
    """Units of one shape, which read the same coefficients. They are the last axis."""

    loss: Loss
    places: np.ndarray  # of those coefficients
    jacobian: np.ndarray  # ∂z/∂coefficient, as predictors × coefficients × units
    y: np.ndarray
    offset: np.ndarray
    units: np.ndarray  # their positions among all the units
    edges: np.ndarray | None = None  # if equal units are held once: their stretches of `units`

    @property
    def is_wide(self) -> bool:
        return len(self.jacobian) > _NARROW_UP_TO

    def cut(self) -> list["SimilarUnits"]:
        """In pieces that stay in the cache. Wide units are slow, so four pieces share the cores."""
        distinct = self._distinct()
        K, P, n = distinct.jacobian.shape
        size = max(_CACHED_ENTRIES // (K * P), 64)
        if self.is_wide:
            size = min(size, max(_ENTRIES_WORTH_A_THREAD // (K * P), math.ceil(n / 4)))
        return [distinct._only(start, start + size) for start in range(0, n, size)]

    def _distinct(self) -> "SimilarUnits":
        """With equal units held once. Any number of people answer six items in only 64 ways."""
        n = len(self.units)
        parts = [a.reshape(-1, n) for a in (self.jacobian, self.y, self.offset)]
        rng = np.random.default_rng(0)
        keys = sum(np.einsum("k,kn->n", rng.random(len(part)), part) for part in parts)
        if len(np.unique(keys)) > _MOST_DISTINCT * n:
            return self
        # A random sum brings equal units together, and only then are they compared in full.
        order, is_new = np.argsort(keys, kind="stable"), np.zeros(n - 1, bool)
        for entries in itertools.chain(*parts):
            in_order = entries[order]
            is_new |= in_order[1:] != in_order[:-1]
        edges = np.flatnonzero(np.concatenate([[True], is_new, [True]]))
        return self._holding(order[edges[:-1]], self.units[order], edges)

    def _only(self, start: int, stop: int) -> "SimilarUnits":
        if self.edges is None:
            return self._holding(slice(start, stop), self.units[start:stop], None)
        edges = self.edges[start : stop + 1]
        return self._holding(slice(start, stop), self.units[edges[0] : edges[-1]], edges - edges[0])

    def _holding(self, some: Any, units: np.ndarray, edges: np.ndarray | None) -> "SimilarUnits":
        jacobian, y, offset = (a[..., some].copy() for a in (self.jacobian, self.y, self.offset))
        return self._replace(jacobian=jacobian, y=y, offset=offset, units=units, edges=edges)

    def for_each_unit(self, values: np.ndarray) -> np.ndarray:
        """From the units that are held to all of `units`."""
        return values if self.edges is None else np.repeat(values, np.diff(self.edges), axis=-1)

    def derivatives(self, coef: np.ndarray, order: int) -> Quadratic:
        """Of each unit in z. A wide unit's Hessian comes multiplied by `jacobian`."""
        z = (coef[..., self.places] @ self.jacobian).swapaxes(0, -2) + self.offset
        if not self.is_wide:
            return row_derivatives(self.loss, z, self.y)
        # Each unit is repeated for every column of its Jacobian, and differentiated along that.
        K, P, n = self.jacobian.shape
        copies = P if order == 2 else 1
        directions = self.jacobian[:, :copies].reshape(K, -1)
        losses, residuals, curvatures = by_row(
            _derivatives_along, self.loss, np.tile(z, copies), np.tile(self.y, copies), directions
        )
        return Quadratic(
            losses[..., :n], residuals[..., :n], curvatures.reshape(*z.shape[:-1], -1, n)
        )

    def expand(self, coef: np.ndarray, shares: np.ndarray, order: int) -> Quadratic:
        """These units' part of the mean loss, with derivatives in the coefficients at `places`."""
        shares = shares.take(self.units, axis=-1)
        if self.edges is not None:
            shares = np.add.reduceat(shares, self.edges[:-1], axis=-1)
        losses, residuals, curvatures = self.derivatives(coef, order)
        return Quadratic(
            _weighted(losses, shares).sum(axis=-1),
            self._gradient(_weighted(residuals, shares[..., None, :])) if order >= 1 else None,
            self._hessian(_weighted(curvatures, shares[..., None, None, :]))
            if order == 2
            else None,
        )

    def _gradient(self, residuals: np.ndarray) -> np.ndarray:
        """Σ Jᵀr over the units."""
        if residuals.ndim == 2:
            return np.vecdot(residuals[:, None], self.jacobian).sum(axis=0)
        return (residuals.swapaxes(0, 1) @ self.jacobian.mT).sum(axis=0)

    def _hessian(self, curvatures: np.ndarray) -> np.ndarray:
        """Σ JᵀWJ over the units."""
        K, P, n = self.jacobian.shape
        is_large_batch = curvatures.ndim == 4 and len(curvatures) >= P
        if self.is_wide or not is_large_batch or P * P * n > _MOST_PAIRED_ENTRIES:
            return (self.jacobian @ self._times_jacobian(curvatures).mT).sum(axis=-3)
        # For a large batch, it pays to multiply out each pair of the Jacobian's entries once.
        half = np.zeros((len(curvatures), P * P))
        for k, m in zip(*np.triu_indices(K), strict=True):
            pairs = (self.jacobian[k, :, None] * self.jacobian[m]).reshape(P * P, n)
            half += curvatures[:, k, m] @ pairs.T / (1 + (k == m))
        half = half.reshape(-1, P, P)
        return half + half.mT

    def information_roots(self, curvatures: np.ndarray) -> np.ndarray:
        """R with RᵀR = JᵀWJ for each unit, from the smaller of W and that product."""
        K, P, _ = self.jacobian.shape
        if K <= P and not self.is_wide:
            return np.einsum("rkn,kpn->rpn", curvature_roots(curvatures), self.jacobian)
        hessians = np.einsum("kpn,kqn->pqn", self.jacobian, self._times_jacobian(curvatures))
        return curvature_roots(hessians)[-K:]

    def _times_jacobian(self, curvatures: np.ndarray) -> np.ndarray:
        """W·J for each unit, which a wide unit's curvatures are already."""
        if self.is_wide:
            return curvatures
        return np.einsum("...kln,lpn->...kpn", curvatures, self.jacobian)


class UnitDesigns(NamedTuple):
    runs: tuple[SimilarUnits, ...]
    weights: np.ndarray  # of each unit
    least_rank: int = 1  # of an information's root, so that every chunk's has the same shape

    @property
    def is_wide(self) -> bool:
        """Whether a Hessian costs a gradient for each coefficient."""
        return any(run.is_wide for run in self.runs)

    @property
    def numbers_held(self) -> int:
        sizes = (run.jacobian.shape for run in self.runs)
        most = max((n * K * (K if K <= _NARROW_UP_TO else P) for K, P, n in sizes), default=1)
        return max(8 * most, 2 * self.weights.shape[-1])

    def select(self, members: Array) -> "UnitDesigns":
        return self._replace(weights=select_if_batched(self.weights, members, 1))

    def expand(self, loss: Any, coef: np.ndarray, total: Array, order: int) -> Quadratic:
        shares = self.weights / each(total)
        sums = zeros_to_order(coef, order)
        if coef.ndim == shares.ndim == 2 and np.all(coef == coef[0]):
            coef = coef[0]  # Refits start at one point, so they share each unit's derivatives.
        is_long = self.weights.shape[-1] > _UNITS_WORTH_A_THREAD * len(self.runs)
        over_runs = in_threads if is_long or self.is_wide else map
        found = over_runs(lambda run: run.expand(coef, shares, order), self.runs)
        for run, terms in zip(self.runs, found, strict=True):
            places = Quadratic(
                ..., np.s_[..., run.places], np.s_[..., run.places[:, None], run.places]
            )
            for running, place, term in zip(sums, places, terms, strict=False):
                running[place] += term
        value, *derivatives = sums
        return Quadratic(value[()], *derivatives)

    def by_unit(self, loss: Any, coef: Array, axes: Array, information: str | None) -> tuple:
        """The information is always the observed one."""
        order = 1 if information is None else 2
        rank = max(min(len(run.jacobian), len(run.places)) for run in self.runs)
        rank = max(rank, self.least_rank)
        scores = np.zeros((len(axes), len(self.weights)))
        roots = np.zeros((rank if order == 2 else 0, *scores.shape))
        for run in self.runs:
            _, residuals, curvatures = run.derivatives(coef, order)
            own_axes = axes[:, run.places]
            own_scores = own_axes @ np.einsum("kn,kpn->pn", residuals, run.jacobian)
            scores[:, run.units] = run.for_each_unit(own_scores)
            if order == 2:
                own_roots = run.information_roots(curvatures)
                roots[: len(own_roots), :, run.units] = run.for_each_unit(own_axes @ own_roots)
        return scores, roots


def zeros_to_order(coef: np.ndarray, order: int) -> list[np.ndarray]:
    """Room to add up a value and its first `order` derivatives at `coef`."""
    *batch, size = coef.shape
    return [np.zeros(batch + [size] * k) for k in range(order + 1)]


def _weighted(values: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """A unit of no weight adds nothing, even where its loss is not finite."""
    weighted = values * shares
    return weighted if np.isfinite(weighted.sum()) else np.where(shares > 0, weighted, 0)


def curvature_roots(matrices: np.ndarray) -> np.ndarray:
    """R with RᵀR each unit's matrix, less any negative curvature. The largest rows come last."""
    sizes, axes = np.linalg.eigh(np.nan_to_num(np.moveaxis(matrices, -1, 0)))
    return (axes * np.sqrt(np.maximum(sizes, 0))[:, None, :]).T


def _derivatives_along(loss: Loss, z: Array, y: Array, direction: Array) -> tuple:
    """One unit's loss, its gradient, and its Hessian times `direction`."""
    here, (_, change) = jax.jvp(lambda z: jax.value_and_grad(loss)(z, y), (z,), (direction,))
    return *here, change
