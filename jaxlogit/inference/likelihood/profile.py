"""Profile-likelihood limits, from batches of constrained fits."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.core.autodiff import Quadratic
from jaxlogit.core.control import each
from jaxlogit.core.objective import Objective, expand_at
from jaxlogit.fitting import method, wide_effects
from jaxlogit.fitting.basis import Basis
from jaxlogit.fitting.limits import FAR
from jaxlogit.fitting.solved import Solved
from jaxlogit.inference.likelihood.chords import NEAR_PARABOLA, limits_by_chords
from jaxlogit.inference.likelihood.constrained import (
    WIDEST_EFFECT,
    arrival,
    constrained_minima,
    covariance_root,
    last_value,
    other_starts,
    over_theta,
    rests_on_rounding,
)
from jaxlogit.inference.likelihood.limit_search import Search, Trial, Visited
from jaxlogit.runtime.progress import progress
from jaxlogit.runtime.threads import batches

_MOST_ROUNDS = 200
_FAR_OUT = 4  # standard errors, beyond which the estimate's curvature says little


class _Found(NamedTuple):
    """Constrained minima. Distances are from the estimate, in standard errors."""

    points: np.ndarray
    value: np.ndarray
    distance: np.ndarray
    slope: np.ndarray  # of the value in the distance
    is_minimum: np.ndarray
    shortfall: np.ndarray  # about how much further the deviance could fall


def profile_limits(solved: Solved, functionals: np.ndarray, cutoffs: np.ndarray) -> np.ndarray:
    """How far below and above its estimate each linear function (row) can go, as rows × 2.

    `cutoffs` has that shape too: the root of the rise in deviance at each limit. A limit that
    cannot be found is NaN.
    """
    with progress(cutoffs.size, "Following profiles", at_once=False) as advance:
        limits = limits_by_chords(solved, functionals, cutoffs, advance)
        left = np.isnan(limits[:, 0])
        limits[left], has_rivals = _searched(solved, functionals[left], cutoffs[left], advance)
        if has_rivals and not left.all():  # another optimum may then be the better at any limit
            limits, _ = _searched(solved, functionals, cutoffs, lambda _: None)
    return limits


def _searched(
    solved: Solved, functionals: np.ndarray, cutoffs: np.ndarray, advance: Callable[[int], None]
) -> tuple[np.ndarray, bool]:
    """The limits by a search for each, and whether the likelihood may have several optima."""
    limits, has_rivals = np.zeros((len(functionals), 2)), False
    is_bounded = functionals[:, solved.problem.basis.bounded].any(axis=1)
    bytes_each = 64.0 * len(solved.theta) ** 2  # of two limits' constraints and Hessians
    for kind, is_own in ((_Straight, ~is_bounded), (_Bounded, is_bounded)):
        own = np.flatnonzero(is_own)
        for chosen in (own[some] for some in batches(len(own), bytes_each)):
            profiles = kind(solved, np.concatenate([-functionals[chosen], functionals[chosen]]))
            distances, is_doubtful = _follow(solved, profiles, cutoffs[chosen].T.ravel(), advance)
            below, above = np.split(distances * profiles.errors, 2)
            limits[chosen] = np.column_stack([-below, above])
            has_rivals |= is_doubtful
    return limits, has_rivals


def _follow(
    solved: Solved, profiles: Any, targets: np.ndarray, advance: Callable[[int], None]
) -> tuple[np.ndarray, bool]:
    """The distance at which the height reaches each target, or else the most there is, and
    whether each was checked from other starts.

    Each round makes one constrained fit for every search that is still running, as one batch.
    """
    total, is_convex = solved.problem.total, solved.problem.model.is_convex
    # A last step squares what a convex profile has left. Rounding blurs the deviance of many rows.
    near = (1e-4 if is_convex else 1e-6) + 5e-16 * total * abs(solved.end.here.value)
    searches, is_doubtful = _new_searches(solved, profiles, targets), None
    for _ in range(_MOST_ROUNDS):
        if not len(i := np.flatnonzero([search.is_running for search in searches])):
            break
        running = [searches[j] for j in i]
        points, reached = map(np.array, zip(*(search.start for search in running), strict=True))
        found = profiles.minima(i, points, reached, np.array([s.distance for s in running]))

        heights = _height(solved, found)
        is_on_target = found.is_minimum & (np.abs(heights - targets[i]) < near + found.shortfall)
        for search, height, is_on in zip(running, heights, is_on_target, strict=True):
            search.check_arrival(height, is_on)

        if is_doubtful is None:
            is_doubtful = _is_doubtful(solved, profiles, i, found, targets[i])
        has_arrived = np.array([search.has_arrived for search in running])
        if len(doubts := np.flatnonzero(has_arrived & (is_doubtful | profiles.has_run_off(found)))):
            for j in doubts[profiles.improve(i, found, doubts, 1e-5 / total)]:
                running[j].change_optimum()

        for search, trial in zip(running, _trials(solved, found, targets[i]), strict=True):
            search.learn_from(trial, is_convex)
        advance(sum(not np.isnan(search.limit) for search in running))
    return np.array([search.limit for search in searches]), bool(is_doubtful)


def _new_searches(solved: Solved, profiles: Any, targets: np.ndarray) -> list[Search]:
    """Each tries Wald's limit first, unless it is known to end at its bound."""
    estimate = Visited(solved.theta, 0.0)
    limits = np.where((profiles.room == 0) | profiles.is_free(targets), profiles.room, np.nan)
    return [
        Search(target, room, min(target, room), start=estimate, inside=estimate, limit=limit)
        for target, room, limit in zip(targets, profiles.room, limits, strict=True)
    ]


