"""Text and categories: which labels a column has, which are one, and which are a mistake."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.data.frames import first_row, not_finite
from jaxlogit.errors import DataError, warn
from jaxlogit.files.gaps import UNSAVED_FORMULA
from jaxlogit.files.numerals import Numeral, are_well_filled
from jaxlogit.names import listing, nearest, quoted
from jaxlogit.runtime.memory import MAX_LEVELS

_TRUTH = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}
_ACCOUNTANTS_MINUS = r"\([\d.,]+[.,]\d+\)|[\d.,]+[.,]\d+-"
_LOOKS_NUMERIC = re.compile(
    rf"\s*[-+−]?[$€£]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)?\s*%?\s*|{_ACCOUNTANTS_MINUS}"
)
# No number may follow the unit, as one does in "5 to 9" and "1 May 2020". "4th" is a rank.
_WITH_UNIT = re.compile(
    r"\s*[-+−]?[.,]?\d[\d.,]*\s*(?!th\b)((?:/?[^\W\d_]|[°$€£¥])(?:\S|\s(?!\d))*)"
)
_FEW_WITH_UNIT = 10
_NON_LABELS = {"", "#value!", "#div/0!", "#ref!", "#name?", "#num!", "#null!", "#n/a"}
_NON_LABELS |= {"#spill!", "#calc!", "#error!"}


def _folded(label: Any) -> str:
    return str(label).strip().casefold()


def truth_of(label: Any) -> bool | None:
    """What a spelling of yes, no, true or false means. None for any other label."""
    return _TRUTH.get(_folded(label))


def plain(label: Any) -> Any:
    """A Python value. 2.0 is 2, so that a gap in a column of integers renames no level."""
    if isinstance(label, Numeral):
        return str(label)
    if isinstance(label, np.generic):
        label = label.item()
    if isinstance(label, Decimal):
        is_whole = label.is_finite() and label == int(label)
        # With more digits than a float has, two decimals could become one level.
        is_short = not label.is_finite() or Decimal(repr(float(label))) == label
        label = int(label) if is_whole else float(label) if is_short else str(label)
    return int(label) if isinstance(label, float) and label.is_integer() else label


def _distinct(values: pd.Series, name: str) -> tuple[np.ndarray, list[Any]]:
    """Each row's code, and the labels in order of appearance."""
    try:
        codes, uniques = values.factorize()
    except (TypeError, NotImplementedError) as error:
        raise DataError(f"{name!r} must hold one number or label in each row: {error}") from error
    labels = [plain(label) for label in uniques.tolist()]
    if len(codes) and codes.min() < 0:
        raise not_finite(repr(name), np.nan, values.index[codes < 0])
    for code, label in enumerate(labels):
        if isinstance(label, float) and not math.isfinite(label):
            raise not_finite(repr(name), label, values.index[codes == code])
        if isinstance(label, complex):
            raise DataError(f"{name!r} holds complex numbers, which cannot be labels.")
    return codes, labels


@dataclass(frozen=True)
class Levels:
    """The labels of a category in order, and the code of any spelling of them."""

    name: str
    labels: tuple[Any, ...]
    spelling: Callable[[Any], Any] = plain  # equal for the spellings of one label

    @cached_property
    def _positions(self) -> dict[Any, int]:
        return {self.spelling(label): code for code, label in enumerate(self.labels)}

    def position(self, label: Any) -> int | None:
        position = self._positions.get(self.spelling(label))
        return self._by_value(label) if position is None else position

    def _by_value(self, label: Any) -> int | None:
        """One file holds the level 2 as a number, and another, which also has 3+, as text."""
        value = _value_of(label)
        if value is None:
            return None
        found = [code for code, level in enumerate(self.labels) if _value_of(level) == value]
        if len(found) > 1:
            raise DataError(
                f"{self.name!r} is {label!r}, which could be any of the levels "
                f"{listing([self.labels[code] for code in found])}. Give it as text, as "
                f"read_table does with text={self.name!r}."
            )
        both_text = found and isinstance(label, str) and isinstance(self.labels[found[0]], str)
        return None if not found or (both_text and value % 1) else found[0]  # 250.10 is not 250.1

    def codes(self, values: pd.Series) -> np.ndarray:
        codes, seen = _distinct(values, self.name)
        positions = [self.position(label) for label in seen]
        if None in positions:
            unseen = positions.index(None)
            raise DataError(
                f"{self.name!r} is {seen[unseen]!r} in row "
                f"{first_row(values, codes == unseen)}, a level that the model has not seen. "
                f"Its levels are {listing(self.labels)}.{nearest(seen[unseen], self.labels)}",
                values.index[np.array([each is None for each in positions])[codes]],
            )
        found = np.array(positions, dtype=np.intp)
        warn_of_lost_zeros(self.name, seen, [self.labels[position] for position in found])
        return found[codes]


def warn_of_lost_zeros(name: str, labels: Sequence[Any], matches: Sequence[Any]) -> None:
    """The number 250.1 matches the text "250.1", but a file may have spelled it 250.10."""
    for label, match in zip(labels, matches, strict=True):
        if isinstance(label, float) and label % 1 and isinstance(match, str):
            warn(
                f"{name!r} was fitted as text, but now holds numbers, which have lost any final "
                f"zeros. Took {label} as {match!r}, though it may have been '{match}0'. Give the "
                f"column as text, as read_table does with text={name!r}."
            )
            return


