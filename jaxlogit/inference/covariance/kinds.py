"""Which covariance a fit gets, from the `cov` option and from how its rows were sampled."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.data.blocks import Dataset
from jaxlogit.data.chunks import chunks
from jaxlogit.errors import DataError
from jaxlogit.fitting.model import Model
from jaxlogit.fitting.solved import Solved
from jaxlogit.inference.covariance import dispersion, leverage, sandwich, several_ways
from jaxlogit.inference.covariance.between_groups import FEW_GROUPS, for_few_groups
from jaxlogit.inference.covariance.dispersion import Dispersion, PearsonTest
from jaxlogit.inference.covariance.strata import of_whole_rows
from jaxlogit.names import listing

UNLESS_OVERDISPERSED = "model, unless overdispersed"  # the default with trials
OVERDISPERSED = "overdispersed"  # what that becomes, if the counts are
_BY_MODEL = ("model", "quasi")


def covariance_kind(cov: str | None, model: Model, dataset: Dataset) -> str | None:
    """Which covariance the fit has, if it has a valid one."""
    if cov is not None and cov not in sandwich.KINDS:
        raise DataError(f"cov must be one of {listing(sandwich.KINDS)}, not {cov!r}.")
    if model.is_shrunk:
        if cov is not None:
            raise DataError(
                "A penalised fit has no valid Wald errors. Leave out cov, and bootstrap."
            )
        return None
    if model.prior is not None:
        _require_laplace_applies(model, dataset)
    if dataset.strata is not None:
        if cov not in (None, *leverage.POWERS):
            raise DataError(
                f"cov={cov!r} would ignore strata and fpc. Leave out cov, or use 'CR2'."
            )
        cov = cov or "survey"
    is_likelihood = model.family.is_taken_for_likelihood or cov in _BY_MODEL
    needs_sandwich = {
        "cluster": dataset.n_clusters is not None,
        "sampling_weights": dataset.weight_kind == "sampling",
        "a loss that is not a likelihood": not is_likelihood,
    }
    cause = next((name for name, applies in needs_sandwich.items() if applies), None)
    kind = cov or (_usual_sandwich(dataset) if cause else "model")
    if cause and kind in _BY_MODEL:
        raise DataError(f"cov={kind!r} would be wrong with {cause}. Leave out cov, or use 'CR2'.")
    if model.is_firth and cause == "a loss that is not a likelihood":
        raise DataError(
            "Firth's penalty corrects a likelihood, and robust errors are not valid with it. Pass "
            "cov='model' if the outcome is as variable as a Poisson count, or use jl.L2(alpha)."
        )
    if model.is_firth and kind not in _BY_MODEL:
        raise DataError(
            "Robust errors are not valid with Firth's penalty. Fit without the penalty, merging "
            "rare categories if the data are separated."
        )
    if kind in ("HC2", "HC3") and (dataset.n_clusters or not model.family.has_leverages):
        raise DataError(
            f"{kind} needs each row's leverage, so a binary or Poisson model and no cluster. "
            f"Use 'CR{kind[2]}'."
        )
    if model.family.structure.has_several_factors and kind != "model":
        raise DataError(
            "Robust errors need independent groups, which several grouping factors do not leave. "
            "Leave out cov."
        )
    if kind == "quasi" and not model.family.has_residuals:
        raise DataError("cov='quasi' is for a binary or Poisson model. Use 'CR2'.")
    if cov is not None or kind != "model":
        return kind
    family = model.family
    if dataset.has_trials and (family.has_residuals or family.has_group_effects):
        return UNLESS_OVERDISPERSED
    return FEW_GROUPS if family.structure.effects else kind


def _require_laplace_applies(model: Model, dataset: Dataset) -> None:
    if dataset.weight_kind == "sampling":
        remedy = "Leave out prior=" if model.has_prior_function else "For s(x), use ns(x, df=4)"
        raise DataError(
            "A prior is weighed against the summed log-likelihood, whose scale sampling_weights "
            f"leave arbitrary. {remedy}."
        )
    if model.family.structure.information == "expected":
        raise DataError(
            "Laplace's errors rest on the posterior's observed curvature. Leave out information=."
        )


def _usual_sandwich(dataset: Dataset) -> str:
    """The plain one is too small when a few units carry much of the variance."""
    is_sampled = dataset.n_clusters is not None or dataset.weight_kind == "sampling"
    if is_sampled or dataset.has_trials:
        return "CR2"
    return "CR3" if dataset.outcome.is_number else "HC0"  # counts have long tails


def takes_whole_rows(cov: str | None, dataset: Dataset) -> bool:
    """Beside `trials`, whoever names a robust covariance doubts that a row's are independent."""
    return dataset.has_trials and dataset.strata is None and cov not in (None, "model")


class WholeRows(NamedTuple):
    data: Dataset
    test: PearsonTest


def with_rows_as_units(solved: Solved, data: Dataset) -> WholeRows | None:
    """For a sandwich or resamples of single trials: the data by whole rows, if overdispersed."""
    if not counts_single_trials(data) or not solved.problem.model.family.has_residuals:
        return None
    if (found := dispersion.if_overdispersed(solved, data)) is None:
        return None
    whole = in_whole_rows(data)
    return WholeRows(whole, found) if whole.by_row else None


