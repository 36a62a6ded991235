"""Whether the point where Newton's method stopped is a finite, unique minimum."""

from typing import Any

import numpy as np

from jaxlogit.core import linear
from jaxlogit.core.objective import Objective
from jaxlogit.core.solvers import newton
from jaxlogit.core.solvers.hessians import as_operator, restrict
from jaxlogit.core.status import Status
from jaxlogit.fitting.model import Model

WELL_CONDITIONED = 1e-8


def is_proven(model: Model, free: np.ndarray, end: newton.State) -> Any:
    """Whether a finite minimum has been reached, for each member of any batch.

    When Newton's step is tiny and the Hessian well conditioned, the residuals after that step keep
    their signs and are orthogonal to X, which rules out any separating direction.
    """
    converged = end.status == Status.CONVERGED.value
    if end.here.hessian is None:
        return converged & model.penalises_every_slope
    # A user's prior may read a column and still leave it free, on one side or in a sum.
    loose = free & (model.by_coefficient(model.unshrunk_columns) | model.has_prior_function)
    return converged & is_well_conditioned(end.here.hessian, loose)


def is_well_conditioned(hessian: Any, chosen: np.ndarray) -> Any:
    """Among the chosen coefficients."""
    if not chosen.any():
        return np.True_
    with np.errstate(all="ignore"):
        largest = as_operator(hessian).among(chosen, fill=0).norm()
        is_clear = as_operator(hessian).among(chosen).exceeds(WELL_CONDITIONED * largest)
    # Columns have a size near 1, unless a far outlier escaped the sample that scaled them.
    return is_clear & (largest > 1e-12) & (largest < 1e6)


def unless_singular(objective: Objective, end: newton.State) -> newton.State:
    """A minimum along a curved valley is no estimate, though Newton's method arrives there."""
    if end.status != Status.CONVERGED:
        return end
    hessian = restrict(np.asarray(end.here.hessian), objective.moving(end.coef))
    sizes = np.sqrt(np.maximum(linear.diagonal(hessian), 1e-150))
    is_sound = np.linalg.eigvalsh(hessian / np.outer(sizes, sizes))[0] > 1e-9
    return end if is_sound else end._replace(status=np.int32(Status.SINGULAR))
