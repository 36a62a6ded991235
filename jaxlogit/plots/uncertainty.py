"""A bootstrap's histogram."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxlogit.api.bootstrap import Bootstrap
from jaxlogit.errors import DataError
from jaxlogit.plots import canvas
from jaxlogit.reports.labels import Labels
from jaxlogit.reports.summary import method_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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
    interval = f"{canvas.percent(level)} {method_name(method or bootstrap._source.default)}"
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


def _number(value: float) -> str:
    if np.isnan(value):
        return "unknown"
    text = f"{value:#.3g}".rstrip(".") if value else "0"
    return text.replace("inf", "∞").replace("-", "−")
