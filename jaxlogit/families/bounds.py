"""Bounds on a formula's own terms.

The solver's coordinate for such a term may be any number, and the coefficient is a smooth function
of it. So z is no longer linear in that coordinate, which becomes a predictor of its own.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxlogit.core.parameters import Parameter
from jaxlogit.core.units.designs import SimilarUnits
from jaxlogit.families.layout import Layout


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
