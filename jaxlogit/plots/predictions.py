"""What a model predicts, along one column or over two."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxlogit.api.bootstrap import Bootstrap
from jaxlogit.api.result import Fit
from jaxlogit.errors import DataError
from jaxlogit.names import listing
from jaxlogit.plots import canvas
from jaxlogit.plots.scenarios import Scenarios
from jaxlogit.reports.labels import Labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GRID = 200
_MOST_POINTS = 5000


def probability_curve(
    fit_or_bootstrap: Fit | Bootstrap,
    column: str,
    *,
    at: Mapping[str, Any] | None = None,
    offset: float | None = None,
    method: str | None = None,
    level: float = 0.95,
    label: str | None = None,
    labels: Mapping[str, str] | None = None,
    rug: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """The predicted probability along `column`, with a pointwise band; for softmax, each class's.

    The other predictors are held at the values in `at`, or else at their median or commonest
    level, and an offset at zero. The title lists them. A penalised fit has no band of its own:
    pass its bootstrap.

    Curves on one `ax` get a legend: each one's `label`, or else what differs between them.
    `labels` renames columns and levels. The `rug` marks a continuous column's fitted values.
    """
    result = fit_or_bootstrap
    canvas.require(result, Fit | Bootstrap, "jl.fit or fit.bootstrap")
    fit = result if isinstance(result, Fit) else result.fit
    data, names = Scenarios(fit._fitted), Labels(fit._fitted.model, labels)
    levels, held, offset = data.levels(column), data.held([column], at), data.held_offset(offset)
    x = np.linspace(*data.span(column), _GRID) if levels is None else np.arange(len(levels))
    rows = data.rows({column: x if levels is None else levels}, held)
    has_band = result is not fit or fit._fitted.estimate.cov_kind is not None or method is not None
    if has_band:
        table = result.predict_interval(rows, offset=offset, method=method, level=level)
        values = table[[table.columns[0], "lower", "upper"]].to_numpy().reshape(len(x), -1, 3)
    else:
        values = np.asarray(fit.predict_proba(rows, offset=offset)).reshape(len(x), -1, 1)

    ax, lines, n_curves = canvas.axes(ax), [], values.shape[1]
    curves = [each for each in getattr(ax, "_curves", []) if each.lines[0] in ax.lines]
    for k in range(n_curves):
        p, *band = values[:, k].T
        shift = (0.4 * (k - (n_curves - 1) / 2) + 0.08 * len(curves)) / n_curves
        place = x if levels is None else x + shift
        lines += ax.plot(place, p, "-" if levels is None else "o")
        if band and levels is None:
            ax.fill_between(x, band[0], band[1], color=lines[-1].get_color(), alpha=0.2, lw=0)
        elif band:
            ax.vlines(place, band[0], band[1], color=lines[-1].get_color())
    if levels is not None:
        width = max(8, 60 // len(levels))
        ax.set_xticks(x, [canvas.literal(names.level(column, each), width) for each in levels])
        ax.set_xlim(-0.5, len(levels) - 0.5)
    elif rug:
        canvas.rug(ax, data.numbers(column), data.weights, x)
    has_event = data.model.family.has_event
    what = canvas.literal(f"P({names.outcome} = {fit.classes[1]})") if has_event else "Probability"
    interval = f", with its {canvas.percent(level)} interval" if has_band else ""
    xlabel = canvas.literal(names.variable(column), 60)
    if data.model.family.outcome.is_number and data.model.family.scale != "odds":
        ax.set(xlabel=xlabel, ylabel=canvas.literal(f"Mean of {names.outcome}") + interval)
    else:
        ax.set(xlabel=xlabel, ylabel=what + interval)
        _fit_to_risks(ax)
    classes = [""] if has_event else list(map(str, fit.classes))
    curve = _Curve(lines, classes, _settings(names, held, offset), data.model.formula, label)
    vars(ax)["_curves"] = [*curves, curve]
    _tell_apart(ax, [*curves, curve])
    return ax


def _fit_to_risks(ax: Axes) -> None:
    """Span every curve and band so far. Reaching 0 or 1 keeps a small change looking small."""
    low, high = ax.dataLim.intervaly
    low, high = (low, max(high, 1)) if low > 0.5 else (min(low, 0), high)
    margin = 1.5 * canvas.RUG_HEIGHT * (high - low)
    ax.set_ylim(low - margin, high + margin)


class _Curve(NamedTuple):
    lines: list[Any]
    classes: list[str]  # of each line, if there are several
    settings: list[str]
    formula: str | None
    label: str | None


def _tell_apart(ax: Axes, curves: list[_Curve]) -> None:
    """The title says what the curves share, and the legend what they do not."""
    shared = [each for each in curves[0].settings if all(each in c.settings for c in curves)]
    _say_held(ax, shared)
    entries, several_models = [], len({curve.formula for curve in curves}) > 1
    for k, (lines, classes, settings, formula, label) in enumerate(curves, 1):
        own = [formula or "arrays"] * several_models + [s for s in settings if s not in shared]
        text = label or ", ".join(own) or f"curve {k}" * (len(curves) > 1)
        for line, name in zip(lines, classes, strict=True):
            entries.append((line, canvas.literal(": ".join(filter(None, [name, text])))))
    if entries[0][1]:
        ax.legend_ = None
        canvas.legend(ax, entries)


def decision_boundary(
    fit: Fit,
    x: str | None = None,
    y: str | None = None,
    *,
    at: Mapping[str, Any] | None = None,
    offset: float | None = None,
    threshold: float = 0.5,
    labels: Mapping[str, str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The predicted class over two continuous columns, with the fitted rows on top.

    A model of just two columns needs no `x` and `y`. Others are held as in `probability_curve`.
    A formula's transforms are applied to the grid, so the boundary curves as the model does.
    """
    canvas.require(fit, Fit, "jl.fit")
    data, names = Scenarios(fit._fitted), Labels(fit._fitted.model, labels)
    if x is None and y is None and len(data.names) == 2:
        x, y = data.names
    if x is None or y is None or x == y:
        raise DataError(f"Name two different predictors as x and y, from {data.names[:12]}.")
    for name in (x, y):
        if data.levels(name) is not None:
            raise DataError(f"{name!r} is not continuous. Use probability_curve for it.")
    if not 0 < threshold < 1 or not (data.model.family.has_event or threshold == 0.5):
        raise DataError("threshold must be between 0 and 1, and is only for a binary outcome.")
    held, offset = data.held([x, y], at), data.held_offset(offset)
    # The grid stays within the data, where every transform (a logarithm, a spline) is defined.
    u, v = np.meshgrid(np.linspace(*data.span(x), _GRID), np.linspace(*data.span(y), _GRID))
    rows = data.rows({x: u.ravel(), y: v.ravel()}, held)
    p = np.asarray(fit.predict_proba(rows, offset=offset)).T.reshape(-1, _GRID, _GRID)
    if not data.model.family.has_event:
        leads = [p[k] - np.delete(p, k, axis=0).max(axis=0) for k in range(len(p))]
    else:
        leads = [threshold - p[0], p[0] - threshold]

    ax, entries = canvas.axes(ax, (6, 4.5)), []
    first, second = data.numbers(x), data.numbers(y)
    for k, (label, lead) in enumerate(zip(fit.classes, leads, strict=True)):
        if lead.max() > 0:
            ax.contourf(u, v, lead, [0, 2], colors=f"C{k}", alpha=0.15)
        if lead.min() < 0 < lead.max():
            ax.contour(u, v, lead, [0], colors="0.2", linewidths=1)
        shown = _rows_of_class(data, label)
        style: dict[str, Any] = {"marker": "o^sDvP"[k % 6], "color": f"C{k}", "linewidths": 0}
        points = ax.scatter(first[shown], second[shown], 16, alpha=0.8, clip_on=False, **style)
        points.set_in_layout(False)
        entries.append((points, canvas.literal(label, 24, lines=2)))
    canvas.legend(ax, entries, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    ax.set(xlabel=canvas.literal(names.variable(x), 60), ylabel=canvas.literal(names.variable(y)))
    _say_held(ax, _settings(names, held, offset))
    return ax


def _rows_of_class(data: Scenarios, label: Any) -> np.ndarray:
    """Those with this outcome, thinned at one rate for all classes if there are too many."""
    code, y, trials = data.outcome.labels.index(label), data.block.y, data.block.trials
    has_it = y == code if trials is None else (y > 0 if code else y < trials)
    return np.flatnonzero(has_it & (data.weights > 0))[:: math.ceil(len(y) / _MOST_POINTS)]


def _settings(names: Labels, held: Mapping[str, Any], offset: float | None) -> list[str]:
    pairs = [*held.items(), *([] if offset is None else [("offset", offset)])]
    values = [(name, f"{v:g}" if isinstance(v, float) else v) for name, v in pairs]
    return [f"{names.variable(name)} = {names.level(name, value)}" for name, value in values]


def _say_held(ax: Axes, settings: list[str]) -> None:
    text = f"Held at {listing(settings, str)}" if settings else ""
    ax.set_title(canvas.literal(text, 64, lines=4), fontsize="small")
