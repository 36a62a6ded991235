"""Outcomes against their predictions, in bins of rows."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import chunks, sum_by, take, trials_of, weights_of
from jaxlogit.data.formulas.summaries import Repeated
from jaxlogit.errors import DataError
from jaxlogit.inference import wald
from jaxlogit.inference.checks import A_CHECK
from jaxlogit.inference.checks.null_model import Figure
from jaxlogit.inference.covariance import dispersion
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.prediction import predicted_logs
from jaxlogit.runtime.memory import require_memory

_GROUPS = 10
_LEAST_EXPECTED = 2  # events in a group. With fewer, one or two stray events pass for a misfit


class Predicted(NamedTuple):
    """The fitted rows, without X. With random effects, the means are the population's."""

    rows: Block
    means: np.ndarray  # of one trial, as outcomes × rows

    @classmethod
    def of(cls, fitted: Fitted, what: str) -> "Predicted":
        data, family = fitted.dataset(what), fitted.model.family
        if family.predicts_by_group:
            raise DataError(f"{what} needs each row's own risk, which matched sets do not give.")
        require_memory(48.0 * data.n_rows * family.n_outcomes, what, "Check a sample of the rows.")
        parts, means = [], []
        for block in chunks(data.blocks):
            means.append(family.means(predicted_logs(fitted, block.X, block.offset, None)))
            trials = block.size if block.trials is None else block.trials
            parts.append(block._replace(X=None, trials=trials))
        joined = (None if p[0] is None else np.concatenate(p) for p in zip(*parts, strict=True))
        return cls(Block._make(joined), np.hstack(means))

    def only(self, chosen: np.ndarray) -> "Predicted":
        return Predicted(take(self.rows, chosen), self.means[:, chosen])

    @property
    def counts(self) -> np.ndarray:
        """How many trials each row stands for."""
        return weights_of(self.rows) * trials_of(self.rows)

    def observed(self, outcome: int) -> np.ndarray:
        """In each row, how many of its trials had that outcome."""
        y = self.rows.y
        if len(self.means) > 2:
            return 1.0 * (y == outcome)
        return y if outcome else trials_of(self.rows) - y


def quantile_bins(values: np.ndarray, counts: np.ndarray, n_bins: int) -> np.ndarray:
    """Each row's bin, as R's cut() at quantile() gives it. Ties share one, so some may be empty."""
    inner = Repeated(values[counts > 0], counts[counts > 0]).quantile(np.arange(1, n_bins) / n_bins)
    # Equal rows can get predictions that differ by rounding.
    return np.searchsorted(inner + 1e-13 * np.abs(inner), values)


class GoodnessOfFit(NamedTuple):
    test: Figure  # with no p, if a small one would rest on groups that expect few events
    merged_p: float  # once those have joined their neighbours
    observed: float  # the share of an outcome, in the group where it fits worst
    expected: float


def hosmer_lemeshow(fitted: Fitted) -> GoodnessOfFit:
    """By tenths of the prediction. For several classes, it is Fagerland and Hosmer's extension."""
    model, family = fitted.model, fitted.model.family
    _require_independent_outcomes(fitted)
    predicted, outcomes = Predicted.of(fitted, A_CHECK), range(family.n_outcomes)
    # Ordered levels are ranked by their mean, and others by the chance of leaving the reference.
    ranks = np.minimum(outcomes, 1) if family.shares_columns else np.array(outcomes)
    score, counts = ranks @ predicted.means, predicted.counts
    if len(np.unique(score[counts > 0].round(12))) * outcomes[-1] <= fitted.estimate.n_free:
        raise DataError("The model has a coefficient for each kind of row, so it fits exactly.")
    bins, weights = quantile_bins(score, counts, _GROUPS), weights_of(predicted.rows)
    observed = sum_by(bins, np.array([weights * predicted.observed(k) for k in outcomes]).T, 0)
    expected = sum_by(bins, (counts * predicted.means).T, 0)
    observed, expected = (each[observed.any(axis=1)] for each in (observed, expected))

    # Each intercept uses up a df. So does each set of slopes, unless an offset may order the rows.
    n_sets = outcomes[-1] if family.shares_columns else 1
    n_used = model.intercept * outcomes[-1] + n_sets * (not _is_shifted(fitted))
    test = _pearson(observed, expected, n_used)
    if not test.df > 0:
        raise DataError("The model gives too few different predictions to group the rows by.")
    observed, expected = _merged(observed, expected)
    group, k = np.unravel_index(np.argmax((observed - expected) ** 2 / expected), observed.shape)
    k, size = 1 if family.has_event else k, observed[group].sum()
    merged_p = _pearson(observed, expected, n_used).p
    # With 2% of events, 10% of correct models would otherwise be rejected.
    if test.p < dispersion.SIGNIFICANT and not merged_p < dispersion.SIGNIFICANT:
        test = test._replace(p=np.nan)
    return GoodnessOfFit(test, merged_p, observed[group, k] / size, expected[group, k] / size)


def _is_shifted(fitted: Fitted) -> bool:
    return fitted.model.has_offset or bool(fitted.model.family.structure.fixed)


