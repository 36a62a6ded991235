"""Bounds on a formula's own terms.

The solver's coordinate for such a term may be any number, and the coefficient is a smooth function
of it. So z is no longer linear in that coordinate, which becomes a predictor of its own.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxlogit.core.control import Array
from jaxlogit.core.parameters import Parameter
from jaxlogit.core.units.designs import SimilarUnits
from jaxlogit.errors import DataError
from jaxlogit.families.layout import Layout

# A column's mean, in its standard deviations. At 100 a fit takes 40 steps, and at 300 some refits
# seem to be separated.
_FURTHEST = 100


@dataclass(frozen=True)
class BoundedTerm(Parameter):
    """At `init`, a step of 1 in its coordinate moves z by about 1, however wide the bounds are."""

    stretch: float = 1.0

    @classmethod
    def of(cls, term: str, bounds: Any, column: np.ndarray) -> "BoundedTerm":
        try:
            lower, upper = bounds
            lower = -np.inf if lower is None else float(lower)
            upper = np.inf if upper is None else float(upper)
        except (TypeError, ValueError):
            lower = upper = np.nan
        if not lower < upper:
            raise DataError(
                f"bounds[{term!r}] must be (lower, upper), as in (0, None), not {bounds!r}. For "
                "one value, use fixed=."
            )
        mean, sd = column.mean(), column.std() if np.ptp(column) else 0
        if abs(mean) > _FURTHEST * sd > 0:
            raise DataError(
                f"The solver cannot centre a bounded term, and {term!r} is far from zero. "
                f"Subtract a number near its mean, {mean:.6g}, which changes only the intercept."
            )
        unit = min(2 ** -np.round(np.log2(sd or 1)), (upper - lower) / 2)
        init = np.clip(0, lower + unit, upper - unit)
        gaps = [gap for gap in (init - lower, upper - init) if gap < np.inf] or [unit]
        return cls(init, (lower, upper), float(unit / np.sqrt(gaps[0] * gaps[-1])))

    def natural(self, free: Array) -> Array:
        return super().natural(self.stretch * free)

    def free(self, natural: Array, margin: float = 0.0) -> Array:
        return super().free(natural, self.stretch * margin) / self.stretch


def with_bounds(layout: Layout, terms: Sequence[tuple[str, Parameter]]) -> Layout:
    """Their columns leave the segments, since a mixture of columns would have other bounds."""
    places = np.array([layout.names.index(name) for name, _ in terms])
    return replace(
        layout,
        segments=[own[~np.isin(own, layout.columns[places])] for own in layout.segments],
        bounded=np.concatenate([places, layout.bounded]),
        bounds=np.vstack([[term.bounds for _, term in terms], layout.bounds]),
        is_table=False,
    )


def in_free_coordinates(
    run: SimilarUnits, places: np.ndarray, terms: tuple[Parameter, ...]
) -> SimilarUnits:
    """The same units, with the columns of those coefficients moved from the Jacobian to y."""
    own, (K, P, n) = np.searchsorted(run.places, places), run.jacobian.shape
    jacobian = np.concatenate([run.jacobian, np.zeros((len(own), P, n))])
    jacobian[:K, own] = 0
    jacobian[K + np.arange(len(own)), own] = 1
    return run._replace(
        loss=Partial(_with_terms_added(terms), run.loss),
        jacobian=jacobian,
        y=np.vstack([run.y, run.jacobian[:, own].reshape(-1, n)]),
        offset=np.vstack([run.offset, np.zeros((len(own), n))]),
    )


@functools.lru_cache(64)
def _with_terms_added(terms: tuple[Parameter, ...]) -> Callable:
    def solving(loss: Partial, z: jax.Array, y: jax.Array) -> jax.Array:
        z, free = jnp.split(z, [len(z) - len(terms)])
        y, columns = jnp.split(y, [len(y) - len(z) * len(terms)])
        return loss(z + columns.reshape(len(z), -1) @ each_natural(terms)(free), y)

    return solving


@functools.lru_cache(64)
def each_natural(parameters: tuple[Parameter, ...]) -> Callable:
    return lambda free: jnp.stack([p.natural(free[i]) for i, p in enumerate(parameters)])
