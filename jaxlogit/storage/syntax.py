"""The formulas that a JSON file may hold: they compute with columns, and can reach nothing else."""

import ast
from typing import Any

import numpy as np

from jaxlogit.data.formulas.expressions import Expression
from jaxlogit.data.formulas.transforms import CATEGORIES, FORMULAIC, NAMES, functions
from jaxlogit.errors import DataError


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_NAMED = {f"np.{k}": v for k, v in vars(np).items()} | functions(NAMES - FORMULAIC)
_UFUNCS = {k: v.nin for k, v in _NAMED.items() if isinstance(v, np.ufunc) and not v.signature}
_NUMPY = _words("""where clip round select digitize interp isin array asarray column_stack linspace
    mean median std var min max sum quantile percentile nan_to_num""")
_CALLED = {*_UFUNCS, *(f"np.{name}" for name in _NUMPY), *NAMES - {"np"}, "_countable"}
_CONSTANTS = _words("np.pi np.e np.inf np.nan Inf TRUE FALSE")
_NUMBER_TYPES = _words("float int bool np.float64 np.int64 'float' 'int' 'bool' 'float64' 'int64'")
_TYPES = _NUMBER_TYPES | _words("str 'str' 'category'")
# Not apply, agg, transform or pipe, which call any method that a string names.
_GIVE_NUMBERS = _words("""isin between isna notna isnull notnull len contains startswith endswith
    eq ne lt le gt ge total_seconds year quarter month day hour minute dayofweek weekday dayofyear
    days codes""")
_ATTRIBUTES = _GIVE_NUMBERS | _words("""str dt cat values to_numpy astype abs clip round where mask
    map fillna lower upper strip slice day_name month_name date""")
_SIZED = _words("range round poly bs cr cc cs ns cut np.linspace")  # an argument sets their work
_PYTHONS = _words("int len round sum min max abs")  # they can give integers of any length
_NODES = (ast.Constant, ast.List, ast.Tuple, ast.Dict, ast.Compare, ast.BoolOp, ast.UnaryOp)
_NODES += (ast.IfExp, ast.Slice, ast.cmpop, ast.boolop, ast.unaryop, ast.operator, ast.Load)


def allowed(expression: Expression, remedy: str) -> Expression:
    if node := _Rules(expression).breach(ast.parse(expression.code, mode="eval").body):
        part = ast.unparse(node)
        for alias, name in sorted(expression.aliases.items(), reverse=True):
            part = part.replace(alias, name)
        raise DataError(
            f"The term {expression.name} uses {part}, which a saved formula may not. {remedy}"
        )
    return expression


