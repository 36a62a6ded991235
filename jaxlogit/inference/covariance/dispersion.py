"""Overdispersion: counts of events that vary more than the model says that they can.

The quasi-likelihood multiplies the model's covariance by one factor, which is estimated from
Pearson's residuals (Wedderburn, 1974).
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtrc, fdtrc, stdtrit

from jaxlogit.core.autodiff import row_derivatives
from jaxlogit.data.blocks import Block, Dataset
from jaxlogit.data.chunks import chunks, sum_by, take, trials_of, weights_of, with_intercept
from jaxlogit.data.crossed import pasted
from jaxlogit.data.sets import by_factor, group_numbers
from jaxlogit.errors import DataError
from jaxlogit.families.family import Family
from jaxlogit.fitting.solved import Solved
from jaxlogit.inference.covariance.units import copies_of

SIGNIFICANT = 0.05
# In 8 to 20 rows the test misses a dispersion that leaves 90% coverage, so a large one counts by
# itself. But not on very few df, whose t would multiply the width of many a binomial interval.
_LARGE_FACTOR, _FEW_DF = 1.5, 3.5
_CLEARLY_SIGNIFICANT = 0.01  # for a model of groups, which then loses its profiles and LR tests
_LEAST_TRIALS = 2
_MOST_STEPS = 60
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
        """The mean factor by which their variances, and so rises in deviance, are too large.

        A coefficient on a bound has no variance, so it takes Pearson's factor.
        """
        by_model, widened = contrasts @ self.model_root.T, contrasts @ self.root.T
        whitened, _, rank, _ = np.linalg.lstsq(by_model, widened)
        n_held = len(contrasts) - rank
        return float((np.sum(whitened**2) + n_held * self.test.factor) / len(contrasts))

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
    found = pearson_test(solved, data, least_trials=1, least_variance=0)
    if found is None or not found.chi2 > 0:
        raise DataError(
            "cov='quasi' needs more rows than coefficients, and some residual variation. "
            "Use fewer terms, or cov='model'."
        )
    return found


def if_overdispersed(solved: Solved, data: Dataset) -> PearsonTest | None:
    """By the rows that can show it: a single trial cannot, nor can a tiny expected count."""
    found = pearson_test(solved, data)
    return found if found is not None and _is_overdispersed(*found) else None


def pearson_test(
    solved: Solved,
    data: Dataset,
    least_trials: int = _LEAST_TRIALS,
    least_variance: float = _LEAST_VARIANCE,
) -> PearsonTest | None:
    model, coef = solved.problem.model, solved.coef

    def of_chunk(block: Block) -> np.ndarray:
        z = model.predictors(block.X, coef, block.offset)
        block = block._replace(weights=copies_of(block, data.weight_kind == "sampling"))
        return _sums(model.family, z, block, least_trials, least_variance)

    sums = np.sum([of_chunk(block) for block in chunks(data.blocks)], axis=0)
    chi2, df, p = map(float, _test(sums, solved.effective_size))
    return None if np.isnan(p) else PearsonTest(chi2, df, p)


def in_each_member(family: Family, z: np.ndarray, batch: Block, n_free: int) -> tuple[Any, Any]:
    """For a batch of fits: the tests of `if_overdispersed`, and which members are."""
    test = _test(_sums(family, z, batch, _LEAST_TRIALS, _LEAST_VARIANCE), n_free)
    return PearsonTest._make(test), _is_overdispersed(*test)


def _is_overdispersed(chi2: Any, df: Any, p: Any) -> Any:
    return (p < SIGNIFICANT) | (df > _FEW_DF) & (chi2 > _LARGE_FACTOR * df)


def varies_within_groups(solved: Solved, data: Dataset) -> bool:
    """Pearson's test, with each group's effects fitted to its own rows."""
    model, family, (block,) = solved.problem.model, solved.problem.model.family, data.blocks
    block = take(block, weights_of(block) * trials_of(block) > 0)
    X, group = with_intercept(block.X, model.intercept), group_numbers(block)
    Z = np.linalg.qr(family.group_columns(X))[0]
    z = model.predictors(block.X, solved.coef, block.offset)[:1]
    shifts, n_crossed = _of_further_factors(solved, block)
    z = _with_own_effects(family, z + shifts, Z, block)

    variance = family.residuals(z, block).variance
    is_counted = (trials_of(block) >= _LEAST_TRIALS) & (variance >= _LEAST_VARIANCE)
    n_effects = np.linalg.matrix_rank(_grams(Z, is_counted, group), hermitian=True, rtol=1e-10)
    # A term uses up a row too, unless the groups' effects can stand in for it.
    terms = X[:, : family.n_main]
    left = terms - _solved_by_group(Z, np.ones(len(Z)), terms, group)
    n_terms = np.sum(np.abs(left).max(axis=0) > 1e-7 * np.abs(terms).max(axis=0))
    sums = _sums(family, z, block, _LEAST_TRIALS, _LEAST_VARIANCE)
    return bool(_test(sums, int(n_effects.sum() + n_terms + n_crossed))[2] < _CLEARLY_SIGNIFICANT)


def _of_further_factors(solved: Solved, block: Block) -> tuple[Any, int]:
    """Each row's sum of their modes, and how many of them the groups' effects cannot replace."""
    if block.other_groups is None:
        return 0, 0
    (units,), (first, *further) = solved.problem.objective.blocks, by_factor(block)
    shifts, n_crossed = 0, 0
    for rows, (modes, _) in zip(further, units.effects(solved.theta)[1:], strict=True):
        shifts += modes[group_numbers(rows), 0]
        if pasted([first.group, rows.group]).max() > group_numbers(first).max():
            n_crossed += len(modes)
    return shifts, n_crossed


def _with_own_effects(family: Family, z: np.ndarray, Z: np.ndarray, block: Block) -> np.ndarray:
    """Newton's method in every group at once. No row's z moves by more than 1 in a step."""
    group, y = group_numbers(block), np.repeat([[0.0, 1.0]], len(Z), axis=1)
    counts = weights_of(block) * np.stack([trials_of(block) - block.y, block.y])
    for _ in range(_MOST_STEPS):
        _, *derivatives = row_derivatives(family.loss, np.tile(z, 2), y)
        residuals, weights = (
            np.sum(counts * each.reshape(2, -1), axis=0, where=counts > 0) for each in derivatives
        )
        moves = _solved_by_group(Z, weights, -residuals[:, None], group)[:, 0]
        largest = np.ones(group.max() + 1)
        np.maximum.at(largest, group, np.abs(moves))
        z = z + moves / largest[group]
        if np.bincount(group, -residuals * moves).max() < 1e-3:  # the fall in each one's deviance
            break
    return z


def _solved_by_group(Z: np.ndarray, W: np.ndarray, B: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Z·(ZᵀWZ)⁻¹·ZᵀB in each group, whose rows may be too few to determine all its effects."""
    inverses = np.linalg.pinv(_grams(Z, W, group), hermitian=True, rtol=1e-13)
    sums = np.stack([sum_by(group, column[:, None] * B, len(inverses)) for column in Z.T], axis=1)
    return np.einsum("na,nai->ni", Z, (inverses @ sums)[group])


