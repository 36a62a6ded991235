"""`pool`: one answer from the fits to several imputed copies of a data set."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from jaxlogit.api.result import Fit
from jaxlogit.errors import DataError
from jaxlogit.inference.effects.source import Source
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.pooling import PooledIntervals, pooled
from jaxlogit.runtime.precision import in_float64


@dataclass(frozen=True, eq=False, repr=False)
class Pooled(Fit, tag="pooled"):
    """The result of `jl.pool`. It answers as a fit does, but has no likelihood and no bootstrap."""

    fits: tuple[Fit, ...]

    @property
    def missing_information(self) -> Any:
        """The fraction of each coefficient's information that the missing values lose."""
        return self._fitted.labelled(self._fitted.missing_information, "missing_information")

    @property
    def _source(self) -> Source:
        return PooledIntervals(self._fitted, self._members)

    @property
    def _members(self) -> tuple[Fitted, ...]:
        return tuple(fit._fitted for fit in self.fits)


@in_float64
def pool(fits: Iterable[Fit]) -> Pooled:
    """Combine the fits of one model to each imputed data set, by Rubin's rules."""
    fits = tuple(fits) if isinstance(fits, Iterable) else ()
    if len(fits) < 2 or any(type(fit) is not Fit for fit in fits):
        raise DataError("pool() needs a list of two or more results of jl.fit, one an imputation.")
    return Pooled(pooled([fit._fitted for fit in fits]), fits)
