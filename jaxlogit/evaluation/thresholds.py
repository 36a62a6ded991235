"""From probabilities to decisions. Throughout, the event is predicted when p ≥ threshold."""

from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.errors import DataError
from jaxlogit.evaluation.shares import shares_of
from jaxlogit.evaluation.tally import Tally
from jaxlogit.reports.estimates import Caption, Estimates

_SHARES = ("sensitivity", "specificity", "positive_predictive_value", "negative_predictive_value")


def _sweep(tally: Tally) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each threshold, from infinity (flag nobody) downwards, with its true and false positives."""
    return (
        np.r_[np.inf, tally.probability[::-1]],
        np.r_[0, np.cumsum(tally.events[::-1])],
        np.r_[0, np.cumsum(tally.non_events[::-1])],
    )


def roc(tally: Tally) -> pd.DataFrame:
    threshold, hits, false_alarms = _sweep(tally)
    return pd.DataFrame(
        {
            "threshold": threshold,
            "false_positive_rate": false_alarms / false_alarms[-1],
            "true_positive_rate": hits / hits[-1],
        }
    )


def precision_recall(tally: Tally) -> pd.DataFrame:
    # Flagging nobody has no precision.
    threshold, hits, false_alarms = (column[1:] for column in _sweep(tally))
    return pd.DataFrame(
        {
            "threshold": threshold,
            "precision": hits / (hits + false_alarms),
            "recall": hits / hits[-1],
            "f1": 2 * hits / (hits + false_alarms + hits[-1]),
        }
    )


def decision_curve(tally: Tally, thresholds: Any) -> pd.DataFrame:
    """Vickers and Elkin's (2006) net benefit: to act at t values a false alarm at t / (1 − t)."""
    t = np.arange(1, 100) / 100 if thresholds is None else np.ravel(thresholds)
    if t.dtype.kind not in "iuf" or not (len(t) and np.all((t >= 0) & (t < 1))):
        raise DataError(f"thresholds must be numbers from 0 to below 1, not {thresholds!r}.")
    _, hits, false_alarms = _sweep(tally)
    flagged = len(tally.probability) - np.searchsorted(tally.probability, t)
    model, everyone = (
        (hits[k] - false_alarms[k] * t / (1 - t)) / tally.cases.sum() for k in (flagged, -1)
    )
    columns = {"threshold": t, "net_benefit": model, "treat_all": everyone, "treat_none": 0.0}
    return pd.DataFrame(columns)


def confusion(tally: Tally, threshold: float, labels: tuple[Any, ...]) -> pd.DataFrame:
    flagged = _flagged(tally, threshold)
    counts = [[row[~flagged].sum(), row[flagged].sum()] for row in (tally.non_events, tally.events)]
    return pd.DataFrame(
        tally.as_counts(np.array(counts)),
        index=pd.Index(labels, name="actual"),
        columns=pd.Index(labels, name="predicted"),
    )


def at_threshold(tally: Tally, threshold: float, level: float, event: Any) -> Estimates:
    flagged = _flagged(tally, threshold)
    sides = 1.0 * np.column_stack([flagged, ~flagged])

    def right_and_wrong(events: Any, non_events: Any) -> tuple[np.ndarray, np.ndarray]:
        """The calls that each of `_SHARES` counts, along the last axis."""
        true_positive, false_negative = (events @ sides).T
        false_positive, true_negative = (non_events @ sides).T
        right = [true_positive, true_negative, true_positive, true_negative]
        wrong = [false_negative, false_positive, false_positive, false_negative]
        return np.transpose(right), np.transpose(wrong)

    # Each figure is the share of events in a tally whose event is a right call.
    columns = np.arange(len(_SHARES))
    calls = Tally(
        columns,
        *right_and_wrong(tally.events, tally.non_events),
        tally.sampled_squares and right_and_wrong(*tally.sampled_squares),
        tally.by_cluster and right_and_wrong(*tally.by_cluster),
    )
    shares = shares_of(calls, columns)
    lower, upper = shares.limits(level)
    table = {"estimate": shares.observed, "lower": lower, "upper": upper}
    title = f"When a probability of {threshold:g} or more predicts {event!r}"
    texts = {name: name.replace("_", " ").capitalize() for name in _SHARES}
    caption = Caption(title, level, shares.method, measure="proportion", texts=texts)
    return caption(pd.DataFrame(table, pd.Index(_SHARES, name="figure")))


def _flagged(tally: Tally, threshold: float) -> np.ndarray:
    if threshold != np.inf:
        _check_share("threshold", threshold)
    return tally.probability >= threshold


def cheapest(tally: Tally, false_positive_cost: Any, false_negative_cost: Any) -> float:
    costs = (false_positive_cost, false_negative_cost)
    if not all(isinstance(cost, Real) and 0 < float(cost) < np.inf for cost in costs):
        raise DataError(
            "false_positive_cost and false_negative_cost must both be positive, finite numbers, "
            f"not {false_positive_cost!r} and {false_negative_cost!r}."
        )
    threshold, hits, false_alarms = _sweep(tally)
    total = false_positive_cost * false_alarms + false_negative_cost * (hits[-1] - hits)
    # Costs of 0.1 and 0.3 must break ties as costs of 1 and 3 do, whatever the rounding.
    return float(threshold[np.argmax(total <= total.min() * (1 + 1e-12))])


def best_f1(tally: Tally) -> float:
    return _first_best(precision_recall(tally), "f1")


def for_precision(tally: Tally, required: float) -> float:
    """The most recall among thresholds with enough precision, which need not be neighbours."""
    _check_share("precision", required)
    curve = precision_recall(tally)
    precision = curve["precision"].to_numpy()
    if precision.max() < required:
        raise DataError(
            f"No threshold reaches a precision of {required:g}. The highest is "
            f"{precision.max():.6g}, at a threshold of {_first_best(curve, 'precision'):.6g}."
        )
    return _first_best(curve.loc[precision >= required], "recall")


def for_recall(tally: Tally, required: float) -> float:
    """The most precision among thresholds with enough recall; among equals, the most recall."""
    _check_share("recall", required)
    curve = precision_recall(tally)
    return _first_best(curve.loc[curve["recall"] >= required].iloc[::-1], "precision")


def _first_best(curve: pd.DataFrame, column: str) -> float:
    return float(curve["threshold"].to_numpy()[curve[column].to_numpy().argmax()])


def _check_share(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise DataError(f"{name} must be a number from 0 to 1, not {value!r}.")
