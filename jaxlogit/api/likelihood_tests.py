"""Likelihood figures and tests of a fit."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import chdtrc, xlogy

from jaxlogit.api.fitted import Fitted
from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import Lazily, weights_of, with_intercept
from jaxlogit.errors import ConvergenceError, DataError
from jaxlogit.families.family import Family
from jaxlogit.fitting import by_row, rank
from jaxlogit.fitting.problem import set_up
from jaxlogit.fitting.solve import expand_at, solve
from jaxlogit.inference import profile
from jaxlogit.runtime.memory import require_memory


def require_likelihood(fitted: Fitted, what: str) -> None:
    if fitted.estimate.n_imputations:
        raise DataError(f"A pooled fit has no {what}. Use wald_tests() or joint_test().")
    if not fitted.model.family.is_likelihood:
        raise DataError(
            f"There is no {what}: the loss is not a likelihood, since exp(−loss) does not sum to 1 "
            "over the outcomes. Use Wald or bootstrap intervals."
        )


def require_plain_likelihood(fitted: Fitted, what: str, robust_too: bool = True) -> None:
    require_likelihood(fitted, what)
    if fitted.model.is_shrunk:
        raise DataError(f"A penalised fit has no valid {what}. Use the bootstrap, or jl.fit_path.")
    if fitted.estimate.sample.weight_kind == "sampling" or (
        robust_too and fitted.estimate.cov_kind != "model"
    ):
        raise DataError(
            f"There is no {what} for a fit with robust errors, clusters or sampling_weights, "
            "since it would ignore them. Use wald_tests(), or Wald or bootstrap intervals."
        )


def grouping_terms(fitted: Fitted) -> np.ndarray:
    """The saturated model's loss, the log of the binomial coefficients, and the n of the BIC."""
    if not fitted.estimate.sample.has_trials:
        return np.array([0, 0, fitted.estimate.total])

    def of_block(block: Block) -> np.ndarray:
        assert block.trials is not None
        parts = [by_row.saturated_loss(block), by_row.log_combinations(block), block.trials > 0]
        return np.array(parts) @ weights_of(block)

    return fitted.figure(
        "grouping",
        lambda: np.sum(list(map(of_block, fitted.dataset("The deviance").blocks)), axis=0),
    )


def null_loss(fitted: Fitted) -> float:
    """The summed loss with only the intercept and the offset."""
    model, totals = fitted.model, fitted.estimate.outcomes
    if model.intercept and not model.has_offset:
        return -float(np.sum(xlogy(totals, totals / totals.sum())))
    return fitted.figure("null loss", lambda: _fitted_null_loss(fitted))


def _fitted_null_loss(fitted: Fitted) -> float:
    model, problem = fitted.model, fitted.solution("The null deviance").problem
    if not model.intercept:
        objective = problem.objective._replace(penalty=None)
        return float(expand_at(objective, np.zeros(model.size), 0).value * problem.total)
    bare = Lazily(
        lambda blocks: (b._replace(X=np.empty((len(b.y), 0))) for b in blocks), problem.blocks
    )
    blocks = tuple(bare) if isinstance(problem.blocks, tuple) else bare
    solved = solve(set_up(replace(model, penalty=None, unpenalised=np.ones(1, bool)), blocks))
    if solved.status:
        raise ConvergenceError(f"The null model did not converge. {solved.status.advice}")
    return float(solved.end.here.value * problem.total)


def profile_intervals(fitted: Fitted, level: float) -> np.ndarray:
    require_plain_likelihood(fitted, "profile interval")

    def find() -> np.ndarray:
        limits, present = fitted.coef[:, None] + np.zeros(2), ~np.isnan(fitted.blank)
        solved = fitted.solution("A profile interval")
        limits[present] += profile.profile_limits(solved, fitted.model.functionals[present], level)
        return limits

    return fitted.figure(f"profile {float(level)!r}", find).copy()


def coefficient_tests(fitted: Fitted) -> np.ndarray:
    """The p-value of a likelihood-ratio test for each coefficient."""

    def find() -> np.ndarray:
        p, present = fitted.blank.copy(), ~np.isnan(fitted.blank)
        p[present] = chdtrc(1, _ratios(fitted, list(fitted.model.functionals[present, None, :])))
        return p

    return fitted.figure("likelihood ratios", find).copy()


