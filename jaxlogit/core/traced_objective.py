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

from jaxlogit.core import losses, penalties
from jaxlogit.core.arguments import (
    as_array,
    column_scale,
    loss_function,
    nan_unless,
    repeated,
    row_weights,
)
from jaxlogit.core.autodiff import Quadratic
from jaxlogit.core.matrix import product
from jaxlogit.core.objective import Objective
from jaxlogit.core.parameters import Parameter
from jaxlogit.core.tracing import as_pytree

ORDINAL = {"ordinal": losses.logistic, "ordinal_probit": losses.probit}


class TracedObjective(NamedTuple):
    """The kernel of an objective whose `loss` is the whole function of the coefficients."""

    def expand(self, loss: Any, coef: Array, total: Any, order: int) -> Quadratic:
        derivatives = (loss, jax.grad(loss), jax.hessian(loss))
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
        is_named = self._loss_is(*ORDINAL, "conditional")
        return not (is_named or self.parameters) and self.within is None and self.trials is None

    def _loss_is(self, *names: str) -> bool:
        return isinstance(self.loss, str) and self.loss in names

    def build(self, coef: Any, solving: bool) -> tuple[Objective, Array, Callable]:
        """The objective and its start, and the way back from a solver's unbounded coordinates."""
        X = as_array(self.X, "X") * 1.0
        y_shape = as_array(self.y, "y").shape
        if X.ndim != 2 or y_shape != X.shape[:1] or not len(X):
            raise ValueError(
                f"X must be rows × columns and y as long: got {X.shape} and {y_shape}."
            )
        parameters = _without_pytrees(self.parameters or {})
        designs = [X, *(_design_of(parameter, X) for parameter in parameters.values())]
        n_thresholds = self._n_thresholds(coef)
        *starts, size = np.cumsum([n_thresholds, *(design.shape[1] for design in designs)])
        places = zip(starts[1:], parameters.values(), strict=True)
        numbers = {place: each for place, each in places if isinstance(each, Parameter)}
        scalars = {at + i: p for at, each in numbers.items() for i, p in enumerate(each.entries)}

        if coef is None:
            coef = np.append(np.linspace(-1, 1, n_thresholds), np.zeros(size - n_thresholds))
            coef[list(scalars)] = [scalar.init for scalar in scalars.values()]
        coef = jnp.asarray(coef).astype(X.dtype)
        if coef.shape != (size,):
            raise ValueError(f"The coefficients must have shape ({size},), not {coef.shape}.")

        # Only a solver needs coordinates that cannot leave their bounds.
        transformed = scalars if solving else {}
        for place, scalar in transformed.items():
            coef = coef.at[place].set(scalar.free(coef[place], margin=0.1))

        def natural(point: Array) -> Array:
            for place, scalar in transformed.items():
                point = point.at[..., place].set(scalar.natural(point[..., place]))
            return point

        def mean_loss(point: Array) -> Array:
            coef = natural(point)
            thresholds, *slopes = jnp.split(coef, starts)
            z = product(X, slopes[0])
            others = map(_by_row, parameters.values(), designs[1:], slopes[1:])
            if self.offset is not None:
                z += repeated(self.offset, z.shape, z.dtype, "offset")
            keywords = dict(zip(parameters, others, strict=True))
            return self._mean_loss(thresholds, z, keywords)

        def penalty(point: Array) -> Array:
            return self._penalty(natural(point)) * self._mean_trials(X)

        loss = as_pytree(mean_loss, "loss", coef)
        smooth = None
        if self.penalty is not None:
            smooth = penalties.Smooth(as_pytree(penalty, "penalty", coef))
        columns = jnp.hstack([jnp.ones((len(X), n_thresholds), X.dtype), *designs]).T
        free, scale = jnp.ones(len(coef), bool), column_scale(columns, len(coef))
        return Objective((TracedObjective(),), 1.0, loss, free, scale, smooth), coef, natural

    def _n_thresholds(self, coef: Any) -> int:
        if not self._loss_is(*ORDINAL):
            return 0
        if self.parameters or self.within is not None or self.trials is not None:
            raise ValueError("An ordinal loss takes no parameters, within or trials.")
        if coef is None and isinstance(self.y, jax.core.Tracer):
            raise ValueError("The number of levels is unknown here: pass init.")
        return max(int(np.max(self.y)) if coef is None else len(coef) - np.shape(self.X)[1], 1)

    def _mean_loss(self, thresholds: Array, z: Array, keywords: dict[str, Array]) -> Array:
        y = jnp.asarray(self.y).astype(z.dtype)
        weights = row_weights(self.weights, len(z), z.dtype)
        if self._loss_is(*ORDINAL):
            loss = functools.partial(_ordinal, ORDINAL[self.loss], thresholds)
        else:
            loss = losses.conditional if self._loss_is("conditional") else loss_function(self.loss)
        if self.trials is not None:
            keywords["trials"] = repeated(self.trials, z.shape, z.dtype, "trials")
        if self.within is None:
            if self._loss_is("conditional"):
                raise ValueError("loss='conditional' needs within=, each row's matched set.")
            return jnp.sum(weights * jax.vmap(loss)(z, y, **keywords)) / jnp.sum(weights)

        scalars = {k for k, p in (self.parameters or {}).items() if isinstance(p, Parameter)}
        total = 0.0
        for rows in _groups_by_size(self.within, len(z)):
            own = {k: v[rows[:, 0] if k in scalars else rows] for k, v in keywords.items()}
            # A weight multiplies its group's loss, so the group's rows must agree on it.
            shared = nan_unless(jnp.ptp(weights[rows], axis=1) == 0, weights[rows[:, 0]])
            total += jnp.sum(shared * jax.vmap(loss)(z[rows], y[rows], **own))
        return total / jnp.sum(weights)

    def _mean_trials(self, X: Array) -> Any:
        """A penalty is weighed against the loss of one trial, and a row's loss is of several."""
        if self.trials is None:
            return 1
        weights = row_weights(self.weights, len(X), X.dtype)
        return jnp.average(repeated(self.trials, weights.shape, X.dtype, "trials"), weights=weights)

    def _penalty(self, coef: Array) -> Any:
        penalty = self.penalty
        if isinstance(penalty, penalties.L2) and not penalty.standardize:
            return jnp.sum(repeated(penalty.alpha, coef.shape, coef.dtype, "alpha") * coef**2) / 2
        if not callable(penalty):
            raise ValueError(
                "This model takes L2 with no standardize, or a function, as its penalty."
            )
        return penalty(coef)


