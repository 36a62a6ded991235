"""All that a robust covariance knows of a model: each unit's score, and its information."""

from typing import NamedTuple

import numpy as np

from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import split_trials, sum_by, weights_of
from jaxlogit.families.family import Family
from jaxlogit.families.joint import one_row_each
from jaxlogit.fitting.basis import Basis
from jaxlogit.fitting.by_row import row_terms
from jaxlogit.fitting.joint import JointBasis


class Units(NamedTuple):
    """The terms of the objective in one chunk, for one copy of each. They are the last axis.

    Information is held as factors F, with FᵀF the k × k matrix, so that a row costs k and not k².
    A cluster's factors are those of its units, stacked.
    """

    scores: np.ndarray  # coordinates × units
    factors: np.ndarray  # rank × coordinates × units
    copies: np.ndarray
    cluster: np.ndarray | None
    stratum: np.ndarray | None
    weights: np.ndarray | float = 1.0  # of one copy: a sampling weight, which scales its variance

    @property
    def leverage(self) -> np.ndarray:
        """The trace of each information, in coordinates where their sum is the identity."""
        return np.einsum("rkn,rkn->n", self.factors, self.factors)

    def information(self, weights: np.ndarray | float = 1.0) -> np.ndarray:
        """Summed over all the copies, each times its entry of `weights`."""
        return ((self.factors * (self.copies * weights)) @ self.factors.mT).sum(axis=0)


def units_of(
    family: Family,
    basis: Basis,
    theta: np.ndarray,
    axes: np.ndarray,
    block: Block,
    copies: np.ndarray,
) -> Units:
    """Along the rows of `axes`. Each row's weight is shared between its `copies`."""
    if isinstance(basis, JointBasis):
        return _joint_units(basis, theta, axes, block, copies)
    columns, K = basis.columns(block.X), family.n_predictors
    z = theta.reshape(*theta.shape[:-1], K, -1) @ columns
    terms = row_terms(family, z if block.offset is None else z + block.offset[..., None, :], block)
    each = (weights_of(block) / np.where(copies > 0, copies, 1))[..., None, :]
    moves = axes.reshape(*axes.shape[:-1], K, -1).swapaxes(-2, -3) @ columns[..., None, :, :]
    scores = np.einsum("...pn,...pkn->...kn", terms.score * each, moves)
    roots = _cholesky(terms.information * each[..., None, :])
    factors = np.einsum("...rpn,...pkn->...rkn", roots, moves)
    return Units(scores, factors, copies, block.cluster, block.stratum, each[..., 0, :])


def _joint_units(
    basis: JointBasis, theta: np.ndarray, axes: np.ndarray, block: Block, copies: np.ndarray
) -> Units:
    rows, source, _ = split_trials(block)
    scores, factors = basis.units(rows).by_unit(theta, axes, 2)
    if block.group is not None:
        cluster = None if rows.cluster is None else rows.cluster[one_row_each(rows)]
        return Units(scores, factors, np.ones(scores.shape[1]), cluster, None)
    each = weights_of(rows) / np.where(copies > 0, copies, 1)[source]
    scores, factors = scores * each, factors * np.sqrt(each)
    if (
        block.trials is not None
    ):  # only the plain sandwich leaves them unsplit, and it needs no more
        scores, factors = sum_by(source, scores.T, len(copies)).T, factors[..., :0]
    return Units(scores, factors, copies, block.cluster, block.stratum, each)


def copies_of(block: Block, is_sampled: bool) -> np.ndarray:
    """A sampling weight scales one observation, where a frequency weight repeats it."""
    weights = weights_of(block)
    copies = (weights > 0) * 1.0 if is_sampled else weights
    return copies if block.trials is None else copies * (block.trials > 0)


def _cholesky(matrices: np.ndarray) -> np.ndarray:
    """R with RᵀR each row's matrix. Curvature that is zero or negative gives a row of zeros."""
    left, roots = matrices, np.zeros_like(matrices)
    for j in range(matrices.shape[-2]):
        pivot = left[..., j, j, :]
        sound = pivot > 1e-12 * np.abs(matrices[..., j, j, :])
        scale = sound / np.sqrt(np.where(sound, pivot, 1))
        roots[..., j, :, :] = row = left[..., j, :, :] * scale[..., None, :]
        left = left - row[..., None, :] * row[..., None, :, :]
    return roots
