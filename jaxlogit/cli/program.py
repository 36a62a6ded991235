"""The program's start and end: exit statuses, and one plain line for whatever goes wrong."""

import atexit
import functools
import gc
import sys
import warnings
from collections.abc import Sequence

from jaxlogit.cli.commands import app
from jaxlogit.cli.declarations import DECLARED
from jaxlogit.cli.invocation import UsageError
from jaxlogit.cli.streams import prepare_streams, tell
from jaxlogit.cli.wording import as_typed
from jaxlogit.errors import ConvergenceError, DataError, DataWarning, SeparationError

_REPEATABLE = {flag for each in DECLARED.values() if each.is_repeatable for flag in each.flags}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status.

    With `argv`, the caller is another Python program, whose process keeps its settings.
    """
    arguments = sys.argv[1:] if argv is None else list(argv)
    command = arguments[0] if arguments else ""
    if argv is None:
        prepare_streams()
        # Searching the libraries' millions of objects for cycles, while they load and again at
        # exit, would take a fifth of a short run.
        gc.set_threshold(1_000_000)
        atexit.register(gc.freeze)
    try:
        flags = [word.partition("=")[0] for word in arguments if word.startswith("--")]
        _refuse_repeats(flags)
        if "--corstr" in flags:
            raise UsageError(
                "There is no --corstr. For GEE, name the groups with --cluster COLUMN. That is the "
                "independence working correlation with robust errors; there is no other."
            )
        with warnings.catch_warnings():
            warnings.simplefilter("default", DataWarning)
            tell_once = functools.cache(tell)  # two models may drop the same rows
            warnings.showwarning = lambda text, *_, **__: tell_once(
                f"Warning: {as_typed(str(text), command)}"
            )
            app(arguments, prog_name="jaxlogit", obj=argv is None)
    except SystemExit as end:
        return int(end.code or 0)
    except UsageError as error:
        tell(f"Error: {error}")
        return 2
    except (DataError, SeparationError, ConvergenceError) as error:
        tell(f"Error: {as_typed(str(error), command)}")
        return 1
    except MemoryError:
        tell("Error: There is not enough memory. Use fewer rows, terms or resamples.")
        return 1
    return 0


def _refuse_repeats(names: list[str]) -> None:
    """The parser would keep the last value and drop the others without a word."""
    for name in names:
        if names.count(name) > 1 and name not in _REPEATABLE:
            raise UsageError(f"{name} is given more than once. Keep one.")
