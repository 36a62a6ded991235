"""Checks of single options, which many functions share."""

import numbers
from typing import Any

import numpy as np

from jaxlogit.errors import DataError
from jaxlogit.names import listing


def require_count(value: Any, name: str, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise DataError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def require_fraction(value: Any, name: str) -> None:
    if not 0 < as_number(value) < 1:
        raise DataError(f"{name} must be between 0 and 1, not {value!r}.")


def require_level(level: Any) -> None:
    if not 0 < as_number(level) < 1:
        raise DataError(f"level must be between 0 and 1, such as 0.95, not {level!r}.")


def require_choice(value: Any, name: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise DataError(f"{name} must be one of {listing(choices)}, not {value!r}.")


def as_number(value: Any) -> float:
    """NaN, which fails every comparison, for what is not a number."""
    return float(value) if isinstance(value, numbers.Real) else np.nan
