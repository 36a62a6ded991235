"""From the scale on which an interval is computed to the one on which it is reported."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from jaxlogit.errors import DataError
from jaxlogit.families.family import Family
from jaxlogit.inference.fitted import Fitted
from jaxlogit.names import position


def is_number(value: Any) -> bool:
    """Whether it is one finite real number, of Python, NumPy or JAX."""
    return np.ndim(value) == 0 and np.asarray(value).dtype.kind in "biuf" and np.isfinite(value)


def checked_units(per: Any) -> dict[str, float]:
    if per is not None and not isinstance(per, Mapping):
        raise DataError(f"per gives units by term, as in per={{'lwt': 10}}, not {per!r}.")
    for name, size in (per or {}).items():
        if not is_number(size) or size == 0:
            raise DataError(f"per[{name!r}] must be a number other than zero, not {size!r}.")
    return dict(per or {})


def exponentiate(
    fitted: Fitted, logs: pd.DataFrame, per: Mapping[str, float] | None
) -> pd.DataFrame:
    """From rows of coefficients to odds ratios, without the intercept."""
    names = fitted.model.design.names
    units = np.ones(len(names))
    for name, size in checked_units(per).items():
        units[position(name, names)] = size
    with np.errstate(over="ignore"):
        ratios = pd.DataFrame(
            np.exp(logs.to_numpy().T * fitted.model.by_reported(units)).T, logs.index, logs.columns
        )
    return ratios.loc[fitted.model.is_effect]


def require_odds(fitted: Fitted) -> None:
    if not fitted.model.family.has_odds:
        others = "risk_ratios()" if fitted.model.family.is_log_linear else "conf_int()"
        raise DataError(
            f"The coefficients of the {fitted.model.family.name} loss are not log-odds, so there "
            f"are no odds ratios. Use {others} or risks()."
        )


def from_log_scale(table: pd.DataFrame, name: str) -> pd.DataFrame:
    with np.errstate(over="ignore"):
        return _transformed(table, np.exp, np.exp, {"estimate": name, "se": "log_se"})


def to_mean(table: pd.DataFrame, name: str, family: Family) -> pd.DataFrame:
    """From the family's own scale, and within the range of its mean."""
    if family.scale != "odds":
        table = table.drop(columns="p", errors="ignore")
        is_log, name = family.scale == "log", "mean" if family.outcome.is_number else name
        return from_log_scale(table, name) if is_log else table.rename(columns={"estimate": name})
    table = from_log_odds(table, name)
    if family.mean_range is not None:
        table[["lower", "upper"]] = table[["lower", "upper"]].clip(*family.mean_range)
    return table


def from_log_odds(table: pd.DataFrame, name: str) -> pd.DataFrame:
    def slope(x: Any) -> Any:
        return expit(x) * expit(-x)

    return _transformed(table, expit, slope, {"estimate": name, "se": "log_odds_se", "p": None})


def _transformed(
    table: pd.DataFrame, function: Callable, slope: Callable, renamed: Mapping[str, str | None]
) -> pd.DataFrame:
    """A column that is renamed to None is dropped."""
    columns = {name: column.to_numpy() for name, column in table.items()}
    changes = {name: function(columns[name]) for name in ("estimate", "lower", "upper")}
    for side in ("lower", "upper"):
        if f"{side}_error" in table:
            error = columns[f"{side}_error"]
            with np.errstate(invalid="ignore"):
                scaled = error * slope(columns[side])
            changes[f"{side}_error"] = np.where(np.isin(error, (0, np.inf)), error, scaled)
    columns = {renamed.get(str(name), name): values for name, values in (columns | changes).items()}
    columns.pop(None, None)
    return pd.DataFrame(columns, table.index)
