"""Bell and McCaffrey's degrees of freedom, for any contrast and without the rows.

Were the model's own covariance right, the sandwich variance of a whitened contrast d would be a
quadratic form in normal scores, with matrix Γ_gh = [g = h]·a_gᵀM_g a_g − (M_g a_g)·(M_h a_h), where
a_g = (I − M_g)^(−power)·d. The χ² with its mean and variance has tr(Γ)²/‖Γ‖² degrees of freedom.

A sampling weight w multiplies a unit's information by w, but its score's variance by w². So a_g is
scaled by the root of the cluster's weight. Without that, uneven weights get too many df.
"""

from typing import NamedTuple

import numpy as np

from jaxlogit.core.matrix import product
from jaxlogit.inference.covariance.leverage import Spectra
from jaxlogit.runtime.threads import batches

MOST_FOLDED = 24  # coefficients: the quartic form has k⁴/4 entries
_MOST_DIRECTIONS = 256
_MOST_PAIRED = 200
_NEGLIGIBLE = 1e-3  # of a contrast's variance


class Satterthwaite(NamedTuple):
    """‖Γ‖² is a quartic form in d. A narrow model keeps that, and a wide one its `Spectra`."""

    whitening: np.ndarray  # from a contrast of the flat coefficients to d
    determined: np.ndarray  # rows: the directions of d that single clusters determine
    trace: np.ndarray  # tr Γ, as a quadratic form
    quartic: np.ndarray | None  # over the products d_i·d_j with i ≤ j
    spectra: Spectra | None
    power: float
    design_df: float | None = None  # of a survey: its units less its strata
    n_units: float = 0
    by_coefficient: np.ndarray | None = None  # the df of each, in place of the spectra

    @classmethod
    def of(
        cls, whitening: np.ndarray, spectra: Spectra, variance: np.ndarray, power: float
    ) -> "Satterthwaite":
        axes, k = spectra.axes, len(whitening)
        if not power:
            return cls(whitening, axes[spectra.is_whole], np.eye(k), None, None, power)
        # `variance` is exact, so only what departs from it is summed over the sample.
        excess = (spectra.gains(2 * power - 1) - 1) * (spectra.copies * spectra.weights)[:, None]
        flat = axes.reshape(-1, k)
        trace = variance + (flat.T * excess.ravel()) @ flat
        kept = (_fold(spectra, power), None) if k <= MOST_FOLDED else (None, spectra)
        return cls(whitening, axes[spectra.is_whole], trace, *kept, power)

    def without_rows(self) -> "Satterthwaite":
        """Rows can be recovered from spectra. So a file keeps only each coefficient's df, and a
        contrast then takes the least of those that it involves."""
        if self.spectra is None:
            return self
        with np.errstate(all="ignore"):
            df = self._matched(self.whitening.T / np.linalg.norm(self.whitening, axis=0)[:, None])
        return self._replace(spectra=None, by_coefficient=np.where(np.isnan(df), np.inf, df))

    @property
    def description(self) -> str:
        return "Bell and McCaffrey's df" if self.power else f"{self.design_df:,.10g} df"

    def df(self, contrasts: np.ndarray) -> np.ndarray:
        """For each row. NaN if a single cluster determines part of it: that part has no error."""
        least = None
        if self.by_coefficient is not None:
            least = np.where(contrasts != 0, self.by_coefficient, np.inf).min(axis=1)
        return self._of_whitened(contrasts @ self.whitening.T, least)

    def joint(self, contrasts: np.ndarray, root: np.ndarray) -> tuple[np.ndarray, float, float]:
        """For a joint test: the covariance root, a scale for its F, and the denominator's df.

        The covariance is itself uncertain, so Wald's statistic is Hotelling's T², a multiple of F.
        """
        df, q = self._wishart_df(contrasts), len(contrasts)
        return root, (df - q + 1) / df, df - q + 1

    def _wishart_df(self, contrasts: np.ndarray) -> float:
        """Of the Wishart that stands for the covariance of some independent contrasts.

        A Wishart has the same df in every direction, so 1/df is averaged over all that they span.
        Pustejovsky and Tipton (2018) match the variances of its entries instead.
        """
        span, q = np.linalg.qr(self.whitening @ contrasts.T)[0], len(contrasts)
        if np.sum((self.determined @ span) ** 2) > _NEGLIGIBLE:
            return np.nan
        if self.by_coefficient is not None:
            return float(self.df(contrasts).min())
        span = np.linalg.solve(np.linalg.cholesky(span.T @ self.trace @ span), span.T)
        if q * q > _MOST_DIRECTIONS:
            drawn = np.random.default_rng(0).normal(size=(_MOST_DIRECTIONS, len(self.trace)))
            return float(1 / np.mean(1 / self._of_whitened(drawn @ span.T @ span)))
        # 1/df is a quartic, whose mean on a sphere follows from the axes and their diagonals.
        first, second = (span[each] for each in np.triu_indices(q, 1))
        df = self._of_whitened(np.vstack([span, first + second, first - second]))
        return float(q * (q + 2) / np.sum(np.repeat([4 - q, 2], [q, q * q - q]) / df))

    def _of_whitened(self, d: np.ndarray, df: np.ndarray | None = None) -> np.ndarray:
        with np.errstate(all="ignore"):
            size = np.linalg.norm(d, axis=1, keepdims=True)
            d = d / size
            if df is None:
                df = self._matched(d) if self.power else np.full(len(d), self.design_df)
        if self.power and self.design_df is not None:  # each stratum's mean takes its share
            df = np.clip(df * self.design_df / (self.n_units - 1), 1, self.design_df)
        is_determined = np.sum((d @ self.determined.T) ** 2, axis=1) > _NEGLIGIBLE
        return np.where(is_determined, np.nan, np.where(size[:, 0] > 0, df, np.inf))

    def _matched(self, d: np.ndarray) -> np.ndarray:
        k = d.shape[1]
        cells = k * k
        if self.spectra is not None:
            cells = k * self._n_paired + self.spectra.axes.size / k
        squares = [self._squared_norms(d[some]) for some in batches(len(d), 24.0 * cells)]
        return np.vecdot(d @ self.trace, d) ** 2 / np.concatenate(squares)

    def _squared_norms(self, d: np.ndarray) -> np.ndarray:
        if self.spectra is None:
            first, second = np.triu_indices(d.shape[1])
            products = d[:, first] * d[:, second]
            return np.vecdot(products @ self.quartic, products)
        axes, copies, weights = self.spectra
        gains = self.spectra.gains(self.power) * np.sqrt(np.reshape(weights, (-1, 1)))
        along = (product(axes, d.T) * gains[..., None]).mT
        diagonal = np.vecdot(along**2, 1 - self.spectra.values[:, None])
        if self._n_paired == len(axes):
            pulls, paired = (along @ axes).swapaxes(0, 1), copies  # M_g·a_g
        else:
            sizes = np.vecdot(along**2, self.spectra.values[:, None]).T * copies
            chosen = np.argpartition(-sizes, self._n_paired)[:, : self._n_paired]
            along = along[chosen, np.arange(len(d))[:, None]]
            pulls, paired = np.einsum("cgr,cgrk->cgk", along, axes[chosen]), copies[chosen]
        pulls = pulls * np.sqrt(paired)[..., None]
        gram = pulls @ pulls.mT if pulls.shape[1] < d.shape[1] else pulls.mT @ pulls
        own = np.vecdot(np.vecdot(pulls, pulls) ** 2, 1 / paired)
        return copies @ diagonal**2 + np.sum(gram**2, axis=(1, 2)) - own

    @property
    def _n_paired(self) -> int:
        """How many clusters enter the sum over g ≠ h: in a very wide model, those that pull most.

        A cluster adds at most its leverage's share to that sum, and the others matter only where
        the df are in the hundreds.
        """
        assert self.spectra is not None
        count, _, k = self.spectra.axes.shape
        return count if count * k * min(count, k) < 2**24 else min(count, _MOST_PAIRED)


def _fold(spectra: Spectra, power: float) -> np.ndarray:
    """Σ Γ_gg², and Σ over g ≠ h, which is the sum over all pairs less that over g = h."""
    (axes, copies, weights), k = spectra, spectra.axes.shape[-1]
    first, second = np.triu_indices(k)

    def on_products(forms: np.ndarray) -> np.ndarray:
        return (forms + forms.mT)[..., first, second] / (1 + (first == second))

    diagonal, pulls = ((axes.mT * spectra.gains(p)[:, None]) @ axes for p in (2 * power - 1, power))
    weights = np.reshape(weights, (-1, 1, 1))
    diagonal, pulls = diagonal * weights, pulls * np.sqrt(weights)
    flat = pulls.reshape(len(axes), -1)
    pairs = ((flat.T * copies) @ flat).reshape(k, k, k, k).swapaxes(1, 2).reshape(-1, k, k)
    diagonal, own, pairs = map(on_products, (diagonal, pulls @ pulls, pairs))
    return (diagonal.T * copies) @ diagonal + pairs.T @ pairs - (own.T * copies) @ own
