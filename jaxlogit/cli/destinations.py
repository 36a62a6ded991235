"""The files that a command writes, checked before any work is done."""

import contextlib
import os
import tempfile
from pathlib import Path

from jaxlogit.cli.invocation import Invocation, UsageError


def require_writable(asked: Invocation, option: str, name: str) -> None:
    path = Path(os.path.expanduser(name))
    for source in (asked.source.file, asked.output.predict):
        with contextlib.suppress(OSError):
            # Links and redirections reach one file by several names.
            if source and os.path.samestat(
                path.stat(), os.stat(0 if source == "-" else os.path.expanduser(source))
            ):
                raise UsageError(f"{option} {path} would overwrite an input. Choose another name.")
    try:
        with path.open("ab") if path.exists() else tempfile.TemporaryFile(dir=path.parent):
            pass
    except OSError as error:
        raise UsageError(f"Cannot write the {option} file {path}: {error.strerror}.") from None
