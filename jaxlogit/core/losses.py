"""Losses for one row: z is the linear predictor x·b, and y the outcome.

A model is nothing more than its loss. Gradients, IRLS weights, probabilities and standard errors
all come from these functions by autodiff, so each is spelled for its *derivatives* to be accurate.

>>> round(float(jax.grad(logistic)(0.0, 1.0)), 6)  # p − y
-0.5
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import erfc

__all__ = [
    "between",
    "cloglog",
    "conditional",
    "focal",
    "label_smoothing",
    "logistic",
    "poisson",
    "probit",
    "softmax",
    "squared_error",
]

Scalar = Array
Loss = Callable[[Array, Array], Array]

LARGEST_SMALL_SET = 512  # rows, for which `conditional` visits every root of unity
_PAIRS_OF_ROOTS = 32


def logistic(z: Scalar, y: Scalar) -> Scalar:
    """Cross-entropy −y·log(p) − (1 − y)·log(1 − p), where p = 1 / (1 + exp(−z)).

    Each branch only exponentiates a negative number, so the tails lose no digits. Both are the
    same smooth function, so z = 0 is right too, where `abs` or `maximum` would put a kink.
    """
    positive = z > 0
    linear = jnp.where(positive, (1 - y) * z, -y * z)
    return linear + _log1p_to_one(jnp.exp(jnp.where(positive, -z, z)))


def softmax(z: Array, y: Array) -> Scalar:
    """Cross-entropy −Σ yₖ·log(pₖ), where pₖ ∝ exp(zₖ) and y is one-hot.

    The winning class is kept out of the sum: inside it, 1 + tiny would round its gradient away.
    """
    winner = jnp.arange(z.size) == jnp.argmax(z)
    behind = jnp.where(winner, 0, z - jnp.sum(jnp.where(winner, z, 0)))
    return jnp.log1p(jnp.sum(jnp.where(winner, 0, jnp.exp(behind)))) - jnp.sum(y * behind)


def probit(z: Scalar, y: Scalar) -> Scalar:
    """Cross-entropy where p = Φ(z), the normal distribution function."""
    positive = z > 0
    log_tail, log_rest = _log_normal_areas(jnp.where(positive, z, -z))
    return -jnp.where(positive, 1 - y, y) * log_tail - jnp.where(positive, y, 1 - y) * log_rest


def cloglog(z: Scalar, y: Scalar) -> Scalar:
    """Cross-entropy where p = 1 − exp(−exp(z))."""
    # Near overflow the hazard goes on along its tangent, so that 0 × hazard is still 0.
    limit = 0.8 * math.log(jnp.finfo(jnp.result_type(z)).max)
    capped = jnp.where(z > limit, limit, z)
    hazard = jnp.exp(capped) * (1 + jnp.where(z > limit, z - limit, 0))

    # 1 − exp(−hazard) cancels for a small hazard, where the series of its logarithm takes over.
    rare = hazard < 0.1
    t = jnp.where(rare, hazard, 0)
    series = z - t / 2 + t**2 / 24 - t**4 / 2880 + t**6 / 181440 - t**8 / 9676800
    certain = hazard > 800  # exp(−hazard) is zero, and its derivatives would be 0 × ∞
    direct = jnp.log1p(-jnp.exp(-jnp.where(rare | certain, 800, hazard)))
    return -y * jnp.where(rare, series, direct) + (1 - y) * hazard


def poisson(z: Scalar, y: Scalar) -> Scalar:
    """The mean of y is exp(z). For an outcome of 0 or 1, the coefficients are log risk ratios."""
    return jnp.exp(z) - y * z


def between(binary: Loss, above: Scalar, below: Scalar) -> Scalar:
    """−log(F(above) − F(below)), for a `binary` loss whose F is symmetric: one ordinal level.

    The difference is taken in the nearer tail, where it loses no digits.
    """
    mirrored = above + below > 0
    outer = binary(jnp.where(mirrored, -below, above), jnp.ones_like(above))
    inner = binary(jnp.where(mirrored, -above, below), jnp.ones_like(above))
    return outer - jnp.log(-jnp.expm1(outer - inner))


def conditional(z: Array, y: Array) -> Scalar:
    """−log P(y | Σy) for the rows of one matched set, which is free of the set's own intercept.

    P(Σy) is a coefficient of the polynomial Π(1 − p + p·t), and so a mean over roots of unity.
    An intercept that makes Σy about what is expected keeps that mean from cancelling, and then
    4.5·√rows roots are exact to rounding, by Hoeffding's inequality.
    """
    if z.size > LARGEST_SMALL_SET:
        return conditional_of_counts(z, y, jnp.ones_like(z))
    z = z + _matching_intercept(*jax.lax.stop_gradient((z, y, jnp.ones_like(z))))
    count = min(z.size + 1, math.ceil(4.5 * z.size**0.5) + 1) | 1
    angles = 2 * math.pi / count * jnp.arange(1, count // 2 + 1, dtype=z.dtype)
    turns, p = jax.lax.complex(jnp.cos(angles) - 1, jnp.sin(angles)), jax.nn.sigmoid(z)
    p, back = p.astype(turns.dtype), jnp.sum(y) * angles
    if z.size <= 8:
        values = jnp.prod(1 + jnp.outer(p, turns), axis=0)
    else:  # a loop compiles and runs several times faster than a long product
        values = jax.lax.scan(lambda v, p: (v + v * turns * p, None), 1 + 0 * turns, p)[0]
    chance = (1 + 2 * jnp.sum(values.real * jnp.cos(back) + values.imag * jnp.sin(back))) / count
    return jnp.sum(jax.vmap(logistic)(z, y)) + jnp.log(chance)


def conditional_of_counts(z: Array, y: Array, counts: Array) -> Scalar:
    """`conditional`, where each row stands for `counts` people. Its cost does not grow with them.

    If Σy has the standard deviation s, 9·s + 27 roots are exact to rounding, by Bernstein's
    inequality. The polynomial is below rounding at all but the 32 pairs of them nearest to 1.
    """
    z = z + _matching_intercept(*jax.lax.stop_gradient((z, y, counts)))
    p, q = jax.nn.sigmoid(z), jax.nn.sigmoid(-z)
    spread = jnp.sqrt(jax.lax.stop_gradient(jnp.sum(counts * p * q)))
    n_roots = 2 * jnp.maximum(jnp.ceil(4.5 * spread) + 13, _PAIRS_OF_ROOTS) + 1

    @jax.checkpoint  # or else derivatives would hold a number for each row and each root
    def at_root(angle: Scalar) -> Scalar:
        half_chord = jnp.sin(angle / 2)
        log_sizes = jnp.log1p(-4 * p * q * half_chord**2) / 2
        phases = jnp.arctan2(p * jnp.sin(angle), 1 - 2 * p * half_chord**2) - y * angle
        return jnp.exp(jnp.sum(counts * log_sizes)) * jnp.cos(jnp.sum(counts * phases))

    angles = 2 * math.pi / n_roots * jnp.arange(1, _PAIRS_OF_ROOTS + 1, dtype=z.dtype)
    is_small = z.size <= LARGEST_SMALL_SET
    values = jax.vmap(at_root)(angles) if is_small else jax.lax.map(at_root, angles)
    chance = (1 + 2 * jnp.sum(values)) / n_roots
    return jnp.sum(counts * jax.vmap(logistic)(z, y)) + jnp.log(chance)


def focal(gamma: float = 2.0) -> Loss:
    """Cross-entropy × (probability of the wrong outcome)^gamma. Lin et al. (2017)."""
    return jax.tree_util.Partial(_focal, gamma)


def label_smoothing(epsilon: float = 0.1) -> Loss:
    """Cross-entropy against the target (1 − epsilon)·y + epsilon/2. Szegedy et al. (2016)."""
    return jax.tree_util.Partial(_label_smoothing, epsilon)


def squared_error(z: Scalar, y: Scalar) -> Scalar:
    """(p − y)² for y of 0 or 1. Not convex, and flat where the model is confidently wrong."""
    return _mixed(lambda outcome: jnp.exp(-2 * logistic(z, 1 - outcome)), y)


@jax.custom_jvp
def _log1p_to_one(u: Scalar) -> Scalar:
    """log(1 + u) for u from 0 to 1, as 2·artanh(u / (2 + u)).

    XLA takes float64 logarithms one at a time, and they would be most of the work of a fit.
    """
    s = u / (2 + u)
    return s * _polynomial(tuple(2 / k for k in range(1, 34, 2)))(s * s)


_log1p_to_one.defjvps(lambda change, _, u: change / (1 + u))


@functools.cache
def _polynomial(coefficients: tuple[float, ...]) -> Callable[[Scalar], Scalar]:
    """The constant comes first. Autodiff of Horner's rule would be slow to trace and compile."""

    @jax.custom_jvp
    @jax.jit
    def horner(x: Scalar) -> Scalar:
        return functools.reduce(lambda rest, c: c + x * rest, reversed(coefficients), 0 * x)

    slopes = tuple(k * c for k, c in enumerate(coefficients))[1:] or (0.0,)
    horner.defjvps(lambda change, _, x: change * _polynomial(slopes)(x))
    return horner


