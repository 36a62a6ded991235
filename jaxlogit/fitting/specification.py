"""From a data set, a family and the `penalty` option to a checked model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.checks import as_number
from jaxlogit.core import penalties
from jaxlogit.core.arguments import on_flat
from jaxlogit.core.penalties import Firth, Shrinkage
from jaxlogit.data.blocks import Dataset
from jaxlogit.data.chunks import require_dense
from jaxlogit.data.further import further_of
from jaxlogit.errors import DataError
from jaxlogit.families.family import Family
from jaxlogit.families.traits import traced
from jaxlogit.fitting import method
from jaxlogit.fitting.model import CustomPenalty, Model
from jaxlogit.fitting.smooths import with_smooths
from jaxlogit.names import listing, position
from jaxlogit.runtime.memory import require_memory


def specify(dataset: Dataset, family: Family, penalty: Any) -> Model:
    design, family = dataset.design, family.on(dataset.design, dataset.outcome)
    unpenalised, note, penalty = np.ones(len(design.names), bool), None, named_penalty(penalty)
    if isinstance(penalty, Shrinkage):
        alpha = per_column(penalty.alpha, dataset, "alpha")
        _exempt_parameters(alpha, isinstance(penalty.alpha, Mapping | pd.Series), family)
        if not 0 <= as_number(penalty.l1_ratio) <= 1:
            raise DataError(f"l1_ratio must be between 0 and 1, not {penalty.l1_ratio!r}.")
        unpenalised, note = alpha == 0, _describe(penalty)
        penalty = replace(penalty, alpha=alpha) if alpha.any() else None
    elif isinstance(penalty, Firth):
        _require_firth_applies(dataset, family)
        note = "Firth, with penalised likelihood-ratio p-values"
    elif callable(penalty) and not isinstance(penalty, type):
        (penalty, unpenalised), note = custom_penalty(penalty, family), "custom"
    elif penalty is not None:
        raise DataError(
            "penalty must be jl.L2(alpha), jl.L1(alpha), jl.ElasticNet(alpha, l1_ratio), "
            f"jl.Firth() or a function of the coefficients, not {penalty!r}."
        )
    offset = (dataset.has_offset, dataset.offset_column)
    model = Model(family, design, unpenalised, penalty, note, dataset.formula, *offset)
    if family.structure.takes_trials and model.is_shrunk:
        model = replace(model, penalises_by_trial=True)
    _require_room(model, dataset)
    return with_smooths(model, dataset)


def _require_firth_applies(dataset: Dataset, family: Family) -> None:
    require_shared(family, "Firth's penalty", "Use jl.L2(alpha).")
    is_poisson = family.constants is not None  # a likelihood, but for those
    if not (family.is_likelihood or is_poisson) or dataset.weight_kind == "sampling":
        raise DataError(
            "Firth's penalty corrects a likelihood, so it works neither with sampling_weights "
            "nor with a loss that is not one. Use jl.L2(alpha)."
        )
    if not (family.has_expected_information or is_poisson):
        raise DataError(
            "Firth's penalty needs the expected information, which is known for events, classes "
            'and loss="poisson". Use jl.L2(alpha).'
        )
    if family.structure.information == "observed":
        raise DataError(
            "Firth's penalty rests on the expected information. Leave out information=."
        )
    require_dense(dataset, "Firth's penalty")


def _require_room(model: Model, dataset: Dataset) -> None:
    is_wide = method.is_too_wide(model) and model.family.shares_columns
    formed = int(model.by_coefficient(model.unpenalised).sum()) if is_wide else model.size
    remedy = "Use fewer columns, or jl.L2(alpha) or jl.L1(alpha), which need no Hessian."
    need = 80.0 * formed**2
    if model.is_firth:
        need += method.newton_bytes(model, method.Method(), dataset.n_rows, 0)
    require_memory(need, f"the Hessian of {formed:,} coefficients", remedy)
    if is_wide and not isinstance(dataset.blocks, tuple):
        require_memory(
            8.0 * dataset.n_rows * model.width,
            "a penalised fit with over 1,500 coefficients holds its rows in memory, and this one",
            "Use fewer columns, or pass a sparse matrix.",
        )


def named_penalty(penalty: Any) -> Any:
    """Firth's is the one that has no setting, so its name is enough."""
    return Firth() if isinstance(penalty, str) and penalty.lower() == "firth" else penalty


