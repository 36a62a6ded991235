"""The forest plot: estimates with their intervals, one under another."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxlogit.api.bootstrap import Bootstrap
from jaxlogit.api.effects import Effects
from jaxlogit.errors import DataError
from jaxlogit.inference.bias import REDUCED
from jaxlogit.inference.effects.scales import require_odds
from jaxlogit.plots import canvas
from jaxlogit.reports.estimates import Rows, check_labels
from jaxlogit.reports.labels import Labels
from jaxlogit.reports.lines import as_chart, model_lines
from jaxlogit.reports.report import Chart, Report, figures
from jaxlogit.reports.risks import Risks
from jaxlogit.reports.summary import method_name
from jaxlogit.runtime.precision import in_float64

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FARTHEST = 1e12  # a limit beyond this gets an arrow, so that it cannot squash the other terms
_MEANS = ("risk", "probability", "mean", "proportion")  # which compare nothing with zero
_LETTERS = 45  # of a row's name, before it is wrapped
_APART = 0.6  # the intervals within a row
_MEASURES = {"effect": "Average marginal effect", "coef": "Coefficient"}
_MARKS = "osD^vP"


@in_float64
def forest(
    result: Any,
    *,
    method: str | None = None,
    level: float | None = None,
    per: Mapping[str, float] | None = None,
    fit_method: str | None = None,
    labels: Mapping[str, str] | None = None,
    terms: str | Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Estimates with their intervals. Ratios are on a log axis.

    result: a fit or a bootstrap, for its odds ratios, or risk ratios with `loss="poisson"`. Or a
        table: `odds_ratios(of=, by=)`, `risks`, `contrast`, `marginal_effects`, `model_table` and
        the like. Several of those, in a list or a dict by heading, are drawn one under another.
    method, level, per: as for `odds_ratios`. The level is 0.95 by default.
    fit_method: for the fit's own intervals, which are drawn above a bootstrap's.
    labels, terms: other names for columns, terms and levels; and the rows to draw, in order.

    An interval that reaches zero or infinity ends in an arrow.
    """
    if isinstance(result, Effects):
        level = 0.95 if level is None else level
        return _draw(_of_model(result, method, level, per, fit_method, labels, terms), ax)
    options = {"method": method, "level": level, "per": per, "fit_method": fit_method}
    for name in (name for name, value in (options | {"terms": terms}).items() if value is not None):
        raise DataError(f"{name} is for a fit. For a table, choose that when you compute it.")
    if isinstance(result, list | tuple | Mapping) and len(result):
        return _draw(_stacked(result, labels), ax)
    return _draw(_of_tables([result], labels)[0], ax)


def _of_model(
    result: Effects,
    method: str | None,
    level: float,
    per: Any,
    fit_method: str | None,
    labels: Any,
    terms: Any,
) -> Chart:
    fitted, model = result._fitted, result._fitted.model
    if not model.family.is_log_linear:
        require_odds(fitted)
    named = Labels(model, labels)
    chosen = [j for j in named.chosen(list(model.index), terms) if model.is_effect[j]]
    if not chosen:
        what = "The model has only an intercept" if terms is None else "terms names no slope"
        raise DataError(f"{what}, so there are no odds ratios to plot.")

    def title(own: Effects, asked: str | None) -> str:
        name = own._source.name_of(asked)
        return "Bias-reduced estimate, Wald" if name == REDUCED else method_name(name)

    sources = {}
    if not isinstance(result, Bootstrap):
        if fit_method is not None:
            raise DataError("fit_method is for a bootstrap. For a fit, use method.")
        _ = fitted.root  # A penalised fit has no intervals of its own, and says so.
        sources[title(result, method)] = result, method
    else:
        name = f"bootstrap, {title(result, method)}"
        if fit_method is not None or fitted.estimate.cov_kind is not None:
            sources[title(result.fit, fit_method)] = result.fit, fit_method
            if (fit_method or result.fit._source.default) == REDUCED:  # The two points differ too.
                name = f"maximum-likelihood estimate, {name}"
        sources[name] = result, method
    series = {
        name[0].upper() + name[1:]: model_lines(own._source, named, chosen, asked, level, per)
        for name, (own, asked) in sources.items()
    }
    return as_chart(series, str(model.family.ratio), level)


