"""Why a fit has no estimate, in words, with a remedy."""

import itertools

import numpy as np

from jaxlogit.core.kinks import with_kink_named
from jaxlogit.core.status import Status
from jaxlogit.data.blocks import Dataset
from jaxlogit.data.suspects import cause_of_separation, separating_values
from jaxlogit.errors import ConvergenceError, DataError, SeparationError
from jaxlogit.fitting.divergence import diverging
from jaxlogit.fitting.limits import Recession
from jaxlogit.fitting.method import DEVIATION_ROUNDING
from jaxlogit.fitting.model import CustomPenalty, Model
from jaxlogit.fitting.separation import Cone
from jaxlogit.fitting.solved import Solved
from jaxlogit.names import listing

_OF_CORRELATIONS = (
    " A correlation means nothing beside a standard deviation of zero. So if it has a prior, keep "
    "each of those from zero, by adding its logarithm to the prior."
)


def require_estimate(dataset: Dataset, solved: Solved) -> None:
    model, status = solved.problem.model, solved.status
    if _met_a_kink(solved):
        advice = Status.KINK.advice
        advice = advice if model.prior is None else advice.replace("penalty", "prior")
        raise ConvergenceError(f"The fit did not converge. {advice}")
    if solved.evidence is not None:
        terms = list(
            itertools.compress(
                model.labels, model.reported(diverging(model, solved.evidence) * 1.0)
            )
        )
        if isinstance(solved.evidence, Recession):
            raise _without_limit(model, solved.evidence, terms, separating_values(dataset, terms))
        remedy = cause_of_separation(dataset, terms) or separating_values(dataset, terms) + (
            f"{_holding(model, 'penalty=jl.Firth() or ')}, or merge rare categories."
        )
        raise SeparationError(
            f"The data are separated: some rows' outcomes are predicted perfectly, so there is no "
            f"finite estimate for {listing(terms, limit=12)}. {remedy}",
            terms,
        )
    if _has_idle_correlation(solved):
        raise ConvergenceError(f"The posterior has no mode.{_OF_CORRELATIONS}")
    if status != Status.CONVERGED and model.has_prior_function:
        has_correlations = model.family.structure.effects > 1
        raise ConvergenceError(
            f"The fit did not converge in {solved.end.n_steps:,} steps. Check that the prior is a "
            "log density that is finite and smooth wherever the coefficients may go, and limit "
            f"them with bounds= where it is not.{_OF_CORRELATIONS * has_correlations}"
        )
    if status == Status.NOT_FINITE and not model.family.is_monotone and not solved.end.n_steps:
        raise ConvergenceError(
            "The loss or its derivatives are NaN or infinite at the start. Check that it is finite "
            "for every row's outcome, and check any init= and fixed=: thresholds must be in order."
        )
    if status != Status.CONVERGED:
        raise ConvergenceError(
            f"The fit did not converge in {solved.end.n_steps:,} steps. {status.advice}"
        )


def _holding(model: Model, others: str = "") -> str:
    """The advice on how to keep a coefficient finite."""
    if model.prior is None:
        return f"Fit with {others}penalty=jl.L2(alpha) or a Cauchy prior="
    return "Give each a prior= that falls on both sides, such as a Cauchy"


def _has_idle_correlation(solved: Solved) -> bool:
    """Whether a prior was satisfied only by the rounding of a standard deviation of zero."""
    model, basis = solved.problem.model, solved.problem.basis
    if model.prior is None or model.prior.curvatures is None or model.family.structure.effects < 2:
        return False
    rounded = basis.natural((basis.matrix() @ solved.theta)[basis.bounded], DEVIATION_ROUNDING)
    is_read = (model.prior.curvatures[basis.bounded] > 0) & (model.layout.bounds[:, 0] < 0)
    return bool(np.any(is_read & (np.abs(rounded - solved.coef[basis.bounded]) > 0.05)))


def _met_a_kink(solved: Solved) -> bool:
    model = solved.problem.model
    is_custom = isinstance(model.penalty, CustomPenalty) or model.has_prior_function
    # A cone is proof of separation, which would remain once any kink was mended.
    if not (is_custom and solved.status) or isinstance(solved.evidence, Cone):
        return False
    with np.errstate(all="ignore"):
        return with_kink_named(solved.problem.objective, solved.end) == Status.KINK


def _without_limit(model: Model, limit: Recession, terms: list[str], cause: str) -> Exception:
    is_main = model.is_effect | np.isin(model.labels, ["Intercept"])
    is_own = model.family.structure.parameters
    endless = (
        f"loss keeps falling as {listing(terms, limit=12)} {'grow' if terms[1:] else 'grows'} "
        "without end, so there is no finite estimate."
    )
    if terms and is_own and not np.isin(model.labels, terms)[is_main].any():
        return SeparationError(
            f"The {endless} "
            "A simpler model may fit as well: leave it out, hold it with fixed=, or bound it.",
            terms,
        )
    if model.family.structure.effects and set(terms) & {*model.labels[model.family.n_main :]}:
        return SeparationError(
            f"The data are separated within the groups of {model.family.structure.within}: the "
            f"{endless} {cause}{_holding(model)}, or leave out the random term and pass cluster=.",
            terms,
        )
    if terms:
        limits = "fixed=" if model.family.structure.effects else "fixed= or bounds"
        return SeparationError(
            f"The data are separated: the {endless} "
            f"{cause}{_holding(model)}, merge rare categories, or use {limits}.",
            terms,
        )
    names = [model.labels[j] for j in np.unique(np.nonzero(np.abs(limit.flat) > limit.rounding)[0])]
    return DataError(
        f"The data cannot tell apart the values of {listing(names)}: "
        "they can change with no change in the loss. Leave one out, or hold it with fixed=."
    )
