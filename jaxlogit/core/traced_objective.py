"""For `jl.core`, a model with further parameters, groups or ordered levels as one JAX function.

Its coefficients are flat: any thresholds, then those of X, then those of each parameter in turn.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxlogit.core import losses, penalties
from jaxlogit.core.arguments import column_scale, loss_function, nan_unless, repeated
from jaxlogit.core.autodiff import Quadratic
from jaxlogit.core.matrix import product
from jaxlogit.core.objective import Objective
from jaxlogit.core.parameters import Parameter
from jaxlogit.core.tracing import as_pytree

ORDINAL = {"ordinal": losses.logistic, "ordinal_probit": losses.probit}


class TracedObjective(NamedTuple):
    function: Partial

    def expand(self, loss: Any, coef: Array, total: Any, order: int) -> Quadratic:
        derivatives = (self.function, jax.grad(self.function), jax.hessian(self.function))
        return Quadratic(*(derivative(coef) for derivative in derivatives[: order + 1]))


class Arguments(NamedTuple):
    """The arguments of `jl.core`'s functions."""

    X: Any
    y: Any
    loss: Any
    weights: Any
    offset: Any
    penalty: Any
    parameters: Mapping[str, Any] | None
    within: Any
    trials: Any

    @property
    def is_plain(self) -> bool:
        is_named = isinstance(self.loss, str) and self.loss in (*ORDINAL, "conditional")
        return not (is_named or self.parameters) and self.within is None and self.trials is None

    def build(self, coef: Any, solving: bool) -> tuple[Objective, Array, Callable]:
        """The objective and its start, and the way back from a solver's unbounded coordinates."""
        X = jnp.asarray(self.X) * 1.0
        if X.ndim != 2 or np.shape(self.y) != X.shape[:1] or not len(X):
            raise ValueError(
                f"X must be rows × columns and y as long: got {X.shape} and {np.shape(self.y)}."
            )
        kinds = {
            k: p if isinstance(p, Parameter) else jnp.asarray(p).astype(X.dtype)
            for k, p in (self.parameters or {}).items()
        }
        if any(
            not isinstance(p, Parameter) and (p.ndim != 2 or len(p) != len(X))
            for p in kinds.values()
        ):
            raise ValueError("Each of parameters must be a Parameter, or rows × columns like X.")
        designs = [
            jnp.ones((len(X), 1), X.dtype) if isinstance(p, Parameter) else p
            for p in kinds.values()
        ]
        edges = np.cumsum([self._n_thresholds(coef), *(d.shape[1] for d in (X, *designs))])
        numbers = {
            i: p
            for i, p in zip(edges[1:], kinds.values(), strict=False)
            if isinstance(p, Parameter)
        }
        if coef is None:
            coef = np.append(np.linspace(-1, 1, edges[0]), np.zeros(edges[-1] - edges[0]))
            coef[list(numbers)] = [p.init for p in numbers.values()]
        coef = jnp.asarray(coef).astype(X.dtype)
        if coef.shape != (edges[-1],):
            raise ValueError(f"The coefficients must have shape ({edges[-1]},), not {coef.shape}.")

        def natural(free: Array) -> Array:
            for i, p in numbers.items() if solving else ():
                free = free.at[..., i].set(p.natural(free[..., i]))
            return free

        def objective(free: Array) -> Array:
            thresholds, *parts = jnp.split(at := natural(free), edges[:-1])
            z, *others = (product(d, part) for d, part in zip((X, *designs), parts, strict=True))
            z += repeated(0 if self.offset is None else self.offset, z.shape, z.dtype, "offset")
            return self._mean_loss(
                thresholds, z, dict(zip(kinds, others, strict=True))
            ) + self._penalty(at)

        for i, p in numbers.items() if solving else ():
            coef = coef.at[i].set(p.free(coef[i], 0.1))
        columns = jnp.hstack([jnp.ones((len(X), edges[0]), X.dtype), X, *designs]).T
        blocks, free = (
            (TracedObjective(as_pytree(objective, "loss", coef)),),
            jnp.ones(len(coef), bool),
        )
        return Objective(blocks, 1.0, None, free, column_scale(columns, len(coef))), coef, natural  # pyright: ignore

    def _n_thresholds(self, coef: Any) -> int:
        if not (isinstance(self.loss, str) and self.loss in ORDINAL):
            return 0
        if self.parameters or self.within is not None or self.trials is not None:
            raise ValueError("An ordinal loss takes no parameters, within or trials.")
        if coef is None and isinstance(self.y, jax.core.Tracer):
            raise ValueError("The number of levels is unknown here: pass init.")
        return max(int(np.max(self.y)) if coef is None else len(coef) - np.shape(self.X)[1], 1)

    def _mean_loss(self, thresholds: Array, z: Array, keywords: dict[str, Array]) -> Array:
        y = jnp.asarray(self.y).astype(z.dtype)
        weights = repeated(1 if self.weights is None else self.weights, z.shape, z.dtype, "weights")
        weights = nan_unless(weights >= 0, weights)
        if len(thresholds):
            values = jax.vmap(functools.partial(_ordinal, ORDINAL[self.loss], thresholds))(z, y)
            return jnp.sum(weights * values) / jnp.sum(weights)
        is_conditional = isinstance(self.loss, str) and self.loss == "conditional"
        loss = losses.conditional if is_conditional else loss_function(self.loss)
        if self.trials is not None:
            keywords["trials"] = repeated(self.trials, z.shape, z.dtype, "trials")
        if self.within is None:
            if is_conditional:
                raise ValueError("loss='conditional' needs within=, each row's matched set.")
            return jnp.sum(weights * jax.vmap(loss)(z, y, **keywords)) / jnp.sum(weights)

        total, numbers = (
            0.0,
            {k for k, p in (self.parameters or {}).items() if isinstance(p, Parameter)},
        )
        for rows in _groups_by_size(self.within, len(z)):
            own = {k: v[rows[:, 0] if k in numbers else rows] for k, v in keywords.items()}
            # A weight multiplies its group's loss, so the group's rows must agree on it.
            shared = nan_unless(jnp.ptp(weights[rows], axis=1) == 0, weights[rows[:, 0]])
            total += jnp.sum(shared * jax.vmap(loss)(z[rows], y[rows], **own))
        return total / jnp.sum(weights)

    def _penalty(self, coef: Array) -> Any:
        penalty = self.penalty
        if isinstance(penalty, penalties.L2) and not penalty.standardize:
            return jnp.sum(repeated(penalty.alpha, coef.shape, coef.dtype, "alpha") * coef**2) / 2
        if not (penalty is None or callable(penalty)):
            raise ValueError(
                "This model takes L2 with no standardize, or a function, as its penalty."
            )
        return 0 if penalty is None else penalty(coef)


def _groups_by_size(within: Any, n_rows: int) -> list[np.ndarray]:
    """For each size, its groups × rows."""
    if isinstance(within, jax.core.Tracer) or np.shape(within) != (n_rows,):
        raise ValueError("within must give each row's group, and cannot be traced: it sets shapes.")
    _, codes, sizes = np.unique(np.asarray(within), return_inverse=True, return_counts=True)
    order, starts = np.argsort(codes, kind="stable"), np.cumsum(sizes) - sizes
    return [order[starts[sizes == size, None] + np.arange(size)] for size in np.unique(sizes)]


def _ordinal(binary: losses.Loss, thresholds: Array, z: Array, y: Array) -> Array:
    last, level = len(thresholds), y.astype(jnp.int32)
    above, below = (z - thresholds[jnp.clip(k, 0, last - 1)] for k in (level - 1, level))
    is_inner = (level > 0) & (level < last)
    inner = losses.between(binary, above, jnp.where(is_inner, below, above - 1))
    value = jnp.where(is_inner, inner, binary(above, jnp.minimum(y, 1)))
    return nan_unless((y == level) & (level >= 0) & (level <= last), value)
