"""A model's splines and polynomials: their knots, and which of their coefficients bend them.

Both come from the model alone, so a saved or a pooled fit has them too.
"""

import ast
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.data.blocks import Design
from jaxlogit.data.formulas.expressions import Expression
from jaxlogit.data.formulas.factors import NumericFactor
from jaxlogit.data.further import main_design
from jaxlogit.fitting.model import Model
from jaxlogit.inference.smooths import tested_wiggles

_MAY_BE_STRAIGHT = ("ns", "bs", "cr", "cs", "poly")  # unlike the cyclic cc


def knots(design: Design) -> dict[str, tuple[float, ...]]:
    """Of each spline, in order. The first and the last are its boundary knots."""
    return {
        factor.expression.name: tuple(np.unique(state["knots"]).tolist())
        for factor, _, state in _bases(design)
        if "knots" in state
    }


def as_text(knots: Any) -> list[str]:
    """With enough digits to keep them well apart."""
    digits = 3 + int(np.log10(np.abs(knots).max() / np.diff(knots).min()))
    return [f"{knot:.{max(digits, 4)}g}" for knot in knots]


def bends(model: Model) -> dict[str, np.ndarray]:
    """By term, the combinations (rows) of coefficients that are zero if it is a straight line.

    That is for a spline, a smooth or a polynomial, but not in an interaction. Terms such as
    x + I(x ** 2) are found under that name, and under x.
    """
    design = model.design
    main, found = main_design(design), {}
    terms, parts, variables = main.terms, main.parts, main.variables
    readers: dict[str, list[str]] = {}
    for term, names in variables.items():
        for name in names:
            readers.setdefault(name, []).append(term)

    def spread(rows: np.ndarray, columns: Sequence[int]) -> np.ndarray:
        whole = np.zeros((len(rows), len(design.names)))
        whole[:, columns] = rows
        return whole

    for factor, call, state in _bases(design):
        term = factor.expression.name
        is_alone = all(readers[name] == [term] for name in factor.expression.columns)
        if is_alone and ast.unparse(call.func) in _MAY_BE_STRAIGHT:
            n_columns = len(terms[term])
            rows = _off_the_line(factor, call, _trial_points(state, n_columns), n_columns)
            if 0 < len(rows) < n_columns:
                found[term] = spread(rows, terms[term])
    for smooth in model.smooths:
        _, *curved = terms[smooth.term]
        free = [j for j in curved if j not in smooth.wiggles]
        rows = np.vstack([spread(np.eye(len(free)), free), tested_wiggles(model, smooth.term)])
        if len(rows):  # or else it has become a straight line
            found[smooth.term] = rows
    for name, own in readers.items():
        is_alone = all(variables[term] == (name,) and len(parts[term]) == 1 for term in own)
        if is_alone and len(own) > 1 and name in own and name not in main.levels:
            columns = [j for term in own if term != name for j in terms[term]]
            found[name] = found[" + ".join(own)] = spread(np.eye(len(columns)), columns)
    return found


def in_curves(design: Design) -> np.ndarray:
    """Marks the columns of each spline or polynomial, and of its interactions."""
    main, marked = main_design(design), np.zeros(len(design.names), bool)
    curved = {
        name
        for factor, call, _ in _bases(design)
        if ast.unparse(call.func) in (*_MAY_BE_STRAIGHT, "cc")
        for name in factor.expression.columns
    }
    alone = Counter(names for term, names in main.variables.items() if len(main.parts[term]) == 1)
    curved |= {names[0] for names, n_terms in alone.items() if len(names) == 1 < n_terms}
    for term, names in main.variables.items():
        if not curved.isdisjoint(names):
            marked[list(main.terms[term])] = True
    return marked


def beneath_curves(design: Design) -> np.ndarray:
    """Marks the terms that a curve interacts with. They hold where its columns are all zero."""
    main, curves = main_design(design), in_curves(design)
    curved = [
        main.parts[term] for term, columns in main.terms.items() if curves[list(columns)].any()
    ]
    marked = np.zeros(len(design.names), bool)
    for term, columns in main.terms.items():
        marked[list(columns)] = any(main.parts[term] < parts for parts in curved)
    return marked


def _off_the_line(
    factor: NumericFactor, call: ast.Call, x: np.ndarray, n_columns: int
) -> np.ndarray:
    call.args[0] = ast.Name("x")  # in ns(log(age), 3), the line is one in log(age)
    of_x = Expression("", ast.unparse(call), {"x": "x"}, learned=factor.expression.learned)
    columns = replace(factor, expression=of_x).values(pd.DataFrame({"x": x}))
    basis = np.column_stack(columns[-n_columns:])  # beside an intercept, the first may be left out
    sizes = np.linalg.norm(basis, axis=0)
    lines = np.linalg.qr(np.column_stack([np.ones(len(x)), x - x.mean()]))[0]
    _, singular, axes = np.linalg.svd((basis - lines @ (lines.T @ basis)) / sizes, False)
    return axes[singular > 1e-10] * sizes


def _bases(design: Design) -> Iterator[tuple[NumericFactor, ast.Call, dict[str, Any]]]:
    """Each factor that is a call of a function which learns from the rows, and what it learned."""
    for factor in getattr(main_design(design), "factors", ()):
        if not (isinstance(factor, NumericFactor) and factor.expression.learned):
            continue
        call: Any = ast.parse(factor.expression.code, mode="eval").body
        keywords: Any = {each.arg: each.value for each in getattr(call, "keywords", ())}
        if "_state" in keywords and call.args:  # it is written as _learned[i]
            yield factor, call, factor.expression.learned[keywords["_state"].slice.value]


def _trial_points(state: dict[str, Any], n_columns: int) -> np.ndarray:
    """Enough values, between each two knots, to tell any curve of this basis from a line."""
    edges = np.unique(state.get("knots", [-1.0, 1.0]))
    if norms := state.get("norms2"):  # orthogonal polynomials: about the column's mean
        edges = state["alpha"][0] + 2 * edges * np.sqrt(norms[1] / norms[0])
    return np.linspace(edges[:-1], edges[1:], n_columns + 2).ravel()
