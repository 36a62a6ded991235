"""What every family provides. No code outside this package asks which family it has."""

import abc
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from jax.tree_util import Partial
from scipy.special import gammaln, xlogy

from jaxlogit.core import losses
from jaxlogit.core.objective import row_derivatives
from jaxlogit.data.blocks import Block, Outcome
from jaxlogit.data.chunks import weights_of
from jaxlogit.errors import DataError
from jaxlogit.runtime.tiles import by_row


class Layout(NamedTuple):
    """Where each coefficient acts, unless there is simply one for each predictor and column."""

    names: tuple[str, ...]
    places: np.ndarray  # predictors × columns: the coefficient there, or −1
    signs: np.ndarray  # with which each acts
    segments: Sequence[list[int]]  # runs of columns. Each may be mixed with those before it
    bounded: np.ndarray = np.zeros(0, int)  # the coefficients that are not linear in the solver's
    bounds: np.ndarray = np.zeros((0, 2))  # of those
    second_stage: np.ndarray | None = None  # the coefficients that wait for the others to be fitted

    @property
    def columns(self) -> np.ndarray:
        """That of each coefficient."""
        columns, used = np.empty(len(self.names), int), self.places >= 0
        columns[self.places[used]] = np.nonzero(used)[1]
        return columns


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
    is_convex: bool = True  # in the formula's coefficients, so that a profile has one optimum
    is_log_linear: bool = False  # z is the log of the mean
    scale: str = "odds"  # "log" or "identity" if the link gives that of the mean, beside a zero
    mean_range: tuple[float, float] | None = None  # if a loss keeps the mean from 0 or 1
    has_mean: bool = True  # or else the link refuses
    mean: Any = None  # the user's function for it, if there is one

    has_event: ClassVar[bool]  # one of two outcomes is the event, and has one predictor

    def of(self, outcome: Outcome) -> Self:
        return self if outcome == self.outcome else replace(self, outcome=outcome)

    @functools.cached_property
    def layout(self) -> Layout | None:
        return None

    @property
    def ratio(self) -> str | None:
        """What exp(coefficient) is."""
        if self.is_log_linear:
            return "mean_ratio" if self.outcome.is_number else "risk_ratio"
        return "odds_ratio" if self.has_odds else None

    @property
    def has_expected_information(self) -> bool:
        """Whether errors come from that, as in R's glm, or from the observed, as in clm."""
        return self.is_likelihood and self.layout is None

    @property
    def takes_offset(self) -> np.ndarray:
        """For each predictor."""
        return np.arange(self.n_predictors) == 0

    def totals(self, block: Block) -> np.ndarray:
        """The total weight of each outcome."""
        return np.bincount(block.y.astype(np.intp), weights_of(block), self.n_outcomes)

    @property
    def constants(self) -> Callable[[np.ndarray], np.ndarray] | None:
        """From y to the least loss and to what the log-likelihood adds, unless both are zero."""
        is_poisson = self.given is losses.poisson or self.given == "poisson"
        return _poisson_constants if is_poisson else None

    def log_odds_of(self, columns: np.ndarray) -> tuple[np.ndarray, pd.Index | None]:
        """The log-odds that some columns move, as rows over the predictors, and any labels."""
        return np.eye(1, self.n_predictors), None

    def with_free_slopes(self, columns: Sequence[int]) -> "Family":
        raise DataError('Only loss="ordinal" assumes parallel slopes, so there is nothing to test.')

    def notes(self, coef: np.ndarray, figures: dict) -> list[str]:
        """Lines for the summary."""
        return []

    def probe(self, z: np.ndarray) -> np.ndarray:
        """The loss at some points, as outcomes × points, by which a user's is known again."""
        K = self.n_outcomes
        at = np.stack([np.tile(np.roll(z, k), K) for k in range(self.n_predictors)])
        y = self.encode(np.repeat(np.arange(K, dtype=float), len(z)))
        return row_derivatives(self.loss, at, y).value.reshape(K, -1)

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

    def means(self, logs: np.ndarray) -> np.ndarray:
        """From what the link gives."""
        return logs if self.scale == "identity" else np.exp(logs)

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


def _poisson_constants(y: np.ndarray) -> np.ndarray:
    return np.array([y - xlogy(y, y), -gammaln(y + 1)])
