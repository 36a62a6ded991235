"""Where a solve ended, with any evidence that no finite estimate exists."""

from typing import NamedTuple

import numpy as np

from jaxlogit.core.solvers import newton
from jaxlogit.core.status import Status
from jaxlogit.fitting.limits import Recession
from jaxlogit.fitting.problem import Problem
from jaxlogit.fitting.proof import is_proven
from jaxlogit.fitting.separation import Cone


class Solved(NamedTuple):
    problem: Problem
    end: newton.State  # over θ. A matrix-free solve leaves no Hessian
    evidence: Cone | Recession | None = None  # that there is no finite estimate

    @property
    def theta(self) -> np.ndarray:
        return self.end.coef

    @property
    def coef(self) -> np.ndarray:
        """With zero for a redundant column."""
        return self.problem.basis.to_user(self.end.coef)

    def changes(self, directions: np.ndarray) -> np.ndarray:
        """How the coefficients move as θ does, along each of the directions (rows)."""
        return self.problem.basis.changes(self.theta, directions)

    @property
    def prior_information(self) -> np.ndarray:
        """The curvature of minus the log prior, over θ."""
        objective = self.problem.objective
        assert objective.penalty is not None
        return objective.total * objective.penalty.expand(objective, self.theta, 2).hessian

    @property
    def effective_size(self) -> float:
        """How many coefficients the rows determine. A prior takes over a share of each."""
        free = self.problem.free
        if self.problem.model.prior is None:
            return float(free.sum())
        among = np.ix_(free, free)
        posterior = self.problem.total * self.end.here.hessian[among]
        taken = np.trace(np.linalg.solve(posterior, self.prior_information[among]))
        return float(free.sum() - max(taken, 0))

    @property
    def status(self) -> Status:
        return self.evidence.status if self.evidence else Status(int(self.end.status))

    @property
    def is_proven(self) -> bool:
        return bool(is_proven(self.problem.model, self.problem.free, self.end))
