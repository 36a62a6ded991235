"""The likelihood-ratio tests of many sets of further columns, each added to a fit alone.

In a long table, columns that do not belong barely move the fit. So its own Hessian serves for every
Newton step of every refit, and one pass over the rows takes a step in all of them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.core.autodiff import row_derivatives
from jaxlogit.core.solvers.hessians import Formed
from jaxlogit.core.units.rows import Rows
from jaxlogit.data.chunks import chunks
from jaxlogit.fitting import method
from jaxlogit.fitting.solved import Solved

_LEAST_NEW = 1e-8  # the share of a set's information that the fit's own columns must leave


class _Chunk(NamedTuple):
    rows: Rows
    z: np.ndarray  # of the fit
    losses: np.ndarray
    added: np.ndarray  # sets × columns × rows


def falls_in_deviance(solved: Solved, columns_of: Callable[[Any], np.ndarray]) -> np.ndarray:
    """For each set, or NaN if it needs a refit of its own. The model has one predictor.

    `columns_of` gives them for some rows of X, as sets × columns × rows.
    """
    problem, bread = solved.problem, _observed_root(solved)
    loss = problem.objective.loss
    parts, scores, own, cross = [], 0.0, 0.0, 0.0
    for block in chunks((problem.block,)):
        rows, added = problem.units(block), columns_of(block.X)
        assert isinstance(rows, Rows)
        z = rows.predictors(solved.theta)
        losses, residuals, curvatures = row_derivatives(loss, z, rows.y)
        weighted = added * (rows.weights * curvatures.ravel())
        scores += added @ (rows.weights * residuals.ravel())
        own += weighted @ added.mT
        cross += rows.X.transposed_times(weighted.reshape(-1, z.size))
        parts.append(_Chunk(rows, z, losses, added))

    # Along the rows of the bread, the fit's own information is the identity.
    scores, own = np.asarray(scores), np.asarray(own)
    cross = (cross @ bread.T).reshape(*scores.shape, -1)
    information = own - cross @ cross.mT
    is_new = np.linalg.eigvalsh(information)[:, 0] > _LEAST_NEW * np.einsum("sjj->s", own)

    sets, falls = np.flatnonzero(is_new), np.full(len(scores), np.nan)
    moves, coef = np.zeros((len(scores), len(bread))), np.zeros(scores.shape)
    gradient, fallen, last = np.zeros(moves.shape), np.zeros(len(scores)), np.zeros(len(scores))
    for n_steps in range(method.STEPS_FOR_ADDED_COLUMNS):
        left = scores[sets] - np.einsum("sjk,sk->sj", cross[sets], gradient[sets])
        step = np.linalg.solve(information[sets], left[..., None])[..., 0]
        to_come = np.vecdot(left, step) + np.vecdot(gradient[sets], gradient[sets])
        coef[sets] -= step
        moves[sets] -= gradient[sets] - np.einsum("sjk,sj->sk", cross[sets], step)

        # What is still to come is wrong by the factor by which the steps shrink.
        rate = np.sqrt(to_come / np.maximum(last[sets], 1e-300)) if n_steps else 1.0
        total, last[sets] = fallen[sets] + to_come, to_come
        is_settled = rate * to_come < method.ADDED_COLUMNS_TOLERANCE * np.maximum(total, 1)
        falls[sets[is_settled]] = np.maximum(total[is_settled], 0)
        sets = sets[~is_settled & (rate <= 1)]
        if not len(sets):
            break
        sums = [_after(part, loss, sets, moves[sets] @ bread, coef[sets]) for part in parts]
        fallen[sets], slopes, scores[sets] = (sum(each) for each in zip(*sums, strict=True))
        gradient[sets] = slopes @ bread.T
        sets = sets[fallen[sets] > 0]
    return falls


def _observed_root(solved: Solved) -> np.ndarray:
    """A with AᵀA the inverse Hessian. A probit's errors rest on the expected one instead."""
    free, hessian = solved.problem.free, solved.problem.total * solved.end.here.hessian
    return Formed(hessian).restrict(free).inverse_root()[free]


def _after(
    part: _Chunk, loss: Any, sets: np.ndarray, moves: np.ndarray, coef: np.ndarray
) -> tuple[Any, Any, Any]:
    """In these refits: the fall in deviance, and the gradients over θ and the added columns."""
    rows, added = part.rows, part.added if len(sets) == len(part.added) else part.added[sets]
    z = part.z + rows.X.times(moves) + (coef[:, None] @ added)[:, 0]
    losses, residuals, _ = row_derivatives(loss, z[:, None], rows.y, 1)
    residuals = rows.weights * residuals[:, 0]
    fall = 2 * (part.losses - losses) @ rows.weights
    return fall, rows.X.transposed_times(residuals), (added @ residuals[..., None])[..., 0]
