"""Binned residuals (Gelman and Hill, 2007): where a model predicts too much or too little."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxlogit.api.result import Fit
from jaxlogit.checks import require_level
from jaxlogit.data import frames
from jaxlogit.data.snapshots import refuse_left_out
from jaxlogit.errors import DataError
from jaxlogit.inference.checks.residuals import Predicted, binned_residuals, quantile_bins
from jaxlogit.inference.effects.counterfactuals import FittedRows
from jaxlogit.inference.fitted import Fitted
from jaxlogit.names import listing
from jaxlogit.plots import canvas
from jaxlogit.reports.labels import Labels
from jaxlogit.runtime.precision import in_float64

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_BINS, _MOST_NAMED = 40, 30


@in_float64
def residuals(
    fit: Fit,
    column: Any = None,
    *,
    bins: int | None = None,
    outcome: Any = None,
    level: float = 0.95,
    labels: Mapping[str, str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The mean of outcome less prediction, in bins of the prediction or of any `column`.

    `column` is a name, or a value for each row. Chance keeps about `level` of the points inside
    the grey bounds. A curve or a trend among them means that the model misses one. `outcome`
    chooses a class, if there are more than two.
    """
    canvas.require(fit, Fit, "jl.fit")
    require_level(level)
    if bins is not None and not (isinstance(bins, int | np.integer) and bins > 1):
        raise DataError(f"bins must be a whole number from 2 up, not {bins!r}.")
    fitted, family = fit._fitted, fit._fitted.model.family
    predicted, k = Predicted.of(fitted, "This plot"), _position(fit, outcome)
    values = pd.Series(predicted.means[k]) if column is None else _column(fitted, column)
    column = None if column is None else str(values.name or "column")
    # The model need not have the column, so its labels are not checked against the model's names.
    own = {key: text for key, text in (labels or {}).items() if key.partition("[")[0] == column}
    named = Labels(
        fitted.model, {key: text for key, text in (labels or {}).items() if key not in own}
    )

    is_known = ~frames.is_missing(values)
    predicted = predicted.only(is_known)
    values, counts = values.loc[is_known], predicted.counts
    if not counts.any():
        raise DataError(f"{column!r} is missing in every fitted row.")
    is_category = frames.kind_of(values) != "number" or column in fitted.model.design.levels
    if is_category or (column is not None and values.nunique() <= 2):
        if bins is not None:
            raise DataError(f"Each level of {column!r} is a bin. Leave out bins.")
        codes, levels = pd.factorize(values, sort=True)
        table = binned_residuals(fitted, predicted, codes, k, level)
        x = np.arange(len(table))
        ticks = [own.get(f"{column}[{each}]", str(each)) for each in levels[list(table.index)]]
    else:
        numbers = frames.as_numbers(values, str(column))
        codes = _bins(numbers, counts, bins or _usual_bins(fitted, counts))
        table, ticks = binned_residuals(fitted, predicted, codes, k, level), None
        x = np.bincount(codes, counts * numbers)[table.index] / table["size"].to_numpy()

    ax = canvas.axes(ax)
    _draw(ax, x, table["residual"].to_numpy(), table["limit"].to_numpy(), ticks, level)
    is_number, name = family.outcome.is_number, named.outcome
    what = f"mean of {name}" if is_number else f"P({name} = {family.outcome.labels[k]})"
    title = f"Predicted {what}" if column is None else own.get(column, column)
    ylabel = "Observed minus predicted" + f" {what}" * (not family.has_event)
    ax.set(xlabel=canvas.literal(title, 60), ylabel=canvas.literal(ylabel))
    return ax


def _position(fit: Fit, outcome: Any) -> int:
    family = fit._fitted.model.family
    if family.has_event:
        if outcome is not None:
            raise DataError("outcome chooses among several classes. Leave it out for this model.")
        return 1
    if outcome not in family.classes:
        raise DataError(f"Choose the class to plot with outcome=, one of {listing(fit.classes)}.")
    return family.outcome.labels.index(outcome)


def _column(fitted: Fitted, column: Any) -> pd.Series:
    """Any column of the table will do, so that one which the model lacks can be tried."""
    data = fitted.dataset("This plot")
    if not isinstance(column, str):
        values, n_given = pd.Series(column), data.n_rows if data.kept is None else len(data.kept)
        if len(values) != n_given:
            raise DataError(f"column needs {n_given:,} values, one for each row of the data.")
        return values if data.kept is None else values.loc[data.kept]
    rows = FittedRows(fitted, "This plot")
    if rows.frame is None:
        return rows.column(column).rename(column)
    refuse_left_out(column, rows.frame, "column")
    frames.require_columns([column], rows.frame.columns, "this plot")
    return frames.column_of(rows.frame, column)


def _usual_bins(fitted: Fitted, counts: np.ndarray) -> int:
    """The root of the number of trials, but with about five of the rarer outcome in each."""
    estimate = fitted.estimate
    n = np.count_nonzero(counts) if estimate.sample.weight_kind == "sampling" else counts.sum()
    share = 1 if fitted.model.family.outcome.is_number else estimate.outcomes.min() / estimate.total
    return int(np.clip(min(np.sqrt(n), n * share / 5), 4, _MOST_BINS))


def _bins(numbers: np.ndarray, counts: np.ndarray, n_bins: int) -> np.ndarray:
    distinct, codes = np.unique(numbers, return_inverse=True)
    return codes if len(distinct) <= n_bins else quantile_bins(numbers, counts, n_bins)


def _draw(
    ax: Axes, x: np.ndarray, y: np.ndarray, limit: np.ndarray, ticks: list[str] | None, level: float
) -> None:
    grey: dict[str, Any] = {"color": "0.88", "linewidth": 0, "zorder": 0}
    if ticks is None and len(x) > 1:
        band = ax.fill_between(x, -limit, limit, **grey)
    else:
        band = ax.bar(x, 2 * limit, 0.5, -limit, **grey)[0]
        ax.use_sticky_edges = False
    if ticks is not None:
        shown, width = slice(None, None, -(-len(x) // _MOST_NAMED)), max(8, 60 // len(x))
        texts = [canvas.literal(tick, width) for tick in ticks[shown]]
        ax.set_xticks(x[shown], texts, rotation=90 * (len(x) > 8))
        ax.set_xlim(-0.5, len(x) - 0.5)
    ax.axhline(0, **canvas.GUIDE)
    is_outside = np.abs(y) > limit
    ax.plot(x[~is_outside], y[~is_outside], "o", color="C0", markersize=4.5)
    ax.plot(x[is_outside], y[is_outside], "D", color="C3", markersize=4.5)
    text = f"{canvas.percent(level)} bounds: {is_outside.sum()} of {len(x)} bins outside"
    ax.margins(y=0.2)
    canvas.legend(ax, [(band, text)], loc="upper right")
