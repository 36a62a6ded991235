"""A loss's further parameters, and the coordinates that keep a bounded one inside its bounds."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlogit.core.control import Array, namespace
from jaxlogit.errors import DataError


@dataclass(frozen=True)
class Parameter:
    """An unknown number, vector or matrix of a loss, which takes it by keyword.

    It has the shape of `init`. A bound is one number, an array for the entries, or None for none.

    >>> Parameter(0.02, bounds=(0, None))
    Parameter(init=0.02, bounds=(0.0, inf))
    >>> Parameter([-1, 1]).names("cuts")
    ('cuts[0]', 'cuts[1]')
    """

    init: Any = 0.0
    bounds: tuple[Any, Any] = (-math.inf, math.inf)

    def __post_init__(self) -> None:
        try:
            init = np.asarray(self.init, float)
            lower, upper = (None, None) if self.bounds is None else self.bounds
            lower = np.asarray(-math.inf if lower is None else lower, float)
            upper = np.asarray(math.inf if upper is None else upper, float)
            is_inside = (lower <= init) & (init <= upper) & (lower < upper) & np.isfinite(init)
            is_valid = init.size and is_inside.shape == init.shape and is_inside.all()
        except (TypeError, ValueError):
            init = lower = upper = np.zeros(())
            is_valid = False
        if not is_valid:
            raise DataError(
                "A Parameter needs a starting number or array within its bounds, as in "
                f"Parameter(0.02, bounds=(0, 0.5)), not {self.init!r} and {self.bounds!r}."
            )
        object.__setattr__(self, "init", _hashable(init))
        object.__setattr__(self, "bounds", (_hashable(lower), _hashable(upper)))

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self.init)

    def names(self, name: str) -> tuple[str, ...]:
        """Of its entries, row after row."""
        places = (",".join(map(str, place)) for place in np.ndindex(self.shape))
        return tuple(f"{name}[{place}]" if place else name for place in places)

    @functools.cached_property
    def entries(self) -> tuple["Parameter", ...]:
        """Each as a single number, which is what the methods below are for."""
        if not self.shape:
            return (self,)
        each = np.broadcast(self.init, *self.bounds)
        return tuple(Parameter(init, (lower, upper)) for init, lower, upper in each)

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


def _hashable(values: np.ndarray) -> Any:
    return tuple(map(_hashable, values)) if values.ndim else float(values)
