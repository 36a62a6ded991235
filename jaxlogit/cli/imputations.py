"""The imputed copies of a table, from the stacks that mice, Stata, SPSS and SAS write."""

from typing import Any

import pandas as pd

from jaxlogit.data.per_row import column_values
from jaxlogit.errors import DataError, warn
from jaxlogit.files.numerals import is_number

_ROW_NUMBER = "_mi_id"  # as Stata names it


def copies(data: pd.DataFrame, numbering: str) -> list[pd.DataFrame]:
    labels = column_values(numbering, data, len(data), "--imputation")
    tables = dict(iter(data.drop(columns=numbering).groupby(labels)))
    label = _original(tables)
    if label is None:
        return list(tables.values())
    original = tables.pop(label)
    shown = str(label).removesuffix(".0")
    if all(len(table) >= len(original) for table in tables.values()):
        warn(f"Imputation {shown} is the incomplete original, and is left out.")
        return list(tables.values())
    if _ROW_NUMBER not in data.columns:
        raise DataError(
            f"Imputation {shown} is the incomplete original, and has more rows than a copy. If the "
            "copies hold only the imputed rows, as in Stata's mlong style, name the column that "
            f"identifies rows {_ROW_NUMBER}. If they are whole, remove the original from the file."
        )
    imputed = pd.concat([table[_ROW_NUMBER] for table in tables.values()])
    shared: Any = original[~original[_ROW_NUMBER].isin(imputed)]
    warn(
        f"Imputation {shown} is the incomplete original. Its {len(shared):,} rows that no copy "
        "holds are added to each, as Stata's mlong style means them."
    )
    return [pd.concat([shared, table]) for table in tables.values()]


def _original(tables: dict[Any, Any]) -> Any:
    """The label of the copy that has gaps which the others fill, or None."""
    gaps = pd.DataFrame([table.isna().sum().to_numpy() for table in tables.values()])
    # It comes before the numbers, or has a name, such as SPSS's "Original data".
    numbers = {label: float(label) for label in tables if _is_numbered(label)}
    first = min(numbers, key=numbers.__getitem__, default=None)
    for k, label in enumerate(tables):
        others = gaps.drop(index=k)
        if numbers.get(label) == 0:
            is_filled = gaps.iloc[k] > others.max()
        else:
            is_filled = (gaps.iloc[k] > 0) & (others.max() == 0)
        if (label == first or label not in numbers) and is_filled.any():
            return label
    return None


def _is_numbered(label: Any) -> bool:
    return bool(is_number(str(label))) and "," not in str(label)
