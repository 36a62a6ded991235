"""A loss's further parameters, and the coordinates that keep a bounded one inside its bounds."""

import math
from dataclasses import dataclass

import numpy as np

from jaxlogit.core.control import Array, namespace
from jaxlogit.errors import DataError


@dataclass(frozen=True)
class Parameter:
    """One unknown number of a loss, which takes it by keyword. None leaves a side unbounded.

    >>> Parameter(0.02, bounds=(0, None))
    Parameter(init=0.02, bounds=(0.0, inf))
    """

    init: float = 0.0
    bounds: tuple[float, float] = (-math.inf, math.inf)

    def __post_init__(self) -> None:
        try:
            init, (lower, upper) = float(self.init), self.bounds or (None, None)
            lower = -math.inf if lower is None else float(lower)
            upper = math.inf if upper is None else float(upper)
        except (TypeError, ValueError):
            init = lower = upper = math.nan
        if not (lower <= init <= upper and lower < upper and math.isfinite(init)):
            raise DataError(
                "A Parameter needs a starting number within its bounds (lower, upper), as in "
                f"Parameter(0.02, bounds=(0, 0.5)), not {self.init!r} and {self.bounds!r}."
            )
        object.__setattr__(self, "init", init)
        object.__setattr__(self, "bounds", (lower, upper))

    @property
    def is_bounded(self) -> bool:
        return any(map(math.isfinite, self.bounds))

    def natural(self, free: Array) -> Array:
        """The value, from a coordinate that may be any number.

        A square reaches its bound, where a logarithm would run off to infinity. So an estimate on
        the bound is an ordinary minimum for Newton's method.
        """
        (lower, upper), (origin, unit) = self.bounds, self._ruler
        if not self.is_bounded:
            return unit * free
        return (
            origin
            + unit * (namespace(free).sin(free) if math.isfinite(upper - lower) else free) ** 2
        )

    def free(self, natural: Array, margin: float = 0.0) -> Array:
        """The inverse. A bound is a stationary point, so a start needs some `margin` from it."""
        (lower, upper), (origin, unit) = self.bounds, self._ruler
        if not self.is_bounded:
            return natural / unit
        xp = namespace(natural)
        root = xp.sqrt(xp.maximum((natural - origin) / unit, 0))
        if math.isfinite(upper - lower):
            return xp.clip(xp.arcsin(xp.minimum(root, 1)), margin, np.pi / 2 - margin)
        return xp.maximum(root, margin)

    @property
    def _ruler(self) -> tuple[float, float]:
        lower, upper = self.bounds
        if math.isfinite(upper - lower):
            return lower, upper - lower
        if not self.is_bounded:
            return 0.0, max(abs(self.init), 1.0)
        origin, sign = (lower, 1.0) if math.isfinite(lower) else (upper, -1.0)
        return origin, self.init - origin or sign
