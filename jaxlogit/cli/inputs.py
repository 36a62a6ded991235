"""The files, and the names in the formula and the options as those files spell them."""

import io
import re
import sys
from collections.abc import Iterable
from typing import Any

import pandas as pd

from jaxlogit.cli.request import Request, UsageError
from jaxlogit.cli.streams import decoded
from jaxlogit.errors import DataError
from jaxlogit.files.reading import read_table
from jaxlogit.names import match_case, match_name, unknown_column

_PER_ROW = ("trials", "offset", "freq_weights", "sampling_weights")


def read_data(request: Request) -> pd.DataFrame:
    sheet = None if request.sheet is None else decoded(request.sheet)
    return read_table(_source(request.file), sheet=sheet, **_reading(request))


def read_new(request: Request, columns: Iterable[str]) -> pd.DataFrame:
    """The --predict file, read with those of the data's options that its format takes."""
    source, options = _source(str(request.predict)), _reading(request)
    while True:
        try:
            new = read_table(source, **options)
            break
        except DataError as error:
            unsuited = re.match(r"The (\w+) option does not apply", str(error))
            if not unsuited or options.pop(unsuited[1], None) is None:
                advice = "Save the new rows alone in a file, as --sheet applies to the data"
                cause = re.sub(r"Choose one \(.*--sheet\)", advice, str(error))
                raise DataError(f"In the --predict file: {cause}") from None
            if not isinstance(source, str):
                source.seek(0)
    columns = list(columns)
    # Where the data has both Age and AGE, only an exact name says which one is meant.
    found = {name: match_name(name, columns) for name in new.columns}
    targets = list(found.values())
    return new.rename(columns={a: b for a, b in found.items() if targets.count(b) == 1})


def _source(name: str) -> Any:
    if name != "-":
        return name
    if sys.stdin is None:
        raise DataError("Cannot read standard input: it is closed.")
    content = io.BytesIO(sys.stdin.buffer.read())
    content.name = "standard input"
    return content


def _reading(request: Request) -> dict[str, Any]:
    options = {name: getattr(request, name) for name in ("decimal", "separator", "encoding")}
    return options | {"missing": list(map(decoded, request.missing)) or None}


def formula_for(request: Request, data: pd.DataFrame) -> str:
    return match_case(decoded(request.formula), data.columns)


def column(request: Request, option: str, data: pd.DataFrame) -> str | None:
    typed = getattr(request, option)
    return None if typed is None else _named(typed, option, data)


def _named(typed: str, option: str, data: pd.DataFrame) -> str:
    name = match_name(decoded(typed), data.columns)
    if name not in data.columns:
        raise unknown_column(name, list(data.columns), "--" + option.replace("_", "-"))
    return name


def model_keywords(request: Request, data: pd.DataFrame) -> dict[str, Any]:
    """What `fit` and `odds_ratio_table` both take."""
    keywords: dict[str, Any] = {option: column(request, option, data) for option in _PER_ROW}
    names = [_named(typed, "cluster", data) for typed in request.cluster]
    keywords["cluster"] = names[0] if len(names) == 1 else names or None
    if (name := column(request, "weights", data)) is not None:
        values: Any = data[name].dropna()
        # Survey weights taken for counts would give errors that are far too small.
        if values.dtype.kind == "f" and (values % 1 > 0).any():
            raise DataError(
                f"--weights takes whole counts, but {name!r} has fractions. Use --sampling-weights "
                "for survey weights, or --freq-weights if they do stand for repeated rows."
            )
        keywords["freq_weights"] = name
    event = None if request.event is None else decoded(request.event)
    return keywords | {"event": event, "cov": request.cov}


def units(request: Request, data: pd.DataFrame, names: Iterable[str]) -> dict[str, float]:
    """--per, by the model's own names: a column, or an expression such as np.log(age)."""
    names, per = list(names), {}
    for typed, size in request.units:
        name = match_name(typed, names)
        name = name if name in names else match_case(typed, data.columns)
        if name in per:
            raise UsageError(f"--per names {name!r} more than once. Keep one.")
        per[name] = size
    return per
