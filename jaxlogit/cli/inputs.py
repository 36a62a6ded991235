"""The files, and the names in the formula and the options as those files spell them."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import pandas as pd

from jaxlogit.cli.declarations import COLUMN, DECLARED, FIT_KEYWORDS
from jaxlogit.cli.declaring import flag_of
from jaxlogit.cli.invocation import Invocation, UsageError, name_and_number
from jaxlogit.cli.streams import decoded
from jaxlogit.data.formulas.design import FormulaDesign
from jaxlogit.data.frames import column_of
from jaxlogit.data.further import further_of, main_design
from jaxlogit.data.grouping import labels_by_column
from jaxlogit.data.levels import plain
from jaxlogit.data.suspects import with_likely_cause
from jaxlogit.errors import DataError
from jaxlogit.families.mixed import group_effects
from jaxlogit.files.reading import File
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.prediction import offset_columns, predictors
from jaxlogit.names import match_case, match_name, unknown_column

# Of several unknown columns, those of these options are reported last, in this order.
_MATCHED_LAST = ("weights", "strata", "fpc", "within")


def read_data(
    asked: Invocation, file: File | None = None, fitted: Fitted | None = None
) -> pd.DataFrame:
    """The command's FILE, which may be open already, as new rows for any saved model."""
    file = file or File.open(asked.source.file)
    marks = () if fitted is None else fitted.cache.get("missing marks", ())
    options = _reading(asked, marks, fitted if file.takes("text") else None)
    data = file.table(_is_used(asked), sheet=_sheet(asked), **options)
    for typed in asked.reading.text:
        named(typed, "text", data)
    return data


def rows_for(fitted: Fitted, asked: Invocation, file: File) -> pd.DataFrame:
    """The file as a saved model reads it."""
    model, new = fitted.model, read_data(asked, file, fitted)
    read = [*predictors(model), *offset_columns(model), model.family.outcome.name]
    structure = model.family.structure
    read += structure.grouping_columns or filter(None, [structure.within])
    # The file may spell a name in another case, as the formula may.
    found = {name: match_name(name, new.columns) for name in read}
    return new.assign(**{name: new[own] for name, own in found.items() if own in new.columns})


