"""The one batched refit over row weights: bootstrap, cross-validation and leave-one-out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlogit.core import quasi_newton
from jaxlogit.core.matrix import entries
from jaxlogit.core.objective import Problem
from jaxlogit.core.origin import find_origin
from jaxlogit.core.status import Status
from jaxlogit.data.chunks import weights_of
from jaxlogit.fitting.divergence import Limit
from jaxlogit.fitting.problem import Setup, aligned_zeros, standard_deviations
from jaxlogit.fitting.rescue import Stragglers
from jaxlogit.fitting.solve import (
    FIRST_STEPS,
    Estimate,
    approximate_at,
    is_certified,
    is_well_conditioned,
    newton_summary,
    run_newton,
)
from jaxlogit.runtime import threads as batches
from jaxlogit.runtime.devices import fetch, shard
from jaxlogit.runtime.memory import require_memory
from jaxlogit.runtime.progress import progress

# The weights of the numbered refits: refits × rows, padded as `Setup.whole` pads the rows.
Weighting = Callable[[np.ndarray], Any]


class Attempts(NamedTuple):
    """A batch of solutions. Those that are not `proven` need a closer look."""

    theta: np.ndarray
    proven: np.ndarray
    hessians: np.ndarray | None = None


@dataclass(frozen=True)
class Refits:
    finite: np.ndarray  # refits × coefficients; NaN where the solver failed
    status: np.ndarray
    limits: dict[int, Limit]  # for the refits that are separated or rank-deficient

    def linear(self, apply: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """A linear function of each refit, with ±inf or NaN where it has no finite limit."""
        values = np.array(apply(self.finite))
        if self.limits:
            shape = self.finite.shape[1:]
            size = int(np.prod(shape))
            functionals = apply(np.eye(size).reshape(size, *shape)).reshape(size, -1).T
            for i, limit in self.limits.items():
                values[i] += limit.drift(functionals).reshape(values.shape[1:])
        return values

    def far(self) -> np.ndarray:
        """Finite coefficients that predict as the limits do."""
        points = self.finite.copy()
        for i, limit in self.limits.items():
            points[i] = limit.far.reshape(points.shape[1:])
        return points


def refit(
    found: Estimate,
    weighting: Weighting,
    n_refits: int,
    *,
    variances: np.ndarray | None = None,
    batch_size: int | None = None,
    devices: Sequence[Any] | None = None,
) -> Refits:
    """Refit under each weighting, a batch at a time, starting from the estimate `found`.

    `variances` says how much each row's weight varies, and so what a standard error is.
    """
    setup = replace(found.setup, devices=None, batched=True)
    size, n = found.theta.size, setup.n_rows
    require_memory(40.0 * n_refits * (size + 1), f"{n_refits:,} refits", "Ask for fewer.")
    solve, bytes_each = _batch_solver(found._replace(setup=setup), variances, devices)
    length = batch_size or batches.batch_size(n_refits, bytes_each, 256 if n <= 4096 else 64)
    length *= len(devices) if devices else 1

    def run(start: int) -> tuple[int, Attempts, dict[int, np.ndarray]]:
        numbers = np.minimum(np.arange(start, start + length), n_refits - 1)
        weights = weighting(numbers)
        attempts = solve(weights if devices is None else shard(weights, devices))
        doubtful = np.flatnonzero(~attempts.proven[: n_refits - start]).tolist()
        return start, attempts, {i: np.asarray(weights)[i, :n].astype(float) for i in doubtful}

    finite = np.empty((n_refits, *found.theta.shape))
    status, limits, alone = np.zeros(n_refits, np.int8), {}, Stragglers(setup, found.theta)
    # Processes must enter collective operations in the same order, which rules out threads.
    each = batches.in_threads if devices is None else map
    with progress(n_refits, "Refitting") as advance:
        for start, attempts, doubtful in each(run, range(0, n_refits, length)):
            theta = attempts.theta[: n_refits - start]
            finite[start : start + length] = to_user(setup, theta)
            for i, weights in doubtful.items():
                status[start + i], finite[start + i], limit = alone.settle(weights)
                if limit is not None:
                    limits[start + i] = limit
            advance(len(theta))
    return Refits(finite, status, limits)


def to_user(setup: Setup, thetas: np.ndarray) -> np.ndarray:
    by_column = np.moveaxis(thetas, 0, -1)
    flat = setup.basis.to_user(by_column.reshape(len(by_column), -1))
    return np.moveaxis(flat.reshape(by_column.shape), -1, 0)


def newton_refits(setup: Setup, weights: Any, start: Attempts) -> Attempts:
    """Newton's method for each row of weights, from its own start."""
    if not setup.is_compiled:
        return _one_at_a_time(setup, np.asarray(weights)[:, : setup.n_rows], start)
    penalty = None
    if setup.spread is not None:  # the penalty is in units that each refit learns for itself
        blocks = (setup.block._replace(weights=w[: setup.n_rows]) for w in fetch(weights) * 1.0)
        each = [setup.penalty(standard_deviations((b,), setup.spec.intercept)) for b in blocks]
        penalty = jax.tree.map(lambda *parts: np.stack(parts), *each)
    theta, _, hessians, status, _ = fetch(
        _newton_batch(setup.problem, weights, start.theta, penalty)
    )
    proven = status == Status.CONVERGED
    proven[proven] = is_well_conditioned(setup, hessians[proven])
    return Attempts(theta, proven)


