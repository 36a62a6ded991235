"""The fitted rows, and what they would be had one predictor been different."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from jaxlogit.data import frames
from jaxlogit.data.chunks import as_stored, is_sparse, take, weights_of
from jaxlogit.data.crossed import names_columns
from jaxlogit.data.per_row import column_values
from jaxlogit.errors import DataError
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.prediction import offset_columns, predictors
from jaxlogit.names import listing

MOST_SUBGROUPS = 1000
_MOST_KINDS = 256  # of rows. With more, a setting is taken as it stands in every row


class Undetermined(DataError):
    """The model does not say what would happen if a column alone were changed."""


class Scenario(NamedTuple):
    """Some rows, as X plus a shift that depends only on the kind of row."""

    X: Any  # dense or sparse, with a column for each coefficient
    shifts: np.ndarray  # kinds × the same columns
    kinds: np.ndarray  # of each row

    def indicators(self) -> Any:
        """Rows × kinds."""
        n_rows, n_kinds = len(self.kinds), len(self.shifts)
        if n_kinds == 1:
            return np.ones((n_rows, 1))
        from scipy.sparse import csr_array

        return csr_array((np.ones(n_rows), self.kinds, np.arange(n_rows + 1)), (n_rows, n_kinds))


def grid(values: Mapping[Any, Sequence[Any]]) -> pd.Index:
    """Every combination of the columns' values."""
    if not all(map(len, values.values())):
        raise DataError("A list of values is empty, so there is nothing to compare.")
    index = pd.MultiIndex.from_product(list(values.values()), names=list(values))
    return index if len(values) > 1 else index.get_level_values(0)


