"""Small-sample corrections for a model with random effects, which matter when its groups are few.

Only the groups estimate the variance between them. So it is uncertain, and maximum likelihood makes
it too small. docs/methods.md derives the formulas.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from jaxlogit.core.units.designs import curvature_roots
from jaxlogit.fitting.solve import Solved
from jaxlogit.inference.covariance.sandwich import model_root


class BetweenGroups(NamedTuple):
    root: np.ndarray  # of the coefficients' covariance
    inner: np.ndarray  # of the part of it that comparisons within groups account for
    n_groups: float
    n_between: float  # how many coefficients rest on comparisons between groups

    @classmethod
    def of(cls, solved: Solved, root: np.ndarray) -> "BetweenGroups":
        problem, (units,) = solved.problem, solved.problem.objective.blocks
        within = curvature_roots(units.within_information(solved.theta)[..., None])[..., 0]
        bread = model_root(problem.model.family, problem.objective, solved.end)
        inner, fixed = within @ bread[:, : len(within)].T, problem.free[: len(within)].sum()
        n_between = max(float(fixed - np.sum(inner**2)), 0)
        return cls(root, solved.changes(inner @ bread), len(units.weights), n_between)

    @property
    def description(self) -> str:
        return "df from the number of groups"

    def df(self, contrasts: np.ndarray) -> np.ndarray:
        whole, inner = (
            np.sum((contrasts @ root.T) ** 2, axis=1) for root in (self.root, self.inner)
        )
        with np.errstate(all="ignore"):
            share = np.clip(np.nan_to_num(1 - inner / whole), 0, 1)
            left = max(self.n_groups - self.n_between, 1)
            return np.maximum(left / (share * (share + 0.41 * self.n_between)), 1)

    def joint(self, contrasts: np.ndarray, root: np.ndarray) -> tuple[np.ndarray, float, float]:
        """For a joint test: the covariance root, a scale for its F, and the denominator's df."""
        apart = np.linalg.svd(contrasts @ self.root.T, full_matrices=False)[0].T @ contrasts
        return root, 1.0, 1 / max(float(np.mean(1 / self.df(apart))), 1e-9)

    def cutoffs(self, level: float, n_effects: int) -> np.ndarray:
        """The root of the deviance at a deviation's two limits. For normal outcomes it is exact."""
        count = self.n_groups
        sums = chdtri(
            max(count - self.n_between / n_effects, 1), [(1 - level) / 2, (1 + level) / 2]
        )
        roots = np.sign(sums - count) * np.sqrt(sums - count - count * np.log(sums / count))
        return np.maximum(roots * [1, -1], 0.1)
