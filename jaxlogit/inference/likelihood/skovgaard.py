"""The likelihood-ratio statistic of a model with many terms, adjusted to follow its χ².

There the deviance rises too much, so true hypotheses are rejected too often. Skovgaard's (2001)
adjustment needs only the score and the curvature under the hypothesis. It is derived for canonical
links, and with the observed curvature it serves the others too.
"""

import numpy as np

from jaxlogit.core.solvers.hessians import as_operator
from jaxlogit.fitting.solved import Solved
from jaxlogit.inference.bias import is_biased
from jaxlogit.inference.fitted import Fitted

ADJUSTED = "adjusted_chi2"  # its column in a table of tests
_LEAST_RISE = 1e-4  # below it, the adjustment is a ratio of rounding errors


def needs_adjusting(fitted: Fitted) -> bool:
    """If the estimate is biased. Terms that have no effect are not, so their number counts too."""
    estimate = fitted.estimate
    return estimate.may_be_biased and (estimate.is_crowded or is_biased(fitted))


def adjusted_rise(solved: Solved, restricted: np.ndarray, df: int) -> float:
    """`restricted` is θ at the best fit under the hypothesis, which holds `df` values still."""
    problem, free = solved.problem, solved.problem.free
    here, there = solved.end.here, problem.expand(restricted)
    rise = max(2 * problem.total * float(there.value - here.value), 0)
    if rise < _LEAST_RISE:
        return rise
    curvature, own = (as_operator(at.hessian).restrict(free) for at in (there, here))
    score = -there.gradient * free
    by_score = problem.total * score @ curvature.solve(score, free, np.zeros(len(free)))[0]
    by_gradient = problem.total * score @ (solved.theta - restricted)
    log_ratio = (
        df / 2 * np.log(by_score / rise)
        + np.log(rise / by_gradient)
        + np.sum(np.log(curvature.pivots() / own.pivots()))  # half that of the determinants
    )
    return float((rise - log_ratio) ** 2 / rise)
