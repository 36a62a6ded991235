"""A whole path of penalties, and the choice among them by cross-validation."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.api import options
from jaxlogit.api.fit import finish, require_estimate
from jaxlogit.api.result import Fit
from jaxlogit.checks import require_choice, require_count, require_fraction
from jaxlogit.core.drivers import Solver
from jaxlogit.core.penalties import L1, L2, ElasticNet
from jaxlogit.data.blocks import Block, Dataset
from jaxlogit.data.chunks import require_in_memory, single_trials, split_trials, take, weights_of
from jaxlogit.data.per_row import column_values
from jaxlogit.data.prepare import prepare
from jaxlogit.errors import DataError
from jaxlogit.evaluation import scores
from jaxlogit.families.lookup import family_of
from jaxlogit.fitting import folds, hessian_free, path
from jaxlogit.fitting.problem import Problem, set_up
from jaxlogit.fitting.solve import Solved, solve
from jaxlogit.fitting.specification import per_column, specify
from jaxlogit.runtime.memory import require_memory
from jaxlogit.runtime.precision import in_float64
from jaxlogit.runtime.threads import batches, in_threads
from jaxlogit.storage import Stored

SCORES = ("log_loss", "accuracy", "auc", "brier")


@dataclass(frozen=True, eq=False, repr=False)
class Path(Stored):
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
    standardize: bool = False,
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
    event: Any = None,
    reference: Any = None,
    trials: Any = None,
    offset: Any = None,
    freq_weights: Any = None,
    sampling_weights: Any = None,
    cluster: Any = None,
) -> Path:
    """Fit an elastic net (by default L1) at many strengths, each starting from the one before.

    alphas: the strengths, or how many to take from the smallest that zeroes every slope down to
        `min_ratio` of it (1e-4, or 0.01 with more columns than rows).
    factors: multiplies alpha for each term, as a sequence or a dict. Zero leaves a term free.
    cv: the number of folds, a fold label for each row, or None for no cross-validation. Folds are
        stratified by outcome, and keep each of `groups` (by default the `cluster`) together.
        The chosen fit has the groups as its clusters.
    score: "log_loss", "accuracy", "auc" or "brier". rule: "best" or "1se".
    The other keywords are those of `jl.fit`.

    >>> import jaxlogit as jl
    >>> path = jl.fit_path("type ~ .", jl.datasets.pima_train(), standardize=True, rule="1se")
    >>> float(path.fit.coef["skin"])
    0.0
    """
    require_choice(score, "score", SCORES)
    require_choice(rule, "rule", ("best", "1se"))
    require_count(seed, "seed", least=0)
    if cv is None and (groups is not None or (score, rule, seed) != ("log_loss", "best", 0)):
        raise DataError("groups, score, rule and seed are for cross-validation, but cv is None.")
    family = family_of(loss)
    if not family.has_event and score == "auc":
        raise DataError("AUC is for a binary outcome. Use log_loss, accuracy or brier.")
    dataset = prepare(
        model,
        data,
        intercept=intercept,
        multiclass=not family.has_event,
        event=event,
        reference=reference,
        trials=trials,
        offset=offset,
        freq_weights=freq_weights,
        sampling_weights=sampling_weights,
        cluster=cluster,
        needs={"may_be_sparse": True},
        also_required=[value for value in (groups, cv) if isinstance(value, str)],
    )
    require_in_memory(dataset, "fit_path")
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
    held_out = None if cv is None else _held_out(dataset, cv, groups, seed)
    n_fits = len(alphas) * (1 if held_out is None else 1 + len(held_out))
    require_memory(24.0 * n_fits * null.size, "this path", "Ask for fewer alphas.")

    # If the weakest ridge can do without Hessians, so can the others.
    weakest = replace(specified, penalty=penalty(alphas[-1]))
    pilot = hessian_free.solve(weakest, blocks, Solver())
    problem = set_up(weakest, blocks) if pilot is None else pilot.problem
    training = weights_of(problem.block)[None]
    if held_out is not None:
        training = np.vstack([training, np.maximum(training - held_out, 0)])
    coefs = path.follow(problem, alphas / alphas[-1], training, null)

    index = pd.Index(alphas, name="alpha")
    in_use = np.count_nonzero(specified.by_predictor(coefs[:, 0]), axis=1) > 0
    table = pd.DataFrame({"n_nonzero": in_use[:, int(specified.intercept) :].sum(axis=1)}, index)
    alpha, best, one_se, by_fold = float(alphas[-1]), None, None, None
    if held_out is not None:
        scored = in_threads(
            lambda k: _score(score, problem, coefs[:, 1 + k], held_out[k]), range(len(held_out))
        )
        by_fold = pd.DataFrame(np.column_stack(list(scored)), index)
        table["mean"], table["se"] = mean, se = folds.pooled(by_fold.to_numpy(), held_out.sum(1))
        best, one_se = _choose(alphas, -mean if score in ("accuracy", "auc") else mean, se)
        alpha = best if rule == "best" else one_se

    alike = bool(np.all(factors[int(specified.intercept) :] == 1))
    chosen = specify(dataset, family, penalty(alpha, 1.0) if alike else penalty(alpha))
    start = coefs[np.argmax(alphas == alpha), 0]
    if groups is not None:
        dataset = _clustered(dataset, groups)
    chosen = replace(chosen, as_wide=problem.model.as_wide)
    fit = finish(dataset, solve(replace(problem, model=chosen), init=start), None)
    fitted = fit._fitted
    coef = pd.DataFrame(
        fitted.model.reported(coefs[:, 0]) + fitted.nan_if_aliased, index, fitted.model.index
    )
    return Path(coef, table, by_fold, score, best, one_se, alpha, fit)


def _clustered(dataset: Dataset, groups: Any) -> Dataset:
    """Rows that folds keep together stay together in resamples, unless their clusters are wider."""
    labels = column_values(groups, dataset.frame, dataset.n_rows, "groups", kept=dataset.kept)
    codes, distinct = pd.factorize(labels)
    if dataset.n_clusters is not None and dataset.n_clusters <= len(distinct):
        return dataset
    blocks = tuple(block._replace(cluster=codes) for block in dataset.blocks)
    return replace(dataset, blocks=blocks, n_clusters=len(distinct))


def _choose(alphas: np.ndarray, cost: np.ndarray, se: np.ndarray) -> tuple[float, float]:
    """The best alpha, and the largest within one standard error of it."""
    best = np.argmin(cost)
    return float(alphas[best]), float(alphas[cost <= cost[best] + se[best]].max())


def _alphas(alphas: Any, min_ratio: float | None, largest: float, problem: Problem) -> np.ndarray:
    if np.ndim(alphas) == 0:
        require_count(alphas, "alphas")
        if min_ratio is None:
            min_ratio = 0.01 if problem.n_rows <= len(problem.scale) else 1e-4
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


def _held_out(dataset: Dataset, cv: Any, groups: Any, seed: int) -> np.ndarray:
    """The weight of each single-trial row in each fold."""
    block: Block = next(iter(dataset.blocks))
    rows, source, trials = split_trials(block)

    def codes(values: Any, role: str) -> np.ndarray:
        column = column_values(values, dataset.frame, dataset.n_rows, role, kept=dataset.kept)
        return pd.factorize(column, sort=True)[0][source]

    if isinstance(cv, str) or np.ndim(cv):
        if groups is not None:
            raise DataError("cv already gives each row its fold, so leave out groups.")
        held_out = folds.from_labels(codes(cv, "cv"), weights_of(rows))
    else:
        require_count(cv, "cv", least=2)
        together = rows.cluster if groups is None else codes(groups, "groups")
        counts = weights_of(rows) if dataset.weight_kind == "frequency" else trials
        generator = np.random.default_rng(seed)
        if together is None:
            held_out = folds.stratified(rows, counts, cv, generator)
        else:
            held_out = folds.grouped(rows, together, cv, generator)
    for left in weights_of(rows) - held_out:
        present = np.bincount(
            rows.y.astype(int), left > 1e-9 * weights_of(rows), len(dataset.outcome.labels)
        )
        if not present.all():
            label = dataset.outcome.labels[int(present.argmin())]
            raise DataError(
                f"One fold holds every row with the outcome {label!r}, so the other folds "
                "cannot be fitted."
            )
    return held_out


def _score(name: str, problem: Problem, coefs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    model, rows = problem.model, take(problem.block._replace(weights=weights), weights > 0)
    seen = np.arange(model.family.n_outcomes)[:, None] == rows.y

    def of_batch(some: slice) -> np.ndarray:
        log_p = model.family.log_chances(model.predictors(rows.X, coefs[some], rows.offset))
        if name == "log_loss":  # from logarithms, so that a confident mistake costs a finite amount
            by_row = -np.where(seen, log_p, 0).sum(axis=1)
        elif model.family.has_event:
            return getattr(scores, name)(rows.y, np.exp(log_p[:, 1]), rows.weights)
        elif name == "brier":
            by_row = np.sum((np.exp(log_p) - seen) ** 2, axis=1)
        else:
            by_row = log_p.argmax(axis=1) == rows.y
        return np.average(by_row, axis=1, weights=rows.weights)

    values = np.concatenate(list(map(of_batch, batches(len(coefs), 64.0 * seen.size))))
    if np.isnan(values).any():
        raise DataError(
            f"A fold has one outcome only, so it has no {name}. Use fewer folds, or log_loss."
        )
    return values
