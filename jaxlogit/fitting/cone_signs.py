"""Which signs a linear function takes on a cone of separating directions, {d: edges·d ≥ 0}.

A coefficient that rises along every such direction is +inf. One that takes both signs has no limit.
"""

from typing import Any

import numpy as np

from jaxlogit.core import linear
from jaxlogit.core.matrix import symmetric_gram
from jaxlogit.fitting import method
from jaxlogit.fitting.separation import project

_CENTRING_STEPS = 40
_EDGES_FOR_EACH_DIMENSION = 5  # the nearest so many to the centre are those that bound the cone
_ROUNDS, _STEPS_IN_A_ROUND = 8, 20


def signs_on_cone(
    functions: np.ndarray, edges: np.ndarray, inside: np.ndarray, tolerance: float
) -> np.ndarray:
    """1 or −1 for each row of unit length, or NaN if it takes both. `inside` is in the cone."""
    if functions.shape[1] == 1:
        edges = edges.sum(axis=0, keepdims=True)
    if np.array_equal(edges != 0, np.eye(len(edges), functions.shape[1])):  # an orthant
        along = functions * np.sign(edges.diagonal())
        rises, falls = np.any(along > 1e-7, axis=1), np.any(along < -1e-7, axis=1)
        return np.where(rises == falls, np.nan, np.where(rises, 1.0, -1.0))

    signs = np.where(functions @ inside < 0, -1.0, 1.0)
    rising = functions * signs[:, None]
    can_fall = np.full(len(functions), np.nan)
    if method.screens_signs(len(functions), *edges.shape):
        can_fall = _screen(rising, edges)
    for i in np.flatnonzero(np.isnan(can_fall)):
        can_fall[i] = np.linalg.norm(project(-rising[i], edges, tolerance)[0]) > 1e-7
    return np.where(can_fall, np.nan, signs)


def _screen(functions: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """1 where a function is proven to fall somewhere, 0 where nowhere, and NaN where it is open.

    By Farkas's lemma a function never falls just if it is a sum of edges with multipliers ≥ 0.
    Douglas–Rachford iteration seeks those for all the functions at once. Where there are none, its
    residual tends to a direction in which the function falls.
    """
    can_fall = np.full(len(functions), np.nan)
    if (centre := _centre(edges)[0]) is None:
        return can_fall
    edges = edges / (edges @ centre)[:, None]
    nearness = np.linalg.norm(edges @ linear.inverse_root(edges.T @ edges), axis=1)
    near = edges[np.argsort(-nearness)[: _EDGES_FOR_EACH_DIMENSION * len(centre)]]
    axes = linear.inverse_root(near.T @ near)
    if not (np.isfinite(axes).all() and np.linalg.cond(axes, 1) < 1e6):
        return can_fall
    Q, whitened = near @ axes, functions @ axes
    # Multipliers are asked to be a little above zero, so that they need not be exact.
    spare = 0.01 * np.abs(functions @ centre)[:, None] / len(Q)
    targets = whitened - spare * Q.sum(axis=0)

    def falls_along(which: Any, directions: np.ndarray) -> np.ndarray:
        """Once each direction has moved towards the centre, until it is inside the whole cone."""
        directions = directions @ axes.T
        directions -= np.min(directions @ edges.T, axis=-1, keepdims=True) * centre
        slopes = np.sum(functions[which] * directions, axis=-1)
        return slopes < -1e-7 * np.linalg.norm(directions, axis=-1)

    left, state = np.arange(len(functions)), (targets @ Q.T).astype(np.float32)
    for _ in range(_ROUNDS):
        state = _douglas_rachford(state, Q.astype(np.float32), targets[left].astype(np.float32))
        multipliers = np.maximum(state, 0)
        residuals = multipliers @ Q - targets[left]
        never_falls = np.min(multipliers + spare[left] - residuals @ Q.T, axis=1) > 0
        falls = falls_along(left, residuals)
        is_open = falls == never_falls
        can_fall[left[~is_open]] = falls[~is_open]
        left, state = left[is_open], state[is_open]

    for i in left:  # the close calls: is there a part of the cone in which this one falls?
        direction, is_empty = _centre(np.vstack([Q, -whitened[i] / np.linalg.norm(whitened[i])]))
        if is_empty or (direction is not None and falls_along(i, direction)):
            can_fall[i] = not is_empty
    return can_fall


def _douglas_rachford(state: np.ndarray, Q: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Steps towards multipliers ≥ 0 with multipliers·Q = targets. Q's columns are orthonormal."""
    for _ in range(_STEPS_IN_A_ROUND):
        state = state - 1.5 * (np.minimum(state, 0) + (np.abs(state) @ Q - targets) @ Q.T)
    return state


def _centre(edges: np.ndarray) -> tuple[np.ndarray | None, bool]:
    """A direction far from every side, by primal–dual Newton steps towards the analytic centre.

    Without one, it says whether the cone is proven empty: a positive sum of its edges is zero.
    """
    total, margins, multipliers = edges.sum(axis=0), np.ones(len(edges)), np.ones(len(edges))
    for _ in range(_CENTRING_STEPS):
        weights, pull = multipliers / margins, 1 / margins + multipliers
        factor = linear.cholesky(symmetric_gram(edges.T, weights))
        if not factor.diagonal().min() > 1e-6 * factor.diagonal().max():
            break
        direction = linear.cho_solve(factor, pull @ edges - total)
        new_margins = edges @ direction
        new_multipliers = pull - weights * new_margins
        if new_margins.min() > 0 and np.min(new_margins * new_multipliers) > 0.1:
            return direction, False
        cancelling = multipliers - weights * (edges @ linear.cho_solve(factor, multipliers @ edges))
        if np.all(cancelling > 0.01 * multipliers):
            return None, True
        margins = _towards(margins, new_margins)
        multipliers = _towards(multipliers, new_multipliers)
    return None, False


def _towards(values: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """As far as keeps a tenth of each value."""
    return values + (goal - values) * 0.9 / max(np.max(1 - goal / values), 0.9)
