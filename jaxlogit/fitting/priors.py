"""A user's log prior: the coefficients as it reads them, and what trying it shows."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxlogit.core import penalties
from jaxlogit.core.parameters import Parameter
from jaxlogit.errors import DataError
from jaxlogit.families.traits import traced
from jaxlogit.fitting.model import Model, Prior
from jaxlogit.names import position

_SIZES = (0.1, -0.3, 1, -3, 30)  # of the coefficients at which a prior is tried
_FAR = 1e9  # beyond the centre of any prior
_LEAST_CURVATURE = 1e-8  # marks a column that a prior reads, even if its logarithm is straight


class Coefficients(Mapping[str, Any]):
    """The rows of `Fit.coef` by name. A term or an array `Parameter` gives all of its own."""

    def __init__(self, model: Model, flat: Any) -> None:
        self._model, self._names = model, model.layout.names[: model.family.coef_shape[0]]
        self._columns = model.layout.columns[: len(self._names)]
        self._coef = model.reported(flat)
        if model.family.anchored.any():
            self._coef = self._coef.reshape(-1, len(self._names)).T

    @property
    def slopes(self) -> Any:
        """Of the formula's terms, without intercepts, thresholds or parameters."""
        is_wiggle = self._model.wiggly_columns[self._columns]  # which has a prior of its own
        return self._coef[np.flatnonzero(self._model.is_effect[: len(self._names)] & ~is_wiggle)]

    def __getitem__(self, name: str) -> Any:
        if name in self._names:
            return self._coef[self._names.index(name)]
        own = self._coef[np.flatnonzero(np.isin(self._columns, self._model.design.terms[name]))]
        kind = dict(self._model.family.structure.parameters).get(name)
        return own.reshape(kind.shape) if isinstance(kind, Parameter) else own

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def with_prior(model: Model, function: Any) -> Model:
    """With that function as it is now, beside any normal prior that the model has."""
    if function is None:
        return model
    if not callable(function) or isinstance(function, type):
        raise DataError(
            "prior must be a function that gives the log density of the coefficients, as in "
            f"lambda b: -jnp.log1p((b['x'] / 2.5) ** 2), not {function!r}."
        )
    if model.penalty is not None:
        raise DataError(
            "A prior cannot go with a penalty, whose fit has no errors or has a prior of its own. "
            "Leave out penalty=, and write any ridge into the prior."
        )
    program = _traced(model, function)
    values, slopes, hessians = penalties.derivatives(program, _trial_points(model))
    if (values[-2:] > values[0] + 10).all():
        raise DataError(
            "The prior rises without end, far from zero. It must be a log density, which falls "
            "there, and not a penalty: change its sign."
        )
    if (values >= 0).all() and values[-2:].max() < 1e-9 * values.max():
        raise DataError(
            "The prior levels off at 0, far from zero, as a density does. It must be the "
            "logarithm of one: use logpdf, or jnp.log."
        )
    # A prior need not be finite everywhere: thresholds must be in order, for one.
    tried = np.flatnonzero(np.isfinite(values[:-2]))
    if not len(tried):
        raise DataError(
            "The prior is NaN or infinite for ordinary coefficients. To keep one within a range, "
            "use bounds=."
        )
    bends = np.median(np.abs(np.nan_to_num(np.diagonal(hessians[tried], 0, 1, 2))), axis=0)
    is_read = (np.abs(slopes) > 0).any(axis=0) & model.is_reported
    curvatures = np.zeros(model.width)
    np.maximum.at(curvatures, model.layout.columns, is_read * np.maximum(bends, _LEAST_CURVATURE))
    precisions = np.zeros(model.width) if model.prior is None else model.prior.precisions
    name = getattr(function, "__name__", "<lambda>").replace("<lambda>", "custom")
    return replace(model, prior=Prior(precisions, function, program, curvatures, values, name))


def _traced(model: Model, function: Any) -> Any:
    def of_flat(flat: Any) -> Any:
        return function(Coefficients(model, flat)) + 0 * flat[0]  # a flat prior may be a plain 0

    try:
        return traced(of_flat, "prior", "(b, read as b['x'] or b.slopes)", np.zeros(model.size))
    except DataError as error:
        if isinstance(error.__cause__, KeyError):  # this names the nearest coefficient
            position(error.__cause__.args[0], tuple(dict.fromkeys(model.layout.names)))
        raise


def _trial_points(model: Model) -> np.ndarray:
    """Coefficients within their bounds. They rise, as thresholds do, and the last two are far."""
    layout = model.layout
    points = np.outer([*_SIZES, _FAR, -_FAR], 1 + np.sqrt(np.arange(model.size) / model.size))
    low, high = layout.bounds.T
    gap = np.minimum(high - low, 1) / 7
    points[:, layout.bounded] = np.clip(points[:, layout.bounded], low + gap, high - gap)
    return points * model.is_reported
