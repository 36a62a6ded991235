"""Whether events happen as often as predicted: overall, in slope, along a curve, and by bin."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from jaxlogit.core.status import Status
from jaxlogit.data.formulas.splines import ns
from jaxlogit.data.formulas.summaries import Repeated
from jaxlogit.errors import DataError
from jaxlogit.evaluation.recalibration import recalibrate, total_information
from jaxlogit.evaluation.shares import shares_of
from jaxlogit.evaluation.tally import Tally
from jaxlogit.inference.wald import critical_value
from jaxlogit.reports.estimates import Caption, Estimates

MAX_BINS = 1_000_000
_BINS = 4000
_KNOTS = {  # Harrell's quantiles, by their number. Two knots make a straight line.
    2: (0, 1),
    3: (0.1, 0.5, 0.9),
    4: (0.05, 0.35, 0.65, 0.95),
    5: (0.05, 0.275, 0.5, 0.725, 0.95),
}
_CASES_FOR_MORE_KNOTS = (15, 100, 500)  # of the rarer outcome, for 3, 4 and 5 knots


class Measure(NamedTuple):
    value: float
    reason: str | None = None  # why the value is not finite
    se: float = np.nan

    def interval(self, level: float, df: float) -> tuple[float, float]:
        margin = float(self.se * critical_value(np.array(df), level))
        return self.value - margin, self.value + margin


_INFINITE_LOGIT = Measure(
    np.nan,
    "Calibration slope and calibration in the large do not exist: they are fitted to logits, and "
    "the logit of a probability of exactly 0 or 1 is infinite. The calibration table is valid.",
)


def line(tally: Tally) -> tuple[Measure, Measure]:
    """a and b in logit P(event) = a + b·logit(p). With b below 1, predictions are too extreme."""
    z, unknown = logit(tally.probability), Measure(np.nan)
    if not np.isfinite(z).all():
        return unknown, _INFINITE_LOGIT
    if z[0] == z[-1]:
        reason = "Calibration slope does not exist: the predictions are constant."
        return unknown, Measure(np.nan, reason)
    # With a single predictor, separation is exactly the absence of overlap.
    of_events, of_others = z[tally.events > 0], z[tally.non_events > 0]
    separated = "Calibration slope is infinite: a threshold separates events from non-events."
    if of_others[-1] <= of_events[0]:
        return unknown, Measure(np.inf, separated)
    if of_events[-1] <= of_others[0]:
        return unknown, Measure(-np.inf, separated)
    shares = tally.cases / tally.cases.sum()
    sd = np.sqrt(shares @ (z - (mean := shares @ z)) ** 2)
    X = np.stack([np.ones_like(z), (z - mean) / sd])
    values, errors = _fitted(X, None, tally, np.array([[1, -mean / sd], [0, 1 / sd]]))
    intercept, slope = map(_measure, ("intercept", "slope"), values, errors)
    return intercept, slope


def in_the_large(tally: Tally) -> Measure:
    """a in the fit of logit P(event) = a + logit(p). Below 0, the predictions are too high."""
    z = logit(tally.probability)
    if not np.isfinite(z).all():
        return _INFINITE_LOGIT
    # The estimate makes the expected number of events equal the actual one, whichever cases had
    # them. Moving them to the highest predictions keeps confident mistakes, with residuals near
    # ±1, from cancelling in the gradient; and the boundary is then a start with curvature.
    events = np.clip(np.cumsum(tally.cases) - tally.non_events.sum(), 0, tally.cases)
    shift = -(z[np.argmax(events > 0)] + z[::-1][np.argmax((tally.cases > events)[::-1])]) / 2
    (value,), (se,) = _fitted(np.ones((1, len(z))), z + shift, tally, np.ones((1, 1)), events)
    return _measure("in the large", value + shift, se)


def log_observed_over_expected(tally: Tally) -> Measure:
    """With the error of a ratio of two means, which holds however wrong the predictions are."""
    observed, expected = tally.events.sum(), tally.cases @ tally.probability
    with np.errstate(divide="ignore", invalid="ignore"):
        scaled = tally.probability * observed / expected
        squares = tally.residual_meat(np.ones((1, len(scaled))), scaled).item()
        return Measure(float(np.log(observed / expected)), se=np.sqrt(squares) / observed)


def curve(tally: Tally, knots: int | None, level: float) -> pd.DataFrame:
    """The outcome's logistic fit to a natural spline in logit(p), with Wald's band."""
    if knots is not None and knots not in tuple(_KNOTS):
        raise DataError(f"knots must be 2, 3, 4 or 5, not {knots!r}.")
    p, rarer = tally.probability, min(tally.sizes)
    grid = np.linspace(p[0], p[-1], 200)
    # A tree's probabilities of 0 and 1 have no logit.
    x, at = (logit(p), logit(grid)) if p[0] > 0 and p[-1] < 1 else (p, grid)
    most = 2 + int(np.searchsorted(_CASES_FOR_MORE_KNOTS, rarer, "right"))
    counts = tally.cases * (sum(tally.sizes) / tally.cases.sum())  # in any unit of weight
    for count in [knots] if knots else range(most, 1, -1):
        places = np.unique(Repeated(x, counts).quantile(_KNOTS[count]))
        if not count == len(places) <= len(p):
            continue
        spline = ns(np.r_[x, at], intercept=True, _state={"knots": places})
        X, wanted = np.hsplit(np.array(list(spline.values())), [len(x)])
        z, se = _fitted(X, None, tally, wanted.T)
        if np.isfinite(se).all():
            lower, upper = expit(
                z + np.outer([-1, 1], se) * critical_value(np.array(tally.df), level)
            )
            columns = {"predicted": grid, "observed": expit(z), "lower": lower, "upper": upper}
            return pd.DataFrame(columns)
    raise DataError(
        "There is no smooth calibration curve: the predictions have too few values, or separate "
        f"the outcomes. Use {'fewer knots' if knots else 'bins'}."
    )


def _fitted(
    X: np.ndarray,
    offset: np.ndarray | None,
    tally: Tally,
    wanted: np.ndarray,
    events: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The `wanted` combinations (rows) of the coefficients, and their errors. NaN on failure.

    `events` may stand in for the tally's own, if they have the same estimate.
    """
    cases, start, tolerance = tally.cases, None, None
    observed = (tally.events if events is None else events) / cases
    if len(cases) > 10 * _BINS:  # neighbours are so alike that their means leave a step or two
        edges = np.arange(0, len(cases), len(cases) // _BINS)
        totals = np.add.reduceat(cases, edges)

        def mean(values: Any) -> Any:
            return None if values is None else np.add.reduceat(values * cases, edges, -1) / totals

        rough = recalibrate(mean(X), mean(observed), totals, mean(offset))
        start, tolerance = (None, None) if rough.status else (rough.coef, 1e-5)
    end = recalibrate(X, observed, cases, offset, start, tolerance=tolerance)
    if end.status != Status.CONVERGED:
        return np.full(len(wanted), np.nan), np.full(len(wanted), np.nan)
    information = total_information(X, end.coef, cases, offset)
    responses = np.linalg.solve(information, wanted.T).T
    if tally.are_counts:
        return wanted @ end.coef, np.sqrt(np.vecdot(wanted, responses))
    expected = expit(end.coef @ X + (0 if offset is None else offset))
    meat = tally.residual_meat(X, expected)
    return wanted @ end.coef, np.sqrt(np.vecdot(responses @ meat, responses))


def _measure(name: str, value: float, se: float) -> Measure:
    reason = f"Calibration {name} is unknown: its fit did not converge."
    return Measure(float(value), reason if np.isnan(value) else None, float(se))


def table(tally: Tally, bins: int, strategy: str, level: float) -> Estimates:
    """A row for each bin that holds cases. A bin includes its upper edge, as in scikit-learn."""
    if not isinstance(bins, Integral) or not 1 <= bins <= MAX_BINS:
        raise DataError(f"bins must be a whole number from 1 to {MAX_BINS:,}, not {bins!r}.")
    if strategy not in ("width", "count"):
        raise DataError(f"strategy must be 'width' or 'count', not {strategy!r}.")
    edges = np.arange(bins + 1) / bins if strategy == "width" else _quantiles(tally, bins)
    filled, group = np.unique(np.searchsorted(edges[1:-1], tally.probability), return_inverse=True)
    n, shares = np.bincount(group, tally.cases), shares_of(tally, group)
    lower, upper = shares.limits(level)
    by_bin = pd.DataFrame(
        {
            "bin_start": edges[filled],
            "bin_end": edges[filled + 1],
            "n": tally.as_counts(n),
            "predicted": np.bincount(group, tally.cases * tally.probability) / n,
            "observed": shares.observed,
            "lower": lower,
            "upper": upper,
        }
    )
    title, keys = "Events in each bin of predictions", ("bin_start", "bin_end", "n", "predicted")
    return Caption(title, level, shares.method, measure="proportion", keys=keys)(by_bin)


def _quantiles(tally: Tally, bins: int) -> np.ndarray:
    """Edges at observed probabilities, which split the rows as NumPy's quantiles would."""
    up_to = np.cumsum(tally.cases)
    total, k = up_to[-1], np.arange(bins + 1)
    ranks = (total - 1) * k // bins + 1 if tally.whole else total * k / bins
    return tally.probability[np.minimum(np.searchsorted(up_to, ranks), len(up_to) - 1)]
