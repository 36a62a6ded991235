"""Resamples drawn on the device, as a count for each row."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array


class Urn(NamedTuple):
    """`n` tickets, of which `n` are drawn with replacement. The arrays are padded beyond `n`."""

    n: Array
    owner: Array | None = None  # the unit that holds each ticket, if not one ticket each
    first: Array | None = None  # for each draw, the range of tickets in its stratum
    width: Array | None = None


def split_mix(key: Array, position: Array) -> Array:
    """Output number `position` of SplitMix64 (Steele, Lea and Flood, 2014).

    Like `jax.random` it can jump to any position, so a resample depends on neither its batch nor
    its device. On a CPU it is several times faster, and drawing is a large part of a bootstrap.
    """
    z = key + (position + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> 31)


@functools.partial(jax.jit, static_argnames=("n_draws", "n_units"))
def draw_counts(key: Array, resamples: Array, urn: Urn, n_draws: int, n_units: int) -> Array:
    """How often each unit occurs in each of the numbered `resamples`. It needs 64-bit types."""
    draws = jnp.arange(n_draws, dtype=jnp.uint64)
    n = jnp.asarray(urn.n, jnp.uint64)
    width = n if urn.width is None else urn.width.astype(jnp.uint64)

    # One ticket is never drawn 256 times, and bytes keep a whole batch in the cache.
    dtype = jnp.uint8 if urn.owner is None else jnp.int32

    def one(resample: Array) -> Array:
        bits = split_mix(key, resample.astype(jnp.uint64) * n + draws)
        # The top word of bits × width, which is uniform to within width / 2⁶⁴.
        ticket = (((bits >> 32) * width + ((bits & 0xFFFFFFFF) * width >> 32)) >> 32).astype(
            jnp.int32
        )
        ticket = ticket if urn.first is None else ticket + urn.first
        unit = ticket if urn.owner is None else urn.owner[ticket]
        real = (draws < n).astype(dtype)
        return jnp.zeros(n_units, dtype).at[unit].add(real, mode="promise_in_bounds")

    # A CPU scatters fastest into one resample at a time, which stays in its cache.
    return (
        jax.lax.map(one, resamples) if jax.default_backend() == "cpu" else jax.vmap(one)(resamples)
    )
