"""A model without its rows, as JSON."""

import contextlib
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

from jaxlogit.data.formulas.expressions import Expression
from jaxlogit.errors import DataError
from jaxlogit.fitting.model import CustomPenalty
from jaxlogit.inference.fitted import Fitted
from jaxlogit.storage import migration, records
from jaxlogit.storage.syntax import allowed
from jaxlogit.storage.values import Form, form
from jaxlogit.version import __version__

FORMAT, VERSION = "jaxlogit model", 2
_PARTS = ("model", "estimate", "figures")


def save(fitted: Fitted, path: str | os.PathLike[str]) -> None:
    model, family = fitted.model, fitted.model.family
    if isinstance(model.penalty, CustomPenalty):  # only a refit would need the function
        model = replace(model, penalty=CustomPenalty(None, None))

    def foreign(value: Any) -> Any:
        if value is family.given or value is family.mean:
            return {"type": "custom loss" if value is family.given else "custom mean"}
        raise DataError(
            f"JSON cannot hold {value!r}, which is a {type(value).__name__}. Convert such labels "
            "to text or numbers before fitting, or keep the fit with pickle."
        )

    forms = _forms("Compute it as a column first, or keep the fit with pickle.")
    plain = records.flatten((model, fitted.estimate, fitted.cache), forms, foreign)
    document = {"format": FORMAT, "version": VERSION, "written_by": f"jaxlogit {__version__}"}
    document |= dict(zip(_PARTS, plain, strict=True))
    document["sha256"] = _checksum(document)
    lines = (f"{json.dumps(k)}: {json.dumps(v, allow_nan=False)}" for k, v in document.items())
    _write("{\n" + ",\n".join(lines) + "\n}\n", path)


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
        if estimate.coef.shape != (model.size,):
            raise ValueError("its coefficients do not match its terms")
    if mean is not None and "mean" not in asked:
        raise DataError(f"{path} was fitted with no mean of your own. Leave out mean=.")
    if (
        loss is not None
        and "loss" not in asked
        and loss not in (model.family.given, model.family.name)
    ):
        raise DataError(f"{path} has the built-in {model.family.name} loss. Leave out loss=.")
    return Fitted(model, estimate, cache=figures)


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
    return Path(path).expanduser()


def _checksum(document: dict[str, Any]) -> str:
    """Of the contents, so that spacing, line ends and the order of keys may change."""
    contents = {key: value for key, value in document.items() if key != "sha256"}
    text = json.dumps(contents, sort_keys=True, allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()


def _damaged(path: Any, cause: str) -> DataError:
    return DataError(f"{path} is damaged, or not a saved model: {cause}. Save the model again.")


def _write(text: str, path: str | os.PathLike[str]) -> None:
    """A reader finds the old file or the new one, whatever happens on the way."""
    target = _as_path(path).resolve()
    if target.exists() and not target.is_file():
        raise DataError(f"Cannot write {path}: it is not a regular file. Choose another name.")
    draft = target.with_name(f".jaxlogit-{secrets.token_hex(8)}")
    try:
        with draft.open("x", encoding="ascii") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        if draft.exists():
            draft.unlink()
