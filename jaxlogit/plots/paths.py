"""A penalty path, and the cross-validation that chooses a point on it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxlogit.api.fit_path import Path
from jaxlogit.errors import DataError
from jaxlogit.plots import canvas
from jaxlogit.reports.labels import Labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def penalty_path(
    path: Path,
    *,
    n_labels: int = 8,
    labels: Mapping[str, str] | None = None,
    terms: str | Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each slope against alpha. The `n_labels` largest at the chosen alpha are named.

    `labels` and `terms` are as in `forest`.
    """
    canvas.require(path, Path, "jl.fit_path")
    fitted, alphas = path.fit._fitted, path.alphas
    is_slope = fitted.model.by_reported(
        np.arange(len(fitted.model.design.names)) >= fitted.model.intercept
    )
    coef, named = path.coef.loc[:, is_slope], Labels(fitted.model, labels)
    coef = coef.iloc[:, named.chosen(list(coef.columns), terms)]
    slopes, names = coef.to_numpy(), list(map(named.of, coef.columns))
    sizes = np.abs(slopes)
    order = np.lexsort([-sizes.max(axis=0), -sizes[alphas == path.alpha][0]])

    ax = _against_alpha(ax, alphas, "Coefficient")
    ax.axhline(0, color="0.55", linewidth=0.5)
    marker = "o" if len(alphas) == 1 else ""
    if len(rest := order[n_labels:]):
        ax.plot(alphas, slopes[:, rest], color="0.8", linewidth=0.7, marker=marker)
    entries = [
        (ax.plot(alphas, slopes[:, j], marker=marker)[0], canvas.literal(names[j], 24, lines=2))
        for j in order[:n_labels]
    ]
    if path.best_alpha is not None:
        entries.append((ax.axvline(path.alpha, **canvas.GUIDE), f"Chosen: {path.alpha:.3g}"))
    if entries:
        canvas.legend(ax, entries, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return ax


def cross_validation(path: Path, *, ax: Axes | None = None) -> Axes:
    """The held-out score against alpha, ± one standard error, with the two usual choices."""
    canvas.require(path, Path, "jl.fit_path")
    if path.best_alpha is None or path.alpha_1se is None:
        raise DataError("This path was not cross-validated. Give jl.fit_path a cv, such as cv=5.")
    mean, se = path.scores["mean"].to_numpy(), path.scores["se"].to_numpy()
    name = {"auc": "AUC", "brier": "Brier score"}.get(path.score, path.score.replace("_", " "))
    ax = _against_alpha(ax, path.alphas, f"Held-out {name} ± 1 s.e.")
    (line,) = ax.plot(path.alphas, mean, ".-")
    ax.fill_between(path.alphas, mean - se, mean + se, color=line.get_color(), alpha=0.2, lw=0)
    best = ax.axvline(path.best_alpha, **canvas.GUIDE)
    simplest = ax.axvline(path.alpha_1se, **canvas.GUIDE)
    simplest.set_linestyle(":")
    entries = [
        (best, f"Best: {path.best_alpha:.3g}"),
        (simplest, f"Within 1 s.e.: {path.alpha_1se:.3g}"),
    ]
    canvas.legend(ax, entries)
    return ax


def _against_alpha(ax: Axes | None, alphas: np.ndarray, ylabel: str) -> Axes:
    ax = canvas.axes(ax, (6.5, 4))
    ax.set(xscale="log", xlabel="Penalty strength alpha", ylabel=ylabel)
    if (decades := np.ptp(np.log10(alphas))) < 2:
        canvas.log_ticks(ax, decades)
    return ax
