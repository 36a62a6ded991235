"""Overdispersion: counts of events that vary more than the model says that they can.

The quasi-likelihood multiplies the model's covariance by one factor, which is estimated from
Pearson's residuals (Wedderburn, 1974).
"""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, fdtrc, stdtrit

from jaxlogit.data.blocks import Block, Dataset
from jaxlogit.data.chunks import chunks, trials_of, weights_of
from jaxlogit.errors import DataError
from jaxlogit.fitting.solve import Solved

SIGNIFICANT = 0.05
_LEAST_VARIANCE = 0.2  # of a count. Below it, one stray event would swamp Pearson's statistic


class PearsonTest(NamedTuple):
    chi2: float
    df: float
    p: float

    @property
    def factor(self) -> float:
        return self.chi2 / self.df


class Dispersion(NamedTuple):
    """Errors that are scaled by Pearson's statistic have its degrees of freedom."""

    test: PearsonTest
    root: np.ndarray  # of the covariance that allows for it
    model_root: np.ndarray  # of the one that does not

    @property
    def description(self) -> str:
        return f"a dispersion of {self.test.factor:.3g} on {round(self.test.df, 1):,.10g} df"

    def df(self, contrasts: np.ndarray) -> np.ndarray:
        return np.full(len(contrasts), self.test.df)

    def joint(self, contrasts: np.ndarray, root: np.ndarray) -> tuple[np.ndarray, float, float]:
        """As `Satterthwaite.joint`."""
        return root, 1.0, self.test.df

    def inflation(self, contrasts: np.ndarray) -> float:
        """The mean factor by which their variances, and so rises in deviance, are too large."""
        whitened = np.linalg.lstsq(contrasts @ self.model_root.T, contrasts @ self.root.T)[0]
        return float(np.sum(whitened**2) / len(contrasts))

    def ratio_test(self, contrasts: np.ndarray, chi2: float) -> tuple[float, float]:
        """The p-value of a rise in deviance, and the denominator's df of the F that gives it."""
        q = len(contrasts)
        return float(fdtrc(q, self.test.df, chi2 / q / self.inflation(contrasts))), self.test.df

    def cutoffs(self, contrasts: np.ndarray, level: float) -> np.ndarray:
        """The root of the rise in deviance at each one's limits."""
        factors = [self.inflation(row[None]) for row in contrasts]
        return np.sqrt(factors)[:, None] * stdtrit(self.test.df, (1 + level) / 2)


def of_all_rows(solved: Solved, data: Dataset) -> PearsonTest:
    """As R's quasibinomial and quasipoisson."""
    found = _pearson(solved, data, least_trials=1, least_variance=0)
    if found is None or not found.chi2 > 0:
        raise DataError(
            "cov='quasi' needs more rows than coefficients, and some residual variation. "
            "Use fewer terms, or cov='model'."
        )
    return found


def if_overdispersed(solved: Solved, data: Dataset) -> PearsonTest | None:
    """By the rows that can show it: a single trial cannot, nor can a tiny expected count."""
    found = _pearson(solved, data, least_trials=2, least_variance=_LEAST_VARIANCE)
    return found if found is not None and found.p < SIGNIFICANT else None


def _pearson(
    solved: Solved, data: Dataset, least_trials: int, least_variance: float
) -> PearsonTest | None:
    model, coef = solved.problem.model, solved.coef

    def sums(block: Block) -> np.ndarray:
        z, trials = model.predictors(block.X, coef, block.offset), trials_of(block)
        excess, variance, _ = model.family.residuals(z, block)
        counts = weights_of(block) * (trials >= least_trials) * (variance >= least_variance)
        with np.errstate(all="ignore"):
            squares = np.where(excess == 0, 0, excess**2 / variance)
            # A squared residual has the variance 2 of a χ², plus the binomial's kurtosis.
            spreads = 2 + np.maximum(1 / variance - 6 / trials, 0)
            parts = np.stack([squares, spreads, np.ones(len(squares)), variance]) * counts
        used = np.sum(parts, axis=1, where=counts > 0)
        return np.append(used, np.sum(weights_of(block) * variance))

    chi2, spread, n_rows, information, all_information = np.sum(
        [sums(block) for block in chunks(data.blocks)], axis=0
    )
    # The coefficients use up rows in proportion to their information.
    df = float(n_rows - solved.problem.free.sum() * information / all_information)
    if not df > 0.999:
        return None
    scale = spread / (2 * n_rows)
    with np.errstate(all="ignore"):
        return PearsonTest(float(chi2), df, float(chdtrc(df / scale, chi2 / scale)))
