"""Scores, discrimination and calibration of any classifier's probabilities."""

from numbers import Real
from typing import Any

import numpy as np

from jaxlogit.errors import DataError, warn
from jaxlogit.evaluation import calibration, scores
from jaxlogit.evaluation.delong import METHODS, area, auc_interval
from jaxlogit.evaluation.evaluation import Evaluation
from jaxlogit.evaluation.scored_rows import Predictions, read_predictions
from jaxlogit.evaluation.tally import Tally, tally, with_clusters

LARGEST_MEAN_COUNT = 20  # rows seldom repeat more often, unless they are the cells of a table


def evaluate(
    y: Any,
    probability: Any,
    *,
    event: Any = None,
    freq_weights: Any = None,
    sampling_weights: Any = None,
    weights: Any = None,
    cluster: Any = None,
    level: float = 0.95,
    auc_method: str = "logit",
) -> Evaluation:
    """Evaluate predicted probabilities of the event against the outcomes y.

    The event is 1, true or yes, unless `event` names it. `level` applies to every interval.
    Rows whose probability is missing are counted and dropped.
    Probabilities are never clipped: a figure that does not exist is NaN or infinite, and `notes`
    gives the reason. `auc_method="delong"` gives the symmetric interval of R's pROC, which is too
    narrow with few events.

    freq_weights: counts of repeated rows.
    sampling_weights: survey or inverse-probability weights, whose unit changes no interval.
    weights: counts if they look like counts, and else sampling weights. The summary says which.
    cluster: each row's group, if rows are correlated within groups. The intervals allow for it.

    >>> import jaxlogit as jl
    >>> result = jl.evaluate(["no", "no", "yes", "yes"], [0.1, 0.4, 0.35, 0.8])
    >>> result.event, result.auc, result.accuracy
    ('yes', 0.75, 0.75)
    >>> result.best_threshold(recall=1)
    0.35
    """
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise DataError(f"level must lie between 0 and 1, as in 0.95, not {level!r}.")
    if auc_method not in tuple(METHODS):
        raise DataError(f"auc_method must be 'logit' or 'delong', not {auc_method!r}.")
    kinds = {"freq_weights": freq_weights, "sampling_weights": sampling_weights, "weights": weights}
    role, *others = [name for name in kinds if kinds[name] is not None] or ["freq_weights"]
    if others:
        raise DataError(f"Give {role} or {others[0]}, but not both.")
    rows = read_predictions(y, probability, event, kinds[role], role, cluster)
    y, probability, weights, labels, n_dropped, clusters, _ = rows
    if n_dropped:
        warn(f"Dropped {n_dropped:,} of {n_dropped + len(y):,} rows, which have no prediction.")
    is_sampled = _look_sampled(rows) if role == "weights" else role == "sampling_weights"
    counts = tally(y, probability, weights, is_sampled)
    if clusters is not None:
        counts = with_clusters(counts, y, probability, weights, clusters)
    interval = auc_interval(counts, level, auc_method)
    _, slope = calibration.line(counts)
    in_the_large = calibration.in_the_large(counts)
    reasons = [_impossible(counts), _doubt(interval), slope.reason, in_the_large.reason]
    return Evaluation(
        log_loss=float(scores.log_loss(y, probability, weights)),
        brier=float(scores.brier(y, probability, weights)),
        accuracy=float(scores.accuracy(y, probability, weights)),
        auc=area(counts),
        auc_interval=interval,
        calibration_slope=slope.value,
        calibration_in_the_large=in_the_large.value,
        n_rows=len(y),
        labels=labels,
        level=level,
        notes=tuple(dict.fromkeys(filter(None, reasons))),
        _tally=counts,
        auc_method=auc_method,
        n_dropped=n_dropped,
        _rows=rows,
    )


def _look_sampled(rows: Predictions) -> bool:
    """Taken for counts, survey weights would give the intervals of a census."""
    used = rows.weights[rows.weights > 0]
    if np.any(used % 1):
        return True
    if used.mean() <= LARGEST_MEAN_COUNT:
        return False
    # A table has one row for each outcome at a prediction, and most predictions have both.
    cells = tally(rows.y, rows.probability, 1.0 * (rows.weights > 0), is_sampled=False)
    if max(cells.events.max(), cells.non_events.max()) == 1 and cells.cases.mean() > 1.5:
        return False
    warn(
        f"These weights average {used.mean():,.0f}, so they are taken for sampling weights. Say "
        "which they are: sampling_weights= for a survey, or freq_weights= for repeated rows."
    )
    return True


def _impossible(counts: Tally) -> str | None:
    p = counts.probability
    cases = counts.events[p == 0].sum() + counts.non_events[p == 1].sum()
    if not cases:
        return None
    return (
        "Log loss is infinite: the outcome that happened had a probability of exactly 0 in "
        f"{cases:,.10g} {'case' if cases == 1 else 'cases'}."
    )


def _doubt(interval: tuple[float, float]) -> str | None:
    lower, upper = interval
    if np.isnan(lower):
        return (
            "The AUC has no interval: that needs more than one case, or cluster, of each outcome."
        )
    if upper - lower < 1e-12:
        return (
            "The AUC's interval has no width, which understates the uncertainty: DeLong's variance "
            "is zero when the outcomes are perfectly ranked or the predictions are constant. "
            "Leave out auc_method."
        )
    return None
