"""What jaxlogit raises and warns of."""

import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_is_quiet = ContextVar("is_quiet", default=False)


class DataError(ValueError):
    """The data or the options cannot be used as given. The message names the cause.

    Where the fault lies in the values of some rows, `rows` has the labels of them all.
    """

    def __init__(self, message: str, rows: Any = ()) -> None:
        super().__init__(message)
        self.rows = rows


class SeparationError(ValueError):
    """No finite estimate exists. `terms` names the coefficients that diverge."""

    def __init__(self, message: str, terms: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.terms = list(terms)


class ConvergenceError(RuntimeError):
    """The solver stopped before it reached the estimate."""


class DataWarning(UserWarning):
    """A result leaves something out: incomplete rows, redundant columns or failed resamples."""


def warn(message: str) -> None:
    """Issue a `DataWarning` that points at the caller's own line."""
    if _is_quiet.get():
        return
    package, frame, level = os.path.dirname(__file__) + os.sep, sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DataWarning, stacklevel=level)


@contextmanager
def without_data_warnings() -> Iterator[None]:
    """In this thread only. Python's own filters are shared by all, and so are left alone."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)
