"""Spline and polynomial bases. Each keeps what it learns from the fitted rows in `_state`.

`_counts` are those rows' frequency weights.
"""

from typing import Any

import numpy as np

from jaxlogit.data.formulas.summaries import Repeated
from jaxlogit.runtime.memory import require_memory

_MAX_DF, _MAX_DEGREE = 1000, 100
_ENTRY_BYTES = 3 * 8  # room for three float64 arrays as large as the basis


class SplineColumns(dict[Any, Any]):
    """Columns that add up to one, so that beside an intercept the first is left out."""

    spans_intercept = True


def require_sane_size(x: Any, df: Any = None, degree: Any = None) -> None:
    for name, size, most in (("df", df, _MAX_DF), ("degree", degree, _MAX_DEGREE)):
        if size is not None and not (size == int(size) and 0 <= size <= most):
            raise ValueError(f"{name} must be a whole number up to {most:,}; 3 to 5 is usual.")
    require_memory(_ENTRY_BYTES * len(x) * (df or degree or 1), "this basis", "Use fewer columns.")


def bs(
    x: Any,
    df: Any = None,
    knots: Any = None,
    degree: int = 3,
    include_intercept: bool = False,
    *bounds: Any,
    _counts: Any = None,
    **more: Any,
) -> Any:
    """formulaic's B-splines, extended past the boundary knots by default, as R's are."""
    from formulaic.transforms import basis_spline

    if not more["_state"]:
        require_sane_size(x, df, degree)
    if _counts is not None and knots is None and (n := (df or 0) - degree - include_intercept) > 0:
        df, knots = None, Repeated(x, _counts).quantile(np.arange(1, n + 1) / (n + 1)).tolist()
    more = {"extrapolation": "extend", **more}
    return basis_spline(x, df, knots, degree, include_intercept, *bounds, **more)


def poly(x: Any, degree: int = 1, raw: bool = False, *, _state: Any, _counts: Any = None) -> Any:
    """R's orthonormal polynomials, by their three-term recurrence."""
    x = np.asarray(x, np.float64)
    require_sane_size(x, degree=degree)
    if raw:
        return x[:, None] ** np.arange(1, degree + 1)
    means, norms = _state.setdefault("alpha", {}), _state.setdefault("norms2", {})
    if not means and degree >= len(np.unique(x)):
        raise ValueError("the degree must be less than the number of distinct values.")
    columns, before, column = {}, 0, np.ones_like(x)
    for k in range(degree + 1):
        if k not in norms:
            squares = column**2 * (1 if _counts is None else _counts)
            norms[k], means[k] = squares.sum(), squares @ x / squares.sum()
        columns[k] = column / np.sqrt(norms[k])
        step = (x - means.get(k, 0)) * column - norms[k] / norms.get(k - 1, 1) * before
        before, column = column, step
    return {k: column for k, column in columns.items() if k}


def cubic(name: str, x: Any, df: Any = None, *args: Any, _counts: Any = None, **more: Any) -> Any:
    """formulaic's `cr` or `cc`, which without constraints span the intercept but do not say so."""
    from formulaic.transforms import TRANSFORMS

    spline, state = TRANSFORMS[name], more["_state"]
    if not state:
        require_sane_size(x, df)
    if _counts is not None and str(more.get("constraints")) == "center":
        free = spline(x, df and df + 1, *args, **more | {"constraints": None, "_state": {}})
        more["constraints"] = np.array([[Repeated(c, _counts).mean() for c in free.values()]])
    columns = spline(x, df, *args, **more)
    return SplineColumns(columns) if state.get("constraints") is None else columns


def ns(
    x: Any,
    df: int | None = None,
    knots: Any = None,
    intercept: bool = False,
    Boundary_knots: Any = None,
    *,
    _state: Any,
    _counts: Any = None,
) -> dict[int, np.ndarray]:
    """R's natural cubic spline, column for column: linear beyond the boundary knots."""
    from scipy.interpolate import BSpline

    x = np.asarray(x, np.float64)
    if not _state:
        require_sane_size(x, df)
        _state["knots"] = natural_knots(Repeated(x, _counts), df, knots, intercept, Boundary_knots)
    low, *_, high = _state["knots"]
    padded = np.pad(_state["knots"], 3, mode="edge")
    splines = BSpline(padded, np.eye(len(padded) - 4)[:, not intercept :], 3)
    inside = np.clip(x, low, high)
    basis = splines(inside) + (x - inside)[:, None] * splines(inside, 1)
    # The combinations with no curvature at either end.
    natural = np.linalg.qr(splines([low, high], 2).T, mode="complete")[0][:, 2:]
    return (SplineColumns if intercept else dict)(enumerate((basis @ natural).T, 1))


def natural_knots(rows: Repeated, df: Any, knots: Any, intercept: bool, boundary: Any) -> Any:
    x = rows.values
    low, high = (x.min(), x.max()) if boundary is None else sorted(boundary)
    if knots is not None and df is not None:
        raise ValueError("give df or knots, not both.")
    if df is not None:
        if df < 1 + intercept:
            raise ValueError(f"df must be at least {1 + intercept}.")
        inside = Repeated(np.where((low <= x) & (x <= high), x, np.nan), rows.counts)
        knots = inside.quantile(np.linspace(0, 1, df + 1 - intercept)[1:-1])
        for end in (low, high):  # R moves a knot off the boundary, an eighth of the way to the next
            if (tied := knots == end).any() and not tied.all():
                knots[tied] += (min(knots[~tied], key=lambda knot: abs(knot - end)) - end) / 8
    inner = np.sort(np.ravel([] if knots is None else knots))
    if not (low < high and np.all((low < inner) & (inner < high))):
        raise ValueError("the knots must lie inside the range of values. Lower df, or give knots.")
    return [float(knot) for knot in (low, *inner, high)]
