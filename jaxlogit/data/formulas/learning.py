"""The outcome and the design of a formula, learned from a table in memory or on disk."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxlogit.data.blocks import Block, GroupingFactor
from jaxlogit.data.complete_rows import CompleteRows, MemoryTable, Table
from jaxlogit.data.formulas.design import FormulaDesign, learn_design
from jaxlogit.data.formulas.expressions import Expression
from jaxlogit.data.formulas.factors import evaluate, learn_expression
from jaxlogit.data.formulas.parsing import Parsed, parse
from jaxlogit.data.frames import column_of, kind_of, require_columns
from jaxlogit.data.further import Further
from jaxlogit.data.levels import refuse_text_among
from jaxlogit.data.responses import Request, Response, Values, learn_response
from jaxlogit.errors import DataError


class RandomTerm(NamedTuple):
    factor: GroupingFactor
    design: FormulaDesign  # of its effects

    @property
    def has_slopes(self) -> bool:
        return self.design.names != ("Intercept",)


@dataclass(frozen=True)
class _PerRow:
    """Where the outcome and the per-row arguments come from."""

    outcome: Expression
    named: Mapping[str, str]
    given: Values  # only beside a frame in memory, which is one chunk
    computed: tuple[tuple[str, Expression], ...] = ()  # cbind() and offset()

    @property
    def columns(self) -> list[str]:
        computed = (name for _, each in self.computed for name in each.columns)
        return [*self.outcome.columns, *self.named.values(), *computed]

    def values(self, chunk: pd.DataFrame) -> Values:
        named = {role: column_of(chunk, name) for role, name in self.named.items()}
        computed = {role: evaluate(each, chunk).first for role, each in self.computed}
        return {"y": evaluate(self.outcome, chunk).first, **named, **computed, **self.given}


@dataclass(frozen=True)
class FormulaBlocks:
    """One block for each chunk with a complete row, built afresh on each pass."""

    rows: CompleteRows
    design: FormulaDesign
    response: Response
    per_row: _PerRow
    further: tuple[Further, ...] = ()

    def __len__(self) -> int:
        return len(self.rows.chunk_sizes)

    def __iter__(self) -> Iterator[Block]:
        for chunk in self.rows.chunks([*self.design.columns, *self.per_row.columns]):
            yield self.response.block(self.design.build(chunk), self.per_row.values(chunk))


def _refuse_dropped_text(
    rows: CompleteRows, outcome: Expression, request: Request, given: Values
) -> None:
    """Where numbers are needed but came as text, the cause may lie in an incomplete row."""
    sources = {
        role: value for role, value in request.per_row.items() if role not in ("cluster", "within")
    }
    if "trials" in sources and outcome.is_column:
        sources["the outcome"] = outcome.name
    for role, source in sources.items():
        if isinstance(source, str):
            if _is_text(rows.sample(source)):
                refuse_text_among(rows.dropped(source), f"Column {source!r}")
        elif role in given and _is_text(given[role].loc[rows.kept]):
            refuse_text_among([given[role]], role)


def _is_text(values: pd.Series) -> bool:
    is_categorical = isinstance(values.dtype, pd.CategoricalDtype)
    return kind_of(values.astype(object) if is_categorical else values) == "label"


def _frequencies(rows: CompleteRows, request: Request, given: Values) -> np.ndarray | None:
    name = request.per_row["freq_weights"]
    values = {"freq_weights": column_of(rows.whole([name]), name)} if isinstance(name, str) else {}
    counts = request.weights({**given, **values})
    return counts if np.any(counts) else None


def learn_formula(
    formula: str,
    table: Table,
    intercept: bool,
    request: Request,
    given: Values,
    also_required: Sequence[str],
) -> tuple[FormulaBlocks, tuple[RandomTerm, ...]]:
    """`given` holds the per-row arguments that are not columns, for all of the table's rows."""
    named = {role: value for role, value in request.per_row.items() if isinstance(value, str)}
    for role, name in named.items():
        require_columns([name], table.columns, role)
    require_columns(also_required, table.columns, "this fit")
    reserved = [*named.values(), *also_required]
    parsed = parse(formula, table.columns, {*reserved, *table.row_names})
    others: dict[str | int, Parsed] = {  # by a predictor's name, or a random term's number
        name: _right_side(text, name, formula, table, reserved)
        for name, text in request.further
        if text is not None
    }
    if parsed.random:
        if not request.may_be_random:
            raise DataError(
                "Random effects work only in jl.fit, with the logistic, probit or cloglog loss, "
                "or your own binary likelihood of z and y alone, and with no bounds. "
                "Pass cluster=, or add the group as a term."
            )
        for k, term in enumerate(parsed.random):
            others[k] = _right_side(term.slopes, "the random term", formula, table, reserved)
        reserved += [name for term in parsed.random for name in term.factor.columns]
    if twice := parsed.per_row.keys() & request.per_row.keys():
        role = min(twice)
        raise DataError(f"The formula gives the {role} already, so leave out {role}=.")
    sources = {role: each.name if each.is_column else each for role, each in parsed.per_row.items()}
    named |= {role: source for role, source in sources.items() if isinstance(source, str)}
    request = replace(request, per_row={**request.per_row, **sources})
    used = [parsed.outcome, *itertools.chain(*parsed.terms), *parsed.per_row.values()]
    used += [factor for other in others.values() for term in other.terms for factor in term]
    columns = [*(name for each in used for name in each.columns), *reserved]
    needs = (*(need for each in used for need in each.required), *zip(reserved))
    rows = CompleteRows(table, list(dict.fromkeys(columns)), needs)
    if rows.kept is not None:
        _refuse_dropped_text(rows, parsed.outcome, request, given)
        given = {role: values.loc[rows.kept] for role, values in given.items()}
    if request.weight_kind == "frequency":
        rows.frequencies = cache(partial(_frequencies, rows, request, given))

    outcome, sample = learn_expression(parsed.outcome, rows)
    if len(sample.columns) != 1:
        raise DataError(f"The outcome {outcome.name} must be one column.")
    if sample.category and request.is_ordered and request.levels is None:
        request = replace(request, levels=sample.category.levels)
    computed = {}
    for role in sources.keys() - named.keys():
        computed[role], values = learn_expression(parsed.per_row[role], rows)
        if len(values.columns) != 1:
            raise DataError(f"The {role} {computed[role].name} must be one column.")
    per_row = _PerRow(outcome, named, given, tuple(computed.items()))
    chunks = map(per_row.values, rows.chunks(per_row.columns))
    response = learn_response(chunks, outcome.name, request, sample.category is not None)
    intercept = intercept and parsed.intercept
    sparse = request.may_be_sparse and not others and len(rows.chunk_sizes) == 1
    design = learn_design(parsed.terms, intercept, rows, response.n_observations, sparse=sparse)
    if isinstance(table, MemoryTable):
        table.warn_of_row_numbers(formula, design.columns)
    if "offset" in computed:
        design = replace(design, offset=computed["offset"])
    n = response.n_observations
    designs = {
        k: learn_design(other.terms, other.intercept, rows, n) for k, other in others.items()
    }
    further = tuple(
        Further.predictor(name, designs[name]) if name in designs else Further((name,))
        for name, _ in request.further
    )
    random = tuple(RandomTerm(term.factor, designs[k]) for k, term in enumerate(parsed.random))
    return FormulaBlocks(rows, design, response, per_row, further), random


def _right_side(
    text: str, name: str, formula: str, table: Table, reserved: Sequence[str]
) -> Parsed:
    outcome, terms = formula.rpartition("~")[0], text.strip().removeprefix("~")
    parsed = parse(f"{outcome} ~ {terms}", table.columns, {*reserved, *table.row_names})
    if parsed.random or "offset" in parsed.per_row:
        raise DataError(f"The formula of {name} can have no offset and no random term.")
    return parsed