def in_whole_rows(data: Dataset) -> Dataset:
    """As they were, if they are a survey whose design does not allow it."""
    if data.strata is None:
        return replace(data, by_row=True)
    strata = of_whole_rows(data.strata, next(iter(data.blocks)), data.weight_kind == "sampling")
    return data if strata is None else replace(data, by_row=True, strata=strata)


def counts_single_trials(data: Dataset) -> bool:
    return data.has_trials and not data.by_row and data.n_clusters is None


class Covariance(NamedTuple):
    kind: str | None
    root: np.ndarray | None
    degrees: Any = None  # the source of its degrees of freedom
    whole_rows: Dataset | None = None  # the data, if a sandwich took rows in place of their trials


def bread_of(solved: Solved, kind: str | None) -> np.ndarray:
    """The root of the model's own covariance over θ, with no rows if nothing has an error."""
    problem = solved.problem
    if kind is None or not problem.free.any():
        return np.zeros((0, problem.model.size))
    return sandwich.root_at(solved)


def covariance(solved: Solved, data: Dataset, kind: str | None, bread: np.ndarray) -> Covariance:
    if kind is None:
        return Covariance(None, None)
    if not len(bread):
        return Covariance("model" if kind in (UNLESS_OVERDISPERSED, FEW_GROUPS) else kind, bread)
    family = solved.problem.model.family
    if kind == UNLESS_OVERDISPERSED and family.has_group_effects:
        if dispersion.varies_within_groups(solved, data):
            if family.structure.has_several_factors:
                raise DataError(
                    "The counts vary more than the random terms allow, so the errors would be too "
                    "small. Number the rows in a column, and add it as a term: (1 | row)."
                )
            return Covariance(OVERDISPERSED, *_robust(solved, data, "CR2", bread))
        kind = FEW_GROUPS if family.structure.effects else "model"
    if kind == UNLESS_OVERDISPERSED:
        return _if_overdispersed(solved, data, bread)
    if kind == FEW_GROUPS:
        groups = for_few_groups(solved)
        return Covariance("model", groups.root, groups)
    if kind not in ("model", "quasi"):
        one_way = functools.partial(_robust, solved, kind=kind, bread=bread)
        if data.other_clusters:
            return Covariance(kind, *several_ways.combined(data, solved.changes(bread), one_way))
        if kind in leverage.POWERS and (whole := with_rows_as_units(solved, data)):
            # As in `_if_overdispersed`, with the sandwich of trials in place of the model's.
            (of_trials, _), (of_rows, degrees) = one_way(data), one_way(whole.data)
            scaled = of_trials * np.sqrt(whole.test.factor)
            larger = _larger(scaled, of_rows, solved.changes(bread))
            return Covariance(kind, larger, degrees, whole.data)
        return Covariance(kind, *one_way(data))
    root = solved.changes(bread)
    if kind == "quasi":
        found = dispersion.of_all_rows(solved, data)
        scaled = root * np.sqrt(found.factor)
        return Covariance(kind, scaled, Dispersion(found, scaled, root))
    return Covariance(kind, root)


def _robust(solved: Solved, data: Dataset, kind: str, bread: np.ndarray) -> tuple[np.ndarray, Any]:
    problem, family = solved.problem, solved.problem.model.family
    if kind in leverage.POWERS:
        is_sampled = data.weight_kind == "sampling"
        rows = sandwich.observations(data.blocks, is_sampled, family.n_predictors, data.by_row)
        found = sandwich.corrected(solved, rows, data.n_clusters, kind, data.strata)
        root, degrees = found.root, found.satterthwaite
    else:
        at = (chunks(data.blocks), solved.theta, bread)
        root = sandwich.sandwich_root(family, problem.units, *at, kind, data.sample)
        root, degrees = solved.changes(root), None
    if problem.model.prior is not None:
        # The rows' scores show how the mode varies, but not what the prior alone leaves unknown.
        # And those of separated rows vanish, so Laplace's errors are the least that it can have.
        unknown = solved.changes(sandwich.prior_root(solved, bread) @ bread)
        root = _larger(np.vstack([root, unknown]), solved.changes(bread), solved.changes(bread))
    return root, degrees


def _if_overdispersed(solved: Solved, data: Dataset, bread: np.ndarray) -> Covariance:
    """The larger of the quasi-binomial covariance and the sandwich of whole rows.

    The first is wrong when the rows' trials differ much in number, and the second is noisy.
    """
    root = solved.changes(bread)
    found = dispersion.if_overdispersed(solved, data)
    if found is None:
        return Covariance("model", root)
    larger = np.sqrt(found.factor) * root
    if not solved.problem.model.is_firth:
        robust, _ = _robust(solved, replace(data, by_row=True), "CR3", bread)
        larger = _larger(larger, robust, root)
    return Covariance(OVERDISPERSED, larger, Dispersion(found, larger, root))


def _larger(root: np.ndarray, other: np.ndarray, model_root: np.ndarray) -> np.ndarray:
    whitening = np.linalg.pinv(model_root, rtol=1e-15)
    return sandwich.root_of_larger(root @ whitening, other @ whitening) @ model_root