def _value_of(label: Any) -> Decimal | None:
    is_plain = re.fullmatch(r"[-+]?\d{1,25}(\.\d*)?", str(label))
    return Decimal(str(label)) if is_plain else None


def _spelling_among_truths(label: Any) -> Any:
    return _TRUTH.get(_folded(label), ("other", label))


def _spelling_among_others(label: Any) -> Any:
    # Among other labels, "N" and "n" need not mean no.
    is_word = isinstance(label, str) and _folded(label) in ("yes", "no", "true", "false")
    return _folded(label) if is_word else label


class LabelCounter:
    """The labels of one column, counted over any number of chunks."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.counts: dict[Any, int] = {}
        self.first_rows: dict[Any, Any] = {}
        self.declared: dict[Any, None] = {}  # a categorical's own levels, in its order
        self.is_ordered = False

    def add(self, values: pd.Series) -> None:
        if len(self.counts) > MAX_LEVELS:
            return  # it will be refused, and counting on could exhaust memory
        if isinstance(values.dtype, pd.CategoricalDtype):
            self.is_ordered = bool(values.cat.ordered)
            self.declared.update(dict.fromkeys(map(plain, values.cat.categories.tolist())))
        codes, labels = _distinct(values, self.name)
        # Codes come in order of appearance, so their running maximum steps at each first row.
        firsts = np.searchsorted(np.maximum.accumulate(codes), np.arange(len(labels)))
        rows = values.index.take(firsts).tolist()
        for label, count, row in zip(labels, np.bincount(codes).tolist(), rows, strict=True):
            self.counts[label] = self.counts.get(label, 0) + count
            self.first_rows.setdefault(label, row)

    def levels(self) -> Levels:
        """The labels in use: sorted, or in a categorical's order, with yes and no spelled once."""
        refuse_mixed_types(self.counts, f"Column {self.name!r}")
        only_truths = all(truth_of(label) is not None for label in self.counts)
        spelling = _spelling_among_truths if only_truths else _spelling_among_others
        if self.declared:
            ordered = [label for label in self.declared if label in self.counts]
        else:
            ordered = _sorted(self.counts)
        labels = []
        for spellings in _grouped(ordered, spelling):
            commonest = max(spellings, key=self.counts.__getitem__)
            is_truth = isinstance(commonest, str) and truth_of(commonest) is not None
            strip = is_truth and spelling(commonest.strip()) == spelling(commonest)
            labels.append(commonest.strip() if strip else commonest)
        if not self.declared:
            # Sorted as text, "Yes" would come before "no".
            labels = sorted(labels, key=spelling) if only_truths else _sorted(labels)
        return Levels(self.name, tuple(labels), spelling)

    def refuse_numbers_as_text(self, dropped: Iterable[pd.Series] = ()) -> None:
        """Refuse a measurement held as text: stray cells or units must not make a category.

        `dropped` has the column's cells in incomplete rows, which may be what made it text.
        """
        if self.declared:
            return
        stray = {label: row for label, row in self.first_rows.items() if not _looks_numeric(label)}
        words = {label: self.counts[label] for label in stray}
        numbers = {label: count for label, count in self.counts.items() if label not in stray}
        as_category = f"If it is a category, write C({quoted(self.name)}) or make it a Categorical."
        if with_unit := _with_shared_unit(stray, len(numbers)):
            others = {label: n for label, n in words.items() if label not in with_unit}
            if not are_well_filled(numbers | {k: words[k] for k in with_unit}, others):
                raise DataError(
                    f"Column {self.name!r} holds numbers with a unit, such as {with_unit[0]!r} in "
                    f"row {stray[with_unit[0]]}. Remove the unit and convert it to numbers. "
                    f"{as_category}"
                )
        mostly_words = len(words) >= len(numbers) and sum(words.values()) >= sum(numbers.values())
        # Text that only incomplete rows have is no level: it is why the numbers came as text.
        stray = stray or _text_among(dropped)
        if mostly_words or (bool(words) == bool(stray) and are_well_filled(numbers, words)):
            return
        if stray:
            raise DataError(
                f"Column {self.name!r} is mostly numbers, but has the text {_cells(stray)}. "
                f"Correct or empty such cells. {as_category}"
            )
        texts = {label: row for label, row in self.first_rows.items() if isinstance(label, str)}
        if percentages := {label: row for label, row in texts.items() if label.endswith("%")}:
            raise DataError(
                f"Column {self.name!r} has percentages that could mean 33 or 0.33, such as "
                f"{_cells(percentages)}. Write every cell as a plain number. {as_category}"
            )
        if negatives := {k: row for k, row in texts.items() if re.fullmatch(_ACCOUNTANTS_MINUS, k)}:
            raise DataError(
                f"Column {self.name!r} has numbers in brackets or before a minus sign, such as "
                f"{_cells(negatives)}. Write a negative number as -1.5. {as_category}"
            )
        label, row = next(iter(texts.items()))
        raise DataError(
            f"Column {self.name!r} holds numbers stored as text, such as {label!r} in row {row}. "
            f"Convert it, as with pandas.to_numeric. {as_category}"
        )

    def refuse_non_labels(self) -> None:
        """Refuse cells that stand for no value, which would otherwise be a level."""
        if wrong := {label: row for label, row in self.first_rows.items() if is_non_label(label)}:
            raise non_labels(f"Column {self.name!r}", wrong)

    def refuse_near_duplicates(self) -> None:
        """Refuse to guess: "Male" is probably "male", but the genotype "Aa" is not "AA"."""
        if self.declared:
            return
        if shown := near_duplicates(self.levels().labels):
            name = quoted(self.name)
            raise DataError(
                f"Column {self.name!r} has labels that differ only in letter case or surrounding "
                f"spaces: {shown}. To merge them, write lower({name}) in the formula. "
                f"To keep them apart, write C({name}) or make the column a pandas Categorical."
            )
        texts = [label for label in self.counts if isinstance(label, str)]
        for group in _grouped(texts, lambda text: _folded(text).rstrip(".,;:") or text):
            if len(set(map(_folded, group))) > 1:
                raise DataError(
                    f"Column {self.name!r} has labels that differ only in final punctuation: "
                    f"{_cells({label: self.first_rows[label] for label in group})}. Correct the "
                    f"one that is mistyped. To keep them apart, write C({quoted(self.name)})."
                )


