"""Whole numbers with more digits than a float holds, such as times in nanoseconds."""

import ast
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.data.frames import holds_numerals
from jaxlogit.data.matrices import as_array
from jaxlogit.errors import DataError
from jaxlogit.files.numerals import Numeral
from jaxlogit.names import quoted

_HARMLESS_ROUNDING = 1e-4  # of a column's range


def are_long(column: pd.Series) -> bool:
    if column.dtype.kind not in "iuO":
        return False
    if isinstance(column.dtype, np.dtype) and column.dtype.kind != "O":  # pandas would be slow
        values = column.to_numpy()
        return max(int(values.max(initial=0)), -int(values.min(initial=0))) > 2**53
    values = column.dropna() if column.hasnans else column
    if holds_numerals(values):
        digits = [str(cell).removeprefix("-") for cell in values]
        return all(map(str.isdecimal, digits)) and max(map(int, digits)) > 2**53
    is_whole = pd.api.types.infer_dtype(values) == "integer" and len(values) > 0
    return is_whole and max(int(values.max()), -int(values.min())) > 2**53


def refuse_rounding(name: str, column: pd.Series, in_formula: bool = True) -> None:
    """For a long column that is about to become floats."""
    values = column.dropna().map(int) if holds_numerals(column) else column
    low, high = int(values.min()), int(values.max())
    if low < high and np.spacing(float(max(high, -low))) > _HARMLESS_ROUNDING * (high - low):
        remedy = f"Use I({quoted(name)} - {low}) in its place" if in_formula else f"Subtract {low}"
        raise DataError(
            f"The values of {name!r} differ only in their last digits, which a float cannot hold. "
            f"{remedy}."
        )


def refuse_rounded_columns(X: Any) -> None:
    """The same without a formula. Such a column is long throughout, so its first row shows it."""
    if isinstance(X, list | tuple):
        X = as_array(X, "X")
    if isinstance(X, pd.DataFrame):
        firsts = X.iloc[:1].to_numpy(object).ravel()
    elif isinstance(X, np.ndarray) and X.dtype.kind in "iuO" and X.ndim in (1, 2):
        firsts = X[:1].astype(object).ravel()
    else:
        return
    for j, first in enumerate(firsts):
        if isinstance(first, int | np.integer | Numeral) and abs(float(first)) > 2**52:
            frame = X if isinstance(X, pd.DataFrame) else pd.DataFrame(X).add_prefix("x")
            if are_long(column := frame.iloc[:, j]):
                refuse_rounding(str(column.name), column, in_formula=False)


class LateFloats(ast.NodeTransformer):
    """Turns long columns into floats only after a difference, a remainder or a comparison."""

    def __init__(self, aliases: set[str]) -> None:
        self.aliases = aliases
        self.rounded: set[str] = set()  # those that become floats before any such step

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id not in self.aliases:
            return node
        self.rounded.add(node.id)
        return _as_float(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(ast.Name("is_na") | ast.Attribute(ast.Name(), "isna" | "notna" | "isin")):
                return node
        return self.generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        is_exact = isinstance(node.op, (ast.Add, ast.Sub, ast.Mod, ast.FloorDiv))
        if is_exact and self._are_whole([node.left, node.right]):
            return _as_float(_IntegerConstants().visit(node))
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if self._are_whole([node.left, *node.comparators]):
            return _IntegerConstants().visit(node)
        return self.generic_visit(node)

    def _are_whole(self, sides: list[ast.expr]) -> bool:
        """Whether one is a long column, and the others are sure to be whole numbers too."""
        has_column = any(isinstance(side, ast.Name) for side in sides)
        return has_column and all(map(self._is_whole, sides))

    def _is_whole(self, node: ast.expr) -> bool:
        match node:
            case ast.Constant(int() | float() as number):
                return number % 1 == 0
            case ast.BinOp(ast.Constant(int()), ast.Pow(), ast.Constant(int())):
                return True
            case ast.BinOp(left, ast.Mult(), right):  # as in 17 * 10^17
                is_constant = not any(isinstance(each, ast.Name) for each in ast.walk(node))
                return is_constant and self._is_whole(left) and self._is_whole(right)
            case (
                ast.Name(name)
                | ast.Call(ast.Attribute(ast.Name(name), "min" | "max"))
                | ast.Call(ast.Name("min" | "max"), [ast.Name(name)])
            ):
                return name in self.aliases
        return False


class _IntegerConstants(ast.NodeTransformer):
    """Beside 1.7e18, which is a float, a long column would become floats."""

    def visit_Constant(self, node: ast.Constant) -> ast.Constant:
        return ast.Constant(int(node.value)) if isinstance(node.value, float) else node


def _as_float(node: ast.expr) -> ast.expr:
    return ast.Call(ast.Attribute(node, "astype", ast.Load()), [ast.Constant("float64")], [])
