"""Choosing how much each smooth wiggles, by Laplace's approximation to the marginal likelihood.

A second-order expansion of the objective gives a working model, whose marginal likelihood costs no
pass over the rows. It finds the optima roughly, and Newton's steps on the true criterion finish.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from jaxlogit.core import laplace
from jaxlogit.core.autodiff import Quadratic
from jaxlogit.core.objective import Objective, expand_at
from jaxlogit.core.solvers import newton
from jaxlogit.core.status import Status
from jaxlogit.errors import ConvergenceError, SeparationError
from jaxlogit.fitting.method import NEAR_TIE, PATIENCE, SCALE_TOLERANCE
from jaxlogit.fitting.model import Model, Prior, Smooth
from jaxlogit.fitting.problem import Problem
from jaxlogit.runtime.threads import batches

_NUDGE = 1e-3  # the relative change of a scale, for a finite difference
_REMEDY = "Use ns(x, df=4) in place of s(x), with a prior= or penalty=jl.Firth()."
_CRITERION = operator.attrgetter("criterion")


class _Point(NamedTuple):
    scales: np.ndarray
    theta: np.ndarray  # the mode at those scales
    loss: laplace.Expansion  # around it
    criterion: float  # minus the log marginal likelihood
    inverse: np.ndarray  # of the other coefficients' curvature
    information: np.ndarray  # on the wiggles, as the other coefficients follow them
    score: np.ndarray  # likewise, where the wiggles are zero
    reach: float  # the largest scale at which the working model is to be trusted


class _Marginal(NamedTuple):
    """Of the working model, with the other coefficients at their best."""

    in_scales: Quadratic
    theta: np.ndarray
    theta_slopes: np.ndarray  # a row for each scale


def with_chosen_scales(problem: Problem, theta: np.ndarray) -> tuple[Model, np.ndarray]:
    """The model with its smooths' scales, and its coefficients, from the mode at any others."""
    search = _Search(problem, theta)
    best = search.descend(search.start, search.start.scales)
    for j in range(len(best.scales)):
        optima = [best, *(search.descend(best, scales) for scales in search.other_optima(best, j))]
        limit = min(map(_CRITERION, optima)) + NEAR_TIE
        tied = [each for each in optima if each.criterion <= limit]
        best = tied[np.argmax([abs(each.scales[j]) for each in tied])]
    search.require_overlap(best)
    return search.model_at(best), problem.basis.to_user(best.theta)


