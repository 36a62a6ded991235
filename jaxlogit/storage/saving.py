"""A model without its rows, as JSON."""

import contextlib
import errno
import functools
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxlogit.data.formulas.design import FormulaDesign
from jaxlogit.data.formulas.expressions import Expression
from jaxlogit.errors import DataError
from jaxlogit.families.mixed import count_groups, group_effects
from jaxlogit.fitting.model import CustomPenalty, Model
from jaxlogit.inference.estimates import Estimate
from jaxlogit.inference.fitted import Fitted
from jaxlogit.storage import migration, records, trimming
from jaxlogit.storage.syntax import allowed
from jaxlogit.storage.values import Form, form
from jaxlogit.version import __version__

FORMAT, VERSION = "jaxlogit model", 2
_PARTS = ("model", "estimate", "figures")


def save(fitted: Fitted, path: str | os.PathLike[str], groups: bool) -> None:
    model, family, figures = fitted.model, fitted.model.family, _figures(fitted, groups)
    if isinstance(model.penalty, CustomPenalty):  # only a refit would need the function
        model = replace(model, penalty=CustomPenalty(None, None))
    if model.prior is not None:
        model = replace(model, prior=model.prior._replace(given=None))

    def foreign(value: Any) -> Any:
        if value is family.given or value is family.mean:
            return {"type": "custom loss" if value is family.given else "custom mean"}
        raise DataError(
            f"JSON cannot hold {value!r}, which is a {type(value).__name__}. Convert such labels "
            "to text or numbers before fitting, or keep the fit with pickle."
        )

    forms = _forms("Compute it as a column first, or keep the fit with pickle.")
    plain = records.flatten((model, fitted.estimate, figures), forms, foreign)
    document = {"format": FORMAT, "version": VERSION, "written_by": f"jaxlogit {__version__}"}
    document |= dict(zip(_PARTS, plain, strict=True))
    document["sha256"] = _checksum(document)
    lines = (f"{json.dumps(k)}: {json.dumps(v, allow_nan=False)}" for k, v in document.items())
    _write("{\n" + ",\n".join(lines) + "\n}\n", path)


def _figures(fitted: Fitted, groups: bool) -> dict[str, Any]:
    """A group is often a person, so its label and effects are written only on request."""
    figures = dict(fitted.cache)
    if not isinstance(groups, bool | np.bool_):
        raise DataError(f"groups must be True or False, not {groups!r}.")
    if groups and "random effects" not in figures:
        raise DataError("This model holds no groups with random effects. Save it without them.")
    if not groups and "random effects" in figures:
        figures["n groups"] = count_groups(figures)
        del figures["random effects"]
        figures.pop("further effects", None)
    return figures


def load(path: str | os.PathLike[str], loss: Any, mean: Any) -> Fitted:
    """`loss` and `mean` stand in for the user's functions, which a file cannot hold."""
    document, asked = _read(path), []

    def custom(role: str, function: Any) -> Any:
        if not callable(function):
            raise DataError(
                f"{path} was fitted with a custom {role}, which a file cannot hold. "
                f"Pass the function in Python: jl.load(path, {role}=function)."
            )
        asked.append(role)
        return function

    forms = _forms(f"Do not trust {path}: Fit.save does not write that.")
    forms["custom loss"] = form(object, lambda _: (), lambda: custom("loss", loss))
    forms["custom mean"] = form(object, lambda _: (), lambda: custom("mean", mean))
    forms = forms if document.get("version") == VERSION else migration.earlier_forms(forms)
    with faults_blamed_on(path):
        model, estimate, figures = records.rebuild([document[name] for name in _PARTS], forms)
        _require_agreement(model, estimate, figures)
    if mean is not None and "mean" not in asked:
        raise DataError(f"{path} was fitted with no mean of your own. Leave out mean=.")
    if (
        loss is not None
        and "loss" not in asked
        and loss not in (model.family.given, model.family.name)
    ):
        raise DataError(f"{path} has the built-in {model.family.name} loss. Leave out loss=.")
    return Fitted(model, estimate, cache=figures)


