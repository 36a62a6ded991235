"""The way off a saddle, where no slope leads off either side and a damped step would stay put.

Two factors of a product that both start at zero are on one, and so is a standard deviation of zero.
"""

import jax
import numpy as np

from jaxlogit.core import linear
from jaxlogit.core.control import Array, dot, each, namespace, only_if
from jaxlogit.core.losses import is_canonical
from jaxlogit.core.objective import Objective
from jaxlogit.core.penalties import Ridge
from jaxlogit.core.units.rows import Rows


def off_a_saddle(
    coef: Array, step: Array, trusted: Array, hessian: Array, objective: Objective
) -> Array:
    """The step, with a move of 1 in z along any negative curvature that it would leave alone.

    A step that is `trusted` came from a Hessian with no such curvature.
    """
    if not isinstance(hessian, np.ndarray | jax.Array) or _is_convex(objective):
        return step

    def moved(step: Array) -> Array:
        xp, eps = namespace(step), np.finfo(step.dtype).eps
        free, scale = objective.moving(coef), objective.scale
        both_free = free[..., None] & free[..., None, :]
        scaled = hessian / (scale[..., None] * scale[..., None, :])
        curvatures, axes = linear.eigh(xp.where(both_free & xp.isfinite(scaled), scaled, 0))
        axis = xp.where(free, axes[..., 0], 0)
        rounding = (1e-6 + 100 * eps) * xp.maximum(abs(curvatures).max(axis=-1), 0.01)
        along = dot(axis, step * scale)
        is_stuck = ~trusted & (curvatures[..., 0] < -rounding) & (abs(along) < eps**0.25)
        # Where neither side is downhill, take the one that makes the parameter positive.
        largest = axis.max(axis=-1) + axis.min(axis=-1)
        is_forward = xp.where(abs(along) > eps**0.6, along, largest) >= 0
        move = xp.where(each(is_forward), axis, -axis) / scale
        return xp.where(each(is_stuck), step + move, step)

    return only_if(~trusted, moved, step)


def _is_convex(objective: Objective) -> bool:
    """For certain, so that the usual models neither compile nor run the search for a saddle."""
    blocks = objective.blocks
    is_by_row = not isinstance(blocks, tuple) or isinstance(blocks[0], Rows)  # as all chunks are
    is_ridge = isinstance(objective.penalty, Ridge | None)
    return is_by_row and is_ridge and is_canonical(objective.loss)
