"""Columns beyond a formula's own: for a loss's other predictors and data, and random effects."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.data import frames
from jaxlogit.data.blocks import Dataset, Design, Offset
from jaxlogit.data.chunks import is_sparse, with_intercept
from jaxlogit.data.loss_columns import LossColumn
from jaxlogit.errors import DataError
from jaxlogit.names import require_distinct


class Further(NamedTuple):
    names: tuple[str, ...]
    design: Design | None = None  # or else its columns are ones
    prefix: str | None = None  # of a predictor's terms. Random effects are not terms to test

    @classmethod
    def predictor(cls, name: str, design: Design) -> "Further":
        if not design.names:
            raise DataError(f"The formula of {name} has no terms. For one number, write '1'.")
        return cls(tuple(f"{name}:{column}" for column in design.names), design, name)

    @classmethod
    def random(cls, design: Design, group: str) -> tuple["Further", ...]:
        pairs = [
            (design.names[b], design.names[a]) for a in range(len(design.names)) for b in range(a)
        ]
        deviations = cls(tuple(f"sd({name}|{group})" for name in design.names), design)
        return deviations, cls(tuple(f"cor({a},{b}|{group})" for a, b in pairs))

    def matrix(self, new: Any, n_rows: int) -> np.ndarray:
        if self.design is None:
            return np.ones((n_rows, len(self.names)))
        return with_intercept(self.design.matrix(new), self.design.intercept)


@dataclass(frozen=True)
class MultiPredictorDesign:
    main: Design
    further: tuple[Further, ...]

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return (*self.main.names, *itertools.chain(*(each.names for each in self.further)))

    @property
    def intercept(self) -> bool:
        return self.main.intercept

    @property
    def offset(self) -> Offset | None:
        return self.main.offset

    @property
    def terms(self) -> Mapping[str, tuple[int, ...]]:
        shifted = {k: tuple(start + j for j in d.terms[t]) for k, t, d, start, _ in self._terms()}
        return {**self.main.terms, **shifted, **self._arrays()}

    @property
    def variables(self) -> Mapping[str, tuple[str, ...]]:
        own = {k: d.variables[t] for k, t, d, *_ in self._terms()}
        return {**self.main.variables, **own, **dict.fromkeys(self._arrays(), ())}

    @property
    def parts(self) -> Mapping[str, frozenset[str]]:
        own = {
            label: frozenset(f"{prefix}:{part}" for part in design.parts[term])
            for label, term, design, _, prefix in self._terms()
            if prefix
        }
        return {**self.main.parts, **own}

    @property
    def levels(self) -> Mapping[str, tuple[Any, ...]]:
        own = {k: v for each in self.further if each.design for k, v in each.design.levels.items()}
        return {**own, **self.main.levels}

    def matrix(self, new: Any) -> np.ndarray:
        return self.beside(self.main.matrix(new), new)

    def beside(self, X: Any, rows: Any) -> np.ndarray:
        X = X.toarray() if is_sparse(X) else X
        X = np.hstack([X, *(each.matrix(rows, len(X)) for each in self.further)])
        X[np.isnan(X).any(axis=1)] = np.nan
        return X

    def _arrays(self) -> dict[str, tuple[int, ...]]:
        """The entries of a parameter that is an array, such as cuts[0], make up one term."""
        ones = {name for each in self.further if each.design is None for name in each.names}
        found: dict[str, tuple[int, ...]] = {}
        for j, name in enumerate(self.names):
            if name in ones and name.endswith("]"):
                array = name.partition("[")[0]
                found[array] = (*found.get(array, ()), j)
        return found

    def _terms(self) -> Iterator[tuple[str, str, Design, int, str | None]]:
        start = len(self.main.names)
        for names, design, prefix in self.further:
            for term in design.terms if design else ():
                assert design is not None
                own = term if isinstance(design, LossColumn) else f"sd({term})"
                yield f"{prefix}:{term}" if prefix else own, term, design, start, prefix
            start += len(names)


def main_design(design: Design) -> Design:
    """That of the formula's own terms."""
    return getattr(design, "main", design)


def further_of(design: Design) -> tuple[Further, ...]:
    """What it has beyond those."""
    return getattr(design, "further", ())


def with_further(dataset: Dataset, further: tuple[Further, ...]) -> Dataset:
    if not further:
        return dataset
    if not isinstance(dataset.blocks, tuple) or is_sparse(dataset.blocks[0].X):
        raise DataError("Parameters and random effects need the rows in memory, and a dense X.")
    design, (block,) = MultiPredictorDesign(dataset.design, further), dataset.blocks
    require_distinct(design.names[design.intercept :], design.intercept)
    rows = None if dataset.frame is None else frames.as_pandas(dataset.frame)
    return replace(dataset, design=design, blocks=(block._replace(X=design.beside(block.X, rows)),))
