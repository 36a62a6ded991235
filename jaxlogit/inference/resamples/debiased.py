"""Intervals for the true values, where the estimate is too biased for its resamples to give them.

Resamples of a shrunken estimate are all shrunken too, and say nothing of that bias. The usual
debiasing takes one Newton step on the unpenalised loss, which leaves much of it if alpha is large.
So the steps are run to the end. Where Firth's penalty applies, it removes the opposite bias that
maximum likelihood has with many columns, and elsewhere the fit's own bias reduction does. No
resample is used.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from jaxlogit.core.penalties import Firth
from jaxlogit.core.status import Status
from jaxlogit.data.blocks import Dataset
from jaxlogit.data.chunks import is_sparse, single_trials
from jaxlogit.errors import ConvergenceError, DataError
from jaxlogit.families.family import Family
from jaxlogit.fitting import method
from jaxlogit.fitting.divergence import diverging
from jaxlogit.fitting.problem import set_up
from jaxlogit.fitting.solve import solve
from jaxlogit.fitting.specification import specify
from jaxlogit.inference.bias import is_biased
from jaxlogit.inference.covariance.kinds import covariance_kind
from jaxlogit.inference.effects.estimands import Estimand, Linear
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.own_intervals import OwnIntervals, is_linear_prediction
from jaxlogit.inference.splines import in_curves

MOST_FOR_FIRTH = 200  # coefficients: its Hessian costs their cube for each row
MOST_ALL_DIVERGING = 10  # with more, the profile has many modes, and takes minutes or is lost
EVENTS_EACH = 5  # for each coefficient, without Firth's correction


@dataclass(frozen=True, eq=False)
class Debiased:
    """Limits from the fit with no shrinkage left, around the estimates of the user's own."""

    own: Fitted
    unshrunk: Fitted
    is_separated: bool  # then the likelihood is far from quadratic, and Wald's limits mislead

    @property
    def name(self) -> str:
        return "debiased profile" if self.is_separated else "debiased Wald"

    @property
    def note(self) -> str:
        kind = "profile" if self.is_separated else "Wald"
        origin = "the unpenalised fit" if self.own.model.is_shrunk else "the bias-reduced fit"
        origin = "Firth's fit" if self.unshrunk.model.is_firth else origin
        return (
            f"Debiased intervals are the {kind} limits of {origin}, and use no resample. They are "
            "for the true values, so they are not centred on these estimates."
        )

    @property
    def _method(self) -> str | None:
        """Firth's profile costs many refits, which only separated data need."""
        return "wald" if self.unshrunk.model.is_firth and not self.is_separated else None

    def limits(self, level: float, chosen: np.ndarray) -> np.ndarray:
        return OwnIntervals(self.unshrunk).limits(self._method, level, chosen)

    def infer(self, estimand: Estimand, level: float, rows_vary: bool) -> pd.DataFrame:
        if self.is_separated:
            table = self._profiled(estimand, level)
        else:
            table = OwnIntervals(self.unshrunk).infer(estimand, self._method, level, rows_vary)
        estimate = estimand.values(self.own.estimate.coef[None])[0]
        return table.assign(estimate=estimate, lower_error=0.0, upper_error=0.0, n_resamples=0)

    def _profiled(self, estimand: Estimand, level: float) -> pd.DataFrame:
        source = OwnIntervals(self.unshrunk)
        if not (isinstance(estimand, Linear) or is_linear_prediction(estimand)):
            raise DataError(
                "Without its penalty this fit is separated, so only coefficients, linear contrasts "
                "and logistic predictions have confidence intervals. Use method='percentile' for "
                "the spread of the shrunken estimate."
            )
        return source.profile_linear(estimand, level)


def debiased(fitted: Fitted, cluster: np.ndarray | None) -> Debiased | str:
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
    if not (by_firth or fitted.model.is_shrunk or is_biased(fitted)):
        return "it has no bias-reduced estimate"
    if not by_firth and fitted.model.is_shrunk and _n_events(family, outcomes) < EVENTS_EACH * size:
        return f"debiasing it needs {EVENTS_EACH} events for each of its {size:,} coefficients"
    try:
        is_endless = _diverging(data, family) if by_firth else np.zeros(fitted.model.size, bool)
        # Firth's Wald limits fail at the ends of a curve.
        by_firth = by_firth and (bool(is_endless.any()) or not in_curves(fitted.model.design).any())
        model = specify(data, family, Firth() if by_firth else None)
        solved = solve(set_up(model, single_trials(data.blocks)))
    except (DataError, ConvergenceError) as error:
        return f"it cannot be debiased ({error})"
    if solved.status != Status.CONVERGED:
        return "without the penalty it has no finite estimate"
    if (solved.problem.aliased & ~fitted.estimate.aliased).any():
        return "only the penalty tells some of its columns apart"
    unshrunk = Fitted.of(solved, data, covariance_kind(None, model, data))
    is_separated = bool(is_endless.any())
    is_hopeless = MOST_ALL_DIVERGING < unshrunk.estimate.n_free <= is_endless.sum()
    if is_hopeless or (is_separated and not _has_profile(unshrunk, is_endless)):
        return "without the penalty it has no finite estimate"
    return Debiased(fitted, unshrunk, is_separated)


def _diverging(data: Dataset, family: Family) -> np.ndarray:
    """Which coefficients have no finite estimate without a penalty."""
    model = specify(data, family, None)
    evidence = solve(set_up(model, single_trials(data.blocks))).evidence
    return np.zeros(model.size, bool) if evidence is None else diverging(model, evidence)


def _has_profile(firth: Fitted, among: np.ndarray) -> bool:
    """Robust errors have none, and it may be impossible to follow. The fit keeps the limits."""
    try:
        OwnIntervals(firth).limits("profile", 0.95, among[firth.model.is_reported])
    except (DataError, ConvergenceError):
        return False
    return True


def _n_events(family: Family, totals: np.ndarray) -> float:
    """Of all but the commonest outcome. A row with a number counts as one at most."""
    if not family.outcome.is_number:
        return totals.sum() - totals.max()
    return min(totals.sum(), totals[1]) if family.is_log_linear else totals.sum()