def near_duplicates(labels: Iterable[Any]) -> str:
    """The labels that differ only in letter case or surrounding spaces, for a message."""
    texts = [label for label in labels if isinstance(label, str)]
    if len(set(map(_folded, texts))) == len(texts):
        return ""
    clashes = [group for group in _grouped(texts, _folded) if len(group) > 1]
    return listing(clashes, lambda group: " and ".join(map(repr, group)), limit=4)


def refuse_mixed_types(labels: Collection[Any], what: str) -> None:
    """Joined tables can hold one label as the number 7 and as the text "7"."""
    if others := [label for label in labels if not isinstance(label, str)]:
        texts = {label for label in labels if isinstance(label, str)}
        for label in (plain(label) for label in others if str(plain(label)) in texts):
            raise DataError(
                f"{what} holds both {label!r} and the text {str(label)!r}. Give it one type "
                "throughout: in each file, read_table's text= keeps a column as text."
            )


def is_non_label(label: Any) -> bool:
    return isinstance(label, str) and (_folded(label) in _NON_LABELS or label == UNSAVED_FORMULA)


def non_labels(what: str, rows: Mapping[Any, Any]) -> DataError:
    return DataError(
        f"{what} has blank text or a spreadsheet's error value: {_cells(rows)}. Correct such "
        'cells, make them missing values, or give them a label such as "unknown".'
    )


def refuse_text_among(parts: Iterable[pd.Series], what: str) -> None:
    if stray := _text_among(parts):
        raise DataError(
            f"{what} must hold numbers, but has the text {_cells(stray)}. "
            "Correct or empty such cells."
        )


def _cells(rows: Mapping[Any, Any]) -> str:
    return listing(list(rows), lambda cell: f"{cell!r} in row {rows[cell]}", limit=3)


def _looks_numeric(label: Any) -> bool:
    return _LOOKS_NUMERIC.fullmatch(str(label)) is not None


def _text_among(parts: Iterable[pd.Series]) -> dict[Any, Any]:
    """The first row of each text that is not a number, in the first part that has any."""
    for part in parts:
        rows: dict[Any, Any] = {}
        for row, cell in part.items():
            if isinstance(cell, str) and not _looks_numeric(cell):
                rows.setdefault(cell, row)
        if rows:
            return rows
    return {}


def _with_shared_unit(texts: Collection[Any], n_numbers: int) -> list[str]:
    """The labels such as "182 lb", if there are too many of them to be a few doses or sizes."""
    matches = (_WITH_UNIT.fullmatch(text) for text in texts if isinstance(text, str))
    units = {match.string: match[1] for match in matches if match}
    commonest = max(_grouped(units, lambda text: _folded(units[text])), key=len, default=[])
    mostly = 2 * (len(units) + n_numbers) > len(texts) + n_numbers
    return commonest if mostly and len(commonest) > _FEW_WITH_UNIT else []


def _sorted(labels: Collection[Any]) -> list[Any]:
    try:
        return sorted(labels)
    except TypeError:  # numbers among text
        return sorted(labels, key=str)


def _grouped(labels: Iterable[Any], key: Callable[[Any], Any]) -> list[list[Any]]:
    groups: dict[Any, list[Any]] = {}
    for label in labels:
        groups.setdefault(key(label), []).append(label)
    return list(groups.values())


def lower(values: Any) -> pd.Series:
    """The formula transform that merges labels differing in letter case or surrounding spaces."""
    column = pd.Series(values)
    codes, labels = column.factorize()
    lowered = np.array([str(label).strip().lower() for label in labels], dtype=object)
    return pd.Series(lowered[codes], index=column.index, dtype=object)
