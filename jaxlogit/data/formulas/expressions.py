"""A column or a function of columns, evaluated alike on the fitted rows, chunks and new rows."""

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxlogit.data.complete_rows import CompleteRows, Needs, is_complete
from jaxlogit.data.formulas.conditions import check_sought, sought_values, used_as_text
from jaxlogit.data.formulas.long_integers import LateFloats, are_long, refuse_rounding
from jaxlogit.data.formulas.summaries import Repeated
from jaxlogit.data.formulas.transforms import CATEGORIES, STATEFUL, functions
from jaxlogit.data.frames import (
    as_numbers,
    as_pandas,
    column_of,
    holds_numerals,
    is_missing,
    kind_of,
    require_columns,
)
from jaxlogit.data.levels import LabelCounter, Levels, truth_of
from jaxlogit.errors import DataError
from jaxlogit.runtime.memory import refuse_identifier

GAP_FUNCTIONS = ("isna", "isnull", "notna", "notnull", "is_na", "isnan", "isfinite", "nan_to_num")
_ANY_COUNTS = ("min", "max", "ptp", "unique", "nunique", "any", "all")  # repeats change nothing


class _Text(NamedTuple):
    """How to read a column of labels that an expression computes with."""

    levels: Levels
    dtype: pd.CategoricalDtype | None

    def read(self, column: pd.Series) -> pd.Series:
        codes = self.levels.codes(column)
        if self.dtype is None:
            return pd.Series(np.array(self.levels.labels, object)[codes], column.index, object)
        return pd.Series(pd.Categorical.from_codes(codes, dtype=self.dtype), column.index)


