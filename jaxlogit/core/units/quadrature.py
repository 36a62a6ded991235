"""Groups of rows that share normal random effects, which quadrature integrates out.

A row has z = x·b + Z·L·u, where u is its group's standard normal vector. The coefficients are b
and then the lower triangle of L. Each group's nodes sit around the mode of its u, spread by the
curvature there, so one node is Laplace's approximation. Autodiff gives the derivatives of one
row's loss, and docs/methods.md derives how they pass through the nodes.

Rows or groups are the first axis here, then the members of a batch, and the nodes last.
"""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.sparse import csr_array
from scipy.special import roots_hermitenorm

from jaxlogit.core import linear
from jaxlogit.core.autodiff import Quadratic, row_derivatives
from jaxlogit.core.control import Array, each, select_if_batched
from jaxlogit.core.losses import Loss
from jaxlogit.core.units.designs import curvature_roots
from jaxlogit.runtime.threads import batches, in_threads
from jaxlogit.runtime.tiles import by_row

_ENTRIES_AT_ONCE = 1 << 17  # rows × nodes at a time
_DIFFERENCE_STEP = 1e-5


class Groups(NamedTuple):
    """Some whole groups, with their rows in order."""

    X: np.ndarray
    Z: np.ndarray
    y: np.ndarray
    offset: np.ndarray
    group: np.ndarray  # of each row, from zero
    rows: np.ndarray  # their positions among all the rows
    units: slice  # likewise for the groups
    sums: Any  # the matrix that adds up each group's rows
    column_sums: Any  # and that does so for each column of X and Z

    @classmethod
    def of(cls, X: Any, Z: Any, y: Any, offset: Any, group: Any, rows: np.ndarray) -> "Groups":
        X, Z, local = X[:, rows].T.copy(), Z[:, rows].T.copy(), group[rows] - group[rows[0]]
        n, count, columns = len(rows), local[-1] + 1, np.hstack([X, Z])
        starts = np.searchsorted(local, np.arange(count + 1))
        sums = csr_array((np.ones(n), np.arange(n), starts))
        width = columns.shape[1]
        edges = np.append(np.add.outer(n * np.arange(width), starts[:-1]), n * width)
        column_sums = csr_array((columns.T.ravel(), np.tile(np.arange(n), width), edges))
        units = slice(group[rows[0]], group[rows[-1]] + 1)
        return cls(X, Z, y[rows], offset[rows], local, rows, units, sums, column_sums)

    def total(self, values: np.ndarray) -> np.ndarray:
        if values.size < 4096:
            return np.add.reduceat(values, self.sums.indptr[:-1])
        return (self.sums @ values.reshape(len(values), -1)).reshape(-1, *values.shape[1:])


