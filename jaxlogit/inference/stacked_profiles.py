"""Firth's profiles for the members of a batch of fits whose Wald tests cannot be trusted.

For a rare exposure with few events, Wald's test gives several times too many small p-values, and
none at all if the exposure separates. Firth's penalised likelihood ratio keeps its size there
(Ma, Blackwell, Boehnke and Scott, 2013).
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, ndtri

from jaxlogit.core.control import select
from jaxlogit.core.objective import Objective
from jaxlogit.core.penalties import Firth
from jaxlogit.core.solvers import newton
from jaxlogit.core.status import Status
from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import split_trials, take, weights_of
from jaxlogit.fitting.method import FIRST_STEPS, Method, newton_bytes
from jaxlogit.fitting.model import Model
from jaxlogit.fitting.problem import set_up
from jaxlogit.fitting.proof import is_proven
from jaxlogit.fitting.solve import solve
from jaxlogit.inference.covariance.sandwich import model_root
from jaxlogit.inference.likelihood import profile
from jaxlogit.inference.likelihood.restricted import restricted_fits
from jaxlogit.inference.stacked import set_up_stacked
from jaxlogit.runtime.threads import batches

_TOLERANCE = 1e-6  # of Newton's last step, which squares it
_MOST_ROUNDS = 30  # of the search for a limit


def firth_figures(
    model: Model, batch: Block, chosen: np.ndarray, level: float | None
) -> np.ndarray:
    """Firth's estimate and then its two limits or, with no `level`, its p-value.

    The result is members × reported coefficients × figures, and NaN where they are not `chosen`.
    """
    model = replace(model, penalty=Firth())
    cutoff = None if level is None else float(ndtri((1 + level) / 2))
    figures = np.full((*chosen.shape, 2 if cutoff is None else 3), np.nan)
    for some in batches(len(chosen), newton_bytes(model, Method(), batch.y.shape[1], 0)):
        with np.errstate(all="ignore"):
            figures[some] = _together(model, take(batch, some), chosen[some], cutoff)
    left = chosen & np.isnan(figures).any(axis=-1)
    for i in np.flatnonzero(left.any(axis=1)):
        figures[i, left[i]] = _alone(model, take(batch, i), left[i], cutoff)
    return figures


def _together(model: Model, batch: Block, chosen: np.ndarray, cutoff: float | None) -> np.ndarray:
    figures = np.full((*chosen.shape, 2 if cutoff is None else 3), np.nan)
    objective, basis, start = set_up_stacked(model, batch)
    end = newton.minimize(objective, start, FIRST_STEPS, _TOLERANCE)
    proven = is_proven(model, objective.free, end)
    functionals = model.functionals @ basis.matrix()
    for j in np.flatnonzero((chosen & proven[:, None]).any(axis=0)):
        members = np.flatnonzero(chosen[:, j] & proven)
        own = objective.select(members), select(end, members), functionals[members, j]
        profiles = _Profiles.of(model, *own)
        if cutoff is None:
            found = [profiles.p_values()]
        else:
            found = [profiles.limits(-cutoff), profiles.limits(cutoff)]
        figures[members, j] = np.column_stack([profiles.estimate, *found])
    return figures


def _alone(model: Model, member: Block, chosen: np.ndarray, cutoff: float | None) -> np.ndarray:
    """As `jl.fit` would, for a member with redundant or nearly collinear columns."""
    rows, functionals = split_trials(member)[0], model.functionals[chosen]
    solved = solve(set_up(model, (take(rows, weights_of(rows) > 0),)))
    estimates, failed = functionals @ solved.coef, np.array(np.nan)
    if solved.status:
        return failed
    if cutoff is None:
        found = chdtrc(1, restricted_fits(solved, list(functionals[:, None]))[0])
    else:
        cutoffs = np.full((len(functionals), 2), cutoff)
        found = estimates[:, None] + profile.profile_limits(solved, functionals, cutoffs)
    return np.column_stack([estimates, found])


class _Profiles(NamedTuple):
    """Of one coefficient in each member. Distances are from the estimate, in standard errors."""

    objective: Objective  # with that coefficient held
    theta: np.ndarray
    least: np.ndarray  # the objective there
    estimate: np.ndarray
    error: np.ndarray
    path: np.ndarray  # the move of θ for one error, by the quadratic approximation

    @classmethod
    def of(
        cls, model: Model, objective: Objective, end: newton.State, functional: np.ndarray
    ) -> "_Profiles":
        root, free = model_root(model.family, objective, end), functional * objective.free
        along = np.vecdot(root, free[:, None])
        error = np.linalg.norm(along, axis=1)
        path = np.vecdot(root.mT, along[:, None]) / error[:, None]
        normal = free / np.linalg.norm(free, axis=1, keepdims=True)
        held = objective._replace(constraint_projection=normal[:, :, None] * normal[:, None, :])
        return cls(held, end.coef, _least(end), np.vecdot(functional, end.coef), error, path)

    def p_values(self) -> np.ndarray:
        starts = self.theta - (self.estimate / self.error)[:, None] * self.path
        return chdtrc(1, self._minima(np.arange(len(starts)), starts)[1])

    def limits(self, cutoff: float) -> np.ndarray:
        """By Newton's method on the root of the deviance, which is close to a straight line."""
        path, target, count = np.sign(cutoff) * self.path, abs(cutoff), len(self.path)
        inside, outside = np.zeros(count), np.full(count, np.inf)
        limits, members, distance = np.full(count, np.nan), np.arange(count), inside + target
        starts = self.theta + target * path
        for _ in range(_MOST_ROUNDS):
            end, rise = self._minima(members, starts)
            slope = self.objective.total[members] * np.vecdot(end.here.gradient, path[members])
            step = (target - rise**0.5) * rise**0.5 / slope
            is_close = np.abs(step) < 1e-4
            limits[members[is_close]] = (distance + step)[is_close]
            inside = np.where(rise < target**2, distance, inside)
            outside = np.where(rise < target**2, outside, distance)
            trial = np.minimum(distance + step, 3 * distance)
            fallback = np.minimum((inside + outside) / 2, 2 * distance)
            trial = np.where((inside < trial) & (trial < outside), trial, fallback)
            starts = end.coef + (trial - distance)[:, None] * path[members]
            if not (going := ~is_close & ~np.isnan(rise)).any():
                break
            members, starts, distance = members[going], starts[going], trial[going]
            inside, outside = inside[going], outside[going]
        return self.estimate + np.sign(cutoff) * limits * self.error

    def _minima(self, members: np.ndarray, starts: np.ndarray) -> tuple[newton.State, np.ndarray]:
        """With the rise in deviance at each, or NaN if it was not reached."""
        objective = self.objective.select(members)
        end = newton.minimize(objective, starts, FIRST_STEPS, _TOLERANCE)
        rise = np.maximum(2 * objective.total * (_least(end) - self.least[members]), 0)
        return end, np.where(end.status == Status.CONVERGED, rise, np.nan)


def _least(end: newton.State) -> np.ndarray:
    """The objective after the last step."""
    return end.here.value + np.vecdot(end.here.gradient, end.step) / 2
