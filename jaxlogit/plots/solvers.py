"""How fast solvers converge."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from jaxlogit.core import Trace
from jaxlogit.errors import DataError
from jaxlogit.plots import canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def convergence(
    traces: Mapping[str, Trace], *, minimum: float | None = None, ax: Axes | None = None
) -> Axes:
    """The loss above its minimum at each step, for named results of `jl.core.trace`.

    `minimum` is by default the lowest loss in any trace, so one of them should have converged.
    Gaps within rounding error are drawn at that error.
    """
    if not isinstance(traces, Mapping) or not traces:
        raise DataError('Name each trace, as in {"Newton": jl.core.trace(X, y, steps=10)}.')
    for trace in traces.values():
        canvas.require(trace, Trace, "jl.core.trace")
    losses = {name: np.asarray(trace.loss) for name, trace in traces.items()}
    finite = np.concatenate([loss[np.isfinite(loss)] for loss in losses.values()])
    if not finite.size:
        raise DataError("No trace has a finite loss at any step.")
    lowest = float(finite.min() if minimum is None else minimum)

    ax, entries = canvas.axes(ax, (7, 4)), []
    for name, loss in losses.items():
        rounding = float(np.finfo(loss.dtype).eps) * (
            abs(lowest) or float(np.abs(finite).min()) or 1
        )
        gap = np.where(np.isfinite(loss), np.maximum(loss.astype(float) - lowest, rounding), np.nan)
        (line,) = ax.plot(gap, marker="." if len(gap) <= 30 else "")
        entries.append(
            (line, canvas.literal(name, 24) + (" (diverged)" if np.isnan(gap[-1]) else ""))
        )
    ax.set(yscale="log", xlabel="Step", ylabel="Loss above the minimum")
    if max(map(len, losses.values())) > 50:  # or Newton's few steps would hug the axis
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)
        ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.set_xlim(left=0)
    canvas.legend(ax, entries, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return ax
