"""Resamples drawn in JAX, as a count for each unit, on tiles of a few fixed lengths."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlogit.runtime.tiles import compiled, pad


class _Tile(NamedTuple):
    """The draws of several resamples in a row. Each picks one of a range of observations."""

    first: np.ndarray  # of that range, counted through the tile
    width: np.ndarray  # of that range: one number, or one for each draw
    unit: np.ndarray | None  # of each observation, counted likewise, unless each is a unit


class Sampler:
    """Draws with replacement, from each stratum, as many observations as it has."""

    def __init__(self, counts: np.ndarray, strata: np.ndarray | None, seed: int) -> None:
        """`counts` says how many observations each unit stands for."""
        self.n, self.n_units, self.length = int(counts.sum()), len(counts), 1 << 16
        while self.length < 2 * self.n:
            self.length *= 8
        self.per_tile = self.length // self.n
        self.key = np.random.SeedSequence(seed).generate_state(1, np.uint64)[0]

        def through_tile(values: np.ndarray | int, stride: int) -> np.ndarray:
            tile = np.full(self.length, -1, np.int32)  # the draws that are left over go nowhere
            starts = stride * np.arange(self.per_tile, dtype=np.int32)[:, None]
            np.add(starts, values, out=tile[: self.per_tile * self.n].reshape(-1, self.n))
            return pad(tile, self.length)

        if strata is None and self.n == self.n_units:
            self.tile = _Tile(through_tile(0, self.n), np.array(self.n, np.int32), None)
            return
        strata = np.zeros(len(counts), int) if strata is None else strata
        order, totals = np.argsort(strata, kind="stable"), np.bincount(strata, counts).astype(int)
        first, width = (
            np.repeat(values, totals) for values in (np.cumsum(totals) - totals, totals)
        )
        unit = through_tile(np.repeat(order, counts[order]), self.n_units)
        self.tile = _Tile(through_tile(first, self.n), through_tile(width, 0), unit)

    def counts(self, resamples: range) -> np.ndarray:
        """How often each unit occurs in each of the numbered resamples."""
        kernel, parts = compiled(_draw, self.tile, self.length), []
        for start in resamples[:: self.per_tile]:
            drawn = np.asarray(kernel(np.array([self.key, start * self.n], np.uint64)))
            parts.append(drawn[: min(self.per_tile, resamples.stop - start) * self.n_units])
        return np.concatenate(parts).reshape(-1, self.n_units)


def split_mix(key: Array, position: Array) -> Array:
    """Output number `position` of SplitMix64 (Steele, Lea and Flood, 2014).

    Like `jax.random` it can jump to any position, so a resample depends on neither its batch nor
    its device. On a CPU it is several times faster, and drawing is a large part of a bootstrap.
    """
    z = key + (position + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> 31)


def _draw(tile: _Tile, key_and_position: Array) -> Array:
    (key, position), length = key_and_position, len(tile.first)
    bits = split_mix(key, position + jnp.arange(length, dtype=jnp.uint64))
    width = jnp.asarray(tile.width).astype(jnp.uint64)
    # The top word of bits × width, which is uniform to within width / 2⁶⁴.
    picked = tile.first + (
        ((bits >> 32) * width + ((bits & 0xFFFFFFFF) * width >> 32)) >> 32
    ).astype(jnp.int32)
    if tile.unit is not None:
        picked = jnp.take(tile.unit, picked, mode="clip")
    # One observation is never drawn 256 times, and bytes keep a whole batch in the cache.
    zeros = jnp.zeros(length, jnp.uint8 if tile.unit is None else jnp.int32)
    return zeros.at[jnp.where(tile.first < 0, length, picked)].add(
        1, mode="drop", wrap_negative_indices=False
    )
