"""The functions that a formula can call: formulaic's, NumPy as `np`, and `lower`."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from formulaic.transforms import TRANSFORMS, basis_spline, stateful_transform

from jaxlogit.data.levels import lower


class Category(NamedTuple):
    """What `C(...)` returns. Coding waits until the levels of all rows are known."""

    data: Any
    contrasts: Any = None
    levels: Iterable[Any] | None = None
    spans_intercept: bool = True


@stateful_transform
def _bs(x: Any, *args: Any, _state: Any = None, **options: Any) -> Any:
    """formulaic's B-splines, extended past the boundary knots by default, as R's are."""
    return basis_spline(x, *args, _state=_state, **{"extrapolation": "extend", **options})


# Rows must be coded one by one from their own values, which rules out lag. Hashing would hide
# unseen levels, and Q("name") is resolved with the other names before any evaluation.
_LEFT_OUT = ("lag", "hashed", "Q")

FUNCTIONS: dict[str, Any] = {
    **{name: function for name, function in TRANSFORMS.items() if name not in _LEFT_OUT},
    "C": Category,
    "bs": _bs,
    "exp10": lambda x: np.power(10.0, x),  # formulaic's has base and power swapped
    "lower": lower,
    **{f.__name__: f for f in (abs, bool, float, int, len, list, max, min, range, round, str, sum)},
}
