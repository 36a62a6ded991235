"""Intervals for the true coefficients of a penalised fit.

Resamples of a shrunken estimate are all shrunken too, and say nothing of that bias. The usual
debiasing takes one Newton step on the unpenalised loss, which leaves much of it if alpha is large.
So the steps are run to the end. Where Firth's penalty applies, it removes the opposite bias that
maximum likelihood has with many columns.
"""

from dataclasses import replace

import numpy as np

from jaxlogit.core.penalties import Firth
from jaxlogit.core.status import Status
from jaxlogit.data.chunks import is_sparse, single_trials
from jaxlogit.errors import ConvergenceError, DataError
from jaxlogit.families.family import Family
from jaxlogit.fitting import method
from jaxlogit.fitting.problem import set_up
from jaxlogit.fitting.solve import solve
from jaxlogit.fitting.specification import specify
from jaxlogit.inference.covariance.kinds import covariance_kind
from jaxlogit.inference.fitted import Fitted

MOST_FOR_FIRTH = 200  # coefficients: its Hessian costs their cube for each row
EVENTS_EACH = 5  # for each coefficient, without Firth's correction


def debiased(fitted: Fitted, cluster: np.ndarray | None) -> Fitted | str:
    """The fit with no shrinkage left, or the reason why there is none."""
    block, family = fitted.rows("Debiasing")._replace(cluster=cluster), fitted.model.family
    n_clusters = None if cluster is None else int(cluster.max()) + 1
    data = replace(fitted.dataset("Debiasing"), blocks=(block,), n_clusters=n_clusters)
    size, outcomes = np.count_nonzero(~fitted.is_fixed), fitted.estimate.outcomes
    if data.weight_kind == "sampling":
        trials = data.n_rows if block.trials is None else block.trials.sum()
        outcomes = outcomes / outcomes.sum() * trials
    if outcomes.sum() <= size or method.is_too_wide(fitted.model):
        return f"its {size:,} coefficients are too many to debias"
    is_random_sample = cluster is None and data.weight_kind != "sampling" and data.strata is None
    by_firth = family.has_expected_information and is_random_sample
    by_firth = by_firth and size <= MOST_FOR_FIRTH and not is_sparse(block.X)
    if not by_firth and _n_events(family, outcomes) < EVENTS_EACH * size:
        return f"debiasing it needs {EVENTS_EACH} events for each of its {size:,} coefficients"
    try:
        model = specify(data, family, Firth() if by_firth else None)
        solved = solve(set_up(model, single_trials(data.blocks)))
    except (DataError, ConvergenceError) as error:
        return f"it cannot be debiased ({error})"
    if solved.status != Status.CONVERGED:
        return "without the penalty it has no finite estimate"
    if (solved.problem.aliased & ~fitted.estimate.aliased).any():
        return "only the penalty tells some of its columns apart"
    return Fitted.of(solved, data, covariance_kind(None, model, data))


def _n_events(family: Family, totals: np.ndarray) -> float:
    """Of all but the commonest outcome. A row with a number counts as one at most."""
    if not family.outcome.is_number:
        return totals.sum() - totals.max()
    return min(totals.sum(), totals[1]) if family.is_log_linear else totals.sum()
