"""What `evaluate` returns."""

import html
import textwrap
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd

from jaxlogit.errors import DataError
from jaxlogit.evaluation import calibration, thresholds
from jaxlogit.evaluation.delong import METHODS
from jaxlogit.evaluation.tally import Tally


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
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

    @property
    def event(self) -> Any:
        return self.labels[1]

    def calibration(
        self, bins: int = 10, strategy: Literal["width", "count"] = "width"
    ) -> pd.DataFrame:
        """Predicted against observed risk, with Wilson's interval, in bins of equal width or count.

        Empty bins are left out, and tied probabilities share a bin, so there may be fewer rows.
        """
        return calibration.table(self._tally, bins, strategy, self.level)

    def roc(self) -> pd.DataFrame:
        """False and true positive rates at every threshold, from infinity downwards."""
        return thresholds.roc(self._tally)

    def precision_recall(self) -> pd.DataFrame:
        """Precision, recall and F1 at every distinct probability, from the highest downwards."""
        return thresholds.precision_recall(self._tally)

    def confusion(self, threshold: float = 0.5) -> pd.DataFrame:
        """Counts of actual (rows) by predicted (columns) outcomes, with the event second."""
        return thresholds.confusion(self._tally, threshold, self.labels)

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
            return thresholds.cheapest(self._tally, false_positive_cost, false_negative_cost)
        if precision is not None:
            return thresholds.for_precision(self._tally, precision)
        if recall is not None:
            return thresholds.for_recall(self._tally, recall)
        return thresholds.best_f1(self._tally)

    def __repr__(self) -> str:
        rows = [f"{name:<25}{value:>9}  {remark}".rstrip() for name, value, remark in self._rows()]
        notes = [textwrap.fill(note, 96) for note in self.notes]
        return "\n\n".join([self._heading(), "\n".join(rows), *notes])

    def _repr_html_(self) -> str:
        left = 'style="text-align: left"'
        rows = "".join(
            f"<tr><th {left}>{name}</th><td>{value}</td><td {left}>{remark}</td></tr>"
            for name, value, remark in self._rows()
        )
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        return f"<div><p>{html.escape(self._heading())}</p><table>{rows}</table>{notes}</div>"

    def _heading(self) -> str:
        cases, events = self._tally.cases.sum(), self._tally.events.sum()
        weighted = "" if cases == self.n_rows else f" (total weight {cases:,.10g})"
        return (
            f"Evaluation of {self.n_rows:,} rows{weighted}. "
            f"Event: {self.event!r}, in {events:,.10g} ({100 * events / cases:.3g}%)"
        )

    def _rows(self) -> list[tuple[str, str, str]]:
        lower, upper = self.auc_interval
        rows = [
            ("Log loss", self.log_loss, ""),
            ("Brier score", self.brier, ""),
            ("Accuracy", self.accuracy, "at a threshold of 0.5"),
            (
                "AUC",
                self.auc,
                f"{100 * self.level:g}% interval {lower:.4f} to {upper:.4f} ({METHODS[self.auc_method]})",
            ),
            ("Calibration slope", self.calibration_slope, "ideal 1; less if too extreme"),
            (
                "Calibration in the large",
                self.calibration_in_the_large,
                "ideal 0; less if too high",
            ),
        ]
        return [(name, f"{value:#.4g}", remark) for name, value, remark in rows]
