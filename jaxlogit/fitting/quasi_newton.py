"""Many refits of one X under different row weights, each for the price of a few gradients.

Every refit starts at the full-data estimate, where its Hessian over u is near the identity. So
BFGS needs a handful of steps, and a step of the whole batch is two matrix products. The last step
is Newton's, and proves the result or disowns it. docs/methods.md derives the bounds.

On the host the steps run in NumPy, and on devices they are traced. The batch is the last axis of u.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np

from jaxlogit.core import linear
from jaxlogit.core.control import Array, each, namespace, repeat
from jaxlogit.core.solvers.hessians import restrict
from jaxlogit.fitting.refit_coordinates import Coordinates

TOLERANCE = 1e-4  # in standard errors, on a cautious estimate of the error
MOST_STEPS = 10  # a separated refit never arrives


class Ends(NamedTuple):
    """For each refit."""

    theta: Array
    is_near: Array  # a finite, unique minimum is sure to be close
    is_proven: Array  # and within the tolerance


class _Descent(NamedTuple):
    u: Array
    gradient: Array
    step: Array  # the next one, before it is shortened
    pairs: Array  # BFGS's inverse Hessian is I + Σ (a·bᵀ + b·aᵀ) over these pairs (a, b)
    going: Array
    miss: Array  # the share by which the full data's Hessian may be wrong for any refit
    n_steps: Array

    def only(self, members: np.ndarray) -> "_Descent":
        own = (self.u, self.gradient, self.step, self.pairs, self.going)
        u, gradient, step, pairs, going = (values.compress(members, -1) for values in own)
        return _Descent(u, gradient, step, pairs, going, self.miss, self.n_steps)


def quasi_newton(space: Coordinates, weights: Array) -> Ends:
    """A refit for each row of weights."""
    xp = namespace(weights)
    # Bytes are added most quickly as 32-bit integers.
    totals = weights.sum(axis=1, dtype=np.uint32 if weights.dtype == np.uint8 else float)
    totals, tiles = totals.astype(float), space.rows.cut(weights)
    u = xp.zeros((len(space.theta), len(weights)))
    gradient = space.gradient(u, tiles, totals, weights.shape[1], has_moved=False)
    # The pairs only steer, so float32 will do. If they are traced, their number cannot grow.
    pairs = xp.zeros((0 if xp is np else MOST_STEPS, 2, *u.shape), np.float32)
    everyone, zero = xp.ones(len(weights), bool), xp.zeros(())
    start = _Descent(u, gradient, -gradient, pairs, everyone, zero, zero)
    end = _descend(space, weights, tiles, totals, start)

    positions = space.sample.positions
    sampled = weights if positions is None else weights.take(positions, axis=1)
    finish = functools.partial(_last_step, space, end.miss)
    finish = finish if xp is np else jax.vmap(finish, (1, 1, 0, 0))
    return finish(end.u, end.gradient, sampled, totals)


def _descend(
    space: Coordinates, weights: Array, tiles: Array, totals: Array, start: _Descent
) -> _Descent:
    """BFGS, until the last step would be exact enough or the steps have stopped shrinking."""
    xp, (n_refits, n_rows) = namespace(weights), weights.shape

    def take_step(last: _Descent) -> _Descent:
        # With no line search to catch it, no step may be long.
        step = last.step * xp.fmin(1, 3 * space.usual_length / _length(last.step))
        u = last.u + step
        gradient = space.gradient(u, tiles, totals, n_rows)
        next_step, pairs = _bfgs(last, step, gradient)
        length = _length(next_step)
        contraction = xp.nan_to_num(length / _length(step))
        miss = xp.where(last.n_steps == 0, _miss(space, contraction), last.miss)
        # Newton's last step will be longer, the more so the further BFGS is from that Hessian.
        is_far = _error_after(space, length * (1.1 + 3 * contraction), miss) > TOLERANCE
        going = is_far & ((contraction <= 0.9) | (last.n_steps < 3))
        return _Descent(u, gradient, next_step, pairs, going, miss, last.n_steps + 1)

    def is_running(state: _Descent, n_left: int = 0) -> Array:
        return (state.going.sum() > n_left) & (state.n_steps < MOST_STEPS)

    if xp is not np:
        return repeat(is_running, take_step, start)
    # On the host, those that are still going leave the others behind once that frees a tile.
    group = space.rows.tiling.resamples
    n_left = (n_refits - 1) // group * group
    end = repeat(lambda state: is_running(state, n_left), take_step, start)
    if is_running(end):
        going = end.going
        weights = weights[going]
        tiles = space.rows.cut(weights, room=tiles)
        rest = _descend(space, weights, tiles, totals[going], end.only(going))
        end.u[:, going], end.gradient[:, going] = rest.u, rest.gradient
    return end


def _bfgs(last: _Descent, step: Array, gradient: Array) -> tuple[Array, Array]:
    """Learn from the change of gradient over `step`. Gives the next step, and the new pairs."""
    xp, change = namespace(step), gradient - last.gradient
    B_gradient = gradient + _rank_two(last.pairs, gradient)
    B_change = B_gradient + last.step
    curvature = _dot(step, change)
    rho = xp.where(curvature > 1e-10, 1 / curvature, 0)  # less than that is rounding
    partner = rho * ((1 + rho * _dot(change, B_change)) / 2 * step - B_change)
    pair = xp.stack([step, partner], dtype=last.pairs.dtype)[None]
    pairs = xp.concatenate([pair, last.pairs[: MOST_STEPS - 1]])
    return -(B_gradient + _rank_two(pair, gradient)), pairs


def _miss(space: Coordinates, contractions: Array) -> Array:
    """The first step took every Hessian for the identity, and the second shows how wrong that was.

    With few coefficients, some direction may be several times worse than the one that was tried.
    """
    if space.sample.positions is None:  # the last step borrows nothing
        return 0 * contractions[0]
    worst = contractions.max().clip(0.5 / len(contractions), 0.9)
    return min(1 + 6 / len(space.theta), 3) * worst / (1 - worst)


def _last_step(
    space: Coordinates, miss: Array, u: Array, gradient: Array, weights: Array, total: Array
) -> Ends:
    """Newton's step with the sample's own curvature, for a batch or, if traced, one refit.

    A zero gradient is not enough: a refit may have lost every row that bears on a coefficient.
    But if the true Newton step moves no z by more than ¼, the minimum is finite and unique.
    """
    free, sample = space.free, space.sample
    own = space.sampled_hessian(u, weights, total)
    # Rounding must not lend curvature to a direction that has none.
    slack = 100 * np.finfo(sample.rows.offset.dtype).eps * linear.diagonal(own).max(axis=-1)
    slope = bend = np.zeros(())  # of the penalty
    if space.penalty is not None:
        slope, bend = space.penalty_at(u, total, 2)
        own = own + bend
    factor = _cholesky_less(own + sample.borrowed_hessian, slack, free)
    change = -linear.cho_solve(factor, gradient.T * free).T
    length = _length(change)
    # Where a refit has little curvature, rounding moves it further.
    blur = (space.rounding + slack * length) / linear.diagonal(factor).min(axis=-1) ** 2
    if sample.positions is None:  # then this is the true step
        is_near = space.widest_move * (length + blur) < 0.25
    else:  # the true Hessian is at least the sample's, so it is enough that the sample's is large
        needed = 4 * space.widest_move * (_length(gradient) + space.rounding) + 1e-9
        margin = _cholesky_less(own, needed + slack, free)
        is_near = (linear.diagonal(margin) > 0).all(axis=-1)
    error = _error_after(space, length, miss) + blur
    if space.penalty is not None:  # a user's may bend far more sharply than the loss
        foreseen = slope.T + (bend @ change.T[..., None])[..., 0]
        surprise = (space.penalty_at(u + change, total, 1)[0].T - foreseen) * free
        error = error + 2 * _length(linear.cho_solve(factor, surprise).T)
    return Ends(space.coefficients(u + change), is_near, is_near & (error <= TOLERANCE))


def _cholesky_less(hessian: Array, amount: Array, free: Array) -> Array:
    """The factor of the Hessian less so much curvature in every direction."""
    return linear.cholesky(restrict(hessian - each(each(amount)) * np.eye(len(free)), free))


def _error_after(space: Coordinates, length: Array, miss: Array) -> Array:
    """What a last step leaves: its length, times the share by which its Hessian is wrong."""
    return length * (space.widest_move * length + miss)


def _rank_two(pairs: Array, vectors: Array) -> Array:
    """Σ (a·bᵀ + b·aᵀ)·vector over the pairs (a, b), for each member."""
    xp, vectors = namespace(vectors), vectors.astype(pairs.dtype)
    return xp.einsum("kpib,kpb->ib", pairs, xp.einsum("kpib,ib->kpb", pairs, vectors)[:, ::-1])


def _dot(a: Array, b: Array) -> Array:
    return namespace(a).einsum("i...,i...->...", a, b)


def _length(vectors: Array) -> Array:
    return namespace(vectors).sqrt(_dot(vectors, vectors))