def _design_of(parameter: Any, X: Array) -> Array:
    """The columns of a further parameter. Each number of a `Parameter` has one of ones."""
    if isinstance(parameter, Parameter):
        return jnp.ones((len(X), len(parameter.entries)), X.dtype)
    design = jnp.asarray(parameter).astype(X.dtype)
    if design.ndim != 2 or len(design) != len(X):
        raise ValueError("Each of parameters must be a Parameter, or rows × columns like X.")
    return design


def _by_row(parameter: Any, design: Array, coef: Array) -> Array:
    """What each row's loss gets for a further parameter."""
    if isinstance(parameter, Parameter):
        return jnp.broadcast_to(coef.reshape(parameter.shape), (len(design), *parameter.shape))
    return product(design, coef)


def _groups_by_size(within: Any, n_rows: int) -> list[np.ndarray]:
    """For each size, its groups × rows."""
    if isinstance(within, jax.core.Tracer) or np.shape(within) != (n_rows,):
        raise ValueError("within must give each row's group, and cannot be traced: it sets shapes.")
    _, codes, sizes = np.unique(np.asarray(within), return_inverse=True, return_counts=True)
    order, starts = np.argsort(codes, kind="stable"), np.cumsum(sizes) - sizes
    return [order[starts[sizes == size, None] + np.arange(size)] for size in np.unique(sizes)]


def _without_pytrees(parameters: Any) -> dict[str, Any]:
    remedy = "Give the loss a keyword for each unknown: a Parameter, or rows × columns like X."
    if not isinstance(parameters, Mapping):
        raise TypeError(f"parameters must be a dict, and no other pytree. {remedy}")
    return {
        name: each if isinstance(each, Parameter) else as_array(each, name, remedy)
        for name, each in parameters.items()
    }


def _ordinal(binary: losses.Loss, thresholds: Array, z: Array, y: Array) -> Array:
    """One row's loss for its level y, from the binary loss at the thresholds on either side."""
    last, level = len(thresholds), y.astype(jnp.int32)
    above, below = (z - thresholds[jnp.clip(k, 0, last - 1)] for k in (level - 1, level))
    is_inner = (level > 0) & (level < last)
    inner = losses.between(binary, above, jnp.where(is_inner, below, above - 1))
    value = jnp.where(is_inner, inner, binary(above, jnp.minimum(y, 1)))
    return nan_unless((y == level) & (level >= 0) & (level <= last), value)