def _is_doubtful(
    solved: Solved, profiles: Any, i: np.ndarray, found: _Found, targets: np.ndarray
) -> bool:
    """A likelihood that is far from a parabola may have several optima. The best one counts."""
    is_parabola = np.all(np.abs(_height(solved, found) / targets - 1) < NEAR_PARABOLA)
    if solved.problem.model.is_convex or is_parabola:
        return False
    return profiles.may_have_rivals(i, found, targets)


def _trials(solved: Solved, found: _Found, targets: np.ndarray) -> Iterator[Trial]:
    points, heights = found.points, _height(solved, found)
    with np.errstate(divide="ignore", invalid="ignore"):
        steps = (targets - heights) * heights / (solved.problem.total * found.slope)
    flags = np.broadcast_arrays(
        found.is_minimum,
        rests_on_rounding(solved, points, found.value),
        _is_unresolved(solved, points),
        _is_beyond_any_rule(solved, points),
    )
    return map(Trial, points, found.distance, heights, steps, *flags)


def _height(solved: Solved, found: _Found) -> np.ndarray:
    """The root of the rise in deviance."""
    rise = 2 * solved.problem.total * (found.value - solved.end.here.value)
    return np.sqrt(np.maximum(rise, 1e-300))


def _onward(moves: np.ndarray, reached: np.ndarray, tangents: np.ndarray) -> np.ndarray:
    """The change for one more error of distance. Far out, a profile runs on as it has come."""
    with np.errstate(all="ignore"):
        return np.where(reached[:, None] > _FAR_OUT, moves / reached[:, None], tangents)


