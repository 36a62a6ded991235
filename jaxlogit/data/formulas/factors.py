"""The factors that terms multiply: numbers in one or more columns, or coded categories."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxlogit.data.complete_rows import CompleteRows
from jaxlogit.data.formulas.expressions import Expression
from jaxlogit.data.formulas.long_integers import are_long, refuse_rounding
from jaxlogit.data.formulas.transforms import Category
from jaxlogit.data.frames import as_numbers, is_missing, kind_of
from jaxlogit.data.levels import LabelCounter, Levels, plain
from jaxlogit.errors import DataError
from jaxlogit.names import listing, nearest
from jaxlogit.runtime.memory import refuse_identifier

_PROBE_ROWS = 200


class Evaluated(NamedTuple):
    columns: dict[str, pd.Series]  # by the suffix of their names: "" for a single column
    spans_intercept: bool = False
    category: Category | None = None  # the arguments of C(...)

    @property
    def first(self) -> pd.Series:
        return next(iter(self.columns.values()))


def evaluate(expression: Expression, frame: pd.DataFrame) -> Evaluated:
    """An expression's columns for complete rows, whichever container it returns them in."""
    result = expression.evaluate(frame)
    if expression.is_column:
        return Evaluated({"": result})
    category = result if isinstance(result, Category) else None
    while isinstance(result, Category):
        result = result.data
    metadata = getattr(result, "__formulaic_metadata__", result)
    result = getattr(result, "__wrapped__", result)
    if isinstance(result, np.ndarray) and result.ndim == 2:
        fields = getattr(metadata, "column_names", None) or range(result.shape[1])
        result = dict(zip(fields, result.T, strict=True))
    if isinstance(result, (dict, pd.DataFrame)):
        parts = {f"[{name}]": values for name, values in result.items()}
    else:
        parts = {"": result}
    columns = {suffix: _as_column(part, expression, frame) for suffix, part in parts.items()}
    if not columns or (category is not None and len(columns) > 1):
        raise DataError(f"{expression.name} gives {len(columns)} columns, which cannot be coded.")
    return Evaluated(columns, getattr(metadata, "spans_intercept", False) is True, category)


def _as_column(values: Any, expression: Expression, frame: pd.DataFrame) -> pd.Series:
    if getattr(values, "shape", None) != (len(frame),):
        raise DataError(f"{expression.name} must give one value for each row.")
    column = pd.Series(getattr(values, "array", values), frame.index, copy=False)
    wrong = is_missing(column)
    if column.dtype.kind == "f":
        wrong = wrong | np.isinf(column.to_numpy(np.float64, na_value=np.nan))
    if wrong.any():
        i = int(wrong.argmax())
        inputs = listing(expression.columns, lambda c: f"{c} is {plain(frame[c].iloc[i])!r}")
        raise DataError(
            f"{expression.name} is {column.iloc[i]} in row {frame.index[i]}, where {inputs}. "
            "Drop such rows, or use a transform that is defined and finite for them.",
            frame.index[wrong],
        )
    return column


def learn_expression(expression: Expression, rows: CompleteRows) -> tuple[Expression, Evaluated]:
    """Fix what an expression learns from the data, and evaluate it on the first chunk."""
    expression = expression.learn(rows)
    frame = rows.first_chunk
    if expression.is_smooth and expression.is_elementwise:
        frame = frame.iloc[:1]  # only its columns' names are needed, and they are slow
    sample = evaluate(expression, frame)
    if len(frame) > 1 and not expression.is_elementwise:
        for some in _probes(expression, frame, sample):
            again = evaluate(expression, frame.iloc[some]).columns
            if again.keys() != sample.columns.keys() or not all(
                _same(again[suffix], column.iloc[some]) for suffix, column in sample.columns.items()
            ):
                raise DataError(
                    f"{expression.name} depends on rows other than its own, so new rows could not "
                    "be coded in the same way. Compute it as a column first."
                )
    return expression, sample


def _probes(expression: Expression, frame: pd.DataFrame, sample: Evaluated) -> list[Any]:
    """Rows to evaluate without the others: a thinned run, and each that stands out, alone."""
    alone = set(np.linspace(0, len(frame) - 1, 5, dtype=int).tolist())
    for column in (sample.first, *(frame[name] for name in expression.columns)):
        codes = pd.factorize(column, sort=column.dtype.kind in "biuf")[0]
        alone |= {int(codes.argmin()), int(codes.argmax()), int((codes < 1).argmin())}
    return [slice(1, 2 * _PROBE_ROWS, 2), *([row] for row in sorted(alone))]


