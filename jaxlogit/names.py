"""Column names: finding them in a formula, matching them, and suggesting the one that was meant."""

import difflib
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from jaxlogit.errors import DataError

_TOKEN = re.compile(
    r"""`(?P<quoted>[^`]*)`
    | Q\(\s*(?P<mark>["'])(?P<patsy>.*?)(?P=mark)\s*\)
    | "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*'
    | (?P<word>[\w.]+)(?P<after>\s*\(|\s*=(?!=))?""",
    re.VERBOSE,
)
_NUMBER = re.compile(r"[\d.]+(?:[eE]\d*)?")
_MODULES = ("np", "contr")
# R's functions and keywords whose dot starts no method.
DOTTED = ("as.factor", "is.na", "Boundary.knots", "include.lowest", "dig.lab")


def nearest(name: Any, candidates: Iterable[Any]) -> str:
    """A sentence to append to a message, or nothing if no candidate is close.

    >>> nearest("wieght", ["age", "weight"])
    " Did you mean 'weight'?"
    """
    folded = {str(candidate).casefold(): candidate for candidate in candidates}
    close = difflib.get_close_matches(str(name).casefold(), folded, n=1)
    return f" Did you mean {folded[close[0]]!r}?" if close else ""


def listing(items: Sequence[Any], show: Callable[[Any], str] = repr, limit: int = 8) -> str:
    """The first few items, for a message."""
    shown = ", ".join(show(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def unknown_column(name: str, columns: Collection[str], wanted_by: str) -> DataError:
    hint = nearest(name, columns) or f" The columns are {listing(list(columns), limit=20)}."
    return DataError(f"The data has no column {name!r}, which {wanted_by} needs.{hint}")


def require_distinct(names: Iterable[str], intercept: bool = False) -> None:
    seen: set[str] = set()
    for name in names:
        if intercept and name == "Intercept":
            raise DataError(
                "A column is named 'Intercept', like the intercept that the model adds. "
                "Leave the column out, or pass intercept=False."
            )
        if name in seen:
            raise repeated_name(name)
        seen.add(name)


def repeated_name(name: str) -> DataError:
    return DataError(f"More than one column is named {name!r}. Rename or drop one.")


def quoted(name: str) -> str:
    """A column's name as a formula spells it."""
    return name if name.isidentifier() else f"`{name}`"


def replace_names(formula: str, replace: Callable[[str, bool], str | None]) -> str:
    """Rewrite each word that could name a column. Functions, keywords and strings stay.

    `replace` gets the name and whether it was quoted, and returns None to leave it.
    """

    def rewrite(match: re.Match[str]) -> str:
        word, after = match["word"], match["after"] or ""
        if word is None:
            name = match["patsy"] if match["quoted"] is None else match["quoted"]
            return match[0] if name is None else replace(name, True) or match[0]
        if _NUMBER.fullmatch(word) or (after and word in DOTTED):
            return match[0]
        if not after and (whole := replace(word, False)):
            return whole
        # A dot belongs to the name in Sepal.Length, but starts a method in Sepal.Length.abs().
        head = word
        while head := head.rpartition(".")[0]:
            if head not in _MODULES and (replaced := replace(head, False)):
                return replaced + word[len(head) :] + after
        return match[0]

    return _TOKEN.sub(rewrite, formula)


def match_name(name: str, columns: Iterable[str]) -> str:
    """The one column that is `name` in any letter case, or else `name` itself."""
    matches = [column for column in columns if column.casefold() == name.casefold()]
    return matches[0] if len(matches) == 1 else name


def match_case(formula: str, columns: Iterable[str]) -> str:
    """The formula with its names spelled as the columns are, where that is unambiguous.

    >>> match_case("low ~ np.log(age) + C(RACE)", ["Low", "Age", "race", "c"])
    'Low ~ np.log(Age) + C(race)'
    """
    columns = list(columns)

    def respell(name: str, was_quoted: bool) -> str | None:
        column = match_name(name, columns)
        if column not in columns:
            return None
        return f"`{column}`" if was_quoted else column

    return replace_names(formula, respell)


def position(name: Any, names: tuple[str, ...]) -> int:
    if name not in names:
        hint = nearest(name, names) or f" They are {listing(names)}."
        raise DataError(f"The model has no coefficient named {name!r}.{hint}")
    return names.index(name)
