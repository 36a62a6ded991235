"""Paired differences between the scores of two models on the same rows.

Each score is a mean over the rows, or for the AUC one over events and one over non-events. The two
models' parts are subtracted within each row, so that what they share leaves the error.
"""

import numpy as np
import pandas as pd
from scipy.special import stdtr

from jaxlogit.errors import DataError, warn
from jaxlogit.evaluation import scores
from jaxlogit.evaluation.delong import area, parts_of_area, parts_of_mean
from jaxlogit.evaluation.scored_rows import Predictions
from jaxlogit.evaluation.tally import Tally
from jaxlogit.inference.wald import critical_value
from jaxlogit.names import listing
from jaxlogit.reports.estimates import Caption, Estimates

Scored = tuple[Predictions, Tally]

_TEXTS = {"auc": "AUC", "brier": "Brier score", "log_loss": "Log loss"}
_DIRECTIONS = "The better model has the higher AUC, and the lower Brier score and log loss."


def compare(first: Scored, second: Scored, level: float) -> Estimates:
    _require_same_rows(first, second)
    rows, tally = first
    used = rows.weights > 0
    y, weights = rows.y[used], rows.weights[used]
    p, q = (each.probability[used] for each, _ in (first, second))

    def summed_squares(parts: np.ndarray) -> float:
        """Over the independent units, given the part of one case in each row."""
        if rows.clusters is not None:
            return float(np.sum(np.bincount(rows.clusters[used], weights * parts) ** 2))
        return float((weights**2 if tally.is_sampled else weights) @ parts**2)

    n_units = weights.sum() ** 2 / summed_squares(np.ones(len(y)))  # Kish's effective number
    ranks = np.searchsorted(tally.probability, p), np.searchsorted(second[1].probability, q)
    differences = {"auc": area(tally) - area(second[1])}
    with np.errstate(divide="ignore", invalid="ignore"):  # as when a log loss is infinite
        parts = [_area_parts(tally, y, ranks[0]) - _area_parts(second[1], y, ranks[1])]
        for name, loss in (("brier", scores.squared_errors), ("log_loss", scores.log_losses)):
            by_row = loss(y, p) - loss(y, q)
            differences[name] = np.average(by_row, weights=weights)
            parts.append(parts_of_mean(by_row, weights, n_units))
        se = np.sqrt([summed_squares(each) for each in parts])

    difference = np.array(list(differences.values()))
    # Predictions in the same order have the same AUC in any sample. Otherwise an error of zero,
    # as when both rank these rows perfectly, shows only that the rows are too few.
    is_tied = np.array([np.array_equal(*ranks), np.array_equal(p, q), np.array_equal(p, q)])
    is_known = np.isfinite(se) & (se > 1e-9 * np.abs(difference)) & (min(tally.sizes) > 1 + 1e-9)
    se = np.where(is_known, se, np.nan)
    margin = np.where(is_tied, 0.0, se * critical_value(np.array(tally.df), level))
    difference[is_tied] = 0.0
    table = pd.DataFrame(
        {
            "difference": difference,
            "lower": difference - margin,
            "upper": difference + margin,
            "p": np.where(is_tied, 1.0, 2 * stdtr(tally.df, -np.abs(difference / se))),
        },
        pd.Index(differences, name="figure"),
    )
    if unknown := list(table.index[np.isnan(margin)]):
        warn(
            f"The difference in {listing(unknown)} has no interval or p-value. Those need finite "
            "scores that vary between rows, and more than one case, or cluster, of each outcome."
        )
    title = "The first model's scores minus the second's"
    return Caption(title, level, "paired", texts=_TEXTS, notes=(_DIRECTIONS,))(table)


def _area_parts(tally: Tally, y: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    of_events, of_others = parts_of_area(tally)
    return np.where(y == 1, of_events[ranks], of_others[ranks])


def _require_same_rows(first: Scored, second: Scored) -> None:
    (one, one_tally), (other, other_tally) = first, second
    if one.labels == other.labels[::-1]:
        raise DataError(
            f"One evaluation has the event {one.labels[1]!r} and the other {other.labels[1]!r}. "
            "Evaluate the same event in both."
        )
    if difference := _difference_in_rows(one, other):
        remedy = "Evaluate both models on one table, in one order"
        if one.n_dropped or other.n_dropped:
            remedy += ", without the rows that either cannot predict"
        raise DataError(f"A paired comparison needs the same rows, but {difference}. {remedy}.")
    same_kind = one_tally.is_sampled == other_tally.is_sampled
    if not (same_kind and np.array_equal(one.weights, other.weights)):
        raise DataError("These evaluations have different weights. Give both the same.")
    if not np.array_equal(np.asarray(one.clusters), np.asarray(other.clusters)):
        raise DataError("These evaluations have different clusters. Give both the same.")


def _difference_in_rows(one: Predictions, other: Predictions) -> str | None:
    if len(one.y) != len(other.y):
        return f"one has {len(one.y):,} rows and the other {len(other.y):,}"
    if len({one.checksum, other.checksum} - {None}) > 1:
        return "their rows have different labels or positions"
    return None if np.array_equal(one.y, other.y) else "their outcomes differ"
