"""Normal random effects for one grouping factor, by adaptive quadrature.

The design has a column for each effect, whose coefficient is that effect's standard deviation,
and a column of ones for each correlation. The solver's coordinates are a Cholesky factor of their
covariance, which may be any numbers: a variance of zero is an ordinary minimum there.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxlogit.core.units import traced
from jaxlogit.core.units.quadrature import AdaptiveQuadrature
from jaxlogit.data.blocks import Block, Dataset
from jaxlogit.data.chunks import offset_of, sum_by, weights_of, with_intercept
from jaxlogit.data.sets import group_numbers
from jaxlogit.errors import DataError, SeparationError
from jaxlogit.families.binary import Binary
from jaxlogit.families.family import log_chances
from jaxlogit.families.layout import Layout
from jaxlogit.families.population import of_many_rows
from jaxlogit.names import listing

MOST_EFFECTS = 3
_MOST_TRIALS = 2e13  # in a group
_NODES = {  # for each effect, by their number
    1: (5, 9, 15, 25, 41, 65, 101, 161, 251, 401, 801, 1601, 3201),
    2: (3, 5, 8, 12, 18, 27, 41, 61, 91, 135),
    3: (3, 5, 7, 10, 14, 20, 28),
}
_LATENT_VARIANCE = {"logistic": np.pi**2 / 3, "probit": 1.0, "cloglog": np.pi**2 / 6}


class Mixed(Binary):
    """`loss` is the binary one."""

    @property
    def n_predictors(self) -> int:
        """The fixed part, each effect's standard deviation, and each pair's correlation."""
        return 1 + math.comb(self.structure.effects + 1, 2)

    @property
    def latent_variance(self) -> float:
        return _LATENT_VARIANCE[self.name]

    def _layout(self) -> Layout:
        p, q, names = self.n_main, self.structure.effects, self.design.names
        if q > 1 and dict(self.structure.fixed).keys() & names[p:]:
            raise DataError(
                "With several random effects, their deviations and correlations cannot be fixed. "
                "Leave an effect out of the formula, and compare the two fits."
            )
        return Layout.in_turn(
            names,
            [p] + [1] * (len(names) - p),
            segments=[np.arange(p), np.arange(p, p + q)],
            bounded=np.arange(p, len(names)),
            bounds=np.array([(0, np.inf)] * q + [(-1, 1)] * math.comb(q, 2)),
        )

    def start(self, totals: np.ndarray) -> np.ndarray:
        coef = super().start(totals)
        coef[self.layout.bounded] = np.nan  # as large as the solver's own columns
        return coef

    def informative(self, block: Block) -> Block:
        group, weights, name = block.group, weights_of(block), self.structure.within
        assert group is not None
        events, others = (np.bincount(group, weights * y) for y in (block.y, 1 - block.y))
        if np.count_nonzero(events + others) < 2 or np.max(events + others) <= 1:
            raise DataError(
                f"Random effects need several groups, some with several rows, and {name} does "
                "not give that. Leave out the random term."
            )
        if np.max(events + others) > _MOST_TRIALS:
            raise DataError(
                f"A group of {name} has over {_MOST_TRIALS:.0e} trials, and rounding would hide "
                "how the groups differ. Divide every count by one number: that changes only "
                "the errors of comparisons within groups."
            )
        Z = self.group_columns(with_intercept(block.X, self.design.intercept))
        if len(Z.T) > 1 and not _reveals_covariance(Z * (weights > 0)[:, None], group):
            raise DataError(
                f"The data cannot tell apart the values of "
                f"{listing(self.layout.names[self.n_main :])}. A random slope must vary "
                f"within groups of {name}: leave out any that does not."
            )
        held = dict(self.structure.fixed).keys() & self.layout.names[self.n_main :]
        if not (np.any(events * others) or held):
            term = self.layout.names[self.n_main]
            raise SeparationError(
                f"No group of {name} has both outcomes, so there is no finite estimate for "
                f"{term!r}. Fit one row for each group, with no random term.",
                [term],
            )
        return block

    def node_counts(self) -> Sequence[int]:
        nodes = self.structure.nodes
        return _NODES[self.structure.effects] if nodes is None else [nodes]

    @property
    def has_group_effects(self) -> bool:
        return True

    def group_columns(self, X: np.ndarray) -> np.ndarray:
        return X[:, self.layout.segments[1]]

    def units(self, columns: np.ndarray, block: Block, nodes: int | None) -> AdaptiveQuadrature:
        p, q, is_exact = self.n_main, self.structure.effects, not self.structure.nodes
        parts = (columns[:p], columns[p : p + q], block.y, offset_of(block))
        group, weights = group_numbers(block), weights_of(block)
        assert nodes is not None
        units = AdaptiveQuadrature.of(parts, group, weights, self.loss, nodes, is_exact)
        return units._replace(whitens=self.structure.whitens_groups)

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
        return np.asarray(np.linalg.qr(root.mT, "r")).mT[..., *np.tril_indices(q)]

    def scales_of_bounded(self) -> np.ndarray:
        q, scales = self.structure.effects, super().scales_of_bounded()
        for deviations in np.tril_indices(q, -1):
            scales[np.arange(q, len(scales)), deviations] = 1
        return scales

    def covariance(self, natural: np.ndarray) -> np.ndarray:
        """Of the random effects, from the last of the coefficients."""
        q, own = self.structure.effects, natural[..., -len(self.layout.bounded) :]
        correlations, (a, b) = np.ones((*own.shape[:-1], q, q)), np.tril_indices(q, -1)
        correlations[..., a, b] = correlations[..., b, a] = own[..., q:]
        return own[..., :q, None] * correlations * own[..., None, :q]

    def _own(self, axes: np.ndarray) -> np.ndarray:
        return axes[np.ix_(*[self.layout.segments[1]] * 2)]

    def through_link(self, function: Callable[..., tuple], z: np.ndarray, order: int) -> tuple:
        return of_many_rows(function, self.link, z, order)

    def simulate(self, rng: np.random.Generator, coef: np.ndarray, block: Block) -> np.ndarray:
        assert block.group is not None
        means, count = np.zeros(self.structure.effects), block.group.max() + 1
        effects = rng.multivariate_normal(means, self.covariance(coef), count, "ignore")
        return np.exp(self.given_effects(coef, block.X, block.offset, effects[block.group])).T

    def given_effects(self, coef: np.ndarray, X: np.ndarray, offset: Any, effects: Any) -> Any:
        p, X = self.n_main, with_intercept(X, self.design.intercept)
        z = X[:, :p] @ coef[:p] + np.vecdot(self.group_columns(X), effects)
        return log_chances(self.link.args[0], (z if offset is None else z + offset)[None])

    def facts(
        self, units: AdaptiveQuadrature, theta: np.ndarray, basis: Any, data: Dataset
    ) -> dict:
        coef, own = basis.to_user(theta), self._own(basis.scaling.matrix())
        (modes, roots), (block,) = units.effects(theta), data.blocks
        assert block.group is not None
        weights = weights_of(block) * (1 if block.trials is None else block.trials)
        labels = tuple(itertools.compress(data.groups, np.bincount(block.group, weights)))
        effects = (labels, modes @ own.T, np.linalg.norm(own @ roots, axis=-1))
        # On the latent scale. With slopes, it is from the mean variance of the rows' effects.
        Z = self.group_columns(with_intercept(block.X, self.design.intercept))
        variance = np.average(np.vecdot(Z @ self.covariance(coef), Z), weights=weights)
        icc = float(variance / (variance + self.latent_variance))
        return {
            "nodes": units.nodes,
            "n groups": len(labels),
            "random effects": effects,
            "icc": icc,
        }

    def notes(self, coef: np.ndarray, facts: dict) -> list[str]:
        nodes, count = facts["nodes"], count_groups(facts)
        rule = "Laplace's approximation" if nodes == 1 else f"adaptive quadrature, {nodes} nodes"
        icc = "" if np.isnan(facts["icc"]) else f"intraclass correlation {facts['icc']:.3f}; "
        return [
            f"Groups of {self.structure.within}: {count:,}; {icc}{rule}",
            "Coefficients compare rows of one group. risks() averages over the population.",
        ]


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


def _deviations_and_correlations(axes: jax.Array, free: jax.Array) -> jax.Array:
    q = len(axes)
    root, (a, b) = axes @ jnp.zeros((q, q)).at[np.tril_indices(q)].set(free), np.tril_indices(q, -1)
    deviations = jnp.sqrt(jnp.sum(root**2, axis=1) + 1e-100)
    units = root / deviations[:, None]
    return jnp.concatenate([deviations, jnp.sum(units[a] * units[b], axis=1)])