@jax.jit
def _newton_batch(problem: Problem, weights: Any, starts: Any, penalties: Any) -> tuple:
    (rows,) = problem.blocks

    def one(weights: Any, start: Any, penalty: Any) -> tuple:
        weights = weights.astype(start.dtype)
        own = problem._replace(blocks=(rows._replace(weights=weights),), total=jnp.sum(weights))
        if penalty is not None:
            own = own._replace(penalty=penalty[0], l1=penalty[1])
        return newton_summary(own, start, FIRST_STEPS, None, None)

    return jax.vmap(one)(weights, starts, penalties)


def _one_at_a_time(setup: Setup, weights: np.ndarray, start: Attempts) -> Attempts:
    """For rows that stay on the host. A Hessian that comes with the start is not computed again."""
    ends = []
    for i, w in enumerate(weights):
        same = np.array_equal(w, weights_of(setup.block))
        own, end = setup if same else setup.reweighted(w.astype(float)), None
        if start.hessians is not None:
            end = run_newton(own, start.theta[i], FIRST_STEPS // 2, 1e-6, start.hessians[i])
        if end is None or end.status != Status.CONVERGED:
            end = run_newton(own, start.theta[i] if end is None else end.theta, FIRST_STEPS)
        ends.append(end)
    hessians = None if setup.spec.is_wide else np.stack([end.hessian for end in ends])
    proven = np.array([is_certified(end) for end in ends])
    return Attempts(np.stack([end.theta for end in ends]), proven, hessians)


def _batch_solver(
    found: Estimate, variances: np.ndarray | None, devices: Sequence[Any] | None
) -> tuple[Callable[[Any], Attempts], float]:
    """The fastest solver that suits the problem, and the memory that it needs for each refit."""
    setup, size, n = found.setup, found.theta.size, found.setup.n_rows
    smooth = setup.problem.l1 is None and not setup.spec.is_firth and setup.spread is None
    if not (smooth and setup.can_compile):

        def by_newton(weights: Any) -> Attempts:
            start = Attempts(np.stack([found.theta] * len(weights)), np.zeros(len(weights), bool))
            return newton_refits(setup, weights, start)

        return by_newton, 8.0 * (n * size * 4 + size**2 * 8)

    problem = setup.problem if setup.is_compiled else setup.whole()
    (rows,) = problem.blocks
    # Some coefficient may rest on the lightest rows alone, so theirs set the standard error.
    weights = weights_of(setup.block)
    least = 1 if variances is None else np.min(variances[weights > 0] / weights[weights > 0])
    hessian = found.hessian
    if not setup.spec.loss.has_odds:  # then it depends on the outcomes, which may not be the fit's
        hessian = approximate_at(setup, found.theta, order=2).hessian
    rough_X = aligned_zeros(entries(rows.X).shape, np.float32)
    rough_X[:] = entries(rows.X)
    shared = jax.device_put((problem, rough_X))
    shared += (find_origin(*shared, found.theta, hessian, least * rows.weights),)
    shared = shared if devices is None else shard(shared, devices, split=False)

    def by_quasi_newton(weights: Any) -> Attempts:
        return Attempts(*fetch(quasi_newton.refit(*shared, weights)))

    return by_quasi_newton, 4.0 * n + 8.0 * size**2 * 20
