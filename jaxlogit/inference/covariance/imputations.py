"""Rubin's (1987) rules for imputed data, with Barnard and Rubin's (1999) degrees of freedom."""

from typing import NamedTuple

import numpy as np

from jaxlogit.inference.covariance.between_groups import FewGroups
from jaxlogit.inference.covariance.dispersion import Dispersion
from jaxlogit.inference.covariance.satterthwaite import Satterthwaite
from jaxlogit.inference.covariance.several_ways import FewestDegrees

Degrees = Satterthwaite | FewGroups | Dispersion | FewestDegrees  # of freedom, of one fit


class BarnardRubin(NamedTuple):
    """The two parts of a pooled covariance, as roots over the flat coefficients."""

    within: np.ndarray
    between: np.ndarray  # a row for each imputation
    residual_df: float  # had no value been missing
    sources: tuple[Degrees, ...]  # of the fits' own df, if they have any

    @property
    def description(self) -> str:
        return "Barnard and Rubin's df"

    def df(self, contrasts: np.ndarray) -> np.ndarray:
        complete = [each.df(contrasts) for each in self.sources] or [self.residual_df]
        return pooled_df(
            self.missing_share(contrasts), len(self.between), np.mean(complete, axis=0)
        )

    def missing_share(self, contrasts: np.ndarray) -> np.ndarray:
        """Of each contrast's variance, the part that the missing values add."""
        within, between = (
            np.sum((contrasts @ root.T) ** 2, axis=1) for root in (self.within, self.between)
        )
        return between / np.maximum(within + between, 1e-300)

    def joint(self, contrasts: np.ndarray, root: np.ndarray) -> tuple[np.ndarray, float, float]:
        """As `Satterthwaite.joint`, for the test D1 of Li, Raghunathan and Rubin (1991).

        A few imputations cannot estimate a whole matrix, so all contrasts share one increase.
        """
        q, m, root = len(contrasts), len(self.between), contrasts @ self.within.T
        r = np.sum(np.linalg.lstsq(root, contrasts @ self.between.T, rcond=1e-15)[0] ** 2) / q
        own = [each.joint(contrasts, root)[1:] for each in self.sources]
        scale, complete = np.mean(own or [(1, self.residual_df)], axis=0)
        return root * np.sqrt(1 + r), scale, _joint_df(q, m, r, complete)


def between_root(values: np.ndarray) -> np.ndarray:
    """From imputations × values."""
    m = len(values)
    return (values - values.mean(axis=0)) * np.sqrt((1 + 1 / m) / (m - 1))


def pooled_df(missing_share: np.ndarray, m: float, complete: np.ndarray) -> np.ndarray:
    observed = complete * (1 - 2 / (complete + 3)) * (1 - missing_share)
    with np.errstate(divide="ignore"):
        return 1 / (missing_share**2 / (m - 1) + 1 / observed)


def _joint_df(q: int, m: int, r: float, complete: float) -> float:
    """Reiter's (2007), where those exist. `r` is the mean relative increase in variance."""
    t, adjusted = q * (m - 1), complete * (1 - 2 / (complete + 3))
    a = r * t / max(t - 2, 1)
    c1, c2 = adjusted - 2 * (1 + a), adjusted - 4 * (1 + a)
    if q == 1 or t <= 4 or not 0 < c2 < np.inf:
        return float(pooled_df(np.array(r / (1 + r)), 1 + t * (1 + 1 / q) / 2, np.array(complete)))
    terms = c1 / ((1 + a) ** 2 * c2) + 8 * c1 / ((1 + a) * c2**2) + 4 / ((1 + a) * c2)
    terms += 4 / (c1 * c2) + 16 * c1 / c2**3 + 8 / c2**2
    return 4 + 1 / (1 / c2 + a**2 * terms / (t - 4))
