"""Which fitted group a label in new rows stands for.

An unknown level is an error, but an unknown group is only new. So a fitted group in another
spelling has to be recognised, or it would get the population's prediction without a word.
"""

import contextlib
import datetime
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.data.levels import Levels, plain, truth_of, warn_of_lost_zeros
from jaxlogit.errors import DataError, warn
from jaxlogit.files.layout import as_seen
from jaxlogit.names import listing

_NUMBER = re.compile(r"[-+]?\d{1,25}(\.\d*)?")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d.*)?")


def group_positions(name: str, fitted: Sequence[Any], labels: Sequence[Any]) -> list[int]:
    """The position of each of the distinct `labels` among the fitted ones, or −1 if it is new."""
    exact = {label: position for position, label in enumerate(fitted)}
    positions = [exact.get(label, -1) for label in labels]
    if -1 not in positions:
        return positions

    alike: dict[Any, list[int]] = {}
    for position, label in enumerate(fitted):
        alike.setdefault(_meaning(label), []).append(position)
    kinds, respelled = {_date_kind(meaning) for meaning in alike}, {}
    for i in [i for i, position in enumerate(positions) if position < 0]:
        label, meaning = labels[i], _meaning(labels[i])
        candidates = alike.get(meaning, [])
        spellings = tuple(fitted[position] for position in candidates)
        if _date_kind(meaning) not in kinds:
            raise DataError(
                f"{name!r} is {label!r}, which cannot be compared with fitted groups such as "
                f"{fitted[0]!r}. Give the column the type that it had in the fit."
            )
        if isinstance(meaning, Decimal):  # the levels' own rule keeps 250.1 from 250.10
            own = Levels(name, tuple(map(_tidied, spellings))).position(_tidied(label))
            candidates = [] if own is None else [candidates[own]]
        if len(candidates) > 1:
            raise DataError(
                f"{name!r} is {label!r}, which could be any of the groups {listing(spellings)}. "
                "Spell it as it was fitted or, if it is new, pass population=True for its rows."
            )
        if candidates:
            positions[i] = candidates[0]
            if isinstance(meaning, str) and str(label) != str(spellings[0]):
                respelled[label] = spellings[0]
    matches = [None if position < 0 else fitted[position] for position in positions]
    warn_of_lost_zeros(name, labels, matches)
    if respelled:
        pairs = listing(list(respelled), lambda k: f"{k!r} as {respelled[k]!r}", limit=3)
        warn(f"Labels of {name!r} match fitted groups but for letter case or spaces. Took {pairs}.")
    return positions


def _meaning(label: Any) -> Any:
    """The same for all the ways in which a file or a table might give one label."""
    if isinstance(label, datetime.date | np.datetime64):
        return pd.Timestamp(label)
    text = " ".join(as_seen(str(plain(_tidied(label)))).split())
    if _ISO_DATE.fullmatch(text):
        with contextlib.suppress(ValueError):
            return pd.Timestamp(text)
    if _NUMBER.fullmatch(text):
        return Decimal(text)
    is_truth = len(text) > 1 and truth_of(text) is not None  # a group "N" need not mean no
    return ("truth", truth_of(text)) if is_truth else text.casefold()


def _date_kind(meaning: Any) -> str | None:
    """A date never equals other text, nor does one with a time zone equal one without."""
    if not isinstance(meaning, pd.Timestamp):
        return None
    return "local" if meaning.tzinfo is None else "zoned"


def _tidied(label: Any) -> Any:
    """Without spaces around it, or the digits that 0.1 gains from Stata's single precision."""
    if isinstance(label, float) and label % 1 and float(np.float32(label)) == label:
        return float(str(np.float32(label)))
    return label.strip() if isinstance(label, str) else label
