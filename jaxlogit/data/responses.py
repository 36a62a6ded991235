"""All of a block but X: the outcome, trials, weights, offset and clusters."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from jaxlogit.data.blocks import Block, Outcome
from jaxlogit.data.frames import as_numbers, holds_numerals, require_present
from jaxlogit.data.groups import holds_text, refuse_near_duplicates, refuse_non_labels
from jaxlogit.data.levels import LabelCounter, Levels
from jaxlogit.data.outcome import listed_levels, ordered_levels, outcome_levels
from jaxlogit.errors import DataError, warn
from jaxlogit.files.gaps import UNSAVED_FORMULA
from jaxlogit.names import listing
from jaxlogit.runtime.memory import refuse_identifier

Values = Mapping[str, pd.Series]  # some rows of "y" and of each per-row argument, by keyword


@dataclass(frozen=True)
class Request:
    """The caller's options. `per_row` holds the arrays and column names given, by keyword."""

    per_row: Mapping[str, Any]
    multiclass: bool = False
    event: Any = None
    reference: Any = None
    is_ordered: bool = False
    levels: Any = None  # in that order
    may_be_number: bool = False  # the outcome, if it has more than two values
    takes_trials: bool = False  # the loss does, so that they are not split
    further: tuple[tuple[str, str | None], ...] = ()  # each predictor or number, with any formula
    loss_columns: tuple[tuple[str, bool], ...] = ()  # each name, and whether predictions read it
    keeps_levels: bool = False  # even those that no row has, since the loss knows their positions
    may_be_random: bool = False
    may_be_sparse: bool = False  # the design, if it has a factor of many levels
    is_count: bool = False  # the outcome, which is then a number unless it is all 0 and 1

    def __post_init__(self) -> None:
        given = self.per_row
        if "freq_weights" in given and "sampling_weights" in given:
            raise DataError("Give freq_weights or sampling_weights, not both.")
        if self.multiclass:
            loss = 'loss="ordinal"' if self.is_ordered else 'loss="softmax"'
            loss = "A loss with levels" if self.keeps_levels else loss
            if self.is_ordered and (self.event is not None or self.reference is not None):
                raise DataError(f"{loss} has no event or reference. Give the order in levels=.")
            if self.event is not None:
                raise DataError(f"{loss} has no event. Choose its reference= instead.")
            if "trials" in given:
                raise DataError(
                    f"{loss} takes no trials. Give one row for each class, "
                    "with its count in freq_weights."
                )
            if "offset" in given and not self.is_ordered:
                raise DataError('loss="softmax" takes no offset: each class would need its own.')
        elif self.reference is not None:
            raise DataError('reference= needs loss="softmax". For two outcomes, choose the event=.')
        if "trials" in given and self.event is not None:
            raise DataError("With trials the outcome counts the events, so leave out event=.")

    @property
    def columns(self) -> list[str]:
        return [value for value in self.per_row.values() if isinstance(value, str)]

    @property
    def weight_kind(self) -> Literal["frequency", "sampling"] | None:
        if "freq_weights" in self.per_row:
            return "frequency"
        return "sampling" if "sampling_weights" in self.per_row else None

    @property
    def weight_role(self) -> str:
        return "sampling_weights" if self.weight_kind == "sampling" else "freq_weights"

    def describe(self, role: str) -> str:
        value = self.per_row.get(role)
        return f"{role} (column {value!r})" if isinstance(value, str) else role

    def labels(self, values: Values) -> pd.Series:
        """Classes are codes, whereas the 1 and 1.0 of a binary outcome are one number."""
        y = values["y"]
        return y.astype(np.float64) if holds_numerals(y) and not self.multiclass else y

    def numbers(self, values: Values, role: str) -> np.ndarray | None:
        if role not in values:
            return None
        return as_numbers(values[role], self.describe(role)).astype(np.float64)

    def weights(self, values: Values) -> np.ndarray | None:
        role = self.weight_role
        weights = self.numbers(values, role)
        if weights is not None:
            cause = f"{self.describe(role)} cannot be negative"
            _refuse_rows(weights < 0, values[role], cause, "Use 0 to leave a row out.")
        return weights

    def counts(self, values: Values, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Successes and trials."""
        what = self.describe("trials")
        trials = as_numbers(values["trials"], what).astype(np.float64)
        wrong = (trials < 0) | (trials != np.rint(trials))
        cause = f"{what} must be whole numbers from zero up"
        _refuse_rows(wrong, values["trials"], cause, "Fractional weights go in freq_weights.")
        y, outcome = values["y"], f"With trials, the outcome {name!r}"
        successes = as_numbers(y, outcome).astype(np.float64)
        whole = np.rint(successes)  # a proportion times its trials is whole only up to rounding
        _refuse_rows(
            np.abs(successes - whole) > 1e-12 * trials,
            y,
            f"{outcome} must be a whole number of successes",
            "If it is a proportion, multiply it by the trials and round.",
        )
        cause = f"{outcome} must lie between 0 and {what}"
        remedy = "Trials count the successes and the failures together."
        _refuse_rows((whole < 0) | (whole > trials), y, cause, remedy)
        return whole, trials


@dataclass(frozen=True)
class Response:
    request: Request
    outcome: Outcome
    levels: Levels | None  # None beside trials
    clusters: pd.Index | None
    n_observations: float  # rows, counting trials and frequency weights
    groups: pd.Index | None = None
    places: np.ndarray | None = None  # of each level in the outcome, if that has others

    def block(self, X: Any, values: Values) -> Block:
        request = self.request
        if self.outcome.is_number and "trials" not in values:
            y, trials = as_numbers(values["y"], self.outcome.name).astype(np.float64), None
        elif self.levels is None:
            y, trials = request.counts(values, self.outcome.name)
        else:
            codes = self.levels.codes(request.labels(values))
            y = (codes if self.places is None else self.places[codes]).astype(np.float64)
            trials = None
        cluster, group = (
            None if known is None else _codes(values[role], known)
            for role, known in (("cluster", self.clusters), ("within", self.groups))
        )
        offset = request.numbers(values, "offset")
        block = Block(X, y, trials, request.weights(values), offset, cluster, group=group)
        if not request.takes_trials:
            return block
        return block._replace(trials=None, size=np.ones(len(y)) if trials is None else trials)


def _codes(values: pd.Series, known: pd.Index) -> np.ndarray:
    codes, labels = _cluster_labels(values).factorize()
    return known.get_indexer(np.asarray(labels))[codes]


def learn_response(
    chunks: Iterable[Values], name: str, request: Request, labels_as_given: bool = False
) -> Response:
    """Check every row, and find the outcome's labels and the clusters, in one pass."""
    tally, weighted = LabelCounter(name), LabelCounter(name)
    clusters = _Clusters(request.describe("cluster"))
    n_rows, n_repeated, successes, failures = 0, 0.0, 0.0, 0.0
    groups = _Clusters(request.describe("within"), least=1)
    has_weight = is_number = False
    for values in chunks:
        y, weights = request.labels(values), request.weights(values)
        counted = np.ones(len(y), bool) if weights is None else weights > 0
        has_weight |= bool(counted.any())
        repeats = weights if request.weight_kind == "frequency" else None
        if "trials" in values:
            events, trials = request.counts(values, name)
            successes += float(events @ counted)
            failures += float((trials - events) @ counted)
            repeats = trials if repeats is None else trials * repeats
        elif is_number or (request.may_be_number and _is_number(y, tally, request)):
            is_number = True
        else:
            tally.add(y)
            if weights is not None:
                weighted.add(y.loc[counted])
        if "cluster" in values:
            clusters.add(values["cluster"], counted)
        if "within" in values:
            groups.add(values["within"], counted)
        request.numbers(values, "offset")
        n_rows += len(y)
        n_repeated += 0.0 if repeats is None else repeats.sum()
    if not has_weight:
        raise DataError(f"{request.describe(request.weight_role)} are all zero: no row counts.")

    n_observations, labels, places = max(n_rows, n_repeated), (0, 1), None
    if "trials" in request.per_row:
        levels = None
        _require_both_outcomes(name, successes, failures)
    elif is_number:
        levels = None
        if request.takes_trials:
            raise DataError(f"The loss takes trials, so say how many {name!r} is out of: trials=.")
    else:
        if request.multiclass or UNSAVED_FORMULA in tally.counts:
            tally.refuse_non_labels()
        if not labels_as_given:
            tally.refuse_near_duplicates()
        levels = outcome_levels(tally, request.multiclass, request.event, request.reference)
        if request.is_ordered and not request.keeps_levels:
            levels = ordered_levels(levels, tally, request.levels)
        most = np.inf if request.is_ordered else n_observations  # a rank may be all but unique
        refuse_identifier(name, len(levels.labels), most, "An outcome must be a class.")
        labels = levels.labels
        if request.keeps_levels:
            labels, places = listed_levels(levels, request.levels)
        elif request.weight_kind:
            is_kept = _classes_with_weight(levels, weighted, request.is_ordered)
            labels = tuple(itertools.compress(labels, is_kept))
            places = None if is_kept.all() else np.maximum(np.cumsum(is_kept) - 1, 0)
    outcome = Outcome(name, labels, request.multiclass)
    if is_number or (levels is None and request.takes_trials):
        outcome = replace(outcome, is_number=True)
    if request.multiclass and not request.is_ordered:
        outcome = replace(outcome, reference_place=tally.levels().labels.index(outcome.labels[0]))
    index = clusters.index() if "cluster" in request.per_row else None
    within = groups.index() if "within" in request.per_row else None
    return Response(request, outcome, levels, index, n_observations, within, places)


def _is_number(y: pd.Series, earlier: LabelCounter, request: Request) -> bool:
    """A stream's third value may come in any chunk."""
    if request.event is not None or y.dtype.kind not in "iuf":
        return False
    seen = {*y.dropna().unique()[:3].tolist(), *earlier.counts}
    return not seen <= {0, 1} if request.is_count else len(seen) > 2


class _Clusters:
    """Cluster labels in order of appearance. Unlike levels, there may be millions."""

    def __init__(self, what: str, least: int = 2) -> None:
        self.what, self.least = what, least
        self.parts: list[np.ndarray] = []
        self.with_weight: set[Any] = set()
        self.undeclared_text = False

    def add(self, values: pd.Series, counted: np.ndarray) -> None:
        require_present(values, self.what)
        if values.dtype.kind in "fc":
            as_numbers(values, self.what)
        values = _cluster_labels(values)
        self.parts.append(np.asarray(values.unique()))
        if holds_text(values):
            refuse_non_labels(values, self.parts[-1], self.what)
            self.undeclared_text |= not isinstance(values.dtype, pd.CategoricalDtype)
        if len(self.with_weight) < 2:
            self.with_weight.update(values.loc[counted].unique()[:2])
        if sum(map(len, self.parts)) > 2 * len(self.parts[0]):  # merging at each chunk is quadratic
            self.parts = [pd.unique(np.concatenate(self.parts))]

    def index(self) -> pd.Index:
        if len(self.with_weight) < self.least:
            raise DataError(
                f"{self.what} puts every row that counts in one cluster. "
                "Clustered errors need at least two clusters, and many to be reliable."
            )
        labels = pd.unique(np.concatenate(self.parts))
        if self.undeclared_text:
            refuse_near_duplicates(labels, self.what)
        return pd.Index(labels)


def coded_groups(values: pd.Series, what: str) -> tuple[np.ndarray, pd.Index]:
    """Each row's position among the checked labels, and those labels."""
    groups = _Clusters(what, least=1)
    groups.add(values, np.ones(len(values), bool))
    labels = groups.index()
    return _codes(values, labels), labels


def _cluster_labels(values: pd.Series) -> pd.Series:
    """Whole floats as integers: joined with floats, another chunk's long integers would merge."""
    is_whole = values.dtype.kind == "f" and ((values % 1 == 0) & (values.abs() < 2**63)).all()
    return values.astype(np.int64) if is_whole else values


def _refuse_rows(wrong: np.ndarray, values: pd.Series, cause: str, remedy: str) -> None:
    if wrong.any():
        first = int(wrong.argmax())
        raise DataError(
            f"{cause}, but row {values.index[first]} has {values.iloc[first]}. {remedy}"
        )


def _require_both_outcomes(name: str, successes: float, failures: float) -> None:
    if not (successes and failures):
        raise DataError(
            f"The outcome {name!r} has one class only: no trial that counts is a "
            f"{'failure' if successes else 'success'}. A model needs both."
        )


def _classes_with_weight(levels: Levels, weighted: LabelCounter, is_ordered: bool) -> np.ndarray:
    """Only an ordered outcome can do without the others."""
    present = {levels.position(label) for label in weighted.counts}
    empty = [label for position, label in enumerate(levels.labels) if position not in present]
    if empty and not (is_ordered and len(present) > 1):
        left = "one class only" if len(present) == 1 else "an empty class"
        raise DataError(
            f"The outcome {levels.name!r} has {left}: every row with {empty[0]!r} has zero "
            "weight. Give such rows some weight, or drop the class if others remain."
        )
    if empty:
        warn(f"The level {listing(empty)} of {levels.name!r} has no weight, so it is left out.")
    return np.array([position in present for position in range(len(levels.labels))])