class _Rules:
    def __init__(self, expression: Expression) -> None:
        self.aliases, self.learned = expression.aliases, expression.learned
        self.numeric = {a for a, name in self.aliases.items() if name in expression.numeric}

    def breach(self, node: ast.AST) -> ast.AST | None:
        """The first part that is not allowed."""
        inner = self._inner(node)
        return node if inner is None else next(filter(None, map(self.breach, inner)), None)

    def _inner(self, node: Any) -> list[Any] | None:
        """What is left to check within an allowed node."""
        text = ast.unparse(node) if isinstance(node, ast.Name | ast.Attribute) else ""
        if self._is_column(node) or text in _CONSTANTS | _TYPES or _is_contrast(text):
            return []
        match node:
            case ast.Attribute(value, name) if name in _ATTRIBUTES:
                # On a type, as in str.strip, it would no longer be a column's attribute.
                return [value] if any(map(self._is_column, ast.walk(value))) else None
            case ast.Subscript(ast.Name("_learned"), ast.Constant(int())):
                return []
            case ast.Subscript(value, ast.Constant(int() | str()) | ast.Slice() as index):
                return [value, index]
            case ast.BinOp(left, _, right) if self._is_bounded(node):
                return [left, right]
            case ast.Call(function, args, keywords) if self._is_modest(node):
                name, arguments = ast.unparse(function), [*args, *(k.value for k in keywords)]
                if name in _CALLED:
                    return arguments
                return [function, *arguments] if isinstance(function, ast.Attribute) else None
        return list(ast.iter_child_nodes(node)) if isinstance(node, _NODES) else None

    def _is_column(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id in self.aliases

    def _is_bounded(self, node: ast.BinOp) -> bool:
        """Python repeats text and lists with *, pads with %, and takes powers to any length."""
        sides = node.left, node.right
        if isinstance(node.op, ast.LShift | ast.MatMult):
            return False
        if isinstance(node.op, ast.Mult | ast.Mod | ast.Pow) and not all(map(self._numbers, sides)):
            return False
        if not isinstance(node.op, ast.Pow) or any(map(self._has_fixed_width, sides)):
            return True
        is_nested = any(isinstance(each, ast.Pow) for each in ast.walk(node.left))
        return self._is_small(node.right, 16) and not is_nested

    def _is_modest(self, call: ast.Call) -> bool:
        name, options = ast.unparse(call.func), {k.arg: k.value for k in call.keywords}
        if options.keys() & {None, "out", "inplace", "dtype"}:
            return False
        if name.endswith((".astype", ".to_numpy")):
            return all(ast.unparse(each) in _TYPES for each in call.args)
        if name in ("np.array", "np.asarray"):
            return len(call.args) == 1
        if name in _UFUNCS:
            are_numbers = "equal" in name or all(map(self._numbers, call.args))
            return are_numbers and len(call.args) == _UFUNCS[name]  # one more would be written to
        sizes = call.args[{"range": 0, "np.linspace": 2}.get(name, 1) :]
        sizes += [options[k] for k in options.keys() & _words("df degree ndigits num breaks")]
        return name not in _SIZED or all(self._is_small(size, 1000) for size in sizes)

    def _value(self, node: ast.AST) -> Any:
        """What a literal or a learned value is. Any other node stands for itself."""
        match node:
            case ast.Subscript(ast.Name("_learned"), ast.Constant(int() as i)):
                return self.learned[i]
            case ast.UnaryOp(ast.USub(), ast.Call(ast.Name("_countable"), [inner]) | inner):
                return self._value(inner)
        return node.value if isinstance(node, ast.Constant) else node

    def _is_small(self, node: ast.AST, most: int) -> bool:
        value = self._value(node)
        if isinstance(value, int | float | np.number):
            return bool(abs(value) <= most)
        is_c = isinstance(value, ast.Call) and ast.unparse(value.func) == "c"
        return is_c or isinstance(value, ast.List | ast.Tuple) or not isinstance(value, ast.AST)

    def _has_fixed_width(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call) and ast.unparse(node.func) in _PYTHONS:
            return ast.unparse(node.func) == "abs" and all(map(self._has_fixed_width, node.args))
        if self._is_column(node) or isinstance(self._value(node), float):
            return True
        passes_on = isinstance(node, ast.BinOp | ast.UnaryOp | ast.Call | ast.Attribute)
        return passes_on and any(map(self._has_fixed_width, ast.iter_child_nodes(node)))

    def _numbers(self, node: ast.AST) -> bool:
        """Whether it is sure to give numbers, and not text or a list."""
        if not isinstance(value := self._value(node), ast.AST):
            return not isinstance(value, list | tuple) and np.asarray(value).dtype.kind in "biuf"
        match node:
            case ast.Compare():
                return True
            case ast.Name(name):
                return name in self.numeric or name in _CONSTANTS
            case ast.Attribute(inner, name):
                return (
                    name in _GIVE_NUMBERS or ast.unparse(node) in _CONSTANTS or self._numbers(inner)
                )
            case ast.BinOp(left, _, right):
                return self._numbers(left) and self._numbers(right)
            case ast.UnaryOp(_, inner):
                return self._numbers(inner)
            case ast.Call(ast.Name("is_na")):
                return True
            case ast.Call(ast.Attribute(_, name)) if name in _GIVE_NUMBERS:
                return True
            case ast.Call(ast.Attribute(_, "astype"), [kind]):
                return ast.unparse(kind) in _NUMBER_TYPES
            case ast.Call(ast.Attribute(_, "map"), [ast.Dict(_, values)]):
                return all(map(self._numbers, values))
            case ast.Call(function, args, keywords):
                name = ast.unparse(function)
                parts = [*args, *(k.value for k in keywords if k.arg != "_state")]
                parts += [] if name in _CALLED else [function]
                is_text = name in ("str", "list", "range", "c", *CATEGORIES)
                return not is_text and all(map(self._numbers, parts))
        return False


def _is_contrast(text: str) -> bool:
    holder, _, name = text.rpartition(".")
    if holder == "contr":
        return name in vars(functions(["contr"])["contr"]) and not name.startswith("_")
    return text in ("Treatment", "Poly", "Sum", "Helmert", "Diff")
