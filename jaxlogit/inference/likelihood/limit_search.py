"""The search for one profile-likelihood limit: what each constrained fit shows, and where next.

A distance is from the estimate, in standard errors. A height is the root of the rise in deviance,
which is close to a straight line in the distance. So Newton's method on it takes a few steps, and
bisection stands in where it would leave the distances that are known to surround the limit.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_MOST_SETBACKS = 30  # failed solves and changes of optimum, before a limit is given up


class Trial(NamedTuple):
    """The constrained fit at the distance that a search asked for."""

    point: np.ndarray
    distance: float  # where it came to rest
    height: float
    step: float  # Newton's, from there to the limit
    is_minimum: bool
    is_noise: bool  # whether its deviance rests on rounding
    is_unresolved: bool  # whether a random effect is far wider than its estimate
    is_beyond_any_rule: bool  # or too wide to integrate at all


class Visited(NamedTuple):
    point: np.ndarray
    distance: float


@dataclass
class Search:
    target: float  # the height at the limit
    room: float  # the distance to the parameter's bound
    distance: float  # to try next
    start: Visited  # of that fit
    inside: Visited  # the furthest point known to be below the target
    outside: float = np.inf  # the nearest distance known to be above it
    last_height: float = 0.0  # of the latest fit that could serve as a start
    has_levelled: bool = False  # whether the profile is all but flat at `inside`
    has_arrived: bool = False  # whether the latest fit is at the limit
    is_stuck: bool = False  # whether no fit can be found beyond a level stretch
    setbacks: int = 0
    limit: float = np.nan

    @property
    def is_running(self) -> bool:
        return bool(np.isnan(self.limit)) and self.setbacks < _MOST_SETBACKS

    def check_arrival(self, height: float, is_on_target: bool) -> None:
        """A search also ends when no distance is left between the inside and the outside."""
        self.has_arrived = is_on_target
        if self.outside - self.inside.distance >= 1e-8 * self.inside.distance:
            return
        if height < self.target - 0.05:
            # A profile has no jumps, so what seemed to be outside was only a poorer optimum.
            self.outside = np.inf
        elif self.has_levelled and not is_on_target:
            self.is_stuck = True
        else:
            self.has_arrived = True

    def change_optimum(self) -> None:
        """A better fit was found at the supposed limit, so the true one is further out."""
        self.has_arrived, self.outside = False, np.inf
        self.setbacks += 1

    def learn_from(self, trial: Trial, is_convex: bool) -> None:
        """Either set the limit, or choose the next distance."""
        # Any point below the target shows that the minimum is below it too.
        is_within = trial.height < self.target and not trial.is_noise
        is_usable = is_within or (trial.is_minimum and not trial.is_noise)
        if is_within:
            self._move_inside(trial)
        elif is_usable:
            self.outside = self.distance
        else:
            self._note_failure(trial)

        if self.is_stuck or (is_within and self._never_rises(trial)):
            self.limit = self.room
        elif self.has_arrived and not trial.is_noise:
            self.limit = trial.distance + (trial.step if abs(trial.step) < 1e-3 else 0)
        elif is_usable:
            # Far beyond the limit the loss may have levelled off, with no slope to lead back.
            if is_convex or trial.height < 1.5 * self.target:
                self.start, self.last_height = Visited(trial.point, self.distance), trial.height
            self._go_to(self._proposal(trial.step))
        else:
            self._go_to((self.start.distance + self.distance) / 2)

    def _move_inside(self, trial: Trial) -> None:
        if self.distance < self.inside.distance:
            return
        self.inside = Visited(trial.point, self.distance)
        if trial.is_minimum:  # only then is the slope known
            self.has_levelled = abs(trial.step) > 100 * self.distance

    def _note_failure(self, trial: Trial) -> None:
        """Far along a level valley the arithmetic gives out, with no sign that it ever rises."""
        self.setbacks += 1
        is_short_move = self.distance < 1.5 * self.start.distance
        if (trial.is_noise or self.has_levelled) and is_short_move and self.outside == np.inf:
            self.is_stuck = True

    def _never_rises(self, trial: Trial) -> bool:
        """Whether the profile, which is below the target here, stays so up to the bound."""
        if self.distance >= self.room:
            return True
        if self.outside < np.inf:
            return False
        is_long_move = self.distance > max(20, 1.9 * self.start.distance)
        is_level = is_long_move and abs(trial.height - self.last_height) < 1e-7
        is_too_wide = trial.is_unresolved and not abs(trial.step) < self.distance
        return is_level or is_too_wide or trial.is_beyond_any_rule or self.distance > 1e7

    def _proposal(self, step: float) -> float:
        newtons = min(self.distance + step, 3 * self.distance)
        if self.inside.distance < newtons < self.outside:
            return newtons
        if self.outside < np.inf:
            return (self.inside.distance + self.outside) / 2
        return 2 * self.distance

    def _go_to(self, distance: float) -> None:
        self.distance = min(distance, self.room)
        # A point further out may lie in a poorer optimum, so the nearer of the two is the start.
        if abs(self.distance - self.inside.distance) < abs(self.distance - self.start.distance):
            self.start = self.inside
