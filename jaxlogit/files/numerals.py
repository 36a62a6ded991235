"""Numbers as people write them, and how to tell measurements from numbered levels."""

import re
from collections.abc import Mapping
from typing import Any

from jaxlogit.files.gaps import DOUBTFUL_MARKS

_GROUPING = " \u00a0\u202f\u2009'’"
_PATTERNS = {
    mark: rf"[+−\uff0d-]?(?:(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{other}{_GROUPING}][0-9]{{3}})+)"
    rf"(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?|[Ii]nf|Infinity)"
    for mark, other in (".,", ",.")
}
_TO_PLAIN = {
    mark: str.maketrans(
        {mark: ".", "−": "-", "\uff0d": "-"} | dict.fromkeys(other + _GROUPING + "+")
    )
    for mark, other in (".,", ",.")
}
_FITS = {mark: re.compile(pattern).fullmatch for mark, pattern in _PATTERNS.items()}
MOST_NUMBERED_LEVELS = 24  # hours, or chromosomes
_SCALE_POINTS = 11  # More numbers than from 0 to 10 may as well be ages.

is_number = re.compile("|".join(_PATTERNS.values())).fullmatch


class Numeral(str):
    """A number as its file spelled it, in a column where two spellings have one value.

    250.1 and 250.10 are one number but two codes, and only the model knows which is meant.
    """

    __slots__ = ()


def readings(cell: str) -> dict[str, str]:
    """The cell as a plain number, under each decimal mark that can read it.

    >>> readings("1 234,5"), readings("1,234")
    ({',': '1234.5'}, {'.': '1234', ',': '1.234'})
    """
    return {mark: cell.translate(_TO_PLAIN[mark]) for mark, fits in _FITS.items() if fits(cell)}


def are_well_filled(numbers: Mapping[Any, int], words: Mapping[Any, int]) -> bool:
    """Whether values with these counts are levels, and not measurements with stray text."""
    n_rows = sum(numbers.values()) + sum(words.values())
    least = min(5, max(2, n_rows / 10))
    is_scale = len(numbers) <= _SCALE_POINTS
    rare = max(least, n_rows / (200 if is_scale else 3 * len(numbers)))
    return (
        len(numbers) <= MOST_NUMBERED_LEVELS
        and (is_scale or not any(str(word).lower() in DOUBTFUL_MARKS for word in words))
        and all(count >= rare for count in words.values())
        and sum(count for count in numbers.values() if count < least) <= n_rows / 20
    )
