"""Refits that are separated because some levels of a large factor are left with one outcome.

With many small levels that is nearly every resample, and the directions are known without a search:
each level's own indicator. If the other rows then have a finite estimate, there are no others.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from jaxlogit.core.solvers.hessians import as_operator
from jaxlogit.data.chunks import is_sparse, longest_run
from jaxlogit.fitting import method
from jaxlogit.fitting.limits import Recession
from jaxlogit.fitting.method import FIRST_STEPS
from jaxlogit.fitting.problem import Problem, set_up
from jaxlogit.fitting.proof import is_proven
from jaxlogit.fitting.solved import Solved
from jaxlogit.runtime.threads import batches


class PureLevels(NamedTuple):
    """A factor's levels, and last the rows that have none of them."""

    places: np.ndarray  # of the levels' coefficients
    of_row: np.ndarray
    counting: Any  # from rows to each level's non-events, and then its events
    directions: np.ndarray  # columns: the coefficients that raise z by 1 in one level alone
    problem: Problem  # with a sparse X, if that spares it a dense Hessian
    theta: np.ndarray

    @classmethod
    def of(cls, start: Solved) -> "PureLevels | None":
        problem, model, n = start.problem, start.problem.model, start.problem.n_rows
        is_plain = model.is_loss_alone and model.family.has_event and model.can_separate
        if not (is_plain and model.intercept and method.has_many_levels(model.size - 1)):
            return None
        if problem.scaling.rotation is not None or problem.aliased.any():
            return None
        X = problem.block.X
        n_flags = np.inf if is_sparse(X) else np.sum(np.all(X[:99] * (1 - X[:99]) == 0, axis=0))
        if not method.has_many_levels(n_flags):
            return None
        run = longest_run(X := csr_array(X))
        places, levels = 1 + np.arange(model.size - 1)[run], X[:, run].tocoo()
        is_factor = method.has_many_levels(len(places)) and np.all(levels.data == 1)
        if not is_factor or model.is_fixed[[0, *places]].any():
            return None
        of_row, count = np.full(n, len(places)), len(places) + 1
        of_row[levels.row] = levels.col
        columns = of_row + count * problem.block.y.astype(int)
        counting = csr_array((np.ones(n), (np.arange(n), columns)), (n, 2 * count))
        directions = np.zeros((model.size, count))
        directions[[*places, 0], range(count)], directions[places, -1] = 1, -1
        if problem.is_dense:
            sparse = set_up(model, (problem.block._replace(X=X),))
            problem = sparse if sparse.method.levels else problem
        return cls(places, of_row, counting, directions, problem, problem.start_at(start.coef))

    def refit(self, weights: np.ndarray, tolerance: float) -> dict[int, Recession]:
        """The limits of the refits that lose some levels, and have an estimate without them."""
        problem, signs, found = self.problem, self._signs(weights), {}
        members = np.flatnonzero(signs.any(axis=1) & (signs == 0).any(axis=1))
        for part in batches(len(members), problem.bytes_each):
            some = members[part]
            free, is_mixed = self._free(signs[some]), (signs[some] == 0)[:, self.of_row]
            objective = problem.under(weights[some] * is_mixed.astype(float))._replace(free=free)
            starts = np.tile(self.theta, (len(some), 1))
            end = problem.minimize(starts, FIRST_STEPS, tolerance, objective)
            hessian = as_operator(end.here.hessian).restrict(free)
            end = end._replace(here=end.here._replace(hessian=hessian))
            proven = is_proven(problem.model, problem.free, end)
            limits = self._limits(signs[some][proven], problem.basis.to_user(end.coef)[proven])
            found |= dict(zip(some[proven].tolist(), limits, strict=True))
        return found

    def _signs(self, weights: np.ndarray) -> np.ndarray:
        """Refits × levels: ±1 where only one outcome is left, NaN where none is, and else 0."""
        failures, events = np.split(weights @ self.counting > 0, 2, axis=1)
        return np.where(failures | events, 1.0 * events - failures, np.nan)

    def _free(self, signs: np.ndarray) -> np.ndarray:
        """One coefficient is held for each level that is lost: for the reference, any other's."""
        is_kept = signs[:, :-1] == 0
        orphans = np.flatnonzero(signs[:, -1] != 0)
        is_kept[orphans, is_kept[orphans].argmax(axis=1)] = False
        free = np.tile(self.problem.free, (len(signs), 1))
        free[:, self.places] = is_kept
        return free

    def _limits(self, signs: np.ndarray, coefs: np.ndarray) -> Iterator[Recession]:
        for own, coef in zip(signs, coefs, strict=True):
            is_pure = np.abs(own) == 1
            rays, flat = (
                self.directions[:, is_pure] * own[is_pure],
                self.directions[:, np.isnan(own)],
            )
            cone = (None, rays, 1e-12, np.eye(len(rays.T)), np.ones(len(rays.T)))
            yield Recession(coef, rays.sum(axis=1), flat, 1e-12 * np.abs(flat), *cone)
