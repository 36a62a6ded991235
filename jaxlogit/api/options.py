"""Checking the options of a fit against each other and against the data."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
import pandas as pd

from jaxlogit.checks import require_count, require_fraction
from jaxlogit.core.arguments import flatten
from jaxlogit.core.drivers import Solver
from jaxlogit.data.blocks import Dataset
from jaxlogit.data.chunks import require_dense
from jaxlogit.errors import DataError
from jaxlogit.fitting.method import is_too_wide
from jaxlogit.fitting.model import Model
from jaxlogit.fitting.specification import require_shared
from jaxlogit.names import listing, position

P = ParamSpec("P")
R = TypeVar("R")

_KINDS_OF_WEIGHT = (
    "Say which kind they are: freq_weights= for counts of repeated rows, or sampling_weights= for "
    "survey or inverse-probability weights."
)
_WEIGHTS = f"{_KINDS_OF_WEIGHT} For R's weights beside a proportion, use trials=."
_GEE = (
    'For GEE, give the groups as cluster="id". That is the independence working correlation with '
    "robust errors, which hold whatever the true correlation; there is no other. For effects "
    'within a group, add "(1 | id)" to the formula.'
)
_HABITS = {
    "weights": _WEIGHTS,
    "sample_weight": _WEIGHTS,
    "family": 'The model is logistic unless loss= says otherwise, as in loss="probit".',
    **dict.fromkeys(("corstr", "id", "cov_struct"), _GEE),
    "standardize": (
        "It belongs to the penalty, as in jl.fit(formula, data, penalty=jl.L1(0.01, "
        "standardize=True)). For an odds ratio per standard deviation, write scale(x) in the "
        "formula."
    ),
}
_OF_ONE_FIT = {"cluster", "sampling_weights", "strata", "fpc", "cov", "prior"}
EVALUATION_HABITS = {
    "trials": (
        "For counts of events out of trials, give each row twice, as its events and then as its "
        "non-events: jl.evaluate(np.repeat([1, 0], len(p)), np.tile(p, 2), "
        "freq_weights=np.concatenate([events, trials - events]))."
    ),
    "sample_weight": _KINDS_OF_WEIGHT,
    "pos_label": "Name the outcome that the probabilities are of with event=.",
    "threshold": "For sensitivity and specificity, call the result's at_threshold().",
    **dict.fromkeys(
        ("strata", "fpc", "cov", "prior"),
        "An evaluation's intervals allow for weights and cluster=, and for nothing else.",
    ),
}


def explaining_habits(
    function: Callable[P, R], habits: Mapping[str, str] = _HABITS
) -> Callable[P, R]:
    """Other libraries' keywords get their counterparts here, in place of a bare TypeError."""

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        for name in sorted(kwargs.keys() & (habits.keys() - taken)):
            raise DataError(f"There is no {name}= option. {habits[name]}")
        for name in kwargs.keys() & (_OF_ONE_FIT - taken):
            raise DataError(f"{function.__name__} takes no {name}=. Call jl.fit for each model.")
        return function(*args, **kwargs)

    taken = inspect.signature(function).parameters.keys()
    return checked


def check_solver(solver: Solver, model: Model, dataset: Dataset) -> None:
    for name in ("max_steps", "batch_size"):
        if getattr(solver, name) is not None:
            require_count(getattr(solver, name), name)
    require_count(solver.seed, "seed", least=0)
    if solver.tol is not None:
        require_fraction(solver.tol, "tol")
    if reason := solver.why_not(model.has_l1, model.is_firth):
        raise DataError(reason)
    if not solver.is_newton:
        _require_traceable(model, dataset, "An optax solver")


def _require_traceable(model: Model, dataset: Dataset, what: str) -> None:
    if model.smooths:
        raise DataError(f"{what} cannot choose a smooth's wiggliness. Use ns(x, df=4) for s(x).")
    require_shared(model.family, what)
    require_dense(dataset, what)


def check_devices(devices: Any, model: Model, dataset: Dataset) -> None:
    listed = list(devices) if np.ndim(devices) == 1 else []
    known = all(isinstance(device, jax.Device) for device in listed)
    if not (listed and known and len(set(listed)) == len(listed)):
        raise DataError(f"devices must list distinct devices from jax.devices(), not {devices!r}.")
    _require_traceable(model, dataset, "Sharing rows between devices")
    if is_too_wide(model):
        raise DataError("A penalised fit on several devices takes at most 1,500 coefficients.")


def initial_coef(init: Any, model: Model) -> np.ndarray | None:
    """From the shape of `Fit.coef`. NaN, as for a redundant column, takes the usual start."""
    if init is None:
        return None
    names = model.layout.names[: model.family.coef_shape[0]]
    if isinstance(init, Mapping | pd.Series | pd.DataFrame) and not isinstance(
        getattr(init, "index", None), pd.RangeIndex
    ):
        init = pd.Series(init) if isinstance(init, Mapping) else init
        for name in init.index:
            position(name, names)
        init = init.reindex(list(names))
    try:
        coef = np.array(init, float)
    except (TypeError, ValueError) as error:
        raise DataError(f"init must be made of numbers, not {init!r}.") from error
    if model.family.anchored.any() and coef.shape == (len(names), len(model.family.reporting)):
        coef = np.column_stack([np.zeros(len(names)), coef])
    if coef.shape != model.family.coef_shape or np.isinf(coef).any():
        raise DataError(
            f"init must be finite and shaped like the coefficients, with a value for each of "
            f"{listing(names)}. It has shape {coef.shape}."
        )
    return flatten(np.nan_to_num(coef) if coef.ndim == 2 else coef)
