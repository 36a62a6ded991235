"""Fits that outlive their process: JSON files and pickles. Importing this loads nothing heavy."""

import copy
import dataclasses
from typing import Any

from jaxlogit.storage import registry

PICKLE_FORMAT = 3


def restore(version: int, plain: Any) -> Any:
    """The only name of ours in a pickle, so it never moves."""
    from jaxlogit.storage import migration, records

    if version > PICKLE_FORMAT:
        raise records.newer(f"format {version}")
    forms = records.FORMS if version == PICKLE_FORMAT else migration.earlier_forms(records.FORMS)
    return records.rebuild(plain, forms, with_results=True)


class Stored:
    """A dataclass that users hold, and that pickles as plain data under its `tag`."""

    def __init_subclass__(cls, tag: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if tag is not None:
            registry.RESULTS[tag] = cls

    def __reduce__(self) -> tuple:
        from jaxlogit.storage import records

        return restore, (PICKLE_FORMAT, records.flatten(self, records.with_results()))

    # A copy stays in this process, so it keeps the columns that a pickle leaves out.
    def __copy__(self: Any) -> Any:
        return dataclasses.replace(self)

    def __deepcopy__(self: Any, memo: dict) -> Any:
        names = [field.name for field in dataclasses.fields(self) if field.name != "_fitted"]
        parts = {name: copy.deepcopy(getattr(self, name), memo) for name in names}
        return dataclasses.replace(self, **parts)
