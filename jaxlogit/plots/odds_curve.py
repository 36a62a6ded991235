"""The odds ratio along a continuous column, against one of its values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlogit.api.effects import Effects
from jaxlogit.errors import DataError
from jaxlogit.plots import canvas
from jaxlogit.plots.scenarios import Scenarios
from jaxlogit.reports.labels import Labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GRID = 100
_MOST_CURVES = 10


def odds_ratio_curve(
    fit_or_bootstrap: Effects,
    of: str,
    *,
    reference: float | None = None,
    at: Any = None,
    by: Any = None,
    method: str | None = None,
    level: float = 0.95,
    labels: Mapping[str, str] | None = None,
    rug: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """`odds_ratios(of=…)` as a curve with a pointwise band, one for each subgroup.

    By default the reference is the median, and `at` runs from the 1st to the 99th percentile.
    The `rug` marks the fitted rows' values in that range.
    """
    canvas.require(fit_or_bootstrap, Effects, "jl.fit, jl.pool or fit.bootstrap")
    rows = Scenarios(fit_or_bootstrap._source.with_rows)
    names = Labels(rows.model, labels)
    if not rows.is_continuous(of):
        raise DataError(
            f"{of!r} is not continuous, so it has no curve. Use odds_ratios(of={of!r})."
        )
    reference = rows.quantiles(of, [0.5])[0] if reference is None else reference
    if at is None:
        ends = rows.quantiles(of, [0.01, 0.99])
        at = np.append(np.linspace(ends[0], ends[-1], _GRID), reference)
    x = np.unique(at)
    table = fit_or_bootstrap.odds_ratios(method, level, of=of, at=x, by=by, reference=reference)
    curves = table[["odds_ratio", "lower", "upper"]].to_numpy().reshape(-1, len(x), 3)
    if len(curves) > _MOST_CURVES:
        raise DataError(f"That is {len(curves)} curves. Choose some, as in by={{'site': [1, 2]}}.")

    ax, entries = canvas.axes(ax), []
    for (ratio, lower, upper), key in zip(curves.mT, table.index[:: len(x)], strict=True):
        (line,) = ax.plot(x, ratio)
        ax.fill_between(x, lower, upper, color=line.get_color(), alpha=0.2, lw=0)
        if table.index.nlevels > 1:
            pairs = zip(table.index.names[:-1], key[:-1], strict=True)
            text = ", ".join(
                f"{names.variable(str(k))} = {names.level(str(k), v)}" for k, v in pairs
            )
            entries.append((line, canvas.literal(text)))
    if entries:
        canvas.legend(ax, entries)
    if rug:
        canvas.rug(ax, rows.numbers(of), rows.weights, x)
    ax.axhline(1, **canvas.GUIDE)
    of = names.variable(of)
    what = f"Odds ratio against {reference:g}, with its {canvas.percent(level)} interval"
    ax.set(xlabel=canvas.literal(of, 60), ylabel=canvas.literal(what, 60), yscale="log")
    canvas.log_ticks(ax, float(np.ptp(np.log10(ax.get_ylim()))), "y")
    return ax
