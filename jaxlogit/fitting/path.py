"""Following the estimate as a penalty weakens."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxlogit.core.status import Status
from jaxlogit.data.chunks import chosen_columns
from jaxlogit.errors import ConvergenceError, SeparationError
from jaxlogit.fitting.problem import Setup, pad, set_up
from jaxlogit.fitting.refit import Attempts, newton_refits, to_user
from jaxlogit.fitting.solve import Estimate, approximate_at, estimate, starting_point
from jaxlogit.runtime.progress import progress
from jaxlogit.runtime.tiles import padded_size


def null_fit(setup: Setup) -> tuple[Estimate, float]:
    """The fit with every penalised slope at zero, and the least multiple of the setup's L1
    penalty that holds them there."""
    spec, coef = setup.spec, np.zeros(setup.spec.shape)
    found = Estimate(setup, coef, np.nan, None, Status.CONVERGED, 0)
    if spec.unpenalised.any():
        X = chosen_columns(setup.block.X, False, spec.unpenalised[int(spec.intercept) :])
        free_only = replace(spec, penalty=None, unpenalised=np.ones(spec.unpenalised.sum(), bool))
        small = estimate(set_up(free_only, (setup.block._replace(X=X),)))
        if small.status != Status.CONVERGED:
            return estimate(setup), np.nan  # the same failure, in terms of all the columns
        coef[spec.unpenalised] = small.coef
        found = found._replace(theta=starting_point(setup, coef))
    gradient, l1 = approximate_at(setup, found.theta, order=1).gradient, setup.problem.l1
    return found, float(np.max(np.abs(gradient[l1 > 0]) / l1[l1 > 0])) * (1 + 1e-7)


def follow(
    setup: Setup, penalties: list[Any], weights: np.ndarray, start: np.ndarray
) -> np.ndarray:
    """The coefficients for each penalty and each weighting, along the first two axes."""
    padded = pad(weights.T, padded_size(setup.n_rows)).T
    thetas = np.stack([starting_point(setup, start)] * len(weights))
    attempts, coefs = Attempts(thetas, np.zeros(len(weights), bool)), []
    before, strengths = thetas, [float(np.max(penalty.alpha)) for penalty in penalties]
    with progress(len(penalties), "Following the path") as advance:
        for penalty in penalties:
            current = setup.with_penalty(penalty)
            guess = _extrapolate(attempts.theta, before, strengths[: len(coefs) + 1])
            before, attempts = (
                attempts.theta,
                newton_refits(current, padded, attempts._replace(theta=guess)),
            )
            coefs.append(to_user(setup, attempts.theta))
            for i in np.flatnonzero(~attempts.proven):
                coefs[-1][i] = _carefully(current.reweighted(weights[i]), int(i))
                thetas = attempts.theta.copy()
                thetas[i] = starting_point(setup, coefs[-1][i])
                attempts = attempts._replace(theta=thetas)
            advance(1)
    return np.stack(coefs)


def _extrapolate(last: np.ndarray, before: np.ndarray, strengths: list[float]) -> np.ndarray:
    """Carry on in a straight line to the last strength, but stop at zero."""
    if len(strengths) < 3:
        return last
    earlier, later = np.diff(strengths[-3:])
    guess = last + (last - before) * min(later / earlier, 1.5)
    return np.where(guess * last > 0, guess, 0)


def _carefully(setup: Setup, member: int) -> np.ndarray:
    found = estimate(set_up(setup.spec, setup.blocks))
    where = f"without fold {member}" if member else "of all the rows"
    if found.status == Status.SEPARATED:
        raise SeparationError(
            f"The unpenalised columns separate the fit {where}. Penalise them too."
        )
    if found.status != Status.CONVERGED:
        raise ConvergenceError(f"The fit {where} failed on the path. {found.status.advice}")
    return found.coef
