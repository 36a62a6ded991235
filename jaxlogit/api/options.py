"""Checking the options of a fit against each other and against the data."""

import functools
import inspect
import numbers
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
import pandas as pd

from jaxlogit.core import penalties
from jaxlogit.core.arguments import flatten, on_flat
from jaxlogit.core.drivers import Solver
from jaxlogit.core.penalties import Firth, Shrinkage
from jaxlogit.data.blocks import Block, Dataset
from jaxlogit.data.chunks import is_sparse
from jaxlogit.errors import DataError
from jaxlogit.families.family import Family
from jaxlogit.families.traits import traced
from jaxlogit.fitting.model import CustomPenalty, Model
from jaxlogit.inference import covariance, leverage
from jaxlogit.names import listing, position
from jaxlogit.runtime.memory import require_memory

P = ParamSpec("P")
R = TypeVar("R")

_WEIGHTS = (
    "Say which kind they are: freq_weights= for counts of repeated rows, or sampling_weights= for "
    "survey or inverse-probability weights. For R's weights beside a proportion, use trials=."
)
_HABITS = {
    "weights": _WEIGHTS,
    "sample_weight": _WEIGHTS,
    "family": 'The model is logistic unless loss= says otherwise, as in loss="probit".',
}
_SAMPLING = {"cluster", "sampling_weights", "strata", "fpc", "cov"}


def explaining_habits(function: Callable[P, R]) -> Callable[P, R]:
    """Other libraries' keywords get their counterparts here, in place of a bare TypeError."""

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        for name in kwargs.keys() & _HABITS.keys():
            raise DataError(f"There is no {name}= option. {_HABITS[name]}")
        for name in kwargs.keys() & not_taken:
            raise DataError(f"{function.__name__} takes no {name}=. Call jl.fit for each model.")
        return function(*args, **kwargs)

    not_taken = _SAMPLING - inspect.signature(function).parameters.keys()
    return checked


def specify(dataset: Dataset, family: Family, penalty: Any) -> Model:
    design, family = dataset.design, family.of(dataset.outcome)
    unpenalised, note, penalty = np.ones(len(design.names), bool), None, named_penalty(penalty)
    if family.layout is not None and (
        isinstance(penalty, Firth) or getattr(penalty, "l1_ratio", 0)
    ):
        raise DataError(
            "This model takes only smooth penalties: jl.L2(alpha), or a function of the "
            "coefficients. L1 and Firth's are for binary and softmax models with nothing fixed."
        )
    if isinstance(penalty, Shrinkage):
        alpha = per_column(penalty.alpha, dataset, "alpha")
        alpha[_without_slope(family)] = 0
        if not 0 <= _as_number(penalty.l1_ratio) <= 1:
            raise DataError(f"l1_ratio must be between 0 and 1, not {penalty.l1_ratio!r}.")
        unpenalised, note = alpha == 0, _describe(penalty)
        penalty = replace(penalty, alpha=alpha) if alpha.any() else None
    elif isinstance(penalty, Firth):
        if not family.is_likelihood or dataset.weight_kind == "sampling":
            raise DataError(
                "Firth's penalty corrects a likelihood, so it works neither with sampling_weights "
                "nor with a loss that is not one. Use jl.L2(alpha)."
            )
        require_dense(dataset, "Firth's penalty")
        note = "Firth, with penalised likelihood-ratio p-values"
    elif callable(penalty) and not isinstance(penalty, type):
        (penalty, unpenalised), note = custom_penalty(penalty, family, len(design.names)), "custom"
    elif penalty is not None:
        raise DataError(
            "penalty must be jl.L2(alpha), jl.L1(alpha), jl.ElasticNet(alpha, l1_ratio), "
            f"jl.Firth() or a function of the coefficients, not {penalty!r}."
        )
    offset = (dataset.has_offset, dataset.offset_column)
    model = Model(family, design, unpenalised, penalty, note, dataset.formula, *offset)

    dense = int(unpenalised.sum()) * family.n_predictors if model.is_wide else model.size
    remedy = "Use fewer columns, or jl.L2(alpha) or jl.L1(alpha), which need no Hessian."
    need = 80.0 * dense**2 + 24.0 * dense**3 * model.is_firth
    require_memory(need, f"the Hessian of {dense:,} coefficients", remedy)
    if model.is_wide and not isinstance(dataset.blocks, tuple):
        require_memory(
            8.0 * dataset.n_rows * model.width,
            "a penalised fit with over 1,500 coefficients holds its rows in memory, and this one",
            "Use fewer columns, or pass a sparse matrix.",
        )
    return model