class _Search:
    def __init__(self, problem: Problem, theta: np.ndarray) -> None:
        model = problem.model
        self.problem, self.prior = problem, cast(Prior, model.prior)
        self.columns = np.concatenate([each.wiggles for each in model.smooths])
        self.owners = np.array([np.isin(self.columns, each.wiggles) for each in model.smooths]).T
        self.without_prior = self._with_precisions(0)

        # The solver's coordinates mix the coefficients. These axes of θ each move one wiggle's
        # coefficient alone, and the others move none of them.
        T, places = problem.basis.matrix(), model.layout.places[0, self.columns]
        self.to_coef, self.from_theta = T, T[places]
        self.wiggle_axes = np.linalg.inv(T)[:, places]
        apart = np.linalg.qr(T[places][:, problem.free].T, mode="complete")[0][:, len(places) :]
        self.other_axes = np.eye(model.size)[:, problem.free] @ apart

        scales = np.array([each.scale for each in model.smooths])
        self.start = self._point(scales, theta)
        # For each scale, the information on its smooth's best known wiggle and on the worst.
        information = abs(np.diag(self.start.loss.curvature[0]))
        self.most = np.array([information[own].max() for own in self.owners.T])
        self.least = np.array([information[own].min() for own in self.owners.T])

    def descend(self, point: _Point, scales: np.ndarray) -> _Point:
        """To the optimum that lies downhill of these scales."""
        seen = [point]

        def exactly(scales: np.ndarray) -> Quadratic:
            seen.append(here := self._mode(min(seen[1:] or seen, key=_CRITERION), scales))
            marginal = self._working(here, here.scales)
            _, gradient, hessian = marginal.in_scales
            # A scale that has reached zero stays there, even if the working model would leave.
            hessian = np.where(np.diag(here.scales == 0), self.most, hessian)
            return Quadratic(here.criterion, gradient + self._tilt(here, marginal), hessian)

        rough = self._minimize(lambda scales: self._working(point, scales).in_scales, scales)
        end = self._minimize(exactly, rough.coef)
        if end.status in (Status.MAX_STEPS, Status.NOT_FINITE):
            raise ConvergenceError(
                "The smooths' wiggliness did not settle, as happens when a curve separates the "
                f"outcomes. {_REMEDY}"
            )
        return min(seen[1:], key=_CRITERION)

    def _scan(self, point: _Point, j: int) -> tuple[np.ndarray, np.ndarray]:
        """The scales as one runs over its whole range, and the working model's rise at each."""
        ends = np.log2(0.1 / self.most[j]) / 2, np.log2(1e3 / self.least[j]) / 2
        grid = np.append(0, 2 ** np.arange(*ends, 0.5))
        trials = np.where(np.arange(len(point.scales)) == j, grid[:, None], point.scales)
        runs = batches(len(trials), 3 * point.information.nbytes)
        values = np.concatenate([self._wiggles(point, trials[run])[1] for run in runs])
        return trials, values - self._wiggles(point, point.scales)[1]

    def other_optima(self, point: _Point, j: int) -> Iterator[np.ndarray]:
        """Along one scale, in the working model. A line and a curve can each be one."""
        trials, values = self._scan(point, j)
        around = [np.inf, *values, np.inf]
        present = np.searchsorted(trials[:, j], abs(point.scales[j]))
        for i, value in enumerate(values):
            is_least = value < np.min([around[i], around[i + 2], 2 * NEAR_TIE])
            if is_least and i not in (present - 1, present):
                yield trials[i]

    def require_overlap(self, point: _Point) -> None:
        """A curve that fits every row keeps a finite scale, but its tests would find no effect."""
        model, steeper = self.problem.model, 1e3 * point.theta
        if not model.family.is_likelihood:
            return
        if model.family.structure.effects:  # such a curve leaves nothing to the groups
            steeper[model.family.n_main :] = 0
        loss = self.problem.total * expand_at(self.without_prior.objective, steeper, 1).value
        if loss < point.loss.in_coef.value / 2:
            raise SeparationError(
                "The data are separated: the smooths bend until every row's outcome is predicted "
                f"perfectly, so the rows cannot say how wiggly they are. {_REMEDY}",
                [each.term for each in model.smooths],
            )

    def model_at(self, point: _Point) -> Model:
        """With the precisions of these scales, and with what each smooth has learned."""
        deviations, model = self.owners @ abs(point.scales), self.problem.model
        # The posterior's covariance over the prior's, which is the share that each axis loses.
        shrinkage = np.linalg.inv(laplace.precision(point.information, deviations))
        is_loose = ~(model.wiggly_columns | model.fixed_columns | self.problem.aliased)
        smooths = []
        for j, smooth in enumerate(model.smooths):
            scale, own = float(abs(point.scales[j])), self.owners[:, j]
            lost, axes = np.linalg.eigh(shrinkage[np.ix_(own, own)])
            kept = np.clip(1 - lost, 0, 1) * (scale > 0)
            edf = is_loose[list(model.design.terms[smooth.term])].sum() + kept.sum()
            learned = axes.T, kept, float(edf), self._root_of_doubt(point, j)
            smooths.append(Smooth(smooth.term, smooth.wiggles, scale, *learned))
        prior = self._with_precisions(np.where(deviations > 0, deviations, 1) ** -2).model.prior
        cost = point.criterion - float(point.loss.in_coef.value)
        return replace(model, prior=prior, smooths=tuple(smooths), cost_of_wiggles=cost)

    def _root_of_doubt(self, point: _Point, j: int) -> np.ndarray:
        """Of what a smooth's mean squared error gains if each scale counts by its likelihood."""
        model, (trials, rises) = self.problem.model, self._scan(point, j)
        chances = np.nan_to_num(np.exp(np.nanmin(rises) - rises)) * np.gradient(trials[:, j])
        chances /= chances.sum()

        # From a change of the wiggles to that of this smooth's coefficients. Its line follows them.
        follow = self.wiggle_axes - self.other_axes @ point.inverse @ point.loss.cross[0].T
        places = model.places_of(model.smooths[j])
        to_own, (chosen, _) = self.to_coef[places] @ follow, self._wiggles(point, point.scales)

        def squared_error(scales: np.ndarray) -> np.ndarray:
            deviations = self.owners @ scales
            precision, scaled = (
                laplace.precision(point.information, deviations),
                to_own * deviations,
            )
            shift = to_own @ (self._wiggles(point, scales)[0] - chosen)
            return scaled @ np.linalg.solve(precision, scaled.T) + np.outer(shift, shift)

        mean = sum(chances[i] * squared_error(trials[i]) for i in np.flatnonzero(chances > 1e-3))
        sizes, axes = np.linalg.eigh(mean - squared_error(point.scales))
        return (axes * np.sqrt(sizes.clip(0))).T

    def _minimize(
        self, function: Callable[[np.ndarray], Quadratic], scales: np.ndarray
    ) -> newton.State:
        is_free = np.ones(len(scales), bool)
        objective = Objective((None,), 1.0, self.problem.objective.loss, is_free, self.most**0.5)
        return newton.minimize(
            objective, scales, PATIENCE, SCALE_TOLERANCE, evaluate=lambda _, at, __: function(at)
        )

    # The rows

    def _with_precisions(self, precisions: np.ndarray | float) -> Problem:
        by_column = self.prior.precisions.copy()
        by_column[self.columns] = precisions
        return self.problem.with_prior(self.prior._replace(precisions=by_column))

    def _expansion(self, theta: np.ndarray) -> laplace.Expansion:
        total, wiggles, others = self.problem.total, self.wiggle_axes, self.other_axes
        value, gradient, hessian = (total * part for part in self.without_prior.expand(theta))
        return laplace.Expansion(
            Quadratic(value, gradient @ others, others.T @ hessian @ others),
            (self.from_theta @ theta)[None],
            (gradient @ wiggles)[None],
            (wiggles.T @ hessian @ wiggles)[None],
            (wiggles.T @ hessian @ others)[None],
        )

    def _mode(self, near: _Point, scales: np.ndarray) -> _Point:
        """A scale within the tolerance of zero is zero. For the solver, it is merely tiny."""
        smallest = SCALE_TOLERANCE / self.most**0.5
        scales = np.where(abs(scales) < smallest, 0, scales)
        problem = self._with_precisions((self.owners @ np.hypot(scales, smallest / 1e3)) ** -2)
        theta = problem.minimize(self._working(near, scales).theta, PATIENCE, 1e-3).coef
        return self._point(scales, theta)

    def _point(self, scales: np.ndarray, theta: np.ndarray) -> _Point:
        loss = self._expansion(theta)
        (_, gradient, hessian), cross = loss.in_coef, loss.cross[0]
        inverse = _solve(hessian, np.eye(len(hessian)))
        information = loss.curvature[0] - cross @ inverse @ cross.T
        score = information @ loss.effects[0] - loss.slopes[0] + cross @ inverse @ gradient
        criterion = float(np.nan_to_num(self._integral(loss, scales).marginal.value, nan=np.inf))
        # A loss that is not convex may curve downwards, by more than a wide prior makes up for.
        downwards = -np.linalg.eigvalsh(np.nan_to_num(information))[0]
        reach = (2 * downwards) ** -0.5 if downwards > 0 else np.inf
        return _Point(scales, theta, loss, criterion, inverse, information, score, reach)

    def _tilt(self, point: _Point, marginal: _Marginal) -> np.ndarray:
        """The slopes that the working model misses: its curvature changes as the mode moves."""
        tilt, here = np.zeros(len(point.scales)), self._half_log_det(point.loss, point.scales)
        for j in np.flatnonzero(point.scales):
            step = _NUDGE * point.scales[j]
            there = self._expansion(point.theta + step * marginal.theta_slopes[j])
            tilt[j] = (self._half_log_det(there, point.scales) - here) / step
        return tilt

    # The working model

    def _integral(self, loss: laplace.Expansion, scales: np.ndarray) -> laplace.Integral:
        return laplace.integrate(loss, self.owners[None] * 1.0, scales)

    def _half_log_det(self, loss: laplace.Expansion, scales: np.ndarray) -> np.ndarray:
        return (
            np.linalg.slogdet(laplace.precision(loss.curvature[0], scales @ self.owners.T))[1] / 2
        )

    def _wiggles(self, point: _Point, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their mode at any batch of scales, and the marginal value there, less a constant."""
        deviations = scales @ self.owners.T
        precision, pull = laplace.precision(point.information, deviations), deviations * point.score
        modes = np.linalg.solve(precision, pull[..., None])[..., 0]
        value = self._half_log_det(point.loss, scales) - np.vecdot(pull, modes) / 2
        return deviations * modes, np.where(abs(scales).max(-1) < point.reach, value, np.nan)

    def _working(self, point: _Point, scales: np.ndarray) -> _Marginal:
        loss, (wiggles, value) = point.loss, self._wiggles(point, scales)
        change = wiggles - loss.effects[0]
        move = -point.inverse @ (loss.in_coef.gradient + change @ loss.cross[0])
        found = self._integral(loss._replace(slopes=loss.slopes + loss.cross @ move), scales)
        (_, gradient, hessian), n = found.marginal, len(move)
        follow = np.vstack([-_solve(hessian[:n, :n], hessian[:n, n:]), np.eye(len(scales))])
        return _Marginal(
            Quadratic(value, gradient[n:], hessian[n:] @ follow),
            point.theta + self.other_axes @ move + self.wiggle_axes @ change,
            (self.other_axes @ follow[:n] + self.wiggle_axes @ found.effect_slopes[0] @ follow).T,
        )


def _solve(hessian: np.ndarray, right: np.ndarray) -> np.ndarray:
    """A correlation beside a standard deviation of zero has no curvature, and must not move."""
    return np.linalg.lstsq(np.nan_to_num(hessian), right, rcond=1e-13)[0]
