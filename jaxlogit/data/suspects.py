"""Likely causes of an error that lie in the table: a stray header, a typo, or a pure level."""

from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.data.blocks import Dataset
from jaxlogit.data.chunks import is_sparse, weights_of
from jaxlogit.data.formulas.design import FormulaDesign
from jaxlogit.data.formulas.factors import CategoryFactor
from jaxlogit.data.frames import column_of, kind_of
from jaxlogit.data.further import main_design
from jaxlogit.data.levels import plain
from jaxlogit.data.outcome import RARE, mistyped_label
from jaxlogit.errors import DataError
from jaxlogit.files.numerals import is_number
from jaxlogit.names import listing

_ROWS_SEARCHED, _TERMS_SEARCHED = 1000, 200


def header_among_rows(frame: pd.DataFrame) -> str:
    """A sentence if the first row is all text of its own, over numbers or repeated labels."""
    if len(frame) < 4:
        return ""
    top = frame.head(_ROWS_SEARCHED)
    cells = {j: cell for j, cell in enumerate(top.iloc[0]) if pd.notna(cell) is True}
    if len(cells) < 2 or not all(isinstance(c, str) and not is_number(c) for c in cells.values()):
        return ""
    stands_out = 0
    for j, cell in cells.items():
        below = top.iloc[1:, j].dropna().astype(str)
        if (below == cell).any():
            return ""
        numbers = sum(bool(is_number(each)) for each in below)
        stands_out += 2 * numbers > len(below) or 4 * below.nunique() <= len(below)
    if 2 * stands_out < len(cells):
        return ""
    return (
        f"Row {frame.index[0]} ({listing(list(cells.values()), limit=3)}) looks like a header and "
        "not like data. Delete it if it is a second header row. If it holds the column names, "
        "delete the title above it."
    )


def with_likely_cause(error: DataError, frame: pd.DataFrame) -> DataError:
    """The error, but with a stray header row in place of its remedy, if the table has one."""
    cause = header_among_rows(frame)
    return DataError(f"{str(error).partition('. ')[0].rstrip('.')}. {cause}") if cause else error


def cause_of_separation(dataset: Dataset, terms: list[str]) -> str:
    """A fault in the table that would explain these diverging terms, as a sentence, or ""."""
    frame = dataset.frame
    if frame is None:
        return ""
    if cause := header_among_rows(frame):
        return cause
    for name in (*dataset.design.levels, dataset.outcome.name):
        if name in frame.columns and kind_of(column := column_of(frame, name)) == "label":
            counts = column.value_counts().to_dict()
            # A rare reference level makes every other level diverge.
            suspects = {
                label: n
                for label, n in counts.items()
                if n > RARE or "Intercept" in terms or any(str(label) in term for term in terms)
            }
            if cause := mistyped_label(name, suspects):
                return cause
    return ""


def separating_values(dataset: Dataset, terms: list[str]) -> str:
    """The levels, cells or cut-offs that alone explain these diverging terms, as a sentence."""
    design, outcome = main_design(dataset.design), dataset.outcome
    if not isinstance(dataset.blocks, tuple) or outcome.is_number:
        return ""
    block = dataset.blocks[0]
    if outcome.multiclass:
        counts = block.y[:, None] == np.arange(len(outcome.labels))
    else:
        trials = next((each for each in (block.trials, block.size) if each is not None), 1)
        counts = np.column_stack([trials - block.y, block.y])
    counts = counts * (weights_of(block) > 0)[:, None]
    used = counts.any(axis=1)
    diverging = {*terms, *(term.partition(":")[2] for term in terms if outcome.multiclass)}
    involved = [t for t, js in design.terms.items() if diverging & {design.names[j] for j in js}]
    causes: list[str] = []
    for term in involved[:_TERMS_SEARCHED]:
        if causes and len(design.parts[term]) > 1:  # A pure level makes each of its cells pure.
            break
        if (values := _values_of(dataset, term)) is None:
            continue
        x = values.loc[used]
        if all(column.dtype.kind == "O" or column.nunique() == 2 for _, column in x.items()):
            causes += _pure_cells(x, counts[used], dataset, terms)
        elif x.shape[1] == 1 and not outcome.multiclass:
            causes += _cut_off(x.iloc[:, 0], counts[used])
    more = f"; and {len(causes) - 3:,} more" * (len(causes) > 3)
    return f"Here {'; '.join(causes[:3])}{more}. " if causes else ""


def _values_of(dataset: Dataset, term: str) -> pd.DataFrame | None:
    """A column for each factor of the term, unless one of them is a basis."""
    design, columns = main_design(dataset.design), {}
    if not isinstance(design, FormulaDesign):
        X = next(iter(dataset.blocks)).X[:, [design.terms[term][0] - design.intercept]]
        return pd.DataFrame({term: (X.toarray() if is_sparse(X) else np.asarray(X))[:, 0]})
    frame: Any = dataset.frame
    for factor in design.factors:
        if factor.expression.name in design.parts[term]:
            values: Any = factor.values(frame)
            if isinstance(factor, CategoryFactor):
                name = factor.expression.category_column or factor.expression.name
                columns[name] = pd.Series(
                    np.array(factor.levels.labels, object)[values], dtype=object
                )
            elif len(values) == 1:
                columns[factor.expression.name] = pd.Series(values[0])
            else:
                return None
    return pd.DataFrame(columns)


def _pure_cells(
    x: pd.DataFrame, counts: np.ndarray, dataset: Dataset, terms: list[str]
) -> list[str]:
    labels, causes = dataset.outcome.labels, []
    unit = "trial" if dataset.has_trials else "row"
    groups: Any = pd.DataFrame(counts, x.index).groupby([x[name] for name in x], sort=False).sum()
    for key, seen in zip(groups.index, groups.to_numpy(), strict=True):
        pairs = zip(x.columns, key if isinstance(key, tuple) else [key], strict=True)
        cell = " with ".join(f"{name} {plain(value)!r}" for name, value in pairs)
        size = f"{seen.sum():,.0f} {unit}{'s' * int(seen.sum() > 1)}"
        if not dataset.outcome.multiclass:
            _, n_events = seen
            events = f"{n_events:,.0f} event{'s' * int(n_events != 1)}"
            causes += [] if seen.all() else [f"{cell} has {events} in {size}"]
        elif np.count_nonzero(seen) == 1:
            causes.append(f"{cell} has only {labels[seen.argmax()]!r} in {size}")
        elif not seen.all() and not {*terms} & {*dataset.design.names}:  # slopes by class
            causes.append(f"{cell} has no {labels[seen.argmin()]!r} in {size}")
    return causes


def _cut_off(x: pd.Series, counts: np.ndarray) -> list[str]:
    others, events = (x.to_numpy()[column > 0] for column in counts.T)
    for sign, beyond, short in ((1, "more", "less"), (-1, "less", "more")):
        if len(others) and (a := np.min(sign * events)) >= (b := np.max(sign * others)):
            return [
                f"{x.name} is {sign * a:g} or {beyond} in every event, "
                f"and {sign * b:g} or {short} in every other row"
            ]
    return []
