"""The log-likelihood, deviances and information criteria of a fit."""

from collections.abc import Iterator

import numpy as np
from scipy.special import betaln, xlogy

from jaxlogit.core.objective import expand_at
from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import Blocks, Lazily, chosen_columns, single_trials, weights_of
from jaxlogit.errors import ConvergenceError, DataError
from jaxlogit.families.binary import saturated_loss
from jaxlogit.fitting.model import Model
from jaxlogit.fitting.problem import set_up
from jaxlogit.fitting.solve import solve
from jaxlogit.inference.fitted import Fitted


def loglik(fitted: Fitted) -> float:
    return float(_grouping_terms(fitted)[1] - _summed_loss(fitted, "log-likelihood"))


def deviance(fitted: Fitted) -> float:
    return float(2 * (_summed_loss(fitted, "deviance") - _grouping_terms(fitted)[0]))


def null_deviance(fitted: Fitted) -> float:
    """With only the intercept, and any offset and fixed coefficients."""
    require_likelihood(fitted, "deviance")
    model, totals = fitted.model, fitted.estimate.outcomes
    if not model.family.has_null_model(model.has_offset):
        raise DataError("This model has no null deviance. Fit the null model, and use compare().")
    if _null_needs_rows(model):
        loss = fitted.cached("null loss", lambda: _fitted_null_loss(fitted))
    else:
        loss = -np.sum(xlogy(totals, totals / totals.sum()))
    return float(2 * (loss - _grouping_terms(fitted)[0]))


def has_null_deviance(fitted: Fitted) -> bool:
    model = fitted.model
    is_at_hand = fitted.data or "null loss" in fitted.cache or not _null_needs_rows(model)
    return bool(is_at_hand) and model.family.has_null_model(model.has_offset)


def criterion(fitted: Fitted, name: str) -> float:
    """The AIC or the BIC, by that name."""
    require_plain_likelihood(fitted, name, robust_too=False)
    if fitted.model.has_prior_function:
        raise DataError(
            f"A fit with a prior has no {name}, which is for maximum likelihood. Compare its "
            "predictions on other rows, as jl.evaluate does."
        )
    price = 2 if name == "AIC" else np.log(_grouping_terms(fitted)[2])
    count = fitted.estimate.n_effective or fitted.estimate.n_free
    return float(price * count - 2 * loglik(fitted))


def has_criteria(fitted: Fitted) -> bool:
    return not (fitted.model.is_shrunk or fitted.model.has_prior_function)


def require_ratio_tests(fitted: Fitted, robust_too: bool = True) -> None:
    require_plain_likelihood(fitted, "likelihood-ratio test", robust_too)
    if fitted.model.has_prior_function:
        raise DataError(
            "A fit with a prior has no likelihood-ratio test, since it does not "
            "maximise the likelihood. Use wald_tests(), joint_test() or conf_int()."
        )


def require_likelihood(fitted: Fitted, what: str) -> None:
    if fitted.estimate.n_imputations:
        raise DataError(f"A pooled fit has no {what}. Use wald_tests() or joint_test().")
    if not fitted.is_likelihood:
        raise DataError(
            f"There is no {what}: the loss is not a likelihood, since exp(−loss) does not sum to 1 "
            "over the outcomes. Use Wald or bootstrap intervals or, if it is a density or lacks "
            "only a constant, say so with likelihood=True."
        )


def require_plain_likelihood(fitted: Fitted, what: str, robust_too: bool = True) -> None:
    require_likelihood(fitted, what)
    if fitted.model.is_shrunk:
        raise DataError(f"A penalised fit has no valid {what}. Use the bootstrap, or jl.fit_path.")
    is_robust = fitted.estimate.cov_kind != "model" and fitted.estimate.dispersion is None
    if fitted.estimate.sample.weight_kind == "sampling" or (robust_too and is_robust):
        raise DataError(
            f"There is no {what} for a fit with robust errors, clusters or sampling_weights, "
            "since it would ignore them. Use wald_tests(), or Wald or bootstrap intervals."
        )


def _grouping_terms(fitted: Fitted) -> np.ndarray:
    """The saturated model's loss, the constant of the log-likelihood, and the n of the BIC."""
    constants = fitted.model.family.constants if fitted.is_likelihood else None
    if not (fitted.estimate.sample.has_trials or constants):
        return np.array([0, 0, fitted.estimate.total])

    def of_block(block: Block) -> np.ndarray:
        if constants:
            (rows,) = single_trials((block,))
            return np.vstack([constants(rows.y), np.ones(len(rows.y))]) @ weights_of(rows)
        assert block.trials is not None
        parts = [saturated_loss(block), log_combinations(block), block.trials > 0]
        return np.array(parts) @ weights_of(block)

    return fitted.cached(
        "grouping",
        lambda: np.sum(list(map(of_block, fitted.dataset("The deviance").blocks)), axis=0),
    )


def _summed_loss(fitted: Fitted, what: str) -> float:
    require_likelihood(fitted, what)
    return fitted.estimate.mean_loss * fitted.estimate.total


def _null_needs_rows(model: Model) -> bool:
    """If not, the null model gives every row each outcome's share of the total."""
    family = model.family
    is_shifted = model.has_offset or (family.has_event and bool(family.structure.fixed))
    return is_shifted or family.outcome.is_number or not (model.intercept and family.is_likelihood)


def _fitted_null_loss(fitted: Fitted) -> float:
    model, blocks = fitted.model, single_trials(fitted.dataset("The null deviance").blocks)
    kept = model.fixed_columns & ~model.wiggly_columns | (np.arange(model.width) < model.intercept)

    def narrowed(blocks: Blocks) -> Iterator[Block]:
        slopes = kept[int(model.intercept) :]
        return (block._replace(X=chosen_columns(block.X, False, slopes)) for block in blocks)

    if not kept.any():
        problem = fitted.optimum.problem
        objective = problem.objective._replace(penalty=None)
        return float(expand_at(objective, np.zeros(model.size), 0).value * problem.total)
    rows = tuple(narrowed(blocks)) if isinstance(blocks, tuple) else Lazily(narrowed, blocks)
    solved = solve(set_up(model.only(kept), rows))
    if solved.status:
        raise ConvergenceError(f"The null model did not converge. {solved.status.advice}")
    return float(solved.end.here.value * solved.problem.total)


def log_combinations(block: Block) -> np.ndarray:
    if block.trials is None:
        return np.zeros(len(block.y))
    return -np.log1p(block.trials) - betaln(block.y + 1, block.trials - block.y + 1)