@dataclass(frozen=True, eq=False)
class Expression:
    name: str  # as it is shown
    code: str  # Python, with an alias for each column
    aliases: Mapping[str, str]
    numeric: frozenset[str] = frozenset()  # the columns that held numbers in the fit
    texts: Mapping[str, _Text] = field(default_factory=dict)
    learned: tuple[Any, ...] = ()  # states of transforms, and summaries such as x.mean()
    needs: Needs | None = None  # if it fills or flags gaps; None: a value in every column
    exact: frozenset[str] = frozenset()  # the columns of whole numbers too long for a float

    @classmethod
    def of_column(cls, name: str) -> "Expression":
        return cls(name, "column", {"column": name})

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(self.aliases.values())

    @property
    def required(self) -> Needs:
        return tuple((name,) for name in self.columns) if self.needs is None else self.needs

    @property
    def is_column(self) -> bool:
        return self.code in self.aliases

    @property
    def category_column(self) -> str | None:
        """The column whose values are the labels: x in x, C(x) and lower(x)."""
        if self.is_column:
            return self.aliases[self.code]
        node = ast.parse(self.code, mode="eval").body
        while isinstance(node, ast.Call) and _called(node) in CATEGORIES and node.args:
            is_relabelled = _called(node) == "factor" and len(node.args) + len(node.keywords) > 2
            node = None if is_relabelled else node.args[0]
        return self.aliases.get(node.id) if isinstance(node, ast.Name) else None

    @property
    def is_smooth(self) -> bool:
        return self.code.startswith("s(")

    @property
    def is_elementwise(self) -> bool:
        """Whether its code is sure to compute each row from that row alone."""
        methods = re.findall(r"(np)?\.([A-Za-z_]\w*)", self.code)
        are_ufuncs = all(np_ and isinstance(getattr(np, f, None), np.ufunc) for np_, f in methods)
        return are_ufuncs and not re.search(r"\b(lambda|for|range)\b|[_)]\[", self.code)

    def evaluate(self, frame: pd.DataFrame) -> Any:
        if self.is_column:
            return column_of(frame, self.name)
        return self._run(self.code, self._scope(frame, self.learned))

    def numbers(self, new: Any) -> np.ndarray:
        """Its value in each new row: NaN where a value that it needs is missing."""
        frame = as_pandas(new)
        require_columns(self.columns, frame.columns, self.name)
        values, complete = np.full(len(frame), np.nan), is_complete(frame, self.required)
        if len(rows := frame.loc[complete]):
            found = pd.Series(np.ravel(self.evaluate(rows)), rows.index)
            values[complete] = as_numbers(found, self.name)
        return values

    def learn(self, rows: CompleteRows) -> "Expression":
        """The same expression, with all that depends on other rows fixed from `rows`."""
        if self.is_column:
            return self
        tree = ast.parse(self.code, mode="eval")
        if any(_called(node) == "s" and node is not tree.body for node in ast.walk(tree)):
            raise DataError(
                f"{self.name} computes with s(), which must be a term of its own. "
                "Transform the column inside it, as in s(log(x))."
            )
        numeric = frozenset(c for c in self.columns if kind_of(rows.sample(c)) == "number")
        as_text = {self.aliases[alias] for alias in used_as_text(tree) & self.aliases.keys()}
        numeric -= {name for name in as_text if holds_numerals(rows.sample(name))}
        typed = replace(self, numeric=numeric, texts=self._learn_texts(tree, rows, numeric))
        typed = typed._respelled(rows)._with_exact_differences(rows)
        if not any(_called(node) in STATEFUL for node in ast.walk(tree)):
            # Most expressions summarise nothing, and then a stream need not load whole columns.
            trial = typed._learn_from(rows.first_chunk, None)
            if not trial.learned:
                return trial
        return typed._learn_from(rows.whole(self.columns), rows.frequencies())

    def _learn_texts(
        self, tree: ast.AST, rows: CompleteRows, numeric: frozenset[str]
    ) -> dict[str, _Text]:
        texts = {}
        for alias, name in self.aliases.items():
            sample = rows.sample(name)
            declared = isinstance(sample.dtype, pd.CategoricalDtype)
            is_code = name not in numeric and holds_numerals(sample)
            is_text = is_code or kind_of(sample) == "label"
            if not is_text or _is_handled(tree, alias, by_methods=not declared):
                continue
            counter = LabelCounter(name)
            for chunk in rows.chunks([name]):
                counter.add(column_of(chunk, name).dropna())
            if not is_code:
                counter.refuse_numbers_as_text(rows.dropped(name))
            counter.refuse_non_labels()
            refuse_identifier(
                name, len(counter.counts), np.inf, "Compute the term as a column first."
            )
            counter.refuse_near_duplicates()
            levels = counter.levels()
            dtype = pd.CategoricalDtype(levels.labels, sample.cat.ordered) if declared else None
            texts[name] = _Text(levels, dtype)
        return texts

    def _respelled(self, rows: CompleteRows) -> "Expression":
        """Make smoke == "yes" hold for every spelling of yes, and kids == 1 for the text "1"."""
        tree = ast.parse(re.sub(r"(?<=[=!]= )(TRUE|FALSE)\b", lambda m: m[0].title(), self.code))
        for alias, sought in sought_values(tree):
            name = self.aliases.get(alias, "")
            if text := self.texts.get(name):
                if (code := text.levels.position(sought.value)) is None:
                    check_sought(self.name, name, sought.value, text.levels.labels)
                else:
                    sought.value = text.levels.labels[code]
            elif name in self.numeric and isinstance(sought.value, str):
                raise DataError(
                    f"{self.name} looks for the text {sought.value!r} in {name!r}, which holds "
                    f"numbers such as {rows.sample(name).iloc[0]}. Write a number, without quotes."
                )
        return replace(self, code=ast.unparse(tree))

    def _with_exact_differences(self, rows: CompleteRows) -> "Expression":
        """As floats, times in nanoseconds would lose their last digits before t - t0 is taken."""
        exact = frozenset(name for name in self.numeric if are_long(rows.sample(name)))
        if not exact or self.category_column:
            return self
        late = LateFloats({alias for alias, name in self.aliases.items() if name in exact})
        tree = late.visit(ast.parse(self.code, mode="eval"))
        for name in sorted(self.aliases[alias] for alias in late.rounded):
            refuse_rounding(name, rows.sample(name))
        return replace(self, code=ast.unparse(tree), exact=exact)

    def _learn_from(self, frame: pd.DataFrame, counts: np.ndarray | None) -> "Expression":
        if counts is not None:
            frame = frame.loc[counts > 0].reset_index(drop=True)
            counts = counts[counts > 0]
        learner = _Learner(self, frame, counts)
        code = ast.unparse(learner.visit(ast.parse(self.code, mode="eval")))
        return replace(self, code=code, learned=tuple(learner.learned))

    def _scope(self, frame: pd.DataFrame, learned: Any) -> dict[str, Any]:
        scope = functions(re.findall(r"\w+", self.code))
        scope |= {"_learned": learned, "_countable": _countable}
        for alias, name in self.aliases.items():
            column = column_of(frame, name)
            if self.needs is not None and (gaps := is_missing(column)).any():
                # By position, since labels in the index may repeat.
                present = self._read(name, column.loc[~gaps]).set_axis(np.flatnonzero(~gaps))
                scope[alias] = present.reindex(range(len(frame))).set_axis(frame.index)
            else:
                scope[alias] = self._read(name, column)
        return scope

    def _read(self, name: str, column: pd.Series) -> pd.Series:
        if name in self.texts:
            return self.texts[name].read(column)
        if name == self.category_column:
            return column
        if name not in self.numeric:
            has_text_method = ".str." in self.code or ".astype(" in self.code
            if has_text_method and column.dtype.kind in "iuf" and len(column):
                raise DataError(
                    f"{self.name} was fitted to text, but {name!r} now holds numbers, which have "
                    f"lost their spelling. Give it as text, as read_table does with text={name!r}."
                )
            return column
        if name in self.exact and are_long(column):
            return pd.Series(list(map(int, column)), column.index, object)
        values = as_numbers(column, f"Column {name!r}") if len(column) else np.empty(0)
        # Integers would overflow silently in year**6, and exp(flag) would be float16.
        is_condition = any(sign in self.code for sign in "&|~") or re.fullmatch(
            r"I\(\w+\)", self.code
        )
        if not (values.dtype.kind == "b" and is_condition):
            values = values.astype(np.float64, copy=False)
        return pd.Series(values, column.index, copy=False)

    def _run(self, code: str, scope: dict[str, Any]) -> Any:
        try:
            with np.errstate(all="ignore"):  # a result that is not finite gets its own message
                return eval(_compiled(code), scope)
        except DataError:
            raise
        except Exception as error:  # the formula's own code can raise anything
            raise DataError(
                f"{self.name} cannot be computed. {type(error).__name__}: {error}"
            ) from error


