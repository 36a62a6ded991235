"""A sparse X whose columns are mostly the levels of one factor."""

from typing import Any, NamedTuple

import numpy as np

from jaxlogit.core.matrix import Dense, Matrix
from jaxlogit.core.solvers.bordered import Bordered, Split
from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import weights_of
from jaxlogit.fitting import method
from jaxlogit.fitting.basis import Scaling
from jaxlogit.fitting.centred import Centred, sparse_product


def diverging_levels(block: Block, split: Split, intercept: bool) -> np.ndarray:
    """The direction in which the levels that have only one outcome diverge."""
    used = weights_of(block) > 0
    X, signs = block.X[used][:, split.levels - intercept], 2 * block.y[used] - 1
    margins, size = X.data * signs.repeat(np.diff(X.indptr)), len(split.levels)
    rising, falling = (np.bincount(X.indices, side * margins > 0, size) > 0 for side in (1, -1))
    own, others = 2.0 * rising - 2.0 * falling, np.zeros(len(split.others))
    reference = np.unique(signs[np.diff(X.indptr) == 0])
    if intercept and len(reference) == 1 and np.all(X.data == 1):
        others[0], own = reference[0], own - reference[0]
    return split.join(own, others)


class Factored(NamedTuple):
    """X·T, where T only centres and scales."""

    split: Split
    levels: Any  # CSR
    others: Matrix

    @classmethod
    def of(cls, X: Any, scaling: Scaling, split: Split) -> "Factored":
        first = len(scaling.scale) - X.shape[1]
        levels, rest = X[:, split.levels - first], X[:, split.others[first:] - first]
        levels.data /= scaling.scale[split.levels][levels.indices]
        own = scaling.only(split.others)
        is_small = X.shape[0] * len(split.others) <= method.MOST_MADE_DENSE or own.needs_a_copy
        return cls(split, levels, Dense(own.columns(rest)) if is_small else Centred(rest, own))

    @property
    def width(self) -> int:
        return self.levels.shape[1] + self.others.width

    def times(self, coef: np.ndarray) -> np.ndarray:
        own, other = self.split.part(coef)
        return sparse_product(own, self.levels.T) + self.others.times(other)

    def transposed_times(self, residuals: np.ndarray) -> np.ndarray:
        own = sparse_product(residuals, self.levels)
        return self.split.join(own, self.others.transposed_times(residuals))

    def variances(self, root: np.ndarray, free: np.ndarray) -> np.ndarray:
        """Of each row's z, from the free rows of `Bordered.inverse_root`.

        A level's row of that has only one entry.
        """
        is_level, places = self.split.is_level[free], np.flatnonzero(free)
        own = np.zeros(len(free))
        own[places[is_level]] = root[np.flatnonzero(is_level), places[is_level]] ** 2
        through_others = np.sum(self.times(root[~is_level]) ** 2, axis=0)
        return through_others + self.levels.power(2) @ own[self.split.levels]

    def gram(self, weights: np.ndarray) -> np.ndarray:
        return np.asarray(self.bordered(weights))

    def bordered(self, weights: np.ndarray) -> Bordered:
        levels, others = self.levels, self.others
        if isinstance(others, Dense):
            border = sparse_product(others.columns * weights[..., None, :], levels)
        else:
            assert isinstance(others, Centred)
            parts = [others.against(levels, w) for w in weights.reshape(-1, weights.shape[-1])]
            border = np.reshape(parts, (*weights.shape[:-1], others.width, -1))
        corner = others.gram(weights[..., None, :])[..., 0, :, :]
        return Bordered(self.split, sparse_product(weights, levels.power(2)), border, corner)