def _of_tables(results: Iterable[Any], labels: Any) -> list[Chart]:
    """They share the labels, so a name need be in only one of them."""
    charts, lines = [], []
    for result in results:
        if isinstance(result, Report):
            charts.append(_of_report(result, labels))
            continue
        table = result.risks if isinstance(result, Risks) else result
        canvas.require(table, pd.DataFrame, "jl.fit, fit.bootstrap, or a call that gives intervals")
        lines.append(Rows(table, labels))
        charts.append(lines[-1].chart())
    check_labels(lines)
    return charts


def _of_report(report: Report, labels: Any) -> Chart:
    if labels is not None:
        raise DataError("A report has its words already. Give labels when you make it.")
    if report.chart is None:
        raise DataError(
            "This report has no single kind of interval to draw. Pass the fit itself, or a "
            "table of models that all give the same kind of ratio. A table that an earlier "
            "version saved must be made again."
        )
    return report.chart


def _stacked(results: Any, labels: Any) -> Chart:
    """With a heading for each table if it was given one, or if they compare different things."""
    is_named = isinstance(results, Mapping)
    charts = _of_tables(results.values() if is_named else results, labels)
    first = charts[0]
    if any((c.measure, c.level, len(c.series)) != (first.measure, first.level, 1) for c in charts):
        raise DataError(
            "Tables on one axis need the same measure and level, and one interval on each line. "
            "For several models, draw jl.model_table(fits)."
        )
    is_alike = all(chart.subject == first.subject for chart in charts)
    texts, points = [], {}
    for name, chart in zip(results if is_named else [""] * len(charts), charts, strict=True):
        if heading := " ".join(filter(None, [str(name), "" if is_alike else chart.subject])):
            texts.append(heading)
        (own,) = chart.series.values()
        points |= {len(texts) + j: point for j, point in own.items()}
        texts += chart.texts
    methods = {name for chart in charts for name in chart.series}
    series = {methods.pop() if len(methods) == 1 else "": points}
    return Chart(tuple(texts), series, first.measure, first.level, first.subject * is_alike)


def size_of(chart: Chart) -> tuple[float, float]:
    """In inches, so that long names and many rows take no room from the intervals."""
    letters = min(max(map(len, chart.texts), default=0), _LETTERS)
    return 5.8 + 0.075 * letters, min(1.1 + 0.3 * _heights(chart).sum(), 100)


def _points_in(chart: Chart, row: int) -> dict[int, tuple]:
    """By the number of their series. What they all say alike, as "reference", is said once."""
    points = {k: own[row] for k, own in enumerate(chart.series.values()) if row in own}
    remarks = {point[3] for point in points.values()}
    return dict([points.popitem()]) if len(remarks) == 1 and all(remarks) else points


def _heights(chart: Chart) -> np.ndarray:
    """Of each row, where one interval on one line of text takes 1."""
    counts = np.array([len(_points_in(chart, row)) for row in range(len(chart.texts))])
    is_wrapped = np.array([len(text) > _LETTERS for text in chart.texts])
    return np.maximum(1 + _APART * (counts - 1), np.where(is_wrapped, 1.4, 1))


