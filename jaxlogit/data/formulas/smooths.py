"""The columns of s(x): a natural cubic spline, split into a straight line and its wiggles.

The wiggles are scaled so that the sum of their squared coefficients is proportional to ∫f''(x)²dx.
The usual penalty on a spline is then a normal prior, with one scale for all of them. Knots and
centring are those of mgcv's bs="cr" (Wood, 2017, Generalized Additive Models, section 5.3.1).
"""

from typing import Any

import numpy as np

from jaxlogit.data.formulas.splines import require_sane_size
from jaxlogit.errors import DataError

_MOST_KNOTS = 100
_RUN = 2**14  # rows at a time, so that they stay in the processor's cache
# A wiggle with this share of the roughest one's penalty is left free, as in mgcv. Only the long
# tail of a very skewed x has any, and their prior would flatten the curve everywhere else.
_NEGLIGIBLE = np.finfo(float).eps ** 0.66


def s(
    x: Any,
    *others: Any,
    k: Any = 10,
    bs: str = "cr",
    _state: Any,
    _counts: Any = None,
    **options: Any,
) -> dict[Any, np.ndarray]:
    """With `k` knots, or one at each value if the values are fewer."""
    if others or options or bs != "cr":
        raise DataError(
            "s() takes one column and k=, as in s(x, k=10), and is always mgcv's bs='cr'. For a "
            "curve that differs by group or has fixed df, use ns(), as in ns(x, df=4) * group."
        )
    if np.ndim(x) != 1 or np.asarray(x).dtype.kind not in "biuf":
        raise DataError(
            "s() needs a column of numbers. Convert dates to numbers first, and for groups, "
            "write (1 | group)."
        )
    x = np.asarray(x, np.float64)
    if not _state:
        finite = np.isfinite(x)  # other rows are refused by name when the columns are computed
        _state.update(_learned(x[finite], k, None if _counts is None else _counts[finite]))
        return {}  # the call that learns has no use for the columns
    wiggles = np.empty((_state["wiggles"].shape[1], len(x)))
    for rows in _runs(x):
        wiggles[:, rows] = (_interpolation(x[rows], _state["knots"]) @ _state["wiggles"]).T
    names = [f"free {j + 1}" if j < _state["n_free"] else j + 1 for j in range(len(wiggles))]
    return {"linear": x - _state["mean"], **dict(zip(names, wiggles, strict=True))}


def _learned(x: np.ndarray, k: Any, counts: np.ndarray | None) -> dict[str, Any]:
    if k not in range(3, _MOST_KNOTS + 1):
        raise DataError(f"In s(), k must be a whole number from 3 to {_MOST_KNOTS}, not {k!r}.")
    require_sane_size(x, k)
    distinct = np.unique(x)
    if len(distinct) < 3:
        raise DataError("s() needs three or more distinct finite values. Use the column itself.")
    knots = np.quantile(distinct, np.linspace(0, 1, min(int(k), len(distinct))))
    shares = np.full(len(x), 1 / len(x)) if counts is None else counts / counts.sum()
    mean = knots[0] + shares @ (x - knots[0])

    # A spline is known by its values at the knots. Wiggles have a mean of zero, and no straight
    # part. Those conditions complete a root of the penalty to a square matrix.
    curvatures, root = _roughness(knots)
    with_curvatures = np.vstack([np.eye(len(knots)), curvatures])
    means = sum(shares[rows] @ _interpolation(x[rows], knots) for rows in _runs(x))
    conditions = np.vstack([means @ with_curvatures, (knots - mean) / np.ptp(knots), root])
    wiggles = np.linalg.inv(conditions)[:, 2:]

    # Turning them leaves the penalty as it is. This puts the smoothest first, with a size of 1.
    axes, sizes, _ = np.linalg.svd(wiggles, full_matrices=False)
    wiggles = axes * np.copysign(sizes / sizes[0] * len(knots) ** 0.5, axes[0])
    n_free = int(np.sum(sizes[-1] ** 2 < _NEGLIGIBLE * sizes**2))
    return {"knots": knots, "mean": mean, "wiggles": with_curvatures @ wiggles, "n_free": n_free}


def _roughness(knots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As matrices that act on the values at the knots: f'' there, and a root of ∫f''²."""
    gaps = np.diff(knots) / np.ptp(knots)
    bends = np.diff(np.diff(np.eye(len(knots)), axis=0) / gaps[:, None], axis=0)
    overlaps = np.diag(gaps[:-1] + gaps[1:]) / 3
    overlaps += (np.diag(gaps[1:-1], 1) + np.diag(gaps[1:-1], -1)) / 6
    curvatures = np.pad(np.linalg.solve(overlaps, bends), [(1, 1), (0, 0)])
    return curvatures, np.linalg.solve(np.linalg.cholesky(overlaps), bends)


def _runs(x: np.ndarray) -> list[slice]:
    return [slice(start, start + _RUN) for start in range(0, len(x), _RUN)]


def _interpolation(x: np.ndarray, knots: np.ndarray) -> Any:
    """The sparse matrix from f and then f'' at the knots to f(x), which is straight beyond them."""
    from scipy.sparse import csr_array

    k, left = len(knots), np.searchsorted(knots[1:-1], x)
    gap = np.diff(knots)[left]
    along, bend = (x - knots[left]) / gap, (gap / np.ptp(knots)) ** 2 / 6
    inside = np.clip(along, 0, 1)
    outside = 1 - inside
    weights = [
        1 - along,
        along,
        bend * (outside * outside * outside - (1 - along)),
        bend * (inside * inside * inside - along),
    ]
    places, starts = left[:, None] + [0, 1, k, k + 1], 4 * np.arange(len(x) + 1)
    return csr_array((np.column_stack(weights).ravel(), places.ravel(), starts), (len(x), 2 * k))
