"""Where the quasi-Newton refits run: on the host, or whole on some devices."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from jaxlogit.core.objective import expand_at
from jaxlogit.fitting import method
from jaxlogit.fitting.quasi_newton import Ends, quasi_newton
from jaxlogit.fitting.refit_coordinates import coordinates
from jaxlogit.fitting.reweighting import Tiling
from jaxlogit.fitting.solved import Solved
from jaxlogit.runtime.devices import fetch, in_shares, shard
from jaxlogit.runtime.tiles import run_whole


class TiledRefits:
    def __init__(
        self,
        start: Solved,
        variances: np.ndarray,
        n_refits: int,
        batch_size: int | None,
        devices: Sequence[Any] | None,
    ) -> None:
        """`variances` says how much each row's weight varies between refits."""
        problem, hessian, self.devices = start.problem, start.end.here.hessian, devices
        n_rows, size = problem.n_rows, problem.model.size
        if devices:
            share = -(-n_refits // len(devices))
            length = batch_size or method.device_batch_length(share, n_rows, size)
            tiling, self.batch_length = Tiling.for_device(length, n_rows), length * len(devices)
        else:
            tiling = Tiling.for_refits(n_rows, problem.model.family.n_predictors)
            length = min(batch_size or n_refits, tiling.most_resamples(n_rows))
            self.batch_length = method.tiled_batch_length(n_refits, length, size, tiling.resamples)

        # Without odds, the Hessian depends on outcomes that may not be the fit's.
        if hessian is None or not problem.model.family.has_odds:
            hessian = expand_at(problem.objective, start.theta, 2).hessian
        with np.errstate(all="ignore"):
            space = coordinates(problem, start.theta, hessian, variances, tiling)
        self.space = shard(space, devices, None) if devices else space

    def under(self, weights: np.ndarray) -> Ends:
        if self.devices:
            return self.drawn(Partial(_as_they_are), weights)
        with np.errstate(all="ignore"):
            return quasi_newton(self.space, weights)

    def drawn(self, weighting: Partial, numbers: np.ndarray) -> Ends:
        """On the devices, in one program. Only the numbers go up, and the ends come back."""
        assert self.devices
        full = shard(np.resize(numbers, (self.batch_length, *numbers.shape[1:])), self.devices, 0)
        shared = self.space, shard(weighting, self.devices, None)
        ends = run_whole(_on_devices(tuple(self.devices)), shared, full)
        return jax.tree.map(lambda values: values[: len(numbers)], fetch(ends))


def _as_they_are(weights: jax.Array) -> jax.Array:
    return weights


@functools.cache
def _on_devices(devices: tuple[Any, ...]) -> Callable[..., Ends]:
    def solve(shared: tuple, numbers: jax.Array) -> Ends:
        space, weighting = shared
        return quasi_newton(space, weighting(numbers))

    return in_shares(solve, devices)
