"""A formula's text, parsed into its outcome and its terms.

Column names are swapped for aliases before formulaic sees them, so no name can be read as code.
"""

import ast
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from formulaic import Formula
from formulaic.errors import FormulaicError
from formulaic.parser.algos.tokenize import tokenize

from jaxlogit.data.formulas.expressions import Expression
from jaxlogit.data.formulas.transforms import FUNCTIONS
from jaxlogit.errors import DataError
from jaxlogit.names import nearest, quoted, replace_names, unknown_column

_ALIAS = re.compile(r"_column\d+_")
_EXAMPLE = "as in 'y ~ age + sex'"
_FROM_R = {
    "offset": "An offset is not a term here: pass it as offset=, a column's name or an array.",
    "cbind": "Put the successes on the left side, and pass the totals as trials=.",
    "factor": "Write C(x) for a category.",
    "as.factor": "Write C(x) for a category.",
    "relevel": "Write C(x, contr.treatment('level')) to choose the reference.",
    "ns": "Write cr(x, df=4, constraints='center') for a natural spline.",
}

Term = tuple[Expression, ...]


class Parsed(NamedTuple):
    outcome: Expression
    terms: list[Term]
    intercept: bool

    @property
    def columns(self) -> list[str]:
        expressions = [self.outcome, *(factor for term in self.terms for factor in term)]
        return list(dict.fromkeys(name for each in expressions for name in each.columns))


def parse(formula: str, columns: Sequence[str], reserved: Collection[str] = ()) -> Parsed:
    """Parse `formula`. A dot stands for the columns that neither it nor `reserved` has claimed."""
    aliases = {name: f"_column{j}_" for j, name in enumerate(columns)}
    names = {alias: name for name, alias in aliases.items()}

    def alias_of(name: str, was_quoted: bool) -> str | None:
        if was_quoted and name not in aliases:
            raise unknown_column(name, columns, "the formula")
        return aliases.get(name)

    text = replace_names(formula, alias_of)
    _refuse_habits_from_r(text)
    on_left = set(_ALIAS.findall(text.partition("~")[0]))
    dot = [
        alias for name, alias in aliases.items() if name not in reserved and alias not in on_left
    ]
    try:
        _check_tokens(list(tokenize(text)), names)
        sides: Any = Formula.from_spec(text, context={"__formulaic_variables_available__": dot})
    except DataError:
        raise
    except (FormulaicError, SyntaxError, ValueError, KeyError, StopIteration) as error:
        reason = _restored(str(error).partition("\n")[0], names)
        raise DataError(
            f"The formula {formula!r} cannot be read: {reason} Put arithmetic and comparisons "
            "inside I(...), and back-quotes around names with spaces or signs."
        ) from error
    if not hasattr(sides, "lhs") or not len(sides.lhs):
        raise DataError(f"The formula {formula!r} has no outcome on its left side, {_EXAMPLE}.")

    outcomes = _terms(sides.lhs, names)
    if [len(term) for term in outcomes] != [1] or not outcomes[0][0].columns:
        raise DataError(
            f"The left side of {formula!r} must be one column or one expression, such as "
            "I(x < 10). For counts, put the successes there and pass the totals as trials=."
        )
    terms = _terms(sides.rhs, names)
    _refuse_outcome_as_predictor(outcomes[0][0], terms)
    return Parsed(outcomes[0][0], terms, any(str(term) == "1" for term in sides.rhs))


def _restored(text: str, names: Mapping[str, str]) -> str:
    def restore(alias: re.Match[str]) -> str:
        name = names.get(alias[0], alias[0])
        return name if name.replace(".", "_").isidentifier() else quoted(name)

    return _ALIAS.sub(restore, text)


def _terms(side: Iterable[Any], names: Mapping[str, str]) -> list[Term]:
    return [
        tuple(_expression(factor.expr, names) for factor in term.factors)
        for term in side
        if str(term) != "1"
    ]


def _expression(code: str, names: Mapping[str, str]) -> Expression:
    aliases = {alias: names[alias] for alias in _ALIAS.findall(code) if alias in names}
    if not aliases:
        raise DataError(f"{code} in the formula uses no column. To scale a column, write I(2 * x).")
    return Expression(names.get(code) or _restored(code, names), code, aliases)


def _refuse_habits_from_r(text: str) -> None:
    for function in re.findall(r"([\w.]+)\s*\(", text):
        if function in _FROM_R:
            raise DataError(f"Formulas have no {function}(). {_FROM_R[function]}")


def _check_tokens(tokens: Sequence[Any], names: Mapping[str, str]) -> None:
    """Catch what formulaic would pass over, such as a power of a column or `- misspelt`."""
    words = [token.token for token in tokens]
    for i, token in enumerate(tokens):
        word, kind = token.token, token.kind.value
        if kind == "operator" and "|" in word:
            raise DataError(
                "A formula cannot have parts divided by |, and random effects are not supported. "
                "For rows in groups, pass cluster=, or add the group as a term."
            )
        if kind == "operator" and word in ("^", "**") and i > 0:
            alone = words[max(0, i - 3) : i : 2] == ["(", ")"] and words[i - 2] != "."
            if alone or words[i - 1] not in (")", "."):
                base = _restored(words[i - 2 if alone else i - 1], names)
                raise _power_error(base, "".join(words[i + 1 : i + 2]))
        if kind == "name" and word not in names and word != "in":
            raise unknown_column(word, names.values(), "the formula")
        if kind == "python":
            _check_code(ast.parse(word.strip(), mode="eval"), names)


def _check_code(tree: ast.AST, names: Mapping[str, str]) -> None:
    nodes = list(ast.walk(tree))
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    bound = {node.arg for node in nodes if isinstance(node, ast.arg)}  # by a lambda
    for node in nodes:
        is_xor = isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitXor)
        if is_xor and isinstance(node, ast.BinOp) and isinstance(node.right, ast.Constant):
            raise _power_error(_restored(ast.unparse(node.left), names), ast.unparse(node.right))
        if not isinstance(node, ast.Name) or node.id in names or node.id in FUNCTIONS:
            continue
        if node in called:
            hint = nearest(node.id, [f"np.{node.id}"] if hasattr(np, node.id) else FUNCTIONS)
            raise DataError(
                f"Formulas have no function {node.id!r}.{hint} They can call NumPy as np "
                "and formulaic's transforms; compute anything else as a column first."
            )
        if node.id not in bound:
            raise unknown_column(node.id, names.values(), "the formula")


def _power_error(base: str, power: str) -> DataError:
    return DataError(
        f"{base}^{power} is not a power in a formula, where ^ and ** cross terms. "
        f"Write I({base}**{power}) or poly({base}, {power})."
    )


def _refuse_outcome_as_predictor(outcome: Expression, terms: Iterable[Term]) -> None:
    # I(after > before) ~ before is sound, as the predictors do not determine the outcome.
    read = {name for term in terms for factor in term for name in factor.columns}
    if read.issuperset(outcome.columns):
        raise DataError(
            f"The outcome's column {outcome.columns[0]!r} is also a predictor, so it would "
            "predict itself. Remove it from the right side of the formula."
        )
