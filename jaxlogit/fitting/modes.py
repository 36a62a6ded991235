"""The highest mode of a posterior whose prior is a user's function, and its shape around it.

Where a prior with heavy tails conflicts with the rows, there can be one mode near the prior's
centre and another near the rows' own estimate. Newton's method finds whichever it meets first.
"""

from collections.abc import Iterator
from typing import Any, cast

import jax
import numpy as np

from jaxlogit.core import linear
from jaxlogit.core.objective import expand_at
from jaxlogit.core.penalties import Smooth
from jaxlogit.core.solvers import newton
from jaxlogit.core.solvers.hessians import restrict
from jaxlogit.core.status import Status
from jaxlogit.errors import warn
from jaxlogit.fitting.method import LEAST_FALL, PATIENCE, PRIOR_MATTERS
from jaxlogit.fitting.solve import solve
from jaxlogit.fitting.solved import Solved
from jaxlogit.names import listing
from jaxlogit.runtime.threads import serial_blas
from jaxlogit.runtime.tiles import compiled

_OUTWARDS = np.geomspace(0.1, 1e6, 255)  # in standard errors, which are tiny at a narrow spike
_FLATTENINGS = (1, 4)  # far from the estimate, a likelihood is often flatter than its parabola
_MOST_BELOW = 10  # in log density. A rival that seems lower than this is not worth a solve
_NOTABLE = 0.05  # a rival's probability, as a share of the mode's
_LEAST_RISE = 1e-3  # in log density. Less may be the error of a quadrature
_AT_ONCE = 4  # starts
_MOST_STARTS = 32  # under a narrow prior, each of hundreds of coefficients may have two peaks
_ROUGH = 1e-5  # the last step from each, in units of z

_at_points = jax.vmap(lambda function, point: function(point), (None, 0))


def at_the_highest_mode(solved: Solved) -> Solved:
    """With a warning if another mode holds much of the posterior too."""
    while solved.problem.model.has_prior_function and not solved.status:
        with serial_blas():  # its many small products would only wait for other threads
            higher = _higher_mode(solved)
        if higher is None:
            break
        solved = higher
    return solved


def _higher_mode(solved: Solved) -> Solved | None:
    """From the most promising starts first. The others are tried only if none is higher."""
    problem, rivals = solved.problem, []
    starts = [start for _, start in sorted(_rival_starts(solved), key=lambda found: -found[0])]

    def rise(end: newton.State) -> np.ndarray:
        return np.nan_to_num(problem.total * (solved.end.here.value - end.here.value), nan=-np.inf)

    for first in range(0, min(len(starts), _MOST_STARTS), _AT_ONCE):
        some = np.array(starts[first : first + _AT_ONCE])
        ends = problem.minimize_batch(problem.objective, some, PATIENCE, _ROUGH)
        if rise(ends).max() > _LEAST_RISE:
            found = solve(problem, init=problem.basis.to_user(ends.coef[rise(ends).argmax()]))
            if rise(found.end) > _LEAST_RISE:
                return found
        rivals += _rival_terms(solved, ends, rise(ends))
    if rivals:
        terms = listing(list(dict.fromkeys(rivals)))
        warn(
            f"The posterior has another mode, with other values of {terms}. The estimate is the "
            "highest, and its errors leave the other out. Widen the prior, or give "
            "fit.log_density to a sampler."
        )
    return None


