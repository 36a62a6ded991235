"""What kind of loss a user's function is, found by trying it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxlogit.core.autodiff import row_derivatives
from jaxlogit.core.likelihood import log_probabilities
from jaxlogit.core.tracing import as_pytree
from jaxlogit.errors import DataError
from jaxlogit.runtime.tiles import by_row

GRID = np.concatenate([np.arange(-40, -4), np.arange(-4, 4, 0.125), np.arange(4, 41)]) + 0.0123
NEAR = np.abs(GRID) < 3  # where even a plainly written loss does not overflow
ROUNDING = 1e-4  # a guard such as log(p + 1e-6) still leaves a likelihood
COUNTS = np.arange(400.0)[None]  # that a likelihood of counts is summed over


def traced(function: Callable, role: str, signature: str, *examples: Any) -> Partial:
    with explaining(role, f"{signature} -> scalar"):
        return as_pytree(function, role, *examples)


@contextlib.contextmanager
def explaining(role: str, signature: str) -> Iterator[None]:
    """Around the tracing of a user's function."""
    try:
        yield
    except Exception as error:
        cause = str(error).strip().splitlines()[0] if str(error) else type(error).__name__
        remedy = "Write it with jax.numpy, and with jnp.where in place of `if`."
        if "integer or boolean type" in cause:
            remedy = "To index by a column, make it a pandas Categorical; by y, pass levels=."
        raise DataError(
            f"JAX cannot trace the {role} as a function {signature}: {cause.rstrip('.')}. {remedy}"
        ) from error


