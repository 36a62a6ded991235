"""Cross-validation folds, each as the weight that it holds out of every row."""

import numpy as np

from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import weights_of, whole_numbers
from jaxlogit.errors import DataError


def stratified(
    rows: Block, counts: np.ndarray, n_folds: int, generator: np.random.Generator
) -> np.ndarray:
    """Deal out each outcome's observations evenly. A row's copies may go to different folds."""
    counts = whole_numbers(
        counts * (weights_of(rows) > 0), "Cross-validation", "Give cv a fold for each row"
    )
    if not n_folds <= counts.sum() < 1e9:
        raise DataError(f"{counts.sum():,} observations cannot be dealt into {n_folds:,} folds.")
    held, dealt = np.zeros((n_folds, len(counts))), 0
    for outcome in np.unique(rows.y):
        members = np.flatnonzero(rows.y == outcome)
        left = counts[members]
        # Carrying on from the last outcome keeps the folds' sizes even too.
        sizes = (left.sum() + (dealt - np.arange(n_folds) - 1) % n_folds) // n_folds
        dealt += left.sum()
        for fold, size in enumerate(sizes):
            held[fold, members] = drawn = generator.multivariate_hypergeometric(left, size)
            left = left - drawn
    return held * weights_of(rows) / np.maximum(counts, 1)


def grouped(
    rows: Block, groups: np.ndarray, n_folds: int, generator: np.random.Generator
) -> np.ndarray:
    """Place whole groups, largest first, in the fold that most lacks their outcomes."""
    outcomes = rows.y.astype(int)
    shares = np.zeros((groups.max() + 1, outcomes.max() + 1))
    np.add.at(shares, (groups, outcomes), weights_of(rows))
    if np.count_nonzero(shares.any(axis=1)) < n_folds:
        raise DataError(f"There are fewer groups than the {n_folds} folds. Ask for fewer folds.")
    shares /= shares.sum(axis=0)
    shuffled = generator.permutation(len(shares))
    filled, fold_of = np.zeros((n_folds, shares.shape[1])), np.zeros(len(shares), int)
    for group in shuffled[np.argsort(-shares[shuffled].sum(axis=1), kind="stable")]:
        fold_of[group] = np.argmin(filled @ shares[group] + 1e-9 * filled.sum(axis=1))
        filled[fold_of[group]] += shares[group]
    return from_labels(fold_of[groups], weights_of(rows))


def from_labels(labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return (labels == np.unique(labels[weights > 0])[:, None]) * weights


def pooled(scores: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean over folds (the last axis), weighted by their sizes, and its standard error."""
    mean = np.average(scores, axis=-1, weights=sizes)
    variance = np.average((scores - mean[..., None]) ** 2, axis=-1, weights=sizes)
    return mean, np.sqrt(variance / (len(sizes) - 1))
