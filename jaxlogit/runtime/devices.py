"""Spreading arrays over devices, in one process or in several."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

T = TypeVar("T")


def shard(tree: T, devices: Sequence[Any], axis: int | None) -> T:
    """Give each device a share of one axis or, with None, a whole copy."""
    mesh = Mesh(np.array(devices), ("shares",))

    def place(values: Any) -> jax.Array:
        values = np.asarray(values)
        axes = [] if axis is None else [None] * (axis % values.ndim) + ["shares"]
        layout = NamedSharding(mesh, PartitionSpec(*axes))
        return jax.make_array_from_callback(values.shape, layout, values.__getitem__)

    return jax.tree.map(place, tree)


def fetch(tree: T) -> T:
    """NumPy copies of arrays, with the shares that other processes hold gathered in."""

    def to_host(values: Any) -> np.ndarray:
        if isinstance(values, jax.Array) and not values.is_fully_addressable:
            assert isinstance(values.sharding, NamedSharding)
            everywhere = NamedSharding(values.sharding.mesh, PartitionSpec())
            values = jax.jit(_unchanged, out_shardings=everywhere)(values)
        return np.asarray(values)

    return jax.tree.map(to_host, tree)


def _unchanged(values: jax.Array) -> jax.Array:
    return values