def term_hypotheses(fitted: Fitted) -> dict[str, np.ndarray]:
    """For each term that no interaction contains, the contrasts that are zero without it."""
    design, family, null_space = fitted.model.design, fitted.model.family, fitted.estimate.null
    parts = design.parts
    terms = [term for term in parts if not any(parts[term] < other for other in parts.values())]
    hypotheses = {}
    for term in terms:
        # Only what the other terms cannot stand in for is tested.
        columns = list(design.terms[term])
        null = null_space[columns] / np.abs(null_space).max(axis=0, initial=1e-300)
        axes = np.linalg.svd(null)[0] if null.any() else np.eye(len(columns))
        rows = np.zeros((len(columns), len(design.names)))
        rows[:, columns] = axes.T
        rows = rows[np.linalg.matrix_rank(null) if null.any() else 0 :]
        hypotheses[term] = np.kron(family.reporting, rows)
    return hypotheses


def term_tests(fitted: Fitted) -> pd.DataFrame:
    require_plain_likelihood(fitted, "likelihood-ratio test")
    by_term = term_hypotheses(fitted)
    terms, hypotheses = list(by_term), list(by_term.values())
    df = np.array([len(rows) for rows in hypotheses], int)
    chi2 = _ratios(fitted, hypotheses) * (df > 0) if terms else np.zeros(0)
    p = np.where(df > 0, chdtrc(df, chi2), np.nan)
    return pd.DataFrame({"chi2": chi2, "df": df, "p": p}, pd.Index(terms))


def compare(first: Fitted, second: Fitted) -> pd.Series:
    small, large = sorted((first, second), key=lambda fitted: fitted.estimate.n_free)
    for fitted in (small, large):
        require_plain_likelihood(fitted, "likelihood-ratio test")
        if fitted.model.is_firth:
            raise DataError(
                "Two Firth fits have different penalties. Use lr_tests() of the larger."
            )
    a, b = small.rows("Comparing fits"), large.rows("Comparing fits")
    if not np.array_equal(_observations(a), _observations(b)):
        raise DataError(
            f"The fits use different rows or outcomes ({len(a.y):,} and {len(b.y):,} rows). "
            "If values are missing, fit both to the rows that are complete for the larger model."
        )
    if not _same_loss(small.model.family, large.model.family):
        raise DataError("The fits use different losses, so neither is nested in the other.")
    df = large.estimate.n_free - small.estimate.n_free
    if df == 0 or not _spans(b, large.model.intercept, a, small.model.intercept):
        raise DataError(
            "The fits are not nested, or use different rows: one must have all that the other "
            "has, and more. Compare other fits to the same rows by their AIC."
        )
    chi2 = max(2 * large.estimate.total * (small.estimate.mean_loss - large.estimate.mean_loss), 0)
    return pd.Series({"chi2": chi2, "df": df, "p": chdtrc(df, chi2)})


def _observations(block: Block) -> np.ndarray:
    trials = np.ones(len(block.y)) if block.trials is None else block.trials
    return np.stack([block.y, trials, weights_of(block)])


def _same_loss(a: Family, b: Family) -> bool:
    probe = np.sin(np.arange(5.0 * a.n_predictors)).reshape(-1, 5) * 2
    return a.n_predictors == b.n_predictors and np.allclose(
        a.log_chances(probe), b.log_chances(probe)
    )


def _spans(large: Block, intercept: bool, small: Block, small_intercept: bool) -> bool:
    """Whether the large model's columns can give every linear predictor of the small one."""
    n, width = large.X.shape
    require_memory(16.0 * n * (width + small.X.shape[1]), "comparing fits", "Use lr_tests().")
    first, second = (np.zeros(n) if b.offset is None else b.offset for b in (small, large))
    own, others = with_intercept(large.X, False), with_intercept(small.X, small_intercept)
    both = np.column_stack([own, others, first - second])
    columns = np.ones(both.shape[1] + intercept, bool)
    return (
        not rank.span((large._replace(X=both),), intercept, columns).kept[width + intercept :].any()
    )


def _ratios(fitted: Fitted, hypotheses: list[np.ndarray]) -> np.ndarray:
    return profile.likelihood_ratios(fitted.solution("A likelihood-ratio test"), hypotheses)