class FittedRows:
    def __init__(self, fitted: Fitted, what: str) -> None:
        self.block = block = fitted.rows(what, dense=fitted.dataset(what).frame is None)
        assert fitted.data is not None
        self.model, self.estimate, self.frame = fitted.model, fitted.estimate, fitted.data.frame
        self.names = predictors(fitted.model)
        trials = block.size if block.trials is None else block.trials
        self.weights = weights_of(block) * (1 if trials is None else trials)
        self.kept, design = fitted.data.kept, fitted.model.design
        self._levels, self._variables = design.levels, design.variables
        self._places = {name: j for j, name in enumerate(design.names) if name in self._variables}
        self.among: np.ndarray | None = None  # marks these rows, if they are a subgroup

    @property
    def shares(self) -> np.ndarray:
        return self.weights / self.weights.sum()

    @property
    def offset(self) -> Any:
        return 0.0 if self.block.offset is None else self.block.offset

    def column(self, name: str) -> pd.Series:
        """A predictor as the caller gave it."""
        frames.require_columns([name], self.names, "this effect")
        if self.frame is not None:
            return frames.column_of(self.frame, name)
        return pd.Series(self.block.X[:, self.names.index(name)])

    def is_continuous(self, name: str) -> bool:
        is_plain = name in self._places and name in self.names and name not in self._levels
        if is_plain and not is_sparse(self.block.X):
            x = self.block.X[:, self._places[name] - self.model.intercept]  # quicker than pandas
            others = x[x != x[0]]
            return bool(len(others) and (others != others[0]).any())
        column = self.column(name)
        is_category = name in self._levels or frames.kind_of(column) == "label"
        return not is_category and len(column.unique()) > 2

    def levels_of(self, name: str) -> list[Any]:
        """Of a column that is not continuous, with the reference first."""
        known = self._levels.get(name)
        return list(self.column(name).drop_duplicates().sort_values() if known is None else known)

    def quantiles(self, name: str, shares: Sequence[float]) -> list[float]:
        values = frames.as_numbers(self.column(name).dropna(), name)
        weights = self.weights[self.column(name).notna().to_numpy()]
        return np.unique(
            np.quantile(values, shares, weights=weights, method="inverted_cdf")
        ).tolist()

    def exposures(self, exposure: str | Sequence[str], values: Any) -> pd.Index:
        """The values to compare: those given, or else the levels. Several columns are crossed."""
        names = [exposure] if isinstance(exposure, str) else list(exposure)
        if not isinstance(values, Mapping):
            values = {} if values is None else {names[0] if len(names) == 1 else None: values}
        if not names or not values.keys() <= set(names):
            raise DataError("Give the values of each exposure by name: values={'age': [20, 30]}.")
        chosen = {}
        for name in names:
            own = values.get(name, None if self.is_continuous(name) else self.levels_of(name))
            if np.ndim(np.asarray(own, object)) != 1 or own is None or len(own) * len(names) < 2:
                raise DataError(
                    f"Say which values of {name!r} to compare, as in values=[20, 30], "
                    "or use marginal_effects()."
                )
            chosen[name] = list(own)
        if len(index := grid(chosen)) < 2:
            raise DataError("There is nothing to compare: give an exposure two values or more.")
        return index

    def subgroups(self, by: Any) -> tuple[np.ndarray, pd.Index]:
        """Each row's position among the labels, by one or several columns, or by an array."""
        kept, n = self.kept, len(self.weights)
        parts = by if names_columns(by, self.frame) else [by]
        names = [
            part if isinstance(part, str) else getattr(part, "name", None) or "by" for part in parts
        ]
        labels = [
            self.column(part).array
            if isinstance(part, str) and part in self.names
            else column_values(part, self.frame, n, "by", kept=kept)
            for part in parts
        ]
        used = self.weights > 0
        keys = [pd.Series(own[used], name=name) for own, name in zip(labels, names, strict=True)]
        groups = keys[0].groupby(keys, observed=True, dropna=False)
        if groups.ngroups > MOST_SUBGROUPS:
            raise DataError(
                f"by makes {groups.ngroups:,} subgroups. Group its values, as with pd.cut."
            )
        codes = np.full(n, -1)
        codes[used] = groups.ngroup()
        return codes, groups.size().index

    def within(self, by: Any, label: Any) -> Self:
        """The rows of one subgroup."""
        if by is None:
            return self
        codes, labels = self.subgroups(by)
        if label not in labels:
            raise DataError(f"An imputation has no row in the subgroup {label!r}. Merge subgroups.")
        among = codes == labels.get_loc(label)
        some = self.take(np.flatnonzero(among))
        some.among = among
        return some

    def take(self, positions: np.ndarray) -> Self:
        some = copy.copy(self)
        some.block, some.weights = take(self.block, positions), self.weights[positions]
        some.frame = None if self.frame is None else self.frame.iloc[positions]
        return some

    def changed(self, changes: Mapping[Any, Any]) -> Any:
        """Every row, with a column for each coefficient, had some columns taken these values."""
        for name in changes.keys() & offset_columns(self.model):
            raise Undetermined(
                f"{name!r} is also the offset, which is held fixed. Fit without the offset."
            )
        if self.frame is not None:
            X = self.model.design.matrix(self.frame.assign(**changes))
        else:
            X = np.array(self.block.X)
            for name, values in changes.items():
                X[:, self.names.index(name)] = frames.as_numbers(pd.Series(values), name)
        X = as_stored(X, self.model.intercept)
        if not np.isfinite(X.data if is_sparse(X) else X).all():
            raise DataError(
                f"A value of {listing(list(changes))} is missing, or outside a term's range."
            )
        return X

    def had(self, changes: Mapping[Any, Any]) -> Any:
        """As `changed`, if the data say what happens in every such row."""
        X = self.changed(changes)
        if self.estimate.aliased.any() and not self.estimate.is_estimable(X).all():
            raise Undetermined(
                f"The model cannot say what happens when {listing(list(changes))} changes alone: "
                "that needs a redundant column, as with an empty cell of an interaction."
            )
        return X

    def scenarios(self, settings: Sequence[Mapping[Any, Any]]) -> list[Scenario]:
        """As `had`, for settings that each give one value to each of the same columns."""
        names, design = list(settings[0]), self.model.design
        if (kinds := self.kinds(names)) is None:
            nothing, alike = np.zeros((1, len(design.names))), np.zeros(len(self.weights), int)
            return [Scenario(compact(self.had(each)), nothing, alike) for each in settings]
        is_set = np.zeros(len(design.names), bool)
        is_set[[j for term in self._terms_reading(names) for j in design.terms[term]]] = True
        X = as_stored(self.block.X, self.model.intercept)
        others = X.multiply(~is_set).tocsr() if is_sparse(X) else compact(X * ~is_set)

        examples = np.empty(kinds.max() + 1, int)
        examples[kinds] = np.arange(len(kinds))
        values = {name: [each[name] for each in settings for _ in examples] for name in names}
        shifts = self.take(np.tile(examples, len(settings))).changed(values)
        shifts = (shifts.toarray() if is_sparse(shifts) else shifts) * is_set
        return [Scenario(others, own, kinds) for own in np.split(shifts, len(settings))]

    def kinds(self, names: Sequence[Any]) -> np.ndarray | None:
        """Numbers the rows that are alike in all that interacts with these columns.

        One row of each kind then shows all that a setting changes. None if the kinds are many, or
        if a redundant column means that whole rows must be checked.
        """
        if self.estimate.aliased.any():
            return None
        read = (name for term in self._terms_reading(names) for name in self._variables[term])
        kinds = np.zeros(len(self.weights), int)
        for name in (name for name in dict.fromkeys(read) if name not in names):
            codes, labels = pd.factorize(self.column(name), use_na_sentinel=False)
            kinds = pd.factorize(kinds * len(labels) + codes)[0]
        return kinds if kinds.max() < _MOST_KINDS else None

    def _terms_reading(self, names: Sequence[Any]) -> list[str]:
        return [term for term, read in self._variables.items() if not set(read).isdisjoint(names)]

    def rates(self, name: str) -> Any:
        """∂X/∂column, by central differences: a formula's transforms are not JAX functions."""
        design, aliased = self.model.design, self.estimate.aliased
        terms = [term for term, read in self._variables.items() if name in read]
        if terms == [name] and name not in offset_columns(self.model) and not aliased.any():
            return np.eye(1, len(aliased), self._places[name])  # the same in every row
        uses = {term: list(design.terms[term]) for term in terms}
        values = frames.as_numbers(self.column(name), name)
        step = np.full(len(values), 1e-5 * values.std())
        if values.min() >= 0 or values.max() <= 0:  # a logarithm or a root bends fast near zero
            step = np.where(values == 0, step, np.minimum(step, 1e-5 * np.abs(values)))

        def differences(step: np.ndarray) -> Any:
            # A transform need not exist beyond the data, so the extreme rows look one way only.
            above, below = np.clip([values + step, values - step], values.min(), values.max())
            return (self.had({name: above}) - self.had({name: below})) / (above - below)[:, None]

        # At a jump or an infinite slope the difference depends on the step. Between jumps it is 0.
        fine, coarse = differences(step), differences(2 * step)
        sizes = abs(fine).sum(axis=0)
        unsteady = abs(fine - coarse).sum(axis=0) > 1e-2 * sizes
        if unsteady.any() or any(not (sizes[j].any() or aliased[j].all()) for j in uses.values()):
            raise DataError(f"The model has a step or an infinite slope in {name!r}. Use risks().")
        return fine.tocsr() if is_sparse(fine) else fine


def compact(X: Any) -> Any:
    """Sparse if that saves much, as it does with a factor of many levels."""
    if is_sparse(X) or X.size < 2**17 or np.count_nonzero(X) > X.size / 8:
        return X
    from scipy.sparse import csr_array

    return csr_array(X)
