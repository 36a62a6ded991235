"""What every family provides. No code outside this package asks which family it has."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from jax.tree_util import Partial

from jaxlogit.core.autodiff import row_derivatives
from jaxlogit.core.likelihood import with_expected_curvature
from jaxlogit.core.matrix import Dense, Matrix
from jaxlogit.core.parameters import Parameter
from jaxlogit.core.units import traced
from jaxlogit.core.units.designs import SimilarUnits, UnitDesigns
from jaxlogit.core.units.rows import Rows
from jaxlogit.data.blocks import Block, Dataset, Design, GroupingFactor, Outcome
from jaxlogit.data.chunks import offset_of, weights_of
from jaxlogit.data.further import main_design
from jaxlogit.data.loss_columns import LossColumn
from jaxlogit.data.matrices import ArrayDesign
from jaxlogit.errors import DataError
from jaxlogit.families import bounds
from jaxlogit.families.layout import Layout
from jaxlogit.names import position
from jaxlogit.runtime.memory import require_memory
from jaxlogit.runtime.tiles import by_row


class Structure(NamedTuple):
    """All that a fit's options add to its loss, as plain data."""

    parameters: tuple[tuple[str, Parameter | int], ...] = ()  # a number, or a count of columns
    fixed: tuple[tuple[str, float], ...] = ()
    within: str | None = None  # what the groups are called
    effects: int = 0  # random ones, for each group
    nodes: int | None = None
    nonparallel: tuple[int, ...] = ()  # columns
    takes_trials: bool = False
    examples: tuple[float, ...] = (0.0, 1.0)  # outcomes to try a loss on. Within, one group's
    whitens_groups: bool = False  # False in an older release's mixed fit, which keeps its answers
    data: tuple[LossColumn, ...] = ()
    bounds: tuple[tuple[str, Parameter], ...] = ()  # of the formula's own coefficients
    likelihood: bool = False  # the user says that the loss is one
    information: str | None = None  # "expected" or "observed", if it was chosen
    sums_to_one: bool | None = None  # exp(−loss), if only the rows could tell
    mean_takes_groups: bool = False  # a row's prediction depends on the others in its group
    factors: tuple[GroupingFactor, ...] = ()  # of random effects. The first is that of `within`
    outer_nodes: int = 1  # for the further factors. One is Laplace's approximation

    @property
    def grouping(self) -> tuple[GroupingFactor, ...]:
        """`factors`, for an older release's fit too, whose one factor is a column."""
        if self.factors or not (self.effects and self.within):
            return self.factors
        return (GroupingFactor(self.within, (self.within,)),)

    @property
    def grouping_columns(self) -> list[str]:
        """The data columns that the grouping factors read."""
        return list(dict.fromkeys(name for factor in self.grouping for name in factor.columns))

    @property
    def groups_in_words(self) -> str | None:
        return " and ".join(factor.name for factor in self.factors) or self.within

    @property
    def has_several_factors(self) -> bool:
        return len(self.factors) > 1

    @property
    def is_simple(self) -> bool:
        """Whether a user's loss takes one row's z and y, and nothing else."""
        return not (self.parameters or self.data or self.within or self.takes_trials)


class Residuals(NamedTuple):
    """Of each row, with all its trials."""

    excess: np.ndarray  # the outcome less its mean
    variance: np.ndarray  # of the outcome, by the model
    deviance: np.ndarray


