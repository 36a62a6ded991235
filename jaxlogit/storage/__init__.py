"""Fits that outlive their process: JSON files and pickles. Importing this loads nothing heavy."""

import copy
import dataclasses
from typing import Any

PICKLE_FORMAT = 2


def restore(version: int, plain: Any) -> Any:
    """The only name of ours in a pickle, so it never moves."""
    from jaxlogit.storage import records

    if version != PICKLE_FORMAT:
        raise records.newer(f"format {version}")
    return records.rebuild(plain, records.FORMS)


class Stored:
    """A dataclass that users hold, and that pickles as plain data."""

    def __reduce__(self) -> tuple:
        from jaxlogit.storage import records

        return restore, (PICKLE_FORMAT, records.flatten(self, records.FORMS))

    # A copy stays in this process, so it keeps the columns that a pickle leaves out.
    def __copy__(self: Any) -> Any:
        return dataclasses.replace(self)

    def __deepcopy__(self: Any, memo: dict) -> Any:
        names = [field.name for field in dataclasses.fields(self) if field.name != "_fitted"]
        parts = {name: copy.deepcopy(getattr(self, name), memo) for name in names}
        return dataclasses.replace(self, **parts)
