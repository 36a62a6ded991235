"""How good predictions are. Call any of these again with the same `ax` to compare models."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from jaxlogit.evaluation.result import Evaluation
from jaxlogit.plots import canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def calibration(
    evaluation: Evaluation,
    *,
    bins: int = 10,
    strategy: Literal["width", "count"] = "width",
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Observed against predicted risk, with Wilson's interval for each bin."""
    canvas.require(evaluation, Evaluation, "jl.evaluate")
    table = evaluation.calibration(bins, strategy)
    observed = f"Observed share, with its {canvas.percent(evaluation.level)} interval"
    ax = _unit_square(ax, f"Predicted probability of {canvas.literal(evaluation.event)}", observed)
    ax.plot([0, 1], [0, 1], **canvas.GUIDE)
    (line,) = ax.plot(table["predicted"], table["observed"], "o-", linewidth=1, markersize=5)
    ax.vlines(table["predicted"], table["lower"], table["upper"], color=line.get_color())
    if label is not None:
        canvas.legend(ax, [(line, canvas.literal(label))], loc="upper left")
    return ax


def roc(evaluation: Evaluation, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """The true against the false positive rate. The diagonal is what guessing achieves."""
    canvas.require(evaluation, Evaluation, "jl.evaluate")
    table = evaluation.roc()
    ax = _unit_square(ax, "False positive rate", "True positive rate")
    ax.plot([0, 1], [0, 1], **canvas.GUIDE)
    (line,) = ax.plot(table["false_positive_rate"], table["true_positive_rate"])
    name = "" if label is None else f"{canvas.literal(label)}: "
    canvas.legend(ax, [(line, f"{name}AUC {evaluation.auc:.3f}")], loc="lower right")
    return ax


def precision_recall(
    evaluation: Evaluation, *, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Precision against recall. The level line is the event's share, which guessing achieves."""
    canvas.require(evaluation, Evaluation, "jl.evaluate")
    table = evaluation.precision_recall()
    recall, precision = table["recall"].to_numpy(), table["precision"].to_numpy()
    ax = _unit_square(ax, "Recall", "Precision")
    ax.axhline(precision[-1], **canvas.GUIDE)
    # Steps, since a straight line between two thresholds promises precision that no rule has.
    (line,) = ax.step([0, *recall], [precision[0], *precision], where="pre")
    if label is not None:
        canvas.legend(ax, [(line, canvas.literal(label))], loc="lower left")
    return ax


def _unit_square(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    ax = canvas.axes(ax, (4.5, 4.3))
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), xlabel=xlabel, ylabel=ylabel)
    return ax
