"""The design of a formula: which columns its terms have, and their values for any rows."""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.data import frames
from jaxlogit.data.complete_rows import CompleteRows, is_complete
from jaxlogit.data.formulas.expressions import Expression
from jaxlogit.data.formulas.factors import BooleanFactor, CategoryFactor, Factor, learn_factors
from jaxlogit.data.matrices import as_array, empty_matrix, require_room
from jaxlogit.errors import DataError
from jaxlogit.names import require_distinct

# Factors by position, each with whether it leaves out its reference. Their columns multiply.
Product = tuple[tuple[int, bool], ...]

_NAME_ENTRIES = 20  # a coefficient's name takes as much memory as this many rows
_SPARSE_COLUMNS, _SPARSE_ENTRIES = 100, 1 << 18  # a smaller design is as quick when dense
_MOST_CROSSED = 14  # categories in one term: 15 would give at least 32,768 cells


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
    offset: Expression | None = None  # of offset(...), unless that is just a column
    is_sparse: bool = False

    @property
    def columns(self) -> list[str]:
        """The data columns that the terms read."""
        return list(dict.fromkeys(itertools.chain(*self.variables.values())))

    @property
    def smooths(self) -> Mapping[str, tuple[int, ...]]:
        """The penalised columns of each s(x), which are those that it numbers."""
        terms = (factor.expression.name for factor in self.factors if factor.expression.is_smooth)
        is_numbered = re.compile(r".*\[\d+\]").fullmatch
        return {t: tuple(j for j in self.terms[t] if is_numbered(self.names[j])) for t in terms}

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

    @property
    def text_columns(self) -> set[str]:
        """The columns that are read only as text, however much their cells look like numbers."""
        texts = {k for k, labels in self.levels.items() if any(isinstance(v, str) for v in labels)}
        numeric: set[str] = set()
        for factor in self.factors:
            expression = factor.expression
            if not isinstance(factor, CategoryFactor) or expression.category_column is None:
                own = {*expression.columns} if expression.is_column else expression.numeric
                numeric |= own
                texts.update(expression.columns)
        return texts - numeric

    def multiplied(self) -> Iterator[list[tuple[Factor, str, bool]]]:
        """Each column's factors, with the suffix of each and whether it leaves out a reference."""
        for choices in _columns(self.products, self.factors):
            yield [(self.factors[i], self.factors[i].suffixes(c)[k], c) for i, k, c in choices]

    def matrix(self, new: Any) -> Any:
        columns = self.columns
        new = frames.as_rows(new, columns)
        if not self.from_formula and not frames.is_frame(new):
            new = _labelled(as_array(new, "X"), columns)
        frame = frames.as_pandas(new)
        frames.require_columns(columns, frame.columns, "the model")
        needs = (need for factor in self.factors for need in factor.expression.required)
        complete = is_complete(frame, needs if self.from_formula else ())
        if len(frame) and complete.all():
            return self.build(frame)
        if self.is_sparse and complete.any():
            from scipy import sparse

            X = self.build(frame.loc[complete, columns])
            rows: Any = sparse.vstack([X, sparse.eye_array(1, X.shape[1]) * np.nan], format="csr")
            return rows[np.where(complete, np.cumsum(complete) - 1, -1)]
        X = empty_matrix(len(frame), len(self.names) - self.intercept)
        X[:] = np.nan
        if complete.any():
            X[complete] = self.build(frame.loc[complete, columns])
        return X

    def build(self, frame: pd.DataFrame) -> Any:
        """X for complete rows, a column at a time, so that nothing as large as X is held twice."""
        values = [factor.values(frame) for factor in self.factors]
        if self.is_sparse and np.isfinite((X := self._sparse(values)).data).all():
            return X
        X = empty_matrix(len(frame), len(self.names) - self.intercept)
        for j, choices in enumerate(_columns(self.products, self.factors)):
            first, *others = (self.factors[i].column(values[i], k, cut) for i, k, cut in choices)
            X[:, j] = first
            if others:
                with np.errstate(over="ignore", invalid="ignore"):
                    for other in others:
                        X[:, j] *= other
                if not (finite := np.isfinite(X[:, j])).all():
                    name = self.names[j + self.intercept]
                    raise frames.not_finite(name, np.inf, frame.index[~finite])
        return X

    def _sparse(self, values: list[Any]) -> Any:
        from scipy import sparse

        def crossed(first: Any, second: Any) -> Any:
            first = first.tocoo()
            pairs, (n, width) = second[first.row].tocoo(), first.shape
            places = first.row[pairs.row], first.col[pairs.row] + width * pairs.col
            with np.errstate(over="ignore"):
                cells = first.data[pairs.row] * pairs.data
            return sparse.csr_array((cells, places), (n, width * second.shape[1]))

        terms = (
            [self.factors[i].sparse(values[i], cut) for i, cut in each] for each in self.products
        )
        return sparse.hstack([functools.reduce(crossed, term) for term in terms if term], "csr")