def read_new(
    asked: Invocation, columns: Iterable[str], fitted: Fitted
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The --predict file, and its --keep columns. It gets the options that its format takes."""
    try:
        file = File.open(str(asked.output.predict))
        options = _reading(asked, (), fitted)
        new = file.table(_is_used(asked), **{k: v for k, v in options.items() if file.takes(k)})
        kept = kept_columns(asked, file, new)
    except DataError as error:
        advice = "Save the new rows alone in a file, as --sheet applies to the data"
        cause = re.sub(r"Choose one \(.*--sheet\)", advice, str(error))
        raise DataError(f"In the --predict file: {cause}") from None
    columns = list(dict.fromkeys(columns))
    # Where the data has both Age and AGE, only an exact name says which one is meant.
    found = {name: match_name(name, columns) for name in new.columns}
    targets = list(found.values())
    return new.rename(columns={a: b for a, b in found.items() if targets.count(b) == 1}), kept


def kept_columns(asked: Invocation, file: File, new: pd.DataFrame) -> pd.DataFrame:
    """Those of --keep, as text. Read as numbers, IDs would lose leading zeros or last digits."""
    names = [named(typed, "keep", new) for typed in asked.output.keep]
    # With jaxlogit fit, --sheet belongs to the data and not to the new rows.
    options = asked.reading.given | {"sheet": _sheet(asked) if asked.source.model else None}
    cells = file.as_written(names, **options) if names else None
    columns = {}
    for name in names:
        column = column_of(new, name)
        own = column.astype(object).where(column.notna(), "") if cells is None else cells[name]
        columns[name] = [str(plain(cell)) for cell in own]
    return pd.DataFrame(columns, new.index, dtype=object)


def _sheet(asked: Invocation) -> str | None:
    return None if asked.reading.sheet is None else decoded(asked.reading.sheet)


def _is_used(asked: Invocation) -> Callable[[str], bool]:
    """Whether the command may need a column. A doubt about any other need not stop it."""
    source = asked.source
    texts = [
        source.formula,
        *source.formulas,
        source.imputation,
        source.groups,
        asked.sampling.subset,
        *asked.effects.by,
    ]
    for name, value in (asked.likelihood.given | asked.sampling.given | asked.solver.given).items():
        if DECLARED[name].metavar == COLUMN:
            texts += value if isinstance(value, list) else [value]
    typed = decoded(" ".join(text for text in texts if text)).casefold()
    has_dot = bool(re.search(r"(?<![\w)`])\.(?!\w)", typed))
    return lambda name: (
        has_dot or bool(re.search(rf"(?<!\w){re.escape(name.casefold())}(?!\w)", typed))
    )


def _reading(asked: Invocation, marks: Iterable[str], fitted: Fitted | None) -> dict[str, Any]:
    """The options for reading that apply to the data and to the --predict file alike."""
    options = {name: value for name, value in asked.reading.given.items() if name != "sheet"}
    options["missing"] = [decoded(mark) for mark in asked.reading.missing or marks] or None
    known = () if fitted is None else _text_columns(fitted)
    texts = {name.casefold() for name in (*map(decoded, asked.reading.text), *known)}
    return options | {"text": (lambda name: name.casefold() in texts) if texts else None}


def _text_columns(fitted: Fitted) -> list[str]:
    """What a model read as text is text in its new rows, even if those all look like numbers."""
    design, factors = fitted.model.design, fitted.model.family.structure.grouping
    designs = [main_design(design), *(each.design for each in further_of(design))]
    formulas = [each for each in designs if isinstance(each, FormulaDesign)]
    names = [name for each in formulas for name in each.text_columns]
    by_factor = group_effects(fitted.cache) if "random effects" in fitted.cache else ()
    for factor, (labels, *_) in zip(factors, by_factor, strict=False):
        for column, own in labels_by_column(factor, labels).items():
            is_predictor = any(column in each.columns for each in formulas)
            if not is_predictor and any(isinstance(label, str) for label in own):
                names.append(column)
    return names


def formula_for(asked: Invocation, data: pd.DataFrame) -> str:
    return match_case(decoded(str(asked.source.formula)), data.columns)


def column(typed: str | None, option: str, data: pd.DataFrame) -> str | None:
    """The column that an option names, or None if the option was left out."""
    return None if typed is None else named(typed, option, data)


def named(typed: str, option: str, data: pd.DataFrame) -> str:
    name = match_name(decoded(typed), data.columns)
    if name not in data.columns:
        error = unknown_column(name, list(data.columns), flag_of(option))
        raise with_likely_cause(error, data)
    return name


def fit_keywords(asked: Invocation, data: pd.DataFrame) -> dict[str, Any]:
    """The likelihood, sampling and solver options that were given, as keywords of `jl.fit`."""
    given = asked.likelihood.given | asked.sampling.given | asked.solver.given
    if not asked.sampling.is_survey:  # Any strata are then only the bootstrap's.
        given = {name: value for name, value in given.items() if name not in ("strata", "fpc")}
    names = [*(name for name in FIT_KEYWORDS if name not in _MATCHED_LAST), *_MATCHED_LAST]
    keywords = {name: _for_fit(name, given[name], data) for name in names if name in given}
    if "weights" in keywords:
        keywords["freq_weights"] = keywords.pop("weights")
    return keywords


def _for_fit(option: str, typed: Any, data: pd.DataFrame) -> Any:
    """An option's value as `jl.fit` takes it, with names spelled as in the data."""
    match option:
        case "levels":
            levels = [decoded(level) for level in typed]
            return [level.strip() for level in levels[0].split(",")] if len(levels) == 1 else levels
        case "nonparallel":
            return [match_case(decoded(term), data.columns) for term in typed]
        case "fixed":
            usage = "--fixed takes a coefficient and a number, as in --fixed age=0"
            pairs = [name_and_number(text, usage, may_be_zero=True) for text in typed]
            return {match_case(name, data.columns): value for name, value in pairs}
        case "bounds":
            return {match_case(term, data.columns): ends for term, ends in map(_range, typed)}
        case "subset":
            return match_case(decoded(typed), data.columns)
        case "weights":
            return _whole_counts(named(typed, option, data), data)
    if DECLARED[option].metavar != COLUMN:
        return decoded(typed) if isinstance(typed, str) else typed
    if isinstance(typed, str):
        return named(typed, option, data)
    names = [_pasted(each, option, data) for each in typed]
    return names[0] if len(names) == 1 else names


def _range(text: str) -> tuple[str, tuple[float, float]]:
    """The term and the two ends of a setting such as age=0,inf."""
    term, _, ends = decoded(text).rpartition("=")
    try:
        lower, upper = map(float, ends.split(","))
    except ValueError:
        raise UsageError(
            f"--bounds takes a term and two numbers, as in --bounds age=0,inf, not {text!r}."
        ) from None
    return term.strip(), (lower, upper)


def _pasted(typed: str, option: str, data: pd.DataFrame) -> str:
    """A column, or several that colons join."""
    is_one = match_name(decoded(typed), data.columns) in data.columns
    parts = [typed] if is_one else [part.strip() for part in typed.split(":")]
    return ":".join(named(part, option, data) for part in parts)


def _whole_counts(name: str, data: pd.DataFrame) -> str:
    """Survey weights taken for counts would give errors that are far too small."""
    values: Any = column_of(data, name).dropna()
    if values.dtype.kind == "f" and (values % 1 > 0).any():
        raise DataError(
            f"--weights takes whole counts, but {name!r} has fractions. Use --sampling-weights "
            "for survey weights, or --freq-weights if they do stand for repeated rows."
        )
    return name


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
    pairs = (
        re.split(r"=(?![^(\[]*[)\]])", decoded(text), maxsplit=1) for text in asked.terms.label
    )
    labels = {respelled(name): "".join(text).strip() for name, *text in pairs}
    return {
        "labels": labels,
        "terms": [respelled(decoded(term)) for term in asked.terms.term] or None,
    }