def named_penalty(penalty: Any) -> Any:
    """Firth's is the one that has no setting, so its name is enough."""
    return Firth() if isinstance(penalty, str) and penalty.lower() == "firth" else penalty


def _without_slope(family: Family) -> list[int]:
    """The columns of further intercepts, single parameters and random effects."""
    layout = family.layout
    if layout is None:
        return []
    further = [
        j
        for j, name in zip(layout.columns, layout.names, strict=True)
        if name.endswith(":Intercept")
    ]
    return [*further, *layout.columns[layout.curved]]


def require_nested(block: Block, labels: np.ndarray, role: str) -> None:
    assert block.group is not None
    of_group = np.empty(block.group.max() + 1, labels.dtype)
    of_group[block.group] = labels
    if np.any(of_group[block.group] != labels):
        raise DataError(
            f"{role} splits a group of rows that the likelihood takes together. Give a {role} "
            "that holds whole groups, or leave it out."
        )


def _describe(penalty: Shrinkage) -> str:
    by_term = np.ndim(penalty.alpha) or isinstance(penalty.alpha, Mapping)
    alpha = "alpha by term" if by_term else f"alpha = {np.asarray(penalty.alpha, float):g}"
    ratio = f", l1_ratio = {penalty.l1_ratio:g}" if 0 < penalty.l1_ratio < 1 else ""
    return f"{type(penalty).__name__}, {alpha}{ratio}" + ", standardised" * penalty.standardize


def per_column(values: Any, dataset: Dataset, role: str) -> np.ndarray:
    """One number, one for each slope, or a mapping by term. What is not given gets zero."""
    names, first = dataset.design.names, int(dataset.design.intercept)
    spread = np.zeros(len(names))
    try:
        if isinstance(values, Mapping | pd.Series):
            for name, value in values.items():
                spread[list(dataset.design.terms.get(str(name)) or [position(name, names)])] = value
        elif np.ndim(values) == 0 or np.shape(values) == (len(names) - first,):
            spread[first:] = values
        elif np.shape(values) == (len(names),):
            spread[:] = values
        else:
            raise DataError(
                f"{role} has {np.size(values)} values, but there are {len(names) - first} slopes: "
                f"{listing(names[first:])}."
            )
    except DataError:
        raise
    except (TypeError, ValueError) as error:
        raise DataError(f"{role} must be made of numbers, not {values!r}.") from error
    if not np.all(np.isfinite(spread) & (spread >= 0)):
        raise DataError(f"{role} must be finite and not negative, but it is {values!r}.")
    if first and spread[0]:
        raise DataError(f"The intercept is never penalised, so its {role} must be 0.")
    return spread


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
        require_shared(model, "An optax solver")
        require_dense(dataset, "An optax solver")


def require_shared(model: Model, what: str) -> None:
    if model.family.layout is not None:
        raise DataError(f"{what} is for binary and softmax models only. Use jl.core for this one.")


def check_devices(devices: Any, model: Model, dataset: Dataset) -> None:
    listed = list(devices) if np.ndim(devices) == 1 else []
    known = all(isinstance(device, jax.Device) for device in listed)
    if not (listed and known and len(set(listed)) == len(listed)):
        raise DataError(f"devices must list distinct devices from jax.devices(), not {devices!r}.")
    require_shared(model, "Sharing rows between devices")
    require_dense(dataset, "Sharing rows between devices")
    if model.is_wide:
        raise DataError("A penalised fit on several devices takes at most 1,500 coefficients.")


