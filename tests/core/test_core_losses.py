"""Each loss and three derivatives, against arbitrary-precision arithmetic."""

import functools

import jax
import mpmath as mp
import numpy as np
import pytest

from jaxlogit import losses
from jaxlogit.inference.resamples.sampler import split_mix


def expit(z):
    return 1 / (1 + mp.exp(-z))


def surprise(z):
    return mp.log1p(mp.exp(-z))


def probit(s):
    return -mp.log1p(-mp.ncdf(-s)) if s > 0 else -mp.log(mp.ncdf(s))


def cloglog(z):
    return -mp.log1p(-mp.exp(-mp.exp(z))) if z > 0 else -mp.log(-mp.expm1(-mp.exp(z)))


WIDE = [-700, -80, -40, -17, -3, -0.5, 0, 0.5, 3, 17, 40, 80, 700]
NORMAL = [0, 0.5, 2, 5.875, 6.125, 11.875, 12.125, 25, 1000]
# The loss, its values for y = 0 and y = 1, and points on both sides of every change of formula.
CASES = {
    "logistic": (losses.logistic, lambda z: surprise(-z), surprise, WIDE),
    "probit": (losses.probit, lambda z: probit(-z), probit, NORMAL + [-z for z in NORMAL[1:]]),
    "cloglog": (losses.cloglog, mp.exp, cloglog, [-700, -80, -17, -2.375, -2.25, 0, 1, 3, 6, 60]),
    "focal": (
        losses.focal(1.5),
        lambda z: expit(z) ** 1.5 * surprise(-z),
        lambda z: expit(-z) ** 1.5 * surprise(z),
        WIDE,
    ),
    "label_smoothing": (
        losses.label_smoothing(0.25),
        lambda z: 0.875 * surprise(-z) + 0.125 * surprise(z),
        lambda z: 0.125 * surprise(-z) + 0.875 * surprise(z),
        WIDE,
    ),
    "squared_error": (
        losses.squared_error,
        lambda z: expit(z) ** 2,
        lambda z: expit(-z) ** 2,
        WIDE,
    ),
}


@functools.cache
def exact(name):
    _, *by_outcome, points = CASES[name]

    def at(function, z):
        if function is cloglog and z > 50:
            return [0.0] * 4  # exp(−exp(z)) is far below the smallest float
        with mp.workdps(400 if abs(z) == 700 else 70):
            return [float(d) for d in mp.diffs(function, mp.mpf(z), 3)]

    return np.array([at(function, z) for function in by_outcome for z in points])


def with_three_derivatives(loss):
    chain = [loss]
    for _ in range(3):
        chain.append(jax.grad(chain[-1]))
    return jax.jit(jax.vmap(lambda z, y: jax.numpy.stack([f(z, y) for f in chain])))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", CASES)
def test_loss_and_three_derivatives(name, dtype, float64):
    loss, *_, points = CASES[name]
    z, y = np.tile(points, 2).astype(dtype), np.repeat([0, 1], len(points)).astype(dtype)
    with jax.numpy_dtype_promotion("strict"):
        actual = np.asarray(with_three_derivatives(loss)(z, y))
    assert actual.dtype == dtype
    expected, limits = exact(name), np.finfo(dtype)
    # Rounding z itself changes exp(z) by |z|·eps, and the normal density by z²·eps.
    condition = 1 + np.abs(z[:, None]) ** (2 if name == "probit" else 1) * (
        np.abs(z[:, None]) < 999
    )
    # Near zero, some derivatives cross zero and have no relative accuracy.
    size = np.abs(expected) + (np.abs(z[:, None]) < 1)
    if name == "probit":  # on the losing side, each order is a difference of terms |z| times larger
        losing = ((z > 0) != (y == 1)) & (np.abs(z) < 12)
        size[losing] = np.maximum(size[losing], np.abs(z[losing, None]) ** np.arange(4))
    allowed = 50 * limits.eps * condition * size + limits.tiny / limits.eps
    excess = np.abs(actual - expected) / allowed
    assert (excess <= 1).all(), [
        (z[i], y[i], k, excess[i, k]) for i, k in np.argwhere(~(excess <= 1))
    ]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_softmax_and_three_derivatives(dtype, float64):
    points = np.array([[0, 0, 0], [40, 0, 0], [-40, 1, 1], [1, -2, 0.5], [1000, 990, 960]], dtype)
    direction = np.array([1, -0.5, 0.25], dtype)
    z, y = np.repeat(points, 3, axis=0), np.tile(np.eye(3, dtype=dtype), (len(points), 1))
    along = with_three_derivatives(lambda t, row: losses.softmax(row[0] + t * direction, row[1]))
    actual = along(np.zeros(len(z), dtype), (z, y))

    def reference(row, label, t):
        scores = [float(a) + t * float(d) for a, d in zip(row, direction, strict=True)]
        return mp.log(sum(map(mp.exp, scores))) - scores[label]

    with mp.workdps(70):
        lines = (functools.partial(reference, row, k) for row in points for k in range(3))
        expected = np.array([[float(d) for d in mp.diffs(f, 0, 3)] for f in lines])
    eps = np.finfo(dtype).eps
    size = np.abs(expected) + np.abs(expected[:, 2:3])  # odd orders vanish by symmetry at ties
    assert (np.abs(actual - expected) <= 50 * eps * size).all()


@pytest.mark.parametrize("name", CASES)
def test_a_proportion_stands_for_that_share_of_events(name, float64):
    _, of_zero, of_one, _ = CASES[name]
    expected = float(0.75 * of_zero(mp.mpf(0.5)) + 0.25 * of_one(mp.mpf(0.5)))
    assert float(jax.jit(CASES[name][0])(0.5, 0.25)) == pytest.approx(expected, rel=1e-14)


def test_split_mix_gives_the_published_stream(float64):
    stream = split_mix(jax.numpy.uint64(1234567), jax.numpy.arange(5, dtype="uint64"))
    assert stream.tolist() == [
        6457827717110365317,
        3203168211198807973,
        9817491932198370423,
        4593380528125082431,
        16408922859458223821,
    ]