def _matching_intercept(z: Array, y: Array, counts: Array) -> Scalar:
    """By bisection, until the expected number of events is within a half of Σy."""

    def excess(ends: tuple[Scalar, Scalar]) -> Scalar:
        return jnp.sum(counts * (jax.nn.sigmoid(z + (ends[0] + ends[1]) / 2) - y))

    def halve(ends: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        middle, over = (ends[0] + ends[1]) / 2, excess(ends) > 0
        return jnp.where(over, ends[0], middle), jnp.where(over, middle, ends[1])

    def wide(ends: tuple[Scalar, Scalar]) -> Array:
        room = ends[1] - ends[0] > 8 * jnp.finfo(z.dtype).eps * (1 + jnp.abs(ends[0]))
        return room & (jnp.abs(excess(ends)) > 0.5)

    top, spare = jnp.max(z), jnp.log(4 * jnp.sum(counts))
    ends = jax.lax.while_loop(
        wide, halve, (-top - spare, spare - jnp.min(jnp.where(y > 0, z, top)))
    )
    return (ends[0] + ends[1]) / 2


def _focal(gamma: float, z: Scalar, y: Scalar) -> Scalar:
    def of_outcome(outcome: Scalar) -> Scalar:
        return jnp.exp(-gamma * logistic(z, 1 - outcome)) * logistic(z, outcome)

    return _mixed(of_outcome, y)


def _mixed(of_outcome: Callable[[Scalar], Scalar], y: Scalar) -> Scalar:
    """A proportion y stands for that share of ones and the rest zeros, as in cross-entropy."""
    return y * of_outcome(jnp.ones_like(y)) + (1 - y) * of_outcome(jnp.zeros_like(y))


def _label_smoothing(epsilon: float, z: Scalar, y: Scalar) -> Scalar:
    return logistic(z, (1 - epsilon) * y + epsilon / 2)


def _in_one_piece(function: Callable[[Scalar], Any]) -> Callable[[Scalar], Any]:
    """Autodiff finds its derivatives in its one argument, and only then applies the chain rule.

    Otherwise XLA repeats all of it for each entry of a Hessian over several predictors.
    """
    whole = jax.custom_jvp(function)

    @whole.defjvp
    def chain_rule(primals: tuple, tangents: tuple) -> tuple:
        slopes = _in_one_piece(lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1])(*primals)
        return whole(*primals), jax.tree.map(lambda slope: slope * tangents[0], slopes)

    return whole