def _rival_starts(solved: Solved) -> Iterator[tuple[float, np.ndarray]]:
    """Other peaks along some lines, by the prior itself and a parabola for the likelihood.

    A line moves one coefficient while the others adjust, or all towards zero, or all as the rows
    pull them. Each peak comes with its height above the mode. Finding them reads no rows.
    """
    problem, theta, here = solved.problem, solved.theta, solved.end.here
    prior, free = cast(Smooth, problem.objective.penalty), problem.free
    _, slope, bend = prior.expand(problem.objective, theta, 2)
    is_held = free & ~problem.model.by_coefficient(problem.model.unshrunk_columns)
    if not is_held.any():
        return
    covariance = np.linalg.inv(np.where(free & free[:, None], here.hessian, np.eye(len(free))))
    held = prior.axes[is_held] * free
    lines, values = held @ covariance, prior.axes[is_held] @ theta
    to_zero = np.linalg.lstsq(lines @ held.T, -values)[0] @ lines
    # One whole step along each of these ends at zero, where a spike is likeliest.
    reaches = np.where(values == 0, 1, -values) / np.vecdot(lines, held)
    lines = [*(lines * reaches[:, None]), to_zero, covariance @ (slope * free)]
    of_loss = here.hessian - bend
    for line in lines:
        if not (length := np.sqrt(problem.total * abs(line @ here.hessian @ line))):
            continue
        steps = np.sort(np.concatenate([-_OUTWARDS / length, [0, 1], _OUTWARDS / length]))
        priors = _log_priors(prior, theta, line, steps)
        pull, curvature = slope @ line, max(line @ of_loss @ line, 0)
        for flattening in _FLATTENINGS:
            heights = priors + problem.total * steps * (pull - steps * curvature / flattening / 2)
            is_peak = (heights[1:-1] > heights[:-2]) & (heights[1:-1] >= heights[2:])
            for peak in 1 + np.flatnonzero(is_peak):
                rise = heights[peak] - heights[np.searchsorted(steps, 0)]
                if rise > -_MOST_BELOW and abs(steps[peak]) * length > 0.5:
                    yield rise, theta + steps[peak] * line


def _log_priors(prior: Smooth, theta: np.ndarray, line: np.ndarray, steps: Any) -> np.ndarray:
    """Along a line, and without the Hessian that `expand` would form at each point."""
    points = prior.axes @ theta + np.outer(steps, prior.axes @ line)
    return np.asarray(compiled(_at_points, prior.function, points.size)(points))


def _rival_terms(solved: Solved, ends: newton.State, rises: np.ndarray) -> list[str]:
    """Those that differ at a mode of notable probability, which is its height times its width."""
    problem, model = solved.problem, solved.problem.model
    hessian, others = (restrict(end.here.hessian, problem.free) for end in (solved.end, ends))
    shares = np.exp(rises + (np.linalg.slogdet(hessian)[1] - np.linalg.slogdet(others)[1]) / 2)
    root = solved.changes(linear.inverse_root(hessian * problem.total).T * problem.free)
    errors = np.linalg.norm(model.reported(root), axis=0)
    coefs = model.reported(problem.basis.to_user(ends.coef))
    differs = np.abs(coefs - model.reported(solved.coef)) > errors + 1e-6
    is_rival = (ends.status == Status.CONVERGED) & (shares > _NOTABLE)
    return np.array(model.labels)[differs[is_rival].any(axis=0)].tolist()


@serial_blas()
def long_tailed(solved: Solved) -> tuple[str, ...]:
    """The coefficients whose posterior is still high at one of Laplace's 95% limits."""
    problem, theta, here = solved.problem, solved.theta, solved.end.here
    model, prior = problem.model, cast(Smooth, problem.objective.penalty)
    _, slope, bend = prior.expand(problem.objective, theta, 2)
    loss = problem.objective._replace(penalty=None)
    root = linear.inverse_root(restrict(here.hessian, problem.free) * problem.total).T
    root = root * problem.free
    is_unbounded = np.asarray(np.isinf(model.bounds).all(axis=1))
    found = []
    for label, changes, is_wald in zip(
        model.labels, model.reported(solved.changes(root)).T, is_unbounded, strict=True
    ):
        if not (is_wald and changes.any()):
            continue
        step = 1.96 * changes @ root / np.linalg.norm(changes)  # the others adjust
        if problem.total * (abs(slope @ step) + abs(step @ bend @ step)) < PRIOR_MATTERS:
            continue
        losses = np.array([expand_at(loss, theta + side * step, 0).value for side in (-1, 1)])
        falls = problem.total * (losses - here.value) - _log_priors(prior, theta, step, (-1, 1))
        if falls.min() < LEAST_FALL:
            found.append(label)
    return tuple(found)
