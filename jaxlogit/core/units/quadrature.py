"""Groups of rows that share normal random effects, which quadrature integrates out.

A row has z = x·b + Z·L·u, where u is its group's standard normal vector. The coefficients are b
and then the lower triangle of L. Each group's nodes sit around the mode of its u, scaled by the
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
from jaxlogit.core.control import Array, each, select, select_if_batched
from jaxlogit.core.losses import Loss
from jaxlogit.core.matrix import product
from jaxlogit.core.units.designs import curvature_roots, zeros_to_order
from jaxlogit.runtime.threads import batches, in_threads
from jaxlogit.runtime.tiles import by_row

_ENTRIES_AT_ONCE = 1 << 17  # rows × members × nodes
_SPARSE_SUMS_FROM = 4096  # entries. Fewer do not repay SciPy's overhead
_DIFFERENCE_STEP = 1e-5
_NODES_FOR_INFORMATION = 7  # with fewer, the Hessian at nodes held still is too rough
# Trials in a group. With nodes held still, the Hessian is the difference of two terms that grow
# with the trials, and its rounding grows with their square: to 1e-4 here.
HUGE = 3e6
_MAX_MODE_STEPS = 100
LEAST_CURVATURE = 0.5  # of h, for placing nodes. With a convex loss it is at least 1
MOST_HERMITE = 300  # nodes. More are spaced by the trapezoid rule
MOST_HERMITE_IN_GRID = 40  # the same along each of several effects


class Groups(NamedTuple):
    """Some whole groups, with their rows in order."""

    X: np.ndarray
    Z: np.ndarray
    y: np.ndarray
    offset: np.ndarray
    group: np.ndarray  # of each row, from zero
    rows: np.ndarray  # the positions of these rows among all the rows
    units: slice  # the positions of these groups among all the groups
    sums: Any  # the sparse matrix that adds up each group's rows
    column_sums: Any  # `sums` weighted by each column of X and Z in turn, one under another

    @classmethod
    def of(cls, X: Any, Z: Any, y: Any, offset: Any, group: Any, rows: np.ndarray) -> "Groups":
        X, Z = X[:, rows].T.copy(), Z[:, rows].T.copy()
        units = slice(group[rows[0]], group[rows[-1]] + 1)
        group = group[rows] - units.start
        columns = np.hstack([X, Z])
        n, width = columns.shape
        starts = np.searchsorted(group, np.arange(group[-1] + 2))
        sums = csr_array((np.ones(n), np.arange(n), starts))
        edges = np.append(np.add.outer(n * np.arange(width), starts[:-1]), n * width)
        column_sums = csr_array((columns.T.ravel(), np.tile(np.arange(n), width), edges))
        return cls(X, Z, y[rows], offset[rows], group, rows, units, sums, column_sums)

    def total(self, values: np.ndarray) -> np.ndarray:
        """The sum over each group's rows."""
        if values.size < _SPARSE_SUMS_FROM:
            return np.add.reduceat(values, self.sums.indptr[:-1])
        return (self.sums @ values.reshape(len(values), -1)).reshape(-1, *values.shape[1:])


class Factor(NamedTuple):
    """What the corrections for few groups ask about a grouping factor."""

    n_groups: int
    n_effects: int
    within_information: np.ndarray  # about b, from comparisons within groups alone
    spread: float  # the variance of the groups' scores for their effects, over what chance gives


