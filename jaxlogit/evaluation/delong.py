"""An interval for the AUC (DeLong, DeLong and Clarke-Pearson, 1988), in one pass over the ranks."""

import numpy as np
from scipy.special import expit, logit, ndtri, stdtrit

from jaxlogit.evaluation.tally import Tally

METHODS = {"logit": "DeLong, logit scale", "delong": "DeLong"}


def area(tally: Tally) -> float:
    """The AUC. With whole weights, nothing is rounded before the one division."""
    events, others = tally.events, tally.non_events
    return float(events @ (np.cumsum(others) - others / 2) / (events.sum() * others.sum()))


def parts_of_area(tally: Tally) -> tuple[np.ndarray, np.ndarray]:
    """At each probability, the part of one event and of one non-event in the AUC's error.

    The AUC is the mean, over events, of the share of non-events that each outranks, and also
    the mean, over non-events, of the share of events that outrank each. The variances of those two
    means add. With clusters, the two are first summed within each (Obuchowski, 1997).
    """
    events, non_events = tally.events, tally.non_events
    m, n = tally.sizes
    return (
        parts_of_mean(_share_below(non_events), events, m),
        parts_of_mean(1 - _share_below(events), non_events, n),
    )


def parts_of_mean(values: np.ndarray, weights: np.ndarray, size: float) -> np.ndarray:
    """Each case's part in the error of a mean. For counts, their squares sum to the usual s²/n."""
    total = weights.sum()
    return (values - weights @ values / total) / (total * np.sqrt(1 - 1 / size))


def auc_interval(tally: Tally, level: float, method: str = "logit") -> tuple[float, float]:
    """NaN unless each outcome has more than one case.

    "delong" is AUC ± z·se, cut to [0, 1] as in R's pROC. "logit" takes the same error to the logit
    scale, with t for the rarer outcome.
    """
    m, n = tally.sizes
    if min(m, n) <= 1 + 1e-9:
        return np.nan, np.nan
    of_events, of_others = parts_of_area(tally)
    auc, se = area(tally), np.sqrt(tally.meat(of_events[None], of_others[None]).item())
    z = ndtri((1 + level) / 2)
    if method == "delong":
        return float(max(auc - z * se, 0)), float(min(auc + z * se, 1))
    if se < 1e-12:
        return _score_limit(auc, m, n, z), 1 - _score_limit(1 - auc, m, n, z)
    margin = stdtrit(min(m, n) - 1, (1 + level) / 2) * se / (auc * (1 - auc))
    return float(expit(logit(auc) - margin)), float(expit(logit(auc) + margin))


def _score_limit(auc: float, m: float, n: float, z: float) -> float:
    """Newcombe's (2006) lower limit, for a perfect or constant ranking, whose variance seems zero.

    It is the AUC that lies z errors below the estimate, by Hanley and McNeil's variance at itself.
    There are m events and n non-events.
    """
    low, high = 0.0, min(max(auc, 0.0), 1.0)
    for _ in range(60):
        a = (low + high) / 2
        correlations = (1 - a) / (2 - a) + a / (1 + a)  # of two pairs that share a case
        variance = a * (1 - a) * (1 + ((m + n) / 2 - 1) * correlations) / (m * n)
        low, high = (a, high) if (auc - a) ** 2 > z**2 * variance else (low, a)
    return float(low)


def _share_below(weights: np.ndarray) -> np.ndarray:
    """At each probability, the share of the weight that lies lower, plus half of what is tied."""
    return (np.cumsum(weights) - weights / 2) / weights.sum()