def _same(one: pd.Series, other: pd.Series) -> bool:
    if one.dtype.kind == other.dtype.kind == "f":
        return np.allclose(one, other, rtol=1e-9, atol=1e-12 + 1e-9 * other.abs().max())
    return one.tolist() == other.tolist()


@dataclass(frozen=True)
class NumericFactor:
    expression: Expression
    fields: tuple[str, ...]
    spans_intercept: bool  # as a full spline basis does; `reduced` then drops its first column

    def suffixes(self, reduced: bool) -> Sequence[str]:
        return self.fields[reduced:]

    def values(self, frame: pd.DataFrame) -> list[np.ndarray]:
        name = self.expression.name
        what = f"Column {name!r}" if self.expression.is_column else name
        return [as_numbers(c, what) for c in evaluate(self.expression, frame).columns.values()]

    def column(self, values: Any, j: int, reduced: bool) -> np.ndarray:
        return values[j + reduced]

    def filled(self, reduced: bool) -> float:
        """How many of a row's columns are not zero."""
        return len(self.fields) - reduced

    def sparse(self, values: Any, reduced: bool) -> Any:
        from scipy.sparse import csr_array

        return csr_array(np.column_stack(values[reduced:]), dtype=np.float64)


@dataclass(frozen=True)
class BooleanFactor(NumericFactor):
    """Two levels, as in R. Where False is the reference, True's column has the factor's name."""

    fields: tuple[str, ...] = ("[False]", "[True]")
    spans_intercept: bool = True

    def suffixes(self, reduced: bool) -> Sequence[str]:
        return ("",) if reduced else self.fields

    def column(self, values: Any, j: int, reduced: bool) -> np.ndarray:
        return values[0] if reduced or j else 1 - values[0]

    def filled(self, reduced: bool) -> float:
        return 1

    def sparse(self, values: Any, reduced: bool) -> Any:
        return super().sparse([1 - values[0], values[0]], reduced)


class Coding(NamedTuple):
    suffixes: tuple[str, ...]
    matrix: Any  # CSC, levels × columns: dense, 50,000 levels would take 20 GB
    indicates: tuple[int, ...] = ()  # in place of a matrix: the level that each column indicates


@dataclass(frozen=True)
class CategoryFactor:
    expression: Expression
    levels: Levels
    codings: tuple[Coding, Coding]  # full and reduced
    reference: Any
    spans_intercept: bool

    def suffixes(self, reduced: bool) -> Sequence[str]:
        return self.codings[reduced].suffixes

    def values(self, frame: pd.DataFrame) -> np.ndarray:
        return self.levels.codes(evaluate(self.expression, frame).first)

    def column(self, values: Any, j: int, reduced: bool) -> np.ndarray:
        coding = self.codings[reduced]
        if (matrix := coding.matrix) is None:
            return values == coding.indicates[j]
        entries = slice(matrix.indptr[j], matrix.indptr[j + 1])
        by_level = np.zeros(len(self.levels.labels))
        by_level[matrix.indices[entries]] = matrix.data[entries]
        return by_level[values]

    def filled(self, reduced: bool) -> float:
        matrix = self.codings[reduced].matrix
        return 1 if matrix is None else matrix.nnz / matrix.shape[0]

    def sparse(self, values: Any, reduced: bool) -> Any:
        from scipy.sparse import eye_array

        coding = self.codings[reduced]
        if (matrix := coding.matrix) is None:
            matrix = eye_array(len(self.levels.labels)).tocsc()[:, list(coding.indicates)]
        return matrix.tocsr().astype(np.float64)[values]


Factor = NumericFactor | CategoryFactor


