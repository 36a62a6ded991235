"""What a model is fitted to, once formulas, labels and weights have been checked."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import pandas as pd


class Block(NamedTuple):
    """Some rows as finite numbers. None stands for ones (trials, weights) or for zeros."""

    X: Any  # float64 array or SciPy CSR array, with no intercept column; may be the caller's memory
    y: np.ndarray  # float64: the position in `Outcome.labels`, or successes beside `trials`
    trials: np.ndarray | None = None
    weights: np.ndarray | None = None
    offset: np.ndarray | None = None
    cluster: np.ndarray | None = None  # integer codes from zero
    stratum: np.ndarray | None = None  # positions in a survey's `Strata`
    group: np.ndarray | None = None  # codes of the rows that the loss takes together
    size: np.ndarray | None = None  # trials that the loss takes itself, and so are never split
    other_groups: np.ndarray | None = None  # rows × further grouping factors, as codes


class GroupingFactor(NamedTuple):
    """Of a random term. Each combination of the columns' values is a group."""

    name: str
    columns: tuple[str, ...]


class Strata(NamedTuple):
    """How a survey was drawn. Its units are clusters, or else observations."""

    sizes: np.ndarray  # the units drawn from each stratum, whether or not they were fitted
    fractions: np.ndarray  # of its population that those are: zero if they were replaced


class Offset(Protocol):
    @property
    def columns(self) -> tuple[str, ...]: ...

    def numbers(self, new: Any) -> np.ndarray:
        """Its value in each new row: NaN where a value that it needs is missing."""
        ...


class Design(Protocol):
    """The columns of a model, and how to build them for new rows."""

    @property
    def names(self) -> tuple[str, ...]:
        """One name for each coefficient, "Intercept" first if there is one."""
        ...

    @property
    def intercept(self) -> bool: ...

    @property
    def terms(self) -> Mapping[str, tuple[int, ...]]:
        """Each term but the intercept, with its positions in `names`."""
        ...

    @property
    def variables(self) -> Mapping[str, tuple[str, ...]]:
        """The data columns that each term reads."""
        ...

    @property
    def parts(self) -> Mapping[str, frozenset[str]]:
        """The factors that each term multiplies: several for an interaction."""
        ...

    @property
    def levels(self) -> Mapping[str, tuple[Any, ...]]:
        """The levels of each data column that is used as a category, its reference first."""
        ...

    @property
    def offset(self) -> Offset | None:
        """A formula's offset(...), unless that is just a column."""
        ...

    def matrix(self, new: Any) -> Any:
        """`Block.X` for new rows. A row with a missing value is NaN throughout."""
        ...


@dataclass(frozen=True)
class Outcome:
    name: str
    labels: tuple[Any, ...]  # (non-event, event), or the classes with the reference first
    multiclass: bool = False
    reference_place: int = 0  # where the reference class stands in the classes' own order
    is_number: bool = False  # a count or a measurement, and so not one of the `labels`


class Sample(NamedTuple):
    """How many rows there were, and how they were sampled."""

    n_rows: int
    n_dropped: int
    weight_kind: Literal["frequency", "sampling"] | None
    n_clusters: int | None
    has_trials: bool
    n_strata: int | None = None
    n_outside: int = 0
    n_other_clusters: tuple[int, ...] = ()


@dataclass(frozen=True)
class Dataset:
    design: Design
    outcome: Outcome
    blocks: Iterable[Block]  # a tuple of one block in memory; a stream reads them again each time
    n_rows: int  # used
    n_dropped: int = 0  # for a missing value
    weight_kind: Literal["frequency", "sampling"] | None = None
    n_clusters: int | None = None
    has_trials: bool = False
    has_offset: bool = False
    offset_column: str | None = None  # lets prediction find the offset in new rows
    formula: str | None = None
    frame: pd.DataFrame | None = None  # the used rows of the caller's table, every column
    kept: np.ndarray | None = None  # which of the caller's rows were used, if any was dropped
    strata: Strata | None = None
    n_outside: int = 0  # the subset
    within: str | None = None  # what the groups of `Block.group` are called
    groups: tuple[Any, ...] = ()  # their labels, if they have random effects
    other_clusters: tuple[np.ndarray, ...] = ()  # codes that cross those of `Block.cluster`
    by_row: bool = False  # whether a row's trials are one unit of a sandwich or a resample
    factors: tuple[GroupingFactor, ...] = ()  # of `Block.group`, and then of `Block.other_groups`
    other_labels: tuple[tuple[Any, ...], ...] = ()  # of the groups of each further factor

    @property
    def n_other_clusters(self) -> tuple[int, ...]:
        return tuple(int(codes.max()) + 1 for codes in self.other_clusters)

    @property
    def n_strata(self) -> int | None:
        return None if self.strata is None else int(np.count_nonzero(self.strata.sizes))

    @property
    def sample(self) -> Sample:
        return Sample._make(getattr(self, name) for name in Sample._fields)
