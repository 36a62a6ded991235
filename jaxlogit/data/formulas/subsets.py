"""The condition of a subset, which in each row is true, false or unknown, as in R."""

import ast
import copy
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.data.formulas.conditions import check_sought, sought_values, syntax_tree, used_as_text
from jaxlogit.data.formulas.expressions import GAP_FUNCTIONS
from jaxlogit.data.formulas.long_integers import are_long
from jaxlogit.data.formulas.transforms import functions
from jaxlogit.data.frames import column_of, holds_numerals, is_missing, kind_of
from jaxlogit.data.levels import truth_of
from jaxlogit.errors import DataError
from jaxlogit.names import listing, replace_names

_FROM_R = {"TRUE": "True", "FALSE": "False"}


def evaluate_condition(condition: str, frame: pd.DataFrame) -> Any:
    if condition in frame.columns:
        return _truths(column_of(frame, condition))
    aliases = {name: f"_column{j}_" for j, name in enumerate(frame.columns)}
    try:
        code = replace_names(condition, lambda name, _: aliases.get(name) or _FROM_R.get(name))
        tree: Any = syntax_tree(code.replace("is.na(", "is_na("))
        names = {alias: name for name, alias in aliases.items() if alias in code}
        as_text = used_as_text(tree)
        columns = {a: _comparable(column_of(frame, k), a in as_text) for a, k in names.items()}
        for alias, sought in sought_values(tree):
            if alias in names:
                sought.value = _checked(names[alias], columns[alias].dropna(), sought.value)
        return _value(tree.body, pd.DataFrame(columns, frame.index))
    except DataError:
        raise
    except Exception as error:  # the condition's own code can raise anything
        cause = str(error)
        for name, alias in aliases.items():
            cause = cause.replace(alias, name)
        raise DataError(
            f"subset={condition!r} cannot be evaluated: {cause}. Write it as for DataFrame.query, "
            f"with the columns {listing(frame.columns.tolist())}."
        ) from error


def _comparable(column: Any, as_text: bool) -> pd.Series:
    """Objects get a nullable type, in which a gap does not stop a comparison."""
    if holds_numerals(column):
        return column.astype("string") if as_text else pd.Series(pd.to_numeric(column))
    if pd.api.types.infer_dtype(column) == "date":
        return pd.Series(pd.to_datetime(column))
    is_unordered = getattr(column.dtype, "ordered", True) is False
    column = column.astype(object) if is_unordered else column
    return column.convert_dtypes() if column.dtype == object else column


def _checked(name: str, column: pd.Series, sought: Any) -> Any:
    """The value as the column would hold it. pandas finds no date equal to a text."""
    kind = kind_of(column)
    if kind == "label" and isinstance(sought, bool):
        sought = next((label for label in column.unique() if truth_of(label) is sought), sought)
    if kind == "label" or (kind == "number" and isinstance(sought, str)):
        check_sought("subset", name, sought, column.unique().tolist())
    if column.dtype.kind == "M" and isinstance(sought, str):
        return pd.Timestamp(sought, tz=column.dt.tz)
    return sought


def _value(node: ast.expr, frame: pd.DataFrame) -> Any:
    """pandas' nullable booleans combine as R's do: unknown or true is true."""

    def truth(part: ast.expr) -> Any:
        return _truths(pd.Series(_value(part, frame), frame.index)).astype("boolean")

    match node:
        case ast.BinOp(left, ast.BitAnd(), right):
            return truth(left) & truth(right)
        case ast.BinOp(left, ast.BitOr(), right):
            return truth(left) | truth(right)
        case ast.UnaryOp(ast.Invert(), operand):
            return ~truth(operand)
    value = _computed(node, frame)
    if not isinstance(value, pd.Series):
        return value
    return value.convert_dtypes().mask(_is_unknown(node, frame))


def _truths(column: pd.Series) -> pd.Series:
    """A text file holds a condition as TRUE and FALSE, or as yes and no."""
    if kind_of(column) != "label":
        return column
    truths = {label: truth_of(label) for label in column.dropna().unique()}
    return column if None in truths.values() else column.astype(object).map(truths)


class _ArithmeticInFloats(ast.NodeTransformer):
    """To pandas, True + True is True, and the square of an age that is stored in a byte wraps."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.BinOp:
        self.generic_visit(node)
        if not isinstance(node.op, (ast.BitAnd, ast.BitOr)):
            node.left, node.right = self._converted(node.left), self._converted(node.right)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.UnaryOp:
        self.generic_visit(node)
        if isinstance(node.op, ast.USub):
            node.operand = self._converted(node.operand)
        return node

    def _converted(self, node: ast.expr) -> ast.expr:
        return node if isinstance(node, ast.Constant) else ast.Call(ast.Name("_floats"), [node], [])


def _floats(value: Any) -> Any:
    if isinstance(value, pd.Series) and value.dtype.kind in "biu" and not are_long(value):
        return value.astype(np.float64)
    return value


def _computed(node: ast.AST, frame: pd.DataFrame) -> Any:
    node = _ArithmeticInFloats().visit(copy.deepcopy(node))
    known = functions(["c", "is_na"]) | {"Timestamp": pd.Timestamp, "_floats": _floats}
    options: Any = {"engine": "python", "local_dict": {}, "global_dict": {}, "resolvers": [known]}
    return frame.eval(ast.unparse(node), **options)


def _is_unknown(node: ast.AST, frame: pd.DataFrame) -> np.ndarray:
    """The rows in which a value that it reads is missing. To pandas, a gap is simply not "a"."""
    unknown = np.zeros(len(frame), bool)
    match node:
        case ast.Name(name) if name in frame.columns:
            return is_missing(column_of(frame, name))
        case ast.Call(ast.Name(function) | ast.Attribute(_, function)):
            if not isinstance(value := _computed(node, frame), pd.Series):
                return unknown  # a summary, such as x.median()
            if function in (*GAP_FUNCTIONS, "fillna"):
                return is_missing(value)
    for child in ast.iter_child_nodes(node):
        unknown |= _is_unknown(child, frame)
    return unknown
