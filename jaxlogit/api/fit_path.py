"""A whole path of penalties, and the choice among them by cross-validation."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.api import options
from jaxlogit.api.result import Fit
from jaxlogit.api.structure import Likelihood
from jaxlogit.checks import require_choice, require_count, require_fraction
from jaxlogit.core.penalties import L1, L2, ElasticNet
from jaxlogit.data.blocks import Dataset
from jaxlogit.data.chunks import require_in_memory, single_trials, weights_of
from jaxlogit.data.per_row import column_values
from jaxlogit.data.prepare import prepare
from jaxlogit.errors import DataError
from jaxlogit.evaluation import folds
from jaxlogit.evaluation.cross_validation import best_alphas, fold_score, held_out_weights
from jaxlogit.families.lookup import require_simple
from jaxlogit.fitting import path
from jaxlogit.fitting.failures import require_estimate
from jaxlogit.fitting.problem import Problem, set_up
from jaxlogit.fitting.solve import solve, solve_mild_ridge
from jaxlogit.fitting.solved import Solved
from jaxlogit.fitting.specification import per_column, specify
from jaxlogit.inference.fitted import Fitted
from jaxlogit.runtime.memory import require_memory
from jaxlogit.runtime.precision import in_float64
from jaxlogit.runtime.threads import in_threads
from jaxlogit.storage import Stored

SCORES = ("log_loss", "accuracy", "auc", "brier")


@dataclass(frozen=True, eq=False, repr=False)
class Path(Stored, tag="path"):
    """The result of `jl.fit_path`. Its tables have a row for each alpha, the largest first."""

    coef: pd.DataFrame
    scores: pd.DataFrame  # n_nonzero and, if cross-validated, the mean and se of the score
    fold_scores: pd.DataFrame | None
    score: str
    best_alpha: float | None
    alpha_1se: float | None  # the largest whose score is within one standard error of the best
    alpha: float  # the chosen one; without cross-validation, the smallest
    fit: Fit  # of all the rows, at `alpha`

    @property
    def alphas(self) -> np.ndarray:
        return self.coef.index.to_numpy(copy=True)

    def __repr__(self) -> str:
        how = "the smallest" if self.fold_scores is None else f"by cross-validated {self.score}"
        return f"A path of {len(self.coef)} alphas. Chose {self.alpha:.4g}, {how}.\n\n{self.fit!r}"


@options.explaining_habits
@in_float64
def fit_path(
    model: Any,
    data: Any,
    *,
    l1_ratio: float = 1.0,
    standardize: bool = True,
    factors: Any = 1.0,
    alphas: Any = 100,
    min_ratio: float | None = None,
    cv: Any = 5,
    groups: Any = None,
    score: str = "log_loss",
    rule: str = "best",
    seed: int = 0,
    loss: Any = "logistic",
    intercept: bool = True,
    fixed: Mapping[str, float] | None = None,
    event: Any = None,
    reference: Any = None,
    trials: Any = None,
    offset: Any = None,
    freq_weights: Any = None,
    sampling_weights: Any = None,
    cluster: Any = None,
) -> Path:
    """Fit an elastic net (by default L1) at many strengths, each starting from the one before.

    standardize: penalise each slope per standard deviation of its column, as glmnet does, so that
        the fit does not depend on the columns' units. Coefficients stay in those units.
    alphas: the strengths, or how many to take from the smallest that zeroes every slope down to
        `min_ratio` of it (1e-4, or 0.01 with more columns than rows).
    factors: multiplies alpha for each term, as a sequence or a dict. Zero leaves a term free.
    cv: the number of folds, a fold label for each row, or None for no cross-validation. Folds are
        stratified by outcome, and keep each of `groups` (by default the `cluster`) together.
        The chosen fit has the groups as its clusters.
    score: "log_loss", "accuracy", "auc" or "brier". rule: "best" or "1se".
    The other keywords are those of `jl.fit`.

    >>> import jaxlogit as jl
    >>> path = jl.fit_path("type ~ .", jl.datasets.pima_train(), rule="1se")
    >>> float(path.fit.coef["skin"])
    0.0
    """
    require_choice(score, "score", SCORES)
    require_choice(rule, "rule", ("best", "1se"))
    require_count(seed, "seed", least=0)
    if cv is None and (groups is not None or (score, rule, seed) != ("log_loss", "best", 0)):
        raise DataError("groups, score, rule and seed are for cross-validation, but cv is None.")
    require_simple(loss)
    likelihood = Likelihood(loss, fixed=fixed)
    dataset = prepare(
        model,
        data,
        intercept=intercept,
        event=event,
        reference=reference,
        trials=trials,
        offset=offset,
        freq_weights=freq_weights,
        sampling_weights=sampling_weights,
        cluster=cluster,
        also_required=[value for value in (groups, cv) if isinstance(value, str)],
        **likelihood.reading(sparse=True, random=False),
    )
    require_in_memory(dataset, "fit_path")
    family = likelihood.family(dataset)
    if dataset.outcome.is_number and score in ("accuracy", "auc"):
        raise DataError(
            f"{score} is for classes, and this outcome is a number. Use log_loss or brier."
        )
    if not family.has_event and score == "auc":
        raise DataError("AUC is for a binary outcome. Use log_loss, accuracy or brier.")
    factors = per_column(factors, dataset, "factors")
    if not factors.any():
        raise DataError("No term is penalised, so there is no path. Use jl.fit.")

    def penalty(alpha: float, by_term: Any = factors) -> Any:
        if l1_ratio in (0, 1):
            return (L1 if l1_ratio else L2)(alpha * by_term, standardize)
        return ElasticNet(alpha * by_term, l1_ratio, standardize)

    blocks = single_trials(dataset.blocks)
    specified = specify(dataset, family, penalty(1))
    problem = set_up(replace(specified, penalty=L1(factors, standardize)), blocks)
    null = path.null_fit(problem)
    if isinstance(null, Solved):
        require_estimate(dataset, null)
        null = null.coef
    largest = path.largest_alpha(problem, null)
    alphas = _alphas(alphas, min_ratio, largest / max(l1_ratio, 1e-3), problem)
    held_out = None if cv is None else held_out_weights(dataset, cv, groups, seed)
    n_fits = len(alphas) * (1 if held_out is None else 1 + len(held_out))
    require_memory(24.0 * n_fits * null.size, "this path", "Ask for fewer alphas.")

    # If the weakest ridge can do without Hessians, so can the others.
    weakest = replace(specified, penalty=penalty(alphas[-1]))
    pilot = solve_mild_ridge(weakest, blocks)
    problem = set_up(weakest, blocks) if pilot is None else pilot.problem
    training = weights_of(problem.block)[None]
    if held_out is not None:
        training = np.vstack([training, np.maximum(training - held_out, 0)])
    coefs = path.follow(problem, alphas / alphas[-1], training, null)

    index = pd.Index(alphas, name="alpha")
    in_use = np.count_nonzero(specified.layout.by_predictor(coefs[:, 0]), axis=1) > 0
    in_use &= ~specified.fixed_columns
    table = pd.DataFrame({"n_nonzero": in_use[:, int(specified.intercept) :].sum(axis=1)}, index)
    alpha, best, one_se, by_fold = float(alphas[-1]), None, None, None
    if held_out is not None:
        scored = in_threads(
            lambda k: fold_score(score, problem, coefs[:, 1 + k], held_out[k]), range(len(held_out))
        )
        by_fold = pd.DataFrame(np.column_stack(list(scored)), index)
        table["mean"], table["se"] = mean, se = folds.pooled(by_fold.to_numpy(), held_out.sum(1))
        best, one_se = best_alphas(alphas, -mean if score in ("accuracy", "auc") else mean, se)
        alpha = best if rule == "best" else one_se

    alike = bool(np.all(factors[int(specified.intercept) :] == 1))
    chosen = specify(dataset, family, penalty(alpha, 1.0) if alike else penalty(alpha))
    start = coefs[np.argmax(alphas == alpha), 0]
    if groups is not None:
        dataset = _clustered(dataset, groups)
    fitted = Fitted.checked(solve(replace(problem, model=chosen), init=start), dataset, None)
    coef = pd.DataFrame(
        fitted.model.reported(coefs[:, 0]) + fitted.nan_if_aliased, index, fitted.model.index
    )
    return Path(coef, table, by_fold, score, best, one_se, alpha, Fit(fitted))


def _clustered(dataset: Dataset, groups: Any) -> Dataset:
    """Rows that folds keep together stay together in resamples, unless their clusters are wider."""
    labels = column_values(groups, dataset.frame, dataset.n_rows, "groups", kept=dataset.kept)
    codes, distinct = pd.factorize(labels)
    if dataset.n_clusters is not None and dataset.n_clusters <= len(distinct):
        return dataset
    blocks = tuple(block._replace(cluster=codes) for block in dataset.blocks)
    return replace(dataset, blocks=blocks, n_clusters=len(distinct))


def _alphas(alphas: Any, min_ratio: float | None, largest: float, problem: Problem) -> np.ndarray:
    if np.ndim(alphas) == 0:
        require_count(alphas, "alphas")
        if min_ratio is None:
            min_ratio = 0.01 if problem.n_rows <= problem.model.width else 1e-4
        require_fraction(min_ratio, "min_ratio")
        if not largest > 1e-300:
            raise DataError(
                "No penalised column is related to the outcome: every slope stays zero."
            )
        require_memory(24.0 * alphas * problem.free.size, "this path", "Ask for fewer alphas.")
        return largest * np.geomspace(1, min_ratio, alphas)
    alphas = np.asarray(alphas)
    numeric = alphas.size and alphas.dtype.kind in "iuf"
    if min_ratio is not None or not (numeric and np.all(np.isfinite(alphas) & (alphas > 0))):
        raise DataError("A list of alphas must hold positive numbers, and takes no min_ratio.")
    return np.unique(alphas.astype(float))[::-1]
