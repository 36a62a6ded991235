"""Refits that are separated because some levels of a large factor are left with one outcome.

With many small levels that is nearly every resample, and the directions are known without a search:
each level's own indicator. If the other rows then have a finite estimate, there are no others.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from jaxlogit.fitting.factored import longest_run
from jaxlogit.fitting.limits import Recession
from jaxlogit.fitting.problem import Problem, set_up
from jaxlogit.fitting.solve import Solved

_FEW = 10  # levels. Fewer are lost in few patterns, which the rescue remembers


class PureLevels(NamedTuple):
    """A factor's levels, and last the rows that have none of them."""

    places: np.ndarray  # of the levels' coefficients
    of_row: np.ndarray
    counting: Any  # from rows to each cell's non-events, and then its events
    directions: np.ndarray  # columns: the coefficients that raise z by 1 in one cell alone
    problem: Problem  # with a sparse X, if that spares it a dense Hessian
    theta: np.ndarray

    @classmethod
    def of(cls, start: Solved) -> "PureLevels | None":
        problem, model, n = start.problem, start.problem.model, start.problem.n_rows
        is_plain = model.penalty is None and model.family.has_event and model.can_separate
        if not (is_plain and model.intercept and model.size > _FEW):
            return None
        if problem.basis.rotation is not None or problem.aliased.any():
            return None
        X = problem.block.X
        if isinstance(X, np.ndarray) and np.sum(np.all(X[:99] * (1 - X[:99]) == 0, axis=0)) < _FEW:
            return None
        run = longest_run(X := csr_array(X))
        places, levels = 1 + np.arange(model.size - 1)[run], X[:, run].tocoo()
        if len(places) < _FEW or np.any(levels.data != 1):
            return None
        of_row, count = np.full(n, len(places)), len(places) + 1
        of_row[levels.row] = levels.col
        columns = of_row + count * problem.block.y.astype(int)
        counting = csr_array((np.ones(n), (np.arange(n), columns)), (n, 2 * count))
        directions = np.zeros((model.size, count))
        directions[[*places, 0], range(count)], directions[places, -1] = 1, -1
        if problem.is_dense:
            sparse = set_up(model, (problem.block._replace(X=X),))
            problem = sparse if sparse.levels and sparse.basis.rotation is None else problem
        return cls(places, of_row, counting, directions, problem, problem.start_at(start.coef))

    def signs(self, weights: np.ndarray) -> np.ndarray:
        """Refits × cells: ±1 where only one outcome is left, NaN where none is, and else 0."""
        failures, events = np.split(weights @ self.counting > 0, 2, axis=1)
        return np.where(failures | events, 1.0 * events - failures, np.nan)

    def free(self, signs: np.ndarray) -> np.ndarray:
        """One coefficient is held for each cell that is lost. For the last, any level's will do."""
        is_kept = signs[:, :-1] == 0
        orphans = np.flatnonzero(signs[:, -1] != 0)
        is_kept[orphans, is_kept[orphans].argmax(axis=1)] = False
        free = np.tile(self.problem.free, (len(signs), 1))
        free[:, self.places] = is_kept
        return free

    def limits(self, signs: np.ndarray, coefs: np.ndarray) -> Iterator[Recession]:
        for own, coef in zip(signs, coefs, strict=True):
            is_pure = np.abs(own) == 1
            rays, flat = (
                self.directions[:, is_pure] * own[is_pure],
                self.directions[:, np.isnan(own)],
            )
            cone = (None, rays, 1e-12, np.eye(len(rays.T)), np.ones(len(rays.T)))
            yield Recession(coef, rays.sum(axis=1), flat, 1e-12 * np.abs(flat), *cone)
