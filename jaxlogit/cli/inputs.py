"""The files, and the names in the formula and the options as those files spell them."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import pandas as pd

from jaxlogit.cli.invocation import Invocation, UsageError
from jaxlogit.cli.streams import decoded
from jaxlogit.data.frames import column_of
from jaxlogit.data.suspects import with_likely_cause
from jaxlogit.errors import DataError
from jaxlogit.files.reading import File
from jaxlogit.names import match_case, match_name, unknown_column

_PER_ROW = ("trials", "offset", "freq_weights", "sampling_weights")


def read_data(asked: Invocation) -> pd.DataFrame:
    sheet = None if asked.sheet is None else decoded(asked.sheet)
    return File.open(asked.file).table(_is_used(asked), sheet=sheet, **_reading(asked))


def read_new(asked: Invocation, columns: Iterable[str]) -> pd.DataFrame:
    """The --predict file, read with those of the data's options that its format takes."""
    try:
        file = File.open(str(asked.predict))
        options = {name: value for name, value in _reading(asked).items() if file.takes(name)}
        new = file.table(_is_used(asked), **options)
    except DataError as error:
        advice = "Save the new rows alone in a file, as --sheet applies to the data"
        cause = re.sub(r"Choose one \(.*--sheet\)", advice, str(error))
        raise DataError(f"In the --predict file: {cause}") from None
    columns = list(dict.fromkeys(columns))
    # Where the data has both Age and AGE, only an exact name says which one is meant.
    found = {name: match_name(name, columns) for name in new.columns}
    targets = list(found.values())
    return new.rename(columns={a: b for a, b in found.items() if targets.count(b) == 1})


def _is_used(asked: Invocation) -> Callable[[str], bool]:
    """Whether the command may need a column. A doubt about any other need not stop it."""
    names = (*_PER_ROW, "weights", "strata", "fpc", "subset", "imputation", "groups", "within")
    options = (getattr(asked, name) or "" for name in names)
    typed = decoded(" ".join([asked.formula, *options, *asked.cluster, *asked.by])).casefold()
    has_dot = bool(re.search(r"(?<![\w)`])\.(?!\w)", typed))
    return lambda name: (
        has_dot or bool(re.search(rf"(?<!\w){re.escape(name.casefold())}(?!\w)", typed))
    )


def _reading(asked: Invocation) -> dict[str, Any]:
    options = {name: getattr(asked, name) for name in ("decimal", "separator", "encoding")}
    return options | {"missing": list(map(decoded, asked.missing)) or None}


def formula_for(asked: Invocation, data: pd.DataFrame) -> str:
    return match_case(decoded(asked.formula), data.columns)


def column(asked: Invocation, option: str, data: pd.DataFrame) -> str | None:
    typed = getattr(asked, option)
    return None if typed is None else named(typed, option, data)


def columns(asked: Invocation, option: str, data: pd.DataFrame) -> list[str]:
    return [named(typed, option, data) for typed in getattr(asked, option)]


def named(typed: str, option: str, data: pd.DataFrame) -> str:
    name = match_name(decoded(typed), data.columns)
    if name not in data.columns:
        error = unknown_column(name, list(data.columns), "--" + option.replace("_", "-"))
        raise with_likely_cause(error, data)
    return name


def model_keywords(asked: Invocation, data: pd.DataFrame) -> dict[str, Any]:
    """What `fit` and `odds_ratio_table` both take."""
    keywords: dict[str, Any] = {option: column(asked, option, data) for option in _PER_ROW}
    names = columns(asked, "cluster", data)
    keywords["cluster"] = names[0] if len(names) == 1 else names or None
    if (name := column(asked, "weights", data)) is not None:
        values: Any = column_of(data, name).dropna()
        # Survey weights taken for counts would give errors that are far too small.
        if values.dtype.kind == "f" and (values % 1 > 0).any():
            raise DataError(
                f"--weights takes whole counts, but {name!r} has fractions. Use --sampling-weights "
                "for survey weights, or --freq-weights if they do stand for repeated rows."
            )
        keywords["freq_weights"] = name
    if asked.is_survey:
        keywords |= {option: column(asked, option, data) for option in ("strata", "fpc")}
    if asked.subset is not None:
        keywords["subset"] = match_case(decoded(asked.subset), data.columns)
    event = None if asked.event is None else decoded(asked.event)
    levels = [decoded(level) for level in asked.levels]
    levels = [level.strip() for level in levels[0].split(",")] if len(levels) == 1 else levels
    keywords |= {"levels": levels or None, "within": column(asked, "within", data)}
    return keywords | {"loss": asked.loss, "event": event, "cov": asked.cov}


def family_keywords(asked: Invocation, data: pd.DataFrame) -> dict[str, Any]:
    """What only `fit` takes."""
    terms = [match_case(decoded(term), data.columns) for term in asked.nonparallel]
    return {
        "nonparallel": terms or None,
        "nodes": asked.nodes,
        "fixed": {match_case(name, data.columns): value for name, value in asked.held} or None,
    }


def units(asked: Invocation, data: pd.DataFrame, names: Iterable[str]) -> dict[str, float]:
    """--per, by the model's own names: a column, or an expression such as np.log(age)."""
    names, per = list(names), {}
    for typed, size in asked.units:
        name = match_name(typed, names)
        name = name if name in names else match_case(typed, data.columns)
        if name in per:
            raise UsageError(f"--per names {name!r} more than once. Keep one.")
        per[name] = size
    return per


def wording(asked: Invocation, data: pd.DataFrame) -> dict[str, Any]:
    """--label and --term, as `labels` and `terms`."""

    def respelled(typed: str) -> str:
        name, bracket, level = typed.strip().partition("[")
        whole = match_name(name, data.columns)
        return (
            (whole if whole in data.columns else match_case(name, data.columns)) + bracket + level
        )

    # An equals sign within brackets belongs to the name, as in ns(age, df=3)=Age.
    pairs = (re.split(r"=(?![^(\[]*[)\]])", decoded(text), maxsplit=1) for text in asked.label)
    labels = {respelled(name): "".join(text).strip() for name, *text in pairs}
    return {"labels": labels, "terms": [respelled(decoded(term)) for term in asked.term] or None}