def on_grid(loss: Partial, others: np.ndarray, outcomes: Any, order: int) -> list[np.ndarray]:
    """The loss and `order` derivatives in z, each as grid × outcomes. Other predictors stay put."""
    y = np.tile(np.atleast_2d(np.asarray(outcomes, float)), len(GRID))
    z = np.repeat(points(others), y.shape[1] // len(GRID), axis=1)
    parts = row_derivatives(loss, z, y, order) if order else (values_of(loss, z, y),)
    return [part[(0,) * k].reshape(len(GRID), -1) for k, part in enumerate(parts[: order + 1])]


def values_of(function: Partial, *vectors: np.ndarray) -> np.ndarray:
    """With no derivatives, which can take seconds to compile."""
    return by_row(_apply, function, *vectors)[0]


def points(others: np.ndarray) -> np.ndarray:
    return np.vstack([GRID, np.outer(others, np.ones(len(GRID)))])


def require_smooth(parts: list[np.ndarray], outcomes: Any, others: np.ndarray) -> None:
    for what, part in zip(
        ("", *["derivative of the "] * 2), (p[NEAR] for p in parts), strict=False
    ):
        if not np.isfinite(part).all():
            i, j = np.argwhere(~np.isfinite(part))[0]
            raise DataError(
                f"The {what}loss is NaN or infinite at z = {GRID[NEAR][i]:.3g}, y = "
                f"{outcomes[j]:g}. It must be finite for each outcome and any z, which is the "
                "linear predictor and not a probability."
            )
    if not (len(others) or np.ptp(parts[0][NEAR], axis=0).any()):
        raise DataError("The loss has no slope in z, so there is nothing to minimise.")


def sums_to_one(losses: np.ndarray) -> bool:
    """Over the outcomes, which are the last axis."""
    with np.errstate(over="ignore"):
        return bool(np.allclose(np.exp(-losses).sum(axis=-1), 1, rtol=0, atol=ROUNDING))


def sums_to_one_at(loss: Partial, z: np.ndarray, outcomes: np.ndarray) -> bool:
    """At each column of z, over the columns of `outcomes`. An impossible one may give NaN."""
    losses = values_of(loss, z.T[:, :, None] + 0 * outcomes[:1], outcomes)
    is_finite = np.isfinite(losses)
    telling = is_finite.all(axis=1) | (is_finite.sum(axis=1) > 1)
    return bool(telling.any()) and sums_to_one(np.where(is_finite, losses, np.inf)[telling])


def are_counts(examples: tuple[float, ...]) -> bool:
    return all(y == int(y) >= 0 for y in examples)


def is_linear_in_y(loss: Partial, others: np.ndarray, outcomes: Any) -> bool:
    """Whether the slope is. Then a fit estimates the mean, however y is spread about it."""
    slopes = on_grid(loss, others, [0, 1, *outcomes], 1)[1][NEAR]
    with np.errstate(invalid="ignore"):
        line = slopes[:, :1] + np.outer(slopes[:, 1] - slopes[:, 0], outcomes)
        return bool(np.all(abs(slopes[:, 2:] - line) <= 1e-8 * (abs(line) + abs(slopes[:, :1]))))


def likelihood_link(loss: Partial) -> Partial:
    return Partial(_normalised, loss)


def levels_link(loss: Partial, n_levels: int) -> Partial:
    return Partial(_among_levels, loss, np.arange(n_levels, dtype=float))


def link_traits(
    mean: Partial | None, others: np.ndarray, is_share: bool, is_given: bool
) -> dict[str, Any]:
    """A family's link, and the scale of its intervals, from `mean(z)` = (1 − mean, mean).

    `is_share` says that the outcome lies between 0 and 1, and `is_given` that the user wrote it.
    """
    if mean is None:
        return NO_MEAN.copy()
    means = values_of(mean, points(others))[1]
    is_a_step = len(np.unique(means[NEAR].round(12))) <= 3 and not (is_given and len(others))
    if is_a_step or not np.isfinite(means[NEAR]).all():
        return NO_MEAN.copy()
    low, high = np.nanmin(means), np.nanmax(means)
    may_pass_one = high > 1 + ROUNDING or (len(others) and not is_share)
    scale = "log" if low >= 0 and may_pass_one else "odds"
    scale = "identity" if low < -ROUNDING and not is_share else scale
    # Far out both slopes may round to zero, so the mean is held at its last sound value.
    end, lost = GRID[-1] if scale == "odds" else 1e300, GRID[~np.isfinite(means)]
    limits = np.array([max(lost[lost < 0] + 1, default=-end), min(lost[lost > 0] - 1, default=end)])
    return {"link": Partial(ON_SCALE[scale], Partial(_within, mean, limits)), "scale": scale}


def odds_traits(link: Partial, scale: str, others: np.ndarray) -> dict[str, Any]:
    """Whether z is the mean's log-odds or its log, and how far the mean can go."""
    try:
        logs = values_of(link, points(others))
    except DataError:
        return {}
    with np.errstate(invalid="ignore"):
        is_z = np.allclose((logs[1] - logs[0])[NEAR], GRID[NEAR], rtol=0, atol=ROUNDING)
    traits: dict[str, Any] = {
        "has_odds": is_z and scale == "odds",
        "is_log_linear": is_z and scale == "log",
    }
    means = np.exp(logs[1, [0, 1, -2, -1]])
    if scale == "odds" and not len(others) and np.allclose(means[::2], means[1::2], 0, 1e-12):
        traits["mean_range"] = (float(means.min().round(12)), float(means.max().round(12)))
    return traits


def implied_mean(loss: Partial, z: jax.Array) -> jax.Array:
    """The mean at which the expected slope is zero (Reid and Williamson, 2010), after 1 − it."""
    at_zero, at_one = (jax.grad(loss)(z, jnp.full(1, y))[0] for y in (0.0, 1.0))
    return jnp.stack([-at_one, at_zero]) / (at_zero - at_one)


def _among_levels(loss: Partial, levels: jax.Array, z: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(-jax.vmap(loss, (None, 0))(z, levels[:, None]))


def _normalised(loss: Partial, z: jax.Array) -> jax.Array:
    logs = log_probabilities(lambda first, y: loss(z.at[:1].set(first), y), z[:1])
    return logs - jnp.logaddexp(logs[0], logs[1])


def _within(mean: Partial, limits: jax.Array, z: jax.Array) -> jax.Array:
    return mean(z.at[0].set(jnp.clip(z[0], limits[0], limits[1])))


# On each scale, the second value less the first is the quantity whose interval is symmetric.
ON_SCALE = {
    "odds": lambda mean, z: jnp.log(jnp.clip(mean(z), 1e-300, 1)),
    "log": lambda mean, z: jnp.log(mean(z).at[0].set(1)),
    "identity": lambda mean, z: mean(z).at[0].set(0),
}


def _no_mean(z: jax.Array) -> jax.Array:
    raise DataError(
        "This loss does not imply the outcome's mean, so there is nothing to predict. Fit with "
        "mean=, a function of z and the parameters, such as mean=jax.nn.sigmoid. With levels, it "
        "gives the chance of each."
    )


NO_MEAN = {"link": Partial(_no_mean), "has_mean": False}


def _apply(function: Partial, *vectors: jax.Array) -> tuple:
    return (function(*vectors),)
