"""What `evaluate` returns."""

import functools
import html
import textwrap
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from jaxlogit.errors import DataError
from jaxlogit.evaluation import calibration, comparison
from jaxlogit.evaluation import thresholds as rules
from jaxlogit.evaluation.delong import METHODS
from jaxlogit.evaluation.scored_rows import Predictions
from jaxlogit.evaluation.tally import Tally
from jaxlogit.reports.estimates import Estimates
from jaxlogit.reports.report import Report, Reported

_TITLES = {  # each figure's title, and a remark on it
    "log_loss": ("Log loss", ""),
    "brier": ("Brier score", ""),
    "accuracy": ("Accuracy", "at a threshold of 0.5"),
    "auc": ("AUC", "{}"),
    "calibration_slope": ("Calibration slope", "ideal 1; less if too extreme"),
    "calibration_intercept": ("Calibration intercept", "ideal 0, beside a slope of 1"),
    "calibration_in_the_large": ("Calibration in the large", "ideal 0; less if too high"),
    "observed_over_expected": ("Observed over expected", "ideal 1; less if too high"),
}


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Reported):
    """How good some predicted probabilities are. `notes` says why any figure is not finite."""

    log_loss: float
    brier: float
    accuracy: float
    auc: float
    auc_interval: tuple[float, float]
    calibration_slope: float
    calibration_in_the_large: float
    n_rows: int
    labels: tuple[Any, ...]  # (non-event, event)
    level: float
    notes: tuple[str, ...]
    _tally: Tally
    auc_method: str = "delong"
    n_dropped: int = 0  # rows without a prediction
    _rows: Predictions | None = None  # for pairing. Older pickles have none

    @property
    def event(self) -> Any:
        return self.labels[1]

    @property
    def calibration_intercept(self) -> float:
        """Fitted together with the slope, as in R's rms. It is the error at a prediction of ½."""
        return float(self.table.at["calibration_intercept", "estimate"])

    @property
    def observed_over_expected(self) -> float:
        """The events, over the sum of the probabilities."""
        return self.table.at["observed_over_expected", "estimate"]

    @property
    def table(self) -> pd.DataFrame:
        """Each figure's `estimate`, with the `lower` and `upper` limits of those that have them."""
        table = pd.DataFrame(self._figures, pd.Index(["estimate", "lower", "upper"])).T
        return table.rename_axis("figure")

    def report(self) -> Report:
        """`table`, rounded and in words, for a paper."""
        cells = tuple(row[:3] for row in self._cells())
        return Report(self.table, (self._heading(),), cells, self.notes)

    def calibration_curve(self, knots: int | None = None) -> pd.DataFrame:
        """Observed against predicted risk as a smooth curve, with a pointwise band.

        It is the outcome's logistic fit to a natural spline in logit(p), with 2 to 5 `knots`:
        by default, as many as the events can support.
        """
        return calibration.curve(self._tally, knots, self.level)

    def decision_curve(self, thresholds: Any = None) -> pd.DataFrame:
        """The net benefit of acting where probability ≥ threshold, beside acting on all or none."""
        return rules.decision_curve(self._tally, thresholds)

    def calibration(
        self, bins: int = 10, strategy: Literal["width", "count"] = "width"
    ) -> Estimates:
        """Predicted against observed risk, in bins of equal width or count.

        Each bin has Wilson's interval or, with sampling weights or clusters, Korn and Graubard's.
        Empty bins are left out, and tied probabilities share a bin, so there may be fewer rows.
        """
        return calibration.table(self._tally, bins, strategy, self.level)

    def roc(self) -> pd.DataFrame:
        """False and true positive rates at every threshold, from infinity downwards."""
        return rules.roc(self._tally)

    def precision_recall(self) -> pd.DataFrame:
        """Precision, recall and F1 at every distinct probability, from the highest downwards."""
        return rules.precision_recall(self._tally)

    def confusion(self, threshold: float = 0.5) -> pd.DataFrame:
        """Counts of actual (rows) by predicted (columns) outcomes, with the event second."""
        return rules.confusion(self._tally, threshold, self.labels)

    def at_threshold(self, threshold: float = 0.5) -> Estimates:
        """Sensitivity, specificity and the predictive values of the rule probability ≥ threshold.

        Each has Wilson's interval or, with sampling weights or clusters, Korn and Graubard's.
        """
        return rules.at_threshold(self._tally, threshold, self.level, self.event)

    def compare(self, other: "Evaluation") -> Estimates:
        """This model's AUC, Brier score and log loss minus those of another, on the same rows.

        The intervals and p-values are paired. That of the AUC is DeLong's test, as in R's pROC.
        """
        if not isinstance(other, Evaluation):
            raise DataError(
                f"compare() needs another result of jl.evaluate, not a {type(other).__name__}."
            )
        if self._rows is None or other._rows is None:
            raise DataError(
                "An evaluation that an earlier version saved has no rows to pair. "
                "Call jl.evaluate again."
            )
        pair = (self._rows, self._tally), (other._rows, other._tally)
        return comparison.compare(*pair, self.level)

    def best_threshold(
        self,
        *,
        false_positive_cost: float | None = None,
        false_negative_cost: float | None = None,
        f1: bool = False,
        precision: float | None = None,
        recall: float | None = None,
    ) -> float:
        """The best t on these rows for the rule probability ≥ t, by exactly one criterion.

        The two costs give the lowest total cost, and infinity if it is cheapest to flag nobody.
        `f1=True` gives the highest F1. A required `precision` gives the most recall that goes with
        it, and a required `recall` the most precision.
        """
        by_cost = false_positive_cost is not None or false_negative_cost is not None
        if by_cost + bool(f1) + (precision is not None) + (recall is not None) != 1:
            raise DataError(
                "Give exactly one criterion: false_positive_cost with false_negative_cost, "
                "f1=True, precision or recall."
            )
        if by_cost:
            return rules.cheapest(self._tally, false_positive_cost, false_negative_cost)
        if precision is not None:
            return rules.for_precision(self._tally, precision)
        if recall is not None:
            return rules.for_recall(self._tally, recall)
        return rules.best_f1(self._tally)

    def __repr__(self) -> str:
        rows = ["{:<25}{:>9}  {:<20}  {}".format(*cells).rstrip() for cells in self._cells()]
        notes = [textwrap.fill(note, 96) for note in self.notes]
        return "\n\n".join([self._heading(), "\n".join(rows), *notes])

    def _repr_html_(self) -> str:
        left = 'style="text-align: left"'
        row = f"<tr><th {left}>{{}}</th><td>{{}}</td><td {left}>{{}}</td><td {left}>{{}}</td></tr>"
        rows = "".join(row.format(*cells) for cells in self._cells())
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        return f"<div><p>{html.escape(self._heading())}</p><table>{rows}</table>{notes}</div>"

    @functools.cached_property
    def _figures(self) -> dict[str, tuple[float, float, float]]:
        """The estimate, lower limit and upper limit of each figure."""
        intercept, slope = calibration.line(self._tally)
        fitted = {"slope": slope, "intercept": intercept}
        fitted["in_the_large"] = calibration.in_the_large(self._tally)
        ratio = calibration.log_observed_over_expected(self._tally)
        level, df = self.level, self._tally.df
        return {
            **{k: (getattr(self, k), np.nan, np.nan) for k in ("log_loss", "brier", "accuracy")},
            "auc": (self.auc, *self.auc_interval),
            **{f"calibration_{k}": (f.value, *f.interval(level, df)) for k, f in fitted.items()},
            "observed_over_expected": tuple(np.exp([ratio.value, *ratio.interval(level, df)])),
        }

    def _heading(self) -> str:
        cases, events = self._tally.cases.sum(), self._tally.events.sum()
        weighted = "" if cases == self.n_rows else f" (total weight {cases:,.10g})"
        if self._tally.is_sampled:
            weighted = f", with sampling weights{weighted}"
        elif weighted:
            weighted += ", as counts of repeated rows"
        if self._tally.n_clusters:
            weighted += f", in {self._tally.n_clusters:,} clusters"
        dropped = f", without {self.n_dropped:,} that have no prediction" * bool(self.n_dropped)
        return (
            f"Evaluation of {self.n_rows:,} rows{weighted}{dropped}. "
            f"Event: {self.event!r}, in {events:,.10g} ({100 * events / cases:.3g}%)"
        )

    def _cells(self) -> list[tuple[str, str, str, str]]:
        """Each row's title, estimate, interval and remark, under a row of headings."""
        rows = [("", "estimate", f"{100 * self.level:g}% interval", "")]
        for name, (value, lower, upper) in self._figures.items():
            title, remark = _TITLES[name]
            value = 0.0 if abs(value) < 1e-6 * (upper - lower) else value  # as on the fitted rows
            limits = "" if np.isnan(lower) else f"{lower:#.4g} to {upper:#.4g}"
            rows.append((title, f"{value:#.4g}", limits, remark.format(METHODS[self.auc_method])))
        return rows
