"""A factor's effect at each level of the factors that it interacts with."""

import collections
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxlogit.data.formulas.design import FormulaDesign
from jaxlogit.data.formulas.factors import BooleanFactor, CategoryFactor, Factor, NumericFactor

MOST_LINES = 100  # for one factor. Nobody reads more, and a profile of each would be slow

Setting = tuple[tuple[str, Any], ...]  # a value for each of some factors or data columns


class Subgroups(NamedTuple):
    settings: list[Setting]
    levels: list[Any]  # those compared with the reference, or one None for a unit of a number
    differences: np.ndarray  # of the formula's columns, for each setting and within it each level


def curves(design: FormulaDesign) -> dict[str, str]:
    """The factors that make a curve between them, as x and I(x**2) do, each with its column."""
    by_column = collections.defaultdict(list)
    for factor in design.factors:
        columns = set(factor.expression.columns)
        marks_gaps = factor.expression.needs is not None
        if type(factor) is NumericFactor and len(columns) == 1 and not marks_gaps:
            by_column[columns.pop()].append(factor.expression.name)
    return {name: column for column, names in by_column.items() if names[1:] for name in names}


def entangled(factors: Iterable[Factor]) -> set[str]:
    """The factors that cannot change alone, since another reads one of their columns."""
    read = {factor.expression.name: set(factor.expression.columns) for factor in factors}
    readers = collections.Counter(itertools.chain(*read.values()))
    return {name for name, columns in read.items() if any(readers[c] > 1 for c in columns)}


def subgroups(
    design: FormulaDesign, term: str, values_of: Callable[[str], tuple[Any, ...]]
) -> Subgroups | None:
    """For the term of a factor that has levels or one column. None if there would be too many.

    A category that interacts with it takes each level, and a data column its `values_of`.
    """
    factors = {factor.expression.name: factor for factor in design.factors}
    crossed = {name for parts in design.parts.values() if term in parts for name in parts}
    exposure, tied = factors[term], entangled(design.factors)
    others = [name for name in factors if name in crossed and name != term]
    by_level = [n for n in others if type(factors[n]) is not NumericFactor and n not in tied]
    choices = {}
    for name in others:
        if name in by_level:
            choices[name] = levels_of(factors[name])
        else:
            choices |= {column: values_of(column) for column in factors[name].expression.columns}
    reference, *levels = levels_of(exposure)
    if math.prod(map(len, choices.values())) * len(levels) > MOST_LINES:
        return None

    settings = [tuple(zip(choices, v, strict=True)) for v in itertools.product(*choices.values())]
    grid = pd.DataFrame([dict(setting) for setting in settings for _ in levels])
    held = {
        name: _coded(factors[name], list(grid[name]))
        if name in by_level
        else factors[name].values(grid)
        for name in others
    }
    compared, base = (
        _columns_with(design, term, held | {term: _coded(exposure, each)}, len(grid))
        for each in (levels * len(settings), [reference] * len(grid))
    )
    has_levels = isinstance(exposure, CategoryFactor)
    return Subgroups(settings, levels if has_levels else [None], compared - base)


def levels_of(factor: Factor) -> tuple[Any, ...]:
    """With the reference first. A number is compared between 0 and 1, which is one unit."""
    if isinstance(factor, CategoryFactor):
        others = (label for label in factor.levels.labels if label != factor.reference)
        return (factor.reference, *others)
    return (False, True) if isinstance(factor, BooleanFactor) else (0, 1)


def _coded(factor: Factor, levels: list[Any]) -> Any:
    """What `factor.values` gives for rows that have these levels."""
    if isinstance(factor, CategoryFactor):
        return np.array([factor.levels.labels.index(level) for level in levels])
    return [np.array(levels, float)]


def _columns_with(design: FormulaDesign, term: str, values: dict[str, Any], n: int) -> np.ndarray:
    """The design's columns that hold a factor, from the factors' values. The others are zero."""
    X = np.zeros((n, len(design.names)))
    for j, parts in enumerate(design.multiplied(), design.intercept):
        if any(factor.expression.name == term for factor, _, _ in parts):
            X[:, j] = 1
            for factor, suffix, is_reduced in parts:
                k = factor.suffixes(is_reduced).index(suffix)
                X[:, j] *= factor.column(values[factor.expression.name], k, is_reduced)
    return X
