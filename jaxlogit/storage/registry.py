"""The tags under which result classes are stored. Each class registers its own, when it is made."""

import importlib

RESULTS: dict[str, type] = {}

_homes: list[str] = []


def look_for_results_in(modules: list[str]) -> None:
    """A pickle may be opened before the module of its class has been imported."""
    _homes.extend(modules)


def result_class(tag: str) -> type | None:
    for module in _homes:
        if tag in RESULTS:
            break
        importlib.import_module(module)
    return RESULTS.get(tag)