class _Straight:
    """Profiles of linear functions of θ, which Newton's method holds exactly."""

    def __init__(self, solved: Solved, functionals: np.ndarray) -> None:
        root, functionals = covariance_root(solved), over_theta(solved, functionals)
        self.solved, self.errors = solved, np.linalg.norm(functionals @ root, axis=1)
        self.room = np.where(self.errors > 0, np.inf, 0)
        with np.errstate(invalid="ignore"):
            self.paths = functionals @ root @ root.T / self.errors[:, None]  # one error along each
            normals = functionals / np.linalg.norm(functionals, axis=1, keepdims=True)
        self.held = normals[:, :, None] * normals[:, None, :]

    def is_free(self, targets: np.ndarray) -> np.ndarray:
        return np.zeros(len(targets), bool)

    def minima(self, i: np.ndarray, points: Any, reached: np.ndarray, distance: Any) -> _Found:
        paths = _onward(points - self.solved.theta, reached, self.paths[i])
        return self._from(i, points + (distance - reached)[:, None] * paths, distance)

    def may_have_rivals(self, i: np.ndarray, found: _Found, targets: np.ndarray) -> bool:
        """Whether other optima come near these. One that does is seen from many constraints, so
        a large model shares out its other starts among them, before it tries each with all."""
        solved = self.solved
        if method.is_cheap_to_search(solved.problem.n_rows, len(solved.theta)):
            return True
        starts = np.stack(other_starts(solved, found.points, self.held[i]))
        turns = np.arange(2 * max(len(starts), len(i)))
        kind, own = turns % len(starts), turns // 2 % len(i)
        others = self._from(i[own], starts[kind, own], found.distance[own], is_rough=True)
        heights = _height(solved, others)
        excess = heights - _height(solved, found)[own]
        is_near = others.is_minimum & (excess > 0.01) & (heights < targets[own] + 0.5)
        return bool(np.any(is_near | (excess < -0.01)))

    def has_run_off(self, found: _Found) -> np.ndarray:
        """Where a loss has levelled off, no slope leads back to an optimum that is now better."""
        is_far = np.abs(found.points - self.solved.theta).max(axis=1) > FAR
        return is_far & (not self.solved.problem.model.is_convex)

    def improve(self, i: np.ndarray, found: _Found, doubts: np.ndarray, gain: float) -> np.ndarray:
        """Replace the doubtful minima by any lower ones, and say which."""
        points, held = found.points[doubts], self.held[i[doubts]]
        starts = other_starts(self.solved, points, held)
        tiled = (np.tile(a, len(starts)) for a in (i[doubts], found.distance[doubts]))
        others = self._from(next(tiled), np.concatenate(starts), next(tiled), is_rough=True)
        is_lost = np.isnan(others.value) | rests_on_rounding(
            self.solved, others.points, others.value
        )
        values = np.where(is_lost, np.inf, others.value).reshape(len(starts), -1)
        best = values.argmin(axis=0) * len(doubts) + np.arange(len(doubts))
        lower = values.min(axis=0) < found.value[doubts] - gain
        for own, other in zip(found, others, strict=True):
            own[doubts[lower]] = other[best[lower]]
        return lower

    def _from(
        self, i: np.ndarray, starts: np.ndarray, distance: np.ndarray, is_rough: bool = False
    ) -> _Found:
        solved = self.solved
        tolerance = method.deviance_tolerance(solved.problem.model, solved.problem.total)
        end = constrained_minima(
            solved, starts, tolerance, is_rough, constraint_projection=self.held[i]
        )
        slope = np.sum(end.here.gradient * self.paths[i], axis=1)
        return _Found(end.coef, last_value(end), distance, slope, *arrival(solved, end))


