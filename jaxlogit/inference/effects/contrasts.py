"""A user's contrast as an estimand."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxlogit.core.arguments import unflatten
from jaxlogit.core.tracing import as_pytree
from jaxlogit.errors import DataError
from jaxlogit.inference.effects.estimands import Custom, Estimand, Linear
from jaxlogit.inference.effects.scales import is_number
from jaxlogit.inference.fitted import Fitted
from jaxlogit.names import position


def as_estimand(fitted: Fitted, what: Any) -> tuple[Estimand, pd.Index]:
    """The estimand, and a name for each of its values."""
    if callable(what):
        function = _from_callable(fitted, what)
        value, slopes = function.linearised(at := fitted.estimate.coef)
        index, points = (
            pd.RangeIndex(len(value)),
            np.outer([1, -3, 40], at + np.cos(range(len(at)))),
        )
        if np.allclose(function.values(points), points @ slopes.T, 1e-12, 1e-12):
            function = Linear(slopes)
    elif isinstance(what, Mapping | pd.Series) and len(what):
        what = dict(what)
        nested = all(isinstance(value, Mapping | pd.Series) for value in what.values())
        named: dict[Any, Any] = what if nested else {_describe(what): what}
        rows = np.stack([_row(fitted, combination) for combination in named.values()])
        function, index = Linear(rows @ fitted.model.functionals), pd.Index(list(named))
    else:
        raise DataError(
            "A contrast is a dict such as {'smoke': 1, 'smoke:age': 30}, or a function of the "
            f"coefficients, not {what!r}."
        )
    if fitted.estimate.aliased.any():
        _require_estimable(fitted, function)
    return function, index


def _require_estimable(fitted: Fitted, estimand: Estimand) -> None:
    model, aliased, coef = fitted.model, fitted.estimate.aliased, fitted.estimate.coef
    # A redundant column's coefficient is held at zero, where a square or a product has no slope.
    for at in (coef, coef + np.linspace(0.1, 0.2, len(coef)) * model.by_coefficient(aliased)):
        by_column = model.layout.by_predictor(estimand.linearised(at)[1])
        uses_one = np.any(by_column[..., aliased], axis=-1)
        if np.any(uses_one & ~fitted.estimate.is_estimable(by_column)):
            raise DataError("The contrast needs a redundant column, which has no coefficient.")


def _row(fitted: Fitted, combination: Mapping[str, Any]) -> np.ndarray:
    labels = tuple(fitted.model.labels)
    row = np.zeros(len(labels))
    for name, weight in combination.items():
        if not is_number(weight):
            raise DataError(
                f"The weight of {name!r} in a contrast must be a number, not {weight!r}."
            )
        row[position(name, labels)] = weight
    return row


def _describe(combination: Mapping[str, Any]) -> str:
    parts = (name if weight == 1 else f"{weight}·{name}" for name, weight in combination.items())
    return " + ".join(map(str, parts)).replace("+ -", "− ")


class _ByName(dict):
    def __missing__(self, name: Any) -> Any:
        if isinstance(name, str):
            position(name, tuple(self))
        raise TypeError("not a name")


def _from_callable(fitted: Fitted, function: Callable) -> Custom:
    model, at = fitted.model, fitted.estimate.coef

    def by_name(coef: jax.Array) -> jax.Array:
        values = _ByName(zip(model.labels, model.reported(coef), strict=True))
        return jnp.ravel(jnp.asarray(function(values), float))

    def by_position(coef: jax.Array) -> jax.Array:
        shaped = unflatten(model.reported(coef), fitted.labelled(fitted.coef, "").shape)
        return jnp.ravel(jnp.asarray(function(shaped), float))

    causes = []
    for candidate in (by_name, by_position):
        try:
            traced = as_pytree(candidate, None, at)
        except (TypeError, AttributeError, IndexError) as error:
            causes.append(error)
        else:
            if candidate is by_position:
                _require_in_bounds(candidate, at)
            return Custom(traced)
    cause = causes[1] if "not a name" in str(causes[0]) else causes[0]
    reason = str(cause).strip().partition("\n")[0]
    raise DataError(f"JAX cannot trace the contrast: {reason} Write it with jax.numpy.") from cause


def _require_in_bounds(function: Callable, coef: np.ndarray) -> None:
    """JAX answers a position past the end with the last value, where NumPy raises."""
    try:
        function(coef.copy())
    except IndexError as error:
        raise DataError(f"The contrast uses a coefficient that does not exist: {error}.") from error
    except AttributeError:
        pass  # it uses what only a JAX array has, such as `.at`
