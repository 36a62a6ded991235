"""A formula's text, parsed into its outcome and its terms.

Column names are swapped for aliases first, so no name can be read as code.
"""

import ast
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxlogit.data.blocks import GroupingFactor
from jaxlogit.data.formulas.conditions import syntax_tree
from jaxlogit.data.formulas.expressions import Expression, needs_of
from jaxlogit.data.formulas.terms import Expansion, tokens_of
from jaxlogit.data.formulas.transforms import NAMES, RECODINGS
from jaxlogit.errors import DataError
from jaxlogit.names import DOTTED, quoted, replace_names, unknown_column

_ALIAS = re.compile(r"_column\d+_")
_RECODED = re.compile(rf"(?:(?:{'|'.join(RECODINGS)})\()+({_ALIAS.pattern})[,)]")
_AS_CATEGORY = re.compile(rf"^(?:C|factor|as_factor)\s*\(\s*({_ALIAS.pattern})\s*\)$")
_FROM_R = re.compile(rf"\b(?:{'|'.join(map(re.escape, DOTTED))})(?=\s*[(=])")
_AS_IN_R = {name.replace(".", "_"): name for name in DOTTED}
_SHOWN = re.compile(rf"{_ALIAS.pattern}|\b(?:{'|'.join(_AS_IN_R)})(?=[(=])")
_PACKAGE = re.compile(r"""(`[^`]*`|"[^"]*"|'[^']*')|[\w.]+\s*:::?\s*(?=[\w.]+\s*\()""")
_ALONE = {
    "offset": "offset(x) must be a term of its own, as in 'y ~ age + offset(log(t))'.",
    "cbind": "cbind(successes, failures) must be the whole left side of the formula.",
}

Term = tuple[Expression, ...]
Names = Mapping[str, str]  # each alias's column


class Random(NamedTuple):
    """lme4's (1 + x | g)."""

    slopes: str  # the right side of a formula, which has an intercept unless it says 0 or - 1
    factor: GroupingFactor


class Parsed(NamedTuple):
    outcome: Expression
    terms: list[Term]
    intercept: bool
    per_row: dict[str, Expression]  # the "trials" of cbind(), and the "offset"
    random: tuple[Random, ...] = ()


def parse(formula: str, columns: Sequence[str], reserved: Collection[str] = ()) -> Parsed:
    """Parse `formula`. A dot stands for the columns that neither it nor `reserved` has claimed."""
    if (bare := _PACKAGE.sub(r"\1", formula)) != formula:  # as in R's splines::ns(x, 3)
        parse(bare, columns, reserved)  # A function that is unknown here has its own message.
        raise DataError(f"Functions in a formula take no package name. Write {bare!r}.")
    aliases = {name: f"_column{j}_" for j, name in enumerate(columns)}
    names = {alias: name for name, alias in aliases.items()}

    def alias_of(name: str, was_quoted: bool) -> str | None:
        if was_quoted and name not in aliases:
            raise unknown_column(name, columns, "the formula")
        return aliases.get(name)

    text = _FROM_R.sub(lambda name: name[0].replace(".", "_"), replace_names(formula, alias_of))
    try:
        tokens, random = _without_bars(list(tokens_of(text)), names)
        reserved = {*reserved, *(name for term in random for name in term.factor.columns)}
        left, right = _sides(tokens, formula, names, reserved)
    except (SyntaxError, RecursionError) as error:
        reason = _restored(str(error.args[0]), names).rstrip(".")
        raise DataError(
            f"The formula {formula!r} cannot be read: {reason}. Put arithmetic and comparisons "
            "inside I(...), and back-quotes around names with spaces or signs."
        ) from None
    except DataError as error:
        raise DataError(_restored(str(error), names)) from None
    if [len(term) for term in left] != [1]:
        raise DataError(
            f"The left side of {formula!r} must be one column or one expression, such as "
            "I(x < 10). For counts, write cbind(successes, failures)."
        )

    outcome, per_row = left[0][0], {}
    if counts := _arguments(outcome, "cbind", 2):
        outcome, per_row["trials"] = counts[0], f"({counts[0]}) + ({counts[1]})"
    offsets = {term: _arguments(term[0], "offset", 1) for term in right if term and not term[1:]}
    if parts := [f"({each[0]})" for each in offsets.values() if each]:
        per_row["offset"] = ast.unparse(ast.parse(" + ".join(parts)))
    codes = [term for term in right if term and not offsets.get(term)]
    factors = {code: _expression(code, names) for code in {c for term in codes for c in term}}
    terms = [tuple(factors[code] for code in term) for term in codes]
    expressions = {role: _expression(code, names) for role, code in per_row.items()}
    parsed = Parsed(_expression(outcome, names), terms, () in right, expressions, random)
    # I(after > before) ~ before is sound, as the predictors do not determine the outcome.
    if {name for each in factors.values() for name in each.columns} >= {*parsed.outcome.columns}:
        raise DataError(
            f"The outcome's column {parsed.outcome.columns[0]!r} is also a predictor, so it would "
            "predict itself. Remove it from the right side of the formula."
        )
    return parsed


