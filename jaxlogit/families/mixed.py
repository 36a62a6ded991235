"""Normal random effects: any for the first grouping factor, and intercepts for further ones.

The design has a column for each effect, whose coefficient is that effect's standard deviation,
and a column of ones for each correlation. The solver's coordinates are a Cholesky factor of their
covariance, which may be any numbers: a variance of zero is an ordinary minimum there.
The standard deviations of the further factors come last.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxlogit.core.several_factors import SeveralFactors
from jaxlogit.core.units import traced
from jaxlogit.core.units.quadrature import HUGE, AdaptiveQuadrature
from jaxlogit.data.blocks import Block, Dataset
from jaxlogit.data.chunks import offset_of, sum_by, weights_of, with_intercept
from jaxlogit.data.sets import by_factor, group_numbers
from jaxlogit.errors import DataError, SeparationError
from jaxlogit.families.binary import Binary
from jaxlogit.families.family import log_chances
from jaxlogit.families.layout import Layout
from jaxlogit.families.population import of_many_rows
from jaxlogit.names import listing
from jaxlogit.runtime.memory import require_memory

MOST_EFFECTS = 3
_FIRST_GUESS = 0.7  # of a further factor's standard deviation
_MOST_TRIALS = 2e13  # in a group
_MOST_TIED = 3000  # further effects in one block. A step of Newton's then takes some seconds
_MOST_PAIRS = 500_000_000  # of further effects, over all the groups. So do these
_BYTES_FOR_A_NODE = 160  # of a row, when every row's are held at once
_NODES = {  # for each effect, by their number
    1: (5, 9, 15, 25, 41, 65, 101, 161, 251, 401, 801, 1601, 3201),
    2: (3, 5, 8, 12, 18, 27, 41, 61, 91, 135),
    3: (3, 5, 7, 10, 14, 20, 28),
}
_NODES_BESIDE_OTHERS = {1: _NODES[1][1:10], 2: _NODES[2][1:6], 3: _NODES[3][1:5]}  # held still
_LATENT_VARIANCE = {"logistic": np.pi**2 / 3, "probit": 1.0, "cloglog": np.pi**2 / 6}


class Mixed(Binary):
    """`loss` is the binary one."""

    @property
    def n_predictors(self) -> int:
        """The fixed part, each effect's standard deviation, and each pair's correlation."""
        return self._n_first + len(self.structure.grouping)

    @property
    def _n_first(self) -> int:
        """How many coefficients give the covariance of the first factor's effects."""
        return math.comb(self.structure.effects + 1, 2)

    @property
    def latent_variance(self) -> float:
        return _LATENT_VARIANCE[self.name]

    def _layout(self) -> Layout:
        p, q, names = self.n_main, self.structure.effects, self.design.names
        if q > 1 and dict(self.structure.fixed).keys() & names[p : p + self._n_first]:
            raise DataError(
                "With several random effects, their deviations and correlations cannot be fixed. "
                "Leave an effect out of the formula, and compare the two fits."
            )
        further = [(0, np.inf)] * (len(names) - p - self._n_first)
        return Layout.in_turn(
            names,
            [p] + [1] * (len(names) - p),
            segments=[np.arange(p), np.arange(p, p + q)],
            bounded=np.arange(p, len(names)),
            bounds=np.array([(0, np.inf)] * q + [(-1, 1)] * math.comb(q, 2) + further),
        )

    def start(self, totals: np.ndarray) -> np.ndarray:
        coef = super().start(totals)
        coef[self.layout.bounded] = np.nan  # as large as the solver's own columns
        return coef

    def informative(self, block: Block) -> Block:
        names, first = self.layout.names, self.n_main + self._n_first
        own_terms = [names[self.n_main : first], *zip(names[first:])]
        for factor, rows, terms in zip(
            self.structure.grouping, by_factor(block), own_terms, strict=True
        ):
            self._require_variance(rows, factor.name, terms)
        return block

    def _require_variance(self, block: Block, name: str, terms: Sequence[str]) -> None:
        """Refuse a factor whose groups cannot show how they differ."""
        group, weights = block.group, weights_of(block)
        assert group is not None
        events, others = (np.bincount(group, weights * y) for y in (block.y, 1 - block.y))
        if np.count_nonzero(events + others) < 2 or np.max(events + others) <= 1:
            raise DataError(
                f"Random effects need several groups, some with several rows, and {name} does "
                "not give that. Leave out the random term."
            )
        is_first_of_several = self.structure.has_several_factors and name == self.structure.within
        if np.max(events + others) > (most := HUGE if is_first_of_several else _MOST_TRIALS):
            raise DataError(
                f"A group of {name} has over {most:.0e} trials, and rounding would hide "
                "how the groups differ. Divide every count by one number: that changes only "
                "the errors of comparisons within groups."
            )
        Z = self.group_columns(with_intercept(block.X, self.design.intercept))
        if len(terms) > 1 and not _reveals_covariance(Z * (weights > 0)[:, None], group):
            raise DataError(
                f"The data cannot tell apart the values of {listing(terms)}. A random slope must "
                f"vary within groups of {name}: leave out any that does not."
            )
        if not (np.any(events * others) or dict(self.structure.fixed).keys() & terms):
            raise SeparationError(
                f"No group of {name} has both outcomes, so there is no finite estimate for "
                f"{terms[0]!r}. Fit one row for each group, with no random term.",
                [terms[0]],
            )

    def node_counts(self) -> Sequence[int]:
        structure = self.structure
        counts = _NODES_BESIDE_OTHERS if structure.has_several_factors else _NODES
        return counts[structure.effects] if structure.nodes is None else [structure.nodes]

    @property
    def has_group_effects(self) -> bool:
        return True

    def group_columns(self, X: np.ndarray) -> np.ndarray:
        return X[:, self.layout.segments[1]]

    def units(self, columns: np.ndarray, block: Block, nodes: int | None) -> Any:
        p, q, is_exact = self.n_main, self.structure.effects, not self.structure.nodes
        parts = (columns[:p], columns[p : p + q], block.y, offset_of(block))
        group, weights = group_numbers(block), weights_of(block)
        assert nodes is not None
        units = AdaptiveQuadrature.of(parts, group, weights, self.loss, nodes, is_exact)
        if block.other_groups is None:
            return units._replace(whitens=self.structure.whitens_groups)
        levels = np.column_stack([group_numbers(each) for each in by_factor(block)[1:]])
        rules = self.node_counts(), self.structure.outer_nodes
        several = SeveralFactors.of(units, group, levels, *rules)
        self._require_room(several)
        return several

    def _require_room(self, units: SeveralFactors) -> None:
        (n_blocks, length), (first, *others) = units.blocks.shape, self.structure.factors
        pairs = sum(each.size * len(each.T) for cells in units.cells for _, each in cells.tables)
        if n_blocks * length**3 > _MOST_TIED**3 or pairs > _MOST_PAIRS:
            raise DataError(
                f"The groups of {first.name} tie together {length:,} groups of "
                f"{listing([factor.name for factor in others])}, in {pairs:,} pairs. The limits "
                f"are {_MOST_TIED:,} groups and {_MOST_PAIRS:,} pairs. Fit without the random "
                "terms, and allow for the groups by listing their columns in cluster=."
            )
        held = _BYTES_FOR_A_NODE * units.first.repeats.size * units.nodes**self.structure.effects
        require_memory(held, "the quadrature of these rows", "Use fewer rows or random slopes.")

    def summed_loss(self, columns: np.ndarray, block: Block, nodes: int | None) -> Callable:
        p, q, units = self.n_main, self.structure.effects, self.units(columns, block, nodes)

        def of_coefficients(coef: jax.Array) -> jax.Array:
            lower = jnp.zeros((q, q)).at[np.tril_indices(q, -1)].set(coef[p + q :])
            correlations = lower + lower.T + (1 + 1e-13) * np.eye(q)  # an estimate may be ±1
            root = coef[p : p + q, None] * jnp.linalg.cholesky(correlations)
            return traced.of_groups(units, coef[:p], root)

        return of_coefficients

    def natural(self, axes: np.ndarray) -> Partial:
        return Partial(_deviations_and_correlations, self._own(axes))

    def free(self, natural: np.ndarray, axes: np.ndarray, margin: float) -> np.ndarray:
        q, inverse = self.structure.effects, np.linalg.inv(self._own(axes))
        covariance = inverse @ self.covariance(natural) @ inverse.T
        sizes, turns = np.linalg.eigh(np.where(np.isnan(covariance), np.eye(q), covariance))
        root = turns * np.sqrt(np.maximum(sizes, margin**2))[..., None, :]
        first = np.asarray(np.linalg.qr(root.mT, "r")).mT[..., *np.tril_indices(q)]
        further = np.nan_to_num(natural[..., self._n_first :], nan=_FIRST_GUESS)
        return np.concatenate([first, np.maximum(further, margin)], axis=-1)

    def scales_of_bounded(self) -> np.ndarray:
        q, scales = self.structure.effects, super().scales_of_bounded()
        for deviations in np.tril_indices(q, -1):
            scales[np.arange(q, self._n_first), deviations] = 1
        return scales

    def covariance(self, natural: np.ndarray) -> np.ndarray:
        """Of the first factor's effects, from the last of the coefficients."""
        q, own = self.structure.effects, natural[..., -len(self.layout.bounded) :]
        correlations, (a, b) = np.ones((*own.shape[:-1], q, q)), np.tril_indices(q, -1)
        correlations[..., a, b] = correlations[..., b, a] = own[..., q : self._n_first]
        return own[..., :q, None] * correlations * own[..., None, :q]

    def _own(self, axes: np.ndarray) -> np.ndarray:
        return axes[np.ix_(*[self.layout.segments[1]] * 2)]

    def through_link(self, function: Callable[..., tuple], z: np.ndarray, order: int) -> tuple:
        return of_many_rows(function, self.link, z, order)

    def simulate(self, rng: np.random.Generator, coef: np.ndarray, block: Block) -> np.ndarray:
        further = coef[self.n_main + self._n_first :, None, None] ** 2
        effects = []
        for rows, covariance in zip(
            by_factor(block), [self.covariance(coef), *further], strict=True
        ):
            assert rows.group is not None
            means, count = np.zeros(len(covariance)), rows.group.max() + 1
            effects.append(rng.multivariate_normal(means, covariance, count, "ignore")[rows.group])
        return np.exp(self.given_effects(coef, block.X, block.offset, effects)).T

    def given_effects(self, coef: np.ndarray, X: np.ndarray, offset: Any, effects: list) -> Any:
        p, q, X = self.n_main, self.structure.effects, with_intercept(X, self.design.intercept)
        first, *further = effects
        shifts = np.column_stack([np.vecdot(self.group_columns(X), first), *further]).T
        is_new = np.isnan(shifts)
        z = X[:, :p] @ coef[:p] + np.nansum(shifts, axis=0) + (0 if offset is None else offset)
        logs = np.array(log_chances(self.link.args[0], z[None]))
        if (averaged := is_new.any(axis=0)).any():  # over the effects that are not known
            spreads = (X[averaged, p:] * coef[p:]).T
            spreads[:q] *= is_new[0, averaged]
            spreads[self._n_first :] *= is_new[1:, averaged]
            logs[:, averaged] = self.log_chances(np.vstack([z[averaged], spreads]))
        return logs

    def facts(self, units: Any, theta: np.ndarray, basis: Any, data: Dataset) -> dict:
        coef, (block,), by_group = basis.to_user(theta), data.blocks, []
        weights = weights_of(block) * (1 if block.trials is None else block.trials)
        for k, (modes, covariances) in enumerate(units.effects(theta)):
            axes = np.eye(1) if k else self._own(basis.scaling.matrix())
            has_weight = np.bincount(np.asarray(by_factor(block)[k].group), weights)
            labels = tuple(itertools.compress((data.groups, *data.other_labels)[k], has_weight))
            errors = np.sqrt(np.einsum("ac,gcd,ad->ga", axes, covariances, axes).clip(0))
            by_group.append((labels, modes @ axes.T, errors))
        # On the latent scale. With slopes, it is from the mean variance of the rows' effects.
        Z = self.group_columns(with_intercept(block.X, self.design.intercept))
        variance = np.average(np.vecdot(Z @ self.covariance(coef), Z), weights=weights)
        variance += np.sum(coef[self.n_main + self._n_first :] ** 2)
        return {
            "nodes": units.nodes,
            "n groups": len(by_group[0][0]),
            "random effects": by_group[0],
            "n further groups": tuple(len(labels) for labels, *_ in by_group[1:]),
            "further effects": tuple(by_group[1:]),
            "icc": float(variance / (variance + self.latent_variance)),
        }

    def notes(self, coef: np.ndarray, facts: dict) -> list[str]:
        nodes, count = facts["nodes"], count_groups(facts)
        icc = "" if np.isnan(facts["icc"]) else f"intraclass correlation {facts['icc']:.3f}; "
        structure, counts = self.structure, facts.get("n further groups", ())
        outer = _describe_rule(structure.outer_nodes)
        further = zip(structure.grouping[1:], counts, strict=True)
        return [
            f"Groups of {structure.within}: {count:,}; {icc}{_describe_rule(nodes)}",
            *(f"Groups of {factor.name}: {count:,}; {outer}" for factor, count in further),
            "Coefficients compare rows of one group. risks() averages over the population.",
        ]