def covariance_kind(cov: str | None, model: Model, dataset: Dataset) -> str | None:
    """Which covariance the fit has, if it has a valid one."""
    if cov is not None and cov not in covariance.KINDS:
        raise DataError(f"cov must be one of {listing(covariance.KINDS)}, not {cov!r}.")
    if model.is_shrunk:
        if cov is not None:
            raise DataError(
                "A penalised fit has no valid Wald errors. Leave out cov, and bootstrap."
            )
        return None
    if dataset.strata is not None:
        if cov not in (None, *leverage.POWERS):
            raise DataError(
                f"cov={cov!r} would ignore strata and fpc. Leave out cov, or use 'CR2'."
            )
        cov = cov or "survey"
    needs_sandwich = {
        "cluster": dataset.n_clusters is not None,
        "sampling_weights": dataset.weight_kind == "sampling",
        "a loss that is not a likelihood": not model.family.is_likelihood and cov != "model",
    }
    cause = next((name for name, applies in needs_sandwich.items() if applies), None)
    is_few = needs_sandwich["cluster"] or needs_sandwich["sampling_weights"] or dataset.has_trials
    kind = cov or (("CR2" if is_few else "HC0") if cause else "model")
    if cause and kind == "model":
        raise DataError(f"cov='model' would be wrong with {cause}. Leave out cov, or use 'CR2'.")
    if model.is_firth and kind != "model":
        raise DataError(
            "Robust errors are not valid with Firth's penalty. Fit without the penalty, merging "
            "rare categories if the data are separated."
        )
    if kind in ("HC2", "HC3") and (
        not (model.family.has_event and model.family.has_expected_information) or dataset.n_clusters
    ):
        raise DataError(
            f"{kind} needs each row's leverage, so a binary likelihood and no cluster. "
            f"Use 'CR{kind[2]}'."
        )
    return kind


def initial_coef(init: Any, model: Model, dataset: Dataset) -> np.ndarray | None:
    """From the shape of `Fit.coef`. NaN, as for a redundant column, starts at zero."""
    if init is None:
        return None
    layout = model.family.layout
    names = dataset.design.names if layout is None else layout.names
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
    if coef.shape != model.family.coef_shape(len(names)) or np.isinf(coef).any():
        raise DataError(
            f"init must be finite and shaped like the coefficients, with a value for each of "
            f"{listing(names)}. It has shape {coef.shape}."
        )
    return flatten(np.nan_to_num(coef)) if layout is None else coef


def require_in_memory(dataset: Dataset, what: str) -> None:
    if not isinstance(dataset.blocks, tuple):
        raise DataError(f"{what} needs the rows in memory. Load them with jl.read_table.")


def require_dense(dataset: Dataset, what: str) -> None:
    require_in_memory(dataset, what)
    if is_sparse(next(iter(dataset.blocks)).X):
        raise DataError(f"{what} needs a dense X. Pass X.toarray() if that fits in memory.")


def require_count(value: Any, name: str, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise DataError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def require_fraction(value: Any, name: str) -> None:
    if not 0 < _as_number(value) < 1:
        raise DataError(f"{name} must be between 0 and 1, not {value!r}.")


def require_level(level: Any) -> None:
    if not 0 < _as_number(level) < 1:
        raise DataError(f"level must be between 0 and 1, such as 0.95, not {level!r}.")


def require_choice(value: Any, name: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise DataError(f"{name} must be one of {listing(choices)}, not {value!r}.")


def _as_number(value: Any) -> float:
    """NaN, which fails every comparison, for what is not a number."""
    return float(value) if isinstance(value, numbers.Real) else np.nan


def custom_penalty(penalty: Any, family: Family, width: int) -> tuple[CustomPenalty, np.ndarray]:
    """The function as it is now, and the columns that it leaves free."""
    shape = family.coef_shape(width)
    function = on_flat(traced(penalty, "penalty", "(coef)", np.zeros(shape)), shape)
    pattern = np.random.default_rng(0).normal(size=np.prod(shape))
    points = np.outer([0.1, -1, 30], pattern)
    if family.layout is not None:  # inside any bounds
        (low, high), curved = family.layout.bounds.T, family.layout.curved
        gap = np.minimum(high - low, 1) / 4
        points[:, curved] = np.clip(points[:, curved], low + gap, high - gap)
    values, slopes, _ = penalties.derivatives(function, points)
    if not (np.isfinite(slopes).all() and np.isfinite(values).all()):
        raise DataError("The penalty or its gradient is NaN or infinite for ordinary coefficients.")
    if family.layout is not None:
        pulled = np.bincount(family.layout.columns, slopes.any(axis=0), width)
        return CustomPenalty(penalty, function), pulled == 0
    slopes = slopes.reshape(3, -1, width)
    unpenalised, shifted = ~slopes.any(axis=(0, 1)), np.abs(slopes.sum(axis=1))
    ignored = np.all(shifted <= 1e-13 * np.abs(slopes).sum(axis=1), axis=0)
    if np.any(ignored & ~unpenalised):
        raise DataError(
            "This penalty ignores a shift of all classes, so the softmax has no unique minimum. "
            "Add a term such as jnp.sum(coef.sum(axis=1) ** 2)."
        )
    return CustomPenalty(penalty, function), unpenalised