def _require_agreement(model: Model, estimate: Estimate, figures: dict[str, Any]) -> None:
    """Between the parts that only a prediction reads, and that would otherwise fail then."""
    if estimate.coef.shape != (model.size,) or estimate.null.shape[0] != model.width:
        raise ValueError("its coefficients do not match its terms")
    for design in trimming.within(model.design, FormulaDesign):
        columns = list(design.multiplied())
        if not all(columns) or len(columns) != len(design.names) - design.intercept:
            raise ValueError("its columns do not match its terms")
    if "random effects" in figures:
        structure = model.family.structure
        widths = [structure.effects] + [1] * (len(structure.grouping) - 1)
        for (labels, modes, errors), width in zip(group_effects(figures), widths, strict=True):
            if not modes.shape == errors.shape == (len(set(labels)), width):
                raise ValueError("its groups do not match their effects")


@contextlib.contextmanager
def faults_blamed_on(path: Any) -> Iterator[None]:
    """An edited file can fail in any way, and the user should hear only that it is damaged."""
    try:
        yield
    except DataError:
        raise
    except (ArithmeticError, AttributeError, LookupError, RecursionError, SyntaxError) as error:
        raise _damaged(path, repr(error)) from error
    except (TypeError, ValueError) as error:
        raise _damaged(path, str(error)) from error


def _forms(remedy: str) -> dict[str, Form]:
    """An expression is checked as it is built, so there is no place in a file to hide one."""
    check = functools.partial(allowed, remedy=remedy)
    expression = records.record(Expression, check, lambda **parts: check(Expression(**parts)))
    return records.WITHOUT_ROWS | {"expression": expression}


def _read(path: str | os.PathLike[str]) -> dict[str, Any]:
    file = _as_path(path)
    try:
        document = json.loads(file.read_bytes())
        is_model = isinstance(document, dict) and document.get("format") == FORMAT
        checksum = _checksum(document) if is_model else None
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"it is not valid JSON ({error})") from None
    if not is_model:
        raise DataError(f"{path} is not a saved model. Write one with Fit.save or --save.")
    if isinstance(version := document.get("version"), int) and version > VERSION:
        raise records.newer(f"format, version {version}")
    if document.get("sha256") != checksum:
        raise _damaged(path, "its contents do not match their checksum")
    if unknown := sorted(document.keys() - {"format", "version", "written_by", "sha256", *_PARTS}):
        raise records.newer(repr(unknown[0]))
    return document


def _as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise DataError(f"Give the file's path, as in 'model.json', not a {type(path).__name__}.")
    if "\0" in str(path):
        raise DataError(f"{path!r} cannot name a file, since it has a null character.")
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise DataError(f"{path} starts in an unknown home folder. Give its whole path.") from None


def _checksum(document: dict[str, Any]) -> str:
    """Of the contents, so that spacing, line ends and the order of keys may change."""
    contents = {key: value for key, value in document.items() if key != "sha256"}
    text = json.dumps(contents, sort_keys=True, allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()


def _damaged(path: Any, cause: str) -> DataError:
    return DataError(f"{path} is damaged, or not a saved model: {cause}. Save the model again.")


def _write(text: str, path: str | os.PathLike[str]) -> None:
    """A reader finds the old file or the new one, whatever happens on the way."""
    given = _as_path(path)
    try:
        _replace_file(Path(os.path.realpath(given)), text)
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error.strerror}.") from None
    except UnicodeError:
        raise DataError(f"Cannot write {path!r}: the system cannot spell that name.") from None


def _replace_file(target: Path, text: str) -> None:
    # A link that is left once all have been followed leads back to itself.
    if os.path.lexists(target) and not target.is_file():
        raise OSError(errno.EINVAL, "it is not a regular file. Choose another name")
    draft = target.parent / f".jaxlogit-{secrets.token_hex(8)}"
    try:
        with draft.open("x", encoding="ascii") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
