"""Profile-likelihood limits, from batches of constrained fits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.core.autodiff import Quadratic
from jaxlogit.core.control import each
from jaxlogit.core.objective import Objective, expand_at
from jaxlogit.fitting import method, wide_effects
from jaxlogit.fitting.basis import Basis
from jaxlogit.fitting.limits import FAR
from jaxlogit.fitting.solve import Solved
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
from jaxlogit.runtime.progress import progress
from jaxlogit.runtime.threads import batches

_MOST_SETBACKS = 30  # failed solves and changes of optimum, before a limit is given up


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
    limits = np.zeros((len(functionals), 2))
    is_bounded = functionals[:, solved.problem.basis.bounded].any(axis=1)
    bytes_each = 64.0 * len(solved.theta) ** 2  # of two limits' constraints and Hessians
    with progress(limits.size, "Following profiles", at_once=False) as advance:
        for kind, is_own in ((_Straight, ~is_bounded), (_Bounded, is_bounded)):
            own = np.flatnonzero(is_own)
            for chosen in (own[some] for some in batches(len(own), bytes_each)):
                profiles = kind(solved, np.concatenate([-functionals[chosen], functionals[chosen]]))
                distances = _follow(solved, profiles, cutoffs[chosen].T.ravel(), advance)
                below, above = np.split(distances * profiles.errors, 2)
                limits[chosen] = np.column_stack([-below, above])
    return limits


def _follow(
    solved: Solved, profiles: Any, targets: np.ndarray, advance: Callable[[int], None]
) -> np.ndarray:
    """The distance at which the deviance has risen to each target, or else the most there is.

    Its square root is close to a straight line in the distance, so Newton's method on that takes a
    few steps, for all limits at once.
    """
    total, least = solved.problem.total, solved.end.here.value
    room, count = profiles.room, len(profiles.room)
    inside, outside = np.zeros(count), np.full(count, np.inf)  # the distances around each limit
    limits = np.where((room == 0) | profiles.is_free(targets), room, np.nan)
    points, reached, last = np.tile(solved.theta, (count, 1)), np.zeros(count), np.zeros(count)
    distance = np.minimum(targets, room)
    # A last step squares what a convex profile has left. Rounding blurs the deviance of many rows.
    near = (1e-4 if solved.problem.model.is_convex else 1e-6) + 5e-16 * total * abs(least)
    at_inside, has_levelled, setbacks = points.copy(), np.zeros(count, bool), np.zeros(count)

    is_doubtful = None
    for _ in range(200):
        if not len(i := np.flatnonzero(np.isnan(limits) & (setbacks < _MOST_SETBACKS))):
            break
        found = profiles.minima(i, points[i], reached[i], distance[i])
        height, target = _height(solved, found), targets[i]
        close = found.is_minimum & (np.abs(height - target) < near + found.shortfall)
        is_cornered = outside[i] - inside[i] < 1e-8 * inside[i]
        # A profile has no jumps, so what seemed to be outside was only a poorer optimum.
        was_misled = is_cornered & (height < target - 0.05)
        outside[i[was_misled]] = np.inf
        is_stuck = is_cornered & ~was_misled & ~close & has_levelled[i]
        close |= is_cornered & ~was_misled & ~is_stuck
        # A likelihood that is far from a parabola may have several optima. The best one counts.
        if is_doubtful is None:
            is_parabola = np.all(np.abs(height / target - 1) < 0.15)
            is_doubtful = not (solved.problem.model.is_convex or is_parabola)
            is_doubtful = is_doubtful and profiles.may_have_rivals(i, found, target)
        if len(doubts := np.flatnonzero(close & (is_doubtful | profiles.has_run_off(found)))):
            bettered = doubts[profiles.improve(i, found, doubts, 1e-5 / total)]
            height, close[bettered], outside[i[bettered]] = _height(solved, found), False, np.inf
            setbacks[i[bettered]] += 1

        is_noise = rests_on_rounding(solved, found.points, found.value)
        within = (height < target) & ~is_noise  # whether or not it is the minimum
        good, close = (found.is_minimum | within) & ~is_noise, close & ~is_noise
        setbacks[i] += ~good
        with np.errstate(divide="ignore", invalid="ignore"):
            step = (target - height) * height / (total * found.slope)
        is_further = within & (distance[i] >= inside[i])
        j = i[is_further]
        inside[j], at_inside[j] = distance[j], found.points[is_further]
        is_slope_known = is_further & found.is_minimum
        has_levelled[i[is_slope_known]] = (np.abs(step) > 100 * distance[i])[is_slope_known]
        outside[i] = np.where(good & ~within, distance[i], outside[i])

        # Far along a level valley the arithmetic gives out, and nothing shows that it ever rises.
        gives_out = is_noise | ~good & has_levelled[i]
        is_stuck |= gives_out & np.isinf(outside[i]) & (distance[i] < 1.5 * reached[i])
        is_level = (np.abs(height - last[i]) < 1e-7) & (distance[i] > 1.9 * reached[i])
        is_far = is_level & (distance[i] > 20) | (distance[i] > 1e7)
        is_far |= _is_unresolved(solved, found.points) & ~(np.abs(step) < distance[i])
        is_far |= _is_beyond_any_rule(solved, found.points)
        is_open = is_stuck | np.isinf(outside[i]) & within & is_far
        ends = np.where(np.abs(step) < 1e-3, found.distance + step, found.distance)
        limits[i] = np.where(close, ends, np.nan)
        limits[i] = np.where(within & (distance[i] >= room[i]) | is_open, room[i], limits[i])
        advance(int(np.sum(~np.isnan(limits[i]))))

        proposal = np.minimum(distance[i] + step, 3 * distance[i])
        fallback = np.where(np.isfinite(outside[i]), (inside[i] + outside[i]) / 2, 2 * distance[i])
        proposal = np.where((inside[i] < proposal) & (proposal < outside[i]), proposal, fallback)
        # Far beyond the limit the loss may have levelled off, with no slope to lead back.
        is_start = good & (solved.problem.model.is_convex | (height < 1.5 * target))
        shorter, j = (reached[i] + distance[i]) / 2, i[is_start]
        points[j], reached[j], last[j] = found.points[is_start], distance[j], height[is_start]
        distance[i] = np.minimum(np.where(good, proposal, shorter), room[i])
        # A point further out may lie in a poorer optimum, so the nearer of the two is the start.
        j = i[np.abs(distance[i] - inside[i]) < np.abs(distance[i] - reached[i])]
        points[j], reached[j] = at_inside[j], inside[j]
    return limits


def _height(solved: Solved, found: _Found) -> np.ndarray:
    """The root of the rise in deviance."""
    rise = 2 * solved.problem.total * (found.value - solved.end.here.value)
    return np.sqrt(np.maximum(rise, 1e-300))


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
        with np.errstate(all="ignore"):  # far out, a profile runs on as it has come
            chords = (points - self.solved.theta) / reached[:, None]
        paths = np.where(reached[:, None] > 4, chords, self.paths[i])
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
        wanted = self.here[i] + distance * errors
        spring = _Spring(self.basis, self.signs[i], wanted, stiffness)
        further = (distance - reached)[:, None]
        starts = problem.start_at(self.basis.to_user(points) + further * self.paths[i])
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

    def select(self, members: Any) -> "_Spring":
        own = (self.signs[members], self.wanted[members], self.stiffness[members])
        return _Spring(self.basis, *own)

    def expand(self, objective: Objective, coef: np.ndarray, order: int) -> Quadratic:
        bounded, (values, slopes, bends) = self.basis.bounded, self.basis.curve(coef)
        excess = np.vecdot(self.signs, values) - self.wanted
        slope = np.einsum("...c,...ci->...i", self.signs, slopes)
        bend = each(each(excess)) * np.einsum("...c,...cij->...ij", self.signs, bends)
        gradient, hessian = np.zeros(coef.shape), np.zeros(coef.shape + coef.shape[-1:])
        gradient[..., bounded] = each(self.stiffness * excess) * slope
        outer = slope[..., None] * slope[..., None, :]
        hessian[..., bounded[:, None], bounded] = each(each(self.stiffness)) * (outer + bend)
        return Quadratic(*(self.stiffness * excess**2 / 2, gradient, hessian)[: order + 1])


def _is_unresolved(solved: Solved, points: np.ndarray) -> np.ndarray:
    """Whether a random effect is so much wider than its estimate that a profile should end."""
    widths, estimate = (wide_effects.width(solved.problem, at) for at in (points, solved.theta))
    return widths > max(WIDEST_EFFECT, 5 * float(estimate))


def _is_beyond_any_rule(solved: Solved, points: np.ndarray) -> np.ndarray:
    reach = max(wide_effects.reaches(solved.problem).values(), default=np.inf)
    return wide_effects.width(solved.problem, points) > reach