@dataclass(frozen=True, eq=False)
class Family(abc.ABC):
    """A loss over one or more linear predictors, and the outcomes that it is for.

    By default each predictor has a coefficient for every column, and each row is a unit. A family
    that differs says so in `_layout` and `units`.
    """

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
    structure: Structure = Structure()  # noqa: RUF009
    design: Design = ArrayDesign(0, True)  # noqa: RUF009

    has_event: ClassVar[bool]  # one of two outcomes is the event, and has one predictor

    def on(self, design: Design, outcome: Outcome | None = None) -> Self:
        """For these columns."""
        outcome = outcome or self.outcome
        is_same = design is self.design and outcome == self.outcome
        return self if is_same else replace(self, design=design, outcome=outcome)

    # Where the coefficients act

    @functools.cached_property
    def layout(self) -> Layout:
        layout, terms = self._layout(), self.structure.bounds
        return bounds.with_bounds(layout, terms) if terms else layout

    def _layout(self) -> Layout:
        return Layout.table(self.design.names, self.n_predictors)

    @property
    def n_main(self) -> int:
        """How many of the columns are the formula's own."""
        return len(main_design(self.design).names)

    @functools.cached_property
    def fixed(self) -> np.ndarray:
        """The value at which each coefficient is held, or NaN."""
        layout = self.layout
        values = np.full(len(layout.names), np.nan)
        for name, value in self.structure.fixed:
            values[position(name, layout.names)] = value
        for place, (lower, upper) in zip(layout.bounded, layout.bounds, strict=True):
            if values[place] < lower or values[place] > upper:
                raise DataError(f"fixed holds {layout.names[place]!r} outside its bounds.")
        return values

    def with_fixed(self, values: Mapping[str, float]) -> Self:
        fixed = (*self.structure.fixed, *values.items())
        return replace(self, structure=self.structure._replace(fixed=fixed))

    @property
    def intercepts(self) -> np.ndarray:
        """The places of the formula's intercept, in each predictor that has it."""
        places = self.layout.places[:, 0]
        return places[(places >= 0) & self.design.intercept]

    def start(self, totals: np.ndarray) -> np.ndarray:
        """A first guess at the coefficients, from the total weight of each outcome."""
        coef = np.zeros((*totals.shape[:-1], len(self.layout.names)))
        with np.errstate(all="ignore"):
            null = self._null_intercepts(totals)
        if len(intercepts := self.intercepts):
            coef[..., intercepts] = np.where(np.isfinite(null).all(-1, keepdims=True), null, 0)
        return coef

    def _null_intercepts(self, totals: np.ndarray) -> np.ndarray:
        return np.log(totals / totals[..., :1])[..., -len(self.intercepts) :]

    # Bounded coefficients. The solver's columns are the design's times `axes`

    @property
    def transformed(self) -> tuple[Parameter, ...]:
        """One for each of them, unless the family has its own `natural` and `free`."""
        return tuple(term for _, term in self.structure.bounds)

    def natural(self, axes: np.ndarray) -> Partial:
        """From the solver's coordinates, which may be any numbers, to the bounded coefficients."""
        return Partial(bounds.each_natural(self.transformed))

    def free(self, natural: np.ndarray, axes: np.ndarray, margin: float) -> np.ndarray:
        """The inverse of `natural`, kept some `margin` from any bound."""
        each = [p.free(natural[..., i], margin) for i, p in enumerate(self.transformed)]
        return np.stack(each, axis=-1)

    def scales_of_bounded(self) -> np.ndarray:
        """For each bounded coefficient (row), the others without which it has no meaning."""
        return np.zeros((len(self.layout.bounded),) * 2)

    # How rows become units

    @property
    def shares_columns(self) -> bool:
        """Whether its kernel is `Rows`, as it is unless there are groups, parameters or bounds."""
        return self.layout.is_table and self.structure.within is None

    def units(self, columns: np.ndarray, block: Block, nodes: int | None) -> Any:
        """The kernel, from the solver's columns × rows."""
        if self.shares_columns:
            return self.rows(Dense(columns), block)
        y, rows = self.encode(block.y), np.arange(len(block.y))
        runs = self._similar_units(self.loss, [0], columns, y, offset_of(block), rows)
        return UnitDesigns(tuple(runs), weights_of(block))

    def summed_loss(self, columns: np.ndarray, block: Block, nodes: int | None) -> Callable:
        """A JAX function of the flat coefficients themselves, from the user's columns × rows."""
        parameters = tuple(
            (name, Parameter(np.zeros(kind.shape)) if isinstance(kind, Parameter) else kind)
            for name, kind in self.structure.parameters
        )
        # Without bounds or starts, a coefficient is its own coordinate.
        plain = replace(self, structure=self.structure._replace(bounds=(), parameters=parameters))
        units = plain.units(columns, block, nodes)
        if plain.shares_columns:
            return functools.partial(traced.of_rows, units, self.loss)
        return functools.partial(traced.of_designs, units)

    def heights(self, size: int) -> np.ndarray:
        """How many values each predictor has, in a group of `size` rows."""
        return np.full(self.n_predictors, size)

    def rows(self, X: Matrix, block: Block) -> Rows:
        """That kernel for any form of X, if the family `shares_columns`."""
        offset = block.offset
        if offset is not None:  # one for each row, or for each row and predictor
            offset = offset[..., None, :] if offset.ndim == block.y.ndim else offset.mT
        return Rows(X, self.encode(block.y, block.size), weights_of(block), offset)

    def _similar_units(
        self,
        loss: Any,
        predictors: Sequence[int],
        columns: np.ndarray,
        y: Any,
        offset: Any,
        units: Any,
    ) -> list[SimilarUnits]:
        """Some predictors of some rows. Given columns × rows × groups, of each group's rows."""
        own, signs = self.layout.places[list(predictors)], self.layout.signs
        places, columns = np.unique(own[own >= 0]), columns.reshape(len(columns), -1, len(units))
        heights = self.heights(columns.shape[1])[list(predictors)]
        shape, starts = (heights.sum(), len(places), len(units)), np.cumsum(heights) - heights
        require_memory(
            16.0 * np.prod(shape),
            f"a loss of {shape[0]:,} numbers, from {shape[1]:,} coefficients,",
            "Use fewer bounds or terms. In place of a long Parameter, give its column a formula.",
        )
        jacobian, shifts = np.zeros(shape), np.zeros(shape[::2])
        for k, j in np.argwhere(own >= 0):
            values, place = columns[j, : heights[k]], np.searchsorted(places, own[k, j])
            jacobian[starts[k] : starts[k] + heights[k], place] = signs[own[k, j]] * values
        for k in np.flatnonzero(self.takes_offset[list(predictors)]):
            shifts[starts[k] : starts[k] + heights[k]] = offset
        run = SimilarUnits(loss, places, jacobian, y, shifts, units)
        if n_terms := len(self.structure.bounds):
            terms = self.layout.bounded[:n_terms], self.transformed[:n_terms]
            run = bounds.in_free_coordinates(run, *terms)
        return run.cut()

    def encode(self, codes: np.ndarray, size: np.ndarray | None = None) -> np.ndarray:
        """From `Block.y` and `Block.size` to the y of the loss, with the rows last."""
        return codes[..., None, :] if size is None else np.stack([codes, size], axis=-2)

    def without(self, block: Block, beaten: np.ndarray) -> Block:
        """The rows as they act once some outcomes (rows × outcomes) have no chance left."""
        return block._replace(weights=weights_of(block) * ~beaten.any(axis=1))

    def informative(self, block: Block) -> Block:
        """The rows as far as they can tell coefficients apart."""
        return block

    def ties(self, block: Block, weights: np.ndarray) -> np.ndarray | None:
        """For each row of weights, the projection on the differences that must stay zero."""
        return None

    # Predictions that need a whole group

    @property
    def predicts_by_group(self) -> bool:
        """If so `link` refuses, and `group_means` predicts."""
        return False

    def group_link(self, size: int) -> Partial:
        """From a group's z to what a link gives for each of its rows, as outcomes × rows."""
        raise NotImplementedError

    def group_lengths(self, sizes: np.ndarray) -> np.ndarray:
        """To which groups of these sizes may be padded, so that few lengths are compiled."""
        return sizes

    # Random effects

    def node_counts(self) -> Sequence[int | None]:
        """Ever finer quadratures, to try until the estimate stands still."""
        return [None]

    def simulate(self, rng: np.random.Generator, coef: np.ndarray, block: Block) -> np.ndarray:
        """For a likelihood of whole groups: newly drawn chances, as rows × outcomes."""
        raise DataError("New outcomes cannot be drawn for this model's groups. Use kind='cases'.")

    def given_effects(self, coef: np.ndarray, X: np.ndarray, offset: Any, effects: list) -> Any:
        """Log-chances as outcomes × rows, from each row's effects for each factor, or NaN."""
        raise NotImplementedError

    # How coefficients and outcomes are shown

    @property
    def coef_shape(self) -> tuple[int, ...]:
        """How `init` and a custom penalty hold the coefficients."""
        return (len(self.layout.names),)

    @property
    def index(self) -> pd.Index:
        """Of the reported coefficients."""
        return text_index(self.layout.names)

    def labelled(self, values: np.ndarray, title: str) -> Any:
        """A value for each reported coefficient, as `Fit.coef` holds them."""
        return pd.Series(values, self.index, name=title, copy=False)

    @property
    def ratio(self) -> str | None:
        """What exp(coefficient) is."""
        if self.is_log_linear:
            return "mean_ratio" if self.outcome.is_number else "risk_ratio"
        return "odds_ratio" if self.has_odds else None

    @property
    def has_expected_information(self) -> bool:
        """Whether its kernel gives that for each row, as Firth's penalty needs."""
        return self.is_likelihood and self.shares_columns and not self.outcome.is_number

    @property
    def uses_expected_information(self) -> bool:
        """Whether errors come from that where it differs from the observed.

        By default they do for a binary likelihood of z alone, as in R's glm.
        """
        if self.structure.information is not None:
            return self.structure.information == "expected"
        is_glm = self.has_event and self.n_predictors == 1 and self.structure.within is None
        return is_glm and self.is_likelihood and not (self.has_odds or self.outcome.is_number)

    def with_information(self, information: str | None) -> Self:
        return replace(self, structure=self.structure._replace(information=information))

    def with_expected_curvature(self) -> Self:
        """A family whose observed information is this one's expected."""
        loss = Partial(with_expected_curvature, self.loss, np.arange(self.n_outcomes, dtype=float))
        return replace(self.with_information("observed"), loss=loss)

    @property
    def is_taken_for_likelihood(self) -> bool:
        return self.is_likelihood or self.structure.likelihood

    @property
    def is_canonical(self) -> bool:
        """Whether the loss's curvature is the same whatever the outcome."""
        return self.has_odds or self.is_log_linear

    @property
    def has_residuals(self) -> bool:
        """Whether each row has a mean and a variance, as Pearson's test needs."""
        return False

    @property
    def has_leverages(self) -> bool:
        """Whether each row has a leverage too, as in R's glm."""
        return self.has_residuals and self.shares_columns

    @property
    def has_group_effects(self) -> bool:
        """Whether it is a binary model in which each group has effects of its own."""
        return False

    def group_columns(self, X: np.ndarray) -> np.ndarray:
        """What those effects multiply, from all the columns. By default they are intercepts."""
        return np.ones((len(X), 1))

    def residuals(self, z: np.ndarray, block: Block) -> Residuals:
        raise NotImplementedError

    @property
    def takes_offset(self) -> np.ndarray:
        """For each predictor."""
        return np.arange(self.n_predictors) == 0

    @property
    def constants(self) -> Callable[[np.ndarray], np.ndarray] | None:
        """From y to the least loss and to what the log-likelihood adds, unless both are zero."""
        return None

    def log_odds_of(self, columns: np.ndarray) -> tuple[np.ndarray, pd.Index | None]:
        """The log-odds that some columns move, as rows over the predictors, and any labels."""
        return np.eye(1, self.n_predictors), None

    def with_free_slopes(self, columns: Sequence[int]) -> "Family":
        raise DataError('Only loss="ordinal" assumes parallel slopes, so there is nothing to test.')

    def has_null_model(self, has_offset: bool) -> bool:
        """Whether the model with its intercepts alone is one of this family."""
        return self.shares_columns

    def facts(self, units: Any, theta: np.ndarray, basis: Any, data: Dataset) -> dict:
        """What `notes` and predictions need from the rows, as plain data. `units` are groups."""
        return {}

    def notes(self, coef: np.ndarray, facts: dict) -> list[str]:
        """Lines for the summary."""
        return []

    def probe(self, z: np.ndarray) -> np.ndarray:
        """The loss at some points, as outcomes × points, by which a user's is known again."""
        K = self.n_outcomes
        y = self.encode(np.repeat(np.arange(K, dtype=float), len(z)))
        at = np.stack([np.tile(np.roll(z, k), K) for k in range(len(y))])
        return row_derivatives(self.loss, at, y, 0).value.reshape(K, -1)

    def probe_mean(self, z: np.ndarray) -> np.ndarray:
        """The user's mean at some points, by which that is known again."""
        return self.means(self.log_chances(0.3 + np.eye(self.n_predictors, 1) * z))

    @property
    def n_outcomes(self) -> int:
        return len(self.outcome.labels)

    @property
    def n_predictors(self) -> int:
        return 1

    @functools.cached_property
    def anchored(self) -> np.ndarray:
        """The predictor that is held at zero, if a shift of them all would change nothing."""
        return np.zeros(self.n_predictors, bool)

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

    def through_link(self, function: Callable[..., tuple], z: np.ndarray, order: int) -> tuple:
        """`function(link, z)` for each row. It may differentiate the link up to that order."""
        return by_row(function, self.link, z)

    def log_chances(self, z: np.ndarray) -> np.ndarray:
        """From predictors × rows to outcomes × rows."""
        return self.through_link(_apply, z, 0)[0]

    def means(self, logs: np.ndarray) -> np.ndarray:
        """From what the link gives."""
        return logs if self.scale == "identity" else np.exp(logs)

    @abc.abstractmethod
    def totals(self, block: Block) -> np.ndarray:
        """The total weight of each outcome."""

    @property
    @abc.abstractmethod
    def events(self) -> list[int]:
        """The outcomes whose probabilities are reported."""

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


def log_chances(link: Partial, z: np.ndarray) -> np.ndarray:
    return by_row(_apply, link, z)[0]


def _apply(link: Partial, z: Any) -> tuple:
    return (link(z),)


def text_index(names: tuple[str, ...]) -> pd.Index:
    """Building one takes a fifth as long as a small fit, so users get views of a cached one."""
    return _cached_index(names).view()


@functools.lru_cache(32)
def _cached_index(names: tuple[str, ...]) -> pd.Index:
    return pd.Index(list(names))
