"""Where an effect's interval comes from: a fit's own covariance and likelihood, or resamples."""

import abc
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxlogit.inference.effects.estimands import Estimand
from jaxlogit.inference.fitted import Fitted


@dataclass(frozen=True, eq=False)
class Source(abc.ABC):
    """What tables of effects ask, whichever method answers. A `method` of None is the default."""

    fitted: Fitted

    @property
    @abc.abstractmethod
    def default(self) -> str:
        """The name of its usual method."""

    def name_of(self, method: str | None) -> str:
        """As reports show it. Under a prior, Wald's formula is Laplace's approximation."""
        method = method or self.default
        return "Laplace" if method == "wald" and self.fitted.model.prior is not None else method

    def centre(self, method: str | None) -> Fitted:
        """The estimate that goes with the method's limits."""
        return self.fitted

    @abc.abstractmethod
    def limits(self, method: str | None, level: float, chosen: np.ndarray) -> np.ndarray:
        """Of the chosen ones among the reported coefficients."""

    @abc.abstractmethod
    def infer(
        self, estimand: Estimand, method: str | None, level: float, rows_vary: bool = False
    ) -> pd.DataFrame:
        """The columns estimate, se, lower and upper, and any that the method adds.

        With `rows_vary` the estimand is a mean over the fitted rows, which are a sample too.
        """

    def infer_mean(
        self, build: Callable[[Fitted], Estimand], method: str | None, level: float, rows_vary: bool
    ) -> pd.DataFrame:
        """`infer`, for an estimand that is built from the fitted rows."""
        return self.infer(build(self.fitted), method, level, rows_vary)

    def named(self, table: pd.DataFrame, method: str | None) -> pd.DataFrame:
        """A finished table. A bootstrap heads its columns with the method that made its limits."""
        return table

    @property
    def with_rows(self) -> Fitted:
        """A fit that has rows to build estimands from."""
        return self.fitted

    @property
    def numbers_for_each_value(self) -> int:
        """About how many `infer` holds in memory."""
        return 3 * self.fitted.model.size