class AdaptiveQuadrature(NamedTuple):
    parts: tuple[Groups, ...]
    weights: np.ndarray  # of each group's loss
    repeats: np.ndarray  # of each row within its group
    loss: Loss
    nodes: int  # along each effect
    is_exact: bool  # whether they are so many that holding them still gives the Hessian
    whitens: bool = True  # the groups' Hessians, before their negative curvature is dropped
    most_trials: float = 0  # in one group

    @classmethod
    def of(
        cls, columns: tuple, group: Array, repeats: Array, loss: Loss, nodes: int, is_exact: bool
    ) -> "AdaptiveQuadrature":
        """`columns` holds X, Z, y and the offset. A row whose `group` is negative is left out."""
        X, Z, y, offset = columns
        rows = np.argsort(group, kind="stable")[np.count_nonzero(group < 0) :]
        size = max(_ENTRIES_AT_ONCE // _n_nodes(nodes, len(Z)), 1)
        cuts = np.unique(np.searchsorted(group[rows], group[rows[size::size]]))
        parts = (Groups.of(X, Z, y, offset, group, some) for some in np.split(rows, cuts[cuts > 0]))
        sizes = np.bincount(group[rows], repeats[rows])
        units = cls(tuple(parts), np.ones(len(sizes)), repeats, loss, nodes, is_exact)
        return units._replace(most_trials=sizes.max())

    @property
    def numbers_held(self) -> int:
        return 8 * (len(self.weights) + self.repeats.shape[-1])

    @property
    def has_huge_groups(self) -> bool:
        return self.most_trials > HUGE

    @property
    def _step(self) -> float:
        """For differences of the gradient, whose rounding grows with the trials."""
        return max(_DIFFERENCE_STEP, 3e-16 * self.most_trials)

    def with_repeats(self, repeats: np.ndarray) -> "AdaptiveQuadrature":
        return self._replace(repeats=repeats)

    def select(self, members: Array) -> "AdaptiveQuadrature":
        weights = select_if_batched(self.weights, members, 1)
        return self._replace(weights=weights, repeats=select_if_batched(self.repeats, members, 1))

    def expand(self, loss: Any, coef: np.ndarray, total: Array, order: int) -> Quadratic:
        if coef.ndim == 1:
            return select(self.expand(loss, coef[None], total, order), 0)
        if order == 2 and (self.has_huge_groups or not self.is_exact):
            hessian = self._hessian_by_differences(coef, total)
            return self.expand(loss, coef, total, 1)._replace(hessian=hessian)
        shares = np.broadcast_to(self.weights / each(total), (len(coef), self.weights.shape[-1]))
        if order == 2 and len(coef) > 2 and self.repeats.ndim == 1 and np.all(coef == coef[0]):
            return self._expand_at_one_point(coef[0], shares)

        def expand_part(job: tuple[Groups, slice]) -> list[np.ndarray]:
            part, members = job
            posterior = Posterior(self.select(members), part, coef[members])
            return posterior.weighted_sums(shares[members, part.units].T, order)

        n_rows = max(len(part.y) for part in self.parts)
        entries_each = n_rows * _n_nodes(self.nodes, self.parts[0].Z.shape[1])
        jobs = list(
            itertools.product(self.parts, batches(len(coef), entries_each, _ENTRIES_AT_ONCE))
        )
        sums = zeros_to_order(coef, order)
        for (_, members), terms in zip(jobs, in_threads(expand_part, jobs), strict=True):
            for running, term in zip(sums, terms, strict=True):
                running[members] += term
        return Quadratic(*sums)

    def _expand_at_one_point(self, coef: np.ndarray, shares: np.ndarray) -> Quadratic:
        """Refits start at one point and differ only in their shares, so one integral serves all."""
        posteriors = [Posterior(self, part, coef[None]) for part in self.parts]
        by_part = [(at.losses, at.gradients(), at.hessians()) for at in posteriors]
        by_group = (np.concatenate(terms)[:, 0] for terms in zip(*by_part, strict=True))
        return Quadratic(*(np.tensordot(shares, terms, 1) for terms in by_group))

    def _hessian_by_differences(self, coef: np.ndarray, total: Array) -> np.ndarray:
        """With few nodes, their movement must be counted."""
        n_members, size = coef.shape
        members = np.repeat(np.arange(n_members), 2 * size)
        total = select_if_batched(total, members, 0)
        around = _around(coef, self._step).reshape(-1, size)
        slopes = self.select(members).expand(None, around, total, 1).gradient
        return _central_differences(slopes.reshape(n_members, 2 * size, size), self._step)

    def by_unit(self, loss: Any, coef: Array, axes: Array, information: str | None) -> tuple:
        """The information is always the observed one."""
        refined = self._replace(nodes=max(self.nodes, _NODES_FOR_INFORMATION))
        scores, hessians = [], []
        for part in self.parts:
            posterior = Posterior(self, part, coef[None])
            scores.append(posterior.gradients()[:, 0].T)
            if information is not None and self.has_huge_groups:
                around = Posterior(self, part, _around(coef, self._step))
                hessians.append(_central_differences(around.gradients(), self._step))
            elif information is not None:
                if refined.nodes > self.nodes:
                    posterior = Posterior(refined, part, coef[None])
                hessians.append(posterior.hessians()[:, 0])
        roots = None
        if hessians and self.whitens:
            roots = _upward_roots(axes @ np.concatenate(hessians) @ axes.T)
        elif hessians:
            roots = axes @ curvature_roots(np.concatenate(hessians).T)
        return axes @ np.hstack(scores), roots

    def factors(self, coef: np.ndarray) -> list[Factor]:
        """There is only one."""
        information = seen = expected = 0
        for part in self.parts:
            X, Z = part.X, part.Z
            _, residuals, W = Posterior(self._replace(nodes=1), part, coef[None]).at_modes
            ZWX, ZWZ = (part.total((W * Z)[:, :, None] * a[:, None]) for a in (X, Z))
            scores = part.total(residuals * Z)
            seen, expected = seen + scores.T @ scores, expected + ZWZ.sum(axis=0)
            # As if each group had free effects, though it may have too few rows to determine them.
            ZWZ += 1e-12 * np.eye(Z.shape[1]) * (1e-99 + ZWZ.max(axis=(1, 2), keepdims=True))
            rest = X - np.einsum("na,nai->ni", Z, np.linalg.solve(ZWZ, ZWX)[part.group])
            information += rest.T @ (W * rest)
        spreads = np.linalg.eigvals(np.linalg.lstsq(expected, seen)[0]).real
        return [Factor(len(self.weights), len(spreads), np.asarray(information), spreads.max())]

    def effects(self, coef: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """For the one factor: the mode of each group's L·u, and its covariance there."""
        posteriors = [Posterior(self._replace(nodes=1), part, coef[None]) for part in self.parts]
        L = posteriors[0].L[0]
        modes = np.concatenate([posterior.m[:, 0] for posterior in posteriors])
        roots = L @ np.concatenate([posterior.C[:, 0] for posterior in posteriors])
        return [(modes @ L.T, roots @ roots.mT)]


class Posterior:
    """Each group's distribution of u given its rows, on the nodes u = m + C·t.

    Its negative log density is h(u) = Σ loss + |u|²/2. That has the mode m and there the curvature
    M, whose inverse is C·Cᵀ. In subscripts, n is a row, g a group, b a member and k a node.
    """

    def __init__(
        self, whole: AdaptiveQuadrature, part: Groups, coef: np.ndarray, start: Any = 0.0
    ) -> None:
        """`start` is a guess at the modes."""
        p, q = part.X.shape[1], part.Z.shape[1]
        self.part, self.loss = part, whole.loss
        self.repeats = np.atleast_2d(whole.repeats[..., part.rows]).T
        self.L_rows, self.L_columns = np.tril_indices(q)
        self.L = np.zeros((len(coef), q, q))
        self.L[:, self.L_rows, self.L_columns] = coef[:, p:]
        self.fixed = part.X @ coef[:, :p].T + part.offset[:, None]  # z at u = 0
        self.loadings = np.einsum("na,bac->nbc", part.Z, self.L)  # ∂z/∂u
        # Many nodes give the same integral wherever they are centred, so a rough mode will do.
        is_rough = whole.is_exact and 1 < whole.nodes <= MOST_HERMITE and not whole.has_huge_groups
        tolerance = 4e-3 if is_rough else 1e-6
        self.m, self.C, self.at_modes = self._modes(start, tolerance)

        # Both u and z are linear in (1, t), so each is one product for all the nodes.
        self.t, log_weights = rule(whole.nodes, q)
        self.u_on_t = np.concatenate([self.m[..., None], self.C], axis=-1)
        self.u = product(self.u_on_t, self.t)
        z_on_t = np.einsum("nbc,nbcd->nbd", self.loadings, self.u_on_t[part.group])
        z_on_t[..., 0] += self.fixed
        self.z_at_modes = z_on_t[..., 0]
        self.z = product(z_on_t, self.t)
        losses, self.residuals, self.curvatures = self._derivatives(self.z)

        # A group's loss is −log(det C · Σ weight·exp(−h)). The largest term is taken out first.
        logs = log_weights - part.total(losses) - np.einsum("gbck,gbck->gbk", self.u, self.u) / 2
        largest = logs.max(axis=-1, keepdims=True)
        logs -= largest
        if whole.has_huge_groups:
            normal = log_weights - np.sum(self.t[1:] ** 2, axis=0) / 2
            logs = np.where(largest < -HUGE, _without_rounding(logs, normal), logs)
        self.probabilities = np.exp(logs)
        mass = self.probabilities.sum(axis=-1, keepdims=True)
        self.probabilities /= mass
        self.losses = -(largest + np.log(mass))[..., 0] - np.log(linear.diagonal(self.C)).sum(-1)

        # The score at a node is Xᵀr for b, and the lower triangle of Zᵀr·uᵀ for L.
        sums = part.column_sums @ self.residuals.reshape(len(self.residuals), -1)
        sums = np.moveaxis(sums.reshape(p + q, *logs.shape), 0, 2)
        self.Z_residuals = sums[:, :, p:]
        scores_of_L = self.Z_residuals[:, :, self.L_rows] * self.u[:, :, self.L_columns]
        self.scores = np.concatenate([sums[:, :, :p], scores_of_L], axis=2)
        self.mean_scores = np.vecdot(self.scores, self.probabilities[:, :, None])

    def _derivatives(self, z: np.ndarray) -> Quadratic:
        """Each row's loss, residual and IRLS weight, times its repeats. All are shaped like z."""
        y = np.repeat(self.part.y, z.size // len(z))
        found = [a.reshape(z.shape) for a in row_derivatives(self.loss, z.reshape(1, -1), y[None])]
        if np.all(self.repeats == 1):
            return Quadratic(*found)
        repeats = self.repeats if z.ndim == 2 else self.repeats[..., None]
        return Quadratic(*(a * repeats for a in found))

    def third_derivatives(self, z: np.ndarray) -> np.ndarray:
        """Of each row's loss, times its repeats."""
        y = np.repeat(self.part.y, z.size // len(z))
        (third,) = by_row(_third_derivative, self.loss, z.reshape(1, -1), y[None])
        return third.reshape(z.shape) * (self.repeats if z.ndim == 2 else self.repeats[..., None])

    def through_jacobian(self, by_z: np.ndarray) -> np.ndarray:
        """For one member: from rows × nodes to rows × coefficients, by ∂z/∂coefficient."""
        part = self.part
        by_u = np.vecdot(self.u[part.group, 0], by_z[:, None])
        by_L = part.Z[:, self.L_rows] * by_u[:, self.L_columns]
        return np.hstack([part.X * by_z.sum(axis=1, keepdims=True), by_L])

    def _modes(self, start: Any, tolerance: float) -> tuple[np.ndarray, np.ndarray, Quadratic]:
        """m, C and the rows' derivatives there, by Newton's method for every group at once."""
        part, loadings, q = self.part, self.loadings, self.L.shape[-1]
        outer_products = loadings[..., None] * loadings[..., None, :]
        step = np.zeros((part.sums.shape[0], len(self.L), q))
        m = step + start
        least = np.inf
        n_steps = 0
        while True:
            trial = m + step
            z = self.fixed + np.einsum("nbc,nbc->nb", loadings, trial[part.group])
            rows = self._derivatives(z)
            M = part.total(rows.hessian[..., None, None] * outer_products) + np.eye(q)
            C = np.maximum(M, LEAST_CURVATURE) ** -0.5 if q == 1 else linear.inverse_root(M)
            if n_steps and not np.any(np.abs(step) > tolerance):
                return trial, C, rows
            if n_steps == _MAX_MODE_STEPS:
                return m * np.nan, C, rows
            h = part.total(rows.value) + np.einsum("gbc,gbc->gb", trial, trial) / 2
            slope = part.total(rows.gradient[..., None] * loadings) + trial
            is_better = h <= least * (1 + 1e-12)
            least = np.where(is_better, h, least)
            m = np.where(is_better[..., None], trial, m)
            step = np.where(is_better[..., None], -_apply(C, _apply(C.mT, slope)), step / 2)
            n_steps += 1

    def weighted_sums(self, weights: np.ndarray, order: int) -> list[np.ndarray]:
        """The loss and its first `order` derivatives, summed over the groups for each member."""
        sums = [np.sum(weights * self.losses, axis=0)]
        if order >= 1:
            sums.append(np.einsum("gb,gbi->bi", weights, self.gradients()))
        if order == 2:
            sums.append(self.summed_hessian(weights))
        return sums

    def gradients(self) -> np.ndarray:
        """Each group's, exact for this many nodes: the mean score, and what their movement adds.

        Here `by_x` is the derivative of the group's loss with respect to x, through the nodes.
        """
        part, loadings, C = self.part, self.loadings, self.C
        _, residuals, weights = self.at_modes
        by_m, by_M = self._slopes_in_mode_and_curvature()

        # M = I + Σ weight·loadings·loadingsᵀ, where a row's weight depends on its z at the mode.
        by_M_loadings = _apply(by_M[part.group], loadings)
        by_z = self.third_derivatives(self.z_at_modes) * np.sum(by_M_loadings * loadings, -1)
        by_loadings = 2 * weights[..., None] * by_M_loadings

        # The slope of h, Σ residual·loadings + m, stays zero. So m moves by −M⁻¹ times its change.
        by_m = by_m + part.total(by_z[..., None] * loadings)
        by_slope = -_apply(C, _apply(C.mT, by_m))[part.group]
        by_z += weights * np.sum(loadings * by_slope, axis=-1)
        by_loadings += residuals[..., None] * by_slope

        # Finally z = X·b + loadings·m, and loadings = Z·L.
        by_loadings += by_z[..., None] * self.m[part.group]
        by_b = by_z[..., None] * part.X[:, None]
        by_L = part.Z[:, None, self.L_rows] * by_loadings[..., self.L_columns]
        return self.mean_scores + part.total(np.concatenate([by_b, by_L], axis=-1))

    def _slopes_in_mode_and_curvature(self) -> tuple[np.ndarray, np.ndarray]:
        """The derivatives of each group's loss with respect to the m and M that place its nodes."""
        C = self.C
        slopes_of_h = np.einsum("bac,gbak->gbck", self.L, self.Z_residuals) + self.u
        by_u_on_t = product(slopes_of_h * self.probabilities[:, :, None], self.t.T)
        by_m, by_C = by_u_on_t[..., 0], by_u_on_t[..., 1:]
        # This differentiates a Cholesky factor. The identity comes from the loss's −log det C.
        S = (np.eye(C.shape[-1]) - np.einsum("gbca,gbcd->gbad", C, by_C)) / 2
        S = np.triu(S) + np.triu(S, 1).mT
        return by_m, np.einsum("gbac,gbcd,gbed->gbae", C, S, C)

    def hessians(self) -> np.ndarray:
        """Each group's, with nodes held still: the mean Hessian less the score's variance.

        That is the identity of Louis (1982).
        """
        jacobian = self._jacobian_on_t()
        weighted = np.einsum("bidn,bden->bien", jacobian, self._curvature_moments())
        means = self.part.total(np.einsum("bidn,bjdn->nbij", weighted, jacobian))
        return means - self._score_variances()

    def summed_hessian(self, weights: np.ndarray) -> np.ndarray:
        """The weighted sum of `hessians`, as one product that forms no matrix for each row."""
        jacobian = self._jacobian_on_t()
        moments = self._curvature_moments() * weights.T[:, None, None, self.part.group].copy()
        weighted = np.einsum("bidn,bden->bien", jacobian, moments)
        flat = (len(self.L), self.scores.shape[2], -1)
        mean = weighted.reshape(flat) @ jacobian.reshape(flat).mT
        return mean - np.einsum("gb,gbij->bij", weights, self._score_variances())

    def _jacobian_on_t(self) -> np.ndarray:
        """J with ∂z/∂coefficient = J·(1, t), as members × coefficients × (1, t) × rows."""
        part, p = self.part, self.part.X.shape[1]
        jacobian = np.zeros((len(self.L), self.scores.shape[2], len(self.t), len(part.y)))
        jacobian[:, :p, 0] = part.X.T
        u_on_t = np.moveaxis(self.u_on_t[:, :, self.L_columns], 0, -1)
        jacobian[:, p:] = part.Z.T[self.L_rows, None] * u_on_t[..., part.group]
        return jacobian

    def _curvature_moments(self) -> np.ndarray:
        """The posterior mean of each row's IRLS weight times (1, t)·(1, t)ᵀ. The rows are last."""
        size = len(self.t)
        outer_products = (self.t[:, None] * self.t).reshape(size**2, -1).T
        moments = product(self.probabilities[self.part.group] * self.curvatures, outer_products)
        return np.moveaxis(moments, 0, -1).reshape(len(self.L), size, size, -1).copy()

    def _score_variances(self) -> np.ndarray:
        centred = self.scores - self.mean_scores[..., None]
        return (centred * self.probabilities[:, :, None]) @ centred.mT


@functools.lru_cache(32)
def rule(nodes: int, q: int) -> tuple[np.ndarray, np.ndarray]:
    """The nodes under a row of ones, and their log weights over the normal density."""
    if q > 1 and nodes > MOST_HERMITE_IN_GRID:
        points, logs = _trapezoid(nodes, scale=1, end=4.1)  # to ±30, and few enough to multiply
    elif nodes > MOST_HERMITE:
        points, logs = _trapezoid(nodes, scale=4, end=3.3)  # to ±55
    else:
        points, logs = _gauss_hermite(nodes)
    grid = np.indices([len(points)] * q).reshape(q, -1)
    return np.vstack([np.ones(grid.shape[1]), points[grid]]), logs[grid].sum(axis=0)


def _gauss_hermite(nodes: int) -> tuple[np.ndarray, np.ndarray]:
    points, weights = roots_hermitenorm(nodes)
    points, weights = points[weights > 0], weights[weights > 0]
    return points, np.log(weights / weights.sum()) + points**2 / 2


def _trapezoid(nodes: int, scale: float, end: float) -> tuple[np.ndarray, np.ndarray]:
    """Under a wide effect, a group with one outcome has a normal density that ends at a cliff.

    Hermite's nodes close up only as the root of their number. These are even near the mode, and
    spread far out, since a mode at the cliff has far more curvature than the tail behind it.
    """
    even, step = np.linspace(-end, end, nodes, retstep=True)
    return scale * np.sinh(even), np.log(scale * np.cosh(even) * step / np.sqrt(2 * np.pi))


def _n_nodes(nodes: int, q: int) -> int:
    """For q effects together. Nodes whose weight underflows are left out."""
    _, log_weights = rule(nodes, q)
    return len(log_weights)


def _without_rounding(logs: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """A huge group's posterior is so nearly `normal` that what is left would be mostly rounding."""
    excess = logs - normal
    mean = (excess @ np.exp(normal))[..., None]
    is_normal = ((excess - mean) ** 2 @ np.exp(normal))[..., None] < 1e-3
    return np.where(is_normal, normal + mean, logs)


def _around(coef: np.ndarray, step: float) -> np.ndarray:
    """A step ahead along each coefficient, and then a step behind."""
    axes = np.eye(coef.shape[-1])
    return coef[..., None, :] + step * np.vstack([axes, -axes])


def _central_differences(gradients: np.ndarray, step: float) -> np.ndarray:
    """The Hessian, from the gradients at the points of `_around`."""
    ahead, behind = np.split(gradients, 2, axis=-2)
    hessian = (ahead - behind) / (2 * step)
    return (hessian + hessian.mT) / 2


def _upward_roots(hessians: np.ndarray) -> np.ndarray:
    """`curvature_roots` of the groups' Hessians, found where their sum is the identity.

    What is left of a Hessian without its negative curvature depends on the coordinates, and the
    solver's own depend on the order of the rows.
    """
    sizes, axes = np.linalg.eigh(hessians.sum(axis=0))
    lengths = np.sqrt(np.maximum(np.abs(sizes), 1e-14 * np.abs(sizes).max()))
    whitened = (axes / lengths).T @ hessians @ (axes / lengths)
    return (axes * lengths) @ curvature_roots(whitened.T)


def _apply(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.einsum("...ac,...c->...a", matrices, vectors)


def _third_derivative(loss: Loss, z: Array, y: Array) -> tuple:
    return (jax.jacfwd(jax.hessian(loss))(z, y),)
