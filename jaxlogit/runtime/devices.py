"""Which device works, and spreading arrays over devices, in one process or in several."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

T = TypeVar("T")

_users_device: ContextVar[Any] = ContextVar("users_device", default=None)


@contextmanager
def pinned_to_host() -> Iterator[None]:
    """Tiles run on a CPU, since each would cost more to send to a GPU than to compute.

    Work that is worth sending asks for the `chosen_accelerator`.
    """
    device = _default_device()
    if device.platform == "cpu" or (host := _host()) is None:
        yield
        return
    token = _users_device.set(device)
    try:
        with jax.default_device(host):
            yield
    finally:
        _users_device.reset(token)


def chosen_accelerator() -> Any:
    """The one that the user's own JAX code would run on, or None if that is a CPU."""
    device = _users_device.get() or _default_device()
    return None if device.platform == "cpu" else device


def _default_device() -> Any:
    chosen = jax.default_device.value  # a device, the name of a platform, or None
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def _host() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves it out
        return None


def shard(tree: T, devices: Sequence[Any], axis: int | None) -> T:
    """Give each device a share of one axis or, with None, a whole copy."""
    mesh = _mesh(devices)

    def place(values: Any) -> jax.Array:
        values = np.asarray(values)
        axes = [] if axis is None else [None] * (axis % values.ndim) + ["shares"]
        layout = NamedSharding(mesh, PartitionSpec(*axes))
        return jax.make_array_from_callback(values.shape, layout, values.__getitem__)

    return jax.tree.map(place, tree)


def in_shares(function: Callable[[Any, Any], T], devices: Sequence[Any]) -> Callable[[Any, Any], T]:
    """`function(whole, share)` on each device, for its share of the first axis."""
    whole, shares, mesh = PartitionSpec(), PartitionSpec("shares"), _mesh(devices)
    return jax.shard_map(
        function, mesh=mesh, in_specs=(whole, shares), out_specs=shares, check_vma=False
    )


def _mesh(devices: Sequence[Any]) -> Mesh:
    return Mesh(np.array(devices), ("shares",))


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
