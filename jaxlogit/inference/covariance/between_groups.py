"""Small-sample corrections for a model with random effects, which matter when its groups are few.

Only the groups estimate the variance between them. So it is uncertain, and maximum likelihood makes
it too small. docs/methods.md derives the formulas.
"""

import functools
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, fdtrc

from jaxlogit.core.units.designs import curvature_roots
from jaxlogit.core.units.quadrature import Factor
from jaxlogit.fitting.solved import Solved
from jaxlogit.inference.covariance.sandwich import model_root, root_of_larger

FEW_GROUPS = "model, for few groups"  # a mixed model's default. cov="model" asks for R's errors


class BetweenGroups(NamedTuple):
    root: np.ndarray  # of the coefficients' covariance, once enlarged
    inner: np.ndarray  # of the part of it that comparisons within groups account for
    n_groups: float
    n_between: float  # how many coefficients rest on comparisons between groups
    n_left: float | None = None  # groups, to estimate a variance. None in an older release's fit
    spread: float = 1.0  # of the groups, as a share of what the estimated variances account for

    @classmethod
    def of(
        cls, solved: Solved, bread: np.ndarray, factor: Factor, own: np.ndarray
    ) -> "BetweenGroups":
        """`own` holds the places of the factor's standard deviations and correlations."""
        known = factor.within_information
        if solved.problem.model.prior is not None:  # nor does what a prior says rest on the groups
            known = known + solved.prior_information[: len(known), : len(known)]
        within = curvature_roots(known[..., None])[..., 0]
        # The variances of other factors do not rest on these groups either.
        is_counted = solved.problem.free & ~np.isin(range(bread.shape[1]), own)
        others = bread.T[len(within) :][is_counted[len(within) :]]
        others = others / np.linalg.norm(others, axis=1, keepdims=True)
        inner = np.vstack([within @ bread[:, : len(within)].T, others])
        # Along these axes the variance is 1. Beside other factors, a share could come out over 1.
        shares_within, axes = np.linalg.eigh(inner.T @ inner)
        shares_within = np.clip(shares_within, 0, 1)
        inner = (axes * np.sqrt(shares_within)).T
        n_between = max(float(is_counted.sum() - shares_within.sum()), 0)
        # The mean of a random slope is paid for by that slope's variance, and not by the others'.
        n_used = max(n_between - (factor.n_effects - 1), 0)
        n_left = max(factor.n_groups - n_used, 1)
        # A variance is held at zero however alike the groups are, and then it is not too small.
        spread = 1.0 if solved.coef[own].any() else float(np.clip(factor.spread, 1e-3, 1))

        # Only the share from between groups is too small.
        variances = 1 + max(spread * factor.n_groups / n_left - 1, 0) * (1 - shares_within)
        root = (axes * np.sqrt(variances)).T @ bread
        roots = solved.changes(root), solved.changes(inner @ bread)
        return cls(*roots, factor.n_groups, n_between, n_left, spread)

    @property
    def _unbiased(self) -> float:
        """An unbiased estimate of the groups' variance, over the fitted one.

        Below 1, the errors are those of independent rows, which owe less to any estimate.
        """
        return self.spread * self.n_groups / (self.n_left or self.n_groups)

    @property
    def description(self) -> str:
        return "df from the number of groups"

    def df(self, contrasts: np.ndarray) -> np.ndarray:
        share = self._shares(contrasts)
        with np.errstate(divide="ignore"):
            if self.n_left is None:  # its errors were not enlarged, and fewer df made up for that
                left = max(self.n_groups - self.n_between, 1)
                return np.maximum(left / (share * (share + 0.41 * self.n_between)), 1)
            return self.n_left / (share**2 * min(self._unbiased, 1))

    def joint(self, contrasts: np.ndarray, root: np.ndarray) -> tuple[np.ndarray, float, float]:
        """For a joint test: the covariance root, a scale for its F, and the denominator's df."""
        return root, 1.0, 1 / max(float(np.mean(1 / self.df(self._apart(contrasts)))), 1e-9)

    def ratio_test(self, contrasts: np.ndarray, chi2: float) -> tuple[float, float]:
        """The p-value of a rise in deviance, and the denominator's df of the F that gives it.

        For normal outcomes in G equal groups, the rise is G·log(1 + q·F/df) exactly. From a
        variance of zero, it is the rise in the sum of squares until that makes the variance grow.
        """
        q, (df, count, enlargement) = len(contrasts), self._as_if_normal(contrasts)
        at_zero = min(chi2, count * (1 - self.spread))
        with np.errstate(over="ignore"):
            squares = at_zero + count * np.expm1((chi2 - at_zero) / count)
        return float(fdtrc(q, df, squares / enlargement / q)), df if df < 1e8 else np.inf

    def as_chi2(self, contrasts: np.ndarray, chi2: float, wald: float) -> float:
        """A rise in deviance, with the part that these contrasts make put on the scale of χ².

        That part is what their Wald statistic implies, by the relation of `ratio_test`.
        """
        _, count, enlargement = self._as_if_normal(contrasts)
        at_zero = min(squares := wald * enlargement, count * (1 - self.spread))
        part = min(at_zero + count * np.log1p((squares - at_zero) / count), chi2)
        p, _ = self.ratio_test(contrasts, part)
        return chi2 - part + min(float(chdtri(len(contrasts), p)), part)

    def _as_if_normal(self, contrasts: np.ndarray) -> tuple[float, float, float]:
        """For a joint test: its df, the equal groups that it is worth, and the factor by which its
        variance has been enlarged."""
        _, _, df = self.joint(contrasts, self.root)
        share = np.mean(self._shares(self._apart(contrasts)))
        used = 1 - (self.n_left or self.n_groups) / self.n_groups
        count = df * min(self._unbiased, 1) / (1 - used * share)
        return df, float(count), float(1 / (1 - share + share / max(self._unbiased, 1)))

    def _shares(self, contrasts: np.ndarray) -> np.ndarray:
        """Of each contrast's variance, the part from comparisons between groups."""
        whole, inner = (
            np.sum((contrasts @ root.T) ** 2, axis=1) for root in (self.root, self.inner)
        )
        with np.errstate(all="ignore"):
            return np.clip(np.nan_to_num(1 - inner / whole), 0, 1)

    def _apart(self, contrasts: np.ndarray) -> np.ndarray:
        """The same hypothesis, as contrasts that are uncorrelated within and between groups.

        Only those are the same whichever level of a category is its reference.
        """
        axes, sizes, _ = np.linalg.svd(contrasts @ self.root.T, full_matrices=False)
        if self.n_left is None:
            return axes.T @ contrasts
        whitened = (axes / np.where(sizes > 0, sizes, 1)).T @ contrasts
        inner = whitened @ self.inner.T
        return np.linalg.eigh(inner @ inner.T)[1].T @ whitened

    def cutoffs(self, level: float, n_effects: int) -> np.ndarray:
        """The root of the deviance at each deviation's two limits: exact, for normal outcomes."""
        count = self.n_groups
        sums = chdtri(
            max(count - self.n_between / n_effects, 1), [(1 - level) / 2, (1 + level) / 2]
        )
        roots = np.sign(sums - count) * np.sqrt(sums - count - count * np.log(sums / count))
        return np.tile(np.maximum(roots * [1, -1], 0.1), (n_effects, 1))