def _grams(Z: np.ndarray, W: np.ndarray, group: np.ndarray) -> np.ndarray:
    """ZᵀWZ of each group."""
    products = (W[:, None] * Z)[:, :, None] * Z[:, None]
    return sum_by(group, products.reshape(len(Z), -1), group.max() + 1).reshape(
        -1, *Z.shape[1:] * 2
    )


def _sums(
    family: Family, z: np.ndarray, block: Block, least_trials: int, least_variance: float
) -> np.ndarray:
    """What `_test` needs, summed over the rows."""
    trials = np.ones(block.y.shape) if block.trials is None else block.trials
    in_one_line = Block(None, block.y.ravel(), trials.ravel())
    excess, variance, _ = np.reshape(
        family.residuals(z.reshape(-1, trials.size), in_one_line), (3, *trials.shape)
    )
    counts = weights_of(block) * (trials >= least_trials) * (variance >= least_variance)
    with np.errstate(all="ignore"):
        squares = np.where(excess == 0, 0, excess**2 / variance)
        # A squared residual has the variance 2 of a χ², plus the binomial's kurtosis.
        spreads = 2 + np.maximum(1 / variance - 6 / trials, 0)
        parts = np.stack([squares, spreads, np.ones(trials.shape), variance]) * counts
    all_variance = np.sum(weights_of(block) * variance, axis=-1)
    return np.stack([*np.sum(parts, axis=-1, where=counts > 0), all_variance])


def _test(sums: np.ndarray, n_free: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The statistic, its df and p, from the multiple of χ² that has its mean and variance."""
    chi2, spread, n_rows, variance, all_variance = sums
    with np.errstate(all="ignore"):
        # The coefficients use up rows in proportion to their information.
        df = n_rows - n_free * (variance / all_variance)
        scale = spread / (2 * n_rows)
        return chi2, df, np.where(df > 0.999, chdtrc(df / scale, chi2 / scale), np.nan)