def _draw(chart: Chart, ax: Axes | None) -> Axes:
    if not chart.texts:
        raise DataError("The table has no lines to draw.")
    ax, heights = canvas.axes(ax, size_of(chart)), _heights(chart)
    middles = np.cumsum(heights) - heights / 2 - 0.5
    everything = [point[:3] for points in chart.series.values() for point in points.values()]
    edges = _set_axis(ax, np.ravel(everything), chart.measure)

    drawn: list[dict[float, Any]] = [{} for _ in chart.series]
    beside = {}
    for row, middle in enumerate(middles):
        points = _points_in(chart, row)
        for place, (k, (*values, remark)) in enumerate(points.items()):
            y = middle + _APART * (place - (len(points) - 1) / 2)
            beside[y] = remark or _in_figures(values, chart.measure)
            if not remark:
                drawn[k][y] = values
            elif remark == "reference":
                ax.plot(values[0], y, "o", color="0.4", markerfacecolor="white", markersize=5)
    entries = [
        (
            _draw_intervals(ax, drawn[k], edges, f"C{k}", _MARKS[k % len(_MARKS)]),
            canvas.literal(name, 60),
        )
        for k, name in enumerate(chart.series)
    ]
    if len(entries) > 1:
        where = {"loc": "lower center", "bbox_to_anchor": (0.5, 1)}
        canvas.legend(ax, entries, ncols=min(len(entries), 4), frameon=False, **where)

    ax.set_yticks(middles, [canvas.literal(text, _LETTERS, 2) for text in chart.texts])
    ax.tick_params(axis="y", length=0)
    for row, label in enumerate(ax.get_yticklabels()):
        if not _points_in(chart, row):  # a heading
            label.set_fontweight("bold")
    ax.set_ylim(heights.sum() - 0.4, -0.6)
    right = ax.secondary_yaxis("right")
    right.set_yticks(list(beside), list(beside.values()), fontsize="small")
    right.tick_params(length=0, pad=7)
    ax.set_xlabel(_axis_title(chart))
    return ax


def _axis_title(chart: Chart) -> str:
    what = _MEASURES.get(chart.measure, chart.measure.replace("_", " ").capitalize())
    what = canvas.literal(f"{what} {chart.subject}".rstrip(), 60)
    level = "" if chart.level is None else f"{canvas.percent(chart.level)} "
    (name, *others) = chart.series
    # With no legend, the axis names any method but the usual one.
    method = f" ({canvas.literal(name)})" if name not in ("", "Wald") and not others else ""
    space = "\n" if chart.subject or method else " "
    return f"{what},{space}with its {level}interval{method}"


def _set_axis(ax: Axes, values: np.ndarray, measure: str) -> tuple[float, float]:
    """Its two ends leave room for the arrows of any limits that are out of reach."""
    is_log = measure.endswith("_ratio")
    with np.errstate(divide="ignore"):
        places = np.log10(values) if is_log else values
    reach = np.log10(_FARTHEST) if is_log else np.inf
    shown = places[np.abs(places) < reach]
    if measure not in _MEANS or not len(shown):
        shown = np.append(shown, 0)
        ax.axvline(1 if is_log else 0, **canvas.GUIDE)
    span = np.ptp(shown) or 0.02
    left = shown.min() - span * (0.2 if np.any(places <= -reach) else 0.06)
    right = shown.max() + span * (0.2 if np.any(places >= reach) else 0.06)
    if is_log:
        ax.set(xscale="log", xlim=(10**left, 10**right))
        canvas.log_ticks(ax, right - left)
    else:
        ax.set_xlim(left, right)
        ax.locator_params(axis="x", nbins=5)
    return ax.get_xlim()


def _draw_intervals(
    ax: Axes, points: Mapping[float, Any], edges: tuple[float, float], color: str, mark: str
) -> Any:
    y = np.array(list(points))
    estimate, lower, upper = np.clip(np.reshape(list(points.values()), (-1, 3)).T, *edges)
    # With one limit unknown, the line runs from the estimate to the other.
    start, end = (np.where(np.isnan(limit), estimate, limit) for limit in (lower, upper))
    ax.hlines(y, start, end, color=color)
    for limit, edge, arrow in ((lower, edges[0], "<"), (upper, edges[1], ">")):
        if (cut := limit == edge).any():
            ax.plot(limit[cut], y[cut], arrow, color=color, clip_on=False)
    inside = (estimate > edges[0]) & (estimate < edges[1])
    return ax.plot(np.where(inside, estimate, np.nan), y, mark, color=color, markersize=5)[0]


def _in_figures(values: Sequence[float], measure: str) -> str:
    estimate, lower, upper = values
    is_ratio = measure.endswith("_ratio")
    texts = figures(estimate, lower, upper, is_ratio)
    centre, *limits = (
        "unknown" if np.isnan(value) else "0" if is_ratio and value == 0 else text
        for value, text in zip(values, texts, strict=True)
    )
    if np.isnan(lower) and np.isnan(upper):
        text = "not estimable" if np.isnan(estimate) else centre
    else:
        text = f"{centre} ({' to '.join(limits)})".removeprefix("unknown ")
    return text.replace("inf", "∞").replace("-", "−")
