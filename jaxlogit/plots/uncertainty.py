"""Estimates with their uncertainty: the forest plot, and a bootstrap's histogram."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxlogit.api.bootstrap import Bootstrap
from jaxlogit.api.result import Fit
from jaxlogit.errors import DataError
from jaxlogit.inference.bias import REDUCED
from jaxlogit.plots import canvas
from jaxlogit.reports.labels import Labels
from jaxlogit.reports.report import p_value

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_METHODS = {
    "wald": "Wald",
    "profile": "Profile",
    "bca": "BCa",
    REDUCED: "Bias-reduced estimate, Wald",
}
_FARTHEST = 1e12  # a limit beyond this gets an arrow, so that it cannot squash the other terms


def forest(
    fit_or_bootstrap: Fit | Bootstrap,
    *,
    method: str | None = None,
    level: float = 0.95,
    per: Mapping[str, float] | None = None,
    fit_method: str | None = None,
    labels: Mapping[str, str] | None = None,
    terms: str | Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Odds ratios and their intervals on a log axis. Arguments as for `odds_ratios`.
    With `loss="poisson"` they are risk ratios.

    A bootstrap's intervals are drawn under the fit's own, which `fit_method` chooses. An interval
    that reaches zero or infinity ends in an arrow. `labels` renames columns, terms and levels,
    and `terms` chooses and orders the rows. A spline shows its joint test.
    """
    canvas.require(fit_or_bootstrap, Fit | Bootstrap, "jl.fit or fit.bootstrap")
    tables = _odds_ratios(fit_or_bootstrap, method, level, per)
    if isinstance(fit_or_bootstrap, Bootstrap):
        if fit_method is not None or fit_or_bootstrap._fitted.estimate.cov_kind is not None:
            own = _odds_ratios(fit_or_bootstrap.fit, fit_method, level, per)
            if _METHODS[REDUCED] in own:  # Then the two points of a term differ too.
                tables = {f"Maximum-likelihood estimate, b{k[1:]}": v for k, v in tables.items()}
            tables = own | tables
    elif fit_method is not None:
        raise DataError("fit_method is for a bootstrap. For a fit, use method.")
    names, first = Labels(fit_or_bootstrap._fitted.model, labels), next(iter(tables.values()))
    if first.empty:
        raise DataError("The model has only an intercept, so there are no odds ratios to plot.")
    chosen, ratio = names.chosen(list(first.index), terms), str(first.columns[0])
    first, drawn = first.iloc[chosen], [ratio, "lower", "upper"]
    tables = {name: table.loc[:, drawn].iloc[chosen] for name, table in tables.items()}
    texts = [canvas.literal(names.of(key, per), lines=2) for key in first.index]
    height = 0.3 + 0.15 * len(tables) + 0.15 * any("\n" in text for text in texts)
    ax = canvas.axes(ax, (7.5, min(1.2 + height * len(texts), 100)))
    edges = _log_axis(ax, np.concatenate([table.to_numpy().ravel() for table in tables.values()]))
    ax.axvline(1, **canvas.GUIDE)

    rows, entries, figures = np.arange(len(texts)), [], {}
    is_basis = np.array([names.is_basis(key) for key in first.index])
    for k, (name, table) in enumerate(tables.items()):
        y = rows + 0.36 * (k - (len(tables) - 1) / 2)
        entries.append((_draw_intervals(ax, table, y, edges, f"C{k}", "os"[k]), name))
        figures |= {y[j]: _in_figures(*table.iloc[j]) for j in rows[~is_basis]}
    for j in rows[is_basis]:
        p = p_value(first["joint_p"].iloc[j])
        figures[j] = f"joint test: p {p}".replace("p 0", "p = 0") if p else "no single odds ratio"
    ax.set_yticks(rows, texts)
    ax.set_ylim(len(texts) - 0.4, -0.6)
    beside = ax.secondary_yaxis("right")
    beside.set_yticks(list(figures), list(figures.values()), fontsize="small")
    beside.tick_params(length=0, pad=7)
    ratio = ratio.replace("_", " ")
    ax.set_xlabel(f"{ratio.capitalize()}, with its {canvas.percent(level)} interval")
    canvas.legend(ax, entries, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    return ax


def bootstrap_distribution(
    bootstrap: Bootstrap,
    term: Any,
    *,
    method: str | None = None,
    level: float = 0.95,
    bins: int = 40,
    labels: Mapping[str, str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A histogram of one coefficient over the resamples, with its estimate and interval.

    For softmax, `term` is (class, term). The title counts the resamples that cannot be drawn.
    """
    canvas.require(bootstrap, Bootstrap, "fit.bootstrap")
    coef = bootstrap.coef
    terms = list(coef.columns)
    if term not in terms:
        raise DataError(f"There is no term {term!r}. The terms include {terms[:12]}.")
    place, name = terms.index(term), Labels(bootstrap._fitted.model, labels).of(term)
    draws = coef.to_numpy()[:, place]
    estimate = bootstrap.fit.coef.to_numpy().T.ravel()[place]
    lower, upper = bootstrap.conf_int(method, level).to_numpy()[place]

    ax = canvas.axes(ax)
    ax.hist(draws[np.isfinite(draws)], bins, color="C0", alpha=0.6)
    ax.margins(y=0.25)  # room for the legend
    line = ax.axvline(estimate, color="black")
    # An infinite limit leaves its line undrawn, and the legend says so.
    ends = [
        ax.axvline(x if np.isfinite(x) else np.nan, color="C1", ls="--") for x in (lower, upper)
    ]
    interval = f"{canvas.percent(level)} {_named(method or bootstrap._source.default)}"
    entries = [
        (line, f"Estimate: {_number(estimate)}"),
        (ends[0], f"{interval}: {_number(lower)} to {_number(upper)}"),
    ]
    canvas.legend(ax, entries)
    hidden = {"at −∞": np.isneginf, "at +∞": np.isposinf, "undetermined": np.isnan}
    counts = [f"{n:,} {how}" for how, test in hidden.items() if (n := test(draws).sum())]
    ax.set_title("Not drawn: " + ", ".join(counts) if counts else "", fontsize="small")
    ax.set(xlabel=f"Coefficient of {canvas.literal(name)}", ylabel=f"Resamples, of {len(draws):,}")
    return ax


def _odds_ratios(
    result: Fit | Bootstrap, method: str | None, level: float, per: Mapping[str, float] | None
) -> dict[str, pd.DataFrame]:
    ratios = result.risk_ratios if result._fitted.model.family.is_log_linear else result.odds_ratios
    table = ratios(method, level, per)
    if isinstance(result, Fit):
        return {_named(result._source.name_of(method)): table}
    return {f"Bootstrap, {_named(method or result._source.default)}": table}


def _named(method: str) -> str:
    return _METHODS.get(method, method)


def _log_axis(ax: Axes, values: np.ndarray) -> tuple[float, float]:
    logs = np.log10([1, *values[(values > 1 / _FARTHEST) & (values < _FARTHEST)]])
    span = max(np.ptp(logs), 0.02)
    left = logs.min() - span * (0.2 if np.any(values <= 1 / _FARTHEST) else 0.06)
    right = logs.max() + span * (0.2 if np.any(values >= _FARTHEST) else 0.06)
    ax.set(xscale="log", xlim=(10**left, 10**right))
    canvas.log_ticks(ax, right - left)
    return 10**left, 10**right


def _draw_intervals(
    ax: Axes, table: pd.DataFrame, y: np.ndarray, edges: tuple[float, float], color: str, mark: str
) -> Any:
    estimate, lower, upper = np.clip(table.to_numpy().T, *edges)
    # With one limit unknown, the line runs from the estimate to the other.
    start, end = (np.where(np.isnan(limit), estimate, limit) for limit in (lower, upper))
    ax.hlines(y, start, end, color=color)
    for limit, edge, arrow in ((lower, edges[0], "<"), (upper, edges[1], ">")):
        if (cut := limit == edge).any():
            ax.plot(limit[cut], y[cut], arrow, color=color, clip_on=False)
    inside = (estimate > edges[0]) & (estimate < edges[1])
    return ax.plot(np.where(inside, estimate, np.nan), y, mark, color=color, markersize=5)[0]


def _in_figures(estimate: float, lower: float, upper: float) -> str:
    if np.isnan(estimate):
        return "not estimable"
    return f"{_number(estimate)} ({_number(lower)} to {_number(upper)})"


def _number(value: float) -> str:
    if np.isnan(value):
        return "unknown"
    text = f"{value:#.3g}".rstrip(".") if value else "0"
    return text.replace("inf", "∞").replace("-", "−")
