"""The best of the optima of Firth's penalised likelihood, for a batch of fits.

The penalty rewards information, and an extreme row holds much of that while its chance is far
from 0 and 1. So there can be one optimum where the slopes stay small for that row's sake, and
another where they follow the other rows and it holds none. Either may be the better.
"""

from collections.abc import Callable, Iterator

import numpy as np

from jaxlogit.core.firth import potential_leverages
from jaxlogit.core.objective import Objective
from jaxlogit.core.solvers import newton
from jaxlogit.fitting import method

_PLAIN_STEPS = 4  # too few for separated rows to lose all their curvature
_MOST_PULLED = 6  # rows, from any one point
_MOST_ROUNDS = 5

Minimize = Callable[[Objective, np.ndarray, int, float], newton.State]
Starts = Iterator[tuple[np.ndarray, np.ndarray]]  # some members' numbers, and a θ for each


def better_optima(
    objective: Objective, thetas: np.ndarray, values: np.ndarray, minimize: Minimize
) -> tuple[np.ndarray, np.ndarray]:
    """Which of the fits that ended at `thetas` can do better, and a point near each one's best."""
    best, least, everyone = thetas.copy(), values.copy(), np.arange(len(thetas))
    with np.errstate(all="ignore"):
        starts = _first_starts(objective, everyone, thetas, minimize)
        for _ in range(_MOST_ROUNDS):
            before = least.copy()
            for members, points in starts:
                if not len(members):
                    continue
                own = objective.select(members)
                end = minimize(own, points, method.FIRST_STEPS, 1e-3)
                gain = own.total * (least[members] - end.here.value)
                is_lower = np.isfinite(gain) & (gain > 1e-6)
                best[members[is_lower]] = end.coef[is_lower]
                least[members[is_lower]] = end.here.value[is_lower]
            if not len(improved := everyone[least < before]):
                break
            starts = _with_a_row_pulled_in(objective, improved, best[improved])
    return least < values, best


def _first_starts(
    objective: Objective, members: np.ndarray, thetas: np.ndarray, minimize: Minimize
) -> Starts:
    """The plain likelihood of the ordinary rows leads to the optima that let the others go."""
    leverages = potential_leverages(objective, thetas)[0]
    is_extreme = method.is_extreme_row(leverages)
    if not (is_doubtful := is_extreme.any(axis=1)).any():
        return
    members, thetas = members[is_doubtful], thetas[is_doubtful]
    yield from _with_a_row_pulled_in(objective, members, thetas)

    own = objective.select(members)
    (rows,) = own.blocks
    ordinary = rows._replace(weights=rows.weights * ~is_extreme[is_doubtful])
    own = own._replace(blocks=(ordinary,), penalty=None)
    plain = minimize(own, thetas, _PLAIN_STEPS, 1e-2).coef
    is_far = np.abs(rows.predictors(plain) - rows.predictors(thetas)).max(axis=(1, 2)) > 1
    if is_far.any():
        yield members[is_far], plain[is_far]
        yield members[is_far], (thetas + plain)[is_far] / 2
        yield from _with_a_row_pulled_in(objective, members[is_far], plain[is_far])


def _with_a_row_pulled_in(objective: Objective, members: np.ndarray, thetas: np.ndarray) -> Starts:
    """The nearest points at which one extreme row has z = 0, if its information may repay that."""
    own, each_one = objective.select(members), np.arange(len(members))
    (rows,) = own.blocks
    leverages, covariance = potential_leverages(own, thetas)
    z = rows.predictors(thetas)
    columns = np.broadcast_to(rows.X.columns, (len(members), *rows.X.columns.shape[-2:]))
    is_candidate = (np.abs(z).max(axis=1) > 2) & (leverages > 1) & np.isfinite(leverages)
    for row in np.argsort(np.where(is_candidate, -leverages, 0))[:, :_MOST_PULLED].T:
        if not len(i := each_one[is_candidate[each_one, row]]):
            return
        row_z = z[i, :, row[i]]
        slopes = np.kron(np.eye(z.shape[1]), columns[i, None, :, row[i]])  # of that z in θ
        moves = covariance[i] @ slopes.mT
        pull = np.linalg.pinv(slopes @ moves) @ row_z[..., None]
        # Both are in the deviance. The cost is by a parabola, and so may be far too high.
        cost, gain = np.vecdot(pull[..., 0], row_z), z.shape[1] * np.log1p(leverages[i, row[i]])
        may_repay = cost < 4 * gain
        yield members[i][may_repay], (thetas[i] - (moves @ pull)[..., 0])[may_repay]
