"""A random effect so wide that most groups have only one outcome.

Too few nodes make the likelihood of such an effect seem to rise without end, or give it a maximum
where it has none. So the width decides the nodes, and the rows decide whether they are separated.
"""

import numpy as np

from jaxlogit.core.units.quadrature import MOST_HERMITE, MOST_HERMITE_IN_GRID
from jaxlogit.data.sets import group_numbers
from jaxlogit.fitting.problem import Problem
from jaxlogit.fitting.separation import project

WIDE = 6  # a standard deviation, on the scale of z. Beyond it, Hermite's rule converges slowly
WIDE_STEP = 1e-4  # Newton's last, in units of z. A smaller one is lost in the rule's own error
_NODES_PER_WIDTH = 16  # of the trapezoid rule, for about five digits in each group's likelihood


def width(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """About the largest standard deviation of any random effect, on the scale of z."""
    if problem.nodes is None:
        return np.zeros(theta.shape[:-1])
    return np.abs(theta[..., problem.basis.bounded]).max(axis=-1)


def reaches(problem: Problem) -> dict[int, float]:
    """The widest effect that each trapezoid rule resolves, by its nodes, if the model has any."""
    counts = problem.model.family.node_counts()
    return {n: n / _NODES_PER_WIDTH for n in counts if n is not None and n > MOST_HERMITE}


def wide_grids(problem: Problem) -> list[int]:
    """The nodes of the trapezoid rules for several effects. Each resolves about that width."""
    family = problem.model.family
    counts = family.node_counts() if family.structure.effects > 1 else []
    return [n for n in counts if n is not None and n > MOST_HERMITE_IN_GRID]


def is_separated_within_groups(problem: Problem) -> bool:
    """Whether one x·b puts each group's events above its other rows, with no ties.

    Only then can a random intercept's deviation be infinite, as b grows with it. Otherwise some
    group's likelihood falls to zero on the way.
    """
    model, block, n_main = problem.model, problem.block, problem.model.family.n_main
    columns, group = problem.scaling.columns(block.X), group_numbers(block)
    is_intercept = model.family.structure.effects == 1 and np.ptp(columns[n_main]) == 0
    if not (is_intercept and problem.free[n_main]):
        return False
    X = columns[:n_main][(problem.free & model.loose_columns)[:n_main]].T
    sides = [(group >= 0) & (block.y == outcome) for outcome in (1, 0)]
    has_both = np.isin(group, np.intersect1d(group[sides[0]], group[sides[1]]))
    events, others = (np.flatnonzero(side & has_both) for side in sides)

    def lowest_of_each_group(rows: np.ndarray, z: np.ndarray) -> np.ndarray:
        rows = rows[np.lexsort((z[rows], group[rows]))]
        return X[rows[np.diff(group[rows], prepend=-1) > 0]]

    # Seek b and a margin above zero. Only each group's worst pair of rows joins the constraints.
    b, pairs = np.zeros(X.shape[1]), np.zeros((0, X.shape[1] + 1))
    for _ in range(100):
        gaps = lowest_of_each_group(events, X @ b) - lowest_of_each_group(others, -X @ b)
        if not (wrong := gaps @ b <= 1e-9 * np.linalg.norm(b)).any():
            return True
        pairs = np.vstack([pairs, np.column_stack([gaps[wrong], -np.ones(wrong.sum())])])
        nearest, _ = project(np.eye(len(b) + 1)[-1], pairs, 1e-12)
        if nearest[-1] < 1e-14:
            return False
        b = nearest[:-1]
    return False