def _require_independent_outcomes(fitted: Fitted) -> None:
    family, structure = fitted.model.family, fitted.model.family.structure
    if family.outcome.is_number or structure.takes_trials:
        raise DataError("It is for events or classes, and this outcome is a number.")
    if not family.is_likelihood or family.mean:
        raise DataError("It needs predictions that come from a likelihood.")
    if structure.nonparallel or (structure.parameters and not family.has_event):
        raise DataError("Its df are not known for this model of levels.")
    if fitted.model.penalty is not None or fitted.model.has_prior_function:
        raise DataError("A penalty or a prior moves the predictions from the outcomes on purpose.")
    _require_independent_rows(fitted)
    if fitted.estimate.sample.has_trials and family.has_residuals:
        found = fitted.solution(A_CHECK), fitted.dataset(A_CHECK)
        if dispersion.if_overdispersed(*found):
            raise DataError("It takes a row's trials as independent, and these are overdispersed.")


def _require_independent_rows(fitted: Fitted) -> None:
    sample = fitted.estimate.sample
    if sample.weight_kind == "sampling" or sample.n_strata:
        raise DataError("It would ignore the sampling weights and the survey's design.")
    if sample.n_clusters or fitted.model.family.structure.within:
        raise DataError("It takes the rows as independent, and these come in groups.")


def _pearson(observed: np.ndarray, expected: np.ndarray, n_used: int) -> Figure:
    chi2 = float(np.sum((observed - expected) ** 2 / np.maximum(expected, 1e-300)))
    df = observed.size - len(observed) - n_used
    return Figure(chi2, df, chdtrc(df, chi2) if df > 0 else np.nan)


def _merged(observed: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Until every group expects enough of each outcome, the sparsest joins its inner neighbour."""
    while len(expected) > 1 and expected.min() < _LEAST_EXPECTED:
        group = int(expected.min(axis=1).argmin())
        later = group + 1 if group < len(expected) / 2 and group + 1 < len(expected) else group
        starts = np.delete(np.arange(len(expected)), later)
        observed, expected = (np.add.reduceat(each, starts) for each in (observed, expected))
    return observed, expected


def pearson_dispersion(fitted: Fitted) -> Figure:
    """Pearson's χ² over its df, as in R. The test leaves out rows whose expected count is tiny."""
    family, sample = fitted.model.family, fitted.estimate.sample
    if not (sample.has_trials or family.outcome.is_number):
        raise DataError("One outcome in each row cannot show overdispersion.")
    _require_independent_rows(fitted)
    if not family.has_residuals:
        raise DataError("This loss does not say how much the outcome should vary.")
    if fitted.model.is_shrunk:
        raise DataError("A penalised fit has no residual df.")
    data, solved = fitted.dataset(A_CHECK), fitted.solved or fitted.optimum
    most = max((b.y if b.trials is None else b.trials).max(initial=0) for b in data.blocks)
    if most <= 1:
        raise DataError("One outcome in each row cannot show overdispersion.")
    whole = dispersion.pearson_test(solved, data, least_trials=1, least_variance=0)
    if whole is None:
        raise DataError("The model has a coefficient for each row, so it fits exactly.")
    tested = dispersion.pearson_test(solved, data, least_trials=1 + sample.has_trials)
    return Figure(whole.factor, whole.df, np.nan if tested is None else tested.p)


def binned_residuals(
    fitted: Fitted, predicted: Predicted, bins: np.ndarray, outcome: int, level: float
) -> pd.DataFrame:
    """For each bin: the mean of outcome less prediction, and how far from zero chance may take it.

    That `limit` follows the model's variance. Where the fit's errors do not trust that, it follows
    the spread of the rows or clusters if that is larger, and is NaN in a bin with only one.
    """
    family, estimate, rows = fitted.model.family, fitted.estimate, predicted.rows
    mean, weights = predicted.means[outcome], weights_of(rows)
    is_sampled = estimate.sample.weight_kind == "sampling"
    each = weights if is_sampled else np.ones(len(weights))  # the weight of one copy of a row
    excess = predicted.observed(outcome) - trials_of(rows) * mean
    sizes = np.bincount(bins, predicted.counts)
    residual = np.bincount(bins, weights * excess) / np.where(sizes > 0, sizes, 1)

    variance = np.maximum(mean * (1 - mean), 0)
    if family.outcome.is_number:  # of those, only a Poisson count has a known variance
        variance = mean * (family.has_residuals and fitted.is_likelihood)
    factor = 1 if estimate.dispersion is None else estimate.dispersion.test.factor
    squares = np.bincount(bins, factor * each * predicted.counts * variance)
    limit = np.sqrt(squares) * wald.critical_value(np.array(np.inf), level)

    is_by_model = estimate.cov_kind in (None, "model") or estimate.dispersion is not None
    is_grouped = rows.cluster is not None or rows.group is not None
    if is_grouped or is_sampled or not (is_by_model and variance.any()):
        squares, df = _spread(rows, bins, excess - trials_of(rows) * residual[bins], each)
        limit = np.maximum(limit, np.sqrt(squares) * wald.critical_value(df, level))
    table = pd.DataFrame({"size": sizes, "residual": residual, "limit": limit}).loc[sizes > 0]
    return table.assign(limit=table["limit"] / table["size"])


def _spread(
    rows: Block, bins: np.ndarray, excess: np.ndarray, each: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The variance of each bin's weighted sum, from its rows or its clusters, and their df."""
    weights, n_bins = weights_of(rows), bins.max() + 1
    units = rows.group if rows.cluster is None else rows.cluster
    if units is None:
        sums, copies = each * excess, weights / np.where(each > 0, each, 1)
    else:
        parts, part = np.unique(units * n_bins + bins, return_inverse=True)
        sums, copies = np.bincount(part, weights * excess), np.bincount(part, weights) > 0
        bins = parts % n_bins
    count = np.bincount(bins, copies)
    df = np.where(count > 1, count - 1, np.nan)
    return np.bincount(bins, copies * sums**2) * count / df, df