@jax.jit  # so that a loss which uses it is quick to trace again
@_in_one_piece
def _log_normal_areas(distance: Scalar) -> tuple[Scalar, Scalar]:
    """log Φ(−distance) and log Φ(distance), for a distance of at least zero."""
    tail = erfc(distance / math.sqrt(2)) / 2
    # Derivatives of log Φ divide by powers of Φ, so a series takes over before those underflow:
    # Φ(−t) = φ(t)/t · (1 − 1/t² + 3/t⁴ − 15/t⁶ + …)
    far = distance > (12 if jnp.result_type(distance) == jnp.float64 else 6)
    t = jnp.where(far, distance, 12)
    terms = tuple(float(math.prod(range(-1, -2 * k, -2))) for k in range(14))
    series = _polynomial(terms)(1 / (t * t))
    exponent = jnp.where(far, (t * t + math.log(2 * math.pi)) / 2, 0)
    return jnp.log(jnp.where(far, series / t, tail)) - exponent, -_log1p_to_one(tail / (1 - tail))


def on_vectors(loss: jax.tree_util.Partial, shape: tuple[int, ...]) -> jax.tree_util.Partial:
    """The solvers hold z and y as vectors, whatever `shape` the loss takes them in."""
    return jax.tree_util.Partial(_reshaping(shape), loss)


@functools.cache
def _reshaping(shape: tuple[int, ...]) -> Callable[[Loss, Array, Array], Array]:
    return lambda loss, z, y: loss(z.reshape(shape), y.reshape(shape))


def is_canonical(loss: Loss) -> bool:
    """Whether it is a built-in loss whose curvature is the same for every outcome."""
    inner = getattr(loss, "func", None)
    if inner == _reshaping(()):
        inner = loss.args[0].func  # pyright: ignore[reportFunctionMemberAccess]
    return inner in (logistic, softmax, poisson)


LOGISTIC = on_vectors(jax.tree_util.Partial(logistic), ())
BY_NAME: dict[str, Loss] = {
    "logistic": logistic,
    "softmax": softmax,
    "probit": probit,
    "cloglog": cloglog,
    "poisson": poisson,
}