def _without_bars(tokens: list[str], names: Names) -> tuple[list[str], tuple[Random, ...]]:
    """The fixed part of a formula, and its terms such as (1 + x | g)."""
    terms: list[tuple[str, tuple[str, ...]]] = []
    while "|" in tokens:
        tokens, slopes, group = _first_bar(tokens, names)
        terms += [(slopes, columns) for columns in _groupings(group, names)]
    # Beside (1 | a), the groups of a:b are those of b within a, and go by that name.
    groupings, factors = [columns for _, columns in terms], []
    for columns in groupings:
        is_only_one = sum(other[-1] == columns[-1] for other in groupings) == 1
        name = columns[-1] if is_only_one and columns[:-1] in groupings else ":".join(columns)
        factors.append(GroupingFactor(name, columns))
    return tokens, tuple(map(Random, (slopes for slopes, _ in terms), factors))


def _first_bar(tokens: list[str], names: Names) -> tuple[list[str], str, list[str]]:
    """The formula without its first random term, and the two sides of that term."""
    bar = tokens.index("|")
    depths = list(itertools.accumulate((token == "(") - (token == ")") for token in tokens))
    start = max((i for i in range(bar) if depths[i] < 1), default=-1) + 1
    stop = next((i for i in range(bar, len(tokens)) if depths[i] < 1), len(tokens))
    before, slopes, group = tokens[:start], tokens[start + 1 : bar], tokens[bar + 1 : stop]
    is_alone = before[-1:] in (["~"], ["+"]) and tokens[stop + 1 : stop + 2] in ([], ["+"], ["-"])
    if depths[bar] != 1 or stop == len(tokens) or not is_alone or "~" not in before:
        raise DataError(
            "A formula cannot have parts divided by |. Random effects are a term of their own, "
            "in brackets, as in 'y ~ x + (1 + x | group)'."
        )
    if group[:1] == ["|"]:
        raise DataError(
            "Uncorrelated random effects, with ||, are not supported. Write a single |, "
            "and the correlation is estimated."
        )
    if not slopes:
        raise DataError("Random effects need terms before the bar, as in (1 + x | group).")
    Expansion(slopes, (), partial(_checked, names=names)).terms(intercept=True)
    fixed = before[: -1 if before[-1] == "+" else None] + tokens[stop + 1 :]
    return fixed, _restored(" ".join(slopes), names), group


def _groupings(group: list[str], names: Names) -> list[tuple[str, ...]]:
    """The columns of each factor after a bar, where a/b stands for a and a:b."""
    # A group is a category already, so factor(g) and C(g) are g.
    aliases, signs = [_AS_CATEGORY.sub(r"\1", token) for token in group[::2]], group[1::2]
    is_sound = len(aliases) > len(signs) and {*signs} <= {"/", ":"}
    if not (is_sound and all(_checked(alias, names) in names for alias in aliases)):
        raise DataError(
            "After the bar comes one column, as in (1 | group), or nested ones, as in "
            "(1 | school/class). Crossed factors each have a term: (1 | subject) + (1 | item)."
        )
    columns = tuple(names[alias] for alias in aliases)
    return [columns[: i + 1] for i, sign in enumerate([*signs, "/"]) if sign == "/"]