def needs_of(code: str, aliases: Mapping[str, str]) -> Needs | None:
    """The values that a row needs, if the code fills or flags gaps: x.fillna(z) needs x or z."""
    if not any(word in code for word in (*GAP_FUNCTIONS, "fillna")):
        return None
    flagged: set[tuple[str, ...]] = set()

    def needs(node: ast.AST) -> set[tuple[str, ...]]:
        if isinstance(node, ast.Name):
            return {(aliases[node.id],)} if node.id in aliases else set()
        parts = [needs(child) for child in ast.iter_child_nodes(node)]
        name = getattr(getattr(node, "func", None), "attr", _called(node))
        if name == "fillna":
            fillers = set().union(*parts[1:]) - parts[0]
            return {own + filler for own in parts[0] for filler in fillers}
        if name in GAP_FUNCTIONS:
            flagged.update(*parts)
        return set().union(*parts)

    return tuple(sorted(needs(ast.parse(code, mode="eval")) - flagged))


class _Learner(ast.NodeTransformer):
    """Rewrites an expression so that it no longer looks at rows other than its own."""

    def __init__(self, expression: Expression, frame: pd.DataFrame, counts: Any) -> None:
        self.expression, self.n_rows = expression, len(frame)
        self.learned: list[Any] = []
        self.scope = expression._scope(frame, self.learned) | {"_counts": counts}

    def _value(self, node: Any) -> Any:
        value = self.expression._run(ast.unparse(node), self.scope)
        return getattr(value, "__wrapped__", value)  # formulaic's proxies pass for scalars

    def _remembered(self, value: Any) -> ast.expr:
        self.learned.append(value)
        return ast.parse(f"_learned[{len(self.learned) - 1}]", mode="eval").body

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if ast.unparse(node.func) in ("ifelse", "np.where") and node.args:
            node.args[0] = self._as_condition(node.args[0])
        if _called(node) in STATEFUL:
            node.keywords.append(ast.keyword("_state", self._remembered({})))
            counts = ast.keyword("_counts", ast.Name("_counts"))
            self._value(ast.Call(node.func, node.args, [*node.keywords, counts]))
            return node
        if not any(_is_name(each, self.expression.aliases) for each in ast.walk(node)):
            return node
        value = self._value(node)
        is_short = isinstance(value, (np.ndarray, pd.Series)) and value.shape[:1] != (self.n_rows,)
        if not (is_short or pd.api.types.is_scalar(value)):
            return node
        return self._remembered(value if self.scope["_counts"] is None else self._weighted(node))

    def _weighted(self, call: ast.Call) -> Any:
        """The summary that `call` makes, of the rows repeated as their frequency weights say."""
        name = getattr(call.func, "attr", _called(call)).removeprefix("nan").replace("len", "count")
        if name in _ANY_COUNTS:
            return self._value(call)
        is_method = isinstance(call.func, ast.Attribute) and not _is_name(call.func.value, ["np"])
        owner: Any = getattr(call.func, "value", None)
        values, *args = (self._value(each) for each in ([owner] if is_method else []) + call.args)
        options = {str(each.arg): self._value(each.value) for each in call.keywords}
        if is_method and isinstance(values, pd.Series) and name in ("std", "var"):
            options.setdefault("ddof", 1)
        rows = values.index if isinstance(values, pd.Series) else slice(None)
        try:
            return getattr(Repeated(values, self.scope["_counts"][rows]), name)(*args, **options)
        except (AttributeError, IndexError, TypeError, ValueError):
            raise DataError(
                f"In {self.expression.name}, {name}() cannot count the rows by their freq_weights. "
                "Compute that value first, and write it into the formula."
            ) from None

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.op, (ast.BitAnd, ast.BitOr)):
            node.left, node.right = self._as_condition(node.left), self._as_condition(node.right)
        elif not isinstance(node.left, ast.Constant):
            node.left = _as_count(node.left)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.op, ast.USub):
            node.operand = _as_count(node.operand)
        elif isinstance(node.op, ast.Invert):
            node.operand = self._as_condition(node.operand)
        return node

    def _as_condition(self, node: ast.expr) -> ast.expr:
        """A column of TRUE and FALSE is text, and to NumPy the text "FALSE" is true."""
        name = self.expression.aliases.get(node.id, "") if isinstance(node, ast.Name) else ""
        if name in self.expression.numeric:
            return ast.Compare(node, [ast.NotEq()], [ast.Constant(0)])
        if (text := self.expression.texts.get(name)) is None:
            return node
        truths = {truth_of(label): label for label in text.levels.labels}
        if None in truths:
            raise DataError(
                f"{self.expression.name} uses {name!r} as true or false, but it holds "
                f"{truths[None]!r}. Compare it with a label, as in {name} == {truths[None]!r}."
            )
        return ast.Compare(node, [ast.Eq()], [ast.Constant(truths.get(True, "true"))])

    def visit_Lambda(self, node: ast.Lambda) -> ast.expr:
        return node  # its body has no value until it is called


def _as_count(node: ast.expr) -> ast.expr:
    return ast.Call(ast.Name("_countable", ast.Load()), [node], [])


def _countable(value: Any) -> Any:
    """Booleans as numbers: to pandas, True + True is True and -True is False."""
    return value.astype(np.float64) if getattr(value, "dtype", None) == np.bool_ else value


@lru_cache(maxsize=256)
def _compiled(code: str) -> Any:
    return compile(code, "<formula>", "eval")


def _called(node: ast.AST) -> str:
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else ""


def _is_name(node: ast.AST, names: Any) -> bool:
    return isinstance(node, ast.Name) and node.id in names


def _is_handled(tree: ast.AST, alias: str, by_methods: bool) -> bool:
    """Whether each use says how to read the text, as C(x), lower(x) and x.str.len() do."""
    return all(
        _called(node) in (*CATEGORIES, "is_na")
        or (isinstance(node, ast.Attribute) and node.attr in GAP_FUNCTIONS)
        or (by_methods and isinstance(node, ast.Attribute) and node.attr in ("str", "astype"))
        for node in ast.walk(tree)
        if any(_is_name(child, [alias]) for child in ast.iter_child_nodes(node))
    )
