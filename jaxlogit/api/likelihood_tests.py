"""Likelihood figures and tests of a fit."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import chdtrc, xlogy

from jaxlogit.api.fitted import Fitted
from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import Lazily, chunks, weights_of, with_intercept
from jaxlogit.errors import ConvergenceError, DataError
from jaxlogit.fitting import by_row, rank
from jaxlogit.fitting.model import Specification
from jaxlogit.fitting.problem import set_up
from jaxlogit.fitting.solve import estimate
from jaxlogit.inference import profile
from jaxlogit.runtime.memory import require_memory


def require_likelihood(fitted: Fitted, what: str) -> None:
    if not fitted.spec.loss.is_likelihood:
        raise DataError(
            f"There is no {what}: the loss is not a likelihood, since exp(−loss) does not sum to 1 "
            "over the outcomes. Use Wald or bootstrap intervals."
        )


def require_plain_likelihood(fitted: Fitted, what: str, robust_too: bool = True) -> None:
    require_likelihood(fitted, what)
    if fitted.spec.is_shrunk:
        raise DataError(f"A penalised fit has no valid {what}. Use the bootstrap, or jl.fit_path.")
    if fitted.dataset.weight_kind == "sampling" or (robust_too and fitted.cov_kind != "model"):
        raise DataError(
            f"There is no {what} for a fit with robust errors, clusters or sampling_weights, "
            "since it would ignore them. Use Wald or bootstrap intervals."
        )


def grouping_terms(fitted: Fitted) -> tuple[float, float, float]:
    """The saturated model's loss, the log of the binomial coefficients, and the n of the BIC."""
    dataset, sums = fitted.dataset, np.zeros(3)
    if not dataset.has_trials:
        return 0.0, 0.0, fitted.found.setup.total
    for block in dataset.blocks:
        assert block.trials is not None
        parts = [by_row.saturated_loss(block), by_row.log_combinations(block), block.trials > 0]
        sums += np.array(parts) @ weights_of(block)
    return sums[0], sums[1], sums[2]


def null_loss(fitted: Fitted) -> float:
    """The summed loss with only the intercept and the offset."""
    setup, spec = fitted.found.setup, fitted.spec
    if spec.intercept and not fitted.dataset.has_offset:
        return -float(np.sum(xlogy(setup.outcomes, setup.outcomes / setup.total)))
    if not spec.intercept:
        total = 0.0
        for block in chunks(setup.blocks):
            z = by_row.linear_predictor(block.X, np.zeros(spec.shape), block.offset)
            total += weights_of(block) @ by_row.row_terms(spec.loss, z, block).loss
        return float(total)
    bare = Lazily(
        lambda blocks: (b._replace(X=np.empty((len(b.y), 0))) for b in blocks), setup.blocks
    )
    blocks = tuple(bare) if isinstance(setup.blocks, tuple) else bare
    found = estimate(set_up(replace(spec, penalty=None, unpenalised=np.ones(1, bool)), blocks))
    if found.status:
        raise ConvergenceError(f"The null model did not converge. {found.status.advice}")
    return found.value * setup.total


def profile_intervals(fitted: Fitted, level: float) -> np.ndarray:
    require_plain_likelihood(fitted, "profile interval")
    fitted.require_unchanged()
    assert fitted.root is not None
    limits = (fitted.reported(fitted.coef) + fitted.blank)[:, None] + np.zeros(2)
    present = ~np.isnan(fitted.blank)
    functionals = fitted.functionals[present] @ fitted.to_user
    limits[present] += profile.profile_limits(fitted.found, fitted.root, functionals, level)
    return limits


def coefficient_tests(fitted: Fitted) -> np.ndarray:
    """The p-value of a likelihood-ratio test for each coefficient."""
    p, present = fitted.blank.copy(), ~np.isnan(fitted.blank)
    p[present] = chdtrc(1, _ratios(fitted, list(fitted.functionals[present, None, :])))
    return p


def term_tests(fitted: Fitted) -> pd.DataFrame:
    require_plain_likelihood(fitted, "likelihood-ratio test")
    design, K = fitted.dataset.design, fitted.spec.n_classes
    parts = design.parts
    terms = [term for term in parts if not any(parts[term] < other for other in parts.values())]
    hypotheses = []
    for term in terms:
        # Only what the other terms cannot stand in for is tested.
        columns = list(design.terms[term])
        null = fitted.null[columns] / np.abs(fitted.null).max(axis=0, initial=1e-300)
        axes = np.linalg.svd(null)[0] if null.any() else np.eye(len(columns))
        rows = np.zeros((len(columns), len(design.names)))
        rows[:, columns] = axes.T
        rows = rows[np.linalg.matrix_rank(null) if null.any() else 0 :]
        hypotheses.append(rows if K is None else np.kron(rows, np.eye(K)[1:]))
    df = np.array([len(rows) for rows in hypotheses], int)
    chi2 = _ratios(fitted, hypotheses) * (df > 0) if terms else np.zeros(0)
    p = np.where(df > 0, chdtrc(df, chi2), np.nan)
    return pd.DataFrame({"chi2": chi2, "df": df, "p": p}, pd.Index(terms))


def compare(first: Fitted, second: Fitted) -> pd.Series:
    small, large = sorted((first, second), key=lambda fitted: fitted.found.setup.free.sum())
    for fitted in (small, large):
        require_plain_likelihood(fitted, "likelihood-ratio test")
        if fitted.spec.is_firth:
            raise DataError(
                "Two Firth fits have different penalties. Use lr_tests() of the larger."
            )
    a, b = small.rows("Comparing fits"), large.rows("Comparing fits")
    if not np.array_equal(_observations(a), _observations(b)):
        raise DataError(
            f"The fits use different rows or outcomes ({len(a.y):,} and {len(b.y):,} rows). "
            "If values are missing, fit both to the rows that are complete for the larger model."
        )
    if not _same_loss(small.spec, large.spec):
        raise DataError("The fits use different losses, so neither is nested in the other.")
    df = int(large.found.setup.free.sum() - small.found.setup.free.sum())
    if df == 0 or not _spans(b, large.spec.intercept, a, small.spec.intercept):
        raise DataError(
            "The fits are not nested, or use different rows: one must have all that the other "
            "has, and more. Compare other fits to the same rows by their AIC."
        )
    chi2 = max(2 * large.found.setup.total * (small.mean_loss - large.mean_loss), 0)
    return pd.Series({"chi2": chi2, "df": df, "p": chdtrc(df, chi2)})


def _observations(block: Block) -> np.ndarray:
    trials = np.ones(len(block.y)) if block.trials is None else block.trials
    return np.stack([block.y, trials, weights_of(block)])


def _same_loss(a: Specification, b: Specification) -> bool:
    if a.n_classes or b.n_classes:
        return a.n_classes == b.n_classes
    probe = np.linspace(-2, 2, 5)
    return np.allclose(by_row.chances(a.loss, probe), by_row.chances(b.loss, probe))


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
    fitted.require_unchanged()
    assert fitted.root is not None
    return profile.likelihood_ratios(
        fitted.found, fitted.root, [h @ fitted.to_user for h in hypotheses]
    )
