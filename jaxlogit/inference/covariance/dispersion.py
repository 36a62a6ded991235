"""Overdispersion: counts of events that vary more than the model says that they can.

The quasi-likelihood multiplies the model's covariance by one factor, which is estimated from
Pearson's residuals (Wedderburn, 1974).
"""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from jaxlogit.data.blocks import Block, Dataset
from jaxlogit.data.chunks import chunks, trials_of, weights_of
from jaxlogit.errors import DataError
from jaxlogit.fitting.solve import Solved

SIGNIFICANT = 0.05
_LEAST_VARIANCE = 0.2  # of a count. Below it, one stray event would swamp Pearson's statistic


class Dispersion(NamedTuple):
    """Pearson's statistic. Errors that are scaled by it have its degrees of freedom."""

    chi2: float
    residual_df: float
    p: float

    @property
    def factor(self) -> float:
        return self.chi2 / self.residual_df

    @property
    def description(self) -> str:
        return f"a dispersion of {self.factor:.3g} on {self.residual_df:,.3g} df"

    def df(self, contrasts: np.ndarray) -> np.ndarray:
        return np.full(len(contrasts), self.residual_df)

    def joint(self, contrasts: np.ndarray, root: np.ndarray) -> tuple[np.ndarray, float, float]:
        """As `Satterthwaite.joint`."""
        return root, 1.0, self.residual_df


def of_all_rows(solved: Solved, data: Dataset) -> Dispersion:
    """As R's quasibinomial and quasipoisson."""
    found = _pearson(solved, data, least_trials=1, least_variance=0)
    if found is None or not found.chi2 > 0:
        raise DataError(
            "cov='quasi' needs more rows than coefficients, and some residual variation. "
            "Use fewer terms, or cov='model'."
        )
    return found


def if_overdispersed(solved: Solved, data: Dataset) -> Dispersion | None:
    """By the rows that can show it: a single trial cannot, nor can a tiny expected count."""
    found = _pearson(solved, data, least_trials=2, least_variance=_LEAST_VARIANCE)
    return found if found is not None and found.p < SIGNIFICANT else None


def _pearson(
    solved: Solved, data: Dataset, least_trials: int, least_variance: float
) -> Dispersion | None:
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

    chi2, spread, n_rows, information, all_information = sum(map(sums, chunks(data.blocks)))
    # The coefficients use up rows in proportion to their information.
    df = float(n_rows - solved.problem.free.sum() * information / all_information)
    if not df > 0.999:
        return None
    scale = spread / (2 * n_rows)
    with np.errstate(all="ignore"):
        return Dispersion(float(chi2), df, float(chdtrc(df / scale, chi2 / scale)))