class _Bounded:
    """Profiles of single bounded coefficients. A stiff spring pulls each to where it is wanted,
    and the minimum is then exact for wherever it comes to rest."""

    def __init__(self, solved: Solved, functionals: np.ndarray) -> None:
        problem, basis = solved.problem, solved.problem.basis
        layout, self.solved, self.basis = basis.family.layout, solved, basis
        self.signs, own = functionals[:, layout.bounded], solved.coef[layout.bounded]
        root = solved.changes(covariance_root(solved).T)
        errors = np.linalg.norm(functionals @ root.T, axis=1)
        inside = basis.to_user(problem.off_the_boundary(solved.theta))[layout.bounded]
        self.here = self.signs @ own
        self.errors = np.where(errors > 0, errors, np.abs(self.signs @ inside - self.here))
        with np.errstate(invalid="ignore"):
            ends = np.nanmax(
                self.signs[:, :, None] * layout.bounds,
                (1, 2),
                where=self.signs[..., None] != 0,
                initial=-np.inf,
            )
        self.errors = np.where(self.errors > 0, np.minimum(self.errors, 1 + abs(self.here)), 1)
        self.room = (ends - self.here) / self.errors
        variances = np.maximum(errors, self.errors)[:, None] ** 2
        self.tangents = (
            functionals @ root.T @ covariance_root(solved).T / variances * self.errors[:, None]
        )
        self.paths = functionals @ root.T @ root / variances
        self.paths[:, layout.bounded] = self.signs
        self.paths *= self.errors[:, None]

    def is_free(self, targets: np.ndarray) -> np.ndarray:
        """A correlation can be anything, if the rows allow one of its deviations to be zero."""
        solved, family = self.solved, self.basis.family
        scales = np.abs(self.signs) @ family.scales_of_bounded() > 0
        if not scales.any():
            return np.zeros(len(targets), bool)
        used, total = scales.any(axis=0), solved.problem.total
        falling = _Bounded(solved, -np.eye(len(solved.theta))[family.layout.bounded[used]])
        rises = np.where(falling.room > 0, np.inf, 0)
        if len(i := np.flatnonzero((falling.room > 0) & (falling.room < 2 * targets.max()))):
            found = falling.minima(i, np.tile(solved.theta, (len(i), 1)), 0 * i, falling.room[i])
            rises[i] = 2 * total * (found.value - solved.end.here.value)
        return np.any(scales[:, used] & (rises < targets[:, None] ** 2), axis=1)

    def minima(self, i: np.ndarray, points: Any, reached: np.ndarray, distance: Any) -> _Found:
        problem, errors = self.solved.problem, self.errors[i]
        stiffness = np.where(distance < self.room[i], 300, 3e4) / (problem.total * errors**2)
        # Far out the profile is flat, and a spring as stiff as at first would hide its curvature.
        stiffness /= np.where(np.isinf(self.room[i]), np.maximum(distance / _FAR_OUT, 1), 1) ** 2
        wanted = self.here[i] + distance * errors
        spring = _Spring(self.basis, self.signs[i], wanted, stiffness, problem.objective.penalty)
        further = (distance - reached)[:, None]
        coefs = self.basis.to_user(points)
        paths = _onward(coefs - self.solved.coef, reached, self.paths[i])
        starts = problem.start_at(coefs + further * paths)
        if self.basis.family.scales_of_bounded().any():
            # Far from a slope's zero, the deviations and correlation can move only together.
            others, pulled = (
                points + further * self.tangents[i],
                problem.objective._replace(penalty=spring),
            )
            values = [expand_at(pulled, each_start, 0).value for each_start in (starts, others)]
            starts = np.where((values[0] <= values[1])[:, None], starts, others)
        end = constrained_minima(self.solved, starts, penalty=spring)
        slack = wanted - np.vecdot(self.signs[i], self.basis.curve(end.point)[0])
        value, slope = end.here.value - stiffness * slack**2 / 2, stiffness * slack * errors
        return _Found(end.coef, value, distance - slack / errors, slope, *arrival(self.solved, end))

    def may_have_rivals(self, i: np.ndarray, found: _Found, targets: np.ndarray) -> bool:
        return False

    def has_run_off(self, found: _Found) -> np.ndarray:
        return np.zeros(len(found.points), bool)


class _Spring(NamedTuple):
    basis: Basis
    signs: np.ndarray
    wanted: np.ndarray
    stiffness: np.ndarray
    prior: Any  # whose place in the objective it takes, or None

    def select(self, members: Any) -> "_Spring":
        own = (self.signs[members], self.wanted[members], self.stiffness[members])
        return _Spring(self.basis, *own, self.prior)

    def expand(self, objective: Objective, coef: np.ndarray, order: int) -> Quadratic:
        bounded, (values, slopes, bends) = self.basis.bounded, self.basis.curve(coef)
        excess = np.vecdot(self.signs, values) - self.wanted
        slope = np.einsum("...c,...ci->...i", self.signs, slopes)
        bend = each(each(excess)) * np.einsum("...c,...cij->...ij", self.signs, bends)
        gradient, hessian = np.zeros(coef.shape), np.zeros(coef.shape + coef.shape[-1:])
        gradient[..., bounded] = each(self.stiffness * excess) * slope
        outer = slope[..., None] * slope[..., None, :]
        hessian[..., bounded[:, None], bounded] = each(each(self.stiffness)) * (outer + bend)
        terms = (self.stiffness * excess**2 / 2, gradient, hessian)[: order + 1]
        if self.prior is not None:
            terms = map(np.add, terms, self.prior.expand(objective, coef, order))
        return Quadratic(*terms)


def _is_unresolved(solved: Solved, points: np.ndarray) -> np.ndarray:
    """Whether a random effect is so much wider than its estimate that a profile should end."""
    widths, estimate = (wide_effects.width(solved.problem, at) for at in (points, solved.theta))
    return widths > max(WIDEST_EFFECT, 5 * float(estimate))


def _is_beyond_any_rule(solved: Solved, points: np.ndarray) -> np.ndarray:
    reach = max(wide_effects.reaches(solved.problem).values(), default=np.inf)
    return wide_effects.width(solved.problem, points) > reach
