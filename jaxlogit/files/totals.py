"""Recognise a row of totals, which would be fitted as one more observation."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxlogit.errors import DataError

_TOTAL = r"(?i)((grand|sub)[ -]?)?(totals?|totale|totaal|sum|summe|gesamt|mean|average)\b.{0,20}"
# These also name real groups, such as a combined treatment, so the sums must bear them out.
_EVERYONE = (
    r"(?i)\(?(all|overall|combined|pooled|both|everyone|everybody|entire|whole|altogether"
    r"|alle|insgesamt|tous|ensemble|todos)\b.{0,20}"
)


def refuse_totals(
    texts: Mapping[str, Any], values: Mapping[str, Any], rows: Any, source: str
) -> None:
    """Refuse a row at either end that sums up the others, whether labelled so or not.

    `texts` has every column's cells that are not missing, and `values` those that are numbers.
    """
    with np.errstate(all="ignore"):
        sums = {name: (v.sum(), np.count_nonzero(v) - 1) for name, v in values.items()}
    for row in [*rows[-3:], rows[0]]:
        present = [name for name in texts if row in texts[name].index]
        numeric = [name for name in present if name in values and row in values[name].index]
        summed = [
            name
            for name in numeric
            if 0 < abs(sums[name][0]) < np.inf
            and sums[name][1] >= 2
            and np.isclose(2 * values[name].loc[row], sums[name][0], 1e-4, 0)
        ]
        adding_up = sum(sums[name][1] > 2 for name in summed)
        # A set, since a copy of a column is no further evidence.
        telling = {tuple(values[name]) for name in summed if _is_telling(values[name], row)}
        has_gaps, is_last = len(present) < len(texts), row == rows[-1]
        # Small counts can add up by chance, so without a label it takes several columns.
        is_total = is_last and adding_up == len(numeric) and adding_up >= 3 - has_gaps
        for name in set(present) - set(numeric):
            label = texts[name].loc[row]
            suspect = is_last and len(telling) > 1
            if re.fullmatch(_TOTAL, label):
                heads_odd_row = name == present[0] and (has_gaps or name in values)
                suspect |= bool(numeric and heads_odd_row)
            if re.fullmatch(_TOTAL, label) or re.fullmatch(_EVERYONE, label):
                suspect |= bool(adding_up or telling or len(summed) > 1)
            # A label that recurs is an ordinary level, as "total" is of a hip replacement.
            is_total |= suspect and (texts[name] == label).sum() == 1
        if is_total:
            raise DataError(
                f"Row {row} of {source} looks like a row of totals or averages, which would be "
                "fitted as one more observation. Remove it from the file. If it is a real "
                "observation, change any label such as 'Total' or 'All', and do not put it last."
            )


def _is_telling(column: Any, row: int) -> bool:
    """Whether the row is the exact sum of the others, in a way that chance seldom gives."""
    total, parts = column.loc[row], column.drop(row).to_numpy()
    parts = parts[parts != 0]
    if not np.isclose(parts.sum(), total, 1e-9, 0) or (parts == 1).all():
        return False
    # Any three even steps from zero add up, as doses of 10, 20 and 30 do.
    return len(parts) > 2 or bool(abs(total) >= 10 and parts.max() != 2 * parts.min())
