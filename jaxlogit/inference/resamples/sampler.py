"""Resamples drawn in JAX, on the host or on a device, as a weight for each row.

Picking n observations one by one would take half as long as the refit. So each first gets a
Poisson count with a mean just under 1, and only the few that are then missing are picked.
Independent Poisson counts are multinomial given their total, and so the result is too.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import pdtrc

from jaxlogit.core.control import Array, namespace
from jaxlogit.fitting.reweighting import Tiling
from jaxlogit.runtime.tiles import compiled, pad

_SHORTFALL = 6.5  # standard deviations. The Poisson counts add up to over n once in 10¹¹ resamples
_LARGEST_COUNT = 11  # a larger Poisson count has a chance below 1e-9


class _Urn(NamedTuple):
    """The observations, in the order of their strata."""

    keys: Array  # of the picks, and of the Poisson counts
    tails: Array  # the chance that a Poisson count exceeds 0, 1, 2 and so on, out of 2³¹
    first: Array  # for each pick, or for all: the first observation of its stratum
    width: Array  # and how many that stratum has


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sampler:
    """Draws with replacement, from each stratum, as many observations as it has."""

    urn: _Urn
    n_observations: int = field(metadata={"static": True})
    ends: Array  # how many observations the units so far stand for. None if each is one
    places: Array  # of each row's unit, in that order. None if each row is its own, in its place
    copy_weights: Array  # what one observation adds to the weight of each row. None for 1

    @classmethod
    def of(
        cls,
        counts: np.ndarray,
        strata: np.ndarray | None,
        unit: np.ndarray | None,
        copy_weights: np.ndarray,
        seed: int,
        picks_all: bool,
    ) -> "Sampler":
        """`counts` and `strata` are those of the units, and `unit` is each row's."""
        n, sizes, repeats = int(counts.sum()), np.array([counts.sum()]), 1
        if strata is not None:
            order = np.argsort(strata, kind="stable")
            sizes = repeats = np.bincount(strata, counts).astype(int)
            counts, unit = counts[order], np.argsort(order)[slice(None) if unit is None else unit]
        mean = 0 if picks_all or len(sizes) > 1 else max(1 - _SHORTFALL / math.sqrt(n), 0)
        urn = _Urn(
            np.random.SeedSequence(seed).generate_state(2, np.uint64),
            np.round(pdtrc(np.arange(_LARGEST_COUNT), mean) * 2**31).astype(np.uint32),
            *(np.repeat(a, repeats).astype(np.uint32) for a in (np.cumsum(sizes) - sizes, sizes)),
        )
        ends = None if np.all(counts == 1) else np.cumsum(counts)
        return cls(urn, n, ends, unit, None if np.all(copy_weights == 1) else copy_weights)

    def weights(self, resamples: Array) -> Array:
        """For the numbered resamples. Given traced numbers, it draws inside that program."""
        n = self.n_observations
        if isinstance(resamples, jax.Array):
            tiling = Tiling.for_device(len(resamples), n)
            stack = _draw((tiling, self.urn), resamples.astype(jnp.uint64), len(resamples), n)
            drawn = tiling.joined(stack, len(resamples), n)
        else:
            drawn = self._on_host(np.asarray(resamples, np.uint64))
        xp = namespace(drawn)
        if self.ends is not None:
            so_far = xp.cumsum(xp.pad(drawn, ((0, 0), (1, 0))), axis=1, dtype=np.int32)
            drawn = xp.diff(so_far.take(self.ends, axis=1), axis=1, prepend=0)
        drawn = drawn if self.places is None else drawn.take(self.places, axis=1)
        return drawn if self.copy_weights is None else drawn * self.copy_weights

    def _on_host(self, numbers: np.ndarray) -> np.ndarray:
        """In stacks of 4 MB, so that one program serves up to 262,144 observations."""
        n, urn, parts = self.n_observations, self.urn, []
        most_rows = max(2 ** (n - 1).bit_length(), 2**18)
        resamples = max(2**22 // most_rows, 1)
        tiling = Tiling(resamples, 2**13 // resamples, most_rows * resamples // 2**13, 128)
        if len(urn.first) > 1:
            urn = urn._replace(first=pad(urn.first, most_rows), width=pad(urn.width, most_rows))
        kernel = compiled(_draw, (tiling, urn), len(urn.first), is_serial=True)
        most = tiling.most_resamples(n)
        for start in range(0, len(numbers), most):
            some = numbers[start : start + most]
            stack = kernel(pad(some, tiling.n_groups * resamples), len(some), n)
            parts.append(tiling.joined(np.asarray(stack), len(some), n))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _draw(fixed: tuple[Tiling, _Urn], numbers: Array, n_resamples: Array, n: Array) -> Array:
    """Each observation's count, as a stack of tiles. None is ever drawn 256 times."""
    (tiling, urn), n = fixed, jnp.uint32(n)
    n_groups, n_each = tiling.filled(jnp.int64(n_resamples), jnp.int64(n))
    numbers, n_picks = numbers.reshape(tiling.n_groups, -1, 1), tiling.rows // 8

    def add_poisson(tile: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (stack, missing), group = state, jax.lax.div(tile, n_each)
        rows = jnp.uint32(jax.lax.rem(tile, n_each) * tiling.rows) + _up_to(tiling.rows)
        keys = jax.lax.optimization_barrier(split_mix(urn.keys[1], numbers[group]))
        bits = _scramble(_scramble(rows ^ jnp.uint32(keys)) ^ jnp.uint32(keys >> 32))
        # The top bit of a difference says which is smaller, more quickly than a comparison.
        counts = sum(((bits >> 1) - tail) >> 31 for tail in urn.tails)
        stack = _with(stack, tile, jnp.uint8(jnp.where(rows < n, counts, 0)))
        drawn = stack[tile].sum(axis=1, keepdims=True, dtype=jnp.int32)
        return stack, _with(missing, group, missing[group] - drawn)

    start = jnp.zeros(tiling.shape, jnp.uint8), jnp.full(numbers.shape, jnp.int32(n))
    n_tiles = jnp.where(urn.tails[0] > 0, n_groups * n_each, 0)
    stack, missing = jax.lax.fori_loop(0, n_tiles, add_poisson, start)
    is_used = jnp.arange(tiling.n_groups)[:, None, None] < n_groups
    n_rounds = -(-jnp.where(is_used, missing, 0).max().astype(int) // n_picks)

    def add_picks(turn: Array, cells: Array) -> Array:
        group = jax.lax.div(turn, n_rounds)
        picks = jnp.uint32(jax.lax.rem(turn, n_rounds) * n_picks) + _up_to(n_picks)
        first, width = (jnp.take(a, picks, mode="clip") for a in (urn.first, urn.width))
        rows = first + _below(split_mix(urn.keys[0], numbers[group] * n + picks), width)
        tile = jnp.uint32(group * n_each) + rows // tiling.rows
        cell = (tile * tiling.resamples + _up_to(tiling.resamples)[:, None]) * tiling.rows
        is_needed = jnp.int32(picks) < missing[group]
        return cells.at[cell + rows % tiling.rows].add(jnp.uint8(is_needed))

    cells = jax.lax.fori_loop(0, n_groups * n_rounds, add_picks, stack.ravel())
    return cells.reshape(tiling.shape)


def _up_to(count: int) -> Array:
    return jnp.arange(count, dtype=jnp.uint32)


def _with(stack: Array, position: Array, entry: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(stack, entry, position, 0)


def split_mix(key: Array, position: Array) -> Array:
    """Output number `position` of SplitMix64 (Steele, Lea and Flood, 2014).

    Like `jax.random` it can jump to any position, so a resample depends on neither its batch nor
    its device. On a CPU it is several times faster, and drawing is a large part of a bootstrap.
    """
    z = key + (position + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> 31)


def _scramble(word: Array) -> Array:
    """MurmurHash3's finaliser. Its 32-bit products go eight at a time, where 64-bit ones do not."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def _below(bits: Array, limit: Array) -> Array:
    """The top word of 64 bits × limit, which is uniform to within limit / 2⁶⁴."""
    return jnp.uint32(((bits >> 32) * limit + ((bits & 0xFFFFFFFF) * limit >> 32)) >> 32)
