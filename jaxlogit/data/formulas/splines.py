"""Spline and polynomial bases. Each keeps what it learns from the fitted rows in `_state`."""

from typing import Any

import numpy as np

from jaxlogit.runtime.memory import require_memory

_MAX_DF, _MAX_DEGREE = 1000, 100


class Basis(dict[Any, Any]):
    """Columns that add up to one, so that beside an intercept the first is left out."""

    spans_intercept = True


def require_sane_size(x: Any, df: Any = None, degree: Any = None) -> None:
    for name, size, most in (("df", df, _MAX_DF), ("degree", degree, _MAX_DEGREE)):
        if size is not None and not (size == int(size) and 0 <= size <= most):
            raise ValueError(f"{name} must be a whole number up to {most:,}; 3 to 5 is usual.")
    require_memory(24 * len(x) * (df or degree or 1), "this basis", "Use fewer columns.")


def bs(x: Any, df: Any = None, knots: Any = None, degree: int = 3, *args: Any, **more: Any) -> Any:
    """formulaic's B-splines, extended past the boundary knots by default, as R's are."""
    from formulaic.transforms import basis_spline

    if not more.get("_state"):
        require_sane_size(x, df, degree)
    return basis_spline(x, df, knots, degree, *args, **{"extrapolation": "extend", **more})


def poly(x: Any, degree: int = 1, *args: Any, **more: Any) -> Any:
    from formulaic.transforms import poly

    if not more.get("_state"):
        require_sane_size(x, degree=degree)
    return poly(x, degree, *args, **more)


def cubic(name: str, x: Any, df: Any = None, *args: Any, _state: Any = None, **more: Any) -> Any:
    """formulaic's `cr` or `cc`, which without constraints span the intercept but do not say so."""
    from formulaic.transforms import TRANSFORMS

    state = {} if _state is None else _state
    if not state:
        require_sane_size(x, df)
    columns = TRANSFORMS[name](x, df, *args, _state=state, **more)
    return Basis(columns) if state.get("constraints") is None else columns


def ns(
    x: Any,
    df: int | None = None,
    knots: Any = None,
    intercept: bool = False,
    Boundary_knots: Any = None,
    _state: Any = None,
) -> dict[int, np.ndarray]:
    """R's natural cubic spline, column for column: linear beyond the boundary knots."""
    from scipy.interpolate import BSpline

    x, state = np.asarray(x, np.float64), {} if _state is None else _state
    if not state:
        require_sane_size(x, df)
        state["knots"] = _natural_knots(x, df, knots, intercept, Boundary_knots)
    low, *_, high = state["knots"]
    padded = np.pad(state["knots"], 3, mode="edge")
    splines = BSpline(padded, np.eye(len(padded) - 4)[:, not intercept :], 3)
    inside = np.clip(x, low, high)
    basis = splines(inside) + (x - inside)[:, None] * splines(inside, 1)
    # The combinations with no curvature at either end.
    natural = np.linalg.qr(splines([low, high], 2).T, mode="complete")[0][:, 2:]
    return (Basis if intercept else dict)(enumerate((basis @ natural).T, 1))


def _natural_knots(x: Any, df: Any, knots: Any, intercept: bool, boundary: Any) -> list[float]:
    low, high = (x.min(), x.max()) if boundary is None else sorted(boundary)
    if knots is not None and df is not None:
        raise ValueError("give df or knots, not both.")
    if df is not None:
        if df < 1 + intercept:
            raise ValueError(f"df must be at least {1 + intercept}.")
        knots = np.quantile(x[(low <= x) & (x <= high)], np.linspace(0, 1, df + 1 - intercept))
        knots = knots[1:-1]
        for end in (low, high):  # R moves a knot off the boundary, an eighth of the way to the next
            if (tied := knots == end).any() and not tied.all():
                knots[tied] += (min(knots[~tied], key=lambda knot: abs(knot - end)) - end) / 8
    inner = np.sort(np.ravel([] if knots is None else knots))
    if not (low < high and np.all((low < inner) & (inner < high))):
        raise ValueError("the knots must lie inside the range of values. Lower df, or give knots.")
    return [float(knot) for knot in (low, *inner, high)]
