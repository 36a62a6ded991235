"""What every family provides. No code outside this package asks which family it has."""

import abc
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from jax.tree_util import Partial

from jaxlogit.data.blocks import Block, Outcome
from jaxlogit.runtime.tiles import by_row


@dataclass(frozen=True, eq=False)
class Family(abc.ABC):
    """A loss over one or more linear predictors, and the outcomes that it is for."""

    given: Any  # the name or the function that the user gave
    name: str
    loss: Partial  # of one row: the vectors z and y
    link: Partial  # from z to the log-probability of each outcome
    is_likelihood: bool = True  # exp(−loss) sums to 1 over the outcomes
    has_odds: bool = False  # z is the log-odds, so observed and expected curvature agree
    is_monotone: bool = True  # more confidence in the right outcome never costs, so b can diverge
    outcome: Outcome = Outcome("y", (0, 1))  # noqa: RUF009 (it is frozen)

    has_event: ClassVar[bool]  # one of two outcomes is the event, and has one predictor

    def of(self, outcome: Outcome) -> Self:
        return self if outcome == self.outcome else replace(self, outcome=outcome)

    @property
    def n_outcomes(self) -> int:
        return len(self.outcome.labels)

    @property
    def n_predictors(self) -> int:
        return len(self.anchored)

    @functools.cached_property
    def anchored(self) -> np.ndarray:
        """The predictor that is held at zero, if a shift of them all would change nothing."""
        return self._anchored()

    @functools.cached_property
    def reporting(self) -> np.ndarray:
        """The predictors that users see, as rows: each of the others minus the anchored one."""
        return np.eye(self.n_predictors)[~self.anchored] - self.anchored

    @property
    def order(self) -> list[int]:
        """Positions in `outcome.labels`, in the outcomes' own order whatever the reference."""
        others, place = list(range(1, self.n_outcomes)), self.outcome.reference_place
        return [*others[:place], 0, *others[place:]]

    @property
    def classes(self) -> tuple[Any, ...]:
        return tuple(self.outcome.labels[k] for k in self.order)

    def null_predictors(self, totals: np.ndarray) -> np.ndarray:
        """A start for the intercepts, from the total weight of each outcome."""
        return np.log(totals / totals[..., :1])[..., -self.n_predictors :]

    def log_chances(self, z: np.ndarray) -> np.ndarray:
        """From predictors × rows to outcomes × rows."""
        return by_row(_apply, self.link, z)[0]

    @abc.abstractmethod
    def _anchored(self) -> np.ndarray: ...

    @abc.abstractmethod
    def encode(self, codes: np.ndarray) -> np.ndarray:
        """From positions in `outcome.labels` to the y of the loss, with the rows last."""

    @abc.abstractmethod
    def without(self, block: Block, beaten: np.ndarray) -> Block:
        """The rows as they act once some outcomes (rows × outcomes) have no chance left."""

    @abc.abstractmethod
    def coef_shape(self, width: int) -> tuple[int, ...]:
        """How `init` and a custom penalty hold the coefficients."""

    @property
    @abc.abstractmethod
    def events(self) -> list[int]:
        """The outcomes whose probabilities are reported."""

    @abc.abstractmethod
    def coef_index(self, names: tuple[str, ...]) -> pd.Index:
        """For the reported coefficients of these columns."""

    @abc.abstractmethod
    def labelled(self, values: np.ndarray, names: tuple[str, ...], title: str) -> Any:
        """A value for each reported coefficient, as `Fit.coef` holds them."""

    @abc.abstractmethod
    def by_event(self, index: pd.Index, first: bool) -> pd.Index:
        """For a table with a line for each of `events` too, as its first level or its last."""

    @abc.abstractmethod
    def probabilities(self, chances: np.ndarray, index: pd.Index) -> Any:
        """What `predict_proba` gives, from outcomes × rows."""

    @abc.abstractmethod
    def choose(self, probabilities: np.ndarray, threshold: float) -> np.ndarray:
        """Each row's position in `classes`."""

    @abc.abstractmethod
    def describe(self, totals: np.ndarray, has_trials: bool, by_weight: bool) -> str:
        """The summary's line on the outcome."""

    def coef_labels(self, names: Sequence[str]) -> list[str]:
        """As contrasts and messages name the reported coefficients."""
        index = self.coef_index(tuple(names))
        return [":".join(map(str, key)) for key in index] if index.nlevels > 1 else list(index)


def _apply(link: Partial, z: Any) -> tuple:
    return (link(z),)