def _describe_rule(nodes: int) -> str:
    return "Laplace's approximation" if nodes == 1 else f"adaptive quadrature, {nodes} nodes"


def group_effects(facts: dict) -> list[tuple]:
    """For each factor: its groups' labels, their modes and the errors of those."""
    return [facts["random effects"], *facts.get("further effects", ())]


def count_groups(facts: dict) -> int:
    """Older releases always kept the groups' effects, and not their number."""
    return facts["n groups"] if "n groups" in facts else len(facts["random effects"][0])


def _reveals_covariance(Z: np.ndarray, group: np.ndarray) -> bool:
    """Whether each covariance S of the effects gives its own Z·S·Zᵀ, in some group."""
    axes, sizes, _ = np.linalg.svd(Z / np.maximum(np.abs(Z).max(axis=0), 1e-300), False)
    q = len(sizes)
    grams = sum_by(group, (axes[:, :, None] * axes[:, None]).reshape(-1, q * q), group.max() + 1)
    products = (grams.T @ grams).reshape(q, q, q, q).swapaxes(1, 2)
    on_symmetric = np.linalg.eigvalsh((products + products.swapaxes(2, 3)).reshape(q * q, -1))
    is_full = on_symmetric[-q * (q + 1) // 2] > 1e-10 * on_symmetric[-1]
    return bool(is_full and sizes[-1] > 1e-13 * sizes[0])


def _deviations_and_correlations(
    axes: jax.Array, free: jax.Array, rounding: float = 1e-50
) -> jax.Array:
    """A standard deviation is a norm of the coordinates. `rounding` smooths its kink at zero."""
    q = len(axes)
    first, further = jnp.split(free, [math.comb(q + 1, 2)])
    root, (a, b) = (
        axes @ jnp.zeros((q, q)).at[np.tril_indices(q)].set(first),
        np.tril_indices(q, -1),
    )
    deviations = jnp.sqrt(jnp.sum(root**2 + (rounding * axes) ** 2, axis=1))
    units = root / deviations[:, None]
    correlations = jnp.sum(units[a] * units[b], axis=1)
    return jnp.concatenate([deviations, correlations, jnp.sqrt(further**2 + rounding**2)])
