"""Spreading the leading axis of arrays over devices, in one process or in several."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

T = TypeVar("T")


def shard(tree: T, devices: Sequence[Any], split: bool = True) -> T:
    """Give each device a share of the leading axis or, with `split=False`, a whole copy."""
    spec = PartitionSpec("shares") if split else PartitionSpec()
    layout = NamedSharding(Mesh(np.array(devices), ("shares",)), spec)

    def place(values: Any) -> jax.Array:
        values = np.asarray(values)
        return jax.make_array_from_callback(values.shape, layout, values.__getitem__)

    return jax.tree.map(place, tree)


def fetch(tree: T) -> T:
    """NumPy copies of arrays, with the shares that other processes hold gathered in."""

    several = jax.distributed.is_initialized()

    def to_host(values: Any) -> np.ndarray:
        if several and isinstance(values, jax.Array) and not values.is_fully_addressable:
            assert isinstance(values.sharding, NamedSharding)
            everywhere = NamedSharding(values.sharding.mesh, PartitionSpec())
            values = jax.jit(lambda a: a, out_shardings=everywhere)(values)
        return np.asarray(values)

    return jax.tree.map(to_host, tree)
