"""An interval for the AUC (DeLong, DeLong and Clarke-Pearson, 1988), in one pass over the ranks."""

import numpy as np
from scipy.special import ndtri

from jaxlogit.evaluation.tally import Tally


def auc_interval(tally: Tally, level: float) -> tuple[float, float]:
    """AUC ± z·se, cut to [0, 1] as in R's pROC. NaN unless each outcome has more than one case.

    The AUC is the mean, over events, of the share of non-events that each outranks, and also
    the mean, over non-events, of the share of events that outrank each. The variances of those two
    means add.
    """
    _, events, non_events = tally
    if min(events.sum(), non_events.sum()) <= 1:
        return np.nan, np.nan
    auc, event_variance = _mean_and_its_variance(_share_below(non_events), events)
    _, non_event_variance = _mean_and_its_variance(1 - _share_below(events), non_events)
    margin = ndtri((1 + level) / 2) * np.sqrt(event_variance + non_event_variance)
    return float(max(auc - margin, 0)), float(min(auc + margin, 1))


def _share_below(weights: np.ndarray) -> np.ndarray:
    """At each probability, the share of the weight that lies lower, plus half of what is tied."""
    return (np.cumsum(weights) - weights / 2) / weights.sum()


def _mean_and_its_variance(values: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    count = weights.sum()
    mean = weights @ values / count
    return mean, weights @ (values - mean) ** 2 / (count - 1) / count
