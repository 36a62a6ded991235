"""Ordered levels: P(Y ≤ k) = F(thresholdₖ − x·b), as R's clm.

Predictor k is x·b − thresholdₖ, the binary model of Y > k. A row needs only the two around its
level, so many levels cost little.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.tree_util import Partial
from scipy.special import logit, ndtri

from jaxlogit.core import losses
from jaxlogit.core.units.designs import UnitDesigns
from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import offset_of, sum_by, weights_of
from jaxlogit.errors import DataError, warn
from jaxlogit.families.layout import Layout
from jaxlogit.families.softmax import SeveralOutcomes
from jaxlogit.names import listing


class Ordinal(SeveralOutcomes):
    """`loss` is the binary one."""

    @property
    def n_predictors(self) -> int:
        return self.n_outcomes - 1

    def _layout(self) -> Layout:
        columns, cuts = self.design.names, self.n_predictors
        own = [0, *self.structure.nonparallel]
        shared = [j for j in range(len(columns)) if j not in own]
        pairs = [f"{low}|{high}" for low, high in itertools.pairwise(self.outcome.labels)]
        names = pairs + [f"{pair}:{columns[j]}" for j in own[1:] for pair in pairs]
        places = np.empty((cuts, len(columns)), int)
        places[:, own] = np.arange(len(names)).reshape(-1, cuts).T
        places[:, shared] = len(names) + np.arange(len(shared))
        signs = np.where(np.arange(len(names) + len(shared)) < cuts, -1.0, 1.0)
        names += [columns[j] for j in shared]
        return Layout(tuple(names), places, signs, [np.array(own + shared)])

    @property
    def is_canonical(self) -> bool:
        return False

    @property
    def takes_offset(self) -> np.ndarray:
        return np.ones(self.n_predictors, bool)

    def totals(self, block: Block) -> np.ndarray:
        return np.bincount(block.y.astype(np.intp), weights_of(block), self.n_outcomes)

    def has_null_model(self, has_offset: bool) -> bool:
        return not has_offset

    def start(self, totals: np.ndarray) -> np.ndarray:
        coef, quantile = np.zeros(len(self.layout.names)), logit if self.has_odds else ndtri
        cuts, fixed = quantile(np.cumsum(totals)[:-1] / totals.sum()), self.fixed[: len(totals) - 1]
        if (held := ~np.isnan(fixed)).any():  # the others make way, and so stay in order
            if np.any(np.diff(fixed[held]) <= 0):
                raise DataError("The thresholds in fixed= must rise from each level to the next.")
            cuts += np.interp(cuts, cuts[held], (fixed - cuts)[held])
        coef[: len(cuts)] = cuts
        return coef

    def units(self, columns: np.ndarray, block: Block, nodes: int | None) -> UnitDesigns:
        order, last = np.argsort(block.y, kind="stable"), self.n_outcomes - 1
        edges = np.searchsorted(block.y[order], range(1, last + 1))
        offset, runs = offset_of(block), []
        for level, rows in enumerate(np.split(order, edges)):
            if not len(rows):  # as in one chunk of many
                continue
            around = [k for k in (level - 1, level) if 0 <= k < last]
            loss = self.loss if len(around) == 1 else Partial(_inner_level, self.loss)
            y = np.full((1, len(rows)), float(level > 0))
            runs += self._similar_units(loss, around, columns[:, rows], y, offset[rows], rows)
        return UnitDesigns(tuple(runs), weights_of(block), least_rank=min(2, last))

    def ties(self, block: Block, weights: np.ndarray) -> np.ndarray | None:
        """A level with no rows has no chance, so the thresholds around it meet."""
        totals = sum_by(block.y.astype(int), np.atleast_2d(weights).T, self.n_outcomes).T
        if totals[:, 1:-1].all():
            return None
        run = np.cumsum(totals[:, :-1] > 0, axis=1)
        together = run[:, :, None] == run[:, None, :]
        apart = np.eye(len(run.T)) - together / together.sum(axis=2, keepdims=True)
        held = np.zeros((len(run), *[len(self.layout.names)] * 2))
        for places in self.layout.places.T[[0, *self.structure.nonparallel]]:
            held[:, places[:, None], places] = apart
        return held if weights.ndim == 2 else held[0]

    def log_odds_of(self, columns: np.ndarray) -> tuple[np.ndarray, pd.Index | None]:
        if not columns[list(self.structure.nonparallel)].any():
            return np.eye(1, self.n_predictors), None
        cuts = self.n_predictors
        return np.eye(cuts), pd.Index(list(self.layout.names[:cuts]), name="threshold")

    def with_free_slopes(self, columns: Sequence[int]) -> "Ordinal":
        nonparallel = tuple(sorted({*self.structure.nonparallel, *columns}))
        return replace(self, structure=self.structure._replace(nonparallel=nonparallel))

    def probabilities(self, chances: np.ndarray, index: pd.Index) -> Any:
        gaps = np.isnan(chances)
        if count := np.sum(gaps.any(axis=0) & ~gaps.all(axis=0)):
            warn(
                f"In {count:,} rows the nonparallel curves have crossed, which would make a "
                "probability negative. Those rows are NaN."
            )
        return super().probabilities(np.where(gaps.any(axis=0), np.nan, chances), index)

    def describe(self, totals: np.ndarray, has_trials: bool, by_weight: bool) -> str:
        return f"Outcome: {self.outcome.name}, rising through {listing(self.outcome.labels, str)}"


def cumulative_link(binary: Partial, z: jax.Array) -> jax.Array:
    inner = jax.vmap(lambda *pair: losses.between(binary, *pair))(z[:-1, None], z[1:, None])
    ends = binary(z[:1], jnp.zeros(1)), binary(z[-1:], jnp.ones(1))
    return -jnp.concatenate([ends[0][None], inner.ravel(), ends[1][None]])


def _inner_level(binary: Partial, z: jax.Array, y: jax.Array) -> jax.Array:
    return losses.between(binary, z[:1], z[1:]).reshape(())
