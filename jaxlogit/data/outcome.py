"""Which outcome is the event, or which class is the reference."""

import difflib
from collections.abc import Collection, Mapping, Set
from dataclasses import replace
from typing import Any

import numpy as np

from jaxlogit.data.levels import LabelCounter, Levels, plain, truth_of
from jaxlogit.errors import DataError, warn
from jaxlogit.files.gaps import DOUBTFUL_MARKS
from jaxlogit.names import listing, nearest

RARE = 2  # rows
_EVENT_CODINGS = ({0: False, 1: True}, {-1: False, 1: True}, {"0": False, "1": True})


def outcome_levels(counter: LabelCounter, multiclass: bool, event: Any, reference: Any) -> Levels:
    """The labels as (non-event, event), or the classes with the reference first."""
    levels = counter.levels()
    name, labels = levels.name, levels.labels
    if len(labels) == 1:
        raise DataError(
            f"The outcome {name!r} has one class only: every row is {labels[0]!r}. "
            "A model needs rows with another outcome too."
        )
    if multiclass:
        first = 0 if reference is None else _position(reference, levels, "reference")
    elif len(labels) > 2:
        raise _more_than_two(counter, levels)
    else:
        first = 1 - (_usual_event(levels) if event is None else _position(event, levels, "event"))
    return replace(levels, labels=(labels[first], *labels[:first], *labels[first + 1 :]))


def ordered_levels(levels: Levels, counter: LabelCounter, given: Any) -> Levels:
    """In the order that was given, that an ordered Categorical has, or that numbers have."""
    name, labels = levels.name, levels.labels
    if given is None:
        if counter.declared and counter.is_ordered:
            given = list(counter.declared)
        elif all(isinstance(label, int | float) for label in labels):
            given = sorted(labels)
        else:
            raise DataError(
                f"The order of the outcome {name!r} is not known. List {listing(labels)} from "
                "lowest to highest in levels=, or make the column an ordered Categorical."
            )
    listed, places = listed_levels(levels, given)
    if empty := [level for k, level in enumerate(listed) if k not in places]:
        warn(f"No row of {name!r} has the level {listing(empty)}, so it is left out.")
    return replace(levels, labels=tuple(listed[k] for k in sorted(places)))


def listed_levels(levels: Levels, given: Any) -> tuple[tuple[Any, ...], np.ndarray]:
    """The `given` levels as the data spell them, and the place among those of each one found."""
    name, labels = levels.name, levels.labels
    if isinstance(given, str) or not isinstance(given, Collection) or isinstance(given, Set):
        raise DataError(f"levels must list the outcome's values in order, not {given!r}.")
    found = [(level, _find(plain(level), levels)) for level in given]
    order = [position for _, position in found if position is not None]
    if len(set(order)) < len(order):
        raise DataError(f"levels names a value of {name!r} twice: {listing(list(given))}.")
    if left := [label for k, label in enumerate(labels) if k not in set(order)]:
        raise DataError(f"levels leaves out {listing(left)}, which the outcome {name!r} has.")
    places = {position: k for k, (_, position) in enumerate(found)}
    listed = tuple(plain(level) if k is None else labels[k] for level, k in found)
    return listed, np.array([places[k] for k in range(len(labels))])


def _usual_event(levels: Levels) -> int:
    labels = levels.labels
    truths = [truth_of(label) for label in labels]
    for meanings in (truths, *([coding.get(each) for each in labels] for coding in _EVENT_CODINGS)):
        if set(meanings) == {False, True}:
            return meanings.index(True)
    raise DataError(
        f"The outcome {levels.name!r} is {labels[0]!r} or {labels[1]!r}, and either could be the "
        f"event. Say which, with event={labels[0]!r} or event={labels[1]!r}."
    )


def _find(chosen: Any, levels: Levels) -> int | None:
    if getattr(chosen, "__hash__", None) is not None:
        for candidate in _readings(chosen):
            if (position := levels.position(candidate)) is not None:
                return position
        printed = [str(label) for label in levels.labels]
        if str(chosen) in printed:
            return printed.index(str(chosen))
    return None


def _position(chosen: Any, levels: Levels, role: str) -> int:
    if (position := _find(chosen := plain(chosen), levels)) is not None:
        return position
    raise DataError(
        f"{role}={chosen!r} is not a value of the outcome {levels.name!r}, whose values are "
        f"{listing(levels.labels)}.{nearest(chosen, levels.labels)}"
    )


def _readings(chosen: Any) -> list[Any]:
    """The value itself, and what it may stand for as text from a command line."""
    try:
        number = plain(float(chosen))
    except (TypeError, ValueError):
        return [chosen]
    return [chosen, number, bool(number)] if number in (0, 1) else [chosen, number]


def _more_than_two(counter: LabelCounter, levels: Levels) -> DataError:
    counts = dict.fromkeys(levels.labels, 0)
    for spelling, count in counter.counts.items():
        counts[levels.labels[levels.position(spelling) or 0]] += count
    by_count = sorted(counts, key=lambda label: -counts[label])
    shown = listing(by_count, lambda label: f"{label!r} ({counts[label]:,})", limit=10)
    hint = ""
    if all(isinstance(label, (int, float)) for label in counts):
        hint = " For counts of successes, give trials=; for a threshold, use I(y > 10)."
    if marks := [label for label in counts if str(label).lower() in DOUBTFUL_MARKS]:
        hint = f" If {marks[0]!r} stands for a gap, read the file with missing={marks[0]!r}."
    remedy = mistyped_label(levels.name, counts) or (
        f'Correct any that are mistyped, or use loss="softmax" for several classes, and '
        f'loss="ordinal" for ordered ones.{hint}'
    )
    return DataError(
        f"The outcome {levels.name!r} has {len(counts):,} different values, not two: {shown}. "
        + remedy
    )


def mistyped_label(name: str, counts: Mapping[Any, int]) -> str:
    """A sentence if a rare label is spelled almost as a common one is.

    >>> mistyped_label("site", {"North": 20, "West": 19, "Wset": 1})
    "In 'site', 'Wset' (1 row) may be a mistyped 'West' (19 rows). If so, correct it."
    """
    texts = {label: n for label, n in counts.items() if isinstance(label, str)}
    common = {label.casefold(): label for label, n in texts.items() if n > 2 * RARE}
    for label in [label for label, n in texts.items() if 0 < n <= RARE][:100]:
        for close in difflib.get_close_matches(label.casefold(), common, n=1, cutoff=0.75):
            if [*filter(str.isdigit, close)] == [*filter(str.isdigit, label)]:  # not site 1 and 2
                n, meant = texts[label], common[close]
                return (
                    f"In {name!r}, {label!r} ({n} row{'s' * (n > 1)}) may be a mistyped "
                    f"{meant!r} ({texts[meant]:,} rows). If so, correct it."
                )
    return ""
