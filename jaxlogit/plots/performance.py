"""How good predictions are. Call any of these again with the same `ax` to compare models."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jaxlogit.errors import DataError
from jaxlogit.evaluation.evaluation import Evaluation
from jaxlogit.plots import canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def calibration(
    evaluation: Evaluation,
    *,
    knots: int | None = None,
    bins: int | None = None,
    strategy: Literal["width", "count"] | None = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Observed against predicted risk: a smooth curve with its band, over the predictions.

    With `bins` or `strategy`, or where no curve exists, each bin gets its own interval instead.
    """
    canvas.require(evaluation, Evaluation, "jl.evaluate")
    curve = None
    if bins is None and strategy is None:
        try:
            curve = evaluation.calibration_curve(knots)
        except DataError:
            if knots is not None:
                raise
    elif knots is not None:
        raise DataError("knots is for the smooth curve. Leave out bins and strategy.")
    binning: Any = (10 if bins is None else bins, strategy or "width")
    table = evaluation.calibration(*binning) if curve is None else curve
    x, y, lower, upper = table[["predicted", "observed", "lower", "upper"]].to_numpy().T
    observed = f"Observed share, with its {canvas.percent(evaluation.level)} interval"
    # Rare outcomes would fill only a corner of the unit square.
    top = 1.2 * max(x.max(), (upper if curve is None else y).max())
    top = max(top, ax.get_xlim()[1] / 1.02 if ax and ax.lines else 0)
    top = 1 if top > 0.5 else top
    ax = _unit_square(ax, f"Predicted probability of {canvas.literal(evaluation.event)}", observed)
    ax.plot([0, 1], [0, 1], **canvas.GUIDE)
    if curve is None:
        (line,) = ax.plot(x, y, "o-", linewidth=1, markersize=5)
        ax.vlines(x, lower, upper, color=line.get_color())
    else:
        (line,) = ax.plot(x, y)
        ax.fill_between(x, lower, upper, color=line.get_color(), alpha=0.2, lw=0)
    _distribution(ax, evaluation, line.get_color(), top)
    if label is not None:
        canvas.legend(ax, [(line, canvas.literal(label))], loc="upper left")
    return ax


def _distribution(ax: Axes, evaluation: Evaluation, color: Any, top: float) -> None:
    """Histograms of the predictions under the square: events upwards, and the others down."""
    tally = evaluation._tally
    edges, base = np.linspace(0, top, 51), 0.082  # heights are shares of the axes
    events, _ = np.histogram(tally.probability, edges, weights=tally.events)
    others, _ = np.histogram(tally.probability, edges, weights=tally.non_events)
    height = 0.07 / max(others.max(), events.max())
    if not ax.patches:
        ax.hlines(base, 0, 1, "0.4", linewidth=0.5, transform=ax.transAxes)
        style: dict[str, Any] = {"ha": "right", "fontsize": "x-small", "color": "0.3"}
        ax.text(0.98, base + 0.025, "events", va="bottom", transform=ax.transAxes, **style)
        ax.text(0.98, base - 0.025, "non-events", va="top", transform=ax.transAxes, **style)
    for counts in (events, -others):
        style = {"fill": True, "color": color, "alpha": 0.45, "transform": ax.get_xaxis_transform()}
        ax.stairs(base + height * counts, edges, baseline=base, **style)
    ax.set(xlim=(-0.02 * top, 1.02 * top), ylim=(-0.2 * top, 1.02 * top))
    ax.set_yticks([tick for tick in ax.get_xticks() if 0 <= tick <= 1.001 * top])


def decision_curve(
    evaluation: Evaluation,
    *,
    thresholds: Any = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Net benefit by threshold. A model helps where it beats treating all and treating none."""
    canvas.require(evaluation, Evaluation, "jl.evaluate")
    if thresholds is None:  # Above the highest prediction, the model treats none.
        thresholds = np.linspace(0, min(0.99, evaluation._tally.probability[-1]), 100)
    table = evaluation.decision_curve(thresholds)
    t, benefit, everyone = table[["threshold", "net_benefit", "treat_all"]].to_numpy().T
    ax, entries = canvas.axes(ax, (5, 4.3)), []
    if not ax.lines:
        entries.append((ax.plot(t, everyone, **canvas.GUIDE)[0], "Treat all"))
        entries.append((ax.axhline(0, color="0.55", linewidth=1), "Treat none"))
    entries.append((ax.plot(t, benefit)[0], canvas.literal(label or "Model")))
    # No rule can do better than the share of events, and how far below zero does not matter.
    best = evaluation._tally.events.sum() / evaluation._tally.cases.sum()
    ax.set(xlabel="Threshold probability", ylabel="Net benefit", ylim=(-0.15 * best, 1.05 * best))
    canvas.legend(ax, entries, loc="upper right")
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
    top = ax.dataLim.y1 if ax.dataLim.y1 < 0.5 else 1  # A rare event's precision is low throughout.
    ax.set_ylim(-0.02 * top, 1.02 * top)
    if label is not None:
        canvas.legend(ax, [(line, canvas.literal(label))], loc="lower left")
    return ax


def _unit_square(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    ax = canvas.axes(ax, (4.5, 4.3))
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), xlabel=xlabel, ylabel=ylabel)
    return ax