class AdaptiveQuadrature(NamedTuple):
    parts: tuple[Groups, ...]
    weights: np.ndarray  # of each group's loss
    repeats: np.ndarray  # of each row within its group
    loss: Loss
    nodes: int  # along each effect
    is_exact: bool  # whether they are so many that holding them still gives the Hessian

    @classmethod
    def of(
        cls,
        columns: tuple[Any, Any, Any, Any],
        group: np.ndarray,
        repeats: np.ndarray,
        loss: Loss,
        *rule: Any,
    ) -> "AdaptiveQuadrature":
        """`columns` holds X, Z, y and the offset. A row whose `group` is negative is left out."""
        rows = np.argsort(group, kind="stable")[np.count_nonzero(group < 0) :]
        size = max(_ENTRIES_AT_ONCE // len(_gauss_hermite(rule[0], len(columns[1]))[1]), 1)
        cuts = np.unique(np.searchsorted(group[rows], group[rows[size::size]]))
        parts = (Groups.of(*columns, group, some) for some in np.split(rows, cuts[cuts > 0]))
        return cls(tuple(parts), np.ones(group.max() + 1), repeats, loss, *rule)

    @property
    def numbers_held(self) -> int:
        return 8 * (len(self.weights) + self.repeats.shape[-1])

    def select(self, members: Array) -> "AdaptiveQuadrature":
        weights, repeats = (select_if_batched(a, members, 1) for a in self[1:3])
        return self._replace(weights=weights, repeats=repeats)

    def expand(self, loss: Any, coef: np.ndarray, total: Array, order: int) -> Quadratic:
        points, by_differences = np.atleast_2d(coef), order == 2 and not self.is_exact
        shares = np.broadcast_to(self.weights / each(total), (len(points), self.weights.shape[-1]))

        is_shared = len(points) > 2 and self.repeats.ndim == 1 and np.all(points == points[0])
        if is_shared and self.is_exact and order == 2:  # as refits start
            found = [_Posterior(self, part, points[:1]) for part in self.parts]
            by_group = zip(
                *((at.losses, at.gradients(), at.hessian(None)) for at in found), strict=True
            )
            return Quadratic(*(np.tensordot(shares, np.concatenate(a)[:, 0], 1) for a in by_group))

        def of_part(part: Groups, some: slice) -> list[np.ndarray]:
            at = _Posterior(self.select(some), part, points[some])
            weights = shares[some, part.units].T
            found = [np.sum(weights * at.losses, axis=0)]
            found += [np.einsum("gb,gbi->bi", weights, at.gradients())] if order else []
            return found + ([at.hessian(weights)] if order == 2 and self.is_exact else [])

        count = len(_gauss_hermite(self.nodes, self.parts[0].Z.shape[1])[1])
        runs = batches(
            len(points), max(len(part.y) for part in self.parts) * count, _ENTRIES_AT_ONCE
        )
        found = list(in_threads(lambda job: of_part(*job), itertools.product(self.parts, runs)))
        sums = [
            np.concatenate([sum(job[k] for job in found[i :: len(runs)]) for i in range(len(runs))])
            for k in range(len(found[0]))
        ]
        if by_differences:
            sums.append(self._hessian_by_differences(points, total))
        return Quadratic(*(sums if coef.ndim == 2 else (part[0] for part in sums)))

    def _hessian_by_differences(self, points: np.ndarray, total: Array) -> np.ndarray:
        """With few nodes, their own movement is a large part of the Hessian."""
        count, size = points.shape
        around = points[:, None] + _DIFFERENCE_STEP * np.vstack([np.eye(size), -np.eye(size)])
        members = np.repeat(np.arange(count), 2 * size)
        total = select_if_batched(total, members, 0)
        slopes = self.select(members).expand(None, around.reshape(-1, size), total, 1).gradient
        ahead, behind = slopes.reshape(count, 2, size, size).swapaxes(0, 1) / (4 * _DIFFERENCE_STEP)
        return ahead - behind + (ahead - behind).mT

    def by_unit(self, loss: Any, coef: Array, axes: Array, information: str | None) -> tuple:
        """The information is always the observed one."""
        scores, roots, fine = [], [], self._replace(nodes=max(self.nodes, 7))
        for part in self.parts:
            at = _Posterior(self, part, coef[None])
            scores.append(at.gradients()[:, 0].T)
            if information is not None:
                at = at if fine.nodes == self.nodes else _Posterior(fine, part, coef[None])
                roots.append(curvature_roots(at.hessian(None)[:, 0].T))
        return axes @ np.hstack(scores), axes @ np.concatenate(roots, -1) if roots else None

    def within_information(self, coef: np.ndarray) -> np.ndarray:
        """About b, from comparisons within groups alone: as if each had free effects."""
        information = 0
        for part in self.parts:
            W, X, Z = _Posterior(self._replace(nodes=1), part, coef[None]).weights, part.X, part.Z
            cross, own = (part.total((W * Z)[:, :, None] * a[:, None]) for a in (X, Z))
            own += 1e-12 * np.eye(Z.shape[1]) * (1e-99 + own.max(axis=(1, 2), keepdims=True))
            explained = np.einsum("gai,gaj->ij", cross, np.linalg.solve(own, cross))
            information += X.T @ (W * X) - explained
        return np.asarray(information)

    def effects(self, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mode of each group's L·u, and a root of its covariance there."""
        found = [_Posterior(self._replace(nodes=1), part, coef[None]) for part in self.parts]
        modes, roots = (np.concatenate([getattr(at, a)[:, 0] for at in found]) for a in "mC")
        return modes @ found[0].L[0].T, found[0].L[0] @ roots


class _Posterior:
    """Each group's distribution of u, on its nodes u = m + C·t."""

    def __init__(self, whole: AdaptiveQuadrature, part: Groups, points: np.ndarray) -> None:
        (p, q), self.part, self.loss = (part.X.shape[1], part.Z.shape[1]), part, whole.loss
        self.triangle, self.L = np.tril_indices(q), np.zeros((len(points), q, q))
        self.L[:, *self.triangle] = points[:, p:]
        self.repeats = np.atleast_2d(whole.repeats[..., part.rows]).T
        self.fixed = part.X @ points[:, :p].T + part.offset[:, None]
        self.loadings = np.einsum("na,bac->nbc", part.Z, self.L)  # ∂z/∂u
        self.m, self.C = self._modes(4e-3 if whole.is_exact and whole.nodes > 1 else 1e-6)

        self.t, log_weights = _gauss_hermite(whole.nodes, q)  # with a row of ones first
        self.frame = np.concatenate([self.m[..., None], self.C], axis=-1)
        self.u = _times(self.frame, self.t)
        lines = np.einsum("nbc,nbcd->nbd", self.loadings, self.frame[part.group])
        lines[..., 0] += self.fixed
        self.at_modes = lines[..., 0]
        losses, residuals, self.curvatures = self._derivatives(_times(lines, self.t))
        heights = log_weights - part.total(losses) - np.einsum("gbck,gbck->gbk", self.u, self.u) / 2
        top = heights.max(axis=-1, keepdims=True)
        self.probabilities = np.exp(heights - top)
        mass = self.probabilities.sum(axis=-1, keepdims=True)
        self.probabilities /= mass
        self.losses = -(top + np.log(mass))[..., 0] - np.log(linear.diagonal(self.C)).sum(axis=-1)

        sums = part.column_sums @ residuals.reshape(len(residuals), -1)
        sums = np.moveaxis(sums.reshape(p + q, *self.probabilities.shape), 0, 2)
        self.Z_residuals, (a, c) = sums[:, :, p:], self.triangle
        by_L = self.Z_residuals[:, :, a] * self.u[:, :, c]
        self.scores = np.concatenate([sums[:, :, :p], by_L], axis=2)  # at each node
        self.mean_scores = np.vecdot(self.scores, self.probabilities[:, :, None])

    def _derivatives(self, z: np.ndarray) -> list[np.ndarray]:
        y = np.repeat(self.part.y, z.size // len(z))
        found = [a.reshape(z.shape) for a in row_derivatives(self.loss, z.reshape(1, -1), y[None])]
        if np.all(self.repeats == 1):
            return found
        return [a * (self.repeats if z.ndim == 2 else self.repeats[..., None]) for a in found]

    def _modes(self, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
        """Newton's method for every group at once. C·Cᵀ is the inverse curvature at the end."""
        part, loadings, q = self.part, self.loadings, self.L.shape[-1]
        m = np.zeros((part.sums.shape[0], len(self.L), q))
        step, least, C = m, np.inf, m[..., None]
        pairs = loadings[..., None] * loadings[..., None, :]
        for _ in range(100):
            trial = m + step
            z = self.fixed + np.einsum("nbc,nbc->nb", loadings, trial[part.group])
            losses, self.residuals, self.weights = self._derivatives(z)
            curvature = part.total(self.weights[..., None, None] * pairs) + np.eye(q)
            C = _inverse_roots(curvature)
            if not np.any(np.abs(step) > tolerance) and least is not np.inf:
                return trial, C
            value = part.total(losses) + np.einsum("gbc,gbc->gb", trial, trial) / 2
            slope = part.total(self.residuals[..., None] * loadings) + trial
            better = value <= least * (1 + 1e-12)
            least, m = np.where(better, value, least), np.where(better[..., None], trial, m)
            step = np.where(better[..., None], -_apply(C, _apply(C.mT, slope)), step / 2)
        return m * np.nan, C

    def gradients(self) -> np.ndarray:
        """Exact for this many nodes: the mean score, and what the nodes' movement adds."""
        part, loadings, C, (a, c) = self.part, self.loadings, self.C, self.triangle
        slopes = np.einsum("bac,gbak->gbck", self.L, self.Z_residuals) + self.u
        by_frame = _times(slopes * self.probabilities[:, :, None], self.t.T)
        q = C.shape[-1]
        half = (np.eye(q) - np.einsum("gbca,gbcd->gbad", C, by_frame[..., 1:])) / 2
        half = np.triu(half) + np.triu(half, 1).mT
        by_curvature = np.einsum("gbac,gbcd,gbed->gbae", C, half, C)
        pulled = _apply(by_curvature[part.group], loadings)
        y = np.repeat(part.y, len(self.L))[None]
        (bends,) = by_row(_third_derivative, self.loss, self.at_modes.reshape(1, -1), y)
        by_z = self.repeats * bends.reshape(self.fixed.shape) * np.sum(pulled * loadings, axis=-1)
        by_mode = by_frame[..., 0] + part.total(by_z[..., None] * loadings)
        response = _apply(C, _apply(C.mT, by_mode))[part.group]
        by_z -= self.weights * np.sum(loadings * response, axis=-1)
        by_loading = by_z[..., None] * self.m[part.group] - self.residuals[..., None] * response
        by_loading += 2 * self.weights[..., None] * pulled
        by_rows = [by_z[..., None] * part.X[:, None], part.Z[:, None, a] * by_loading[..., c]]
        return self.mean_scores + part.total(np.concatenate(by_rows, axis=-1))

    def hessian(self, weights: np.ndarray | None) -> np.ndarray:
        """The mean Hessian less the variance of the score (Louis, 1982).

        It is summed over the groups under `weights`, or else given for each.
        """
        part, t, (a, c) = self.part, self.t, self.triangle
        powers = (t[:, None] * t).reshape(-1, t.shape[1]).T
        moments = _times(self.probabilities[part.group] * self.curvatures, powers)
        moments = moments.transpose(1, 2, 0).reshape(-1, len(t), len(t), len(moments)).copy()
        # A row's ∂z/∂coefficient at a node is `moves` times that node's t. Here the rows are last.
        moves = np.zeros((len(moments), self.scores.shape[2], *moments.shape[2:]))
        moves[:, : -len(a), 0] = part.X.T
        moves[:, -len(a) :] = (
            part.Z.T[a, None] * self.frame[:, :, c].transpose(1, 2, 3, 0)[..., part.group]
        )
        centred = self.scores - self.mean_scores[..., None]
        variances = (centred * self.probabilities[:, :, None]) @ centred.mT
        if weights is None:
            mapped = np.einsum("bidn,bden->bien", moves, moments)
            return part.total(np.einsum("bidn,bjdn->nbij", mapped, moves)) - variances
        mapped = np.einsum(
            "bidn,bden->bien", moves, moments * weights.T[:, None, None, part.group].copy()
        )
        left, right = (x.reshape(*x.shape[:2], -1) for x in (mapped, moves))
        return left @ right.mT - np.einsum("gb,gbij->bij", weights, variances)


@functools.lru_cache(32)
def _gauss_hermite(nodes: int, q: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss and Hermite's nodes under a row of ones, and log weights over the normal density."""
    points, weights = roots_hermitenorm(nodes)
    points, weights = points[weights > 0], weights[weights > 0]
    logs = np.log(weights / weights.sum()) + points**2 / 2
    grid = np.indices([len(points)] * q).reshape(q, -1)
    return np.vstack([np.ones(grid.shape[1]), points[grid]]), logs[grid].sum(axis=0)


def _inverse_roots(matrices: np.ndarray) -> np.ndarray:
    q = matrices.shape[-1]
    if q == 1:
        return matrices**-0.5
    return linear.inverse_root(matrices.reshape(-1, q, q)).reshape(matrices.shape)


def _times(stack: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return (stack.reshape(-1, len(matrix)) @ matrix).reshape(*stack.shape[:-1], -1)


def _apply(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.einsum("...ac,...c->...a", matrices, vectors)


def _third_derivative(loss: Loss, z: Array, y: Array) -> tuple:
    return (jax.jacfwd(jax.hessian(loss))(z, y),)