class FewestGroups(NamedTuple):
    """With several factors, each question goes to the one that leaves it the fewest df."""

    root: np.ndarray  # of a covariance that is at least each factor's
    factors: tuple[BetweenGroups, ...]

    @property
    def description(self) -> str:
        return "df from the numbers of groups"

    def df(self, contrasts: np.ndarray) -> np.ndarray:
        return np.min([factor.df(contrasts) for factor in self.factors], axis=0)

    def joint(self, contrasts: np.ndarray, root: np.ndarray) -> tuple[np.ndarray, float, float]:
        return self._weakest(contrasts).joint(contrasts, root)

    def ratio_test(self, contrasts: np.ndarray, chi2: float) -> tuple[float, float]:
        return self._weakest(contrasts).ratio_test(contrasts, chi2)

    def as_chi2(self, contrasts: np.ndarray, chi2: float, wald: float) -> float:
        return self._weakest(contrasts).as_chi2(contrasts, chi2, wald)

    def cutoffs(self, level: float, n_effects: int) -> np.ndarray:
        first, *further = self.factors
        of_first = first.cutoffs(level, n_effects - len(further))
        return np.vstack([of_first, *(factor.cutoffs(level, 1) for factor in further)])

    def _weakest(self, contrasts: np.ndarray) -> BetweenGroups:
        return min(self.factors, key=lambda factor: factor.joint(contrasts, factor.root)[2])


FewGroups = BetweenGroups | FewestGroups


def for_few_groups(solved: Solved) -> FewGroups:
    problem, (units,) = solved.problem, solved.problem.objective.blocks
    family, factors = problem.model.family, units.factors(solved.theta)
    bread, places = model_root(family, problem.objective, solved.end), family.layout.bounded
    by_factor = np.split(places, range(len(places) - len(factors) + 1, len(places)))
    each = [BetweenGroups.of(solved, bread, *pair) for pair in zip(factors, by_factor, strict=True)]
    if len(each) == 1:
        return each[0]
    unenlarged = solved.changes(bread)
    whitening = np.linalg.pinv(unenlarged, rtol=1e-15)
    largest = functools.reduce(root_of_larger, (factor.root @ whitening for factor in each))
    return FewestGroups(largest @ unenlarged, tuple(each))


def inflation(
    few: FewGroups, solved: Solved, contrasts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """How many times the model's own error each contrast's is, and its degrees of freedom."""
    problem = solved.problem
    own = solved.changes(model_root(problem.model.family, problem.objective, solved.end))
    enlarged, plain = (np.linalg.norm(contrasts @ root.T, axis=1) for root in (few.root, own))
    return np.divide(enlarged, plain, out=np.ones(len(plain)), where=plain > 0), few.df(contrasts)