def _exempt_parameters(alpha: np.ndarray, is_by_name: bool, family: Family) -> None:
    """Alpha is for slopes. Of the other columns, only an unbounded array takes it, by name."""
    layout, names = family.layout, family.design.names
    further = range(family.n_main, len(names))
    never = [*layout.columns[layout.bounded], *further[len(further) - layout.n_data :]]
    never += [j for j in further if names[j].endswith(":Intercept")]
    if refused := [names[j] for j in never if alpha[j] and (is_by_name or j < further.start)]:
        raise DataError(
            f"L1, L2 and ElasticNet cannot penalise {refused[0]!r}: they are for slopes and arrays "
            "with no bounds. Use alpha by term without it, or a function as the penalty."
        )
    alpha[never] = 0
    if not is_by_name:
        ones = {
            name for part in further_of(family.design) if not part.design for name in part.names
        }
        alpha[[j for j in further if names[j] in ones]] = 0


def _describe(penalty: Shrinkage) -> str:
    by_term = np.ndim(penalty.alpha) or isinstance(penalty.alpha, Mapping)
    alpha = "alpha by term" if by_term else f"alpha = {np.asarray(penalty.alpha, float):g}"
    ratio = f", l1_ratio = {penalty.l1_ratio:g}" if 0 < penalty.l1_ratio < 1 else ""
    return f"{type(penalty).__name__}, {alpha}{ratio}" + ", standardised" * penalty.standardize


def per_column(values: Any, dataset: Dataset, role: str) -> np.ndarray:
    """One number, one for each slope, or a mapping by term. What is not given gets zero."""
    names, first = dataset.design.names, int(dataset.design.intercept)
    by_column = np.zeros(len(names))
    try:
        if isinstance(values, Mapping | pd.Series):
            for name, value in values.items():
                by_column[list(dataset.design.terms.get(str(name)) or [position(name, names)])] = (
                    value
                )
        elif np.ndim(values) == 0 or np.shape(values) == (len(names) - first,):
            by_column[first:] = values
        elif np.shape(values) == (len(names),):
            by_column[:] = values
        else:
            raise DataError(
                f"{role} has {np.size(values)} values, but there are {len(names) - first} slopes: "
                f"{listing(names[first:])}."
            )
    except DataError:
        raise
    except (TypeError, ValueError) as error:
        raise DataError(f"{role} must be made of numbers, not {values!r}.") from error
    if not np.all(np.isfinite(by_column) & (by_column >= 0)):
        raise DataError(f"{role} must be finite and not negative, but it is {values!r}.")
    if first and by_column[0]:
        raise DataError(f"The intercept is never penalised, so its {role} must be 0.")
    return by_column


def custom_penalty(penalty: Any, family: Family) -> tuple[CustomPenalty, np.ndarray]:
    """The function as it is now, and the columns that it leaves free."""
    shape, layout = family.coef_shape, family.layout
    function = on_flat(traced(penalty, "penalty", "(coef)", np.zeros(shape)), shape)
    points = np.outer([0.1, -1, 30], np.random.default_rng(0).normal(size=np.prod(shape)))
    low, high = layout.bounds.T
    gap = np.minimum(high - low, 1) / 4
    points[:, layout.bounded] = np.clip(points[:, layout.bounded], low + gap, high - gap)
    values, slopes, _ = penalties.derivatives(function, points)
    if not (np.isfinite(slopes).all() and np.isfinite(values).all()):
        raise DataError("The penalty or its gradient is NaN or infinite for ordinary coefficients.")
    unpenalised = np.bincount(layout.columns, slopes.any(axis=0), len(family.design.names)) == 0
    if family.anchored.any():
        slopes = layout.by_predictor(slopes)
        ignored = np.all(np.abs(slopes.sum(axis=1)) <= 1e-13 * np.abs(slopes).sum(axis=1), axis=0)
        if np.any(ignored & ~unpenalised):
            raise DataError(
                "This penalty ignores a shift of all classes, so the softmax has no unique "
                "minimum. Add a term such as jnp.sum(coef.sum(axis=1) ** 2)."
            )
    return CustomPenalty(penalty, function), unpenalised


def require_shared(family: Family, what: str, remedy: str = "Use jl.core for this one.") -> None:
    if not family.shares_columns:
        raise DataError(
            f"{what} is not for ordinal, conditional or mixed models, nor with bounds=, nor for a "
            f"loss with parameters, columns, levels or within=. {remedy}"
        )
