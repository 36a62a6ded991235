"""Newton's steps for a batch of lassos, each from the Hessian of its own few coefficients.

Near its solution, as on a path, a lasso's signs are almost known. So solve with those signs, and
exchange at once every coefficient that proves wrong (block principal pivoting). That takes a round
or two. It need not end, however, and then the search in `proximal` takes over.

The members differ in their number of coefficients, so their vectors are joined end to end.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from jaxlogit.core import linear
from jaxlogit.core.control import select
from jaxlogit.core.solvers import proximal
from jaxlogit.core.solvers.hessians import Formed, sound_pivots

_MAX_ROUNDS = 12
_OWN_SHARE = 0.5  # of a column's curvature that the others cannot take over, as a guess
_FAR_LIFT = 0.01
_EPS = np.finfo(float).eps


class Cached:
    """A Hessian that keeps its last Cholesky factor, for the next step with the same support."""

    def __init__(self, matrix: np.ndarray) -> None:
        self.matrix = matrix
        self.support, self.factor = b"", matrix[:0, :0]

    def solve(self, rhs: np.ndarray, used: np.ndarray) -> np.ndarray:
        if (support := used.tobytes()) != self.support:
            self.factor = linear.cholesky(self.matrix.take(used, 0).take(used, 1))
            self.support = support
        return linear.cho_solve(self.factor, rhs[used])


def lifted(
    grams: Sequence[np.ndarray], ridge: np.ndarray, l1: np.ndarray, is_far: np.ndarray
) -> list[Cached]:
    """Each XᵀWX with its ridge, and with the extra curvature that `proximal` explains."""
    diagonal = np.concatenate([gram.diagonal() for gram in grams]) + ridge
    lift = np.where(is_far, _FAR_LIFT, _EPS ** (2 / 3)).repeat(list(map(len, grams)))
    diagonal *= 1 + lift * (l1 > 16 * _EPS * diagonal)
    for gram, own in zip(grams, _spans(grams), strict=True):
        gram.flat[:: len(gram) + 1] = diagonal[own]
    return list(map(Cached, grams))


def directions(lasso: proximal.Lasso, hessians: Sequence[Cached]) -> tuple[np.ndarray, np.ndarray]:
    """The joined steps, and whether each is the true one."""
    coef, gradient, l1, _, scale = lasso
    matrices, unsettled = [hessian.matrix for hessian in hessians], np.arange(len(hessians))
    spans, owner = _spans(matrices), unsettled.repeat(list(map(len, matrices)))
    diagonal = np.concatenate([matrix.diagonal() for matrix in matrices])

    # The first guess at each sign is where a step in that coefficient alone would end.
    pull = _OWN_SHARE * diagonal * coef - gradient
    signs, support = np.sign(pull), abs(pull) >= l1
    step, mapped, pivots = np.zeros_like(coef), np.zeros_like(coef), np.ones_like(coef)
    for _ in range(_MAX_ROUNDS):
        downhill, leaving = -(gradient + l1 * signs), np.where(support, 0, -coef)
        for member in unsettled.tolist():
            own, hessian = spans[member], hessians[member]
            move, (used,) = leaving[own], support[own].nonzero()
            if len(used):
                move[used] = hessian.solve(downhill[own] - hessian.matrix.dot(move), used)
                pivots[own][used] = hessian.factor.diagonal()
            step[own], mapped[own] = move, hessian.matrix.dot(move)

        slope = gradient + mapped
        is_wrong = np.where(support, l1 * signs * (coef + step) < 0, abs(slope) > l1)
        unsettled = np.unique(owner[is_wrong])
        if not len(unsettled):
            break
        signs, support = np.where(support, signs, -np.sign(slope)), support ^ is_wrong

    is_singular = support & ~sound_pivots(pivots, diagonal, scale)
    is_true = np.ones(len(hessians), bool)
    for member in {*unsettled, *owner[is_singular]}:
        own, hessian = spans[member], Formed(matrices[member])
        step[own], is_true[member] = proximal.direction(select(lasso, own), hessian)
    return step, is_true


def _spans(matrices: Sequence[np.ndarray]) -> list[slice]:
    """Where each member's entries lie in a joined vector."""
    edges = itertools.accumulate(map(len, matrices), initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(edges)))
