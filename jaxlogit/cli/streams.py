"""Results to standard output and messages to standard error, whatever the locale or the reader."""

import contextlib
import io
import os
import sys

from jaxlogit.errors import DataError


def prepare_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def tell(message: str) -> None:
    """One line, in which a name from the data cannot drive the terminal."""
    line = " ".join(message.split("\n"))
    line = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            print(line, file=sys.stderr, flush=True)


def write(text: str, as_file: bool) -> None:
    """A file format is UTF-8 in every locale, so that no label is lost."""
    if sys.stdout is None:
        raise DataError("Cannot write the results: standard output is closed.")
    try:
        if as_file and isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
            sys.stdout.buffer.write(text.encode("utf-8", "backslashreplace"))
        else:
            sys.stdout.write(text)
        sys.stdout.flush()
    except OSError as error:
        # Python flushes again at exit, and would report the same failure with a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # A reader such as `head` has had enough.
            raise DataError(f"Cannot write the results: {error.strerror}.") from None


def decoded(argument: str) -> str:
    """An ASCII locale leaves the bytes of an accented name undecoded."""
    return argument.encode("utf-8", "surrogateescape").decode("utf-8", "replace")
