"""What jaxlogit raises and warns of."""

from collections.abc import Sequence


class DataError(ValueError):
    """The data or the options cannot be used as given. The message names the cause."""


class SeparationError(ValueError):
    """No finite estimate exists. `terms` names the coefficients that diverge."""

    def __init__(self, message: str, terms: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.terms = list(terms)


class ConvergenceError(RuntimeError):
    """The solver stopped before it reached the estimate."""


class DataWarning(UserWarning):
    """A result leaves something out: incomplete rows, redundant columns or failed resamples."""