def _sides(
    tokens: list[str], formula: str, names: Names, reserved: Collection[str]
) -> tuple[list[tuple[str, ...]], list[tuple[str, ...]]]:
    if "~" not in tokens[1:] or tokens[0] == "~":
        raise DataError(
            f"The formula {formula!r} has no outcome on its left side, as in 'y ~ age + sex'."
        )
    tilde, factor = tokens.index("~"), partial(_checked, names=names)
    left = Expansion(tokens[:tilde], (), factor).terms(intercept=False)
    claimed = set(_ALIAS.findall(" ".join(tokens[:tilde])))

    def expand() -> list[tuple[str, ...]]:
        dot = [a for a, name in names.items() if name not in reserved and a not in claimed]
        return Expansion(tokens[tilde + 1 :] or ["1"], dot, factor).terms(intercept=True)

    right = expand()
    if "." in tokens:  # A column that a term recodes, or that is an offset, is used already.
        codes = [term[0] for term in right if len(term) == 1]
        used = {match[1] for match in map(_RECODED.match, codes) if match}
        used |= {a for code in codes if code.startswith("offset(") for a in _ALIAS.findall(code)}
        claimed |= used
        right = expand() if used else right
    return left, right


def _checked(token: str, names: Names) -> str:
    """An operand in one spelling, once its columns and functions are known to exist."""
    if token in names:
        return token
    if re.fullmatch(r"[\w.]+", token) and not re.fullmatch(r"[\d.]+", token):
        raise unknown_column(token, names.values(), "the formula")
    tree = syntax_tree(token[1:-1] if token[0] == "{" else token)
    nodes = list(ast.walk(tree))
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    bound = {node.arg for node in nodes if isinstance(node, ast.arg)}  # by a lambda
    for node in nodes:
        match node:
            case ast.Name(id=name) if name in names or name in NAMES or name in bound:
                pass
            case ast.Name(id=name) if node not in called:
                raise unknown_column(name, names.values(), "the formula")
            case ast.Name(id="strata"):
                raise DataError(
                    'Formulas have no strata(). For matched sets, pass loss="conditional", '
                    f'within="{names.get(next(iter(_ALIAS.findall(token)), ""), "set")}".'
                )
            case ast.Name(id="rcs"):
                raise DataError(
                    "Formulas have no function 'rcs'. Did you mean 'ns'? It is the same spline, "
                    "but counts degrees of freedom and not knots: for rcs(x, 4), write ns(x, 3)."
                )
            case ast.Name(id=name) if name not in _ALONE:
                # A name that is merely close, as log is to lag, would fit another model.
                same = {each.lower(): each for each in NAMES} | {"ln": "log"}
                meant = f"np.{name}" if hasattr(np, name) else same.get(name.lower())
                hint = f" Did you mean {meant!r}?" if meant else ""
                raise DataError(
                    f"Formulas have no function {name!r}.{hint} They can call NumPy as np "
                    "and the documented transforms; compute anything else as a column first."
                )
    return ast.unparse(tree)


def _arguments(code: str, function: str, count: int) -> list[str]:
    """The arguments of `code`, if it is a call of `function`."""
    call = ast.parse(code, mode="eval").body if code.startswith(f"{function}(") else None
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
        return []
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    if len(arguments) != count:
        raise DataError(f"{function}() takes {count}, not {len(arguments)}. {_ALONE[function]}")
    return list(map(ast.unparse, arguments))


def _restored(text: str, names: Names) -> str:
    def restore(word: re.Match[str]) -> str:
        name = names.get(word[0], _AS_IN_R.get(word[0], word[0]))
        return name if name.replace(".", "_").isidentifier() else quoted(name)

    return _SHOWN.sub(restore, text)


def _expression(code: str, names: Names) -> Expression:
    if code in names:
        return Expression(names[code], code, {code: names[code]})
    if misplaced := re.search(r"(?<![\w.])(offset|cbind)\(", code):
        raise DataError(_ALONE[misplaced[1]])
    aliases = {alias: names[alias] for alias in _ALIAS.findall(code) if alias in names}
    if not aliases:
        raise DataError(f"{code} in the formula uses no column. To scale a column, write I(2 * x).")
    return Expression(_restored(code, names), code, aliases, needs=needs_of(code, aliases))
