"""Random effects for several grouping factors, which may be nested or crossed.

Quadrature integrates out the first factor, whose groups are the smallest. What is left is a loss
in the intercepts of the others, and Laplace's approximation integrates those out. The coefficients
are those of the quadrature, and then a standard deviation for each further factor.

Derivatives pass under the first integral with its nodes held still, so each is a posterior moment
of the derivatives that autodiff gives for one row. docs/methods.md has the formulas.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy.special import logsumexp

from jaxlogit.core import laplace, linear
from jaxlogit.core.autodiff import Quadratic
from jaxlogit.core.control import Array, select, select_if_batched
from jaxlogit.core.laplace import Expansion, Integral
from jaxlogit.core.laplace_draws import Point, gradient_draws
from jaxlogit.core.objective import Objective
from jaxlogit.core.solvers import newton
from jaxlogit.core.solvers.hessians import BlockDiagonal
from jaxlogit.core.units.level_blocks import Cells, LevelBlocks
from jaxlogit.core.units.quadrature import AdaptiveQuadrature, Factor, Groups, Posterior, rule
from jaxlogit.runtime.threads import in_threads

T = TypeVar("T")

# In the log-likelihood. With nodes held still, a smaller change shows only in the gradients.
VALUE_ERROR = 0.1
_MODE_TOLERANCE = 2e-3  # of Newton's last step, which the expansion takes and so squares
_MOST_MODE_STEPS = 15
_MOST_REMEMBERED = 12  # points whose modes are kept, since a profile's limits take turns
_DIFFERENCE_STEP = 1e-4
_SMALL_LAPLACE_MOVE = 0.09  # standard errors. Below it, Laplace's far cheaper Hessian will do
_NODES_TO_COMPARE = 9
# Nodes, over the first factor's variance on the scale of z. With fewer, the curvature that is left
# for the other factors comes out too small, and their integral then has maxima that are not real.
_NODES_PER_VARIANCE = 1.2


class _Modes(NamedTuple):
    coef: np.ndarray
    modes: np.ndarray
    slopes: np.ndarray  # of the modes, in the coefficients
    first: np.ndarray  # the modes of the first factor


class SeveralFactors(NamedTuple):
    first: AdaptiveQuadrature
    blocks: LevelBlocks
    cells: tuple[Cells, ...]  # for each part of the first factor
    node_counts: Sequence[int]  # among which a wide first factor finds enough
    outer_nodes: int  # one is Laplace's approximation. More need a nested pair of factors
    latest: list[_Modes]  # from which the next are predicted

    @classmethod
    def of(
        cls,
        first: AdaptiveQuadrature,
        group: Array,
        levels: Array,
        node_counts: Sequence[int],
        outer_nodes: int,
    ) -> "SeveralFactors":
        """`levels` is rows × further factors."""
        blocks = LevelBlocks.of(group[group >= 0], levels[group >= 0])
        cells = tuple(Cells.of(part, blocks.of_rows(levels[part.rows])) for part in first.parts)
        return cls(first, blocks, cells, node_counts, outer_nodes, [])

    @property
    def weights(self) -> np.ndarray:
        return self.first.weights

    @property
    def nodes(self) -> int:
        return self.first.nodes

    @property
    def numbers_held(self) -> int:
        return self.first.numbers_held + 3 * self.blocks.owners.size

    @property
    def _n_fixed(self) -> int:
        return self.first.parts[0].X.shape[1]

    @property
    def is_nested_pair(self) -> bool:
        """Whether there is one further factor, and it holds whole groups of the first."""
        return self.blocks.shape[1] == 1

    @property
    def is_partly_nested(self) -> bool:
        """Whether rows that share a group of the first factor often share a further group too."""
        n_cells = sum(len(cells.group) for cells in self.cells)
        return n_cells < 0.5 * sum(cells.row_slots.size for cells in self.cells)

    def reach(self, nodes: int) -> float:
        """The widest standard deviation of the first factor that so many nodes resolve."""
        return (nodes * self.first.parts[0].Z.shape[1] / _NODES_PER_VARIANCE) ** 0.5

    def resolving(self, coef: np.ndarray) -> "SeveralFactors":
        """With more nodes, if the first factor is too wide there for its own."""
        width = np.abs(self._split(coef)[0][self._n_fixed :]).max()
        enough = (n for n in self.node_counts if n >= self.nodes and self.reach(n) >= width)
        return self._replace(first=self.first._replace(nodes=next(enough, self.node_counts[-1])))

    def with_repeats(self, repeats: np.ndarray) -> "SeveralFactors":
        return self._replace(first=self.first.with_repeats(repeats))

    def select(self, members: Array) -> "SeveralFactors":
        return self._replace(first=self.first.select(members), latest=list(self.latest))

    def expand(self, loss: Any, coef: np.ndarray, total: Array, order: int) -> Quadratic:
        """A Hessian takes a gradient for each coefficient."""
        if coef.ndim == 1:
            return select(self.expand(loss, coef[None], total, order), 0)
        found, known = [], []
        for member, point in enumerate(coef):
            units = self.select(member).resolving(point)
            share = 1 / select_if_batched(total, member, 0)
            here = units._evaluate(point)
            known += units.latest[-1:]
            if order == 2:
                here = units._with_hessian(point)
            found.append([share * part for part in here[: order + 1]])
        self.latest[:] = [*self.latest, *known][-max(len(known), _MOST_REMEMBERED) :]
        return Quadratic(*map(np.stack, zip(*found, strict=True)))

    def _with_hessian(self, coef: np.ndarray) -> Quadratic:
        """The modes have been found here before, so they are now as exact as differences need."""
        here = self._evaluate(coef)
        if self.outer_nodes > 1:
            _, gradient, hessian = self._replace(outer_nodes=1)._with_hessian(coef)
            error = gradient - here.gradient
            step = np.linalg.lstsq(np.nan_to_num(hessian), np.nan_to_num(error))[0]
            if np.isfinite(hessian).all() and abs(step @ error) < _SMALL_LAPLACE_MOVE**2:
                return here._replace(hessian=hessian)
        steps = _DIFFERENCE_STEP * np.eye(len(coef))
        changes = np.stack([self._evaluate(coef + step).gradient - here.gradient for step in steps])
        return here._replace(hessian=(changes + changes.T) / (2 * _DIFFERENCE_STEP))

    def rough_hessian(self, coef: np.ndarray) -> np.ndarray:
        """A start for BFGS. It is positive, and moves no standard deviation by over a half."""
        _, gradient, hessian = self._at_the_mode(coef, 2)[1].marginal
        p = self._n_fixed
        rough = np.diag(np.maximum(np.abs(hessian.diagonal()), 2 * np.abs(gradient)))
        rough[:p, :p] = hessian[:p, :p]
        return rough

    def _evaluate(self, coef: np.ndarray) -> Quadratic:
        """The negative log-likelihood and its gradient."""
        if np.abs(coef[self._n_fixed :]).max() > 2 * self.reach(self.node_counts[-1]):
            return Quadratic(np.nan, np.nan * coef)  # so a step that far is refused, and at no cost
        given, integral = self._at_the_mode(coef)
        if self.outer_nodes > 1:
            return self._by_quadrature(coef, given, integral)
        return given.by_laplace(integral)

    def _split(self, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The quadrature's coefficients, and the scales of the further effects."""
        return coef[: -len(self.blocks.slots)], coef[-len(self.blocks.slots) :]

    def _at_the_mode(self, coef: np.ndarray, order: int = 1) -> tuple["_Given", Integral]:
        inner, scales = self._split(coef)
        deviations, (start, of_first), given = self.blocks.owners @ scales, self._guess(coef), None

        def with_prior(objective: Objective, flat: np.ndarray, order: int) -> Quadratic:
            nonlocal given
            modes = flat.reshape(deviations.shape)
            given = _Given(self, inner, deviations * modes, given.modes if given else of_first)
            gradient = (deviations * given.slopes + modes).ravel()
            hessian = BlockDiagonal(laplace.precision(given.curvature, deviations))
            return Quadratic(given.value + flat @ flat / 2, gradient, hessian)

        ones = np.ones(deviations.size)
        over_modes = Objective((), 1.0, self.first.loss, ones > 0, ones, value_error=VALUE_ERROR)
        end = newton.minimize(
            over_modes, start.ravel(), _MOST_MODE_STEPS, _MODE_TOLERANCE, evaluate=with_prior
        )
        assert given is not None
        expansion = given.expansion(order)
        if end.status:  # the nodes are too few for these coefficients, so their step is refused
            expansion = expansion._replace(slopes=np.nan * expansion.slopes)
        integral = laplace.integrate(expansion, self.blocks.owners, scales)
        if np.isfinite(integral.marginal.value):
            self.latest.append(
                _Modes(coef.copy(), integral.modes, integral.mode_slopes, given.modes)
            )
        return given, integral

    def _guess(self, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """At the modes of the further factors, and of the first."""
        if not self.latest:
            return np.zeros(self.blocks.shape), np.zeros((len(self.weights), 1, 1))
        near = min(reversed(self.latest), key=lambda known: np.abs(known.coef - coef).max())
        return near.modes + np.clip(near.slopes @ (coef - near.coef), -1, 1), near.first

    def _by_quadrature(self, coef: np.ndarray, at_mode: "_Given", integral: Integral) -> Quadratic:
        """Every outer group's integral is separate, so one pass gives a node of them all."""
        (inner, (scale,)), shape = self._split(coef), self.blocks.shape
        widths = (1 + scale**2 * at_mode.curvature.reshape(shape)) ** -0.5
        (_, nodes), log_weights = rule(self.outer_nodes, 1)
        logs, scores = [], []
        for node, log_weight in zip(nodes, log_weights, strict=True):
            v = integral.modes + widths * node
            given = _Given(self, inner, scale * v, at_mode.modes)
            losses, of_inner = given.by_outer_group()
            logs.append(log_weight + np.log(widths) - losses - v**2 / 2)
            scores.append(np.hstack([of_inner, given.slopes * v]))
        likelihoods: Any = logsumexp(logs, axis=0)
        gradient = np.sum(np.exp(logs - likelihoods) * scores, axis=(0, 1))
        return Quadratic(-likelihoods.sum(), gradient)

    # At the estimate

    def effects(self, coef: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each factor, its groups' modes and their covariances."""
        given, integral = self._at_the_mode(coef)
        ((modes, covariances),) = given.first.effects(given.coef)
        through_others = given.each_part(lambda part: part.spread_through(integral.covariance))
        variances = np.einsum("bii->bi", integral.covariance).ravel()
        further = [
            (integral.effects.ravel()[slots, None], variances[slots, None, None])
            for slots in self.blocks.slots
        ]
        return [(modes, covariances + np.concatenate(through_others)), *further]

    def laplace_errors(self, coef: np.ndarray) -> np.ndarray:
        """For each further factor, about how far quadrature over it would change the gradient."""
        _, *further = self._at_the_mode(coef)[0].one_at_a_time(self._split(coef)[1])
        errors = np.zeros((len(further), len(coef)))
        for k, (units, own) in enumerate(further):
            rough, exact = (
                units._replace(nodes=nodes).expand(None, own, 1.0, 1).gradient
                for nodes in (1, _NODES_TO_COMPARE)
            )
            errors[k, [*range(len(own) - 1), k - len(further)]] = exact - rough
        return errors

    def sampled_laplace_errors(self, coef: np.ndarray) -> Iterator[np.ndarray]:
        """Ever more draws, whose mean is how far the exact integral would change the gradient."""
        (inner, scales), (at_mode, integral) = self._split(coef), self._at_the_mode(coef)
        owners, deviations = self.blocks.owners, self.blocks.owners @ scales

        def at(v: np.ndarray) -> Point:
            given = _Given(self, inner, deviations * v, at_mode.modes)
            of_inner = sum(part.posterior.mean_scores[:, 0].sum(axis=0) for part in given.parts)
            in_coef = np.append(of_inner, np.tensordot(given.slopes * v, owners, 2))
            return Point(v, given.value + np.sum(v**2) / 2, in_coef, deviations * given.slopes + v)

        root = linear.inverse_root(laplace.precision(at_mode.curvature, deviations))
        rough = at_mode.by_laplace(integral).gradient
        return (draws - rough for draws in gradient_draws(at, integral, root, owners))

    def factors(self, coef: np.ndarray) -> list[Factor]:
        given, _ = self._at_the_mode(coef)
        alone = given.one_at_a_time(self._split(coef)[1])
        first, *further = (units.factors(own)[0] for units, own in alone)
        # The first factor's modes would absorb some of what shows that the others' groups differ.
        seen, expected = given.slopes**2, np.einsum("bii->bi", given.curvature)
        spreads = np.tensordot(seen, self.blocks.owners, 2)
        spreads /= np.tensordot(expected, self.blocks.owners, 2)
        return [first, *(f._replace(spread=s) for f, s in zip(further, spreads, strict=True))]


class _Given:
    """The loss with the first factor integrated out, given the further effects."""

    def __init__(self, whole: SeveralFactors, coef: Array, effects: Array, start: Array) -> None:
        """`start` is a guess at the first factor's modes."""

        def moments(job: tuple[Groups, Cells]) -> _Moments:
            part, cells = job
            part = part._replace(offset=part.offset + effects.ravel()[cells.row_slots].sum(axis=1))
            posterior = Posterior(whole.first, part, coef[None], np.nan_to_num(start[part.units]))
            return _Moments(posterior, cells, whole.blocks)

        self.coef, self.effects, self.blocks = coef, effects, whole.blocks
        self.parts = list(in_threads(moments, zip(whole.first.parts, whole.cells, strict=True)))
        self.first = whole.first._replace(parts=tuple(each.part for each in self.parts))
        self.modes = np.concatenate([each.posterior.m for each in self.parts])
        self.value = sum(each.posterior.losses.sum() for each in self.parts)
        self.slopes: Any = sum(self.blocks.total(p.cells.slots, p.residuals) for p in self.parts)

    def each_part(self, function: Callable[["_Moments"], T]) -> list[T]:
        return list(in_threads(function, self.parts))

    @functools.cached_property
    def curvature(self) -> np.ndarray:
        curvature = np.zeros((*self.blocks.shape, self.blocks.shape[1]))
        for terms in in_threads(_Moments.curvature_terms, self.parts):
            for entries, values in terms:
                np.add.at(curvature.reshape(-1), entries.ravel(), values.ravel())
        return curvature

    def expansion(self, order: int) -> Expansion:
        """The Hessian in the coefficients is left at zero, unless the order is 2."""
        found = self.each_part(_Moments.in_coef)
        gradient, cross = (np.sum(terms, axis=0) for terms in zip(*found, strict=True))
        hessian = np.zeros((len(gradient), len(gradient)))
        for part in self.parts if order == 2 else ():
            hessian += part.posterior.summed_hessian(np.ones((len(part.chances), 1)))[0]
        in_coef = Quadratic(self.value, gradient, hessian)
        return Expansion(in_coef, self.effects, self.slopes, self.curvature, cross)

    def by_laplace(self, integral: Integral) -> Quadratic:
        """`integral` holds the curvature still, but it moves with the coefficients and effects."""
        found = self.each_part(lambda part: part.slopes_of_trace(integral.covariance.ravel()))
        by_coef, by_effects = (np.sum(terms, axis=0) for terms in zip(*found, strict=True))
        value, gradient, _ = integral.marginal
        value += np.sum(by_effects * (integral.effects - self.effects))
        gradient = gradient + np.tensordot(by_effects, integral.effect_slopes, 2)
        gradient[: len(by_coef)] += by_coef
        return Quadratic(value, gradient)

    def by_outer_group(self) -> tuple[np.ndarray, np.ndarray]:
        """The loss and its gradient, when each group of the first factor is one cell."""
        sums = np.zeros((self.blocks.shape[0], 1 + len(self.coef)))
        for part in self.parts:
            terms = np.hstack([part.posterior.losses, part.posterior.mean_scores[:, 0]])
            np.add.at(sums, part.cells.slots[:-1], terms)
        return sums[:, :1], sums[:, 1:]

    def one_at_a_time(self, scales: np.ndarray) -> list[tuple[AdaptiveQuadrature, np.ndarray]]:
        """Each factor as a model of its own, with the other factors' modes in the offset."""
        first, parts = self.first, self.first.parts
        X, y = np.vstack([part.X for part in parts]), np.concatenate([part.y for part in parts])
        slopes, repeats = self.coef[: X.shape[1]], [first.repeats[part.rows] for part in parts]
        z = np.concatenate([part.posterior.z_at_modes[:, 0] for part in self.parts])
        row_slots = np.vstack([part.cells.row_slots for part in self.parts])
        found = [(first, self.coef)]
        for slots, scale in zip(row_slots.T, scales, strict=True):
            offset = z - X @ slopes - self.effects.ravel()[slots]
            columns = X.T, np.ones((1, len(y))), y, offset
            rows = columns, np.unique(slots, return_inverse=True)[1], np.concatenate(repeats)
            units = AdaptiveQuadrature.of(*rows, first.loss, first.nodes, is_exact=True)
            found.append((units, np.append(slopes, scale)))
        return found


class _Moments:
    """Of one part's rows, over the nodes. In subscripts, n is a row, g a group and k a node."""

    def __init__(self, posterior: Posterior, cells: Cells, blocks: LevelBlocks) -> None:
        self.posterior, self.part = posterior, posterior.part
        self.cells, self.blocks = cells, blocks
        self.chances = posterior.probabilities[:, 0]
        at_nodes = cells.sums @ posterior.residuals[:, 0]
        self.residuals = np.vecdot(at_nodes, self.chances[cells.group])  # each cell's mean
        self.centred = at_nodes - self.residuals[:, None]

    @functools.cached_property
    def weights(self) -> np.ndarray:
        """Each row's IRLS weight at each node, times the node's chance."""
        return self.posterior.curvatures[:, 0] * self.chances[self.part.group]

    def _covariances(self, table: tuple[np.ndarray, np.ndarray], values: np.ndarray) -> np.ndarray:
        """Of each cell's residual with its group's values (groups × values × nodes)."""
        groups, cells = table
        return (self.centred[cells] * self.chances[groups, None]) @ values.mT

    def _entries(self, cells: np.ndarray) -> np.ndarray:
        return self.blocks.entries(self.cells.slots[cells])

    def curvature_terms(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Entries and what they add: the mean IRLS weights, less the residuals' covariances."""
        of_rows = self.blocks.entries(self.cells.row_slots)
        terms = [(of_rows, np.repeat(self.weights.sum(axis=1), of_rows[0].size))]
        for groups, cells in self.cells.tables:
            covariances = self._covariances((groups, cells), -self.centred[cells])
            terms.append((self._entries(cells), covariances))
        return terms

    def in_coef(self) -> tuple[np.ndarray, np.ndarray]:
        """The gradient in the coefficients, and their curvature with the effects."""
        posterior, cells = self.posterior, self.cells
        by_cell = cells.sums @ posterior.through_jacobian(self.weights)
        for table in cells.tables:
            by_cell[table[1]] -= self._covariances(table, posterior.scores[table[0], 0])
        cross = np.stack([self.blocks.total(cells.slots, each) for each in by_cell.T], axis=-1)
        return posterior.mean_scores[:, 0].sum(axis=0), cross

    def slopes_of_trace(self, covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of ½·trace(covariance·curvature), in the coefficients and in the effects.

        A group's part of the trace is the mean of some φ over its nodes. The slope of that is the
        mean of φ's slope, less the covariance of φ with the loss's slope.
        """
        posterior, part, cells = self.posterior, self.part, self.cells
        variances = covariance[self.blocks.entries(cells.row_slots)].sum(axis=(1, 2))[:, None]
        curvatures = posterior.curvatures[:, 0]
        phi, pulled = part.total(variances * curvatures), np.zeros_like(self.centred)
        for groups, some in cells.tables:
            centred = self.centred[some]
            pulled[some] = own = covariance[self._entries(some)] @ centred
            phi[groups] -= np.einsum("gck,gck->gk", own, centred)
        phi -= np.vecdot(phi, self.chances)[:, None]

        by_z = variances * posterior.third_derivatives(posterior.z)[:, 0]
        by_z -= 2 * curvatures * (cells.sums.T @ pulled)
        by_z -= phi[part.group] * posterior.residuals[:, 0]
        by_z *= self.chances[part.group] / 2
        by_effects = self.blocks.total(cells.row_slots, by_z.sum(axis=1, keepdims=True))
        return posterior.through_jacobian(by_z).sum(axis=0), by_effects

    def spread_through(self, covariance: np.ndarray) -> np.ndarray:
        """What the uncertainty of the further effects adds to the covariance of each group's."""
        effects = self.posterior.L[0] @ self.posterior.u[:, 0]
        added = np.zeros((*effects.shape[:2], effects.shape[1]))
        for groups, cells in self.cells.tables:
            slopes = self._covariances((groups, cells), effects[groups])
            added[groups] = slopes.mT @ covariance.ravel()[self._entries(cells)] @ slopes
        return added
