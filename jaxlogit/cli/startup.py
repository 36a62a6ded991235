"""A quick start, for a process that is the command's own."""

import gc
import importlib


def load_library() -> None:
    # Imports make many objects and no garbage. Frozen, they are not searched at exit either.
    gc.disable()
    importlib.import_module("jaxlogit.api.fit")
    importlib.import_module("jaxlogit.data.formulas.learning")
    gc.freeze()
    gc.enable()
