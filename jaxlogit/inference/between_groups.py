"""Degrees of freedom for a model with random effects, which matter when its groups are few.

Part of a contrast's variance comes from the effects' own variance, which only the groups estimate.
So it is uncertain, as Satterthwaite (1946) allows for, and maximum likelihood makes it too small.
docs/methods.md derives the formula.
"""

from typing import NamedTuple

import numpy as np

from jaxlogit.core import linear
from jaxlogit.core.curvature import restrict
from jaxlogit.core.integrated import Integrated
from jaxlogit.fitting.solve import Solved


class BetweenGroups(NamedTuple):
    root: np.ndarray  # of the coefficients' covariance
    inner: np.ndarray  # likewise, were the effects known
    n_groups: float
    n_between: float  # how many coefficients the groups themselves estimate

    @classmethod
    def of(cls, solved: Solved, root: np.ndarray) -> "BetweenGroups | None":
        (units,), theta = solved.problem.objective.blocks, solved.theta
        if not isinstance(units, Integrated):
            return None
        information = units.information_given_effects(theta)
        free, inner = (
            solved.problem.free[: len(information)],
            np.zeros((len(information), len(theta))),
        )
        inner[:, : len(inner)] = linear.inverse_root(restrict(information, free)).T * free
        whole = np.linalg.inv(restrict(solved.end.here.hessian, solved.problem.free))
        whole = whole[: len(inner), : len(inner)][np.ix_(free, free)] / solved.problem.total
        kept = np.trace(
            np.linalg.solve(
                whole, (inner.T @ inner)[: len(inner), : len(inner)][np.ix_(free, free)]
            )
        )
        return cls(
            root, solved.tangent.to_user(inner), len(units.weights), float(free.sum() - kept)
        )

    @property
    def description(self) -> str:
        return "df from the number of groups"

    def df(self, contrasts: np.ndarray) -> np.ndarray:
        whole, inner = (np.sum((contrasts @ root.T) ** 2, axis=1) for root in self[:2])
        with np.errstate(all="ignore"):
            share = np.clip(np.nan_to_num(1 - inner / whole), 0, 1)
            left = max(self.n_groups - self.n_between, 1)
            return np.maximum(left / (share * (share + 0.41 * max(self.n_between, 0))), 1)

    def joint(self, contrasts: np.ndarray, root: np.ndarray) -> tuple[np.ndarray, float, float]:
        """For a joint test: the covariance root, a scale for its F, and the denominator's df."""
        apart = np.linalg.svd(contrasts @ self.root.T, full_matrices=False)[0].T @ contrasts
        return root, 1.0, 1 / max(float(np.mean(1 / self.df(apart))), 1e-9)