def learn_factors(
    expressions: Sequence[Expression], rows: CompleteRows, n_observations: float
) -> list[Factor]:
    """Learn each expression's transforms, and then the levels of all categories in one pass."""
    factors: dict[int, Factor] = {}
    categories: dict[int, tuple[Expression, Category | None, LabelCounter]] = {}
    for i, unlearned in enumerate(expressions):
        expression, sample = learn_expression(unlearned, rows)
        if sample.category or (len(sample.columns) == 1 and kind_of(sample.first) == "label"):
            name = expression.category_column or expression.name
            categories[i] = expression, sample.category, LabelCounter(name)
        elif len(sample.columns) == 1 and pd.api.types.infer_dtype(sample.first) == "boolean":
            factors[i] = BooleanFactor(expression)
        else:
            factors[i] = NumericFactor(expression, tuple(sample.columns), sample.spans_intercept)
            if kind_of(sample.first) != "number":  # refuse dates before any long pass
                factors[i].values(rows.first_chunk.iloc[:1])
            elif expression.is_column and are_long(sample.first):
                refuse_rounding(expression.name, sample.first)
    if categories:
        columns = [name for expression, _, _ in categories.values() for name in expression.columns]
        for chunk in rows.chunks(columns):
            for expression, _, counter in categories.values():
                counter.add(evaluate(expression, chunk).first)
    for i, (expression, category, counter) in categories.items():
        if category is None:
            column = expression.category_column
            counter.refuse_numbers_as_text(() if column is None else rows.dropped(column))
        factors[i] = _category(expression, category, _levels(counter, category, n_observations))
    return [factors[i] for i in range(len(expressions))]


def _levels(counter: LabelCounter, category: Category | None, n_observations: float) -> Levels:
    counter.refuse_non_labels()
    remedy = "Leave it out of the model. If it marks groups of rows, pass it as cluster=."
    refuse_identifier(counter.name, len(counter.counts), n_observations, remedy)
    if category is None:
        counter.refuse_near_duplicates()
    levels = counter.levels()
    if category is not None and category.levels is not None:
        found = ((levels.position(plain(label)), plain(label)) for label in category.levels)
        chosen = {i: v for i, v in found if i is not None}
        if others := [label for i, label in enumerate(levels.labels) if i not in chosen]:
            raise DataError(f"{counter.name!r} also has {listing(others)}. Add them to levels=.")
        levels = replace(levels, labels=tuple(chosen.values()))
    if category is not None and category.reference is not None:
        labels, first = list(levels.labels), levels.position(plain(category.reference))
        if first is None:
            raise DataError(
                f"{counter.name!r} has no level {category.reference!r} to be the reference. "
                f"Its levels are {listing(labels)}.{nearest(category.reference, labels)}"
            )
        levels = replace(levels, labels=(labels.pop(first), *labels))
    if len(levels.labels) == 1:
        raise DataError(
            f"{counter.name!r} has one level only, {levels.labels[0]!r}, in the rows used, "
            "so it has no effect to estimate. Leave it out of the model."
        )
    return levels


def _category(expression: Expression, category: Category | None, levels: Levels) -> CategoryFactor:
    labels = list(levels.labels)
    if category is None or category.contrasts is None:
        reference, codes = labels[0], tuple(range(len(labels)))
        codings = (
            Coding(tuple(f"[{label}]" for label in labels), None, codes),
            Coding(tuple(f"[T.{label}]" for label in labels[1:]), None, codes[1:]),
        )
    else:
        try:
            reference, codings = _contrasted(category.contrasts, labels)
        except (TypeError, ValueError) as error:
            raise DataError(
                f"The contrasts of {expression.name} do not suit its levels, "
                f"{listing(labels)}: {error}"
            ) from error
    spans_intercept = category is None or category.spans_intercept
    return CategoryFactor(expression, levels, codings, reference, spans_intercept)


def _contrasted(given: Any, labels: list[Any]) -> tuple[Any, tuple[Coding, Coding]]:
    """The reference and the codings under contrasts that the formula names."""
    from formulaic.transforms.contrasts import Contrasts, CustomContrasts, TreatmentContrasts
    from scipy.sparse import csc_array

    given = given() if isinstance(given, type) else given
    contrasts = given if isinstance(given, Contrasts) else CustomContrasts(given)

    def coding(reduced: bool) -> Coding:
        pattern = contrasts.get_factor_format(labels, reduced_rank=reduced)
        fields = contrasts.get_coding_column_names(labels, reduced_rank=reduced)
        matrix = csc_array(contrasts.get_coding_matrix(labels, reduced_rank=reduced, sparse=True))
        if matrix.shape != (len(labels), len(fields)):
            raise ValueError("they need one row for each level.")
        return Coding(tuple(pattern.format(name="", field=field) for field in fields), matrix)

    compared = set()
    if isinstance(contrasts, TreatmentContrasts):
        compared = set(contrasts.get_coding_column_names(labels, reduced_rank=True))
    return next(label for label in labels if label not in compared), (coding(False), coding(True))
