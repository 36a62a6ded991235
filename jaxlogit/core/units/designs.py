"""Units whose linear predictors each have their own columns, or span a group of rows.

As in `Rows`, autodiff is applied to one unit's loss, and the chain rule is a matrix product.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlogit.core.autodiff import Quadratic, row_derivatives
from jaxlogit.core.control import Array, each, select_if_batched
from jaxlogit.core.losses import Loss
from jaxlogit.runtime.threads import in_threads
from jaxlogit.runtime.tiles import by_row

_NARROW_UP_TO = 8  # predictors. A wider unit's Hessian is found only along the coefficients


class SimilarUnits(NamedTuple):
    """Units of one shape, which read the same coefficients. They are the last axis."""

    loss: Loss
    places: np.ndarray  # of those coefficients
    jacobian: np.ndarray  # ∂z/∂coefficient, as predictors × coefficients × units
    y: np.ndarray
    offset: np.ndarray
    units: np.ndarray  # their positions among all the units

    def cut(self) -> list["SimilarUnits"]:
        """In pieces that stay in the cache. Wide units are slow, so a few pieces fill the cores."""
        K, P, n = self.jacobian.shape
        size = max(2**18 // (K * P), 64)
        size = min(size, max(2**13 // (K * P), -(-n // 4))) if K > _NARROW_UP_TO else size
        pieces = (slice(start, start + size) for start in range(0, len(self.units), size))
        return [
            SimilarUnits(*self[:2], *(a[..., some].copy() for a in self[2:])) for some in pieces
        ]

    def derivatives(self, coef: np.ndarray, order: int) -> Quadratic:
        """Of each unit in z. A wide unit's Hessian comes multiplied by `jacobian`."""
        z = (coef[..., self.places] @ self.jacobian).swapaxes(0, -2) + self.offset
        K, P, n = self.jacobian.shape
        if K <= _NARROW_UP_TO:
            return row_derivatives(self.loss, z, self.y, max(order, 2))
        count = P if order == 2 else 1
        directions = self.jacobian[:, :count].reshape(K, -1)
        found = by_row(
            _derivatives_along, self.loss, np.tile(z, count), np.tile(self.y, count), directions
        )
        return Quadratic(
            found[0][..., :n], found[1][..., :n], found[2].reshape(*z.shape[:-1], -1, n)
        )

    def expand(self, coef: np.ndarray, shares: np.ndarray, order: int) -> Quadratic:
        shares = shares.take(self.units, axis=-1)
        parts = self.derivatives(coef, order)[: order + 1]
        shaped = (shares, shares[..., None, :], shares[..., None, None, :])
        parts = [part * share for part, share in zip(parts, shaped, strict=False)]
        value = parts[0].sum(axis=-1)
        if not np.isfinite(sum(part.sum() for part in parts)):  # a unit of no weight may be so
            parts = [np.where(w > 0, part, 0) for part, w in zip(parts, shaped, strict=False)]
            value = parts[0].sum(axis=-1)
        if order == 0:
            return Quadratic(value)
        gradient = (parts[1].swapaxes(0, -2) @ self.jacobian.mT if shares.ndim + coef.ndim > 2
                    else np.vecdot(parts[1][:, None], self.jacobian)).sum(axis=0)  # fmt: skip
        return Quadratic(value, gradient, self._hessian(parts[2]) if order == 2 else None)

    def _hessian(self, weights: np.ndarray) -> np.ndarray:
        K, P, n = self.jacobian.shape
        if K > _NARROW_UP_TO:
            return (self.jacobian @ weights.mT).sum(axis=-3)
        if weights.ndim == 3 or len(weights) < P or P * P * n > 2**22:
            return (self.jacobian @ np.einsum("...kln,lpn->...kpn", weights, self.jacobian).mT).sum(
                -3
            )
        half = np.zeros((len(weights), P * P))  # for a large batch, multiply out the pairs once
        for k, m in zip(*np.triu_indices(K), strict=True):
            pairs = (self.jacobian[k, :, None] * self.jacobian[m]).reshape(P * P, n)
            half += weights[:, k, m] @ pairs.T / (1 + (k == m))
        half = half.reshape(-1, P, P)
        return half + half.mT


class UnitDesigns(NamedTuple):
    runs: tuple[SimilarUnits, ...]
    weights: np.ndarray  # of each unit

    @property
    def numbers_held(self) -> int:
        sizes = (run.jacobian.shape for run in self.runs)
        return 8 * max((n * K * (K if K <= _NARROW_UP_TO else P) for K, P, n in sizes), default=1)

    def select(self, members: Array) -> "UnitDesigns":
        return self._replace(weights=select_if_batched(self.weights, members, 1))

    def expand(self, loss: Any, coef: np.ndarray, total: Array, order: int) -> Quadratic:
        shares = self.weights / each(total)
        shapes = (coef.shape[:-1], coef.shape, coef.shape + coef.shape[-1:])
        sums = [np.zeros(shape) for shape in shapes[: order + 1]]
        is_wide = any(len(run.jacobian) > _NARROW_UP_TO for run in self.runs)
        each_run = in_threads if is_wide or self.weights.shape[-1] > 2000 * len(self.runs) else map
        if coef.ndim == shares.ndim == 2 and np.all(coef == coef[0]):  # as refits start
            coef = coef[0]
        found = each_run(lambda run: run.expand(coef, shares, order), self.runs)
        for run, parts in zip(self.runs, found, strict=True):
            for k, whole in enumerate(sums):
                whole[(..., *(run.places[:, None], run.places)[2 - k :])] += parts[k]
        return Quadratic(sums[0][()], *sums[1:])

    def by_unit(self, loss: Any, coef: Array, axes: Array, information: str | None) -> tuple:
        """The information is always the observed one."""
        order = 1 if information is None else 2
        n, k = len(self.weights), len(axes)
        rank = max(min(run.jacobian.shape[:2]) for run in self.runs) * (order == 2)
        scores, factors = np.zeros((k, n)), np.zeros((rank, k, n))
        for run in self.runs:
            _, residuals, weights = run.derivatives(coef, order)
            own = axes[:, run.places]
            scores[:, run.units] = own @ np.einsum("kn,kpn->pn", residuals, run.jacobian)
            if order < 2:
                continue
            K, P, _ = run.jacobian.shape
            if min(_NARROW_UP_TO, P) >= K:
                roots = np.einsum("rkn,kpn->rpn", curvature_roots(weights), run.jacobian)
            else:
                if K <= _NARROW_UP_TO:
                    weights = np.einsum("kln,lpn->kpn", weights, run.jacobian)
                roots = curvature_roots(np.einsum("kpn,kqn->pqn", run.jacobian, weights))[-K:]
            factors[: len(roots), :, run.units] = own @ roots
        return scores, factors


def curvature_roots(matrices: np.ndarray) -> np.ndarray:
    """R with RᵀR each unit's matrix, less any negative curvature. The largest rows come last."""
    sizes, axes = np.linalg.eigh(np.nan_to_num(np.moveaxis(matrices, -1, 0)))
    return (axes * np.sqrt(np.maximum(sizes, 0))[:, None, :]).T


def _derivatives_along(loss: Loss, z: Array, y: Array, direction: Array) -> tuple:
    here, change = jax.jvp(lambda z: jax.value_and_grad(loss)(z, y), (z,), (direction,))
    return *here, change[1]
