"""Choosing among the fits of a path, by their scores on the rows that each fold holds out."""

from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.checks import require_count
from jaxlogit.core.autodiff import row_derivatives
from jaxlogit.data.blocks import Block, Dataset
from jaxlogit.data.chunks import split_trials, take, weights_of
from jaxlogit.data.per_row import column_values
from jaxlogit.errors import DataError
from jaxlogit.evaluation import folds, scores
from jaxlogit.fitting.problem import Problem
from jaxlogit.runtime.threads import batches


def best_alphas(alphas: np.ndarray, cost: np.ndarray, se: np.ndarray) -> tuple[float, float]:
    """The best alpha, and the largest within one standard error of it."""
    best = np.argmin(cost)
    return float(alphas[best]), float(alphas[cost <= cost[best] + se[best]].max())


def held_out_weights(dataset: Dataset, cv: Any, groups: Any, seed: int) -> np.ndarray:
    """The weight of each single-trial row in each fold."""
    block: Block = next(iter(dataset.blocks))
    rows, source, trials = split_trials(block)
    if dataset.outcome.is_number:  # then the folds are balanced between its lower and upper values
        is_upper = rows.y > np.median(rows.y)
        rows = rows._replace(y=1.0 * (is_upper if is_upper.any() else rows.y == rows.y.max()))

    def codes(values: Any, role: str) -> np.ndarray:
        column = column_values(values, dataset.frame, dataset.n_rows, role, kept=dataset.kept)
        return pd.factorize(column, sort=True)[0][source]

    if isinstance(cv, str) or np.ndim(cv):
        if groups is not None:
            raise DataError("cv already gives each row its fold, so leave out groups.")
        held_out = folds.from_labels(codes(cv, "cv"), weights_of(rows))
    else:
        require_count(cv, "cv", least=2)
        if groups is None and dataset.other_clusters:
            raise DataError("Folds cannot keep crossed clusters whole. Name one kind in groups=.")
        together = rows.cluster if groups is None else codes(groups, "groups")
        counts = weights_of(rows) if dataset.weight_kind == "frequency" else trials
        generator = np.random.default_rng(seed)
        if together is None:
            held_out = folds.stratified(rows, counts, cv, generator)
        else:
            held_out = folds.grouped(rows, together, cv, generator)
    for left in () if dataset.outcome.is_number else weights_of(rows) - held_out:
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


def fold_score(name: str, problem: Problem, coefs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    model, rows = problem.model, take(problem.block._replace(weights=weights), weights > 0)
    family = model.family
    seen = np.arange(family.n_outcomes)[:, None] == rows.y

    def of_batch(some: slice) -> np.ndarray:
        z = model.predictors(rows.X, coefs[some], rows.offset)
        if name == "log_loss" and (family.scale != "odds" or family.outcome.is_number):
            constant = family.constants(rows.y)[1] if family.constants else 0
            losses = row_derivatives(family.loss, z, family.encode(rows.y), 0).value - constant
            return np.average(losses, axis=1, weights=rows.weights)
        log_p = family.log_chances(z)
        if family.outcome.is_number:
            by_row = (family.means(log_p[:, 1]) - rows.y) ** 2
        elif (
            name == "log_loss"
        ):  # from logarithms, so that a confident mistake costs a finite amount
            by_row = -np.where(seen, log_p, 0).sum(axis=1)
        elif family.has_event:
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
