"""A copy of the columns that a wide lasso is working with, and its Hessian among them."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from jaxlogit.core.control import select
from jaxlogit.core.matrix import Dense, Matrix
from jaxlogit.core.objective import each_block, with_blocks
from jaxlogit.core.units.rows import Rows


class Narrowable(Matrix, Protocol):
    def only(self, columns: np.ndarray, densely: bool, /) -> Matrix:
        """Some columns of X, in order, the first among them."""
        ...

    @property
    def work(self) -> float:
        """The cost of X·b for one column, in multiplications of dense arrays."""
        ...


class Gathered(NamedTuple):
    columns: np.ndarray
    width: int  # of the whole X
    blocks: Iterable[Rows]
    densely: bool  # whether the columns of a sparse X were made dense

    @classmethod
    def of(cls, blocks: Iterable[Rows], wanted: np.ndarray, densely: bool) -> "Gathered":
        columns = np.flatnonzero(wanted)

        def only(rows: Rows) -> Rows:
            return rows._replace(X=cast(Narrowable, rows.X).only(columns, densely))

        narrow = with_blocks(blocks, list(each_block(blocks, only)))
        return cls(columns, len(wanted), narrow, densely)

    def serves(self, wanted: np.ndarray, densely: bool) -> bool:
        """Whether it has all those columns, and not very many more."""
        count = int(np.count_nonzero(wanted))
        has_all = int(np.count_nonzero(wanted[self.columns])) == count
        return has_all and densely == self.densely and 2 * count > len(self.columns)

    def places(self, size: int) -> np.ndarray:
        """Of its columns' coefficients, among that many."""
        return np.add.outer(np.arange(0, size, self.width), self.columns).ravel()

    def grams(self, curvatures: tuple, chosen: np.ndarray, members: Any) -> Iterator[np.ndarray]:
        """XᵀWX for each of the members, among its chosen coefficients."""
        weights = [part.diagonal() for part in curvatures]
        is_plain = all(isinstance(rows.X, Dense) for rows in self.blocks)
        if not (is_plain and all(w.shape[-2] == 1 and w.min() >= 0 for w in weights)):
            yield from (self._gram(select(curvatures, m), chosen[m]) for m in members)
            return
        # The usual case, in the fewest calls, since a path has hundreds of small members.
        pairs = zip(self.blocks, weights, strict=True)
        blocks = [(cast(Dense, rows.X).columns, np.sqrt(w)) for rows, w in pairs]
        chosen = chosen.take(self.columns, -1)
        for member in members:
            gram = None
            for columns, roots in blocks:
                scaled = columns.compress(chosen[member], 0)
                scaled *= roots[member]
                gram = scaled @ scaled.T if gram is None else gram + scaled @ scaled.T
            yield cast(np.ndarray, gram)

    def _gram(self, curvatures: tuple, chosen: np.ndarray) -> np.ndarray:
        by_predictor = chosen.reshape(-1, self.width)[:, self.columns]
        own = np.union1d([0], np.flatnonzero(by_predictor.any(axis=0)))
        pairs = zip(self.blocks, curvatures, strict=True)
        gram: Any = sum(
            part.gram(cast(Narrowable, rows.X).only(own, False)) for rows, part in pairs
        )
        used = np.flatnonzero(by_predictor[:, own])
        return gram.take(used, 0).take(used, 1)
