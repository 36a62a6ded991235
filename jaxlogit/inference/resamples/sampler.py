"""Resamples as a weight for each row, drawn alike on the host and on a device.

Picking n observations one by one would take half as long as the refit. So each first gets a
Poisson count with a mean just under 1, and only the few that are then missing are picked.
Independent Poisson counts are multinomial given their total, and so the result is too. A stratum
whose counts add up to too many loses them, and all of it is picked.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import pdtrc

from jaxlogit.core.control import Array, namespace
from jaxlogit.runtime.threads import batches
from jaxlogit.runtime.tiles import compiled

_SHORTFALL = 3  # standard deviations of a total, which leaves one in 700 with too many
_LARGEST_COUNT = 10  # a larger Poisson count has a chance below 1e-8
_BLOCK = 2**18  # Poisson counts that share a key. The host computes them in one call


class UnitRows(NamedTuple):
    """How counts of units become weights of rows."""

    unit: Array  # of each row. None if each row is its own, in its place
    copy_weights: Array  # what one copy of its unit adds to the weight of each row. None for 1

    def weights(self, drawn: Array) -> Array:
        """From resamples × units to resamples × rows."""
        drawn = drawn if self.unit is None else drawn.take(self.unit, axis=1)
        return drawn if self.copy_weights is None else drawn * self.copy_weights


class Sampler(NamedTuple):
    """Draws with replacement, from each stratum, as many observations as it has.

    The observations are in the order of their strata. In resample number i, the draws have the
    positions from i·n on in two streams of random bits.
    """

    keys: Array  # of the stream of picks, and that of Poisson counts
    tails: Array  # the chance that a Poisson count exceeds 0, 1, 2 and so on, out of 2³¹
    strata: Array  # of each observation
    sizes: Array  # of each stratum
    ends: Array  # how many observations the units so far stand for. None if each is one
    rows: UnitRows  # with the units in that order

    @classmethod
    def of(
        cls,
        counts: np.ndarray,
        strata: np.ndarray | None,
        rows: UnitRows,
        seed: int,
        picks_all: bool,
    ) -> "Sampler":
        """`counts` and `strata` are those of the units."""
        sizes = np.array([counts.sum()])
        if strata is not None:
            order, sizes = np.argsort(strata, kind="stable"), np.bincount(strata, counts)
            counts, places = counts[order], np.argsort(order)
            rows = rows._replace(unit=places if rows.unit is None else places[rows.unit])
        sizes = sizes[sizes > 0].astype(np.int64)
        mean = 0 if picks_all else max(1 - _SHORTFALL / math.sqrt(sizes.mean()), 0)
        return cls(
            keys=np.random.SeedSequence(seed).generate_state(2, np.uint64),
            tails=np.round(pdtrc(np.arange(_LARGEST_COUNT), mean) * 2**31).astype(np.uint32),
            strata=np.repeat(np.arange(len(sizes), dtype=np.int32), sizes),
            sizes=sizes,
            ends=None if np.all(counts == 1) else np.cumsum(counts),
            rows=rows,
        )

    def weights(self, resamples: Array) -> Array:
        """For the numbered resamples. Given traced numbers, it draws inside that program."""
        if isinstance(resamples, jax.Array):
            drawn = jax.vmap(self._traced)(resamples)
        else:
            drawn = self._on_host(np.asarray(resamples, np.int64))
        xp = namespace(drawn)
        if self.ends is not None:
            so_far = xp.cumsum(xp.pad(drawn, ((0, 0), (1, 0))), axis=1, dtype=np.int32)
            drawn = xp.diff(so_far.take(self.ends, axis=1), axis=1, prepend=0)
        return self.rows.weights(drawn)

    def _traced(self, number: Array) -> Array:
        """Every pick is made, and those that are not needed add nothing."""
        n, strata = len(self.strata), self.strata
        positions = number * n + jnp.arange(n)
        keys = split_mix(self.keys[1], jnp.uint64(positions // _BLOCK))
        counts = _poisson_counts(self.tails, keys, jnp.uint32(positions % _BLOCK))
        totals = jax.ops.segment_sum(jnp.int32(counts), strata, len(self.sizes), True)
        is_kept, first = totals <= self.sizes, (jnp.cumsum(self.sizes) - self.sizes)[strata]
        is_needed = jnp.arange(n) - first < (self.sizes - totals * is_kept)[strata]
        picked = first + self._picks(positions, self.sizes[strata])
        return (counts * is_kept[strata]).at[picked].add(jnp.uint8(is_needed))

    def _on_host(self, numbers: np.ndarray) -> np.ndarray:
        """One observation is never drawn 256 times, and bytes keep a batch in the cache."""
        n, first = len(self.strata), np.cumsum(self.sizes) - self.sizes
        counts = np.empty((len(numbers), n), np.uint8)
        starts = np.flatnonzero(np.diff(numbers, prepend=-2) != 1)  # of consecutive numbers
        for number, run in zip(numbers[starts], np.split(counts, starts[1:]), strict=True):
            self._fill(run.reshape(-1), int(number) * n)

        totals = _totals(counts, first)
        is_kept = totals <= self.sizes
        if len(spoiled := np.flatnonzero(~is_kept.all(axis=1))):
            counts[spoiled] *= is_kept[spoiled][:, self.strata]
        missing = self.sizes - totals * is_kept
        for some in batches(len(numbers), 8 * missing.mean() * len(first), 2**18):
            self._top_up(counts[some], numbers[some, None], missing[some], first)
        return counts

    def _fill(self, cells: np.ndarray, start: int) -> None:
        """With the Poisson counts from one position on. All are begun before any is waited for."""
        kernel = compiled(_whole_block, self.tails, is_serial=True)
        blocks = np.arange(start // _BLOCK, -(-(start + len(cells)) // _BLOCK))
        results = list(map(kernel, split_mix(self.keys[1], blocks.view(np.uint64))))
        for first, counts in zip(blocks * _BLOCK - start, results, strict=True):
            part = cells[max(first, 0) : first + _BLOCK]
            part[:] = np.asarray(counts)[max(-first, 0) :][: len(part)]

    def _top_up(
        self, counts: np.ndarray, numbers: np.ndarray, missing: np.ndarray, first: np.ndarray
    ) -> None:
        def for_each_pick(values: np.ndarray) -> np.ndarray:
            return np.repeat(np.broadcast_to(values, missing.shape), missing.ravel())

        n, before = counts.shape[1], np.cumsum(missing).reshape(missing.shape) - missing
        positions = for_each_pick(numbers * n + first - before) + np.arange(missing.sum())
        cells = for_each_pick(np.arange(len(counts))[:, None] * n + first)
        cells += self._picks(positions, for_each_pick(self.sizes))
        np.add.at(counts.reshape(-1), cells, np.uint8(1))

    def _picks(self, positions: Array, sizes: Array) -> Array:
        """The top word of 64 bits × size, which is uniform to within size / 2⁶⁴."""
        bits, sizes = split_mix(self.keys[0], positions.view(np.uint64)), sizes.view(np.uint64)
        return (((bits >> 32) * sizes + ((bits & 0xFFFFFFFF) * sizes >> 32)) >> 32).view(np.int64)


def _totals(counts: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Each resample's Poisson counts, added up in each stratum. `first` is where those begin."""
    n_resamples, n = counts.shape
    if len(first) > 1:  # `reduceat` converts all that it is given, so that must fit in the cache
        parts = (counts[some] for some in batches(n_resamples, 4 * n, 2**20))
        return np.vstack([np.add.reduceat(part, first, 1, np.int32) for part in parts])
    # Bytes are added four times as fast as they are converted, and 16 counts cannot overflow one.
    whole, rest = np.hsplit(counts, [n - n % 16])
    folded = whole.reshape(n_resamples, 16, n // 16).sum(axis=1, dtype=np.uint8)
    return np.hstack([folded, rest]).sum(axis=1, dtype=np.int32, keepdims=True)


def _poisson_counts(tails: Array, block_key: Array, cells: Array) -> Array:
    """By inversion of 31 random bits for each cell of a block.

    They are SplitMix in 32 bits, whose products are quicker: a sequence with a random start and a
    random odd step, scrambled by the finaliser of Appleby's MurmurHash3.
    """
    bits = jnp.uint32(block_key) + (jnp.uint32(block_key >> 32) | 1) * cells
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    bits = (bits ^ (bits >> 16)) >> 1
    # The top bit of a difference says which is smaller, more quickly than a comparison does.
    return jnp.uint8(sum((bits - tails[k]) >> 31 for k in range(_LARGEST_COUNT)))


def _whole_block(tails: Array, block_key: Array) -> Array:
    return _poisson_counts(tails, block_key, jnp.arange(_BLOCK, dtype=jnp.uint32))


def split_mix(key: Array, position: Array) -> Array:
    """Output number `position` of SplitMix64 (Steele, Lea and Flood, 2014).

    Like `jax.random` it can jump to any position, so a resample depends on neither its batch nor
    its device. It also runs in NumPy, with nothing to compile.
    """
    z = key + (position + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> 31)
