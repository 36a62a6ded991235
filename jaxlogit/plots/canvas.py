"""What every plot shares: its axes, its legend, and text that is drawn as it was written."""

from __future__ import annotations

import importlib
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlogit.errors import DataError
from jaxlogit.reports.report import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

GUIDE: dict[str, Any] = {"color": "0.55", "linewidth": 1, "linestyle": "--", "zorder": 1}
RUG_HEIGHT = 0.03  # a share of the axes
_MOST_MARKS = 500


def axes(ax: Axes | None, size: tuple[float, float] = (6, 4)) -> Axes:
    if ax is not None:
        return ax
    return _load("matplotlib.pyplot").subplots(figsize=size, layout="constrained")[1]


def _load(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "matplotlib":
            raise
        raise ModuleNotFoundError(
            "Plots need matplotlib. Install it with: pip install matplotlib", name="matplotlib"
        ) from error


def require(value: Any, kind: Any, source: str) -> None:
    if not isinstance(value, kind):
        raise DataError(f"This plot needs the result of {source}, not {type(value).__name__}.")


def literal(name: Any, width: int = 40, lines: int = 3) -> str:
    """A user's name, wrapped, and escaped so that matplotlib does not read $…$ as mathematics."""
    # Control characters are not allowed in an SVG file.
    text = printable(": ".join(map(str, name)) if isinstance(name, tuple) else str(name))
    if len(text) > width * lines:  # the end is what tells one level of a category from another
        half = width * lines // 2
        text = f"{text[: half - 1]}…{text[-half:]}"
    if len(text) > width:
        text = textwrap.fill(text, width)
    return text.replace("$", r"\$") if _load("matplotlib").rcParams["text.parse_math"] else text


def legend(ax: Axes, entries: Sequence[tuple[Any, str]], **options: Any) -> None:
    """Add (artist, text) pairs to the legend, keeping those that it has."""
    if old := ax.get_legend():
        texts = [text.get_text() for text in old.get_texts()]
        entries = [*zip(old.legend_handles, texts, strict=True), *entries]
    artists: list[Any] = [artist for artist, _ in entries]
    # The texts go in afterwards, since matplotlib hides a label that starts with an underscore.
    new = ax.legend(artists, ["-"] * len(artists), fontsize="small", **options)
    for shown, (_, text) in zip(new.get_texts(), entries, strict=True):
        shown.set_text(text)


def rug(ax: Axes, values: np.ndarray, weights: np.ndarray, span: np.ndarray) -> None:
    """A mark on the x axis at each row's value within `span`, to show where a curve has data."""
    values = np.sort(values[(weights > 0) & (values >= span.min()) & (values <= span.max())])
    if len(marks := np.unique(values)) > _MOST_MARKS:
        # Evenly spaced ranks keep the density. One mark for each stretch keeps lone outliers.
        stretch = np.round(_MOST_MARKS * (values - values[0]) / np.ptp(values))
        lone = values[np.unique(stretch, return_index=True)[1]]
        marks = np.union1d(values[:: len(values) // _MOST_MARKS], lone)
    style: dict[str, Any] = {"color": "0.2", "linewidth": 0.6, "alpha": 0.4, "gid": "rug"}
    ax.vlines(marks, 0, RUG_HEIGHT, transform=ax.get_xaxis_transform(), **style)


def log_ticks(ax: Axes, decades: float, along: str = "x") -> None:
    """Plain numbers along a logarithmic axis. Over a short span, matplotlib's own collide."""
    from matplotlib import ticker

    axis = ax.xaxis if along == "x" else ax.yaxis
    if decades < 0.8:  # with these steps, a ratio of 1 gets a tick
        axis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
    elif decades < 3.2:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    else:
        axis.set_major_locator(ticker.LogLocator(numticks=8))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(ticker.NullLocator())


def percent(level: float) -> str:
    return f"{100 * level:g}%"
