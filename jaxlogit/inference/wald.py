"""Wald's intervals and tests. Infinite degrees of freedom give the normal and χ²."""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, fdtrc, ndtr, ndtri, stdtr, stdtrit

from jaxlogit.inference.estimates import Estimate


class JointTest(NamedTuple):
    statistic: float
    df: int
    p: float
    denominator_df: float


def limits(value: np.ndarray, se: np.ndarray, df: np.ndarray, level: float) -> np.ndarray:
    return value[..., None] + (se * critical_value(df, level))[..., None] * [-1, 1]


def p_values(value: np.ndarray, se: np.ndarray, df: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        tails = -np.abs(value / se)
    return 2 * (ndtr(tails) if np.isinf(df).all() else stdtr(df, tails))


def figures(
    value: np.ndarray, se: np.ndarray, df: np.ndarray, level: float
) -> dict[str, np.ndarray]:
    (lower, upper), p = limits(value, se, df, level).T, p_values(value, se, df)
    return {"estimate": value, "se": se, "lower": lower, "upper": upper, "p": p}


def joint_test(
    estimate: Estimate, root: np.ndarray, values: np.ndarray, slopes: np.ndarray
) -> JointTest:
    """That all the values are zero. Those that repeat others count for nothing."""
    scaled = slopes * np.linalg.norm(root, axis=0)
    sizes = np.maximum(np.linalg.norm(scaled, axis=1, keepdims=True), 1e-300)
    axes, singular, _ = np.linalg.svd(scaled / sizes, full_matrices=False)
    mixing = (axes[:, singular > 1e-10] / sizes).T
    values, slopes, q = mixing @ values, mixing @ slopes, len(mixing)
    # G clusters' scores sum to zero, so they give a covariance to at most G − 1 values.
    if not 0 < q < (estimate.sample.n_clusters or np.inf):
        return JointTest(np.nan, q, np.nan, np.nan)
    if estimate.satterthwaite is None:
        statistic = squared_length(values, slopes @ root.T)
        return JointTest(statistic, q, chdtrc(q, statistic), np.inf)
    root, scale, df = estimate.satterthwaite.joint(slopes, slopes @ root.T)
    if not df > 0:
        return JointTest(np.nan, q, np.nan, np.nan)
    statistic = squared_length(values, root)
    return JointTest(statistic, q, fdtrc(q, df, scale * statistic / q), df if df < 1e8 else np.inf)


def squared_length(values: np.ndarray, root: np.ndarray) -> float:
    """Under the covariance root·rootᵀ, which is never formed."""
    return float(np.sum(np.linalg.lstsq(root, values, rcond=1e-15)[0] ** 2))


def critical_value(df: np.ndarray, level: float) -> np.ndarray:
    """Of Student's t, which is the normal for infinite `df`."""
    normal = np.full(np.shape(df), ndtri((1 + level) / 2))
    return stdtrit(df, (1 + level) / 2, out=normal, where=~np.isinf(df))
