"""The design of a formula: which columns its terms have, and their values for any rows."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec
from formulaic.parser.types import Factor as Name
from formulaic.parser.types import Term as Names

from jaxlogit.data import frames
from jaxlogit.data.complete_rows import CompleteRows
from jaxlogit.data.formulas.expressions import Expression
from jaxlogit.data.formulas.factors import CategoryFactor, Factor, learn_factors
from jaxlogit.data.matrices import as_array, empty_matrix, require_room
from jaxlogit.errors import DataError
from jaxlogit.names import require_distinct

# Factors by position, each with whether it leaves out its reference. Their columns multiply.
Product = tuple[tuple[int, bool], ...]

_NAME_CELLS = 20  # a coefficient's name takes as much memory as this many rows


@dataclass(frozen=True)
class FormulaDesign:
    names: tuple[str, ...]
    intercept: bool
    terms: Mapping[str, tuple[int, ...]]
    variables: Mapping[str, tuple[str, ...]]
    parts: Mapping[str, frozenset[str]]
    factors: tuple[Factor, ...]
    products: tuple[Product, ...]
    from_formula: bool = True  # or from a frame X, which may have no missing values

    @property
    def columns(self) -> list[str]:
        """The data columns that the terms read."""
        return list(dict.fromkeys(itertools.chain(*self.variables.values())))

    @property
    def levels(self) -> Mapping[str, tuple[Any, ...]]:
        levels = {
            name: text.levels.labels
            for factor in self.factors
            for name, text in factor.expression.texts.items()
        }
        for factor in self.factors:
            if isinstance(factor, CategoryFactor) and (name := factor.expression.category_column):
                others = (label for label in factor.levels.labels if label != factor.reference)
                levels[name] = (factor.reference, *others)
        return levels

    def matrix(self, new: Any) -> np.ndarray:
        columns = self.columns
        if not self.from_formula and not frames.is_frame(new):
            new = _labelled(as_array(new, "X"), columns)
        frame = frames.as_pandas(new)
        frames.require_columns(columns, frame.columns, "the model")
        complete = np.ones(len(frame), bool)
        if self.from_formula:
            for name in columns:
                complete &= ~frames.is_missing(frames.column_of(frame, name))
        if len(frame) and complete.all():
            return self.build(frame)
        X = empty_matrix(len(frame), len(self.names) - self.intercept)
        X[:] = np.nan
        if complete.any():
            X[complete] = self.build(frame.loc[complete, columns])
        return X

    def build(self, frame: pd.DataFrame) -> np.ndarray:
        """X for complete rows, a column at a time, so that nothing as large as X is held twice."""
        X = empty_matrix(len(frame), len(self.names) - self.intercept)
        values = [factor.values(frame) for factor in self.factors]
        for j, choices in enumerate(_columns(self.products, self.factors)):
            first, *others = (self.factors[i].column(values[i], k, cut) for i, k, cut in choices)
            X[:, j] = first
            if others:
                with np.errstate(over="ignore", invalid="ignore"):
                    for other in others:
                        X[:, j] *= other
                if not (finite := np.isfinite(X[:, j])).all():
                    name = self.names[j + self.intercept]
                    raise frames.not_finite(name, np.inf, frames.first_row(frame, ~finite))
        return X


def learn_design(
    terms: Sequence[Sequence[Expression]],
    intercept: bool,
    rows: CompleteRows,
    n_observations: float,
    from_formula: bool = True,
) -> FormulaDesign:
    expressions = {factor.name: factor for term in terms for factor in term}
    position = {name: i for i, name in enumerate(expressions)}
    factors = learn_factors(list(expressions.values()), rows, n_observations)
    layout = _layout([[position[each.name] for each in term] for term in terms], factors, intercept)
    products = tuple(itertools.chain(*layout))
    width = sum(math.prod(len(factors[i].suffixes(cut)) for i, cut in each) for each in products)
    require_room(max(rows.chunk_sizes) + _NAME_CELLS, width)

    names = ["Intercept"] if intercept else []
    positions, variables, parts = {}, {}, {}
    for term, term_products in zip(terms, layout, strict=True):
        label, start = ":".join(factor.name for factor in term), len(names)
        names += (
            ":".join(factors[i].expression.name + factors[i].suffixes(cut)[k] for i, k, cut in each)
            for each in _columns(term_products, factors)
        )
        positions[label] = tuple(range(start, len(names)))
        variables[label] = tuple(dict.fromkeys(name for each in term for name in each.columns))
        parts[label] = frozenset(factor.name for factor in term)
    require_distinct(names[intercept:], intercept)
    return FormulaDesign(
        tuple(names), intercept, positions, variables, parts, tuple(factors), products, from_formula
    )


def _layout(
    terms: Sequence[Sequence[int]], factors: Sequence[Factor], intercept: bool
) -> list[list[Product]]:
    """Each term's products, with the reference levels left out that keep the design full rank."""
    if intercept and all(len(term) == 1 for term in terms):
        return [[((i, factors[i].spans_intercept),)] for (i,) in terms]
    # The answer depends only on which factors are categories, so formulaic can work it out on
    # two stand-in rows, before a design of any size is built.
    stand_ins = {
        f"f{i}": pd.Categorical(["a", "b"]) if factor.spans_intercept else [0.0, 1.0]
        for i, factor in enumerate(factors)
    }
    formula: list[Any] = [Names([Name("1", eval_method="literal")])] if intercept else []
    formula += [Names([Name(f"f{i}", eval_method="lookup") for i in term]) for term in terms]
    spec: Any = ModelSpec.from_spec(formula, output="numpy")
    structure = spec.get_model_matrix(pd.DataFrame(stand_ins)).model_spec.structure
    return [
        [
            tuple((int(each.factor.expr[1:]), each.reduced) for each in product.factors)
            for product in term.scoped_terms
        ]
        for term in structure[intercept:]
    ]


def _columns(
    products: Sequence[Product], factors: Sequence[Factor]
) -> Iterator[Sequence[tuple[int, int, bool]]]:
    """For each column, the (factor, its column, reduced) to multiply. The first varies fastest."""
    for product in products:
        choices = [
            [(i, k, reduced) for k in range(len(factors[i].suffixes(reduced)))]
            for i, reduced in reversed(product)
        ]
        yield from (choice[::-1] for choice in itertools.product(*choices))


def _labelled(X: np.ndarray, columns: Sequence[str]) -> pd.DataFrame:
    if X.shape[1:] != (len(columns),):
        raise DataError(
            f"The model was fitted to {len(columns)} columns, but the new data has the shape "
            f"{X.shape}. Pass a data frame with those columns."
        )
    return pd.DataFrame(X, columns=pd.Index(columns))
