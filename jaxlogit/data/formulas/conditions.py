"""Conditions in a formula or a subset: R's precedence, and comparisons that can never hold."""

import ast
import re
from collections.abc import Collection, Iterator
from functools import reduce
from typing import Any

from jaxlogit.data.formulas.terms import STRING
from jaxlogit.data.levels import plain, truth_of
from jaxlogit.errors import DataError, warn
from jaxlogit.names import listing

# Python would read x == 1 & z as x == (1 & z). Its words bind as loosely as R's signs do.
_WORDS = {"&": " and ", "|": " or ", "!": " not ", "%in%": " in "}
_PIECE = re.compile(rf"{STRING}|!=|%in%|[&|!]")
_CARET = re.compile(rf"({STRING})|\^")


def syntax_tree(code: str) -> ast.AST:
    code = _CARET.sub(lambda piece: piece[1] or "**", code)  # which binds as R's ^ does
    if re.search(r"\b(lambda|for)\b", re.sub(STRING, "", code)):  # plain Python, on single values
        return ast.parse(code.strip(), mode="eval")
    code = _PIECE.sub(lambda piece: _WORDS.get(piece[0], piece[0]), code)
    return _Elementwise().visit(ast.parse(code.strip(), mode="eval"))


class _Elementwise(ast.NodeTransformer):
    """Turns `and`, `or`, `not` and `in` into what works on columns."""

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        sign = ast.BitAnd() if isinstance(node.op, ast.And) else ast.BitOr()
        return reduce(lambda a, b: ast.BinOp(a, sign, b), map(self.visit, node.values))

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        """Python takes a power of whole numbers to any length, however long that takes."""
        is_constant = not any(isinstance(each, ast.Name) for each in ast.walk(node))
        if is_constant and isinstance(node.op, ast.Pow):
            numbers = [
                each.value for each in ast.walk(node.right) if isinstance(each, ast.Constant)
            ]
            is_nested = any(isinstance(each, ast.Pow) for each in ast.walk(node.right))
            if is_nested or any(isinstance(n, int) and n > 1000 for n in numbers):
                raise DataError(f"{ast.unparse(node)} may be too large a number. Write its value.")
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        match self.generic_visit(node):
            case ast.Compare(ast.Name() as column, [ast.In()], [values]):
                values = ast.List([values]) if isinstance(values, ast.Constant) else values
                return ast.Call(ast.Attribute(column, "isin", ast.Load()), [values], [])
        return node

    def visit_Not(self, node: ast.Not) -> ast.Invert:
        return ast.Invert()


def sought_values(tree: ast.AST) -> Iterator[tuple[str, ast.Constant]]:
    """Each name with a constant that it is tested for, by ==, !=, `in` or isin()."""
    for node in ast.walk(tree):
        match node:
            case (
                ast.Compare(ast.Name(name), [ast.Eq() | ast.NotEq()], [other])
                | ast.Compare(other, [ast.Eq() | ast.NotEq()], [ast.Name(name)])
                | ast.Compare(ast.Name(name), [ast.In() | ast.NotIn()], [other])
                | ast.Call(ast.Attribute(ast.Name(name), "isin"), [other])
            ):
                is_c = isinstance(other, ast.Call) and ast.unparse(other.func) == "c"
                parts = getattr(other, "args" if is_c else "elts", [other])
                yield from ((name, part) for part in parts if isinstance(part, ast.Constant))


def used_as_text(tree: ast.AST) -> set[str]:
    """The names that are compared with text, or whose `str` methods are called."""
    names = {name for name, sought in sought_values(tree) if isinstance(sought.value, str)}
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name(name), "str"):
                names.add(name)
    return names


def check_sought(where: str, name: str, value: Any, held: Collection[Any]) -> None:
    """A value that the column spells in another way would match no row, or only some."""

    def meaning(label: Any) -> Any:
        return str(plain(label)).strip().casefold()

    others = [label for label in held if label != value and meaning(label) == meaning(value)]
    is_held = any(label == value for label in held)
    if others and not (is_held and truth_of(value) is None):  # The genotype Aa is not AA.
        raise DataError(
            f"{where} looks for {value!r} in {name!r}, which holds {listing(others)}. "
            "Spell it alike in the condition and in every cell."
        )
    if not is_held and any(isinstance(each, str) for each in (value, *held)):
        warn(f"{where} looks for {value!r} in {name!r}, but no row has it: {listing(list(held))}.")