def learn_design(
    terms: Sequence[Sequence[Expression]],
    intercept: bool,
    rows: CompleteRows,
    n_observations: float,
    from_formula: bool = True,
    sparse: bool = False,
) -> FormulaDesign:
    for term in terms:
        if len(term) > 1 and any(factor.is_smooth for factor in term):
            raise DataError(
                f"A smooth cannot be in an interaction, as in {':'.join(f.name for f in term)}. "
                "For a curve that differs by group, use ns(x, df=4) * group."
            )
    expressions = {factor.name: factor for term in terms for factor in term}
    position = {name: i for i, name in enumerate(expressions)}
    factors = learn_factors(list(expressions.values()), rows, n_observations)
    places = [[position[each.name] for each in term] for term in terms]
    layout, of_numbers = (_layout(places, factors, intercept, each) for each in (True, False))
    if not from_formula or _width(of_numbers, factors) == _width(layout, factors):
        layout = of_numbers  # In X, and where the model is the same, a boolean keeps one column.
    products, width = tuple(itertools.chain(*layout)), _width(layout, factors)
    n_rows = max(rows.chunk_sizes)
    sparse = sparse and not any(each.is_smooth for each in expressions.values())
    if sparse := sparse and width >= _SPARSE_COLUMNS and n_rows * width >= _SPARSE_ENTRIES:
        filled = sum(math.prod(factors[i].filled(cut) for i, cut in each) for each in products)
        sparse = 5 * filled < width
        n_rows = math.ceil(4 * n_rows * filled / width) if sparse else n_rows
    require_room(n_rows + _NAME_ENTRIES, width)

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
        names=tuple(names),
        intercept=intercept,
        terms=positions,
        variables=variables,
        parts=parts,
        factors=tuple(factors),
        products=products,
        from_formula=from_formula,
        is_sparse=sparse,
    )


def _layout(
    terms: Sequence[Sequence[int]], factors: Sequence[Factor], intercept: bool, split_booleans: bool
) -> list[list[Product]]:
    """Each term's products, with the reference levels left out that keep the design full rank."""
    spanned: set[frozenset[tuple[int, bool]]] = {frozenset()} if intercept else set()
    has_levels = [
        split_booleans if isinstance(factor, BooleanFactor) else factor.spans_intercept
        for factor in factors
    ]
    layout = []
    for term in terms:
        if sum(has_levels[i] for i in term) > _MOST_CROSSED:
            raise DataError(f"A term crosses more than {_MOST_CROSSED} categories. Cross fewer.")
        # A category spans its contrasts and the constant, so a term spans each product of those.
        spans = [[(i, factors[i].spans_intercept)] + [None] * has_levels[i] for i in term]
        pieces = [tuple(filter(None, piece)) for piece in itertools.product(*spans)]
        pieces = sorted((piece for piece in pieces if frozenset(piece) not in spanned), key=len)
        spanned.update(map(frozenset, pieces))
        layout.append(_merged(pieces))
    return layout


def _width(layout: Sequence[Sequence[Product]], factors: Sequence[Factor]) -> int:
    products = itertools.chain(*layout)
    return sum(math.prod(len(factors[i].suffixes(cut)) for i, cut in each) for each in products)


def _merged(pieces: Sequence[Product]) -> list[Product]:
    """As in formulaic, a piece and its product with contrasts make one with all levels."""
    kept: dict[Product, int] = {}
    for age, piece in enumerate(pieces):
        while shorter := [
            (kept[rest], rest, k)
            for k, (_, reduced) in enumerate(piece)
            if reduced and (rest := piece[:k] + piece[k + 1 :]) in kept
        ]:
            _, rest, k = min(shorter)
            del kept[rest]
            piece = (*piece[:k], (piece[k][0], False), *piece[k + 1 :])
        kept[piece] = age
    return list(kept)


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
