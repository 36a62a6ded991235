"""Whether events happen as often as predicted: overall, in slope, and bin by bin."""

from numbers import Integral
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import logit, ndtri

from jaxlogit.core.status import Status
from jaxlogit.errors import DataError
from jaxlogit.evaluation.recalibration import recalibrate
from jaxlogit.evaluation.tally import Tally

MAX_BINS = 1_000_000


class Figure(NamedTuple):
    value: float
    reason: str | None = None  # why the value is not finite


_INFINITE_LOGIT = Figure(
    np.nan,
    "Calibration slope and calibration in the large do not exist: they are fitted to logits, and "
    "the logit of a probability of exactly 0 or 1 is infinite. The calibration table is valid.",
)


def slope(tally: Tally) -> Figure:
    """b in the fit of logit P(event) = a + b·logit(p). Below 1, the predictions are too extreme."""
    z = logit(tally.probability)
    if not np.isfinite(z).all():
        return _INFINITE_LOGIT
    if z[0] == z[-1]:
        return Figure(np.nan, "Calibration slope does not exist: the predictions are constant.")
    # With a single predictor, separation is exactly the absence of overlap.
    of_events, of_others = z[tally.events > 0], z[tally.non_events > 0]
    separated = "Calibration slope is infinite: a threshold separates events from non-events."
    if of_others[-1] <= of_events[0]:
        return Figure(np.inf, separated)
    if of_events[-1] <= of_others[0]:
        return Figure(-np.inf, separated)
    centred = z - np.average(z, weights=tally.cases)
    spread = np.sqrt(np.average(centred**2, weights=tally.cases))
    X = np.stack([np.ones_like(z), centred / spread])
    fitted = _last_coefficient("Calibration slope", X, None, tally)
    return fitted._replace(value=float(fitted.value / spread))


def in_the_large(tally: Tally) -> Figure:
    """a in the fit of logit P(event) = a + logit(p). Below 0, the predictions are too high."""
    z = logit(tally.probability)
    if not np.isfinite(z).all():
        return _INFINITE_LOGIT
    # The estimate makes the expected number of events equal the actual one, whichever cases had
    # them. Moving them to the highest predictions keeps confident mistakes, with residuals near
    # ±1, from cancelling in the gradient; and the boundary is then a start with curvature.
    events = np.clip(np.cumsum(tally.cases) - tally.non_events.sum(), 0, tally.cases)
    ranked = Tally(tally.probability, events, tally.cases - events)
    shift = -(z[np.argmax(events > 0)] + z[::-1][np.argmax(ranked.non_events[::-1] > 0)]) / 2
    fitted = _last_coefficient("Calibration in the large", np.ones((1, len(z))), z + shift, ranked)
    return fitted._replace(value=float(fitted.value + shift))


def _last_coefficient(name: str, X: np.ndarray, offset: np.ndarray | None, tally: Tally) -> Figure:
    end = recalibrate(X, tally.events / tally.cases, tally.cases, offset)
    if (status := Status(int(end.status))) is not Status.CONVERGED:
        return Figure(np.nan, f"{name} is unknown: its fit did not converge ({status.name}).")
    return Figure(float(end.coef[-1]))


def table(tally: Tally, bins: int, strategy: str, level: float) -> pd.DataFrame:
    """A row for each bin that holds cases. A bin includes its upper edge, as in scikit-learn."""
    if not isinstance(bins, Integral) or not 1 <= bins <= MAX_BINS:
        raise DataError(f"bins must be a whole number from 1 to {MAX_BINS:,}, not {bins!r}.")
    if strategy not in ("width", "count"):
        raise DataError(f"strategy must be 'width' or 'count', not {strategy!r}.")
    edges = np.arange(bins + 1) / bins if strategy == "width" else _quantiles(tally, bins)
    filled, group = np.unique(np.searchsorted(edges[1:-1], tally.probability), return_inverse=True)
    n = np.bincount(group, tally.cases)
    observed = np.bincount(group, tally.events) / n
    lower, upper = _wilson(observed, n, level)
    return pd.DataFrame(
        {
            "bin_start": edges[filled],
            "bin_end": edges[filled + 1],
            "n": tally.as_counts(n),
            "predicted": np.bincount(group, tally.cases * tally.probability) / n,
            "observed": observed,
            "lower": lower,
            "upper": upper,
        }
    )


def _quantiles(tally: Tally, bins: int) -> np.ndarray:
    """Edges at observed probabilities, which split the rows as NumPy's quantiles would."""
    up_to = np.cumsum(tally.cases)
    total, k = up_to[-1], np.arange(bins + 1)
    ranks = (total - 1) * k // bins + 1 if tally.whole else total * k / bins
    return tally.probability[np.minimum(np.searchsorted(up_to, ranks), len(up_to) - 1)]


def _wilson(share: np.ndarray, n: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray]:
    """Unlike share ± z·se, Wilson's interval keeps a width when a bin has no events."""
    z = ndtri((1 + level) / 2)
    centre = (n * share + z**2 / 2) / (n + z**2)
    margin = z * np.sqrt(n * share * (1 - share) + z**2 / 4) / (n + z**2)
    return np.where(share > 0, centre - margin, 0.0), np.where(share < 1, centre + margin, 1.0)
